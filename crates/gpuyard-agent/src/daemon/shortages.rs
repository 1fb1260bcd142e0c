//! Attempts that could not be started. For a shortage the job waits, and only a fault of its own fails it.

use std::time::{Duration, Instant};

use gpuyard_core::job::{JobId, JobState};

use super::Daemon;
use crate::formats::home::SPACE_TO_KEEP;
use crate::job::Job;
use crate::sys::error::Error;

/// How long a user's jobs wait under the service before the next is tried.
const POSTPONE_FOR: Duration = Duration::from_secs(2);

impl Daemon {
    /// For an attempt that no shim has taken, nor ever will.
    pub(super) fn fail_to_start(&mut self, id: JobId, cause: Error) {
        let has_space = self.home.free_space().is_none_or(|free| free >= SPACE_TO_KEEP);
        let Some(uid) = self.jobs.get(&id).and_then(Job::uid).filter(|_| has_space) else {
            return self.put_off(id, cause);
        };
        if cause.is_shortage() || self.is_out_of_quota(Some(uid)) {
            return self.postpone(id, cause.to_string());
        }
        // A user can spoil their own folder, and that must hold up nobody else.
        let reason = format!("it could not be started: {cause}");
        self.record_flight(id, Err(reason.clone()));
        if let Some(job) = self.retire_attempt(id) {
            job.exit_code = Some(crate::OWN_FAILURE.into());
        }
        self.finish(id, JobState::Failed, Some(reason));
    }

    /// For a shortage. Under the service it may be only this user's, so only their jobs wait for it.
    pub(super) fn postpone(&mut self, id: JobId, cause: String) {
        let Some(uid) = self.jobs.get(&id).and_then(Job::uid) else { return self.put_off(id, cause) };
        self.log_keeper.note_lack_of_space(Some(uid));
        self.void_attempt(id);
        self.users.meet(uid).postponed = Some((cause, Instant::now() + POSTPONE_FOR));
        for job in self.queued_of(uid) {
            self.scheduler.set_parked(job, true);
        }
    }

    /// No job could start now, so the queue waits.
    pub(super) fn put_off(&mut self, id: JobId, cause: impl ToString) {
        self.placement.stall(cause);
        self.log_keeper.note_lack_of_space(None);
        self.void_attempt(id);
    }

    fn void_attempt(&mut self, id: JobId) {
        if let Some(watch) = self.watches.get(&id) {
            // Marks the record, in case this daemon dies before the next commit.
            _ = watch.files.settle();
        }
        self.take_back(id);
    }

    fn queued_of(&self, uid: u32) -> Vec<JobId> {
        self.queued().filter(|job| job.uid() == Some(uid)).map(|job| job.id).collect()
    }

    /// At each tick.
    pub(super) fn end_postponements(&mut self) {
        let mut due = Vec::new();
        for (uid, user) in &mut self.users.known {
            if user.postponed.take_if(|(_, until)| *until <= Instant::now()).is_some() {
                due.push(*uid);
            }
        }
        for uid in due {
            for job in self.queued_of(uid) {
                self.unpark(job);
            }
        }
    }

    pub(super) fn describe_postponement(&self, job: JobId) -> Option<String> {
        let (cause, _) = self.users.known.get(&self.jobs.get(&job)?.uid()?)?.postponed.as_ref()?;
        Some(format!("its owner's jobs can't be started: {cause}"))
    }
}
