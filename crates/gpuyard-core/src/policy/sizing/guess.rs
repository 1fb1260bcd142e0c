//! `--mem auto`: what a job books, going by what its command has needed before.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Signature;
use crate::job::JobId;
use crate::text::{count, list};
use crate::units::Bytes;

/// How many of a command's runs are remembered.
pub const RUNS_KEPT: usize = 20;
/// On public traces the greatest of the last 20 peaks, with this much more, is too little for 2.5% of tasks.
const MARGIN_PERCENT: u64 = 15;
/// Once this many runs have had the same peak, to a hundredth, a smaller margin will do.
const AGREEING_RUNS: usize = 10;
const STEADY_MARGIN_PERCENT: u64 = 4;
/// Jobs with equal needs are scheduled together, so sizes come in steps.
const STEP: Bytes = Bytes::mib(256);
const SMALLEST: Bytes = Bytes::gib(1);
const MOST_JOBS_NAMED: usize = 3;

/// What one attempt showed of its command's needs.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Run {
    pub job: JobId,
    /// On any one GPU, with its context.
    pub peak: Bytes,
    /// How much of a GPU's time it wants.
    pub busy_percent: u32,
    /// Otherwise it may have needed more, since it failed, was stopped, or sized itself to a limit.
    pub is_complete: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Estimate {
    pub peak: Bytes,
    pub busy_percent: u32,
    /// How many runs it comes from, and the jobs of the largest few.
    pub runs: usize,
    pub jobs: Vec<JobId>,
    /// Many runs have all had that peak.
    pub is_steady: bool,
}

impl Estimate {
    /// `None` unless one of them is complete. The others can only raise it.
    pub fn of(runs: impl IntoIterator<Item = Run>) -> Option<Self> {
        let mut runs: Vec<Run> = runs.into_iter().collect();
        runs.iter().find(|run| run.is_complete)?;
        runs.sort_by_key(|run| (std::cmp::Reverse(run.peak), run.job));
        let mut jobs: Vec<JobId> = runs.iter().take(MOST_JOBS_NAMED).map(|run| run.job).collect();
        jobs.dedup();
        let peak = runs.first()?.peak;
        let complete: Vec<&Run> = runs.iter().filter(|run| run.is_complete).collect();
        let agrees = |run: &&Run| peak - run.peak <= Bytes(peak.0 / 100);
        Some(Self {
            peak,
            is_steady: complete.len() >= AGREEING_RUNS && complete.iter().all(agrees),
            busy_percent: runs.iter().map(|run| run.busy_percent).max()?,
            runs: runs.len(),
            jobs,
        })
    }

    pub fn mem(&self) -> Bytes {
        let margin = if self.is_steady { STEADY_MARGIN_PERCENT } else { MARGIN_PERCENT };
        let wanted = self.peak + Bytes(self.peak.0 / 100 * margin);
        Bytes(wanted.0.checked_next_multiple_of(STEP.0).unwrap_or(wanted.0)).max(SMALLEST)
    }

    /// In steps of 5.
    pub fn busy_percent(&self) -> u32 {
        (self.busy_percent.min(100) + 2) / 5 * 5
    }
}

/// What a job with `--mem auto` is sized by. Fields may be added with defaults, since it is stored.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Guess {
    /// The jobs that it learns from while it waits have the same.
    pub family: u64,
    /// A digest of each word of its command.
    pub words: Vec<u32>,
    /// From earlier runs of this very command.
    pub history: Option<Estimate>,
    /// From jobs of its sweep that are like it.
    pub siblings: Option<Estimate>,
    /// It has run out of memory on a share.
    pub has_been_too_low: bool,
}

impl Guess {
    pub fn new(signature: Signature, group: Option<&str>, history: Option<Estimate>) -> Self {
        Self { family: signature.family(group), words: signature.words, history, ..Self::default() }
    }

    /// `None` if the job is to have whole GPUs.
    pub fn estimate(&self) -> Option<&Estimate> {
        let known = self.history.iter().chain(&self.siblings).filter(|_| !self.has_been_too_low);
        known.max_by_key(|estimate| estimate.peak)
    }
}

impl fmt::Display for Guess {
    /// A clause that says where the booking comes from.
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(estimate) = self.estimate() else {
            return out.write_str(if self.has_been_too_low {
                "a share was too small for it"
            } else {
                "no run like it has been measured yet"
            });
        };
        let Estimate { peak, runs, jobs, .. } = estimate;
        let whose =
            if self.history.as_ref() == Some(estimate) { "of this command" } else { "like it in its group" };
        let among = if *runs > jobs.len() { "such as " } else { "" };
        let (runs, noun) = (count(*runs, "run"), if jobs.len() > 1 { "jobs" } else { "job" });
        write!(out, "{runs} {whose} ({among}{noun} {}) needed at most {peak}", list(jobs, MOST_JOBS_NAMED))?;
        match estimate.busy_percent() {
            0 => Ok(()),
            busy => write!(out, " and {busy}% of a GPU's time"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(job: u64, gib: u64, is_complete: bool) -> Run {
        Run { job: JobId(job), peak: Bytes::gib(gib), busy_percent: gib as u32, is_complete }
    }

    #[test]
    fn the_margin_shrinks_only_while_many_runs_agree() {
        let mem = |alike, other: Option<Run>| {
            Estimate::of((0..alike).map(|job| run(job, 50, true)).chain(other)).unwrap().mem()
        };
        let wide = Bytes::mib(57 * 1024 + 512);
        assert_eq!([mem(9, None), mem(10, None)], [wide, Bytes::gib(52)]);
        assert_eq!(mem(10, Some(run(99, 5, false))), Bytes::gib(52));
        assert_eq!(mem(10, Some(run(99, 45, true))), wide);
        assert_eq!(mem(10, Some(run(99, 60, false))), Bytes::gib(69));
    }

    #[test]
    fn a_run_that_was_cut_short_raises_an_estimate_but_makes_none() {
        assert_eq!(Estimate::of([run(1, 30, false)]), None);
        let estimate = Estimate::of([run(1, 10, true), run(2, 20, false)]).unwrap();
        assert_eq!((estimate.mem(), estimate.busy_percent()), (Bytes::gib(23), 20));
        let guess = Guess {
            family: 0,
            words: Vec::new(),
            history: Some(estimate),
            siblings: None,
            has_been_too_low: false,
        };
        assert_eq!(
            guess.to_string(),
            "2 runs of this command (jobs 2, 1) needed at most 20G and 20% of a GPU's time"
        );
    }
}
