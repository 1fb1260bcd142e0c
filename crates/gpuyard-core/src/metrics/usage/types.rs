//! These are printed as JSON, and [`Totals`] is stored with its job, so fields are only added.

use serde::{Deserialize, Serialize};

use crate::inventory::DeviceLabel;
use crate::job::JobId;
use crate::phases::Training;
use crate::units::{Bytes, Millis};

/// A job, or a process on a GPU that belongs to none. Rates are since the reading before.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Consumer {
    pub job: Option<JobId>,
    /// The job is in this user's queue, and not a colleague's.
    pub own: bool,
    pub pid: Option<u32>,
    /// A job's first few processes.
    pub pids: Vec<u32>,
    pub started_ms: Option<Millis>,
    pub name: Option<String>,
    pub user: Option<String>,
    pub origin: Origin,
    pub gpus: Vec<GpuUse>,
    /// On all its GPUs together.
    pub gpu_memory_bytes: Option<Bytes>,
    /// The mean over its GPUs.
    pub gpu_utilization_percent: Option<f32>,
    pub gpu_power_watts: Option<f32>,
    pub cpu_cores: Option<f32>,
    pub ram_bytes: Option<Bytes>,
    pub read_bytes_per_second: Option<u64>,
    pub written_bytes_per_second: Option<u64>,
    pub held_idle: bool,
    pub totals: Totals,
    /// For a job of this user's whose hook sees it train.
    pub training: Option<Training>,
}

/// What a process runs inside.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    /// The first 12 digits of its id, or its name under LXC.
    pub container: Option<String>,
    /// Its UID.
    pub pod: Option<String>,
    pub slurm_job: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GpuUse {
    pub index: u32,
    pub mig_slot: Option<u32>,
    pub booked_bytes: Option<Bytes>,
    pub memory_bytes: Option<Bytes>,
    /// The driver's pids can't be matched, so that is the GPU's total less what was there before the job.
    pub memory_inferred: bool,
    pub utilization_percent: Option<u32>,
}

impl GpuUse {
    pub fn label(&self) -> DeviceLabel {
        DeviceLabel { index: self.index, mig: self.mig_slot }
    }
}

/// What a pod has of one GPU.
#[derive(Debug, Clone, PartialEq)]
pub struct PodUse {
    pub namespace: String,
    pub pod: String,
    /// `None` if several of its containers have GPUs.
    pub container: Option<String>,
    pub gpu: DeviceLabel,
    pub booked_bytes: Option<Bytes>,
    pub memory_bytes: Option<Bytes>,
    pub utilization_percent: Option<u32>,
    pub peak_bytes: Option<Bytes>,
    /// `None` without the guard.
    pub turnover: Option<crate::guard::Turnover>,
}

/// Over one attempt of a job.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    /// The most on any one GPU.
    pub gpu_memory_peak_bytes: Option<Bytes>,
    pub gpu_utilization_mean_percent: Option<f32>,
    /// The time that this mean covers.
    pub measured_ms: Millis,
    pub gpu_energy_joules: Option<f64>,
    /// Some of it is a share of a GPU's, by estimate.
    pub energy_apportioned: bool,
    /// How long it has now held its GPUs without using any.
    pub idle_ms: Option<Millis>,
    /// Of a job with several GPUs: those that it has never been seen to compute on, and how long it has on the others.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub untouched_gpus: Vec<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partly_busy_ms: Option<Millis>,
    pub cpu_ms: Option<Millis>,
    pub ram_peak_bytes: Option<Bytes>,
    pub read_bytes: Option<Bytes>,
    pub written_bytes: Option<Bytes>,
}
