//! What the kernel says of a submitter, and of a process that is to be adopted.

use gpuyard_api::invocation::Context;
use gpuyard_api::protocol::{Mode, Submission};
use gpuyard_core::identity::Identity;
use gpuyard_core::job::JobState;
use gpuyard_core::process::ProcessId;
use gpuyard_core::rejection::{ErrorCode, Rejection};
use gpuyard_core::visibility::Viewpoint;
use gpuyard_probe::process::{ProcessIdExt, Tree};
use gpuyard_probe::{host, inspect};

use crate::daemon::attempts::Attempts;
use crate::daemon::machine::{covers_ours, exceeds_ours};
use crate::daemon::shared::Shared;
use crate::sys::os;
use crate::sys::role::INDEPENDENT;

/// Drops what a client says of its device access when that is the same as ours.
pub fn relative_viewpoint(viewpoint: Viewpoint) -> Viewpoint {
    let minors = viewpoint.minors.filter(|theirs| Some(theirs) != host::openable_gpu_minors().as_ref());
    Viewpoint { minors, ..viewpoint }
}

/// The client could say anything of its limits, so the kernel is asked. If it can't be, none goes above our own.
pub fn verify_limits(context: &mut Context, caller: &Identity, pid: Option<u32>) {
    let real = pid.and_then(|pid| inspect::limits(pid).filter(|_| inspect::owner(pid) == Some(caller.uid)));
    let claimed = std::mem::take(&mut context.attributes.limits);
    let capped = |(resource, soft, hard)| match claimed.iter().find(|limit| limit.0 == resource) {
        Some((_, their_soft, their_hard)) => {
            (resource, u64::min(hard, *their_soft), u64::min(hard, *their_hard))
        }
        None => (resource, soft, hard),
    };
    context.attributes.limits = real.unwrap_or_else(|| os::limits().into_iter().map(capped).collect());
}

/// No process can raise its hard limits, or pass on higher ones. So a daemon that a restricted shell has started makes
/// way for one from the submitter's.
pub fn has_outgrown_daemon(shared: Shared, submission: &Submission, pid: Option<u32>) -> bool {
    let Mode::Detached(Context { attributes, .. }) = &submission.mode else { return false };
    let mounts = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/mnt")).ok();
    submission.may_replace_daemon
        && shared.site.config_problem().is_none()
        && submission.options.parent.is_none()
        && exceeds_ours(attributes)
        // A job that is queued already may need what only this one has.
        && (covers_ours(attributes) || shared.engine.jobs().in_state(JobState::Queued).next().is_none())
        // One in a container or a sandbox would take every later job in there with it.
        && pid.is_some_and(|pid| mounts(&pid.to_string()) == mounts("self"))
}

pub fn check_adoptable(
    shared: Shared,
    attempts: &Attempts,
    process: ProcessId,
    caller: Option<&Identity>,
) -> Result<(), Rejection> {
    let pid = process.pid;
    if !process.is_alive() {
        let message = format!("process {pid} has ended, or is in a pid namespace that the daemon can't see");
        return Err(Rejection::new(ErrorCode::NotFound, message));
    }
    let uid = caller.map_or(rustix::process::geteuid().as_raw(), |caller| caller.uid);
    if let Some(owner) = inspect::owner(pid).filter(|owner| *owner != uid) {
        let message =
            format!("process {pid} is {}'s, and only its owner may adopt it", host::user_name(owner));
        return Err(Rejection::new(ErrorCode::Forbidden, message));
    }
    let tree = Tree::scan();
    let is_below = |inner: u32, outer: u32, except: &[&str]| {
        tree.descendants(outer, except).iter().any(|below| below.pid == inner)
    };
    if pid == 1 || pid == std::process::id() || is_below(std::process::id(), pid, &[]) {
        let message = format!("process {pid} can't be adopted, since a cancel would end the daemon with it");
        return Err(Rejection::new(ErrorCode::Invalid, message));
    }
    let overlaps =
        |root: &u32| pid == *root || is_below(pid, *root, &[]) || is_below(*root, pid, &INDEPENDENT);
    match attempts.roots(shared.engine).find(|(_, roots)| roots.iter().any(overlaps)) {
        Some((id, _)) => {
            let message = format!("process {pid}, or one that it started, is part of job {id} already");
            Err(Rejection::new(ErrorCode::WrongState, message))
        }
        None => Ok(()),
    }
}
