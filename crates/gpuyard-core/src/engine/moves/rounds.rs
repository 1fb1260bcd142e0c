//! A round: the moves that are made at a reading, because a user, a rule or the rebalancer calls for them.

use crate::engine::{Engine, Level, PlannedMoves, PlannedStep};
use crate::job::{JobId, MoveMethod};
use crate::moves::{Movable, Plan, PlanContext, Purpose};
use crate::policy::sizing;
use crate::units::{Bytes, Millis};

impl Engine {
    /// Whether a current reading would be of use here, with the claims locked.
    pub(in crate::engine) fn wants_round(&self) -> bool {
        self.moves.keeps_room
            || self.moves.has_requests()
            || self.started_jobs().any(|job| job.options.means != MoveMethod::Never)
    }

    /// On a current reading, with the claims locked, and before the queue has its turn.
    pub(in crate::engine) fn make_round(&mut self) {
        let moves = &mut self.moves;
        moves.rebalancer.settings = self.settings.rebalancing;
        moves.rebalancer.observe(&self.scheduler, |job| moves.progress.contains_key(&job), self.now.wall());
        self.restart_stopped_jobs();
        self.grant_move_requests();
        if self.is_saving_setting() {
            return;
        }
        self.uphold_bookings();
        self.empty_for_maintenance();
        self.empty_reserved_gpus();
        self.rebalance();
    }

    fn rebalance(&mut self) {
        let movable = self.movable_jobs();
        let context = self.plan_context(self.moves.asked);
        let plans = self.moves.rebalancer.plan(&mut self.scheduler, movable.clone(), context);
        if !context.awaits_room {
            let room = plans.iter().find_map(|plan| plan.room.clone());
            self.moves.keeps_room = room.is_some();
            self.scheduler.keep_room(room);
        }
        for plan in &plans {
            self.carry_out(plan, &movable);
        }
        if self.moves.active().next().is_none() && !context.awaits_room {
            self.moves.asked = None;
            self.moves.calm_at = Some(self.now.steady);
        }
    }

    fn carry_out(&mut self, plan: &Plan, movable: &[Movable]) {
        for step in plan.steps_to_start(&self.scheduler, movable) {
            let has_room =
                step.target.as_ref().is_none_or(|target| self.scheduler.has_room(step.job, target));
            if has_room
                && self.moves.active().count() < self.settings.max_moves
                && let Some(job) = movable.iter().find(|job| job.job == step.job)
                && let Err(reason) =
                    self.begin_move(job, step.target, plan.purpose, plan.reason.clone(), None)
            {
                self.log(Level::Warn, format!("job {} can't be moved: {reason}", job.job));
                self.moves.rebalancer.refused(job.job, self.now.wall());
            }
        }
    }

    fn movable_jobs(&self) -> Vec<Movable> {
        let endangered = self.endangered();
        let opted_in = self
            .started_jobs()
            .filter(|job| job.options.means != MoveMethod::Never && !endangered.contains(&job.id));
        let is_ready = |job: &Movable| {
            job.means != MoveMethod::Live || (job.bytes > Bytes::ZERO && self.check_ram(job).is_ok())
        };
        opted_in.filter_map(|job| self.movable(job).ok()).filter(is_ready).collect()
    }

    fn plan_context(&self, asked: Option<Millis>) -> PlanContext {
        let purposes = self.moves.active().filter_map(|id| Some(self.active_move(id)?.record.purpose));
        let makes_room =
            purposes.into_iter().any(|purpose| matches!(purpose, Purpose::Room | Purpose::Preemption));
        PlanContext {
            now: self.now.wall(),
            asked,
            awaits_room: makes_room || !self.placement.leaving.is_empty(),
        }
    }

    /// What a rebalance would do.
    pub(super) fn planned_moves(&mut self) -> Vec<PlannedMoves> {
        let movable = self.movable_jobs();
        let context = self.plan_context(Some(self.now.wall()));
        let mut planned = Vec::new();
        for Plan { purpose, reason, gain, steps, .. } in
            self.moves.rebalancer.plan(&mut self.scheduler, movable, context)
        {
            if steps.is_empty() {
                continue;
            }
            let steps = steps.into_iter().map(|step| PlannedStep {
                job: step.job,
                method: self.jobs.get(step.job).map(|job| job.options.means).unwrap_or_default(),
                from: self
                    .scheduler
                    .grant_of(step.job)
                    .map(|grant| self.driver.indexes(grant))
                    .unwrap_or_default(),
                to: step.target.map(|target| self.driver.indexes(&target)).unwrap_or_default(),
                cost: step.cost,
            });
            planned.push(PlannedMoves { purpose, reason, gain, steps: steps.collect() });
        }
        planned
    }

    pub(in crate::engine) fn suspend_for(
        &mut self,
        id: JobId,
        purpose: Purpose,
        reason: &str,
    ) -> Result<(), String> {
        let job = self.movable(self.jobs.get(id).ok_or("it has ended")?)?;
        self.begin_move(&job, None, purpose, reason.to_owned(), None)
    }

    /// Gets a job off its GPUs. Returns the audit trail's word for how.
    pub(in crate::engine) fn move_or_suspend(
        &mut self,
        id: JobId,
        reason: &str,
    ) -> Result<&'static str, String> {
        let job = self.jobs.get(id).ok_or("it has ended")?;
        // One that has just failed elsewhere would only come back again.
        let may_move = job.moves.last().is_none_or(|(_, last)| last.problem.is_none());
        let job = self.movable(job)?;
        let target = self.scheduler.place_for(id, &job.needs, self.now.wall()).filter(|_| may_move);
        let action = if target.is_some() { "move" } else { "suspend" };
        self.begin_move(&job, target, Purpose::Drain, reason.to_owned(), None).map(|()| action)
    }

    /// Has a job that has outgrown its booking book more, elsewhere or once there is room. Returns the audit trail's word
    /// for which it is.
    pub(in crate::engine) fn move_to_more_room(
        &mut self,
        id: JobId,
        reason: &str,
    ) -> Result<&'static str, String> {
        let job = self.jobs.get(id).ok_or("it has ended")?;
        let mut movable = self.movable(job)?;
        let booked = job.needs.as_ref().ok_or("it has no booking")?;
        let used =
            movable.needs.mem.filter(|used| Some(*used) > booked.mem).ok_or("it is within its booking")?;
        let needs = sizing::after_outgrowing(&self.gate(job.owner.as_ref()), booked, used)
            .map_err(|rejection| rejection.message)?;
        movable.needs.mem = needs.mem;
        let target = self.target(&movable, &[]).ok();
        let action = if target.is_some() { "move" } else { "suspend" };
        self.begin_move(&movable, target, Purpose::Memory, reason.to_owned(), None)?;
        self.rebook(id, needs);
        Ok(action)
    }
}
