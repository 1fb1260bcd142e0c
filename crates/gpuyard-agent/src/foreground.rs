//! `gpuyard run`: wait for a grant, start the shim as our own child, and stand in for the job towards the shell.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use gpuyard_api::invocation::Command;
use gpuyard_api::lines::{self, Inbox};
use gpuyard_api::order::Order;
use gpuyard_api::protocol::{Mode, Reply, Request};
use gpuyard_core::inventory::DeviceLabel;
use gpuyard_core::job::{JobId, Options};
use gpuyard_core::outcome::{Cause, Outcome};
use gpuyard_core::request;
use gpuyard_core::units::Millis;
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use nix::unistd;
use rustix::termios::{OptionalActions, Termios};

use gpuyard_core::policy::outcome::OWN_FAILURE;

use crate::client::{Awaited, Client, unexpected};
use crate::helpers::shim::{Launch, Report, Setting, relayed};
use crate::sys::error::{Doing, Error, Result};
use crate::sys::invocation::context_for_notifications;
use crate::sys::os;

pub enum Progress<'a> {
    Waiting {
        job: JobId,
        position: Option<usize>,
        reason: &'a str,
        estimated_start: Option<Millis>,
    },
    Starting {
        job: JobId,
        devices: &'a [DeviceLabel],
    },
    /// The wait is over without a start.
    Left,
}

/// How the job ended, for `run` to pass on.
pub struct Ending {
    pub job: JobId,
    pub exit_code: i32,
    /// Why, when the job didn't simply exit.
    pub reason: Option<String>,
    /// Ctrl-C ended it.
    interrupted: bool,
}

impl Ending {
    /// A shell abandons a loop or a script on Ctrl-C only if its child dies of the signal. Then this never returns.
    pub fn pass_on_interrupt(&self) {
        // A session or group whose leader is outside our pid namespace is numbered 0, which rustix's pids can't hold.
        let under_a_shell = unistd::getsid(None).is_ok_and(|session| session != unistd::getpid());
        if self.interrupted && under_a_shell {
            os::raise_with_default_action(Signal::SIGINT);
        }
    }
}

struct Foreground<'a> {
    client: &'a mut Client,
    job: JobId,
    command: Command,
    signals: SignalFd,
    progress: &'a mut dyn FnMut(Progress),
    /// The terminal has sent Ctrl-C.
    keyed_interrupt: bool,
}

pub fn run(
    client: &mut Client,
    request: request::Request,
    options: Options,
    command: Command,
    progress: &mut dyn FnMut(Progress),
) -> Result<Ending> {
    let own = os::this_process()?;
    // Until here a signal simply ends this process, and the daemon drops the job with the connection.
    let mode = Mode::Foreground(own, context_for_notifications(&options));
    let options = Options { takes_new_limit: true, ..options };
    let job = client.submit_as(request, options, command.clone(), mode, Vec::new())?;
    let signals = os::catch(relayed()).doing("catch signals")?;
    let mut run = Foreground { client, job, command, signals, progress, keyed_interrupt: false };
    loop {
        let turn = run.wait_for_turn();
        if !matches!(turn, Ok(Ok(_))) {
            (run.progress)(Progress::Left);
        }
        let order = match turn? {
            Ok(order) => order,
            Err(ending) => return Ok(ending),
        };
        match run.attempt(&order)? {
            Some(Outcome { cause: Cause::Moved | Cause::Lost | Cause::Postponed(_), .. }) => {}
            Some(outcome) if !(order.has_retries_left && outcome.deserves_retry()) => {
                return Ok(run.ending(&order, outcome));
            }
            _ => {}
        }
    }
}

/// A shell does this for a command that dies of a signal, but all that it sees is `run` exiting.
fn restore_terminal(modes: &Termios) {
    if rustix::termios::tcgetpgrp(io::stdin())
        .is_ok_and(|group| group.as_raw_pid() == unistd::getpgrp().as_raw())
    {
        _ = rustix::termios::tcsetattr(io::stdin(), OptionalActions::Now, modes);
    }
}

impl Foreground<'_> {
    fn next_signal(&mut self) -> Option<Signal> {
        let info = self.signals.read_signal().ok()??;
        let signal = Signal::try_from(info.ssi_signo as i32).ok()?;
        self.keyed_interrupt |= signal == Signal::SIGINT && info.ssi_code == libc::SI_KERNEL;
        Some(signal)
    }

    /// The order for the next attempt, or the end of the job.
    fn wait_for_turn(&mut self) -> Result<Result<Box<Order>, Ending>> {
        let mut attached = false;
        loop {
            let connection = self.client.connect()?;
            if !std::mem::replace(&mut attached, true) {
                connection.send(&Request::Attach(self.job), false)?;
            }
            match connection.next_reply()? {
                Some(Reply::Go(order)) => return Ok(Ok(order)),
                Some(Reply::Notice(text)) => self.client.notice(text),
                Some(Reply::Waiting { position, reason, estimated_start_ms }) => {
                    (self.progress)(Progress::Waiting {
                        job: self.job,
                        position,
                        reason: &reason,
                        estimated_start: estimated_start_ms,
                    })
                }
                Some(Reply::Ended(job)) => {
                    let reason = format!("job {} {}: {}", job.id, job.state, job.reason.unwrap_or_default());
                    let exit_code = job.exit_code.unwrap_or(OWN_FAILURE.into());
                    return Ok(Err(Ending {
                        job: self.job,
                        exit_code,
                        reason: Some(reason),
                        interrupted: false,
                    }));
                }
                Some(Reply::Busy(reason)) => {
                    self.client.wait_for_room(reason);
                    attached = false;
                }
                Some(_) => return Err(unexpected()),
                None => {
                    let [_, wrote] =
                        os::readable([Some(self.signals.as_fd()), Some(connection.socket())], None);
                    if wrote && !connection.fill() {
                        self.client.connection = None;
                        attached = false;
                    }
                }
            }
            while let Some(signal) = self.next_signal() {
                match signal {
                    Signal::SIGCONT => {}
                    Signal::SIGTSTP => os::raise_with_default_action(signal),
                    _ => {
                        return Ok(Err(Ending {
                            job: self.job,
                            exit_code: 128 + signal as i32,
                            reason: None,
                            interrupted: self.keyed_interrupt,
                        }));
                    }
                }
            }
        }
    }

    /// `None` if the daemon had taken the attempt back.
    fn attempt(&mut self, order: &Order) -> Result<Option<Outcome>> {
        (self.progress)(Progress::Starting { job: self.job, devices: &order.devices });
        let (shim_socket, theirs) = UnixStream::pair().doing("make a socket for the shim")?;
        os::make_inheritable(&theirs).doing("make a socket for the shim")?;
        let setting = Setting::Foreground {
            client: theirs.as_raw_fd(),
            service: self.client.home.is_service.then(|| self.client.home.root.clone().into()),
        };
        let launch = Launch {
            order: order.clone(),
            attempts: self.client.home.of_this_user().attempts().into(),
            command: self.command.clone(),
            setting,
        };
        let modes = rustix::termios::tcgetattr(io::stdin()).ok();
        let mut shim = launch.spawn(Stdio::inherit(), None)?;
        drop(theirs);
        let result = self.supervise(&shim_socket);
        _ = shim.wait();
        if let (Some(modes), Ok(Some(Outcome { signal: Some(_), .. }))) = (modes, &result) {
            restore_terminal(&modes);
        }
        result
    }

    /// Needs no daemon: if that dies meanwhile, the job runs on.
    fn supervise(&mut self, shim: &UnixStream) -> Result<Option<Outcome>> {
        let mut reports = Inbox::default();
        loop {
            let daemon = self.client.connection.as_ref().map(|connection| connection.socket());
            let [_, shim_wrote, daemon_wrote] =
                os::readable([Some(self.signals.as_fd()), Some(shim.as_fd()), daemon], None);
            while let Some(signal) = self.next_signal() {
                _ = lines::send(shim, &(signal as i32));
            }
            let shim_lives = !shim_wrote || reports.fill(shim);
            while let Some(report) = reports.next_message() {
                match report.map_err(|_| unexpected())? {
                    Report::Started => {
                        if let Some(daemon) = &mut self.client.connection {
                            daemon.send(&Request::Started(self.job), false)?;
                        }
                    }
                    Report::Stopped => os::raise_with_default_action(Signal::SIGTSTP),
                    Report::Ended(outcome) => return Ok(Some(outcome)),
                    Report::Notice(text) => self.client.notice(format!("job {}: {text}", self.job)),
                    Report::Void => return Ok(None),
                    Report::Failed(reason) => return Err(Error::Daemon(reason)),
                }
            }
            if !shim_lives {
                let job = self.job;
                return Err(Error::Daemon(format!(
                    "job {job}'s shim was killed, so its exit status is unknown, and what is left of it is cancelled"
                )));
            }
            if daemon_wrote {
                self.take_notices();
            }
        }
    }

    fn take_notices(&mut self) {
        let Some(mut connection) = self.client.connection.take() else { return };
        let open = connection.fill();
        while let Ok(Some(reply)) = connection.next_reply() {
            // Anything else is said again in answer to the next `Attach`.
            if let Reply::Notice(text) = reply {
                self.client.notice(text);
            }
        }
        self.client.connection = open.then_some(connection);
    }

    fn ending(&self, order: &Order, outcome: Outcome) -> Ending {
        let reason = match outcome.cause {
            Cause::Unstartable(reason) | Cause::Postponed(reason) => Some(reason),
            Cause::Cancelled => Some(format!("job {} was cancelled", self.job)),
            Cause::TimeLimit => Some(format!(
                "job {} reached its time limit of {}",
                self.job,
                order.time_limit.unwrap_or(Millis::ZERO)
            )),
            Cause::Exited if let Some(shortage) = outcome.ram_shortage => {
                let part = if outcome.exit_code == 0 { "a process of " } else { "" };
                Some(format!("{part}job {} was {shortage}", self.job))
            }
            Cause::Exited if outcome.out_of_memory => {
                let told = Client::new(|_| ()).and_then(|mut client| {
                    client
                        .wait(Awaited::Jobs(vec![self.job]), None, |_, _| ())?
                        .and_then(|(mut failures, _)| failures.pop()?.reason)
                        .ok_or_else(unexpected)
                });
                Some(format!(
                    "job {}: {}",
                    self.job,
                    told.unwrap_or_else(|_| "the GPU ran out of memory".to_owned())
                ))
            }
            Cause::Exited if let Some(failure) = outcome.failure => {
                Some(format!("job {} failed: {failure}", self.job))
            }
            // A shell would have said so.
            Cause::Exited => outcome.signal.filter(|signal| *signal != libc::SIGPIPE).map(|signal| {
                format!("job {} was killed by {}", self.job, gpuyard_core::signal::name(signal))
            }),
            Cause::Interrupted(_) | Cause::ClientGone | Cause::Moved | Cause::Lost => None,
        };
        Ending {
            job: self.job,
            exit_code: outcome.exit_code,
            reason,
            interrupted: self.keyed_interrupt && outcome.signal == Some(libc::SIGINT),
        }
    }
}
