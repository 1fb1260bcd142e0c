//! What users ask for: `move`, `suspend`, `resume`, `drain`, `reserve` and `rebalance`.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use super::progress::{MoveRequest, PendingRequest};
use super::targets::not_running;
use crate::engine::{Answer, Effect, Engine, Reply, RequestId, Setting};
use crate::identity::Identity;
use crate::inventory::{Device, DeviceKey};
use crate::job::{Job, JobId, JobState, MoveCommand, Suspension};
use crate::moves::Purpose;
use crate::rejection::{ErrorCode, Rejection};
use crate::scheduler::Wait;
use crate::text::list;
use crate::time::Moment;
use crate::units::Millis;

/// A job that has only just been started gets this long to be ready for a move.
const START_WITHIN: Duration = Duration::from_secs(6);

/// How a pending request stands.
enum Status {
    Waiting,
    WaitingForReading,
    HeldUp(String),
    Over { notice: Option<String>, answer: Answer },
}

fn unavailable(message: String) -> Rejection {
    Rejection::new(ErrorCode::Unavailable, message)
}

fn cannot_move(job: JobId, command: &MoveCommand, code: ErrorCode, reason: &str) -> Rejection {
    let verb = if *command == MoveCommand::Suspend { "suspended" } else { "moved" };
    Rejection::new(code, format!("job {job} can't be {verb}: {reason}"))
}

impl Engine {
    fn keep_pending(&mut self, id: RequestId, request: MoveRequest, since: Moment) {
        self.moves.requests.insert(id, PendingRequest { request, since, told: None });
    }

    pub(in crate::engine) fn await_reading(
        &mut self,
        id: RequestId,
        request: MoveRequest,
    ) -> Result<(), Rejection> {
        self.keep_pending(id, request, self.now.steady);
        Ok(())
    }

    /// For a drain that has been saved.
    pub(in crate::engine) fn await_calm(&mut self, id: RequestId) {
        self.reply(id, Reply::Accepted);
        self.keep_pending(id, MoveRequest::Settling, self.now.steady);
        self.emit(Effect::ReadDriver);
    }

    /// What needs no reading is decided at once.
    pub(in crate::engine) fn receive_move_command(
        &mut self,
        id: RequestId,
        caller: Option<&Identity>,
        job: Rc<Job>,
        command: MoveCommand,
        ticket: u64,
        again: bool,
    ) -> Result<(), Rejection> {
        let is_known = job.moves.iter().any(|(known, _)| *known == ticket)
            || job.active_move().is_some_and(|active_move| active_move.ticket == ticket);
        let request = if is_known {
            MoveRequest::Moving { job, ticket }
        } else if command == MoveCommand::Resume {
            self.resume(&job, again)?;
            MoveRequest::Resuming { job, at: self.now.wall() }
        } else {
            let reason = self.on_whose_word(caller, job.id);
            return self.await_reading(id, MoveRequest::Move { job, command, ticket, reason });
        };
        self.reply(id, Reply::Accepted);
        self.keep_pending(id, request, self.now.steady);
        Ok(())
    }

    fn resume(&mut self, job: &Job, again: bool) -> Result<(), Rejection> {
        let state = job.label();
        if job.suspension().is_some() {
            // Where it can go isn't known before the first reading.
            if self.driver.inventory().is_some() {
                self.moves.end_backoff(job.id);
            }
            self.set_suspension(job.id, Suspension { reason: "it was suspended".to_owned(), wakes: true });
        } else if !again && state != JobState::Running {
            let message = format!("job {} is {state}, and only a suspended job can be resumed", job.id);
            return Err(Rejection::new(ErrorCode::WrongState, message));
        }
        Ok(())
    }

    fn set_suspension(&mut self, id: JobId, suspension: Suspension) {
        if let Some(job) = self.jobs.edit(id) {
            job.set_suspension(suspension);
        }
        self.update_queue(id);
    }

    /// In a round: acts on those for which the reading is new enough.
    pub(super) fn grant_move_requests(&mut self) {
        for (id, pending) in std::mem::take(&mut self.moves.requests) {
            let since = pending.since;
            let is_starting = |job: &Job| {
                self.now.since(since) < START_WITHIN
                    && self.watches.get(&job.id).is_some_and(|watch| watch.is_starting())
            };
            let is_due = match &pending.request {
                MoveRequest::Move { job, .. } => !is_starting(job),
                MoveRequest::Reserve(_) => !self.is_saving_setting(),
                MoveRequest::Drain { .. } | MoveRequest::Rebalance | MoveRequest::Plan => true,
                MoveRequest::Moving { .. } | MoveRequest::Resuming { .. } | MoveRequest::Settling => false,
            };
            if !is_due || !self.driver.has_answered_since(since) {
                self.moves.requests.insert(id, pending);
            } else if let Err(rejection) = self.grant_move_request(id, pending.request, since) {
                self.reply(id, Reply::Refused(rejection));
            }
        }
    }

    fn grant_move_request(
        &mut self,
        id: RequestId,
        request: MoveRequest,
        since: Moment,
    ) -> Result<(), Rejection> {
        match request {
            MoveRequest::Move { job, command, ticket, reason } => {
                let job = self.jobs.get(job.id).cloned().unwrap_or(job);
                let code = if job.label() == JobState::Running {
                    ErrorCode::Unavailable
                } else {
                    ErrorCode::WrongState
                };
                let begun = self.begin_asked_move(&job, &command, ticket, reason);
                match begun.map_err(|reason| cannot_move(job.id, &command, code, &reason))? {
                    Some(needless) => {
                        self.reply(id, Reply::Notice(needless));
                        self.grant(id, Answer::Moves(Vec::new()));
                    }
                    None => {
                        self.reply(id, Reply::Accepted);
                        self.keep_pending(id, MoveRequest::Moving { job, ticket }, since);
                    }
                }
            }
            MoveRequest::Drain { gpus, undo } => {
                let named =
                    self.named_gpus(&gpus).map_err(|reason| Rejection::new(ErrorCode::NotFound, reason))?;
                let keys: BTreeSet<_> =
                    named.into_iter().filter(|device| !device.is_mig_instance()).map(Device::key).collect();
                // Two in one round must not undo each other, so the second goes by the first.
                let present = self.unsaved_drain().unwrap_or(&self.placement.drained);
                let drained = if undo { present - &keys } else { present | &keys };
                self.emit(Effect::Save(Some(id), Setting::Drained(drained)));
            }
            MoveRequest::Reserve(new) => self.reserve(id, new)?,
            MoveRequest::Rebalance => {
                self.moves.asked.get_or_insert(self.now.wall());
                self.reply(id, Reply::Accepted);
                self.keep_pending(id, MoveRequest::Settling, since);
            }
            MoveRequest::Plan => {
                let plans = self.planned_moves();
                self.grant(id, Answer::Plans(plans));
            }
            MoveRequest::Moving { .. } | MoveRequest::Resuming { .. } | MoveRequest::Settling => {}
        }
        Ok(())
    }

    /// Whether a request of this round is about to change which GPUs jobs may have.
    pub(in crate::engine) fn is_saving_setting(&self) -> bool {
        self.effects.iter().any(|effect| matches!(effect, Effect::Save(Some(_), _)))
    }

    /// The GPUs that will be drained once a request of this round has been saved.
    fn unsaved_drain(&self) -> Option<&BTreeSet<DeviceKey>> {
        self.effects.iter().rev().find_map(|effect| match effect {
            Effect::Save(_, Setting::Drained(drained)) => Some(drained),
            _ => None,
        })
    }

    /// Gives a notice if things are as asked already.
    fn begin_asked_move(
        &mut self,
        job: &Job,
        command: &MoveCommand,
        ticket: u64,
        reason: String,
    ) -> Result<Option<String>, String> {
        let id = job.id;
        if job.label() == JobState::Suspended && *command == MoveCommand::Suspend {
            self.set_suspension(id, Suspension { reason, wakes: false });
            return Ok(Some(format!("job {id} was suspended already, and now stays so until it is resumed")));
        }
        let movable = self.movable(job)?;
        let target = match command {
            MoveCommand::Move(indexes) => Some(self.target(&movable, indexes)?),
            MoveCommand::Suspend | MoveCommand::Resume => None,
        };
        if let Some((target, own)) = target.as_ref().zip(self.scheduler.grant_of(id))
            && own.has_place_of(target)
        {
            return Ok(Some(format!(
                "job {id} is on GPU {} already",
                list(self.driver.indexes(target), usize::MAX)
            )));
        }
        self.begin_move(&movable, target, Purpose::Request, reason, Some(ticket))?;
        Ok(None)
    }

    /// At the end of each turn, while the jobs that have just ended are still known.
    pub(in crate::engine) fn answer_move_requests(&mut self) {
        for (id, mut pending) in std::mem::take(&mut self.moves.requests) {
            match self.status_of(&pending) {
                Ok(Status::Waiting) => {}
                Ok(Status::WaitingForReading) => self.emit(Effect::ReadDriver),
                Ok(Status::HeldUp(notice)) => {
                    if pending.told.replace(notice.clone()).as_ref() != Some(&notice) {
                        self.reply(id, Reply::Notice(notice));
                    }
                }
                Ok(Status::Over { notice, answer }) => {
                    if let Some(notice) = notice {
                        self.reply(id, Reply::Notice(notice));
                    }
                    self.reply(id, Reply::Done(answer));
                    continue;
                }
                Err(rejection) => {
                    self.reply(id, Reply::Refused(rejection));
                    continue;
                }
            }
            self.moves.requests.insert(id, pending);
        }
    }

    fn latest<'a>(&'a self, job: &'a Rc<Job>) -> &'a Job {
        self.jobs.get(job.id).unwrap_or(job)
    }

    fn status_of(&self, PendingRequest { request, since, .. }: &PendingRequest) -> Result<Status, Rejection> {
        let over = |moves| Ok(Status::Over { notice: None, answer: Answer::Moves(moves) });
        match request {
            MoveRequest::Moving { job, ticket } => {
                let job = self.latest(job);
                self.check_not_stuck(job.id)?;
                if job.active_move().is_none_or(|active_move| active_move.ticket != *ticket) {
                    let records = job.moves.iter().filter(|(known, _)| known == ticket);
                    return over(records.map(|(_, record)| record.clone()).collect());
                }
                let held_up = |fault| Status::HeldUp(format!("the move is held up, because {fault}"));
                Ok(self.driver.fault().map_or(Status::Waiting, held_up))
            }
            MoveRequest::Resuming { job, at } => self.status_of_resumption(self.latest(job), *since, *at),
            MoveRequest::Settling if self.moves.calm_at >= Some(*since) => {
                over(self.moves.ended_since(*since))
            }
            MoveRequest::Move { job, command, .. } if self.latest(job).has_ended() => Err(cannot_move(
                job.id,
                command,
                ErrorCode::WrongState,
                &not_running(self.latest(job).label()),
            )),
            MoveRequest::Reserve(_)
                if let Some(fault) = self.driver.fault().or(self.placement.stalled_by()) =>
            {
                Err(unavailable(format!("no GPU can be reserved now: {fault}")))
            }
            // A job that was stopped now could not be started again.
            _ if let Some(fault) = self.driver.fault() => {
                Err(unavailable(format!("no job is moved while {fault}")))
            }
            _ if let Some(cause) = self.placement.stalled_by() => {
                Err(unavailable(format!("no job is moved while none can be started: {cause}")))
            }
            MoveRequest::Settling => Ok(Status::Waiting),
            MoveRequest::Move { .. }
            | MoveRequest::Drain { .. }
            | MoveRequest::Rebalance
            | MoveRequest::Reserve(_)
            | MoveRequest::Plan => Ok(Status::WaitingForReading),
        }
    }

    fn check_not_stuck(&self, job: JobId) -> Result<(), Rejection> {
        self.moves
            .stuck(job)
            .map_or(Ok(()), |stuck| Err(unavailable(format!("job {job} is still moving: {stuck}"))))
    }

    fn status_of_resumption(&self, job: &Job, since: Moment, at: Millis) -> Result<Status, Rejection> {
        let id = job.id;
        if let Some((_, last)) =
            job.moves.last().filter(|(_, last)| last.purpose == Purpose::Resumption && last.began_ms >= at)
        {
            return Ok(Status::Over { notice: None, answer: Answer::Moves(vec![last.clone()]) });
        }
        let must_wait = |wait: &Wait| match wait {
            Wait::Parked => !self.moves.is_backing_off(id) || self.driver.fault().is_some(),
            Wait::Starting => self.placement.stalled_by().is_some(),
            _ => true,
        };
        let notice = match job.label() {
            JobState::Moving => return self.check_not_stuck(id).map(|()| Status::Waiting),
            JobState::Suspended => {
                match self.wait_of(id).filter(|wait| self.driver.has_had_its_say_on(since) && must_wait(wait))
                {
                    Some(wait) => {
                        format!("job {id} resumes once there is room: {}", self.describe_wait(job, &wait))
                    }
                    None => return Ok(Status::WaitingForReading),
                }
            }
            JobState::Running => format!("job {id} is running already"),
            state => format!("job {id} is {state}"),
        };
        Ok(Status::Over { notice: Some(notice), answer: Answer::Moves(Vec::new()) })
    }
}
