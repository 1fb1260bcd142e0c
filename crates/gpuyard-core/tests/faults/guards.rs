//! The ledgers of guarded attempts, which outlive a daemon, and the allocations that they hold back.

use std::collections::BTreeMap;

use gpuyard_core::engine::Command;
use gpuyard_core::guard::{Counts, DriverLimit, GpuCounts, GuardStatus, Limit};
use gpuyard_core::inventory::DeviceKey;
use gpuyard_core::job::Job;
use gpuyard_core::scheduler::Grant;
use gpuyard_core::time::Moment;
use gpuyard_core::units::Bytes;

use crate::checks::Disk;
use crate::dice::Dice;
use crate::machine::Machine;

#[derive(Debug, Default)]
pub struct Guards {
    /// By token: each GPU, with its limit unless it is whole.
    pub ledgers: BTreeMap<String, Vec<(DeviceKey, Option<Bytes>)>>,
    /// By cgroup, which is named for its token.
    in_driver: BTreeMap<(String, DeviceKey), Bytes>,
}

impl Guards {
    pub fn prepare(&mut self, token: &str, job: &Job, grant: &Grant) {
        if job.guard.is_none() && !grant.bookings.is_empty() {
            let limits = grant
                .bookings
                .iter()
                .map(|booking| (booking.device.clone(), Some(booking.bytes).filter(|_| !booking.whole)));
            self.ledgers.insert(token.to_owned(), limits.collect());
        }
    }

    pub fn set_limits(&mut self, token: &str, limits: &[Limit]) {
        for ((_, own), limit) in self.ledgers.get_mut(token).into_iter().flatten().zip(limits) {
            *own = limit.bytes;
        }
    }

    pub fn limit_in_driver(&mut self, limit: &DriverLimit) {
        self.in_driver.insert((limit.cgroup.clone(), limit.gpu.clone()), limit.bytes);
    }

    /// No job may take what a new daemon would give to another, or be promised what the driver would refuse.
    pub fn check_limits(&self, disk: &Disk) {
        for (token, limits) in &self.ledgers {
            let Some(attempt) = disk.with_attempt(token).and_then(|job| job.attempt()) else { continue };
            for (gpu, limit) in limits {
                let booking = attempt.grant.bookings.iter().find(|booking| booking.device == *gpu);
                let is_booked = booking.is_some_and(|booking| {
                    booking.whole || limit.is_some_and(|limit| limit <= booking.bytes)
                });
                assert!(
                    is_booked,
                    "attempt {token} may take {limit:?} of {gpu:?}, and the disk has {booking:?}"
                );
                let in_driver = self.in_driver.get(&(token.clone(), gpu.clone()));
                assert!(
                    in_driver.is_none_or(|most| limit.as_ref() <= Some(most)),
                    "attempt {token} may take {limit:?}, and the driver allows {in_driver:?}"
                );
            }
        }
    }
}

pub fn counts(machine: &Machine, job: &Job) -> Option<Counts> {
    let token = &job.attempt()?.token;
    let process =
        machine.pid_of(token).map(|pid| &machine.processes[&pid]).filter(|process| process.has_begun());
    let counted = process.map_or(Bytes::ZERO, |process| process.memory);
    let gpu = |(device, _): &(DeviceKey, _)| GpuCounts {
        counted,
        peak: counted,
        steady_since: Some(Moment::default()),
        ..GpuCounts::nothing(device.clone())
    };
    Some(Counts {
        status: Some(GuardStatus::On),
        is_loaded: process.is_some(),
        has_asked_size: false,
        gpus: machine.guards.ledgers.get(token)?.iter().map(gpu).collect(),
    })
}

/// A guarded process wants more on each of its GPUs. It takes that if it may, and otherwise asks.
pub fn allocate(machine: &mut Machine, dice: &mut Dice) -> Option<Command> {
    let guarded = machine.processes.iter().filter(|(_, process)| process.has_begun());
    let (pid, token) =
        dice.pick(guarded.filter_map(|(pid, process)| Some((*pid, process.token()?.to_owned()))))?;
    let limits = machine.guards.ledgers.get(&token)?;
    let bytes = Bytes::gib(dice.random.u64(1..25));
    let wanted = machine.processes[&pid].memory + bytes;
    if let Some(gpu) = limits.iter().position(|(_, limit)| limit.is_some_and(|limit| limit < wanted)) {
        return Some(Command::Grow { token, gpu, bytes });
    }
    if limits.iter().all(|(gpu, _)| machine.free(gpu) >= bytes) {
        machine.processes.get_mut(&pid)?.memory = wanted;
    }
    None
}
