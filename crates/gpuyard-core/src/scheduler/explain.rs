//! Why a job waits, as data and as a sentence.

use std::fmt;

use super::device::{Counts, DeviceState, in_the_way, is_running};
use super::pool::{Pool, Shortage};
use super::queue::Rank;
use super::quotas::{Filled, Quota};
use crate::inventory::DeviceLabel;
use crate::job::JobId;
use crate::ledger::{Holder, Owner};
use crate::request::{Needs, Portion};
use crate::text::{count, list};
use crate::units::{Bytes, Millis};

#[derive(Debug, Clone, PartialEq)]
pub enum Wait {
    /// This many jobs must succeed first.
    Dependencies {
        first: Vec<JobId>,
        count: usize,
    },
    Parked,
    /// This many of its group may run at once, and as many run or are ahead of it.
    Group(usize),
    Quota(Quota, Filled),
    /// It may not be gone in this time, when the server is to be empty.
    Closing(Millis),
    /// It would fit but for an administrator's reservation.
    Reservation {
        id: u64,
        beneficiary: String,
        begins_in: Millis,
        ends_in: Millis,
    },
    /// The queue is strict, and this job, which is ahead, can't start.
    Behind(JobId),
    /// The driver has given no reading that can be trusted.
    Driver,
    /// Too few GPUs are `ready`. Each other one that suits the job has an obstacle; the smallest comes first.
    Gpus {
        needs: Needs,
        ready: usize,
        obstacles: Vec<(DeviceLabel, Obstacle)>,
    },
    /// The host is short, perhaps only because of what is kept for a job ahead.
    Host {
        shortage: Shortage,
        kept_for: Option<JobId>,
    },
    /// Nothing is in its way: it starts with the next pass.
    Starting,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Obstacle {
    /// It has room, which is kept for a job ahead.
    Kept(JobId),
    /// `free` is given when a share would fit but for the amount. `outside` is use that no holder explains.
    Held {
        free: Option<Bytes>,
        holders: Vec<Holder>,
        outside: Bytes,
    },
    Closed(String),
    /// It has the memory, but not the time.
    Busy,
}

impl Wait {
    /// Lower is nearer to starting.
    pub(super) fn distance(&self) -> (u8, usize) {
        match self {
            Self::Starting => (0, 0),
            Self::Gpus { needs, ready, obstacles } => {
                (2 + u8::from(obstacles.is_empty()), needs.gpus as usize - ready)
            }
            _ => (1, 0),
        }
    }
}

impl Pool {
    pub(super) fn explain(&self, rank: Rank, needs: &Needs, now: Millis) -> Wait {
        let in_the_way = in_the_way(needs, now);
        let ahead = move |other: Rank, presence| {
            in_the_way(other, presence) && (other < rank || is_running(other, presence))
        };
        let Some(grant) = self.choose(needs, ahead, |_, _| ()) else {
            let verdicts: Vec<_> = self.gpus.iter().filter_map(|gpu| gpu.verdict(needs, ahead)).collect();
            let ready = verdicts.iter().filter(|(_, obstacle)| obstacle.is_none()).count();
            let mut obstacles: Vec<_> =
                verdicts.into_iter().filter_map(|(label, found)| Some((label, found?))).collect();
            obstacles.sort_by_key(|(_, obstacle)| match obstacle {
                Obstacle::Kept(_) => (0, 0),
                Obstacle::Closed(_) | Obstacle::Busy => (1, 0),
                Obstacle::Held { free, .. } => (2, u64::MAX - free.unwrap_or_default().0),
            });
            return Wait::Gpus { needs: needs.clone(), ready, obstacles };
        };
        let Some(shortage) = self.host_lacks(&grant, ahead) else { return Wait::Starting };
        let waiter =
            self.on_host.iter().find(|other| !is_running(other.rank, other.presence) && other.rank < rank);
        let kept_for =
            waiter.filter(|_| self.host_lacks(&grant, is_running).is_none()).map(|other| other.rank.job);
        Wait::Host { shortage, kept_for }
    }
}

impl DeviceState {
    /// `None` if the device doesn't suit the job at all.
    fn verdict(&self, needs: &Needs, ahead: impl Counts) -> Option<(DeviceLabel, Option<Obstacle>)> {
        let device = &self.account.device;
        let portion = self
            .portion(needs)
            .or(needs.awaits_repair(device, &self.account.key).then_some(Portion::Whole))?;
        let obstacle = if let Some(problem) = self.account.problem() {
            Some(Obstacle::Closed(problem))
        } else if self.fits(portion, ahead) && self.has_time_for(needs, ahead) {
            None
        } else if self.fits(portion, is_running) && !self.has_time_for(needs, is_running) {
            Some(Obstacle::Busy)
        } else if self.fits(portion, is_running) {
            self.counted(ahead)
                .find(|other| !is_running(other.rank, other.presence))
                .map(|other| Obstacle::Kept(other.rank.job))
        } else {
            Some(self.held(portion))
        };
        Some((device.label(), obstacle))
    }

    fn held(&self, portion: Portion) -> Obstacle {
        // Our own jobs come from the pool, which knows of those that started after the reading.
        let mut holders: Vec<_> =
            self.account.holders.iter().filter(|holder| !holder.is_own_booking()).cloned().collect();
        let listed = holders.iter().filter(|holder| holder.booked.is_none()).map(Holder::charge).sum();
        holders.extend(self.counted(is_running).map(|own| Holder {
            owner: Owner::Job(own.rank.job),
            booked: Some(own.share.bytes),
            whole: own.share.whole,
            used: None,
            utilization_percent: None,
            tenant: None,
        }));
        holders.sort_by_key(|holder| std::cmp::Reverse(holder.charge()));
        let shareable = portion != Portion::Whole
            && !self.others.bar_shares
            && !holders.iter().any(|holder| holder.whole);
        Obstacle::Held {
            free: shareable.then(|| self.room(is_running)),
            holders,
            outside: self.account.outside - listed,
        }
    }
}

fn roughly(time: Millis) -> Millis {
    let unit = if time > Millis::seconds(120) { 60_000 } else { 1000 };
    Millis(time.0 / unit * unit)
}

impl fmt::Display for Wait {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dependencies { first, count } => {
                let plural = if *count > 1 { "s" } else { "" };
                let more = if *count > first.len() {
                    format!(" and {} more", count - first.len())
                } else {
                    String::new()
                };
                write!(out, "waits for job{plural} {}{more} to succeed", list(first, usize::MAX))
            }
            Self::Parked => out.write_str("its `gpuyard run` is stopped; resume it with `fg`"),
            Self::Behind(job) => write!(
                out,
                "job {job} is ahead of it and can't start yet, and no job may pass another (queue.policy is fifo)"
            ),
            Self::Group(most) => write!(out, "{most} of its group may run at once (--max-running)"),
            Self::Quota(quota, filled) => write!(out, "it is over a quota: {quota}{filled}"),
            Self::Closing(left) if *left < Millis::seconds(1) => {
                out.write_str("the server is drained for maintenance")
            }
            Self::Closing(left) => write!(
                out,
                "the server is to be empty in {}, so only jobs whose --time and --grace end by then start",
                roughly(*left)
            ),
            Self::Reservation { id, beneficiary, begins_in, ends_in } => {
                write!(out, "it needs GPUs that reservation {id} keeps for {beneficiary} ")?;
                match roughly(*begins_in) {
                    Millis::ZERO => write!(out, "for another {}", roughly(*ends_in)),
                    left => write!(
                        out,
                        "in {left}; until then they take jobs whose --time and --grace end first, or that have --move"
                    ),
                }
            }
            Self::Driver => out.write_str("the GPU driver has not answered yet"),
            Self::Starting => out.write_str("about to start"),
            Self::Gpus { needs, ready, obstacles } => {
                write!(out, "needs {}", needs.describe_gpus())?;
                if *ready > 0 {
                    write!(out, ", and {ready} {} free", if *ready == 1 { "is" } else { "are" })?;
                }
                if obstacles.is_empty() {
                    return out.write_str("; no other that suits it is here now");
                }
                const SHOWN: usize = 3;
                for (position, (label, obstacle)) in obstacles.iter().take(SHOWN).enumerate() {
                    write!(out, "{} GPU {label}{obstacle}", if position == 0 { ":" } else { ";" })?;
                }
                match obstacles.len().saturating_sub(SHOWN) {
                    0 => Ok(()),
                    more => write!(out, "; no room on {}", count(more, "other")),
                }
            }
            Self::Host { shortage, kept_for } => {
                write!(out, "{shortage}")?;
                kept_for.map_or(Ok(()), |job| write!(out, "; the rest is reserved for job {job}"))
            }
        }
    }
}

impl fmt::Display for Shortage {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
Self::Cpus { needed, free } => write!(out, "needs --cpus {needed}, with {free} free"),
Self::Ram { needed, free } => write!(out, "needs {needed} of RAM, with {free} free"),
Self::Pressure => out.write_str(
"the machine is short of memory, and another job would make that worse (queue.hold_under_pressure)"),
Self::Running(most) => write!(out, "{} may run at once (queue.max_running)", count(*most, "job")),
Self::Unbooked(most) => write!(out, "{} with no GPU and no --cpus may run at once (queue.max_unbooked)", count(*most, "job")),
}
    }
}

impl fmt::Display for Obstacle {
    /// The rest of a sentence that starts "GPU 2".
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kept(job) => write!(out, " is reserved for job {job}"),
            Self::Busy => out.write_str(" is kept busy by its jobs"),
            Self::Closed(problem) => write!(out, " is out of use: {problem}"),
            Self::Held { free, holders, outside } => {
                let worth_naming = *outside >= Bytes::gib(1) || holders.is_empty();
                let unlisted = worth_naming.then(|| format!("unlisted use ({outside})"));
                let holders = list(holders.iter().map(Holder::to_string).chain(unlisted), 3);
                match free {
                    Some(free) => write!(out, " has {free} free beside {holders}"),
                    None => write!(out, " is held by {holders}"),
                }
            }
        }
    }
}
