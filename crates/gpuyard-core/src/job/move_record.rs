//! What is kept of moves. `--json` prints these, so users' programs rely on them.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{JobId, MoveMethod};
use crate::moves::Purpose;
use crate::text::packed;
use crate::units::Millis;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MoveRecord {
    pub job: JobId,
    pub means: MoveMethod,
    pub purpose: Purpose,
    pub reason: String,
    /// Empty for a resumption.
    pub from: Vec<u32>,
    /// Empty for a suspension.
    pub to: Vec<u32>,
    pub began_ms: Millis,
    pub took_ms: Option<Millis>,
    pub outcome: Option<MoveOutcome>,
    /// What went wrong.
    pub problem: Option<String>,
    /// Why it may have lost work all the same.
    #[serde(default)]
    pub warning: Option<String>,
    /// What a job that was stopped exited with, unless a shell hid that.
    #[serde(default)]
    pub exit_code: Option<i32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MoveOutcome {
    Succeeded,
    Failed,
}

impl fmt::Display for MoveRecord {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gpus = |indexes: &[u32]| format!("GPU {}", packed(indexes));
        let (doing, done, place) = match (self.from.is_empty(), self.to.is_empty()) {
            (true, _) => ("resuming", "resumed", format!("on {}", gpus(&self.to))),
            (_, true) => ("suspending", "suspended", format!("from {}", gpus(&self.from))),
            _ => ("moving", "moved", format!("from {} to {}", gpus(&self.from), gpus(&self.to))),
        };
        match self.outcome {
            None => write!(out, "{doing} {place}"),
            Some(MoveOutcome::Succeeded) if self.took_ms.is_none() => write!(out, "{done} {place}"),
            Some(MoveOutcome::Succeeded) => {
                write!(out, "{done} {place} in {}", self.took_ms.unwrap_or_default())
            }
            Some(MoveOutcome::Failed) => write!(out, "not {done} {place}"),
        }?;
        if let Some(code) = self.exit_code
            && code != 0
        {
            write!(out, " (it stopped with status {code})")?;
        }
        match &self.problem {
            Some(problem) => write!(out, ": {problem}"),
            None if matches!(self.purpose, Purpose::Request | Purpose::Resumption) => Ok(()),
            None => write!(out, ", since {}", self.reason),
        }
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct MoveTally {
    pub means: MoveMethod,
    pub purpose: Purpose,
    pub succeeded: u64,
    pub failed: u64,
    pub took_ms: Millis,
}
