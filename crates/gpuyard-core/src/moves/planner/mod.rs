//! One look for moves worth making: off failing and drained GPUs, out of a filling one, for room, for load, and
//! against waste.

mod memory;
mod overload;
mod tidy;
mod waiting;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

pub use self::tidy::TIDIED_PER_LOOK;
pub use self::waiting::MOST_BLOCKED;
use super::cost::choose;
use super::load::{Load, shift};
use super::{Movable, Plan, PlanContext, Purpose, Rebalancer, Step};
use crate::inventory::{DeviceKey, DeviceLabel};
use crate::job::JobId;
use crate::ledger::Account;
use crate::request::Needs;
use crate::scheduler::{Grant, Scheduler, Trial};
use crate::units::{Bytes, Millis};

/// A job whose move failed is left alone for this many seconds at first.
const AFTER_FAILURE: f64 = 30.0;

/// What the planner needs of an account, copied so that the trial can change meanwhile.
struct Gpu {
    key: DeviceKey,
    label: DeviceLabel,
    free: Option<Bytes>,
    holders: usize,
    speed: Option<u64>,
}

impl Gpu {
    fn of(account: &Account) -> Self {
        Self {
            key: account.key.clone(),
            label: account.device.label(),
            free: account.device.usable_memory().map(|memory| memory.free),
            holders: account.holders.len(),
            speed: account.device.core_mhz,
        }
    }
}

/// The jobs that may be planned for.
pub struct Candidates<'a> {
    rebalancer: &'a Rebalancer,
    context: PlanContext,
    movable: &'a BTreeMap<JobId, Movable>,
    /// These are in a plan already.
    planned: BTreeSet<JobId>,
}

impl<'a> Candidates<'a> {
    fn get(&self, job: JobId, scheduler: &Scheduler) -> Option<&'a Movable> {
        let movable = self.movable.get(&job).filter(|_| !self.planned.contains(&job))?;
        let PlanContext { now, asked, .. } = self.context;
        let failed = &self.rebalancer.failed;
        let may_retry = match asked {
            Some(asked) => failed.began(job.0) < Some(asked.as_duration()),
            None => failed.is_over(job.0, AFTER_FAILURE, now.as_duration()),
        };
        // One that will have ended before its move has is left to end.
        let outlasts_move =
            |until: Millis| (until - now).as_duration().as_secs_f64() > self.rebalancer.cost(movable);
        (may_retry && scheduler.grant_of(job)?.until.is_none_or(outlasts_move)).then_some(movable)
    }

    /// Whether `seconds`, doubled for each earlier move, have passed since the job's last.
    fn has_rested(&self, job: &Movable, seconds: f64) -> bool {
        let moved = &self.rebalancer.moved;
        match self.context.asked {
            Some(asked) => moved.began(job.job.0) < Some(asked.as_duration()),
            None => moved.is_over(job.job.0, seconds, self.context.now.as_duration()),
        }
    }
}

pub struct Planner<'a> {
    rebalancer: &'a Rebalancer,
    context: PlanContext,
    candidates: Candidates<'a>,
    /// The jobs and the loads as they would be after `plans`.
    trial: Trial<'a>,
    loads: BTreeMap<DeviceKey, Load>,
    plans: Vec<Plan>,
}

impl<'a> Planner<'a> {
    pub fn new(
        rebalancer: &'a Rebalancer,
        trial: Trial<'a>,
        movable: &'a BTreeMap<JobId, Movable>,
        context: PlanContext,
    ) -> Self {
        let candidates = Candidates { rebalancer, context, movable, planned: BTreeSet::new() };
        Self { rebalancer, context, candidates, trial, loads: rebalancer.loads.clone(), plans: Vec::new() }
    }

    /// `to_tidy` are the jobs whose turn it is to be considered for that.
    pub fn plan(mut self, to_tidy: &[JobId]) -> Vec<Plan> {
        self.evacuate_closed_gpus();
        if self.is_free_to_move() {
            self.avert_shortages();
        }
        // What the queue is about to take is no target.
        let is_queue_served = self.context.awaits_room || self.make_room();
        if self.is_free_to_move() && !is_queue_served {
            self.relieve_overloads();
            self.tidy(to_tidy);
        }
        self.plans
    }

    fn is_free_to_move(&self) -> bool {
        self.rebalancer.settings.automatic || self.context.asked.is_some()
    }

    fn gpus(&self) -> Vec<Gpu> {
        self.trial.accounts().map(Gpu::of).collect()
    }

    fn jobs_on(&self, gpu: &DeviceKey) -> Vec<&'a Movable> {
        let is_there = |job: &&JobId| self.trial.grant_of(**job).is_some_and(|grant| grant.has(gpu));
        self.candidates
            .movable
            .keys()
            .filter(is_there)
            .filter_map(|job| self.candidates.get(*job, &self.trial))
            .collect()
    }

    /// A running job's best place among the devices that `admits`.
    fn place(&mut self, job: JobId, needs: &Needs, admits: impl Fn(&DeviceKey) -> bool) -> Option<Grant> {
        let keys = self.trial.accounts().map(|account| &account.key);
        let may_have = |key: &&DeviceKey| {
            admits(key) && needs.allowed.as_ref().is_none_or(|allowed| allowed.contains(*key))
        };
        let needs = Needs { allowed: Some(keys.filter(may_have).cloned().collect()), ..needs.clone() };
        self.trial.place_again(job, &needs, |_| true, self.context.now)
    }

    /// The seconds for which a job is expected to go on as it is.
    fn period(&self, grant: &Grant) -> f64 {
        let horizon = self.rebalancer.settings.horizon;
        grant.until.map_or(horizon, |until| horizon.min(until - self.context.now)).as_duration().as_secs_f64()
    }

    fn plan_of_one(
        &self,
        job: &Movable,
        target: Grant,
        purpose: Purpose,
        reason: String,
        gain: Option<f64>,
    ) -> Plan {
        let step = Step { job: job.job, target: Some(target), cost: self.rebalancer.cost(job) };
        Plan { purpose, reason, gain, steps: vec![step], room: None }
    }

    fn accept(&mut self, plan: Plan) {
        for Step { job, target, .. } in &plan.steps {
            self.candidates.planned.insert(*job);
            if let (Some(source), Some(target)) = (self.trial.grant_of(*job), target) {
                shift(&mut self.loads, *job, source, target);
                self.trial.regrant(*job, target.clone());
            }
        }
        self.plans.push(plan);
    }

    /// Accepts the best of some plans that each move one job, given with that job's priority. Returns whether any paid.
    fn accept_best(&mut self, plans: Vec<(i32, Plan)>) -> bool {
        let net =
            |plan: &Plan| plan.gain.unwrap_or(0.0) - plan.steps.iter().map(|step| step.cost).sum::<f64>();
        let Some((_, best)) = choose(plans, |(priority, plan)| ((*priority).into(), net(plan))) else {
            return false;
        };
        self.accept(best);
        true
    }

    fn evacuate_closed_gpus(&mut self) {
        let mut closed = Vec::new();
        for Account { key, device, drained, .. } in self.trial.closed_accounts() {
            if let Some(problem) = device.health.problem() {
                closed.push((key.clone(), Purpose::Failure, format!("GPU {} is {problem}", device.label())));
            } else if *drained {
                closed.push((key.clone(), Purpose::Drain, format!("GPU {} is drained", device.label())));
            }
        }
        for (gpu, purpose, reason) in closed {
            // The most important goes first, since there may not be room for all.
            let mut jobs = self.jobs_on(&gpu);
            jobs.sort_by_key(|job| Reverse((job.priority, job.bytes)));
            for job in jobs {
                if let Some(target) = self.place(job.job, &job.needs, |_| true) {
                    self.accept(self.plan_of_one(job, target, purpose, reason.clone(), None));
                }
            }
        }
    }
}
