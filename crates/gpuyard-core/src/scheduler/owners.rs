//! Sharing between the people whose jobs they are: who goes first, and how much each may hold at once.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use itertools::Itertools;

use super::queue::Rank;
use super::{Entry, Scheduler, Wait};
use crate::job::JobId;
use crate::request::Needs;
use crate::units::{Bytes, MilliCpus, Millis};

pub type OwnerId = u32;

/// What an owner holds counts as if it had been used for this long, so that GPUs which come free together are dealt out in turn.
const LOOK_AHEAD_SECONDS: f64 = 3600.0;
/// In that, a job without GPUs counts as this many thousandths of one.
const LEAST_MILLI_GPUS: u64 = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Limit {
    Jobs(u64),
    /// A booking counts as its part of the largest GPU.
    MilliGpus(u64),
    Cpus(MilliCpus),
    Ram(Bytes),
}

/// A limit on what runs at once. It holds for all the owners that have an equal one, together.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Quota {
    /// "alice", or "group vision".
    pub holder: String,
    pub limit: Limit,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Terms {
    pub weight: f64,
    /// Its recent use: see [`decayed`].
    pub gpu_seconds: f64,
    pub quotas: Vec<Quota>,
}

#[derive(Debug, Default)]
pub struct Owners {
    terms: BTreeMap<OwnerId, Terms>,
    running: BTreeMap<OwnerId, BTreeSet<JobId>>,
    /// Waiting jobs that only later ones keep over a quota. It is kept for them, or small jobs would starve them.
    pub waiting: Vec<Rank>,
}

/// What use that is `age` old counts for.
pub fn decayed(gpu_seconds: f64, age: Millis, half_life: Millis) -> f64 {
    gpu_seconds * 0.5_f64.powf(age.0 as f64 / half_life.0.max(1) as f64)
}

impl Limit {
    fn most(self) -> u64 {
        match self {
            Self::Jobs(most)
            | Self::MilliGpus(most)
            | Self::Cpus(MilliCpus(most))
            | Self::Ram(Bytes(most)) => most,
        }
    }
}

impl fmt::Display for Quota {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} may ", self.holder)?;
        match self.limit {
            Limit::Jobs(most) => write!(out, "run {}", crate::text::count(most as usize, "job")),
            Limit::MilliGpus(1000) => out.write_str("hold 1 GPU"),
            Limit::MilliGpus(most) => write!(out, "hold {} GPUs", most as f64 / 1000.0),
            Limit::Cpus(most) => write!(out, "book --cpus {most}"),
            Limit::Ram(most) => write!(out, "book {most} of RAM"),
        }?;
        out.write_str(" at once")
    }
}

impl Scheduler {
    /// Owners without terms all stand equal, and have no limits.
    pub fn set_terms(&mut self, terms: BTreeMap<OwnerId, Terms>) {
        let quotas = |terms: &BTreeMap<OwnerId, Terms>| {
            terms.iter().map(|(owner, terms)| (*owner, terms.quotas.clone())).collect_vec()
        };
        if quotas(&terms) != quotas(&self.owners.terms) {
            self.considered = None;
        }
        self.owners.terms = terms;
        self.restand();
    }

    /// From now on a job starts only if it will be gone by then.
    pub fn close_at(&mut self, moment: Option<Millis>) {
        (self.closes_at, self.considered) = (moment, None);
    }

    /// The quota that a job would exceed even if it ran alone.
    pub fn unmeetable_quota<'a>(&self, quotas: &'a [Quota], needs: &Needs) -> Option<&'a Quota> {
        quotas.iter().find(|quota| self.draw(needs, quota.limit) > quota.limit.most())
    }

    fn milli_gpus(&self, needs: &Needs) -> u64 {
        let each = needs.mem.and_then(|mem| mem.0.saturating_mul(1000).checked_div(self.largest_gpu.0));
        u64::from(needs.gpus) * each.map_or(1000, |each| each.clamp(1, 1000))
    }

    fn draw(&self, needs: &Needs, limit: Limit) -> u64 {
        match limit {
            Limit::Jobs(_) => 1,
            Limit::MilliGpus(_) => self.milli_gpus(needs),
            Limit::Cpus(_) => needs.cpus.0,
            Limit::Ram(_) => needs.ram.0,
        }
    }

    /// Call when a job has started or stopped.
    pub(super) fn recount(&mut self, job: JobId) {
        let Some(entry) = self.entries.get(&job) else { return };
        let running = self.owners.running.entry(entry.owner).or_default();
        let changed = if self.cluster.runs(job) { running.insert(job) } else { running.remove(&job) };
        if changed {
            self.restand();
        }
    }

    fn running_of(&self, owner: OwnerId) -> impl Iterator<Item = &Entry> {
        self.owners.running.get(&owner).into_iter().flatten().filter_map(|job| self.entries.get(job))
    }

    fn restand(&mut self) {
        if self.owners.terms.len() < 2 {
            return;
        }
        let score = |(owner, terms): (&OwnerId, &Terms)| {
            let needs = self.running_of(*owner).filter_map(|entry| entry.needs.as_ref());
            let held: u64 = needs.map(|needs| self.milli_gpus(needs).max(LEAST_MILLI_GPUS)).sum();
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

    /// The first quota that a job would exceed, beside the running jobs that `count` and those that it is kept for.
    fn exceeded(&self, entry: &Entry, counts: impl Fn(&Entry) -> bool) -> Option<&Quota> {
        let (needs, rank) = (entry.needs.as_ref()?, self.queue.standing(entry.owner, entry.rank));
        let is_exceeded = |quota: &&Quota| {
            let shares = |owner: &OwnerId| {
                self.owners.terms.get(owner).is_some_and(|terms| terms.quotas.contains(quota))
            };
            let running = self
                .owners
                .running
                .keys()
                .filter(|owner| shares(owner))
                .flat_map(|owner| self.running_of(*owner));
            let ahead = self.owners.waiting.iter().filter(|other| **other < rank && other.job != rank.job);
            let waiting =
                ahead.filter_map(|other| self.entries.get(&other.job)).filter(|other| shares(&other.owner));
            let others =
                running.filter(|other| counts(other)).chain(waiting).filter_map(|other| other.needs.as_ref());
            let own = self.draw(needs, quota.limit);
            own > 0
                && others.map(|needs| self.draw(needs, quota.limit)).fold(own, u64::saturating_add)
                    > quota.limit.most()
        };
        self.owners.terms.get(&entry.owner)?.quotas.iter().find(is_exceeded)
    }

    /// Why a job may not start, however much room there is.
    pub(super) fn bar(&self, entry: &Entry, now: Millis) -> Option<Wait> {
        let duration = entry.needs.as_ref()?.duration;
        match self.closes_at {
            Some(closing) if duration.is_none_or(|duration| now + duration > closing) => {
                Some(Wait::Closing(closing - now))
            }
            _ => self.exceeded(entry, |_| true).cloned().map(Wait::Quota),
        }
    }

    /// For the head that a pass has come to.
    pub(super) fn is_barred(&mut self, rank: Rank, now: Millis) -> bool {
        let Some(entry) = self.entries.get(&rank.job) else { return false };
        let Some(wait) = self.bar(entry, now) else { return false };
        if matches!(wait, Wait::Quota(_)) && self.exceeded(entry, |other| other.rank < entry.rank).is_none() {
            self.owners.waiting.push(rank);
        }
        true
    }
}
