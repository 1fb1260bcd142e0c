//! The scheduler's placement for a cluster whose queue is somebody else's. It is told how each node stands, and decides nothing about when.

use super::device::everyone;
use super::queue::Rank;
use super::{Grant, Scheduler, Trial};
use crate::job::JobId;
use crate::ledger::Account;
use crate::request::{Host, Needs};
use crate::units::{Bytes, MilliCpus, Millis};

const MOST_ON_A_NODE: u64 = 1 << 20;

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

#[derive(Debug, Default)]
pub struct Fleet(Scheduler);

impl FleetJob {
    fn job(self) -> JobId {
        JobId(self.node as u64 * MOST_ON_A_NODE + self.position as u64)
    }

    pub(crate) fn of(job: JobId) -> Self {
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
        for position in 0..before {
            cluster.remove_job(FleetJob { node, position }.job());
        }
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

    /// `None` if it has no nodes.
    pub(crate) fn trial(&mut self) -> Option<Trial<'_>> {
        self.0.cluster.pools().first()?;
        Some(self.0.trial())
    }
}
