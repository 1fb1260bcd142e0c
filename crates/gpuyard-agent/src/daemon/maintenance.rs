//! Having the whole server empty by a deadline.

use gpuyard_api::lines;
use gpuyard_core::job::{JobId, JobState, MoveMethod};
use gpuyard_core::moves::Purpose;
use gpuyard_core::units::Millis;

use super::{Daemon, TICK, log};

const FURTHEST: Millis = Millis::days(365);

impl Daemon {
    pub(super) fn load_maintenance(&mut self) {
        let path = self.home.maintenance();
        match std::fs::read(&path).map(|bytes| serde_json::from_slice(&bytes)) {
            Ok(Ok(closes_at)) => self.set_closing(closes_at),
            Ok(Err(error)) => {
                log(format_args!("{} is damaged, so the server counts as open: {error}", path.display()))
            }
            Err(_) => {}
        }
    }

    fn set_closing(&mut self, moment: Option<Millis>) {
        self.closes_at = moment;
        self.scheduler.close_at(moment);
    }

    /// Returns the jobs that nothing will have ended by then.
    pub(super) fn close(&mut self, within: Option<Millis>) -> Result<Vec<JobId>, String> {
        if within > Some(FURTHEST) {
            return Err(format!("a drain can be set at most {FURTHEST} ahead"));
        }
        let moment = within.map(|within| crate::now() + within);
        crate::formats::home::replace(&self.home.maintenance(), &lines::encode(&moment))
            .map_err(|error| error.to_string())?;
        self.set_closing(moment);
        Ok(self
            .overstayers()
            .filter(|(_, means, _)| *means != MoveMethod::Restart)
            .map(|(id, ..)| id)
            .collect())
    }

    /// Those that may run past the deadline, with how they can be moved and their grace.
    fn overstayers(&self) -> impl Iterator<Item = (JobId, MoveMethod, Millis)> {
        let jobs =
            self.watches.keys().filter_map(|id| self.jobs.get(id)).filter(|job| job.cancelling.is_none());
        jobs.filter_map(|job| {
            let (closing, attempt) = (self.closes_at?, job.attempt.as_ref()?);
            // One without GPUs has nothing to be suspended from.
            let means = if attempt.grant.bookings.is_empty() { MoveMethod::Never } else { job.options.means };
            attempt.grant.until.is_none_or(|until| until > closing).then_some((job.id, means, job.grace))
        })
    }

    /// In a round: has the jobs that can restart save, as late as their grace allows.
    pub(super) fn empty_for_maintenance(&mut self) {
        let is_due = |grace: Millis| Some(crate::now() + grace + (TICK * 2).into()) >= self.closes_at;
        let due =
            self.overstayers().filter(|(_, means, grace)| *means == MoveMethod::Restart && is_due(*grace));
        for (id, ..) in due.collect::<Vec<_>>() {
            let reason = "the server is drained for maintenance";
            if self.jobs.get(&id).is_some_and(|job| job.state == JobState::Running)
                && self.suspend_for(id, Purpose::Drain, reason).is_ok()
            {
                self.report_act(id, "suspend", reason);
            }
        }
    }
}
