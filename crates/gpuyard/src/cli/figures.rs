//! Readings as short texts, for tables and `top` alike. What is absent stays `None`.

use gpuyard_core::inventory::DeviceLabel;
use gpuyard_core::metrics::GpuMetrics;
use gpuyard_core::metrics::usage::{Consumer, Totals};
use gpuyard_core::text::{list, packed};
use gpuyard_core::units::{Bytes, Millis};

const BLOCKS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub fn amount(value: Option<f32>, unit: &str) -> Option<String> {
    value.map(|value| format!("{value:.0}{unit}"))
}

/// At most five characters: "9.3G", "41.2G", "512M".
pub fn size(bytes: Bytes) -> String {
    let exact = bytes.to_string();
    match exact.split_once('.') {
        Some((whole, rest)) if whole.len() > 2 => format!("{whole}{}", &rest[1..]),
        _ => exact,
    }
}

pub fn flow(megabytes: Option<f32>) -> Option<String> {
    megabytes.map(|megabytes| format!("{}/s", size(Bytes((megabytes * 1_048_576.0) as u64))))
}

pub fn whole_seconds(time: Millis) -> Millis {
    Millis::seconds(time.0 / 1000)
}

/// A tilde marks a share that is estimated.
pub fn energy(totals: &Totals) -> Option<String> {
    let (watt_hours, mark) =
        (totals.gpu_energy_joules? / 3600.0, if totals.energy_apportioned { "~" } else { "" });
    Some(match watt_hours {
        ..10.0 => format!("{mark}{watt_hours:.2}Wh"),
        ..1000.0 => format!("{mark}{watt_hours:.0}Wh"),
        _ => format!("{mark}{:.1}kWh", watt_hours / 1000.0),
    })
}

/// A block that is as high as `part`, from 0 to 1; blank where nothing is known.
pub fn block(part: Option<f32>) -> char {
    part.map_or(' ', |part| BLOCKS[((part * 7.0).round() as usize).min(7)])
}

/// "H100 80GB HBM3", or "MIG 1g.10gb".
pub fn model(name: &str, is_instance: bool) -> &str {
    match name.find("MIG ").filter(|_| is_instance) {
        Some(profile) => &name[profile..],
        None => ["NVIDIA ", "GeForce ", "AMD ", "Instinct "]
            .iter()
            .fold(name, |name, maker| name.trim_start_matches(maker)),
    }
}

pub fn label(gpu: &GpuMetrics) -> DeviceLabel {
    DeviceLabel { index: gpu.index, mig: gpu.mig_slot }
}

pub fn in_use(gpu: &GpuMetrics) -> Option<String> {
    gpu.memory_bytes.map(|memory| format!("{}/{}", size(memory.used()), size(memory.total)))
}

pub fn idleness(idle: Option<Millis>) -> String {
    format!("idle for {}", whole_seconds(idle.unwrap_or_default()))
}

/// The worst that there is to say of a GPU, and whether it keeps jobs away.
pub fn trouble(gpu: &GpuMetrics) -> Option<(String, bool)> {
    let idle = gpu.held_idle.then(|| format!("held, but {}", idleness(gpu.idle_ms.map(Millis))));
    let notes: Vec<_> = gpu.concerns.iter().cloned().chain(idle).collect();
    match &gpu.problem {
        Some(problem) if gpu.stale => Some((format!("stale: {problem}"), true)),
        Some(problem) => Some((problem.clone(), true)),
        None => (!notes.is_empty()).then(|| (notes.join("; "), false)),
    }
}

/// "0,1", or "2:1" for a MIG instance.
pub fn places(who: &Consumer) -> Option<String> {
    Some(packed(who.gpus.iter().map(|on| on.label()))).filter(|text| !text.is_empty())
}

/// "container 0123456789ab", and the like.
pub fn origin(who: &Consumer) -> Option<String> {
    let parts = [
        ("Slurm job", &who.origin.slurm_job),
        ("pod", &who.origin.pod),
        ("container", &who.origin.container),
    ];
    let named = parts.into_iter().filter_map(|(kind, name)| Some(format!("{kind} {}", name.as_ref()?)));
    Some(list(named, usize::MAX)).filter(|text| !text.is_empty())
}

pub fn cores(cores: Option<f32>) -> Option<String> {
    amount(cores.map(|cores| cores * 100.0), "%")
}

pub fn traffic(who: &Consumer) -> Option<String> {
    let bytes = who.read_bytes_per_second?.saturating_add(who.written_bytes_per_second?);
    Some(format!("{}/s", size(Bytes(bytes))))
}

/// For a job that leaves some of its GPUs alone.
pub fn unused_gpus(job: &gpuyard_api::view::JobView) -> Option<String> {
    let used = job.gpus.len().checked_sub(job.unused_gpus.len()).filter(|_| !job.unused_gpus.is_empty())?;
    Some(format!(
        "it has computed on only {used} of its {} GPUs, and never on GPU {}; ask for --gpus {used}, or start a process for each, as torchrun does",
        job.gpus.len(),
        gpuyard_core::text::packed(&job.unused_gpus)
    ))
}
