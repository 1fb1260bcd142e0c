//! What a daemon and a shim tell each other about one attempt.
//!
//! A shim may be older than its daemon: add fields with defaults, and raise the record's `FORMAT` for anything else.

mod files;

use gpuyard_api::metrics::Whereabouts;
use gpuyard_core::outcome::{Cause, Outcome};
use gpuyard_core::process::{JobCgroup, ProcessId};
use gpuyard_core::raw::Raw;
use gpuyard_core::units::Millis;
use gpuyard_probe::cgroup::JobCgroupExt;
use gpuyard_probe::process::ProcessIdExt;
use serde::{Deserialize, Serialize};

pub use self::files::{Files, Record, Status};

/// Every process of an attempt has this variable, set to its token.
pub const MARKER: &str = "GPUYARD_ATTEMPT";

/// The outcome of an attempt that ends at this moment, by both clocks.
pub fn outcome_now(exit_code: i32, cause: Cause) -> Outcome {
    Outcome {
        ended_monotonic: Some(crate::sys::clock::monotonic()),
        ..Outcome::new(exit_code, cause, crate::now())
    }
}

pub trait WhereaboutsExt {
    /// The pids that its processes descend from; `None` if they are in a pid namespace that we can't see.
    fn roots(&self) -> Option<Vec<u32>>;
}

impl WhereaboutsExt for Whereabouts {
    fn roots(&self) -> Option<Vec<u32>> {
        let members = self.cgroup.as_ref().filter(|_| self.is_confined).map(JobCgroup::members);
        let named = self.shim.iter().filter(|_| !self.is_confined).chain(&self.guests);
        named
            .map(|root| root.is_visible().then_some(root.pid))
            .chain(members.into_iter().flatten().map(Some))
            .collect()
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Control {
    Stop,
    /// When it is stopped, it has no longer than this to save.
    Hurry(Millis),
    /// Have it save and stop.
    Move,
    /// Kill it, as [`Cause::Lost`].
    Abandon,
    /// Whether its time counts towards its limit.
    Clock(bool),
    /// It takes the place of the one in its order.
    TimeLimit(Millis),
    /// It has been seen to hold GPU memory.
    UsedGpu,
    /// From the job itself: a container is about to start.
    Contain(Registration),
}

/// How the shim can find a container that is about to start.
#[derive(Serialize, Deserialize)]
pub struct Registration {
    /// The engine's program and the options before its verb.
    pub engine: Vec<Raw>,
    pub variables: Vec<(Raw, Raw)>,
    pub label: String,
    pub client: ProcessId,
}
