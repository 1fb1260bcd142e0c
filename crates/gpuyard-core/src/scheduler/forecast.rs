//! Running the queue forward, to see when its jobs would start.

use std::collections::{BTreeMap, BTreeSet};

use super::{Grant, Scheduler, Start, Trust};
use crate::inventory::DeviceKey;
use crate::job::JobId;
use crate::units::Millis;

/// What a forecast takes the future to be. No other job comes, none is moved, and all succeed.
pub trait Future {
    /// When a running job ends; `None` if nobody knows.
    fn end(&self, job: JobId, grant: &Grant) -> Option<Millis>;
    /// For how long a waiting job runs.
    fn length(&self, job: JobId) -> Option<Millis>;
    /// The parked jobs that are let go at a known time.
    fn begins(&self) -> Vec<(Millis, JobId)> {
        Vec::new()
    }
}

/// When and where a waiting job would start.
#[derive(Debug, Clone)]
pub struct Estimate {
    pub start: Millis,
    pub gpus: Vec<DeviceKey>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Happening {
    End(JobId),
    Begin(JobId),
}

impl Scheduler {
    /// Whether no job can be foreseen to start.
    pub fn is_at_a_standstill(&self, future: &impl Future) -> bool {
        let has_known_end = |job| self.grant_of(job).is_some_and(|grant| future.end(job, grant).is_some());
        !(self.has_news() || self.awaits_reading || self.cluster.running_jobs().any(has_known_end))
            && self.leaving.is_empty()
            && self.reservations.is_empty()
            && future.begins().is_empty()
    }

    /// When each waiting job would start, as far as that is known. `is_enough` is given each, and can cut it short.
    pub fn forecast(
        mut self,
        mut now: Millis,
        future: &impl Future,
        mut is_enough: impl FnMut(JobId) -> bool,
    ) -> BTreeMap<JobId, Estimate> {
        let end_of = |job| Some((future.end(job, self.grant_of(job)?)?, Happening::End(job)));
        let mut ahead: BTreeSet<_> = self.cluster.running_jobs().filter_map(end_of).collect();
        ahead.extend(future.begins().into_iter().map(|(moment, job)| (moment, Happening::Begin(job))));
        for job in self.leaving().collect::<Vec<_>>() {
            self.release_job(job);
        }
        self.keep_room(None);
        let trust = if self.driver_down { Trust::None } else { Trust::Current };
        let mut starts = BTreeMap::new();
        loop {
            while let Some((_, happening)) = ahead.first().filter(|(moment, _)| *moment <= now) {
                match *happening {
                    Happening::End(job) => {
                        self.finish(job, true);
                        self.release_job(job);
                    }
                    Happening::Begin(job) => self.set_parked(job, false),
                }
                ahead.pop_first();
            }
            for Start { job, grant, .. } in self.plan(now, trust) {
                starts.insert(job, Estimate { start: now, gpus: grant.devices().cloned().collect() });
                if is_enough(job) {
                    return starts;
                }
                ahead.extend(future.length(job).map(|length| (now + length, Happening::End(job))));
            }
            match ahead
                .first()
                .map(|(moment, _)| *moment)
                .into_iter()
                .chain(self.next_end_of_reservation())
                .min()
            {
                Some(next) if self.cluster.running_jobs().len() < self.entries.len() => now = next,
                _ => return starts,
            }
        }
    }
}
