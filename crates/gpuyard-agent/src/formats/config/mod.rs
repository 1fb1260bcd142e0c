//! `config.toml`. Every setting has a default, and the file need not exist.

mod exporter;
mod file;
mod servers;
mod team;
mod values;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;

use gpuyard_core::engine;
use gpuyard_core::guard::GuardMode;
use gpuyard_core::ledger::Tolerance;
use gpuyard_core::moves;
use gpuyard_core::placement::Policy;
use gpuyard_core::policy::enforcement::Overuse;
use gpuyard_core::policy::limits::Team;
use gpuyard_core::scheduler::{QueuePolicy, Settings};
use gpuyard_core::selector::Selector;
use gpuyard_core::units::{Bytes, Millis};
use serde::Deserialize;

pub use self::exporter::{Address, HostLabel};
pub(crate) use self::file::Watched;

pub use self::servers::{ServerName, Servers};
pub use self::team::{Bookings, GroupLimits, Limits, Service};
use self::values::{absolute, deadline, log_limit, log_size, number, quantity, selectors, some, span};

/// How long a mover's call that copies nothing may take, unless the config says otherwise.
pub const MOVE_DEADLINE: Millis = Millis::seconds(10);

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub gpus: Gpus,
    pub placement: Placement,
    pub queue: Queue,
    pub jobs: Jobs,
    pub moves: Moves,
    pub notify: Notify,
    pub logs: Logs,
    pub metrics: Metrics,
    pub exporter: Exporter,
    pub servers: Servers,
    pub bookings: Bookings,
    pub service: Service,
    pub limits: Limits,
    pub users: BTreeMap<String, Limits>,
    pub groups: BTreeMap<String, GroupLimits>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gpus {
    #[serde(deserialize_with = "quantity")]
    pub idle_memory: Bytes,
    #[serde(deserialize_with = "number::<_, 0, 100>")]
    pub idle_utilization: usize,
    #[serde(deserialize_with = "deadline")]
    pub driver_deadline: Millis,
    #[serde(deserialize_with = "absolute")]
    pub claims_dir: PathBuf,
    #[serde(deserialize_with = "selectors")]
    pub exclude: Vec<Selector>,
}

impl Gpus {
    pub(crate) fn tolerance(&self) -> Tolerance {
        Tolerance { memory: self.idle_memory, utilization_percent: self.idle_utilization as u32 }
    }
}

impl Default for Gpus {
    fn default() -> Self {
        Self {
            idle_memory: Bytes::gib(2),
            idle_utilization: 10,
            driver_deadline: Millis::seconds(5),
            // Not under TMPDIR, which differs between users, nor /dev/shm, which logind empties at logout.
            claims_dir: PathBuf::from("/tmp/gpuyard-claims"),
            exclude: Vec::new(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Placement {
    /// `None` leaves it to the queue's policy.
    #[serde(deserialize_with = "some")]
    pub policy: Option<Policy>,
    pub bind_cpus: bool,
}

impl Default for Placement {
    fn default() -> Self {
        Self { policy: None, bind_cpus: true }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Queue {
    #[serde(deserialize_with = "quantity")]
    pub policy: QueuePolicy,
    #[serde(deserialize_with = "number::<_, 1, 1_000_000>")]
    pub max_jobs: usize,
    #[serde(deserialize_with = "number::<_, 1, 100_000>")]
    pub max_running: usize,
    /// Zero means one for each CPU, and at least 16.
    #[serde(deserialize_with = "number::<_, 0, 100_000>")]
    pub max_unbooked: usize,
    #[serde(deserialize_with = "number::<_, 1, 100_000_000>")]
    pub keep_finished: usize,
    #[serde(deserialize_with = "quantity")]
    pub keep_for: Millis,
    #[serde(deserialize_with = "quantity")]
    pub grace: Millis,
    pub hold_under_pressure: bool,
}

impl Default for Queue {
    fn default() -> Self {
        Self {
            policy: QueuePolicy::Default,
            max_jobs: 100_000,
            max_running: 1024,
            max_unbooked: 0,
            keep_finished: 100_000,
            keep_for: Millis::days(180),
            grace: Millis::seconds(10),
            hold_under_pressure: true,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Logs {
    #[serde(deserialize_with = "log_size")]
    pub per_job: Bytes,
    /// Without it, finished logs go only with their jobs, or when the disk is short.
    #[serde(deserialize_with = "log_limit")]
    pub total: Option<Bytes>,
}

impl Default for Logs {
    fn default() -> Self {
        Self { per_job: Bytes::gib(2), total: None }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Jobs {
    pub cgroups: bool,
    pub hook: bool,
    pub boost: bool,
    #[serde(deserialize_with = "quantity")]
    pub guard: GuardMode,
    #[serde(deserialize_with = "quantity")]
    pub default_mem: DefaultMem,
}

/// What a job without `--mem` books.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum DefaultMem {
    #[default]
    Whole,
    Auto,
}

impl FromStr for DefaultMem {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "whole" => Ok(Self::Whole),
            "auto" => Ok(Self::Auto),
            _ => Err("it must be \"whole\" or \"auto\""),
        }
    }
}

impl Default for Jobs {
    fn default() -> Self {
        Self {
            cgroups: true,
            hook: true,
            boost: true,
            guard: GuardMode::Auto,
            default_mem: DefaultMem::Whole,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Moves {
    pub automatic: bool,
    pub preempt: bool,
    #[serde(deserialize_with = "span")]
    pub patience: Millis,
    #[serde(deserialize_with = "span")]
    pub horizon: Millis,
    #[serde(deserialize_with = "quantity")]
    pub cooldown: Millis,
    #[serde(deserialize_with = "number::<_, 1, 64>")]
    pub max_in_flight: usize,
    #[serde(deserialize_with = "deadline")]
    pub deadline: Millis,
}

impl Moves {
    pub(crate) fn rebalancing(&self) -> moves::Settings {
        let Self { automatic, preempt: preempts, patience, horizon, cooldown, .. } = *self;
        moves::Settings { patience, horizon, cooldown, automatic, preempts }
    }
}

impl Default for Moves {
    fn default() -> Self {
        let moves::Settings { patience, horizon, cooldown, automatic, preempts: preempt } =
            Default::default();
        Self {
            automatic,
            preempt,
            patience,
            horizon,
            cooldown,
            max_in_flight: moves::MOVES_AT_ONCE,
            deadline: MOVE_DEADLINE,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Notify {
    #[serde(deserialize_with = "deadline")]
    pub deadline: Millis,
    #[serde(deserialize_with = "quantity")]
    pub stall_after: Millis,
}

impl Default for Notify {
    fn default() -> Self {
        Self { deadline: Millis::seconds(30), stall_after: Millis::seconds(600) }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Metrics {
    #[serde(deserialize_with = "quantity")]
    pub idle_after: Millis,
    pub history: bool,
    /// Keep reading the GPUs while the daemon has nothing else to do.
    pub always: bool,
}

impl Default for Metrics {
    fn default() -> Self {
        Self { idle_after: gpuyard_core::metrics::IDLE_AFTER, history: true, always: false }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Exporter {
    /// Without it the daemon serves no metrics.
    #[serde(deserialize_with = "some")]
    pub listen: Option<Address>,
    pub dcgm: bool,
    #[serde(deserialize_with = "quantity")]
    pub dcgm_host_label: HostLabel,
}

impl Config {
    /// `team` is the users' limits, with their names resolved.
    pub(crate) fn for_engine(&self, is_service: bool, team: Team) -> engine::Settings {
        engine::Settings {
            scheduling: self.scheduling(),
            max_jobs: self.queue.max_jobs,
            max_running: self.queue.max_running,
            max_unbooked: self.queue.max_unbooked,
            hold_under_pressure: self.queue.hold_under_pressure,
            grace: self.queue.grace,
            tolerance: self.gpus.tolerance(),
            exclude: self.gpus.exclude.clone(),
            bind_cpus: self.placement.bind_cpus,
            boost: self.jobs.boost,
            guard: self.jobs.guard,
            sizes_by_default: self.jobs.default_mem == DefaultMem::Auto,
            rebalancing: self.moves.rebalancing(),
            max_moves: self.moves.max_in_flight,
            offers_live_moves: self.service.live_moves,
            overuse: self.bookings.overuse.unwrap_or(Overuse::default_for(is_service)),
            reclaim_idle: self.bookings.reclaim_idle,
            stall_after: self.notify.stall_after,
            half_life: self.service.half_life,
            team,
        }
    }

    pub fn scheduling(&self) -> Settings {
        Settings::new(self.queue.policy, self.placement.policy)
    }
}
