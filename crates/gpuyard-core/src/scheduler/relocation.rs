//! What the rebalancer asks of the scheduler, where a move takes time and may fail. A job stays on its node.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use itertools::Itertools;

use super::device::{DeviceState, everyone, is_running};
use super::queue::Rank;
use super::{Grant, QueuePolicy, Scheduler, Wait};
use crate::job::JobId;
use crate::request::{Needs, Portion};
use crate::units::{Bytes, MilliCpus, Millis};

/// How many places are tried for one job, each without a job that had nowhere to go from the last.
const MOST_TRIES: usize = 16;

/// A job that waits for GPUs, at the head of those with its needs.
#[derive(Debug, Clone, Copy)]
pub struct Blocked {
    pub job: JobId,
    pub priority: i32,
    pub gpus: u32,
}

/// A running job that may give way.
#[derive(Debug, Clone)]
pub struct Displaceable {
    pub job: JobId,
    pub priority: i32,
    pub cost: Millis,
    /// What it needs elsewhere.
    pub needs: Needs,
    /// With nowhere to go, it may be suspended.
    pub yields: bool,
    /// If its process outlives a suspension, the RAM that this adds to what it has.
    pub parked_ram: Option<Bytes>,
}

/// A place for a waiting job, and where those in its way go: `None` is into suspension.
#[derive(Debug, Clone)]
pub struct Room {
    pub grant: Grant,
    pub displaced: Vec<(JobId, Option<Grant>)>,
}

/// What a running job needs of another GPU: it has its CPUs and RAM already.
fn gpus_alone(needs: &Needs) -> Needs {
    Needs { cpus: MilliCpus::ZERO, ram: Bytes::ZERO, duration: None, ..needs.clone() }
}

impl Scheduler {
    pub fn grant_of(&self, job: JobId) -> Option<&Grant> {
        self.cluster.placed_job(job).map(|placed| &placed.grant)
    }

    /// Changes what a running job holds.
    pub fn regrant(&mut self, job: JobId, grant: Grant) {
        if let Some(placed) = self.cluster.remove_job(job) {
            self.cluster.add_job(placed.rank, grant);
            self.note_new_room();
        }
    }

    /// Runs `trial`, and then puts every job and reservation back.
    pub fn dry_run<T>(&mut self, trial: impl FnOnce(&mut Self) -> T) -> T {
        let (seating, considered) = (self.cluster.seating(), self.considered);
        let result = trial(self);
        self.cluster.put_back(seating);
        self.considered = considered;
        result
    }

    /// The best GPUs for a running job if it left its own, which they may be. It keeps its CPUs and RAM.
    pub fn place_for(&mut self, job: JobId, needs: &Needs, now: Millis) -> Option<Grant> {
        let needs = gpus_alone(&self.within_quota(job, needs));
        let old = self.cluster.remove_job(job)?;
        let found = self
            .cluster
            .place(&needs, self.affinity_of(job), now)
            .filter(|(_, new)| new.node == old.grant.node);
        let grant = found.map(|(_, new)| Grant { bookings: new.bookings, ..old.grant.clone() });
        self.cluster.add_job(old.rank, old.grant);
        grant
    }

    /// Why [`Scheduler::place_for`] finds none.
    pub fn obstacles(&mut self, job: JobId, needs: &Needs, now: Millis) -> Option<Wait> {
        let needs = gpus_alone(needs);
        let quota = self.narrowed(self.entries.get(&job)?, &needs).map(|(_, wait)| wait);
        let wait = self.dry_run(|scheduler| {
            let node = scheduler.cluster.remove_job(job)?.grant.node;
            Some(scheduler.cluster.pools()[node].explain(Rank::new(i32::MIN, JobId(u64::MAX)), &needs, now))
        })?;
        Some(quota.filter(|_| wait == Wait::Starting).unwrap_or(wait))
    }

    fn within_quota(&self, job: JobId, needs: &Needs) -> Needs {
        let narrowed = self.entries.get(&job).and_then(|entry| self.narrowed(entry, needs));
        narrowed.map_or_else(|| needs.clone(), |(needs, _)| needs)
    }

    /// Whether the other running jobs and outside use leave room for `grant`'s bookings.
    pub fn has_room(&self, job: JobId, grant: &Grant) -> bool {
        let others = |rank: Rank, presence| rank.job != job && is_running(rank, presence);
        grant.bookings.iter().all(|booking| {
            let portion = if booking.whole { Portion::Whole } else { Portion::Share(booking.bytes) };
            self.gpus().any(|gpu| gpu.account.key == booking.device && gpu.fits(portion, others))
        })
    }

    /// The RAM that is neither booked nor used.
    pub fn free_ram(&self, node: usize) -> Bytes {
        self.cluster.pools().get(node).map_or(Bytes::ZERO, |pool| pool.host_room(is_running).1)
    }

    /// Those for which room could be made, in order.
    pub fn blocked(&self, now: Millis) -> impl Iterator<Item = Blocked> {
        let heads =
            std::iter::successors(self.queue.next_head(None), |rank| self.queue.next_head(Some(*rank)));
        let heads = heads.filter(move |rank| {
            self.entries.get(&rank.job).is_some_and(|entry| self.bar(entry, now).is_none())
        });
        heads.take(if self.settings.queue == QueuePolicy::Fifo { 1 } else { usize::MAX }).filter_map(|rank| {
            let gpus = self.entries.get(&rank.job)?.needs.as_ref()?.gpus;
            (gpus > 0).then_some(Blocked { job: rank.job, priority: rank.priority(), gpus })
        })
    }

    /// Keeps a place for a waiting job from all behind it, in place of any that was kept before.
    pub fn keep_room(&mut self, kept: Option<(JobId, Grant)>) {
        if std::mem::replace(&mut self.kept, kept) != self.kept {
            self.considered = None;
        }
    }

    /// The place that disturbs the least important of `candidates`. If the job fits as things are, nobody is displaced.
    pub fn room_for(&mut self, job: JobId, mut candidates: Vec<Displaceable>, now: Millis) -> Option<Room> {
        let entry = self.entries.get(&job)?;
        let rank = self.queue.standing(entry.owner, entry.rank);
        let needs = self.within_quota(job, entry.needs.as_ref()?);
        // One that has submitted jobs may be waiting for this very one.
        candidates.retain(|other| !self.cluster.parents.contains(&other.job));
        candidates.sort_by_key(|other| Reverse((other.priority, other.cost)));
        self.dry_run(|scheduler| {
            scheduler.cluster.drop_reservations_from(rank);
            if let Some((_, grant)) = scheduler.cluster.place(&needs, scheduler.affinity_of(job), now) {
                return Some(Room { grant, displaced: Vec::new() });
            }
            for _ in 0..MOST_TRIES {
                let mut attempt = |spreads| {
                    scheduler.dry_run(|scheduler| scheduler.try_room(rank, &needs, &candidates, spreads, now))
                };
                // Spread out, they slow each other least; packed, more of them fit.
                let spread = attempt(true)?
                    .ok()
                    .filter(|room| room.displaced.iter().all(|(_, target)| target.is_some()));
                match spread.map(Ok).or_else(|| attempt(false))? {
                    Ok(room) => return Some(room),
                    Err(stuck) => candidates.retain(|other| other.job != stuck),
                }
            }
            None
        })
    }

    /// The first waiting job that could start without some of the `idle` jobs, and those. The jobs that are `going`
    /// count as gone.
    pub fn idle_in_the_way(
        &mut self,
        idle: &[JobId],
        going: &[JobId],
        now: Millis,
    ) -> Option<(JobId, Vec<JobId>)> {
        let candidate = |job: &JobId| Displaceable {
            job: *job,
            priority: self.entries.get(job).map_or(0, |entry| entry.rank.priority()),
            cost: Millis::seconds(1),
            // It has no use for another GPU.
            needs: Needs { gpus: 1, allowed: Some(BTreeSet::new()), ..Needs::default() },
            yields: true,
            parked_ram: None,
        };
        let candidates: Vec<_> = idle.iter().map(candidate).collect();
        let blocked: Vec<_> = self.blocked(now).take(MOST_TRIES).collect();
        let (job, room) = self.dry_run(|scheduler| {
            for job in going {
                scheduler.cluster.remove_job(*job);
            }
            blocked.iter().find_map(|Blocked { job, .. }| {
                Some((*job, scheduler.room_for(*job, candidates.clone(), now)?))
            })
        })?;
        Some((job, room.displaced.into_iter().map(|(job, _)| job).collect()))
    }

    fn least_crowded_gpu(&mut self, job: JobId, needs: &Needs, now: Millis) -> Option<Grant> {
        let gpus = self.gpus().filter(|gpu| gpu.portion(needs).is_some());
        let by_crowd =
            gpus.map(|gpu| (gpu.occupants.len(), gpu.account.key.clone())).sorted_by_key(|(crowd, _)| *crowd);
        by_crowd.into_iter().find_map(|(_, key)| {
            self.place_for(job, &Needs { allowed: Some([key].into()), ..needs.clone() }, now)
        })
    }

    /// The error is a job with nowhere to go.
    fn try_room(
        &mut self,
        rank: Rank,
        needs: &Needs,
        candidates: &[Displaceable],
        spreads: bool,
        now: Millis,
    ) -> Option<Result<Room, JobId>> {
        let jobs: Vec<_> = candidates.iter().map(|other| other.job).collect();
        let disturbance = |gpu: &DeviceState| {
            let there = candidates
                .iter()
                .filter(|other| gpu.occupants.iter().any(|occupant| occupant.rank.job == other.job));
            (there.clone().map(|other| other.priority).max(), there.map(|other| other.cost).sum::<Millis>())
        };
        let clearing = (0..self.cluster.pools().len())
            .find_map(|node| self.clearing_among(node, needs, &jobs, usize::MAX, disturbance))?;
        self.cluster.keep_for(rank, &clearing.grant);
        let mut leaving: Vec<_> =
            candidates.iter().filter(|other| clearing.displaced.contains(&other.job)).collect();
        leaving.sort_by_key(|other| {
            (other.yields, Reverse((other.needs.gpus, other.needs.mem.unwrap_or(Bytes(u64::MAX)))))
        });
        let mut displaced = Vec::new();
        for other @ Displaceable { job, needs, yields, .. } in leaving.iter().copied() {
            let found = if spreads && needs.gpus == 1 {
                self.least_crowded_gpu(*job, needs, now)
            } else {
                self.place_for(*job, needs, now)
            };
            let elsewhere =
                found.filter(|grant| self.grant_of(*job).is_some_and(|old| !old.has_place_of(grant)));
            match &elsewhere {
                Some(grant) => self.regrant(*job, grant.clone()),
                None if *yields => self.suspend(other),
                None => return Some(Err(*job)),
            }
            displaced.push((*job, elsewhere));
        }
        // A moved job keeps its CPUs and RAM, so where those are short, only a suspension helps.
        self.cluster.drop_reservation(clearing.grant.node, rank);
        while self.cluster.pools()[clearing.grant.node].host_lacks(&clearing.grant, everyone).is_some() {
            let moved = displaced
                .iter_mut()
                .zip(&leaving)
                .filter(|((_, target), other)| target.is_some() && other.yields);
            let Some(((_, target), other)) = moved.min_by_key(|(_, other)| other.priority) else {
                return Some(Err(leaving.first()?.job));
            };
            *target = None;
            self.suspend(other);
        }
        Some(Ok(Room { grant: clearing.grant, displaced }))
    }

    fn suspend(&mut self, job: &Displaceable) {
        if let Some((placed, more)) = self.cluster.remove_job(job.job).zip(job.parked_ram) {
            let grant = Grant {
                bookings: Vec::new(),
                cpus: MilliCpus::ZERO,
                ram: placed.grant.ram + more,
                ..placed.grant
            };
            self.cluster.add_job(placed.rank, grant);
        }
    }
}
