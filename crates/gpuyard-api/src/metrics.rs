//! A sample of the machine, and what a daemon knows that a monitor needs for one.

use std::collections::{BTreeMap, BTreeSet};

use gpuyard_core::guard::Counted;
use gpuyard_core::inventory::{DeviceKey, XidTallies};
use gpuyard_core::job::{JobId, MoveTally};
use gpuyard_core::ledger::Booking;
use gpuyard_core::metrics::Metrics;
use gpuyard_core::metrics::usage::{Consumer, PodUse, Totals};
use gpuyard_core::process::{JobCgroup, ProcessId};
use gpuyard_core::units::Millis;
use serde::{Deserialize, Serialize};

/// This is what `metrics --json` prints, so users' programs rely on them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Snapshot {
    #[serde(flatten)]
    pub metrics: Metrics,
    pub jobs: Vec<Consumer>,
    pub processes: Vec<Consumer>,
    /// `None` while this user's daemon isn't running.
    pub queue: Option<Queue>,
    /// Those that its daemon has made since it started.
    #[serde(default)]
    pub moves: Vec<MoveTally>,
    /// Filled in by `kube node`.
    #[serde(skip)]
    pub pods: Vec<PodUse>,
    /// The attempt of each of `jobs`.
    #[serde(skip)]
    pub tokens: Vec<String>,
    /// Since the first sample.
    #[serde(skip)]
    pub network_bytes: Option<f64>,
    #[serde(skip)]
    pub disk_bytes: Option<f64>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Queue {
    pub running_jobs: usize,
    pub queued_jobs: usize,
    pub longest_wait_ms: Option<Millis>,
    #[serde(default)]
    pub moving_jobs: usize,
    #[serde(default)]
    pub suspended_jobs: usize,
}

/// What only a daemon knows.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunningJobs {
    /// In order of id.
    pub jobs: Vec<RunningJob>,
    pub queue: Queue,
    #[serde(default)]
    pub moves: Vec<MoveTally>,
    #[serde(default)]
    pub drained: BTreeSet<DeviceKey>,
    pub out_of_memory: BTreeMap<DeviceKey, u32>,
    #[serde(default)]
    pub counted: BTreeMap<DeviceKey, Counted>,
    /// What a monitor that has only just started can't have seen: each device's idle time and its Xids.
    pub idle: BTreeMap<DeviceKey, Millis>,
    pub xids: XidTallies,
}

/// A running job.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunningJob {
    pub id: JobId,
    pub user: String,
    /// Under the service.
    pub uid: Option<u32>,
    pub name: Option<String>,
    pub token: String,
    pub bookings: Vec<Booking>,
    pub whereabouts: Whereabouts,
    pub totals: Totals,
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
