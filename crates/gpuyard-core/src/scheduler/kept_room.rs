//! Keeping room for a job that doesn't fit, so that later jobs can't starve it.

use std::collections::BTreeSet;

use super::Grant;
use super::cluster::Cluster;
use super::device::{Counts, DeviceState, Occupant, Presence, everyone};
use super::pool::Pool;
use super::queue::Rank;
use crate::request::{Needs, Portion};
use crate::units::Millis;

/// The occupants that may still be there at `moment`.
fn present_at(moment: Millis) -> impl Counts {
    move |_, presence| !matches!(presence, Presence::Running { until: Some(until) } if until <= moment)
}

/// The first of the occupants' deadlines at which `fits` holds. Zero stands for now.
fn earliest<'a, Share: 'a>(
    occupants: impl IntoIterator<Item = &'a Occupant<Share>>,
    fits: impl Fn(Millis) -> bool,
) -> Option<Millis> {
    let deadline = |occupant: &Occupant<Share>| match occupant.presence {
        Presence::Running { until } => until,
        Presence::Kept { .. } => None,
    };
    if fits(Millis::ZERO) {
        return Some(Millis::ZERO);
    }
    let moments: BTreeSet<_> = occupants.into_iter().filter_map(deadline).collect();
    moments.into_iter().find(|moment| fits(*moment))
}

/// Lower is nearer to having room. Since later jobs are kept out of kept room, its distance can only fall, and
/// the choice can't go round in circles.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Distance {
    /// [`NEVER`] if nobody knows.
    free_at: Millis,
    missing: u64,
}

const NEVER: Millis = Millis(u64::MAX);

impl Distance {
    fn and(self, other: Self) -> Self {
        Self { free_at: self.free_at.max(other.free_at), missing: self.missing.saturating_add(other.missing) }
    }
}

impl DeviceState {
    fn free_at(&self, portion: Portion) -> Option<Millis> {
        earliest(&self.occupants, |moment| self.fits(portion, present_at(moment)))
    }

    fn distance(&self, portion: Portion) -> Distance {
        let missing = match portion {
            Portion::Whole => self.occupants.len() as u64,
            Portion::Share(bytes) => (bytes - self.room(everyone)).0,
        };
        Distance { free_at: self.free_at(portion).unwrap_or(NEVER), missing }
    }
}

impl Pool {
    fn devices_free_at(&self, needs: &Needs, grant: &Grant) -> Option<Millis> {
        self.gpus_of(grant)
            .try_fold(Millis::ZERO, |latest, (_, gpu)| Some(latest.max(gpu.free_at(gpu.portion(needs)?)?)))
    }
}

impl Cluster {
    /// Whether a job can't start until one that has submitted others ends, which may need those others to pass it.
    pub fn waits_for_a_parent(&self, needs: &Needs) -> bool {
        let parent = |other: Rank, _| self.parents.contains(&other.job);
        let has_room = |pool: &Pool| {
            pool.choose(needs, parent, |_, _| ())
                .is_some_and(|grant| pool.host_lacks(&grant, parent).is_none())
        };
        !self.parents.is_empty() && !self.pools().iter().any(has_room)
    }

    /// Keeps room for a job that can't start, unless it is kept out by something whose end is unknown and that
    /// had a right to be there: an earlier job without a time limit, another user, an outside process. Those may
    /// stay for days, and idling GPUs beside them would help nobody.
    pub fn keep_room(&mut self, rank: Rank, needs: &Needs) {
        let parents = &self.parents;
        let lasting = move |other: Rank, presence| match presence {
            Presence::Running { until } => (other < rank && until.is_none()) || parents.contains(&other.job),
            Presence::Kept { .. } => true,
        };
        let mut nearest: Option<((Distance, usize), Grant)> = None;
        for pool in self.pools() {
            let Some(taken) = pool.pick(needs, lasting, DeviceState::distance) else {
                continue;
            };
            let distances = taken.iter().map(|take| pool.gpus[take.slot].distance(take.portion));
            let distance = (distances.fold(Distance::default(), Distance::and), pool.on_host.len());
            if nearest.as_ref().is_none_or(|(least, _)| distance < *least) {
                let grant = pool.grant(needs, &taken);
                if pool.host_lacks(&grant, lasting).is_none() {
                    nearest = Some((distance, grant));
                }
            }
        }
        let Some((_, grant)) = nearest else { return };
        let pool = self.keeping_room(&grant);
        match pool.devices_free_at(needs, &grant) {
            Some(devices_at) => {
                let host_at =
                    earliest(&pool.on_host, |moment| pool.host_lacks(&grant, present_at(moment)).is_none());
                pool.occupy(
                    rank,
                    Presence::Kept { from: host_at.map(|host_at| host_at.max(devices_at)) },
                    &grant,
                );
            }
            // Nobody knows how long its GPUs will take, so the CPUs stay at work until then.
            None => pool.occupy_devices(rank, Presence::Kept { from: None }, &grant),
        }
    }
}
