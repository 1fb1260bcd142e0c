//! The jobs that are ready to start, grouped by their owners and needs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use itertools::{Either, Itertools};

use super::OwnerId;
use super::invariants::require;
use crate::job::JobId;
use crate::request::Needs;
use crate::units::Bytes;

/// A job's place in the order: higher priority first, then the owner who is further below their share, then the older.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    priority: Reverse<i32>,
    /// Zero but in the heads of the queue, and in what is made of those.
    standing: u32,
    pub job: JobId,
}

impl Rank {
    pub fn new(priority: i32, job: JobId) -> Self {
        Self { priority: Reverse(priority), standing: 0, job }
    }

    pub fn priority(self) -> i32 {
        self.priority.0
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Queue {
    groups: BTreeMap<(OwnerId, Needs), BTreeSet<Rank>>,
    standings: BTreeMap<OwnerId, u32>,
    /// The first of each group. If it can't start, neither can the rest.
    heads: BTreeSet<Rank>,
    all: BTreeMap<Rank, OwnerId>,
    wanting_gpus: usize,
    /// The GPUs that the jobs of each priority want, with a job that wants none counted as one.
    backlog: BTreeMap<Reverse<i32>, u64>,
    wanting_ram: usize,
}

impl Queue {
    /// The rank as the owners stand now.
    pub fn standing(&self, owner: OwnerId, rank: Rank) -> Rank {
        Rank { standing: self.standings.get(&owner).copied().unwrap_or(0), ..rank }
    }

    /// Returns whether they had changed. Only the heads are sorted again.
    pub fn set_standings(&mut self, standings: BTreeMap<OwnerId, u32>) -> bool {
        if self.standings == standings {
            return false;
        }
        self.standings = standings;
        let heads =
            self.groups.iter().filter_map(|((owner, _), group)| Some(self.standing(*owner, *group.first()?)));
        self.heads = heads.collect();
        true
    }

    /// Returns whether the job leads its group.
    pub fn insert(&mut self, owner: OwnerId, needs: &Needs, rank: Rank) -> bool {
        if self.all.insert(rank, owner).is_some() {
            return false;
        }
        self.wanting_gpus += usize::from(needs.gpus > 0);
        *self.backlog.entry(rank.priority).or_default() += u64::from(needs.gpus.max(1));
        self.wanting_ram += usize::from(needs.ram > Bytes::ZERO);
        let group = self.groups.entry((owner, needs.clone())).or_default();
        let former = group.first().copied();
        group.insert(rank);
        let leads = former.is_none_or(|former| rank < former);
        if leads {
            if let Some(former) = former {
                self.heads.remove(&self.standing(owner, former));
            }
            self.heads.insert(self.standing(owner, rank));
        }
        leads
    }

    /// Returns whether the job led its group.
    pub fn remove(&mut self, needs: &Needs, rank: Rank) -> bool {
        let Some(owner) = self.all.remove(&rank) else { return false };
        self.wanting_gpus -= usize::from(needs.gpus > 0);
        if let Some(backlog) = self.backlog.get_mut(&rank.priority) {
            *backlog -= u64::from(needs.gpus.max(1));
            if *backlog == 0 {
                self.backlog.remove(&rank.priority);
            }
        }
        self.wanting_ram -= usize::from(needs.ram > Bytes::ZERO);
        let key = (owner, needs.clone());
        if let Some(group) = self.groups.get_mut(&key) {
            group.remove(&rank);
            match group.first().copied() {
                Some(first) => self.heads.extend([self.standing(owner, first)]),
                None => drop(self.groups.remove(&key)),
            }
        }
        self.heads.remove(&self.standing(owner, rank))
    }

    pub fn next_head(&self, after: Option<Rank>) -> Option<Rank> {
        self.heads.range((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded)).next().copied()
    }

    /// Owners are shown taking turns, since each start counts against its owner.
    pub fn order(&self) -> impl Iterator<Item = JobId> {
        let mut turns: BTreeMap<(Reverse<i32>, OwnerId), usize> = BTreeMap::new();
        let turn = |(rank, owner): (&Rank, &OwnerId)| {
            let turn = turns.entry((rank.priority, *owner)).or_default();
            *turn += 1;
            (rank.priority, *turn, self.standing(*owner, *rank))
        };
        if self.standings.is_empty() {
            return Either::Left(self.all.keys().map(|rank| rank.job));
        }
        Either::Right(self.all.iter().map(turn).sorted().map(|(.., rank)| rank.job))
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

    pub fn contains(&self, owner: OwnerId, needs: &Needs, rank: Rank) -> bool {
        self.groups.get(&(owner, needs.clone())).is_some_and(|group| group.contains(&rank))
    }

    /// Builds the queue again from its groups, and compares.
    pub fn check_invariants(&self) -> Result<(), String> {
        let mut rebuilt = Self { standings: self.standings.clone(), ..Self::default() };
        for ((owner, needs), group) in &self.groups {
            for rank in group {
                rebuilt.insert(*owner, needs, *rank);
            }
        }
        require(rebuilt == *self, || "the queue's heads or totals differ from its jobs".to_owned())
    }
}
