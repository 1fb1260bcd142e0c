//! How a job should be run.

use serde::{Deserialize, Serialize};

use super::{Code, JobId, MoveMethod, Subscription};
use crate::raw::Raw;
use crate::signal::Signal;
use crate::units::Millis;

/// In the pieces of an array's [`Options::output`], this stands for its first job. No argument can hold a NUL.
pub const ARRAY_MARK: &str = "\0A";

/// How a job should be run, apart from what it needs.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    pub name: Option<String>,
    /// The user chose the name.
    pub is_named: bool,
    pub priority: i32,
    pub after: Vec<JobId>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub after_groups: Vec<String>,
    /// The path of its `--output`, in pieces between which its id goes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub output: Vec<Raw>,
    /// Whatever outlives its first process is ended, working or not.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub ends_with_first_process: bool,
    pub retries: u32,
    pub signal: Option<Signal>,
    pub grace: Option<Millis>,
    pub uuids: bool,
    pub means: MoveMethod,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// What `usage` puts it down to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub project: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_running: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub notify: Option<Box<Subscription>>,
    /// Run for its group's first start and last end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub notify_group: Option<Box<Subscription>>,
    /// The attempt that submitted it, if a job did.
    pub parent: Option<String>,
    /// It doesn't start before this moment.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub begin: Option<Millis>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<Box<Code>>,
    /// For a Slurm script's array, its first job. The engine fills that in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub array: Option<JobId>,
    /// Its `run` starts shims that can take a new time limit.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub takes_new_limit: bool,
}

impl Options {
    pub fn subscriptions(&self) -> impl Iterator<Item = &Subscription> {
        self.notify.iter().chain(&self.notify_group).map(|subscription| &**subscription)
    }
}
