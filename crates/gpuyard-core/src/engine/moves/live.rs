//! Live moves: having movers started, and acting on their reports.

use std::time::Duration;

use crate::engine::{AttemptAction, Effect, Engine, MoverStatus};
use crate::inventory::DeviceKey;
use crate::job::{ActiveMove, JobId, Stage, Suspension};
use crate::live::{MoveKind, Report};
use crate::moves::Purpose;
use crate::scheduler::Grant;

/// Movers that hang may never die, so after this many the next waits for a new daemon.
const MOST_MOVERS: u32 = 32;
/// A move that needs no more movers than this is not called stuck.
const USUAL_MOVERS: u32 = 2;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

impl Engine {
    pub(super) fn order_mover(&mut self, id: JobId, active_move: &ActiveMove) -> Result<(), String> {
        let task = self.move_task(id, active_move).ok_or("its processes can't be found")?;
        let waits_for_step = active_move.record.purpose != Purpose::Failure;
        self.act(
            id,
            AttemptAction::WriteMoveOrder {
                ticket: active_move.ticket,
                task: Box::new(task),
                waits_for_step,
            },
        );
        Ok(())
    }

    fn move_task(&self, id: JobId, active_move: &ActiveMove) -> Option<MoveKind> {
        let target = active_move.target_device().cloned();
        if let Some(image) = self.jobs.get(id)?.image() {
            return Some(MoveKind::Resume { image: image.clone(), target: target? });
        }
        let root = self.watches.get(&id)?.processes.shim?;
        let source = active_move.source.devices().next()?.clone();
        Some(match target {
            Some(target) => MoveKind::Move { root, source, target },
            None => MoveKind::Suspend { root, source },
        })
    }

    pub(in crate::engine) fn take_failed_order(&mut self, id: JobId, ticket: u64, problem: String) {
        if self.active_move(id).is_some_and(|active_move| active_move.ticket == ticket) {
            self.roll_back_move(id, problem);
        }
    }

    /// Takes the scheduler's grant for a job whose process is suspended.
    pub(in crate::engine) fn begin_resuming(&mut self, id: JobId, grant: Grant) {
        let Some(job) = self.jobs.get(id) else { return };
        let (Some(attempt), Some(image)) = (job.attempt(), job.image()) else { return };
        let source = attempt.grant.clone();
        let target = Grant { ram: source.ram, ram_baseline: source.ram_baseline, ..grant };
        let active_move = ActiveMove {
            record: self.resumption_record(id, &target),
            bytes: image.bytes,
            ticket: (self.random)(),
            source,
            target: Some(target.clone()),
            stage: Stage::Leaving,
        };
        let ordered = self.order_mover(id, &active_move);
        self.book_move(id, active_move, target);
        if let Err(problem) = ordered {
            self.roll_back_move(id, problem);
        }
    }

    /// Sees to it that a mover is at work, until there is a report.
    pub(super) fn advance_live(&mut self, id: JobId) {
        let Some(&ActiveMove { ticket, stage, .. }) = self.active_move(id) else { return };
        let Some(progress) = self.moves.progress.get_mut(&id) else { return };
        if stage == Stage::Lost {
            progress.look_at = self.now.steady + LONGEST_PAUSE;
        } else if progress.report.is_some() {
            self.emit(Effect::ReadDriver);
        } else {
            let pause = (FIRST_PAUSE * (1 << progress.movers.min(8))).min(LONGEST_PAUSE);
            let has_paused = progress.movers < USUAL_MOVERS || self.now.since(progress.since) >= pause;
            let may_start = has_paused && progress.movers < MOST_MOVERS;
            self.act(id, AttemptAction::PollMover { ticket, may_start });
        }
    }

    pub(in crate::engine) fn take_mover_status(&mut self, id: JobId, ticket: u64, status: MoverStatus) {
        if self.active_move(id).is_none_or(|active_move| active_move.ticket != ticket) {
            return;
        }
        let Some(progress) = self.moves.progress.get_mut(&id) else { return };
        if let MoverStatus::Idle { started: true, .. } | MoverStatus::Failed { .. } = status {
            progress.movers += 1;
            progress.since = self.now.steady;
        }
        let cause = match status {
            MoverStatus::Reported(report) => {
                progress.report = Some((report, self.now.steady));
                return self.emit(Effect::ReadDriver);
            }
            MoverStatus::Busy => return,
            MoverStatus::Idle { started: true, .. } if progress.movers <= USUAL_MOVERS => return,
            MoverStatus::Failed { problem, is_untouched: true } => return self.roll_back_move(id, problem),
            MoverStatus::Failed { problem, .. } => problem,
            MoverStatus::Idle { trouble, .. } => {
                trouble.unwrap_or_else(|| "its mover keeps dying".to_owned())
            }
        };
        progress.stuck = Some(format!(
            "{cause}, so how it stands is unknown; the driver is asked again, and `gpuyard cancel {id}` ends it"
        ));
        progress.look_at = self.now.steady + FIRST_PAUSE;
    }

    /// Waits for a reading from after the report, so that the ledger never sees the job where it has no booking.
    pub(super) fn take_report(&mut self, id: JobId) {
        let report = self.moves.progress.get(&id).and_then(|progress| progress.report.clone());
        let Some((report, _)) = report.filter(|(_, came)| self.driver.has_had_its_say_on(*came)) else {
            return;
        };
        let Some(active_move) =
            self.active_move(id).filter(|active_move| active_move.stage == Stage::Leaving)
        else {
            return;
        };
        let target = active_move.target_device().cloned();
        let is_resuming = active_move.source.bookings.is_empty();
        let problem = report
            .clone()
            .arrival(target.as_ref().unwrap_or(&DeviceKey(String::new())))
            .err()
            .unwrap_or_default();
        match report {
            Report::Running { on, .. } if Some(&on) == target.as_ref() || is_resuming => {
                let mut grant = active_move.target.clone().unwrap_or_default();
                for booking in &mut grant.bookings {
                    booking.device = on.clone();
                }
                let to = self.driver.indexes(&grant);
                self.edit_move(id, |active_move| active_move.record.to = to);
                self.complete_move(id, grant, Ok(()));
            }
            Report::Parked { image, trouble } => self.checkpoint(id, image, trouble),
            Report::Refused(_) | Report::Running { .. } => self.roll_back_move(id, problem),
            // What is left of the job would go on as if its work were done.
            Report::Lost(_) | Report::Gone { trouble: Some(_) } => {
                self.edit_move(id, |active_move| {
                    active_move.stage = Stage::Lost;
                    active_move.record.problem = Some(problem);
                });
                self.order_shim(id);
            }
            Report::Gone { trouble: None } => {
                let grant = if is_resuming {
                    active_move.target.clone().unwrap_or_default()
                } else {
                    active_move.source.clone()
                };
                self.complete_move(id, grant, Err(problem));
            }
        }
    }

    /// What is left of a job whose suspended process has died goes on, and so needs its booking back.
    pub(super) fn resume_if_process_died(&mut self) {
        let has_died = |id: &JobId| self.watches.get(id).is_some_and(|watch| watch.processes.image_is_gone);
        let waiting = self.started_jobs().filter(|job| job.awaits_resume() && job.image().is_some());
        for id in waiting.map(|job| job.id).filter(has_died).collect::<Vec<_>>() {
            if let Some(job) = self.jobs.edit(id) {
                job.set_suspension(Suspension {
                    reason: "its suspended process has ended".to_owned(),
                    wakes: true,
                });
                job.pin_image();
            }
            self.update_queue(id);
        }
    }
}
