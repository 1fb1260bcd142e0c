//! Becoming this home's one daemon on this host, and taking over from the last.

use std::collections::BTreeSet;
use std::fs::{self, File, OpenOptions, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use gpuyard_core::job::JobState;
use gpuyard_probe::host;
use nix::sys::signal::Signal;
use rustix::fs::{FlockOperation, Mode};
use rustix::process::{Resource, Rlimit};

use super::capacity::Capacity;
use super::observer::Observer;
use super::poller::{Poller, Source};
use super::watch::{Link, Watch};
use super::{Daemon, Stop, log};
use crate::client::Client;
use crate::client::launch::{COMPLAINT, StartReason};
use crate::formats::config::Watched;
use crate::formats::home::Home;
use crate::formats::store::Store;
use crate::sys::error::{Doing, Error, Result};
use crate::sys::identity::FsUidGuard;
use crate::sys::{logging, os};

/// How long the daemon that is being replaced gets to let go.
const HANDOVER_WITHIN: Duration = Duration::from_secs(10);
/// A user can put any number of files among theirs.
const MOST_SWEPT: usize = 10_000;

/// The lock and the socket.
pub struct Seat {
    lock: File,
    pub listener: UnixListener,
    /// A command started it, and not a person or systemd. Its standard error is then its own log.
    pub is_detached: bool,
}

fn lock(home: &Home) -> Result<File> {
    let path = home.lock();
    let file =
        OpenOptions::new().write(true).create(true).truncate(false).open(&path).doing_to("open", &path)?;
    match rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
        Err(rustix::io::Errno::AGAIN | rustix::io::Errno::ACCESS) => {
            Err(Error::AlreadyRunning(home.root.clone()))
        }
        locked => locked.doing_to("lock", &path).map(|()| file).map_err(needs_a_local_disk),
    }
}

fn take_seat(home: &Home, reason: StartReason) -> Result<File> {
    let mut taken = lock(home);
    if reason == StartReason::Outgrown && taken.is_err() {
        Client::at(home.clone(), |_| ()).ask_to_stop()?;
        // Waiting clients start a daemon as soon as this one's predecessor is gone, so it has to be quicker.
        let asked = Instant::now();
        while matches!(taken, Err(Error::AlreadyRunning(_))) && asked.elapsed() < HANDOVER_WITHIN {
            std::thread::sleep(Duration::from_micros(200));
            taken = lock(home);
        }
    }
    let taken = taken?;
    if reason == StartReason::Killed && !home.wanted_mark().exists() {
        // `daemon stop` has come in between.
        return Err(Error::AlreadyRunning(home.root.clone()));
    }
    if reason != StartReason::Killed {
        _ = File::create(home.wanted_mark());
    }
    Ok(taken)
}

fn needs_a_local_disk(error: Error) -> Error {
    Error::Home(format!(
        "{error}; if this file system lacks locks or sockets, set GPUYARD_HOME to a folder on a local disk"
    ))
}

fn listen(home: &Home, poller: &Poller) -> Result<UnixListener> {
    let path = home.socket();
    _ = fs::remove_file(&path);
    let listener = home
        .with_socket(|path| UnixListener::bind(path))
        .doing_to("listen on", &path)
        .map_err(needs_a_local_disk)?;
    fs::set_permissions(&path, Permissions::from_mode(if home.is_service { 0o666 } else { 0o600 }))
        .and_then(|()| listener.set_nonblocking(true))
        .doing_to("set up", &path)?;
    poller.watch(&listener, Source::Listener)?;
    _ = fs::remove_file(home.socket_alias());
    _ = fs::hard_link(&path, home.socket_alias());
    Ok(listener)
}

impl Seat {
    pub fn is_held(&self, home: &Home) -> bool {
        match (fs::metadata(home.lock()), self.lock.metadata()) {
            (Ok(named), Ok(held)) => named.ino() == held.ino(),
            (Err(error), _) => error.kind() != std::io::ErrorKind::NotFound,
            (Ok(_), Err(_)) => true,
        }
    }

    pub fn keep_listening(&mut self, home: &Home, poller: &Poller) -> Result<()> {
        if !home.socket().exists() {
            self.listener = listen(home, poller)?;
        }
        Ok(())
    }

    fn leave(&self, home: &Home) {
        if self.is_held(home) {
            let inode = |path| fs::metadata(path).ok().map(|socket| socket.ino());
            if inode(home.socket_alias()) == inode(home.socket()) {
                _ = fs::remove_file(home.socket_alias());
            }
            _ = fs::remove_file(home.socket());
        }
    }
}

/// Runs the daemon in this process until it is told to stop. Its log is standard error.
pub fn run(is_service: bool) -> Result<()> {
    if is_service {
        // Whatever the admin's shell left open would otherwise reach every job.
        os::close_inherited_files();
    }
    let daemon = Daemon::start(if is_service { Home::service() } else { Home::own() }?, StartReason::Needed)?;
    // `systemctl start` waits for this, so that the next command finds the socket.
    if let Err(error) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
        log(format_args!("can't tell systemd that the daemon is ready: {error}; check NOTIFY_SOCKET"));
    }
    daemon.run();
    Ok(())
}

/// The daemon that a client starts. Standard error leads to that client until the socket is ready.
pub fn run_detached() -> ExitCode {
    os::close_inherited_files();
    // The first client may be pinned to a core; the machine isn't. An allocation is.
    if gpuyard_probe::slurm::Allocation::current().is_none() {
        os::run_on(0..);
    }
    match Home::own().and_then(|home| Daemon::start(home, StartReason::of_this_process())) {
        Ok(mut daemon) => {
            logging::switch_to_file(&daemon.home.daemon_log());
            daemon.seat.is_detached = true;
            daemon.run();
            ExitCode::SUCCESS
        }
        Err(Error::AlreadyRunning(_)) => ExitCode::SUCCESS,
        Err(error) => {
            _ = writeln!(std::io::stderr(), "{COMPLAINT}{error}");
            ExitCode::FAILURE
        }
    }
}

impl Daemon {
    fn start(home: Home, reason: StartReason) -> Result<Self> {
        logging::init();
        rustix::process::umask(Mode::from_raw_mode(0o077));
        // A job gets its submitter's limits, but can't exceed the ones that it inherits from here.
        for resource in
            [Resource::Nofile, Resource::Nproc, Resource::Fsize, Resource::Cpu, Resource::As, Resource::Data]
        {
            let Rlimit { maximum, .. } = rustix::process::getrlimit(resource);
            _ = rustix::process::setrlimit(resource, Rlimit { current: maximum, maximum });
        }
        os::restore_default(libc::SIGCHLD);
        let signals = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGCHLD, Signal::SIGXFSZ];
        let signals = os::catch(signals).doing("catch signals")?;
        crate::sys::cgroup::leave_any_job(&crate::sys::cgroup::own());
        let home_problem =
            if home.is_service { home.create_service()? } else { home.create().map(|()| None)? };
        if home.is_service {
            // So that the daemon has none of root's groups while it reaches files as a user.
            nix::unistd::setgroups(&[]).doing("leave root's groups")?;
        }
        crate::sys::clock::follow();
        let lock = take_seat(&home, reason)?;
        home.stamp();
        let config = Watched::load(&home)?;
        if config.current.jobs.cgroups || home.is_service {
            crate::sys::cgroup::prepare_for_jobs(home.is_service);
        }
        if home.is_service {
            crate::helpers::logout::keep_shared_memory().unwrap_or_else(log);
        }
        let store = Store::open(&home.database())?;
        let (jobs, last_id) = (store.live_jobs()?, store.last_id()?);
        let poller = Poller::new()?;
        poller.watch(&signals, Source::Signals)?;
        if home.is_service {
            home.heartbeat();
        }
        let seat = Seat { lock, listener: listen(&home, &poller)?, is_detached: false };
        let mut daemon = Self {
            observer: Observer::start(&home)?,
            home,
            config,
            store,
            seat,
            poller,
            signals,
            connections: Default::default(),
            sensor: Default::default(),
            scheduler: Default::default(),
            placement: Default::default(),
            journal: Default::default(),
            moves: Default::default(),
            chores: Default::default(),
            log_keeper: Default::default(),
            claim_watch: Default::default(),
            capacity: Capacity::new(),
            watchdog: None,
            notifications: Default::default(),
            groups: Default::default(),
            users: Default::default(),
            accounting: Default::default(),
            warden: Default::default(),
            closes_at: None,
            home_problem,
            keeper: crate::client::launch::keeper(),
            jobs: Default::default(),
            watches: Default::default(),
            unadmitted: Default::default(),
            unattended: Default::default(),
            faulty: Default::default(),
            host: Default::default(),
            last_id,
            last_dependent: None,
            user: host::user_name(rustix::process::geteuid().as_raw()),
            boot_id: host::boot_id().unwrap_or_default(),
            started: crate::now(),
            next_tick: Instant::now(),
            stopping: None,
        };
        daemon.users.configure(&daemon.config.current);
        jobs.into_iter().for_each(|job| daemon.restore(job));
        Ok(daemon)
    }

    /// The first tick looks at each attempt, and adopts it, records its end, or takes it back.
    fn restore(&mut self, mut job: crate::job::Job) {
        if job.attempt.as_ref().is_some_and(|attempt| attempt.boot_id == self.boot_id) {
            job.follow_clock();
        }
        let (id, attempt, is_suspended) = (job.id, job.attempt.clone(), job.state == JobState::Suspended);
        if let Some(attempt) = &attempt {
            let is_of_this_boot = attempt.boot_id == self.boot_id;
            let cgroup = attempt.cgroup.clone().filter(|_| is_of_this_boot);
            let watch = Watch::new(&self.home, &job, &attempt.token, &attempt.grant, cgroup, Link::Polled);
            if !is_of_this_boot {
                // A record's last lines may not have reached the disk before a power cut, so there "empty" proves nothing.
                // A trainer that saves on a shutdown's SIGTERM exits 0 without having finished.
                watch.files.forget_unless_ended(|outcome| {
                    !(outcome.told_to_end && (job.can_restart() || outcome.exit_code == 0))
                });
                job.attempt.iter_mut().for_each(|attempt| attempt.charge.0 = 0.0);
            }
            self.watches.insert(id, job.adopted.into_iter().fold(watch, Watch::over));
        }
        self.unattended.extend(job.client.is_some().then_some(id));
        self.enlist(job);
        if let Some(attempt) = attempt.filter(|_| !is_suspended) {
            self.scheduler.adopt(id, attempt.grant);
        }
        self.restore_moves(id);
    }

    /// Removes the files of attempts that the last daemon never committed, or had finished with.
    fn sweep_attempts(&self) {
        let tokens: BTreeSet<_> =
            self.jobs.values().filter_map(|job| Some(job.attempt.as_ref()?.token.as_str())).collect();
        for uid in [None].into_iter().chain(self.home.users().into_iter().map(Some)) {
            let as_user = FsUidGuard::of(uid);
            let entries = fs::read_dir(self.home.of_user(uid).attempts())
                .into_iter()
                .flatten()
                .flatten()
                .take(MOST_SWEPT);
            let stale = entries.filter_map(|entry| {
                let token = entry.path().file_stem()?.to_str()?.to_owned();
                (!tokens.contains(token.as_str()) && fs::remove_file(entry.path()).is_ok()).then_some(token)
            });
            let stale: Vec<_> = stale.collect();
            drop(as_user);
            if uid.is_some() {
                crate::sys::cgroup::sweep(&stale);
            }
        }
    }

    fn run(mut self) {
        log(format_args!(
            "gpuyard {} serves {} as pid {}",
            env!("CARGO_PKG_VERSION"),
            self.home.state.display(),
            std::process::id()
        ));
        self.sweep_attempts();
        self.load_faults();
        self.load_drained();
        self.load_maintenance();
        self.forget_old_allocations();
        if self.home.is_service {
            self.configure_users()
        } else {
            self.recall_usage()
        }
        self.home_problem.iter().chain(&self.users.problem).for_each(log);
        self.audit(None, "start", concat!("gpuyard ", env!("CARGO_PKG_VERSION")), None);
        self.chores.prune_soon();
        self.load_notices();
        self.find_unpacked_logs();
        let remembered = crate::helpers::driver::load_library_path(&self.home.library_path());
        if !self.home.is_service && !remembered.is_empty() {
            self.sensor.offer_library_path(remembered.if_it_has_the_driver());
        }
        self.sensor.want();
        self.serve();
        self.hand_over_notices();
        _ = self.store.save_clock();
        if self.stopping != Some(Stop::Signalled) {
            _ = fs::remove_file(self.home.wanted_mark());
            if let Some(watchdog) = self.watchdog.take() {
                watchdog.dismiss();
            }
        }
        self.sensor.dismiss();
        self.seat.leave(&self.home);
        log("stopped; running jobs carry on");
    }
}
