//! The logs of live moves, and the movers that work from them.

use gpuyard_api::library_path::LibraryPath;
use gpuyard_core::engine::MoverStatus;
use gpuyard_core::job::{Job, MoveMethod};
use gpuyard_core::live::MoveKind;
use gpuyard_core::policy::outcome::Risk;

use crate::daemon::shared::Shared;
use crate::formats::home::Home;
use crate::formats::move_log::{self, MoveLog, MoveOrder};
use crate::helpers::mover;
use crate::sys::error::Result;

pub fn write_order(
    shared: Shared,
    token: &str,
    ticket: u64,
    kind: MoveKind,
    waits_for_step: bool,
) -> Result<()> {
    let rings = waits_for_step.then(|| gpuyard_probe::rings::folder_for(token));
    let order = MoveOrder { kind, rings, deadline: shared.config().moves.deadline };
    // A daemon that died before its commit may have left one.
    discard_log(shared.home(), token, ticket);
    MoveLog::create(&move_log::path(shared.home(), token, ticket), &order).map(drop)
}

pub fn discard_log(home: &Home, token: &str, ticket: u64) {
    _ = std::fs::remove_file(move_log::path(home, token, ticket));
}

pub fn poll(
    home: &Home,
    job: &Job,
    ticket: u64,
    may_start: bool,
    library_path: impl FnOnce() -> LibraryPath,
) -> Option<MoverStatus> {
    let log = match MoveLog::open(&move_log::path(home, &job.attempt()?.token, ticket)) {
        Ok(log) => log,
        Err(error) => return Some(MoverStatus::Failed { problem: error.to_string(), is_untouched: false }),
    };
    // The lock comes first, or a mover could write its report and exit in between.
    let is_idle = log.try_lock();
    let state = log.read();
    if let Some(report) = state.report {
        return Some(MoverStatus::Reported(report));
    }
    if !is_idle {
        return Some(MoverStatus::Busy);
    }
    if may_start && let Err(error) = mover::start(&log, None, job.owner.as_ref(), &library_path()) {
        let is_untouched = state.order.is_some() && state.calls.is_empty();
        return Some(MoverStatus::Failed { problem: error.to_string(), is_untouched });
    }
    Some(MoverStatus::Idle { started: may_start, trouble: state.trouble() })
}

/// For a job whose attempt has ended.
pub fn risk(home: &Home, job: &Job) -> Risk {
    let live_move = job.active_move().filter(|active_move| active_move.method() == MoveMethod::Live);
    let Some((attempt, active_move)) = job.attempt().zip(live_move) else { return Risk::Untouched };
    match MoveLog::open(&move_log::path(home, &attempt.token, active_move.ticket)).map(|log| log.read()) {
        Ok(state) if state.has_put_at_risk() => Risk::Touched { trouble: state.trouble() },
        _ => Risk::Untouched,
    }
}
