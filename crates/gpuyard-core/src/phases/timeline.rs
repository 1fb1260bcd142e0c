//! A job's phases over time, in seconds from its first.

use itertools::Itertools;

use super::report::by_rank;
use super::ring::{Ring, Tally};
use super::{ByPhase, WorkloadPhase};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Span {
    pub start: f64,
    pub end: f64,
    pub phase: WorkloadPhase,
    pub waits_for_gpu: bool,
}

/// A stretch of the run, and the parts of it that went to each phase.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Stretch {
    pub start: f64,
    pub end: f64,
    pub steps: u64,
    pub shares: ByPhase,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Lane {
    pub rank: u32,
    /// The whole run, coarsely.
    pub overview: Vec<Stretch>,
    /// Its last few thousand phases, exactly.
    pub spans: Vec<Span>,
}

pub fn lanes(rings: &[Ring]) -> Vec<Lane> {
    let origin = rings.iter().map(Ring::started).fold(f64::MAX, f64::min);
    let overview = |ring: &&Ring| {
        let tallies = [Tally { at: ring.started(), ..Tally::default() }].into_iter().chain(ring.overview());
        let stretch = move |(from, to): (Tally, Tally)| {
            let between = to.since(from);
            let shares = between.host.shares().filter(|_| to.at > from.at)?;
            Some(Stretch { start: from.at - origin, end: to.at - origin, steps: between.steps, shares })
        };
        tallies.tuple_windows().filter_map(stretch)
    };
    let spans = |ring: &Ring| {
        let events = ring.events();
        let ends = events.iter().skip(1).map(|next| next.at).chain([ring.total().at]);
        let spans = events.iter().zip(ends).filter(|(event, end)| *end > event.at).map(|(event, end)| Span {
            start: event.at - origin,
            end: end - origin,
            phase: event.phase,
            waits_for_gpu: event.waits_for_gpu,
        });
        spans.collect()
    };
    let lane = |rings: Vec<&Ring>| {
        let last = rings.last()?;
        Some(Lane {
            rank: last.rank(),
            overview: rings.iter().flat_map(overview).collect(),
            spans: spans(last),
        })
    };
    by_rank(rings).into_iter().filter_map(lane).collect()
}
