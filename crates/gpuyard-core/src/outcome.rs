//! How an attempt ended.

use serde::{Deserialize, Serialize};

use crate::metrics::usage::Totals;
use crate::units::{Bytes, Millis};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub exit_code: i32,
    /// The signal that ended it.
    pub signal: Option<i32>,
    pub cause: Cause,
    pub ended: Millis,
    /// The same moment on a clock that nobody can set.
    #[serde(default)]
    pub ended_monotonic: Option<Millis>,
    pub log_bytes: Option<Bytes>,
    /// The output at the end of its log that the disk never took, nor a mark in its place.
    #[serde(default)]
    pub unwritten_bytes: Bytes,
    /// Sentences about output that was lost, and processes that had to be ended.
    #[serde(default)]
    pub warnings: Vec<String>,
    /// Why it failed, when that was not its first process's doing.
    #[serde(default)]
    pub failure: Option<String>,
    /// Its last output says that a GPU ran out of memory.
    pub out_of_memory: bool,
    /// How many processes outlived the first and had to be ended, from a shim that gives no `warnings`.
    #[serde(default)]
    pub left_behind: usize,
    #[serde(default)]
    pub ram_shortage: Option<RamShortage>,
    /// How it took the signal to stop.
    #[serde(default)]
    pub stop: Option<Stop>,
    /// Its shim was sent SIGTERM shortly before, as when the machine shuts down.
    #[serde(default)]
    pub told_to_end: bool,
    /// What the kernel had counted by the end. It knows nothing of GPUs.
    #[serde(default)]
    pub totals: Box<Totals>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    /// Its own first process handled it, so the status is that of the save.
    Handled,
    /// Processes below a shell did.
    HandledBelow,
    /// None of its processes had a handler for the signal.
    Unhandled,
    /// One that had was still there at the end of the grace time.
    Overstayed,
}

/// Why a process of a job was killed for lack of RAM.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RamShortage {
    /// It went over its `--ram`.
    Limit(Bytes),
    Host,
    /// It died of SIGKILL, and the kernel killed something for memory while it ran.
    Likely,
}

impl std::fmt::Display for RamShortage {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Limit(limit) => write!(out, "killed for running out of memory: it needed more than its --ram {limit}"),
            Self::Host => out.write_str("killed by the kernel when the machine or container ran out of memory; --ram books some for it"),
            Self::Likely => out.write_str("killed by SIGKILL, probably because the machine or container ran out of memory while it ran"),
        }
    }
}

impl Outcome {
    pub fn new(exit_code: i32, cause: Cause, ended: Millis) -> Self {
        Self {
            exit_code,
            signal: None,
            cause,
            ended,
            ended_monotonic: None,
            log_bytes: None,
            unwritten_bytes: Bytes::ZERO,
            warnings: Vec::new(),
            failure: None,
            out_of_memory: false,
            left_behind: 0,
            ram_shortage: None,
            stop: None,
            told_to_end: false,
            totals: Box::default(),
        }
    }

    /// Only a failure of the job's own may go better a second time.
    pub fn deserves_retry(&self) -> bool {
        self.cause == Cause::Exited && self.exit_code != 0
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// It ended by itself.
    Exited,
    Unstartable(String),
    /// It could not be started for a shortage that may pass.
    Postponed(String),
    Cancelled,
    TimeLimit,
    /// Its `run` was sent this signal, as by Ctrl-C or a hang-up.
    Interrupted(i32),
    ClientGone,
    /// It was stopped, to be started again.
    Moved,
    /// It was killed, since a live move had lost its GPU memory.
    Lost,
}
