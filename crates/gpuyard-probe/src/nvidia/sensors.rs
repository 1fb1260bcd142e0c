//! One GPU's sensors, error counts and per-process utilisation.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use gpuyard_core::inventory::{Device, GpuProcess, Health, possible};
use gpuyard_core::sensors::{Sensors, Throttle, recovery};
use nvml_wrapper::Device as Handle;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{Clock, EccCounter, MemoryError};
use nvml_wrapper::error::NvmlError;

use super::activity::Counters;
use super::events::Events;
use super::{Session, raw};
use crate::{Depth, host};

const MEMORY_TEMPERATURE_FIELD: u32 = 82;
const RECOVERY_ACTION_FIELD: u32 = 230;
/// How far back the first question about processes' utilisation goes.
const WINDOW_US: u64 = 2_000_000;

/// What is kept between one GPU's readings.
pub struct Watch {
    nvml: Session,
    events: Arc<Events>,
    /// Of the GPU that the rest is about.
    uuid: Option<String>,
    is_numa_node: Option<bool>,
    counters: Counters,
    read_at: Option<Instant>,
    sensors: Sensors,
    /// By pid; one that is missing did nothing.
    busy: Option<BTreeMap<u32, Option<u32>>>,
    newest_sample_us: u64,
}

impl Watch {
    pub fn new(nvml: Session, events: Arc<Events>) -> Self {
        Self {
            counters: Counters::new(nvml.clone()),
            nvml,
            events,
            uuid: None,
            is_numa_node: None,
            read_at: None,
            sensors: Sensors::default(),
            busy: None,
            newest_sample_us: 0,
        }
    }

    pub fn add_to(&mut self, gpu: &mut Device, handle: &Handle, depth: Depth) {
        if matches!(gpu.health, Health::Lost(_)) {
            return;
        }
        // The next GPU takes over this index when one drops off the list.
        if gpu.uuid.is_some() && gpu.uuid != self.uuid {
            *self = Self { uuid: gpu.uuid.clone(), ..Self::new(self.nvml.clone(), self.events.clone()) };
        }
        // A driver with no node to give may answer -1.
        let is_numa_node = || handle.numa_node_id().is_ok_and(|node| node != u32::MAX);
        gpu.is_numa_node = *self.is_numa_node.get_or_insert_with(is_numa_node);
        if depth.wants_sensors(self.read_at) {
            self.events.follow(gpu.index, handle);
            let activity =
                if depth == Depth::Activity { self.counters.read(handle) } else { self.sensors.activity };
            self.sensors = read(handle);
            self.read_at = Some(Instant::now());
            self.sensors.activity = activity;
            self.busy = match (
                gpu.processes.as_deref().unwrap_or_default(),
                gpu.utilization_percent.and_then(possible::percent),
            ) {
                ([], _) => None,
                // Asking costs an H200's driver 2 ms, and a process that is alone has the GPU's own figure.
                ([only], Some(percent)) if holds_all_memory(only, gpu) => {
                    Some([(only.pid, Some(percent))].into())
                }
                (_, whole) => self.busy_processes(handle, whole),
            };
        }
        gpu.sensors = self.sensors.clone();
        for process in gpu.processes.iter_mut().flatten() {
            process.utilization_percent =
                self.busy.as_ref().and_then(|busy| busy.get(&process.pid).copied().unwrap_or(Some(0)));
        }
    }

    fn busy_processes(&mut self, handle: &Handle, whole: Option<u32>) -> Option<BTreeMap<u32, Option<u32>>> {
        let since = self.newest_sample_us.max((host::now().0 * 1000).saturating_sub(WINDOW_US));
        let samples = match handle.process_utilization_stats(since) {
            Err(NvmlError::NotFound) => Vec::new(),
            other => other.ok()?,
        };
        let mut sums: BTreeMap<u32, (u32, u32)> = BTreeMap::new();
        for sample in samples.iter().filter(|sample| sample.pid != 0) {
            let (sum, count) = sums.entry(sample.pid).or_default();
            if let Some(percent) = possible::percent(sample.sm_util) {
                *sum += percent;
                *count += 1;
            }
        }
        self.newest_sample_us = samples.iter().map(|sample| sample.timestamp).max().unwrap_or(0);
        // Samples can lag by seconds, so their absence means idleness only if the GPU as a whole is idle.
        let means = sums.iter().map(|(pid, (sum, count))| (*pid, sum.checked_div(*count)));
        (!sums.is_empty() || whole == Some(0)).then(|| means.collect())
    }
}

/// In a container the list may lack other containers' processes, whose contexts would take more than this margin.
fn holds_all_memory(process: &GpuProcess, gpu: &Device) -> bool {
    const MARGIN: u64 = 64 << 20;
    process
        .memory
        .zip(gpu.memory)
        .is_some_and(|(own, memory)| own <= memory.total && (memory.used() - own).0 < MARGIN)
}

fn read(handle: &Handle) -> Sensors {
    let watts = |milliwatts: u32| milliwatts as f32 / 1000.0;
    let ecc = |kind| handle.total_ecc_errors(kind, EccCounter::Volatile).ok();
    let [memory_celsius, action] = raw::fields(handle, [MEMORY_TEMPERATURE_FIELD, RECOVERY_ACTION_FIELD]);
    let mut sensors = Sensors::default();
    sensors.temperature_celsius = raw::temperature(handle).ok();
    // A card without that sensor may answer 0.
    sensors.memory_temperature_celsius =
        memory_celsius.filter(|celsius| *celsius > 0).map(|celsius| celsius as f32);
    sensors.power_watts = handle.power_usage().ok().map(watts);
    sensors.power_limit_watts = handle.enforced_power_limit().ok().map(watts);
    sensors.energy_joules =
        handle.total_energy_consumption().ok().map(|millijoules| millijoules as f64 / 1000.0);
    sensors.core_clock_mhz = handle.clock_info(Clock::SM).ok();
    sensors.memory_clock_mhz = handle.clock_info(Clock::Memory).ok();
    sensors.encoder_percent = handle.encoder_utilization().ok().map(|info| info.utilization);
    sensors.decoder_percent = handle.decoder_utilization().ok().map(|info| info.utilization);
    sensors.fan_percent = handle.fan_speed(0).ok();
    sensors.pcie_replays = handle.pcie_replay_counter().ok().map(u64::from);
    sensors.throttling =
        raw::clock_reasons(handle).ok().map(ThrottleReasons::from_bits_truncate).map(throttling);
    sensors.ecc_corrected = ecc(MemoryError::Corrected);
    sensors.ecc_uncorrected = ecc(MemoryError::Uncorrected);
    sensors.remapped_rows = raw::remapped_rows(handle).ok();
    (sensors.needs_recovery, sensors.imex_needs_recovery) = action.and_then(recovery).unzip();
    sensors
}

/// The other reasons are settings, or idleness.
fn throttling(reasons: ThrottleReasons) -> Vec<Throttle> {
    let causes = [
        (ThrottleReasons::SW_POWER_CAP, Throttle::PowerCap),
        (ThrottleReasons::SW_THERMAL_SLOWDOWN | ThrottleReasons::HW_THERMAL_SLOWDOWN, Throttle::Thermal),
        (ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN, Throttle::PowerBrake),
        (ThrottleReasons::HW_SLOWDOWN, Throttle::Hardware),
    ];
    causes.into_iter().filter(|(bits, _)| reasons.intersects(*bits)).map(|(_, cause)| cause).collect()
}
