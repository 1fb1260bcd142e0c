//! The scheduler's placement for a cluster whose queue is somebody else's. It is told how each node stands, and decides nothing about when.

use std::cmp::Reverse;

use itertools::Itertools;

use super::device::everyone;
use super::queue::Rank;
use super::{Grant, Scheduler};
use crate::job::JobId;
use crate::ledger::Account;
use crate::request::{Host, Needs};
use crate::units::{Bytes, MilliCpus, Millis};

const MOST_ON_A_NODE: u64 = 1 << 20;
const MOST_DISPLACED: usize = 32;
const MOST_NODES_TRIED: usize = 32;

/// What runs on a node, by the node and its position among the grants that the node was given.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FleetJob {
    pub node: usize,
    pub position: usize,
}

/// Why a node's GPUs won't do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lack {
    /// It has too few that are large enough, however empty.
    Size,
    Health,
    Room,
}

/// A place that would be free once these had left, each of which has room on some node.
#[derive(Debug, Clone)]
pub struct Vacancy {
    pub grant: Grant,
    pub displaced: Vec<FleetJob>,
}

#[derive(Debug, Default)]
pub struct Fleet(Scheduler);

impl FleetJob {
    fn job(self) -> JobId {
        JobId(self.node as u64 * MOST_ON_A_NODE + self.position as u64)
    }

    fn of(job: JobId) -> Self {
        Self { node: (job.0 / MOST_ON_A_NODE) as usize, position: (job.0 % MOST_ON_A_NODE) as usize }
    }
}

impl Fleet {
    /// Replaces all that is known of a node. `cpus` and `ram` are what is there for `grants` and for newcomers.
    pub fn set_node(
        &mut self,
        node: usize,
        (cpus, ram): (MilliCpus, Bytes),
        accounts: Vec<Account>,
        grants: Vec<Grant>,
    ) {
        let cluster = &mut self.0.cluster;
        let before = cluster.pools().get(node).map_or(0, |pool| pool.jobs.len());
        (0..before).for_each(|position| _ = cluster.remove_job(FleetJob { node, position }.job()));
        cluster.set_host(
            node,
            Host { cpus, ram, max_running: usize::MAX, max_unbooked: usize::MAX, ..Host::default() },
        );
        cluster.observe(node, accounts);
        for (position, grant) in grants.into_iter().enumerate() {
            cluster.add_job(Rank::new(0, FleetJob { node, position }.job()), Grant { node, ..grant });
        }
    }

    /// The policy learns from these what is likely to come.
    pub fn note_arrival(&mut self, needs: &Needs) {
        self.0.cluster.placer.note_arrival(needs);
    }

    /// CPUs and RAM aren't looked at.
    pub fn lack(&self, node: usize, needs: &Needs) -> Option<Lack> {
        let (mut suited, mut open, mut free) = (0, 0, 0);
        for gpu in self.0.cluster.pools().get(node).iter().flat_map(|pool| &pool.gpus) {
            let portion = gpu.portion(needs);
            suited +=
                u32::from(portion.is_some() || needs.awaits_repair(&gpu.account.device, &gpu.account.key));
            open += u32::from(portion.is_some() && !gpu.others.closed);
            free += u32::from(portion.is_some_and(|portion| gpu.fits(portion, everyone)));
        }
        let counts = [(suited, Lack::Size), (open, Lack::Health), (free, Lack::Room)];
        counts.into_iter().find(|(count, _)| *count < needs.gpus).map(|(_, lack)| lack)
    }

    pub fn place(&mut self, needs: &Needs, may_use: impl Fn(usize) -> bool) -> Option<Grant> {
        self.0.cluster.pools().first()?;
        self.0.cluster.place_where(needs, 0, Millis::ZERO, may_use).map(|(_, grant)| grant)
    }

    /// The place that displaces the fewest. `mover` gives the needs of one that may go, and `may_use` whether it, or with
    /// `None` the newcomer, may be on a node.
    pub fn vacancy(
        &mut self,
        needs: &Needs,
        mover: impl Fn(FleetJob) -> Option<Needs>,
        may_use: impl Fn(Option<FleetJob>, usize) -> bool,
    ) -> Option<Vacancy> {
        let mut clearings = Vec::new();
        for node in (0..self.0.cluster.pools().len()).filter(|node| may_use(None, *node)) {
            // The largest is asked first whether it can stay, since it is the hardest to place.
            let by_size = self.0.cluster.pools()[node]
                .jobs
                .iter()
                .sorted_by_key(|placed| Reverse(placed.grant.gpu_memory()));
            let movable = by_size
                .map(|placed| placed.rank.job)
                .filter(|job| mover(FleetJob::of(*job)).is_some())
                .collect_vec();
            clearings.extend(
                self.0.clearing_among(node, needs, &movable, MOST_DISPLACED, |gpu| gpu.occupants.len()),
            );
        }
        clearings.sort_by_key(|clearing| clearing.displaced.len());
        let found = clearings.into_iter().take(MOST_NODES_TRIED).find(|clearing| {
            self.0.dry_run(|Scheduler { cluster, .. }| {
                let waiter = Rank::new(0, JobId(u64::MAX));
                cluster.keep_for(waiter, &clearing.grant);
                let left = clearing.displaced.iter().filter_map(|job| cluster.remove_job(*job)).collect_vec();
                left.into_iter().all(|placed| {
                    let who = FleetJob::of(placed.rank.job);
                    let place = mover(who).and_then(|needs| {
                        cluster.place_where(&needs, 0, Millis::ZERO, |node| may_use(Some(who), node))
                    });
                    place.map(|(_, grant)| cluster.add_job(placed.rank, grant)).is_some()
                })
            })
        })?;
        Some(Vacancy {
            grant: found.grant,
            displaced: found.displaced.into_iter().map(FleetJob::of).collect(),
        })
    }
}
