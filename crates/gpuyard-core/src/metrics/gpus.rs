//! Each GPU's figures.

use super::{GpuMetrics, IDLE_PERCENT, Meter, NodeMemoryStats, Sample, rate};
use crate::inventory::{Device, DeviceKey};
use crate::units::{Bytes, Millis};

/// A GPU in MIG mode tells its total only to root.
pub fn megabytes_in_use(gpu: &GpuMetrics) -> Option<u64> {
    let own = gpu.memory.as_ref().map(|memory| memory.allocated_memory_mb);
    // Compute instances of one GPU instance all report its memory.
    let distinct = gpu.mig_instances.iter().enumerate().filter(|(position, instance)| {
        let is_twin =
            |other: &GpuMetrics| other.gpu_instance.is_some() && other.gpu_instance == instance.gpu_instance;
        !gpu.mig_instances[..*position].iter().any(is_twin)
    });
    own.or_else(|| {
        distinct.filter_map(|(_, instance)| megabytes_in_use(instance)).reduce(u64::saturating_add)
    })
}

/// No driver shows the gaps inside a GPU, and its virtual addresses hide most of them from programs. What strands
/// memory is the remainder that is too small for the next process, so the processes that are here stand for that one.
fn fragmentation(device: &Device, free: Bytes, sizes: &[Bytes]) -> Option<f32> {
    let mut computing = device.processes.as_ref()?.iter().filter(|process| !process.graphics).peekable();
    if computing.peek().is_none() {
        return Some(0.0);
    }
    let too_large = sizes.iter().filter(|size| **size > free).count();
    computing.all(|process| process.memory.is_some()).then(|| too_large as f32 / sizes.len() as f32)
}

impl Meter {
    pub(super) fn gpus(&mut self, sample: &Sample, time: Millis) -> Vec<GpuMetrics> {
        let devices = sample.inventory.map_or(&[][..], |inventory| &inventory.devices);
        let processes = devices.iter().flat_map(|device| device.processes.iter().flatten());
        let sizes: Vec<Bytes> =
            processes.filter(|process| !process.graphics).filter_map(|process| process.memory).collect();
        let mut gpus: Vec<GpuMetrics> = Vec::new();
        for idle in self.idle.values_mut() {
            *idle += time;
        }
        for (position, device) in devices.iter().enumerate() {
            let account = sample.accounts.and_then(|accounts| accounts.get(position));
            let booked =
                account.map(|account| account.holders.iter().filter_map(|holder| holder.booked).sum());
            let mut metrics = self.gpu(sample, device, booked, &sizes);
            if let Some(memory) = &mut metrics.memory {
                self.add_counts(memory, sample, &device.key(), time);
            }
            match gpus.last_mut() {
                Some(parent) if device.is_mig_instance() => parent.mig_instances.push(metrics),
                _ => gpus.push(metrics),
            }
        }
        gpus
    }

    /// Readings show only what has changed between them, and guards see what came and went.
    fn add_counts(&mut self, memory: &mut NodeMemoryStats, sample: &Sample, key: &DeviceKey, time: Millis) {
        let Some(now) = sample.counted.and_then(|counted| counted.get(key)) else { return };
        let failures = u32::try_from(now.turnover.failures).unwrap_or(u32::MAX);
        memory.allocation_failures = Some(memory.allocation_failures.unwrap_or(0).saturating_add(failures));
        self.levels.raise_peak(&key.0, now.peak);
        memory.peak_memory_mb = memory.peak_memory_mb.max(now.peak.0 >> 20);

        let Some(earlier) = &self.counted else { return };
        let before = earlier.get(key).copied().unwrap_or_default().turnover;
        // Use outside guarded jobs still shows in the net change.
        let at_least =
            |net: Option<f32>, counted: Bytes| Some(net?.max(rate(counted.0, time.as_duration())?));
        memory.allocation_rate_mbps =
            at_least(memory.allocation_rate_mbps, now.turnover.allocated - before.allocated);
        memory.deallocation_rate_mbps =
            at_least(memory.deallocation_rate_mbps, now.turnover.freed - before.freed);
    }

    fn gpu(
        &mut self,
        sample: &Sample,
        device: &Device,
        booked: Option<Bytes>,
        sizes: &[Bytes],
    ) -> GpuMetrics {
        let (key, stale) = (device.key(), device.stale);
        let memory = device.memory.filter(|memory| !memory.unified).map(|memory| {
            let stats = self.levels.measure(
                sample.at,
                sample.timestamp,
                key.0.clone(),
                memory.capacity(),
                memory.used(),
            );
            NodeMemoryStats {
                fragmentation: fragmentation(device, memory.free + device.retained(), sizes),
                allocation_failures: sample
                    .out_of_memory
                    .map(|counts| counts.get(&key).copied().unwrap_or(0)),
                allocation_rate_mbps: stats.allocation_rate_mbps.filter(|_| !stale),
                deallocation_rate_mbps: stats.deallocation_rate_mbps.filter(|_| !stale),
                timestamp_ms: device.read_ms.unwrap_or(stats.timestamp_ms),
                ..stats
            }
        });

        let held =
            booked > Some(Bytes::ZERO) || device.processes.iter().flatten().any(|process| !process.graphics);
        let idle =
            if held && !stale && device.utilization_percent.is_some_and(|percent| percent <= IDLE_PERCENT) {
                Some(*self.idle.entry(key).or_default())
            } else {
                self.idle.remove(&key);
                None
            };
        GpuMetrics {
            index: device.index,
            mig_slot: device.label().mig,
            gpu_instance: device.gpu_instance,
            uuid: device.uuid.clone(),
            name: device.name.clone(),
            bus_id: device.bus_id.clone(),
            minor: device.minor,
            problem: device.ailment(),
            concerns: device.concerns(sample.timestamp.0),
            stale,
            read_ms: device.read_ms,
            utilization_percent: device.utilization_percent.map(|percent| percent as f32),
            idle_ms: idle.map(|idle| idle.0),
            held_idle: idle.is_some_and(|idle| idle >= self.idle_after),
            sensors: device.sensors.clone(),
            xids: device.xids.clone(),
            memory,
            memory_bytes: device.memory,
            booked_bytes: booked.map(|booked| booked.0),
            mig_instances: Vec::new(),
        }
    }
}
