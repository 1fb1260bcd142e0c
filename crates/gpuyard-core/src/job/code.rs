//! Which code a job runs.

use serde::{Deserialize, Serialize};

use crate::raw::Raw;

/// The git checkout that a job was submitted in. Fields may be added with defaults, since it is stored.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Code {
    pub root: Raw,
    /// `None` after a rerun, until the job has started on whatever is there by then.
    pub revision: Option<Revision>,
    /// The archive that it runs from, with `--snapshot`.
    pub snapshot: Option<Raw>,
    /// The snapshot was taken on another machine, so the real folder may have other code, or none.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_travelled: bool,
}

/// How a checkout stands.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Revision {
    /// `None` before the first commit.
    pub commit: Option<String>,
    /// A digest of the edits since that commit, if there are any.
    pub edits: Option<u64>,
}

/// What an attempt found in its checkout when it started.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FoundCode {
    pub revision: Revision,
    /// Its files differ from those that were submitted. Committing them is no change.
    pub has_changed: bool,
}
