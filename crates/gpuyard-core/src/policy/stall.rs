//! Noticing that a job has stalled or gone idle, for its owner's notifications.

use crate::job::NotifyEvent;
use crate::metrics::usage::Consumer;
use crate::phases::Verdict;
use crate::time::{Moment, Now};
use crate::units::Millis;

#[derive(Debug, Default)]
pub struct StallDetector {
    /// The attempt's count of steps, and since when it has had that.
    progress: Option<(u64, Moment)>,
    is_stalled: bool,
    is_idle: bool,
}

impl StallDetector {
    /// What has begun with this sample, and how to say so.
    pub fn observe(&mut self, usage: &Consumer, stall_after: Millis, now: Now) -> Vec<(NotifyEvent, String)> {
        let steps = usage.training.as_ref().map(|training| training.steps).filter(|steps| *steps > 0);
        if steps != self.progress.map(|(steps, _)| steps) {
            self.progress = steps.map(|steps| (steps, now.steady));
        }
        let stall = match (&usage.training, self.progress) {
            (Some(training), _) if training.verdict == Verdict::StalledCollective => {
                Some(training.evidence.clone())
            }
            (_, Some((steps, since))) if now.since(since) >= stall_after.as_duration() => {
                Some(format!("it has taken no step for {stall_after}, after step {steps}"))
            }
            _ => None,
        };

        let mut news = Vec::new();
        let was_stalled = std::mem::replace(&mut self.is_stalled, stall.is_some());
        if let Some(reason) = stall.filter(|_| !was_stalled) {
            news.push((NotifyEvent::Stall, reason));
        }
        if usage.held_idle && !self.is_idle {
            news.push((NotifyEvent::Idle, "it holds a GPU and does nothing on it".to_owned()));
        }
        self.is_idle = usage.held_idle;
        news
    }
}
