//! The service's hold on jobs. A shim is its user's, who may stop it or forge its files, so the cgroup has the last word.

use std::time::{Duration, Instant};

use gpuyard_api::order::Confinement;
use gpuyard_core::inventory::{Device, Inventory};
use gpuyard_core::job::{JobId, MoveMethod};
use gpuyard_core::outcome::Outcome;
use gpuyard_core::phases::Verdict;
use gpuyard_core::process::JobCgroup;
use gpuyard_core::units::{Bytes, Millis};

use super::orphans::Orphans;
use super::watch::Link;
use super::{Daemon, log};
use crate::flight::Flight;
use crate::formats::config::Config;
use crate::job::Job;
use crate::sys::cgroup;
use crate::sys::fence::Fence;

/// What a shim gets beyond the job's grace, to end it by itself.
const LEEWAY: Duration = Duration::from_secs(3);
/// The same for a time limit, which starts a little after the grant.
const LEEWAY_ON_LIMIT: Duration = Duration::from_secs(10);
/// How many times its usual CPU a job gets while its GPUs wait for data.
const BOOST: u32 = 3;

#[derive(Default)]
pub struct Warden {
    /// Those of attempts that are over, until the kernel lets them be removed.
    spent: Vec<JobCgroup>,
    pub problem: Option<String>,
}

/// What is kept of one attempt.
#[derive(Default)]
pub struct Ward {
    /// When it must be gone, having been told to stop.
    stop_by: Option<Instant>,
    /// The end of its grant, and the same on a clock that never jumps.
    limit: Option<(Millis, Instant)>,
    weight: Option<u32>,
}

impl Ward {
    fn stop_within(&mut self, grace: Millis) {
        self.stop_by = self
            .stop_by
            .into_iter()
            .chain(Instant::now().checked_add(grace.as_duration().saturating_add(LEEWAY)))
            .min();
    }
}

impl Warden {
    fn note(&mut self, problem: Option<String>) {
        problem.iter().filter(|_| problem != self.problem).for_each(log);
        self.problem = problem;
    }

    /// Makes an attempt's cgroup. If that is fenced, also gives the machine as it looks from inside.
    ///
    /// A live job has no fence: the driver can restore a process only on a GPU that it could open from its start.
    pub fn confine(
        &mut self,
        job: &Job,
        token: &str,
        ram: Option<Bytes>,
        gpus: Option<(&Inventory, &[&Device])>,
        config: &Config,
    ) -> (Option<Confinement>, Option<Inventory>) {
        let make = || cgroup::confine(token, job.request.cpus.filter(|cpus| cpus.0 > 0), ram);
        let Some(made) = make() else {
            self.note(Some("no cgroup can be made, so jobs are neither confined nor fenced; mount /sys/fs/cgroup for writing".to_owned()));
            return (None, None);
        };
        let wants_fence = |(inventory, _): &(&Inventory, _)| {
            config.service.fence && job.options.means != MoveMethod::Live && !inventory.devices.is_empty()
        };
        let Some((inventory, granted)) = gpus.filter(wants_fence) else { return (Some(made), None) };
        let fenced = Fence::around(inventory, granted).map_err(|cause| (cause, false));
        match fenced.and_then(|(fence, inside)| {
            fence.raise(&made.cgroup).map(|()| inside).map_err(|error| (error.to_string(), true))
        }) {
            Ok(inside) => {
                self.note(None);
                (Some(made), Some(inside))
            }
            Err((cause, is_replaced)) => {
                self.note(Some(format!(
                    "jobs aren't fenced off other GPUs, since {cause}; service.fence = false accepts that"
                )));
                // Half a fence would change how the job counts its GPUs.
                let afresh = || {
                    cgroup::remove(&made.cgroup);
                    make()
                };
                (if is_replaced { afresh() } else { Some(made) }, None)
            }
        }
    }

    pub fn release(&mut self, cgroup: JobCgroup) {
        self.spent.push(cgroup);
        self.tidy();
    }

    fn tidy(&mut self) {
        self.spent.retain(|spent| {
            cgroup::purge(spent);
            cgroup::remove(spent);
            spent.folders.iter().any(|folder| std::path::Path::new(folder).exists())
        });
    }
}

impl Daemon {
    /// At each tick.
    pub(super) fn patrol(&mut self) {
        self.warden.tidy();
        let mut overdue = Vec::new();
        for (id, watch) in &mut self.watches {
            let Some((job, attempt)) = self.jobs.get(id).and_then(|job| Some((job, job.attempt.as_ref()?)))
            else {
                continue;
            };
            let (Some(cgroup), ward) = (&attempt.cgroup, &mut watch.ward) else { continue };
            let is_leaving = job.flight.as_deref().is_some_and(Flight::ends_its_processes);
            if job.cancelling.is_some() || is_leaving {
                ward.stop_within(watch.involvement.grace(job));
            }
            if ward.limit.map(|(until, _)| until) != attempt.grant.until {
                let left =
                    |until: Millis| (until - crate::now()).as_duration().saturating_add(LEEWAY_ON_LIMIT);
                ward.limit = attempt
                    .grant
                    .until
                    .and_then(|until| Some((until, Instant::now().checked_add(left(until))?)));
            }
            let is_late = ward
                .stop_by
                .into_iter()
                .chain(ward.limit.map(|(_, moment)| moment))
                .any(|moment| moment <= Instant::now());
            if is_late && matches!(watch.link, Link::Pipe(_) | Link::Polled | Link::Orphaned(_)) {
                overdue.push(*id);
            }

            let training = watch.usage.as_ref().and_then(|usage| usage.training.as_ref());
            let was_boosted = ward.weight > Some(attempt.grant.bookings.len().max(1) as u32);
            // Once boosted it stays so while it trains, or the boost would end as soon as it had worked.
            let is_boosted = self.config.current.jobs.boost
                && training
                    .is_some_and(|training| was_boosted || training.verdict == Verdict::StarvedForData);
            let weight = attempt.grant.bookings.len().max(1) as u32 * if is_boosted { BOOST } else { 1 };
            if ward.weight.replace(weight) != Some(weight) {
                cgroup::weigh(cgroup, weight);
            }
        }
        for id in overdue {
            self.watches.entry(id).and_modify(|watch| watch.link = Link::Orphaned(Orphans::condemned()));
            self.check_orphans(id);
        }
    }

    /// Puts the shim of a `run` in its attempt's cgroup. Returns whether the attempt is still on offer.
    pub(super) fn admit_shim(&mut self, id: JobId, token: &str, pid: Option<u32>) -> Result<bool, String> {
        let Some(Link::Offered { order, .. }) = self.watches.get(&id).map(|watch| &watch.link) else {
            return Ok(false);
        };
        let Some(given) = order.confinement.as_ref().filter(|_| order.token == token) else {
            return Ok(false);
        };
        let owner = self.jobs.get(&id).and_then(Job::uid);
        let pid = pid.filter(|pid| gpuyard_probe::inspect::owner(*pid) == owner);
        let pid =
            pid.ok_or("the service can't see this process, and so can't confine it; use `gpuyard submit`")?;
        cgroup::admit(&given.cgroup, pid)
            .map(|()| true)
            .map_err(|error| format!("the job can't be put in its cgroup: {error}"))
    }

    /// Replaces what a user could gain by, or harm the database with.
    pub(super) fn verify_outcome(&self, id: JobId, outcome: &mut Outcome) {
        let Some(job) = self.jobs.get(&id).filter(|job| job.owner.is_some()) else { return };
        // Only for an end that no daemon was there to see is the shim's word taken.
        let saw_it = crate::now() - self.started > LEEWAY.into();
        outcome.ended = if saw_it {
            crate::now()
        } else {
            outcome.ended.max(job.started.unwrap_or_default()).min(crate::now())
        };
        outcome.log_bytes = self.measure_log(job);
    }
}
