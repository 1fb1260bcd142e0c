//! The nodes in order of cost for one shape of request, kept up by looking only at those that have changed.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::room::{Outline, Shape};
use super::scorer::Cost;

const MOST_NODES: usize = 1 << 20;

/// When each node last changed, by a count of all changes.
#[derive(Debug, Clone, Default)]
pub struct Changes {
    stamps: Vec<u64>,
    /// Oldest first. An entry is dead once its node has a later stamp.
    log: Vec<(u64, u32, Outline)>,
    clock: u64,
    compact_at: usize,
}

impl Changes {
    /// A node without an outline is not to be ranked, and only loses its old entries.
    pub fn note(&mut self, node: usize, outline: Option<Outline>) {
        self.clock += 1;
        self.stamps.resize(self.stamps.len().max(node + 1), 0);
        self.stamps[node] = self.clock;
        if self.log.len() > self.compact_at {
            self.log.retain(|(stamp, node, _)| self.stamps[*node as usize] == *stamp);
            self.compact_at = self.log.len() * 5 / 4 + 16;
        }
        if let Some(outline) = outline {
            self.log.push((self.clock, node as u32, outline));
        }
    }

    fn is_latest(&self, stamp: u64, node: u32) -> bool {
        self.stamps.get(node as usize) == Some(&stamp)
    }

    /// The nodes that have changed since `moment` and may have room for `shape`.
    fn since<'a>(&'a self, moment: u64, shape: &'a Shape) -> impl Iterator<Item = (u64, u32)> + 'a {
        let newer = &self.log[self.log.partition_point(|(stamp, ..)| *stamp <= moment)..];
        let wanted = newer
            .iter()
            .filter(move |(stamp, node, outline)| outline.may_fit(shape) & self.is_latest(*stamp, *node));
        wanted.map(|(stamp, node, _)| (*stamp, *node))
    }
}

/// A cost, a node and the low half of its stamp, in one number since most of the time goes on comparing these.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Entry(u128);

impl Entry {
    fn new(cost: Cost, node: u32, stamp: u64) -> Self {
        Self(cost.packed() << 52 | u128::from(node) << 32 | u128::from(stamp as u32))
    }

    fn node(self) -> usize {
        (self.0 >> 32) as usize & (MOST_NODES - 1)
    }

    fn is_current(self, changes: &Changes) -> bool {
        changes.stamps.get(self.node()).is_some_and(|stamp| *stamp as u32 == self.0 as u32)
    }
}

#[derive(Debug, Clone, Default)]
pub struct Ranking {
    /// Holds outdated entries too, which are dropped as they surface.
    heap: BinaryHeap<Reverse<Entry>>,
    as_of: u64,
}

impl Ranking {
    pub fn forget(&mut self) {
        self.heap.clear();
        self.as_of = 0;
    }

    pub fn catch_up(
        &mut self,
        changes: &Changes,
        shape: &Shape,
        mut cost: impl FnMut(usize) -> Option<Cost>,
    ) {
        if self.heap.len() > 2 * changes.stamps.len() {
            self.heap.retain(|Reverse(entry)| entry.is_current(changes));
        }
        let entry = |(stamp, node)| Some(Reverse(Entry::new(cost(node as usize)?, node, stamp)));
        self.heap.extend(changes.since(self.as_of, shape).filter_map(entry));
        self.as_of = changes.clock;
    }

    /// Offers the nodes cheapest first, until one is accepted.
    pub fn first<T>(&mut self, changes: &Changes, mut accept: impl FnMut(usize) -> Option<T>) -> Option<T> {
        let mut refused = Vec::new();
        let mut accepted = None;
        while let Some(&Reverse(entry)) = self.heap.peek() {
            if entry.is_current(changes) {
                accepted = accept(entry.node());
                if accepted.is_some() {
                    break;
                }
                refused.push(Reverse(entry));
            }
            self.heap.pop();
        }
        self.heap.extend(refused);
        accepted
    }
}
