//! Watching a job from its start until the last of its processes is gone.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use gpuyard_probe::process::{ProcessId, Tree};
use gpuyard_probe::tasks;
use nix::sys::signalfd::SignalFd;
use nix::unistd;
use rustix::process::{Pid, WaitOptions};

use super::bounds::Bounds;
use super::containers::{Containers, HELPERS};
use super::relay::{Relay, Report};
use super::start::Started;
use crate::attempt::{Cause, Control, Order, Outcome, Stop};
use crate::lines::Inbox;
use crate::mover::savers::Savers;
use crate::role::INDEPENDENT;
use crate::signal::Signal;
use crate::{logs, os};

/// Helpers that the job leaves behind get this long to finish by themselves, as a `tee` does.
const LINGER: Duration = Duration::from_secs(1);
const KILL_INTERVAL: Duration = Duration::from_millis(100);
/// They need not be our children, so their ends are no events.
const SAVERS_INTERVAL: Duration = Duration::from_millis(20);
/// systemd gives processes 90 seconds from SIGTERM.
const SHUTDOWN_TAKES: Duration = Duration::from_secs(120);
const ENDING_SIGNALS: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];

#[derive(Clone, Copy)]
enum Phase {
    /// Until the time limit, if there is one.
    Running(Option<Instant>),
    Lingering(Instant),
    /// Signalled; what is left at this moment is killed.
    Stopping(Instant),
}

pub struct Supervisor<'a> {
    order: &'a Order,
    own: ProcessId,
    job: Started,
    signals: SignalFd,
    control: (File, Inbox),
    containers: Containers<'a>,
    relay: Option<&'a mut Relay>,
    log: Option<&'a mut logs::Writer>,
    phase: Phase,
    cause: Cause,
    /// The first process's exit code, and the signal that ended it.
    status: Option<(i32, Option<i32>)>,
    is_stopped: bool,
    left_behind: usize,
    found_none: bool,
    /// Those that were asked to save, while any is left.
    savers: Option<Savers>,
    /// What is left of its time limit, while it is suspended.
    time_left: Option<Duration>,
    stop: Option<Stop>,
    told_to_end: Option<Instant>,
}

impl<'a> Supervisor<'a> {
    pub fn new(
        order: &'a Order,
        own: ProcessId,
        job: Started,
        (signals, control, containers): (SignalFd, File, Containers<'a>),
        relay: Option<&'a mut Relay>,
        log: Option<&'a mut logs::Writer>,
    ) -> Self {
        let phase = Phase::Running(
            order
                .time_limit
                .and_then(|limit| Instant::now().checked_add((limit - order.time_spent).as_duration())),
        );
        let control = (control, Inbox::default());
        Self {
            order,
            own,
            job,
            signals,
            control,
            containers,
            relay,
            log,
            phase,
            cause: Cause::Exited,
            status: None,
            is_stopped: false,
            left_behind: 0,
            found_none: false,
            savers: None,
            time_left: None,
            stop: None,
            told_to_end: None,
        }
    }

    pub fn run(mut self, bounds: &mut Bounds) -> Outcome {
        // These may have come before the job was there to get them, so `run`'s copies must go through.
        self.note_signals();
        let mut has_children = self.reap();
        while has_children || self.has_containers() {
            let deadline = match self.phase {
                Phase::Running(limit) => limit,
                Phase::Lingering(until) | Phase::Stopping(until) => Some(until),
            };
            let look_at_savers = self.savers.as_ref().map(|_| Instant::now() + SAVERS_INTERVAL);
            let wake = [deadline, bounds.weigh_at, look_at_savers, self.containers.look_at]
                .into_iter()
                .flatten()
                .min();
            let is_due = deadline.is_some_and(|deadline| deadline <= Instant::now());
            let left = wake.map(|wake| wake.saturating_duration_since(Instant::now()));
            let output = self.job.output.as_ref().map(AsFd::as_fd);
            let client = self.relay.as_ref().and_then(|relay| relay.socket());
            let [signals, control, output, client] = os::readable(
                [Some(self.signals.as_fd()), Some(self.control.0.as_fd()), output, client],
                left,
            );
            if output {
                self.copy_output();
            }
            if signals || client {
                self.take_signals(client);
                has_children = self.reap();
            }
            if control {
                // One that has just finished by itself is not to be moved.
                has_children = self.reap();
                self.take_orders();
            }
            if self.containers.look_at.is_some_and(|due| due <= Instant::now()) {
                self.containers.look(false);
            }
            if has_children && self.savers.take_if(Savers::have_finished).is_some() {
                Signal::TERM.send_to(&self.processes());
            }
            if has_children && bounds.is_overweight(self.own) {
                self.kill(bounds);
            }
            if (has_children || !self.containers.is_empty()) && is_due {
                has_children = self.meet_deadline(bounds);
            }
        }
        // A pipe holds at most this many reads, unless a process that is not the job's keeps writing.
        (0..64).find(|_| !self.copy_output());
        let (exit_code, signal) = self.status.unwrap_or((crate::OWN_FAILURE.into(), None));
        Outcome {
            signal,
            left_behind: self.left_behind,
            stop: self.stop,
            told_to_end: self.told_to_end.is_some_and(|then| then.elapsed() < SHUTDOWN_TAKES),
            ..Outcome::new(exit_code, self.cause)
        }
    }

    /// For a job whose own processes are gone. One may have announced a container just before it ended.
    fn has_containers(&mut self) -> bool {
        self.take_orders();
        self.containers.look(false);
        !self.containers.is_empty()
    }

    /// Returns whether there was any.
    fn copy_output(&mut self) -> bool {
        let mut chunk = [0; 32 << 10];
        match self.job.output.as_mut().map(|output| output.read(&mut chunk)) {
            Some(Ok(0)) => self.job.output = None,
            Some(Ok(count)) => {
                self.log.iter_mut().for_each(|log| log.write(&chunk[..count]));
                return true;
            }
            Some(Err(_)) | None => {}
        }
        false
    }

    /// The first process, while it is ours to signal.
    fn main(&self) -> Option<Pid> {
        Pid::from_raw(self.job.pid as i32).filter(|_| self.status.is_none())
    }

    /// Reads our own signals only for what they say of why the job ends.
    fn note_signals(&mut self) {
        while let Ok(Some(signal)) = self.signals.read_signal() {
            match (signal.ssi_signo as i32, &self.relay) {
                (libc::SIGTERM, None) => self.told_to_end = Some(Instant::now()),
                (signal, Some(_)) if ENDING_SIGNALS.contains(&signal) => {
                    self.cause = Cause::Interrupted(signal)
                }
                _ => {}
            }
        }
    }

    fn take_signals(&mut self, client_wrote: bool) {
        let main = self.main();
        // A job that has made a group of its own, as `timeout` does, misses what ours is sent.
        let in_our_group = main.is_some_and(|main| {
            unistd::getpgid(Some(unistd::Pid::from_raw(main.as_raw_pid()))) == Ok(unistd::getpgrp())
        });
        let Some(relay) = &mut self.relay else { return self.note_signals() };
        // `run`'s copies are read first, so that our own copy of each is already here to be matched.
        if client_wrote {
            relay.read();
        }
        let mut felt = Vec::new();
        while let Ok(Some(signal)) = self.signals.read_signal() {
            felt.push(signal.ssi_signo as i32);
            if in_our_group {
                relay.job_has_had(signal.ssi_signo as i32);
            }
        }
        while let Some((signal, needed)) = relay.next_signal() {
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
            // Ctrl-Z must give the terminal back even if something else has stopped the job already.
            if signal == libc::SIGTSTP && self.is_stopped {
                relay.report(&Report::Stopped);
            }
        }
        let connected = relay.connected;
        match (felt.into_iter().rfind(|signal| ENDING_SIGNALS.contains(signal)), self.phase, main) {
            (Some(signal), Phase::Running(_), Some(_)) => self.cause = Cause::Interrupted(signal),
            // It has been told to save, so its status won't say that it didn't finish.
            (Some(_), Phase::Stopping(_), _) if self.cause == Cause::Moved => self.cause = Cause::ClientGone,
            // The user has been told of the leftovers, and won't wait for them.
            (Some(libc::SIGINT), Phase::Stopping(_), None) if self.left_behind > 0 => {
                self.phase = Phase::Stopping(Instant::now())
            }
            _ => {}
        }
        if !connected {
            self.stop(Cause::ClientGone);
        }
    }

    fn take_orders(&mut self) {
        self.control.1.fill(&self.control.0);
        while let Some(order) = self.control.1.next() {
            match (order, self.phase) {
                (Ok(Control::Stop), _) => self.stop(Cause::Cancelled),
                (Ok(Control::Contain(registration)), _) => self.containers.expect(registration),
                (Ok(Control::Move), Phase::Running(_)) => {
                    // podman's client would pass it on too, but drops one that comes just after the start.
                    let (spared, clients) = (self.spared(), self.containers.signal(self.order.signal));
                    let savers = self.savers.insert(Savers::signal(
                        self.own.pid,
                        |pid| !tasks::is_named(pid, &spared),
                        self.order.signal,
                        clients,
                    ));
                    self.stop = Some(match savers {
                        Savers { have_handlers: false, .. } => Stop::Unhandled,
                        Savers { held_a_shell: true, .. } => Stop::HandledBelow,
                        _ => Stop::Handled,
                    });
                    (self.cause, self.phase) =
                        (Cause::Moved, Phase::Stopping(Instant::now() + self.order.grace.as_duration()));
                }
                (Ok(Control::Abandon), Phase::Running(_)) => {
                    (self.cause, self.phase) = (Cause::Lost, Phase::Stopping(Instant::now()))
                }
                (Ok(Control::Clock(false)), Phase::Running(Some(limit))) => {
                    (self.time_left, self.phase) =
                        (Some(limit.saturating_duration_since(Instant::now())), Phase::Running(None));
                }
                (Ok(Control::Clock(true)), Phase::Running(None)) => {
                    self.phase = Phase::Running(self.time_left.take().map(|left| Instant::now() + left));
                }
                _ => {}
            }
        }
    }

    /// Collects the processes that have ended. Returns whether any is left.
    fn reap(&mut self) -> bool {
        loop {
            match rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED)
            {
                Ok(None) => return true,
                Err(error) => return error == rustix::io::Errno::INTR,
                Ok(Some((pid, _))) if Some(pid) != self.main() => {}
                Ok(Some((_, status))) if status.stopped() || status.continued() => {
                    self.is_stopped = status.stopping_signal() == Some(libc::SIGSTOP);
                    if status.stopping_signal() == Some(libc::SIGTSTP) {
                        self.relay.iter().for_each(|relay| relay.report(&Report::Stopped));
                    }
                }
                Ok(Some((_, status))) => {
                    let signal = status.terminating_signal();
                    self.status = Some((
                        status.exit_status().or(signal.map(|signal| 128 + signal)).unwrap_or(0),
                        signal,
                    ));
                    if let Phase::Running(_) = self.phase {
                        // It may have died of a signal to our group that we have yet to read.
                        self.note_signals();
                        self.phase = Phase::Lingering(Instant::now() + LINGER);
                    }
                }
            }
        }
    }

    /// The names of the processes that aren't the job's to end.
    fn spared(&self) -> Vec<&'static str> {
        INDEPENDENT
            .into_iter()
            .chain(HELPERS.into_iter().filter(|_| self.containers.were_used || self.job.is_container))
            .collect()
    }

    fn processes(&self) -> Vec<ProcessId> {
        Tree::scan().descendants(self.own.pid, &self.spared())
    }

    /// A job that has already ended by itself keeps that as its cause.
    fn stop(&mut self, cause: Cause) {
        let signal = match self.phase {
            // It has had its signal, and only isn't started again.
            Phase::Stopping(_) if self.cause == Cause::Moved => return self.cause = cause,
            Phase::Stopping(_) => return,
            Phase::Lingering(_) => Signal::TERM,
            Phase::Running(_) => {
                self.cause = cause;
                self.order.signal
            }
        };
        let (clients, tree) = (self.containers.signal(signal), Tree::scan());
        let passes_it_on = |process: &ProcessId| {
            clients
                .iter()
                .any(|client| client == process || tree.descendants(client.pid, &[]).contains(process))
        };
        let mut processes = tree.descendants(self.own.pid, &self.spared());
        processes.retain(|process| !passes_it_on(process));
        let count = processes.len() + clients.len();
        if matches!(self.phase, Phase::Lingering(_)) && count > 0 {
            self.left_behind = count;
            self.relay.iter().for_each(|relay| relay.report(&Report::LeftBehind(count)));
        }
        signal.send_to(&processes);
        let grace = if count == 0 { Duration::ZERO } else { self.order.grace.as_duration() };
        self.phase = Phase::Stopping(Instant::now() + grace);
    }

    /// Returns the processes that it found.
    fn kill(&mut self, bounds: &Bounds) -> Vec<ProcessId> {
        self.containers.signal(Signal::KILL);
        let processes = self.processes();
        Signal::KILL.send_to(&processes);
        bounds.kill_cgroup(&self.spared());
        processes
    }

    /// Returns whether the job still has processes.
    fn meet_deadline(&mut self, bounds: &Bounds) -> bool {
        let Phase::Stopping(_) = self.phase else {
            self.stop(Cause::TimeLimit);
            return true;
        };
        if self.savers.take().is_some_and(|savers| !savers.are_gone()) {
            self.stop = Some(Stop::Overstayed);
        }
        let processes = self.kill(bounds);
        self.phase = Phase::Stopping(Instant::now() + KILL_INTERVAL);
        // Children that are not the job's may remain. One scan can miss a process that forks and exits, so it takes two.
        let found_none = processes.is_empty() && self.status.is_some();
        !(std::mem::replace(&mut self.found_none, found_none) && found_none)
    }
}
