//! Changing jobs after they were submitted: hold, release, priority and rerun.

use std::collections::BTreeMap;

use gpuyard_core::job::{JobId, JobState};

use super::Daemon;
use super::outcomes::never_succeeded;
use crate::job::Job;
use crate::protocol::Change;

impl Daemon {
    /// Returns those that it changed.
    pub(super) fn amend(
        &mut self,
        mut jobs: Vec<JobId>,
        change: Change,
        strict: bool,
        again: bool,
    ) -> Result<Vec<JobId>, String> {
        jobs.sort();
        jobs.dedup();
        let mut chosen = Vec::new();
        for id in jobs {
            match self.obstacle(&*self.find(id)?, change, strict, &chosen) {
                None => chosen.push(id),
                // The first try may have changed it.
                Some(obstacle) if strict && !again => return Err(format!("job {id} {obstacle}")),
                Some(_) => {}
            }
        }
        let most = self.config.current.queue.max_jobs;
        if change == Change::Rerun && self.jobs.len() + chosen.len() > most {
            return Err(format!(
                "the queue holds {most} jobs at most; wait, cancel some, or raise queue.max_jobs"
            ));
        }
        let mut reruns: BTreeMap<u32, usize> = BTreeMap::new();
        for id in chosen.iter().filter(|_| change == Change::Rerun) {
            self.find(*id)?.uid().into_iter().for_each(|uid| *reruns.entry(uid).or_default() += 1);
        }
        reruns.into_iter().try_for_each(|(uid, more)| self.check_room(uid, more))?;
        for id in chosen.iter().copied() {
            self.journal.changed(id);
            match change {
                Change::Hold | Change::Release => {
                    self.jobs.entry(id).and_modify(|job| job.is_held = change == Change::Hold);
                    self.unpark(id);
                }
                Change::Priority(priority) => {
                    self.jobs.entry(id).and_modify(|job| job.options.priority = priority);
                    self.scheduler.set_priority(id, priority);
                }
                Change::Rerun => {
                    let mut job = afresh(self.find(id)?.into_owned());
                    job.options.max_running = job.options.max_running.filter(|_| {
                        job.group_key().is_some_and(|key| self.scheduler.members_left(&key) == 0)
                    });
                    self.share_with_group(job.uid(), &mut job.options);
                    self.enlist(job);
                }
            }
        }
        Ok(chosen)
    }

    /// The rest of a sentence that starts "job 7". `chosen` are changed before it, and are in order.
    fn obstacle(&self, job: &Job, change: Change, is_named: bool, chosen: &[JobId]) -> Option<String> {
        let state = job.state;
        let can_rerun =
            matches!(state, JobState::Failed | JobState::Lost) || (is_named && state == JobState::Cancelled);
        match change {
            Change::Hold if state != JobState::Queued => {
                Some(format!("isn't queued ({state}), so it can't be held"))
            }
            Change::Release if !job.is_held => Some("isn't held".to_owned()),
            Change::Priority(_) if state.is_final() => Some(format!("has ended ({state})")),
            Change::Rerun if !can_rerun => Some(format!("hasn't failed ({state}), so it isn't run again")),
            Change::Rerun if job.adopted.is_some() => {
                Some("was adopted, so its environment is unknown; submit it yourself".to_owned())
            }
            Change::Rerun if job.client.is_some() => Some(
                "was started by `gpuyard run`, which stores no environment; run it again yourself".to_owned(),
            ),
            Change::Rerun => {
                let is_hopeless = |other: &&JobId| {
                    chosen.binary_search(other).is_err()
                        && self
                            .find(**other)
                            .is_ok_and(|other| other.state.is_final() && other.state != JobState::Succeeded)
                };
                job.options
                    .after
                    .iter()
                    .find(is_hopeless)
                    .map(|other| format!("can't be rerun by itself: {}", never_succeeded(*other)))
            }
            Change::Hold | Change::Release | Change::Priority(_) => None,
        }
    }
}

/// With its id, its log, and all its retries again.
fn afresh(ended: Job) -> Job {
    let restarts = ended.restarts + u32::from(ended.started.is_some());
    let Job { id, owner, request, options, needs, grace, affinity, moves, .. } = ended;
    Job {
        owner,
        affinity,
        moves,
        restarts,
        free_restarts: restarts,
        ..Job::new(id, request, options, None, needs, grace)
    }
}
