//! Which running jobs should be moved, and why. The moving itself is the caller's.
//!
//! The daemon and the simulations call [`Rebalancer::plan`], and Kubernetes calls [`eviction::find_room`]. Both use
//! the one search for room.
//!
//! Gains and costs are in seconds. What a move costs, how long it is given to pay, and which of several is made are in
//! [`cost`], which the library's `LoadBalancer` decides by too.

mod clearing;
pub mod cost;
pub mod eviction;
mod growth;
mod idle;
mod load;
mod planner;
mod room;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Bound;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::cost::{Costs, Rests};
use self::growth::Growth;
use self::load::Load;
use self::planner::Planner;
use crate::inventory::DeviceKey;
use crate::job::{JobId, MoveMethod};
use crate::ledger::Owner;
use crate::request::Needs;
use crate::scheduler::{Grant, Scheduler};
use crate::units::{Bytes, Millis};

/// A job that has just started or moved is not yet at its usual work.
const SETTLING: Millis = Millis::seconds(5);
/// Readings that come faster than this repeat the driver's last figures.
const SHORTEST_INTERVAL: Millis = Millis(250);
const MOVES_REMEMBERED: usize = 16;
/// How many moves may be under way together, unless the config says otherwise.
pub const MOVES_AT_ONCE: usize = 2;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Settings {
    /// How long an overload or a growth of memory must have lasted.
    pub patience: Millis,
    /// How long jobs are expected to go on as they are.
    pub horizon: Millis,
    /// How long a moved job is left out of moves for load.
    pub cooldown: Millis,
    /// Whether it moves for load, memory and room unasked.
    pub automatic: bool,
    pub preempts: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            patience: Millis::seconds(30),
            horizon: Millis::seconds(300),
            cooldown: Millis::seconds(300),
            automatic: true,
            preempts: true,
        }
    }
}

/// What a move is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    Request,
    Failure,
    Drain,
    Memory,
    Room,
    Preemption,
    Overload,
    Resumption,
}

impl fmt::Display for Purpose {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A running job that could be moved now.
#[derive(Debug, Clone)]
pub struct Movable {
    pub job: JobId,
    pub priority: i32,
    pub means: MoveMethod,
    /// What it needs wherever it goes.
    pub needs: Needs,
    /// The GPU memory that it uses.
    pub bytes: Bytes,
    pub started: Millis,
}

/// Moves that are worth making together.
#[derive(Debug, Clone)]
pub struct Plan {
    pub purpose: Purpose,
    /// The same, as a clause.
    pub reason: String,
    /// `None` where the jobs must go whatever it costs.
    pub gain: Option<f64>,
    /// Empty if the plan only says what to keep for a waiting job.
    pub steps: Vec<Step>,
    /// The waiting job that it is for, and the place to keep for that: see [`Scheduler::keep_room`].
    pub room: Option<(JobId, Grant)>,
}

impl Plan {
    /// The steps that can begin now, in order. The caller keeps to its cap on moves under way, and asks
    /// [`Scheduler::has_room`] again as it begins each.
    pub fn steps_to_start(&self, scheduler: &Scheduler, movable: &[Movable]) -> Vec<Step> {
        // A target may be one that an earlier step has yet to free.
        let has_room =
            |step: &&Step| step.target.as_ref().is_none_or(|target| scheduler.has_room(step.job, target));
        let is_live =
            |step: &Step| movable.iter().any(|job| job.job == step.job && job.means == MoveMethod::Live);
        let mut steps: Vec<Step> = self.steps.iter().filter(has_room).cloned().collect();
        // A live move may yet be refused, and then a restart beside it would have been for nothing.
        if steps.iter().any(is_live) {
            steps.retain(is_live);
        }
        steps
    }
}

#[derive(Debug, Clone)]
pub struct Step {
    pub job: JobId,
    /// `None` suspends it.
    pub target: Option<Grant>,
    pub cost: f64,
}

/// What a plan is made under.
#[derive(Debug, Clone, Copy)]
pub struct PlanContext {
    pub now: Millis,
    /// When somebody asked for a rebalance that is still going on. Then nothing has to last, and only later moves rest a job.
    pub asked: Option<Millis>,
    /// Room is on its way, so no more is made.
    pub awaits_room: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Any(MoveMethod),
    Own(JobId),
}

#[derive(Debug, Default)]
pub struct Rebalancer {
    pub settings: Settings,
    loads: BTreeMap<DeviceKey, Load>,
    growth: BTreeMap<DeviceKey, Growth>,
    observed: Option<Millis>,
    costs: Costs<Kind>,
    moved: Rests<4>,
    failed: Rests<6>,
    blocked_since: BTreeMap<JobId, Millis>,
    last_tidied: Option<JobId>,
    known_cost: Option<Millis>,
}

/// Seconds, before any has been timed. A live move's are from public reports: 2 GB a second out, and 5 back in.
fn estimate(means: MoveMethod, bytes: Bytes) -> f64 {
    let gigabytes = bytes.0 as f64 / 1e9;
    match means {
        MoveMethod::Live => 2.0 + gigabytes / 2.0 + gigabytes / 5.0,
        MoveMethod::Restart | MoveMethod::Never => 10.0 + gigabytes / 2.0,
    }
}

impl Rebalancer {
    /// For a simulation, in which every move takes the same time.
    pub fn with_known_cost(cost: Millis) -> Self {
        Self { known_cost: Some(cost), ..Self::default() }
    }

    fn settling(&self) -> Millis {
        SETTLING.min(self.settings.patience)
    }

    /// Takes in the scheduler's latest reading.
    pub fn observe(&mut self, scheduler: &Scheduler, is_moving: impl Fn(JobId) -> bool, now: Millis) {
        let elapsed = match self.observed {
            Some(then) if then <= now && now - then < SHORTEST_INTERVAL => return,
            Some(then) if then <= now && now - then <= self.settings.patience.max(SETTLING) => now - then,
            // After a gap, or a clock that was set back, nothing is known to have lasted.
            _ => {
                self.loads.clear();
                self.growth.clear();
                SHORTEST_INTERVAL
            }
        };
        self.observed = Some(now);
        if !scheduler.has_seen_use() {
            return;
        }
        let (span, settling) = (self.settings.patience, self.settling());
        for account in scheduler.accounts() {
            let load = self.loads.entry(account.key.clone()).or_default();
            if account.holders.iter().any(|holder| matches!(holder.owner, Owner::Job(job) if is_moving(job)))
            {
                load.freeze(now + settling);
                self.growth.remove(&account.key);
            } else {
                load.observe(account, now, elapsed, span, settling);
                self.growth.entry(account.key.clone()).or_default().observe(account, now, span);
            }
        }
    }

    /// The seconds for which a move would stop the job: by its own past moves, or else by others' of that means.
    pub fn cost(&self, job: &Movable) -> f64 {
        if let Some(cost) = self.known_cost {
            return cost.as_duration().as_secs_f64();
        }
        let kind =
            if self.moved.began(job.job.0).is_some() { Kind::Own(job.job) } else { Kind::Any(job.means) };
        self.costs.correct(&kind, estimate(job.means, job.bytes), Duration::ZERO)
    }

    /// What should be done now, most urgent first. Each plan takes those before it as done. The scheduler is left as it was.
    pub fn plan(
        &mut self,
        scheduler: &mut Scheduler,
        movable: Vec<Movable>,
        context: PlanContext,
    ) -> Vec<Plan> {
        self.plan_among(scheduler, &movable.into_iter().map(|job| (job.job, job)).collect(), context)
    }

    /// [`Rebalancer::plan`], for a caller with too many jobs to list them afresh each time.
    pub fn plan_among(
        &mut self,
        scheduler: &mut Scheduler,
        movable: &BTreeMap<JobId, Movable>,
        context: PlanContext,
    ) -> Vec<Plan> {
        let since = |job| self.blocked_since.get(&job).map_or(context.now, |since| context.now.min(*since));
        self.blocked_since = scheduler
            .blocked(context.now)
            .take(planner::MOST_BLOCKED)
            .map(|blocked| (blocked.job, since(blocked.job)))
            .collect();
        let later = self.last_tidied.map_or(Bound::Unbounded, Bound::Excluded);
        let in_turn = movable.range((later, Bound::Unbounded)).chain(movable).map(|(job, _)| *job);
        let to_tidy: Vec<JobId> = in_turn.take(planner::TIDIED_PER_LOOK.min(movable.len())).collect();
        self.last_tidied = to_tidy.last().copied();
        Planner::new(self, scheduler.trial(), movable, context).plan(&to_tidy)
    }

    /// Takes a job's load along with it.
    pub fn began(&mut self, job: JobId, source: &Grant, target: &Grant, now: Millis) {
        load::shift(&mut self.loads, job, source, target);
        for device in source.devices().chain(target.devices()) {
            self.growth.remove(device);
            let until = now + self.settling();
            self.loads.entry(device.clone()).or_default().freeze(until);
        }
    }

    /// Learns from a move that `took` so long, or failed.
    pub fn ended(&mut self, job: JobId, means: MoveMethod, bytes: Bytes, took: Option<Millis>, now: Millis) {
        let (expected, took, now) =
            (estimate(means, bytes), took.map(Millis::as_duration), now.as_duration());
        for kind in [Kind::Any(means), Kind::Own(job)] {
            self.costs.note(kind, expected, took, now, MOVES_REMEMBERED);
        }
        match took {
            Some(_) => {
                self.moved.begin(job.0, now);
                self.failed.forget(job.0);
            }
            None => self.failed.begin(job.0, now),
        }
    }

    /// For a job that could not even begin to be moved or suspended.
    pub fn refused(&mut self, job: JobId, now: Millis) {
        self.failed.begin(job.0, now.as_duration());
    }

    pub fn forget(&mut self, job: JobId) {
        self.costs.forget(&Kind::Own(job));
        self.moved.forget(job.0);
        self.failed.forget(job.0);
    }
}
