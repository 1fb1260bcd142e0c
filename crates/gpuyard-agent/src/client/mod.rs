//! Talking to the daemon, and starting it when none runs.

mod connection;
pub(crate) mod launch;
mod requests;

use std::time::{Duration, Instant};

use gpuyard_api::connection::Connection;
use gpuyard_api::metrics::RunningJobs;
use gpuyard_api::protocol::{Reply, Request};
use gpuyard_api::view::StatusView;
use gpuyard_core::process::ProcessId;
use gpuyard_probe::host;
use gpuyard_probe::process::ProcessIdExt;
use gpuyard_probe::slurm::Allocation;

pub(crate) use self::connection::unexpected;
pub use self::requests::{Awaited, Batch, Events};
use crate::client::launch::StartReason;
use crate::formats::home::Home;
use crate::sys::error::{Error, Result};
use crate::sys::os;

/// How long a daemon may take to start, or to answer a request that waits for nothing.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long a new command waits for a system service that is being restarted.
const SERVICE_PATIENCE: Duration = Duration::from_secs(5);
const RUNNING_JOBS_LAST: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// What came of waiting for a reply.
enum Heard {
    Reply(Reply),
    Nothing,
    HungUp,
}

pub struct Client {
    pub home: Home,
    pub(crate) connection: Option<Connection>,
    /// Shows a notice to the user.
    notify: fn(&str),
    shown: Vec<String>,
    /// A `Wait` or a `RunningJobs` is outstanding on the connection.
    waiting: bool,
    running_jobs_asked: Instant,
    has_connected: bool,
    /// When the daemon last had no room for this client, and how often it has had none.
    turned_away: Option<(Instant, u32)>,
}

/// Asks a running daemon to make space, and doesn't wait for that.
pub(crate) fn report_lack_of_space(home: &Home) {
    if let Ok(Some(mut connection)) = connection::open(home) {
        _ = connection.send(&Request::LackOfSpace, false);
    }
}

impl Client {
    pub fn new(notify: fn(&str)) -> Result<Self> {
        Ok(Self::at(Home::locate()?, notify))
    }

    pub fn at(home: Home, notify: fn(&str)) -> Self {
        Self {
            home,
            connection: None,
            notify,
            shown: Vec::new(),
            waiting: false,
            running_jobs_asked: Instant::now(),
            has_connected: false,
            turned_away: None,
        }
    }

    /// Shows each notice once, however many requests bring it.
    pub(crate) fn notice(&mut self, text: String) {
        if !self.shown.contains(&text) {
            (self.notify)(&text);
            self.shown.push(text);
        }
    }

    pub(crate) fn connect(&mut self) -> Result<&mut Connection> {
        let started = Instant::now();
        let mut pause = Duration::ZERO;
        loop {
            if let Some(connection) =
                self.connection.take().map_or_else(|| connection::open(&self.home), |open| Ok(Some(open)))?
            {
                self.has_connected = true;
                return Ok(self.connection.insert(connection));
            }
            if self.home.is_service
                && started.elapsed() > if self.has_connected { PATIENCE } else { SERVICE_PATIENCE }
            {
                return Err(Error::Daemon(format!(
                    "the system service in {} isn't running, though its jobs carry on; try again, or have an admin start it",
                    self.home.root.display()
                )));
            }
            if started.elapsed() > PATIENCE {
                return Err(self.silent());
            }
            std::thread::sleep(pause);
            pause = (pause * 2 + Duration::from_millis(1)).min(RETRY_PAUSE * 5);
            if !self.home.is_service && !launch::is_running(&self.home) {
                self.start_daemon()?;
            }
        }
    }

    fn start_daemon(&mut self) -> Result<()> {
        let earlier_name = self.home.possible_earlier_name();
        launch::start(&self.home, Allocation::keeper(), StartReason::Needed)?;
        if let Some(name) = earlier_name {
            self.notice(format!(
                "this host has a new queue; if it was called otherwise before, GPUYARD_HOST={name} reaches the one that it had"
            ));
        }
        if Home::service().is_ok_and(|service| service.last_alive().is_some()) {
            self.notice("the system service has stopped, so this is a daemon of your own; once it is back, GPUYARD_OWN=1 reaches this one".to_owned());
        }
        if let Some(danger) = host::lifespan(&host::user_name(rustix::process::geteuid().as_raw())) {
            self.notice(danger.to_string());
        }
        Ok(())
    }

    /// Hangs up on a daemon that has no room, and pauses for longer each time.
    pub(crate) fn wait_for_room(&mut self, reason: String) {
        self.connection = None;
        self.notice(reason);
        let times = self.turned_away.map_or(0, |(_, times)| times + 1);
        // Clients that were turned away together must not all come back together.
        let pause = RETRY_PAUSE * (2 << times.min(6));
        std::thread::sleep(pause + pause * (os::random() % 100) as u32 / 100);
        self.turned_away = Some((Instant::now(), times));
    }

    fn silent(&self) -> Error {
        if self.home.is_service {
            return Error::Daemon(format!(
                "the system service has not answered for {}s; an admin can restart it, which loses no job",
                PATIENCE.as_secs()
            ));
        }
        let log = self.home.daemon_log();
        Error::Daemon(format!(
            "the daemon has not answered for {}s; see {}, or kill it, which loses no job, and then check `gpuyard ps`",
            PATIENCE.as_secs(),
            log.display()
        ))
    }

    fn listen(&mut self, timeout: Option<Duration>) -> Result<Heard> {
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        while let Some(connection) = &mut self.connection {
            match connection.next_reply()? {
                Some(Reply::Notice(text)) => self.notice(text),
                Some(Reply::Busy(reason)) => self.wait_for_room(reason),
                Some(reply) => return Ok(Heard::Reply(reply)),
                None => {
                    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
                    match os::readable([Some(connection.socket())], left) {
                        [true] if !connection.fill() => self.connection = None,
                        [false] if left.is_some_and(|left| left.is_zero()) => return Ok(Heard::Nothing),
                        _ => {}
                    }
                }
            }
        }
        Ok(Heard::HungUp)
    }

    /// Sends a request, again and to a new daemon if need be, until it is answered.
    pub(crate) fn call(&mut self, request: &Request) -> Result<Reply> {
        self.call_as(request, false)
    }

    /// `again` says that another process may have sent it before.
    fn call_as(&mut self, request: &Request, mut again: bool) -> Result<Reply> {
        let timeout = (!matches!(
            request,
            Request::Watch(_)
                | Request::WatchAny(_)
                | Request::WatchGroup(_)
                | Request::WatchAll { .. }
                | Request::Cancel(_)
                | Request::CancelGroup(_)
                | Request::CancelBecause { .. }
                | Request::Move { .. }
                | Request::Drain { .. }
                | Request::Rebalance
        ))
        .then_some(PATIENCE);
        let mut started = Instant::now();

        while timeout.is_none_or(|timeout| started.elapsed() < timeout) {
            self.connect()?.send(request, again)?;
            if let Heard::Reply(reply) = self.listen(timeout)? {
                return Ok(reply);
            }
            again = true;
            started = self.turned_away.map_or(started, |(when, _)| when.max(started));
            std::thread::sleep(RETRY_PAUSE);
        }
        Err(self.silent())
    }

    /// Brings `known` up to date without starting a daemon. If the daemon is slow, it stays as it is for a few seconds.
    pub(crate) fn refresh_running_jobs(&mut self, known: &mut Option<RunningJobs>, patience: Duration) {
        if self.connection.is_none() {
            self.connection = connection::open(&self.home).ok().flatten();
            self.waiting = false;
        }
        let was_waiting = std::mem::replace(&mut self.waiting, true);
        if !was_waiting {
            if let Some(daemon) = &mut self.connection {
                _ = daemon.send(&Request::RunningJobs, false);
            }
            self.running_jobs_asked = Instant::now();
        }
        match self.listen(Some(if was_waiting { Duration::ZERO } else { patience })) {
            Ok(Heard::Nothing) => {
                _ = known.take_if(|_| self.running_jobs_asked.elapsed() > RUNNING_JOBS_LAST)
            }
            Ok(Heard::Reply(Reply::RunningJobs(running))) => {
                *known = Some(*running);
                self.waiting = false;
            }
            _ => {
                *known = None;
                self.connection = None;
            }
        }
    }

    /// Never starts a daemon. `None` if none runs.
    fn ask_running_daemon(&mut self, request: &Request) -> Result<Option<StatusView>> {
        let started = Instant::now();
        loop {
            self.connection = connection::open(&self.home)?;
            let pid = self.connection.as_ref().and_then(|connection| connection.pid);
            if let Some(connection) = &mut self.connection {
                connection.send(request, false)?;
            }
            match self.listen(Some(PATIENCE))? {
                Heard::Reply(Reply::Status(status)) => {
                    return Ok(Some(StatusView { pid: pid.unwrap_or(status.pid), ..status }));
                }
                Heard::Reply(_) => return Err(unexpected()),
                Heard::HungUp if self.home.is_service || !launch::is_running(&self.home) => {
                    return Ok(None);
                }
                // It is starting or stopping.
                Heard::HungUp if started.elapsed() < PATIENCE => std::thread::sleep(RETRY_PAUSE),
                Heard::HungUp | Heard::Nothing => return Err(self.silent()),
            }
        }
    }

    /// Has the daemon stop, and doesn't wait until it has.
    pub(crate) fn ask_to_stop(&mut self) -> Result<()> {
        self.ask_running_daemon(&Request::Stop).map(drop)
    }

    pub fn status(&mut self) -> Result<Option<StatusView>> {
        self.ask_running_daemon(&Request::Status)
    }

    /// Returns once the daemon is gone, with its last status.
    pub fn stop(&mut self) -> Result<Option<StatusView>> {
        // First, so that a daemon that has just been killed isn't started again either.
        _ = std::fs::remove_file(self.home.wanted_mark());
        let Some(status) = self.ask_running_daemon(&Request::Stop)? else { return Ok(None) };
        let daemon = self.connection.as_ref().and_then(|connection| ProcessId::of(connection.pid?));
        if let Heard::Nothing = self.listen(Some(PATIENCE))? {
            return Err(self.silent());
        }
        let deadline = Instant::now() + PATIENCE;
        while daemon.is_some_and(|daemon| daemon.is_alive()) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(Some(status))
    }
}
