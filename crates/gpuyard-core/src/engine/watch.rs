//! What the engine knows of an attempt beyond what is stored. A new daemon learns it again.

use std::time::Duration;

use super::Processes;
use super::guard::GuardWatch;
use super::guesses::Scouting;
use crate::job::Job;
use crate::metrics::usage::Consumer;
use crate::policy::enforcement::{HostWork, OFFENDERS_GRACE, StopDeadline};
use crate::policy::stall::StallDetector;
use crate::time::{Moment, Now};
use crate::units::Millis;

/// A trainer that has run out of memory can take this long to exit.
const HARM_LASTS: Duration = Duration::from_secs(30);
/// How long a failure waits for a reading that shows whether somebody had the job's memory.
const READING_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Watch {
    pub link: Link,
    /// As of the last survey.
    pub processes: Processes,
    /// As of the last sample.
    pub usage: Option<Box<Consumer>>,
    pub stall: StallDetector,
    pub host_work: HostWork,
    pub stop_deadline: StopDeadline,
    pub cpu_weight: Option<u32>,
    pub has_told_of_gpu_use: bool,
    /// It is idle, and its owner has been told that somebody waits.
    pub knows_of_waiter: bool,
    /// It is being stopped for taking a neighbour's memory.
    pub is_offender: bool,
    /// When somebody last had memory that it had booked, and a sentence that says who.
    pub harm: Option<(Moment, String)>,
    /// When it failed, until a later reading has been examined.
    pub failed_at: Option<Moment>,
    pub guard: GuardWatch,
    /// The sentence about the last allocation that its guard refused.
    pub refusal: Option<String>,
    pub waited_for_room: Option<Moment>,
    pub scouting: Scouting,
    /// It is being stopped only because `--mem auto` guessed too low, and is to run again.
    pub is_stopped_for_guess: bool,
}

/// How the engine will learn of an attempt's end.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Link {
    /// It is not yet on disk, so not yet started.
    Prepared,
    /// Its `run` is to start it.
    Offered { until: Moment },
    /// Its shim's exit will stir it.
    Connected,
    /// Its record is read at every tick.
    Polled,
    /// Its end is recorded. Its cgroup has yet to be empty, or a reading has yet to show why it failed.
    Ending { since: Moment },
    /// It has no shim, and its processes are looked for at every tick.
    Orphaned { kill_at: Option<Moment> },
    /// It has stopped for a move. `heard` is when the engine learned that, and `stopped` when it was by its shim.
    Vacated { heard: Moment, stopped: Millis },
}

impl Watch {
    pub fn new(link: Link) -> Self {
        Self {
            link,
            processes: Processes::default(),
            usage: None,
            stall: StallDetector::default(),
            host_work: HostWork::default(),
            stop_deadline: StopDeadline::default(),
            cpu_weight: None,
            has_told_of_gpu_use: false,
            knows_of_waiter: false,
            is_offender: false,
            harm: None,
            failed_at: None,
            guard: GuardWatch::default(),
            refusal: None,
            waited_for_room: None,
            scouting: Scouting::default(),
            is_stopped_for_guess: false,
        }
    }

    /// The time that the job has to save once it is told to stop.
    pub fn grace(&self, job: &Job) -> Millis {
        if self.is_offender { job.grace.min(OFFENDERS_GRACE) } else { job.grace }
    }

    /// Whether it is yet to be known that a shim runs the job.
    pub fn is_starting(&self) -> bool {
        !self.processes.has_started
            || matches!(self.link, Link::Prepared | Link::Offered { .. } | Link::Polled)
    }

    pub fn awaits_reading(&self, now: Now) -> bool {
        self.failed_at.is_some_and(|then| now.since(then) < READING_PATIENCE)
    }

    /// Who has lately taken its memory, unless it had had all that it booked.
    pub fn recent_harm(&self, job: &Job, now: Now) -> Option<String> {
        let (when, harm) = self.harm.as_ref()?;
        let booked = job.attempt()?.grant.bookings.iter().map(|booking| booking.bytes).max();
        (now.since(*when) < HARM_LASTS && job.totals.gpu_memory_peak_bytes < booked).then(|| harm.clone())
    }

    /// An attempt that is ending is looked at often at first, when that is probably near.
    pub fn next_look(&self, now: Now) -> Option<Moment> {
        let Link::Ending { since } = self.link else { return None };
        Some(now.steady + (now.since(since) / 4).clamp(Duration::from_millis(1), Duration::from_secs(1)))
    }
}
