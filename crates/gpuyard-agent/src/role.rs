//! The helper processes that the one binary also is.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

#[derive(Clone, Copy)]
pub enum Role {
    Daemon,
    DriverReader,
    Shim,
    Carrier,
    Mover,
    Canary,
    Notifier,
    Courier,
    Packer,
    Watchdog,
}

/// Process names that a job's shim leaves alone: a job may start a daemon, which belongs to the host with its helpers.
pub const INDEPENDENT: [&str; 7] = [
    Role::Daemon.name(),
    Role::Shim.name(),
    Role::DriverReader.name(),
    Role::Notifier.name(),
    Role::Courier.name(),
    Role::Packer.name(),
    Role::Watchdog.name(),
];

impl Role {
    /// What `ps` shows. The kernel keeps 15 bytes.
    const fn name(self) -> &'static str {
        match self {
            Self::Daemon => "gpuyard-daemon",
            Self::DriverReader => "gpuyard-driver",
            Self::Shim => "gpuyard-shim",
            Self::Carrier => "gpuyard-output",
            Self::Mover => "gpuyard-mover",
            Self::Canary => "gpuyard-canary",
            Self::Notifier => "gpuyard-notify",
            Self::Courier => "gpuyard-courier",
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
        command.arg0(self.name());
        command
    }

    pub fn show_in_process_list(self) {
        if let Ok(name) = std::ffi::CString::new(self.name()) {
            _ = rustix::thread::set_name(&name);
        }
    }
}

/// If this process was started as one of gpuyard's helpers, runs it and gives its status.
pub fn run_helper() -> Option<ExitCode> {
    let called = std::env::args_os().next()?;
    let role = [
        Role::Shim,
        Role::Carrier,
        Role::DriverReader,
        Role::Daemon,
        Role::Mover,
        Role::Canary,
        Role::Notifier,
        Role::Courier,
        Role::Packer,
        Role::Watchdog,
    ]
    .into_iter()
    .find(|role| called == role.name())?;
    role.show_in_process_list();
    if crate::identity::Handover::carry_out_if_given().is_err() {
        return Some(ExitCode::from(crate::OWN_FAILURE));
    }
    Some(match role {
        Role::Daemon => crate::daemon::run_detached(),
        Role::DriverReader => crate::driver::serve(),
        Role::Shim => crate::shim::run(),
        Role::Carrier => crate::shim::carrier::run(),
        Role::Mover => crate::mover::run(),
        Role::Canary => crate::mover::run_canary(),
        Role::Notifier => crate::notify::run(),
        Role::Courier => crate::notify::run_courier(),
        Role::Packer => crate::logs::packer::run(),
        Role::Watchdog => crate::daemon::watchdog::run(),
    })
}
