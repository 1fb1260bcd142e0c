//! Telling the user of a sweep that ran on whole GPUs what sharing them would have saved.

use std::collections::BTreeSet;

use gpuyard_api::view::{GpuView, JobView};
use gpuyard_core::job::JobState;
use gpuyard_core::policy::sizing::{self, Run, Saving};
use gpuyard_core::units::Millis;

use super::figures::whole_seconds;

/// Fewer can't have had to queue for long, and more would take long to fetch.
pub const JOBS: std::ops::RangeInclusive<usize> = 3..=10_000;

/// `None` unless the job succeeded on a whole GPU that it had not asked to share.
fn run_of(job: &JobView) -> Option<(Run, Millis, Millis)> {
    if job.state != JobState::Succeeded || job.request.mem_bytes.is_some() || job.request.mem_auto {
        return None;
    }
    let run = Run {
        job: job.id,
        peak: job.totals.gpu_memory_peak_bytes.filter(|peak| peak.0 > 0)?,
        busy_percent: job.totals.gpu_utilization_mean_percent?.round() as u32,
        is_complete: true,
    };
    Some((run, job.started_ms?, job.ended_ms?))
}

/// `gpus` is called only if the jobs may have had something to gain.
pub fn advice(jobs: &[JobView], gpus: impl FnOnce() -> Option<Vec<GpuView>>) -> Option<String> {
    let runs: Vec<_> = jobs.iter().filter_map(run_of).collect();
    // Short jobs can end between two samples, but most must have been measured.
    if runs.len() * 2 <= jobs.len() || jobs.iter().any(|job| job.gpus.len() > 1) {
        return None;
    }
    let used: BTreeSet<u32> = jobs.iter().flat_map(|job| &job.gpus).copied().collect();
    let memories = gpus()?.into_iter().filter(|gpu| used.contains(&gpu.index)).filter_map(|gpu| gpu.memory);
    let capacity =
        memories.map(|memory| memory.total_bytes - memory.reserved_bytes.unwrap_or_default()).min()?;
    let Saving { jobs_per_gpu, took, would_take } = sizing::saving(&runs, used.len(), capacity)?;
    Some(format!(
        "these jobs each had a whole GPU, which {jobs_per_gpu} of them could have shared; \
         with --mem auto they would have taken about {} and not {}, saving {}",
        whole_seconds(would_take),
        whole_seconds(took),
        whole_seconds(took - would_take)
    ))
}
