//! A node whose GPUs NVIDIA's device plugin still offers. Only their number is known, so they are given made-up names.

use std::collections::{BTreeMap, BTreeSet};

use gpuyard_core::inventory::{Device, DeviceKey, DeviceKind};
use gpuyard_core::units::Millis;

use super::ask::{Ask, MIG_PREFIX, MOST_GPUS};
use super::objects::{Node, ObjectName};
use super::records::{Booking, Gpu, Report, Uid, now};

fn keys<'a>(node: &Node, resource: &'a str) -> impl Iterator<Item = DeviceKey> + use<'a> {
    let count = node.nvidias.get(resource).copied().unwrap_or(0).min(MOST_GPUS);
    (0..count).map(move |number| DeviceKey(format!("{resource}#{number}")))
}

/// `None` if it offers nothing that our pods ask for. `ours` is the name under which they ask for a GPU.
pub fn report(node: &Node, ours: &str) -> Option<Report> {
    let mut gpus = Vec::new();
    for resource in node.nvidias.keys() {
        let profile = resource.strip_prefix(MIG_PREFIX);
        let kind =
            profile.map_or(DeviceKind::Gpu, |_| DeviceKind::MigInstance { slot: 0, shares_memory: false });
        for key in keys(node, resource).filter(|_| profile.is_some() || resource == ours) {
            let name = profile.map(|profile| format!("MIG {profile}"));
            let device =
                Device { index: gpus.len() as u32, uuid: Some(key.0), kind, name, ..Device::default() };
            gpus.push(Gpu { device, ..Gpu::default() });
        }
    }
    (!gpus.is_empty()).then(|| Report { time_ms: now(), gpus, ..Report::default() })
}

/// Deals the GPUs that aren't `taken` out to the node's pods.
pub fn bookings<'a>(
    node: &Node,
    mut taken: BTreeSet<DeviceKey>,
    pods: impl Iterator<Item = (&'a Uid, &'a ObjectName, &'a Ask)>,
) -> BTreeMap<Uid, Booking> {
    let book = |(uid, name, ask): (&Uid, &ObjectName, &Ask)| {
        let gpus = keys(node, &ask.resource)
            .filter(|key| taken.insert(key.clone()))
            .take(ask.needs.gpus as usize)
            .collect();
        (uid.clone(), Booking { pod: name.clone(), gpus, memory: None, until: Millis::ZERO, is_hold: false })
    };
    pods.map(book).collect()
}
