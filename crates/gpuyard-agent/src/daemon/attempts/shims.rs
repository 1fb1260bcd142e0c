//! Starting a shim, talking to it, reading what it has recorded, and standing in for one that has been killed.

use gpuyard_api::lines;
use gpuyard_api::order::Order;
use gpuyard_core::engine::{AttemptNews, Exit, Inspection, ShimOrder, StartFault};
use gpuyard_core::job::Job;
use gpuyard_core::process::ProcessId;
use gpuyard_probe::cgroup::JobCgroupExt;
use gpuyard_probe::process::ProcessIdExt;

use super::movers;
use super::tracked::{Link, Tracked};
use crate::daemon::housekeeper::{is_out_of_quota, log_cap, measure_log};
use crate::daemon::machine::would_restrict;
use crate::daemon::poller::Source;
use crate::daemon::shared::Shared;
use crate::formats::attempt::{Control, Status};
use crate::formats::home::SPACE_TO_KEEP;
use crate::helpers::hook;
use crate::helpers::shim::output_copier::OutputCopier;
use crate::helpers::shim::{Destination, Launch, Setting, Spawner};
use crate::sys::cgroup;
use crate::sys::error::{Doing, Error, Result};
use crate::sys::identity::Handover;

const LOWER_LIMITS: &str = "it has lower resource limits than its submitter had, since the daemon was started under those; \
    `gpuyard daemon stop`, and then any command from the submitter's shell, lifts them for later jobs";

fn destination(shared: Shared, job: &Job) -> Destination {
    let home = shared.home();
    Destination {
        log: home.of_user(job.uid()).log(job.id).into(),
        cap: log_cap(shared, job.uid()),
        copy: job.output_path(),
        state: home.state.clone().into(),
        is_service: home.is_service,
    }
}

pub fn spawn(
    shared: Shared,
    spawner: &mut Spawner,
    job: &Job,
    tracked: &mut Tracked,
    order: Order,
) -> Result<Vec<AttemptNews>> {
    let context = shared.store().context(job.id)?;
    let mut news = vec![AttemptNews::Launched];
    if would_restrict(&context.attributes) {
        news.push(AttemptNews::Warning(LOWER_LIMITS.to_owned()));
    }
    let handover = job.owner.as_ref().map(|owner| Handover {
        cgroup: tracked.confinement.clone(),
        limits: context.attributes.limits.clone(),
        ..Handover::to(owner)
    });
    let launch = Launch {
        order,
        attempts: shared.home().of_user(job.uid()).attempts().into(),
        command: shared.store().command(job.id)?,
        setting: Setting::Detached { context, destination: destination(shared, job) },
    };
    // The shim holds the pipe from birth, as its standard input, so even its failure to start is an event.
    let shims_end = tracked.files.listen().doing("open the shim's pipe")?;
    let pipe = tracked.files.connect().doing("open the shim's pipe")?;
    shared.poller.watch(&pipe, Source::Shim(job.id))?;
    spawner.spawn(&launch, shims_end, handover)?;
    tracked.link = Link::Pipe(pipe);
    Ok(news)
}

/// Finds out whose trouble it is that an attempt could not be started.
pub fn start_failure(shared: Shared, job: &Job, error: &Error) -> AttemptNews {
    let has_space = shared.home().free_space().is_none_or(|free| free >= SPACE_TO_KEEP);
    let fault = if job.owner.is_none() || !has_space {
        StartFault::Host
    } else if error.is_shortage() || is_out_of_quota(shared.home(), job.uid()) {
        StartFault::Shortage
    } else {
        StartFault::Owner
    };
    AttemptNews::StartFailed { cause: error.to_string(), fault }
}

pub fn send(tracked: &Tracked, order: ShimOrder) {
    let control = match order {
        ShimOrder::Stop => Control::Stop,
        ShimOrder::Hurry(grace) => Control::Hurry(grace),
        ShimOrder::Move => Control::Move,
        ShimOrder::Abandon => Control::Abandon,
        ShimOrder::Clock(runs) => Control::Clock(runs),
        ShimOrder::TimeLimit(limit) => Control::TimeLimit(limit),
        ShimOrder::UsedGpu => Control::UsedGpu,
    };
    if let Link::Pipe(pipe) = &tracked.link {
        // If the shim is gone, the broken pipe is the next event.
        _ = lines::send(pipe, &control);
    }
}

pub fn inspect(shared: Shared, job: &Job, tracked: &mut Tracked) -> Option<AttemptNews> {
    if tracked.is_orphaned() {
        return None;
    }
    let is_occupied = tracked.confinement.as_ref().is_some_and(|cgroup| !cgroup.members().is_empty());
    let status = tracked.files.settle();
    let had_shim = matches!(std::mem::replace(&mut tracked.link, Link::Unconnected), Link::Pipe(_));
    let inspection = match status {
        Ok(Status::Ended(mut outcome)) => {
            // A user could gain by a false size, or harm the database with one.
            if job.owner.is_some() {
                outcome.log_bytes = measure_log(shared.home(), job);
            }
            Inspection::Ended {
                outcome: Box::new(outcome),
                is_occupied,
                risk: movers::risk(shared.home(), job),
            }
        }
        Ok(Status::Void) if had_shim => {
            let cause = format!(
                "a shim could not take its job; is there space in {}?",
                shared.home().state.display()
            );
            return Some(start_failure(shared, job, &Error::Daemon(cause)));
        }
        Ok(Status::Void) => Inspection::Void,
        Ok(Status::Running) => {
            let pipe = tracked
                .files
                .connect()
                .ok()
                .filter(|pipe| shared.poller.watch(pipe, Source::Shim(job.id)).is_ok());
            let is_connected = pipe.is_some();
            tracked.link = pipe.map_or(Link::Unconnected, Link::Pipe);
            Inspection::Running { is_connected }
        }
        Ok(Status::Abandoned { .. }) => Inspection::Abandoned,
        Err(error) => {
            tracing::error!("{error}");
            Inspection::Unreadable
        }
    };
    Some(AttemptNews::Inspected(inspection))
}

pub fn take_over(shared: Shared, job: &Job, tracked: &mut Tracked) {
    let mut known = tracked.locate().guests.clone();
    if let Ok(Status::Abandoned { main: Some(main) }) = tracked.files.settle() {
        known.push(main);
        known.extend(copy_output(shared, job, main));
    }
    tracked.orphans().add(known);
}

/// For a submitted job whose shim has been killed after starting `main`.
fn copy_output(shared: Shared, job: &Job, main: ProcessId) -> Option<ProcessId> {
    let attempt = job.attempt().filter(|_| !job.is_foreground())?;
    let handover =
        job.owner.as_ref().map(|owner| Handover { cgroup: attempt.cgroup.clone(), ..Handover::to(owner) });
    let cwd = shared.store().command(job.id).ok()?.cwd;
    let copier =
        OutputCopier { token: attempt.token.clone(), main, cwd, destination: destination(shared, job) };
    let helper = copier
        .spawn(handover)
        .inspect_err(|error| tracing::warn!("job {}'s output can't be carried on: {error}", job.id));
    ProcessId::of(helper.ok()?.id())
}

pub fn search(shared: Shared, job: &Job, tracked: &mut Tracked, thorough: bool) -> AttemptNews {
    let confinement = tracked.confinement.clone();
    let own_cgroup = tracked.locate().cgroup.clone();
    // The last daemon may have died between committing an adoption and carrying it out.
    if job.adopted().is_some() && confinement.as_ref().is_some_and(|cgroup| cgroup.members().is_empty()) {
        tracked.confine_adopted(job);
    }
    let orphans = tracked.orphans();
    if orphans.search(job, confinement.as_ref(), own_cgroup.as_ref(), thorough) {
        return AttemptNews::OrphansRemain;
    }
    if let Some(own_cgroup) = own_cgroup.filter(|_| job.adopted().is_none()) {
        cgroup::remove(&own_cgroup);
    }
    salvage(shared, job, job.adopted().and_then(|adopted| orphans.exit_of(adopted)))
}

/// Does what its shim could not.
pub fn salvage(shared: Shared, job: &Job, exit: Option<Exit>) -> AttemptNews {
    let home = shared.home();
    if let Some(attempt) = job.attempt() {
        hook::store(&attempt.token, job.uid(), &home.of_user(job.uid()).state, job.id);
    }
    AttemptNews::OrphansGone { exit, log_bytes: measure_log(home, job), risk: movers::risk(home, job) }
}
