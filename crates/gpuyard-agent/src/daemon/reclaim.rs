//! Taking GPUs back from a job that does nothing, for one that waits for them.

use std::time::{Duration, Instant};

use gpuyard_core::background::{Activity, Effort};
use gpuyard_core::job::{JobId, JobState, MoveMethod};
use gpuyard_core::metrics::usage::{Consumer, Totals};
use gpuyard_core::moves::Purpose;
use gpuyard_core::units::Millis;

use super::Daemon;

/// What an attempt has lately done without its GPUs, such as preparing its data.
#[derive(Default)]
pub struct HostWork {
    activity: Activity,
    /// `None` while it works, or can't be measured.
    idle_since: Option<Instant>,
}

impl HostWork {
    pub fn record(&mut self, before: &Totals, now: &Consumer) {
        let totals = &now.totals;
        let effort = Effort {
            cpu: totals.cpu_ms.unwrap_or_default() - before.cpu_ms.unwrap_or_default(),
            runnable: Millis::ZERO,
            read: totals.read_bytes.unwrap_or_default() - before.read_bytes.unwrap_or_default(),
            written: totals.written_bytes.unwrap_or_default() - before.written_bytes.unwrap_or_default(),
        };
        self.activity.record(crate::sys::clock::monotonic(), effort);
        if totals.cpu_ms.is_none() || self.activity.is_working() {
            self.idle_since = None;
        } else {
            self.idle_since.get_or_insert_with(Instant::now);
        }
    }

    fn idle_for(&self) -> Duration {
        self.idle_since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

impl Daemon {
    /// On a current reading. If any job can be moved, the claims must be locked.
    pub(super) fn reclaim_idle_gpus(&mut self) {
        let Some(most) = self.config.current.bookings.reclaim_idle else { return };
        // The GPUs of a job that is on its way out may be all that the waiting one needs.
        let is_going = |id: &JobId| {
            self.jobs.get(id).is_some_and(|job| job.cancelling.is_some() || job.state == JobState::Moving)
        };
        let idle: Vec<_> = self.watches.keys().copied().filter(|id| self.may_reclaim(*id, most)).collect();
        if idle.is_empty() || self.placement.has_leavers() {
            return;
        }
        let going: Vec<_> = self.watches.keys().copied().filter(is_going).collect();
        let Some((waiting, in_the_way)) = self.scheduler.idle_in_the_way(&idle, &going, crate::now()) else {
            return;
        };
        let reason = format!(
            "it held its GPU for {most} without using it, and job {waiting} waited for that (bookings.reclaim_idle)"
        );
        for id in in_the_way {
            if self.jobs.get(&id).is_some_and(|job| job.options.means == MoveMethod::Never) {
                self.stop_for(id, &reason);
            } else if self.suspend_for(id, Purpose::Request, &reason).is_ok() {
                self.report_act(id, "suspend", &reason);
            }
        }
    }

    fn may_reclaim(&self, id: JobId, most: Millis) -> bool {
        let (Some(job), Some(watch)) = (self.jobs.get(&id), self.watches.get(&id)) else { return false };
        let is_idle = watch.usage.as_ref().and_then(|usage| usage.totals.idle_ms) >= Some(most)
            && watch.host_work.idle_for() >= most.as_duration();
        let has_just_refused = job
            .moves
            .last()
            .is_some_and(|(_, last)| last.problem.is_some() && crate::now() - last.began_ms < most);
        is_idle
            && self.runs_on(id)
            && (job.options.means == MoveMethod::Never || (!has_just_refused && self.can_suspend(id)))
    }
}
