//! Following what each attempt's guard has counted, and telling it its limits.

use std::collections::BTreeMap;

use super::driver_limits::DriverLimits;
use super::{AttemptAction, Engine};
use crate::guard::{self, Counts, GpuCounts, GuardStatus, Limit, Measure};
use crate::inventory::DeviceKey;
use crate::job::{Job, JobId};
use crate::ledger::{Account, Holder, Owner};
use crate::scheduler::Grant;
use crate::units::Bytes;

/// What the engine knows of one attempt's guard.
#[derive(Debug, Default)]
pub(super) struct GuardWatch {
    /// As last read. An attempt that a new daemon finds has none, so its past is not counted as new.
    pub counts: Option<Counts>,
    pub measures: BTreeMap<DeviceKey, Measure>,
    /// The most that has been measured beyond the count.
    pub overhead: Option<Bytes>,
    /// Why its booking last failed to grow.
    pub obstacle: Option<String>,
    /// Its limits or measures have changed since it was told.
    pub is_untold: bool,
    pub in_driver: DriverLimits,
}

impl GuardWatch {
    pub fn gpus(&self) -> &[GpuCounts] {
        self.counts.as_ref().map_or(&[], |counts| &counts.gpus)
    }

    /// What it would have had with the largest allocation that it was refused.
    pub fn refused(&self) -> Option<Bytes> {
        let totals = self.gpus().iter().filter(|gpu| gpu.refusals > 0).map(|gpu| gpu.refused_total);
        totals.max().map(|total| total + self.overhead.unwrap_or_default())
    }
}

impl Engine {
    /// For an attempt that is about to start on `grant`.
    pub(super) fn decide_on_guard(&mut self, id: JobId, grant: &Grant) {
        let status = self.jobs.get(id).zip(self.driver.inventory()).and_then(|(job, inventory)| {
            let devices: Vec<_> = grant.devices().filter_map(|key| inventory.device(key)).collect();
            guard::ruled_out(self.settings.guard, job, inventory, &devices).filter(|_| !devices.is_empty())
        });
        if let Some(job) = self.jobs.edit(id) {
            job.guard = status;
        }
        if let Some(watch) = self.watches.get_mut(&id) {
            watch.guard.counts = Some(Counts::default());
        }
    }

    /// The job's line in a GPU's account.
    pub(super) fn holder_on(&self, id: JobId, device: &DeviceKey) -> Option<(&Account, &Holder)> {
        let account = self.scheduler.accounts().find(|account| account.key == *device)?;
        Some((account, account.holders.iter().find(|holder| holder.owner == Owner::Job(id))?))
    }

    /// `is_beside_reading` says that the accounts have just been settled, on a reading that came before these counts.
    pub(super) fn take_counts(&mut self, id: JobId, counts: Counts, is_beside_reading: bool) {
        let Some(watch) = self.watches.get_mut(&id) else { return };
        let earlier = watch.guard.counts.take();
        self.update_guard_status(id, &counts, is_beside_reading);
        for (position, gpu) in counts.gpus.iter().enumerate().filter(|_| counts.is_loaded) {
            if is_beside_reading {
                self.measure(id, gpu);
            }
            let before = match &earlier {
                Some(earlier) if let Some(before) = earlier.gpus.get(position) => before.clone(),
                Some(_) => GpuCounts::nothing(gpu.device.clone()),
                // A refusal that no daemon was there to see has yet to be told of.
                None => GpuCounts { refusals: 0, ..gpu.clone() },
            };
            self.count_turnover(id, &before, gpu);
            self.warn_of_guard(id, position, &before, gpu);
        }
        let is_held_by_driver = self.bookings_for_driver(id).is_some();
        if let Some(watch) = self.watches.get_mut(&id) {
            // The driver's limit follows the room beside the booking.
            watch.guard.is_untold |= is_held_by_driver;
            watch.guard.counts = Some(counts);
        }
    }

    fn update_guard_status(&mut self, id: JobId, counts: &Counts, is_beside_reading: bool) {
        let Some(job) = self.jobs.get(id) else { return };
        let has_memory = |gpu: &GpuCounts| {
            self.holder_on(id, &gpu.device).is_some_and(|(_, holder)| holder.used > Some(Bytes::ZERO))
        };
        let is_bypassed = !counts.is_loaded
            && (job.guard == Some(GuardStatus::Bypassed)
                || (is_beside_reading && counts.gpus.iter().any(has_memory)));
        let status = match counts.status {
            Some(GuardStatus::On) if is_bypassed => Some(GuardStatus::Bypassed),
            status => status.or(job.guard),
        };
        if status != job.guard
            && let Some(job) = self.jobs.edit(id)
        {
            job.guard = status;
        }
    }

    fn measure(&mut self, id: JobId, gpu: &GpuCounts) {
        let Some((account, holder)) = self.holder_on(id, &gpu.device) else { return };
        let asked = self.driver.asked_at().filter(|_| !account.device.stale);
        let Some(measure) = asked.and_then(|asked| gpu.measure(holder.used, asked)) else { return };
        let is_known = holder.used > Some(Bytes::ZERO);
        let Some(watch) = self.watches.get_mut(&id) else { return };
        watch.guard.measures.insert(gpu.device.clone(), measure);
        watch.guard.is_untold = true;
        if is_known {
            watch.guard.overhead = watch.guard.overhead.max(Some(Bytes(measure.correction.max(0) as u64)));
        }
    }

    fn count_turnover(&mut self, id: JobId, before: &GpuCounts, gpu: &GpuCounts) {
        let overhead = self.watches.get(&id).and_then(|watch| watch.guard.overhead).unwrap_or_default();
        let memory = self.driver.inventory().and_then(|inventory| inventory.device(&gpu.device)?.memory);
        let peak = (gpu.peak + overhead).min(memory.map_or(Bytes(u64::MAX), |memory| memory.capacity()));
        let own = self.holder_on(id, &gpu.device).map_or(Some(Bytes::ZERO), |(_, holder)| holder.used);

        let counted = self.accounting.counted.entry(gpu.device.clone()).or_default();
        counted.turnover.add_growth(before.turnover, gpu.turnover);
        if let Some(memory) = memory.filter(|_| gpu.peak > before.peak) {
            let others = own.map(|own| memory.used() - own).unwrap_or_default();
            counted.peak = counted.peak.max((others + peak).min(memory.capacity()));
        }
        if gpu.peak > Bytes::ZERO {
            self.jobs.raise_peak(id, peak);
        }
    }

    fn warn_of_guard(&mut self, id: JobId, position: usize, before: &GpuCounts, gpu: &GpuCounts) {
        let Some(job) = self.jobs.get(id) else { return };
        let Some(label) = job.devices.get(position).map(|placed| placed.label) else { return };
        let booked = share_on(job, &gpu.device).unwrap_or_default();
        if gpu.has_mask_clash {
            let warning = format!(
                "it set CUDA_VISIBLE_DEVICES to two different numbers that both led to GPU {label}; \
                 with --uuids every number is a position among its GPUs"
            );
            self.jobs.warn(id, warning);
        }
        if gpu.refusals > before.refusals
            && let Some(watch) = self.watches.get_mut(&id)
        {
            let wanted = gpu.refused_total + watch.guard.overhead.unwrap_or_default();
            let obstacle =
                watch.guard.obstacle.take().unwrap_or("the daemon could not confirm more in time".to_owned());
            let refusal = format!(
                "it was refused {wanted} in all on GPU {label}, having booked {booked}, since {obstacle}"
            );
            watch.refusal = Some(refusal.clone());
            self.jobs.warn_if_few(id, refusal);
        }
    }

    /// Whether the last allocation of an attempt that has just failed was refused, by the guard or by the driver.
    pub(super) fn last_allocation_failed(&self, id: JobId) -> bool {
        let mut gpus = self.watches.get(&id).into_iter().flat_map(|watch| watch.guard.gpus());
        gpus.any(|gpu| gpu.failed_at.is_some())
    }

    /// After the commit. A guard is never told of a booking that a crash could take back, or that the driver would refuse.
    pub(super) fn tell_guards(&mut self) {
        let untold =
            self.watches.iter().filter(|(id, watch)| watch.guard.is_untold && !self.jobs.is_unsaved(**id));
        for id in untold.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.ask_for_driver_limits(id);
            if self.awaits_driver_limits(id) {
                continue;
            }
            let may_be_guarded = self.jobs.get(id).is_some_and(|job| job.may_be_guarded());
            let Some(watch) = self.watches.get_mut(&id) else { continue };
            // A guard can't be given its lower limit before its counts have been read.
            if may_be_guarded && watch.guard.gpus().is_empty() && watch.scouting.is_shrinking() {
                continue;
            }
            watch.guard.is_untold = false;
            let most = watch.scouting.tell_shrinking();
            self.tell_guard(id, most);
        }
    }

    /// Its limits become the job's bookings, or `most` if that is less.
    pub(super) fn tell_guard(&mut self, id: JobId, most: Option<Bytes>) {
        let (Some(job), Some(watch)) = (self.jobs.get(id), self.watches.get(&id)) else { return };
        let limit = |gpu: &GpuCounts| Limit {
            bytes: [share_on(job, &gpu.device), most].into_iter().flatten().min(),
            measure: watch.guard.measures.get(&gpu.device).copied(),
            in_driver: watch.guard.in_driver.in_force.get(&gpu.device).copied(),
        };
        let limits = watch.guard.gpus().iter().map(limit).collect();
        self.act(id, AttemptAction::SetLimits(limits));
    }
}

/// `None` unless it has booked a part of that GPU.
pub(super) fn share_on(job: &Job, device: &DeviceKey) -> Option<Bytes> {
    let booking = job.attempt()?.grant.bookings.iter().find(|booking| booking.device == *device)?;
    (!booking.whole).then_some(booking.bytes)
}
