//! One pass over the queue: who starts, and for whom room is kept.

use super::queue::Rank;
use super::{Grant, QueuePolicy, Scheduler, Start, Submission, Trust, Wait};
use crate::placement::Offer;
use crate::request::Needs;
use crate::units::Millis;

impl Scheduler {
    /// Whether anything has happened that [`Scheduler::plan`] has not considered.
    pub fn has_news(&self) -> bool {
        self.next_to_try().is_some()
    }

    fn next_to_try(&self) -> Option<Rank> {
        self.queue.next_head(self.considered).filter(|_| self.considered.is_none() || self.barrier.is_none())
    }

    /// Starts every job that should start now.
    ///
    /// Only the first of the jobs with equal needs is tried, and a pass goes on from where the last one ended
    /// unless room may have changed. So a submission costs the same however long the queue is.
    pub fn plan(&mut self, now: Millis, trust: Trust) -> Vec<Start> {
        self.end_reservations(now);
        // A job that would have ended too late may fit once the clock has been set back.
        if now < std::mem::replace(&mut self.planned_at, now) {
            self.considered = None;
        }
        let driver_changed = self.driver_down != (trust == Trust::None);
        self.driver_down = trust == Trust::None;
        if self.considered.is_none() || driver_changed || (self.awaits_reading && trust == Trust::Current) {
            self.restart_pass();
        }
        let mut starts = Vec::new();
        while let Some(rank) = self.next_to_try() {
            self.considered = Some(rank);
            if let Some(start) = self.try_head(rank, now, trust) {
                starts.push(start);
            }
            if self.considered.is_none() {
                self.restart_pass();
            }
        }
        starts
    }

    fn restart_pass(&mut self) {
        self.considered = None;
        self.barrier = None;
        self.awaits_reading = false;
        self.unplaced.clear();
        self.owners.waiting.clear();
        self.cluster.drop_kept_room();
    }

    /// Starts the job if it can, and otherwise keeps for it what it has a right to.
    fn try_head(&mut self, rank: Rank, now: Millis, trust: Trust) -> Option<Start> {
        if self.is_barred(rank, now) {
            return None;
        }
        let entry = self.entries.get(&rank.job)?;
        let needs = entry.needs.clone().filter(|needs| needs.gpus == 0 || !self.driver_down)?;
        let (narrowed, limit) = self.narrowed(entry, &needs, now).unzip();
        let is_narrowed = narrowed.is_some();
        let needs = narrowed.unwrap_or(needs);
        // A job that differs from one that failed only by running longer is in line behind that one.
        let general = Needs { duration: None, ..needs.clone() };
        let duration = needs.duration.unwrap_or(Millis(u64::MAX));
        let kept = self.kept.as_ref().filter(|(job, _)| *job == rank.job).map(|(_, grant)| grant.clone());
        if kept.is_none() && self.unplaced.get(&general).is_some_and(|shortest| *shortest <= duration) {
            return None;
        }
        let leaves_it_to_moves = needs.gpus > 0 && self.is_behind_kept(rank) && !self.is_overdue(entry);
        let is_strict = self.settings.queue == QueuePolicy::Fifo;
        let own = self.on_own_reservation(entry, &needs, now);
        let place =
            own.iter().chain([&needs]).find_map(|needs| self.cluster.place(needs, entry.affinity, now));
        if place.is_none() {
            self.unplaced.insert(general, duration);
            if let Some(Wait::Quota(..)) = limit {
                self.keep_quota_if_passed(rank, now);
            }
        }
        match (place, kept) {
            (Some((_, grant)), _) if needs.gpus > 0 && trust == Trust::Aging => {
                self.awaits_reading = true;
                self.keep_place(rank, &grant);
            }
            (Some(place), _) => return Some(self.start_queued(rank, place)),
            (None, Some(grant)) => self.keep_place(rank, &grant),
            (None, None) if !is_strict && leaves_it_to_moves => {}
            (None, None) if !is_strict => self.cluster.keep_room(rank, &needs),
            // A quota or a reservation keeps nobody else waiting.
            (None, None) if is_narrowed || self.cluster.waits_for_a_parent(&needs) => {}
            (None, None) => self.barrier = Some(rank),
        }
        None
    }

    fn keep_place(&mut self, rank: Rank, grant: &Grant) {
        if self.settings.queue == QueuePolicy::Fifo {
            self.barrier = Some(rank);
        }
        if !grant.bookings.is_empty() {
            self.cluster.keep_for(rank, grant);
        }
    }

    /// Whether the job that [`Scheduler::keep_room`] has named is ahead of this one in the queue.
    fn is_behind_kept(&self, rank: Rank) -> bool {
        let kept = self.kept.as_ref().and_then(|(job, _)| self.entries.get(job));
        kept.is_some_and(|kept| self.is_ready(kept) && self.queue.standing(kept.owner, kept.rank) < rank)
    }

    fn start_queued(&mut self, rank: Rank, place: (Offer, Grant)) -> Start {
        if let Some(needs) = self.entries.get(&rank.job).and_then(|entry| entry.needs.as_ref()) {
            self.queue.remove(needs, Rank::new(rank.priority(), rank.job));
        }
        self.kept.take_if(|(job, _)| *job == rank.job);
        let start = self.start(rank, place);
        self.regroup(rank.job, false);
        start
    }

    /// Starts a job at once if it fits, whoever waits, and otherwise queues it. This saves the cost of a pass where
    /// there is no order to keep.
    pub(crate) fn start_or_submit(&mut self, submission: Submission, now: Millis) -> Option<Start> {
        let rank = self.enter(submission);
        let entry = self.entries.get(&rank.job)?;
        let Some(place) = self.cluster.place(entry.needs.as_ref()?, entry.affinity, now) else {
            self.enqueue(rank.job);
            return None;
        };
        Some(self.start(rank, place))
    }

    fn start(&mut self, rank: Rank, (offer, grant): (Offer, Grant)) -> Start {
        self.gpus_given += grant.bookings.len().max(1) as u64;
        self.cluster.placer.note_start(&offer);
        self.cluster.add_job(rank, grant.clone());
        self.recount(rank.job);
        Start { job: rank.job, grant, reason: offer.reason }
    }
}
