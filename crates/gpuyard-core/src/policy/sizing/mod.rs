//! How much a job books when its user didn't say, or it has turned out to need more. The gate has the last word.

mod guess;
mod saving;
mod siblings;
mod signature;

use std::time::Duration;

pub use self::guess::{Estimate, Guess, RUNS_KEPT, Run};
pub use self::saving::{Saving, saving};
pub use self::siblings::Siblings;
pub use self::signature::Signature;
use super::admission::Gate;
use crate::job::{Job, Origin};
use crate::rejection::Rejection;
use crate::request::{Auto, Needs};
use crate::shortfall::context_margin;
use crate::units::Bytes;

/// A running job's peak counts as known once it has stood for this long. One that leaves its GPU idle may still be
/// loading its data.
pub const SETTLED_WHEN_BUSY: Duration = Duration::from_secs(10);
pub const SETTLED_WHEN_IDLE: Duration = Duration::from_secs(30);
/// Each growth takes a reading and a commit, so a booking doesn't grow by less.
const GROWTH_STEP: Bytes = Bytes::mib(256);

/// For `--mem auto`. Without an estimate that can be met, the job gets whole GPUs, or as much as its quota allows.
pub fn by_guess(gate: &Gate, estimate: Option<&Estimate>, needs: &Needs) -> Needs {
    if needs.gpus == 0 {
        return needs.clone();
    }
    let share = estimate.and_then(|estimate| {
        gate.resize(&Needs { busy_percent: estimate.busy_percent(), ..needs.clone() }, estimate.mem()).ok()
    });
    share.unwrap_or_else(|| Needs {
        mem: gate.scheduler.largest_share(&gate.quotas, needs.gpus),
        busy_percent: 0,
        ..needs.clone()
    })
}

/// "12G, since 2 runs of this command…", for a job with `--mem auto` and GPUs.
pub fn describe(job: &Job) -> Option<String> {
    let (guess, needs) = job.guess.as_ref().zip(job.needs.as_ref().filter(|needs| needs.gpus > 0))?;
    let booking = match (needs.mem, guess.estimate()) {
        (Some(mem), Some(estimate)) if mem > estimate.mem() => {
            format!("{mem}, having grown from {}", estimate.mem())
        }
        (Some(mem), Some(_)) => mem.to_string(),
        (Some(mem), None) => format!("{mem}, which is all that its quota allows"),
        (None, _) if needs.gpus == 1 => "a whole GPU".to_owned(),
        (None, _) => "whole GPUs".to_owned(),
    };
    Some(format!("{booking}, since {guess}"))
}

/// Whether a job is run again for nothing if our guess is too low. That repeats its side effects, so it takes consent.
pub fn may_run_again(job: &Job) -> bool {
    job.request.auto == Some(Auto::ByUser)
        && job.origin == Origin::Submitted
        && job.guess.as_ref().is_some_and(|guess| !guess.has_been_too_low)
}

/// Whether a job that has run out of memory did so only for our guess, and is to run again.
pub fn was_guessed_too_low(job: &Job) -> bool {
    let is_share =
        job.attempt().is_some_and(|attempt| attempt.grant.bookings.iter().any(|booking| !booking.whole));
    may_run_again(job) && is_share && job.guess.as_ref().is_some_and(|guess| guess.estimate().is_some())
}

/// Whether a program may have sized itself to its `--mem`, so that its peak says nothing of its needs. JAX takes three
/// quarters of what it sees.
pub fn may_have_filled(mem: Option<Bytes>, peak: Bytes) -> bool {
    mem.is_some_and(|mem| peak.0 > mem.0 / 10 * 7)
}

/// What the guard allows for a process's context, until a reading has shown it.
pub fn unmeasured_context(booked: Bytes) -> Bytes {
    context_margin(1).min(booked)
}

pub fn to_grow_to(needed: Bytes) -> Bytes {
    Bytes(needed.0.checked_next_multiple_of(GROWTH_STEP.0).unwrap_or(needed.0))
}

/// For a retry after running out of GPU memory. `None` if the job has all that a GPU has or its quota allows, or
/// wasn't sharing one.
pub fn after_running_out(gate: &Gate, needs: &Needs, peak: Option<Bytes>) -> Option<Needs> {
    let wanted = needs.larger_share(peak, gate.host, gate.inventory?, &gate.withheld)?;
    let larger =
        gate.scheduler.largest_share(&gate.quotas, needs.gpus).map_or(wanted, |most| most.min(wanted));
    if Some(larger) <= needs.mem {
        return None;
    }
    gate.resize(needs, larger).ok()
}

/// For a job that has outgrown its booking: a tenth more than it uses, or else just that.
pub fn after_outgrowing(gate: &Gate, needs: &Needs, used: Bytes) -> Result<Needs, Rejection> {
    gate.resize(needs, used + Bytes(used.0 / 10)).or_else(|_| gate.resize(needs, used))
}
