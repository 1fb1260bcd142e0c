//! Which GPUs a reservation gets.

use std::collections::BTreeSet;

use itertools::Itertools;

use crate::inventory::{Device, DeviceKey};
use crate::reservation::Reservation;

/// What could keep a GPU from being free for a reservation. Lower is better.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hindrance {
    /// Only jobs of those whom it is for will be there.
    OwnJobs,
    None,
    MovableJob,
    OutsideUse,
    ImmovableJob,
    Closed,
}

/// A GPU that no other reservation has in the period.
pub struct Candidate<'a> {
    pub device: &'a Device,
    pub key: &'a DeviceKey,
    pub hindrance: Hindrance,
}

/// The least hindered GPUs, all of one model if that costs nothing. `None` if there are too few.
pub fn choose(candidates: &[Candidate], count: usize) -> Option<BTreeSet<DeviceKey>> {
    let best_of = |model: Option<&Device>| {
        let alike = candidates.iter().filter(|gpu| model.is_none_or(|model| model.is_twin_of(gpu.device)));
        let best = alike.sorted_by_key(|gpu| gpu.hindrance).take(count).collect_vec();
        (best.len() == count).then_some(best)
    };
    let choices = candidates.iter().map(|gpu| Some(gpu.device)).chain([None]).filter_map(best_of);
    let best = choices.min_by_key(|gpus| gpus.iter().rev().map(|gpu| gpu.hindrance).collect_vec())?;
    Some(best.into_iter().map(|gpu| gpu.key.clone()).collect())
}

/// Exchanges a GPU that can't be cleared for one of the same model that can. Returns whether it did.
pub fn improve(reservation: &mut Reservation, candidates: &[Candidate]) -> bool {
    let (own, others): (Vec<_>, Vec<_>) =
        candidates.iter().partition(|gpu| reservation.gpus.contains(gpu.key));
    for old in own.iter().filter(|gpu| gpu.hindrance > Hindrance::MovableJob) {
        let twins = others.iter().filter(|gpu| gpu.device.is_twin_of(old.device));
        if let Some(new) =
            twins.min_by_key(|gpu| gpu.hindrance).filter(|gpu| gpu.hindrance <= Hindrance::MovableJob)
        {
            reservation.gpus.remove(old.key);
            reservation.gpus.insert(new.key.clone());
            return true;
        }
    }
    false
}
