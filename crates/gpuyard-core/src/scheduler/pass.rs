//! One pass over the queue: who starts, who reserves, and who is moved.

use super::moves::MOST_DISPLACED;
use super::queue::Rank;
use super::{Action, Grant, QueuePolicy, Scheduler, Start, Submission, Trust};
use crate::placement::Offer;
use crate::request::Needs;
use crate::units::Millis;

impl Scheduler {
    /// Whether anything has happened that [`Scheduler::plan`] has not considered.
    pub fn has_news(&self) -> bool {
        self.next_to_try().is_some()
    }

    /// When [`Scheduler::plan`] should be called even if nothing happens.
    pub fn next_wake(&self) -> Option<Millis> {
        self.settling.first().copied()
    }

    fn next_to_try(&self) -> Option<Rank> {
        self.queue.next_head(self.considered).filter(|_| self.considered.is_none() || self.barrier.is_none())
    }

    /// Starts every job that should start now.
    pub fn plan(&mut self, now: Millis, trust: Trust) -> Vec<Start> {
        let start = |action| match action {
            Action::Start { job, grant, reason } => Some(Start { job, grant, reason }),
            Action::Move { .. } => None,
        };
        self.plan_with_moves(now, trust).into_iter().filter_map(start).collect()
    }

    /// Starts every job that should start now. Moves come before the start that they make room for.
    ///
    /// Only the first of the jobs with equal needs is tried, and a pass goes on from where the last one ended
    /// unless room may have changed. So a submission costs the same however long the queue is.
    pub fn plan_with_moves(&mut self, now: Millis, trust: Trust) -> Vec<Action> {
        let driver_changed =
            std::mem::replace(&mut self.driver_down, trust == Trust::None) != self.driver_down;
        let settled = self.settling.extract_if(..=now, |_| true).count() > 0;
        if self.considered.is_none()
            || driver_changed
            || settled
            || (self.awaits_reading && trust == Trust::Current)
        {
            self.restart_pass();
        }
        let (mut actions, mut patient) = (Vec::new(), Vec::new());
        loop {
            while let Some(rank) = self.next_to_try() {
                self.considered = Some(rank);
                patient.extend(self.try_head(rank, now, trust, &mut actions).map(|needs| (rank, needs)));
                if self.considered.is_none() {
                    patient.clear();
                    self.restart_pass();
                }
            }
            let helped = patient
                .drain(..)
                .find_map(|(rank, needs)| Some((rank, self.make_room(rank, &needs, now, &mut actions)?)));
            let Some((rank, place)) = helped else { return actions };
            actions.push(self.start_queued(rank, place, now));
            self.restart_pass();
        }
    }

    fn restart_pass(&mut self) {
        self.considered = None;
        self.barrier = None;
        self.awaits_reading = false;
        self.unplaced.clear();
        self.owners.waiting.clear();
        self.cluster.drop_reservations();
    }

    /// Returns the job's needs if moves may be made for it once later jobs have had their turn.
    fn try_head(
        &mut self,
        rank: Rank,
        now: Millis,
        trust: Trust,
        actions: &mut Vec<Action>,
    ) -> Option<Needs> {
        if self.is_barred(rank, now) {
            return None;
        }
        let entry = self.entries.get(&rank.job)?;
        let needs = entry.needs.clone().filter(|needs| needs.gpus == 0 || !self.driver_down)?;
        let narrowed = self.narrowed(entry, &needs).map(|(needs, _)| needs);
        let is_narrowed = narrowed.is_some();
        let needs = narrowed.unwrap_or(needs);
        // A job that differs from one that failed only by running longer is in line behind that one.
        let (general, duration) =
            (Needs { duration: None, ..needs.clone() }, needs.duration.unwrap_or(Millis(u64::MAX)));
        let kept = self.kept.as_ref().filter(|(job, _)| *job == rank.job).map(|(_, grant)| grant.clone());
        if kept.is_none() && self.unplaced.get(&general).is_some_and(|shortest| *shortest <= duration) {
            return None;
        }
        let strict = self.settings.queue == QueuePolicy::Fifo;
        let may_move = self.settings.moves.is_some() && trust == Trust::Current;
        let overdue = self.gpus_given >= entry.due_at;
        let place = self.cluster.place(&needs, entry.affinity, now);
        let worth_moves = may_move && place.is_none() && self.is_worth_moves(rank.job, now);
        let insists = worth_moves && overdue;
        let place = place.or_else(|| insists.then(|| self.make_room(rank, &needs, now, actions))?);
        if place.is_none() {
            self.unplaced.insert(general, duration);
            if is_narrowed {
                self.keep_quota_if_passed(rank, now);
            }
        }
        match place {
            Some((_, grant)) if needs.gpus > 0 && trust == Trust::Aging => {
                self.awaits_reading = true;
                self.barrier = strict.then_some(rank);
                self.cluster.keep_for(rank, &grant);
            }
            Some(place) => actions.push(self.start_queued(rank, place, now)),
            None if let Some(grant) = kept => {
                self.barrier = strict.then_some(rank);
                self.cluster.keep_for(rank, &grant);
            }
            // A quota keeps nobody else waiting.
            None if strict && is_narrowed => {}
            None if strict => self.barrier = (!self.cluster.waits_for_a_parent(&needs)).then_some(rank),
            None if insists => {
                let reserved = self.cluster.reserve(rank, &needs, true)?;
                self.evacuate(&reserved, now, actions);
            }
            None if worth_moves => return Some(needs),
            None => _ = self.cluster.reserve(rank, &needs, false),
        }
        None
    }

    fn start_queued(&mut self, rank: Rank, place: (Offer, Grant), now: Millis) -> Action {
        if let Some(needs) = self.entries.get(&rank.job).and_then(|entry| entry.needs.as_ref()) {
            self.queue.remove(needs, Rank::new(rank.priority(), rank.job));
        }
        self.kept.take_if(|(job, _)| *job == rank.job);
        // It isn't moved before it has had time to start.
        self.unsettle(rank.job, now);
        let start = self.start(rank, place);
        self.regroup(rank.job, false);
        start
    }

    /// Gives a job one chance to start, without queueing it. The last action starts it; with none, it is forgotten.
    pub fn try_once(&mut self, submission: Submission, now: Millis) -> Vec<Action> {
        let mut actions = Vec::new();
        let (job, Some(needs)) = (submission.job, submission.needs.clone()) else { return actions };
        let affinity = submission.affinity;
        let rank = self.enter(submission);
        // Gathering CPUs for a job without GPUs takes them from GPUs that could have been used.
        let may_move = self.settings.moves.is_some() && needs.gpus > 0 && !self.hopeless.contains(&needs);
        let place = self.cluster.place(&needs, affinity, now);
        match place.or_else(|| may_move.then(|| self.make_room(rank, &needs, now, &mut actions))?) {
            Some(place) => actions.push(self.start(rank, place)),
            None => {
                if may_move && self.moves_left() >= MOST_DISPLACED {
                    self.hopeless.insert(needs);
                }
                self.finish(job, false);
            }
        }
        actions
    }

    fn start(&mut self, rank: Rank, (offer, grant): (Offer, Grant)) -> Action {
        self.gpus_given += grant.bookings.len().max(1) as u64;
        self.cluster.placer.note_start(&offer);
        self.cluster.add_job(rank, grant.clone());
        self.recount(rank.job);
        Action::Start { job: rank.job, grant, reason: offer.reason }
    }
}
