//! The helper that starts the daemon again if it is killed while it has jobs. The service has systemd for that.

use std::io::{self, Read};
use std::process::{ChildStdin, ExitCode, Stdio};
use std::time::Duration;

use gpuyard_core::process::ProcessId;
use gpuyard_core::signal::Signal;
use gpuyard_probe::process::ProcessIdExt;

use crate::client::launch::{self, StartReason};
use crate::formats::home::Home;
use crate::sys::role::Role;
use crate::sys::signal::SignalExt;

/// At a shutdown the watchdog's own signal comes within this, and a supervisor gets to restart its daemon first.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);

/// The daemon's end.
pub struct Watchdog {
    process: ProcessId,
    /// It closes when the daemon dies.
    _pipe: ChildStdin,
}

impl Watchdog {
    pub fn start(keeper: Option<ProcessId>) -> Option<Self> {
        let mut command = Role::Watchdog.command();
        launch::pass_on_keeper(&mut command, keeper);
        let child = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok()?;
        Some(Self { process: ProcessId::of(child.id())?, _pipe: child.stdin? })
    }

    pub fn is_alive(&self) -> bool {
        self.process.is_alive()
    }

    pub fn dismiss(self) {
        Signal::KILL.send_to(&[self.process]);
    }
}

pub fn run() -> ExitCode {
    _ = rustix::process::setsid();
    _ = nix::sys::signal::SigSet::empty().thread_set_mask();
    let Ok(home) = Home::own() else { return ExitCode::FAILURE };
    _ = io::stdin().read_to_end(&mut Vec::new());
    let mut pause = FIRST_PAUSE;
    loop {
        std::thread::sleep(pause);
        if !home.wanted_mark().exists() || launch::is_running(&home) {
            return ExitCode::SUCCESS;
        }
        // What killed the daemon, such as a lack of memory, may keep the next from starting for a while.
        if launch::start(&home, launch::keeper(), StartReason::Killed).is_ok() && launch::is_running(&home) {
            return ExitCode::SUCCESS;
        }
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}
