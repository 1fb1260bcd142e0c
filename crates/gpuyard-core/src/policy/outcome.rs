//! What becomes of a job when an attempt ends.

use super::sizing;
use crate::job::{ActiveMove, Ending, Job, JobId, JobResult, MoveMethod, Stage, Suspension};
use crate::outcome::{Cause, Outcome, Stop};
use crate::signal;
use crate::units::{Bytes, Millis};

/// The status of a job that gpuyard could not start or follow, and of `run` when gpuyard itself fails.
pub const OWN_FAILURE: u8 = 125;
pub const CLIENT_GONE: &str = "its `gpuyard run` was interrupted or killed";
const REBOOT: &str = "the machine restarted while it ran";

#[derive(Debug)]
pub enum Next {
    /// The attempt never ran.
    Requeue,
    /// It had run until then, and goes on from what it saved. That uses up no retry.
    Restart {
        stopped: Millis,
        warning: Option<String>,
    },
    /// The same, once it is resumed.
    Suspend {
        stopped: Millis,
        suspension: Suspension,
    },
    Retry {
        failure: String,
        is_free: bool,
        needs_more_memory: bool,
    },
    End(Ending),
}

/// Whether the driver had begun on a job's GPU memory, so that the job's end could be a live move's doing.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Risk {
    #[default]
    Untouched,
    Touched {
        /// What had gone wrong by then.
        trouble: Option<String>,
    },
}

/// How a move ends when its job's attempt does.
#[derive(Debug)]
pub struct MoveEnd {
    pub result: Result<(), String>,
    /// The sentence for a job that the move has lost.
    pub loss: Option<String>,
}

pub fn end_of_move(job: &Job, risk: Risk, has_succeeded: bool) -> MoveEnd {
    let Some(ActiveMove { stage, record, .. }) = job.active_move() else {
        return MoveEnd { result: Ok(()), loss: None };
    };
    if *stage == Stage::Arriving && has_succeeded {
        return MoveEnd { result: Ok(()), loss: None };
    }
    let is_cancelled = job.cancelling().is_some();
    let may_be_lost = risk != Risk::Untouched || *stage == Stage::Lost;
    let problem = match risk {
        _ if let Some(problem) = &record.problem => problem.clone(),
        _ if is_cancelled => "the job was cancelled".to_owned(),
        _ if has_succeeded => "the job had finished".to_owned(),
        Risk::Touched { trouble: Some(trouble) } => format!("{trouble}, and the job ended"),
        Risk::Touched { trouble: None } => "it died while the driver had its GPU memory".to_owned(),
        Risk::Untouched => "the job ended meanwhile".to_owned(),
    };
    let is_lost = may_be_lost && !has_succeeded && !is_cancelled;
    MoveEnd { loss: is_lost.then(|| format!("it was lost in a live move: {problem}")), result: Err(problem) }
}

/// The stage in which a move by restart goes on after this end. `None` if the end is none of the move's business.
pub fn stage_after_stop(job: &Job, outcome: &Outcome) -> Option<Stage> {
    let active_move = job.active_move().filter(|_| job.cancelling().is_none())?;
    match active_move.stage {
        _ if active_move.method() != MoveMethod::Restart => None,
        Stage::Leaving if outcome.cause == Cause::Moved => Some(Stage::Leaving),
        // One that never used a GPU can't have failed because of it.
        Stage::Arriving | Stage::Returning if outcome.deserves_retry() && active_move.bytes > Bytes::ZERO => {
            Some(Stage::Returning)
        }
        _ => None,
    }
}

/// Why a job that was stopped for a move may have lost work. `grace` is the time that it had.
pub fn unsaved_work_warning(job: &Job, outcome: &Outcome, grace: Millis) -> Option<String> {
    let sent = job.stop_signal();
    match outcome.stop? {
        Stop::Overstayed => Some(format!("a move killed it {}", short_grace(job, grace))),
        Stop::Unhandled => Some(format!("it didn't handle {sent}, so a move lost whatever it had not saved")),
        Stop::Handled if outcome.exit_code == 128 + sent.number() => {
            Some(format!("it died of {sent}, so a move may have lost what it had not saved"))
        }
        Stop::Handled | Stop::HandledBelow => None,
    }
}

/// What was cut short when the attempt ended.
pub fn losses(job: &Job, outcome: &Outcome, grace: Millis) -> Vec<String> {
    let mut warnings = Vec::new();
    if outcome.left_behind > 0 {
        let processes = if outcome.left_behind == 1 { "process" } else { "processes" };
        let number = outcome.left_behind;
        warnings.push(format!(
            "its command exited with {number} {processes} still running, which had to be ended"
        ));
    }
    if outcome.stop == Some(Stop::Overstayed) && matches!(outcome.cause, Cause::Cancelled | Cause::TimeLimit)
    {
        warnings.push(format!("it was killed {}", short_grace(job, grace)));
    }
    if let (Some(shortage), 0) = (outcome.ram_shortage, outcome.exit_code) {
        warnings.push(format!("one of its processes was {shortage}"));
    }
    warnings
}

fn short_grace(job: &Job, grace: Millis) -> String {
    let why = if grace < job.grace { "it had a neighbour's memory" } else { "give it a longer --grace" };
    format!("{grace} after {}, perhaps before it had saved; {why}", job.stop_signal())
}

/// Why it failed, if it did. `out_of_memory` describes its GPU if that ran out.
pub fn describe_failure(outcome: &Outcome, out_of_memory: Option<String>) -> String {
    let known = outcome
        .ram_shortage
        .map(|shortage| shortage.to_string())
        .or(out_of_memory)
        .or(outcome.failure.clone());
    known.unwrap_or_else(|| match outcome.signal {
        Some(signal) => format!("killed by {}", signal::name(signal)),
        None => format!("exited with status {}", outcome.exit_code),
    })
}

/// For an attempt whose outcome is known. `loss` is from [`end_of_move`], and `harm` says who had taken its memory.
pub fn after_exit(
    job: &Job,
    outcome: &Outcome,
    mut failure: String,
    loss: Option<String>,
    harm: Option<String>,
) -> Next {
    let is_lost_in_move = loss.is_some() && outcome.cause == Cause::Exited;
    match (loss, &outcome.cause) {
        (Some(loss), Cause::Lost) => failure = loss,
        (Some(loss), Cause::Exited) => failure = format!("{loss} ({failure})"),
        _ => {}
    }
    if outcome.deserves_retry()
        && outcome.out_of_memory
        && job.cancelling().is_none()
        && sizing::was_guessed_too_low(job)
    {
        return after_low_guess(failure);
    }
    if let Some(harm) = harm.filter(|_| outcome.deserves_retry() && outcome.ram_shortage.is_none()) {
        failure = format!("{failure}; {harm}");
        if may_retry_freely(job) {
            let failure = format!("{failure}, so this uses no retry");
            return Next::Retry { failure, is_free: true, needs_more_memory: false };
        }
    }
    if (outcome.deserves_retry() || outcome.cause == Cause::Lost) && job.has_retries_left() {
        return Next::Retry { failure, is_free: false, needs_more_memory: outcome.out_of_memory };
    }

    let cancelling = job.cancelling().map(str::to_owned);
    let (result, reason) = match &outcome.cause {
        Cause::Cancelled => (JobResult::Cancelled, cancelling),
        Cause::Moved | Cause::Lost if cancelling.is_some() => (JobResult::Cancelled, cancelling),
        // It was stopped for a move of which there is no record.
        Cause::Moved => return Next::Restart { stopped: outcome.ended, warning: None },
        Cause::Lost => (JobResult::Lost, Some(failure)),
        Cause::Exited if is_lost_in_move => (JobResult::Lost, Some(failure)),
        Cause::ClientGone => (JobResult::Cancelled, Some(CLIENT_GONE.to_owned())),
        Cause::TimeLimit => (JobResult::Failed, time_is_up(job)),
        Cause::Unstartable(reason) | Cause::Postponed(reason) => (JobResult::Failed, Some(reason.clone())),
        Cause::Interrupted(signal) if outcome.exit_code == 128 + signal => {
            (JobResult::Cancelled, Some(format!("interrupted by {}", signal::name(*signal))))
        }
        Cause::Exited | Cause::Interrupted(_) if outcome.exit_code == 0 => (JobResult::Succeeded, None),
        Cause::Exited | Cause::Interrupted(_) => (JobResult::Failed, Some(failure)),
    };
    Next::End(Ending { exit_code: Some(outcome.exit_code), ..Ending::new(result, reason, outcome.ended) })
}

/// Whether it is tried again after a failure that was somebody else's doing. A `run` waits only while it has retries.
fn may_retry_freely(job: &Job) -> bool {
    job.has_retries_left() || (job.options.retries > 0 && !job.is_foreground() && job.cancelling().is_none())
}

/// For an attempt whose processes are gone and whose outcome is unknown.
pub fn after_loss(job: &Job, reason: String, reached_its_limit: bool, now: Millis) -> Next {
    match job.cancelling() {
        Some(reason) => Next::End(Ending::cancelled(reason, now)),
        None if reached_its_limit => Next::End(Ending::new(JobResult::Failed, time_is_up(job), now)),
        None if job.has_retries_left() && !job.is_foreground() => {
            Next::Retry { failure: reason, is_free: false, needs_more_memory: false }
        }
        None => Next::End(Ending::new(JobResult::Lost, Some(reason), now)),
    }
}

/// Whether an outcome from before a reboot counts. A trainer that saves on a shutdown's SIGTERM exits 0 without
/// having finished.
pub fn survives_reboot(job: &Job, outcome: &Outcome) -> bool {
    !(outcome.told_to_end && (job.can_restart() || outcome.exit_code == 0))
}

/// For an attempt of an earlier boot. A job that can restart does.
pub fn after_reboot(job: &Job, loss: Option<String>, now: Millis) -> Next {
    match job.attempt().filter(|_| job.can_restart()) {
        Some(attempt) => Next::Restart {
            stopped: attempt.charge.until,
            warning: Some(format!("{REBOOT}, so it was queued again")),
        },
        None => after_loss(job, loss.unwrap_or_else(|| REBOOT.to_owned()), false, now),
    }
}

pub fn after_low_guess(failure: String) -> Next {
    let failure = format!("{failure}; --mem auto guessed too low, so this uses no retry");
    Next::Retry { failure, is_free: true, needs_more_memory: true }
}

/// For an attempt that never ran, and now can't.
pub fn after_void(job: &Job, now: Millis) -> Next {
    job.cancelling().map_or(Next::Requeue, |reason| Next::End(Ending::cancelled(reason, now)))
}

/// For a job that gpuyard can't start, for a reason that won't pass.
pub fn unstartable(reason: String, now: Millis) -> Ending {
    Ending { exit_code: Some(OWN_FAILURE.into()), ..Ending::new(JobResult::Failed, Some(reason), now) }
}

fn time_is_up(job: &Job) -> Option<String> {
    job.request.time.map(|limit| format!("reached its time limit of {limit}"))
}

pub fn never_succeeded(awaited: JobId) -> String {
    format!("it was to run after job {awaited}, which did not succeed")
}
