//! What a user has had of the GPUs, by the hour.

use serde::{Deserialize, Serialize};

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

/// Whom and what a use is put down to.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Payer {
    pub user: String,
    /// The Unix group that the user counted as a member of.
    pub gid: Option<u32>,
    pub project: Option<String>,
    pub model: Option<String>,
}

/// What a report's rows are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Breakdown {
    User,
    Group,
    Project,
    Model,
    Hour,
}

/// In GPU-seconds, but for the energy and the waits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Use {
    pub booked: f64,
    pub outside: f64,
    pub idle: Option<f64>,
    pub joules: Option<f64>,
    /// How many jobs had their first start, and the seconds that they had waited.
    pub starts: u64,
    pub waited: f64,
    pub longest_wait: f64,
}

impl std::ops::AddAssign for Use {
    fn add_assign(&mut self, more: Self) {
        let both = |one: Option<f64>, other: Option<f64>| {
            one.into_iter().chain(other).reduce(|sum, part| sum + part)
        };
        self.booked += more.booked;
        self.outside += more.outside;
        self.starts += more.starts;
        self.waited += more.waited;
        self.longest_wait = self.longest_wait.max(more.longest_wait);
        self.idle = both(self.idle, more.idle);
        self.joules = both(self.joules, more.joules);
    }
}
