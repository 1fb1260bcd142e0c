//! Moves by restart: the shim has the job save and stop, and a new attempt starts on the target.

use std::time::Duration;

use crate::engine::watch::Link;
use crate::engine::{Effect, Engine};
use crate::job::{ActiveMove, Job, JobId, Stage, Transition};
use crate::ledger::{Booking, Owner};
use crate::outcome::{Outcome, Stop};
use crate::policy::outcome::{self, Next};
use crate::scheduler::Grant;
use crate::units::{Bytes, Millis};

/// A job may have a large data set to load before it touches its GPU.
const ARRIVAL_WITHIN: Duration = Duration::from_secs(600);

impl Engine {
    pub(super) fn advance_restart(&mut self, id: JobId, was_new: bool) {
        let has_stopped =
            self.watches.get(&id).is_some_and(|watch| matches!(watch.link, Link::Vacated { .. }));
        if has_stopped || self.active_move(id).is_some_and(|active_move| active_move.stage == Stage::Arriving)
        {
            self.emit(Effect::ReadDriver);
        } else if was_new {
            self.order_shim(id);
        }
    }

    /// Takes the end of an attempt that a move has stopped, or has started to no avail.
    pub(in crate::engine) fn take_stop_for_move(
        &mut self,
        job: &Job,
        stage: Stage,
        outcome: &Outcome,
        failure: &str,
        grace: Millis,
    ) {
        let id = job.id;
        let warning = outcome::unsaved_work_warning(job, outcome, grace);
        self.edit_move(id, |active_move| {
            active_move.stage = stage;
            if stage == Stage::Returning {
                active_move.record.problem = Some(format!("it failed there ({failure})"));
            }
            if outcome.stop == Some(Stop::Handled) && warning.is_none() {
                active_move.record.exit_code = Some(outcome.exit_code);
            }
            if active_move.record.warning.is_none() {
                active_move.record.warning.clone_from(&warning);
            }
        });
        if let Some(warning) = warning {
            self.jobs.warn(id, warning);
        }
        match job.active_move().filter(|active_move| active_move.target.is_none()) {
            Some(active_move) => {
                self.end_attempt(
                    id,
                    Ok(()),
                    Next::Suspend { stopped: outcome.ended, suspension: active_move.suspension(None) },
                );
            }
            // The attempt stays on the books, and so both places stay held, until a new reading shows what it has left.
            None => {
                self.set_link(id, Link::Vacated { heard: self.now.steady, stopped: outcome.ended });
                self.emit(Effect::ReadDriver);
            }
        }
    }

    /// In a round: starts the jobs that have stopped for a move, if the latest reading is from after that.
    pub(super) fn restart_stopped_jobs(&mut self) {
        for id in self.moves.under_way().collect::<Vec<_>>() {
            if let Some(Link::Vacated { heard, stopped }) = self.watches.get(&id).map(|watch| watch.link)
                && self.driver.has_answered_since(heard)
                && self.jobs.get(id).is_some_and(|job| job.cancelling().is_none())
            {
                self.restart_after_stop(id, stopped);
            }
        }
    }

    /// In a container the ledger takes a stranger's memory for that of the job which is booked there. But a stopped job has none.
    fn can_start_on(&self, id: JobId, place: &Grant) -> bool {
        let is_free = |booking: &Booking| {
            let memory = self
                .driver
                .inventory()
                .and_then(|inventory| inventory.device(&booking.device)?.usable_memory());
            match memory.filter(|memory| !memory.unified) {
                Some(memory) if booking.whole => memory.used() <= self.settings.tolerance.memory,
                Some(memory) => memory.free >= booking.bytes,
                None => true,
            }
        };
        self.scheduler.has_room(id, place) && place.bookings.iter().all(is_free)
    }

    /// Starts a stopped job on its target, or else where it was, or else queues it.
    fn restart_after_stop(&mut self, id: JobId, stopped: Millis) {
        let Some(active_move) = self.active_move(id).cloned() else { return };
        let is_open = |target: &Grant| active_move.stage == Stage::Leaving && self.can_start_on(id, target);
        let onward = active_move.target.clone().filter(is_open);
        let problem = active_move.record.problem.as_deref().unwrap_or("its target was taken meanwhile");
        if onward.is_none() && !self.can_start_on(id, &active_move.source) {
            let problem = format!("{problem}, and its old place is gone too, so it is queued");
            return self.end_attempt(id, Err(problem), Next::Restart { stopped, warning: None });
        }

        self.count_free_restart(id, stopped);
        let Some(job) = self.jobs.get(id) else { return };
        let Some(old_token) = job.attempt().map(|attempt| attempt.token.clone()) else { return };
        let left =
            job.needs.as_ref().and_then(|needs| needs.duration).map(|duration| duration - job.time_spent);
        let until = left.map(|left| self.now.wall() + left);
        let reason = active_move.record.reason.clone();
        let (place, held, next_move) = match onward {
            Some(target) => {
                let place = Grant { until, ..target };
                self.moves.go_on(id, self.now);
                let held = active_move.source.with(&place);
                (
                    place.clone(),
                    held,
                    Some(ActiveMove { stage: Stage::Arriving, target: Some(place), ..active_move }),
                )
            }
            None => {
                self.record_move(id, Err(format!("{problem}, so it was started again where it was")));
                let place = Grant { until, ..active_move.source };
                (place.clone(), place, None)
            }
        };
        let Some(attempt) = self.new_attempt(id, &place, held.clone()) else { return };
        let old_watch = self.watches.remove(&id);
        self.transition(id, Transition::Restart(attempt, next_move));
        // The CPUs near the job are those near its new place alone.
        self.scheduler.regrant(id, place.clone());
        self.prepare(id, place, Some(reason));
        self.scheduler.regrant(id, held);
        // The old claim goes only now that the new one stands.
        if let Some(watch) = old_watch {
            self.release(old_token, &watch, false);
        }
    }

    /// A job that was seen on its old GPUs has arrived when it is seen on a new one, and any other when it has started.
    pub(super) fn check_arrival(&mut self, id: JobId) {
        let Some(ActiveMove { stage: Stage::Arriving, target: Some(target), bytes, .. }) =
            self.active_move(id).cloned()
        else {
            return;
        };
        let Some(watch) = self.watches.get(&id) else { return };
        if !matches!(watch.link, Link::Connected | Link::Orphaned { .. }) || !watch.processes.has_started {
            return;
        }
        let mut holders = self
            .scheduler
            .accounts()
            .filter(|account| target.has(&account.key))
            .flat_map(|account| &account.holders);
        let is_seen = holders.any(|holder| holder.owner == Owner::Job(id) && holder.used > Some(Bytes::ZERO));
        drop(holders);
        if is_seen || bytes == Bytes::ZERO {
            self.complete_move(id, target, Ok(()));
        } else if self
            .moves
            .progress
            .get(&id)
            .is_some_and(|progress| self.now.since(progress.since) > ARRIVAL_WITHIN)
        {
            let problem =
                format!("it has run there for {} without using the GPU", Millis::from(ARRIVAL_WITHIN));
            self.complete_move(id, target, Err(problem));
        }
    }
}
