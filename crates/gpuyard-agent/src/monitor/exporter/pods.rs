//! Pods, by the names that the kubelet gives them.

use gpuyard_api::metrics::Snapshot;
use gpuyard_core::metrics::usage::PodUse;

use super::gpus::place;
use super::page::{Labels, Metric, Page, flag, ratio};

const POD_ON_GPU: [Metric<PodUse>; 9] = [
    ("gpuyard_pod_gpu_info", "A pod that has been given this GPU, by any device plugin.", |_| Some(1.0)),
    ("gpuyard_pod_gpu_memory_booked_bytes", "What it asked for there.", |pod| {
        Some(pod.booked_bytes?.0 as f64)
    }),
    ("gpuyard_pod_gpu_memory_used_bytes", "What it uses there.", |pod| Some(pod.memory_bytes?.0 as f64)),
    ("gpuyard_pod_gpu_memory_peak_bytes", "The most that it has used there.", |pod| {
        Some(pod.peak_bytes?.0 as f64)
    }),
    (
        "gpuyard_pod_gpu_memory_allocated_bytes_total",
        "What it has allocated there, by its guard's count.",
        |pod| Some(pod.turnover?.allocated.0 as f64),
    ),
    ("gpuyard_pod_gpu_memory_freed_bytes_total", "What it has freed there.", |pod| {
        Some(pod.turnover?.freed.0 as f64)
    }),
    (
        "gpuyard_pod_gpu_memory_allocation_failures_total",
        "Its allocations there that have failed or were refused.",
        |pod| Some(pod.turnover?.failures as f64),
    ),
    ("gpuyard_pod_gpu_memory_exceeded", "1 while that is more than it asked for.", |pod| {
        Some(flag(pod.memory_bytes? > pod.booked_bytes?))
    }),
    ("gpuyard_pod_gpu_utilization_ratio", "The part of the time in which its kernels ran there.", |pod| {
        ratio(pod.utilization_percent)
    }),
];

/// These are dcgm-exporter's names for them too.
pub fn named(labels: Labels, pod: &PodUse) -> Labels {
    labels
        .with("namespace", &pod.namespace)
        .with("pod", &pod.pod)
        .with_any("container", pod.container.as_ref())
}

pub fn write(page: &mut Page, snapshot: &Snapshot) {
    let row = |pod| (place(named(Labels::default(), pod), pod.gpu.index, pod.gpu.mig), pod);
    page.table(&POD_ON_GPU, &snapshot.pods.iter().map(row).collect::<Vec<_>>());
}
