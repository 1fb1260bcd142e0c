//! What a request waits for, and its answer once that has come.

use std::time::Duration;

use gpuyard_api::protocol::{Reply, Submission};
use gpuyard_api::view::{PlanView, StepView};
use gpuyard_core::engine::{Answer, Engine, PlannedMoves, PlannedStep};
use gpuyard_core::job::JobId;
use gpuyard_core::policy::access::sees_everything;
use gpuyard_core::policy::admission::SLOW_DRIVER;
use gpuyard_core::rejection::{ErrorCode, Rejection};
use gpuyard_core::time::Moment;
use gpuyard_core::units::Millis;
use gpuyard_core::usage::Breakdown;
use gpuyard_core::visibility::Viewpoint;

use super::connections::Client;
use super::follower::Follower;
use super::waits::Wait;
use crate::daemon::views::Views;

/// Just after a start, the true reasons why jobs wait are a moment away.
const FIRST_REASONS_WITHIN: Duration = Duration::from_secs(1);

pub enum Pending {
    /// To be put to the engine, once the driver has answered or `until` has passed.
    Submission {
        submission: Box<Submission>,
        asked: Moment,
        until: Moment,
    },
    /// The engine has these jobs to number and commit.
    Jobs {
        count: u64,
        is_foreground: bool,
    },
    /// The engine answers it.
    Engine,
    /// It is answered from the views, after the turn's commit.
    Query(Query),
    Gpus {
        viewpoint: Viewpoint,
        asked: Moment,
        until: Moment,
    },
    Ends(Wait),
    Follow(Follower),
    Events,
}

pub enum Query {
    List { all: bool, after: JobId, group: Option<String> },
    Members { group: String, all: bool },
    Show(JobId),
    Overview,
    Usage { since: Millis, until: Millis },
    UsageBy { by: Breakdown, since: Millis, until: Millis },
    Reservations,
    Limits(Option<u32>),
    LastEnded(usize),
    Audit { since: Millis, after: u64 },
    TopSnapshot,
    RunningJobs,
    Status,
}

impl Pending {
    /// `None` while the client must wait on.
    pub fn answer(
        &mut self,
        views: &Views,
        client: &mut Client,
        ticked: bool,
    ) -> Result<Option<Reply>, Rejection> {
        match self {
            Self::Submission { .. } | Self::Jobs { .. } | Self::Engine | Self::Events => Ok(None),
            Self::Query(Query::Show(_) | Query::List { .. } | Query::Overview)
                if awaits_first_reading(views) =>
            {
                Ok(None)
            }
            Self::Query(query) => query.answer(views, client).map(Some),
            Self::Gpus { viewpoint, asked, until } => answer_gpus(views, client, viewpoint, *asked, *until),
            Self::Ends(wait) => wait.answer(views, client, ticked),
            Self::Follow(follower) => follower.update(views, client, ticked),
        }
    }
}

fn awaits_first_reading(views: &Views) -> bool {
    let engine: &Engine = views.shared.engine;
    engine.driver().inventory().is_none()
        && views.is_reading
        && engine.scheduler().has_gpu_jobs_ready()
        && engine.age() < FIRST_REASONS_WITHIN
}

impl Query {
    fn answer(&self, views: &Views, client: &Client) -> Result<Reply, Rejection> {
        let shared = views.shared;
        Ok(match self {
            Self::List { all, after, group } => {
                let group =
                    group.as_ref().map(|name| shared.find_group(client.caller(), name)).transpose()?;
                views.page(*all, *after, group.as_ref())?
            }
            Self::Members { group, all } => {
                let group = shared.find_group(client.caller(), group)?;
                Reply::Ids(shared.store().members(&group, *all, JobId(0), usize::MAX)?)
            }
            Self::Show(job) => Reply::Jobs { jobs: vec![views.job(*job)?], more: false },
            Self::Overview => views.overview()?,
            Self::Usage { since, until } => Reply::Usage(views.usage(*since, *until)?),
            Self::UsageBy { by, since, until } => Reply::UsageBy(views.usage_by(*by, *since, *until)?),
            Self::Reservations => Reply::Reservations(views.reservations()),
            Self::Limits(uid) => Reply::Limits(views.limits(client.caller(), *uid)),
            Self::LastEnded(most) => Reply::Jobs { jobs: views.last_ended(*most)?, more: false },
            Self::Audit { since, after } => {
                let only = client.uid().filter(|_| !sees_everything(shared.team(), client.caller()));
                Reply::Audit(shared.store().audit(only, *since, *after)?)
            }
            Self::TopSnapshot => Reply::TopSnapshot(Box::new(views.top_snapshot()?)),
            Self::RunningJobs => Reply::RunningJobs(Box::new(views.running_jobs())),
            Self::Status => Reply::Status(views.status()),
        })
    }
}

fn answer_gpus(
    views: &Views,
    client: &mut Client,
    viewpoint: &Viewpoint,
    asked: Moment,
    until: Moment,
) -> Result<Option<Reply>, Rejection> {
    let engine = views.shared.engine;
    let driver = engine.driver();
    let has_answered = driver.has_answered_since(asked) && !driver.has_news();
    if !has_answered && !engine.now().has_reached(until) {
        return Ok(None);
    }
    let problem = driver.fault().or(if has_answered { None } else { Some(SLOW_DRIVER) });
    let gpus = views.gpus(viewpoint, problem.is_some())?;
    match problem {
        Some(problem) if gpus.is_empty() => return Err(Rejection::new(ErrorCode::Unavailable, problem)),
        Some(problem) => client.tell(format!("these figures are old, because {problem}")),
        None => {}
    }
    Ok(Some(Reply::Gpus(gpus)))
}

/// The engine's answer in the API's terms.
pub fn reply_for(answer: Answer) -> Reply {
    let step = |PlannedStep { job, method, from, to, cost }| StepView {
        job,
        means: method,
        from,
        to,
        cost_seconds: cost,
    };
    let plan = |PlannedMoves { purpose, reason, gain, steps }| PlanView {
        purpose,
        reason,
        gain_seconds: gain,
        steps: steps.into_iter().map(step).collect(),
    };
    match answer {
        Answer::Submitted(last) => Reply::Submitted(last),
        Answer::Jobs(jobs) => Reply::Ids(jobs),
        Answer::Prospect(prospect) => Reply::Prospect(prospect),
        Answer::Reserved(id) => Reply::Reserved(id),
        Answer::Moves(moves) => Reply::Moves(moves),
        Answer::Plans(plans) => Reply::Plans(plans.into_iter().map(plan).collect()),
    }
}
