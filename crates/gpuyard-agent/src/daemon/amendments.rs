//! Changing jobs after they were submitted: hold, release, priority and rerun.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use gpuyard_core::identity::Identity;
use gpuyard_core::job::{Change, JobId, JobState};

use super::Daemon;
use super::outcomes::never_succeeded;
use crate::job::{Dependencies, Job};

impl Daemon {
    /// Returns those that it changed.
    pub(super) fn amend(
        &mut self,
        caller: Option<&Identity>,
        mut jobs: Vec<JobId>,
        change: Change,
        strict: bool,
        again: bool,
    ) -> Result<Vec<JobId>, String> {
        jobs.sort();
        jobs.dedup();
        let chosen = match change {
            Change::Rerun => self.choose_reruns(&jobs, strict, again)?,
            _ => self.choose(jobs, change, strict && !again)?,
        };
        if change == Change::Rerun {
            self.rerun(caller, &chosen)?;
            return Ok(chosen);
        }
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
                Change::Rerun => {}
            }
        }
        Ok(chosen)
    }

    /// Queues all of them again, or none if `submit` would refuse one.
    fn rerun(&mut self, caller: Option<&Identity>, ids: &[JobId]) -> Result<(), String> {
        let most = self.config.current.queue.max_jobs;
        if self.jobs.len() + ids.len() > most {
            return Err(format!(
                "the queue holds {most} jobs at most; wait, cancel some, or raise queue.max_jobs"
            ));
        }
        let mut jobs = Vec::new();
        let mut counts: BTreeMap<u32, usize> = BTreeMap::new();
        for id in ids {
            let mut job = afresh(self.find(*id)?.into_owned());
            self.readmit(caller, &mut job)
                .map_err(|reason| format!("job {id} can't be rerun, so none was: {reason}"))?;
            if let Some(uid) = job.uid() {
                *counts.entry(uid).or_default() += 1;
            }
            jobs.push(job);
        }
        for (uid, more) in counts {
            self.check_room(uid, more)?;
        }
        for mut job in jobs {
            self.journal.changed(job.id);
            self.log_keeper.let_go(job.id);
            job.options.max_running = job
                .options
                .max_running
                .filter(|_| job.group_key().is_some_and(|key| self.scheduler.members_left(&key) == 0));
            self.share_with_group(job.uid(), &mut job.options);
            if let Some(group) = job.group_name() {
                self.journal.books.reopened_groups.insert(group, job.id);
            }
            self.enlist(job);
        }
        Ok(())
    }

    /// The limits and the machine may have changed since it was submitted.
    fn readmit(&self, caller: Option<&Identity>, job: &mut Job) -> Result<(), String> {
        if let Some((caller, owner)) = caller.zip(job.uid()) {
            self.check_terms(caller, owner, &mut job.request, &job.options)?;
        }
        // Without a reading, it is judged when one comes.
        if self.sensor.knows_the_machine() || job.request.gpus == Some(0) {
            job.needs = self.admit(job.owner.as_ref(), &job.request, job.options.means, job.grace)?;
        } else {
            job.needs = None;
        }
        Ok(())
    }

    /// When a request is sent again, the first try may have changed a job, so then no obstacle is an error.
    fn choose(&self, jobs: Vec<JobId>, change: Change, is_strict: bool) -> Result<Vec<JobId>, String> {
        let mut chosen = Vec::new();
        for id in jobs {
            match obstacle(&*self.find(id)?, change, true) {
                None => chosen.push(id),
                Some(obstacle) if is_strict => return Err(format!("job {id} {obstacle}")),
                Some(_) => {}
            }
        }
        Ok(chosen)
    }

    /// Those of `named` that can be rerun, and the jobs of the same owners that were cancelled for want of them.
    fn choose_reruns(&self, named: &[JobId], strict: bool, again: bool) -> Result<Vec<JobId>, String> {
        let Some(first) = named.first() else { return Ok(Vec::new()) };
        let mut candidates: BTreeSet<_> =
            self.store.blocked_after(*first).map_err(|error| error.to_string())?.into_iter().collect();
        candidates.extend(self.jobs.values().filter(|job| job.blocked_by.is_some()).map(|job| job.id));
        candidates.extend(named);
        let mut chosen = Vec::new();
        let mut owners = BTreeSet::new();
        let mut last: Option<Prospects> = None;
        // A job's dependencies have lower ids, so they are decided before it.
        for id in candidates {
            let is_named = named.binary_search(&id).is_ok();
            let job = match self.find(id) {
                Ok(job) => job,
                Err(unknown) if strict && is_named => return Err(unknown),
                Err(_) => continue,
            };
            let mut refusal = obstacle(&job, Change::Rerun, strict && is_named);
            if refusal.is_none() {
                let prospects = last
                    .take()
                    .filter(|last| last.are_those_of(&job))
                    .unwrap_or_else(|| self.prospects(&job, &chosen));
                refusal = prospects
                    .hopeless
                    .map(|other| format!("can't be rerun by itself: {}", never_succeeded(other)));
                let is_wanted = is_named || (prospects.follows_a_rerun && owners.contains(&job.uid()));
                last = Some(prospects);
                if refusal.is_none() && is_wanted {
                    chosen.push(id);
                    owners.insert(job.uid());
                }
            }
            if let Some(refusal) = refusal.filter(|_| strict && is_named && !again) {
                return Err(format!("job {id} {refusal}"));
            }
        }
        Ok(chosen)
    }

    fn prospects(&self, job: &Job, reruns: &[JobId]) -> Prospects {
        Prospects {
            dependencies: job.dependencies.clone(),
            blocked_by: job.blocked_by,
            hopeless: self.hopeless_dependency(job, reruns),
            follows_a_rerun: job.awaited().iter().any(|other| reruns.binary_search(other).is_ok()),
        }
    }
}

/// How the jobs that one waits for stand. The jobs of a sweep have the same, which are worked out once.
struct Prospects {
    dependencies: Option<Rc<Dependencies>>,
    blocked_by: Option<JobId>,
    hopeless: Option<JobId>,
    follows_a_rerun: bool,
}

impl Prospects {
    fn are_those_of(&self, job: &Job) -> bool {
        self.blocked_by == job.blocked_by
            && self.dependencies.as_ref().map(Rc::as_ptr) == job.dependencies.as_ref().map(Rc::as_ptr)
    }
}

/// The rest of a sentence that starts "job 7".
fn obstacle(job: &Job, change: Change, is_named: bool) -> Option<String> {
    let state = job.state;
    let can_rerun = matches!(state, JobState::Failed | JobState::Lost)
        || (state == JobState::Cancelled && (is_named || job.blocked_by.is_some()));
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
        Change::Hold | Change::Release | Change::Priority(_) | Change::Rerun => None,
    }
}

/// With its id, its log, and all its retries again.
fn afresh(ended: Job) -> Job {
    let restarts = ended.restarts + u32::from(ended.started.is_some());
    let Job {
        id,
        owner,
        request,
        options,
        needs,
        grace,
        affinity,
        moves,
        uuid,
        dependencies,
        parent,
        log_bytes,
        packed_log_bytes,
        ..
    } = ended;
    Job {
        owner,
        affinity,
        moves,
        uuid,
        dependencies,
        parent,
        log_bytes,
        packed_log_bytes,
        restarts,
        free_restarts: restarts,
        ..Job::new(id, request, options, None, needs, grace)
    }
}
