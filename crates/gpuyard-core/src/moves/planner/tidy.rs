//! Moving jobs to where they waste less, before anybody has to wait for the room.

use super::Planner;
use crate::job::JobId;
use crate::moves::{Movable, Plan, Purpose};
use crate::placement::Policy;

/// Each look considers this many running jobs, in turn.
pub const TIDIED_PER_LOOK: usize = 2;
/// Until this part of the GPUs is taken, later jobs fill the gaps for nothing.
const TIDY_FROM: f64 = 0.5;
/// Waste is an estimate, so a move must save at least this many GPUs of it.
const LEAST_SAVING: f64 = 0.1;

impl Planner<'_> {
    pub(super) fn tidy(&mut self, jobs: &[JobId]) {
        let placer = self.trial.placer();
        // No other policy has a measure of waste, and a job that waits has better uses for what is free.
        if placer.policy() != Policy::Default
            || placer.part_taken() < TIDY_FROM
            || self.trial.has_gpu_jobs_ready()
        {
            return;
        }
        for job in jobs {
            if let Some(job) = self.candidates.get(*job, &self.trial)
                && let Some(plan) = self.plan_tidying(job)
            {
                self.accept_best(vec![(job.priority, plan)]);
            }
        }
    }

    fn plan_tidying(&mut self, job: &Movable) -> Option<Plan> {
        let settings = self.rebalancer.settings;
        // Where jobs that share a GPU's time belong is decided by their load, and packing them would undo that.
        if job.needs.contends()
            || !self.candidates.has_rested(job, settings.cooldown.as_duration().as_secs_f64())
        {
            return None;
        }
        let (target, saving) = self.trial.thriftier_place(job.job, &job.needs, self.context.now)?;
        if saving <= LEAST_SAVING {
            return None;
        }
        // A move stops all of a job's GPUs, so what it saves is shared between them.
        let gain = saving / f64::from(job.needs.gpus.max(1)) * self.period(&target);
        let reason = "it leaves more room for other jobs there".to_owned();
        Some(self.plan_of_one(job, target, Purpose::Room, reason, Some(gain)))
    }
}
