//! Watching a job from its start until the last of its processes is gone.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use gpuyard_api::lines::Inbox;
use gpuyard_api::order::Order;
use gpuyard_core::outcome::{Cause, Outcome, Stop};
use gpuyard_core::process::ProcessId;
use gpuyard_core::signal::Signal;
use gpuyard_probe::process::Tree;
use gpuyard_probe::tasks;
use nix::sys::signalfd::SignalFd;
use rustix::process::{Pid, WaitOptions};

use super::background::{Background, Finding, FirstProcess, Status};
use super::bounds::Bounds;
use super::containers::{Containers, HELPERS};
use super::ending::{Ending, Leftovers};
use super::output::Output;
use super::relay::{Relay, Report};
use super::start::Started;
use super::time_limit::TimeLimit;
use crate::formats::attempt::{Control, Record};
use crate::formats::claims::Held;
use crate::sys::os;
use crate::sys::role::INDEPENDENT;
use crate::sys::signal::SignalExt;
use crate::sys::signal_targets::SignalTargets;

/// Helpers of a job that has crashed get this long to finish by themselves, as a `tee` does.
const LINGER: Duration = Duration::from_secs(1);
const KILL_INTERVAL: Duration = Duration::from_millis(100);
/// They need not be our children, so their ends are no events.
const CHECK_SIGNALLED_EVERY: Duration = Duration::from_millis(20);
/// systemd gives processes 90 seconds from SIGTERM.
const SHUTDOWN_TAKES: Duration = Duration::from_secs(120);
const ENDING_SIGNALS: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];

#[derive(Clone, Copy)]
enum Phase {
    Running,
    /// Its first process has exited, and what is left may be work. It is looked at next at this moment.
    Background(Instant),
    /// What is left is ended at this moment.
    Lingering(Instant),
    /// Signalled; what is left at this moment is killed.
    Stopping(Instant),
}

/// What connects a running job with the rest of gpuyard.
pub struct Links<'a> {
    pub signals: SignalFd,
    pub control: File,
    pub containers: Containers<'a>,
    pub record: &'a mut Record,
    pub claim: Option<&'a mut Held>,
    pub relay: Option<&'a mut Relay>,
    pub output: Option<&'a mut Output>,
}

pub struct Supervisor<'a> {
    order: &'a Order,
    own: ProcessId,
    job: Started,
    links: Links<'a>,
    orders: Inbox,
    phase: Phase,
    clock: TimeLimit,
    grace: Duration,
    cause: Cause,
    /// How the first process ended.
    status: Option<Status>,
    first_process: FirstProcess,
    background: Background,
    stopped_status: Option<Status>,
    is_announced: bool,
    /// A move waits until what is left in the background is seen to work, so that a finished job isn't run again.
    has_move_waiting: bool,
    leftovers: Option<Leftovers>,
    is_stopped: bool,
    found_none: bool,
    /// Those that were asked to save, while any is left.
    signalled: Option<SignalTargets>,
    stop: Option<Stop>,
    told_to_end: Option<Instant>,
}

impl<'a> Supervisor<'a> {
    pub fn new(order: &'a Order, own: ProcessId, job: Started, links: Links<'a>) -> Self {
        Self {
            order,
            own,
            first_process: FirstProcess::of(job.pid),
            job,
            links,
            orders: Inbox::default(),
            phase: Phase::Running,
            clock: TimeLimit::start(order.time_limit, order.time_spent),
            grace: order.grace.as_duration(),
            cause: Cause::Exited,
            status: None,
            background: Background::new(own.pid, order),
            stopped_status: None,
            is_announced: false,
            has_move_waiting: false,
            leftovers: None,
            is_stopped: false,
            found_none: false,
            signalled: None,
            stop: None,
            told_to_end: None,
        }
    }

    pub fn run(mut self, bounds: &mut Bounds) -> Outcome {
        // These may have come before the job was there to get them, so `run`'s copies must go through.
        self.note_signals();
        let mut has_children = self.reap();
        while has_children || self.has_containers() {
            let left = self.next_wake(bounds).map(|wake| wake.saturating_duration_since(Instant::now()));
            let Links { signals, control, output, relay, .. } = &self.links;
            let pipe = output.as_ref().and_then(|output| output.pipe());
            let client = relay.as_ref().and_then(|relay| relay.socket());
            let [signals, control, pipe, client] =
                os::readable([Some(signals.as_fd()), Some(control.as_fd()), pipe, client], left);
            if let Some(output) = &mut self.links.output {
                if pipe {
                    output.read();
                }
                output.tend();
            }
            if let Some(claim) = &mut self.links.claim {
                claim.keep();
            }
            if signals || client {
                self.take_signals(client);
                has_children = self.reap();
                if let Some(relay) = &mut self.links.relay {
                    relay.answer_ctrl_z(self.is_stopped);
                }
            }
            if control {
                // One that has just finished by itself is not to be moved.
                has_children = self.reap();
                self.take_orders();
            }
            if self.links.containers.look_at.is_some_and(|due| due <= Instant::now()) {
                self.links.containers.look(false);
            }
            if self.job.hook_watch.look_at.is_some_and(|due| due <= Instant::now()) {
                self.look_for_hook();
            }
            self.job.hook_watch.tend_rings();
            self.job
                .runtime_search
                .take_if(|search| search.look_at <= Instant::now() && search.look(self.own.pid));
            if has_children && self.signalled.take_if(SignalTargets::have_finished).is_some() {
                Signal::TERM.send_to(&self.processes());
            }
            if has_children && bounds.exceeds_ram_limit(self.own) {
                self.kill(bounds);
            }
            if has_children || !self.links.containers.is_empty() {
                has_children = self.enforce_deadlines(bounds) && has_children;
            }
        }
        if let Some(output) = &mut self.links.output {
            output.drain();
        }
        self.outcome()
    }

    /// Whether it has yet to finish its work, or be told to stop.
    fn is_at_work(&self) -> bool {
        matches!(self.phase, Phase::Running | Phase::Background(_))
    }

    /// A job that has finished in time doesn't fail for the seconds that it takes to see that its leftovers are idle.
    fn time_limit_in_force(&self) -> Option<Instant> {
        let may_have_finished = matches!(self.phase, Phase::Background(_))
            && self.background.has_worked
            && !self.background.works_on;
        self.clock.ends_at().filter(|_| self.is_at_work() && !may_have_finished)
    }

    fn next_wake(&self, bounds: &Bounds) -> Option<Instant> {
        let phase_end = match self.phase {
            Phase::Running => None,
            Phase::Background(due) | Phase::Lingering(due) | Phase::Stopping(due) => Some(due),
        };
        let moments = [
            phase_end,
            self.time_limit_in_force(),
            bounds.weigh_at,
            self.signalled.as_ref().map(|_| Instant::now() + CHECK_SIGNALLED_EVERY),
            self.links.containers.look_at,
            self.job.hook_watch.look_at,
            self.job.hook_watch.tend_at,
            self.job.runtime_search.as_ref().map(|search| search.look_at),
            self.links.output.as_ref().and_then(|output| output.next_wake()),
            self.links.claim.as_ref().map(|claim| claim.check_at),
        ];
        moments.into_iter().flatten().min()
    }

    fn outcome(self) -> Outcome {
        let ending = Ending {
            status: self.status,
            cause: self.cause,
            background: &self.background,
            leftovers: self.leftovers,
            stopped_status: self.stopped_status,
            was_told_to_stop: self.stop.is_some(),
        };
        let mut outcome = ending.outcome();
        outcome.warnings.extend(self.job.hook_watch.warning);
        Outcome {
            stop: self.stop,
            told_to_end: self.told_to_end.is_some_and(|then| then.elapsed() < SHUTDOWN_TAKES),
            ..outcome
        }
    }

    /// For a job whose own processes are gone. One may have announced a container just before it ended.
    fn has_containers(&mut self) -> bool {
        self.take_orders();
        self.links.containers.look(false);
        !self.links.containers.is_empty()
    }

    /// The first process, while it is ours to signal.
    fn main(&self) -> Option<Pid> {
        Pid::from_raw(self.job.pid as i32).filter(|_| self.status.is_none())
    }

    /// Reads our own signals only for what they say of why the job ends.
    fn note_signals(&mut self) {
        while let Ok(Some(signal)) = self.links.signals.read_signal() {
            match (signal.ssi_signo as i32, &self.links.relay) {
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
        let Some(relay) = &mut self.links.relay else { return self.note_signals() };
        let felt = relay.pass_on(&self.links.signals, main, client_wrote);
        let connected = relay.connected;
        match (felt.into_iter().rfind(|signal| ENDING_SIGNALS.contains(signal)), self.phase, main) {
            (Some(signal), Phase::Running, Some(_)) => self.cause = Cause::Interrupted(signal),
            // What a script puts in the background ignores Ctrl-C.
            (Some(signal), Phase::Background(_), _) => self.stop(Cause::Interrupted(signal)),
            // It has been told to save, so its status won't say that it didn't finish.
            (Some(_), Phase::Stopping(_), _) if self.cause == Cause::Moved => self.cause = Cause::ClientGone,
            // The user has been told of the leftovers, and won't wait for them.
            (Some(libc::SIGINT), Phase::Stopping(_), None)
                if self.leftovers.is_some() || self.stop.is_some() =>
            {
                self.phase = Phase::Stopping(Instant::now())
            }
            _ => {}
        }
        if !connected {
            self.stop(Cause::ClientGone);
        }
    }

    fn take_orders(&mut self) {
        self.orders.fill(&self.links.control);
        while let Some(order) = self.orders.next_message() {
            match (order, self.phase) {
                (Ok(Control::Stop), _) => self.stop(Cause::Cancelled),
                (Ok(Control::Hurry(grace)), _) => self.hurry(grace.as_duration()),
                (Ok(Control::Contain(registration)), _) => self.links.containers.expect(registration),
                (Ok(Control::UsedGpu), _) => self.background.has_worked = true,
                (Ok(Control::Move), Phase::Running) => self.stop(Cause::Moved),
                (Ok(Control::Move), Phase::Background(_)) => self.has_move_waiting = true,
                (Ok(Control::Abandon), Phase::Running | Phase::Background(_)) => {
                    self.cause = Cause::Lost;
                    self.phase = Phase::Stopping(Instant::now());
                }
                (Ok(Control::Clock(runs)), _) => self.clock.set_running(runs),
                (Ok(Control::TimeLimit(limit)), _) => self.clock.limit = Some(limit),
                _ => {}
            }
        }
    }

    fn hurry(&mut self, grace: Duration) {
        self.grace = self.grace.min(grace);
        if let Phase::Stopping(due) = &mut self.phase {
            *due = Instant::min(*due, Instant::now() + grace);
        }
    }

    /// Collects the processes that have ended. Returns whether any is left.
    fn reap(&mut self) -> bool {
        loop {
            let pid = match os::changed_child() {
                Ok(Some(pid)) => pid,
                Ok(None) => return true,
                Err(error) => return error.kind() == std::io::ErrorKind::Interrupted,
            };
            let is_main = self.status.is_none() && pid == self.job.pid;
            let vitals = if is_main { None } else { tasks::vitals(pid) };
            let is_script = is_main && self.first_process.may_have_used_ampersand(pid);
            let options = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED;
            let Ok(Some((_, change))) = rustix::process::waitpid(Pid::from_raw(pid as i32), options) else {
                continue;
            };
            if change.stopped() || change.continued() {
                if is_main {
                    self.note_stop(change.stopping_signal());
                }
                continue;
            }
            let signal = change.terminating_signal();
            let status = Status {
                code: change.exit_status().or(signal.map(|signal| 128 + signal)).unwrap_or(0),
                signal,
            };
            match vitals {
                _ if is_main => self.note_main_exit(status, is_script),
                Some(vitals) if self.spared().contains(&vitals.name.as_str()) => {}
                Some(vitals) if self.is_at_work() => self.background.note_exit(pid, &vitals, status),
                _ if status.code != 0 && self.is_announced => _ = self.stopped_status.get_or_insert(status),
                _ => {}
            }
        }
    }

    fn note_stop(&mut self, signal: Option<i32>) {
        self.is_stopped = signal == Some(libc::SIGSTOP);
        if let (Some(libc::SIGTSTP), Some(relay)) = (signal, &self.links.relay) {
            relay.report(&Report::Stopped);
        }
    }

    fn note_main_exit(&mut self, status: Status, is_script: bool) {
        self.status = Some(status);
        if !matches!(self.phase, Phase::Running) {
            return;
        }
        // It may have died of a signal to our group that we have yet to read.
        self.note_signals();
        self.phase = Phase::Lingering(Instant::now() + LINGER);
        let has_left_nothing = os::changed_child().is_err() && self.links.containers.is_empty();
        if has_left_nothing || self.order.ends_with_first_process || status.signal.is_some() {
            return;
        }
        let first_look = self.background.begin();
        if status.code == 0
            || (self.cause == Cause::Exited && is_script && self.background.keep_only_asked_for())
        {
            // A signal that it handled long ago is not why it ends.
            self.cause = Cause::Exited;
            self.phase = Phase::Background(first_look);
        }
    }

    fn look_at_background(&mut self) {
        let (guests, is_starting) = self.links.containers.first_processes();
        match self.background.look(&self.spared(), &guests, is_starting) {
            Finding::Gone => self.end_leftovers(false),
            Finding::Idle => self.end_leftovers(true),
            Finding::Pending if self.has_move_waiting && self.background.works_on => self.stop(Cause::Moved),
            Finding::Pending => {
                self.phase = Phase::Background(self.background.next_look());
                if !self.is_announced {
                    self.is_announced = true;
                    self.links.record.awaits_background_work();
                    let names = self.background.name_all(&Tree::below([self.own.pid]), &self.processes());
                    self.tell(format!(
                        "its command has exited; waiting for what that left in the background: {names}"
                    ));
                }
            }
        }
    }

    fn look_for_hook(&mut self) {
        let (guests, _) = self.links.containers.first_processes();
        if let Some(warning) = self.job.hook_watch.look(self.own.pid, &guests).map(str::to_owned) {
            if self.links.relay.is_some() {
                self.tell(warning);
            } else {
                self.links.record.warn(warning);
            }
        }
    }

    fn tell(&self, text: String) {
        if let Some(relay) = &self.links.relay {
            relay.report(&Report::Notice(text));
        }
    }

    /// The names of the processes that aren't the job's to end.
    fn spared(&self) -> Vec<&'static str> {
        INDEPENDENT
            .into_iter()
            .chain(HELPERS.into_iter().filter(|_| self.links.containers.were_used || self.job.is_container))
            .collect()
    }

    fn processes(&self) -> Vec<ProcessId> {
        Tree::below([self.own.pid]).descendants(self.own.pid, &self.spared())
    }

    /// Has the job save and stop. One that has already ended by itself keeps that as its cause.
    fn stop(&mut self, cause: Cause) {
        match self.phase {
            // It has had its signal, and only isn't started again.
            Phase::Stopping(_) if self.cause == Cause::Moved => {
                self.cause = cause;
                return;
            }
            Phase::Stopping(_) => return,
            Phase::Lingering(_) => return self.end_leftovers(false),
            Phase::Background(_) if self.processes().is_empty() && self.links.containers.is_empty() => {
                return self.end_leftovers(false);
            }
            Phase::Running | Phase::Background(_) => self.cause = cause,
        }
        self.background.stop_looking();
        // podman's client would pass it on too, but drops one that comes just after the start.
        let clients = self.links.containers.signal(self.order.signal);
        let (tree, spared) = (Tree::below([self.own.pid]), self.spared());
        let tops: Vec<_> = tree.children(self.own.pid).filter(|(_, name)| !spared.contains(name)).collect();
        let signalled =
            self.signalled.insert(SignalTargets::signal(&tree, &tops, self.order.signal, clients));
        self.stop = Some(match signalled {
            SignalTargets { have_handlers: false, .. } => Stop::Unhandled,
            SignalTargets { held_a_shell: true, .. } => Stop::HandledBelow,
            _ => Stop::Handled,
        });
        self.phase = Phase::Stopping(Instant::now() + self.grace);
    }

    /// For a job that is over by itself.
    fn end_leftovers(&mut self, were_idle: bool) {
        self.background.stop_looking();
        let clients = self.links.containers.signal(Signal::TERM);
        let tree = Tree::below([self.own.pid]);
        let mut processes = tree.descendants(self.own.pid, &self.spared());
        if processes.is_empty() && clients.is_empty() {
            self.phase = Phase::Stopping(Instant::now());
            return;
        }
        let leftovers = Leftovers {
            names: self.background.name_all(&tree, &processes),
            count: processes.len().max(clients.len()),
            were_idle,
        };
        self.tell(leftovers.describe());
        self.leftovers = Some(leftovers);
        // A container's client would pass the signal on a second time.
        for client in clients {
            let family = tree.descendants(client.pid, &[]);
            processes.retain(|process| *process != client && !family.contains(process));
        }
        Signal::TERM.send_to(&processes);
        self.phase = Phase::Stopping(Instant::now() + self.grace);
    }

    /// Returns the processes that it found.
    fn kill(&mut self, bounds: &Bounds) -> Vec<ProcessId> {
        self.links.containers.signal(Signal::KILL);
        let processes = self.processes();
        Signal::KILL.send_to(&processes);
        bounds.kill_cgroup(&self.spared());
        processes
    }

    /// Returns false once the job is known to have no processes.
    fn enforce_deadlines(&mut self, bounds: &Bounds) -> bool {
        let now = Instant::now();
        match self.phase {
            _ if self.time_limit_in_force().is_some_and(|limit| limit <= now) => self.stop(Cause::TimeLimit),
            Phase::Background(due) if due <= now => self.look_at_background(),
            Phase::Lingering(due) if due <= now => self.end_leftovers(false),
            Phase::Stopping(due) if due <= now => return self.kill_what_is_left(bounds),
            _ => {}
        }
        true
    }

    /// Returns whether the job still has processes.
    fn kill_what_is_left(&mut self, bounds: &Bounds) -> bool {
        if self.signalled.take().is_some_and(|signalled| !signalled.are_gone()) {
            self.stop = Some(Stop::Overstayed);
        }
        let processes = self.kill(bounds);
        self.phase = Phase::Stopping(Instant::now() + KILL_INTERVAL);
        // Children that are not the job's may remain. One scan can miss a process that forks and exits, so it takes two.
        let found_none = processes.is_empty() && self.status.is_some();
        !(std::mem::replace(&mut self.found_none, found_none) && found_none)
    }
}
