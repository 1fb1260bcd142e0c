//! The search for room: where a waiting job would fit if running jobs left, and where those would go.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::clearing::{Clearing, Displaceable};
use crate::job::JobId;
use crate::request::Needs;
use crate::scheduler::device::{DeviceState, everyone, is_kept};
use crate::scheduler::pool::Pool;
use crate::scheduler::{Grant, Scheduler, Trial, Waiter};
use crate::units::{MilliCpus, Millis};

/// The best place is chosen from this many nodes: those that could be cleared and are nearest to having room.
const MOST_NODES_COMPARED: usize = 256;
/// The search gives up once this many places have turned out to hold a job with nowhere to go.
const MOST_TRIES: usize = 32;

/// A question about room for one job.
pub struct Search<'a> {
    pub waiter: &'a Waiter,
    /// Describes a running job, if it may give way.
    pub displaceable: &'a dyn Fn(JobId, &Scheduler) -> Option<Displaceable>,
    /// Whether a job, waiting or displaced, may be put on a node.
    pub may_use: &'a dyn Fn(JobId, usize) -> bool,
    pub most_displaced: usize,
    /// Whether those that [can be](Displaceable::can_be_suspended) are suspended if they have nowhere to go.
    pub may_suspend: bool,
    pub now: Millis,
}

/// A place for a waiting job.
#[derive(Debug, Clone)]
pub struct Room {
    pub grant: Grant,
    /// The jobs in its way, each with where it goes; `None` suspends it. The moves are possible one by one, in this order.
    pub displaced: Vec<(JobId, Option<Grant>)>,
    /// The jobs in its way that have nowhere to go yet. Only [`Search::gather`] leaves any.
    pub remaining: Vec<JobId>,
}

impl Search<'_> {
    /// The place that disturbs the least important jobs, and of those the least. If the job fits as things are, nobody
    /// is displaced.
    pub fn find(&self, trial: &mut Trial) -> Option<Room> {
        let Waiter { rank, needs, .. } = self.waiter;
        let mut trial = trial.trial();
        trial.drop_kept_room_from(*rank);
        if let Some(grant) = trial.place(self.waiter, |node| (self.may_use)(rank.job, node), self.now) {
            return Some(Room { grant, displaced: Vec::new(), remaining: Vec::new() });
        }
        // Moves only gather what is free already.
        if !self.may_suspend && trial.placer().has_too_little_free(needs) {
            return None;
        }

        let mut prospects = Prospects::default();
        let nodes = self.nearest_nodes(&trial).into_iter();
        let mut clearings: Vec<Clearing> = nodes
            .filter_map(|node| self.clearing(&mut trial, node, &mut prospects))
            .take(MOST_NODES_COMPARED)
            .collect();
        for _ in 0..MOST_TRIES {
            let best = clearings.iter().position_min_by_key(|clearing| clearing.disturbance())?;
            let clearing = clearings.remove(best);
            match self.clear(&mut trial, &clearing) {
                Ok(room) => return Some(room),
                Err(job) => prospects.stuck.insert(job),
            };
            if let Some(other) = self.clearing(&mut trial, clearing.grant.node, &mut prospects) {
                clearings.push(other);
            }
        }
        None
    }

    /// For a job that [`Search::find`] has no room for: the place that is nearest to being free, and the moves off it
    /// that are possible now. The other jobs there can follow as GPUs come free.
    pub fn gather(&self, trial: &mut Trial) -> Option<Room> {
        let mut trial = trial.trial();
        trial.drop_kept_room_from(self.waiter.rank);
        let clearing = self.nearest_clearing(&mut trial)?;
        trial.keep_room(self.waiter.rank, &clearing.grant);
        let mut room = Room { grant: clearing.grant.clone(), displaced: Vec::new(), remaining: Vec::new() };
        for job in self.hardest_first(&clearing) {
            match self.relocate(&mut trial, job, false) {
                Some(target) => room.displaced.push((job.job, Some(target))),
                None => room.remaining.push(job.job),
            }
        }
        Some(room)
    }

    /// Whether [`Search::gather`] would find a place.
    pub fn could_gather(&self, trial: &mut Trial) -> bool {
        let mut trial = trial.trial();
        trial.drop_kept_room_from(self.waiter.rank);
        self.nearest_clearing(&mut trial).is_some()
    }

    /// The nearest place whose jobs could all be moved in time. Any other could only wait for them to end, and the
    /// queue has its own rule for that.
    fn nearest_clearing(&self, trial: &mut Trial) -> Option<Clearing> {
        self.nearest_nodes(trial).into_iter().find_map(|node| {
            let jobs = self.displaceable_on(trial, node);
            let clearing = Clearing::of(&trial.pools()[node], &self.waiter.needs, jobs, self.most_displaced)?;
            let mut trial = trial.trial();
            trial.keep_room(self.waiter.rank, &clearing.grant);
            clearing.displaced.iter().all(|job| self.could_ever_move(&trial, job)).then_some(clearing)
        })
    }

    /// The nodes that could hold the job if they were empty, those with the least in its way first.
    fn nearest_nodes(&self, trial: &Trial) -> Vec<usize> {
        let Waiter { rank, needs, .. } = self.waiter;
        let distance = |pool: &Pool| {
            let taken = pool.pick(needs, is_kept, DeviceState::crowding)?;
            let distance: u64 = taken.iter().map(|take| pool.gpus[take.slot].crowding(take.portion)).sum();
            Some((distance, pool.node))
        };
        let allowed = trial.pools().iter().filter(|pool| (self.may_use)(rank.job, pool.node));
        allowed.filter_map(distance).sorted_unstable().map(|(_, node)| node).collect()
    }

    fn displaceable_on(&self, trial: &Trial, node: usize) -> Vec<Displaceable> {
        let running = trial.pools()[node].jobs.iter().filter(|placed| !placed.leaving);
        running
            .map(|placed| placed.rank.job)
            // One that has submitted jobs may be waiting for this very one.
            .filter(|job| !trial.is_parent(*job))
            .filter_map(|job| (self.displaceable)(job, trial))
            .collect()
    }

    /// The best place on a node, among the jobs that may have somewhere to go.
    fn clearing(&self, trial: &mut Trial, node: usize, prospects: &mut Prospects) -> Option<Clearing> {
        let mut jobs = self.displaceable_on(trial, node);
        jobs.retain(|job| !prospects.stuck.contains(&job.job));
        // A suspension can free a place for any other job.
        if !self.may_suspend {
            jobs.retain(|job| prospects.may_find_a_place(trial, node, &job.needs));
        }
        Clearing::of(&trial.pools()[node], &self.waiter.needs, jobs, self.most_displaced)
    }

    /// Whether any place but those that are kept would suit the job, once it was empty.
    fn could_ever_move(&self, trial: &Trial, job: &Displaceable) -> bool {
        let mut allowed = trial.pools().iter().filter(|pool| (self.may_use)(job.job, pool.node));
        allowed.any(|pool| pool.pick(&job.needs, is_kept, |_, _| ()).is_some())
    }

    fn may_be_suspended(&self, job: &Displaceable) -> bool {
        self.may_suspend && job.can_be_suspended
    }

    /// Jobs that must find a place choose first, and of those the largest.
    fn hardest_first<'a>(&self, clearing: &'a Clearing) -> Vec<&'a Displaceable> {
        let jobs = clearing.displaced.iter();
        jobs.sorted_by_key(|job| (self.may_be_suspended(job), Reverse(job.size()))).collect()
    }

    /// Finds where the jobs of a clearing go. The error is one that has nowhere.
    fn clear(&self, trial: &mut Trial, clearing: &Clearing) -> Result<Room, JobId> {
        // Spread out, jobs that share GPUs slow each other least. Packed, more of them fit.
        if clearing.displaced.iter().any(Displaceable::contends)
            && let Ok(room) = self.try_clearing(&mut trial.trial(), clearing, true)
            && room.displaced.iter().all(|(_, target)| target.is_some())
        {
            return Ok(room);
        }
        self.try_clearing(&mut trial.trial(), clearing, false)
    }

    fn try_clearing(&self, trial: &mut Trial, clearing: &Clearing, spreads: bool) -> Result<Room, JobId> {
        let grant = clearing.grant.clone();
        trial.keep_room(self.waiter.rank, &grant);
        let mut displaced = Vec::new();
        for job in self.hardest_first(clearing) {
            let target = self.relocate(trial, job, spreads);
            if target.is_none() {
                if !self.may_be_suspended(job) {
                    return Err(job.job);
                }
                suspend(trial, job);
            }
            displaced.push((job, target));
        }

        // A job that stays on the node keeps its CPUs and RAM, so where those are short only a suspension helps.
        trial.drop_kept_room_from(self.waiter.rank);
        let hardest = displaced.first().map_or(self.waiter.rank.job, |(job, _)| job.job);
        while trial.pools()[grant.node].host_lacks(&grant, everyone).is_some() {
            let moved =
                displaced.iter_mut().filter(|(job, target)| target.is_some() && self.may_be_suspended(job));
            let (job, target) = moved.min_by_key(|(job, _)| job.priority).ok_or(hardest)?;
            *target = None;
            suspend(trial, job);
        }
        let displaced = displaced.into_iter().map(|(job, target)| (job.job, target)).collect();
        Ok(Room { grant, displaced, remaining: Vec::new() })
    }

    /// Moves a job to the best other place, and returns that.
    fn relocate(&self, trial: &mut Trial, job: &Displaceable, spreads: bool) -> Option<Grant> {
        let may_use = |node| (self.may_use)(job.job, node);
        let target = if spreads && job.contends() {
            let gpus = trial.pools()[trial.grant_of(job.job)?.node].gpus.iter();
            let suited = gpus.filter(|gpu| gpu.portion(&job.needs).is_some());
            let by_crowd = suited.sorted_by_key(|gpu| gpu.occupants.len());
            let keys: Vec<_> = by_crowd.map(|gpu| gpu.account.key.clone()).collect();
            keys.into_iter().find_map(|key| {
                let needs = Needs { allowed: Some([key].into()), ..job.needs.clone() };
                trial.place_again(job.job, &needs, may_use, self.now)
            })?
        } else {
            trial.place_again(job.job, &job.needs, may_use, self.now)?
        };
        if trial.grant_of(job.job)?.has_place_of(&target) {
            return None;
        }
        trial.regrant(job.job, target.clone());
        Some(target)
    }
}

fn suspend(trial: &mut Trial, job: &Displaceable) {
    match (trial.grant_of(job.job), job.suspended_ram) {
        (Some(grant), Some(more)) => {
            let ram = grant.ram + more;
            trial.regrant(
                job.job,
                Grant { bookings: Vec::new(), cpus: MilliCpus::ZERO, ram, ..grant.clone() },
            );
        }
        _ => trial.remove(job.job),
    }
}

/// What one search has learned of which jobs have somewhere to go.
#[derive(Default)]
struct Prospects {
    /// These were tried, and had not.
    stuck: BTreeSet<JobId>,
    fits_somewhere: BTreeMap<Needs, bool>,
}

impl Prospects {
    /// A quick test, which spares the search most of the places that could never be cleared.
    fn may_find_a_place(&mut self, trial: &mut Trial, node: usize, needs: &Needs) -> bool {
        if !self.fits_somewhere.contains_key(needs) {
            self.fits_somewhere.insert(needs.clone(), trial.placer().has_room_for(needs));
        }
        if self.fits_somewhere.get(needs) == Some(&true) {
            return true;
        }
        // On its own node it keeps its CPUs and RAM, and may keep all of its GPUs but one.
        let has_room =
            |gpu: &DeviceState| gpu.portion(needs).is_some_and(|portion| gpu.fits(portion, everyone));
        needs.gpus > 0 && trial.pools()[node].gpus.iter().any(has_room)
    }
}
