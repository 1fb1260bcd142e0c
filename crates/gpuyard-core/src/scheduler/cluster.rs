//! All the nodes, and the placer that is kept in step with them.

use std::collections::{BTreeMap, BTreeSet};

use super::Grant;
use super::device::{Presence, everyone, in_the_way, is_kept};
use super::pool::{Occupancy, PlacedJob, Pool};
use super::queue::Rank;
use crate::job::JobId;
use crate::ledger::Account;
use crate::placement::{Offer, Placer, Search, Wiring};
use crate::request::{Host, Needs};
use crate::units::{Bytes, Millis};

#[derive(Debug, Clone, Default)]
pub struct Cluster {
    pools: Vec<Pool>,
    pub placer: Placer,
    /// The node of each running job.
    node_of: BTreeMap<JobId, usize>,
    /// The nodes that have kept room.
    with_kept_room: Vec<usize>,
    /// The nodes that have changed since the placer last saw them.
    changed: Vec<usize>,
    /// The highest [`Device::core_mhz`](crate::inventory::Device::core_mhz) so far.
    fastest: u64,
    /// Running jobs that have submitted others.
    pub parents: BTreeSet<JobId>,
    /// The nodes with a GPU that takes no new jobs.
    pub partly_closed: BTreeSet<usize>,
    pub has_seen_use: bool,
    /// One for each trial under way, the outermost first.
    undo: Vec<Undo>,
}

/// What a trial has changed, as it was before.
#[derive(Debug, Clone, Default)]
struct Undo {
    pools: BTreeMap<usize, Occupancy>,
    node_of: BTreeMap<JobId, Option<usize>>,
    with_kept_room: Vec<usize>,
}

impl Cluster {
    pub fn running_jobs(&self) -> impl ExactSizeIterator<Item = JobId> {
        self.node_of.keys().copied()
    }

    /// Until [`Cluster::end_trial`], only jobs and kept room may be changed.
    pub fn begin_trial(&mut self) {
        if self.undo.is_empty() {
            self.sync();
            self.placer.pause_learning();
        }
        self.undo.push(Undo { with_kept_room: self.with_kept_room.clone(), ..Undo::default() });
    }

    /// Undoes all that was done since the last [`Cluster::begin_trial`].
    pub fn end_trial(&mut self) {
        let Some(undo) = self.undo.pop() else { return };
        for (node, occupancy) in undo.pools {
            self.pools[node].restore(occupancy);
            self.changed.push(node);
        }
        for (job, node) in undo.node_of {
            match node {
                Some(node) => self.node_of.insert(job, node),
                None => self.node_of.remove(&job),
            };
        }
        self.with_kept_room = undo.with_kept_room;
        if self.undo.is_empty() {
            self.sync();
            self.placer.resume_learning();
        }
    }

    /// Call before changing which node a job is on.
    fn save_node_of(&mut self, job: JobId) {
        if let Some(undo) = self.undo.last_mut() {
            undo.node_of.entry(job).or_insert(self.node_of.get(&job).copied());
        }
    }

    /// Drops the room that is kept for this job and for those behind it.
    pub fn drop_kept_room_from(&mut self, rank: Rank) {
        let is_dropped = |other, presence| other >= rank && is_kept(other, presence);
        for node in self.with_kept_room.clone() {
            self.pool_mut(node).remove_occupants(is_dropped);
        }
    }

    pub fn pools(&self) -> &[Pool] {
        &self.pools
    }

    fn pool_mut(&mut self, node: usize) -> &mut Pool {
        while self.pools.len() <= node {
            self.changed.push(self.pools.len());
            self.pools.push(Pool { node: self.pools.len(), ..Pool::default() });
        }
        if self.changed.len() > 2 * self.pools.len() {
            self.changed = (0..self.pools.len()).collect();
        }
        self.changed.push(node);
        if let Some(undo) = self.undo.last_mut() {
            undo.pools.entry(node).or_insert_with(|| self.pools[node].occupancy());
        }
        &mut self.pools[node]
    }

    /// Returns whether the new accounts could change what fits.
    pub fn observe(&mut self, node: usize, accounts: Vec<Account>) -> bool {
        let wiring = Wiring::new(&accounts.iter().map(|account| &account.device).collect::<Vec<_>>());
        self.has_seen_use |= accounts.iter().any(|account| {
            account.device.utilization_percent.is_some()
                || !account.holders.is_empty()
                || account.outside > Bytes::ZERO
        });
        self.pool_mut(node);
        let changed = self.pools[node].set_accounts(accounts, |model| self.placer.model_of(model));
        self.placer.set_wiring(node, wiring);
        if self.pools[node].gpus.iter().any(|gpu| gpu.others.closed) {
            self.partly_closed.insert(node);
        } else {
            self.partly_closed.remove(&node);
        }

        let speeds = self.pools[node].gpus.iter().filter_map(|gpu| gpu.account.device.core_mhz);
        let fastest = speeds.fold(self.fastest, u64::max);
        let rated = if std::mem::replace(&mut self.fastest, fastest) < fastest {
            0..self.pools.len()
        } else {
            node..node + 1
        };
        for node in rated {
            for gpu in &mut self.pool_mut(node).gpus {
                gpu.performance = gpu.account.device.performance(fastest);
            }
        }
        changed
    }

    pub fn set_host(&mut self, node: usize, host: Host) {
        self.pool_mut(node).host = host;
    }

    pub fn placed_job(&self, job: JobId) -> Option<&PlacedJob> {
        self.pools[*self.node_of.get(&job)?].placed_job(job)
    }

    pub fn runs(&self, job: JobId) -> bool {
        self.node_of.contains_key(&job)
    }

    /// Each running job with its node, in order of id.
    pub fn running(&self) -> impl Iterator<Item = (JobId, usize)> {
        self.node_of.iter().map(|(job, node)| (*job, *node))
    }

    pub fn add_job(&mut self, rank: Rank, grant: Grant) {
        self.save_node_of(rank.job);
        self.node_of.insert(rank.job, grant.node);
        self.pool_mut(grant.node).add_job(rank, grant);
    }

    pub fn remove_job(&mut self, job: JobId) -> Option<PlacedJob> {
        self.save_node_of(job);
        let node = self.node_of.remove(&job)?;
        self.pool_mut(node).remove_job(job, false)
    }

    /// Changes what a job holds, and returns whether it runs.
    pub fn regrant(&mut self, job: JobId, grant: Grant) -> bool {
        let Some(placed) = self.remove_job(job) else { return false };
        self.add_job(placed.rank, grant);
        true
    }

    /// Ends a job but keeps its room, until [`Cluster::release`]. Returns its node.
    pub fn begin_leaving(&mut self, job: JobId) -> Option<usize> {
        let node = self.node_of.remove(&job)?;
        let jobs = self.pools[node].jobs.iter_mut();
        for placed in jobs.filter(|placed| placed.rank.job == job) {
            placed.leaving = true;
        }
        Some(node)
    }

    pub fn release(&mut self, node: usize, job: JobId) {
        self.pool_mut(node).remove_job(job, true);
    }

    /// The node of `grant`, to keep room on.
    pub fn keeping_room(&mut self, grant: &Grant) -> &mut Pool {
        if !self.with_kept_room.contains(&grant.node) {
            self.with_kept_room.push(grant.node);
        }
        self.pool_mut(grant.node)
    }

    /// Keeps `grant` against every job, however soon that would be gone.
    pub fn keep_for(&mut self, rank: Rank, grant: &Grant) {
        self.keeping_room(grant).occupy(rank, Presence::Kept { from: None }, grant);
    }

    pub fn drop_kept_room(&mut self) {
        while let Some(node) = self.with_kept_room.pop() {
            self.pool_mut(node).remove_occupants(is_kept);
        }
    }

    /// Shows the placer the nodes as they are now.
    pub fn sync(&mut self) {
        self.changed.sort_unstable();
        self.changed.dedup();
        for node in self.changed.drain(..) {
            self.placer.set_room(node, self.pools[node].room(everyone, |_| true));
        }
    }

    /// The best place for a job that starts now.
    pub fn place(&mut self, needs: &Needs, affinity: u64, now: Millis) -> Option<(Offer, Grant)> {
        self.place_where(needs, affinity, now, |_| true)
    }

    pub fn place_where(
        &mut self,
        needs: &Needs,
        affinity: u64,
        now: Millis,
        may_use: impl Fn(usize) -> bool,
    ) -> Option<(Offer, Grant)> {
        self.sync();
        let (pools, counts) = (&self.pools, in_the_way(needs, now));
        let roomier = if needs.duration.is_some() { &self.with_kept_room[..] } else { &[] };
        let view = |node: usize| {
            (needs.allowed.is_some() || needs.busy_percent > 0 || roomier.contains(&node)).then(|| {
                pools[node]
                    .room(counts, |gpu| gpu.portion(needs).is_some() && gpu.has_time_for(needs, counts))
            })
        };
        let accept = |offer: &Offer| {
            let pool = may_use(offer.node).then(|| &pools[offer.node])?;
            let grant = pool.grant(needs, &offer.taken);
            let until = needs.duration.map(|duration| now + duration);
            pool.host_lacks(&grant, counts).is_none().then(|| Grant {
                until,
                ram_baseline: pool.outside_ram(),
                ..grant
            })
        };
        self.placer.best(Search { needs, affinity, view, roomier, accept })
    }
}
