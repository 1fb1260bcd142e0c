//! Jobs that hold GPUs without using them while another waits.

use super::Engine;
use crate::job::{JobId, JobState, MoveMethod, NotifyEvent};
use crate::moves::Purpose;
use crate::policy::enforcement;
use crate::units::Millis;

impl Engine {
    /// The first waiting job that some of the `idle` keep out, and those.
    fn kept_out_by(&mut self, idle: &[JobId]) -> Option<(JobId, Vec<JobId>)> {
        // The GPUs of a job that is on its way out may be all that the waiting one needs.
        if idle.is_empty() || !self.placement.leaving.is_empty() {
            return None;
        }
        let going =
            self.started_jobs().filter(|job| job.cancelling().is_some() || job.label() == JobState::Moving);
        let going: Vec<_> = going.map(|job| job.id).collect();
        self.scheduler.idle_in_the_way(idle, &going, self.now.wall())
    }

    /// Each is told once for as long as it stays idle.
    pub(super) fn tell_idle_holders(&mut self) {
        let mut untold = Vec::new();
        for (id, watch) in &mut self.watches {
            let is_idle = watch.usage.as_ref().is_some_and(|usage| usage.held_idle);
            watch.knows_of_waiter &= is_idle;
            if is_idle && !watch.knows_of_waiter {
                untold.push(*id);
            }
        }
        let Some((waiting, in_the_way)) = self.kept_out_by(&untold) else { return };
        let Some(user) = self.jobs.get(waiting).map(|job| self.users.owner_name(job)) else { return };
        for id in in_the_way {
            self.watches.entry(id).and_modify(|watch| watch.knows_of_waiter = true);
            let reason = format!(
                "{user}'s job {waiting} waits for the GPU that it isn't using; `gpuyard cancel {id}` gives that up"
            );
            self.jobs.warn_if_few(id, reason.clone());
            self.announce(id, NotifyEvent::Idle, Some(reason));
        }
    }

    pub(super) fn reclaim_idle_gpus(&mut self, span: Millis) {
        let idle: Vec<_> = self.watches.keys().copied().filter(|id| self.may_reclaim(*id, span)).collect();
        let Some((waiting, in_the_way)) = self.kept_out_by(&idle) else { return };
        let reason = format!(
            "it held its GPU for {span} without using it, and job {waiting} waited for that (bookings.reclaim_idle)"
        );
        for id in in_the_way {
            if self.jobs.get(id).is_some_and(|job| job.options.means == MoveMethod::Never) {
                self.stop_for(id, &reason);
            } else if self.suspend_for(id, Purpose::Request, &reason).is_ok() {
                self.report_act(id, "suspend", &reason);
            }
        }
    }

    fn may_reclaim(&self, id: JobId, span: Millis) -> bool {
        let (Some(job), Some(watch)) = (self.jobs.get(id), self.watches.get(&id)) else { return false };
        let has_just_refused = enforcement::has_just_refused(job, span, self.now.wall());
        job.runs_undisturbed()
            && watch.host_work.shows_idle(watch.usage.as_deref(), span, self.now)
            && (job.options.means == MoveMethod::Never || (!has_just_refused && self.can_suspend(job)))
    }
}
