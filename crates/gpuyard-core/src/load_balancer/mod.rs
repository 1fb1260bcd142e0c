//! Spreading one program's work over its GPUs: the state and the decisions behind the library's `LoadBalancer`.
//!
//! Devices are ranked by the rules that the scheduler's policies of the same names use. Methods take a device's own
//! index, and those that choose a device give its position in the list.

mod device;
mod migration;
mod types;

use std::collections::BTreeMap;
use std::time::Duration;

use self::device::{Counts, Device};
pub use self::device::{Reading, Spec};
use self::migration::Totals;
pub use self::migration::Transfer;
pub use self::types::*;
use crate::moves::cost::{Costs, Rests};
use crate::placement::spread;

const TREND_SAMPLES: usize = 10;
const FLAT_OUT: f32 = 0.95;
const MOST_WORKLOADS: usize = 1_000_000;

type Result<T> = std::result::Result<T, BalanceError>;

#[derive(Debug, Default)]
pub struct Balance {
    devices: Vec<Device>,
    config: MigrationConfig,
    workloads: BTreeMap<u64, MigratableWorkload>,
    /// For each workload, those that have been said to depend on it.
    dependents: BTreeMap<u64, Vec<u64>>,
    rests: Rests<9>,
    last_id: u64,
    turn: u32,

    /// By the positions of source and target.
    costs: Costs<(usize, usize)>,
    totals: Totals,
}

impl Balance {
    /// Performance counts only if every device's is known.
    pub fn new(specs: &[Spec]) -> Self {
        let fastest =
            specs.iter().try_fold(f32::MIN_POSITIVE, |fastest, spec| Some(fastest.max(spec.performance?)));
        let device = |spec: &Spec| {
            Device::new(&Spec { performance: fastest.and(spec.performance), ..*spec }, fastest.unwrap_or(1.0))
        };
        Self { devices: specs.iter().map(device).collect(), ..Self::default() }
    }

    pub fn config(&self) -> &MigrationConfig {
        &self.config
    }

    pub fn configure(&mut self, config: MigrationConfig) -> Result<()> {
        config.check().map(|()| self.config = config)
    }

    pub fn observe(&mut self, position: usize, reading: Reading) {
        if let Some(device) = self.devices.get_mut(position) {
            device.observe(reading, self.config.history_window_size);
        }
    }

    pub fn position(&self, index: usize) -> Result<usize> {
        self.devices.iter().position(|device| device.index == index).ok_or(BalanceError::UnknownDevice(index))
    }

    fn working(&self) -> impl Iterator<Item = (usize, &Device)> + Clone {
        self.devices.iter().enumerate().filter(|(_, device)| !device.reading.failed)
    }

    /// The best of the devices with `bytes` free. `affinity` stands for the caller's thread.
    pub fn select(&mut self, strategy: SelectionStrategy, affinity: u64, bytes: u64) -> Result<usize> {
        let rank = |(position, device): &(usize, &Device)| match strategy {
            SelectionStrategy::RoundRobin => spread::round_robin(*position as u32, self.turn),
            SelectionStrategy::LeastLoaded => device.load().least_loaded(),
            SelectionStrategy::BestScore => device.load().best_score(),
            SelectionStrategy::Affinity => spread::affinity(*position as u32, affinity),
        };
        let best = self.working().filter(|(_, device)| device.free() >= bytes).min_by_key(rank);
        let (position, _) = best.ok_or_else(|| {
            let most = self.working().map(|(_, device)| device.free()).max();
            most.map_or(BalanceError::NoDevice, |free| BalanceError::NoRoom { needed: bytes, free })
        })?;
        self.turn = position as u32 + 1;
        Ok(position)
    }

    pub fn select_weighted(&self) -> Result<usize> {
        let best =
            self.working().min_by_key(|(_, device)| device.load().weighted(self.config.compute_share()));
        best.map(|(position, _)| position).ok_or(BalanceError::NoDevice)
    }

    fn describe(&self, device: &Device) -> DeviceLoad {
        let load = device.load();
        DeviceLoad {
            device_index: device.index,
            compute_utilization: load.compute,
            memory_utilization: load.memory,
            combined_load: load.combined(self.config.compute_share()).min(1.0),
            active_tasks: device.active_tasks,
            pending_workloads: device.workloads,
            score: if device.reading.failed { 0.0 } else { load.score() },
            trend: device.trend(TREND_SAMPLES),
            measured: device.reading.utilization.is_some(),
        }
    }

    fn pressure(&self, device: &Device) -> f32 {
        device.pressure(self.config.compute_share())
    }

    /// Compute alone never makes a combined load of 0.8, so being asked for more than it has counts too.
    fn is_overloaded(&self, device: &Device) -> bool {
        let contended = device.reading.utilization >= Some(FLAT_OUT) && device.load().jobs > 1;
        self.pressure(device) > self.config.overload_threshold || device.demand() > 1.001 || contended
    }

    fn is_underused(&self, device: &Device) -> bool {
        !device.reading.failed && self.pressure(device) < self.config.underutilization_threshold
    }

    pub fn loads(&self) -> Vec<DeviceLoad> {
        self.devices.iter().map(|device| self.describe(device)).collect()
    }

    pub fn overloaded(&self) -> Vec<DeviceLoad> {
        self.devices
            .iter()
            .filter(|device| self.is_overloaded(device))
            .map(|device| self.describe(device))
            .collect()
    }

    pub fn underused(&self) -> Vec<DeviceLoad> {
        self.devices
            .iter()
            .filter(|device| self.is_underused(device))
            .map(|device| self.describe(device))
            .collect()
    }

    pub fn is_imbalanced(&self) -> bool {
        let pressures = self.working().map(|(_, device)| self.pressure(device));
        let extremes = pressures.clone().reduce(f32::max).zip(pressures.reduce(f32::min));
        extremes.is_some_and(|(highest, lowest)| highest - lowest > self.config.min_imbalance_threshold)
    }

    pub fn utilization(&self, index: usize) -> Result<f32> {
        Ok(self.devices[self.position(index)?].load().compute)
    }

    pub fn mean_utilization(&self) -> f32 {
        self.working().map(|(_, device)| device.load().compute).fold(0.0, |sum, busy| sum + busy)
            / self.working().count().max(1) as f32
    }

    /// Outside use is no bar, since a caller who allocated first would be refused on account of its own memory.
    pub fn register(&mut self, workload: MigratableWorkload) -> Result<u64> {
        within("compute_intensity", workload.compute_intensity, 0.0, 1.0)?;
        within("the number of workloads", self.workloads.len() as f64 + 1.0, 0.0, MOST_WORKLOADS as f64)?;
        let position = self.position(workload.source_device)?;
        let device = &mut self.devices[position];
        let free = device
            .capacity
            .unwrap_or(u64::MAX)
            .saturating_sub(device.registered)
            .saturating_sub(device.incoming);
        if workload.memory_size > free {
            return Err(BalanceError::NoRoom { needed: workload.memory_size, free });
        }
        device.add(workload.memory_size, workload.compute_intensity);
        self.last_id += 1;
        self.workloads.insert(self.last_id, MigratableWorkload { id: self.last_id, ..workload });
        Ok(self.last_id)
    }

    pub fn workload(&self, id: u64) -> Result<&MigratableWorkload> {
        self.workloads.get(&id).ok_or(BalanceError::UnknownWorkload(id))
    }

    /// The workload, if it is on the device with that index and at rest.
    fn resting(&self, index: usize, id: u64) -> Result<&MigratableWorkload> {
        self.position(index)?;
        match self.workload(id)? {
            workload if workload.migrating => Err(BalanceError::Migrating(id)),
            workload if workload.source_device == index => Ok(workload),
            workload => Err(BalanceError::WrongDevice { id, given: index, actual: workload.source_device }),
        }
    }

    pub fn unregister(&mut self, index: usize, id: u64) -> Result<()> {
        let (position, gone) = (self.position(index)?, self.resting(index, id)?.clone());
        self.devices[position].remove(gone.memory_size, gone.compute_intensity);
        self.workloads.remove(&id);
        self.rests.forget(id);
        for dependent in self.dependents.remove(&id).unwrap_or_default() {
            self.workloads.entry(dependent).and_modify(|other| other.dependencies.retain(|on| *on != id));
        }
        for on in gone.dependencies {
            self.dependents.entry(on).and_modify(|others| others.retain(|other| *other != id));
        }
        Ok(())
    }

    pub fn add_dependency(&mut self, id: u64, on: u64) -> Result<()> {
        self.workload(on)?;
        if id == on {
            return Err(BalanceError::InvalidValue(format!("workload {id} can't depend on itself")));
        }
        if !self.workload(id)?.dependencies.contains(&on) {
            self.workloads.entry(id).and_modify(|workload| workload.dependencies.push(on));
            self.dependents.entry(on).or_default().push(id);
        }
        Ok(())
    }

    pub fn start_task(&mut self, index: usize) -> Result<()> {
        self.position(index).map(|position| self.devices[position].start_task())
    }

    pub fn complete_task(&mut self, index: usize, duration_us: u64) -> Result<()> {
        self.position(index).map(|position| self.devices[position].complete_task(duration_us))
    }

    pub fn stats(&self) -> LoadStats {
        fn each<T>(devices: &[Device], figure: impl Fn(&Device) -> T) -> Vec<T> {
            devices.iter().map(figure).collect()
        }
        LoadStats {
            device_indexes: each(&self.devices, |device| device.index),
            tasks_per_device: each(&self.devices, |device| device.counts.tasks),
            time_per_device: each(&self.devices, |device| device.counts.time_us),
            active_tasks: each(&self.devices, |device| device.active_tasks),
            memory_per_device: each(&self.devices, |device| device.registered),
            migrations_from: each(&self.devices, |device| device.counts.moved_from),
            migrations_to: each(&self.devices, |device| device.counts.moved_to),
        }
    }

    /// Attempts, successes, and the mean seconds of a success.
    pub fn migration_stats(&self) -> (usize, usize, f64) {
        let Totals { attempts, successes, time } = self.totals;
        (attempts, successes, time.as_secs_f64() / successes.max(1) as f64)
    }

    pub fn reset_stats(&mut self) {
        self.totals = Totals::default();
        for device in &mut self.devices {
            device.counts = Counts::default();
        }
    }

    /// The moves under way, each of which has two ends.
    fn pending(&self) -> usize {
        self.devices.iter().map(|device| device.moving).sum::<usize>() / 2
    }

    fn is_cooling(&self, device: &Device, now: Duration) -> bool {
        let cooldown = Duration::from_secs(self.config.migration_cooldown_secs);
        device.moving > 0 || device.last_moved.is_some_and(|moved| now.saturating_sub(moved) < cooldown)
    }
}
