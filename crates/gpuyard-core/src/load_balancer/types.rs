//! The balancer's data. The `gpuyard` crate exports these.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::placement::spread::COMPUTE_WEIGHT;
use crate::units::Bytes;

/// How a device is chosen for new work.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum SelectionStrategy {
    /// Each in turn.
    RoundRobin,
    /// The one with the fewest tasks and workloads, and of those the least busy.
    #[default]
    LeastLoaded,
    /// The one with the highest [`DeviceLoad::score`]. When all are flat out, tasks are shared by performance.
    BestScore,
    /// Always the same one for one thread, for as long as that device works.
    Affinity,
}

/// When workloads are moved, and what that is expected to cost. Loads run from 0 to 1.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MigrationConfig {
    /// A device above this load gives work away. Default 0.8.
    pub overload_threshold: f32,
    /// A device below this load takes it. Default 0.3.
    pub underutilization_threshold: f32,
    /// The least difference in load that is worth acting on. Default 0.2.
    pub min_imbalance_threshold: f32,
    /// Seconds that any move takes. Default 0.01.
    pub transfer_cost_base: f64,
    /// Seconds for each byte. Default 1e-10, or 10 GB a second, which is about what PCIe 3 gives.
    pub transfer_cost_per_byte: f64,
    /// Workloads of fewer bytes stay where they are. Default 1024.
    pub min_migration_size: u64,
    /// How many moves may be under way at once, over all threads. Default 4.
    pub max_pending_migrations: usize,
    /// How long both ends of a move, failed or not, are left out of further plans. Default 5.
    pub migration_cooldown_secs: u64,
    /// Also relieve a device above 0.5 whose compute load rises by over 0.05 a sample. Default true.
    pub enable_predictive_migration: bool,
    /// How many samples of each device's load, and moves between each pair, are remembered; moves for ten minutes at
    /// most. Default 100.
    pub history_window_size: usize,
    /// Memory's part in the combined load. Default 0.4.
    pub memory_weight: f32,
    /// Compute's part in the combined load. The two weights are scaled to add up to 1. Default 0.6.
    pub compute_weight: f32,
    /// How many seconds a workload is expected to go on for, over which a move must pay. `rebalance` leaves a moved
    /// workload alone for this long, and twice as long after each further move. Default 60.
    pub benefit_horizon_secs: f64,
}

impl Default for MigrationConfig {
    fn default() -> Self {
        Self {
            overload_threshold: 0.8,
            underutilization_threshold: 0.3,
            min_imbalance_threshold: 0.2,
            transfer_cost_base: 0.01,
            transfer_cost_per_byte: 1e-10,
            min_migration_size: 1024,
            max_pending_migrations: 4,
            migration_cooldown_secs: 5,
            enable_predictive_migration: true,
            history_window_size: 100,
            memory_weight: 0.4,
            compute_weight: COMPUTE_WEIGHT,
            benefit_horizon_secs: 60.0,
        }
    }
}

impl MigrationConfig {
    pub(super) fn check(&self) -> Result<(), BalanceError> {
        const LARGE: f64 = 1e9;
        within("overload_threshold", self.overload_threshold, 0.0, 1.0)?;
        within("underutilization_threshold", self.underutilization_threshold, 0.0, 1.0)?;
        within("min_imbalance_threshold", self.min_imbalance_threshold, 0.0, 1.0)?;
        within("transfer_cost_base", self.transfer_cost_base, 0.0, LARGE)?;
        within("transfer_cost_per_byte", self.transfer_cost_per_byte, 0.0, LARGE)?;
        within("benefit_horizon_secs", self.benefit_horizon_secs, 0.0, LARGE)?;
        within("history_window_size", self.history_window_size as f64, 1.0, 1e6)?;
        within("memory_weight", self.memory_weight, 0.0, LARGE)?;
        within("compute_weight", self.compute_weight, 0.0, LARGE)?;
        within("the sum of the weights", self.memory_weight + self.compute_weight, 1e-6, 2.0 * LARGE)
    }

    pub(super) fn compute_share(&self) -> f32 {
        self.compute_weight / (self.compute_weight + self.memory_weight)
    }
}

/// Refuses NaN too.
pub fn within(name: &str, value: impl Into<f64>, least: f64, most: f64) -> Result<(), BalanceError> {
    let value = value.into();
    if (least..=most).contains(&value) {
        Ok(())
    } else {
        Err(BalanceError::InvalidValue(format!(
            "{name} is {}, and must be from {least} to {most}",
            value as f32
        )))
    }
}

/// One device's load at one moment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeviceLoad {
    /// The device's own index.
    pub device_index: usize,
    /// From 0 to 1: the greater of its last reading and its workloads' intensities added up. It is 1 while a task
    /// runs that no reading has seen.
    pub compute_utilization: f32,
    /// From 0 to 1: the greater of what is in use, and what is registered on top of what was in use before.
    pub memory_utilization: f32,
    /// The two, weighted as the [`MigrationConfig`] says.
    pub combined_load: f32,
    /// Tasks that have started and not completed.
    pub active_tasks: usize,
    /// Workloads that are registered here.
    pub pending_workloads: usize,
    /// Its performance, where the fastest device's is 1, times the part of its compute that is free.
    pub score: f32,
    /// How much its compute load rose for each of its last 10 samples; 0 with fewer than 3.
    pub trend: f32,
    /// Whether a reading of its utilisation went into this, as opposed to only what the caller has declared.
    pub measured: bool,
}

/// Counts for each device, in the order in which the balancer was given them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LoadStats {
    /// The index of the device that each position stands for.
    pub device_indexes: Vec<usize>,
    /// Tasks started.
    pub tasks_per_device: Vec<usize>,
    /// Microseconds that completed tasks took.
    pub time_per_device: Vec<u64>,
    /// Tasks that run now.
    pub active_tasks: Vec<usize>,
    /// Bytes that are registered now.
    pub memory_per_device: Vec<u64>,
    /// Workloads moved away.
    pub migrations_from: Vec<usize>,
    /// Workloads moved here.
    pub migrations_to: Vec<usize>,
}

impl fmt::Display for LoadStats {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "DEVICE     TASKS  ACTIVE     SECONDS    MEMORY  MOVED IN  MOVED OUT")?;
        let counts = itertools::izip!(
            &self.tasks_per_device,
            &self.active_tasks,
            &self.migrations_to,
            &self.migrations_from
        );
        for (index, (tasks, active, to, from), time, memory) in
            itertools::izip!(&self.device_indexes, counts, &self.time_per_device, &self.memory_per_device)
        {
            let (seconds, memory) = (*time as f64 / 1e6, Bytes(*memory).to_string());
            write!(out, "\n{index:>6}{tasks:>10}{active:>8}{seconds:>12.3}{memory:>10}{to:>10}{from:>11}")?;
        }
        Ok(())
    }
}

/// Work that lives on a device and could live on another.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct MigratableWorkload {
    /// Never used twice by one balancer.
    pub id: u64,
    /// The index of the device that it is on.
    pub source_device: usize,
    /// Bytes.
    pub memory_size: u64,
    /// The part of its device's compute that it takes, from 0 to 1. A move scales it by the devices' performance.
    pub compute_intensity: f32,
    /// Higher is more important, and is moved last.
    pub priority: u32,
    /// Since the balancer was made.
    pub created_at: Duration,
    /// It is being moved now.
    pub migrating: bool,
    /// It stays where it is until these workloads have been unregistered.
    pub dependencies: Vec<u64>,
}

/// One move, and whether it pays. Costs and benefits are in seconds.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct MigrationPlan {
    /// As it was when the plan was made.
    pub workload: MigratableWorkload,
    /// The index of the device that it leaves.
    pub source_device: usize,
    /// The index of the device that it goes to.
    pub target_device: usize,
    /// How long the transfer should take.
    pub estimated_cost: f64,
    /// The fall in the load of the busier of the two devices, times [`MigrationConfig::benefit_horizon_secs`].
    pub expected_benefit: f64,
    /// The benefit less the cost.
    pub net_benefit: f64,
    /// Since the balancer was made.
    pub created_at: Duration,
    /// It pays, the workload is large enough, and neither device is cooling down. Set it to force the move.
    pub approved: bool,
}

/// How one move went.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MigrationResult {
    /// If not, the workload is still on its source.
    pub success: bool,
    /// The index of the device that it was to leave.
    pub source_device: usize,
    /// The index of the device that it was to go to.
    pub target_device: usize,
    /// The workload's id, which a move doesn't change.
    pub workload_id: u64,
    /// How long the migrator took.
    pub transfer_time: Duration,
    /// As the migrator counted them; 0 after a failure.
    pub bytes_transferred: u64,
    /// What the migrator said, after a failure.
    pub error_message: Option<String>,
}

/// Why the balancer refused. A refusal changes nothing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each has its message")]
pub enum BalanceError {
    #[error("the balancer has no device that works; give it one, and see what `gpuyard doctor` says")]
    NoDevice,
    #[error("the balancer has no device with index {0}; use the `index()` of a device that it was given")]
    UnknownDevice(usize),
    #[error("device {0} has failed, and takes no work until it recovers")]
    DeviceFailed(usize),
    #[error("no workload {0} is registered; it may have been unregistered already")]
    UnknownWorkload(u64),
    #[error("workload {id} is on device {actual}, not {given}; it may have been moved")]
    WrongDevice { id: u64, given: usize, actual: usize },
    #[error("{} is needed, and at most {} is free; unregister a workload, or ask for less", Bytes(*needed), Bytes(*free))]
    NoRoom { needed: u64, free: u64 },
    #[error("workload {0} is being moved; try again when that is over")]
    Migrating(u64),
    #[error("workload {0} can't move until the workloads that it depends on are unregistered")]
    HasDependencies(u64),
    #[error("{0} moves are under way, which is max_pending_migrations; try again when one is over")]
    TooManyPending(usize),
    #[error("the plan is not approved; make a new one, or set `approved` to move all the same")]
    NotApproved,
    #[error(
        "another move has changed the loads since the plan was made, and it no longer pays; make a new one"
    )]
    Outdated,
    #[error("nothing can be moved without a migrator; give one with `LoadBalancer::with_migrator`")]
    NoMigrator,
    #[error("{0}")]
    InvalidValue(String),
}
