//! Starting a daemon that belongs to no shell.

use std::fs::File;
use std::io::Read;
use std::process::Stdio;

use gpuyard_api::library_path::LibraryPath;
use gpuyard_core::process::ProcessId;
use gpuyard_probe::slurm::Allocation;
use rustix::process::{Flock, FlockType};

use crate::formats::home::Home;
use crate::sys::error::{Doing, Error, Result};
use crate::sys::os;
use crate::sys::role::Role;

/// Precedes the reason why a detached daemon could not start, which the loader's own warnings may come before.
pub const COMPLAINT: &str = "gpuyard-daemon: ";

/// From the client that starts the daemon, which has no ancestors of its own.
const KEEPER: &str = "GPUYARD_SLURM_KEEPER";

/// The process with which the Slurm allocation of this daemon or watchdog ends.
pub fn keeper() -> Option<ProcessId> {
    Allocation::current()?;
    std::env::var(KEEPER).ok().and_then(|text| serde_json::from_str(&text).ok()).or_else(Allocation::keeper)
}

/// Asks who has the lock without taking it, so that asking can't keep a daemon from starting.
pub fn is_running(home: &Home) -> bool {
    let holder = File::open(home.lock())
        .ok()
        .and_then(|lock| rustix::process::fcntl_getlk(lock, &Flock::from(FlockType::WriteLock)).ok());
    holder.flatten().is_some()
}

/// Why a daemon is started.
#[derive(Clone, Copy, PartialEq)]
pub enum StartReason {
    /// A command has found none.
    Needed,
    /// The last one was killed.
    Killed,
    /// The one that runs has lower limits than a submitter, and makes way.
    Outgrown,
}

impl StartReason {
    fn argument(self) -> Option<&'static str> {
        match self {
            Self::Needed => None,
            Self::Killed => Some("restarted"),
            Self::Outgrown => Some("replacement"),
        }
    }

    /// In the daemon that has been started.
    pub fn of_this_process() -> Self {
        let given = std::env::args().nth(1);
        [Self::Killed, Self::Outgrown]
            .into_iter()
            .find(|known| known.argument() == given.as_deref())
            .unwrap_or(Self::Needed)
    }
}

/// Gives a helper the process with which its Slurm allocation ends.
pub fn pass_on_keeper(command: &mut std::process::Command, keeper: Option<ProcessId>) {
    let keeper = keeper.and_then(|keeper| serde_json::to_string(&keeper).ok());
    command.env_remove(KEEPER).envs(keeper.map(|keeper| (KEEPER, keeper)));
}

/// Returns once the new daemon listens, or has found that another one got there first.
pub fn start(home: &Home, keeper: Option<ProcessId>, reason: StartReason) -> Result<()> {
    let mut command = Role::Daemon.command();
    command.args(reason.argument());
    command.current_dir("/").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    // The rest of the environment stays, since it may say where the driver is. None of it reaches a job.
    command.env_remove("CUDA_VISIBLE_DEVICES").env_remove(crate::formats::attempt::MARKER);
    pass_on_keeper(&mut command, keeper);
    if home.is_private {
        command.env("GPUYARD_HOME", &home.root);
    }
    LibraryPath::own().apply_to(&mut command);
    os::detach(&mut command);
    let mut middle = command.spawn().doing("start the daemon")?;
    let mut complaint = String::new();
    if let Some(mut stderr) = middle.stderr.take() {
        _ = stderr.read_to_string(&mut complaint);
    }
    _ = middle.wait();
    match complaint.split_once(COMPLAINT) {
        Some((_, complaint)) => Err(Error::Daemon(format!("the daemon can't start: {}", complaint.trim()))),
        None => Ok(()),
    }
}
