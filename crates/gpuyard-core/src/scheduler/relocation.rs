//! What those who move jobs ask of the scheduler.

use super::device::is_running;
use super::pool::Pool;
use super::queue::Rank;
use super::trial::{Waiter, gpus_alone};
use super::{Entry, Grant, QueuePolicy, Scheduler, Wait};
use crate::job::JobId;
use crate::ledger::Account;
use crate::request::{Needs, Portion};
use crate::units::{Bytes, Millis};

/// A job that waits for GPUs, at the head of those with its needs.
#[derive(Debug, Clone, Copy)]
pub struct Blocked {
    pub job: JobId,
    pub priority: i32,
    pub gpus: u32,
    /// So many GPUs have gone to other jobs since it came that it should go before any more of them.
    pub is_overdue: bool,
    /// See [`Scheduler::keep_room`].
    pub has_room_kept: bool,
}

impl Scheduler {
    pub fn grant_of(&self, job: JobId) -> Option<&Grant> {
        self.cluster.placed_job(job).map(|placed| &placed.grant)
    }

    /// Changes what a running job holds.
    pub fn regrant(&mut self, job: JobId, grant: Grant) {
        if self.cluster.regrant(job, grant) {
            self.considered = None;
        }
    }

    /// The best place for a running job if it left its own, which may be that very one.
    pub fn place_for(&mut self, job: JobId, needs: &Needs, now: Millis) -> Option<Grant> {
        self.trial().place_again(job, needs, |_| true, now)
    }

    /// Why [`Scheduler::place_for`] finds none on the job's node.
    pub fn obstacles(&mut self, job: JobId, needs: &Needs, now: Millis) -> Option<Wait> {
        let needs = gpus_alone(needs);
        let quota = self.narrowed(self.entries.get(&job)?, &needs, now).map(|(_, wait)| wait);
        let node = self.grant_of(job)?.node;
        let mut trial = self.trial();
        trial.remove(job);
        let wait = trial.pools()[node].explain(Rank::new(i32::MIN, JobId(u64::MAX)), &needs, now);
        Some(quota.filter(|_| wait == Wait::Starting).unwrap_or(wait))
    }

    /// Whether the other running jobs and outside use leave room for `grant`'s bookings.
    pub fn has_room(&self, job: JobId, grant: &Grant) -> bool {
        let others = |rank: Rank, presence| rank.job != job && is_running(rank, presence);
        let gpus = self.pools().get(grant.node).map_or(&[][..], |pool| &pool.gpus);
        grant.bookings.iter().all(|booking| {
            let portion = if booking.whole { Portion::Whole } else { Portion::Share(booking.bytes) };
            gpus.iter().any(|gpu| gpu.account.key == booking.device && gpu.fits(portion, others))
        })
    }

    /// The RAM that is neither booked nor used.
    pub fn free_ram(&self, node: usize) -> Bytes {
        self.pools().get(node).map_or(Bytes::ZERO, |pool| pool.host_room(is_running).1)
    }

    /// The jobs for which room could be made, in order.
    pub fn blocked(&self, now: Millis) -> impl Iterator<Item = Blocked> {
        let most = if self.settings.queue == QueuePolicy::Fifo { 1 } else { usize::MAX };
        std::iter::successors(self.queue.next_head(None), |rank| self.queue.next_head(Some(*rank)))
            .filter_map(|rank| self.entries.get(&rank.job))
            .filter(move |entry| self.bar(entry, now).is_none())
            .take(most)
            .filter_map(|entry| {
                Some(Blocked {
                    job: entry.rank.job,
                    priority: entry.rank.priority(),
                    gpus: entry.needs.as_ref()?.gpus,
                    is_overdue: self.is_overdue(entry),
                    has_room_kept: self
                        .kept
                        .as_ref()
                        .is_some_and(|(job, grant)| *job == entry.rank.job && !grant.bookings.is_empty()),
                })
            })
            .filter(|blocked| blocked.gpus > 0)
    }

    pub(super) fn is_overdue(&self, entry: &Entry) -> bool {
        self.gpus_given >= entry.due_at
    }

    /// Leaves it to moves to find room for a waiting job, in place of any that was named before. The job keeps exactly
    /// this place from all behind it, which may be no GPUs at all, and GPU jobs behind it have room kept only once they are
    /// overdue.
    pub fn keep_room(&mut self, kept: Option<(JobId, Grant)>) {
        if self.kept != kept {
            self.kept = kept;
            self.considered = None;
        }
    }

    pub(crate) fn pools(&self) -> &[Pool] {
        self.cluster.pools()
    }

    /// The GPUs that take no new jobs.
    pub(crate) fn closed_accounts(&self) -> impl Iterator<Item = &Account> {
        let gpus = self.cluster.partly_closed.iter().flat_map(|node| &self.pools()[*node].gpus);
        gpus.filter(|gpu| gpu.others.closed).map(|gpu| &gpu.account)
    }

    /// Whether any reading so far has said how a GPU is used.
    pub(crate) fn has_seen_use(&self) -> bool {
        self.cluster.has_seen_use
    }

    /// Whether a running job has submitted others.
    pub(crate) fn is_parent(&self, job: JobId) -> bool {
        self.cluster.parents.contains(&job)
    }

    pub(crate) fn priority_of(&self, job: JobId) -> i32 {
        self.entries.get(&job).map_or(0, |entry| entry.rank.priority())
    }

    pub(crate) fn waiter(&self, job: JobId, now: Millis) -> Option<Waiter> {
        let entry = self.entries.get(&job)?;
        Some(Waiter {
            rank: self.queue.standing(entry.owner, entry.rank),
            needs: self.within_limits(job, entry.needs.as_ref()?, now),
            affinity: entry.affinity,
        })
    }

    pub(super) fn affinity_of(&self, job: JobId) -> u64 {
        self.entries.get(&job).map_or(0, |entry| entry.affinity)
    }

    pub(super) fn within_limits(&self, job: JobId, needs: &Needs, now: Millis) -> Needs {
        let narrowed = self.entries.get(&job).and_then(|entry| self.narrowed(entry, needs, now));
        narrowed.map_or_else(|| needs.clone(), |(needs, _)| needs)
    }
}
