//! A job's status, from how its first process ended and what became of the rest.

use gpuyard_core::background::IDLE_AFTER;
use gpuyard_core::outcome::{Cause, Outcome};

use gpuyard_core::policy::outcome::OWN_FAILURE;

use super::background::{Background, Status};
use crate::formats::attempt::outcome_now;

/// The processes that had to be ended once the job was over.
pub struct Leftovers {
    pub names: String,
    pub count: usize,
    pub were_idle: bool,
}

impl Leftovers {
    pub fn describe(&self) -> String {
        let Self { names, count, were_idle } = self;
        let noun = if *count == 1 { "process" } else { "processes" };
        let when = if *were_idle { format!(" after {IDLE_AFTER} without work") } else { String::new() };
        format!("its command exited with {count} {noun} still running, which had to be ended{when}: {names}")
    }
}

pub struct Ending<'a> {
    /// The first process's.
    pub status: Option<Status>,
    pub cause: Cause,
    pub background: &'a Background,
    pub leftovers: Option<Leftovers>,
    /// The first status other than 0 of the work in the background, once that was told to stop.
    pub stopped_status: Option<Status>,
    pub was_told_to_stop: bool,
}

impl Ending<'_> {
    pub fn outcome(self) -> Outcome {
        let mut status = self.status.unwrap_or(Status { code: OWN_FAILURE.into(), signal: None });
        let mut failure = None;
        let mut warnings = Vec::from_iter(self.leftovers.as_ref().map(Leftovers::describe));
        if status.code == 0 {
            match (&self.cause, &self.leftovers) {
                (Cause::Exited, _) if let Some(failed) = self.background.failure() => {
                    status = failed.status;
                    failure = Some(failed.describe());
                }
                (Cause::Exited, Some(Leftovers { names, were_idle: true, .. }))
                    if !self.background.has_worked =>
                {
                    status.code = 128 + libc::SIGTERM;
                    warnings.clear();
                    failure = Some(format!(
                        "it did no work: its script exited, and what that left in the background ({names}) was ended \
                         after {IDLE_AFTER} of idleness; have the script `wait` for it"
                    ));
                }
                (Cause::Exited, _) => warnings.extend(self.background.excused.as_ref().map(|excused| {
                    format!("{}; it is taken for a helper that was no longer wanted", excused.describe())
                })),
                // The script's own status is from before the signal, and says nothing of the work.
                (Cause::Interrupted(signal), _) if self.was_told_to_stop => {
                    status = Status { code: 128 + signal, signal: Some(*signal) }
                }
                _ => status = self.stopped_status.unwrap_or(status),
            }
        }
        Outcome { signal: status.signal, warnings, failure, ..outcome_now(status.code, self.cause) }
    }
}
