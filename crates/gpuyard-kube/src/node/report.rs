//! From a sample to what is published: the node's report, and its pods' use.

use std::collections::BTreeMap;

use gpuyard_core::inventory::{Device, Health};
use gpuyard_core::metrics::usage::PodUse;
use gpuyard_core::units::Bytes;

use super::Sample;
use crate::model::objects::ObjectName;
use crate::model::records::{Gpu, Report, Uid, now};

/// Less is noise, and not worth a write.
pub const NOTICEABLE: Bytes = Bytes::mib(256);

/// A pod's memory and utilisation on a GPU; `None` if some process there can't be told whose it is.
fn use_by_pod(sample: &Sample, gpu: &Device) -> Option<BTreeMap<Uid, (Bytes, Option<u32>)>> {
    if gpu.processes.as_ref()?.iter().any(|process| process.local.is_none() || process.memory.is_none()) {
        return None;
    }
    let mut pods: BTreeMap<Uid, (Bytes, Option<u32>)> = BTreeMap::new();
    for (who, used) in sample.consumers.iter().flat_map(|who| who.gpus.iter().map(move |used| (who, used))) {
        if let Some(uid) = who.origin.pod.clone().filter(|_| used.label() == gpu.label()) {
            let (memory, percent) = pods.entry(uid).or_insert((Bytes::ZERO, Some(0)));
            *memory += used.memory_bytes.unwrap_or_default();
            *percent =
                percent.zip(used.utilization_percent).map(|(sum, more)| sum.saturating_add(more).min(100));
        }
    }
    Some(pods)
}

/// The container runtime is told a pod's GPUs by their UUIDs.
fn health_for_pods(gpu: &Device) -> Health {
    match (&gpu.health, &gpu.shared_uuid) {
        (Health::Healthy, Some(_)) => {
            Health::Faulty("another GPU has the same UUID, so no pod can be pointed at it".to_owned())
        }
        (health, _) => health.clone(),
    }
}

pub fn of(sample: &Sample) -> Report {
    let gpu = |device: &Device| Gpu {
        pods: use_by_pod(sample, device)
            .map(|pods| pods.into_iter().map(|(uid, (memory, _))| (uid, memory)).collect()),
        lent_to: None,
        device: Device {
            health: health_for_pods(device),
            memory: device.usable_memory(),
            processes: None,
            features: None,
            sensors: Default::default(),
            xids: None,
            read_ms: None,
            cpus: None,
            ..device.clone()
        },
    };
    let gpus = sample
        .devices
        .iter()
        .filter(|device| device.takes_jobs() && (device.uuid.is_some() || device.shared_uuid.is_some()))
        .map(gpu)
        .collect();
    Report { time_ms: now(), problem: sample.problem.clone(), has_other_plugin: false, gpus }
}

/// Whether the two differ in which GPUs can be used.
pub fn differ_in_health(one: &Report, other: &Report) -> bool {
    let health = |report: &Report| {
        report
            .gpus
            .iter()
            .map(|gpu| (gpu.device.key(), gpu.device.problem(), gpu.lent_to.clone()))
            .collect::<Vec<_>>()
    };
    one.problem != other.problem || health(one) != health(other)
}

pub fn differ_in_use(one: &Report, other: &Report) -> bool {
    let used = |gpu: &Gpu| gpu.device.memory.map(|memory| memory.used()).unwrap_or_default();
    let pods = |gpu: &Gpu| gpu.pods.as_ref().map(|pods| pods.keys().cloned().collect::<Vec<_>>());
    one.gpus
        .iter()
        .zip(&other.gpus)
        .any(|(one, other)| used(one).0.abs_diff(used(other).0) >= NOTICEABLE.0 || pods(one) != pods(other))
}

/// `uid` is `None` for a pod whose processes aren't looked for.
pub fn pod_use(
    sample: &Sample,
    gpu: &Device,
    uid: Option<&Uid>,
    pod: ObjectName,
    booked_bytes: Option<Bytes>,
) -> PodUse {
    let used = uid
        .zip(use_by_pod(sample, gpu))
        .map(|(uid, pods)| pods.get(uid).copied().unwrap_or((Bytes::ZERO, Some(0))));
    PodUse {
        namespace: pod.namespace,
        pod: pod.name,
        container: None,
        gpu: gpu.label(),
        booked_bytes,
        memory_bytes: used.map(|(memory, _)| memory),
        utilization_percent: used.and_then(|(_, percent)| percent),
        peak_bytes: None,
        turnover: None,
    }
}
