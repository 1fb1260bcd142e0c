//! Signals: their names, and sending one to the process that was meant.

use std::fmt;
use std::fs::File;
use std::str::FromStr;

use gpuyard_probe::process::ProcessId;
use nix::sys::signal::Signal as Known;
use serde::{Deserialize, Serialize};

/// Stored by name, since numbers differ between architectures.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Signal(Known);

impl Signal {
    pub const HUP: Self = Self(Known::SIGHUP);
    pub const TERM: Self = Self(Known::SIGTERM);
    pub const KILL: Self = Self(Known::SIGKILL);

    fn from_number(number: i32) -> Option<Self> {
        Known::try_from(number).ok().map(Self)
    }

    pub(crate) fn number(self) -> i32 {
        self.0 as i32
    }

    /// Signals each process that still is the one named, and wakes it in case it is stopped.
    pub fn send_to(self, processes: &[ProcessId]) {
        send_all(&[self.0, Known::SIGCONT], processes);
    }

    pub(crate) fn can_be_caught(self) -> bool {
        !matches!(self.0, Known::SIGKILL | Known::SIGSTOP)
    }
}

/// Stops processes, until they are next signalled.
pub(crate) fn freeze(processes: &[ProcessId]) {
    send_all(&[Known::SIGSTOP], processes);
}

fn send_all(signals: &[Known], processes: &[ProcessId]) {
    for process in processes {
        // The open folder is a pidfd: once the check has passed, a reused pid can't get the signal.
        let Ok(handle) = File::open(format!("/proc/{}", process.pid)) else { continue };
        if process.is_alive() {
            signals.iter().for_each(|signal| send(&handle, process.pid, *signal));
        }
    }
}

/// Lets this thread set the terminal's modes from the background, which is refused unless SIGTTOU is blocked.
pub fn block_terminal_stops() {
    _ = nix::sys::signal::SigSet::from(Known::SIGTTOU).thread_block();
}

pub(crate) fn name(number: i32) -> String {
    Signal::from_number(number).map_or_else(|| format!("signal {number}"), String::from)
}

fn send(handle: &File, pid: u32, signal: Known) {
    let Some(number) = rustix::process::Signal::from_named_raw(signal as i32) else { return };
    // Kernels before 5.1, and some container filters, lack the call.
    if let Err(rustix::io::Errno::NOSYS | rustix::io::Errno::PERM) =
        rustix::process::pidfd_send_signal(handle, number)
    {
        _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid as i32), signal);
    }
}

impl FromStr for Signal {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_uppercase();
        let by_name = || format!("SIG{}", text.strip_prefix("SIG").unwrap_or(&text)).parse().ok().map(Self);
        text.parse()
            .ok()
            .map_or_else(by_name, Self::from_number)
            .ok_or("a signal is a name such as TERM, USR1 or SIGUSR1")
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.0.as_str())
    }
}

impl TryFrom<String> for Signal {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Signal> for String {
    fn from(signal: Signal) -> Self {
        signal.to_string()
    }
}

pub fn is_ignored(signal: i32) -> bool {
    nix::sys::signal::Signal::try_from(signal).is_ok_and(crate::os::is_ignored)
}
