//! What each request tells the engine, and what it then waits for.

use std::rc::Rc;
use std::time::Duration;

use gpuyard_api::protocol::{Reply, Request, Submission};
use gpuyard_core::engine::{Command, Event, NewReservation, RequestId};
use gpuyard_core::group::GroupName;
use gpuyard_core::job::{Change, JobId, JobState, Update};
use gpuyard_core::policy::amendment::{self, Selection};
use gpuyard_core::rejection::{ErrorCode, Rejection};

use super::connections::Client;
use super::follower::Follower;
use super::pending::{Pending, Query};
use super::waits::{Goal, Scope, Wait};
use crate::daemon::attempts::Attempts;
use crate::daemon::intake::{
    check_limits, check_reason, check_reservation, check_update, has_outgrown_daemon, precedent,
    relative_viewpoint,
};
use crate::daemon::shared::Shared;
use crate::sys::clock;

/// How long `gpus` waits for a new reading when there is an old one to show, and when there is none.
const READING_PATIENCE: Duration = Duration::from_secs(2);
const FIRST_READING_PATIENCE: Duration = Duration::from_secs(8);
/// After this, a job is accepted unchecked, and judged once the driver answers.
const SUBMISSION_PATIENCE: Duration = Duration::from_secs(3);
const MOST_NOTICES: usize = 20;

/// With nothing pending, the request is done with.
#[derive(Default)]
pub struct Route {
    pub event: Option<Event>,
    pub pending: Option<Pending>,
}

pub struct Router<'a> {
    pub shared: Shared<'a>,
    pub attempts: &'a Attempts,
    pub client: Client<'a>,
    pub id: RequestId,
    /// The request has been sent before.
    pub again: bool,
    /// A client may put a daemon of its own in this one's place.
    pub is_replaceable: bool,
}

fn wait_for(pending: Pending) -> Route {
    Route { event: None, pending: Some(pending) }
}

fn ask(query: Query) -> Route {
    wait_for(Pending::Query(query))
}

impl Router<'_> {
    pub fn route(&mut self, request: Request) -> Result<Route, Rejection> {
        let shared = self.shared;
        Ok(match request {
            Request::Submit(submission) => self.submit(submission)?,
            Request::Attach(id) => self.attach(id)?,
            Request::Started(job) => Route {
                event: Some(Event::AttemptStirred(job)).filter(|_| shared.engine.is_offered(job)),
                pending: None,
            },
            Request::Enter { job, token } => {
                let is_in =
                    self.attempts.admit_shim(&*shared.find(job)?, &token, self.client.connection.pid)?;
                self.reply(&Reply::Ids(if is_in { vec![job] } else { Vec::new() }))
            }
            Request::LackOfSpace => Route::default(),

            Request::Cancel(jobs) => self.cancel(jobs, None, None)?,
            Request::CancelBecause { jobs, reason } => {
                check_reason(&reason).map_err(|problem| Rejection::new(ErrorCode::Invalid, problem))?;
                self.cancel(jobs, None, Some(reason))?
            }
            Request::CancelGroup(name) => {
                let group = shared.find_group(self.client.caller(), &name)?;
                let members =
                    shared.engine.jobs().live().filter(|job| job.group_name().as_ref() == Some(&group));
                self.cancel(members.map(|job| job.id).collect(), Some(group), None)?
            }
            Request::Amend { jobs, change, strict, update } => self.amend(jobs, change, strict, update)?,
            Request::Move { job, command, ticket } => {
                self.command(Command::Move { job: shared.find(job)?, command, ticket, again: self.again })
            }
            Request::Grow { token, gpu, bytes } => self.command(Command::Grow { token, gpu, bytes }),
            Request::Drain { gpus, undo } => self.command(Command::Drain { gpus, undo }),
            Request::Close(within) => self.command(Command::Close(within)),
            Request::Reserve { ticket, beneficiary, gpus, models, from, until } => {
                check_reservation(&beneficiary, &models)
                    .map_err(|problem| Rejection::new(ErrorCode::Invalid, problem))?;
                self.command(Command::Reserve(NewReservation {
                    ticket,
                    beneficiary,
                    gpus,
                    models,
                    from,
                    until,
                }))
            }
            Request::Unreserve(id) => self.command(Command::Unreserve { id, again: self.again }),
            Request::Rebalance => self.command(Command::Rebalance),
            Request::Plan => self.command(Command::Plan),

            Request::Wait(jobs) => self.await_named(jobs, Goal::End)?,
            Request::Watch(jobs) => self.await_named(jobs, Goal::Results(Scope::Named))?,
            Request::WatchAny(jobs) => self.await_named(jobs, Goal::First)?,
            Request::WatchGroup(name) => {
                let group = shared.find_group(self.client.caller(), &name)?;
                let jobs = shared.store().members(&group, true, JobId(0), usize::MAX)?;
                wait_for(Pending::Ends(Wait::new(jobs, Goal::Results(Scope::Group(group)))))
            }
            // Its jobs are found once the turn's changes are on disk.
            Request::WatchAll { attempt, began } => {
                let parent = attempt.and_then(|token| Some(shared.engine.jobs().with_attempt(&token)?.id));
                wait_for(Pending::Ends(Wait::new(Vec::new(), Goal::Results(Scope::All { parent, began }))))
            }
            Request::Subscribe => {
                self.client.send(&Reply::Subscribed);
                wait_for(Pending::Events)
            }

            Request::Overview => ask(Query::Overview),
            Request::List { all, after, group } => ask(Query::List { all, after, group }),
            Request::Members { group, all } => ask(Query::Members { group, all }),
            Request::Show(job) => ask(Query::Show(job)),
            Request::Usage { since, until } => {
                Route { event: Some(Event::SettleBooks), ..ask(Query::Usage { since, until }) }
            }
            Request::UsageBy { by, since, until } => {
                Route { event: Some(Event::SettleBooks), ..ask(Query::UsageBy { by, since, until }) }
            }
            Request::Reservations => ask(Query::Reservations),
            Request::Limits(uid) => ask(Query::Limits(uid)),
            Request::LastEnded(most) => ask(Query::LastEnded(most)),
            Request::Audit { since, after } => {
                Route { event: Some(Event::SettleBooks), ..ask(Query::Audit { since, after }) }
            }
            Request::Gpus(viewpoint) => {
                let is_known = shared.engine.driver().inventory().is_some();
                let asked = clock::both().steady;
                let until = asked + if is_known { READING_PATIENCE } else { FIRST_READING_PATIENCE };
                wait_for(Pending::Gpus { viewpoint: relative_viewpoint(viewpoint), asked, until })
            }
            Request::TopSnapshot => ask(Query::TopSnapshot),
            Request::RunningJobs => ask(Query::RunningJobs),
            Request::Status | Request::Stop => ask(Query::Status),
        })
    }

    fn reply(&mut self, reply: &Reply) -> Route {
        self.client.send(reply);
        Route::default()
    }

    fn command(&self, command: Command) -> Route {
        let event = Event::Command { request: self.id, caller: self.client.caller().cloned(), command };
        Route { event: Some(event), pending: Some(Pending::Engine) }
    }

    fn submit(&mut self, mut submission: Box<Submission>) -> Result<Route, Rejection> {
        if self.again
            && let Some(id) =
                self.shared.store().id_with_token(submission.token, self.client.uid().unwrap_or(0))?
        {
            return Ok(self.reply(&Reply::Submitted(id)));
        }
        check_limits(&submission).map_err(|problem| Rejection::new(ErrorCode::Invalid, problem))?;
        if self.is_replaceable && has_outgrown_daemon(self.shared, &submission, self.client.connection.pid) {
            return Ok(self.reply(&Reply::Outgrown));
        }
        submission.request.viewpoint = relative_viewpoint(std::mem::take(&mut submission.request.viewpoint));
        let asked = clock::both().steady;
        Ok(wait_for(Pending::Submission { submission, asked, until: asked + SUBMISSION_PATIENCE }))
    }

    fn attach(&mut self, id: JobId) -> Result<Route, Rejection> {
        let job = self.shared.find(id)?;
        if !job.is_foreground() {
            return Err(Rejection::new(
                ErrorCode::WrongState,
                format!("job {id} was not started by `gpuyard run`"),
            ));
        }
        self.client.connection.foreground_jobs.insert(id);
        Ok(Route {
            event: Some(Event::ClientAttached(id)),
            pending: Some(Pending::Follow(Follower::new(&job))),
        })
    }

    fn await_named(&self, jobs: Vec<JobId>, goal: Goal) -> Result<Route, Rejection> {
        for job in &jobs {
            self.shared.find(*job)?;
        }
        Ok(wait_for(Pending::Ends(Wait::new(jobs, goal))))
    }

    /// A mistyped id cancels nothing.
    fn cancel(
        &mut self,
        mut jobs: Vec<JobId>,
        group: Option<GroupName>,
        reason: Option<String>,
    ) -> Result<Route, Rejection> {
        jobs.sort();
        jobs.dedup();
        let mut notices = Vec::new();
        for id in &jobs {
            let state = self.shared.find(*id)?.label();
            if state.is_final() && !self.again && notices.len() < MOST_NOTICES {
                notices.push(format!("job {id} had already ended ({state})"));
            }
        }
        for notice in notices {
            self.client.tell(notice);
        }
        let pending = Some(Pending::Ends(Wait::new(jobs.clone(), Goal::Cancel(group))));
        Ok(Route { pending, ..self.command(Command::Cancel { jobs, reason }) })
    }

    fn amend(
        &self,
        mut jobs: Vec<JobId>,
        change: Change,
        strict: bool,
        update: Option<Box<Update>>,
    ) -> Result<Route, Rejection> {
        let shared = self.shared;
        jobs.sort();
        jobs.dedup();
        let mut blocked = Vec::new();
        if let (Change::Rerun, Some(first)) = (change, jobs.first()) {
            blocked = shared.store().blocked_after(*first)?;
            blocked.extend(
                shared.engine.jobs().all().filter(|job| job.blocked_by().is_some()).map(|job| job.id),
            );
        }
        let selection = Selection { jobs: &jobs, strict, again: self.again };
        let mut chosen = amendment::choose(selection, change, blocked, |id| shared.find(id))?;
        let Some(update) = update else { return Ok(self.command(Command::Amend { jobs: chosen, change })) };
        check_update(&update).map_err(|problem| Rejection::new(ErrorCode::Invalid, problem))?;
        if change == Change::Update {
            // Of a group, those that have started are passed over if they can't take it.
            chosen.retain(|job| strict || job.label() == JobState::Queued || update.suits_a_started_job());
            let jobs = chosen.iter().map(|job| Ok((job.id, precedent(shared, job, &update)?)));
            return Ok(
                self.command(Command::Update { jobs: jobs.collect::<Result<_, Rejection>>()?, update })
            );
        }
        // The jobs that are only rerun after these keep their own requests.
        for job in
            chosen.iter_mut().filter(|job| change == Change::Rerun && jobs.binary_search(&job.id).is_ok())
        {
            let precedent = precedent(shared, job, &update)?;
            update.apply(Rc::make_mut(job), precedent);
        }
        Ok(self.command(Command::Amend { jobs: chosen, change }))
    }
}
