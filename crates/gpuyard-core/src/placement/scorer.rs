//! Applying a policy to one node: which devices a job would get there, and at what cost.

use super::fgd::Fgd;
use super::policy::Policy;
use super::room::{Room, Shape, Take};
use super::spread::{self, COMPUTE_WEIGHT};
use super::waste::{Standing, Waste};
use super::wiring::{Connection, Wiring};
use crate::request::{Model, Portion};

/// Jobs that contend for compute are spread evenly until this much of a node's GPU memory is taken.
const SPREAD_UNTIL: f32 = 0.5;
/// Worse than any number of neighbours.
const PRESSED: u32 = 1 << 17;
const UNITS_PER_GPU: f32 = 1e5;

/// Lower is better, field by field.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost {
    pub connection: Option<Connection>,
    /// What comes before the policy: a whole device's drawbacks, or the jobs that a share would contend with.
    drawback: u32,
    /// The policy's own measure.
    pub value: i64,
}

impl Cost {
    /// The default policy's measure, in GPUs wasted.
    pub fn gpus(self) -> f64 {
        self.value as f64 / f64::from(UNITS_PER_GPU)
    }

    /// A number below 2⁷⁶ that orders costs as they order themselves, short of absurd values.
    pub(super) fn packed(self) -> u128 {
        const HALF: i64 = 1 << 47;
        let connection = self.connection.map_or(0, |connection| connection as u128 + 1);
        let value = (self.value.clamp(-HALF, HALF - 1) + HALF) as u128;
        connection << 73 | u128::from(self.drawback.min((1 << 25) - 1)) << 48 | value
    }
}

/// Where a job is being tried.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub node: usize,
    pub room: &'a Room,
    pub wiring: &'a Wiring,
    pub affinity: u64,
}

#[derive(Debug, Clone, Default)]
pub struct NodeScorer {
    pub policy: Policy,
    waste: Waste,
    fgd: Fgd,
    /// The most CPUs and GPUs that any node has had free, by which best fit weighs the two.
    largest: (f32, f32),
    /// The position whose turn is next, under round robin.
    pub turn: u32,
}

/// A device's place in the whole cluster.
pub fn position(node: usize, slot: usize) -> u32 {
    (node as u32) << 12 | slot as u32
}

fn fixed(gpus: f32) -> i64 {
    (gpus * UNITS_PER_GPU) as i64
}

impl NodeScorer {
    pub fn learns(&self) -> bool {
        matches!(self.policy, Policy::Default | Policy::Fgd)
    }

    pub fn learn(&mut self, demand: &[(&Shape, f32)], rooms: &[Room], models: &[Model]) {
        match self.policy {
            Policy::Default => self.waste = Waste::learn(demand, rooms, models),
            Policy::Fgd => self.fgd = Fgd::learn(demand),
            _ => {}
        }
    }

    /// Returns whether costs that were worked out earlier are now wrong.
    pub fn note_size(&mut self, room: &Room) -> bool {
        let largest = (self.largest.0.max(room.cpus.0 as f32), self.largest.1.max(room.free_gpus()));
        std::mem::replace(&mut self.largest, largest) != largest
    }

    pub fn most_gpus(&self) -> f64 {
        self.largest.1.into()
    }

    pub fn update_standing(&self, room: &mut Room) {
        room.standing = match self.policy {
            Policy::Default => self.waste.standing(room),
            Policy::Fgd => Standing::of(self.fgd.fragmentation(room, &[], Default::default())),
            _ => Standing::default(),
        };
    }

    /// Whether a node's cost holds until the node changes.
    pub fn is_steady(&self) -> bool {
        !matches!(self.policy, Policy::RoundRobin | Policy::Affinity)
    }

    /// Whether `shape` is kept apart from other jobs on this node, as opposed to just preferring an idle device.
    pub fn spreads(&self, room: &Room, shape: &Shape) -> bool {
        let open = room.slots.iter().filter(|slot| slot.load.jobs > 0 || slot.part() > 0.0).count();
        self.policy == Policy::Default
            && shape.contends
            && room.free_gpus() > (1.0 - SPREAD_UNTIL) * open as f32
    }

    /// The cost of the best place on a node. The devices are left in `taken`.
    pub fn choose(&self, site: Site, shape: &Shape, taken: &mut Vec<Take>) -> Option<Cost> {
        if !site.room.outline.may_fit(shape) {
            return None;
        }
        taken.clear();
        let spreads = shape.contends && self.spreads(site.room, shape);
        let key = |take: &Take| self.key(site, shape, *take, spreads);
        match shape.gpus {
            0 => {}
            size if site.wiring.is_known() => best_wired(site, shape, size, key, taken)?,
            1 if self.is_steady() => taken.push(site.room.best_slot(shape, key)?),
            size => {
                taken.extend(site.room.fitting(shape));
                taken.get(size - 1)?;
                taken.sort_by_key(key);
                taken.truncate(size);
                taken.sort_by_key(|take| take.slot);
            }
        }
        Some(self.cost(site, shape, taken))
    }

    #[inline]
    pub fn cost(&self, site: Site, shape: &Shape, taken: &[Take]) -> Cost {
        let spreads = shape.contends && self.spreads(site.room, shape);
        let connection = match taken {
            [] | [_] => None,
            _ if site.wiring.is_known() => {
                site.wiring.quality(&taken.iter().map(|take| take.slot).collect::<Vec<_>>()).0
            }
            _ => Some(Connection::Unknown),
        };
        let drawback = taken.iter().map(|take| self.drawback(site.room, shape, *take, spreads)).sum();
        Cost { connection, drawback, value: self.value(site, shape, taken) }
    }

    fn drawback(&self, room: &Room, shape: &Shape, take: Take, spreads: bool) -> u32 {
        let slot = &room.slots[take.slot];
        match take.portion {
            Portion::Whole => slot.drawback,
            Portion::Share(_) if slot.pressed => PRESSED + slot.load.jobs,
            // Jobs that leave their GPU idle, as those that wait for data do, are the better neighbours.
            Portion::Share(_) if spreads => slot.load.jobs * (1 + ((slot.load.compute * 4.0) as u32).min(3)),
            Portion::Share(_) => {
                u32::from(shape.contends && self.policy == Policy::Default && slot.load.jobs > 0)
            }
        }
    }

    /// Orders the devices of one node.
    fn key(&self, site: Site, shape: &Shape, take: Take, spreads: bool) -> Key {
        let slot = &site.room.slots[take.slot];
        // Empty GPUs differ by a few megabytes, which should not decide.
        let left = (slot.left_by(take.portion).0 >> 24) as i64;
        let value = match self.policy {
            // Of idle GPUs, the least sought after, and then the smallest.
            Policy::Default if shape.contends && slot.load.jobs == 0 => {
                (fixed(self.waste.price(slot)) >> 12 << 12) + (left >> 6)
            }
            Policy::Default => fixed(self.waste.device_rise(slot, take.portion)),
            Policy::BestFit => left,
            _ => self.value(site, shape, &[take]),
        };
        Key { drawback: self.drawback(site.room, shape, take, spreads), value, left }
    }

    #[inline]
    fn value(&self, site: Site, shape: &Shape, taken: &[Take]) -> i64 {
        let Site { node, room, affinity, .. } = site;
        let slots = taken.iter().map(|take| &room.slots[take.slot]);
        // A job without GPUs goes by the node's first position, and by its free CPUs.
        let first = position(node, taken.first().map_or(0, |take| take.slot));
        match self.policy {
            Policy::Default => fixed(self.waste.rise(room, shape, taken)),
            Policy::Fgd => self.fgd.cost(room, shape, taken),
            Policy::BestFit => {
                let used: f32 = slots.zip(taken).map(|(slot, take)| slot.part_taken(take.portion)).sum();
                let cpus = (room.cpus - shape.cpus).0 as f32 / self.largest.0.max(1.0);
                fixed(cpus + (room.free_gpus() - used) / self.largest.1.max(1.0))
            }
            Policy::RoundRobin => spread::round_robin(first, self.turn),
            Policy::Affinity => spread::affinity(first, affinity),
            _ if taken.is_empty() => -(room.cpus.0.min(1 << 62) as i64),
            Policy::LeastLoaded => slots.map(|slot| slot.load.least_loaded()).sum(),
            Policy::BestScore => slots.map(|slot| slot.load.best_score()).sum::<i64>() / taken.len() as i64,
            Policy::Weighted => {
                slots.map(|slot| slot.load.weighted(COMPUTE_WEIGHT)).sum::<i64>() / taken.len() as i64
            }
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    drawback: u32,
    value: i64,
    left: i64,
}

/// A set of one model if there is one; then the best-connected, the one that the policy likes, and the one that
/// breaks least.
fn best_wired(
    site: Site,
    shape: &Shape,
    size: usize,
    key: impl Fn(&Take) -> Key,
    taken: &mut Vec<Take>,
) -> Option<()> {
    let Site { room, wiring, .. } = site;
    let mut keys = vec![None; room.slots.len()];
    taken.extend(room.fitting(shape));
    for take in taken.iter() {
        keys[take.slot] = Some(key(take));
    }
    let fitting: Vec<usize> = taken.iter().map(|take| take.slot).collect();
    let idle: Vec<usize> = (0..room.slots.len()).filter(|slot| room.slots[*slot].whole).collect();
    let best = wiring.sets(&fitting, size).into_iter().min_by_key(|set| {
        let keys = set.iter().filter_map(|slot| keys[*slot]);
        let liking = keys.clone().fold((0, 0), |sum, key| (sum.0 + key.drawback, sum.1 + key.value));
        (
            wiring.is_mixed(set),
            wiring.quality(set),
            liking,
            wiring.damage(set, &idle),
            keys.map(|key| key.left).sum::<i64>(),
        )
    })?;
    taken.retain(|take| best.contains(&take.slot));
    Some(())
}
