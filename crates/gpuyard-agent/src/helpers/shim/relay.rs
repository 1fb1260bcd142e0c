//! Making a foreground job feel each signal once.
//!
//! `run`, its shim and the job share a process group, so the terminal's signals reach all three; but `kill PID`
//! reaches `run` alone. `run` can't tell the two apart and passes on everything. The shim can: a signal that it
//! also got itself went to the whole group, and the job has had it.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use gpuyard_api::lines::{self, Inbox};
use gpuyard_core::outcome::Outcome;
use nix::sys::signal::Signal::{self, *};
use nix::sys::signalfd::SignalFd;
use nix::unistd;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

/// A signal whose copy takes longer than this was sent to the shim alone.
const COPY_WITHIN: Duration = Duration::from_secs(1);

/// The signals to pass on. One that is ignored, as under `nohup`, stays ignored.
pub fn relayed() -> impl Iterator<Item = Signal> {
    let all = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGTSTP, SIGCONT];
    all.into_iter().filter(|signal| !crate::sys::os::is_ignored(*signal))
}

/// From the shim to `run`. The other way go signal numbers.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Started,
    /// The job stopped for Ctrl-Z, so `run` should too.
    Stopped,
    /// A sentence about processes that have outlived the first.
    Notice(String),
    Ended(Outcome),
    /// The daemon took the attempt back before it started.
    Void,
    Failed(String),
}

pub struct Relay {
    socket: UnixStream,
    inbox: Inbox,
    pub connected: bool,
    /// Signals that the job has had, and that `run` is yet to pass on.
    delivered: Vec<(i32, Instant)>,
    /// `run` has passed on a Ctrl-Z, which has yet to be set against the job's state.
    has_ctrl_z: bool,
}

impl Relay {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, inbox: Inbox::default(), connected: true, delivered: Vec::new(), has_ctrl_z: false }
    }

    pub fn socket(&self) -> Option<BorrowedFd<'_>> {
        self.connected.then(|| self.socket.as_fd())
    }

    pub fn report(&self, report: &Report) {
        _ = lines::send(&self.socket, report);
    }

    /// Gives `main` those of `run`'s signals that it hasn't had. Returns every signal that came, to `run` or to the shim.
    pub fn pass_on(&mut self, own: &SignalFd, main: Option<Pid>, client_wrote: bool) -> Vec<i32> {
        // A job that has made a group of its own, as `timeout` does, misses what ours is sent.
        let in_our_group = main.is_some_and(|main| {
            unistd::getpgid(Some(unistd::Pid::from_raw(main.as_raw_pid()))) == Ok(unistd::getpgrp())
        });
        // `run`'s copies are read first, so that our own copy of each is already here to be matched.
        if client_wrote {
            self.read();
        }
        let mut felt = Vec::new();
        while let Ok(Some(signal)) = own.read_signal() {
            felt.push(signal.ssi_signo as i32);
            if in_our_group {
                self.job_has_had(signal.ssi_signo as i32);
            }
        }
        while let Some((signal, needed)) = self.next_signal() {
            felt.push(signal);
            if let (Some(main), Some(signal), true) =
                (main, rustix::process::Signal::from_named_raw(signal), needed)
            {
                let controls_job =
                    [rustix::process::Signal::TSTP, rustix::process::Signal::CONT].contains(&signal);
                if in_our_group || !controls_job || rustix::process::kill_process_group(main, signal).is_err()
                {
                    _ = rustix::process::kill_process(main, signal);
                }
            }
            self.has_ctrl_z |= signal == libc::SIGTSTP;
        }
        felt
    }

    /// Ctrl-Z must give the terminal back even if something else has stopped the job already. Call this after reaping,
    /// since that stop may have come only just before.
    pub fn answer_ctrl_z(&mut self, is_stopped: bool) {
        if std::mem::take(&mut self.has_ctrl_z) && is_stopped {
            self.report(&Report::Stopped);
        }
    }

    fn job_has_had(&mut self, signal: i32) {
        self.delivered.retain(|(had, _)| *had != signal);
        self.delivered.push((signal, Instant::now()));
    }

    fn read(&mut self) {
        self.connected = self.inbox.fill(&self.socket);
    }

    /// The next signal from `run`, and whether the job still needs it.
    fn next_signal(&mut self) -> Option<(i32, bool)> {
        let signal = self.inbox.next_message().and_then(Result::ok)?;
        let had = self.delivered.extract_if(.., |(had, _)| *had == signal).last();
        Some((signal, had.is_none_or(|(_, when)| when.elapsed() > COPY_WITHIN)))
    }
}
