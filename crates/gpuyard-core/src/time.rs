//! The two clocks that come with every event.

use std::ops::Add;
use std::time::Duration;

use crate::units::Millis;

/// A reading of the clock that nobody can set. It means nothing after a reboot.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(pub Duration);

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span))
    }
}

/// Waits go by the steady clock. What is stored or shown goes by the time of day, which can jump.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Now {
    pub steady: Moment,
    /// The time of day less the steady clock, in milliseconds. A jump is a change of this.
    pub offset: i64,
}

impl Now {
    /// Milliseconds since the Unix epoch.
    pub fn wall(self) -> Millis {
        shifted(self.steady.0.into(), self.offset)
    }

    pub fn since(self, earlier: Moment) -> Duration {
        self.steady.0.saturating_sub(earlier.0)
    }

    pub fn has_reached(self, moment: Moment) -> bool {
        self.steady >= moment
    }
}

pub fn shifted(moment: Millis, by: i64) -> Millis {
    Millis(moment.0.saturating_add_signed(by))
}
