//! Fragmentation gradient descent, as its paper's experiments ran it: over the commonest 95% of requests, blind to
//! RAM, and with scores rounded to Kubernetes' scale of 100. The rounding changes the results.

use std::collections::BTreeMap;

use super::room::{Room, Shape, Take};
use crate::request::Portion;
use crate::units::MilliCpus;

const TYPICAL: f32 = 0.95;
const MOST_TYPICAL: usize = 256;

#[derive(Debug, Clone, Default)]
pub struct Fgd {
    /// Requests that differ only in their CPUs, each with its frequency.
    groups: Vec<(Shape, Vec<(MilliCpus, f32)>)>,
}

impl Fgd {
    pub fn learn(demand: &[(&Shape, f32)]) -> Self {
        let mut merged = BTreeMap::new();
        for (shape, weight) in demand {
            merged.entry((shape.gpus, &shape.portions, shape.cpus)).or_insert((*shape, 0.0)).1 += weight;
        }
        let mut common: Vec<(&Shape, f32)> = merged.into_values().collect();
        common.sort_by(|one, other| other.1.total_cmp(&one.1));
        let enough = TYPICAL * demand.iter().map(|(_, weight)| weight).sum::<f32>();
        let mut total = 0.0;
        common.truncate(MOST_TYPICAL);
        common.retain(|(_, weight)| {
            let wanted = total < enough;
            total += if wanted { *weight } else { 0.0 };
            wanted
        });
        let mut groups = BTreeMap::new();
        for (shape, weight) in common.into_iter().filter(|(shape, _)| shape.gpus > 0) {
            let group = groups.entry((shape.gpus, &shape.portions)).or_insert((shape.clone(), Vec::new()));
            group.1.push((shape.cpus, weight / total));
        }
        Self { groups: groups.into_values().collect() }
    }

    /// The free GPU that a request drawn at random could not use, once `taken` and `cpus` are gone.
    pub fn fragmentation(&self, room: &Room, taken: &[Take], cpus: MilliCpus) -> f32 {
        let mut slots = room.slots.clone();
        for take in taken {
            let slot = &mut slots[take.slot];
            slot.load.memory = 1.0 - (slot.part() - slot.part_taken(take.portion));
            slot.free = (take.portion != Portion::Whole).then(|| slot.left_by(take.portion));
            slot.whole = false;
        }
        let cpus = room.cpus - cpus;
        let usable = |(shape, frequencies): &(Shape, Vec<(MilliCpus, f32)>)| {
            let fitting = slots.iter().filter(|slot| shape.fit(slot).is_some());
            let (count, free) = fitting.fold((0, 0.0), |(count, free), slot| (count + 1, free + slot.part()));
            let fed = frequencies.iter().filter(|(needed, _)| count >= shape.gpus && *needed <= cpus);
            free * fed.map(|(_, frequency)| frequency).sum::<f32>()
        };
        slots.iter().map(|slot| slot.part()).sum::<f32>() - self.groups.iter().map(usable).sum::<f32>()
    }

    /// Lower is better.
    pub fn cost(&self, room: &Room, shape: &Shape, taken: &[Take]) -> i64 {
        let rise = self.fragmentation(room, taken, shape.cpus) - room.standing.waste;
        // The margin keeps a rise of exactly nothing from being rounded either way by chance.
        -((100.0 / (1.0 + rise.exp()) + 1e-3) as i64)
    }
}
