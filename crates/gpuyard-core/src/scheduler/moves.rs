//! Moving running jobs: to make room for one that doesn't fit, and to lessen waste.
//!
//! The moves of a plan are possible one at a time, in the order given.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use itertools::Itertools;

use super::cluster::Cluster;
use super::device::{Counts, DeviceState, is_running};
use super::queue::Rank;
use super::{Action, Grant, Scheduler};
use crate::job::JobId;
use crate::placement::{Offer, Policy};
use crate::request::Needs;
use crate::units::Millis;

/// A job may displace this many others, or one for each of its GPUs.
pub const MOST_DISPLACED: usize = 3;
/// A search for room looks closely at this many nodes, and at this many jobs on each, and tries out the best few.
const MOST_NODES_SEARCHED: usize = 256;
const MOST_JOBS_SEARCHED: usize = 64;
const MOST_NODES_TRIED: usize = 8;
/// A move that makes room for nobody must save a tenth of a GPU, on the scale of a placement's cost.
const WORTH_A_MOVE: i64 = 10_000;

/// The terms on which running jobs may be moved.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Moves {
    /// The time that a job loses by a move.
    pub cost: Millis,
    /// How many moves each arrival earns; `None` for no limit.
    pub per_arrival: Option<f64>,
}

/// A place that would do once some jobs had left it.
pub(super) struct Clearing {
    pub grant: Grant,
    pub displaced: Vec<JobId>,
}

fn all_but(gone: &BTreeSet<JobId>) -> impl Counts {
    |rank: Rank, presence| !(is_running(rank, presence) && gone.contains(&rank.job))
}

fn wastes_clearly_less(cluster: &mut Cluster, needs: &Needs, offer: &Offer, old: &Grant) -> bool {
    let slots: Vec<_> = cluster.pools()[old.node].gpus_of(old).map(|(slot, _)| slot).collect();
    let staying = cluster.placer.cost_of(needs, old.node, &slots);
    staying.is_some_and(|staying| offer.cost.value + WORTH_A_MOVE < staying.value)
}

impl Scheduler {
    pub(super) fn moves_left(&self) -> usize {
        match self.settings.moves {
            None => 0,
            Some(Moves { per_arrival: None, .. }) => usize::MAX,
            Some(Moves { per_arrival: Some(rate), .. }) => {
                ((rate * self.arrivals as f64) as usize).saturating_sub(self.moves_made)
            }
        }
    }

    /// Its needs, if it may be moved now, without a duration so that it keeps off all reservations. A job that will be
    /// gone before a move is over is left alone, and so is one that is still on its way.
    fn as_mover(&self, job: JobId, now: Millis) -> Option<Needs> {
        let (entry, cost) = (self.entries.get(&job)?, self.settings.moves?.cost);
        let until = self.cluster.placed_job(job)?.grant.until;
        let stays = entry.settled_at > now
            || until.is_some_and(|until| until <= now + cost)
            || self.cluster.parents.contains(&job);

        entry.needs.as_ref().filter(|_| !stays).map(|needs| Needs { duration: None, ..needs.clone() })
    }

    /// A move costs two jobs its time, and the room may come by itself any moment. As nobody knows when, waiting for
    /// as long as a move would cost is never much worse than the best choice.
    pub(super) fn is_worth_moves(&mut self, job: JobId, now: Millis) -> bool {
        let (Some(Moves { cost, .. }), Some(entry)) = (self.settings.moves, self.entries.get_mut(&job))
        else {
            return false;
        };
        let from = *entry.worth_moves_at.get_or_insert(now + cost + cost);
        self.settling.extend((from > now).then_some(from));
        from <= now
    }

    pub(super) fn affinity_of(&self, job: JobId) -> u64 {
        self.entries.get(&job).map_or(0, |entry| entry.affinity)
    }

    fn after_a_move(&self, until: Option<Millis>) -> Option<Millis> {
        until.map(|until| until + self.settings.move_cost())
    }

    /// Leaves a job alone for as long as a move takes.
    pub(super) fn unsettle(&mut self, job: JobId, now: Millis) {
        let settled_at = now + self.settings.move_cost();
        if let Some(entry) = self.entries.get_mut(&job).filter(|_| settled_at > now) {
            entry.settled_at = settled_at;
            self.settling.insert(settled_at);
        }
    }

    /// Puts a running job in the best place that it can find, and returns its old grant; `None` if it stays.
    fn relocate(&mut self, job: JobId, now: Millis) -> Option<Grant> {
        self.relocate_if(job, now, |_, _, _, _| true)
    }

    /// The same, but only if `pays` holds of its needs, the offer and its old grant, while it is in neither place.
    fn relocate_if(
        &mut self,
        job: JobId,
        now: Millis,
        pays: impl FnOnce(&mut Cluster, &Needs, &Offer, &Grant) -> bool,
    ) -> Option<Grant> {
        let needs = self.as_mover(job, now)?;
        let old = self.cluster.remove_job(job)?;
        let found = self.cluster.place(&needs, self.affinity_of(job), now);
        let elsewhere = found.filter(|(_, grant)| !grant.has_place_of(&old.grant));
        let (grant, left) =
            match elsewhere.filter(|(offer, _)| pays(&mut self.cluster, &needs, offer, &old.grant)) {
                Some((_, grant)) => {
                    (Grant { until: self.after_a_move(old.grant.until), ..grant }, Some(old.grant))
                }
                None => (old.grant, None),
            };
        self.cluster.add_job(old.rank, grant);
        left
    }

    fn record_move(&mut self, job: JobId, now: Millis, actions: &mut Vec<Action>) {
        self.unsettle(job, now);
        // What it has left may suit a job that has been tried.
        self.considered = None;
        if let Some(placed) = self.cluster.placed_job(job) {
            self.moves_made += 1;
            actions.push(Action::Move { job, grant: placed.grant.clone() });
        }
    }

    /// Moves jobs so that one with `needs` fits now, or else moves none. Returns the place that it made.
    pub(super) fn make_room(
        &mut self,
        rank: Rank,
        needs: &Needs,
        now: Millis,
        actions: &mut Vec<Action>,
    ) -> Option<(Offer, Grant)> {
        let most = self.moves_left().min(MOST_DISPLACED.max(needs.gpus as usize));
        if most == 0 {
            return None;
        }
        self.cluster.sync();
        if needs.mem.is_none() && self.cluster.placer.free_gpus() < f64::from(needs.gpus) - 1e-3 {
            return None;
        }
        let pools = self.cluster.pools();
        let could_hold = |node: &usize| {
            pools[*node].pick(needs, |rank, presence| !is_running(rank, presence), |_, _| ()).is_some()
        };
        let in_turn = (1..=pools.len()).map(|step| (self.last_searched + step) % pools.len());
        let nodes: Vec<_> = in_turn.filter(could_hold).take(MOST_NODES_SEARCHED).collect();
        self.last_searched = *nodes.last()?;
        let mut clearings: Vec<_> =
            nodes.into_iter().filter_map(|node| self.clearing(node, needs, most, now)).collect();
        clearings.sort_by_key(|clearing| clearing.displaced.len());
        let cleared =
            clearings.into_iter().take(MOST_NODES_TRIED).find(|clearing| self.clear(rank, clearing, now))?;
        cleared.displaced.iter().for_each(|job| self.record_move(*job, now, actions));
        let (offer, grant) = self.cluster.place(needs, self.affinity_of(rank.job), now)?;
        // It starts once the moves are over.
        Some((offer, Grant { until: self.after_a_move(grant.until), ..grant }))
    }

    fn has_somewhere_to_go(&mut self, job: JobId, now: Millis) -> bool {
        let Some(needs) = self.as_mover(job, now).filter(|needs| !self.homeless.contains(needs)) else {
            return false;
        };
        let found = self.cluster.placer.has_room_for(&needs);
        self.homeless.extend((!found).then_some(needs));
        found
    }

    /// The place on `node` that takes the fewest moves, if that is at most `most`.
    fn clearing(&mut self, node: usize, needs: &Needs, most: usize, now: Millis) -> Option<Clearing> {
        let size = |grant: &Grant| Reverse((grant.gpu_memory(), grant.cpus));
        let jobs = self.cluster.pools()[node].jobs.iter();
        let largest =
            jobs.map(|placed| (size(&placed.grant), placed.rank.job)).k_smallest(MOST_JOBS_SEARCHED);
        let movable: Vec<_> =
            largest.map(|(_, job)| job).filter(|job| self.has_somewhere_to_go(*job, now)).collect();
        // The largest is asked first whether it can stay, since it is the hardest to place.
        self.clearing_among(node, needs, &movable, most, |gpu| gpu.occupants.len())
    }

    /// The devices with the lowest `cost` that would do without `movable`, and the fewest of those that must go. They are
    /// asked in order whether they can stay.
    pub(super) fn clearing_among<Cost: Ord>(
        &self,
        node: usize,
        needs: &Needs,
        movable: &[JobId],
        most: usize,
        cost: impl Fn(&DeviceState) -> Cost,
    ) -> Option<Clearing> {
        let mut gone: BTreeSet<JobId> = movable.iter().copied().collect();
        gone.first()?;

        let pool = &self.cluster.pools()[node];
        let grant = pool.choose(needs, all_but(&gone), |gpu, _| cost(gpu))?;
        let fits = |gone: &BTreeSet<JobId>| {
            let has_room = |gpu: &DeviceState| {
                gpu.portion(needs).is_some_and(|portion| gpu.fits(portion, all_but(gone)))
            };
            pool.gpus_of(&grant).all(|(_, gpu)| has_room(gpu))
                && pool.host_lacks(&grant, all_but(gone)).is_none()
        };
        if !fits(&gone) {
            return None;
        }
        let mut displaced = Vec::new();
        for job in movable.iter().copied() {
            gone.remove(&job);
            if !fits(&gone) {
                gone.insert(job);
                displaced.push(job);
                if displaced.len() > most {
                    return None;
                }
            }
        }
        Some(Clearing { grant, displaced })
    }

    /// Moves all the jobs of a clearing, or none.
    fn clear(&mut self, rank: Rank, clearing: &Clearing, now: Millis) -> bool {
        self.cluster.keep_for(rank, &clearing.grant);
        let left: Vec<_> =
            clearing.displaced.iter().map_while(|job| Some((*job, self.relocate(*job, now)?))).collect();
        self.cluster.drop_reservation(clearing.grant.node, rank);
        let cleared = left.len() == clearing.displaced.len();
        for (job, grant) in left.into_iter().rev().filter(|_| !cleared) {
            if let Some(placed) = self.cluster.remove_job(job) {
                self.cluster.add_job(placed.rank, grant);
            }
        }
        cleared
    }

    /// Moves whichever jobs can be moved off the devices of a reservation, before later jobs take their places.
    pub(super) fn evacuate(&mut self, reserved: &Grant, now: Millis, actions: &mut Vec<Action>) {
        let pool = &self.cluster.pools()[reserved.node];
        let occupants = pool.gpus_of(reserved).flat_map(|(_, gpu)| gpu.counted(is_running));
        let mut jobs: Vec<_> =
            occupants.map(|occupant| (Reverse(occupant.share.width), occupant.rank.job)).collect();
        jobs.sort();
        jobs.dedup();
        for (_, job) in jobs {
            if self.moves_left() > 0 && self.relocate(job, now).is_some() {
                self.record_move(job, now, actions);
                // Each move starts the pass again, so for that to end, this job must now stay.
                self.entries
                    .entry(job)
                    .and_modify(|entry| entry.settled_at = entry.settled_at.max(now + Millis(1)));
            }
        }
    }

    /// Looks at the next `count` running jobs in turn, and moves those that would waste clearly less elsewhere.
    pub fn tidy(&mut self, count: usize, now: Millis) -> Vec<Action> {
        let mut actions = Vec::new();
        for _ in 0..count {
            if self.moves_left() <= MOST_DISPLACED || self.settings.placement != Policy::Default {
                break;
            }
            self.last_tidied = self.cluster.next_running(self.last_tidied);
            if let Some(job) = self.last_tidied
                && self.relocate_if(job, now, wastes_clearly_less).is_some()
            {
                self.record_move(job, now, &mut actions);
            }
        }
        actions
    }
}
