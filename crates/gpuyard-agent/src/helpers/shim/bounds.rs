//! What holds a job to its `--cpus` and `--ram`, and what it has used by its end.

use std::fs::File;
use std::time::{Duration, Instant};

use gpuyard_api::order::Order;
use gpuyard_core::metrics::TaskCounters;
use gpuyard_core::outcome::{Cause, Outcome, RamShortage};
use gpuyard_core::process::{JobCgroup, ProcessId};
use gpuyard_core::units::Bytes;
use gpuyard_probe::cgroup::{Cgroups, JobCgroupExt};
use gpuyard_probe::tasks;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use crate::sys::cgroup;
use crate::sys::role::INDEPENDENT;

const MEASURE_RAM_EVERY: Duration = Duration::from_millis(250);

pub struct Bounds {
    pub cgroup: Option<JobCgroup>,
    ram_limit: Option<Bytes>,
    /// The kernel holds it to that.
    is_enforced: bool,
    /// When to look next whether it is over.
    pub weigh_at: Option<Instant>,
    /// What it weighed when that was too much.
    excess: Option<Bytes>,
    was_over: bool,
    host_kills: Option<u64>,
}

impl Bounds {
    /// With the `cgroup.procs` files of its cgroup, if it has one.
    pub fn set(order: &Order, inherited: Option<Cgroups>) -> (Self, Vec<File>) {
        let make = || {
            let cgroups = inherited.map_or_else(cgroup::own, Cgroups::with_current_membership);
            cgroup::leave_any_job(&cgroups);
            if !order.wants_cgroup {
                return None;
            }
            cgroup::create(&cgroups, &order.token, order.cpu_limit, order.ram_limit)
        };
        let given = order.confinement.clone().map(|given| cgroup::Prepared {
            cgroup: given.cgroup,
            cgroup_procs_files: Vec::new(),
            limits_ram: given.limits_ram,
        });
        let made = given.or_else(make);
        let is_enforced = made.as_ref().is_some_and(|made| made.limits_ram);
        let (cgroup, cgroup_procs_files) = made.map(|made| (made.cgroup, made.cgroup_procs_files)).unzip();
        let weigh_at = order.ram_limit.map(|_| Instant::now() + MEASURE_RAM_EVERY);
        // A cgroup that counts memory has its own count of kills.
        let counts_kills = cgroup.as_ref().is_some_and(|cgroup| cgroup.memory.is_some());
        let bounds = Self {
            cgroup,
            ram_limit: order.ram_limit,
            is_enforced,
            weigh_at,
            excess: None,
            was_over: false,
            host_kills: if counts_kills { None } else { tasks::oom_kills() },
        };
        (bounds, cgroup_procs_files.unwrap_or_default())
    }

    /// For a job that has started outside its cgroup after all.
    pub fn do_without_cgroup(&mut self) {
        if let Some(cgroup) = self.cgroup.take() {
            cgroup::remove(&cgroup);
        }
        self.is_enforced = false;
        self.host_kills = self.host_kills.or_else(tasks::oom_kills);
    }

    /// Whether it is time to measure the job's RAM, and it is over its limit.
    pub fn exceeds_ram_limit(&mut self, shim: ProcessId) -> bool {
        let (Some(limit), Some(_)) = (self.ram_limit, self.weigh_at.filter(|due| *due <= Instant::now()))
        else {
            return false;
        };
        self.weigh_at = Some(Instant::now() + MEASURE_RAM_EVERY);
        if self.is_enforced {
            // The kernel kills one process, and the others could wait for it for ever, holding their GPUs.
            return self
                .cgroup
                .as_ref()
                .is_some_and(|cgroup| cgroup.oom_kills() > Some(0) && cgroup.has_hit_its_limit());
        }
        // A child between vfork and exec shows all its parent's memory as its own, so one weighing proves nothing.
        let excess = tasks::ram_beyond(&tasks::descendants(shim.pid, &INDEPENDENT), limit);
        let is_over = std::mem::replace(&mut self.was_over, excess.is_some()) && excess.is_some();
        self.excess = self.excess.or(excess.filter(|_| is_over));
        is_over
    }

    /// Kills all in its cgroup at once, unless one that is to be `spared` is there, such as a daemon that could not leave it.
    pub fn kill_cgroup(&self, spared: &[&str]) {
        if let Some(cgroup) = &self.cgroup
            && !cgroup.members().into_iter().any(|pid| tasks::is_named(pid, spared))
        {
            cgroup::kill(cgroup);
        }
    }

    /// Call once every process is gone.
    pub fn close(self, shim: ProcessId, outcome: &mut Outcome) {
        let reaped = getrusage(UsageWho::RUSAGE_CHILDREN).ok();
        let cpu_us = reaped.map(|used| (used.user_time() + used.system_time()).num_microseconds() as u64);
        outcome.totals.include(TaskCounters {
            cpu_us: self.cgroup.as_ref().and_then(|cgroup| cgroup.gauges().cpu_us()).or(cpu_us),
            // The kernel's high-water mark for its largest process, which no sampling can miss.
            ram: reaped.map(|used| Bytes((used.max_rss() as u64) << 10)).max(self.excess),
            io: tasks::io(shim.pid),
            ..TaskCounters::default()
        });
        if outcome.cause == Cause::Exited {
            outcome.ram_shortage = self.ram_shortage(outcome.exit_code);
        }
        if let Some(cgroup) = &self.cgroup {
            cgroup::remove(cgroup);
        }
    }

    fn ram_shortage(&self, exit_code: i32) -> Option<RamShortage> {
        let at_limit = self.ram_limit.map(RamShortage::Limit);
        match self.cgroup.as_ref().and_then(|cgroup| Some((cgroup.oom_kills()?, cgroup))) {
            _ if self.excess.is_some() => at_limit,
            Some((0, _)) => None,
            Some((_, cgroup)) => at_limit.filter(|_| cgroup.has_hit_its_limit()).or(Some(RamShortage::Host)),
            None => (exit_code == 128 + libc::SIGKILL
                && self.host_kills.is_some()
                && tasks::oom_kills() > self.host_kills)
                .then_some(RamShortage::Likely),
        }
    }
}
