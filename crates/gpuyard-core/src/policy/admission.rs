//! The one gate: whether a job may be in the queue, and could ever start here.
//!
//! Submissions, updates, reruns, adoptions, jobs that came before the first reading, and the larger bookings of retries and
//! moves all pass it.

use std::collections::BTreeSet;

use super::limits::Team;
use super::{access, enforcement, sizing};
use crate::identity::Identity;
use crate::inventory::{DeviceKey, Inventory};
use crate::job::{Job, MoveMethod};
use crate::live::SelfTest;
use crate::rejection::{ErrorCode, Rejection};
use crate::request::{Host, Needs, Refusal};
use crate::scheduler::{Quota, Scheduler};
use crate::units::Bytes;

/// For a reading that is late, and not yet past its deadline.
pub const SLOW_DRIVER: &str = "the GPU driver is slow to answer, or hangs";

/// What one owner's jobs are judged by.
pub struct Gate<'a> {
    pub host: &'a Host,
    /// `None` while the machine is unknown. A job with GPUs is then judged when a reading comes.
    pub inventory: Option<&'a Inventory>,
    /// The GPUs that the config keeps out of the pool.
    pub withheld: BTreeSet<DeviceKey>,
    pub self_test: &'a Result<SelfTest, String>,
    pub offers_live_moves: bool,
    pub team: &'a Team,
    pub quotas: Vec<Quota>,
    pub scheduler: &'a Scheduler,
}

fn unsatisfiable(refusal: Refusal) -> Rejection {
    Rejection::new(ErrorCode::Unsatisfiable, refusal.to_string())
}

fn over_limit(message: String) -> Rejection {
    Rejection::new(ErrorCode::LimitReached, message)
}

impl Gate<'_> {
    /// Gives the job its needs, and its owner's default time. `caller` is who asks for it under the service.
    pub fn admit(&self, job: &mut Job, caller: Option<&Identity>) -> Result<(), Rejection> {
        if let Some((caller, owner)) = caller.zip(job.uid()) {
            self.apply_limits(job, caller, owner)?;
        }
        self.give_needs(job)
    }

    /// The same for a job that was `old`. A time or a priority that an admin has given it may stay.
    pub fn readmit(&self, job: &mut Job, old: &Job, caller: Option<&Identity>) -> Result<(), Rejection> {
        if let Some((caller, owner)) = caller.zip(job.uid()) {
            if job.options.priority > old.options.priority {
                access::check_priority(self.team, caller, job.options.priority)?;
            }
            if job.request.time != old.request.time {
                self.check_time(job, caller, owner)?;
            }
        }
        if self.inventory.is_none() && job.request.gpus != Some(0) {
            return Err(Rejection::new(ErrorCode::Unavailable, SLOW_DRIVER));
        }
        self.give_needs(job)?;
        // Its booking may have been guessed, or have grown.
        let keeps_its_size = job.request.mem == old.request.mem
            && job.request.gpus == old.request.gpus
            && job.guess == old.guess;
        if let Some((needs, old)) =
            job.needs.as_mut().zip(old.needs.as_ref()).filter(|_| keeps_its_size && old.attempt().is_some())
        {
            needs.mem = old.mem;
            needs.busy_percent = old.busy_percent;
        }
        Ok(())
    }

    fn give_needs(&self, job: &mut Job) -> Result<(), Rejection> {
        let mut needs = job.request.admit(self.host, self.inventory, job.grace).map_err(unsatisfiable)?;
        if let Some(guess) = &job.guess {
            needs = needs.map(|needs| sizing::by_guess(self, guess.estimate(), &needs));
        }
        if let Some(needs) = &needs {
            if needs.gpus > 0 && !self.withheld.is_empty() {
                self.check_pool(needs)?;
            }
            self.check_quotas(needs)?;
        }
        if job.options.means == MoveMethod::Live {
            self.check_live(job, needs.as_ref())?;
        }
        job.needs = needs.map(|needs| Needs { notice: enforcement::notice(job), ..needs });
        Ok(())
    }

    /// A job's needs with another `--mem`, if it could ever start with that.
    pub fn resize(&self, needs: &Needs, mem: Bytes) -> Result<Needs, Rejection> {
        let needs = Needs { mem: Some(mem), ..needs.clone() };
        self.check_pool(&needs)?;
        self.check_quotas(&needs)?;
        Ok(needs)
    }

    fn apply_limits(&self, job: &mut Job, caller: &Identity, owner: u32) -> Result<(), Rejection> {
        let limits = self.team.limits(owner);
        access::check_priority(self.team, caller, job.options.priority)?;
        job.request.time = job.request.time.or(limits.default_time);
        self.check_time(job, caller, owner)?;
        if job.options.grace > Some(limits.grace) && !self.team.is_admin(caller) {
            return Err(over_limit(format!("your --grace is limited to {} (max_grace)", limits.grace)));
        }
        if job.options.means == MoveMethod::Live && !self.offers_live_moves {
            let message = "this server doesn't offer --move live (service.live_moves); use --move restart";
            return Err(Rejection::new(ErrorCode::Forbidden, message));
        }
        Ok(())
    }

    fn check_time(&self, job: &Job, caller: &Identity, owner: u32) -> Result<(), Rejection> {
        match self.team.limits(owner).time {
            Some(most) if job.request.time > Some(most) && !self.team.is_admin(caller) => {
                Err(over_limit(format!(
                    "your --time is limited to {most} (max_time); save and resume in parts, or ask an admin"
                )))
            }
            _ => Ok(()),
        }
    }

    fn check_pool(&self, needs: &Needs) -> Result<(), Rejection> {
        let inventory = self.inventory.ok_or_else(|| Rejection::new(ErrorCode::Unavailable, SLOW_DRIVER))?;
        needs.check_pool(self.host, inventory, &self.withheld).map_err(unsatisfiable)
    }

    fn check_quotas(&self, needs: &Needs) -> Result<(), Rejection> {
        match self.scheduler.unmeetable_quota(&self.quotas, needs) {
            Some(quota) => Err(over_limit(format!("the job could never start, since {quota}"))),
            None => Ok(()),
        }
    }

    fn check_live(&self, job: &Job, needs: Option<&Needs>) -> Result<(), Rejection> {
        if job.request.gpus > Some(1) {
            let message =
                "--move live is for jobs with one GPU, since the driver hangs on NCCL; use --move restart";
            return Err(Rejection::new(ErrorCode::Invalid, message));
        }
        match self.self_test {
            Err(reason) if needs.is_some_and(|needs| needs.gpus > 0) => {
                Err(Rejection::new(ErrorCode::Unsatisfiable, reason))
            }
            _ => Ok(()),
        }
    }
}

/// Whether a queue with `present` jobs takes `more`.
pub fn check_queue_room(present: usize, more: usize, most: usize) -> Result<(), Rejection> {
    if present + more <= most {
        Ok(())
    } else if more == 1 {
        Err(over_limit(format!(
            "the queue is full, with {most} jobs; wait, cancel some, or raise queue.max_jobs"
        )))
    } else {
        Err(over_limit(format!(
            "the queue has room for {} more jobs, so none of these {more} was accepted; wait, split them, or raise queue.max_jobs",
            most.saturating_sub(present)
        )))
    }
}

/// The same for one user's part of it.
pub fn check_user_room(user: &str, present: usize, more: usize, most: usize) -> Result<(), Rejection> {
    if present + more <= most {
        return Ok(());
    }
    Err(over_limit(format!(
        "{user} may have {most} jobs queued or running (max_jobs) and has {present}, so nothing was queued; wait, or cancel some"
    )))
}
