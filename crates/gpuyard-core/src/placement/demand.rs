//! The requests seen so far, counted by shape.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::ranking::Ranking;
use super::room::Shape;
use crate::request::{Model, Needs};

/// Past this, the rarer half is forgotten.
const MOST_SHAPES: usize = 2048;
/// Past this many arrivals all counts are halved, so that a workload that changes is followed.
const MEMORY: f32 = 65_536.0;

#[derive(Debug, Clone)]
pub struct Known {
    pub shape: Shape,
    pub ranking: Ranking,
    count: f32,
}

#[derive(Debug, Clone, Default)]
pub struct Demand {
    positions: BTreeMap<Needs, usize>,
    known: Vec<Known>,
    total: f32,
}

/// Leaves out what belongs to one job rather than to its kind.
fn general(needs: &Needs) -> Cow<'_, Needs> {
    match needs {
        Needs { allowed: None, duration: None, .. } => Cow::Borrowed(needs),
        _ => Cow::Owned(Needs { allowed: None, duration: None, ..needs.clone() }),
    }
}

impl Demand {
    pub fn find(&mut self, needs: &Needs, models: &[Model]) -> &mut Known {
        let needs = general(needs);
        let position = self.positions.get(&needs).copied().unwrap_or_else(|| {
            if self.known.len() >= MOST_SHAPES {
                self.forget_rarest();
            }
            self.known.push(Known {
                shape: Shape::new(&needs, models),
                ranking: Ranking::default(),
                count: 0.0,
            });
            self.positions.insert(needs.into_owned(), self.known.len() - 1);
            self.known.len() - 1
        });
        &mut self.known[position]
    }

    pub fn count(&mut self, needs: &Needs, models: &[Model]) {
        self.find(needs, models).count += 1.0;
        self.total += 1.0;
        if self.total > MEMORY {
            self.total /= 2.0;
            for known in &mut self.known {
                known.count /= 2.0;
            }
        }
    }

    pub fn counts(&self) -> Vec<(&Shape, f32)> {
        self.known.iter().filter(|known| known.count > 0.0).map(|known| (&known.shape, known.count)).collect()
    }

    pub fn resolve_again(&mut self, models: &[Model]) {
        for (needs, position) in &self.positions {
            self.known[*position].shape = Shape::new(needs, models);
        }
    }

    pub fn forget_rankings(&mut self) {
        for known in &mut self.known {
            known.ranking.forget();
        }
    }

    fn forget_rarest(&mut self) {
        let mut needs: Vec<_> = std::mem::take(&mut self.positions).into_iter().collect();
        needs.sort_by_key(|(_, position)| *position);
        let mut all: Vec<_> = needs.into_iter().zip(self.known.drain(..)).rev().collect();
        all.sort_by(|(_, one), (_, other)| other.count.total_cmp(&one.count));
        for ((needs, _), known) in all.into_iter().take(MOST_SHAPES / 2) {
            self.positions.insert(needs, self.known.len());
            self.known.push(known);
        }
    }
}
