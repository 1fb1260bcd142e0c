//! Running jobs, and the processes outside them. No label holds a pid or a command line.

use std::collections::{BTreeMap, BTreeSet};

use gpuyard_api::metrics::Snapshot;
use gpuyard_core::metrics::usage::{Consumer, GpuUse};

use super::gpus::place;
use super::page::{Labels, Metric, Page, flag, ratio};

const MOST_JOBS: usize = 1024;
/// Further outside processes are counted together, with no labels.
const MOST_GROUPS: usize = 256;

const JOB: [Metric<Consumer>; 11] = [
    ("gpuyard_job_gpu_memory_peak_bytes", "The most seen on any one of its GPUs.", |job| {
        Some(job.totals.gpu_memory_peak_bytes?.0 as f64)
    }),
    ("gpuyard_job_gpu_power_watts", "Its GPUs' draw, or its share of that.", |job| {
        Some(job.gpu_power_watts?.into())
    }),
    ("gpuyard_job_gpu_energy_joules_total", "Its GPUs' energy, or its share of that.", |job| {
        job.totals.gpu_energy_joules
    }),
    ("gpuyard_job_gpu_energy_apportioned", "1 if some of that is an estimated share.", |job| {
        job.totals.gpu_energy_joules.map(|_| flag(job.totals.energy_apportioned))
    }),
    ("gpuyard_job_idle_seconds", "How long it has held its GPUs without using any.", |job| {
        job.gpu_utilization_percent.map(|_| job.totals.idle_ms.unwrap_or_default().0 as f64 / 1e3)
    }),
    ("gpuyard_job_held_idle", "1 once that is longer than metrics.idle_after.", |job| {
        job.gpu_utilization_percent.map(|_| flag(job.held_idle))
    }),
    ("gpuyard_job_cpu_seconds_total", "CPU time.", |job| Some(job.totals.cpu_ms?.0 as f64 / 1e3)),
    ("gpuyard_job_memory_bytes", "RAM in use.", |job| Some(job.ram_bytes?.0 as f64)),
    ("gpuyard_job_memory_peak_bytes", "The most RAM seen in use.", |job| {
        Some(job.totals.ram_peak_bytes?.0 as f64)
    }),
    ("gpuyard_job_read_bytes_total", "Read from storage.", |job| Some(job.totals.read_bytes?.0 as f64)),
    ("gpuyard_job_written_bytes_total", "Written to storage.", |job| {
        Some(job.totals.written_bytes?.0 as f64)
    }),
];

const JOB_ON_GPU: [Metric<GpuUse>; 3] = [
    ("gpuyard_job_gpu_memory_booked_bytes", "What it booked on this GPU.", |on| {
        Some(on.booked_bytes?.0 as f64)
    }),
    ("gpuyard_job_gpu_memory_used_bytes", "What it uses there.", |on| Some(on.memory_bytes?.0 as f64)),
    ("gpuyard_job_gpu_utilization_ratio", "The part of the time in which its kernels ran there.", |on| {
        ratio(on.utilization_percent)
    }),
];

/// Each is a sum over a group, whose members come and go, so none can be a counter.
const OUTSIDE: [Metric<Consumer>; 7] = [
    ("gpuyard_outside_processes", "Processes on GPUs that belong to no job.", |_| Some(1.0)),
    ("gpuyard_outside_held_idle_processes", "Those that have long held a GPU without using it.", |it| {
        it.gpu_utilization_percent.map(|_| flag(it.held_idle))
    }),
    ("gpuyard_outside_gpu_power_watts", "Their share of their GPUs' draw.", |it| {
        Some(it.gpu_power_watts?.into())
    }),
    ("gpuyard_outside_cpu_cores", "The CPUs that they keep busy.", |it| Some(it.cpu_cores?.into())),
    ("gpuyard_outside_memory_bytes", "Their RAM.", |it| Some(it.ram_bytes?.0 as f64)),
    ("gpuyard_outside_read_bytes_per_second", "Read from storage.", |it| {
        Some(it.read_bytes_per_second? as f64)
    }),
    ("gpuyard_outside_written_bytes_per_second", "Written to storage.", |it| {
        Some(it.written_bytes_per_second? as f64)
    }),
];

const OUTSIDE_ON_GPU: [Metric<GpuUse>; 2] = [
    ("gpuyard_outside_gpu_memory_used_bytes", "What they use on this GPU.", |on| {
        Some(on.memory_bytes?.0 as f64)
    }),
    (
        "gpuyard_outside_gpu_utilization_ratio",
        "The part of the time in which their kernels ran there.",
        |on| ratio(on.utilization_percent),
    ),
];

fn describe(labels: Labels, who: &Consumer) -> Labels {
    // Prometheus on Kubernetes gives every series a `pod` and a `container` of its own.
    labels
        .with_any("name", who.name.as_ref())
        .with_any("container_id", who.origin.container.as_ref())
        .with_any("pod_uid", who.origin.pod.as_ref())
        .with_any("slurm_job", who.origin.slurm_job.as_ref())
}

fn on_gpus<'a>(rows: &[(Labels, &'a Consumer)]) -> Vec<(Labels, &'a GpuUse)> {
    let each = rows.iter().flat_map(|(labels, who)| who.gpus.iter().map(move |on| (labels, on)));
    each.map(|(labels, on)| (place(labels.clone(), on.index, on.mig_slot), on)).collect()
}

fn write_sums<T>(page: &mut Page, metrics: &[Metric<T>], rows: &[(Labels, &T)]) {
    for (name, help, value) in metrics {
        let mut sums: BTreeMap<&Labels, f64> = BTreeMap::new();
        for (labels, value) in rows.iter().filter_map(|(labels, row)| Some((labels, value(row)?))) {
            *sums.entry(labels).or_default() += value;
        }
        page.family(name, help, sums.into_iter());
    }
}

pub fn write(page: &mut Page, snapshot: &Snapshot) {
    let mut seen: BTreeMap<_, u32> = BTreeMap::new();
    // Ours come last in a snapshot, and go first here.
    let jobs = snapshot.jobs.iter().filter(|job| job.own).chain(snapshot.jobs.iter().filter(|job| !job.own));
    let jobs: Vec<_> = jobs
        .take(MOST_JOBS)
        .filter_map(|job| {
            // Somebody with two homes has two queues, whose ids can meet.
            let id = match seen.entry((job.job?, &job.user)).and_modify(|count| *count += 1).or_insert(1) {
                1 => job.job?.to_string(),
                repeat => format!("{}-{repeat}", job.job?),
            };
            Some((Labels::default().with("job_id", id).with_any("user", job.user.as_ref()), job))
        })
        .collect();
    page.family(
        "gpuyard_job_info",
        "A running job.",
        jobs.iter().map(|(labels, job)| (describe(labels.clone(), job), 1.0)),
    );
    page.table(&JOB, &jobs);
    page.table(&JOB_ON_GPU, &on_gpus(&jobs));
    super::training::write(page, &jobs);

    let mut groups = BTreeSet::new();
    let outside: Vec<_> = snapshot
        .processes
        .iter()
        .map(|process| {
            let labels = describe(Labels::default().with_any("user", process.user.as_ref()), process);
            if groups.len() < MOST_GROUPS {
                groups.insert(labels.clone());
            }
            (if groups.contains(&labels) { labels } else { Labels::default() }, process)
        })
        .collect();
    write_sums(page, &OUTSIDE, &outside);
    write_sums(page, &OUTSIDE_ON_GPU, &on_gpus(&outside));
}
