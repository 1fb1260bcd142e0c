//! Clients that wait for jobs to end: `wait`, `cancel` and `logs -f`.

use std::collections::BTreeSet;

use gpuyard_api::protocol::Reply;
use gpuyard_core::group::GroupName;
use gpuyard_core::job::{Job, JobId, JobState};
use gpuyard_core::rejection::Rejection;
use gpuyard_core::text::{count, list};
use gpuyard_core::units::Millis;
use gpuyard_probe::host;

use super::connections::Client;
use crate::daemon::shared::Shared;
use crate::daemon::views::Views;

const MOST_FAILURES_TOLD: usize = 20;
/// Of the jobs that cancelled ones have submitted.
const MOST_NAMED: usize = 200;

pub struct Wait {
    jobs: Vec<JobId>,
    /// The first this many of them may not have ended yet.
    open: usize,
    /// How many the client knows to be left.
    told: Option<usize>,
    goal: Goal,
}

pub enum Goal {
    /// Only to learn of the end. The user isn't told the result.
    End,
    /// To learn which have ended, as soon as one has.
    First,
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

impl Scope {
    fn has(&self, job: &Job, caller: Option<u32>) -> bool {
        match self {
            Self::Named => false,
            Self::Group(group) => job.group_name().as_ref() == Some(group),
            // A `run` that has ended has given its own status.
            Self::All { parent, .. } => {
                job.uid() == caller
                    && (parent.is_none() || job.parent == *parent)
                    && !(job.has_ended() && job.is_foreground())
            }
        }
    }
}

fn has_ended(shared: Shared, job: JobId) -> bool {
    shared.engine.jobs().get(job).is_none_or(|job| job.has_ended())
}

impl Wait {
    pub fn new(jobs: Vec<JobId>, goal: Goal) -> Self {
        Self { open: jobs.len(), jobs, told: None, goal }
    }

    pub fn jobs(&self) -> &[JobId] {
        &self.jobs
    }

    /// `None` while the client must wait on.
    pub fn answer(
        &mut self,
        views: &Views,
        client: &mut Client,
        ticked: bool,
    ) -> Result<Option<Reply>, Rejection> {
        let shared = views.shared;
        if let Goal::First = self.goal
            && let Some(ended) = in_order_of_end(shared, &self.jobs)?
        {
            return Ok(Some(Reply::Ids(ended)));
        }
        self.open -= self.jobs[..self.open].iter().rev().take_while(|job| has_ended(shared, **job)).count();
        if self.open == 0 {
            self.take_in_latecomers(shared, client.uid())?;
        }
        if self.open > 0 {
            if ticked || self.told.is_none() {
                self.tell_progress(shared, client);
            }
            return Ok(None);
        }
        if let Some(problem) = shared.engine.commit_problem() {
            client.tell(problem);
        }
        match &self.goal {
            Goal::End | Goal::First => {}
            Goal::Cancel(group) => {
                if let Some(notice) = describe_survivors(shared, &self.jobs) {
                    client.tell(notice);
                }
                // Whoever cancels a group and submits to its name again is starting over.
                note_waited_for(shared, client.uid(), &[], group.iter().cloned().collect());
            }
            Goal::Results(scope) => return results(views, client, &self.jobs, scope).map(Some),
        }
        Ok(Some(Reply::Jobs { jobs: Vec::new(), more: false }))
    }

    /// A job may have been rerun, or have joined the group, while the others were waited for.
    fn take_in_latecomers(&mut self, shared: Shared, caller: Option<u32>) -> Result<(), Rejection> {
        let Goal::Results(scope) = &self.goal else { return Ok(()) };
        // Those that have come and gone count too: a job that failed just before `wait --all` was typed, as much as one after.
        let later = match scope {
            Scope::Named => None,
            Scope::Group(group) => {
                let last = self.jobs.iter().copied().max().unwrap_or_default();
                Some(shared.store().members(group, true, last, usize::MAX)?)
            }
            Scope::All { began, .. } => {
                Some(shared.store().unreported_failures(caller.unwrap_or(0), host::uptime() - *began)?)
            }
        };
        if let Some(later) = later {
            let known: BTreeSet<_> = self.jobs.iter().copied().collect();
            let candidates: BTreeSet<_> =
                later.into_iter().chain(shared.engine.jobs().live().map(|job| job.id)).collect();
            let belongs = |id: &&JobId| shared.find(**id).is_ok_and(|job| scope.has(&job, caller));
            self.jobs.extend(candidates.difference(&known).filter(belongs));
        }
        self.open = self.jobs.iter().rposition(|job| !has_ended(shared, *job)).map_or(0, |last| last + 1);
        if self.open > 0 {
            self.told = None;
        }
        Ok(())
    }

    fn tell_progress(&mut self, shared: Shared, client: &mut Client) {
        if matches!(self.goal, Goal::End | Goal::Cancel(_)) {
            return;
        }
        if self.told.is_none() && matches!(self.goal, Goal::Results(Scope::Group(_) | Scope::All { .. })) {
            client.send(&Reply::Watching(self.jobs.len()));
        }
        let left = self.jobs[..self.open].iter().filter(|job| !has_ended(shared, **job)).count();
        if self.told.replace(left) != Some(left) {
            client.send(&Reply::Left(left));
        }
    }
}

/// Those that have ended; `None` if none has.
fn in_order_of_end(shared: Shared, jobs: &[JobId]) -> Result<Option<Vec<JobId>>, Rejection> {
    let mut ended = Vec::new();
    for id in jobs.iter().filter(|id| has_ended(shared, **id)) {
        ended.push((shared.find(*id)?.ending().map(|ending| ending.at), *id));
    }
    ended.sort();
    ended.dedup();
    Ok((!ended.is_empty()).then(|| ended.into_iter().map(|(_, id)| id).collect()))
}

/// The first of those that did not succeed, and whether there are more.
fn results(views: &Views, client: &mut Client, ids: &[JobId], scope: &Scope) -> Result<Reply, Rejection> {
    let shared = views.shared;
    let caller = client.uid();
    let mut failures = Vec::new();
    let mut own_failures = Vec::new();
    let mut groups = BTreeSet::new();
    let mut on_other_code = Vec::new();
    for id in ids {
        let job = shared.find(*id)?;
        if job.uid() == caller && job.found_code.as_ref().is_some_and(|found| found.has_changed) {
            on_other_code.push(*id);
        }
        groups.extend(job.group_name());
        if job.label() != JobState::Succeeded {
            failures.push(*id);
            if job.uid() == caller {
                own_failures.push(*id);
            }
        }
    }
    if !on_other_code.is_empty() {
        client.tell(format!(
            "the code had changed by the time that {} started ({}); --snapshot runs it as it was submitted",
            count(on_other_code.len(), "job"),
            list(&on_other_code, 12)
        ));
    }
    let mut forgotten = 0;
    let groups = match scope {
        Scope::Group(group) => {
            forgotten = shared.store().group(group)?.map_or(0, |group| group.forgotten_others);
            vec![group.clone()]
        }
        Scope::All { parent: None, .. } => shared.store().groups_not_waited_for(caller.unwrap_or(0))?,
        _ => named_whole(shared, groups, ids)?,
    };
    if forgotten > 0 {
        let jobs = count(forgotten, "job");
        client.tell(format!("of the group's jobs that have been forgotten (queue.keep_finished, queue.keep_for), {jobs} did not succeed"));
    }
    note_waited_for(shared, caller, &own_failures, groups);
    let jobs = views.brief_jobs(failures.iter().copied().take(MOST_FAILURES_TOLD))?;
    Ok(Reply::Jobs { jobs, more: failures.len() > MOST_FAILURES_TOLD || forgotten > 0 })
}

/// The groups of which `ids` are every job. A loop that waits for each job in turn is still one group.
fn named_whole(
    shared: Shared,
    groups: BTreeSet<GroupName>,
    ids: &[JobId],
) -> Result<Vec<GroupName>, Rejection> {
    let named: BTreeSet<_> = ids.iter().collect();
    let mut whole = Vec::new();
    for group in groups.into_iter().filter(|_| named.len() > 1) {
        let members = shared.store().members(&group, true, JobId(0), named.len() + 1)?;
        if members.len() > 1 && members.iter().all(|member| named.contains(member)) {
            whole.push(group);
        }
    }
    Ok(whole)
}

/// Only their owner's wait counts, and only for a group that has ended.
fn note_waited_for(shared: Shared, caller: Option<u32>, failures: &[JobId], mut groups: Vec<GroupName>) {
    groups.retain(|group| group.0 == caller.unwrap_or(0) && !shared.engine.is_group_live(group));
    if !(failures.is_empty() && groups.is_empty())
        && let Err(error) = shared.store().note_waited_for(failures, &groups)
    {
        tracing::error!("{error}");
    }
}

/// Names the jobs that the cancelled ones, or theirs, have submitted, which go on.
fn describe_survivors(shared: Shared, cancelled: &[JobId]) -> Option<String> {
    let mut related: BTreeSet<_> = cancelled.iter().copied().collect();
    let mut unrelated = BTreeSet::new();
    let mut survivors = Vec::new();
    for job in shared.engine.jobs().live().filter(|job| job.cancelling().is_none()) {
        let Some(parent) = job.parent.filter(|parent| !unrelated.contains(parent)) else { continue };
        let mut ancestors = std::iter::successors(Some(parent), |id| shared.find(*id).ok()?.parent);
        if ancestors.any(|ancestor| related.contains(&ancestor)) {
            related.insert(parent);
            survivors.push(job);
        } else {
            unrelated.insert(parent);
        }
    }
    let ids = || survivors.iter().map(|job| job.id);
    let group = survivors.first()?.options.group.as_ref();
    let are_many = survivors.len() > MOST_NAMED;
    let remedy = match group {
        Some(name) if are_many && survivors.iter().all(|job| job.options.group.as_ref() == group) => {
            format!("`gpuyard cancel --group {name}`")
        }
        _ => {
            let words: Vec<_> = ids().take(MOST_NAMED).map(|id| id.to_string()).collect();
            format!("`gpuyard cancel {}`{}", words.join(" "), if are_many { ", and so on," } else { "" })
        }
    };
    Some(format!(
        "the cancelled work had submitted {}, which will go on: {}; {remedy} ends that too",
        count(survivors.len(), "job"),
        list(ids(), 12)
    ))
}
