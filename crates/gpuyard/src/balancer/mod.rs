//! [`LoadBalancer`]: the core's balance, with a lock, a clock and live readings.

mod device;
#[cfg(feature = "migrators")]
mod live;
mod migration;
#[cfg(feature = "migrators")]
mod restart;
mod sampler;

use std::collections::BTreeSet;
use std::fmt;
use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use gpuyard_core::load_balancer::{
    Balance, BalanceError, DeviceLoad, LoadStats, MigratableWorkload, Reading, SelectionStrategy,
};

pub use self::device::GpuDevice;
#[cfg(feature = "migrators")]
pub use self::live::LiveMigrator;
pub use self::migration::{Migrator, MigratorError};
#[cfg(feature = "migrators")]
pub use self::restart::RestartMigrator;

type Result<T> = std::result::Result<T, BalanceError>;

/// Spreads a program's own work over GPUs, in its own process. It needs no daemon, and threads can share it.
///
/// A **task** is short, and runs where it starts. A **workload** holds memory and can be moved, by a [`Migrator`].
/// Devices are named by their [`GpuDevice::index`]. No method calls the driver, or panics on what it is given.
///
/// ```
/// use std::sync::Arc;
/// use gpuyard::{GpuDevice, LoadBalancer, SelectionStrategy};
///
/// // Or `GpuDevice::discover()?`, for this machine's.
/// let devices = (0..2).map(|index| Arc::new(GpuDevice::new(index, "L4", 24 << 30))).collect();
/// let balancer = LoadBalancer::new(devices, SelectionStrategy::LeastLoaded);
///
/// let first = balancer.select_device()?;
/// balancer.task_started(first.index());
/// assert_ne!(balancer.select_device()?.index(), first.index());
/// balancer.task_completed(first.index(), 1500);
/// assert_eq!(balancer.get_stats().time_per_device, [1500, 0]);
/// # Ok::<(), gpuyard::BalanceError>(())
/// ```
pub struct LoadBalancer {
    devices: Vec<Arc<GpuDevice>>,
    strategy: SelectionStrategy,
    migrator: Option<Box<dyn Migrator>>,
    made: Instant,
    state: Mutex<State>,
}

struct State {
    balance: Balance,
    /// For each device, how many readings have been taken in, and when the last expires.
    seen: Vec<(u64, Option<Instant>)>,
}

impl fmt::Debug for LoadBalancer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("LoadBalancer")
            .field("devices", &self.devices)
            .field("strategy", &self.strategy)
            .finish_non_exhaustive()
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn thread_number() -> u64 {
    static THREADS: AtomicU64 = AtomicU64::new(0);
    thread_local!(static NUMBER: u64 = THREADS.fetch_add(1, Ordering::Relaxed));
    NUMBER.try_with(|number| *number).unwrap_or(0)
}

/// Choosing devices, and following their load.
impl LoadBalancer {
    /// Of devices with the same index, only the first is used.
    pub fn new(mut devices: Vec<Arc<GpuDevice>>, strategy: SelectionStrategy) -> Self {
        let mut indexes = BTreeSet::new();
        devices.retain(|device| indexes.insert(device.index()));
        let balance = Balance::new(&devices.iter().map(|device| device.spec()).collect::<Vec<_>>());
        let state = Mutex::new(State { balance, seen: vec![(0, None); devices.len()] });
        Self { devices, strategy, migrator: None, made: Instant::now(), state }
    }

    /// The state, with the latest readings in it.
    fn current(&self) -> MutexGuard<'_, State> {
        let mut guard = locked(&self.state);
        let State { balance, seen } = &mut *guard;
        let mut now = None;
        for (position, (device, (count, expires))) in self.devices.iter().zip(seen).enumerate() {
            device.feed.catch_up(count, |reading, good_until| {
                balance.observe(position, reading);
                *expires = good_until;
            });
            if expires.take_if(|expires| *expires < *now.get_or_insert_with(Instant::now)).is_some() {
                balance.observe(position, Reading::default());
            }
        }
        guard
    }

    /// How many devices it has, failed ones included.
    pub fn device_count(&self) -> usize {
        self.devices.len()
    }

    /// Chooses a device by the strategy. That books nothing: follow it with [`Self::task_started`].
    ///
    /// # Errors
    /// If no device works.
    pub fn select_device(&self) -> Result<Arc<GpuDevice>> {
        self.suggest_device(0)
    }

    /// Chooses the device with the highest [`DeviceLoad::score`] times what its combined load leaves.
    ///
    /// # Errors
    /// If no device works.
    pub fn select_weighted(&self) -> Result<Arc<GpuDevice>> {
        let position = self.current().balance.select_weighted()?;
        Ok(Arc::clone(&self.devices[position]))
    }

    /// Chooses by the strategy, among the devices that have `estimated_memory` bytes free. That books nothing: follow
    /// it with [`Self::register_workload`].
    ///
    /// ```
    /// # use std::sync::Arc;
    /// # use gpuyard::{GpuDevice, LoadBalancer, SelectionStrategy};
    /// let devices = vec![Arc::new(GpuDevice::new(0, "L4", 24 << 30)), Arc::new(GpuDevice::new(1, "A100", 80 << 30))];
    /// let balancer = LoadBalancer::new(devices, SelectionStrategy::RoundRobin);
    /// let device = balancer.suggest_device(50 << 30)?;
    /// let model = balancer.register_workload(device.index(), 50 << 30, 0.5, 0)?;
    /// assert!(balancer.suggest_device(50 << 30).is_err());
    /// balancer.unregister_workload(device.index(), model)?;
    /// # Ok::<(), gpuyard::BalanceError>(())
    /// ```
    ///
    /// # Errors
    /// If none has. A device that reports no memory figures never has.
    pub fn suggest_device(&self, estimated_memory: u64) -> Result<Arc<GpuDevice>> {
        let position = self.current().balance.select(self.strategy, thread_number(), estimated_memory)?;
        Ok(Arc::clone(&self.devices[position]))
    }

    /// Every device's load, in the order in which they were given.
    pub fn get_device_loads(&self) -> Vec<DeviceLoad> {
        self.current().balance.loads()
    }

    /// The devices above the overload threshold; those whose workloads' intensities add up to more than 1; and those
    /// that are read as 95% busy with several tasks or workloads.
    pub fn identify_overloaded_devices(&self) -> Vec<DeviceLoad> {
        self.current().balance.overloaded()
    }

    /// The working devices below the underutilisation threshold.
    pub fn identify_underutilized_devices(&self) -> Vec<DeviceLoad> {
        self.current().balance.underused()
    }

    /// Whether the highest and lowest loads differ by more than the imbalance threshold. Here, as in planning, a load
    /// counts its workloads' intensities in full, even past 1.
    pub fn is_imbalanced(&self) -> bool {
        self.current().balance.is_imbalanced()
    }

    /// A device's [`DeviceLoad::compute_utilization`]; 0 for an unknown index.
    pub fn get_device_utilization(&self, device_index: usize) -> f32 {
        self.current().balance.utilization(device_index).unwrap_or(0.0)
    }

    /// The mean of that over the devices that work; 0 if none does.
    pub fn get_cluster_utilization(&self) -> f32 {
        self.current().balance.mean_utilization()
    }

    /// Books a workload of `memory_size` bytes that keeps the device `compute_intensity` busy, and returns its id.
    /// Register it before allocating, or a reading may count its memory a second time.
    ///
    /// # Errors
    /// If the device is unknown, the intensity is not from 0 to 1, the device's workloads would then exceed its
    /// memory, or a million are registered already.
    pub fn register_workload(
        &self,
        device_index: usize,
        memory_size: u64,
        compute_intensity: f32,
        priority: u32,
    ) -> Result<u64> {
        self.current().balance.register(MigratableWorkload {
            source_device: device_index,
            memory_size,
            compute_intensity,
            priority,
            created_at: self.made.elapsed(),
            ..MigratableWorkload::default()
        })
    }

    /// Forgets a workload, which frees those that depend on it to move.
    ///
    /// # Errors
    /// If it isn't on that device, or is being moved. [`Self::workload`] says where it is.
    pub fn unregister_workload(&self, device_index: usize, id: u64) -> Result<()> {
        self.current().balance.unregister(device_index, id)
    }

    /// A workload as it is now.
    ///
    /// # Errors
    /// If it isn't registered.
    pub fn workload(&self, id: u64) -> Result<MigratableWorkload> {
        self.current().balance.workload(id).cloned()
    }

    /// Keeps workload `id` from being moved until workload `on` is unregistered.
    ///
    /// # Errors
    /// If either isn't registered, or they are the same.
    pub fn add_dependency(&self, id: u64, on: u64) -> Result<()> {
        self.current().balance.add_dependency(id, on)
    }

    /// Counts a task as running on a device. An unknown index is ignored.
    pub fn task_started(&self, device_index: usize) {
        _ = self.current().balance.start_task(device_index);
    }

    /// Counts one as over. An unknown index is ignored, and so is a device on which no task runs.
    pub fn task_completed(&self, device_index: usize, duration_us: u64) {
        _ = self.current().balance.complete_task(device_index, duration_us);
    }

    /// The counts since it was made or last reset.
    pub fn get_stats(&self) -> LoadStats {
        self.current().balance.stats()
    }

    /// Prints [`Self::get_stats`] as a table on standard output, if that can be written.
    pub fn print_stats(&self) {
        _ = writeln!(std::io::stdout(), "{}", self.get_stats());
    }

    /// Zeroes the counts of tasks, time and moves. What runs or is registered stays, and so does what has been
    /// learned about transfer costs.
    pub fn reset_stats(&self) {
        self.current().balance.reset_stats();
    }
}
