//! What a user can ask for a job that exists.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Hold,
    Release,
    Priority(i32),
    Rerun,
    Update,
}

/// What a user wants done with a job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MoveCommand {
    /// To the GPUs with these indexes, or with none given, to the best others.
    Move(Vec<u32>),
    Suspend,
    Resume,
}
