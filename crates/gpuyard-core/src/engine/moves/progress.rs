//! What the engine knows of moves beyond what is stored with their jobs.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use crate::engine::NewReservation;
use crate::engine::RequestId;
use crate::job::{Job, JobId, MoveCommand, MoveMethod, MoveOutcome, MoveRecord, MoveTally, State};
use crate::live::{Report, SelfTest};
use crate::moves::{Purpose, Rebalancer};
use crate::time::{Moment, Now};
use crate::units::{Bytes, Millis};

const MOVES_KEPT_FOR_CLIENTS: usize = 256;

pub(in crate::engine) struct Moves {
    pub self_test: Result<SelfTest, String>,
    pub(super) rebalancer: Rebalancer,
    pub(super) progress: BTreeMap<JobId, Progress>,
    pub(super) requests: BTreeMap<RequestId, PendingRequest>,
    /// When a rebalance that is still going on was asked for.
    pub(super) asked: Option<Millis>,
    /// When a round last found nothing to do, with nothing under way.
    pub(super) calm_at: Option<Moment>,
    /// A place is being cleared for a waiting job.
    pub(super) keeps_room: bool,
    /// Suspended processes that are not to be resumed before then.
    resume_backoff: BTreeMap<JobId, Moment>,
    recent: VecDeque<(Moment, MoveRecord)>,
    tallies: BTreeMap<(MoveMethod, Purpose), MoveTally>,
}

pub(super) struct Progress {
    /// The move is not on disk yet, so nothing has been done to the job.
    is_new: bool,
    /// When its stage, or its last mover, began.
    pub since: Moment,
    pub look_at: Moment,
    /// How many movers this daemon has started for it.
    pub movers: u32,
    /// The mover's report, and when it came.
    pub report: Option<(Report, Moment)>,
    /// Why it can neither go on nor be undone for now.
    pub stuck: Option<String>,
}

pub(super) struct PendingRequest {
    pub request: MoveRequest,
    pub since: Moment,
    /// The last notice that it was sent.
    pub told: Option<String>,
}

/// A client's request, by how far it has got. The first four wait for a reading from after they came. A job is given
/// as it was then, in case it had ended.
pub(in crate::engine) enum MoveRequest {
    Move {
        job: Rc<Job>,
        command: MoveCommand,
        ticket: u64,
        reason: String,
    },
    Drain {
        gpus: Vec<u32>,
        undo: bool,
    },
    Reserve(NewReservation),
    Rebalance,
    Plan,
    Moving {
        job: Rc<Job>,
        ticket: u64,
    },
    Resuming {
        job: Rc<Job>,
        at: Millis,
    },
    /// Until no more can be moved.
    Settling,
}

impl Progress {
    fn new(is_new: bool, now: Now) -> Self {
        Self { is_new, since: now.steady, look_at: now.steady, movers: 0, report: None, stuck: None }
    }

    /// Often at first, when the end is probably near.
    fn look_again(&mut self, now: Now) {
        let elapsed = now.since(self.since);
        let longest = Duration::from_millis(if elapsed < Duration::from_secs(20) { 40 } else { 250 });
        self.look_at = now.steady + (elapsed / 8).clamp(Duration::from_millis(2), longest);
    }
}

impl Default for Moves {
    fn default() -> Self {
        Self {
            self_test: Err("the GPU driver has not answered yet; see `gpuyard doctor`".to_owned()),
            rebalancer: Rebalancer::default(),
            progress: BTreeMap::new(),
            requests: BTreeMap::new(),
            asked: None,
            calm_at: None,
            keeps_room: false,
            resume_backoff: BTreeMap::new(),
            recent: VecDeque::new(),
            tallies: BTreeMap::new(),
        }
    }
}

impl Moves {
    pub fn next_wake(&self) -> Option<Moment> {
        self.progress.values().map(|progress| progress.look_at).min()
    }

    pub fn tallies(&self) -> Vec<MoveTally> {
        self.tallies.values().copied().collect()
    }

    pub fn under_way(&self) -> impl Iterator<Item = JobId> {
        self.progress.keys().copied()
    }

    /// Those under way that aren't stuck.
    pub(super) fn active(&self) -> impl Iterator<Item = JobId> {
        self.progress.iter().filter(|(_, progress)| progress.stuck.is_none()).map(|(job, _)| *job)
    }

    pub fn stuck(&self, job: JobId) -> Option<&str> {
        self.progress.get(&job)?.stuck.as_deref()
    }

    pub fn is_on_disk(&self, job: JobId) -> bool {
        self.progress.get(&job).is_some_and(|progress| !progress.is_new)
    }

    pub fn has_requests(&self) -> bool {
        !self.requests.is_empty()
    }

    pub fn withdraw(&mut self, request: RequestId) {
        self.requests.remove(&request);
    }

    /// For a job that the last daemon left.
    pub fn restore(&mut self, job: &Job, now: Now) {
        let bytes = job.totals.gpu_memory_peak_bytes.unwrap_or_default();
        for (_, past) in job.moves.iter().filter(|(_, past)| is_between_gpus(past)) {
            self.learn_from(past, bytes, past.began_ms + past.took_ms.unwrap_or_default());
        }
        if job.active_move().is_some() {
            self.go_on(job.id, now);
        } else if let State::Checkpointed { .. } = job.state() {
            // What it needs depends on GPUs that haven't been read yet.
            self.back_off(job.id, now.steady);
        }
    }

    pub(super) fn begin(&mut self, job: JobId, now: Now) {
        self.progress.insert(job, Progress::new(true, now));
    }

    /// For a move that is on disk, and begins a new stage.
    pub(super) fn go_on(&mut self, job: JobId, now: Now) {
        self.progress.insert(job, Progress::new(false, now));
    }

    /// The moves to look at now, each with whether that is for the first time.
    pub(super) fn take_due(&mut self, now: Now) -> Vec<(JobId, bool)> {
        let mut due = Vec::new();
        for (job, progress) in &mut self.progress {
            if now.has_reached(progress.look_at) || (progress.stuck.is_none() && progress.movers > 0) {
                progress.look_again(now);
                due.push((*job, std::mem::take(&mut progress.is_new)));
            }
        }
        due
    }

    pub(super) fn end(&mut self, record: &MoveRecord, bytes: Bytes, now: Now) {
        self.progress.remove(&record.job);
        let has_succeeded = record.outcome == Some(MoveOutcome::Succeeded);
        if !has_succeeded || is_between_gpus(record) {
            self.learn_from(record, bytes, now.wall());
        }
        let MoveRecord { means, purpose, .. } = *record;
        let none_yet = MoveTally { means, purpose, succeeded: 0, failed: 0, took_ms: Millis::ZERO };
        let tally = self.tallies.entry((means, purpose)).or_insert(none_yet);
        if has_succeeded {
            tally.succeeded += 1;
        } else {
            tally.failed += 1;
        }
        tally.took_ms += record.took_ms.unwrap_or_default();
        self.recent.drain(..self.recent.len().saturating_sub(MOVES_KEPT_FOR_CLIENTS - 1));
        self.recent.push_back((now.steady, record.clone()));
    }

    fn learn_from(&mut self, record: &MoveRecord, bytes: Bytes, at: Millis) {
        let took =
            (record.outcome == Some(MoveOutcome::Succeeded)).then(|| record.took_ms.unwrap_or_default());
        self.rebalancer.ended(record.job, record.means, bytes, took, at);
    }

    pub(super) fn ended_since(&self, moment: Moment) -> Vec<MoveRecord> {
        self.recent.iter().filter(|(ended, _)| *ended >= moment).map(|(_, record)| record.clone()).collect()
    }

    pub fn forget(&mut self, job: JobId) {
        self.rebalancer.forget(job);
        self.end_backoff(job);
    }

    pub(super) fn back_off(&mut self, job: JobId, until: Moment) {
        self.resume_backoff.insert(job, until);
    }

    pub fn is_backing_off(&self, job: JobId) -> bool {
        self.resume_backoff.contains_key(&job)
    }

    pub fn end_backoff(&mut self, job: JobId) {
        self.resume_backoff.remove(&job);
    }

    pub(super) fn end_due_backoffs(&mut self, now: Now) -> Vec<JobId> {
        self.resume_backoff.extract_if(.., |_, until| now.has_reached(*until)).map(|(job, _)| job).collect()
    }
}

/// It is no suspension or resumption.
fn is_between_gpus(record: &MoveRecord) -> bool {
    !record.from.is_empty() && !record.to.is_empty()
}
