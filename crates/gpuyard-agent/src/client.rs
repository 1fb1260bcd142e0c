//! Talking to the daemon, and starting it when none runs.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::time::{Duration, Instant};

use gpuyard_core::job::JobId;
use gpuyard_core::request;
use gpuyard_core::units::{Bytes, Millis};
use gpuyard_probe::host;
use gpuyard_probe::process::ProcessId;

use crate::error::{Doing, Error, Result};
use crate::home::Home;
use crate::invocation::{self, Command, Context};
use crate::lines::{self, Inbox};
use crate::monitor::Roster;
use crate::os;
use crate::protocol::{
    Change, Envelope, LARGEST_REQUEST, Mode, Options, Point, Reply, Request, Submission, VERSION, Wish,
};
use crate::role::Role;
use crate::view::{AuditView, GpuView, JobView, Look, MoveView, Omitted, PlanView, StatusView, UsageView};

/// How long a daemon may take to start, or to answer a request that waits for nothing.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long a new command waits for a system service that is being restarted.
const SERVICE_PATIENCE: Duration = Duration::from_secs(5);
const ROSTER_LASTS: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(10);

pub(crate) struct Connection {
    stream: UnixStream,
    inbox: Inbox,
    /// The daemon's pid as this process numbers it; `None` across pid namespaces.
    pid: Option<u32>,
}

impl Connection {
    /// `None` if no daemon listens.
    fn open(home: &Home) -> Result<Option<Self>> {
        let stream = match home.with_socket(|path| UnixStream::connect(path)) {
            Err(error)
                if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) =>
            {
                return Ok(None);
            }
            stream => stream.doing_to("connect to", &home.socket())?,
        };
        let peer = os::peer(&stream).doing("identify the daemon")?;
        if home.is_service && peer.uid != 0 {
            let (socket, owner) = (home.socket(), host::user_name(peer.uid));
            return Err(Error::Daemon(format!(
                "{} is served by {owner} and not by root, so nothing is sent to it; tell your admin",
                socket.display()
            )));
        }
        if !home.is_service && peer.uid != rustix::process::geteuid().as_raw() {
            let (folder, owner) = (home.root.display(), host::user_name(peer.uid));
            return Err(Error::Daemon(format!(
                "the daemon in {folder} is {owner}'s; set GPUYARD_HOME to a folder of your own"
            )));
        }
        stream.set_write_timeout(Some(PATIENCE)).doing("set up the connection")?;
        Ok(Some(Self { stream, inbox: Inbox::default(), pid: peer.pid }))
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }

    /// A failure to write shows when reading, after any refusal that the daemon sent before it hung up.
    pub fn send(&self, request: &Request, again: bool) -> Result<()> {
        let line = lines::encode(&Envelope { version: VERSION, again, request });
        if line.len() as u64 > LARGEST_REQUEST.0 {
            let size = Bytes(line.len() as u64);
            return Err(Error::Refused(format!(
                "the commands and environment take {size}, and the limit is {LARGEST_REQUEST}"
            )));
        }
        _ = io::Write::write_all(&mut &self.stream, &line);
        Ok(())
    }

    /// Reads once. Returns whether the daemon is still there.
    pub fn fill(&mut self) -> bool {
        self.inbox.fill(&self.stream)
    }

    pub fn next_reply(&mut self) -> Result<Option<Reply>> {
        match self.inbox.next().transpose().map_err(|_| unexpected())? {
            Some(Reply::Refused(reason)) => Err(Error::Refused(reason)),
            reply => Ok(reply),
        }
    }
}

pub(crate) fn unexpected() -> Error {
    Error::Daemon(
        "the daemon is of another version; `gpuyard daemon stop` replaces it, and leaves jobs running"
            .to_owned(),
    )
}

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
    /// A `Wait` or a `Roster` is outstanding on the connection.
    waiting: bool,
    roster_asked: Instant,
    has_connected: bool,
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
            roster_asked: Instant::now(),
            has_connected: false,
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
                self.connection.take().map_or_else(|| Connection::open(&self.home), |open| Ok(Some(open)))?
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
            if !self.home.is_service && !crate::daemon::is_running(&self.home) {
                self.start_daemon()?;
            }
        }
    }

    /// Returns once the new daemon listens, or has found that another one got there first.
    fn start_daemon(&mut self) -> Result<()> {
        let mut command = Role::Daemon.command();
        command.current_dir("/").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        // The rest of the environment stays, since it may say where the driver is. None of it reaches a job.
        command.env_remove("CUDA_VISIBLE_DEVICES").env_remove(crate::attempt::MARKER);
        let keeper =
            gpuyard_probe::slurm::Allocation::keeper().and_then(|keeper| serde_json::to_string(&keeper).ok());
        command.env_remove(crate::daemon::KEEPER).envs(keeper.map(|keeper| (crate::daemon::KEEPER, keeper)));
        if self.home.is_private {
            command.env("GPUYARD_HOME", &self.home.root);
        }
        if let Some(folders) = std::env::var_os("LD_LIBRARY_PATH") {
            let absolute =
                std::env::split_paths(&folders).filter_map(|folder| std::path::absolute(folder).ok());
            command.envs(std::env::join_paths(absolute).map(|folders| ("LD_LIBRARY_PATH", folders)));
        }
        os::detach(&mut command);
        let mut middle = command.spawn().doing("start the daemon")?;
        let mut complaint = String::new();
        if let Some(mut stderr) = middle.stderr.take() {
            _ = stderr.read_to_string(&mut complaint);
        }
        _ = middle.wait();
        if let Some((_, complaint)) = complaint.split_once(crate::daemon::COMPLAINT) {
            return Err(Error::Daemon(format!("the daemon can't start: {}", complaint.trim())));
        }
        if Home::service().is_ok_and(|service| service.last_alive().is_some()) {
            self.notice("the system service has stopped, so this is a daemon of your own; once it is back, GPUYARD_OWN=1 reaches this one".to_owned());
        }
        if let Some(danger) = host::lifespan(&host::user_name(rustix::process::geteuid().as_raw())) {
            self.notice(danger.to_string());
        }
        Ok(())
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
        let timeout = (!matches!(
            request,
            Request::Watch(_)
                | Request::Cancel(_)
                | Request::Move { .. }
                | Request::Drain { .. }
                | Request::Rebalance
        ))
        .then_some(PATIENCE);
        let started = Instant::now();
        let mut again = false;
        while timeout.is_none_or(|timeout| started.elapsed() < timeout) {
            self.connect()?.send(request, again)?;
            if let Heard::Reply(reply) = self.listen(timeout)? {
                return Ok(reply);
            }
            again = true;
            std::thread::sleep(RETRY_PAUSE);
        }
        Err(self.silent())
    }

    pub(crate) fn submit_as(
        &mut self,
        request: request::Request,
        options: Options,
        command: Command,
        mode: Mode,
        more: Vec<Point>,
    ) -> Result<JobId> {
        let options = Options { parent: std::env::var(crate::attempt::MARKER).ok(), ..options };
        let submission = Submission { token: os::random() as i64, request, options, command, mode, more };
        match self.call(&Request::Submit(Box::new(submission)))? {
            Reply::Submitted(id) => Ok(id),
            _ => Err(unexpected()),
        }
    }

    /// Returns the ids of the job and of `more`, once all are on disk.
    pub fn submit(
        &mut self,
        request: request::Request,
        options: Options,
        command: Command,
        more: Vec<Point>,
    ) -> Result<Vec<JobId>> {
        let further = more.len() as u64;
        let last = self.submit_as(request, options, command, Mode::Detached(Context::capture()), more)?;
        Ok((last.0.saturating_sub(further)..=last.0).map(JobId).collect())
    }

    /// Books GPUs for a process that runs already.
    pub fn adopt(&mut self, pid: u32, request: request::Request, options: Options) -> Result<JobId> {
        let found = ProcessId::of(pid).filter(ProcessId::is_alive).zip(Command::of_process(pid));
        let (process, command) = found.ok_or_else(|| {
            Error::Refused(format!("there is no process {pid}; `gpuyard gpus` lists those on the GPUs"))
        })?;
        let mode = Mode::Adopted(process, Context::for_notifications(&options));
        self.submit_as(request, options, command, mode, Vec::new())
    }

    /// Has the service put this process in an attempt's cgroup. Returns false if the attempt is off.
    pub(crate) fn enter(&mut self, job: JobId, token: &str) -> Result<bool> {
        Ok(!self.ids(&Request::Enter { job, token: token.to_owned() })?.is_empty())
    }

    fn ids(&mut self, request: &Request) -> Result<Vec<JobId>> {
        match self.call(request)? {
            Reply::Ids(ids) => Ok(ids),
            _ => Err(unexpected()),
        }
    }

    /// With `all`, those that have ended too. A group that has never had a job is an error.
    pub fn members(&mut self, group: &str, all: bool) -> Result<Vec<JobId>> {
        self.ids(&Request::Members { group: group.to_owned(), all })
    }

    /// Returns those that it changed.
    pub fn amend(&mut self, jobs: Vec<JobId>, change: Change, strict: bool) -> Result<Vec<JobId>> {
        self.ids(&Request::Amend { jobs, change, strict })
    }

    fn jobs(&mut self, request: &Request) -> Result<(Vec<JobView>, bool)> {
        match self.call(request)? {
            Reply::Jobs { jobs, more } => Ok((jobs, more)),
            _ => Err(unexpected()),
        }
    }

    pub fn list(&mut self, all: bool, group: Option<&str>) -> Result<Vec<JobView>> {
        let mut jobs: Vec<JobView> = Vec::new();
        loop {
            let (page, more) = self.jobs(&Request::List {
                all,
                after: jobs.last().map_or(JobId(0), |job| job.id),
                group: group.map(str::to_owned),
            })?;
            jobs.extend(page);
            if !more {
                return Ok(jobs);
            }
        }
    }

    pub fn overview(&mut self) -> Result<(Vec<JobView>, Vec<Omitted>)> {
        match self.call(&Request::Overview)? {
            Reply::Overview { jobs, omitted } => Ok((jobs, omitted)),
            _ => Err(unexpected()),
        }
    }

    pub fn usage(&mut self, since: Millis, until: Millis) -> Result<Vec<UsageView>> {
        match self.call(&Request::Usage { since, until })? {
            Reply::Usage(users) => Ok(users),
            _ => Err(unexpected()),
        }
    }

    pub fn audit(&mut self, since: Millis) -> Result<Vec<AuditView>> {
        let mut entries: Vec<AuditView> = Vec::new();
        loop {
            match self.call(&Request::Audit { since, after: entries.last().map_or(0, |last| last.id) })? {
                Reply::Audit(page) if page.is_empty() => return Ok(entries),
                Reply::Audit(page) => entries.extend(page),
                _ => return Err(unexpected()),
            }
        }
    }

    /// Has the server empty within a time, or open again. Returns the jobs that may then still run.
    pub fn close(&mut self, within: Option<Millis>) -> Result<Vec<JobId>> {
        self.ids(&Request::Close(within))
    }

    pub fn show(&mut self, id: JobId) -> Result<JobView> {
        self.jobs(&Request::Show(id))?.0.pop().ok_or_else(unexpected)
    }

    /// Returns once all have ended, with the first of those that did not succeed, and whether there are more.
    /// Meanwhile `progress` is told how many are left.
    pub fn wait(&mut self, ids: Vec<JobId>, mut progress: impl FnMut(usize)) -> Result<(Vec<JobView>, bool)> {
        let request = Request::Watch(ids);
        let mut heard = Heard::HungUp;
        loop {
            heard = match heard {
                Heard::Reply(Reply::Jobs { jobs, more }) => return Ok((jobs, more)),
                Heard::Reply(Reply::Left(count)) => {
                    progress(count);
                    self.listen(None)?
                }
                Heard::Reply(_) => return Err(unexpected()),
                Heard::HungUp | Heard::Nothing => Heard::Reply(self.call(&request)?),
            };
        }
    }

    /// Waits up to `timeout`, and returns whether the job has ended. Until it has, make no other request.
    pub fn has_ended(&mut self, id: JobId, timeout: Duration) -> Result<bool> {
        if !self.waiting {
            self.connect()?.send(&Request::Wait(vec![id]), false)?;
        }
        let heard = self.listen(Some(timeout))?;
        self.waiting = matches!(heard, Heard::Nothing);
        Ok(matches!(heard, Heard::Reply(_)))
    }

    /// Returns once every process of these jobs is gone.
    pub fn cancel(&mut self, ids: Vec<JobId>) -> Result<()> {
        self.jobs(&Request::Cancel(ids)).map(drop)
    }

    fn moves(&mut self, request: &Request) -> Result<Vec<MoveView>> {
        match self.call(request)? {
            Reply::Moves(moves) => Ok(moves),
            _ => Err(unexpected()),
        }
    }

    /// Returns once that is verified or has failed. `None` if no move was needed, which a notice explains.
    pub fn wish(&mut self, job: JobId, wish: Wish) -> Result<Option<MoveView>> {
        Ok(self.moves(&Request::Move { job, wish, ticket: os::random() })?.pop())
    }

    /// Returns the moves that were made meanwhile.
    pub fn drain(&mut self, gpus: Vec<u32>, undo: bool) -> Result<Vec<MoveView>> {
        self.moves(&Request::Drain { gpus, undo })
    }

    pub fn rebalance(&mut self) -> Result<Vec<MoveView>> {
        self.moves(&Request::Rebalance)
    }

    pub fn plan(&mut self) -> Result<Vec<PlanView>> {
        match self.call(&Request::Plan)? {
            Reply::Plans(plans) => Ok(plans),
            _ => Err(unexpected()),
        }
    }

    pub fn gpus(&mut self) -> Result<Vec<GpuView>> {
        match self.call(&Request::Gpus(invocation::viewpoint()))? {
            Reply::Gpus(gpus) => Ok(gpus),
            _ => Err(unexpected()),
        }
    }

    pub fn look(&mut self) -> Result<Look> {
        match self.call(&Request::Look)? {
            Reply::Look(look) => Ok(*look),
            _ => Err(unexpected()),
        }
    }

    /// Brings `known` up to date without starting a daemon. If the daemon is slow, it stays as it is for a few seconds.
    pub(crate) fn refresh_roster(&mut self, known: &mut Option<Roster>, patience: Duration) {
        if self.connection.is_none() {
            (self.connection, self.waiting) = (Connection::open(&self.home).ok().flatten(), false);
        }
        let was_waiting = std::mem::replace(&mut self.waiting, true);
        self.connection
            .iter()
            .filter(|_| !was_waiting)
            .for_each(|daemon| _ = daemon.send(&Request::Roster, false));
        if !was_waiting {
            self.roster_asked = Instant::now();
        }
        match self.listen(Some(if was_waiting { Duration::ZERO } else { patience })) {
            Ok(Heard::Nothing) => _ = known.take_if(|_| self.roster_asked.elapsed() > ROSTER_LASTS),
            Ok(Heard::Reply(Reply::Roster(roster))) => (*known, self.waiting) = (Some(*roster), false),
            _ => (*known, self.connection) = (None, None),
        }
    }

    /// Never starts a daemon. `None` if none runs.
    fn ask_running_daemon(&mut self, request: &Request) -> Result<Option<StatusView>> {
        let started = Instant::now();
        loop {
            self.connection = Connection::open(&self.home)?;
            let pid = self.connection.as_ref().and_then(|connection| connection.pid);
            self.connection.iter().try_for_each(|connection| connection.send(request, false))?;
            match self.listen(Some(PATIENCE))? {
                Heard::Reply(Reply::Status(status)) => {
                    return Ok(Some(StatusView { pid: pid.unwrap_or(status.pid), ..status }));
                }
                Heard::Reply(_) => return Err(unexpected()),
                Heard::HungUp if self.home.is_service || !crate::daemon::is_running(&self.home) => {
                    return Ok(None);
                }
                // It is starting or stopping.
                Heard::HungUp if started.elapsed() < PATIENCE => std::thread::sleep(RETRY_PAUSE),
                Heard::HungUp | Heard::Nothing => return Err(self.silent()),
            }
        }
    }

    pub fn status(&mut self) -> Result<Option<StatusView>> {
        self.ask_running_daemon(&Request::Status)
    }

    /// Returns once the daemon is gone, with its last status.
    pub fn stop(&mut self) -> Result<Option<StatusView>> {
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
