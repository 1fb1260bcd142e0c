//! Making bookings hold: stopping a job that takes what a neighbour has booked, and telling the neighbour who did it.

use std::collections::BTreeSet;

use super::{Engine, Level};
use crate::job::JobId;
use crate::ledger::Holder;
use crate::moves::Purpose;
use crate::policy::enforcement::{self, Overuse, describe_offence};
use crate::policy::sizing;
use crate::shortfall::Shortfall;
use crate::text::list;

impl Engine {
    /// Whenever the accounts have been settled.
    pub(super) fn tell_of_shortfalls(&mut self) {
        for shortfall in self.placement.shortfalls.clone() {
            self.tell_neighbours(&shortfall);
        }
        for watch in self.watches.values_mut() {
            watch.failed_at.take_if(|then| self.driver.has_answered_since(*then));
        }
    }

    fn tell_neighbours(&mut self, shortfall: &Shortfall) {
        let gpu = shortfall.gpu;
        let culprits = shortfall.offenders.iter().chain(&shortfall.outsiders);
        let culprits = list(culprits.map(|holder| self.name_culprit(holder)), 3);
        let outsiders = list(shortfall.outsiders.iter().map(|holder| self.name_culprit(holder)), 3);
        for id in shortfall.neighbours.iter().filter_map(Holder::job) {
            let Some(watch) = self.watches.get_mut(&id) else { continue };
            watch.harm =
                Some((self.now.steady, format!("{culprits} took memory that it had booked on GPU {gpu}")));
            let warning = format!("{outsiders}, outside this queue, took booked memory of GPU {gpu}");
            if !shortfall.outsiders.is_empty() && self.jobs.warn_if_few(id, warning.clone()) {
                self.report_act(id, "warn", &warning);
            }
        }
    }

    /// Without its size, so that one that grows is not a new warning each second.
    fn name_culprit(&self, holder: &Holder) -> String {
        match holder.job().and_then(|id| Some((id, self.jobs.get(id)?.uid()?))) {
            Some((id, uid)) => format!("{}'s job {id}", self.users.name(uid)),
            None => Holder { booked: None, used: None, ..holder.clone() }.to_string(),
        }
    }

    fn punishable(&self) -> impl Iterator<Item = &Shortfall> {
        let shortfalls = self.placement.shortfalls.iter();
        shortfalls
            .filter(|shortfall| self.settings.overuse != Overuse::Warn && !shortfall.offenders.is_empty())
    }

    /// The jobs on a GPU whose offender is being dealt with. They are not to be moved for its sake.
    pub(super) fn endangered(&self) -> BTreeSet<JobId> {
        let holders =
            self.punishable().flat_map(|shortfall| shortfall.neighbours.iter().chain(&shortfall.offenders));
        holders.filter_map(Holder::job).collect()
    }

    /// On a current reading. If any job can be moved, the claims must be locked.
    pub(super) fn uphold_bookings(&mut self) {
        for shortfall in self.punishable().cloned().collect::<Vec<_>>() {
            for offender in &shortfall.offenders {
                if let Some(id) = offender.job() {
                    self.remove_offender(id, &describe_offence(offender, &shortfall));
                    self.hurry(id);
                }
            }
        }
        self.tell_idle_holders();
        if let Some(span) = self.settings.reclaim_idle {
            self.reclaim_idle_gpus(span);
        }
    }

    fn remove_offender(&mut self, id: JobId, reason: &str) {
        let Some(job) = self.jobs.get(id).filter(|job| job.runs_undisturbed()) else { return };
        if self.settings.overuse.moves(job)
            && let Ok(action) = self.move_to_more_room(id, reason)
        {
            self.report_act(id, action, reason);
        } else {
            let is_for_guess = self.jobs.get(id).is_some_and(|job| sizing::was_guessed_too_low(job));
            let advice = if is_for_guess { "" } else { "; give it a larger --mem" };
            self.stop_for(id, &format!("{reason}{advice}"));
            self.watches.entry(id).and_modify(|watch| watch.is_stopped_for_guess = is_for_guess);
        }
    }

    /// Cuts short the grace of an offender that is stopping, for whatever reason it was told to.
    fn hurry(&mut self, id: JobId) {
        let (Some(job), Some(watch)) = (self.jobs.get(id), self.watches.get_mut(&id)) else { return };
        if job.is_stopping() && !watch.is_offender {
            watch.is_offender = true;
            self.order_shim(id);
        }
    }

    /// In a round: has the jobs that can restart save before the server is to be empty.
    pub(super) fn empty_for_maintenance(&mut self) {
        let Some(closing) = self.placement.closes_at else { return };
        let due = self.started_jobs().filter(|job| enforcement::must_save_now(job, closing, self.now.wall()));
        for id in due.map(|job| job.id).collect::<Vec<_>>() {
            let reason = "the server is drained for maintenance";
            if self.suspend_for(id, Purpose::Drain, reason).is_ok() {
                self.report_act(id, "suspend", reason);
            }
        }
    }

    pub(super) fn stop_for(&mut self, id: JobId, reason: &str) {
        self.report_act(id, "cancel", reason);
        self.cancel(id, reason);
    }

    pub(super) fn report_act(&mut self, id: JobId, action: &str, reason: &str) {
        self.log(Level::Info, format!("{action} job {id}: {reason}"));
        self.audit(None, action, &format!("job {id}: {reason}"), None);
    }
}
