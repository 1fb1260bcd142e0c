//! Being this home's one daemon on this host: the lock, the socket, signals, the watchdog, and when to tick and stop.

use std::fs::{self, File, OpenOptions, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

use gpuyard_core::process::ProcessId;
use gpuyard_probe::process::ProcessIdExt;
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use rustix::fs::FlockOperation;
use rustix::process::WaitOptions;

use super::poller::{Poller, Source};
use crate::client::Client;
use crate::client::launch::{self, StartReason};
use crate::formats::home::Home;
use crate::helpers::watchdog::Watchdog;
use crate::sys::error::{Doing, Error, Result};

/// How long the daemon that is being replaced gets to let go.
const HANDOVER_WITHIN: Duration = Duration::from_secs(10);
/// For what gives no event: outside use of the GPUs, free RAM, a job whose shim is gone.
const TICK: Duration = Duration::from_secs(1);
pub const IDLE_TICK: Duration = Duration::from_secs(10);

pub struct InstanceLock(File);

pub struct Instance {
    lock: InstanceLock,
    listener: UnixListener,
    signals: SignalFd,
    /// A command started it, and not a person or systemd.
    is_detached: bool,
    /// The process with which its Slurm allocation ends.
    keeper: Option<ProcessId>,
    /// While there are jobs.
    watchdog: Option<Watchdog>,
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

impl InstanceLock {
    pub fn take(home: &Home, reason: StartReason) -> Result<Self> {
        let mut taken = Self::try_take(home);
        if reason == StartReason::Outgrown && taken.is_err() {
            Client::at(home.clone(), |_| ()).ask_to_stop()?;
            // Waiting clients start a daemon as soon as this one's predecessor is gone, so it has to be quicker.
            let asked = Instant::now();
            while matches!(taken, Err(Error::AlreadyRunning(_))) && asked.elapsed() < HANDOVER_WITHIN {
                std::thread::sleep(Duration::from_micros(200));
                taken = Self::try_take(home);
            }
        }
        let taken = taken?;
        if reason != StartReason::Killed {
            _ = File::create(home.wanted_mark());
        } else if !home.wanted_mark().exists() {
            // `daemon stop` has come in between.
            return Err(Error::AlreadyRunning(home.root.clone()));
        }
        Ok(taken)
    }

    fn try_take(home: &Home) -> Result<Self> {
        let path = home.lock();
        let file = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(false)
            .open(&path)
            .doing_to("open", &path)?;
        match rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            Err(rustix::io::Errno::AGAIN | rustix::io::Errno::ACCESS) => {
                Err(Error::AlreadyRunning(home.root.clone()))
            }
            locked => locked.doing_to("lock", &path).map(|()| Self(file)).map_err(needs_a_local_disk),
        }
    }

    fn is_held(&self, home: &Home) -> bool {
        match (fs::metadata(home.lock()), self.0.metadata()) {
            (Ok(named), Ok(held)) => named.ino() == held.ino(),
            (Err(error), _) => error.kind() != std::io::ErrorKind::NotFound,
            (Ok(_), Err(_)) => true,
        }
    }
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

impl Instance {
    pub fn new(
        home: &Home,
        lock: InstanceLock,
        signals: SignalFd,
        is_detached: bool,
        poller: &Poller,
    ) -> Result<Self> {
        poller.watch(&signals, Source::Signals)?;
        if home.is_service {
            home.heartbeat();
        }
        Ok(Self {
            lock,
            listener: listen(home, poller)?,
            signals,
            is_detached,
            keeper: launch::keeper(),
            watchdog: None,
            next_tick: Instant::now(),
            stopping: None,
        })
    }

    pub fn listener(&self) -> &UnixListener {
        &self.listener
    }

    /// Whether a client may put a daemon of its own in this one's place.
    pub fn is_replaceable(&self) -> bool {
        self.is_detached && self.keeper.is_none()
    }

    pub fn is_in_allocation(&self) -> bool {
        self.keeper.is_some()
    }

    /// Slurm may lose track of a detached process, so the daemon ends itself with its step.
    pub fn has_lost_allocation(&self) -> bool {
        self.keeper.is_some_and(|keeper| !keeper.is_alive())
    }

    pub fn stop(&mut self) {
        self.stopping = Some(Stop::Deliberate);
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.is_some()
    }

    /// Returns whether the config is to be read again.
    pub fn take_signals(&mut self) -> bool {
        let mut is_reload_wanted = false;
        while let Ok(Some(signal)) = self.signals.read_signal() {
            match Signal::try_from(signal.ssi_signo as i32) {
                // To one that a person or systemd runs, a signal is the way to say `daemon stop`.
                Ok(Signal::SIGTERM | Signal::SIGINT) => {
                    self.stopping.get_or_insert(if self.is_detached {
                        Stop::Signalled
                    } else {
                        Stop::Deliberate
                    });
                }
                Ok(Signal::SIGHUP) => is_reload_wanted = true,
                _ => while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {},
            }
        }
        is_reload_wanted
    }

    /// Returns whether a tick is due, and counts it as made.
    pub fn take_tick(&mut self) -> bool {
        let is_due = Instant::now() >= self.next_tick;
        if is_due {
            self.next_tick = Instant::now() + IDLE_TICK;
        }
        is_due
    }

    pub fn tick_now(&mut self) {
        self.next_tick = Instant::now();
    }

    pub fn next_tick(&mut self, is_idle: bool) -> Instant {
        if !is_idle || self.keeper.is_some() {
            self.next_tick = self.next_tick.min(Instant::now() + TICK);
        }
        self.next_tick
    }

    /// At each tick. Somebody may have deleted the socket, or the whole folder.
    pub fn keep_in_place(&mut self, home: &Home, poller: &Poller) {
        if !self.lock.is_held(home) {
            tracing::warn!("the daemon's folder has been deleted, so it stops");
            return self.stop();
        }
        if !home.socket().exists() {
            match listen(home, poller) {
                Ok(listener) => self.listener = listener,
                Err(error) => tracing::error!("{error}"),
            }
        }
        if home.is_service && !self.is_stopping() {
            home.heartbeat();
        }
    }

    pub fn keep_watchdog(&mut self, is_needed: bool, ticked: bool) {
        if let Some(watchdog) =
            self.watchdog.take_if(|watchdog| ticked && !(is_needed && watchdog.is_alive()))
        {
            watchdog.dismiss();
        }
        if is_needed && self.watchdog.is_none() && !self.is_stopping() {
            self.watchdog = Watchdog::start(self.keeper);
        }
    }

    pub fn leave(&mut self, home: &Home) {
        if self.stopping != Some(Stop::Signalled) {
            _ = fs::remove_file(home.wanted_mark());
            if let Some(watchdog) = self.watchdog.take() {
                watchdog.dismiss();
            }
        }
        if self.lock.is_held(home) {
            let inode = |path| fs::metadata(path).ok().map(|socket| socket.ino());
            if inode(home.socket_alias()) == inode(home.socket()) {
                _ = fs::remove_file(home.socket_alias());
            }
            _ = fs::remove_file(home.socket());
        }
    }
}
