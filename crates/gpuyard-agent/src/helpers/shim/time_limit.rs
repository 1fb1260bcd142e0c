//! How much of its time a job has used. That stands still while the job is suspended.

use std::time::{Duration, Instant};

use gpuyard_core::units::Millis;

pub struct TimeLimit {
    pub limit: Option<Millis>,
    /// Before it last went on.
    spent: Duration,
    running_since: Option<Instant>,
}

impl TimeLimit {
    pub fn start(limit: Option<Millis>, spent: Millis) -> Self {
        Self { limit, spent: spent.as_duration(), running_since: Some(Instant::now()) }
    }

    pub fn set_running(&mut self, runs: bool) {
        if runs {
            self.running_since.get_or_insert_with(Instant::now);
        } else if let Some(since) = self.running_since.take() {
            self.spent += since.elapsed();
        }
    }

    pub fn ends_at(&self) -> Option<Instant> {
        self.running_since?.checked_add(self.limit?.as_duration().saturating_sub(self.spent))
    }
}
