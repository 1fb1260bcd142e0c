//! Where a job goes, among the places where it fits. The scheduler decides when, and has the last word on what fits.

mod demand;
mod fgd;
mod identical_nodes;
mod policy;
mod ranking;
mod reason;
mod room;
mod scorer;
pub mod spread;
mod waste;
mod wiring;

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BinaryHeap;

use self::demand::Demand;
use self::identical_nodes::IdenticalNodes;
pub use self::policy::Policy;
use self::ranking::Changes;
pub use self::reason::{Company, Reason};
use self::room::Shape;
pub use self::room::{Room, Slot, Take};
pub use self::scorer::Cost;
use self::scorer::{NodeScorer, Site};
pub use self::wiring::{Connection, Wiring};
use crate::request::{Model, Needs};

/// Learning makes every node's cost stale, so on a large cluster it must be rare.
const ARRIVALS_PER_NODE_BETWEEN_LEARNING: u64 = 8;
const FEWEST_ARRIVALS_FOR_NEW_PRICES: u64 = 16;

/// The devices that a job would get on one node.
#[derive(Debug, Clone)]
pub struct Offer {
    pub node: usize,
    pub taken: Vec<Take>,
    pub cost: Cost,
    pub reason: Reason,
}

/// One job's search for a place.
pub struct Search<'a, View, Accept> {
    pub needs: &'a Needs,
    pub affinity: u64,
    /// The node as this job may use it, where that differs from what every job may.
    pub view: View,
    /// Nodes whose view may have more room than their common one.
    pub roomier: &'a [usize],
    pub accept: Accept,
}

#[derive(Debug, Clone, Default)]
pub struct Placer {
    models: Vec<Model>,
    rooms: Vec<Room>,
    wirings: Vec<Wiring>,
    changes: Changes,
    identical: IdenticalNodes,
    demand: Demand,
    scorer: NodeScorer,
    gpus: usize,
    /// Whole GPUs and parts of GPUs, added up.
    free_gpus: f64,
    arrivals: u64,
    /// The arrivals and the free GPUs when it last learned; `None` if it must learn now.
    last_learned: Option<(u64, f64)>,
    /// It was told the workload, and learns nothing from arrivals.
    knows_workload: bool,
    /// The rooms that it is shown are only being tried out, so it learns nothing from them.
    is_paused: bool,
}

impl Placer {
    pub fn set_policy(&mut self, policy: Policy) {
        if std::mem::replace(&mut self.scorer.policy, policy) != policy {
            self.last_learned = None;
        }
    }

    pub fn model_of(&mut self, model: Model) -> u16 {
        let position = self.models.iter().position(|known| *known == model).unwrap_or_else(|| {
            self.models.push(model);
            self.demand.resolve_again(&self.models);
            self.last_learned = None;
            self.models.len() - 1
        });
        position as u16
    }

    fn ensure_node(&mut self, node: usize) {
        while self.rooms.len() <= node {
            self.rooms.push(Room::default());
            self.wirings.push(Wiring::default());
        }
    }

    pub fn set_room(&mut self, node: usize, mut room: Room) {
        self.ensure_node(node);
        if !self.is_paused && self.scorer.note_size(&room) {
            self.last_learned = None;
        }
        self.scorer.update_standing(&mut room);
        if room != self.rooms[node] {
            self.free_gpus += f64::from(room.free_gpus()) - f64::from(self.rooms[node].free_gpus());
            self.gpus = self.gpus + room.slots.len() - self.rooms[node].slots.len();
            self.rooms[node] = room;
            self.note_change(node);
        }
    }

    pub fn set_wiring(&mut self, node: usize, wiring: Wiring) {
        self.ensure_node(node);
        if self.wirings[node] != wiring {
            self.wirings[node] = wiring;
            self.note_change(node);
        }
    }

    fn note_change(&mut self, node: usize) {
        let fingerprint = self.rooms[node].fingerprint() ^ self.wirings[node].fingerprint();
        self.identical.set(node, fingerprint, |node, is_copy| {
            self.changes.note(node, (!is_copy).then_some(self.rooms[node].outline))
        });
    }

    pub fn policy(&self) -> Policy {
        self.scorer.policy
    }

    /// How much of all GPUs is not free, from 0 to 1.
    pub fn part_taken(&self) -> f64 {
        1.0 - self.free_gpus / self.gpus.max(1) as f64
    }

    /// Whether a job needs clearly more than is free on all nodes together. Where GPUs differ in size their free parts
    /// don't add up, and it answers no.
    pub fn has_too_little_free(&self, needs: &Needs) -> bool {
        let has_one_size = self.models.windows(2).all(|pair| pair[0].capacity == pair[1].capacity);
        // An emptied GPU counts as all free even with a little outside use, so half a GPU is allowed for that.
        needs.mem.is_none() && has_one_size && self.free_gpus < f64::from(needs.gpus) - 0.5
    }

    /// Until it is resumed, it judges by what it knows now.
    pub fn pause_learning(&mut self) {
        if self.last_learned.is_none() {
            self.learn();
        }
        self.is_paused = true;
    }

    pub fn resume_learning(&mut self) {
        self.is_paused = false;
    }

    pub fn note_arrival(&mut self, needs: &Needs) {
        if !self.knows_workload {
            self.demand.count(needs, &self.models);
            self.arrivals += 1;
        }
    }

    /// Gives it the workload in advance, as FGD's experiments do.
    pub fn set_workload<'a>(&mut self, workload: impl IntoIterator<Item = &'a Needs>) {
        for needs in workload {
            self.demand.count(needs, &self.models);
        }
        self.knows_workload = true;
        self.last_learned = None;
    }

    pub fn note_start(&mut self, offer: &Offer) {
        self.scorer.turn = match offer.taken.last() {
            Some(last) => scorer::position(offer.node, last.slot + 1),
            None if self.rooms.len() > 1 => scorer::position(offer.node + 1, 0),
            None => self.scorer.turn,
        };
    }

    /// The cheapest offer that `accept` takes.
    pub fn best<T>(
        &mut self,
        search: Search<impl Fn(usize) -> Option<Room>, impl Fn(&Offer) -> Option<T>>,
    ) -> Option<(Offer, T)> {
        self.learn_if_due();
        let Search { needs, affinity, view, roomier, accept } = search;
        let Self { scorer, rooms, wirings, changes, identical, demand, models, .. } = self;
        let (scorer, rooms, wirings) = (&*scorer, &*rooms, &*wirings);
        let known = demand.find(needs, models);
        let shape = &known.shape;
        let offer = |node: usize| {
            let room = view(node).map_or(Cow::Borrowed(&rooms[node]), |mut room| {
                scorer.update_standing(&mut room);
                Cow::Owned(room)
            });
            let offer = offer(scorer, Site { node, room: &room, wiring: &wirings[node], affinity }, shape)?;
            accept(&offer).map(|accepted| (offer, accepted))
        };
        let mut taken = Vec::new();
        let mut cost = |node: usize| {
            scorer.choose(
                Site { node, room: &rooms[node], wiring: &wirings[node], affinity },
                shape,
                &mut taken,
            )
        };
        let common = if rooms.len() == 1 {
            offer(0)
        } else if !scorer.is_steady() {
            let mut costs: BinaryHeap<_> =
                (0..rooms.len()).filter_map(|node| Some(Reverse((cost(node)?, node)))).collect();
            std::iter::from_fn(|| costs.pop()).find_map(|Reverse((_, node))| offer(node))
        } else {
            known.ranking.catch_up(changes, shape, cost);
            known
                .ranking
                .first(changes, |node| offer(node).or_else(|| identical.copies_of(node).find_map(offer)))
        };
        common
            .into_iter()
            .chain(roomier.iter().copied().filter_map(offer))
            .min_by_key(|(offer, _)| offer.cost)
    }

    /// Whether any node seems to have room, which is much cheaper to learn than which is best.
    pub fn has_room_for(&self, needs: &Needs) -> bool {
        let shape = Shape::new(needs, &self.models);
        self.rooms
            .iter()
            .any(|room| room.outline.may_fit(&shape) && room.fitting(&shape).count() >= shape.gpus)
    }

    /// What it would cost a job to take these very devices.
    pub fn cost_of(&mut self, needs: &Needs, node: usize, slots: &[usize]) -> Option<Cost> {
        self.learn_if_due();
        let shape = &self.demand.find(needs, &self.models).shape;
        let (room, wiring) = (self.rooms.get(node)?, self.wirings.get(node)?);
        let take = |slot: &usize| Some(Take { slot: *slot, portion: shape.fit(room.slots.get(*slot)?)? });
        let taken: Vec<_> = slots.iter().map(take).collect::<Option<_>>()?;
        Some(self.scorer.cost(Site { node, room, wiring, affinity: 0 }, shape, &taken))
    }

    /// Learns whenever the arrivals have doubled, up to a limit, and whenever the free GPUs have halved or doubled.
    fn learn_if_due(&mut self) {
        let due = self.last_learned.is_none_or(|(arrivals, free)| {
            let since = self.arrivals - arrivals;
            let longest = (ARRIVALS_PER_NODE_BETWEEN_LEARNING * self.rooms.len() as u64)
                .max(4 * FEWEST_ARRIVALS_FOR_NEW_PRICES);
            let nearly_none = self.scorer.most_gpus() * self.rooms.len() as f64 / 16.0;
            let supply_moved = !(free / 2.0..=free * 2.0).contains(&self.free_gpus)
                && free.max(self.free_gpus) > nearly_none;
            self.scorer.learns()
                && (since >= arrivals.clamp(1, longest)
                    || (supply_moved && since >= FEWEST_ARRIVALS_FOR_NEW_PRICES))
        });
        if due && !self.is_paused {
            self.last_learned = Some((self.arrivals, self.free_gpus));
            self.learn();
        }
    }

    fn learn(&mut self) {
        self.scorer.learn(&self.demand.counts(), &self.rooms, &self.models);
        for room in &mut self.rooms {
            self.scorer.update_standing(room);
        }
        self.demand.forget_rankings();
    }
}

fn offer(scorer: &NodeScorer, site: Site, shape: &Shape) -> Option<Offer> {
    let mut taken = Vec::new();
    let cost = scorer.choose(site, shape, &mut taken)?;
    let company = || {
        if taken.iter().all(|take| site.room.slots[take.slot].load.jobs == 0) {
            Company::Alone
        } else if scorer.spreads(site.room, shape) {
            Company::Spread
        } else {
            Company::Packed
        }
    };
    let reason = Reason {
        policy: scorer.policy,
        gpus: shape.gpus,
        had_room: site.room.fitting(shape).count(),
        connection: cost.connection,
        company: (shape.contends && scorer.policy == Policy::Default).then(company),
        wired: site.wiring.is_known(),
        mixed: site.wiring.is_known()
            && site.wiring.is_mixed(&taken.iter().map(|take| take.slot).collect::<Vec<_>>()),
    };
    Some(Offer { node: site.node, taken, cost, reason })
}

#[cfg(test)]
mod tests {
    use super::spread::Load;
    use super::*;
    use crate::inventory::{Device, Memory};
    use crate::units::{Bytes, MilliCpus};

    #[test]
    fn the_rankings_agree_with_trying_every_node() {
        let mut random = fastrand::Rng::with_seed(1);
        let memory = Some(Memory { total: Bytes(10), reserved: None, free: Bytes(10), unified: false });
        let nodes: Vec<usize> = (0..40).collect();
        for policy in Policy::ALL {
            let mut placer = Placer::default();
            placer.set_policy(policy);
            let model = placer.model_of(Model::of(&Device { memory, ..Device::default() }));
            for step in 0..3000 {
                // Few enough states that many nodes are alike.
                let slot = |free: u64| {
                    let (jobs, used) = (u32::from(free < 10), 1.0 - free as f32 / 10.0);
                    let load = Load { jobs, compute: used, memory: used, performance: 1.0 };
                    Slot {
                        model,
                        whole: free == 10,
                        free: Some(Bytes(free)),
                        drawback: 0,
                        pressed: false,
                        load,
                    }
                };
                let slots = (0..2).map(|_| slot(5 * random.u64(0..3))).collect();
                let node = if step < nodes.len() { step } else { random.usize(..nodes.len()) };
                placer.set_room(node, Room::new(MilliCpus(random.u64(2..4)), Bytes::ZERO, slots));
                let mem = random.bool().then(|| Bytes(random.u64(1..8)));
                let needs = Needs {
                    gpus: random.u32(0..3),
                    mem,
                    cpus: MilliCpus(random.u64(0..4)),
                    ..Needs::default()
                };
                placer.note_arrival(&needs);
                let (barred, known) = (random.usize(2..5), &nodes[..nodes.len().min(step + 1)]);
                let [ranked, exhaustive] = [&[][..], known].map(|roomier| {
                    let accept = |offer: &Offer| (!offer.node.is_multiple_of(barred)).then_some(());
                    let search = Search { needs: &needs, affinity: 7, view: |_| None, roomier, accept };
                    placer.best(search).map(|(offer, ())| offer.cost)
                });
                assert_eq!(ranked, exhaustive, "{policy}, step {step}");
            }
        }
    }
}
