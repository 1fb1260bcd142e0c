//! What every move is weighed by, the daemon's and a `LoadBalancer`'s alike.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

/// What moves that all fail add to the cost.
const FAILURE_SURCHARGE: f64 = 0.5;

#[derive(Debug)]
struct Attempt {
    at: Duration,
    expected: f64,
    /// `None` if it failed.
    took: Option<Duration>,
}

/// How long each kind of move has really taken.
#[derive(Debug)]
pub struct Costs<Kind>(BTreeMap<Kind, VecDeque<Attempt>>);

impl<Kind> Default for Costs<Kind> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<Kind: Ord> Costs<Kind> {
    /// Keeps the last `most` of its kind.
    pub fn note(&mut self, kind: Kind, expected: f64, took: Option<Duration>, at: Duration, most: usize) {
        let attempts = self.0.entry(kind).or_default();
        attempts.push_back(Attempt { at, expected, took });
        attempts.drain(..attempts.len().saturating_sub(most));
    }

    pub fn forget(&mut self, kind: &Kind) {
        self.0.remove(kind);
    }

    /// Seconds: `estimate`, corrected by the moves from `since` on.
    pub fn correct(&self, kind: &Kind, estimate: f64, since: Duration) -> f64 {
        let (mut expected, mut taken, mut failures, mut attempts) = (0.0, 0.0, 0.0, 0.0f64);
        for attempt in self.0.get(kind).into_iter().flatten().filter(|attempt| attempt.at >= since) {
            attempts += 1.0;
            match attempt.took {
                Some(took) => {
                    expected += attempt.expected;
                    taken += took.as_secs_f64();
                }
                None => failures += 1.0,
            }
        }
        // Small moves say little about a large one, so the estimate for that counts as one more sample.
        let correction = if estimate > 0.0 { (taken + estimate) / (expected + estimate) } else { 1.0 };
        estimate * correction * (1.0 + FAILURE_SURCHARGE * failures / attempts.max(1.0))
    }
}

/// Work that takes more than was thought overloads each device that it goes to. So a move is given time to pay, and
/// twice as long for each earlier one, up to `DOUBLINGS` times.
#[derive(Debug, Default)]
pub struct Rests<const DOUBLINGS: i32>(BTreeMap<u64, (i32, Duration)>);

impl<const DOUBLINGS: i32> Rests<DOUBLINGS> {
    pub fn begin(&mut self, id: u64, now: Duration) {
        let doublings = self.0.get(&id).map_or(0, |(doublings, _)| (doublings + 1).min(DOUBLINGS));
        self.0.insert(id, (doublings, now));
    }

    pub fn forget(&mut self, id: u64) {
        self.0.remove(&id);
    }

    pub fn began(&self, id: u64) -> Option<Duration> {
        self.0.get(&id).map(|(_, at)| *at)
    }

    pub fn is_over(&self, id: u64, first_seconds: f64, now: Duration) -> bool {
        self.0.get(&id).is_none_or(|(doublings, at)| {
            now.saturating_sub(*at).as_secs_f64() > first_seconds * 2f64.powi(*doublings)
        })
    }
}

/// Of the moves that pay, the one of the least important work, and of those the one that pays best. `terms` gives a
/// move's priority, and its gain less its cost.
pub fn choose<Move>(
    moves: impl IntoIterator<Item = Move>,
    terms: impl Fn(&Move) -> (i64, f64),
) -> Option<Move> {
    moves.into_iter().filter(|candidate| terms(candidate).1 > 0.0).min_by(|one, other| {
        let (one, other) = (terms(one), terms(other));
        one.0.cmp(&other.0).then(other.1.total_cmp(&one.1))
    })
}
