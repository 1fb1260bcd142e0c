//! Moving running jobs. A move is on disk before anything is done to its job, holds both places until it is verified,
//! and is picked up from its record by whichever daemon comes next.

mod live;
mod progress;
mod requests;
mod restart;
mod rounds;
mod targets;

use std::time::Duration;

pub(super) use self::progress::{MoveRequest, Moves};
use super::{AttemptAction, Effect, Engine, Level};
use crate::job::{
    ActiveMove, Checkpoint, Job, JobId, MoveMethod, MoveOutcome, MoveRecord, Stage, Transition,
};
use crate::live::Image;
use crate::moves::{Movable, Purpose};
use crate::policy::fair_share::gpus_in;
use crate::scheduler::Grant;

/// After a failed resumption. Each try may preempt another job, so this doubles with each failure.
const FIRST_BACKOFF: Duration = Duration::from_secs(5);
const MOST_DOUBLINGS: usize = 7;

impl Engine {
    fn active_move(&self, id: JobId) -> Option<&ActiveMove> {
        self.jobs.get(id)?.active_move()
    }

    fn edit_move(&mut self, id: JobId, edit: impl FnOnce(&mut ActiveMove)) {
        if let Some(active_move) = self.jobs.edit(id).and_then(Job::active_move_mut) {
            edit(active_move);
        }
    }

    /// Changes what an attempt holds, for the scheduler and for other gpuyards.
    fn hold(&mut self, id: JobId, grant: Grant) {
        // One that holds two places on its way is charged for one.
        let holds_two =
            self.active_move(id).is_some_and(|active_move| !active_move.source.bookings.is_empty());
        let gpus = if holds_two { None } else { Some(gpus_in(&grant, self.driver.inventory())) };
        self.charge(id, self.now.wall(), gpus);
        if let Some(attempt) = self.jobs.edit(id).and_then(Job::attempt_mut) {
            attempt.grant = grant.clone();
        }
        self.scheduler.regrant(id, grant);
        self.act(id, AttemptAction::AmendClaim);
    }

    /// Books a move, or with no `target` a suspension. It is made once it is on disk.
    fn begin_move(
        &mut self,
        job: &Movable,
        target: Option<Grant>,
        purpose: Purpose,
        reason: String,
        ticket: Option<u64>,
    ) -> Result<(), String> {
        let id = job.job;
        let source = self.scheduler.grant_of(id).ok_or("it isn't running")?.clone();
        let mut held = target.as_ref().map_or_else(|| source.clone(), |target| source.with(target));
        let active_move = ActiveMove {
            ticket: ticket.unwrap_or_else(|| (self.random)()),
            record: self.new_move_record(id, &source, target.as_ref(), purpose, reason),
            source,
            target,
            bytes: job.bytes,
            stage: Stage::Leaving,
        };
        if job.means == MoveMethod::Live {
            self.check_ram(job)?;
            self.order_mover(id, &active_move)?;
            held.ram += job.bytes;
        }
        if let Some(target) = &active_move.target {
            self.moves.rebalancer.began(id, &active_move.source, target, self.now.wall());
        }
        self.book_move(id, active_move, held);
        Ok(())
    }

    fn book_move(&mut self, id: JobId, active_move: ActiveMove, held: Grant) {
        self.transition(id, Transition::BeginMove(active_move));
        self.hold(id, held);
        self.pending.hurry();
        self.moves.begin(id, self.now);
    }

    fn new_move_record(
        &self,
        id: JobId,
        source: &Grant,
        target: Option<&Grant>,
        purpose: Purpose,
        reason: String,
    ) -> MoveRecord {
        MoveRecord {
            job: id,
            means: self.jobs.get(id).map(|job| job.options.means).unwrap_or_default(),
            purpose,
            reason,
            from: self.driver.indexes(source),
            to: target.map(|target| self.driver.indexes(target)).unwrap_or_default(),
            began_ms: self.now.wall(),
            took_ms: None,
            outcome: None,
            problem: None,
            warning: None,
            exit_code: None,
        }
    }

    fn resumption_record(&self, id: JobId, target: &Grant) -> MoveRecord {
        self.new_move_record(
            id,
            &Grant::default(),
            Some(target),
            Purpose::Resumption,
            "there is room for it".to_owned(),
        )
    }

    /// For a suspended job that has no process, so that starting it is all there is to it.
    pub(super) fn note_resumption(&mut self, id: JobId, grant: &Grant) {
        let record =
            MoveRecord { outcome: Some(MoveOutcome::Succeeded), ..self.resumption_record(id, grant) };
        let ticket = (self.random)();
        if let Some(job) = self.jobs.edit(id) {
            job.note_move(ticket, record);
        }
    }

    /// At the end of each turn: does what each move's record calls for.
    pub(super) fn advance_moves(&mut self) {
        for (id, was_new) in self.moves.take_due(self.now) {
            match (self.pending.problem().filter(|_| was_new), self.active_move(id).map(ActiveMove::method)) {
                (Some(problem), _) => self.roll_back_move(id, problem),
                (None, Some(MoveMethod::Live)) => self.advance_live(id),
                (None, _) => self.advance_restart(id, was_new),
            }
        }
    }

    /// Ends the moves that the latest reading has the last word on.
    pub(super) fn verify_moves(&mut self) {
        for id in self.moves.under_way().collect::<Vec<_>>() {
            self.take_report(id);
            self.check_arrival(id);
        }
        self.resume_if_process_died();
        // Where a suspended process can go isn't known before the first reading.
        if self.driver.inventory().is_some() {
            for id in self.moves.end_due_backoffs(self.now) {
                self.update_queue(id);
            }
        }
    }

    /// Ends a move that has left its job as it was.
    fn roll_back_move(&mut self, id: JobId, problem: String) {
        let Some(job) = self.jobs.get(id) else { return };
        match (job.image().cloned(), job.active_move()) {
            (Some(image), Some(_)) => self.checkpoint(id, image, Some(problem)),
            (None, Some(active_move)) => self.complete_move(id, active_move.source.clone(), Err(problem)),
            (_, None) => {}
        }
    }

    /// Ends a move with its job running under `grant`.
    fn complete_move(&mut self, id: JobId, grant: Grant, result: Result<(), String>) {
        let devices = self.driver.placed(&grant);
        let record = self.record_move(id, result);
        self.transition(id, Transition::EndMove);
        self.hold(id, grant);
        if let Some(job) = self.jobs.edit(id) {
            if !devices.is_empty() {
                job.devices = devices;
            }
            if let Some(record) = record.filter(|record| record.outcome == Some(MoveOutcome::Succeeded)) {
                job.placement = Some(record.to_string());
            }
        }
        self.order_shim(id);
    }

    /// Ends a move with its job's GPU memory in RAM.
    fn checkpoint(&mut self, id: JobId, image: Image, trouble: Option<String>) {
        let Some(job) = self.jobs.get(id) else { return };
        let Some(active_move) = job.active_move().cloned() else { return };
        let mut result = Ok(());
        if let Some(trouble) = trouble.as_ref().filter(|_| active_move.target.is_some()) {
            result = Err(format!("{trouble}, so it is suspended until it can be resumed"));
            let failures = job.moves.iter().rev().take_while(|(_, past)| past.problem.is_some()).count();
            self.moves.back_off(id, self.now.steady + FIRST_BACKOFF * (1 << failures.min(MOST_DOUBLINGS)));
        }
        self.record_move(id, result);
        self.begin_leaving(id);
        self.transition(
            id,
            Transition::Checkpoint(Checkpoint { suspension: active_move.suspension(trouble), image }),
        );
        self.hold(id, Grant { bookings: Vec::new(), until: None, ..active_move.source });
        self.order_shim(id);
    }

    /// Enters any move that is under way in its job's history. A transition must follow that leaves the move behind.
    pub(super) fn record_move(&mut self, id: JobId, result: Result<(), String>) -> Option<MoveRecord> {
        let job = self.jobs.get(id)?;
        let token = job.attempt()?.token.clone();
        let ActiveMove { ticket, mut record, bytes, .. } = job.active_move()?.clone();
        record.outcome = Some(if result.is_ok() { MoveOutcome::Succeeded } else { MoveOutcome::Failed });
        record.took_ms = Some(self.now.wall() - record.began_ms);
        record.problem = result.err();
        self.jobs.edit(id)?.note_move(ticket, record.clone());
        if record.means == MoveMethod::Live {
            self.after_commit(token, AttemptAction::DiscardMoveLog { ticket });
        }
        self.moves.end(&record, bytes, self.now);
        self.log(Level::Info, format!("job {id}: {record}"));
        self.emit(Effect::ReadDriver);
        Some(record)
    }
}
