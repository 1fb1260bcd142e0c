//! The exporter's own state, the host and the queue.

use gpuyard_api::metrics::Snapshot;
use gpuyard_core::job::MoveTally;

use super::page::{Labels, Metric, Page, flag, from_megabytes, ratio};

const STATUS: [Metric<Snapshot>; 2] = [
    ("gpuyard_last_sample_timestamp_seconds", "When the machine was last sampled.", |it| {
        Some(it.metrics.system.timestamp_ms as f64 / 1e3)
    }),
    ("gpuyard_driver_up", "0 if a GPU driver is installed and fails or hangs as a whole.", |it| {
        Some(flag(it.metrics.driver_problem.is_none()))
    }),
];

const HOST: [Metric<Snapshot>; 18] = [
    ("gpuyard_host_cpu_utilization_ratio", "How busy the CPUs were in the last second.", |it| {
        ratio(it.metrics.system.cpu_utilization)
    }),
    ("gpuyard_host_memory_total_bytes", "RAM, or the cgroup's limit.", |it| {
        from_megabytes(Some(it.metrics.memory.as_ref()?.total_memory_mb as f64))
    }),
    ("gpuyard_host_memory_used_bytes", "RAM in use, without cached files.", |it| {
        from_megabytes(Some(it.metrics.memory.as_ref()?.allocated_memory_mb as f64))
    }),
    ("gpuyard_host_memory_peak_bytes", "The most RAM seen in use.", |it| {
        from_megabytes(Some(it.metrics.memory.as_ref()?.peak_memory_mb as f64))
    }),
    ("gpuyard_host_memory_pressure_ratio", "The part of the time in which tasks wait for memory.", |it| {
        Some(it.metrics.memory.as_ref()?.pressure_score.into())
    }),
    ("gpuyard_host_memory_fragmentation_ratio", "The part of free RAM in blocks under 2 MiB.", |it| {
        Some(it.metrics.memory.as_ref()?.fragmentation?.into())
    }),
    ("gpuyard_host_memory_allocated_bytes_per_second", "RAM allocated in the last second.", |it| {
        from_megabytes(it.metrics.memory.as_ref()?.allocation_rate_mbps)
    }),
    ("gpuyard_host_memory_released_bytes_per_second", "RAM released in the last second.", |it| {
        from_megabytes(it.metrics.memory.as_ref()?.deallocation_rate_mbps)
    }),
    ("gpuyard_host_oom_kills_total", "Processes killed for lack of RAM.", |it| {
        Some(it.metrics.memory.as_ref()?.allocation_failures?.into())
    }),
    ("gpuyard_host_network_bytes_total", "Received and sent.", |it| it.network_bytes),
    ("gpuyard_host_disk_bytes_total", "Read and written.", |it| it.disk_bytes),
    ("gpuyard_host_temperature_celsius", "The hottest sensor, GPUs included.", |it| {
        Some(it.metrics.system.temperature_celsius?.into())
    }),
    ("gpuyard_host_power_watts", "The sum of the GPUs, CPUs and RAM that report one.", |it| {
        Some(it.metrics.system.power_watts?.into())
    }),
    ("gpuyard_queue_running_jobs", "Jobs that this user's daemon runs.", |it| {
        Some(it.queue?.running_jobs as f64)
    }),
    ("gpuyard_queue_waiting_jobs", "Jobs that wait in its queue.", |it| Some(it.queue?.queued_jobs as f64)),
    ("gpuyard_queue_moving_jobs", "Jobs that are being moved.", |it| Some(it.queue?.moving_jobs as f64)),
    ("gpuyard_queue_suspended_jobs", "Jobs that are suspended.", |it| Some(it.queue?.suspended_jobs as f64)),
    ("gpuyard_queue_wait_seconds", "How long the oldest job in the queue has waited.", |it| {
        Some(it.queue?.longest_wait_ms.unwrap_or_default().0 as f64 / 1e3)
    }),
];

const MOVES: [Metric<MoveTally>; 3] = [
    ("gpuyard_moves_total", "Moves, suspensions and resumptions that succeeded.", |it| {
        Some(it.succeeded as f64)
    }),
    ("gpuyard_move_failures_total", "Those that failed.", |it| Some(it.failed as f64)),
    ("gpuyard_move_seconds_total", "The time that both took.", |it| Some(it.took_ms.0 as f64 / 1e3)),
];

pub fn write_status(page: &mut Page, snapshot: Option<(&Snapshot, bool)>) {
    let version = Labels::default().with("version", env!("CARGO_PKG_VERSION"));
    page.family("gpuyard_build_info", "The version that serves these.", [(version, 1.0)].into_iter());
    if let Some((snapshot, _)) = snapshot {
        page.table(&STATUS, &[(Labels::default(), snapshot)]);
    }
}

pub fn write(page: &mut Page, snapshot: &Snapshot) {
    page.table(&HOST, &[(Labels::default(), snapshot)]);
    let labels =
        |tally: &MoveTally| Labels::default().with("means", tally.means).with("purpose", tally.purpose);
    page.table(&MOVES, &snapshot.moves.iter().map(|tally| (labels(tally), tally)).collect::<Vec<_>>());
}
