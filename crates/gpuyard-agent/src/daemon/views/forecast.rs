//! Keeping the engine's forecast for as long as making it again would cost too much.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gpuyard_core::engine::PastJob;
use gpuyard_core::job::JobId;
use gpuyard_core::units::Millis;

use crate::daemon::shared::Shared;
use crate::sys::clock;

const MOST_PAST_JOBS: usize = 2000;
/// One that takes less is made afresh for each turn's answers.
const CHEAP: Duration = Duration::from_millis(5);
/// Any other is kept for this many times as long as it took.
const KEPT_FOR_COSTS: u32 = 50;

#[derive(Default)]
pub struct Forecast(RefCell<State>);

#[derive(Default)]
struct State {
    starts: BTreeMap<JobId, Millis>,
    kept_until: Option<Instant>,
    past: BTreeMap<JobId, PastJob>,
    /// When the last of those ended, by the store's clock.
    last_end: i64,
}

impl Forecast {
    pub fn refresh(&self, shared: Shared) {
        let state = &mut *self.0.borrow_mut();
        if state.kept_until.is_some_and(|until| Instant::now() < until) {
            return;
        }
        for (id, ended, job) in
            shared.store().successes_since(state.last_end, MOST_PAST_JOBS).unwrap_or_default()
        {
            state.last_end = state.last_end.max(ended);
            state.past.insert(id, job);
        }
        while state.past.len() > MOST_PAST_JOBS {
            state.past.pop_first();
        }
        let began = clock::thread_time();
        state.starts = shared.engine.forecast(&state.past.values().collect::<Vec<_>>());
        let cost = clock::thread_time().saturating_sub(began);
        state.kept_until = (cost > CHEAP).then(|| Instant::now() + cost * KEPT_FOR_COSTS);
    }

    pub fn start_of(&self, job: JobId) -> Option<Millis> {
        self.0.borrow().starts.get(&job).copied()
    }
}
