//! Checking that the scheduler's indexes agree with each other.

use itertools::Itertools;

use super::Scheduler;
use super::device::is_running;
use super::pool::Pool;
use crate::job::JobId;

pub(super) fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem()) }
}

impl Scheduler {
    /// Names the first disagreement that it finds. It looks at every job, so it is meant for tests.
    pub fn check_invariants(&self) -> Result<(), String> {
        self.queue.check_invariants()?;
        self.check_groups()?;
        self.check_nodes()?;
        let (mut queued, mut running) = (0, 0);
        for (job, entry) in &self.entries {
            let runs = self.cluster.runs(*job);
            let is_counted = self.running_of(entry.owner).any(|other| other.rank.job == *job);
            require(is_counted == runs, || {
                format!("job {job} is miscounted among its owner's running jobs")
            })?;

            let group = entry.group.as_ref().and_then(|name| self.groups.get(name));
            let is_held_back = group.is_some_and(|group| group.held_back.contains(&entry.rank));
            let is_queued =
                entry.needs.as_ref().is_some_and(|needs| self.queue.contains(entry.owner, needs, entry.rank));
            let is_ready = self.is_ready(entry);
            require(is_queued == (is_ready && !is_held_back) && (is_ready || !is_held_back), || {
                format!("job {job} is ready: {is_ready}, queued: {is_queued}, held back: {is_held_back}")
            })?;
            queued += usize::from(is_queued);
            running += usize::from(runs);
        }
        require(queued == self.order().count(), || "the queue has a job that is unknown".to_owned())?;
        require(running == self.cluster.running().count(), || "a job runs that is unknown".to_owned())
    }

    fn check_nodes(&self) -> Result<(), String> {
        let mut running = Vec::new();
        let mut leaving = Vec::new();
        for pool in self.cluster.pools() {
            check_charges(pool)?;
            for placed in &pool.jobs {
                let list = if placed.leaving { &mut leaving } else { &mut running };
                list.push((placed.rank.job, pool.node));
            }
        }
        require(running.into_iter().sorted().eq(self.cluster.running()), || {
            "the index of running jobs differs from what the nodes hold".to_owned()
        })?;
        let listed = self.leaving.iter().map(|(node, job)| (*job, *node));
        require(leaving.into_iter().sorted().eq(listed.sorted()), || {
            "the list of leaving jobs differs from what the nodes hold".to_owned()
        })
    }
}

/// Each grant must be charged once to the host, and once to each of its devices.
fn check_charges(pool: &Pool) -> Result<(), String> {
    let granted = pool.jobs.iter().map(|placed| placed.rank.job);
    let charged = pool.on_host.iter().filter(|other| is_running(other.rank, other.presence));
    require(granted.sorted().eq(charged.map(|other| other.rank.job).sorted()), || {
        format!("node {} is charged for other jobs than those that it has", pool.node)
    })?;
    for gpu in &pool.gpus {
        let key = &gpu.account.key;
        let granted = pool.jobs.iter().filter(|placed| placed.grant.has(key));
        let granted: Vec<JobId> = granted.map(|placed| placed.rank.job).sorted().collect();
        let charged: Vec<JobId> = gpu.counted(is_running).map(|other| other.rank.job).sorted().collect();
        require(granted == charged, || {
            format!("GPU {} is granted to {granted:?}, but charged for {charged:?}", key.0)
        })?;
    }
    Ok(())
}
