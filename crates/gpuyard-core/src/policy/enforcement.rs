//! Holding jobs to their bookings and deadlines, and taking GPUs back from those that do nothing.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::background::{Activity, Effort};
use crate::job::{Job, MoveMethod};
use crate::ledger::Holder;
use crate::metrics::usage::{Consumer, Totals};
use crate::moves::Purpose;
use crate::phases::Verdict;
use crate::shortfall::Shortfall;
use crate::text::{list, one_of};
use crate::time::{Moment, Now};
use crate::units::Millis;

/// The neighbour may allocate at any moment, so an offender has this long to save, whatever its `--grace`.
pub const OFFENDERS_GRACE: Millis = Millis::seconds(2);
/// What a shim gets beyond the job's grace, to end it by itself.
pub const LEEWAY: Duration = Duration::from_secs(3);
/// The same for a time limit, which starts a little after the grant.
const LEEWAY_ON_LIMIT: Duration = Duration::from_secs(10);
/// How many times its usual CPU a job gets while its GPUs wait for data.
const BOOST: u32 = 3;
/// A job is told to save this long before its grace would reach a drain's deadline, since that is looked at once a second.
const CLOSING_MARGIN: Millis = Millis::seconds(2);

/// How long a job that has failed to give way is left alone.
pub const RETRY_AFTER: Millis = Millis::seconds(10);
/// Enough to copy the largest GPU's memory out, at 2 GB a second.
const LIVE_NOTICE: Millis = Millis::seconds(120);

/// What is done to a job that takes memory which a neighbour has booked.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Overuse {
    #[default]
    Warn,
    /// It is moved where that can be done, and else stopped.
    Move,
    Stop,
}

impl Overuse {
    /// A user's own jobs are theirs to sort out.
    pub fn default_for(is_service: bool) -> Self {
        if is_service { Self::Move } else { Self::Warn }
    }

    /// One that a move didn't help isn't moved again at once.
    pub fn moves(self, offender: &Job) -> bool {
        let last_move = offender.moves.last();
        self == Self::Move
            && !last_move.is_some_and(|(_, last)| last.purpose == Purpose::Memory && last.problem.is_some())
    }
}

impl fmt::Display for Overuse {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Overuse {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        one_of(text, &[Self::Warn, Self::Move, Self::Stop])
    }
}

pub fn describe_offence(offender: &Holder, shortfall: &Shortfall) -> String {
    let booking = match offender.booked {
        Some(booked) => format!("having booked {booked}"),
        None => "which it was not given".to_owned(),
    };
    let neighbours = list(&shortfall.neighbours, 3);
    format!(
        "it used {} of GPU {}, {booking}, and so endangered {neighbours}",
        offender.charge(),
        shortfall.gpu
    )
}

/// When the service ends an attempt itself. A shim is its user's, who may stop it.
#[derive(Debug, Default)]
pub struct StopDeadline(Option<Moment>);

impl StopDeadline {
    /// Call at each tick. `grace` is what the job has once it is told to stop.
    ///
    /// The time counts from when this daemon first saw the cause, since the job may have ended well while none ran.
    pub fn has_passed(&mut self, job: &Job, grace: Millis, now: Now) -> bool {
        let limit = job.attempt().and_then(|attempt| attempt.grant.until);
        let allowed = [
            job.is_stopping().then(|| grace.as_duration() + LEEWAY),
            limit.filter(|limit| now.wall() >= *limit).map(|_| LEEWAY_ON_LIMIT),
        ];
        let deadline = allowed.into_iter().flatten().min().map(|allowed| now.steady + allowed);
        self.0 = deadline.map(|deadline| self.0.map_or(deadline, |earlier| earlier.min(deadline)));
        self.0.is_some_and(|deadline| now.has_reached(deadline))
    }
}

/// A job's share of the CPU when that is short, where a job with one GPU has 1.
pub fn cpu_weight(gpus: usize, present: Option<u32>, usage: Option<&Consumer>, may_boost: bool) -> u32 {
    let usual = gpus.max(1) as u32;
    // Once boosted it stays so while it trains, or the boost would end as soon as it had worked.
    let was_boosted = present > Some(usual);
    let training = usage.and_then(|usage| usage.training.as_ref());
    let is_starved =
        training.is_some_and(|training| was_boosted || training.verdict == Verdict::StarvedForData);
    if may_boost && is_starved { usual * BOOST } else { usual }
}

/// What an attempt has lately done without its GPUs, such as preparing its data.
#[derive(Default)]
pub struct HostWork {
    activity: Activity,
    /// `None` while it works, or can't be measured.
    idle_since: Option<Moment>,
}

impl HostWork {
    pub fn record(&mut self, before: &Totals, after: &Totals, now: Now) {
        let effort = Effort {
            cpu: after.cpu_ms.unwrap_or_default() - before.cpu_ms.unwrap_or_default(),
            runnable: Millis::ZERO,
            read: after.read_bytes.unwrap_or_default() - before.read_bytes.unwrap_or_default(),
            written: after.written_bytes.unwrap_or_default() - before.written_bytes.unwrap_or_default(),
        };
        self.activity.record(now.steady.0.into(), effort);
        if after.cpu_ms.is_none() || self.activity.is_working() {
            self.idle_since = None;
        } else {
            self.idle_since.get_or_insert(now.steady);
        }
    }

    /// Whether the job has done nothing for `span`, on its GPUs or off them.
    pub fn shows_idle(&self, usage: Option<&Consumer>, span: Millis, now: Now) -> bool {
        usage.and_then(|usage| usage.totals.idle_ms) >= Some(span)
            && self.idle_since.is_some_and(|since| now.since(since) >= span.as_duration())
    }
}

/// How long before its GPUs must be free a job is told to leave them. `None` if it can't be told.
pub fn notice(job: &Job) -> Option<Millis> {
    match job.options.means {
        MoveMethod::Never => None,
        MoveMethod::Restart => Some(job.grace + CLOSING_MARGIN),
        MoveMethod::Live => Some(LIVE_NOTICE),
    }
}

/// Whether its last move has failed within `span`.
pub fn has_just_refused(job: &Job, span: Millis, now: Millis) -> bool {
    job.moves.last().is_some_and(|(_, last)| last.problem.is_some() && now - last.began_ms < span)
}

/// Whether a job may still run when the server is to be empty.
pub fn may_overstay(job: &Job, closing: Millis) -> bool {
    job.attempt().is_some_and(|attempt| {
        attempt.cancelling.is_none() && attempt.grant.until.is_none_or(|until| until > closing)
    })
}

/// Whether such a job is suspended for the drain. One without GPUs has nothing to be suspended from.
pub fn saves_for_closing(job: &Job) -> bool {
    job.options.means == MoveMethod::Restart
        && job.attempt().is_some_and(|attempt| !attempt.grant.bookings.is_empty())
}

/// It saves as late as its grace allows.
pub fn must_save_now(job: &Job, closing: Millis, now: Millis) -> bool {
    may_overstay(job, closing) && saves_for_closing(job) && now + job.grace + CLOSING_MARGIN >= closing
}
