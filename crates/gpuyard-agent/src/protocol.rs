//! The local API: one JSON line for each request, answered by any number of notices and then a reply.
//!
//! Every request can be sent again safely, which is how clients outlive a daemon.

use gpuyard_core::job::{JobId, Means};
use gpuyard_core::request;
use gpuyard_core::units::{Bytes, Millis};
use gpuyard_core::visibility::Viewpoint;
use gpuyard_probe::process::ProcessId;
use serde::{Deserialize, Serialize};

use crate::attempt::Order;
use crate::invocation::{Command, Context};
use crate::monitor::Roster;
use crate::signal::Signal;
use crate::view::{GpuView, JobView, Look, MoveView, PlanView, StatusView};

/// Raised when a change would make an older daemon misread a request.
pub(crate) const VERSION: u32 = 1;
/// Twice what Linux usually allows a command's arguments and environment together.
pub(crate) const LARGEST_REQUEST: Bytes = Bytes::mib(4);
pub(crate) const LONGEST_NAME: usize = 256;

#[derive(Serialize, Deserialize)]
pub(crate) struct Envelope<T> {
    pub version: u32,
    /// A connection broke after this was first sent.
    #[serde(default)]
    pub again: bool,
    pub request: T,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    Submit(Box<Submission>),
    /// From `run`: it is ready for its job's next attempt.
    Attach(JobId),
    /// From `run`: its shim has taken the attempt.
    Started(JobId),
    /// One page of jobs with ids above `after`.
    List {
        all: bool,
        after: JobId,
    },
    Show(JobId),
    /// Answered when all have ended.
    Wait(Vec<JobId>),
    Cancel(Vec<JobId>),
    /// Answered when that is verified, or has failed.
    Move {
        job: JobId,
        wish: Wish,
        ticket: u64,
    },
    /// Answered, like the next, once no more can be moved.
    Drain {
        gpus: Vec<u32>,
        undo: bool,
    },
    Rebalance,
    /// What `Rebalance` would do.
    Plan,
    Gpus(Viewpoint),
    /// From `top`: the latest figures, which are then taken every second for a while.
    Look,
    /// From a monitor that takes its own figures: whom to take them of.
    Roster,
    Status,
    Stop,
}

/// What a user wants done with a job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wish {
    /// To the GPUs with these indexes, or with none given, to the best others.
    Move(Vec<u32>),
    Suspend,
    Resume,
}

/// How a job should be run, apart from what it needs.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    pub name: Option<String>,
    pub priority: i32,
    pub after: Vec<JobId>,
    pub retries: u32,
    pub signal: Option<Signal>,
    pub grace: Option<Millis>,
    pub uuids: bool,
    pub means: Means,
    /// The attempt that submitted it, if a job did.
    pub parent: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Submission {
    /// Chosen by the client, so that sending it again doesn't make a second job.
    pub token: i64,
    pub request: request::Request,
    pub options: Options,
    pub command: Command,
    pub mode: Mode,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Mode {
    /// The daemon starts it, with this context.
    Detached(Context),
    /// This client starts it, and its environment is never sent.
    Foreground(ProcessId),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reply {
    Notice(String),
    Refused(String),
    Submitted(JobId),
    Jobs {
        jobs: Vec<JobView>,
        more: bool,
    },
    Gpus(Vec<GpuView>),
    Look(Box<Look>),
    Roster(Box<Roster>),
    Moves(Vec<MoveView>),
    Plans(Vec<PlanView>),
    Status(StatusView),
    /// To `run`, whenever it changes.
    Waiting {
        position: Option<usize>,
        reason: String,
    },
    /// To `run`: start this attempt.
    Go(Box<Order>),
    /// To `run`: there will be no further attempt.
    Ended(Box<JobView>),
}
