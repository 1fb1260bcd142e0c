//! The jobs that are ready to start, grouped by their needs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use crate::job::JobId;
use crate::request::Needs;
use crate::units::Bytes;

/// A job's place in the order: higher priority first, then the older.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    priority: Reverse<i32>,
    pub job: JobId,
}

impl Rank {
    pub fn new(priority: i32, job: JobId) -> Self {
        Self { priority: Reverse(priority), job }
    }

    pub fn priority(self) -> i32 {
        self.priority.0
    }
}

#[derive(Debug, Default)]
pub struct Queue {
    groups: BTreeMap<Needs, BTreeSet<Rank>>,
    /// The first of each group. If it can't start, neither can the rest.
    heads: BTreeSet<Rank>,
    all: BTreeSet<Rank>,
    wanting_gpus: usize,
    /// The GPUs that the jobs of each priority want, with a job that wants none counted as one.
    backlog: BTreeMap<Reverse<i32>, u64>,
    wanting_ram: usize,
}

impl Queue {
    /// Returns whether the job leads its group.
    pub fn insert(&mut self, needs: &Needs, rank: Rank) -> bool {
        if !self.all.insert(rank) {
            return false;
        }
        self.wanting_gpus += usize::from(needs.gpus > 0);
        *self.backlog.entry(rank.priority).or_default() += u64::from(needs.gpus.max(1));
        self.wanting_ram += usize::from(needs.ram > Bytes::ZERO);
        let group = self.groups.entry(needs.clone()).or_default();
        let former = group.first().copied();
        group.insert(rank);
        let leads = former.is_none_or(|former| rank < former);
        if leads {
            former.map(|former| self.heads.remove(&former));
            self.heads.insert(rank);
        }
        leads
    }

    /// Returns whether the job led its group.
    pub fn remove(&mut self, needs: &Needs, rank: Rank) -> bool {
        if !self.all.remove(&rank) {
            return false;
        }
        self.wanting_gpus -= usize::from(needs.gpus > 0);
        if let Some(backlog) = self.backlog.get_mut(&rank.priority) {
            *backlog -= u64::from(needs.gpus.max(1));
            if *backlog == 0 {
                self.backlog.remove(&rank.priority);
            }
        }
        self.wanting_ram -= usize::from(needs.ram > Bytes::ZERO);
        if let Some(group) = self.groups.get_mut(needs) {
            group.remove(&rank);
            match group.first() {
                Some(first) => self.heads.extend([*first]),
                None => drop(self.groups.remove(needs)),
            }
        }
        self.heads.remove(&rank)
    }

    pub fn next_head(&self, after: Option<Rank>) -> Option<Rank> {
        self.heads.range((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded)).next().copied()
    }

    pub fn order(&self) -> impl Iterator<Item = JobId> {
        self.all.iter().map(|rank| rank.job)
    }

    /// The GPUs wanted by the jobs that a new job of this rank would find ahead of it.
    pub fn backlog(&self, rank: Rank) -> u64 {
        self.backlog.range(..=rank.priority).map(|(_, gpus)| gpus).sum()
    }

    pub fn wants_gpus(&self) -> bool {
        self.wanting_gpus > 0
    }

    pub fn wants_ram(&self) -> bool {
        self.wanting_ram > 0
    }
}
