//! What the limits that the daemon has inherited leave room for, so that work waits instead of failing on them.

use std::time::{Duration, Instant};

use gpuyard_api::invocation::{Attributes, Limit};
use gpuyard_core::process::ProcessId;
use gpuyard_probe::cgroup::Cgroups;
use gpuyard_probe::tasks::{self, Headroom};
use rustix::process::Resource;

use crate::sys::os;

/// The daemon's own files and helpers, and what starting a job needs for a moment.
const OWN_DESCRIPTORS: usize = 48;
/// A pipe and a claim.
const DESCRIPTORS_PER_JOB: usize = 2;
const MOST_LASTING_CLIENTS: usize = 4096;
/// Beyond the clients that stay, so that `ps` and `cancel` always get through.
const BRIEF_CLIENTS: usize = 64;
/// A shim, a shell and its command.
const FEWEST_PROCESSES_PER_JOB: u64 = 3;
/// With this many to spare, no burst of starts can use them up before the next count.
const PLENTY_OF_PROCESSES: u64 = 4096;
const COUNT_LASTS: Duration = Duration::from_secs(10);

pub struct Capacity {
    descriptors: usize,
    cgroups: Cgroups,
    /// When processes were last counted, and if they are short, how many jobs may run and under what limit.
    counted: Option<(Instant, Option<(usize, u64)>)>,
}

impl Capacity {
    pub fn new() -> Self {
        let limit = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self { descriptors: limit.min(1 << 24) as usize, cgroups: crate::sys::cgroup::own(), counted: None }
    }

    /// Sampling keeps up to an eighth open. Clients get half of the rest, and jobs the other half.
    fn half_of_descriptors(&self) -> usize {
        (self.descriptors - self.descriptors / 8).saturating_sub(OWN_DESCRIPTORS) / 2
    }

    pub fn most_clients(&self) -> usize {
        self.half_of_descriptors().clamp(4, MOST_LASTING_CLIENTS + BRIEF_CLIENTS)
    }

    pub fn most_lasting_clients(&self) -> usize {
        self.most_clients() - (self.most_clients() / 4).min(BRIEF_CLIENTS)
    }

    /// `shims` gives each running job's, where that is known yet.
    pub fn count_processes(&mut self, has_jobs_ready: bool, shims: impl FnOnce() -> Vec<Option<ProcessId>>) {
        if !has_jobs_ready && self.counted.is_some_and(|(when, _)| when.elapsed() < COUNT_LASTS) {
            return;
        }
        let allowed = tasks::headroom(&self.cgroups, PLENTY_OF_PROCESSES).map(|room| {
            let sizes = shims()
                .into_iter()
                .map(|shim| shim.map_or(0, |shim| tasks::count_with_descendants(shim.pid)));
            (most_jobs(room, sizes.collect()), room.limit)
        });
        self.counted = Some((Instant::now(), allowed));
    }

    pub fn is_short_of_processes(&self) -> bool {
        self.counted.is_some_and(|(_, allowed)| allowed.is_some())
    }

    /// How many jobs may run at once, and what sets that.
    pub fn most_running(&self) -> (usize, String) {
        let by_descriptors = self.half_of_descriptors() / DESCRIPTORS_PER_JOB;
        match self.counted.and_then(|(_, allowed)| allowed) {
            Some((most, limit)) if most < by_descriptors => {
                (most.max(1), format!("{limit} processes (`ulimit -u`, or TasksMax)"))
            }
            _ => (by_descriptors.max(1), format!("{} open files (`ulimit -n`)", self.descriptors)),
        }
    }
}

/// `sizes` are the processes and threads of each running job.
fn most_jobs(room: Headroom, mut sizes: Vec<u64>) -> usize {
    sizes.sort();
    let usual = sizes
        .get(sizes.len().saturating_sub(1) * 3 / 4)
        .map_or(0, |size| *size)
        .max(FEWEST_PROCESSES_PER_JOB);
    // A job that has just started will grow, and the user's own commands need some too.
    let wanted =
        sizes.iter().map(|size| usual.saturating_sub(*size)).sum::<u64>() + (room.limit / 6).min(128);
    let more = (room.spare as i64 - wanted as i64).div_euclid(usual as i64);
    sizes.len().saturating_add_signed(more as isize)
}

/// A core file's size is often capped on purpose, and harms no job.
fn matters((resource, ..): &&Limit) -> bool {
    *resource != Resource::Core as u32
}

fn own_niceness() -> i32 {
    rustix::process::getpriority_process(None).unwrap_or(0)
}

/// Whether a daemon started by this submitter could give jobs something that this one can't.
pub fn exceeds_ours(theirs: &Attributes) -> bool {
    let is_higher =
        |(resource, _, hard): &Limit| os::limit(*resource).is_some_and(|(_, _, ours)| *hard > ours);
    theirs.nice < own_niceness() || theirs.limits.iter().filter(matters).any(is_higher)
}

/// Whether it could give them everything that this one can.
pub fn covers_ours(theirs: &Attributes) -> bool {
    let is_lower =
        |(resource, _, hard): &Limit| os::limit(*resource).is_some_and(|(_, _, ours)| *hard < ours);
    theirs.nice <= own_niceness() && !theirs.limits.iter().filter(matters).any(is_lower)
}

/// Whether a job would get a lower limit than was in force for its submitter.
pub fn would_restrict(theirs: &Attributes) -> bool {
    let is_unreachable =
        |(resource, soft, _): &Limit| os::limit(*resource).is_some_and(|(_, _, ours)| *soft > ours);
    !rustix::process::geteuid().is_root() && theirs.limits.iter().filter(matters).any(is_unreachable)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_is_kept_for_jobs_that_have_yet_to_start_their_processes() {
        let room = |spare| Headroom { limit: 60, spare };
        assert_eq!(most_jobs(room(40), Vec::new()), 10);
        assert_eq!(most_jobs(room(31), vec![0, 1, 1, 1, 3, 3, 3, 3]), 12);
        assert_eq!(most_jobs(room(30), vec![10, 10]), 4);
        assert_eq!(most_jobs(room(0), vec![10, 10, 10, 10, 10]), 4);
    }
}
