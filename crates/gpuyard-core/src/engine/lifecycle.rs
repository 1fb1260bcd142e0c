//! Jobs entering the engine, changing state and leaving it, with the scheduler kept in step.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use super::watch::{Link, Watch};
use super::{Annotation, AttemptAction, Effect, Engine, Level, groups};
use crate::job::{Ending, Job, JobId, JobResult, JobState, NotifyEvent, Origin, State, Transition};
use crate::policy::outcome::{CLIENT_GONE, never_succeeded};
use crate::scheduler::Submission;
use crate::units::Millis;

/// How long a `run` in another pid namespace, which can't be looked up, has to find a new daemon.
const RETURN_WITHIN: Duration = Duration::from_secs(60);

/// What is kept of live jobs that a new daemon would find out again.
#[derive(Debug, Default)]
pub(super) struct Intake {
    pub last_id: JobId,
    /// The last job to enter that has dependencies. The jobs of a sweep, or of a loop of submits, share those.
    pub last_dependent: Option<JobId>,
    /// Those that wait for the driver to say what the machine has.
    pub unadmitted: BTreeSet<JobId>,
    /// Foreground jobs whose `run` has not come back since this daemon started.
    pub absent_clients: BTreeSet<JobId>,
    /// Foreground jobs whose `run` has let its turn pass, as it does while it is stopped.
    pub silent_clients: BTreeSet<JobId>,
    /// Those whose start has been announced, though the attempt then never ran.
    pub announced: BTreeSet<JobId>,
    /// Those whose `--begin` has yet to come.
    pub begins: BTreeMap<JobId, Millis>,
}

impl Intake {
    pub fn new(last_id: JobId) -> Self {
        Self { last_id, ..Self::default() }
    }

    fn forget(&mut self, id: JobId) {
        self.begins.remove(&id);
        for set in
            [&mut self.unadmitted, &mut self.absent_clients, &mut self.silent_clients, &mut self.announced]
        {
            set.remove(&id);
        }
    }
}

impl Engine {
    /// The first tick looks at its attempt, and reattaches it, records its end, or takes it back.
    pub(super) fn restore(&mut self, job: Rc<Job>) {
        let id = job.id;
        let mut job = Rc::unwrap_or_clone(job);
        match job.attempt_mut() {
            Some(attempt) if attempt.boot_id == self.instance.boot_id => job.follow_clock(self.now.offset),
            // How long it ran after it was last charged is unknown.
            Some(attempt) => attempt.charge.gpus = 0.0,
            None => {}
        }
        let job = Rc::new(job);
        self.jobs.load(job.clone());
        self.enter(id);
        if job.is_foreground() {
            self.intake.absent_clients.insert(id);
        }
        if let Some(attempt) = job.attempt() {
            let link = if job.adopted().is_some() { Link::Orphaned { kill_at: None } } else { Link::Polled };
            self.watches.insert(id, Watch::new(link));
            if job.state().is_placed() {
                self.scheduler.adopt(id, attempt.grant.clone());
            }
            self.act(id, AttemptAction::Reattach(job.clone()));
        }
        self.moves.restore(&job, self.now);
        self.update_queue(id);
    }

    /// Makes a job that is in the table known to the scheduler, its group and its owner.
    pub(super) fn enter(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(id).cloned() else { return };
        if let Some(parent) = job.options.parent.as_deref().and_then(|token| self.jobs.with_attempt(token)) {
            self.scheduler.note_parent(parent.id);
        }
        self.groups.join(&job);
        self.join_family(&job);
        if job.owner.as_ref().is_some_and(|owner| self.users.count_in(owner)) {
            self.update_shares();
        }
        let group = job.group_name().map(|name| groups::key(&name));
        let submission = Submission {
            job: id,
            owner: job.uid().unwrap_or(0),
            priority: job.options.priority,
            needs: job.needs.clone(),
            after: job.awaited(),
            affinity: job.affinity,
            group: group.as_deref(),
            most_running: job.options.max_running,
        };
        match self.sibling_of(&job) {
            Some(sibling) => self.scheduler.submit_beside(submission, sibling),
            None => self.scheduler.submit(submission),
        }
        if job.dependencies.is_some() {
            self.intake.last_dependent = Some(id);
        }
        if job.needs.is_none() {
            self.intake.unadmitted.insert(id);
        }
        self.note_begin(&job);
        if self.is_parked(&job) {
            self.scheduler.set_parked(id, true);
        }
    }

    pub(super) fn note_begin(&mut self, job: &Job) {
        match job.options.begin.filter(|begin| *begin > self.now.wall() && job.label() == JobState::Queued) {
            Some(begin) => self.intake.begins.insert(job.id, begin),
            None => self.intake.begins.remove(&job.id),
        };
    }

    /// At each tick.
    pub(super) fn let_jobs_begin(&mut self) {
        let due = self.intake.begins.extract_if(.., |_, begin| *begin <= self.now.wall());
        for (id, _) in due.collect::<Vec<_>>() {
            self.update_queue(id);
        }
    }

    /// The job that entered last, if that still waits for the very list that this one has.
    fn sibling_of(&self, job: &Job) -> Option<JobId> {
        let last = self
            .jobs
            .get(self.intake.last_dependent?)
            .filter(|last| !last.has_ended() && last.id != job.id)?;
        Rc::ptr_eq(last.dependencies.as_ref()?, job.dependencies.as_ref()?).then_some(last.id)
    }

    /// Changes the state of a job that goes on. [`Engine::finish`] ends one.
    pub(super) fn transition(&mut self, id: JobId, transition: Transition) {
        let Some(before) = self.jobs.get(id) else { return self.note_defect(format!("job {id} is unknown")) };
        let was_placed = before.state().is_placed();
        let had_image = before.image().is_some();
        if let Err(illegal) = self.jobs.transition(id, transition) {
            return self.note_defect(illegal.to_string());
        }
        let Some(job) = self.jobs.get(id).cloned() else { return };
        self.log(Level::Debug, format!("job {id} is {}", job.label()));
        if had_image && job.image().is_none() {
            self.moves.end_backoff(id);
            if let Some(needs) = job.needs.clone() {
                self.scheduler.admit(id, needs);
            }
        }
        if !job.state().is_placed() {
            if was_placed {
                self.scheduler.requeue(id);
            }
            self.update_queue(id);
        }
    }

    /// A parked job keeps its place in the queue, but is not started.
    pub(super) fn is_parked(&self, job: &Job) -> bool {
        job.is_held()
            || job.awaits_resume()
            || self.intake.begins.contains_key(&job.id)
            || self.moves.is_backing_off(job.id)
            || self.intake.silent_clients.contains(&job.id)
            || (matches!(job.state(), State::Queued { .. }) && self.users.postponement(job).is_some())
    }

    /// Tells the scheduler whether a waiting job wants GPUs, and which.
    pub(super) fn update_queue(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(id).filter(|job| !job.state().is_placed() && !job.has_ended()) else {
            return;
        };
        let is_parked = self.is_parked(job);
        if let Some(needs) = self.needs_to_resume(job) {
            self.scheduler.admit(id, needs);
        }
        self.scheduler.set_parked(id, is_parked);
    }

    pub(super) fn update_queue_of_user(&mut self, uid: u32) {
        let queued = self.jobs.in_state(JobState::Queued).filter(|job| job.uid() == Some(uid));
        for id in queued.map(|job| job.id).collect::<Vec<_>>() {
            self.update_queue(id);
        }
    }

    /// Ends a job. Unless it succeeded, those that waited for it are cancelled.
    pub(super) fn finish(&mut self, id: JobId, ending: Ending) {
        let doomed = self.scheduler.finish(id, ending.result == JobResult::Succeeded);
        self.mark_ended(id, ending);
        for (job, awaited) in doomed {
            let ending = Ending::cancelled(never_succeeded(awaited), self.now.wall());
            self.mark_ended(job, Ending { blocked_by: Some(awaited), ..ending });
        }
    }

    fn mark_ended(&mut self, id: JobId, ending: Ending) {
        if let Err(illegal) = self.jobs.transition(id, Transition::End(ending)) {
            return self.note_defect(illegal.to_string());
        }
        if let Some(uid) = self.jobs.get(id).and_then(|job| job.uid()) {
            self.users.count_out(uid);
        }
        self.moves.forget(id);
        self.leave_family(id);
        self.intake.forget(id);
    }

    pub(super) fn cancel(&mut self, id: JobId, reason: &str) {
        if self.jobs.get(id).is_none_or(|job| job.has_ended()) {
            return;
        }
        let Some(attempt) = self.jobs.edit(id).and_then(Job::attempt_mut) else {
            return self.finish(id, Ending::cancelled(reason, self.now.wall()));
        };
        attempt.cancelling.get_or_insert_with(|| reason.to_owned());
        self.watches.entry(id).and_modify(|watch| watch.is_stopped_for_guess = false);
        match self.watches.get(&id).map(|watch| watch.link) {
            Some(Link::Connected) => self.order_shim(id),
            _ => self.check_attempt(id),
        }
    }

    /// Later jobs go first, so that one that depends on another is cancelled in its own right.
    pub(super) fn cancel_all(&mut self, reason: &str) {
        let jobs = self.jobs.live().rev().filter(|job| job.cancelling().is_none());
        for id in jobs.map(|job| job.id).collect::<Vec<_>>() {
            self.cancel(id, reason);
        }
    }

    pub(super) fn client_attached(&mut self, id: JobId) {
        self.intake.absent_clients.remove(&id);
        if self.intake.silent_clients.remove(&id) {
            self.update_queue(id);
        }
    }

    /// A foreground job goes with its client, at whatever step.
    pub(super) fn client_left(&mut self, id: JobId) {
        self.intake.absent_clients.remove(&id);
        let is_connected = self.watches.get(&id).is_some_and(|watch| watch.link == Link::Connected);
        self.cancel(id, CLIENT_GONE);
        // The usual case is that the job has just ended.
        if is_connected {
            self.check_attempt(id);
        }
    }

    pub(super) fn client_unseen(&mut self, id: JobId) {
        if !self.watches.contains_key(&id) && self.age() > RETURN_WITHIN {
            self.client_left(id);
        }
    }

    pub(super) fn look_for_absent_clients(&mut self) {
        for id in self.intake.absent_clients.clone() {
            match self.jobs.get(id).map(|job| job.origin.clone()) {
                Some(Origin::Foreground { client, boot_id }) if boot_id == self.instance.boot_id => {
                    self.emit(Effect::FindClient(id, client));
                }
                // An attempt from before a reboot is lost, and not cancelled.
                _ if self.watches.contains_key(&id) => {}
                _ => self.client_left(id),
            }
        }
    }

    pub(super) fn announce(&mut self, id: JobId, event: NotifyEvent, reason: Option<String>) {
        let Some(job) = self.jobs.get(id) else { return };
        for notification in self.groups.announce(job, event, reason, &self.scheduler) {
            self.emit(Effect::Notify(Box::new(notification)));
        }
    }

    /// The job may have ended, and be only on disk.
    pub(super) fn warn_any(&mut self, id: JobId, warning: String) {
        if self.jobs.get(id).is_some() {
            self.jobs.warn(id, warning);
        } else {
            self.emit(Effect::Annotate(id, Annotation::Warning(warning)));
        }
    }

    pub(super) fn annotate(&mut self, stored: Rc<Job>, annotation: Annotation) {
        let id = stored.id;
        if stored.has_ended() {
            self.jobs.load(stored);
        }
        let warning = match annotation {
            Annotation::Warning(warning) => Some(warning),
            Annotation::LogSize { bytes, warning } => {
                if let Some(job) = self.jobs.edit(id) {
                    job.packed_log_bytes = Some(bytes);
                }
                warning
            }
        };
        if let Some(warning) = warning {
            self.jobs.warn(id, warning);
        }
        self.jobs.unload(id);
    }
}
