//! Each attempt's files, shim, cgroup and processes.

mod confinement;
pub mod guards;
mod movers;
mod order;
mod orphans;
mod shims;
mod tracked;

use std::cell::Ref;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;

use gpuyard_api::library_path::LibraryPath;
use gpuyard_api::metrics::Whereabouts;
use gpuyard_api::order::Order;
use gpuyard_core::engine::{AttemptAction, AttemptNews, Engine, Event, Processes};
use gpuyard_core::job::{FoundCode, Job, JobId, Origin};
use gpuyard_core::process::ProcessId;
use gpuyard_core::rejection::{ErrorCode, Rejection};
use gpuyard_core::scheduler::Grant;
use gpuyard_probe::inspect;

use self::confinement::CgroupEnforcer;
use self::tracked::{Link, Tracked};
use super::shared::Shared;
use crate::formats::attempt::Files;
use crate::formats::home::create_folder;
use crate::helpers::shim::Spawner;
use crate::helpers::{hook, logout};
use crate::sys::cgroup;

#[derive(Default)]
pub struct Attempts {
    /// By token.
    tracked: BTreeMap<String, Tracked>,
    /// The files of those that are over, until the database no longer needs them.
    released: BTreeMap<String, Files>,
    cgroups: CgroupEnforcer,
    spawner: Spawner,
}

impl Attempts {
    pub fn problem(&self) -> Option<&str> {
        self.cgroups.problem()
    }

    fn of(&self, job: &Job) -> Option<&Tracked> {
        self.tracked.get(&job.attempt()?.token)
    }

    /// Makes all that an attempt needs but its claim. Nothing of the job runs yet.
    pub fn prepare(
        &mut self,
        shared: Shared,
        job: &Job,
        grant: &Grant,
        near_cpus: Option<Vec<u32>>,
        library_path: LibraryPath,
    ) -> Vec<AttemptNews> {
        let Some(attempt) = job.attempt() else { return Vec::new() };
        let (confinement, fenced) = self.cgroups.confine(shared, job, &attempt.token, grant);
        let cgroup = confinement.as_ref().map(|made| made.cgroup.clone());
        let mut news: Vec<_> = cgroup.clone().map(AttemptNews::Confined).into_iter().collect();
        let mut tracked = Tracked::new(shared.home(), job, &attempt.token, cgroup);
        if job.adopted().is_none() {
            restore_folders(shared, job.uid());
            let guard = guards::prepare(shared, job, grant, tracked.confinement.as_ref());
            let placing = order::Placing { grant, near_cpus, confinement, guard, fenced, library_path };
            tracked.link = Link::Prepared(Box::new(order::build(shared, job, attempt, placing)));
            if let Some(uid) = job.uid().filter(|_| shared.config().jobs.hook) {
                _ = logout::make_rings_folder(&attempt.token, uid, shared.team().admin_group);
            }
            if let Err(error) = tracked.files.create() {
                news.push(shims::start_failure(shared, job, &error));
            }
        }
        self.tracked.insert(attempt.token.clone(), tracked);
        news
    }

    /// For an attempt that is on disk.
    pub fn launch(&mut self, shared: Shared, job: &Job, claim: Option<PathBuf>) -> Vec<AttemptNews> {
        let Some(tracked) = job.attempt().and_then(|attempt| self.tracked.get_mut(&attempt.token)) else {
            return Vec::new();
        };
        if let Origin::Adopted(_) = job.origin {
            tracked.confine_adopted(job);
            return vec![AttemptNews::Launched];
        }
        let Link::Prepared(mut order) = std::mem::replace(&mut tracked.link, Link::Unconnected) else {
            return Vec::new();
        };
        order.claim = claim.map(Into::into);
        if job.is_foreground() {
            tracked.link = Link::Offered(order);
            return vec![AttemptNews::Launched];
        }
        shims::spawn(shared, &mut self.spawner, job, tracked, *order)
            .unwrap_or_else(|error| vec![shims::start_failure(shared, job, &error)])
    }

    /// `job` is `None` for an attempt that the engine has closed.
    pub fn perform(
        &mut self,
        shared: Shared,
        token: &str,
        job: Option<&Rc<Job>>,
        action: AttemptAction,
        library_path: impl FnOnce() -> LibraryPath,
    ) -> Option<AttemptNews> {
        match action {
            AttemptAction::Reattach(job) => {
                let attempt = job.attempt()?;
                let cgroup = attempt.cgroup.clone().filter(|_| attempt.boot_id == shared.site.boot_id());
                self.tracked.insert(token.to_owned(), Tracked::new(shared.home(), &job, token, cgroup));
            }
            AttemptAction::Release { void } => self.release(token, void),
            AttemptAction::Discard => self.released.remove(token)?.remove(),
            AttemptAction::DiscardMoveLog { ticket } => movers::discard_log(shared.home(), token, ticket),
            AttemptAction::WriteMoveOrder { ticket, task, waits_for_step } => {
                let written = movers::write_order(shared, token, ticket, *task, waits_for_step);
                return written
                    .err()
                    .map(|error| AttemptNews::MoveOrderFailed { ticket, problem: error.to_string() });
            }
            AttemptAction::PollMover { ticket, may_start } => {
                let status = movers::poll(shared.home(), job?, ticket, may_start, library_path)?;
                return Some(AttemptNews::Mover { ticket, status });
            }
            action => return Self::perform_on(shared, self.tracked.get_mut(token)?, job?, action),
        }
        None
    }

    fn perform_on(
        shared: Shared,
        tracked: &mut Tracked,
        job: &Job,
        action: AttemptAction,
    ) -> Option<AttemptNews> {
        match action {
            AttemptAction::Inspect => return shims::inspect(shared, job, tracked),
            AttemptAction::Order(order) => shims::send(tracked, order),
            AttemptAction::SetCpuWeight(weight) => cgroup::weigh(tracked.confinement.as_ref()?, weight),
            AttemptAction::SetLimits(limits) => guards::set_limits(job, &limits),
            AttemptAction::PurgeCgroup => cgroup::purge(tracked.confinement.as_ref()?),
            AttemptAction::TakeOver => shims::take_over(shared, job, tracked),
            AttemptAction::Search { thorough } => return Some(shims::search(shared, job, tracked, thorough)),
            AttemptAction::AskToSave(signal) => tracked.orphans().ask_to_save(signal),
            AttemptAction::Kill => {
                if let Some(cgroup) = &tracked.confinement {
                    cgroup::purge(cgroup);
                }
                tracked.orphans().kill();
            }
            AttemptAction::Salvage => return Some(shims::salvage(shared, job, None)),
            other => tracing::error!(
                "this is a bug in gpuyard, so please report it: nothing carries out {other:?}"
            ),
        }
        None
    }

    fn release(&mut self, token: &str, void: bool) {
        let Some(tracked) = self.tracked.remove(token) else { return };
        if void {
            _ = tracked.files.settle();
        }
        if let Some(cgroup) = tracked.confinement {
            self.cgroups.release(cgroup);
        }
        tracked.files.remove_rings();
        self.released.insert(token.to_owned(), tracked.files);
    }

    /// At each tick.
    pub fn tidy(&mut self) {
        self.cgroups.tidy();
    }

    /// Learns of the containers that jobs have started, and returns those jobs.
    pub fn poll_guests(&mut self, engine: &Engine) -> Vec<Rc<Job>> {
        let changed = self.tracked.iter().filter(|(_, tracked)| tracked.refresh_guests());
        changed.filter_map(|(token, _)| engine.jobs().with_attempt(token).cloned()).collect()
    }

    /// At each sample.
    pub fn read_shim_warnings(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        for (token, tracked) in &mut self.tracked {
            if let Some(warning) = tracked.read_warning() {
                events.push(Event::Attempt { token: token.clone(), news: AttemptNews::Warning(warning) });
            }
        }
        events
    }

    pub fn whereabouts(&self, token: &str) -> Option<Ref<'_, Whereabouts>> {
        Some(self.tracked.get(token)?.locate())
    }

    pub fn processes(&self, job: &Job) -> Option<Processes> {
        Some(self.of(job)?.processes(job))
    }

    /// Each attempt's, where that is known yet.
    pub fn shims(&self) -> Vec<Option<ProcessId>> {
        self.tracked.values().map(|tracked| tracked.locate().shim).collect()
    }

    /// What the job's attempt found in its checkout, if its shim has got that far.
    pub fn found_code(&self, job: &Job) -> Option<FoundCode> {
        job.options.code.as_ref().and_then(|_| self.of(job)?.files.found_code())
    }

    /// That of a job with an attempt, which is looked up only once.
    pub fn public_name(&self, shared: Shared, job: &Job) -> Option<String> {
        self.of(job)?.name.get_or_init(|| shared.public_name(job)).clone()
    }

    /// What the job's `run` is to start.
    pub fn offer(&self, job: &Job) -> Option<&Order> {
        if let Link::Offered(order) = &self.of(job)?.link { Some(order) } else { None }
    }

    /// `top` asks this of every job each second, so the record is read only if the last sample's `pids` lack its command.
    pub fn awaits_background_work(&self, job: &Job, pids: &[u32]) -> bool {
        self.of(job).is_some_and(|tracked| {
            !tracked.locate().first.is_some_and(|first| pids.contains(&first.pid))
                && tracked.files.awaits_background_work()
        })
    }

    /// Each job that has an attempt, with the pids that its processes descend from.
    pub fn roots<'a>(&'a self, engine: &'a Engine) -> impl Iterator<Item = (JobId, Vec<u32>)> {
        engine.started_jobs().filter_map(|job| Some((job.id, self.processes(job)?.roots?)))
    }

    /// Puts the shim of a `run` in its attempt's cgroup. Returns whether the attempt is still on offer.
    pub fn admit_shim(&self, job: &Job, token: &str, pid: Option<u32>) -> Result<bool, Rejection> {
        let offer = self.offer(job).filter(|order| order.token == token);
        let Some(confinement) = offer.and_then(|order| order.confinement.as_ref()) else { return Ok(false) };
        let Some(pid) = pid.filter(|pid| inspect::owner(*pid) == job.uid()) else {
            let message = "the service can't see this process, and so can't confine it; use `gpuyard submit`";
            return Err(Rejection::new(ErrorCode::Forbidden, message));
        };
        match cgroup::admit(&confinement.cgroup, pid) {
            Ok(()) => Ok(true),
            Err(error) => Err(Rejection::new(
                ErrorCode::Unavailable,
                format!("the job can't be put in its cgroup: {error}"),
            )),
        }
    }
}

/// Somebody may have cleared them out to free space.
fn restore_folders(shared: Shared, uid: Option<u32>) {
    let home = shared.home().of_user(uid);
    match uid {
        Some(uid) if !home.attempts().exists() || !home.logs().exists() => {
            _ = hook::set_up_user(shared.home(), uid, shared.team().admin_group);
        }
        None if !home.attempts().exists() => _ = create_folder(&home.attempts()),
        _ => {}
    }
}
