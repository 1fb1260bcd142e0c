//! Sending a signal to the process that was meant.

use std::fs::File;

use gpuyard_core::process::ProcessId;
use gpuyard_core::signal::Signal;
use gpuyard_probe::process::ProcessIdExt;
use nix::sys::signal::Signal as Known;

pub trait SignalExt {
    /// Signals each process that still is the one named, and wakes it in case it is stopped.
    fn send_to(self, processes: &[ProcessId]);
}

impl SignalExt for Signal {
    fn send_to(self, processes: &[ProcessId]) {
        send_all(&[self.0, Known::SIGCONT], processes);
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
            for signal in signals {
                send(&handle, process.pid, *signal);
            }
        }
    }
}

/// Lets this thread set the terminal's modes from the background, which is refused unless SIGTTOU is blocked.
pub fn block_terminal_stops() {
    _ = nix::sys::signal::SigSet::from(Known::SIGTTOU).thread_block();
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

pub fn is_ignored(signal: i32) -> bool {
    nix::sys::signal::Signal::try_from(signal).is_ok_and(crate::sys::os::is_ignored)
}
