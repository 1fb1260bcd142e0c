//! What a sweep that ran on whole GPUs would have saved by sharing them.

use super::{Estimate, Run};
use crate::request::MOST_BUSY_PERCENT;
use crate::units::{Bytes, Millis};

/// Less is not worth a word.
const LEAST_SPEED_UP: f64 = 1.5;

#[derive(Debug, PartialEq)]
pub struct Saving {
    /// How many would have fitted on each GPU.
    pub jobs_per_gpu: u64,
    pub took: Millis,
    pub would_take: Millis,
}

/// `runs` are the jobs with their starts and ends, on `gpus` different GPUs of at least this `capacity`.
pub fn saving(runs: &[(Run, Millis, Millis)], gpus: usize, capacity: Bytes) -> Option<Saving> {
    let estimate = Estimate::of(runs.iter().map(|(run, ..)| *run))?;
    let busy = estimate.busy_percent().max(1);
    let jobs_per_gpu = (capacity.0 / estimate.mem().0).min((MOST_BUSY_PERCENT / busy).into());
    let speed_up = (jobs_per_gpu as f64).min(100.0 / f64::from(busy)).max(1.0);

    let took = runs.iter().map(|(.., end)| *end).max()? - runs.iter().map(|(_, start, _)| *start).min()?;
    let lengths = runs.iter().map(|(_, start, end)| *end - *start);
    let (longest, work) = (lengths.clone().max()?, lengths.sum::<Millis>());
    // The first jobs would have scouted on whole GPUs, and no sharing makes one job shorter.
    let shared = Millis((work.0 as f64 / gpus.max(1) as f64 / speed_up) as u64).max(longest);
    let would_take = shared + longest.min(super::SETTLED_WHEN_IDLE.into());
    (took.0 as f64 >= would_take.0 as f64 * LEAST_SPEED_UP && speed_up >= LEAST_SPEED_UP).then_some(Saving {
        jobs_per_gpu,
        took,
        would_take,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::JobId;

    /// Jobs of an hour, two at a time.
    fn sweep(jobs: u64, gib: u64, busy_percent: u32) -> Option<(u64, u64)> {
        let hours = |hours: u64| Millis::seconds(hours * 3600);
        let run = |job| Run { job: JobId(job), peak: Bytes::gib(gib), busy_percent, is_complete: true };
        let runs: Vec<_> = (0..jobs).map(|job| (run(job), hours(job / 2), hours(job / 2 + 1))).collect();
        saving(&runs, 2, Bytes::gib(80)).map(|saving| (saving.jobs_per_gpu, saving.would_take.0 / 3_600_000))
    }

    #[test]
    fn only_jobs_that_left_both_memory_and_time_unused_and_had_to_queue_would_have_gained() {
        assert_eq!(sweep(24, 16, 10), Some((4, 3)));
        assert_eq!(sweep(24, 2, 50), Some((3, 6)));
        assert_eq!([sweep(24, 40, 10), sweep(24, 2, 95), sweep(2, 2, 10)], [None, None, None]);
    }
}
