//! What one process's hook publishes. The job writes it, so any word may be anything.
//!
//! It is a fixed number of little-endian 64-bit words, and times are nanoseconds of `CLOCK_MONOTONIC`.
//!
//! | Words | Hold |
//! |---|---|
//! | 0 to 13 | `gyring02`, pid, rank, ranks, flags, start, end, the current event, batches, time waited for the GPU, how many events, recent tallies and overview tallies have been written, and when it was last seen alive |
//! | 14, 15 | the thread that it boosts, and whether the current event is part of evaluation |
//! | 16 to 21 | the allocator's figures, and the exchanges begun since the last step |
//! | 24, 46 | the tally now, and after the first step |
//! | 68 | 12 recent tallies, a second apart, in a circle |
//! | 332 | 128 tallies over the whole run, with only the host's times |
//! | 1728 | the last 4,096 events, in a circle |
//!
//! A tally is a time, the steps, the time in each phase for the host and then the GPU, and evaluation's part of those
//! ten. An event is a time above five bits: the phase, whether it waits for the GPU, and whether it is yet to be told
//! from a forward pass. In `gyring01` every tally has 12 words, with nothing of evaluation.
//!
//! Finished jobs' rings are stored as they are, so a change of layout needs a new name in the first word.

use std::ops::Range;

use super::{Allocator, ByPhase, WorkloadPhase};
use crate::units::Bytes;

const ENDED: usize = 6;
/// Whoever started the job writes this word, twice in [`SILENCE`] seconds.
pub const SEEN_ALIVE: usize = 13;
const SILENCE: f64 = 1.0;
const TOTALS: usize = 24;
const RECENT_SLOTS: usize = 12;
const OVERVIEW_SLOTS: usize = 128;
const EVENTS: (usize, usize) = (1728, 4096);
pub const SIZE: usize = (EVENTS.0 + EVENTS.1) * 8;
/// Enough for all but the timeline.
pub const HEAD_SIZE: usize = LAYOUTS[0].overview(0).start * 8;
const LAYOUTS: [Layout; 2] = [
    Layout { name: *b"gyring02", tally: 22, overview_tally: 7 },
    Layout { name: *b"gyring01", tally: 12, overview_tally: 12 },
];
/// By their numbers in the ring.
const PHASES: [WorkloadPhase; 5] = [
    WorkloadPhase::Unknown,
    WorkloadPhase::DataLoading,
    WorkloadPhase::GpuCompute,
    WorkloadPhase::NcclCollective,
    WorkloadPhase::OptimizerStep,
];

/// Where the tallies are, given how many words they have.
#[derive(Debug, Clone, Copy)]
struct Layout {
    name: [u8; 8],
    tally: usize,
    overview_tally: usize,
}

impl Layout {
    /// The totals, the first step's, and then the recent ones.
    const fn head(self, slot: usize) -> Range<usize> {
        let start = TOTALS + slot * self.tally;
        start..start + self.tally
    }

    const fn overview(self, slot: usize) -> Range<usize> {
        let start = self.head(2 + RECENT_SLOTS).start + slot * self.overview_tally;
        start..start + self.overview_tally
    }
}

/// In the order of their bits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flag {
    Failed,
    NoLoaderHook,
    NoBackwardHook,
    NoOptimizerHook,
    NoCollectiveHook,
    NoWaitHook,
    UsesGpu,
    DeviceFailed,
    HasAllocator,
    Boosted,
    MayNotBoost,
    HasOwnPriority,
    LoadsElsewhere,
    IsJax,
    HasTrained,
}

/// Counts since the process's first phase. Times are seconds.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Tally {
    pub at: f64,
    pub steps: u64,
    pub host: ByPhase,
    pub device: ByPhase,
    /// The parts of those two that went to evaluation.
    pub host_evaluating: ByPhase,
    pub device_evaluating: ByPhase,
}

impl Tally {
    pub fn since(self, earlier: Self) -> Self {
        let steps = self.steps.saturating_sub(earlier.steps);
        Self {
            at: self.at,
            steps,
            host: self.host.since(earlier.host),
            device: self.device.since(earlier.device),
            host_evaluating: self.host_evaluating.since(earlier.host_evaluating),
            device_evaluating: self.device_evaluating.since(earlier.device_evaluating),
        }
    }

    pub fn plus(self, other: Self) -> Self {
        let steps = self.steps.saturating_add(other.steps);
        Self {
            at: self.at.max(other.at),
            steps,
            host: self.host.plus(other.host),
            device: self.device.plus(other.device),
            host_evaluating: self.host_evaluating.plus(other.host_evaluating),
            device_evaluating: self.device_evaluating.plus(other.device_evaluating),
        }
    }
}

/// The start of a phase.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Event {
    pub at: f64,
    pub phase: WorkloadPhase,
    pub waits_for_gpu: bool,
}

#[derive(Debug, Clone)]
pub struct Ring {
    words: Vec<u64>,
    layout: Layout,
    /// When it was read.
    now: f64,
}

fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}

impl Ring {
    /// `None` unless it has at least the head of a ring.
    pub fn parse(bytes: &[u8], now_ns: u64) -> Option<Self> {
        let words: Vec<_> =
            bytes.as_chunks().0.iter().take(SIZE / 8).copied().map(u64::from_le_bytes).collect();
        let layout = LAYOUTS.into_iter().find(|layout| bytes.starts_with(&layout.name))?;
        (words.len() >= layout.overview(0).start).then(|| Self { words, layout, now: seconds(now_ns) })
    }

    /// For a process that is known to be gone, and may have been killed before it could say so.
    pub fn ended(mut self) -> Self {
        if !self.has_ended() {
            self.words[ENDED] = ((self.end() * 1e9) as u64).max(1);
        }
        self
    }

    /// As it would be on a clock that is this far ahead, such as another machine's.
    pub fn later_by(mut self, nanoseconds: u64) -> Self {
        let layout = self.layout;
        let head = (0..2 + RECENT_SLOTS).map(|slot| layout.head(slot).start);
        let tallies = head.chain((0..OVERVIEW_SLOTS).map(|slot| layout.overview(slot).start));
        let times = [5, ENDED, SEEN_ALIVE].into_iter().chain(tallies).map(|index| (index, nanoseconds));
        let events =
            [7].into_iter().chain(EVENTS.0..EVENTS.0 + EVENTS.1).map(|index| (index, nanoseconds << 5));
        for (index, shift) in times.chain(events) {
            if let Some(word) = self.words.get_mut(index).filter(|word| **word != 0) {
                *word = word.wrapping_add(shift);
            }
        }
        self
    }

    pub fn into_bytes(mut self) -> Vec<u8> {
        self.words.resize(SIZE / 8, 0);
        self.words.into_iter().flat_map(u64::to_le_bytes).collect()
    }

    fn word(&self, index: usize) -> u64 {
        self.words.get(index).copied().unwrap_or(0)
    }

    pub fn pid(&self) -> u32 {
        self.word(1) as u32
    }

    pub fn rank(&self) -> u32 {
        self.word(2) as u32
    }

    pub fn world(&self) -> u32 {
        self.word(3) as u32
    }

    pub fn has(&self, flag: Flag) -> bool {
        self.word(4) >> flag as u32 & 1 == 1
    }

    pub fn started(&self) -> f64 {
        seconds(self.word(5))
    }

    pub fn has_ended(&self) -> bool {
        self.word(ENDED) != 0
    }

    /// Or now, while it runs. One that has been killed or stopped gathers no more time.
    pub fn end(&self) -> f64 {
        if self.has_ended() { seconds(self.word(ENDED)) } else { self.now.min(self.last_sign() + SILENCE) }
    }

    fn last_sign(&self) -> f64 {
        seconds(self.word(SEEN_ALIVE)).max(self.current().at)
    }

    /// It has ended, or has long shown no sign of life.
    pub fn is_gone(&self) -> bool {
        self.has_ended() || self.now - self.last_sign() > 4.0 * SILENCE
    }

    pub fn current(&self) -> Event {
        self.event(self.word(7))
    }

    /// How long it has been in its current phase.
    pub fn dwell(&self) -> f64 {
        (self.end() - self.current().at).max(0.0)
    }

    /// The thread that trains, once its phase has lasted longer than any that feeds a GPU.
    pub fn thread_to_unboost(&self) -> Option<u32> {
        let is_long = self.now - self.current().at >= SILENCE / 2.0;
        Some(self.word(14) as u32).filter(|thread| *thread != 0 && is_long && !self.has(Flag::HasOwnPriority))
    }

    pub fn batches(&self) -> u64 {
        self.word(8)
    }

    /// Those that it has begun since its last step.
    pub fn exchanges(&self) -> u64 {
        self.word(21)
    }

    pub fn waited_for_gpu(&self) -> f64 {
        seconds(self.word(9)) + if self.current().waits_for_gpu { self.dwell() } else { 0.0 }
    }

    pub fn allocator(&self) -> Option<Allocator> {
        let [reserved, peak, split, retries, failures] = [16, 17, 18, 19, 20].map(|index| self.word(index));
        self.has(Flag::HasAllocator).then(|| Allocator {
            reserved_bytes: Bytes(reserved),
            allocated_peak_bytes: Bytes(peak),
            fragmentation: (reserved > 0).then(|| (split as f64 / reserved as f64).min(1.0)),
            retries,
            out_of_memory: failures,
        })
    }

    fn event(&self, word: u64) -> Event {
        let is_forward_pass = word & 31 == 16 && self.batches() == 0;
        let phase = PHASES.get(word as usize & 7).copied().unwrap_or_default();
        let phase = if is_forward_pass { WorkloadPhase::GpuCompute } else { phase };
        Event { at: seconds(word >> 5), phase, waits_for_gpu: word & 8 != 0 }
    }

    fn tally(&self, place: Range<usize>) -> Tally {
        let word = |offset: usize| if offset < place.len() { self.word(place.start + offset) } else { 0 };
        let times = |offset: usize| {
            ByPhase::from_fn(|phase| {
                seconds(word(offset + PHASES.iter().position(|known| *known == phase).unwrap_or(0)))
            })
        };
        Tally {
            at: seconds(word(0)),
            steps: word(1),
            host: times(2),
            device: times(7),
            host_evaluating: times(12),
            device_evaluating: times(17),
        }
    }

    fn add_current_phase(&self, tally: &mut Tally) {
        let phase = self.current().phase;
        tally.host[phase] += self.dwell();
        if self.word(15) != 0 {
            tally.host_evaluating[phase] += self.dwell();
        }
    }

    /// With the phase that it is in, unless that may just be whatever the script does after training.
    pub fn total(&self) -> Tally {
        let (mut total, current) = (self.tally(self.layout.head(0)), self.current());
        total.at = current.at;
        let is_left_over =
            self.has_ended() && current.phase == WorkloadPhase::GpuCompute && !current.waits_for_gpu;
        if self.word(7) & 7 != 0 && !is_left_over {
            self.add_current_phase(&mut total);
            total.at += self.dwell();
        }
        total
    }

    /// Without the first step, which starts workers, loads libraries and compiles.
    pub fn steady(&self) -> Tally {
        Some(self.total().since(self.tally(self.layout.head(1))))
            .filter(|rest| rest.steps > 0)
            .unwrap_or_else(|| self.total())
    }

    /// The last ten seconds or so, and at least the last step.
    pub fn recent(&self) -> Tally {
        let (count, warm) = (self.word(11), self.tally(self.layout.head(1)));
        let oldest = if count <= RECENT_SLOTS as u64 { 0 } else { (count % RECENT_SLOTS as u64) as usize };
        let oldest = self.tally(self.layout.head(2 + oldest));
        let mut recent = if oldest.at > warm.at { self.total().since(oldest) } else { self.steady() };
        if self.word(7) & 7 == 0 && !self.has_ended() {
            self.add_current_phase(&mut recent);
        }
        recent
    }

    /// Over the whole run, ending with [`Ring::total`].
    pub fn overview(&self) -> Vec<Tally> {
        let slots = 0..self.word(12).min(OVERVIEW_SLOTS as u64) as usize;
        slots.map(|slot| self.tally(self.layout.overview(slot))).chain([self.total()]).collect()
    }

    /// Oldest first. Those that the job wrote over while they were being read are left out.
    pub fn events(&self) -> Vec<Event> {
        let (count, mut latest) = (self.word(10), self.current().at);
        let newest_first = (count.saturating_sub(EVENTS.1 as u64)..count).rev();
        let mut events: Vec<_> = newest_first
            .map(|number| self.event(self.word(EVENTS.0 + (number % EVENTS.1 as u64) as usize)))
            .take_while(|event| event.at > 0.0 && event.at <= std::mem::replace(&mut latest, event.at))
            .collect();
        events.reverse();
        events
    }
}
