//! When waiting jobs will probably start. Nothing is ever decided by how long jobs usually take.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Engine;
use crate::job::{Job, JobId};
use crate::scheduler::{Estimate, Future, Grant, Scheduler, Submission};
use crate::units::Millis;

/// Jobs beyond this many get no estimate, which bounds the cost.
const MOST_STARTS: usize = 5000;

/// A job that has succeeded.
#[derive(Debug, Clone)]
pub struct PastJob {
    pub uid: u32,
    pub command_digest: Option<u64>,
    pub group: Option<String>,
    pub length: Millis,
}

struct Expectation<'a> {
    engine: &'a Engine,
    /// The median lengths, by owner and command or group.
    commands: BTreeMap<(u32, u64), Millis>,
    groups: BTreeMap<(u32, String), Millis>,
    /// Stands for every job that the engine doesn't have.
    newcomer: Option<&'a Job>,
}

/// What a forecast says.
#[derive(Debug, Default)]
pub struct Forecast {
    pub starts: BTreeMap<JobId, Estimate>,
    /// Of running jobs, and of those that have a start.
    pub ends: BTreeMap<JobId, Millis>,
}

/// How jobs would fare if they were submitted now.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Prospect {
    /// How long the first few would wait, as far as that is known. The shortest comes first.
    pub waits: Vec<Millis>,
    /// How many of the GPUs suit them.
    pub gpus: usize,
    /// How many GPUs the jobs that run or wait have asked for.
    pub demand: usize,
}

fn medians<Key: Ord>(lengths: impl Iterator<Item = (Key, Millis)>) -> BTreeMap<Key, Millis> {
    let mut all: BTreeMap<Key, Vec<Millis>> = BTreeMap::new();
    for (key, length) in lengths {
        all.entry(key).or_default().push(length);
    }
    let median = |mut lengths: Vec<Millis>| {
        lengths.sort();
        lengths[lengths.len() / 2]
    };
    all.into_iter().map(|(key, lengths)| (key, median(lengths))).collect()
}

impl<'a> Expectation<'a> {
    fn new(engine: &'a Engine, past: &[&PastJob]) -> Self {
        Self {
            engine,
            newcomer: None,
            commands: medians(
                past.iter().filter_map(|job| Some(((job.uid, job.command_digest?), job.length))),
            ),
            groups: medians(past.iter().filter_map(|job| Some(((job.uid, job.group.clone()?), job.length)))),
        }
    }

    /// What is left of the time that such jobs take, after what it ran before its last start.
    fn usual_rest(&self, job: &Job) -> Option<Millis> {
        let by_command =
            job.command_digest.and_then(|digest| self.commands.get(&(job.uid().unwrap_or(0), digest)));
        let usual = by_command.or_else(|| self.groups.get(&job.group_name()?))?;
        (*usual > job.time_spent).then(|| *usual - job.time_spent)
    }
}

impl Future for Expectation<'_> {
    fn end(&self, id: JobId, grant: &Grant) -> Option<Millis> {
        let job = self.engine.jobs.get(id)?;
        let now = self.engine.now.wall();
        if job.cancelling().is_some() {
            return Some(now);
        }
        // One that has outlasted its like says nothing more of its end.
        let usual = self
            .usual_rest(job)
            .zip(job.started)
            .map(|(rest, started)| started + rest)
            .filter(|end| *end > now);
        usual.into_iter().chain(grant.until.map(|until| until - job.grace)).min()
    }

    fn length(&self, id: JobId) -> Option<Millis> {
        let job = self.engine.jobs.get(id).map(|job| &**job).or(self.newcomer)?;
        self.usual_rest(job).into_iter().chain(job.request.time.map(|limit| limit - job.time_spent)).min()
    }

    fn begins(&self) -> Vec<(Millis, JobId)> {
        let is_held = |id: JobId| self.engine.jobs.get(id).is_some_and(|job| job.is_held());
        self.engine
            .intake
            .begins
            .iter()
            .filter(|(id, _)| !is_held(**id))
            .map(|(id, begin)| (*begin, *id))
            .collect()
    }
}

impl Engine {
    /// While this stays the same, only time and the GPUs themselves can change a forecast.
    pub fn revision(&self) -> u64 {
        self.jobs.revision() + self.settings_revision
    }

    /// By time limits, and by how long `past` jobs with the same command or group have taken.
    pub fn forecast(&self, past: &[&PastJob]) -> Forecast {
        let future = Expectation::new(self, past);
        let end_of = |job: &JobId| Some((*job, future.end(*job, self.scheduler.grant_of(*job)?)?));
        let mut forecast =
            Forecast { starts: BTreeMap::new(), ends: self.watches.keys().filter_map(end_of).collect() };
        // Copying a long queue takes a while, and tells nothing if nothing is known to happen.
        if self.scheduler.jobs().count() > self.watches.len() && !self.scheduler.is_at_a_standstill(&future) {
            forecast.starts = self.forecast_on(self.scheduler.clone(), &future);
        }
        for (job, estimate) in &forecast.starts {
            forecast.ends.extend(future.length(*job).map(|length| (*job, estimate.start + length)));
        }
        forecast
    }

    pub(super) fn forecast_by_limits(&self, scheduler: Scheduler) -> BTreeMap<JobId, Millis> {
        let starts = self.forecast_on(scheduler, &Expectation::new(self, &[]));
        starts.into_iter().map(|(job, estimate)| (job, estimate.start)).collect()
    }

    /// For `count` jobs like one that has passed the gate. The scheduler must know its owner.
    pub(super) fn prospect(&self, job: &Job, count: usize, past: &[PastJob]) -> Prospect {
        let Some(needs) = &job.needs else { return Prospect::default() };
        let mut scheduler = self.scheduler.clone();
        for id in (job.id.0..).map(JobId).take(count.min(MOST_STARTS)) {
            let (owner, priority) = (job.uid().unwrap_or(0), job.options.priority);
            scheduler.submit(Submission { owner, priority, ..Submission::new(id, needs.clone()) });
        }
        let future =
            Expectation { newcomer: Some(job), ..Expectation::new(self, &past.iter().collect::<Vec<_>>()) };
        let starts = self.forecast_on(scheduler, &future);
        let suited = self.scheduler.accounts().filter(|account| {
            account.problem().is_none() && needs.portion(&account.device, &account.key).is_some()
        });
        Prospect {
            waits: starts.range(job.id..).map(|(_, estimate)| estimate.start - self.now.wall()).collect(),
            gpus: suited.count(),
            demand: self.jobs.live().filter_map(|job| Some(job.needs.as_ref()?.gpus as usize)).sum(),
        }
    }

    fn forecast_on(&self, scheduler: Scheduler, future: &Expectation) -> BTreeMap<JobId, Estimate> {
        let mut starts = 0;
        scheduler.forecast(self.now.wall(), future, |_| {
            starts += 1;
            starts == MOST_STARTS
        })
    }
}
