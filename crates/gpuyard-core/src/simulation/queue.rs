//! The queueing experiment: jobs arrive, wait, run and leave. The scheduler is told their limits, never their
//! durations. Times count in millionths of the trace's unit, which the planner takes for a second.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{Ask, Node, SimulatedCluster, movable};
use crate::job::JobId;
use crate::moves::{MOVES_AT_ONCE, Movable, PlanContext, Rebalancer};
use crate::request::Needs;
use crate::scheduler::{Future, Grant, Scheduler, Settings, Start, Submission, Trust};
use crate::units::Millis;

/// A daemon looks for moves at each reading, but a trace's unit may be anything. So the simulation looks whenever
/// something happens, and in a quiet spell after these multiples of the time that a move takes.
const QUIET_LOOKS: [u64; 7] = [2, 4, 8, 16, 32, 64, 128];

#[derive(Debug, Clone, PartialEq)]
pub struct Job {
    pub gpus: u32,
    pub submitted: Millis,
    pub duration: Millis,
    /// As with `--time`, the job is ended when it has run this long.
    pub limit: Option<Millis>,
}

impl Job {
    fn needs(&self) -> Needs {
        let ask = Ask { gpus: self.gpus, gpu_milli: 1000, ..Ask::default() };
        Needs { duration: self.limit, ..ask.needs() }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Run {
    pub start: Millis,
    pub end: Millis,
    pub moves: u32,
    /// The start that was foreseen when it came, if it had to wait and was asked about.
    pub estimate: Option<Millis>,
}

/// One run for each job; `None` for one that is larger than any node. With a `move_cost` every job can be moved, and
/// then stands still for that long, holding both its places. `progress` is called as each job is settled. With
/// `estimate_every`, one job in so many has its start estimated.
pub fn run(
    nodes: &[Node],
    jobs: &[Job],
    settings: Settings,
    move_cost: Option<Millis>,
    estimate_every: Option<usize>,
    mut progress: impl FnMut(),
) -> Vec<Option<Run>> {
    let largest = nodes.iter().map(|node| node.gpus).max();
    let mut order: Vec<usize> = (0..jobs.len()).filter(|job| Some(jobs[*job].gpus) <= largest).collect();
    order.sort_by_key(|job| jobs[*job].submitted);
    for _ in order.len()..jobs.len() {
        progress();
    }

    let mut replay = Replay {
        jobs: order.iter().map(|position| &jobs[*position]).collect(),
        arrived: 0,
        runs: vec![None; order.len()],
        estimates: BTreeMap::new(),
        ends: BTreeSet::new(),
        scheduler: SimulatedCluster::new(nodes, settings).scheduler,
        rebalancer: rebalancer(move_cost.unwrap_or_default()),
        move_cost,
        movable: BTreeMap::new(),
        under_way: VecDeque::new(),
        now: Millis::ZERO,
        quiet_since: Millis::ZERO,
    };
    while let Some(now) = replay.next_moment() {
        let first_new = replay.arrived;
        replay.advance_to(now, &mut progress);
        let is_asked = |job: &usize| estimate_every.is_some_and(|every| job.is_multiple_of(every));
        for job in (first_new..replay.arrived).filter(is_asked) {
            replay.estimate(JobId(job as u64));
        }
    }
    let mut runs = vec![None; jobs.len()];
    for (position, run) in order.into_iter().zip(replay.runs) {
        runs[position] = run;
    }
    runs
}

/// One with the daemon's settings, in the simulation's finer unit of time.
fn rebalancer(move_cost: Millis) -> Rebalancer {
    let mut rebalancer = Rebalancer::with_known_cost(move_cost);
    let settings = &mut rebalancer.settings;
    for time in [&mut settings.patience, &mut settings.horizon, &mut settings.cooldown] {
        *time = Millis(time.0 * 1000);
    }
    rebalancer
}

struct Replay<'a> {
    /// In order of arrival. A job's id is its position here, and in `runs`.
    jobs: Vec<&'a Job>,
    arrived: usize,
    runs: Vec<Option<Run>>,
    estimates: BTreeMap<JobId, Millis>,
    ends: BTreeSet<(Millis, JobId)>,
    scheduler: Scheduler,
    rebalancer: Rebalancer,
    move_cost: Option<Millis>,
    /// The running jobs, but for those that are on their way.
    movable: BTreeMap<JobId, Movable>,
    /// The moves under way, each with the moment of its end, soonest first.
    under_way: VecDeque<(Millis, Movable)>,
    now: Millis,
    quiet_since: Millis,
}

/// Only the limits are known.
impl Future for Replay<'_> {
    fn end(&self, _: JobId, grant: &Grant) -> Option<Millis> {
        grant.until
    }

    fn length(&self, job: JobId) -> Option<Millis> {
        self.jobs[job.0 as usize].limit
    }
}

impl Replay<'_> {
    fn estimate(&mut self, job: JobId) {
        if self.runs[job.0 as usize].is_none() {
            let starts = self.scheduler.clone().forecast(self.now, self, |started| started == job);
            self.estimates.extend(starts.get(&job).map(|estimate| (job, estimate.start)));
        }
    }

    fn next_event(&self) -> Option<Millis> {
        let arrival = self.jobs.get(self.arrived).map(|job| job.submitted);
        let end = self.ends.first().map(|(end, _)| *end);
        let end_of_move = self.under_way.front().map(|(end, _)| *end);
        [arrival, end, end_of_move].into_iter().flatten().min()
    }

    fn next_moment(&self) -> Option<Millis> {
        let event = self.next_event()?;
        Some(self.next_look().map_or(event, |look| look.min(event)))
    }

    fn next_look(&self) -> Option<Millis> {
        let cost = self.move_cost.filter(|_| self.scheduler.has_gpu_jobs_ready())?;
        let looks = QUIET_LOOKS.map(|times| self.quiet_since + Millis(cost.0.saturating_mul(times)));
        looks.into_iter().find(|look| *look > self.now)
    }

    fn advance_to(&mut self, now: Millis, progress: &mut impl FnMut()) {
        let is_look_due = self.next_look() == Some(now);
        if self.next_event() == Some(now) {
            self.quiet_since = now;
        }
        self.now = now;
        let had_waiting_jobs = self.scheduler.has_gpu_jobs_ready();
        self.end_moves();
        for (_, job) in self.ends.extract_if(..=(now, JobId(u64::MAX)), |_| true) {
            self.scheduler.finish(job, true);
            self.scheduler.release_job(job);
            self.rebalancer.forget(job);
            self.movable.remove(&job);
            progress();
        }
        // A daemon would have looked just before this moment, when its arrivals weren't known.
        if is_look_due {
            self.move_jobs();
        }
        while let Some(job) = self.jobs.get(self.arrived).filter(|job| job.submitted == now) {
            self.scheduler.submit(Submission::new(JobId(self.arrived as u64), job.needs()));
            self.arrived += 1;
        }

        // As in the daemon, the planner sees what has come free before the queue takes it.
        if !had_waiting_jobs {
            self.start_jobs();
        }
        loop {
            self.move_jobs();
            if !self.start_jobs() {
                break;
            }
        }
    }

    /// Returns whether any started.
    fn start_jobs(&mut self) -> bool {
        let starts = self.scheduler.plan(self.now, Trust::Current);
        for Start { job: id, .. } in &starts {
            let job = self.jobs[id.0 as usize];
            let end = self.now + job.limit.map_or(job.duration, |limit| limit.min(job.duration));
            self.runs[id.0 as usize] =
                Some(Run { start: self.now, end, moves: 0, estimate: self.estimates.remove(id) });
            self.ends.insert((end, *id));
            self.movable.insert(*id, movable(*id, job.needs(), self.now));
        }
        !starts.is_empty()
    }

    fn move_jobs(&mut self) {
        let Some(cost) = self.move_cost else { return };
        self.make_round(cost);
        // Moves that cost nothing are over at once, and make way for the next.
        while self.end_moves() {
            self.make_round(cost);
        }
    }

    /// Does what the daemon does at a reading.
    fn make_round(&mut self, cost: Millis) {
        let is_moving = |job| self.under_way.iter().any(|(_, moving)| moving.job == job);
        self.rebalancer.observe(&self.scheduler, is_moving, self.now);
        let context = PlanContext { now: self.now, asked: None, awaits_room: !self.under_way.is_empty() };
        let plans = self.rebalancer.plan_among(&mut self.scheduler, &self.movable, context);
        if !context.awaits_room {
            self.scheduler.keep_room(plans.iter().find_map(|plan| plan.room.clone()));
        }
        for plan in plans {
            let jobs: Vec<_> =
                plan.steps.iter().filter_map(|step| self.movable.get(&step.job)).cloned().collect();
            for step in plan.steps_to_start(&self.scheduler, &jobs) {
                if let Some(target) = step.target
                    && self.under_way.len() < MOVES_AT_ONCE
                    && self.scheduler.has_room(step.job, &target)
                {
                    self.begin_move(step.job, target, cost);
                }
            }
        }
    }

    fn begin_move(&mut self, id: JobId, target: Grant, cost: Millis) {
        let (Some(job), Some(source), Some(run)) =
            (self.movable.remove(&id), self.scheduler.grant_of(id), &mut self.runs[id.0 as usize])
        else {
            return;
        };
        self.rebalancer.began(id, source, &target, self.now);
        // One grant can't span two nodes, so the old place is held as an ended attempt's is.
        self.scheduler.requeue(id);
        self.scheduler.adopt(id, Grant { until: target.until.map(|until| until + cost), ..target });
        self.under_way.push_back((self.now + cost, job));

        self.ends.remove(&(run.end, id));
        run.end += cost;
        run.moves += 1;
        self.ends.insert((run.end, id));
    }

    /// Returns whether any were due.
    fn end_moves(&mut self) -> bool {
        let due = self.under_way.iter().take_while(|(end, _)| *end <= self.now).count();
        for (_, job) in self.under_way.drain(..due) {
            self.scheduler.release_job(job.job);
            self.rebalancer.ended(job.job, job.means, job.bytes, self.move_cost, self.now);
            self.movable.insert(job.job, job);
        }
        due > 0
    }
}
