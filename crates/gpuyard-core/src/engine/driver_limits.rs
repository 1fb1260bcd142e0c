//! The driver's own limit on a job's cgroup, which also holds what the guard doesn't see.

use std::collections::BTreeMap;

use super::guard::share_on;
use super::{Effect, Engine, Level};
use crate::guard::{self, DriverLimit, GuardStatus};
use crate::inventory::DeviceKey;
use crate::job::JobId;
use crate::shortfall::context_margin;
use crate::units::Bytes;

/// One attempt's, by GPU.
#[derive(Debug, Default)]
pub(super) struct DriverLimits {
    asked: BTreeMap<DeviceKey, Bytes>,
    /// The last that the driver has answered, whether it took them or not.
    answered: BTreeMap<DeviceKey, Bytes>,
    pub in_force: BTreeMap<DeviceKey, Bytes>,
}

impl Engine {
    /// The job's cgroup, and its booking on each GPU on which the driver is to hold it.
    pub(super) fn bookings_for_driver(&self, id: JobId) -> Option<(&str, Vec<(DeviceKey, Bytes)>)> {
        let (job, inventory) = self.jobs.get(id).zip(self.driver.inventory())?;
        let cgroup = guard::cgroup_to_limit(job, job.attempt()?.cgroup.as_ref(), inventory)?;
        if !matches!(job.guard, Some(GuardStatus::On | GuardStatus::Bypassed)) {
            return None;
        }
        let devices = job.attempt()?.grant.devices();
        let physical =
            devices.filter(|key| inventory.device(key).is_some_and(|gpu| gpu.gpu_instance.is_none()));
        Some((cgroup, physical.filter_map(|key| Some((key.clone(), share_on(job, key)?))).collect()))
    }

    /// Until the driver has answered, it might refuse what the job has booked.
    pub(super) fn awaits_driver_limits(&self, id: JobId) -> bool {
        let Some(((_, bookings), watch)) = self.bookings_for_driver(id).zip(self.watches.get(&id)) else {
            return false;
        };
        bookings.iter().any(|(gpu, booked)| watch.guard.in_driver.answered.get(gpu) < Some(booked))
    }

    /// For a job whose booking is on disk.
    pub(super) fn ask_for_driver_limits(&mut self, id: JobId) {
        let Some((cgroup, bookings)) = self.bookings_for_driver(id) else { return };
        let cgroup = cgroup.to_owned();
        for (gpu, booked) in bookings {
            // Nothing asks for growth before a context or a module is made, so those get some room if that is unbooked.
            let roomy = booked + context_margin(1);
            let has_room =
                self.scheduler.ceilings(id, &gpu).is_some_and(|ceilings| ceilings.lowest() >= roomy);
            let bytes = if has_room { roomy } else { booked };
            let Some(watch) = self.watches.get_mut(&id) else { return };
            if watch.guard.in_driver.asked.insert(gpu.clone(), bytes) != Some(bytes) {
                self.emit(Effect::LimitInDriver(DriverLimit { job: id, cgroup: cgroup.clone(), gpu, bytes }));
            }
        }
    }

    pub(super) fn take_driver_limit(&mut self, limit: DriverLimit, result: Result<(), String>) {
        let DriverLimit { job, cgroup, gpu, bytes } = limit;
        // The answer may be for an earlier attempt.
        if self.bookings_for_driver(job).is_none_or(|(current, _)| current != cgroup) {
            return;
        }
        let Some(watch) = self.watches.get_mut(&job) else { return };
        watch.guard.is_untold = true;
        watch.guard.in_driver.answered.insert(gpu.clone(), bytes);
        match result {
            Ok(()) => _ = watch.guard.in_driver.in_force.insert(gpu, bytes),
            Err(cause) => {
                self.log(Level::Warn, format!("the driver did not limit job {job} to {bytes}: {cause}"))
            }
        }
    }
}
