//! Clients that wait for jobs to end: `wait`, `cancel` and `logs -f`.

use std::collections::BTreeSet;

use gpuyard_api::protocol::Reply;
use gpuyard_core::identity::Identity;
use gpuyard_core::job::{JobId, JobState};
use gpuyard_core::text::{count, list};
use gpuyard_core::units::Millis;
use gpuyard_probe::host;

use super::connections::Connection;
use super::views::Positions;
use super::{Daemon, log};
use crate::formats::store::GroupName;
use crate::job::Job;

const MOST_FAILURES_TOLD: usize = 20;
const MOST_NOTICES: usize = 20;
/// Of the jobs that cancelled ones have submitted.
const MOST_NAMED: usize = 200;

pub struct Wait {
    pub jobs: Vec<JobId>,
    /// The first this many of them may not have ended yet.
    open: usize,
    /// How many the client knows to be left.
    told: Option<usize>,
    purpose: Purpose,
}

pub enum Purpose {
    /// Only to learn of the end. The user isn't told the result.
    End,
    Results(Scope),
    Cancel(Option<GroupName>),
}

pub enum Scope {
    Named,
    Group(GroupName),
    /// The caller's jobs, or those that `parent` has submitted. `began` is an uptime.
    All {
        parent: Option<JobId>,
        began: Millis,
    },
}

impl Wait {
    pub fn new(jobs: Vec<JobId>, purpose: Purpose) -> Self {
        Self { open: jobs.len(), jobs, told: None, purpose }
    }
}

fn uid_of(caller: Option<&Identity>) -> Option<u32> {
    caller.map(|caller| caller.uid)
}

impl Daemon {
    pub(super) fn await_named(&self, jobs: Vec<JobId>, purpose: Purpose) -> Result<Wait, String> {
        jobs.iter().try_for_each(|job| self.find(*job).map(drop))?;
        Ok(Wait::new(jobs, purpose))
    }

    pub(super) fn await_group(&self, caller: Option<&Identity>, name: &str) -> Result<Wait, String> {
        let group = self.find_group(caller, name)?;
        let jobs =
            self.store.members(&group, true, JobId(0), usize::MAX).map_err(|error| error.to_string())?;
        Ok(Wait::new(jobs, Purpose::Results(Scope::Group(group))))
    }

    /// Its jobs are found once the turn's changes are on disk.
    pub(super) fn await_all(&self, attempt: Option<&str>, began: Millis) -> Wait {
        let scope = Scope::All { parent: attempt.and_then(|token| self.job_with_attempt(token)), began };
        Wait::new(Vec::new(), Purpose::Results(scope))
    }

    /// A mistyped id cancels nothing.
    pub(super) fn cancel_all(
        &mut self,
        connection: &mut Connection,
        mut jobs: Vec<JobId>,
        again: bool,
    ) -> Result<Wait, String> {
        jobs.sort();
        jobs.dedup();
        let states =
            jobs.iter().map(|job| Ok((*job, self.find(*job)?.state))).collect::<Result<Vec<_>, String>>()?;
        for (job, state) in
            states.into_iter().filter(|(_, state)| state.is_final() && !again).take(MOST_NOTICES)
        {
            connection.send(&Reply::Notice(format!("job {job} had already ended ({state})")));
        }
        // Later jobs go first, so that one that depends on another is cancelled in its own right.
        for job in jobs.iter().rev() {
            self.cancel(*job, &self.wish_of(connection.caller.as_ref(), *job));
        }
        Ok(Wait::new(jobs, Purpose::Cancel(None)))
    }

    pub(super) fn cancel_group(&mut self, connection: &mut Connection, name: &str) -> Result<Wait, String> {
        let group = self.find_group(connection.caller.as_ref(), name)?;
        let members = self
            .jobs
            .values()
            .filter(|job| !job.state.is_final() && job.group_name().as_ref() == Some(&group));
        let wait = self.cancel_all(connection, members.map(|job| job.id).collect(), true)?;
        Ok(Wait { purpose: Purpose::Cancel(Some(group)), ..wait })
    }

    fn has_ended(&self, job: JobId) -> bool {
        self.jobs.get(&job).is_none_or(|job| job.state.is_final())
    }

    /// `None` while the client must wait on.
    pub(super) fn answer_wait(
        &self,
        wait: &mut Wait,
        connection: &mut Connection,
        positions: &Positions,
        ticked: bool,
    ) -> Result<Option<Reply>, String> {
        let caller = uid_of(connection.caller.as_ref());
        wait.open -= wait.jobs[..wait.open].iter().rev().take_while(|job| self.has_ended(**job)).count();
        if wait.open == 0 {
            self.take_in_latecomers(wait, caller)?;
        }
        if wait.open > 0 {
            if ticked || wait.told.is_none() {
                self.tell_progress(wait, connection);
            }
            return Ok(None);
        }
        if let Some(problem) = self.journal.problem() {
            connection.send(&Reply::Notice(problem));
        }
        match &wait.purpose {
            Purpose::End => Ok(Some(Reply::Jobs { jobs: Vec::new(), more: false })),
            Purpose::Cancel(group) => {
                if let Some(notice) = self.describe_survivors(&wait.jobs) {
                    connection.send(&Reply::Notice(notice));
                }
                // Whoever cancels a group and submits to its name again is starting over.
                self.note_waited_for(caller, &[], group.iter().cloned().collect());
                Ok(Some(Reply::Jobs { jobs: Vec::new(), more: false }))
            }
            Purpose::Results(scope) => self.results(&wait.jobs, scope, connection, positions).map(Some),
        }
    }

    /// A job may have been rerun, or have joined the group, while the others were waited for.
    fn take_in_latecomers(&self, wait: &mut Wait, caller: Option<u32>) -> Result<(), String> {
        let Purpose::Results(scope) = &wait.purpose else { return Ok(()) };
        if !matches!(scope, Scope::Named) {
            let known: BTreeSet<_> = wait.jobs.iter().copied().collect();
            let last = known.last().copied().unwrap_or(JobId(0));
            // Those that have come and gone count too: a job that failed just before `wait --all` was typed, as much as one after.
            let later = match scope {
                Scope::Group(group) => self.store.members(group, true, last, usize::MAX),
                Scope::All { began, .. } => {
                    self.store.unreported_failures(caller.unwrap_or(0), host::uptime() - *began)
                }
                Scope::Named => Ok(Vec::new()),
            };
            let mut candidates: BTreeSet<_> = later.map_err(|error| error.to_string())?.into_iter().collect();
            candidates.extend(self.jobs.values().filter(|job| !job.state.is_final()).map(|job| job.id));
            // A `run` that has ended has given its own status, and is left to its group.
            let belongs = |job: &Job| {
                scope.has(job, caller)
                    && (matches!(scope, Scope::Group(_)) || !job.state.is_final() || job.client.is_none())
            };
            wait.jobs.extend(
                candidates.difference(&known).filter(|id| self.find(**id).is_ok_and(|job| belongs(&job))),
            );
        }
        wait.open = wait.jobs.iter().rposition(|job| !self.has_ended(*job)).map_or(0, |last| last + 1);
        if wait.open > 0 {
            wait.told = None;
        }
        Ok(())
    }

    fn tell_progress(&self, wait: &mut Wait, connection: &mut Connection) {
        let Purpose::Results(scope) = &wait.purpose else { return };
        if wait.told.is_none() && !matches!(scope, Scope::Named) {
            connection.send(&Reply::Watching(wait.jobs.len()));
        }
        let left = wait.jobs[..wait.open].iter().filter(|job| !self.has_ended(**job)).count();
        if wait.told.replace(left) != Some(left) {
            connection.send(&Reply::Left(left));
        }
    }

    /// The first of those that did not succeed, and whether there are more.
    fn results(
        &self,
        ids: &[JobId],
        scope: &Scope,
        connection: &mut Connection,
        positions: &Positions,
    ) -> Result<Reply, String> {
        let caller = uid_of(connection.caller.as_ref());
        let mut failures = Vec::new();
        let mut own_failures = Vec::new();
        let mut groups = BTreeSet::new();
        for id in ids {
            let job = self.find(*id)?;
            groups.extend(job.group_name());
            if job.state != JobState::Succeeded {
                failures.push(*id);
                own_failures.extend((job.uid() == caller).then_some(*id));
            }
        }
        let stored = |error: crate::Error| error.to_string();
        let mut forgotten = 0;
        let groups = match scope {
            Scope::Group(group) => {
                forgotten =
                    self.store.group(group).map_err(stored)?.map_or(0, |group| group.forgotten_others);
                vec![group.clone()]
            }
            Scope::All { parent: None, .. } => {
                self.store.groups_not_waited_for(caller.unwrap_or(0)).map_err(stored)?
            }
            _ => self.named_whole(groups, ids).map_err(stored)?,
        };
        if forgotten > 0 {
            let jobs = count(forgotten, "job");
            connection.send(&Reply::Notice(format!("of the group's jobs that have been forgotten (queue.keep_finished, queue.keep_for), {jobs} did not succeed")));
        }
        self.note_waited_for(caller, &own_failures, groups);
        let jobs = failures
            .iter()
            .take(MOST_FAILURES_TOLD)
            .map(|id| self.brief_view(*id, positions))
            .collect::<Result<_, _>>()?;
        Ok(Reply::Jobs { jobs, more: failures.len() > MOST_FAILURES_TOLD || forgotten > 0 })
    }

    /// The groups of which `ids` are every job. A loop that waits for each job in turn is still one group.
    fn named_whole(&self, groups: BTreeSet<GroupName>, ids: &[JobId]) -> crate::Result<Vec<GroupName>> {
        let named: BTreeSet<_> = ids.iter().collect();
        let mut whole = Vec::new();
        for group in groups.into_iter().filter(|_| named.len() > 1) {
            let members = self.store.members(&group, true, JobId(0), named.len() + 1)?;
            if members.len() > 1 && members.iter().all(|member| named.contains(member)) {
                whole.push(group);
            }
        }
        Ok(whole)
    }

    /// Only their owner's wait counts, and only for a group that has ended.
    fn note_waited_for(&self, caller: Option<u32>, failures: &[JobId], mut groups: Vec<GroupName>) {
        groups.retain(|group| group.0 == caller.unwrap_or(0) && !self.is_group_live(group));
        if !(failures.is_empty() && groups.is_empty())
            && let Err(error) = self.store.note_waited_for(failures, &groups)
        {
            log(error);
        }
    }

    /// Names the jobs that the cancelled ones, or theirs, have submitted, which go on.
    fn describe_survivors(&self, cancelled: &[JobId]) -> Option<String> {
        let mut related: BTreeSet<_> = cancelled.iter().copied().collect();
        let mut unrelated = BTreeSet::new();
        let mut survivors = Vec::new();
        for job in self.jobs.values().filter(|job| !job.state.is_final() && job.cancelling.is_none()) {
            let Some(parent) = job.parent.filter(|parent| !unrelated.contains(parent)) else { continue };
            let mut ancestors = std::iter::successors(Some(parent), |id| self.find(*id).ok()?.parent);
            if ancestors.any(|ancestor| related.contains(&ancestor)) {
                related.insert(parent);
                survivors.push(job);
            } else {
                unrelated.insert(parent);
            }
        }
        let ids = || survivors.iter().map(|job| job.id);
        let group = survivors.first()?.options.group.as_ref();
        let remedy = match group {
            Some(name)
                if survivors.len() > MOST_NAMED
                    && survivors.iter().all(|job| job.options.group.as_ref() == group) =>
            {
                format!("`gpuyard cancel --group {name}`")
            }
            _ => {
                let words: Vec<_> = ids().take(MOST_NAMED).map(|id| id.to_string()).collect();
                format!(
                    "`gpuyard cancel {}`{}",
                    words.join(" "),
                    if survivors.len() > MOST_NAMED { ", and so on," } else { "" }
                )
            }
        };
        Some(format!(
            "the cancelled work had submitted {}, which will go on: {}; {remedy} ends that too",
            count(survivors.len(), "job"),
            list(ids(), 12)
        ))
    }
}

impl Scope {
    fn has(&self, job: &Job, caller: Option<u32>) -> bool {
        match self {
            Self::Named => false,
            Self::Group(group) => job.group_name().as_ref() == Some(group),
            Self::All { parent, .. } => job.uid() == caller && (parent.is_none() || job.parent == *parent),
        }
    }
}
