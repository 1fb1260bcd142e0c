//! The helper processes that the one binary also is.

use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::sys::identity::HANDOVER;

#[derive(Clone, Copy)]
pub enum Role {
    Daemon,
    DriverReader,
    Shim,
    Spawner,
    OutputCopier,
    Mover,
    Canary,
    GuardTest,
    Notifier,
    BacklogNotifier,
    Packer,
    Watchdog,
}

/// Process names that a job's shim leaves alone: a job may start a daemon, which belongs to the host with its helpers.
pub const INDEPENDENT: [&str; 8] = [
    Role::Daemon.name(),
    Role::Shim.name(),
    Role::Spawner.name(),
    Role::DriverReader.name(),
    Role::Notifier.name(),
    Role::BacklogNotifier.name(),
    Role::Packer.name(),
    Role::Watchdog.name(),
];

impl Role {
    /// What `ps` shows. The kernel keeps 15 bytes.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Daemon => "gpuyard-daemon",
            Self::DriverReader => "gpuyard-driver",
            Self::Shim => "gpuyard-shim",
            Self::Spawner => "gpuyard-spawner",
            Self::OutputCopier => "gpuyard-output",
            Self::Mover => "gpuyard-mover",
            Self::Canary => "gpuyard-canary",
            Self::GuardTest => "gpuyard-guard",
            Self::Notifier => "gpuyard-notify",
            Self::BacklogNotifier => "gpuyard-backlog",
            Self::Packer => "gpuyard-logs",
            Self::Watchdog => "gpuyard-watch",
        }
    }

    /// Runs the very file that this process runs, even if an upgrade has since replaced it.
    pub fn command(self) -> Command {
        self.of("/proc/self/exe".as_ref())
    }

    pub fn of(self, program: &std::path::Path) -> Command {
        let mut command = Command::new(program);
        // A helper that is already its user's would fail to carry out its parent's handover.
        command.arg0(self.name()).env_remove(HANDOVER);
        command
    }

    /// The role that this process was started in, if any.
    pub fn of_this_process() -> Option<Self> {
        let called = std::env::args_os().next()?;
        [
            Self::Shim,
            Self::Spawner,
            Self::OutputCopier,
            Self::DriverReader,
            Self::Daemon,
            Self::Mover,
            Self::Canary,
            Self::GuardTest,
            Self::Notifier,
            Self::BacklogNotifier,
            Self::Packer,
            Self::Watchdog,
        ]
        .into_iter()
        .find(|role| called == role.name())
    }

    pub fn show_in_process_list(self) {
        if let Ok(name) = std::ffi::CString::new(self.name()) {
            _ = rustix::thread::set_name(&name);
        }
    }
}
