//! Turning one sample after another into figures.

mod counters;
mod gpus;
pub mod history;
mod levels;
mod types;
pub mod usage;

use std::collections::BTreeMap;
use std::time::Duration;

use self::counters::growth;
pub use self::counters::{Cpu, Energy, HostCounters, HostMemory, PerDevice, TaskCounters};
use self::levels::Levels;
pub use self::levels::pressure;
pub use self::types::{GpuMetrics, Metrics, NodeMemoryStats, SystemMetrics};
use crate::guard::Counted;
use crate::inventory::{DeviceKey, Inventory, possible};
use crate::ledger::Account;
use crate::units::{Bytes, Millis};

const MEGABYTE: f64 = (1 << 20) as f64;
/// A GPU is held idle after this long, unless the config says otherwise.
pub const IDLE_AFTER: Millis = Millis::seconds(60);
/// A context that does nothing can still show this much.
pub const IDLE_PERCENT: u32 = 1;

#[derive(Debug, Clone, Default)]
pub struct Sample<'a> {
    /// On a clock that never jumps.
    pub at: Duration,
    pub timestamp: Millis,
    pub host: HostCounters,
    pub inventory: Option<&'a Inventory>,
    /// Why the inventory is missing or stale.
    pub driver_problem: Option<String>,
    /// One for each device, where bookings are known.
    pub accounts: Option<&'a [Account]>,
    /// How many jobs have run out of each device's memory, where that is known.
    pub out_of_memory: Option<&'a BTreeMap<DeviceKey, u32>>,
    /// What guards have counted on each device, where that is known.
    pub counted: Option<&'a BTreeMap<DeviceKey, Counted>>,
}

#[derive(Debug, Default)]
pub struct Meter {
    host_name: String,
    pub idle_after: Millis,
    last: Option<(Duration, HostCounters)>,
    levels: Levels,
    /// How long each device that is held and idle had been so at the last sample.
    idle: BTreeMap<DeviceKey, Millis>,
    /// As of the last sample, if it had any.
    counted: Option<BTreeMap<DeviceKey, Counted>>,
}

fn rate(bytes: u64, time: Duration) -> Option<f32> {
    (!time.is_zero()).then(|| (bytes as f64 / MEGABYTE / time.as_secs_f64()) as f32)
}

/// Each GPU, followed by its MIG instances.
pub fn devices(gpus: &[GpuMetrics]) -> impl Iterator<Item = &GpuMetrics> {
    gpus.iter().flat_map(|gpu| [gpu].into_iter().chain(&gpu.mig_instances))
}

fn mean(values: impl Iterator<Item = f32>) -> Option<f32> {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

impl Meter {
    pub fn new(host_name: String) -> Self {
        Self { host_name, idle_after: IDLE_AFTER, ..Self::default() }
    }

    /// Before the first sample: these devices have been idle so long already, if they still are.
    pub fn assume_idle(&mut self, idle: &BTreeMap<DeviceKey, Millis>) {
        self.idle = idle.clone();
    }

    /// Notes the memory in use between two samples, for the peaks alone.
    pub fn glimpse(&mut self, host: Option<HostMemory>, inventory: Option<&Inventory>) {
        if let Some(memory) = host {
            self.levels.raise_peak(&self.host_name, memory.used);
        }
        for device in inventory.iter().flat_map(|inventory| &inventory.devices) {
            if let Some(memory) = device.memory {
                self.levels.raise_peak(&device.key().0, memory.used());
            }
        }
    }

    /// The first sample gives no rates.
    pub fn measure(&mut self, sample: Sample) -> Metrics {
        let (at, before) = self.last.take().unwrap_or((sample.at, HostCounters::default()));
        let (time, host) = (sample.at.saturating_sub(at), &sample.host);
        let memory = host.memory.map(|memory| self.host_memory(&sample, memory, before.memory, time));
        let gpus = self.gpus(&sample, time.into());
        self.counted = sample.counted.cloned();
        let current = gpus.iter().filter(|gpu| !gpu.stale);

        // A container's traffic shows on its veth and on the real port, so the larger sum counts it once.
        let network = growth(&before.physical_network, &host.physical_network)
            .max(growth(&before.virtual_network, &host.virtual_network));
        let microjoules =
            host.energy.iter().filter_map(|(zone, energy)| energy.since(*before.energy.get(zone)?));
        let host_watts = microjoules
            .filter(|_| !time.is_zero())
            .filter_map(|spent| possible::watts((spent as f64 / 1e6 / time.as_secs_f64()) as f32));
        let system = SystemMetrics {
            cpu_utilization: host
                .cpu
                .zip(before.cpu)
                .and_then(|(now, then)| now.percent_since(then, time.as_secs_f64())),
            memory_usage_mb: memory.as_ref().map(|memory| memory.allocated_memory_mb),
            gpu_utilization: mean(current.clone().filter_map(|gpu| gpu.utilization_percent)),
            gpu_memory_mb: current.clone().filter_map(gpus::megabytes_in_use).reduce(u64::saturating_add),
            network_bandwidth_mbps: network.and_then(|bytes| rate(bytes, time)),
            disk_io_mbps: growth(&before.disks, &host.disks).and_then(|bytes| rate(bytes, time)),
            temperature_celsius: current
                .clone()
                .flat_map(|gpu| [gpu.sensors.temperature_celsius, gpu.sensors.memory_temperature_celsius])
                .flatten()
                .chain(host.hottest_celsius)
                .reduce(f32::max),
            power_watts: current
                .filter_map(|gpu| gpu.sensors.power_watts)
                .chain(host_watts)
                .reduce(|sum, watts| sum + watts),
            timestamp_ms: sample.timestamp.0,
        };
        self.last = Some((sample.at, sample.host));
        let driver_version = sample.inventory.and_then(|inventory| inventory.driver_version.clone());
        Metrics { system, memory, gpus, driver_version, driver_problem: sample.driver_problem }
    }

    fn host_memory(
        &mut self,
        sample: &Sample,
        now: HostMemory,
        before: Option<HostMemory>,
        time: Duration,
    ) -> NodeMemoryStats {
        let mut stats =
            self.levels.measure(sample.at, sample.timestamp, self.host_name.clone(), now.total, now.used);
        if let Some((now, then)) = now.turnover.zip(before.and_then(|before| before.turnover)) {
            let since = |now: Bytes, then: Bytes| rate(now.0.checked_sub(then.0)?, time);
            stats.allocation_rate_mbps = since(now.0, then.0);
            stats.deallocation_rate_mbps = since(now.1, then.1);
        }
        NodeMemoryStats {
            pressure_score: now.stalled.unwrap_or(stats.pressure_score),
            fragmentation: now.scattered,
            allocation_failures: now.oom_kills.map(|kills| kills.try_into().unwrap_or(u32::MAX)),
            ..stats
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn second(at: u64, host: HostCounters) -> Sample<'static> {
        Sample { at: Duration::from_secs(at), timestamp: Millis::seconds(at), host, ..Sample::default() }
    }

    fn between(before: HostCounters, after: HostCounters) -> SystemMetrics {
        let mut meter = Meter::default();
        assert_eq!(
            meter.measure(second(0, before)).system,
            SystemMetrics::default(),
            "one sample has no rates"
        );
        meter.measure(second(2, after)).system
    }

    fn megabytes<const N: usize>(counts: [(&str, u64); N]) -> PerDevice {
        counts.map(|(name, count)| (name.to_owned(), count << 20)).into()
    }

    #[test]
    fn a_device_that_comes_goes_or_is_reset_spoils_only_its_own_count() {
        let disks = |disks| HostCounters { disks, ..HostCounters::default() };
        let before = disks(megabytes([("steady", 10), ("reset", 900), ("gone", 900)]));
        let after = disks(megabytes([("steady", 30), ("reset", 1), ("new", 900)]));
        assert_eq!(
            between(before, after),
            SystemMetrics { disk_io_mbps: Some(10.0), timestamp_ms: 2000, ..SystemMetrics::default() }
        );
    }

    #[test]
    fn traffic_through_a_veth_and_a_port_counts_once() {
        let network = |port, veth| HostCounters {
            physical_network: megabytes([("eth0", port)]),
            virtual_network: megabytes([("veth0", veth)]),
            ..HostCounters::default()
        };
        assert_eq!(between(network(0, 0), network(20, 20)).network_bandwidth_mbps, Some(10.0));
        assert_eq!(between(network(0, 0), network(0, 40)).network_bandwidth_mbps, Some(20.0));
    }

    #[test]
    fn energy_wraps_and_cpu_is_of_the_limit() {
        let counters = |joules: u64, used_us| HostCounters {
            energy: [(
                "package".to_owned(),
                Energy { microjoules: joules * 1_000_000, range: 1_000_000_000 },
            )]
            .into(),
            cpu: Some(Cpu::Limited { used_us, cpus: 0.5 }),
            ..HostCounters::default()
        };
        let system = between(counters(950, 0), counters(150, 500_000));
        assert_eq!((system.power_watts, system.cpu_utilization), (Some(100.0), Some(50.0)));
        let reset = between(counters(200, 9), counters(1, 0));
        assert_eq!((reset.power_watts, reset.cpu_utilization), (None, None));
    }

    #[test]
    fn the_peak_outlasts_the_use() {
        let mut meter = Meter::default();
        let [_, high, low] = [(0, 10), (1, 90), (2, 40)].map(|(at, used)| {
            let memory =
                Some(HostMemory { total: Bytes::mib(100), used: Bytes::mib(used), ..HostMemory::default() });
            meter.measure(second(at, HostCounters { memory, ..HostCounters::default() })).memory.unwrap()
        });
        assert!((high.pressure_score - 0.5).abs() < 1e-5 && high.allocation_rate_mbps == Some(80.0));
        assert_eq!(
            (low.peak_memory_mb, low.deallocation_rate_mbps, low.pressure_score),
            (90, Some(50.0), 0.0)
        );
    }
}
