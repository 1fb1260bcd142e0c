//! The figures that the `gpuyard` crate exports. A megabyte is 2²⁰ bytes, and what can't be measured is `None`.

use serde::{Deserialize, Serialize};

use crate::inventory::Memory;
use crate::sensors::{Sensors, Xid};

/// The whole machine, or as much of it as this process's cgroup may use. Rates are since the reading before.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SystemMetrics {
    /// From 0 to 100, over all CPUs.
    pub cpu_utilization: Option<f32>,
    /// RAM in use, not counting cached files.
    pub memory_usage_mb: Option<u64>,
    /// From 0 to 100: the mean of the GPUs that report one.
    pub gpu_utilization: Option<f32>,
    /// In use on all GPUs together.
    pub gpu_memory_mb: Option<u64>,
    /// Megabytes a second, in and out together.
    pub network_bandwidth_mbps: Option<f32>,
    /// Megabytes a second, read and written together.
    pub disk_io_mbps: Option<f32>,
    /// The hottest sensor's.
    pub temperature_celsius: Option<f32>,
    /// The sum of what is measured: CPU packages, RAM and GPUs.
    pub power_watts: Option<f32>,
    /// Since 1970.
    pub timestamp_ms: u64,
}

/// The host's RAM, or one GPU's memory.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeMemoryStats {
    /// The host's name, or the GPU's UUID.
    pub node_id: String,
    /// What programs can have between them.
    pub total_memory_mb: u64,
    /// In use now.
    pub allocated_memory_mb: u64,
    /// The most that this collector has seen in use.
    pub peak_memory_mb: u64,
    /// The rest of the total.
    pub free_memory_mb: u64,
    /// From 0 to 100.
    pub utilization_percent: f32,
    /// From 0 to 1: the part of the last 10 seconds in which a task waited for memory. For a GPU, and where the kernel
    /// doesn't count that, it rises from 0 at 80% in use to 1 when full.
    pub pressure_score: f32,
    /// From 0 to 1: the part of the host's free pages that are in blocks too small for a huge page. For a GPU that is in
    /// use, the part of this machine's GPU processes that its free memory is too small for.
    pub fragmentation: Option<f32>,
    /// Processes that the kernel has killed for lack of memory, since boot or since the cgroup was made. For a GPU,
    /// guarded jobs' failed allocations, and the other jobs that have run out of its memory. Only a daemon knows those.
    pub allocation_failures: Option<u32>,
    /// Megabytes a second. For a cgroup, and for a GPU outside guarded jobs, only the net growth can be seen.
    pub allocation_rate_mbps: Option<f32>,
    /// Megabytes a second. For a cgroup, and for a GPU outside guarded jobs, only the net fall can be seen.
    pub deallocation_rate_mbps: Option<f32>,
    /// Since 1970.
    pub timestamp_ms: u64,
}

/// One GPU, or one of its MIG instances.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GpuMetrics {
    /// Its number in `nvidia-smi`.
    pub index: u32,
    /// For a MIG instance, its slot.
    pub mig_slot: Option<u32>,
    /// For a MIG instance, the id of its GPU instance.
    pub gpu_instance: Option<u32>,
    /// As the driver gives it.
    pub uuid: Option<String>,
    /// Its model.
    pub name: Option<String>,
    /// Its PCI address.
    pub bus_id: Option<String>,
    /// The number of its device file.
    pub minor: Option<u32>,
    /// What makes it unfit for jobs.
    pub problem: Option<String>,
    /// What is worth knowing, and doesn't.
    pub concerns: Vec<String>,
    /// It has stopped answering, and any figures are from `read_ms`.
    pub stale: bool,
    /// When it last answered, since 1970.
    pub read_ms: Option<u64>,
    /// From 0 to 100.
    pub utilization_percent: Option<f32>,
    /// How long it has been booked or computed on while doing nothing.
    pub idle_ms: Option<u64>,
    /// That has gone on long enough to be worth a look.
    pub held_idle: bool,
    /// In JSON, these are fields of this object.
    #[serde(flatten)]
    pub sensors: Sensors,
    /// Those seen while it was watched; `None` if the driver tells of none.
    pub xids: Option<Vec<Xid>>,
    /// `None` too where its memory is the host's.
    pub memory: Option<NodeMemoryStats>,
    /// The same in bytes, as the driver gives it.
    pub memory_bytes: Option<Memory>,
    /// What gpuyard's jobs have booked, where that is known.
    pub booked_bytes: Option<u64>,
    /// Its parts, if it is in MIG mode.
    pub mig_instances: Vec<GpuMetrics>,
}

/// One reading of everything.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Metrics {
    /// The machine as a whole.
    pub system: SystemMetrics,
    /// The host's RAM.
    pub memory: Option<NodeMemoryStats>,
    /// Every GPU, whatever `CUDA_VISIBLE_DEVICES` says.
    pub gpus: Vec<GpuMetrics>,
    /// As the driver gives it.
    pub driver_version: Option<String>,
    /// Why the GPUs are missing or stale, if a driver is installed and has not answered properly.
    pub driver_problem: Option<String>,
}
