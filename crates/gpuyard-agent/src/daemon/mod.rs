//! The daemon: one loop, one writer. Metrics are sampled and served by threads beside it, which change nothing.
//!
//! Each turn takes in events, lets the scheduler plan, commits every change in one transaction, and only then
//! acknowledges submissions and starts jobs. Nothing in it waits for the driver, a job or a client.

mod access;
mod accounting;
mod admission;
mod adoption;
mod allocation;
mod amendments;
mod answers;
mod attempts;
mod bookings;
mod capacity;
mod claim_watch;
mod connections;
mod dependencies;
mod faults;
mod groups;
mod housekeeping;
mod input_limits;
mod journal;
mod layout;
mod log_keeper;
mod maintenance;
mod moves;
mod notice_queue;
mod notifications;
mod observer;
mod orphans;
mod outcomes;
mod overview;
mod placement;
mod poller;
mod reclaim;
mod requests;
mod shortages;
mod startup;
mod submissions;
mod terms;
mod users;
mod views;
mod waits;
mod warden;
mod watch;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use gpuyard_core::job::JobId;
use gpuyard_core::request::Host;
use gpuyard_core::scheduler::Scheduler;
use gpuyard_core::units::Millis;
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use rustix::process::WaitOptions;

use self::accounting::Accounting;
use self::capacity::Capacity;
use self::claim_watch::ClaimWatch;
use self::connections::Connections;
use self::groups::Group;
use self::housekeeping::Chores;
use self::journal::Journal;
use self::log_keeper::LogKeeper;
use self::moves::Moves;
use self::notice_queue::NoticeQueue;
use self::observer::Observer;
use self::placement::Placement;
use self::poller::{Poller, Source};
use self::startup::Seat;
pub use self::startup::run;
pub(crate) use self::startup::run_detached;
use self::users::Users;
use self::warden::Warden;
use self::watch::Watch;
use crate::formats::config::Watched;
use crate::formats::home::Home;
use crate::formats::store::Store;
use crate::helpers::driver::Sensor;
use crate::helpers::watchdog::Watchdog;
use crate::job::Job;

/// For what gives no event: outside use of the GPUs, free RAM, a job whose shim is gone.
const TICK: Duration = Duration::from_secs(1);
const IDLE_TICK: Duration = Duration::from_secs(10);

struct Daemon {
    home: Home,
    config: Watched,
    store: Store,
    seat: Seat,
    poller: Poller,
    signals: SignalFd,
    connections: Connections,
    sensor: Sensor,
    scheduler: Scheduler,
    placement: Placement,
    journal: Journal,
    moves: Moves,
    observer: Observer,
    chores: Chores,
    notifications: NoticeQueue,
    log_keeper: LogKeeper,
    claim_watch: ClaimWatch,
    capacity: Capacity,
    /// While there are jobs.
    watchdog: Option<Watchdog>,
    users: Users,
    accounting: Accounting,
    warden: Warden,
    /// When the server is to be empty.
    closes_at: Option<Millis>,
    /// What is unwise about the service's folder.
    home_problem: Option<String>,
    /// The process with which its Slurm allocation ends.
    keeper: Option<gpuyard_core::process::ProcessId>,
    /// Those that have jobs yet to end.
    groups: BTreeMap<String, Group>,
    /// Jobs that are queued or running, or whose end is not yet on disk.
    jobs: BTreeMap<JobId, Job>,
    watches: BTreeMap<JobId, Watch>,
    /// Jobs that wait for the driver to say what the machine has.
    unadmitted: BTreeSet<JobId>,
    /// Foreground jobs whose `run` has not come back since this daemon started.
    unattended: BTreeSet<JobId>,
    /// The faults that are on disk.
    faulty: faults::Stored,
    host: Host,
    last_id: JobId,
    /// The last job to be enlisted that has dependencies.
    last_dependent: Option<JobId>,
    user: String,
    boot_id: String,
    started: Millis,
    next_tick: Instant,
    stopping: Option<Stop>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stop {
    /// Only a command starts it again.
    Deliberate,
    /// By somebody's `kill`, or a program that frees memory. Its watchdog starts it again.
    Signalled,
}

fn log(message: impl std::fmt::Display) {
    tracing::info!("{message}");
}

impl Daemon {
    fn serve(&mut self) {
        loop {
            self.turn();
            if self.stopping.is_some() {
                return;
            }
            let sources = self.poller.wait(self.next_wake());
            self.follow_clock();
            for source in sources {
                match source {
                    Source::Listener => self.connections.accept(
                        &self.seat.listener,
                        &self.poller,
                        self.capacity.most_clients(),
                        self.home.is_service.then_some(&self.users),
                    ),
                    Source::Connection(id) => self.serve_connection(id),
                    Source::Shim(job) => self.check_attempt(job),
                    Source::Driver => self.sensor.receive(),
                    Source::Notifier(id) => self.close_notification(id),
                    Source::Signals => self.take_signals(),
                    Source::Claims => self.claim_watch.read(),
                    Source::Packer(job) => self.finish_packing(job),
                }
            }
        }
    }

    fn turn(&mut self) {
        let ticked = Instant::now() >= self.next_tick;
        if ticked {
            self.tick();
        }
        self.sensor.enforce_deadline();
        self.connections.wake_rested(&self.poller);
        self.poll_emptying();
        self.restore_claims();
        self.take_submissions();
        self.schedule();
        self.observe();
        // The driver is read while the disk is written.
        self.ask_driver();
        self.commit();
        self.acknowledge();
        self.launch_prepared();
        self.advance_moves();
        self.keep_watchdog(ticked);
        self.notify();
        self.tend_logs(ticked);
        self.answer(ticked);
        self.ask_driver();
        let is_idle = self.jobs.is_empty()
            && !self.has_chores()
            && !self.log_keeper.has_work()
            && !self.notifications.has_waiting()
            && !self.observer.has_audience()
            && self.keeper.is_none();
        self.next_tick = self.next_tick.min(Instant::now() + if is_idle { IDLE_TICK } else { TICK });
    }

    fn follow_clock(&mut self) {
        let Some(jump) = crate::sys::clock::follow() else { return };
        self.started = crate::sys::clock::shifted(self.started, jump);
        self.accounting.follow_clock(jump);
        for id in self.watches.keys() {
            let Some(job) = self.jobs.get_mut(id) else { continue };
            job.follow_clock();
            if let Some(attempt) = &job.attempt {
                self.scheduler.regrant(*id, attempt.grant.clone());
            }
        }
    }

    fn keep_watchdog(&mut self, ticked: bool) {
        let is_needed = !self.home.is_service && (!self.jobs.is_empty() || self.notifications.has_waiting());
        if let Some(watchdog) =
            self.watchdog.take_if(|watchdog| ticked && !(is_needed && watchdog.is_alive()))
        {
            watchdog.dismiss();
        }
        if is_needed && self.watchdog.is_none() && self.stopping.is_none() {
            self.watchdog = Watchdog::start(self.keeper);
        }
    }

    fn ask_driver(&mut self) {
        let deadline = self.config.current.gpus.driver_deadline;
        self.sensor.ask_if_wanted(deadline, |socket| self.poller.watch(socket, Source::Driver));
    }

    fn tick(&mut self) {
        self.next_tick = Instant::now() + IDLE_TICK;
        self.refresh_config();
        self.observe_host();
        self.end_postponements();
        self.poll_guests();
        self.poll_attempts();
        self.patrol();
        self.end_with_allocation();
        self.share_out();
        self.check_unattended();
        self.keep_house();
        self.begin_sample();
    }

    fn next_wake(&self) -> Instant {
        if self.placement.is_due(&self.scheduler) {
            return Instant::now();
        }
        let timers = [
            self.journal.due_at(),
            self.moves.next_wake(),
            self.sensor.next_wake(),
            self.placement.resumes_at(),
            self.connections.next_deadline(),
            self.next_emptying_look(),
            self.claim_watch.restore_at,
        ];
        timers.into_iter().flatten().fold(self.next_tick, Instant::min)
    }

    fn take_signals(&mut self) {
        while let Ok(Some(signal)) = self.signals.read_signal() {
            match Signal::try_from(signal.ssi_signo as i32) {
                Ok(Signal::SIGTERM | Signal::SIGINT) => {
                    // To one that a person or systemd runs, a signal is the way to say `daemon stop`.
                    self.stopping.get_or_insert(if self.seat.is_detached {
                        Stop::Signalled
                    } else {
                        Stop::Deliberate
                    });
                }
                Ok(Signal::SIGHUP) => {
                    self.refresh_config();
                    self.configure_users();
                }
                _ => while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {},
            }
        }
    }

    fn refresh_config(&mut self) {
        if self.config.refresh() {
            log(self.config.problem.as_deref().unwrap_or("the config has changed"));
            self.audit(None, "reload", "the config", self.config.problem.clone().as_ref());
            self.configure_users();
            self.observe_host();
            self.show_accounts(self.scheduler.accounts().cloned().collect());
            self.chores.prune_soon();
            self.check_all_log_limits();
            self.observer.configure_exporter(&self.config.current.exporter);
        }
    }
}
