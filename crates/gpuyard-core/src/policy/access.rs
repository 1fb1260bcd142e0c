//! Who may do what under the system service. Outside it there is only the one user, who may do anything.

use super::limits::Team;
use crate::identity::Identity;
use crate::job::Job;
use crate::rejection::{ErrorCode, Rejection};

/// Who may act on a job.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Right {
    /// Starting its attempts is running code as its owner.
    Owner,
    OwnerOrAdmin,
}

/// `owner_name` is asked only for a refusal.
pub fn check_job(
    team: &Team,
    caller: &Identity,
    job: &Job,
    right: Right,
    owner_name: impl FnOnce() -> String,
) -> Result<(), Rejection> {
    let admits_admins = right == Right::OwnerOrAdmin;
    if job.uid() == Some(caller.uid) || (admits_admins && team.is_admin(caller)) {
        return Ok(());
    }
    let others = if admits_admins { " or an admin" } else { "" };
    let message = format!("job {} is {}'s, and only they{others} may do that", job.id, owner_name());
    Err(Rejection::new(ErrorCode::Forbidden, message))
}

pub fn check_admin(team: &Team, caller: &Identity) -> Result<(), Rejection> {
    if team.is_admin(caller) {
        return Ok(());
    }
    Err(Rejection::new(
        ErrorCode::Forbidden,
        "this is the system service, and only root or an admin may do that",
    ))
}

pub fn check_priority(team: &Team, caller: &Identity, priority: i32) -> Result<(), Rejection> {
    let most = team.limits(caller.uid).priority;
    if priority <= most || team.is_admin(caller) {
        return Ok(());
    }
    let message = format!(
        "your priority is limited to {most} (max_priority); lower that of your other jobs, or ask an admin"
    );
    Err(Rejection::new(ErrorCode::LimitReached, message))
}

/// Whether the caller is shown other users' commands, warnings and audit entries.
pub fn sees_everything(team: &Team, caller: Option<&Identity>) -> bool {
    caller.is_none_or(|caller| team.is_admin(caller))
}
