//! The part of the config that the engine decides by.

use crate::guard::GuardMode;
use crate::ledger::Tolerance;
use crate::policy::enforcement::Overuse;
use crate::policy::limits::Team;
use crate::selector::Selector;
use crate::units::Millis;
use crate::{moves, scheduler};

#[derive(Debug, Clone)]
pub struct Settings {
    pub scheduling: scheduler::Settings,
    pub max_jobs: usize,
    pub max_running: usize,
    /// Zero means one for each CPU, within reason.
    pub max_unbooked: usize,
    pub hold_under_pressure: bool,
    /// For jobs that give no `--grace`.
    pub grace: Millis,
    pub tolerance: Tolerance,
    /// The GPUs that are kept out of the pool.
    pub exclude: Vec<Selector>,
    pub bind_cpus: bool,
    pub boost: bool,
    pub guard: GuardMode,
    /// Jobs without `--mem` get `--mem auto`.
    pub sizes_by_default: bool,

    pub rebalancing: moves::Settings,
    pub max_moves: usize,
    pub offers_live_moves: bool,

    pub overuse: Overuse,
    pub reclaim_idle: Option<Millis>,
    pub stall_after: Millis,
    pub half_life: Millis,
    pub team: Team,
}

/// What is fixed for the life of one daemon.
#[derive(Debug, Clone)]
pub struct Instance {
    /// It serves every user, and not only its own.
    pub is_service: bool,
    /// The name of its own user.
    pub user: String,
    pub boot_id: String,
}
