//! Prices on what only some requests can use: particular models, and several whole GPUs on one node.
//!
//! A price is a pressure: the fraction of all demand that needs the thing, over its fraction of what is free.

use std::collections::BTreeMap;

use super::GpuRequest;
use crate::placement::room::{Room, Shape, Slot};
use crate::request::Model;
use crate::units::{Bytes, MilliCpus};

const MODEL: f32 = 0.5;
/// Each model is taken to have been asked for by this many GPUs' worth of requests, so that a rare one isn't used
/// up before the first real request for it has come.
const DOUBT: f32 = 3.0;
/// For what is free on shared devices, and more as that nears what the shares to come will take. Without these, gaps
/// that some size would fill exactly look as good as whole GPUs, and pile up beyond the shares that will ever come.
const GAP: f32 = 0.01;
const GLUT: f32 = 1.5;
const GROUP: f32 = 0.025;
/// Added, steeply, as the sets of one size come to be fewer than all the requests of that size will want.
const LAST_SETS: f32 = 0.3;
const MOST_GROUPS: usize = 8;

#[derive(Debug, Clone, Default)]
pub struct Scarcity {
    /// By model.
    prices: Vec<f32>,
    groups: Vec<Group>,
    /// The price of a GPU's worth of gaps.
    pub gap: f32,
}

/// A request for several GPUs.
#[derive(Debug, Clone)]
struct Group {
    shape: Shape,

    price: f32,
}

impl Group {
    /// How many of a node's `whole` GPUs such requests could take.
    fn could_take(&self, room: &Room, cpus: MilliCpus, ram: Bytes, whole: u32) -> u32 {
        let (shape, size) = (&self.shape, self.shape.gpus as u32);
        let fits = (whole >= size) & (shape.cpus <= cpus) & (shape.ram <= ram) & room.outline.may_suit(shape);
        if fits { whole - whole % size } else { 0 }
    }
}

fn dearest_groups(
    gpu_requests: &[GpuRequest],
    rooms: &[Room],
    pressure: impl Fn(&GpuRequest, f32) -> f32,
) -> Vec<Group> {
    // By size: the GPUs that such requests are expected to want, and those that are free in sets of that size.
    let mut sizes: BTreeMap<u32, (f32, f32)> = BTreeMap::new();
    for request in gpu_requests.iter().filter(|request| request.shape.gpus > 1) {
        let size = request.shape.gpus as u32;
        let in_sets = || rooms.iter().map(|room| room.outline.whole / size * size).sum::<u32>().max(1) as f32;
        sizes.entry(size).or_insert_with(|| (0.0, in_sets())).0 += pressure(request, 1.0);
    }
    let group = |request: &GpuRequest| {
        let (all_of_size, in_sets) = sizes.get(&(request.shape.gpus as u32))?;
        let last_sets = pressure(request, *all_of_size) * (all_of_size / in_sets).min(1.0).powi(6);

        let group = Group { shape: request.shape.clone(), price: 0.0 };
        let offered = |room: &Room| group.could_take(room, room.cpus, room.ram, room.outline.whole);
        let supply: u32 = rooms.iter().map(offered).sum();
        let price = GROUP * pressure(request, supply as f32).min(1.0) + LAST_SETS * last_sets;
        (supply > 0).then_some(Group { price, ..group })
    };
    let mut groups: Vec<_> = gpu_requests.iter().filter_map(group).collect();
    groups.sort_by(|one, other| other.price.total_cmp(&one.price));
    groups.truncate(MOST_GROUPS);
    groups
}

impl Scarcity {
    pub(super) fn learn(
        gpu_requests: &[GpuRequest],
        rooms: &[Room],
        kinds: &[Model],
        usable: impl Fn(&Slot) -> f32,
    ) -> Self {
        let models = kinds.len();
        let mut supplies = vec![1e-3; models];
        for slot in rooms.iter().flat_map(|room| &room.slots) {
            supplies[usize::from(slot.model)] += usable(slot);
        }
        let free: f32 = supplies.iter().sum();
        let wanted: f32 = gpu_requests.iter().map(|request| request.count * request.size).sum();
        let pressure =
            |request: &GpuRequest, supply: f32| request.count * request.size / wanted * free / supply;

        // Cards of one name can differ by a few megabytes, and that makes none of them rare.
        let doubt = |kind: &Model| {
            let namesakes = kinds.iter().zip(&supplies).filter(|(other, _)| other.name == kind.name);
            let (count, supply) =
                namesakes.fold((0, 0.0), |(count, sum), (_, supply)| (count + 1, sum + supply));
            if count < models { DOUBT / wanted.max(100.0 * DOUBT) * free / supply } else { 0.0 }
        };
        let mut prices: Vec<f32> = kinds.iter().map(doubt).collect();
        for request in gpu_requests {
            let suited = || (0..models).filter(|model| request.shape.portions[*model].is_some());
            let supply: f32 = suited().map(|model| supplies[model]).sum();
            if suited().count() < models {
                for model in suited() {
                    prices[model] += pressure(request, supply);
                }
            }
        }
        for price in &mut prices {
            *price = MODEL * price.min(1.0);
        }

        let gaps: f32 =
            rooms.iter().flat_map(|room| &room.slots).filter(|slot| !slot.whole).map(&usable).sum();
        let shares: f32 = gpu_requests
            .iter()
            .filter(|request| request.shape.mem.is_some())
            .map(|request| pressure(request, 1.0))
            .sum();
        let glut = (gaps / (shares + 1e-3)).min(1.0);
        Self { prices, groups: dearest_groups(gpu_requests, rooms, pressure), gap: GAP + GLUT * glut * glut }
    }

    pub fn price(&self, slot: &Slot) -> f32 {
        self.prices.get(usize::from(slot.model)).copied().unwrap_or(0.0)
    }

    /// The price of a node's whole GPUs that requests for several could not take.
    #[inline]
    pub fn ungrouped(&self, room: &Room, cpus: MilliCpus, ram: Bytes, whole: u32) -> f32 {
        if whole == 0 {
            return 0.0;
        }
        self.groups
            .iter()
            .map(|group| group.price * (whole - group.could_take(room, cpus, ram, whole)) as f32)
            .sum()
    }
}
