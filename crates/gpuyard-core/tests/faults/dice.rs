//! The run's one source of chance, and the count of what came of it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Crash,
    LongOutage,
    PowerCut,
    CommitFails,
    ClockJumps,
    DriverFails,
    GpuHangs,
    GpuLost,
    LockIsTaken,
    RecordUnreadable,
    StartFails,
    ShimKilled,
    ShimStopped,
    ProcessKilled,
    ClientKilled,
    MoveOrderFails,
    MoverKilled,
    MoveFails,
}

impl Fault {
    pub const ALL: [Self; 18] = [
        Self::Crash,
        Self::LongOutage,
        Self::PowerCut,
        Self::CommitFails,
        Self::ClockJumps,
        Self::DriverFails,
        Self::GpuHangs,
        Self::GpuLost,
        Self::LockIsTaken,
        Self::RecordUnreadable,
        Self::StartFails,
        Self::ShimKilled,
        Self::ShimStopped,
        Self::ProcessKilled,
        Self::ClientKilled,
        Self::MoveOrderFails,
        Self::MoverKilled,
        Self::MoveFails,
    ];

    /// Its highest chance at each opportunity.
    fn most_likely(self) -> f32 {
        match self {
            Self::CommitFails | Self::MoveFails | Self::MoverKilled | Self::LockIsTaken => 0.5,
            Self::DriverFails | Self::MoveOrderFails | Self::RecordUnreadable => 0.3,
            Self::StartFails | Self::ClockJumps | Self::LongOutage => 0.15,
            Self::Crash => 0.08,
            Self::GpuHangs | Self::ShimKilled => 0.05,
            Self::GpuLost | Self::ShimStopped | Self::ProcessKilled | Self::ClientKilled => 0.03,
            Self::PowerCut => 0.01,
        }
    }
}

#[derive(Debug, Default)]
pub struct Tally {
    pub injected: BTreeMap<Fault, u64>,
    pub seen: BTreeMap<&'static str, u64>,
}

impl Tally {
    pub fn faults(&self) -> u64 {
        self.injected.values().sum()
    }

    pub fn add(&mut self, other: &Self) {
        for (fault, count) in &other.injected {
            *self.injected.entry(*fault).or_default() += count;
        }
        for (event, count) in &other.seen {
            *self.seen.entry(event).or_default() += count;
        }
    }
}

pub struct Dice {
    pub random: fastrand::Rng,
    chances: [f32; Fault::ALL.len()],
    pub tally: Tally,
    pub is_traced: bool,
}

impl Dice {
    /// Each run leaves some faults out, since with all of them at once few jobs would get far.
    pub fn new(seed: u64, is_traced: bool) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let chances = Fault::ALL
            .map(|fault| if random.u8(..3) == 0 { 0.0 } else { random.f32() * fault.most_likely() });
        Self { random, chances, tally: Tally::default(), is_traced }
    }

    pub fn stop_faults(&mut self) {
        self.chances.fill(0.0);
    }

    /// Ask only where the fault would have an effect, since each counts.
    pub fn strikes(&mut self, fault: Fault) -> bool {
        let strikes = self.chance(self.chances[fault as usize]);
        if strikes {
            *self.tally.injected.entry(fault).or_default() += 1;
            if self.is_traced {
                println!("FAULT {fault:?}");
            }
        }
        strikes
    }

    pub fn chance(&mut self, chance: f32) -> bool {
        self.random.f32() < chance
    }

    pub fn millis(&mut self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.random.u64(range))
    }

    pub fn pick<T>(&mut self, items: impl IntoIterator<Item = T>) -> Option<T> {
        let items: Vec<_> = items.into_iter().collect();
        self.random.choice(items)
    }

    pub fn note(&mut self, event: &'static str) {
        *self.tally.seen.entry(event).or_default() += 1;
    }
}
