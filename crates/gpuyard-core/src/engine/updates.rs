//! Changing the request of a job that has not ended.

use std::collections::BTreeMap;
use std::time::Duration;

use super::watch::Link;
use super::{Answer, AttemptAction, Effect, Engine, Reply, RequestId, ShimOrder};
use crate::identity::Identity;
use crate::job::{Job, JobId, JobState, MoveMethod, Precedent, Update};
use crate::policy::access;
use crate::policy::admission::SLOW_DRIVER;
use crate::rejection::{ErrorCode, Rejection};
use crate::scheduler::{Grant, Scheduler};
use crate::time::Moment;
use crate::units::{Bytes, Millis};

const READING_PATIENCE: Duration = Duration::from_secs(8);
/// A new time limit must reach the shim before the old one does.
const LEAST_TIME_LEFT: Millis = Millis(500);

/// Those that change what a running job has booked. They wait for a new reading, with the claims locked.
pub(super) type WaitingUpdates = BTreeMap<RequestId, (UpdateRequest, Moment)>;

#[derive(Debug)]
pub(super) struct UpdateRequest {
    pub caller: Option<Identity>,
    pub jobs: Vec<(JobId, Precedent)>,
    pub update: Update,
}

fn wrong_state(message: impl Into<String>) -> Rejection {
    Rejection::new(ErrorCode::WrongState, message)
}

impl Engine {
    pub(super) fn request_update(&mut self, id: RequestId, request: UpdateRequest) {
        if request.update.mem.is_some() && request.jobs.iter().any(|(job, _)| self.watches.contains_key(job))
        {
            self.updates.insert(id, (request, self.now.steady));
            self.emit(Effect::ReadDriver);
        } else {
            self.serve_update(id, request);
        }
    }

    /// After the queue's turn, when it is known what room is kept.
    pub(super) fn serve_waiting_updates(&mut self) {
        for id in self.updates.keys().copied().collect::<Vec<_>>() {
            // A booking that has just been made or has just grown is settled first, since its guard knows nothing of it.
            let is_settled = |job: JobId| !self.jobs.is_unsaved(job) && !self.awaits_driver_limits(job);
            let is_due = self.updates.get(&id).is_some_and(|(request, since)| {
                self.driver.has_answered_since(*since) && request.jobs.iter().all(|(job, _)| is_settled(*job))
            });
            if is_due && let Some((request, _)) = self.updates.remove(&id) {
                self.serve_update(id, request);
            }
        }
    }

    /// At each tick.
    pub(super) fn end_patience_with_updates(&mut self) {
        let over = self.updates.extract_if(.., |_, (_, since)| self.now.since(*since) >= READING_PATIENCE);
        for (id, _) in over.collect::<Vec<_>>() {
            let message =
                format!("nothing was changed, since {}", self.driver.fault().unwrap_or(SLOW_DRIVER));
            self.reply(id, Reply::Refused(Rejection::new(ErrorCode::Unavailable, message)));
        }
    }

    fn serve_update(&mut self, id: RequestId, request: UpdateRequest) {
        match self.revise_all(request) {
            Ok(revised) => {
                let ids = revised.iter().map(|job| job.id).collect();
                for job in revised {
                    self.take_revision(job);
                }
                self.grant(id, Answer::Jobs(ids));
            }
            Err(rejection) => self.reply(id, Reply::Refused(rejection)),
        }
    }

    /// The jobs as they would be. Nothing is changed yet, so that one refusal leaves them all as they were.
    fn revise_all(
        &self,
        UpdateRequest { caller, jobs, update }: UpdateRequest,
    ) -> Result<Vec<Job>, Rejection> {
        // Each running job is judged beside what those before it have been given.
        let mut scheduler = None;
        let mut revised = Vec::new();
        for (id, precedent) in jobs {
            let Some(old) = self.jobs.get(id).filter(|job| !job.has_ended()) else { continue };
            let mut job = Job::clone(old);
            update.apply(&mut job, precedent);
            let mut judge = || {
                self.check_state(old, &update)?;
                self.gate(old.owner.as_ref()).readmit(&mut job, old, caller.as_ref())?;
                let Some(mut grant) = old.attempt().map(|attempt| attempt.grant.clone()) else {
                    return Ok(());
                };
                let scheduler = scheduler.get_or_insert_with(|| self.scheduler.clone());
                if let Some(mem) = job.request.mem.filter(|_| update.mem.is_some()) {
                    self.resize(scheduler, &job, &mut grant, mem)?;
                }
                if job.request.time != old.request.time {
                    grant.until = Some(self.new_deadline(old, &job)?);
                    if !access::sees_everything(&self.settings.team, caller.as_ref()) {
                        self.check_extension(scheduler, &job, &grant)?;
                    }
                }
                scheduler.regrant(id, grant.clone());
                if let Some(attempt) = job.attempt_mut() {
                    attempt.grant = grant;
                }
                Ok(())
            };
            judge().map_err(|Rejection { code, message }| {
                Rejection::new(
                    code,
                    format!("job {id} can't be changed so, and nothing was changed: {message}"),
                )
            })?;
            revised.push(job);
        }
        Ok(revised)
    }

    fn check_state(&self, job: &Job, update: &Update) -> Result<(), Rejection> {
        if job.label() == JobState::Queued {
            return Ok(());
        }
        if !update.suits_a_started_job() {
            return Err(wrong_state(
                "it has started, so only its --time, --priority, --retries and the size of its --mem can change",
            ));
        }
        if job.is_foreground() && update.retries.is_some() {
            return Err(wrong_state("its `run` already knows whether to try again"));
        }
        if job.attempt().is_some() && !job.runs_undisturbed() {
            return Err(wrong_state(
                "it is being moved or stopped, or is suspended live; try again once it runs",
            ));
        }
        Ok(())
    }

    fn resize(
        &self,
        scheduler: &Scheduler,
        job: &Job,
        grant: &mut Grant,
        mem: Bytes,
    ) -> Result<(), Rejection> {
        let needs = job.needs.clone().unwrap_or_default();
        for booking in &mut grant.bookings {
            let (account, holder) = self
                .holder_on(job.id, &booking.device)
                .ok_or_else(|| wrong_state("its GPU doesn't answer"))?;
            let gpu = account.device.label();
            if !scheduler.could_share(&booking.device, &needs) {
                return Err(wrong_state(format!("{mem} is not a part of GPU {gpu} that could be shared")));
            }
            let counts = self.watches.get(&job.id).into_iter().flat_map(|watch| watch.guard.gpus());
            let counted =
                counts.filter(|counts| counts.device == booking.device).map(|counts| counts.counted).max();
            if let Some(used) = holder.used.max(counted).filter(|used| *used > mem && mem < booking.bytes) {
                return Err(wrong_state(format!("it is using {used} of GPU {gpu}")));
            }
            let most = scheduler.ceilings(job.id, &booking.device).map(|ceilings| ceilings.lowest());
            let most = most.unwrap_or_default().max(booking.bytes);
            if mem > most {
                let message = format!(
                    "it can have at most {most} of GPU {gpu} now; `gpuyard gpus` shows who has the rest"
                );
                return Err(Rejection::new(ErrorCode::Unavailable, message));
            }
            booking.bytes = mem;
            booking.whole = false;
        }
        Ok(())
    }

    /// When a running job will be gone at the latest, under its new limit.
    fn new_deadline(&self, old: &Job, job: &Job) -> Result<Millis, Rejection> {
        let link = self.watches.get(&job.id).map(|watch| watch.link);
        let Some(attempt) = old.attempt().filter(|attempt| attempt.takes_new_limit) else {
            return Err(wrong_state("an earlier gpuyard started it, which can't change a time limit"));
        };
        if !matches!(link, Some(Link::Connected | Link::Orphaned { .. })) {
            return Err(wrong_state("it is just starting or ending; try again"));
        }
        let now = self.now.wall();
        let limit = job.request.time.unwrap_or_default();
        let until = match attempt.grant.until.zip(old.request.time) {
            Some((until, _)) if until < now + job.grace + LEAST_TIME_LEFT => {
                return Err(wrong_state("its time is up already"));
            }
            Some((until, old_limit)) => until + limit - old_limit,
            // Only its shim knows for how long it has been suspended.
            None if job.options.means == MoveMethod::Live => now + limit + job.grace,
            None => job.started.unwrap_or(now) + limit + job.grace - job.time_spent,
        };
        if until <= now + job.grace {
            return Err(wrong_state(format!(
                "it has run for longer than {limit}; to end it, use `gpuyard cancel`"
            )));
        }
        Ok(until)
    }

    /// A job may have passed others, or started before a drain, only because it was to end in time.
    fn check_extension(&self, scheduler: &Scheduler, job: &Job, grant: &Grant) -> Result<(), Rejection> {
        let id = job.id;
        let refuse = |harm: String| {
            Err(Rejection::new(ErrorCode::Forbidden, format!("{harm}, which only an admin may allow")))
        };
        if scheduler.grant_of(id).and_then(|old| old.until).is_none_or(|old| Some(old) >= grant.until) {
            return Ok(());
        }
        if self.placement.closes_at.is_some_and(|closing| grant.until > Some(closing)) {
            return refuse("it would still run when the server is to be empty".to_owned());
        }
        if let Some(reservation) = self.reservation_against(job, grant, self.now.wall()) {
            return refuse(format!(
                "it would run into reservation {}, for {}",
                reservation.id, reservation.beneficiary
            ));
        }
        let before = self.forecast_by_limits(scheduler.clone());
        let mut extended = scheduler.clone();
        extended.regrant(id, grant.clone());
        let after = self.forecast_by_limits(extended);
        let was_passed =
            |waiter: JobId| waiter < id || scheduler.priority_of(waiter) > scheduler.priority_of(id);
        let is_later = |waiter: &JobId, start: &Millis| after.get(waiter).is_none_or(|later| later > start);
        match before.iter().find(|(waiter, start)| was_passed(**waiter) && is_later(waiter, start)) {
            Some((waiter, _)) => refuse(format!("that would delay job {waiter}, which it passed")),
            None => Ok(()),
        }
    }

    fn take_revision(&mut self, mut revised: Job) {
        let id = revised.id;
        // Room is given up only once the guard keeps the job out of it.
        let old = self
            .jobs
            .get(id)
            .and_then(|job| job.attempt())
            .into_iter()
            .flat_map(|attempt| &attempt.grant.bookings);
        let largest = old.map(|booking| booking.bytes).max();
        if largest > revised.booked() {
            self.tell_guard(id, revised.booked());
        }
        self.leave_family(id);
        let Some(job) = self.jobs.edit(id) else { return };
        let has_new_limit = revised.request.time != job.request.time;
        if let Some(attempt) = revised.attempt_mut() {
            attempt.has_new_limit |= has_new_limit;
        }
        *job = revised.clone();
        self.join_family(&revised);
        self.scheduler.set_priority(id, revised.options.priority);
        self.note_begin(&revised);
        match (revised.needs.clone(), revised.attempt()) {
            (Some(needs), Some(attempt)) => {
                self.follow_booking(id, needs);
                if let Some(limit) = revised.request.time.filter(|_| has_new_limit) {
                    self.after_commit(
                        attempt.token.clone(),
                        AttemptAction::Order(ShimOrder::TimeLimit(limit)),
                    );
                }
            }
            (Some(needs), None) => {
                self.intake.unadmitted.remove(&id);
                self.set_needs(id, needs);
                self.size_by_siblings(id);
            }
            (None, _) => {}
        }
        self.update_queue(id);
    }
}
