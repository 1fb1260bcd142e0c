//! What each job, and each process outside any job, uses.

mod shares;
mod types;

use std::collections::BTreeMap;
use std::time::Duration;

use self::shares::Share;
pub use self::shares::uses_on;
pub use self::types::{Consumer, GpuUse, Origin, PodUse, Totals};
use super::{IDLE_PERCENT, TaskCounters, mean};
use crate::inventory::DeviceKey;
use crate::ledger::{Account, Holder, Owner};
use crate::units::{Bytes, Millis};

/// A job or a process to measure.
#[derive(Debug, Clone)]
pub struct Subject {
    /// Tells it from every other, now and later.
    pub key: String,
    pub holds_as: HoldsAs,
    pub counters: TaskCounters,
    /// Who it is, and what it had used before it was first seen here.
    pub known: Consumer,
}

/// How to find it among an account's holders.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum HoldsAs {
    Tenant(usize),
    Pid(u32),
}

impl HoldsAs {
    pub fn of(holder: &Holder) -> Option<Self> {
        match holder.owner {
            Owner::Process { pid, .. } | Owner::Unknown { pid } => Some(Self::Pid(pid)),
            Owner::Job(_) | Owner::Claim { .. } => holder.tenant.map(Self::Tenant),
        }
    }
}

#[derive(Debug, Default)]
pub struct Tracker {
    at: Option<Duration>,
    joules: BTreeMap<DeviceKey, f64>,
    subjects: BTreeMap<String, (TaskCounters, Totals)>,
}

fn add<T: std::ops::Add<Output = T> + Default>(total: &mut Option<T>, more: Option<T>) {
    if let Some(more) = more {
        *total = Some(total.take().unwrap_or_default() + more);
    }
}

impl Tracker {
    pub fn measure(
        &mut self,
        at: Duration,
        accounts: &[Account],
        subjects: Vec<Subject>,
        idle_after: Millis,
    ) -> Vec<Consumer> {
        let time = self.at.replace(at).map_or(Duration::ZERO, |before| at.saturating_sub(before));
        let mut shares = shares::divide(accounts, time, &mut self.joules);
        let mut earlier = std::mem::take(&mut self.subjects);
        let measure = |Subject { key, holds_as, counters, known: mut consumer }| {
            // What went before a newcomer is not its doing.
            let (before, time) = match earlier.remove(&key) {
                Some((before, totals)) => {
                    consumer.totals = totals;
                    (before, time)
                }
                None => (TaskCounters::default(), Duration::ZERO),
            };
            consumer.count_host(before, counters, time);
            consumer.count_gpus(shares.remove(&holds_as).unwrap_or_default(), time);
            consumer.held_idle = consumer.totals.idle_ms.is_some_and(|idle| idle >= idle_after);
            self.subjects.insert(key, (counters, consumer.totals.clone()));
            consumer
        };
        subjects.into_iter().map(measure).collect()
    }
}

impl Consumer {
    fn count_host(&mut self, before: TaskCounters, now: TaskCounters, time: Duration) {
        let rate = |then: Option<u64>, now: Option<u64>| {
            (!time.is_zero()).then_some(now?.saturating_sub(then?) as f64 / time.as_secs_f64())
        };
        let ((read, written), (read_before, written_before)) = (now.io.unzip(), before.io.unzip());
        let is_steady = !now.io_jumped;
        let flow = |then: Option<Bytes>, now: Option<Bytes>| {
            rate(then.map(|n| n.0), now.map(|n| n.0)).map(|n| n as u64).filter(|_| is_steady)
        };
        self.cpu_cores = rate(before.cpu_us, now.cpu_us)
            .filter(|_| !now.cpu_jumped)
            .map(|microseconds| (microseconds / 1e6) as f32);
        self.ram_bytes = now.ram;
        self.read_bytes_per_second = flow(read_before, read);
        self.written_bytes_per_second = flow(written_before, written);
        self.totals.include(now);
    }

    fn count_gpus(&mut self, shares: Vec<Share>, time: Duration) {
        let totals = &mut self.totals;
        let uses = shares.iter().map(|share| &share.used);
        let percents = uses.clone().filter_map(|used| used.utilization_percent);
        self.gpu_memory_bytes =
            uses.clone().map(|used| used.memory_bytes).sum::<Option<Bytes>>().filter(|_| !shares.is_empty());
        self.gpu_utilization_percent = mean(percents.clone().map(|percent| percent as f32));
        self.gpu_power_watts = shares.iter().filter_map(|share| share.watts).reduce(|sum, watts| sum + watts);

        let span = Millis::from(time);
        totals.count_untouched(uses.clone(), span);
        totals.gpu_memory_peak_bytes =
            uses.filter_map(|used| used.memory_bytes).max().max(totals.gpu_memory_peak_bytes);
        if let Some(percent) = self.gpu_utilization_percent.filter(|_| span > Millis::ZERO) {
            totals.measured_ms += span;
            let so_far = totals.gpu_utilization_mean_percent.unwrap_or(percent);
            let weight = span.0 as f64 / totals.measured_ms.0 as f64;
            totals.gpu_utilization_mean_percent =
                Some(so_far + (f64::from(percent - so_far) * weight) as f32);
        }
        for share in shares.iter().filter(|_| !time.is_zero()) {
            add(&mut totals.gpu_energy_joules, share.joules);
            totals.energy_apportioned |= share.joules.is_some() && share.apportioned;
        }
        let is_idle =
            |share: &Share| share.used.utilization_percent.is_some_and(|percent| percent <= IDLE_PERCENT);
        let idle = shares.iter().any(|share| share.computes) && shares.iter().all(is_idle);
        totals.idle_ms = idle.then(|| totals.idle_ms.map_or(Millis::ZERO, |idle| idle + span));
        self.gpus = shares.into_iter().map(|share| share.used).collect();
    }
}

impl Totals {
    fn count_untouched<'a>(&mut self, uses: impl ExactSizeIterator<Item = &'a GpuUse> + Clone, span: Millis) {
        if uses.len() < 2 {
            return;
        }
        let is_idle =
            |used: &&GpuUse| used.utilization_percent.is_some_and(|percent| percent <= IDLE_PERCENT);
        let idle: Vec<u32> = uses.clone().filter(is_idle).map(|used| used.index).collect();
        if self.measured_ms == Millis::ZERO {
            self.untouched_gpus = idle;
        } else {
            self.untouched_gpus.retain(|index| idle.contains(index));
        }
        let is_busy = uses.into_iter().any(|used| used.utilization_percent > Some(IDLE_PERCENT));
        let time = self.partly_busy_ms.unwrap_or_default() + if is_busy { span } else { Millis::ZERO };
        self.partly_busy_ms = (!self.untouched_gpus.is_empty()).then_some(time);
    }

    /// The GPUs that it has left alone while it computed on others for `long_enough`.
    pub fn unused_gpus(&self, long_enough: Millis) -> &[u32] {
        if self.partly_busy_ms > Some(long_enough) { &self.untouched_gpus } else { &[] }
    }

    /// A process that exits between two reads can be missed by both, and totals never fall for that.
    pub fn include(&mut self, counters: TaskCounters) {
        let (read, written) = counters.io.unzip();
        self.cpu_ms = self.cpu_ms.max(counters.cpu_us.map(|microseconds| Millis(microseconds / 1000)));
        self.ram_peak_bytes = self.ram_peak_bytes.max(counters.ram);
        self.read_bytes = self.read_bytes.max(read);
        self.written_bytes = self.written_bytes.max(written);
    }

    /// Takes in what the kernel had counted when the last process was gone.
    pub fn close(&mut self, last: &Self) {
        let cpu_us = last.cpu_ms.map(|time| time.0.saturating_mul(1000));
        self.include(TaskCounters {
            cpu_us,
            ram: last.ram_peak_bytes,
            io: last.read_bytes.zip(last.written_bytes),
            ..TaskCounters::default()
        });
        self.idle_ms = None;
    }

    /// A `--mem` for the next run: a tenth above the peak, in steps of 512M, or of 1G from 4G.
    pub fn suggested_mem(&self) -> Option<Bytes> {
        let peak = self.gpu_memory_peak_bytes.filter(|peak| *peak > Bytes::ZERO)?;
        let wanted = peak + Bytes(peak.0 / 10);
        let step = if wanted > Bytes::gib(4) { Bytes::gib(1) } else { Bytes::mib(512) };
        wanted.0.checked_next_multiple_of(step.0).map(Bytes)
    }
}

#[cfg(test)]
mod tests;
