//! `--after` and `--after-group`: finding the jobs that a submission waits for, and whether one has failed already.

use std::rc::Rc;

use gpuyard_core::identity::Identity;
use gpuyard_core::job::{JobId, JobState};

use super::Daemon;
use super::outcomes::never_succeeded;
use crate::job::{Dependencies, Job};

/// Why a job can never start.
pub struct Blocker {
    pub job: JobId,
    pub reason: String,
}

impl Daemon {
    pub(super) fn resolve_dependencies(
        &self,
        caller: Option<&Identity>,
        named: Vec<JobId>,
        groups: &[String],
    ) -> Result<(Option<Rc<Dependencies>>, Option<Blocker>), String> {
        let mut members = Vec::new();
        let mut suspects = named.clone();
        let mut blocker = None;
        for name in groups {
            let group = self.find_group(caller, name).map_err(|reason| format!("--after-group: {reason}"))?;
            let mut read = || -> crate::Result<_> {
                members.extend(self.store.members(&group, true, JobId(0), usize::MAX)?);
                suspects.extend(self.store.unsuccessful_members(&group)?);
                self.store.group(&group)
            };
            if read().map_err(|error| error.to_string())?.is_some_and(|stored| stored.forgotten_others > 0) {
                // No job has this id, so no rerun ever clears it.
                let reason = format!("it was to run after group {name}, of which a job did not succeed");
                blocker = Some(Blocker { job: JobId(0), reason });
            }
        }
        // These may have ended since the last commit.
        suspects.extend(members.iter().filter(|id| self.jobs.contains_key(id)));
        for id in suspects {
            let state = self.find(id).map_err(|reason| format!("--after: {reason}"))?.state;
            if state.is_final() && state != JobState::Succeeded && blocker.is_none() {
                blocker = Some(Blocker { job: id, reason: never_succeeded(id) });
            }
        }
        let Some(dependencies) = Dependencies::new(named, members) else { return Ok((None, blocker)) };
        // A loop of submits names the same jobs each time.
        let last = self.last_dependent.and_then(|id| self.jobs.get(&id)?.dependencies.clone());
        Ok((
            Some(last.filter(|last| **last == dependencies).unwrap_or_else(|| Rc::new(dependencies))),
            blocker,
        ))
    }

    /// The job that was enlisted last, if that still waits for the very list that this one has.
    pub(super) fn sibling_of(&self, job: &Job) -> Option<JobId> {
        let last = self.jobs.get(&self.last_dependent?).filter(|last| !last.state.is_final())?;
        Rc::ptr_eq(last.dependencies.as_ref()?, job.dependencies.as_ref()?).then_some(last.id)
    }

    /// The first of a job's dependencies that has ended without succeeding, and is not among `reruns`, which are in order.
    pub(super) fn hopeless_dependency(&self, job: &Job, reruns: &[JobId]) -> Option<JobId> {
        let is_forgotten = |id: &JobId| self.find(*id).is_err();
        let has_failed = |id: &JobId| {
            reruns.binary_search(id).is_err()
                && self
                    .find(*id)
                    .is_ok_and(|other| other.state.is_final() && other.state != JobState::Succeeded)
        };
        job.blocked_by.filter(is_forgotten).or_else(|| job.awaited().iter().copied().find(has_failed))
    }
}
