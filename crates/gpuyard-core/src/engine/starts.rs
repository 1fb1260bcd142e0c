//! Starting an attempt: it is prepared, committed and only then launched. For a shortage the job waits, and only a
//! fault of its own fails it.

use std::time::Duration;

use super::watch::{Link, Watch};
use super::{AttemptAction, Effect, Engine, StartFault};
use crate::job::{
    Attempt, Charge, Job, JobId, JobState, MoveMethod, NewAttempt, NotifyEvent, Transition, new_token,
};
use crate::live::Mask;
use crate::policy::fair_share::gpus_in;
use crate::policy::outcome::{self, Next};
use crate::scheduler::Grant;

/// A `run` that takes longer than this to start its shim has been stopped, and loses its turn.
const OFFER_FOR: Duration = Duration::from_secs(5);
/// How long a user's jobs wait under the service before the next is tried.
const POSTPONE_FOR: Duration = Duration::from_secs(2);

impl Engine {
    /// For a job that the scheduler counts as running on `grant`. `reason` is why it is put there.
    pub(super) fn start_attempt(&mut self, id: JobId, grant: Grant, reason: Option<String>) {
        if self.jobs.get(id).is_some_and(|job| job.label() == JobState::Suspended) {
            self.note_resumption(id, &grant);
        }
        let Some(attempt) = self.new_attempt(id, &grant, grant.clone()) else { return };
        self.transition(id, Transition::Start(attempt));
        self.prepare(id, grant, reason);
    }

    /// It runs on `grant`, and `held` is that and any place that it is moving from.
    pub(super) fn new_attempt(&mut self, id: JobId, grant: &Grant, held: Grant) -> Option<NewAttempt> {
        let attempt = Attempt {
            token: new_token(id, (self.random)()),
            boot_id: self.instance.boot_id.clone(),
            grant: held,
            mask: self.mask_for(self.jobs.get(id)?),
            cgroup: None,
            charge: Charge { gpus: gpus_in(grant, self.driver.inventory()), until: self.now.wall() },
            clock_offset: Some(self.now.offset),
            takes_new_limit: self
                .jobs
                .get(id)
                .is_some_and(|job| !job.is_foreground() || job.options.takes_new_limit),
            has_new_limit: false,
            cancelling: None,
        };
        Some(NewAttempt { attempt, devices: self.driver.placed(grant), at: self.now.wall() })
    }

    /// A live job is told its GPU in a way that has passed the test.
    fn mask_for(&self, job: &Job) -> Option<Mask> {
        let self_test =
            self.moves.self_test.as_ref().ok().filter(|_| job.options.means == MoveMethod::Live)?;
        let wanted = if job.options.uuids { Mask::Uuid } else { Mask::Number };
        if self_test.masks.contains(&wanted) { Some(wanted) } else { self_test.masks.first().copied() }
    }

    /// For the attempt that the job has just been given.
    pub(super) fn prepare(&mut self, id: JobId, grant: Grant, reason: Option<String>) {
        let uuid = self.jobs.get(id).and_then(|job| job.uuid).unwrap_or_else(|| self.new_uuid());
        let Some(job) = self.jobs.edit(id) else { return };
        job.uuid = Some(uuid);
        job.placement = reason.filter(|_| !job.devices.is_empty());
        self.pending.prepared.extend(job.attempt().map(|attempt| attempt.token.clone()));
        let mut watch = Watch::new(Link::Prepared);
        watch.processes.roots = Some(Vec::from_iter(job.adopted().map(|process| process.pid)));
        self.watches.insert(id, watch);
        self.decide_on_guard(id, &grant);
        self.emit(Effect::ReopenLog(id));
        let near_cpus = if self.settings.bind_cpus { self.scheduler.cpus_near(id) } else { None };
        if let Some(job) = self.jobs.get(id).cloned() {
            self.act(id, AttemptAction::Prepare { job, grant: Box::new(grant), near_cpus });
        }
    }

    /// For an attempt that is now on disk, unless it has ended meanwhile.
    pub(super) fn launch(&mut self, token: &str) {
        let Some(job) = self.jobs.with_attempt(token) else { return };
        let id = job.id;
        let link = if job.adopted().is_some() {
            Link::Orphaned { kill_at: None }
        } else if job.is_foreground() {
            Link::Offered { until: self.now.steady + OFFER_FOR }
        } else {
            Link::Connected
        };
        self.watches.entry(id).and_modify(|watch| watch.link = link);
        self.act(id, AttemptAction::Launch);
    }

    pub(super) fn take_launch(&mut self, id: JobId) {
        let is_moving = self.jobs.get(id).is_some_and(|job| job.active_move().is_some());
        if !self.intake.announced.remove(&id) && !is_moving {
            self.count_wait(id);
            self.announce(id, NotifyEvent::Start, None);
        }
    }

    pub(super) fn fail_to_start(&mut self, id: JobId, cause: String, fault: StartFault) {
        let Some(job) = self.jobs.get(id).cloned() else { return };
        match (job.uid(), fault) {
            // Under the service a shortage may be only this user's, so only their jobs wait for it.
            (Some(uid), StartFault::Shortage) => {
                self.emit(Effect::LackOfSpace(Some(uid)));
                self.users.postpone(uid, cause, self.now.steady + POSTPONE_FOR);
                self.take_back(id);
                self.update_queue_of_user(uid);
            }
            // A user can spoil their own folder, and that must hold up nobody else.
            (Some(_), StartFault::Owner) => {
                let reason = format!("it could not be started: {cause}");
                let ending = outcome::unstartable(reason.clone(), self.now.wall());
                self.end_attempt(id, Err(reason), Next::End(ending));
            }
            (None, _) | (_, StartFault::Host) => {
                self.emit(Effect::LackOfSpace(None));
                self.stall(cause);
                self.take_back(id);
            }
        }
    }

    /// Undoes an attempt that never ran.
    pub(super) fn take_back(&mut self, id: JobId) {
        if let Some(next) = self.jobs.get(id).map(|job| outcome::after_void(job, self.now.wall())) {
            self.void_attempt(id, next);
        }
    }

    pub(super) fn void_attempt(&mut self, id: JobId, next: Next) {
        // A job that never ran is charged nothing.
        if let Some(attempt) = self.jobs.edit(id).and_then(Job::attempt_mut) {
            attempt.charge.gpus = 0.0;
        }
        self.end_attempt(id, Err("it could not be started there, so it is queued".to_owned()), next);
        if let Some(job) = self.jobs.edit(id) {
            job.started = None;
            job.devices.clear();
        }
    }

    pub(super) fn end_postponements(&mut self) {
        for uid in self.users.end_postponements(self.now) {
            self.update_queue_of_user(uid);
        }
    }
}
