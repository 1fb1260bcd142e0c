//! Taking a process off its GPU: by a signal to those who save, or live, through a short-lived helper.
//!
//! The helper outlives whoever started it, and writes each step to a [`MoveLog`] before it takes it. If it dies or a
//! call hangs, another is started on the same move log, asks the driver how the process stands, and goes on from there.

mod canary;
mod eligibility;
mod live;
pub mod self_test;

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use gpuyard_api::library_path::LibraryPath;
use gpuyard_core::identity::Identity;
use gpuyard_core::live::Report;
use gpuyard_core::visibility::CUDA_MASK;

pub(crate) use self::canary::run as run_canary;
pub(crate) use self::live::run;
use crate::formats::move_log::{MoveLog, MoveOrder};
use crate::sys::error::{Doing, Result};
use crate::sys::identity::Handover;
use crate::sys::role::Role;

/// Without a daemon to keep trying, a silent driver gets this many helpers.
const MOST_RUNS: usize = 4;

/// Starts a helper, which inherits the move log's lock. `program` is gpuyard's, where this process isn't.
pub(crate) fn start(
    move_log: &MoveLog,
    program: Option<&std::path::Path>,
    owner: Option<&Identity>,
    library_path: &LibraryPath,
) -> Result<Child> {
    let mut command: Command =
        program.map_or_else(|| Role::Mover.command(), |program| Role::Mover.of(program));
    if let Some(owner) = owner {
        Handover::to(owner).apply_to(&mut command);
    }
    library_path.apply_to(&mut command);
    // The driver's map must name every GPU.
    command.env_remove(CUDA_MASK).env_remove("CUDA_DEVICE_ORDER").stdout(Stdio::null()).stderr(Stdio::null());
    let spawn = |file| command.stdin(file).spawn();
    move_log.share().and_then(spawn).doing("start the gpuyard program as a mover")
}

/// Has helpers carry out an order, and waits for their report. The error says why there is none.
pub fn carry_out(order: &MoveOrder, program: Option<&std::path::Path>) -> Result<Report, String> {
    let move_log = MoveLog::in_memory(order).map_err(|error| error.to_string())?;
    for _ in 0..MOST_RUNS {
        let mut helper =
            start(&move_log, program, None, &LibraryPath::own()).map_err(|error| error.to_string())?;
        let (started, silences) = (Instant::now(), move_log.read().silences);
        // One that is stuck in the kernel can't be waited for.
        while matches!(helper.try_wait(), Ok(None)) && move_log.read().silences == silences {
            std::thread::sleep(
                (started.elapsed() / 16).clamp(Duration::from_millis(1), Duration::from_millis(20)),
            );
        }
        std::thread::spawn(move || helper.wait());
        if let Some(report) = move_log.read().report {
            return Ok(report);
        }
    }
    let cause = move_log.read().trouble().unwrap_or_else(|| "the mover ended without a word".to_owned());
    Err(format!("{cause}, so how the process stands is unknown"))
}
