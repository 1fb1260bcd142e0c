//! Sharing the service's own time between its users.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gpuyard_core::identity::Identity;

use crate::sys::clock;

/// The daemon works for one user this long at a stretch, and beyond that for half of the time.
const STRETCH: Duration = Duration::from_millis(250);

/// For each user, when the time that the daemon has spent on them will have been earned.
#[derive(Default)]
pub struct Throttle(BTreeMap<u32, Instant>);

impl Throttle {
    /// `since` is a reading of [`clock::thread_time`].
    pub fn bill(&mut self, who: Option<&Identity>, since: Duration) {
        if let Some(who) = who {
            let busy_until = self.0.entry(who.uid).or_insert_with(Instant::now);
            *busy_until = Instant::now().max(*busy_until) + clock::thread_time().saturating_sub(since) * 2;
        }
    }

    /// When a user who has had too much of the daemon's time is served again.
    pub fn rests_until(&self, who: Option<&Identity>) -> Option<Instant> {
        self.0.get(&who?.uid)?.checked_sub(STRETCH * 2).filter(|until| *until > Instant::now())
    }
}
