//! Room for waiting jobs, on a cluster where another engine starts the evicted jobs again.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::clearing::Displaceable;
use super::room::Search;
use crate::job::JobId;
use crate::request::Needs;
use crate::scheduler::queue::Rank;
use crate::scheduler::{Fleet, FleetJob, Grant, Scheduler, Waiter};
use crate::units::Millis;

/// Each eviction is a request that may be refused, so a plan with more would rarely be completed.
const MOST_EVICTED: usize = 32;
/// No [`FleetJob`] has an id this high.
const FIRST_NEWCOMER: u64 = 1 << 63;

/// Whether a job on a node can give way.
#[derive(Debug, Clone)]
pub enum Mobility {
    Fixed,
    /// It is on its way out, so its room comes free by itself.
    Ending,
    /// It isn't evicted, but its end is worth waiting for.
    Awaited,
    /// It gives way to a higher priority, and to an equal one if it has room elsewhere.
    Evictable {
        priority: i32,
        needs: Needs,
    },
}

/// Jobs that get their places together or not at all.
pub struct Newcomers<'a> {
    pub needs: &'a [Needs],
    pub priority: i32,
    /// No two may be on one node.
    pub keep_apart: bool,
}

#[derive(Debug, Clone, Copy)]
pub enum Who {
    /// By its position among them.
    Newcomer(usize),
    Running(FleetJob),
}

#[derive(Debug, Clone)]
pub struct Place {
    pub grant: Grant,
    pub evicted: Vec<FleetJob>,
    /// Nothing is in its way, not even a job that is left to end.
    pub is_free: bool,
}

fn displaceable(job: JobId, mobility: Mobility, for_priority: i32) -> Option<Displaceable> {
    // What an eviction loses isn't known, so all cost the same.
    let cost = Millis::seconds(1);
    match mobility {
        Mobility::Ending => Some(Displaceable::dispensable(job, i32::MIN, Millis::ZERO)),
        Mobility::Awaited => Some(Displaceable::dispensable(job, i32::MAX, cost)),
        Mobility::Evictable { priority, needs } if priority <= for_priority => Some(Displaceable {
            job,
            priority,
            cost,
            needs,
            can_be_suspended: priority < for_priority,
            suspended_ram: None,
        }),
        Mobility::Evictable { .. } | Mobility::Fixed => None,
    }
}

/// A place for each newcomer, in their order. `may_use` says whether a job may be on a node.
pub fn find_room(
    fleet: &mut Fleet,
    newcomers: &Newcomers,
    mobility: impl Fn(FleetJob) -> Mobility,
    may_use: impl Fn(Who, usize) -> bool,
) -> Option<Vec<Place>> {
    let mut trial = fleet.trial()?;
    let mut largest_first: Vec<_> = newcomers.needs.iter().enumerate().collect();
    largest_first.sort_by_key(|(_, needs)| Reverse((needs.gpus, needs.mem.is_none(), needs.mem)));
    let mut places = vec![None; newcomers.needs.len()];
    let mut avoided = BTreeSet::new();
    let mut moved = BTreeSet::new();
    for (id, (position, needs)) in (FIRST_NEWCOMER..).map(JobId).zip(largest_first) {
        let rank = Rank::new(0, id);
        let search = Search {
            waiter: &Waiter { rank, needs: needs.clone(), affinity: 0 },
            displaceable: &|job, _: &Scheduler| {
                displaceable(job, mobility(FleetJob::of(job)), newcomers.priority)
                    .filter(|_| !moved.contains(&job))
            },
            may_use: &|job, node| match job == id {
                true => !avoided.contains(&node) && may_use(Who::Newcomer(position), node),
                false => may_use(Who::Running(FleetJob::of(job)), node),
            },
            most_displaced: MOST_EVICTED,
            may_suspend: true,
            now: Millis::ZERO,
        };
        let room = search.find(&mut trial)?;
        let leaving = room.displaced.iter().map(|(job, _)| FleetJob::of(*job));
        let evicted = leaving.filter(|job| matches!(mobility(*job), Mobility::Evictable { .. })).collect();
        let is_free = room.displaced.is_empty();
        for (job, target) in room.displaced {
            moved.insert(job);
            match target {
                Some(target) => trial.regrant(job, target),
                None => trial.remove(job),
            }
        }
        trial.keep_room(rank, &room.grant);
        avoided.extend(newcomers.keep_apart.then_some(room.grant.node));
        places[position] = Some(Place { grant: room.grant, evicted, is_free });
    }
    places.into_iter().collect()
}
