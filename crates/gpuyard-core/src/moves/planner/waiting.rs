//! Making room for a job that waits.

use std::time::Duration;

use super::Planner;
use crate::job::{JobId, MoveMethod};
use crate::moves::clearing::Displaceable;
use crate::moves::room::{Room, Search};
use crate::moves::{Plan, PlanContext, Purpose, Step};
use crate::scheduler::{Blocked, Grant, Scheduler, Trial, Waiter};
use crate::units::Millis;

/// Room is sought for this many of the queue's kinds of job.
pub const MOST_BLOCKED: usize = 8;

impl Planner<'_> {
    /// Plans room for the first waiting job that can be helped. Returns whether the queue is about to take GPUs.
    pub(super) fn make_room(&mut self) -> bool {
        let queue: Vec<Blocked> = self.trial.blocked(self.context.now).take(MOST_BLOCKED).collect();
        let mut one_starts = false;
        let mut unhelped = Vec::new();
        for (position, blocked) in queue.iter().copied().enumerate() {
            let Some(waiter) = self.trial.waiter(blocked.job, self.context.now) else { continue };
            // Jobs that fit as things are go first, since they need no move. But they may not take what has been
            // cleared for another, or keep it waiting for ever.
            if !blocked.is_overdue && !blocked.has_room_kept {
                one_starts = one_starts || self.is_passed(blocked, &queue[position + 1..]);
                if one_starts {
                    unhelped.push((blocked, waiter));
                    continue;
                }
            }
            let Some(room) = self.find_room(blocked, &waiter) else {
                unhelped.push((blocked, waiter));
                continue;
            };
            let grant = room.grant.clone();
            let fits_now = room.displaced.is_empty() && room.remaining.is_empty();
            // Room for a later job could be what this one will need, so the look ends here even if nothing pays yet.
            let Some(plan) = self.weigh(blocked, room) else { return one_starts };
            self.trial.drop_kept_room_from(waiter.rank);
            self.trial.keep_room(waiter.rank, &grant);
            if fits_now {
                one_starts = true;
            } else {
                let moves_any = !plan.steps.is_empty();
                self.accept(plan);
                return one_starts || moves_any;
            }
        }
        self.waive_kept_room(unhelped);
        one_starts
    }

    /// Kept room idles GPUs until the jobs in the way end. Where those could be moved instead, a job needs none
    /// before it is overdue.
    fn waive_kept_room(&mut self, unhelped: Vec<(Blocked, Waiter)>) {
        if !self.rebalancer.settings.automatic {
            return;
        }
        for (blocked, waiter) in unhelped {
            if !blocked.is_overdue
                && !self.fits_now(&waiter)
                && self.search(blocked, &waiter, |search, trial| search.could_gather(trial))
            {
                self.accept(Plan {
                    purpose: Purpose::Room,
                    reason: format!("job {} can be given room later", blocked.job),
                    gain: None,
                    steps: Vec::new(),
                    room: Some((blocked.job, Grant::default())),
                });
                return;
            }
        }
    }

    fn fits_now(&mut self, waiter: &Waiter) -> bool {
        let mut trial = self.trial.trial();
        trial.drop_kept_room_from(waiter.rank);
        trial.place(waiter, |_| true, self.context.now).is_some()
    }

    /// Whether one of the `later` jobs is as important, and fits as things are.
    fn is_passed(&mut self, blocked: Blocked, later: &[Blocked]) -> bool {
        let mut equals = later.iter().filter(|other| other.priority >= blocked.priority);
        self.context.asked.is_none()
            && equals.any(|other| {
                self.trial.waiter(other.job, self.context.now).is_some_and(|waiter| self.fits_now(&waiter))
            })
    }

    /// Tries moves, then suspensions, and for an overdue job then a place to clear bit by bit.
    fn find_room(&mut self, blocked: Blocked, waiter: &Waiter) -> Option<Room> {
        let may_gather = blocked.is_overdue && self.is_free_to_move();
        let preempts = self.rebalancer.settings.preempts;
        let movable = self.candidates.movable;
        self.search(blocked, waiter, |search, trial| {
            let mut room = search.find(trial);
            if room.is_none() && preempts && movable.values().any(|job| job.priority < blocked.priority) {
                room = Search { may_suspend: true, ..search }.find(trial);
            }
            if room.is_none() && may_gather {
                room = search.gather(trial);
            }
            room
        })
    }

    /// Calls `ask` with a search among the jobs that may give way to this one.
    fn search<T>(
        &mut self,
        blocked: Blocked,
        waiter: &Waiter,
        ask: impl FnOnce(Search, &mut Trial) -> T,
    ) -> T {
        let rebalancer = self.rebalancer;
        let candidates = &self.candidates;
        let is_free_to_move = self.is_free_to_move();
        let displaceable = |job: JobId, scheduler: &Scheduler| {
            let job = candidates.get(job, scheduler)?;
            let cost = rebalancer.cost(job);
            let is_outranked = rebalancer.settings.preempts && job.priority < blocked.priority;
            let may_go = is_outranked || (is_free_to_move && candidates.has_rested(job, cost));
            may_go.then(|| Displaceable {
                job: job.job,
                priority: job.priority,
                cost: Duration::try_from_secs_f64(cost).map_or(Millis(u64::MAX), Millis::from),
                needs: job.needs.clone(),
                can_be_suspended: is_outranked,
                suspended_ram: (job.means == MoveMethod::Live).then_some(job.bytes),
            })
        };
        let search = Search {
            waiter,
            displaceable: &displaceable,
            may_use: &|_, _| true,
            most_displaced: usize::MAX,
            may_suspend: false,
            now: self.context.now,
        };
        ask(search, &mut self.trial)
    }

    /// The plan for a room, if it pays. Nobody knows when room would come by itself, so the best guess of how long the
    /// job has yet to wait is how long it has waited.
    fn weigh(&self, blocked: Blocked, room: Room) -> Option<Plan> {
        let PlanContext { now, asked, .. } = self.context;
        let settings = self.rebalancer.settings;
        let movable = self.candidates.movable;
        let cost_of = |job: &JobId| {
            movable.get(job).map_or(0.0, |job| self.rebalancer.cost(job) * f64::from(job.needs.gpus))
        };
        let in_the_way = room.displaced.iter().map(|(job, _)| job).chain(&room.remaining);
        let cost: f64 = in_the_way.clone().map(cost_of).sum();
        let outranks_all = settings.preempts
            && in_the_way.filter_map(|job| movable.get(job)).all(|job| job.priority < blocked.priority);
        let preempts = room.displaced.iter().any(|(_, target)| target.is_none());

        let waited =
            self.rebalancer.blocked_since.get(&blocked.job).map_or(Millis::ZERO, |since| now - *since);
        let spared = if asked.is_some() { waited.max(settings.horizon) } else { waited };
        let gain = spared.as_duration().as_secs_f64() * f64::from(blocked.gpus);
        let is_weighed = !preempts && !outranks_all;
        if is_weighed && gain < cost {
            return None;
        }
        let (purpose, reason) = if preempts {
            (Purpose::Preemption, format!("job {}, of a higher priority, needs the room", blocked.job))
        } else {
            (Purpose::Room, format!("job {} needs the room", blocked.job))
        };
        let steps = room.displaced.into_iter().map(|(job, target)| Step { job, target, cost: cost_of(&job) });
        Some(Plan {
            purpose,
            reason,
            gain: is_weighed.then_some(gain),
            steps: steps.collect(),
            room: Some((blocked.job, room.grant)),
        })
    }
}
