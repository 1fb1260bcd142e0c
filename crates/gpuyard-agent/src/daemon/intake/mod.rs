//! Gathering, from the kernel and the disk, what the engine must know to judge a submission.

mod dependencies;
mod footprint;
mod limits;
mod processes;

use gpuyard_api::invocation::Command;
use gpuyard_api::protocol::{Mode, Point, Submission};
use gpuyard_core::engine::{NewJobs, Variant};
use gpuyard_core::group::starts_afresh;
use gpuyard_core::identity::Identity;
use gpuyard_core::job::{Job, JobId, Origin, Precedent, Update};
use gpuyard_core::placement::spread::affinity_key;
use gpuyard_core::policy::sizing::{Estimate, Signature};
use gpuyard_core::rejection::Rejection;
use gpuyard_core::units::{Bytes, Millis};

use self::footprint::Footprint;
pub use self::limits::{check_limits, check_reason, check_reservation, check_update};
pub use self::processes::{has_outgrown_daemon, relative_viewpoint};
use super::attempts::Attempts;
use super::database::Commands;
use super::housekeeper::Housekeeper;
use super::shared::Shared;
use crate::formats::store::MOST_PAST_JOBS;
use crate::helpers::hook;

/// A submission, and what the kernel says of its client.
pub struct Received {
    pub submission: Submission,
    pub caller: Option<Identity>,
    pub pid: Option<u32>,
}

/// Splits a submission into what the engine judges and what is only stored. `needed` gives the first job that must not
/// be forgotten to make room for it.
pub fn examine(
    shared: Shared,
    attempts: &Attempts,
    housekeeper: &mut Housekeeper,
    needed: impl Fn() -> Option<JobId>,
    Received { mut submission, caller, pid }: Received,
) -> Result<(NewJobs, Commands), Rejection> {
    let after = std::mem::take(&mut submission.options.after);
    let (dependencies, blocker) =
        dependencies::resolve(shared, caller.as_ref(), after, &submission.options.after_groups)?;
    let is_measured = caller.is_some() || !submission.more.is_empty();
    let footprint =
        if is_measured { Footprint::of(&submission, dependencies.as_ref()) } else { Footprint::default() };
    housekeeper.note_changes(submission.more.len());
    if let Some(caller) = caller.as_ref().filter(|_| !submission.is_dry_run) {
        // Old jobs are not forgotten for a sweep that is then refused for its length.
        shared.engine.check_room(&[(Some(caller.uid), submission.more.len() + 1)].into())?;
        housekeeper.make_room(shared, caller.uid, footprint.total, needed)?;
        if !shared.home().of_user(Some(caller.uid)).attempts().exists() {
            hook::set_up_user(shared.home(), caller.uid, shared.team().admin_group)?;
        }
    }
    housekeeper.check_disk(shared.home(), footprint.total)?;

    let Submission { token, request, mut options, command, mode, more, is_dry_run, wants_prospect, .. } =
        submission;
    let past = if wants_prospect {
        let successes = shared.store().successes_since(Millis::ZERO, MOST_PAST_JOBS)?;
        Some(successes.into_iter().map(|(_, job)| job).collect())
    } else {
        None
    };
    let (origin, mut context) = match mode {
        Mode::Detached(context) => (Origin::Submitted, Some(context)),
        Mode::Foreground(client, context) => {
            (Origin::Foreground { client, boot_id: shared.site.boot_id().to_owned() }, context)
        }
        Mode::Adopted(process, context) => {
            processes::check_adoptable(shared, attempts, process, caller.as_ref())?;
            (Origin::Adopted(process), context)
        }
    };
    if let Some((caller, context)) = caller.as_ref().zip(context.as_mut()) {
        processes::verify_limits(context, caller, pid);
    }
    let uid = caller.as_ref().map_or(0, |caller| caller.uid);
    let earlier_group = match &options.group {
        Some(name) => shared.store().group(&(uid, name.clone()))?,
        None => None,
    };

    let is_adoption = matches!(origin, Origin::Adopted(_));
    let is_auto = shared.engine.auto_for(&request, is_adoption).is_some();
    let mut variants = Vec::new();
    let mut argvs = Vec::new();
    let first = Point(options.name.take(), command.argv, std::mem::take(&mut options.output));
    for Point(name, argv, output) in [first].into_iter().chain(more) {
        let affinity =
            affinity_key(name.clone().unwrap_or_else(|| Command::name_of_words(&argv)).into_bytes());
        let signature = (!is_adoption).then(|| Signature::of(&command.cwd, &argv, request.gpus.unwrap_or(1)));
        let history = match signature.as_ref().filter(|_| is_auto) {
            Some(signature) => history_of(shared, uid, signature)?,
            None => None,
        };
        variants.push(Variant { name, output, affinity, signature, history });
        argvs.push(argv);
    }
    let continues_group =
        earlier_group.is_some_and(|old| !starts_afresh(old.was_waited_for, old.since_last_end));
    let size = if caller.is_some() { footprint.each } else { Bytes::ZERO };
    Ok((
        NewJobs {
            origin,
            request,
            options,
            variants,
            dependencies,
            blocker,
            continues_group,
            is_dry_run,
            past,
        },
        Commands { token, cwd: command.cwd, context, argvs, size },
    ))
}

/// It is looked up only if the update has a use for it.
pub fn precedent(shared: Shared, job: &Job, update: &Update) -> Result<Precedent, Rejection> {
    if update.gpus.is_none() && update.mem.is_none() {
        return Ok(Precedent::default());
    }
    let command = shared.database.command(job.id)?;
    let signature = Signature::of(&command.cwd, &command.argv, update.gpus.or(job.request.gpus).unwrap_or(1));
    Ok(Precedent { history: history_of(shared, job.uid().unwrap_or(0), &signature)?, signature })
}

fn history_of(shared: Shared, uid: u32, signature: &Signature) -> Result<Option<Estimate>, Rejection> {
    let stored = shared.store().runs(uid, signature.command)?;
    Ok(shared.engine.history_of(uid, signature.command, stored))
}
