//! Jobs that are seen to train.

use gpuyard_core::metrics::usage::Consumer;
use gpuyard_core::phases::{ByPhase, Training, Verdict, WorkloadPhase};

use super::page::{Labels, Metric, Page, flag};

const TRAINING: [Metric<Training>; 5] = [
    ("gpuyard_job_steps_total", "Training steps.", |it| Some(it.steps as f64)),
    ("gpuyard_job_allocator_reserved_bytes", "GPU memory that PyTorch holds, on its fullest rank.", |it| {
        Some(it.allocator?.reserved_bytes.0 as f64)
    }),
    (
        "gpuyard_job_allocator_fragmentation_ratio",
        "The part of that which is free and can't be given back.",
        |it| it.allocator?.fragmentation,
    ),
    ("gpuyard_job_allocator_retries_total", "Times that PyTorch emptied its cache to make room.", |it| {
        Some(it.allocator?.retries as f64)
    }),
    ("gpuyard_job_allocator_failures_total", "Times that there was no room even then.", |it| {
        Some(it.allocator?.out_of_memory as f64)
    }),
];

pub fn write(page: &mut Page, jobs: &[(Labels, &Consumer)]) {
    let rows: Vec<_> =
        jobs.iter().filter_map(|(labels, job)| Some((labels.clone(), job.training.as_ref()?))).collect();
    page.table(&TRAINING, &rows);
    let mut by_phase = |name, help, values: fn(&Training) -> Option<ByPhase>| {
        let known = rows.iter().filter_map(|(labels, training)| Some((labels, values(training)?)));
        let series = known.flat_map(|(labels, values)| {
            WorkloadPhase::ALL.map(|phase| (labels.clone().with("phase", phase), values[phase]))
        });
        page.family(name, help, series);
    };
    by_phase("gpuyard_job_phase", "1 for the phase that its first rank is in.", |it| {
        Some(ByPhase::from_fn(|phase| flag(phase == it.phase)))
    });
    by_phase(
        "gpuyard_job_phase_ratio",
        "The part of the last seconds that its host spent in each phase.",
        |it| it.shares,
    );
    by_phase("gpuyard_job_gpu_phase_ratio", "The same on its GPU, where DataLoading is idle time.", |it| {
        it.gpu_shares
    });
    let judged = rows.iter().filter(|(_, training)| training.verdict != Verdict::Unknown);
    let alarms = judged.flat_map(|(labels, training)| {
        Verdict::ALARMS
            .map(|(alarm, name)| (labels.clone().with("verdict", name), flag(training.verdict == alarm)))
    });
    page.family("gpuyard_job_held_back", "1 for what holds it back, if anything does.", alarms);
}
