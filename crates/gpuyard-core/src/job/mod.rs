//! A job: its identity, its state, and what is stored of it.

mod active_move;
mod attempt;
mod code;
mod commands;
mod data;
mod move_record;
mod options;
mod record;
mod state;
mod subscription;
mod table;
mod update;

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub use self::active_move::{ActiveMove, Stage, Suspension};
pub use self::attempt::{Attempt, Charge, Placed, job_of_token, new_token};
pub use self::code::{Code, FoundCode, Revision};
pub use self::commands::{Change, MoveCommand};
pub use self::data::{Dependencies, Job, Origin};
pub use self::move_record::{MoveOutcome, MoveRecord, MoveTally};
pub use self::options::{ARRAY_MARK, Options};
pub use self::state::{Checkpoint, Ending, JobResult, NewAttempt, State, Transition};
pub use self::subscription::{NotifyEvent, Subscription};
pub use self::table::Jobs;
pub use self::update::{Mem, Precedent, Update};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct JobId(pub u64);

impl fmt::Display for JobId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

impl FromStr for JobId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // Ids are stored as signed 64-bit integers.
        let id = text.trim().parse::<i64>().ok().and_then(|id| u64::try_from(id).ok());
        id.map(Self).ok_or("a job id is a whole number, as `gpuyard ps --all` shows")
    }
}

/// What users see of a [`State`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum JobState {
    Queued,
    Running,
    /// It is on its way to other GPUs, or into or out of suspension.
    Moving,
    /// It has given up its GPUs, and keeps its progress.
    Suspended,
    Succeeded,
    Failed,
    Cancelled,
    /// It has ended, but how is unknown.
    Lost,
}

impl JobState {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Queued | Self::Running | Self::Moving | Self::Suspended)
    }
}

impl fmt::Display for JobState {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Moving => "moving",
            Self::Suspended => "suspended",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
            Self::Lost => "lost",
        })
    }
}

/// How a job may be taken off its GPUs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MoveMethod {
    #[default]
    Never,
    /// It saves on a signal, and is started again.
    Restart,
    /// The driver carries its GPU memory through the host's.
    Live,
}

impl fmt::Display for MoveMethod {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Never => "never",
            Self::Restart => "restart",
            Self::Live => "live",
        })
    }
}

impl FromStr for MoveMethod {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        crate::text::one_of(text, &[Self::Never, Self::Restart, Self::Live])
    }
}
