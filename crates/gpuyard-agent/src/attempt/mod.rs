//! What a daemon and a shim tell each other about one attempt.
//!
//! A shim may be older than its daemon: add fields with defaults, and raise the record's `FORMAT` for anything else.

mod files;

use gpuyard_core::inventory::{DeviceLabel, Vendor};
use gpuyard_core::job::{JobId, MoveMethod};
use gpuyard_core::outcome::{Cause, Outcome};
use gpuyard_core::process::{JobCgroup, ProcessId};
use gpuyard_core::raw::Raw;
use gpuyard_core::signal::Signal;
use gpuyard_core::units::{Bytes, MilliCpus, Millis};
use gpuyard_core::visibility::Viewpoint;
use gpuyard_probe::cgroup::JobCgroupExt;
use gpuyard_probe::process::ProcessIdExt;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use self::files::{Files, Record, Status};
use crate::cgroup::Confinement;
use crate::container::Registration;
use crate::driver::LibraryPath;
use crate::shim::Allowance;

/// Every process of an attempt has this variable, set to its token.
pub const MARKER: &str = "GPUYARD_ATTEMPT";

pub fn new_token(job: JobId) -> String {
    format!("{job}-{:016x}", crate::os::random())
}

pub fn job_of(token: &str) -> Option<JobId> {
    token.split_once('-')?.0.parse().ok()
}

/// The outcome of an attempt that ends at this moment, by both clocks.
pub fn outcome_now(exit_code: i32, cause: Cause) -> Outcome {
    Outcome {
        ended_monotonic: Some(crate::clock::monotonic()),
        ..Outcome::new(exit_code, cause, crate::now())
    }
}

/// What the daemon decided about an attempt.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Order {
    pub job: JobId,
    #[serde(default)]
    pub uuid: Option<Uuid>,
    pub token: String,
    pub claim: Option<Raw>,
    pub devices: Vec<DeviceLabel>,
    #[serde(default)]
    pub uuids: Vec<String>,
    /// The numbers of their device files, where those are known.
    #[serde(default)]
    pub minors: Vec<u32>,
    /// `None` on a machine without GPUs, where the variable is left alone.
    pub visible_devices: Option<String>,
    pub vendor: Vendor,
    /// Its submitter's masks.
    pub outer: Viewpoint,
    /// The CPUs next to its GPUs, and how many it booked.
    #[serde(default)]
    pub near_cpus: Option<(Vec<u32>, MilliCpus)>,
    pub cpu_limit: Option<MilliCpus>,
    pub ram_limit: Option<Bytes>,
    #[serde(default)]
    pub allowance: Option<Allowance>,
    pub wants_cgroup: bool,
    /// The cgroup that the service has made, and puts the shim in.
    #[serde(default)]
    pub confinement: Option<Confinement>,
    #[serde(default)]
    pub hook: crate::hook::Mode,
    pub restarts: u32,
    pub has_retries_left: bool,
    pub time_limit: Option<Millis>,
    /// What it had used of that before it was moved.
    #[serde(default)]
    pub time_spent: Millis,
    #[serde(default)]
    pub means: MoveMethod,
    pub signal: Signal,
    pub grace: Millis,
    /// Whatever outlives its first process is ended, working or not.
    #[serde(default)]
    pub ends_with_first_process: bool,
    /// The `LD_LIBRARY_PATH` with which the daemon reads the driver.
    #[serde(default)]
    pub library_path: Option<LibraryPath>,
}

/// Where an attempt's processes are.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Whereabouts {
    pub shim: Option<ProcessId>,
    /// The process that runs its command.
    #[serde(skip)]
    pub first: Option<ProcessId>,
    pub cgroup: Option<JobCgroup>,
    /// Processes that are the job's, with their descendants, though no shim started them: a container's first, or an adopted one.
    #[serde(default)]
    pub guests: Vec<ProcessId>,
    /// The job has started, so there is no more to learn.
    pub is_complete: bool,
    /// The cgroup is the service's, and so has every process of the job.
    #[serde(default)]
    pub is_confined: bool,
}

impl Whereabouts {
    /// The pids that its processes descend from; `None` if they are in a pid namespace that we can't see.
    pub fn roots(&self) -> Option<Vec<u32>> {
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
    /// It has been seen to hold GPU memory.
    UsedGpu,
    /// From the job itself: a container is about to start.
    Contain(Registration),
}
