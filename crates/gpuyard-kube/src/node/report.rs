//! From a sample to what is published: the node's report, and its pods' use.

use std::collections::BTreeMap;

use gpuyard_core::inventory::{Device, Health};
use gpuyard_core::metrics::usage::PodUse;
use gpuyard_core::units::Bytes;

use super::Sample;
use super::messages::KubeletPod;
use super::plugin::is_slot;
use crate::objects::PodName;
use crate::records::{Gpu, Ledger, Report, Uid, now};

/// Less is noise, and not worth a write.
const NOTICEABLE: Bytes = Bytes::mib(256);

/// The pod and container that another plugin has given a GPU to. Its ids are UUIDs or indexes, with `::N` for a replica.
fn foreign_owner<'a>(gpu: &Device, kubelet_pods: &'a [KubeletPod]) -> Option<(&'a KubeletPod, &'a String)> {
    let names_it = |resource: &str, id: &String| {
        let id = id.split("::").next().unwrap_or_default();
        !is_slot(id)
            && (gpu.uuid.as_deref() == Some(id)
                || (resource.starts_with("nvidia.com/") && id == gpu.label().to_string()))
    };
    let mut containers =
        kubelet_pods.iter().flat_map(|pod| pod.containers.iter().map(move |container| (pod, container)));
    let found = containers.find(|(_, container)| {
        container.devices.iter().any(|devices| devices.ids.iter().any(|id| names_it(&devices.resource, id)))
    });
    found.map(|(pod, container)| (pod, &container.name))
}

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

pub fn of(sample: &Sample, kubelet_pods: &[KubeletPod]) -> Report {
    let gpu = |device: &Device| Gpu {
        pods: use_by_pod(sample, device)
            .map(|pods| pods.into_iter().map(|(uid, (memory, _))| (uid, memory)).collect()),
        lent_to: foreign_owner(device, kubelet_pods).map(|(pod, _)| pod.pod()),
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
    Report { time_ms: now(), problem: sample.problem.clone(), gpus }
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

/// Those that the kubelet has, each with its uid if it is one of ours.
pub fn pods(sample: &Sample, kubelet_pods: &[KubeletPod], ledger: &Ledger) -> Vec<(Option<Uid>, PodUse)> {
    let mut rows = Vec::new();
    for gpu in &sample.devices {
        let row = |PodName { namespace, name },
                   container,
                   booked_bytes,
                   used: Option<(Bytes, Option<u32>)>| PodUse {
            namespace,
            pod: name,
            container,
            gpu: gpu.label(),
            booked_bytes,
            memory_bytes: used.map(|(memory, _)| memory),
            utilization_percent: used.and_then(|(_, percent)| percent),
        };
        let (by_pod, whole) = (use_by_pod(sample, gpu), gpu.memory.map(|memory| memory.capacity()));
        for (uid, booking) in ledger
            .bookings
            .iter()
            .filter(|(_, booking)| !booking.is_hold && booking.gpus.contains(&gpu.key()))
        {
            let Some(kubelet_pod) = kubelet_pods.iter().find(|kubelet_pod| kubelet_pod.pod() == booking.pod)
            else {
                continue;
            };
            let mut containers = kubelet_pod
                .containers
                .iter()
                .filter(|container| container.devices.iter().flat_map(|it| &it.ids).any(|id| is_slot(id)));
            let only = containers
                .next()
                .filter(|_| containers.next().is_none())
                .map(|container| container.name.clone());
            let used = by_pod.as_ref().map(|pods| pods.get(uid).copied().unwrap_or((Bytes::ZERO, Some(0))));
            rows.push((Some(uid.clone()), row(booking.pod.clone(), only, booking.memory.or(whole), used)));
        }
        if let Some((kubelet_pod, container)) = foreign_owner(gpu, kubelet_pods) {
            rows.push((None, row(kubelet_pod.pod(), Some(container.clone()), None, None)));
        }
    }
    rows
}
