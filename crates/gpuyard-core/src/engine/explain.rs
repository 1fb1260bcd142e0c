//! What the engine can say of its jobs, without changing anything.

use std::rc::Rc;
use std::time::Duration;

use super::Engine;
use super::watch::Link;
use crate::group::GroupName;
use crate::job::{Job, JobId, MoveTally, Suspension};
use crate::metrics::usage::Consumer;
use crate::policy::limits::Caps;
use crate::scheduler::{Shortage, Wait};
use crate::selector;
use crate::text::count;
use crate::time::Now;
use crate::units::Millis;

/// What is wrong that an administrator should know of.
#[derive(Debug, Default)]
pub struct Problems {
    pub exclusion: Option<String>,
    pub renumbering: Option<String>,
    pub driver: Option<String>,
    /// The latest changes are not on disk.
    pub commit: Option<String>,
    /// No job can be started.
    pub starts: Option<String>,
}

impl Engine {
    /// Those that have an attempt, in order of id.
    pub fn started_jobs(&self) -> impl Iterator<Item = &Rc<Job>> {
        self.watches.keys().filter_map(|id| self.jobs.get(*id))
    }

    /// As of the last sample.
    pub fn usage_of(&self, id: JobId) -> Option<&Consumer> {
        self.watches.get(&id)?.usage.as_deref()
    }

    /// Whether the job's attempt waits for its `run` to start it.
    pub fn is_offered(&self, id: JobId) -> bool {
        self.watches.get(&id).is_some_and(|watch| matches!(watch.link, Link::Offered { .. }))
    }

    /// How long this engine has run.
    pub fn age(&self) -> Duration {
        self.now.since(self.started)
    }

    pub fn started_at(&self) -> Millis {
        Now { steady: self.started, ..self.now }.wall()
    }

    pub fn last_id(&self) -> JobId {
        self.intake.last_id
    }

    /// The groups that have jobs yet to end.
    pub fn live_groups(&self) -> impl Iterator<Item = &GroupName> {
        self.groups.names()
    }

    pub fn is_group_live(&self, name: &GroupName) -> bool {
        self.groups.is_live(name)
    }

    /// When the server is to be empty.
    pub fn closes_at(&self) -> Option<Millis> {
        self.placement.closes_at
    }

    /// What a user's jobs have booked now, and how many of them run.
    pub fn held_by(&self, uid: u32) -> Caps {
        let jobs = self.started_jobs().filter(|job| job.uid() == Some(uid));
        let attempts: Vec<_> = jobs.filter_map(|job| job.attempt()).collect();
        Caps {
            milli_gpus: Some(
                attempts.iter().map(|attempt| (attempt.charge.gpus * 1000.0).round() as u64).sum(),
            ),
            cpus: Some(attempts.iter().map(|attempt| attempt.grant.cpus).sum()),
            ram: Some(attempts.iter().map(|attempt| attempt.grant.ram).sum()),
            running: Some(attempts.len()),
        }
    }

    pub fn move_tallies(&self) -> Vec<MoveTally> {
        self.moves.tallies()
    }

    pub fn commit_problem(&self) -> Option<String> {
        self.pending.problem()
    }

    pub fn problems(&self) -> Problems {
        let inventory = self.driver.for_admission(self.now);
        let unknown =
            inventory.and_then(|inventory| selector::first_unknown(&self.settings.exclude, inventory));
        Problems {
            exclusion: unknown
                .map(|unknown| format!("gpus.exclude has {unknown}, which names no one GPU here")),
            renumbering: self.driver.inventory().and_then(|inventory| inventory.renumbering()),
            driver: self.driver.fault().map(str::to_owned),
            commit: self.pending.problem(),
            starts: self.placement.stalled_by().map(str::to_owned),
        }
    }

    /// `None` for a job that runs or has ended.
    pub fn wait_of(&self, id: JobId) -> Option<Wait> {
        self.scheduler.explain(id, self.now.wall())
    }

    /// Why a job waits, or what its move is at. `wait` is from [`Engine::wait_of`].
    pub fn describe(&self, job: &Job, wait: Option<&Wait>) -> Option<String> {
        let id = job.id;
        if job.is_held() {
            return Some(format!("it is held; `gpuyard release {id}` lets it start"));
        }
        if let Some(active_move) = job.active_move() {
            let cancelled = job.cancelling().map(|_| "it is being cancelled".to_owned());
            let held_up = self.driver.fault().map(|fault| format!("it is held up, because {fault}"));
            return Some(match cancelled.or(self.moves.stuck(id).map(str::to_owned)).or(held_up) {
                Some(trouble) => format!("{}; {trouble}", active_move.record),
                None => active_move.record.to_string(),
            });
        }
        let Some(Suspension { reason, wakes }) = job.suspension() else {
            return wait.map(|wait| self.describe_wait(job, wait));
        };
        Some(match wait {
            _ if !wakes => format!("{reason}; `gpuyard resume {id}` lets it go on"),
            Some(wait) if !self.moves.is_backing_off(id) => {
                format!("{reason}; to resume: {}", self.describe_wait(job, wait))
            }
            _ => format!("{reason}; it is tried again soon"),
        })
    }

    pub(super) fn describe_wait(&self, job: &Job, wait: &Wait) -> String {
        match wait {
            Wait::Driver if let Some(fault) = self.driver.fault() => {
                format!("GPU jobs are held, because {fault}")
            }
            Wait::Starting if let Some(cause) = self.placement.stalled_by() => {
                format!("no job can be started: {cause}")
            }
            Wait::Gpus { .. } if self.driver.inventory().is_none() => Wait::Driver.to_string(),
            Wait::Parked if self.intake.begins.contains_key(&job.id) => {
                "its --begin has yet to come".to_owned()
            }
            Wait::Parked if let Some(cause) = self.users.postponement(job) => {
                format!("its owner's jobs can't be started: {cause}")
            }
            Wait::Host { shortage: Shortage::Running(most), .. } if *most < self.settings.max_running => {
                let (_, limit) = &self.placement.host_reading.capacity;
                format!("{} may run at once, since the daemon is limited to {limit}", count(*most, "job"))
            }
            _ => wait.to_string(),
        }
    }
}
