//! A method for each request that may start a daemon, with its reply unwrapped.

use std::ops::Range;
use std::time::{Duration, Instant};

use gpuyard_api::event::JobEvent;
use gpuyard_api::invocation::{Command, Context};
use gpuyard_api::protocol::{Mode, Point, Reply, Request, Submission};
use gpuyard_api::view::{
    GpuView, JobView, LimitView, Omitted, PlanView, ReservationView, TopSnapshot, UsageView,
};
use gpuyard_core::audit::AuditEntry;
use gpuyard_core::engine::Prospect;
use gpuyard_core::job::{Change, JobId, MoveCommand, MoveRecord, Options, Update};
use gpuyard_core::process::ProcessId;
use gpuyard_core::rejection::{ErrorCode, Rejection};
use gpuyard_core::request;
use gpuyard_core::reservation::Beneficiary;
use gpuyard_core::units::Millis;
use gpuyard_core::usage::{Breakdown, Use};
use gpuyard_core::visibility::Viewpoint;
use gpuyard_probe::process::ProcessIdExt;

use super::{Client, Heard, unexpected};
use crate::client::launch::{self, StartReason};
use crate::sys::error::{Error, Result};
use crate::sys::invocation::{self, context_for_notifications};
use crate::sys::os;

const MOST_REPLACEMENTS: usize = 3;
const FEWEST_PAGED: usize = 64;

/// The jobs that a wait is for.
pub enum Awaited {
    Jobs(Vec<JobId>),
    Group(String),
    /// The wait has gone on for this long already, over a link that has dropped.
    All {
        waited: Millis,
    },
}

/// What `submit` queues.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Batch {
    pub request: request::Request,
    pub options: Options,
    pub command: Command,
    pub context: Context,
    /// The rest of a sweep.
    pub more: Vec<Point>,
}

impl Batch {
    /// The oldest version of the API that has all that it uses.
    pub fn version(&self) -> u32 {
        Request::Submit(Box::new(self.clone().into_submission())).version()
    }

    fn into_submission(self) -> Submission {
        submission(self.request, self.options, self.command, Mode::Detached(self.context), self.more)
    }

    fn into_dry_run(self, wants_prospect: bool) -> Request {
        Request::Submit(Box::new(Submission {
            is_dry_run: true,
            wants_prospect,
            may_replace_daemon: false,
            ..self.into_submission()
        }))
    }
}

fn submission(
    request: request::Request,
    options: Options,
    command: Command,
    mode: Mode,
    more: Vec<Point>,
) -> Submission {
    let options = Options { parent: std::env::var(crate::formats::attempt::MARKER).ok(), ..options };
    let token = os::random() as i64;
    Submission {
        token,
        request,
        options,
        command,
        mode,
        more,
        may_replace_daemon: true,
        is_dry_run: false,
        wants_prospect: false,
    }
}

impl Client {
    pub(crate) fn submit_as(
        &mut self,
        request: request::Request,
        options: Options,
        command: Command,
        mode: Mode,
        more: Vec<Point>,
    ) -> Result<JobId> {
        self.send_submission(submission(request, options, command, mode, more), false)
    }

    fn send_submission(&mut self, submission: Submission, again: bool) -> Result<JobId> {
        let mut request = Request::Submit(Box::new(submission));
        let mut replacements = 0;
        loop {
            match (self.call_as(&request, again)?, &mut request) {
                (Reply::Submitted(id), _) => return Ok(id),
                (Reply::Outgrown, Request::Submit(submission)) if submission.may_replace_daemon => {
                    self.connection = None;
                    launch::start(&self.home, None, StartReason::Outgrown)?;
                    // Another client may have started one in between, with the same low limits.
                    replacements += 1;
                    submission.may_replace_daemon = replacements < MOST_REPLACEMENTS;
                }
                _ => return Err(unexpected()),
            }
        }
    }

    /// Returns the ids of the job and of `more`, once all are on disk. A `token` that has been used before gives the ids
    /// that it got then.
    pub fn submit(&mut self, batch: Batch, token: Option<i64>) -> Result<Vec<JobId>> {
        let further = batch.more.len() as u64;
        let mut submission = batch.into_submission();
        submission.token = token.unwrap_or(submission.token);
        let last = self.send_submission(submission, token.is_some())?;
        Ok((last.0.saturating_sub(further)..=last.0).map(JobId).collect())
    }

    /// Fails as [`Client::submit`] would, and queues nothing.
    pub fn try_submitting(&mut self, batch: Batch) -> Result<()> {
        self.ids(&batch.into_dry_run(false)).map(drop)
    }

    /// The same, and says how soon the jobs would start.
    pub fn prospect(&mut self, batch: Batch) -> Result<Prospect> {
        match self.call(&batch.into_dry_run(true))? {
            Reply::Prospect(prospect) => Ok(prospect),
            _ => Err(unexpected()),
        }
    }

    /// Books GPUs for a process that runs already.
    pub fn adopt(&mut self, pid: u32, request: request::Request, options: Options) -> Result<JobId> {
        let found = ProcessId::of(pid).filter(ProcessId::is_alive).zip(Command::of_process(pid));
        let (process, command) = found.ok_or_else(|| {
            let message = format!("there is no process {pid}; `gpuyard gpus` lists those on the GPUs");
            Error::Refused(Rejection::new(ErrorCode::NotFound, message))
        })?;
        let mode = Mode::Adopted(process, context_for_notifications(&options));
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
    pub fn amend(
        &mut self,
        jobs: Vec<JobId>,
        change: Change,
        strict: bool,
        update: Option<Update>,
    ) -> Result<Vec<JobId>> {
        self.ids(&Request::Amend { jobs, change, strict, update: update.map(Box::new) })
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

    pub fn usage_by(
        &mut self,
        by: Breakdown,
        since: Millis,
        until: Millis,
    ) -> Result<Vec<(Option<String>, Use)>> {
        match self.call(&Request::UsageBy { by, since, until })? {
            Reply::UsageBy(rows) => Ok(rows),
            _ => Err(unexpected()),
        }
    }

    pub fn limits(&mut self, uid: Option<u32>) -> Result<Vec<LimitView>> {
        match self.call(&Request::Limits(uid))? {
            Reply::Limits(limits) => Ok(limits),
            _ => Err(unexpected()),
        }
    }

    pub fn last_ended(&mut self, most: usize) -> Result<Vec<JobView>> {
        Ok(self.jobs(&Request::LastEnded(most))?.0)
    }

    /// Returns the reservation's id.
    pub fn reserve(
        &mut self,
        beneficiary: Beneficiary,
        gpus: u32,
        models: Vec<String>,
        period: Range<Millis>,
    ) -> Result<u64> {
        let Range { start: from, end: until } = period;
        match self.call(&Request::Reserve { ticket: os::random(), beneficiary, gpus, models, from, until })? {
            Reply::Reserved(id) => Ok(id),
            _ => Err(unexpected()),
        }
    }

    pub fn unreserve(&mut self, id: u64) -> Result<()> {
        self.call(&Request::Unreserve(id)).map(drop)
    }

    pub fn reservations(&mut self) -> Result<Vec<ReservationView>> {
        match self.call(&Request::Reservations)? {
            Reply::Reservations(all) => Ok(all),
            _ => Err(unexpected()),
        }
    }

    pub fn audit(&mut self, since: Millis) -> Result<Vec<AuditEntry>> {
        let mut entries: Vec<AuditEntry> = Vec::new();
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

    /// The jobs of a sweep are fetched by the page.
    pub fn show_all(&mut self, ids: &[JobId]) -> Result<Vec<JobView>> {
        let mut jobs: Vec<JobView> = Vec::new();
        while let Some(next) = ids.get(jobs.len()) {
            let rest = &ids[jobs.len()..];
            let is_in_a_row =
                rest.get(FEWEST_PAGED).is_some_and(|later| later.0 == next.0 + FEWEST_PAGED as u64);
            if is_in_a_row {
                let (page, _) = self.jobs(&Request::List {
                    all: true,
                    after: JobId(next.0.saturating_sub(1)),
                    group: None,
                })?;
                jobs.extend(
                    page.into_iter().zip(rest).take_while(|(job, id)| job.id == **id).map(|(job, _)| job),
                );
            }
            if ids.get(jobs.len()) == Some(next) {
                jobs.push(self.show(*next)?);
            }
        }
        Ok(jobs)
    }

    /// Returns once all have ended, with the first of those that did not succeed, and whether there are more.
    /// Meanwhile `progress` is told how many are left, and of how many. `None` if the `deadline` comes first.
    pub fn wait(
        &mut self,
        awaited: Awaited,
        deadline: Option<Instant>,
        progress: impl FnMut(usize, usize),
    ) -> Result<Option<(Vec<JobView>, bool)>> {
        let (request, total) = match awaited {
            Awaited::Jobs(ids) => {
                let total = ids.len();
                (Request::Watch(ids), total)
            }
            Awaited::Group(name) => (Request::WatchGroup(name), 0),
            Awaited::All { waited } => (
                Request::WatchAll {
                    attempt: std::env::var(crate::formats::attempt::MARKER).ok(),
                    began: gpuyard_probe::host::uptime() - waited,
                },
                0,
            ),
        };
        match self.watch(&request, total, deadline, progress)? {
            Some(Reply::Jobs { jobs, more }) => Ok(Some((jobs, more))),
            Some(_) => Err(unexpected()),
            None => Ok(None),
        }
    }

    /// Returns once one has ended, with all that have, in that order. `None` if the `deadline` comes first.
    pub fn wait_for_any(&mut self, ids: Vec<JobId>, deadline: Option<Instant>) -> Result<Option<Vec<JobId>>> {
        match self.watch(&Request::WatchAny(ids), 0, deadline, |_, _| ())? {
            Some(Reply::Ids(ended)) => Ok(Some(ended)),
            Some(_) => Err(unexpected()),
            None => Ok(None),
        }
    }

    /// The daemon's first word comes at once, so even a deadline that has passed lets it say that the wait is over.
    fn watch(
        &mut self,
        request: &Request,
        mut total: usize,
        deadline: Option<Instant>,
        mut progress: impl FnMut(usize, usize),
    ) -> Result<Option<Reply>> {
        let mut heard = Heard::HungUp;
        loop {
            match heard {
                Heard::Reply(Reply::Left(count)) => progress(count, total),
                Heard::Reply(Reply::Watching(count)) => total = count,
                Heard::Reply(reply) => return Ok(Some(reply)),
                Heard::Nothing => {
                    self.connection = None;
                    return Ok(None);
                }
                Heard::HungUp => {
                    heard = Heard::Reply(self.call(request)?);
                    continue;
                }
            }
            heard =
                self.listen(deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())))?;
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
    pub fn cancel(&mut self, jobs: Vec<JobId>, reason: Option<String>) -> Result<()> {
        let request = match reason {
            Some(reason) => Request::CancelBecause { jobs, reason },
            None => Request::Cancel(jobs),
        };
        self.jobs(&request).map(drop)
    }

    pub fn cancel_group(&mut self, name: &str) -> Result<()> {
        self.jobs(&Request::CancelGroup(name.to_owned())).map(drop)
    }

    fn moves(&mut self, request: &Request) -> Result<Vec<MoveRecord>> {
        match self.call(request)? {
            Reply::Moves(moves) => Ok(moves),
            _ => Err(unexpected()),
        }
    }

    /// Returns once that is verified or has failed. `None` if no move was needed, which a notice explains.
    pub fn move_job(&mut self, job: JobId, command: MoveCommand) -> Result<Option<MoveRecord>> {
        Ok(self.moves(&Request::Move { job, command, ticket: os::random() })?.pop())
    }

    /// Returns the moves that were made meanwhile.
    pub fn drain(&mut self, gpus: Vec<u32>, undo: bool) -> Result<Vec<MoveRecord>> {
        self.moves(&Request::Drain { gpus, undo })
    }

    pub fn rebalance(&mut self) -> Result<Vec<MoveRecord>> {
        self.moves(&Request::Rebalance)
    }

    pub fn plan(&mut self) -> Result<Vec<PlanView>> {
        match self.call(&Request::Plan)? {
            Reply::Plans(plans) => Ok(plans),
            _ => Err(unexpected()),
        }
    }

    /// Those that this process may use.
    pub fn gpus(&mut self) -> Result<Vec<GpuView>> {
        self.gpus_from(invocation::viewpoint())
    }

    pub fn gpus_from(&mut self, viewpoint: Viewpoint) -> Result<Vec<GpuView>> {
        match self.call(&Request::Gpus(viewpoint))? {
            Reply::Gpus(gpus) => Ok(gpus),
            _ => Err(unexpected()),
        }
    }

    pub fn top_snapshot(&mut self) -> Result<TopSnapshot> {
        match self.call(&Request::TopSnapshot)? {
            Reply::TopSnapshot(snapshot) => Ok(*snapshot),
            _ => Err(unexpected()),
        }
    }

    /// Returns once the daemon has begun to send an event for each change of a job's state.
    pub fn subscribe(mut self) -> Result<Events> {
        match self.call(&Request::Subscribe)? {
            Reply::Subscribed => Ok(Events(self)),
            _ => Err(unexpected()),
        }
    }
}

/// The events of one subscription, which ends when this is dropped.
pub struct Events(Client);

impl Events {
    /// `None` if the time has run out. It fails once the daemon has hung up, since events may then be missed.
    pub fn next_event(&mut self, timeout: Option<Duration>) -> Result<Option<JobEvent>> {
        match self.0.listen(timeout)? {
            Heard::Reply(Reply::Event(event)) => Ok(Some(event)),
            Heard::Reply(_) => Err(unexpected()),
            Heard::Nothing => Ok(None),
            Heard::HungUp => Err(Error::Daemon(
                "the daemon has hung up; subscribe again, and then list the jobs".to_owned(),
            )),
        }
    }
}
