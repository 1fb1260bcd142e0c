//! Trying out where jobs could go, without changing the scheduler.

use std::ops::Deref;

use super::queue::Rank;
use super::{Grant, Scheduler};
use crate::job::JobId;
use crate::placement::{Cost, Placer};
use crate::request::Needs;
use crate::units::{Bytes, MilliCpus, Millis};

/// A scheduler on which jobs and kept room can be rearranged, and nothing else. Dropping it puts them all back, at a
/// cost that depends only on the nodes that it touched.
pub(crate) struct Trial<'a>(&'a mut Scheduler);

/// A job for which a place is sought.
#[derive(Debug, Clone)]
pub(crate) struct Waiter {
    pub rank: Rank,
    pub needs: Needs,
    pub affinity: u64,
}

/// What a running job needs of another GPU of its node, where it has its CPUs and RAM already.
pub(super) fn gpus_alone(needs: &Needs) -> Needs {
    Needs { cpus: MilliCpus::ZERO, ram: Bytes::ZERO, duration: None, ..needs.clone() }
}

impl Scheduler {
    pub(crate) fn trial(&mut self) -> Trial<'_> {
        self.cluster.begin_trial();
        Trial(self)
    }
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        self.0.cluster.end_trial();
    }
}

impl Deref for Trial<'_> {
    type Target = Scheduler;

    fn deref(&self) -> &Scheduler {
        self.0
    }
}

impl Trial<'_> {
    /// A trial within this one.
    pub fn trial(&mut self) -> Trial<'_> {
        self.0.trial()
    }

    /// The placer, with the nodes as they stand in this trial.
    pub fn placer(&mut self) -> &Placer {
        self.0.cluster.sync();
        &self.0.cluster.placer
    }

    /// The best place for a job that starts now, on a node that it `may_use`.
    pub fn place(&mut self, waiter: &Waiter, may_use: impl Fn(usize) -> bool, now: Millis) -> Option<Grant> {
        let (_, grant) = self.0.cluster.place_where(&waiter.needs, waiter.affinity, now, may_use)?;
        Some(grant)
    }

    /// The best place for a running job if it left its own, which may be that very one.
    pub fn place_again(
        &mut self,
        job: JobId,
        needs: &Needs,
        may_use: impl Fn(usize) -> bool,
        now: Millis,
    ) -> Option<Grant> {
        let (grant, _) = self.trial().find_place(job, needs, may_use, now)?;
        Some(grant)
    }

    /// A running job's best place, if that is another and in no way worse, with the GPUs of waste that it would save.
    pub fn thriftier_place(&mut self, job: JobId, needs: &Needs, now: Millis) -> Option<(Grant, f64)> {
        let old = self.grant_of(job)?.clone();
        let needs = self.needs_to_move(job, needs, now);
        let mut trial = self.trial();
        let (new, cost) =
            trial.find_place(job, &needs, |_| true, now).filter(|(new, _)| !new.has_place_of(&old))?;
        let slots: Vec<usize> = trial.pools()[old.node].gpus_of(&old).map(|(slot, _)| slot).collect();
        let staying = trial.0.cluster.placer.cost_of(&needs, old.node, &slots)?;
        (cost < staying).then(|| (new, staying.gpus() - cost.gpus()))
    }

    fn needs_to_move(&self, job: JobId, needs: &Needs, now: Millis) -> Needs {
        // Without a duration it keeps off all room that is kept for waiting jobs.
        let needs = Needs { duration: None, ..self.within_limits(job, needs, now) };
        if self.pools().len() == 1 { gpus_alone(&needs) } else { needs }
    }

    /// Removes a running job, and finds the best place for it.
    fn find_place(
        &mut self,
        job: JobId,
        needs: &Needs,
        may_use: impl Fn(usize) -> bool,
        now: Millis,
    ) -> Option<(Grant, Cost)> {
        let needs = self.needs_to_move(job, needs, now);
        let affinity = self.affinity_of(job);
        let old = self.0.cluster.remove_job(job)?.grant;
        let (offer, new) = self.0.cluster.place_where(&needs, affinity, now, may_use)?;
        let grant = if new.node == old.node {
            Grant { bookings: new.bookings, ..old }
        } else {
            Grant { until: old.until, ..new }
        };
        Some((grant, offer.cost))
    }

    /// Changes what a running job holds.
    pub fn regrant(&mut self, job: JobId, grant: Grant) {
        self.0.cluster.regrant(job, grant);
    }

    pub fn remove(&mut self, job: JobId) {
        self.0.cluster.remove_job(job);
    }

    /// Keeps a place for a waiting job, against all others.
    pub fn keep_room(&mut self, rank: Rank, grant: &Grant) {
        self.0.cluster.keep_for(rank, grant);
    }

    /// Drops the room that is kept for this job and for those behind it.
    pub fn drop_kept_room_from(&mut self, rank: Rank) {
        self.0.cluster.drop_kept_room_from(rank);
    }
}
