//! The default policy's measure: how much of a node's free GPU is likely to go unused, given the requests so far.
//!
//! Every term is in GPUs, and is read from tables that are built when it learns, so that a place is costed in a
//! few dozen operations. The weights were fitted by search, on recorded and made-up workloads;
//! `docs/benchmarks.md` has the method.

mod host;
mod remainder;
mod scarcity;

use self::host::HostWaste;
use self::remainder::Remainders;
use self::scarcity::Scarcity;
use super::room::{Room, Shape, Slot, Take};
use crate::request::{Model, Portion};
use crate::units::{Bytes, MilliCpus};

/// For the part of a shared device that no later share will fill.
const REMAINDER: f32 = 2.5;
/// For each free GPU of the node, so that among equals the fuller node is taken.
const TIGHTNESS: f32 = 0.0005;

/// What is worth keeping between the costings of one node.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Standing {
    pub waste: f32,
    /// Free GPU, less the remainders.
    usable: f32,
}

impl Standing {
    pub fn of(waste: f32) -> Self {
        Self { waste, ..Self::default() }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Waste {
    remainders: Remainders,
    host: HostWaste,
    scarcity: Scarcity,
}

/// One shape of request that wants GPUs.
struct GpuRequest<'a> {
    shape: &'a Shape,
    count: f32,
    /// The GPUs that one such request takes.
    size: f32,
}

impl Waste {
    pub fn learn(demand: &[(&Shape, f32)], rooms: &[Room], models: &[Model]) -> Self {
        let remainders = Remainders::learn(demand, rooms, models);
        let request = |&(shape, count)| GpuRequest { shape, count, size: remainders.size_of(shape) };
        let gpu_requests: Vec<_> = demand.iter().map(request).filter(|request| request.size > 0.0).collect();
        let host = HostWaste::learn(&gpu_requests, demand);
        let scarcity = Scarcity::learn(&gpu_requests, rooms, models, |slot| remainders.usable(slot));
        Self { remainders, host, scarcity }
    }

    pub fn standing(&self, room: &Room) -> Standing {
        let usable = room.slots.iter().map(|slot| self.remainders.usable(slot)).sum();

        Standing { waste: self.of_node(room, room.cpus, room.ram, usable, room.outline.whole), usable }
    }

    #[inline]
    fn of_node(&self, room: &Room, cpus: MilliCpus, ram: Bytes, usable: f32, whole: u32) -> f32 {
        self.host.waste(cpus, ram, usable) + self.scarcity.ungrouped(room, cpus, ram, whole)
    }

    /// What a device loses of its usable part, and the rise in waste that doesn't depend on its node.
    #[inline]
    fn take(&self, slot: &Slot, portion: Portion) -> (f32, f32) {
        let (before, after) =
            (self.remainders.of(slot), self.remainders.of_free(slot, slot.left_by(portion)));
        let lost = before.usable - after.usable;
        let opened =
            after.usable + after.wasted - if slot.whole { 0.0 } else { before.usable + before.wasted };
        let priced = self.scarcity.gap * opened + self.scarcity.price(slot) * lost.max(0.0);
        (lost, REMAINDER * (after.wasted - before.wasted) + priced)
    }

    pub fn price(&self, slot: &Slot) -> f32 {
        self.scarcity.price(slot)
    }

    pub fn device_rise(&self, slot: &Slot, portion: Portion) -> f32 {
        self.take(slot, portion).1
    }

    #[inline]
    pub fn rise(&self, room: &Room, shape: &Shape, taken: &[Take]) -> f32 {
        let (Standing { waste, mut usable }, mut whole) = (room.standing, room.outline.whole);
        let mut rise = -waste;
        for take in taken {
            let slot = &room.slots[take.slot];
            let (lost, dearer) = self.take(slot, take.portion);
            usable -= lost;
            whole -= u32::from(slot.whole);
            rise += dearer;
        }
        rise + self.of_node(room, room.cpus - shape.cpus, room.ram - shape.ram, usable, whole)
            + TIGHTNESS * usable
    }
}

/// A function sampled at `N` points from zero up. Past the last it stays level.
#[derive(Debug, Clone)]
struct Table<const N: usize> {
    values: Box<[f32; N]>,
    points_per_unit: f32,
}

impl<const N: usize> Default for Table<N> {
    fn default() -> Self {
        Self { values: Box::new([0.0; N]), points_per_unit: 0.0 }
    }
}

impl<const N: usize> Table<N> {
    fn new(step: f32, mut value: impl FnMut(f32) -> f32) -> Self {
        Self {
            values: Box::new(std::array::from_fn(|point| value(point as f32 * step))),
            points_per_unit: 1.0 / step,
        }
    }

    /// At each point, the sum of the weights whose amounts are beyond the next.
    fn tail_sums(step: f32, amounts_and_weights: impl Iterator<Item = (f32, f32)>) -> Self {
        let mut table = Self::new(step, |_| 0.0);
        for (amount, weight) in amounts_and_weights {
            if let Some(point) = ((amount / step) as usize).min(N - 1).checked_sub(1) {
                table.values[point] += weight;
            }
        }
        for point in (1..N).rev() {
            table.values[point - 1] += table.values[point];
        }
        table
    }

    fn below(&self, at: f32) -> f32 {
        self.values[((at * self.points_per_unit) as u32 as usize).min(N - 1)]
    }

    fn between(&self, at: f32) -> f32 {
        let at = (at * self.points_per_unit).min((N - 1) as f32);
        let point = (at as u32 as usize).min(N - 2);
        self.values[point] + (self.values[point + 1] - self.values[point]) * (at - point as f32)
    }
}
