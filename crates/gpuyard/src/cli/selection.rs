//! The jobs that a verb acts on: some ids, or a group.

use gpuyard_agent::client::Client;
use gpuyard_core::job::JobId;

use super::ids::{self, Ids};

/// For `hold` and `release`, which take nothing else. Other verbs put their own in its place.
const HELP: &str = "\
Examples:
  gpuyard hold 12 13
  gpuyard release 12 13
  gpuyard hold --group lr

Of a group, the jobs that it doesn't apply to are passed over.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
#[group(required = true, multiple = false)]
pub struct Selection {
    /// The jobs' ids
    #[arg(value_name = "ID")]
    ids: Vec<Ids>,
    /// Every job of this group
    #[arg(long, value_name = "NAME")]
    pub group: Option<String>,
}

impl Selection {
    pub fn ids(&self) -> Vec<JobId> {
        ids::flatten(&self.ids)
    }

    /// Those of a group that have ended are left out unless `all`.
    pub fn resolve(&self, client: &mut Client, all: bool) -> gpuyard_agent::Result<Vec<JobId>> {
        self.group.as_ref().map_or_else(|| Ok(self.ids()), |group| client.members(group, all))
    }
}
