//! One look for moves worth making: off failing and drained GPUs, out of a filling one, for room, and for load.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::cost::choose;
use super::load::{Load, delay};
use super::{Movable, Plan, PlanContext, Purpose, Rebalancer, Step};
use crate::inventory::{DeviceKey, DeviceLabel};
use crate::job::{JobId, MoveMethod};
use crate::request::Needs;
use crate::scheduler::{Blocked, Displaceable, Grant, Room, Scheduler};
use crate::units::{Bytes, Millis};

/// Room is sought for this many of the queue's kinds of job.
pub const MOST_BLOCKED: usize = 8;
/// Moves for load are planned this far ahead.
const MOST_FOR_LOAD: usize = 64;
/// A job whose move failed is left alone for this many seconds at first.
const AFTER_FAILURE: f64 = 30.0;
/// Memory that would run out within this many seconds, plus twice a move's, is acted on.
const WARNING: f64 = 60.0;
/// A move must leave its target this much lighter than its source was.
const MARGIN: f64 = 0.1;
/// Between two full GPUs demands are guesses, and a move only shares the wait more evenly. So there the margin is this
/// part of the source's demand, and the target must have fewer jobs too.
const MARGIN_WHEN_FULL: f64 = 0.2;
const NEARLY_FULL: f64 = 0.9;

struct Gpu {
    key: DeviceKey,
    label: DeviceLabel,
    /// Why its jobs must leave.
    closed: Option<(Purpose, String)>,
    free: Option<Bytes>,
    holders: usize,
    speed: Option<u64>,
}

pub struct Planner<'a> {
    rebalancer: &'a Rebalancer,
    scheduler: &'a mut Scheduler,
    context: PlanContext,
    /// Those that no plan has yet.
    movable: Vec<Movable>,
    loads: BTreeMap<DeviceKey, Load>,
    plans: Vec<Plan>,
}

pub fn shift(loads: &mut BTreeMap<DeviceKey, Load>, job: JobId, source: &Grant, target: &Grant) {
    let left = source.devices().filter(|device| !target.has(device));
    for (from, to) in left.zip(target.devices().filter(|device| !source.has(device))) {
        if let Some(demand) = loads.get_mut(from).and_then(|load| load.users.remove(&Some(job))) {
            loads.entry(to.clone()).or_default().users.insert(Some(job), demand);
        }
    }
}

impl<'a> Planner<'a> {
    pub fn new(
        rebalancer: &'a Rebalancer,
        scheduler: &'a mut Scheduler,
        mut movable: Vec<Movable>,
        context: PlanContext,
    ) -> Self {
        movable.retain(|job| {
            let since_asked = |began| context.asked.is_some_and(|asked| began >= Some(asked.as_duration()));
            let may_retry = context.asked.is_some()
                || rebalancer.failed.is_over(job.job.0, AFTER_FAILURE, context.now.as_duration());
            // One that will have ended before its move has is left to end.
            let lasts =
                |until: Millis| (until - context.now).as_duration().as_secs_f64() > rebalancer.cost(job);
            may_retry
                && !since_asked(rebalancer.failed.began(job.job.0))
                && scheduler.grant_of(job.job).is_some_and(|grant| grant.until.is_none_or(lasts))
        });
        Self { rebalancer, scheduler, context, movable, loads: rebalancer.loads.clone(), plans: Vec::new() }
    }

    pub fn plan(mut self) -> Vec<Plan> {
        let describe = |account: &crate::ledger::Account| {
            let (device, label) = (&account.device, account.device.label());
            let failed = device
                .health
                .problem()
                .map(|problem| (Purpose::Failure, format!("GPU {label} is {problem}")));
            Gpu {
                key: account.key.clone(),
                label,
                closed: failed
                    .or_else(|| account.drained.then(|| (Purpose::Drain, format!("GPU {label} is drained")))),
                free: device.usable_memory().map(|memory| memory.free),
                holders: account.holders.len(),
                speed: device.core_mhz,
            }
        };
        let gpus: Vec<_> = self.scheduler.accounts().map(describe).collect();
        gpus.iter().for_each(|gpu| self.evacuate(gpu));
        if self.is_free_to_move() {
            gpus.iter().for_each(|gpu| _ = self.avert_shortage(gpu, &gpus));
        }
        // What the queue is about to take is no target.
        let is_queue_served = self.context.awaits_room || self.make_room();
        if self.is_free_to_move() && !is_queue_served {
            (0..MOST_FOR_LOAD).try_for_each(|_| self.relieve(&gpus));
        }
        self.plans
    }

    fn is_free_to_move(&self) -> bool {
        self.rebalancer.settings.automatic || self.context.asked.is_some()
    }

    fn has_rested(&self, job: &Movable, seconds: f64) -> bool {
        let moved = &self.rebalancer.moved;
        match self.context.asked {
            Some(asked) => moved.began(job.job.0) < Some(asked.as_duration()),
            None => moved.is_over(job.job.0, seconds, self.context.now.as_duration()),
        }
    }

    fn on(&self, gpu: &Gpu) -> Vec<Movable> {
        let is_there =
            |job: &&Movable| self.scheduler.grant_of(job.job).is_some_and(|grant| grant.has(&gpu.key));
        self.movable.iter().filter(is_there).cloned().collect()
    }

    /// Its best place among the devices that `admits`.
    fn place(&mut self, job: JobId, needs: &Needs, admits: impl Fn(&DeviceKey) -> bool) -> Option<Grant> {
        let keys = self.scheduler.accounts().map(|account| &account.key);
        let may_have = |key: &&DeviceKey| {
            admits(key) && needs.allowed.as_ref().is_none_or(|allowed| allowed.contains(*key))
        };
        let allowed: BTreeSet<_> = keys.filter(may_have).cloned().collect();
        self.scheduler.place_for(job, &Needs { allowed: Some(allowed), ..needs.clone() }, self.context.now)
    }

    fn accept(&mut self, plan: Plan) {
        for Step { job, target, .. } in &plan.steps {
            self.movable.retain(|other| other.job != *job);
            if let Some((source, target)) = self.scheduler.grant_of(*job).zip(target.as_ref()) {
                shift(&mut self.loads, *job, source, target);
                self.scheduler.regrant(*job, target.clone());
            }
        }
        self.plans.push(plan);
    }

    fn single(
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

    /// Accepts the best of plans that each move one job, which has the priority beside it.
    fn accept_best(&mut self, plans: Vec<(i32, Plan)>) -> Option<()> {
        let net =
            |plan: &Plan| plan.gain.unwrap_or(0.0) - plan.steps.iter().map(|step| step.cost).sum::<f64>();
        let (_, best) = choose(plans, |(priority, plan)| ((*priority).into(), net(plan)))?;
        self.accept(best);
        Some(())
    }

    /// Here the most important goes first, since there may not be room for all.
    fn evacuate(&mut self, gpu: &Gpu) {
        let Some((purpose, reason)) = &gpu.closed else { return };
        let mut jobs = self.on(gpu);
        jobs.sort_by_key(|job| std::cmp::Reverse((job.priority, job.bytes)));
        for job in jobs {
            if let Some(target) = self.place(job.job, &job.needs, |_| true) {
                self.accept(self.single(&job, target, *purpose, reason.clone(), None));
            }
        }
    }

    /// The seconds until its memory is full, if it fills at all.
    fn time_left(&self, gpu: &Gpu) -> Option<f64> {
        let rate = self.rebalancer.growth.get(&gpu.key)?.rate(self.rebalancer.settings.patience, |_| true);
        (rate > 0.0).then_some(gpu.free?.0 as f64 / rate)
    }

    fn avert_shortage(&mut self, gpu: &Gpu, gpus: &[Gpu]) -> Option<()> {
        let (left, settings) = (self.time_left(gpu)?, self.rebalancer.settings);
        let calm: BTreeSet<_> = gpus
            .iter()
            .filter(|other| self.time_left(other).is_none_or(|left| left > 4.0 * WARNING))
            .map(|other| &other.key)
            .collect();
        let mut plans = Vec::new();
        for job in self.on(gpu) {
            let (cost, growth) = (self.rebalancer.cost(&job), self.rebalancer.growth.get(&gpu.key)?);
            let (warning, own_rate) =
                (WARNING + 2.0 * cost, growth.rate(settings.patience, |user| user == Some(job.job)));
            if left > warning || job.bytes == Bytes::ZERO || !self.has_rested(&job, cost) {
                continue;
            }
            // Where it goes, it must have longer than it has here.
            let grown = job.bytes + Bytes((own_rate * warning) as u64);
            let needs = Needs { mem: job.needs.mem.map(|mem| mem.max(grown)), ..job.needs.clone() };
            if let Some(target) = self.place(job.job, &needs, |key| *key != gpu.key && calm.contains(key)) {
                let at_risk = (self.context.now - job.started + settings.horizon).as_duration().as_secs_f64();
                let reason =
                    format!("GPU {} would run out of memory in {}", gpu.label, Millis::seconds(left as u64));
                plans.push((job.priority, self.single(&job, target, Purpose::Memory, reason, Some(at_risk))));
            }
        }
        self.accept_best(plans)
    }

    /// Returns whether a waiting job can start, now or after a plan.
    fn make_room(&mut self) -> bool {
        let blocked: Vec<_> = self.scheduler.blocked(self.context.now).take(MOST_BLOCKED).collect();
        for waiter in blocked {
            let may_preempt = self.rebalancer.settings.preempts
                && self.movable.iter().any(|job| job.priority < waiter.priority);
            let room = self.room(waiter, false).or_else(|| may_preempt.then(|| self.room(waiter, true))?);
            match room.map(|room| self.weigh(waiter, room)) {
                Some(plan) if plan.steps.is_empty() => return true,
                Some(plan)
                    if plan.gain.is_none_or(|gain| gain > plan.steps.iter().map(|step| step.cost).sum()) =>
                {
                    self.accept(plan);
                    return true;
                }
                // Room for a later job could be what this one will need.
                Some(_) => return false,
                None => {}
            }
        }
        false
    }

    fn room(&mut self, waiter: Blocked, preempting: bool) -> Option<Room> {
        let candidate = |job: &Movable| {
            let (cost, is_lesser) = (
                self.rebalancer.cost(job),
                self.rebalancer.settings.preempts && job.priority < waiter.priority,
            );
            (is_lesser || (self.is_free_to_move() && self.has_rested(job, cost))).then(|| Displaceable {
                job: job.job,
                priority: job.priority,
                cost: Duration::from_secs_f64(cost).into(),
                needs: job.needs.clone(),
                yields: preempting && is_lesser,
                parked_ram: (job.means == MoveMethod::Live).then_some(job.bytes),
            })
        };
        let candidates = self.movable.iter().filter_map(candidate).collect();
        self.scheduler.room_for(waiter.job, candidates, self.context.now)
    }

    /// Nobody knows when room would come by itself, so the best guess of what a job's wait will yet cost is what it has.
    fn weigh(&self, waiter: Blocked, room: Room) -> Plan {
        let PlanContext { now, asked, .. } = self.context;
        let settings = self.rebalancer.settings;
        let waited =
            self.rebalancer.blocked_since.get(&waiter.job).map_or(Millis::ZERO, |since| now - *since);
        let spared = if asked.is_some() { waited.max(settings.horizon) } else { waited };
        let (mut steps, mut outranks_all) = (Vec::new(), settings.preempts);
        for (job, target) in room.displaced {
            let Some(movable) = self.movable.iter().find(|other| other.job == job) else { continue };
            outranks_all &= movable.priority < waiter.priority;
            steps.push(Step {
                job,
                target,
                cost: self.rebalancer.cost(movable) * f64::from(movable.needs.gpus),
            });
        }
        let preempts = steps.iter().any(|step| step.target.is_none());
        let (purpose, reason) = match preempts {
            true => {
                (Purpose::Preemption, format!("job {}, of a higher priority, needs the room", waiter.job))
            }
            false => (Purpose::Room, format!("job {} needs the room", waiter.job)),
        };
        let gain =
            (!preempts && !outranks_all).then(|| spared.as_duration().as_secs_f64() * f64::from(waiter.gpus));
        Plan { purpose, reason, gain, steps, room: Some((waiter.job, room.grant)) }
    }

    /// Plans one move off the most overloaded GPU from which one pays.
    fn relieve(&mut self, gpus: &[Gpu]) -> Option<()> {
        let PlanContext { now, asked, .. } = self.context;
        let settings = self.rebalancer.settings;
        let measured = |gpu: &&Gpu| {
            asked.is_some() || self.loads.get(&gpu.key).is_some_and(|load| load.unsettled_until <= now)
        };
        let mut open: Vec<_> = gpus
            .iter()
            .filter(measured)
            .map(|gpu| (gpu, self.loads.get(&gpu.key).map_or(0.0, Load::demand)))
            .collect();
        open.sort_by(|one, other| other.1.total_cmp(&one.1));
        // An empty GPU is worth more to a job that waits for several.
        let spares_empty = self.scheduler.blocked(self.context.now).next().is_some();
        for (source, demand) in open.iter().copied().filter(|(_, demand)| *demand > NEARLY_FULL) {
            let load = self.loads.get(&source.key)?.clone();
            if asked.is_none() && load.full_since.is_none_or(|since| now - since < settings.patience) {
                continue;
            }
            let mut plans = Vec::new();
            for job in self.on(source) {
                let Some(own) = load.users.get(&Some(job.job)).map(|user| user.demand) else { continue };
                if !self.has_rested(&job, settings.cooldown.as_duration().as_secs_f64()) {
                    continue;
                }
                let grant = self.scheduler.grant_of(job.job)?.clone();
                let period = grant.until.map_or(settings.horizon, |until| settings.horizon.min(until - now));
                let takers = open
                    .iter()
                    .rev()
                    .filter(|(gpu, _)| !grant.has(&gpu.key) && (gpu.holders > 0 || !spares_empty));
                for (target, there) in takers {
                    let slower = source
                        .speed
                        .zip(target.speed)
                        .map_or(1.0, |(from, to)| from as f64 / to.max(1) as f64);
                    let suspicion = load.suspicion();
                    let factor =
                        if there + own * suspicion * slower <= NEARLY_FULL { suspicion } else { 1.0 };
                    let (demand, own) = (demand * factor, own * factor);
                    let (after, is_full) = (there + own * slower, *there > NEARLY_FULL);
                    let margin = if is_full { MARGIN_WHEN_FULL * demand } else { MARGIN };
                    if is_full && self.loads.get(&target.key).map_or(0, Load::crowd) + 2 > load.crowd() {
                        continue;
                    }
                    let relief = delay(demand) + delay(*there) - delay(demand - own) - delay(after);
                    let admits =
                        |key: &DeviceKey| *key == target.key || (*key != source.key && grant.has(key));
                    if after + margin < demand
                        && let Some(place) = self.place(job.job, &job.needs, admits)
                    {
                        let reason = format!(
                            "GPU {} is asked for about {:.0}% of its time",
                            source.label,
                            demand * 100.0
                        );
                        let gain = relief * period.as_duration().as_secs_f64();
                        plans.push((
                            job.priority,
                            self.single(&job, place, Purpose::Overload, reason, Some(gain)),
                        ));
                    }
                }
            }
            if self.accept_best(plans).is_some() {
                return Some(());
            }
        }
        None
    }
}
