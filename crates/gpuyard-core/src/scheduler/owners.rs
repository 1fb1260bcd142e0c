//! Sharing between the people whose jobs they are: what each holds, and who goes first.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::queue::Rank;
use super::{Entry, Quota, Scheduler};
use crate::job::JobId;
use crate::request::Needs;
use crate::units::Millis;

pub type OwnerId = u32;

/// What an owner holds counts as if it had been used for this long, so that GPUs which come free together are dealt out in turn.
const LOOK_AHEAD_SECONDS: f64 = 3600.0;
/// In that, a job without GPUs counts as this many thousandths of one.
const LEAST_MILLI_GPUS: u64 = 10;

#[derive(Debug, Clone, PartialEq)]
pub struct FairShare {
    pub weight: f64,
    /// Its recent use: see [`decayed`].
    pub gpu_seconds: f64,
    pub quotas: Vec<Quota>,
}

/// What is held beyond the bookings, in thousandths of a GPU.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Measured {
    /// Each job that uses more than it booked, with all that it counts as.
    pub jobs: BTreeMap<JobId, u64>,
    /// The indexes of GPUs that jobs use without having been given them.
    pub strays: BTreeSet<(JobId, u32)>,
    /// What each owner has outside the queue, by the GPU's index.
    pub outside: BTreeMap<OwnerId, BTreeMap<u32, u64>>,
}

#[derive(Debug, Clone, Default)]
pub struct Owners {
    pub terms: BTreeMap<OwnerId, FairShare>,
    pub measured: Measured,
    running: BTreeMap<OwnerId, BTreeSet<JobId>>,
    /// Waiting jobs that only later ones keep over a quota. It is kept for them, or small jobs would starve them.
    pub waiting: Vec<Rank>,
}

/// What use that is `age` old counts for.
pub fn decayed(gpu_seconds: f64, age: Millis, half_life: Millis) -> f64 {
    gpu_seconds * 0.5_f64.powf(age.0 as f64 / half_life.0.max(1) as f64)
}

impl Owners {
    pub fn outside_of(&self, owner: OwnerId) -> impl Iterator<Item = (u32, u64)> {
        self.measured.outside.get(&owner).into_iter().flatten().map(|(gpu, held)| (*gpu, *held))
    }
}

impl Scheduler {
    /// Owners without terms all stand equal, and have no limits.
    pub fn set_shares(&mut self, terms: BTreeMap<OwnerId, FairShare>) {
        let quotas = |terms: &BTreeMap<OwnerId, FairShare>| {
            terms.iter().map(|(owner, terms)| (*owner, terms.quotas.clone())).collect_vec()
        };
        if quotas(&terms) != quotas(&self.owners.terms) {
            self.considered = None;
        }
        self.owners.terms = terms;
        self.restand();
    }

    pub fn set_measured(&mut self, measured: Measured) {
        if measured == self.owners.measured {
            return;
        }
        self.owners.measured = measured;
        if self.owners.terms.values().flat_map(|terms| &terms.quotas).any(|quota| quota.most_gpus().is_some())
        {
            self.considered = None;
        }
        self.restand();
    }

    /// What a job will count as. It isn't known yet where it will run, so a share is its part of the largest GPU.
    pub(super) fn milli_gpus(&self, needs: &Needs) -> u64 {
        let each = needs.mem.and_then(|mem| mem.0.saturating_mul(1000).checked_div(self.largest_gpu.0));
        u64::from(needs.gpus) * each.map_or(1000, |each| each.clamp(1, 1000))
    }

    /// The greater of what a job has booked and what it uses.
    pub(super) fn milli_gpus_held(&self, entry: &Entry) -> u64 {
        let booked = entry.needs.as_ref().map_or(0, |needs| self.milli_gpus(needs));
        booked.max(self.owners.measured.jobs.get(&entry.rank.job).copied().unwrap_or(0))
    }

    /// Call when a job has started or stopped.
    pub(super) fn recount(&mut self, job: JobId) {
        let Some(entry) = self.entries.get(&job) else { return };
        let running = self.owners.running.entry(entry.owner).or_default();
        let changed = if self.cluster.runs(job) { running.insert(job) } else { running.remove(&job) };
        if changed {
            // What its last attempt used says nothing of the next.
            self.owners.measured.jobs.remove(&job);
            self.restand();
        }
    }

    pub(super) fn running_of(&self, owner: OwnerId) -> impl Iterator<Item = &Entry> {
        self.owners.running.get(&owner).into_iter().flatten().filter_map(|job| self.entries.get(job))
    }

    fn restand(&mut self) {
        if self.owners.terms.len() < 2 {
            return;
        }
        let score = |(owner, terms): (&OwnerId, &FairShare)| {
            let jobs = self.running_of(*owner).map(|entry| self.milli_gpus_held(entry).max(LEAST_MILLI_GPUS));
            let held: u64 = jobs.chain(self.owners.outside_of(*owner).map(|(_, held)| held)).sum();
            ((terms.gpu_seconds + held as f64 / 1000.0 * LOOK_AHEAD_SECONDS) / terms.weight, *owner)
        };
        let scores = self
            .owners
            .terms
            .iter()
            .map(score)
            .sorted_by(|one, other| one.0.total_cmp(&other.0))
            .collect_vec();
        let equals = scores.chunk_by(|one, other| one.0 == other.0).zip(0..);
        let standings =
            equals.flat_map(|(owners, standing)| owners.iter().map(move |(_, owner)| (*owner, standing)));
        if self.queue.set_standings(standings.collect()) {
            self.considered = None;
        }
    }
}
