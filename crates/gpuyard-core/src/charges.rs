//! How many GPUs a job or a user counts as, for quotas, shares and `usage`.
//!
//! On each GPU a job counts as the greatest of its booking, its memory and its part of the GPU's time. Nobody counts as
//! more than all of one GPU.

use std::collections::{BTreeMap, BTreeSet};

use crate::inventory::{Device, DeviceKey, DeviceLabel};
use crate::job::JobId;
use crate::ledger::{Account, Holder, Tolerance};
use crate::metrics::IDLE_PERCENT;
use crate::metrics::usage::uses_on;
use crate::scheduler::decayed;
use crate::units::{Bytes, Millis};

/// A job's part of a GPU's time is remembered with this half-life, so that a pause between two epochs starts no job.
const TIME_REMEMBERED: Millis = Millis::seconds(10);

/// The part of a GPU that this much of its memory is.
pub fn part_of(device: &Device, bytes: Bytes) -> Option<f64> {
    let memory = device.memory?;
    Some(if bytes >= memory.capacity() { 1.0 } else { bytes.0 as f64 / memory.total.0 as f64 })
}

/// What one user has of one GPU, apart from their jobs' bookings.
#[derive(Debug, Clone, PartialEq)]
pub struct Charge {
    pub user: String,
    pub gpu: DeviceLabel,
    pub above_bookings: f64,
    /// The job that is furthest above its booking.
    pub job: Option<JobId>,
    /// By their processes and other gpuyards' jobs.
    pub outside: f64,
    /// Those, if they are more than an idle program. Only then do they count towards a quota.
    pub outsiders: Vec<Holder>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Charges {
    pub users: Vec<Charge>,
    /// For quotas: each job that uses more than it booked, with the GPUs that it counts as.
    pub jobs: BTreeMap<JobId, f64>,
    /// The GPUs that jobs use without having been given them.
    pub strays: BTreeSet<(JobId, u32)>,
}

#[derive(Debug, Default)]
pub struct Meter {
    at: Millis,
    mean_times: BTreeMap<(JobId, DeviceKey), f64>,
}

/// One holder's parts of one GPU.
struct Parts<'a> {
    holder: &'a Holder,
    bytes: Bytes,
    booked: f64,
    memory: f64,
    time: f64,
}

impl Meter {
    pub fn measure<'a>(
        &mut self,
        now: Millis,
        accounts: impl Iterator<Item = &'a Account>,
        tolerance: Tolerance,
        user_of: impl Fn(JobId) -> Option<String>,
    ) -> Charges {
        let kept = decayed(1.0, now - std::mem::replace(&mut self.at, now), TIME_REMEMBERED);
        let earlier = std::mem::take(&mut self.mean_times);
        let mut charges = Charges::default();
        let mut jobs: BTreeMap<JobId, (f64, f64)> = BTreeMap::new();
        for account in accounts {
            let user_of = |holder: &Holder| match holder.job() {
                Some(job) => user_of(job),
                None => holder.outside_user().map(str::to_owned),
            };
            let mut by_user: BTreeMap<String, Vec<Parts>> = BTreeMap::new();
            for parts in divide(account, user_of) {
                if let Some(job) = parts.holder.job() {
                    let key = (job, account.key.clone());
                    let mean =
                        earlier.get(&key).map_or(parts.time, |mean| mean * kept + parts.time * (1.0 - kept));
                    self.mean_times.insert(key, mean);
                    let (booked, counted) = jobs.entry(job).or_default();
                    *booked += parts.booked;
                    *counted += parts.memory.max(parts.time).max(mean);
                    if parts.holder.booked.is_none() && parts.is_more_than_idle(tolerance) {
                        charges.strays.insert((job, account.device.index));
                    }
                }
                if let Some(user) = user_of(parts.holder) {
                    by_user.entry(user).or_default().push(parts);
                }
            }
            for (user, parts) in by_user {
                charges.users.push(charge(user, account.device.label(), &parts, tolerance));
            }
        }
        for (job, (booked, counted)) in jobs {
            if counted > booked {
                charges.jobs.insert(job, counted);
            }
        }
        charges
    }
}

impl Parts<'_> {
    fn is_more_than_idle(&self, tolerance: Tolerance) -> bool {
        is_more_than_idle(self.bytes, self.time, tolerance)
    }
}

fn is_more_than_idle(bytes: Bytes, time: f64, tolerance: Tolerance) -> bool {
    bytes > tolerance.memory || time * 100.0 > f64::from(tolerance.utilization_percent.max(IDLE_PERCENT))
}

fn divide(account: &Account, user_of: impl Fn(&Holder) -> Option<String>) -> Vec<Parts<'_>> {
    let (device, uses) = (&account.device, uses_on(account));
    let known: u32 = uses.iter().filter_map(|(_, used)| used.utilization_percent).sum();
    let unknown = uses.iter().filter(|(_, used)| used.utilization_percent.is_none()).count();
    // Where the driver gives only the GPU's figure, that is still the user's if nobody else is there.
    let users: BTreeSet<_> = account.holders.iter().map(user_of).collect();
    let rest = match device.utilization_percent {
        Some(percent) if users.len() == 1 && !device.stale => percent.saturating_sub(known),
        _ => 0,
    };
    let mut all = Vec::new();
    for (holder, used) in uses {
        let percent = used.utilization_percent.map_or(f64::from(rest) / unknown.max(1) as f64, f64::from);
        let bytes = holder.booked.max(used.memory_bytes).unwrap_or_default();
        let part = |bytes| if holder.whole { 1.0 } else { part_of(device, bytes).unwrap_or(0.0) };
        all.push(Parts {
            holder,
            bytes,
            booked: holder.booked.map_or(0.0, part),
            memory: part(bytes),
            // Processes that take turns can each seem to have most of the time.
            time: percent / f64::from(known.max(100)),
        });
    }
    all
}

fn charge(user: String, gpu: DeviceLabel, parts: &[Parts], tolerance: Tolerance) -> Charge {
    let (jobs, others): (Vec<&Parts>, Vec<&Parts>) =
        parts.iter().partition(|parts| parts.holder.job().is_some());
    let booked: f64 = jobs.iter().map(|job| job.booked).sum();
    let counted = jobs.iter().map(|job| job.memory.max(job.time)).sum::<f64>().min(1.0);
    let memory: f64 = others.iter().map(|other| other.memory).sum();
    let time: f64 = others.iter().map(|other| other.time).sum();
    let bytes = others.iter().map(|other| other.bytes).sum();
    let excess = |job: &Parts| job.memory.max(job.time) - job.booked;
    let mut outsiders = Vec::new();
    if is_more_than_idle(bytes, time, tolerance) {
        outsiders.extend(others.iter().map(|other| other.holder.clone()));
    }
    Charge {
        user,
        gpu,
        above_bookings: (counted - booked).max(0.0),
        job: jobs
            .iter()
            .max_by(|one, other| excess(one).total_cmp(&excess(other)))
            .and_then(|parts| parts.holder.job()),
        outside: memory.max(time).min(1.0 - counted),
        outsiders,
    }
}
