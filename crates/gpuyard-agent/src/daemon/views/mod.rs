//! The engine's state and the store's, as clients see them. Nothing here changes either.

mod forecast;
mod gpus;
mod jobs;
mod limits;
mod overview;
mod reservations;
mod usage;

use std::cell::{Cell, OnceCell, Ref};

use gpuyard_api::metrics::{RunningJobs, Snapshot};
use gpuyard_api::protocol::Reply;
use gpuyard_api::view::{GpuView, JobView, LimitView, ReservationView, StatusView, TopSnapshot, UsageView};
use gpuyard_core::engine::{self, Problems};
use gpuyard_core::group::GroupName;
use gpuyard_core::identity::Identity;
use gpuyard_core::job::{JobId, JobState};
use gpuyard_core::rejection::Rejection;
use gpuyard_core::units::Millis;
use gpuyard_core::usage::{Breakdown, Use};
use gpuyard_core::visibility::Viewpoint;

pub use self::forecast::Forecast;
use self::overview::Overview;
use super::attempts::Attempts;
use super::sampler::{Sampler, count_queue};
use super::shared::Shared;

/// A long list is sent in pages, so that other clients are served in between and the daemon stays small.
const PAGE_JOBS: usize = 256;
const PAGE_BYTES: usize = 1 << 20;
/// `top` shows no more of the queue than this.
const MOST_QUEUED_SHOWN: usize = 100;

/// For one turn's answers.
pub struct Views<'a> {
    pub shared: Shared<'a>,
    pub attempts: &'a Attempts,
    /// The driver has been asked, or is about to be.
    pub is_reading: bool,
    sampler: &'a Sampler,
    parts_problems: &'a dyn Fn() -> Vec<String>,
    /// Places in the queue by id. Like the overview, they are counted only if somebody asks, and once for all who do.
    positions: OnceCell<Vec<(JobId, usize)>>,
    overview: OnceCell<Overview>,
    forecast: &'a Forecast,
    has_refreshed_forecast: Cell<bool>,
}

impl<'a> Views<'a> {
    pub fn new(
        shared: Shared<'a>,
        forecast: &'a Forecast,
        attempts: &'a Attempts,
        sampler: &'a Sampler,
        is_reading: bool,
        parts_problems: &'a dyn Fn() -> Vec<String>,
    ) -> Self {
        Self {
            shared,
            attempts,
            is_reading,
            sampler,
            parts_problems,
            positions: OnceCell::new(),
            overview: OnceCell::new(),
            forecast,
            has_refreshed_forecast: Cell::new(false),
        }
    }

    pub fn position(&self, job: JobId) -> Option<usize> {
        let by_id = self.positions.get_or_init(|| {
            let mut places: Vec<_> = self.shared.engine.scheduler().order().zip(1..).collect();
            places.sort_unstable();
            places
        });
        by_id.binary_search_by_key(&job, |(id, _)| *id).ok().map(|at| by_id[at].1)
    }

    fn forecast(&self) -> Ref<'_, engine::Forecast> {
        if !self.has_refreshed_forecast.replace(true) {
            self.forecast.refresh(self.shared);
        }
        self.forecast.latest()
    }

    /// For a job that waits.
    pub fn estimated_start(&self, job: JobId) -> Option<Millis> {
        Some(self.forecast().starts.get(&job)?.start.max(self.shared.engine.now().wall()))
    }

    pub fn job(&self, id: JobId) -> Result<JobView, Rejection> {
        jobs::view(self, id)
    }

    /// With long commands cut.
    pub fn brief_jobs(&self, ids: impl IntoIterator<Item = JobId>) -> Result<Vec<JobView>, Rejection> {
        ids.into_iter().map(|id| self.job(id).map(jobs::shortened)).collect()
    }

    pub fn page(&self, all: bool, after: JobId, group: Option<&GroupName>) -> Result<Reply, Rejection> {
        let ids = match group {
            Some(group) => self.shared.store().members(group, all, after, PAGE_JOBS + 1)?,
            None if all => self.shared.store().ids_after(after, PAGE_JOBS + 1)?,
            None => {
                self.shared.engine.jobs().live_after(after).map(|job| job.id).take(PAGE_JOBS + 1).collect()
            }
        };
        let mut jobs = Vec::new();
        let mut bytes = 0;
        for id in ids.iter().take(PAGE_JOBS) {
            let view = self.job(*id)?;
            bytes +=
                view.command.iter().map(String::len).sum::<usize>() + size_of_val(&view.request.after[..]);
            jobs.push(view);
            if bytes > PAGE_BYTES {
                break;
            }
        }
        Ok(Reply::Jobs { more: jobs.len() < ids.len(), jobs })
    }

    pub fn overview(&self) -> Result<Reply, Rejection> {
        let overview =
            self.overview.get_or_init(|| Overview::of(self.shared.engine, |job| self.position(job)));
        Ok(Reply::Overview {
            jobs: self.brief_jobs(overview.shown.iter().copied())?,
            omitted: overview.omitted.clone(),
        })
    }

    pub fn top_snapshot(&self) -> Result<TopSnapshot, Rejection> {
        let engine = self.shared.engine;
        let mut queued: Vec<JobId> = engine.scheduler().order().take(MOST_QUEUED_SHOWN).collect();
        let blocked =
            engine.jobs().in_state(JobState::Queued).map(|job| job.id).filter(|id| !queued.contains(id));
        queued.extend(blocked.take(MOST_QUEUED_SHOWN - queued.len()).collect::<Vec<_>>());
        queued.retain(|id| engine.jobs().get(*id).is_some_and(|job| job.label() == JobState::Queued));
        let suspended = engine.jobs().in_state(JobState::Suspended).filter(|job| job.attempt().is_none());
        let started = engine
            .started_jobs()
            .map(|job| job.id)
            .chain(suspended.map(|job| job.id).take(MOST_QUEUED_SHOWN));
        Ok(TopSnapshot {
            snapshot: self.snapshot().cloned(),
            jobs: self.brief_jobs(started.chain(queued))?,
            queued_jobs: engine.jobs().in_state(JobState::Queued).count(),
            reservations: self.reservations(),
        })
    }

    fn snapshot(&self) -> Option<&Snapshot> {
        self.sampler.snapshot()
    }

    pub fn running_jobs(&self) -> RunningJobs {
        self.sampler.running_jobs(self.shared, self.attempts)
    }

    /// The GPUs that a client may use, each with its MIG instances.
    pub fn gpus(&self, viewpoint: &Viewpoint, stale: bool) -> Result<Vec<GpuView>, Rejection> {
        gpus::views(self.shared, self.snapshot(), viewpoint, stale)
    }

    pub fn usage(&self, since: Millis, until: Millis) -> Result<Vec<UsageView>, Rejection> {
        usage::views(self.shared, since, until)
    }

    pub fn usage_by(
        &self,
        by: Breakdown,
        since: Millis,
        until: Millis,
    ) -> Result<Vec<(Option<String>, Use)>, Rejection> {
        Ok(usage::totals(self.shared, by, since, until)?.into_iter().collect())
    }

    pub fn reservations(&self) -> Vec<ReservationView> {
        let engine = self.shared.engine;
        engine.reservations().map(|reservation| reservations::view(engine, reservation)).collect()
    }

    /// Outside the service there are none.
    pub fn limits(&self, caller: Option<&Identity>, uid: Option<u32>) -> Vec<LimitView> {
        caller.map(|caller| limits::views(self.shared, caller, uid)).unwrap_or_default()
    }

    pub fn last_ended(&self, most: usize) -> Result<Vec<JobView>, Rejection> {
        self.brief_jobs(self.shared.store().last_ended(most.min(PAGE_JOBS))?)
    }

    pub fn status(&self) -> StatusView {
        let engine = self.shared.engine;
        let Problems { exclusion, renumbering, driver, commit, starts } = engine.problems();
        let mut problems: Vec<_> = self.shared.site.problems().cloned().collect();
        problems.extend([exclusion, renumbering, driver, commit, starts].into_iter().flatten());
        problems.extend((self.parts_problems)());
        let queue = count_queue(engine);
        StatusView {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            started_ms: engine.started_at(),
            queued_jobs: queue.queued_jobs,
            running_jobs: queue.running_jobs,
            driver_version: engine
                .driver()
                .inventory()
                .and_then(|inventory| inventory.driver_version.clone()),
            problems,
            system: self.shared.home().is_service,
            closes_ms: engine.closes_at(),
        }
    }
}
