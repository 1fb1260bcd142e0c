//! Nodes and requests, reduced to the numbers that a policy looks at.

use super::spread::{Load, scramble};
use super::waste::Standing;
use crate::request::{Model, Needs, Portion};
use crate::units::{Bytes, MilliCpus};

/// What is free on one node.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Room {
    pub(super) cpus: MilliCpus,
    pub(super) ram: Bytes,
    pub(super) slots: Vec<Slot>,
    pub(super) standing: Standing,
    pub(super) outline: Outline,
    /// Those of the first 64 slots that have no room, or are just like an earlier one.
    skipped: u64,
}

/// Enough of a room to turn most requests away without looking at its slots.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Outline {
    cpus: MilliCpus,
    ram: Bytes,
    most_free: Bytes,
    pub whole: u32,
    models: u32,
}

impl Outline {
    pub fn may_suit(&self, shape: &Shape) -> bool {
        self.models & shape.models != 0
    }

    pub fn may_fit(&self, shape: &Shape) -> bool {
        let has_gpus =
            (self.whole as usize >= shape.gpus) | (self.most_free >= shape.mem.unwrap_or(Bytes(u64::MAX)));
        // Without short cuts, since the outcome is hard to predict.
        (shape.cpus <= self.cpus)
            & (shape.ram <= self.ram)
            & has_gpus
            & ((shape.gpus == 0) | self.may_suit(shape))
    }
}

/// Models that share a bit only make [`Outline::may_fit`] less sharp.
fn model_bit(model: usize) -> u32 {
    1 << (model % 32)
}

/// What is free on one device.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Slot {
    /// As [`Placer::model_of`](super::Placer::model_of) numbers it.
    pub model: u16,
    /// A job could have it whole.
    pub whole: bool,
    /// What shares could have between them; `None` if it takes none.
    pub free: Option<Bytes>,
    /// Lower is better for a whole job, whatever the policy.
    pub drawback: u32,
    /// Its memory is measured to be nearly full.
    pub pressed: bool,
    pub load: Load,
}

/// A request, resolved against the models that the cluster has.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Shape {
    pub gpus: usize,
    pub mem: Option<Bytes>,
    pub cpus: MilliCpus,
    pub ram: Bytes,
    /// It books memory alone, and so slows whatever shares its GPU.
    pub contends: bool,
    /// What it would take of a device of each model.
    pub portions: Vec<Option<Portion>>,
    models: u32,
}

impl Shape {
    pub fn new(needs: &Needs, models: &[Model]) -> Self {
        let portions: Vec<_> = models.iter().map(|model| needs.portion_of_model(model)).collect();
        let suited = (0..models.len()).filter(|model| portions[*model].is_some());
        Self {
            gpus: needs.gpus as usize,
            mem: needs.mem,
            cpus: needs.cpus,
            ram: needs.ram,
            contends: needs.contends(),
            models: suited.fold(0, |bits, model| bits | model_bit(model)),
            portions,
        }
    }

    pub fn portion(&self, slot: &Slot) -> Option<Portion> {
        *self.portions.get(usize::from(slot.model))?
    }

    /// What it would take of `slot`, if there is room for that.
    pub fn fit(&self, slot: &Slot) -> Option<Portion> {
        self.portion(slot).filter(|portion| match portion {
            Portion::Whole => slot.whole,
            Portion::Share(bytes) => slot.free >= Some(*bytes),
        })
    }
}

impl Slot {
    /// How much of the device is free, from 0 to 1.
    pub(super) fn part(&self) -> f32 {
        if self.whole { 1.0 } else { 1.0 - self.load.memory }
    }

    /// How much of the device `portion` is.
    pub(super) fn part_taken(&self, portion: Portion) -> f32 {
        match (portion, self.free) {
            (Portion::Share(bytes), Some(free)) => self.part() * bytes.0 as f32 / free.0.max(1) as f32,
            _ => self.part(),
        }
    }

    pub(super) fn left_by(&self, portion: Portion) -> Bytes {
        match portion {
            Portion::Whole => Bytes::ZERO,
            Portion::Share(bytes) => self.free.unwrap_or_default() - bytes,
        }
    }

    pub fn closed(self) -> Self {
        Self { whole: false, free: None, load: Load { jobs: 0, memory: 1.0, ..self.load }, ..self }
    }
}

impl Room {
    pub fn new(cpus: MilliCpus, ram: Bytes, slots: Vec<Slot>) -> Self {
        let (mut outline, mut skipped) = (Outline { cpus, ram, ..Outline::default() }, 0);
        for (at, slot) in slots.iter().enumerate() {
            outline.whole += u32::from(slot.whole);
            outline.most_free = outline.most_free.max(slot.free.unwrap_or_default());
            outline.models |= model_bit(slot.model.into());
            if at < 64 && ((!slot.whole && slot.free.is_none()) || slots[..at].contains(slot)) {
                skipped |= 1 << at;
            }
        }
        Self { cpus, ram, slots, standing: Standing::default(), outline, skipped }
    }

    pub(super) fn fingerprint(&self) -> u64 {
        let pair = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        let slot = |Slot { model, whole, free, drawback, pressed, load }: &Slot| {
            let identity = scramble(pair(
                u32::from(*model) << 2 | u32::from(*pressed) << 1 | u32::from(*whole),
                *drawback,
            )) ^ free.map_or(u64::MAX, |free| free.0);
            let load = scramble(pair(load.jobs, load.performance.to_bits()))
                ^ pair(load.compute.to_bits(), load.memory.to_bits());
            scramble(identity).wrapping_add(load)
        };
        self.slots
            .iter()
            .map(slot)
            .chain([self.cpus.0, self.ram.0])
            .fold(0, |print, word| scramble(print ^ word))
    }

    pub(super) fn free_gpus(&self) -> f32 {
        self.slots.iter().map(Slot::part).sum()
    }

    /// The fitting slot with the least key. Of slots that are alike only the first is tried, and where there is no
    /// choice no key is worked out.
    #[inline]
    pub(super) fn best_slot<Key: Ord>(&self, shape: &Shape, key: impl Fn(&Take) -> Key) -> Option<Take> {
        if self.slots.len() > 64 {
            return self.fitting(shape).min_by_key(key);
        }
        let (mut left, mut best, mut least) = (!self.skipped, None, None);
        while let Some(found) = self.slots.get(left.trailing_zeros() as usize) {
            let slot = left.trailing_zeros() as usize;
            left &= left - 1;
            let Some(take) = shape.fit(found).map(|portion| Take { slot, portion }) else { continue };
            let so_far = best.get_or_insert(take);
            if *so_far != take {
                let new = key(&take);
                if new < *least.get_or_insert_with(|| key(so_far)) {
                    best = Some(take);
                    least = Some(new);
                }
            }
        }
        best
    }

    pub(super) fn fitting<'a>(&'a self, shape: &'a Shape) -> impl Iterator<Item = Take> + 'a {
        self.slots
            .iter()
            .enumerate()
            .filter_map(|(slot, found)| Some(Take { slot, portion: shape.fit(found)? }))
    }
}

/// One of a room's slots, and what a job would take of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Take {
    pub slot: usize,
    pub portion: Portion,
}
