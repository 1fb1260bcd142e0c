//! Closing the books on an attempt, and doing what [`crate::policy::outcome`] says comes next.

use super::watch::{Link, Watch};
use super::{AttemptAction, Effect, Engine};
use crate::job::{Job, JobId, Transition};
use crate::ledger::Owner;
use crate::outcome::{Cause, Outcome};
use crate::policy::enforcement::LEEWAY;
use crate::policy::outcome::{self, Next, Risk};
use crate::policy::sizing;
use crate::text::list;
use crate::time::shifted;
use crate::units::{Bytes, Millis};

impl Engine {
    /// For an attempt whose processes are gone, and whose outcome is known.
    pub(super) fn conclude(&mut self, id: JobId, mut outcome: Outcome, risk: Risk) {
        let Some(job) = self.jobs.get(id).cloned() else { return };
        let Some(grace) = self.watches.get(&id).map(|watch| watch.grace(&job)) else { return };
        outcome.ended = self.time_of_end(&job, &outcome);
        let is_counted = outcome.out_of_memory && self.last_allocation_failed(id);
        if outcome.cause == Cause::Moved && job.is_out_of_time(outcome.ended) {
            outcome.cause = Cause::TimeLimit;
        }
        for warning in &outcome.warnings {
            self.jobs.warn_for_shim(id, warning);
        }
        for warning in outcome::losses(&job, &outcome, grace) {
            self.jobs.warn(id, warning);
        }
        if let Some(job) = self.jobs.edit(id) {
            job.unwritten_bytes = Some(outcome.unwritten_bytes).filter(|bytes| *bytes > Bytes::ZERO);
            job.log_bytes = outcome.log_bytes;
            job.out_of_memory = outcome.out_of_memory;
            job.totals.close(&outcome.totals);
        }
        self.charge(id, outcome.ended, Some(0.0));

        self.learn_from_end(id, &outcome);

        let out_of_memory = outcome.out_of_memory.then(|| self.note_out_of_memory(&job, is_counted));
        let failure = outcome::describe_failure(&outcome, out_of_memory);
        if let Some(stage) = outcome::stage_after_stop(&job, &outcome) {
            return self.take_stop_for_move(&job, stage, &outcome, &failure, grace);
        }
        let mut move_end =
            outcome::end_of_move(&job, risk, outcome.cause == Cause::Exited && outcome.exit_code == 0);
        if outcome.cause == Cause::TimeLimit {
            move_end.result = Err("the job reached its time limit".to_owned());
        }
        let harm = self.watches.get(&id).and_then(|watch| watch.recent_harm(&job, self.now));
        let is_for_guess = self.watches.get(&id).is_some_and(|watch| watch.is_stopped_for_guess);
        let next = match job.cancelling().filter(|_| is_for_guess && outcome.cause == Cause::Cancelled) {
            Some(offence) => outcome::after_low_guess(offence.to_owned()),
            None => outcome::after_exit(&job, &outcome, failure, move_end.loss, harm),
        };
        self.end_attempt(id, move_end.result, next);
    }

    /// The clock may have been set since the shim read it, and under the service a user could gain by an early end.
    fn time_of_end(&self, job: &Job, outcome: &Outcome) -> Millis {
        let now = self.now.wall();
        let is_of_this_boot = job.attempt().is_some_and(|attempt| attempt.boot_id == self.instance.boot_id);
        // Only for an end that no daemon was there to see is a user's shim believed.
        if job.owner.is_some() && self.age() > LEEWAY {
            return now;
        }
        if job.owner.is_none() && !is_of_this_boot {
            return outcome.ended;
        }
        let steady = outcome.ended_monotonic.filter(|_| is_of_this_boot);
        let ended = steady.map_or(outcome.ended, |moment| shifted(moment, self.now.offset));
        ended.min(now).max(job.started.unwrap_or_default())
    }

    /// Returns a sentence about it. `is_counted` says that its guard saw the failure.
    fn note_out_of_memory(&mut self, job: &Job, is_counted: bool) -> String {
        if let Some(refusal) =
            self.watches.get(&job.id).and_then(|watch| watch.refusal.as_ref()).filter(|_| is_counted)
        {
            return format!("it ran out of memory: {refusal}");
        }
        let grant = job.attempt().map(|attempt| attempt.grant.clone()).unwrap_or_default();
        // Its output doesn't say which of its GPUs it was, so each counts it.
        for device in grant.devices().filter(|_| !is_counted) {
            *self.accounting.out_of_memory.entry(device.clone()).or_default() += 1;
        }
        let mut sentence =
            if is_counted { "the GPU ran out of memory" } else { "it says that the GPU ran out of memory" }
                .to_owned();
        if let Some(booking) = grant.bookings.first().filter(|booking| !booking.whole) {
            sentence += &format!(", having booked {}", booking.bytes);
        }
        let holders = self
            .scheduler
            .accounts()
            .filter(|account| grant.has(&account.key))
            .flat_map(|account| &account.holders);
        let neighbours: Vec<_> = holders.filter(|holder| holder.owner != Owner::Job(job.id)).collect();
        if !neighbours.is_empty() {
            sentence += &format!(", beside {}", list(neighbours, 3));
        }
        sentence
    }

    /// The one way out of an attempt, but for a restart on a move's target. `move_result` is for any move under way.
    pub(super) fn end_attempt(&mut self, id: JobId, move_result: Result<(), String>, next: Next) {
        self.charge(id, self.now.wall(), Some(0.0));
        self.record_move(id, move_result);
        self.begin_leaving(id);
        let token = self.jobs.get(id).and_then(|job| Some(job.attempt()?.token.clone()));
        if let Some((token, watch)) = token.zip(self.watches.remove(&id)) {
            self.release(token, &watch, matches!(next, Next::Requeue));
        }
        match next {
            Next::Requeue => self.transition(id, Transition::Requeue),
            Next::Restart { stopped, warning } => {
                self.count_free_restart(id, stopped);
                if let Some(warning) = warning {
                    self.jobs.warn(id, warning);
                }
                self.transition(id, Transition::Requeue);
            }
            Next::Suspend { stopped, suspension } => {
                self.count_free_restart(id, stopped);
                self.transition(id, Transition::Suspend(suspension));
            }
            Next::Retry { failure, is_free, needs_more_memory } => {
                self.retry(id, failure, is_free, needs_more_memory)
            }
            Next::End(ending) => self.finish(id, ending),
        }
    }

    /// `never_ran` has its record marked, in case this daemon dies before the next commit.
    pub(super) fn release(&mut self, token: String, watch: &Watch, never_ran: bool) {
        self.emit(Effect::Attempt {
            token: token.clone(),
            action: AttemptAction::Release { void: never_ran },
        });
        if watch.link == Link::Prepared {
            // The database never knew of this attempt, so its files are no record of anything.
            self.emit(Effect::Attempt { token, action: AttemptAction::Discard });
        } else {
            self.after_commit(token, AttemptAction::Discard);
        }
    }

    pub(super) fn count_free_restart(&mut self, id: JobId, stopped: Millis) {
        if let Some(job) = self.jobs.edit(id) {
            job.count_free_restart(stopped);
        }
    }

    fn retry(&mut self, id: JobId, mut failure: String, is_free: bool, needs_more_memory: bool) {
        let Some(job) = self.jobs.edit(id) else { return };
        job.restarts += 1;
        job.free_restarts += u32::from(is_free);
        job.time_spent = Millis::ZERO;
        let attempt = job.restarts;
        self.transition(id, Transition::Requeue);
        if needs_more_memory && let Some(guess) = self.jobs.edit(id).and_then(|job| job.guess.as_mut()) {
            guess.has_been_too_low = true;
            self.size_by_guess(id);
        } else if needs_more_memory && let Some(mem) = self.enlarge_booking(id) {
            failure += &format!("; the next books {mem}");
        }
        self.jobs.warn_if_few(id, format!("attempt {attempt} failed: {failure}"));
    }

    fn enlarge_booking(&mut self, id: JobId) -> Option<Bytes> {
        let job = self.jobs.get(id)?;
        let gate = self.gate(job.owner.as_ref());
        let needs = sizing::after_running_out(&gate, job.needs.as_ref()?, job.totals.gpu_memory_peak_bytes)?;
        let mem = needs.mem;
        self.rebook(id, needs);
        mem
    }
}
