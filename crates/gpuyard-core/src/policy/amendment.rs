//! Which jobs `hold`, `release`, `priority`, `update` and `rerun` apply to.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::outcome::never_succeeded;
use crate::job::{Change, Dependencies, Job, JobId, JobState, Origin};
use crate::rejection::{ErrorCode, Rejection};

/// How a request names its jobs.
#[derive(Debug, Clone, Copy)]
pub struct Selection<'a> {
    /// In order, and each once.
    pub jobs: &'a [JobId],
    /// They were named one by one, so one that can't be changed is an error.
    pub strict: bool,
    /// The request has been sent before, and may have changed a job then. So no obstacle is an error.
    pub again: bool,
}

/// The jobs to change, in order. `find` gives any job, live or finished. `blocked` are those that were cancelled for
/// want of another.
pub fn choose(
    selection: Selection,
    change: Change,
    blocked: Vec<JobId>,
    find: impl Fn(JobId) -> Result<Rc<Job>, Rejection>,
) -> Result<Vec<Rc<Job>>, Rejection> {
    if change == Change::Rerun {
        return choose_reruns(selection, blocked, find);
    }
    let mut chosen = Vec::new();
    for id in selection.jobs {
        let job = find(*id)?;
        match obstacle(&job, change, true) {
            None => chosen.push(job),
            Some(obstacle) if selection.strict && !selection.again => {
                return Err(wrong_state(*id, &obstacle));
            }
            Some(_) => {}
        }
    }
    Ok(chosen)
}

/// Those named that can be rerun, and the jobs of the same owners that were cancelled for want of them.
fn choose_reruns(
    Selection { jobs: named, strict, again }: Selection,
    blocked: Vec<JobId>,
    find: impl Fn(JobId) -> Result<Rc<Job>, Rejection>,
) -> Result<Vec<Rc<Job>>, Rejection> {
    let candidates: BTreeSet<_> = blocked.into_iter().chain(named.iter().copied()).collect();
    let mut chosen: Vec<Rc<Job>> = Vec::new();
    let mut owners = BTreeSet::new();
    let mut last: Option<Prospects> = None;
    // A job's dependencies have lower ids, so they are decided before it.
    for id in candidates {
        let is_named = named.binary_search(&id).is_ok();
        let job = match find(id) {
            Ok(job) => job,
            Err(unknown) if strict && is_named => return Err(unknown),
            Err(_) => continue,
        };
        let mut refusal = obstacle(&job, Change::Rerun, strict && is_named);
        if refusal.is_none() {
            let known = last.take().filter(|last| last.are_those_of(&job));
            let prospects = last.insert(known.unwrap_or_else(|| Prospects::of(&job, &chosen, &find)));
            refusal = prospects
                .hopeless
                .map(|other| format!("can't be rerun by itself: {}", never_succeeded(other)));
            let is_wanted = is_named || (prospects.follows_a_rerun && owners.contains(&job.uid()));
            if refusal.is_none() && is_wanted {
                owners.insert(job.uid());
                chosen.push(job);
            }
        }
        if let Some(refusal) = refusal.filter(|_| strict && is_named && !again) {
            return Err(wrong_state(id, &refusal));
        }
    }
    Ok(chosen)
}

/// How the jobs that one waits for stand. The jobs of a sweep have the same, which are worked out once.
struct Prospects {
    dependencies: Option<Rc<Dependencies>>,
    blocked_by: Option<JobId>,
    /// The first that has ended without succeeding, and is not being rerun.
    hopeless: Option<JobId>,
    follows_a_rerun: bool,
}

impl Prospects {
    fn of(job: &Job, reruns: &[Rc<Job>], find: impl Fn(JobId) -> Result<Rc<Job>, Rejection>) -> Self {
        let is_rerun = |id: &JobId| reruns.binary_search_by_key(id, |job| job.id).is_ok();
        let has_failed = |id: &JobId| !is_rerun(id) && find(*id).is_ok_and(|other| other.has_ended_badly());
        let forgotten = job.blocked_by().filter(|id| find(*id).is_err());
        Self {
            dependencies: job.dependencies.clone(),
            blocked_by: job.blocked_by(),
            hopeless: forgotten.or_else(|| job.awaited().iter().copied().find(has_failed)),
            follows_a_rerun: job.awaited().iter().any(is_rerun),
        }
    }

    fn are_those_of(&self, job: &Job) -> bool {
        self.blocked_by == job.blocked_by()
            && self.dependencies.as_ref().map(Rc::as_ptr) == job.dependencies.as_ref().map(Rc::as_ptr)
    }
}

fn wrong_state(job: JobId, obstacle: &str) -> Rejection {
    Rejection::new(ErrorCode::WrongState, format!("job {job} {obstacle}"))
}

/// The rest of a sentence that starts "job 7".
fn obstacle(job: &Job, change: Change, is_named: bool) -> Option<String> {
    let state = job.label();
    let can_rerun = matches!(state, JobState::Failed | JobState::Lost)
        || (state == JobState::Cancelled && (is_named || job.blocked_by().is_some()));
    match (change, &job.origin) {
        (Change::Hold, _) if state != JobState::Queued => {
            Some(format!("isn't queued ({state}), so it can't be held"))
        }
        (Change::Release, _) if !job.is_held() => Some("isn't held".to_owned()),
        (Change::Priority(_) | Change::Update, _) if state.is_final() => Some(format!("has ended ({state})")),
        (Change::Rerun, _) if !can_rerun => Some(format!("hasn't failed ({state}), so it isn't run again")),
        (Change::Rerun, Origin::Adopted(_)) => {
            Some("was adopted, so its environment is unknown; submit it yourself".to_owned())
        }
        (Change::Rerun, Origin::Foreground { .. }) => Some(
            "was started by `gpuyard run`, which stores no environment; run it again yourself".to_owned(),
        ),
        _ => None,
    }
}
