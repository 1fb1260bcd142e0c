//! What has changed in memory since the last commit, and what must wait for the next.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use gpuyard_api::invocation::Command;
use gpuyard_api::protocol::Reply;
use gpuyard_core::audit::AuditEntry;
use gpuyard_core::job::{JobId, JobState, NotifyEvent};
use gpuyard_core::units::Bytes;
use gpuyard_core::usage::{Hour, Use};

use super::connections::Pending;
use super::{Daemon, TICK, log};
use crate::formats::attempt::Files;
use crate::formats::store::{Arrival, Books};

/// A job's end is already in its attempt's record, so it may wait this long for a commit to share.
const SHARE_COMMIT_WITHIN: Duration = Duration::from_millis(20);

/// For a disk that stays full.
const MOST_UNWRITTEN_ENTRIES: usize = 100_000;

#[derive(Default)]
pub struct Journal {
    arrivals: Vec<Arrival>,
    pub books: Books,
    changed: BTreeSet<JobId>,
    changed_since: Option<Instant>,
    /// Jobs whose ends are to be announced once they are on disk.
    ended: Vec<JobId>,
    prepared: Vec<JobId>,
    /// Until the commit, these files are the only record of how their attempts ended.
    retired: Vec<Files>,
    discarded: Vec<PathBuf>,
    /// Something waits for the next commit.
    is_hurried: bool,
    /// Why the last commit failed, and when.
    failure: Option<(String, Instant)>,
}

impl Journal {
    pub fn arrived(&mut self, arrival: Arrival) {
        self.changed(arrival.id);
        self.arrivals.push(arrival);
    }

    /// The command of a job that is not in the store yet.
    pub fn arriving_command(&self, job: JobId) -> Option<&Command> {
        Some(&self.arrivals.iter().find(|arrival| arrival.id == job)?.command)
    }

    pub fn arriving_size(&self) -> Bytes {
        self.arrivals.iter().map(|arrival| arrival.size).sum()
    }

    /// It waits for whichever commit comes next.
    pub fn add_use(&mut self, user: String, used: Use) {
        *self.books.usage.entry((Hour::of(crate::now()), user)).or_default() += used;
    }

    pub fn audit(&mut self, entry: AuditEntry) {
        if self.books.audit.len() < MOST_UNWRITTEN_ENTRIES {
            self.books.audit.push(entry);
        }
        self.changed_since.get_or_insert_with(Instant::now);
    }

    pub fn hurry_books(&mut self) {
        self.is_hurried |= !(self.books.usage.is_empty() && self.books.audit.is_empty());
    }

    pub fn changed(&mut self, job: JobId) {
        self.changed.insert(job);
        self.changed_since.get_or_insert_with(Instant::now);
    }

    pub fn changed_jobs(&self) -> impl Iterator<Item = JobId> {
        self.changed.iter().copied()
    }

    pub fn prepared(&mut self, job: JobId) {
        self.changed(job);
        self.prepared.push(job);
    }

    pub fn ended(&mut self, job: JobId) {
        self.changed(job);
        self.ended.push(job);
    }

    pub fn hurry(&mut self, job: JobId) {
        self.changed(job);
        self.is_hurried = true;
    }

    pub fn discard_after_commit(&mut self, path: PathBuf) {
        self.discarded.push(path);
    }

    pub fn take_prepared(&mut self) -> Vec<JobId> {
        std::mem::take(&mut self.prepared)
    }

    pub fn remove_after_commit(&mut self, files: Files) {
        self.retired.push(files);
    }

    /// When the changes must be committed even if nobody asks about them.
    pub fn due_at(&self) -> Option<Instant> {
        match &self.failure {
            Some((_, when)) => Some(*when + TICK),
            None => self.changed_since.map(|since| since + SHARE_COMMIT_WITHIN),
        }
    }

    pub fn problem(&self) -> Option<String> {
        self.failure.as_ref().map(|(cause, _)| format!("the latest changes are not on disk yet: {cause}"))
    }
}

impl Daemon {
    pub(super) fn commit(&mut self) {
        // Nothing is told to a client that a crash could take back.
        let has_witness =
            self.stopping.is_some() || self.connections.open.values().any(|client| client.pending.is_some());
        let urgent = std::mem::take(&mut self.journal.is_hurried)
            || !self.journal.arrivals.is_empty()
            || !self.journal.prepared.is_empty()
            || (has_witness && self.journal.failure.is_none() && !self.journal.changed.is_empty());
        if !urgent && self.journal.due_at().is_none_or(|due| due > Instant::now()) {
            return;
        }
        let arrivals = std::mem::take(&mut self.journal.arrivals);
        let changed: Vec<_> = self.journal.changed.iter().filter_map(|id| self.jobs.get(id)).collect();
        self.chores.note_changes(changed.len());
        match self.store.commit(&arrivals, &changed, &self.journal.books) {
            Ok(()) => {
                (self.journal.failure, self.journal.changed_since) = (None, None);
                self.journal.books = Books::default();
                self.journal.retired.drain(..).for_each(|files| files.remove());
                self.journal.discarded.drain(..).for_each(|path| _ = std::fs::remove_file(path));
                for id in std::mem::take(&mut self.journal.ended) {
                    // It may have been rerun since.
                    if self.jobs.get(&id).is_some_and(|job| job.state.is_final()) {
                        self.announce(id, NotifyEvent::End, None);
                    }
                }
                for id in std::mem::take(&mut self.journal.changed) {
                    if let Some(job) = self.jobs.get(&id).filter(|job| job.state.is_final()) {
                        self.chores.job_ended();
                        self.log_keeper.job_ended(job);
                        self.jobs.remove(&id);
                    }
                }
            }
            Err(error) => self.roll_back(&arrivals, error.to_string()),
        }
    }

    /// Undoes what was only intended: submissions and starts. What has happened stays, for the next commit.
    fn roll_back(&mut self, arrivals: &[Arrival], cause: String) {
        if self.journal.failure.is_none() {
            log(&cause);
        }
        self.log_keeper.note_lack_of_space(None);
        self.journal.books.new_groups.clear();
        for id in self.journal.take_prepared() {
            if self.watches.contains_key(&id) {
                self.put_off(id, &cause);
                // The database never knew of this attempt, so its files are no record of anything.
                self.journal.retired.pop().into_iter().for_each(|files| files.remove());
            }
        }
        for arrival in arrivals {
            self.retire_attempt(arrival.id);
            self.finish(arrival.id, JobState::Cancelled, None);
            self.jobs.remove(&arrival.id);
            self.journal.changed.remove(&arrival.id);
        }
        self.last_dependent = None;
        self.groups.retain(|name, _| self.scheduler.members_left(name) > 0);
        for connection in self.connections.open.values_mut() {
            if connection.pending.take_if(|pending| matches!(pending, Pending::Commit(_))).is_some() {
                connection.send(&Reply::Refused(format!("the job was not accepted: {cause}")));
            }
        }
        self.journal.failure = Some((cause, Instant::now()));
    }
}
