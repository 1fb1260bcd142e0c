//! What a daemon tells the shim of an attempt.
//!
//! A shim may be older than its daemon, so new fields need defaults.

use gpuyard_core::inventory::{DeviceLabel, Vendor};
use gpuyard_core::job::{Code, JobId, MoveMethod};
use gpuyard_core::process::JobCgroup;
use gpuyard_core::raw::Raw;
use gpuyard_core::signal::Signal;
use gpuyard_core::units::{Bytes, MilliCpus, Millis};
use gpuyard_core::visibility::Viewpoint;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::library_path::LibraryPath;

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
    /// Its ledger has been made.
    #[serde(default)]
    pub guard: Option<GuardOrder>,
    /// On any of its GPUs.
    #[serde(default)]
    pub smallest_booking: Option<Bytes>,
    #[serde(default)]
    pub code: Option<Box<Code>>,
    /// The first job of its Slurm array.
    #[serde(default)]
    pub array: Option<JobId>,
    pub wants_cgroup: bool,
    /// The cgroup that the service has made, and puts the shim in.
    #[serde(default)]
    pub confinement: Option<Confinement>,
    #[serde(default)]
    pub hook: HookMode,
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

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct GuardOrder {
    /// The guard is used only if its self-test has passed.
    pub needs_test: bool,
    /// If it is used, the job starts only once the driver has been told to limit it too.
    pub awaits_driver_limit: bool,
}

/// A job's `--mem`.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Allowance {
    pub bytes: Bytes,
    /// The size of its largest GPU.
    pub of: Bytes,
    pub whole: bool,
}

/// A cgroup that the service has made. It is root's, so that no member can leave it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Confinement {
    pub cgroup: JobCgroup,
    pub limits_ram: bool,
}

/// What the Python hook does in a job.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HookMode {
    #[default]
    Off,
    Watch,
    /// And give CPU to what feeds the GPU.
    Boost,
}
