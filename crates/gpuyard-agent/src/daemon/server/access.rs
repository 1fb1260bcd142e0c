//! Which right each request takes under the service, what its caller is shown, and what the audit trail says of it.

use gpuyard_api::protocol::{Mode, Reply, Request};

use gpuyard_core::identity::Identity;
use gpuyard_core::job::job_of_token;
use gpuyard_core::job::{Change, JobId, MoveCommand};
use gpuyard_core::policy::access::{self, Right};
use gpuyard_core::rejection::{ErrorCode, Rejection};
use gpuyard_core::text::{count, list, packed};

use crate::daemon::shared::Shared;

/// Each may cost a read of the database.
const MOST_IDS: usize = 100_000;

pub struct AuditAction {
    pub action: &'static str,
    pub detail: String,
}

/// `None` for a request that changes nothing. A submission's detail comes once it has its ids.
pub fn audit_action(request: &Request) -> Option<AuditAction> {
    let jobs = |ids: &[JobId]| format!("job {}", list(ids, 12));
    let (action, detail) = match request {
        Request::Submit(submission) if submission.is_dry_run => return None,
        Request::Submit(submission) => match submission.mode {
            Mode::Detached(_) => ("submit", String::new()),
            Mode::Foreground(..) => ("run", String::new()),
            Mode::Adopted(..) => ("adopt", String::new()),
        },
        Request::Cancel(ids) => ("cancel", jobs(ids)),
        Request::CancelBecause { jobs: ids, reason } => ("cancel", format!("{}: {reason}", jobs(ids))),
        Request::Reserve { beneficiary, gpus, .. } => {
            ("reserve", format!("{} for {beneficiary}", count(*gpus as usize, "GPU")))
        }
        Request::Unreserve(id) => ("unreserve", format!("reservation {id}")),
        Request::CancelGroup(name) => ("cancel", format!("group {name}")),
        Request::Amend { jobs: ids, change, .. } => match change {
            Change::Hold => ("hold", jobs(ids)),
            Change::Release => ("release", jobs(ids)),
            Change::Update => ("update", jobs(ids)),
            Change::Rerun => ("rerun", jobs(ids)),
            Change::Priority(priority) => ("priority", format!("{} to {priority}", jobs(ids))),
        },
        Request::Move { job, command, .. } => match command {
            MoveCommand::Move(_) => ("move", format!("job {job}")),
            MoveCommand::Suspend => ("suspend", format!("job {job}")),
            MoveCommand::Resume => ("resume", format!("job {job}")),
        },
        Request::Drain { gpus, undo } => {
            (if *undo { "undrain" } else { "drain" }, format!("GPU {}", packed(gpus.iter().take(64))))
        }
        Request::Close(Some(within)) => ("drain", format!("the server, in {within}")),
        Request::Close(None) => ("undrain", "the server".to_owned()),
        Request::Rebalance => ("rebalance", String::new()),
        Request::Stop => ("stop", "the service".to_owned()),
        _ => return None,
    };
    Some(AuditAction { action, detail })
}

/// Every request passes here first.
pub fn permit(shared: Shared, caller: Option<&Identity>, request: &Request) -> Result<(), Rejection> {
    let Some(caller) = caller else { return Ok(()) };
    let check_job = |id: &JobId, right| {
        let job = shared.find(*id)?;
        access::check_job(shared.team(), caller, &job, right, || shared.engine.users().owner_name(&job))
    };
    match request {
        Request::Attach(job) | Request::Started(job) | Request::Enter { job, .. } => {
            check_job(job, Right::Owner)
        }
        Request::Grow { token, .. } => match job_of_token(token) {
            Some(job) => check_job(&job, Right::Owner),
            None => Err(Rejection::new(ErrorCode::Invalid, "that is no attempt's token")),
        },
        Request::Move { job, .. } => check_job(job, Right::OwnerOrAdmin),
        Request::Cancel(jobs) | Request::CancelBecause { jobs, .. } | Request::Amend { jobs, .. } => {
            check_number(jobs)?;
            jobs.iter().try_for_each(|job| check_job(job, Right::OwnerOrAdmin))
        }
        Request::Limits(Some(uid)) if *uid != caller.uid => access::check_admin(shared.team(), caller),
        Request::Reserve { .. }
        | Request::Unreserve(_)
        | Request::Drain { .. }
        | Request::Close(_)
        | Request::Rebalance
        | Request::Stop => access::check_admin(shared.team(), caller),
        Request::Wait(jobs) | Request::Watch(jobs) | Request::WatchAny(jobs) => check_number(jobs),
        // What these give is the caller's own, or public, or goes through `censor`.
        Request::Submit(_)
        | Request::WatchGroup(_)
        | Request::WatchAll { .. }
        | Request::CancelGroup(_)
        | Request::LackOfSpace
        | Request::Overview
        | Request::List { .. }
        | Request::Members { .. }
        | Request::Show(_)
        | Request::Plan
        | Request::Gpus(_)
        | Request::TopSnapshot
        | Request::RunningJobs
        | Request::Usage { .. }
        | Request::UsageBy { .. }
        | Request::Reservations
        | Request::Limits(_)
        | Request::LastEnded(_)
        | Request::Audit { .. }
        | Request::Subscribe
        | Request::Status => Ok(()),
    }
}

fn check_number(ids: &[JobId]) -> Result<(), Rejection> {
    if ids.len() <= MOST_IDS {
        return Ok(());
    }
    Err(Rejection::new(
        ErrorCode::LimitReached,
        format!("a command can take at most {MOST_IDS} jobs; name them in parts"),
    ))
}

/// Takes out of a reply what isn't the caller's to know.
pub fn censor(shared: Shared, caller: Option<&Identity>, reply: &mut Reply) {
    if access::sees_everything(shared.team(), caller) {
        return;
    }
    let uid = caller.map(|caller| caller.uid);
    let jobs = match reply {
        Reply::Jobs { jobs, .. } | Reply::Overview { jobs, .. } => jobs,
        Reply::TopSnapshot(top) => {
            let is_own = |id| shared.engine.jobs().get(id).is_some_and(|job| job.uid() == uid);
            for usage in top.snapshot.iter_mut().flat_map(|snapshot| &mut snapshot.jobs) {
                if !usage.job.is_some_and(is_own) {
                    usage.training = None;
                }
            }
            &mut top.jobs
        }
        _ => return,
    };
    for job in jobs.iter_mut().filter(|job| job.uid != uid) {
        job.redact();
    }
}
