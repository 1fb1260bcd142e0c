//! Each GPU and MIG instance.

use gpuyard_api::metrics::Snapshot;
use gpuyard_core::metrics::{GpuMetrics, devices};
use gpuyard_core::sensors::{Throttle, Xid, is_hardware_xid};

use super::page::{Labels, Metric, Page, flag, from_megabytes, ratio};

/// These hold whether or not it answers.
const STANDING: [Metric<GpuMetrics>; 2] = [
    ("gpuyard_gpu_healthy", "0 while a fault or silence keeps jobs away.", |gpu| {
        Some(flag(gpu.problem.is_none() && !gpu.stale))
    }),
    ("gpuyard_gpu_last_sample_timestamp_seconds", "When it last answered.", |gpu| {
        Some(gpu.read_ms? as f64 / 1e3)
    }),
];

const READINGS: [Metric<GpuMetrics>; 29] = [
    ("gpuyard_gpu_utilization_ratio", "The part of the time in which a kernel ran.", |gpu| {
        ratio(gpu.utilization_percent)
    }),
    ("gpuyard_gpu_idle_seconds", "How long it has been held while doing nothing.", |gpu| {
        gpu.utilization_percent.map(|_| gpu.idle_ms.unwrap_or(0) as f64 / 1e3)
    }),
    ("gpuyard_gpu_held_idle", "1 once that is longer than metrics.idle_after.", |gpu| {
        gpu.utilization_percent.map(|_| flag(gpu.held_idle))
    }),
    ("gpuyard_gpu_memory_total_bytes", "Its size.", |gpu| Some(gpu.memory_bytes?.total.0 as f64)),
    ("gpuyard_gpu_memory_used_bytes", "In use by programs.", |gpu| Some(gpu.memory_bytes?.used().0 as f64)),
    ("gpuyard_gpu_memory_free_bytes", "Neither in use nor reserved by the driver.", |gpu| {
        Some(gpu.memory_bytes?.free.0 as f64)
    }),
    ("gpuyard_gpu_memory_booked_bytes", "Promised to gpuyard's jobs.", |gpu| Some(gpu.booked_bytes? as f64)),
    ("gpuyard_gpu_memory_peak_bytes", "The most seen in use.", |gpu| {
        // It is kept in whole MiB, and must not fall below the exact figure beside it.
        let now = gpu.memory_bytes.map_or(0.0, |memory| memory.used().0 as f64);
        Some(from_megabytes(Some(gpu.memory.as_ref()?.peak_memory_mb as f64))?.max(now))
    }),
    ("gpuyard_gpu_memory_pressure_ratio", "From 0 at 80% in use to 1 when full.", |gpu| {
        Some(gpu.memory.as_ref()?.pressure_score.into())
    }),
    (
        "gpuyard_gpu_memory_fragmentation_ratio",
        "The part of the machine's GPU processes too large for what is free.",
        |gpu| Some(gpu.memory.as_ref()?.fragmentation?.into()),
    ),
    ("gpuyard_gpu_memory_allocation_failures_total", "Jobs that ran out of its memory.", |gpu| {
        Some(gpu.memory.as_ref()?.allocation_failures?.into())
    }),
    ("gpuyard_gpu_memory_busy_ratio", "The part of the time in which memory was read or written.", |gpu| {
        ratio(gpu.sensors.memory_busy_percent)
    }),
    ("gpuyard_gpu_temperature_celsius", "Of its die.", |gpu| Some(gpu.sensors.temperature_celsius?.into())),
    ("gpuyard_gpu_memory_temperature_celsius", "Of its memory.", |gpu| {
        Some(gpu.sensors.memory_temperature_celsius?.into())
    }),
    ("gpuyard_gpu_power_watts", "Of its whole board.", |gpu| Some(gpu.sensors.power_watts?.into())),
    ("gpuyard_gpu_power_limit_watts", "The draw above which it slows itself.", |gpu| {
        Some(gpu.sensors.power_limit_watts?.into())
    }),
    ("gpuyard_gpu_energy_joules_total", "Since the driver was loaded.", |gpu| gpu.sensors.energy_joules),
    ("gpuyard_gpu_core_clock_hertz", "Of its compute units.", |gpu| {
        Some(f64::from(gpu.sensors.core_clock_mhz?) * 1e6)
    }),
    ("gpuyard_gpu_memory_clock_hertz", "Of its memory.", |gpu| {
        Some(f64::from(gpu.sensors.memory_clock_mhz?) * 1e6)
    }),
    ("gpuyard_gpu_fan_speed_ratio", "Of the fan's full speed.", |gpu| ratio(gpu.sensors.fan_percent)),
    ("gpuyard_gpu_tensor_active_ratio", "The part of the time in which tensor cores worked.", |gpu| {
        ratio(gpu.sensors.activity?.tensor_percent)
    }),
    ("gpuyard_gpu_memory_bandwidth_ratio", "The part of the memory's bandwidth in use.", |gpu| {
        ratio(gpu.sensors.activity?.memory_bandwidth_percent)
    }),
    ("gpuyard_gpu_pcie_replays_total", "PCIe packets that were sent again.", |gpu| {
        Some(gpu.sensors.pcie_replays? as f64)
    }),
    ("gpuyard_gpu_ecc_corrected_errors_total", "Memory errors that ECC put right.", |gpu| {
        Some(gpu.sensors.ecc_corrected? as f64)
    }),
    ("gpuyard_gpu_ecc_uncorrected_errors_total", "Memory errors that it could not.", |gpu| {
        Some(gpu.sensors.ecc_uncorrected? as f64)
    }),
    ("gpuyard_gpu_corrected_remapped_rows_total", "Rows replaced after corrected errors.", |gpu| {
        Some(gpu.sensors.remapped_rows?.corrected.into())
    }),
    ("gpuyard_gpu_uncorrected_remapped_rows_total", "Rows replaced after uncorrected errors.", |gpu| {
        Some(gpu.sensors.remapped_rows?.uncorrected.into())
    }),
    ("gpuyard_gpu_row_remap_pending", "1 if a replacement waits for a reset.", |gpu| {
        Some(flag(gpu.sensors.remapped_rows?.pending))
    }),
    ("gpuyard_gpu_row_remap_failed", "1 if a bad row could not be replaced.", |gpu| {
        Some(flag(gpu.sensors.remapped_rows?.failed))
    }),
];

const THROTTLES: [(Throttle, &str); 4] = [
    (Throttle::PowerCap, "power_cap"),
    (Throttle::Thermal, "thermal"),
    (Throttle::PowerBrake, "power_brake"),
    (Throttle::Hardware, "hardware"),
];

pub fn place(labels: Labels, index: u32, mig_slot: Option<u32>) -> Labels {
    labels.with("gpu", index).with_any("mig_slot", mig_slot)
}

pub fn write(page: &mut Page, snapshot: &Snapshot, is_fresh: bool) {
    let identify = |gpu: &GpuMetrics| {
        place(Labels::default(), gpu.index, gpu.mig_slot).with_any("uuid", gpu.uuid.as_ref())
    };
    let mut rows: Vec<_> = devices(&snapshot.metrics.gpus).map(|gpu| (identify(gpu), gpu)).collect();
    let info = rows.iter().map(|(labels, gpu)| {
        let labels =
            labels.clone().with_any("model", gpu.name.as_ref()).with_any("bus_id", gpu.bus_id.as_ref());
        (labels.with_any("driver_version", snapshot.metrics.driver_version.as_ref()), 1.0)
    });
    page.family("gpuyard_gpu_info", "What it is.", info);
    let marks = rows.iter().map(|(labels, gpu)| (labels, flag(gpu.stale || !is_fresh)));
    page.family("gpuyard_gpu_stale", "1 while it doesn't answer; its readings are then left out.", marks);
    page.table(&STANDING, &rows);

    let xids = |value: fn(&Xid) -> f64| {
        rows.iter().flat_map(move |(labels, gpu)| {
            gpu.xids.iter().flatten().map(move |xid| {
                let cause = if is_hardware_xid(xid.code) { "hardware" } else { "other" };
                (labels.clone().with("xid", xid.code).with("cause", cause), value(xid))
            })
        })
    };
    page.family("gpuyard_gpu_xid_errors_total", "Xid errors seen, by code.", xids(|xid| xid.count as f64));
    page.family(
        "gpuyard_gpu_xid_last_timestamp_seconds",
        "When each was last seen.",
        xids(|xid| xid.last_ms as f64 / 1e3),
    );

    rows.retain(|(_, gpu)| is_fresh && !gpu.stale);
    page.table(&READINGS, &rows);
    let throttled = rows
        .iter()
        .filter_map(|(labels, gpu)| Some((labels, gpu.sensors.throttling.as_ref()?)))
        .flat_map(|(labels, causes)| {
            THROTTLES
                .map(|(cause, name)| (labels.clone().with("reason", name), flag(causes.contains(&cause))))
        });
    page.family("gpuyard_gpu_throttled", "1 while it is slowed for this reason.", throttled);
}
