//! Taking a process off its GPU: by a signal to those who save, or live, through a short-lived helper.
//!
//! The helper outlives whoever started it, and writes each step to a [`Logbook`] before it takes it. If it dies or a
//! call hangs, another is started on the same logbook, asks the driver how the process stands, and goes on from there.

mod canary;
mod eligibility;
mod live;
mod logbook;
pub mod savers;
pub mod self_test;

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use gpuyard_core::identity::Identity;
use gpuyard_core::inventory::DeviceKey;
use gpuyard_core::live::{Image, Report};
use gpuyard_core::process::ProcessId;
use gpuyard_core::units::Millis;
use gpuyard_core::visibility::CUDA_MASK;
use serde::{Deserialize, Serialize};

pub(crate) use self::canary::run as run_canary;
pub(crate) use self::live::run;
pub(crate) use self::logbook::Logbook;
use crate::driver::LibraryPath;
use crate::error::{Doing, Result};
use crate::identity::Handover;
use crate::role::Role;

/// How long a call that copies nothing may take, unless the config says otherwise.
pub const DEADLINE: Millis = Millis::seconds(10);
/// Without a daemon to keep trying, a silent driver gets this many helpers.
const MOST_RUNS: usize = 4;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Order {
    pub errand: Errand,
    /// The job's phase rings, to wait for the end of a step by.
    pub rings: Option<PathBuf>,
    pub deadline: Millis,
}

/// `root` is the process, or an ancestor of it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Errand {
    Move { root: ProcessId, source: DeviceKey, target: DeviceKey },
    Suspend { root: ProcessId, source: DeviceKey },
    Resume { image: Image, target: DeviceKey },
}

/// Starts a helper, which inherits the logbook's lock. `program` is gpuyard's, where this process isn't.
pub(crate) fn start(
    logbook: &Logbook,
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
    logbook.share().and_then(spawn).doing("start the gpuyard program as a mover")
}

/// Has helpers carry out an order, and waits for their report. The error says why there is none.
pub fn carry_out(order: &Order, program: Option<&std::path::Path>) -> Result<Report, String> {
    let logbook = Logbook::in_memory(order).map_err(|error| error.to_string())?;
    for _ in 0..MOST_RUNS {
        let mut helper =
            start(&logbook, program, None, &LibraryPath::own()).map_err(|error| error.to_string())?;
        let (started, silences) = (Instant::now(), logbook.read().silences);
        // One that is stuck in the kernel can't be waited for.
        while matches!(helper.try_wait(), Ok(None)) && logbook.read().silences == silences {
            std::thread::sleep(
                (started.elapsed() / 16).clamp(Duration::from_millis(1), Duration::from_millis(20)),
            );
        }
        std::thread::spawn(move || helper.wait());
        if let Some(report) = logbook.read().report {
            return Ok(report);
        }
    }
    let cause = logbook.read().trouble().unwrap_or_else(|| "the mover ended without a word".to_owned());
    Err(format!("{cause}, so how the process stands is unknown"))
}
