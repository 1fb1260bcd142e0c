//! Moving jobs off a GPU that is asked for more time than it has.

use super::{Gpu, Planner};
use crate::inventory::DeviceKey;
use crate::moves::load::{Load, delay};
use crate::moves::{Movable, Plan, PlanContext, Purpose};

/// Moves for load are planned this far ahead.
const MOST_MOVES: usize = 64;
/// A move must leave its target this much lighter than its source was.
const MARGIN: f64 = 0.1;
/// Between two full GPUs demands are guesses, and a move only shares the wait more evenly. So there the margin is this
/// part of the source's demand, and the target must have fewer jobs too.
const MARGIN_WHEN_FULL: f64 = 0.2;
const NEARLY_FULL: f64 = 0.9;

impl Planner<'_> {
    pub(super) fn relieve_overloads(&mut self) {
        if !self.loads.values().any(|load| load.demand() > NEARLY_FULL) {
            return;
        }
        let gpus = self.gpus();
        for _ in 0..MOST_MOVES {
            if !self.relieve_one(&gpus) {
                break;
            }
        }
    }

    fn demand_on(&self, gpu: &Gpu) -> f64 {
        self.loads.get(&gpu.key).map_or(0.0, Load::demand)
    }

    /// Plans one move off the most overloaded GPU from which one pays, and returns whether there was any.
    fn relieve_one(&mut self, gpus: &[Gpu]) -> bool {
        let PlanContext { now, asked, .. } = self.context;
        let settings = self.rebalancer.settings;
        let is_settled = |gpu: &&Gpu| {
            asked.is_some() || self.loads.get(&gpu.key).is_none_or(|load| load.unsettled_until <= now)
        };
        let mut busiest_first: Vec<&Gpu> = gpus.iter().filter(is_settled).collect();
        busiest_first.sort_by(|one, other| self.demand_on(other).total_cmp(&self.demand_on(one)));
        // An empty GPU is worth more to a job that waits for several.
        let spares_empty = self.trial.blocked(now).next().is_some();
        let targets = busiest_first.iter().rev().filter(|gpu| gpu.holders > 0 || !spares_empty);

        for source in &busiest_first {
            let Some(load) = self.loads.get(&source.key) else { continue };
            let has_lasted = load.full_since.is_some_and(|since| now - since >= settings.patience);
            if load.demand() <= NEARLY_FULL || !(has_lasted || asked.is_some()) {
                continue;
            }
            let mut plans = Vec::new();
            for job in self.jobs_on(&source.key) {
                if !self.candidates.has_rested(job, settings.cooldown.as_duration().as_secs_f64()) {
                    continue;
                }
                for target in targets.clone() {
                    if let Some(plan) = self.plan_relief(job, source, target) {
                        plans.push((job.priority, plan));
                    }
                }
            }
            if self.accept_best(plans) {
                return true;
            }
        }
        false
    }

    /// The move of a job from one GPU to another, if that would even out their load by enough.
    fn plan_relief(&mut self, job: &Movable, source: &Gpu, target: &Gpu) -> Option<Plan> {
        let grant = self.trial.grant_of(job.job).filter(|grant| !grant.has(&target.key))?.clone();
        let load = self.loads.get(&source.key)?;
        let own = load.users.get(&Some(job.job))?.demand;
        let there = self.demand_on(target);
        let slower = source.speed.zip(target.speed).map_or(1.0, |(from, to)| from as f64 / to.max(1) as f64);
        let has_time_to_spare = there + own * load.suspicion() * slower <= NEARLY_FULL;
        let factor = if has_time_to_spare { load.suspicion() } else { 1.0 };
        let demand = load.demand() * factor;
        let own = own * factor;
        let after = there + own * slower;

        let is_full = there > NEARLY_FULL;
        let margin = if is_full { MARGIN_WHEN_FULL * demand } else { MARGIN };
        let is_as_crowded = self.loads.get(&target.key).map_or(0, Load::crowd) + 2 > load.crowd();
        if after + margin >= demand || (is_full && is_as_crowded) {
            return None;
        }
        let admits = |key: &DeviceKey| *key == target.key || (*key != source.key && grant.has(key));
        let place = self.place(job.job, &job.needs, admits)?;

        let relief = delay(demand) + delay(there) - delay(demand - own) - delay(after);
        let gain = relief * self.period(&grant);
        let reason = format!("GPU {} is asked for about {:.0}% of its time", source.label, demand * 100.0);
        Some(self.plan_of_one(job, place, Purpose::Overload, reason, Some(gain)))
    }
}
