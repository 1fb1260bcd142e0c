//! Keeping the engine's forecast for as long as making it again would cost too much.

use std::cell::{Ref, RefCell};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gpuyard_core::engine::{self, PastJob};
use gpuyard_core::job::JobId;
use gpuyard_core::units::Millis;

use crate::daemon::shared::Shared;
use crate::formats::store::MOST_PAST_JOBS;
use crate::sys::clock;

/// One that takes less is made afresh for each turn's answers.
const CHEAP: Duration = Duration::from_millis(5);
/// Any other is kept for this many times as long as it took.
const KEPT_FOR_COSTS: u32 = 50;
/// The same for any, while no job or setting has changed.
const KEPT_UNCHANGED_FOR_COSTS: u32 = 2000;
const LONGEST_KEPT: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Forecast(RefCell<State>);

#[derive(Default)]
struct State {
    latest: engine::Forecast,
    /// When it was made, what that cost, and the engine's revision then.
    made: Option<(Instant, Duration, u64)>,
    past: BTreeMap<JobId, PastJob>,
    /// When those were last read, by the store's clock. Only jobs that have ended since then are read next.
    read_at: Millis,
}

impl Forecast {
    pub fn refresh(&self, shared: Shared) {
        let state = &mut *self.0.borrow_mut();
        let revision = shared.engine.revision();
        if let Some((when, cost, revision_then)) = state.made {
            let is_costly = cost > CHEAP && when.elapsed() < cost * KEPT_FOR_COSTS;
            let is_current = revision == revision_then
                && cost > CHEAP / 10
                && when.elapsed() < LONGEST_KEPT.min(cost * KEPT_UNCHANGED_FOR_COSTS);
            if is_costly || is_current {
                return;
            }
        }
        if let Ok(successes) = shared.store().successes_since(state.read_at, MOST_PAST_JOBS) {
            state.past.extend(successes);
            // Only this thread commits, so nothing has ended in between.
            state.read_at = shared.store().now();
        }
        while state.past.len() > MOST_PAST_JOBS {
            state.past.pop_first();
        }
        let began = clock::thread_time();
        state.latest = shared.engine.forecast(&state.past.values().collect::<Vec<_>>());
        let cost = clock::thread_time().saturating_sub(began);
        state.made = Some((Instant::now(), cost, revision));
    }

    pub fn latest(&self) -> Ref<'_, engine::Forecast> {
        Ref::map(self.0.borrow(), |state| &state.latest)
    }
}
