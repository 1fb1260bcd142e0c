//! dcgm-exporter's default metrics, in its units and with its labels, for the dashboards that expect them.

use std::collections::BTreeSet;

use gpuyard_api::metrics::Snapshot;
use gpuyard_core::inventory::DeviceLabel;
use gpuyard_core::metrics::GpuMetrics;
use gpuyard_core::sensors::is_recent;
use gpuyard_core::xids;

use super::page::{Labels, Metric, Page, flag, from_megabytes, ratio};
use crate::formats::config::HostLabel;

const GAUGES: [Metric<GpuMetrics>; 18] = [
    ("DCGM_FI_DEV_SM_CLOCK", "The compute units' clock, in MHz.", |gpu| {
        Some(gpu.sensors.core_clock_mhz?.into())
    }),
    ("DCGM_FI_DEV_MEM_CLOCK", "The memory's clock, in MHz.", |gpu| {
        Some(gpu.sensors.memory_clock_mhz?.into())
    }),
    ("DCGM_FI_DEV_MEMORY_TEMP", "The memory's temperature, in Celsius.", |gpu| {
        Some(gpu.sensors.memory_temperature_celsius?.into())
    }),
    ("DCGM_FI_DEV_GPU_TEMP", "The die's temperature, in Celsius.", |gpu| {
        Some(gpu.sensors.temperature_celsius?.into())
    }),
    ("DCGM_FI_DEV_POWER_USAGE", "The board's draw, in watts.", |gpu| Some(gpu.sensors.power_watts?.into())),
    ("DCGM_FI_DEV_GPU_UTIL", "Time with a kernel running, in percent.", |gpu| {
        Some(gpu.utilization_percent?.into())
    }),
    ("DCGM_FI_DEV_MEM_COPY_UTIL", "Time with memory read or written, in percent.", |gpu| {
        Some(gpu.sensors.memory_busy_percent?.into())
    }),
    ("DCGM_FI_DEV_ENC_UTIL", "How busy the encoder is, in percent.", |gpu| {
        Some(gpu.sensors.encoder_percent?.into())
    }),
    ("DCGM_FI_DEV_DEC_UTIL", "How busy the decoder is, in percent.", |gpu| {
        Some(gpu.sensors.decoder_percent?.into())
    }),
    ("DCGM_FI_DEV_FB_FREE", "Free memory, in MiB.", |gpu| Some((own_memory(gpu)?.free.0 >> 20) as f64)),
    ("DCGM_FI_DEV_FB_USED", "Memory in use, in MiB.", |gpu| Some((own_memory(gpu)?.used().0 >> 20) as f64)),
    ("DCGM_FI_DEV_FB_RESERVED", "Memory that the driver keeps, in MiB.", |gpu| {
        Some((own_memory(gpu)?.reserved?.0 >> 20) as f64)
    }),
    ("DCGM_FI_DEV_ROW_REMAP_FAILURE", "1 if a bad row could not be replaced.", |gpu| {
        Some(flag(gpu.sensors.remapped_rows?.failed))
    }),
    ("DCGM_FI_PROF_GR_ENGINE_ACTIVE", "The part of the time in which anything ran.", |gpu| {
        ratio(gpu.sensors.activity?.engine_percent)
    }),
    ("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", "The part of the time in which tensor cores worked.", |gpu| {
        ratio(gpu.sensors.activity?.tensor_percent)
    }),
    ("DCGM_FI_PROF_DRAM_ACTIVE", "The part of the memory's bandwidth in use.", |gpu| {
        ratio(gpu.sensors.activity?.memory_bandwidth_percent)
    }),
    ("DCGM_FI_PROF_PCIE_TX_BYTES", "Bytes a second from the GPU.", |gpu| {
        from_megabytes(gpu.sensors.activity?.pcie_sent_mbps)
    }),
    ("DCGM_FI_PROF_PCIE_RX_BYTES", "Bytes a second to the GPU.", |gpu| {
        from_megabytes(gpu.sensors.activity?.pcie_received_mbps)
    }),
];

const COUNTERS: [Metric<GpuMetrics>; 4] = [
    ("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", "Since the driver was loaded, in mJ.", |gpu| {
        Some((gpu.sensors.energy_joules? * 1e3).round())
    }),
    ("DCGM_FI_DEV_PCIE_REPLAY_COUNTER", "PCIe packets that were sent again.", |gpu| {
        Some(gpu.sensors.pcie_replays? as f64)
    }),
    ("DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS", "Rows replaced after uncorrected errors.", |gpu| {
        Some(gpu.sensors.remapped_rows?.uncorrected.into())
    }),
    ("DCGM_FI_DEV_CORRECTABLE_REMAPPED_ROWS", "Rows replaced after corrected errors.", |gpu| {
        Some(gpu.sensors.remapped_rows?.corrected.into())
    }),
];

fn own_memory(gpu: &GpuMetrics) -> Option<gpuyard_core::inventory::Memory> {
    gpu.memory_bytes.filter(|memory| !memory.unified)
}

/// Only where one pod or one Slurm job has the GPU, since the figures are the whole GPU's.
fn with_user(labels: Labels, snapshot: &Snapshot, gpu: &GpuMetrics) -> Labels {
    let place = DeviceLabel { index: gpu.index, mig: gpu.mig_slot };
    let pods: Vec<_> = snapshot.pods.iter().filter(|pod| pod.gpu == place).collect();
    let users = snapshot
        .jobs
        .iter()
        .chain(&snapshot.processes)
        .filter(|who| who.gpus.iter().any(|on| on.label() == place));
    let jobs: BTreeSet<_> = users.filter_map(|who| who.origin.slurm_job.as_ref()).collect();
    let labels = labels.with_any("hpc_job", jobs.first().filter(|_| jobs.len() == 1));
    if let [pod] = pods[..] { super::pods::named(labels, pod) } else { labels }
}

pub fn write(page: &mut Page, snapshot: &Snapshot, host_label: &HostLabel) {
    let (metrics, host) = (&snapshot.metrics, gpuyard_probe::host::name());
    let mut rows = Vec::new();
    for gpu in &metrics.gpus {
        let labels = Labels::default()
            .with("gpu", gpu.index)
            .with_any("UUID", gpu.uuid.as_ref())
            .with_any("pci_bus_id", gpu.bus_id.as_ref())
            .with_any("device", gpu.minor.map(|minor| format!("nvidia{minor}")))
            .with_any("modelName", gpu.name.as_ref())
            .with(&host_label.to_string(), &host)
            .with_any("DCGM_FI_DRIVER_VERSION", metrics.driver_version.as_ref());
        rows.push((labels.clone(), gpu));
        for instance in &gpu.mig_instances {
            let profile = instance.name.as_deref().and_then(|name| Some(name.rsplit_once("MIG ")?.1));
            rows.push((
                labels.clone().with_any("GPU_I_PROFILE", profile).with_any("GPU_I_ID", instance.gpu_instance),
                instance,
            ));
        }
    }
    for (labels, gpu) in &mut rows {
        *labels = with_user(std::mem::take(labels), snapshot, gpu);
    }
    // Compute instances of one GPU instance would repeat its series.
    let mut seen = BTreeSet::new();
    rows.retain(|(labels, _)| seen.insert(labels.clone()));

    let xids = rows.iter().filter_map(|(labels, gpu)| {
        let current = gpu
            .xids
            .as_ref()?
            .iter()
            .filter(|xid| xid.outstanding || is_recent(xid, metrics.system.timestamp_ms));
        let code = current.max_by_key(|xid| (xid.outstanding, xid.last_ms)).map(|xid| xid.code);
        let labels = labels
            .clone()
            .with("err_code", code.unwrap_or(0))
            .with("err_msg", code.map_or("No Error", xids::meaning));
        Some((labels, f64::from(code.unwrap_or(0)))).filter(|_| code.is_some() || !gpu.stale)
    });
    page.family(
        "DCGM_FI_DEV_XID_ERRORS",
        "The last Xid, while it is outstanding or under 5 minutes old.",
        xids,
    );
    rows.retain(|(_, gpu)| !gpu.stale);
    page.table(&GAUGES, &rows);
    for (name, help, value) in COUNTERS {
        page.family_of_kind(
            "counter",
            name,
            help,
            rows.iter().filter_map(|(labels, gpu)| Some((labels, value(gpu)?))),
        );
    }
}
