//! All the nodes, and the placer that is kept in step with them.

use std::collections::{BTreeMap, BTreeSet};

use super::Grant;
use super::device::{DeviceShare, Occupant, Presence, everyone, in_the_way};
use super::pool::{HostShare, PlacedJob, Pool};
use super::queue::Rank;
use crate::job::JobId;
use crate::ledger::Account;
use crate::placement::{Offer, Placer, Search, Wiring};
use crate::request::{Host, Needs};
use crate::units::Millis;

#[derive(Debug, Default)]
pub struct Cluster {
    pools: Vec<Pool>,
    pub placer: Placer,
    /// The node of each running job.
    node_of: BTreeMap<JobId, usize>,
    /// The nodes that have reservations.
    reserved: Vec<usize>,
    /// The nodes that have changed since the placer last saw them.
    changed: Vec<usize>,
    /// The highest [`Device::core_mhz`](crate::inventory::Device::core_mhz) so far.
    fastest: u64,
    /// Running jobs that have submitted others.
    pub parents: BTreeSet<JobId>,
}

/// Who is where.
pub struct Seating {
    node_of: BTreeMap<JobId, usize>,
    pools: Vec<PoolSeating>,
}

struct PoolSeating {
    jobs: Vec<PlacedJob>,
    on_host: Vec<Occupant<HostShare>>,
    on_devices: Vec<Vec<Occupant<DeviceShare>>>,
}

impl Cluster {
    pub fn seating(&self) -> Seating {
        let of = |pool: &Pool| PoolSeating {
            jobs: pool.jobs.clone(),
            on_host: pool.on_host.clone(),
            on_devices: pool.gpus.iter().map(|gpu| gpu.occupants.clone()).collect(),
        };
        Seating { node_of: self.node_of.clone(), pools: self.pools.iter().map(of).collect() }
    }

    /// The devices must be those that it was taken of.
    pub fn put_back(&mut self, seating: Seating) {
        self.node_of = seating.node_of;
        for (node, PoolSeating { jobs, on_host, on_devices }) in seating.pools.into_iter().enumerate() {
            let pool = self.pool_mut(node);
            pool.jobs = jobs;
            pool.on_host = on_host;
            for (gpu, occupants) in pool.gpus.iter_mut().zip(on_devices) {
                gpu.occupants = occupants;
            }
        }
    }

    /// Drops the reservations of this job and of those behind it.
    pub fn drop_reservations_from(&mut self, rank: Rank) {
        for node in self.reserved.clone() {
            self.pool_mut(node).remove_occupants(|other, presence| {
                other >= rank && matches!(presence, Presence::Reserved { .. })
            });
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
        &mut self.pools[node]
    }

    /// Returns whether the new accounts could change what fits.
    pub fn observe(&mut self, node: usize, accounts: Vec<Account>) -> bool {
        let wiring = Wiring::new(&accounts.iter().map(|account| &account.device).collect::<Vec<_>>());
        self.pool_mut(node);
        let changed = self.pools[node].set_accounts(accounts, |model| self.placer.model_of(model));
        self.placer.set_wiring(node, wiring);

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

    /// The first running job after `job`, going round.
    pub fn next_running(&self, job: Option<JobId>) -> Option<JobId> {
        let later = job.and_then(|job| self.node_of.range(JobId(job.0.saturating_add(1))..).next());
        later.or(self.node_of.first_key_value()).map(|(job, _)| *job)
    }

    pub fn add_job(&mut self, rank: Rank, grant: Grant) {
        self.node_of.insert(rank.job, grant.node);
        self.pool_mut(grant.node).add_job(rank, grant);
    }

    pub fn remove_job(&mut self, job: JobId) -> Option<PlacedJob> {
        let node = self.node_of.remove(&job)?;
        self.pool_mut(node).remove_job(job, false)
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

    /// The node of `grant`, to put a reservation on.
    pub fn reserving(&mut self, grant: &Grant) -> &mut Pool {
        if !self.reserved.contains(&grant.node) {
            self.reserved.push(grant.node);
        }
        self.pool_mut(grant.node)
    }

    /// Reserves `grant` against every job, however soon that would be gone.
    pub fn keep_for(&mut self, rank: Rank, grant: &Grant) {
        self.reserving(grant).occupy(rank, Presence::Reserved { from: None }, grant);
    }

    pub fn drop_reservation(&mut self, node: usize, rank: Rank) {
        self.pool_mut(node).remove_occupants(|other, presence| {
            other == rank && matches!(presence, Presence::Reserved { .. })
        });
    }

    pub fn drop_reservations(&mut self) {
        while let Some(node) = self.reserved.pop() {
            self.pool_mut(node).remove_occupants(|_, presence| matches!(presence, Presence::Reserved { .. }));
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
        let roomier = if needs.duration.is_some() { &self.reserved[..] } else { &[] };
        let view = |node: usize| {
            (needs.allowed.is_some() || roomier.contains(&node))
                .then(|| pools[node].room(counts, |gpu| gpu.portion(needs).is_some()))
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
