//! Who may ask the service for what, what they are shown, and the trail of what they did.

use gpuyard_api::protocol::{Reply, Request};
use gpuyard_api::view::JobView;
use gpuyard_core::audit::AuditEntry;
use gpuyard_core::identity::Identity;
use gpuyard_core::job::{Change, JobId, MoveCommand};
use gpuyard_core::text::{list, packed};

use super::Daemon;
use super::connections::Connection;
use crate::formats::store::GroupName;
use crate::sys::identity::user_id;

/// Each may cost a read of the database.
const MOST_IDS: usize = 100_000;
const LONGEST_DETAIL: usize = 200;

/// What the trail says of a request that changes something. A submission is entered once it has its ids.
pub fn deed(request: &Request) -> Option<(&'static str, String)> {
    let jobs = |ids: &[JobId]| format!("job {}", list(ids, 12));
    Some(match request {
        Request::Cancel(ids) => ("cancel", jobs(ids)),
        Request::CancelGroup(name) => ("cancel", format!("group {name}")),
        Request::Amend { jobs: ids, change, .. } => match change {
            Change::Hold => ("hold", jobs(ids)),
            Change::Release => ("release", jobs(ids)),
            Change::Rerun => ("rerun", jobs(ids)),
            Change::Priority(priority) => ("priority", format!("{} to {priority}", jobs(ids))),
        },
        Request::Move { job, command: MoveCommand::Move(_), .. } => ("move", format!("job {job}")),
        Request::Move { job, command: MoveCommand::Suspend, .. } => ("suspend", format!("job {job}")),
        Request::Move { job, command: MoveCommand::Resume, .. } => ("resume", format!("job {job}")),
        Request::Drain { gpus, undo } => {
            (if *undo { "undrain" } else { "drain" }, format!("GPU {}", packed(gpus.iter().take(64))))
        }
        Request::Close(Some(within)) => ("drain", format!("the server, in {within}")),
        Request::Close(None) => ("undrain", "the server".to_owned()),
        Request::Rebalance => ("rebalance", String::new()),
        Request::Stop => ("stop", "the service".to_owned()),
        _ => return None,
    })
}

impl Daemon {
    /// Every request passes here first. Outside the service there is only the one user, who may do anything.
    pub(super) fn permit(&self, caller: Option<&Identity>, request: &Request) -> Result<(), String> {
        let Some(caller) = caller else { return Ok(()) };
        let is_admin = self.users.is_admin(caller);
        let few = |ids: &[JobId]| {
            if ids.len() > MOST_IDS {
                Err(format!("a command can take at most {MOST_IDS} jobs; name them in parts"))
            } else {
                Ok(())
            }
        };
        let own = |id: &JobId, or_admin: bool| match self.find(*id)? {
            job if job.uid() == Some(caller.uid) || (or_admin && is_admin) => Ok(()),
            job => Err(format!(
                "job {id} is {}'s, and only they{} may do that",
                self.user_of(&job),
                if or_admin { " or an admin" } else { "" }
            )),
        };
        match request {
            Request::Attach(job) | Request::Started(job) | Request::Enter { job, .. } => own(job, false),
            Request::Move { job, .. } => own(job, true),
            Request::Cancel(jobs) => few(jobs).and_then(|()| jobs.iter().try_for_each(|job| own(job, true))),
            Request::Amend { jobs, change, .. } => {
                few(jobs).and_then(|()| jobs.iter().try_for_each(|job| own(job, true)))?;
                if let Change::Priority(priority) = change {
                    self.check_priority(caller, *priority)
                } else {
                    Ok(())
                }
            }
            Request::Drain { .. } | Request::Close(_) | Request::Rebalance | Request::Stop if !is_admin => {
                Err("this is the system service, and only root or an admin may do that".to_owned())
            }
            Request::Drain { .. } | Request::Close(_) | Request::Rebalance | Request::Stop => Ok(()),
            Request::Wait(jobs) | Request::Watch(jobs) => few(jobs),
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
            | Request::Audit { .. }
            | Request::Subscribe
            | Request::Status => Ok(()),
        }
    }

    pub(super) fn check_priority(&self, caller: &Identity, priority: i32) -> Result<(), String> {
        match self.users.allowed(caller.uid).priority {
            most if priority > most && !self.users.is_admin(caller) => Err(format!(
                "your priority is limited to {most} (max_priority); lower that of your other jobs, or ask an admin"
            )),
            _ => Ok(()),
        }
    }

    /// The caller's group of this name, or for an admin also `USER/NAME`.
    pub(super) fn find_group(&self, caller: Option<&Identity>, name: &str) -> Result<GroupName, String> {
        let others =
            name.split_once('/').filter(|_| caller.is_some_and(|caller| self.users.is_admin(caller)));
        let others = others.and_then(|(user, name)| Some((user_id(user)?, name.to_owned())));
        for group in [(caller.map_or(0, |caller| caller.uid), name.to_owned())].into_iter().chain(others) {
            if self.store.group(&group).map_err(|error| error.to_string())?.is_some() {
                return Ok(group);
            }
        }
        let whose = if caller.is_some() { " of yours (an admin names another's as USER/NAME)" } else { "" };
        Err(format!("there is no group {name:?}{whose}; `gpuyard ps --all` lists the jobs"))
    }

    /// Why something is done to a job at this caller's wish.
    pub(super) fn wish_of(&self, caller: Option<&Identity>, id: JobId) -> String {
        match caller.filter(|caller| self.jobs.get(&id).is_some_and(|job| job.uid() != Some(caller.uid))) {
            Some(admin) => format!("{}, an admin, asked for that", self.users.name(admin.uid)),
            None => "its owner asked for that".to_owned(),
        }
    }

    /// Takes out of a reply what isn't the caller's to know.
    pub(super) fn censor(&self, caller: Option<&Identity>, reply: &mut Reply) {
        let Some(caller) = caller.filter(|caller| !self.users.is_admin(caller)) else { return };
        let jobs = match reply {
            Reply::Jobs { jobs, .. } | Reply::Overview { jobs, .. } => jobs,
            Reply::TopSnapshot(look) => {
                let is_own = |id| self.jobs.get(&id).is_some_and(|job| job.uid() == Some(caller.uid));
                let usages = look.snapshot.iter_mut().flat_map(|snapshot| &mut snapshot.jobs);
                usages.filter(|usage| !usage.job.is_some_and(is_own)).for_each(|usage| usage.training = None);
                &mut look.jobs
            }
            _ => return,
        };
        jobs.iter_mut().filter(|job| job.uid != Some(caller.uid)).for_each(redact);
    }

    pub(super) fn audit_decision(&mut self, connection: &mut Connection, refusal: Option<&String>) {
        if let Some((action, detail)) = connection.undecided.take() {
            self.audit(connection.caller.as_ref(), action, &detail, refusal);
        }
    }

    /// With no caller, it is the service's own doing.
    pub(super) fn audit(
        &mut self,
        caller: Option<&Identity>,
        action: &str,
        detail: &str,
        refusal: Option<&String>,
    ) {
        let brief = |text: &str| text.chars().take(LONGEST_DETAIL).collect();
        if self.home.is_service {
            self.journal.audit(AuditEntry {
                id: 0,
                time_ms: crate::now(),
                uid: caller.map(|caller| caller.uid),
                user: caller.map(|caller| self.users.name(caller.uid)),
                action: action.to_owned(),
                detail: brief(detail),
                refusal: refusal.map(|reason| brief(reason)),
            });
        }
    }
}

fn redact(job: &mut JobView) {
    (job.redacted, job.command, job.cwd) = (true, Vec::new(), String::new());
    // These can quote the command, or what it printed.
    (job.warnings, job.training) = (Vec::new(), None);
    job.output = None;
    job.reason.take_if(|_| job.state.is_final());
    if !job.is_named {
        job.name.clear();
    }
}
