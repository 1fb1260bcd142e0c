//! Whom to evict for a waiting job, on a cluster where another engine starts the evicted jobs again.

use super::clearing::Displaceable;
use super::room::Search;
use crate::job::JobId;
use crate::request::Needs;
use crate::scheduler::queue::Rank;
use crate::scheduler::{Fleet, FleetJob, Grant, Scheduler, Waiter};
use crate::units::Millis;

/// Each eviction is a request that may be refused, so a plan with more would rarely be completed.
const MOST_EVICTED: usize = 32;
/// No [`FleetJob`] has this id.
const NEWCOMER: JobId = JobId(u64::MAX);

/// Whether a job on a node can give way.
#[derive(Debug, Clone)]
pub enum Mobility {
    Fixed,
    /// It is on its way out, so its room comes free by itself.
    Ending,
    Evictable {
        priority: i32,
        needs: Needs,
    },
}

/// A place that would be free once these had left, each of which has room on some node.
#[derive(Debug, Clone)]
pub struct Evictions {
    pub grant: Grant,
    pub evicted: Vec<FleetJob>,
}

/// Plans evictions for a newcomer with `needs` and `priority`. It is `None` if the newcomer fits as things are or are
/// about to be, or if no evictions would do.
///
/// `may_use` says whether a job, or with `None` the newcomer, may be on a node.
pub fn plan_evictions(
    fleet: &mut Fleet,
    needs: &Needs,
    priority: i32,
    mobility: impl Fn(FleetJob) -> Mobility,
    may_use: impl Fn(Option<FleetJob>, usize) -> bool,
) -> Option<Evictions> {
    let displaceable = |job, _: &Scheduler| match mobility(FleetJob::of(job)) {
        Mobility::Ending => Some(Displaceable::dispensable(job, i32::MIN, Millis::ZERO)),
        // An eviction loses work, so it is never made for a less important job. What it loses isn't known, so all cost
        // the same.
        Mobility::Evictable { priority: own, needs } if own <= priority => Some(Displaceable {
            job,
            priority: own,
            cost: Millis::seconds(1),
            needs,
            can_be_suspended: false,
            suspended_ram: None,
        }),
        Mobility::Evictable { .. } | Mobility::Fixed => None,
    };
    let search = Search {
        waiter: &Waiter { rank: Rank::new(0, NEWCOMER), needs: needs.clone(), affinity: 0 },
        displaceable: &displaceable,
        may_use: &|job, node| may_use((job != NEWCOMER).then(|| FleetJob::of(job)), node),
        most_displaced: MOST_EVICTED,
        may_suspend: true,
        now: Millis::ZERO,
    };
    let room = search.find(&mut fleet.trial()?)?;
    let moved = room.displaced.into_iter().filter(|(_, target)| target.is_some());
    let evicted: Vec<_> = moved.map(|(job, _)| FleetJob::of(job)).collect();
    (!evicted.is_empty()).then_some(Evictions { grant: room.grant, evicted })
}
