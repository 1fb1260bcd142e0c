//! What a user has had of the GPUs, by the hour.

use crate::units::Millis;

/// In milliseconds.
pub const HOUR: u64 = 3_600_000;

/// Counted from the Unix epoch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hour(pub u64);

impl Hour {
    pub fn of(moment: Millis) -> Self {
        Self(moment.0 / HOUR)
    }

    pub fn middle(self) -> Millis {
        Millis(self.0 * HOUR + HOUR / 2)
    }
}

/// In GPU-seconds, but for the energy.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Use {
    pub booked: f64,
    pub outside: f64,
    pub idle: Option<f64>,
    pub joules: Option<f64>,
}

impl std::ops::AddAssign for Use {
    fn add_assign(&mut self, more: Self) {
        let both = |one: Option<f64>, other: Option<f64>| {
            one.into_iter().chain(other).reduce(|sum, part| sum + part)
        };
        self.booked += more.booked;
        self.outside += more.outside;
        self.idle = both(self.idle, more.idle);
        self.joules = both(self.joules, more.joules);
    }
}
