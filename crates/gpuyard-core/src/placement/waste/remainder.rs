//! How much of a shared device will be left when later shares have filled what they can.

use std::collections::BTreeMap;

use crate::placement::room::{Room, Shape, Slot};
use crate::request::Model;
use crate::units::Bytes;

/// The largest device is measured in this many steps.
const STEPS: usize = 1000;
/// A size that makes up a fraction F of the shares turns up for a given gap with chance 1 − exp(−CHOICE × F).
const CHOICE: f32 = 19.0;
const MOST_SIZES: usize = 32;

/// A device's free part, in GPUs.
#[derive(Debug, Clone, Copy, Default)]
pub struct Gap {
    pub usable: f32,
    pub wasted: f32,
}

#[derive(Debug, Clone, Default)]
pub struct Remainders {
    /// By the steps that are free.
    gaps: Vec<Gap>,
    steps_per_byte: f64,
    /// The mean device counts as one GPU.
    gpus_per_byte: f64,
    /// By model, what turns a gap into a fraction of its own device.
    scales: Vec<f32>,
}

impl Remainders {
    pub fn learn(demand: &[(&Shape, f32)], rooms: &[Room], models: &[Model]) -> Self {
        let capacities = rooms
            .iter()
            .flat_map(|room| &room.slots)
            .filter_map(|slot| models[usize::from(slot.model)].capacity);
        let (mut largest, mut total, mut devices) = (1.0f64, 1.0, 0.0f64);
        for capacity in capacities.map(|capacity| capacity.0 as f64) {
            largest = largest.max(capacity);
            total += capacity;
            devices += 1.0;
        }
        let (steps_per_byte, gpus_per_byte) = (STEPS as f64 / largest, devices.max(1.0) / total);

        let mut counts = BTreeMap::new();
        for (shape, count) in demand.iter().filter(|(shape, _)| shape.gpus > 0) {
            let steps = shape.mem.map(|mem| (mem.0 as f64 * steps_per_byte - 1e-6).ceil().max(1.0) as usize);
            if let Some(steps) = steps.filter(|steps| *steps < STEPS) {
                *counts.entry(steps).or_insert(0.0) += count * shape.gpus as f32;
            }
        }
        let mut sizes: Vec<(usize, f32)> = counts.into_iter().collect();
        sizes.sort_by(|one, other| other.1.total_cmp(&one.1));
        sizes.truncate(MOST_SIZES);
        let shares: f32 = sizes.iter().map(|(_, count)| count).sum();
        for (_, count) in &mut sizes {
            *count = 1.0 - (-CHOICE * *count / shares).exp();
        }

        let mut gaps = vec![Gap::default(); STEPS + 1];
        let mut fillers = Vec::new();
        for free in 1..=STEPS {
            // The gap gets the best filler that turns up, and what that leaves is filled in its turn.
            fillers.clear();
            fillers.extend(
                sizes
                    .iter()
                    .filter_map(|(size, chance)| Some((gaps[free.checked_sub(*size)?].wasted, *chance))),
            );
            fillers.sort_unstable_by_key(|(wasted, _)| wasted.to_bits());
            let (mut unfilled, mut wasted) = (1.0, 0.0);
            for (left, chance) in &fillers {
                wasted += unfilled * chance * left;
                unfilled *= 1.0 - chance;
            }
            let size = (free as f64 / steps_per_byte * gpus_per_byte) as f32;
            let wasted = wasted + unfilled * size;
            gaps[free] = Gap { usable: size - wasted, wasted };
        }
        let scale = |model: &Model| {
            model.capacity.map_or(0.0, |bytes| (1.0 / (bytes.0.max(1) as f64 * gpus_per_byte)) as f32)
        };
        Self { gaps, steps_per_byte, gpus_per_byte, scales: models.iter().map(scale).collect() }
    }

    pub fn size_of(&self, shape: &Shape) -> f32 {
        shape.gpus as f32 * shape.mem.map_or(1.0, |mem| (mem.0 as f64 * self.gpus_per_byte).min(1.0) as f32)
    }

    pub fn of_free(&self, slot: &Slot, free: Bytes) -> Gap {
        let steps = (free.0 as i64 as f64 * self.steps_per_byte + 1e-6) as u32 as usize;
        let gap = self.gaps.get(steps.min(STEPS)).copied().unwrap_or_default();
        let scale = self.scales.get(usize::from(slot.model)).copied().unwrap_or(0.0);
        Gap { usable: gap.usable * scale, wasted: gap.wasted * scale }
    }

    pub fn of(&self, slot: &Slot) -> Gap {
        if slot.whole {
            Gap { usable: 1.0, wasted: 0.0 }
        } else {
            self.of_free(slot, slot.free.unwrap_or_default())
        }
    }

    pub fn usable(&self, slot: &Slot) -> f32 {
        self.of(slot).usable
    }
}
