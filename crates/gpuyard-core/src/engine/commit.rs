//! When changes are written, and what must wait for that.

use std::rc::Rc;
use std::time::Duration;

use super::{Answer, AttemptAction, Books, Changes, Effect, Engine, Level, Reply, RequestId, StateChange};
use crate::job::{Ending, JobId, JobResult, NotifyEvent};
use crate::policy::outcome::Next;
use crate::rejection::{ErrorCode, Rejection};
use crate::time::{Moment, Now};

/// A job's end is already in its attempt's record, so it may wait this long for a commit to share.
const SHARE_COMMIT_WITHIN: Duration = Duration::from_millis(20);
const RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct PendingCommit {
    books: Rc<Books>,
    /// Since when something has been unsaved that can't wait for whichever commit comes next.
    changed_since: Option<Moment>,
    /// Something waits for the next commit.
    is_hurried: bool,
    /// Why the last commit failed, and when.
    failure: Option<(String, Moment)>,

    /// They are acknowledged after the commit, or refused.
    submissions: Vec<(RequestId, JobId, JobId)>,
    /// The tokens of attempts that are launched after the commit, or taken back.
    pub prepared: Vec<String>,
    /// Until the commit, these files are the only record of how their attempts and moves ended.
    pub discards: Vec<Effect>,
    /// They are given after the commit, even if that fails: what has happened can't be taken back.
    pub answers: Vec<(RequestId, Answer)>,
}

impl PendingCommit {
    pub fn books(&self) -> &Books {
        &self.books
    }

    pub fn books_mut(&mut self) -> &mut Books {
        Rc::make_mut(&mut self.books)
    }

    pub fn note_changes(&mut self, has_unsaved_jobs: bool, now: Now) {
        if has_unsaved_jobs || !self.books.audit.is_empty() {
            self.changed_since.get_or_insert(now.steady);
        }
    }

    pub fn note_submission(&mut self, request: RequestId, first: JobId, last: JobId) {
        self.submissions.push((request, first, last));
    }

    pub fn hurry(&mut self) {
        self.is_hurried = true;
    }

    /// When the changes must be committed even if nobody asks about them.
    pub fn due_at(&self) -> Option<Moment> {
        match &self.failure {
            Some((_, when)) => Some(*when + RETRY_AFTER),
            None => self.changed_since.map(|since| since + SHARE_COMMIT_WITHIN),
        }
    }

    pub fn problem(&self) -> Option<String> {
        self.failure.as_ref().map(|(cause, _)| format!("the latest changes are not on disk yet: {cause}"))
    }
}

impl Engine {
    pub(super) fn flush(&mut self, has_witness: bool) {
        let pending = &mut self.pending;
        // Nothing is told to a client that a crash could take back.
        let has_witness = has_witness
            || self.placement.is_stopping
            || !pending.answers.is_empty()
            || self.moves.has_requests();
        let is_urgent = std::mem::take(&mut pending.is_hurried)
            || !pending.submissions.is_empty()
            || !pending.prepared.is_empty()
            || (has_witness && pending.failure.is_none() && self.jobs.has_unsaved());
        if is_urgent || pending.due_at().is_some_and(|due| self.now.has_reached(due)) {
            let changes = Changes { jobs: self.jobs.unsaved(), books: pending.books.clone() };
            self.emit(Effect::Commit(changes));
        } else {
            self.end_turn();
        }
    }

    pub(super) fn take_commit(&mut self, result: Result<(), String>) {
        match result {
            Ok(()) => self.act_on_commit(),
            Err(cause) => {
                self.roll_back(cause);
                self.end_turn();
            }
        }
    }

    fn act_on_commit(&mut self) {
        let saved = self.jobs.mark_saved();
        self.pending.books = Rc::default();
        self.pending.changed_since = None;
        self.pending.failure = None;
        // These come first, so that a submitter doesn't wait for shims to start.
        for (request, _, last) in std::mem::take(&mut self.pending.submissions) {
            self.reply(request, Reply::Done(Answer::Submitted(last)));
        }
        for token in std::mem::take(&mut self.pending.prepared) {
            self.launch(&token);
        }
        self.effects.append(&mut self.pending.discards);

        let mut changes = Vec::new();
        for (id, unsaved) in &saved {
            let Some(job) = self.jobs.get(*id) else { continue };
            if unsaved.has_ended || unsaved.stored_as != Some(job.label()) {
                changes.push(StateChange { job: *id, uid: job.uid(), state: job.label() });
            }
            if unsaved.has_ended {
                self.announce(*id, NotifyEvent::End, None);
            }
        }
        if !changes.is_empty() {
            self.emit(Effect::StatesChanged(changes));
        }
        self.end_turn();
        let archived: Vec<_> = saved.into_keys().filter_map(|id| self.jobs.unload(id)).collect();
        if !archived.is_empty() {
            self.emit(Effect::Archived(archived));
        }
    }

    /// Undoes what was only intended: submissions and starts. What has happened stays, for the next commit.
    fn roll_back(&mut self, cause: String) {
        if self.pending.failure.is_none() {
            self.log(Level::Error, &cause);
        }
        self.emit(Effect::LackOfSpace(None));
        self.pending.books_mut().new_groups.clear();
        for token in std::mem::take(&mut self.pending.prepared) {
            if let Some(id) = self.jobs.with_attempt(&token).map(|job| job.id) {
                self.stall(cause.clone());
                self.void_attempt(id, Next::Requeue);
            }
        }
        for (request, first, last) in std::mem::take(&mut self.pending.submissions).into_iter().rev() {
            for id in (first.0..=last.0).rev().map(JobId) {
                self.withdraw_job(id);
            }
            let message = format!("the job was not accepted: {cause}");
            self.reply(request, Reply::Refused(Rejection::new(ErrorCode::Storage, message)));
        }
        self.intake.last_dependent = None;
        self.pending.failure = Some((cause, self.now.steady));
    }

    fn withdraw_job(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(id).cloned() else { return };
        if !job.has_ended() {
            self.finish(id, Ending::new(JobResult::Cancelled, None, self.now.wall()));
        }
        self.jobs.remove(id);
        if let Some(name) = job.group_name() {
            self.groups.forget_if_empty(&name, &self.scheduler);
        }
    }

    /// What follows the commit, whether there was one or not.
    fn end_turn(&mut self) {
        self.advance_moves();
        self.tell_guards();
        self.answer_decided_growth();
        self.answer_move_requests();
        for (request, answer) in std::mem::take(&mut self.pending.answers) {
            self.reply(request, Reply::Done(answer));
        }
    }

    /// For files that the database may still name.
    pub(super) fn after_commit(&mut self, token: String, action: AttemptAction) {
        self.pending.discards.push(Effect::Attempt { token, action });
    }
}
