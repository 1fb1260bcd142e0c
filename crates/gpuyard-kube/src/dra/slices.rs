//! How a GPU is described to the scheduler.

use gpuyard_core::inventory::{Device, Link, PciePath, mig_profile};
use gpuyard_core::units::Bytes;
use serde_json::{Map, Value, json};

use super::claim::MEMORY;
use crate::model::records::{Gpu, Report};
use crate::model::site::TOLERATED;
use crate::node::grants::Grant;
use crate::node::report::NOTICEABLE;

const FAULT: &str = "gpuyard.io/unusable";
/// A smaller request is rounded up to this.
const LEAST_SHARE: Bytes = Bytes::mib(256);
/// These are the API's limits, the second for a slice with taints.
const MOST_IN_A_CLAIM: usize = 32;
const MOST_IN_A_SLICE: usize = 64;
const LONGEST_TEXT: usize = 64;
pub const NVLINK_GROUP: &str = "nvlinkGroup";

/// What the API server keeps, of the fields that need a feature gate.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Gates {
    pub shares: bool,
    pub taints: bool,
}

impl Gates {
    /// From a device that was written with both.
    pub fn of(device: &Value) -> Self {
        Self { shares: device["allowMultipleAllocations"] == true, taints: device["taints"].is_array() }
    }

    pub fn probe() -> Value {
        json!({"name": "probe", "allowMultipleAllocations": true, "taints": [{"key": FAULT, "effect": "NoSchedule"}]})
    }
}

/// It follows the UUID, since numbers can change while claims last.
pub fn device_name(uuid: &str) -> String {
    uuid.chars()
        .map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' })
        .take(63)
        .collect()
}

/// The devices of each of a node's slices. `server_minor` is that of the API server's version.
///
/// With shares on, the scheduler of 1.34 checks the Nth device that a request gets against the Nth of the slice
/// (kubernetes#133705). So it overlooks free GPUs behind a full one, and crashes on a short slice. Placeholders in front,
/// which no class selects and so are never full, avoid both. A scheduler may be one version behind its API server.
pub fn arrange(devices: &[&Value], gates: Gates, server_minor: Option<u32>) -> Vec<Vec<Value>> {
    let is_padded = gates.shares && server_minor.is_none_or(|minor| minor <= 35);
    let slice = |(position, devices): (usize, &[&Value])| {
        let placeholder = |number| {
            let attributes = json!({"type": {"string": "placeholder"}});
            json!({"name": format!("placeholder-{position}-{number}"), "attributes": attributes, "capacity": {MEMORY: {"value": "1Pi"}}})
        };
        let padding = (0..if is_padded { MOST_IN_A_CLAIM } else { 0 }).map(placeholder);
        padding.chain(devices.iter().copied().cloned()).collect()
    };
    devices.chunks(MOST_IN_A_SLICE - MOST_IN_A_CLAIM).enumerate().map(slice).collect()
}

/// What is in use beyond the grants: by other processes, and by pods that have outgrown theirs.
fn unbooked_use(gpu: &Gpu, grants: &[&Grant]) -> Bytes {
    let used =
        gpu.device.memory.filter(|memory| !memory.unified).map(|memory| memory.used()).unwrap_or_default();
    let mut unexplained = gpu.pods.clone();
    let mut explained = Bytes::ZERO;
    for grant in grants {
        let Some(portion) = grant.portion_of(&gpu.device.key()) else { continue };
        let mut left = portion.memory.unwrap_or(used);
        let Some(by_pod) = &mut unexplained else {
            explained += left;
            continue;
        };
        for (_, bytes) in by_pod.iter_mut().filter(|(uid, _)| grant.pods.contains_key(*uid)) {
            let part = left.min(*bytes);
            (*bytes, left) = (*bytes - part, left - part);
            explained += part;
        }
    }
    used - explained
}

/// The lowest index among the GPUs that it reaches over such links. `None` if it has none.
fn group(gpu: &Device, all: &[Gpu], joins: impl Fn(&Link) -> bool) -> Option<u32> {
    let mut members = std::collections::BTreeSet::from([gpu.index]);
    let mut unvisited = vec![gpu];
    while let Some(member) = unvisited.pop() {
        for link in member.links.iter().filter(|link| joins(link) && members.insert(link.peer)) {
            unvisited.extend(all.iter().map(|gpu| &gpu.device).find(|gpu| gpu.index == link.peer));
        }
    }
    members.first().copied().filter(|_| members.len() > 1)
}

fn attributes(gpu: &Device, all: &[Gpu]) -> Map<String, Value> {
    let text = |text: &str| json!({"string": text[..text.floor_char_boundary(LONGEST_TEXT)]});
    let number = |number: u32| json!({"int": number});
    let attributes = [
        ("type", Some(text(if gpu.is_mig_instance() { "mig" } else { "gpu" }))),
        ("uuid", gpu.uuid.as_deref().map(text)),
        ("model", gpu.name.as_deref().map(text)),
        ("index", Some(number(gpu.index))),
        ("profile", gpu.name.as_deref().and_then(mig_profile).as_deref().map(text)),
        ("pciBusID", gpu.bus_id.as_deref().map(text)),
        ("numaNode", gpu.numa_node.map(number)),
        (NVLINK_GROUP, group(gpu, all, |link| link.nvlinks > Some(0)).map(number)),
        (
            "pcieSwitch",
            group(gpu, all, |link| link.pcie.is_some_and(|path| path <= PciePath::Switches)).map(number),
        ),
    ];
    attributes.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}

#[derive(Debug, Clone, PartialEq)]
pub struct Described {
    pub device: Value,
    /// It isn't for want of memory.
    pub is_faulty: bool,
    /// The scheduler can't be told so, and so isn't told of it.
    pub is_withheld: bool,
}

pub fn describe(gpu: &Gpu, report: &Report, grants: &[&Grant], gates: Gates) -> Described {
    let mut device = json!({"name": device_name(&gpu.device.key().0), "attributes": attributes(&gpu.device, &report.gpus)});
    let unbooked = unbooked_use(gpu, grants);
    let is_taken = unbooked > TOLERATED;
    let memory = gpu.device.memory.map(|memory| memory.capacity());
    match memory {
        Some(all) if gates.shares => {
            let mut left = all - Bytes(unbooked.0.div_ceil(NOTICEABLE.0).saturating_mul(NOTICEABLE.0));
            // A little noise would otherwise take a step off an empty GPU.
            if unbooked < Bytes::mib(32) {
                left = all;
            }
            // A claim that names no amount takes the default. While much is in use, that is more than there is.
            let whole = if is_taken { all } else { left };
            let portions = grants.iter().filter_map(|grant| grant.portion_of(&gpu.device.key()));
            let held_whole =
                portions.filter(|portion| portion.memory.is_none()).filter_map(|portion| portion.consumed);
            let left = held_whole.fold(left, Bytes::min);
            let policy = json!({"default": whole.0.to_string(), "validRange": {"min": LEAST_SHARE.min(left).0.to_string()}});
            device["allowMultipleAllocations"] = true.into();
            device["capacity"] = json!({MEMORY: {"value": left.0.to_string(), "requestPolicy": policy}});
        }
        Some(all) => device["capacity"] = json!({MEMORY: {"value": all.0.to_string()}}),
        None => {}
    }
    let is_faulty = report.problem.is_some() || gpu.device.problem().is_some();
    let cause = match (is_faulty, gpu.lent_to.is_some() || (is_taken && !gates.shares)) {
        (true, _) => Some(if report.problem.is_some() { "node" } else { "faulty" }),
        (false, true) => Some("in-use"),
        (false, false) => None,
    };
    if let Some(cause) = cause.filter(|_| gates.taints) {
        device["taints"] = json!([{"key": FAULT, "value": cause, "effect": "NoSchedule"}]);
    }
    Described { device, is_faulty, is_withheld: cause.is_some() && !gates.taints }
}

#[cfg(test)]
mod tests {
    use gpuyard_core::inventory::{Health, Memory};

    use super::*;
    use crate::dra::claim::memory_in;
    use crate::node::grants::Portion;

    fn gpu(used: u64, by_pod: u64) -> Gpu {
        let memory = Some(Memory::own(Bytes::gib(80), None, Bytes::gib(80 - used)));
        let device = Device { uuid: Some("GPU-A".into()), memory, ..Device::default() };
        Gpu { device, pods: Some([("pod".to_owned(), Bytes::gib(by_pod))].into()), lent_to: None }
    }

    /// What there is for shares, and what a claim of the whole GPU takes, in GiB.
    fn offered(gpu: &Gpu, granted: Option<(Option<u64>, u64)>) -> [u64; 2] {
        let grant = granted.map(|(memory, consumed)| {
            let (memory, consumed) = (memory.map(Bytes::gib), Some(Bytes::gib(consumed)));
            let portion = Portion { uuid: "GPU-A".into(), memory, consumed, ..Portion::default() };
            Grant {
                pods: [Default::default()].map(|name| ("pod".to_owned(), name)).into(),
                gpus: vec![portion],
                ..Grant::default()
            }
        });
        let memory =
            &describe(gpu, &Report::default(), &Vec::from_iter(&grant), Gates { shares: true, taints: true })
                .device["capacity"][MEMORY];
        [&memory["value"], &memory["requestPolicy"]["default"]]
            .map(|quantity| memory_in(quantity).unwrap().0 >> 30)
    }

    #[test]
    fn capacity_is_less_what_no_grant_explains() {
        assert_eq!(offered(&gpu(0, 0), None), [80, 80]);
        assert_eq!(offered(&gpu(1, 0), None), [79, 79]);
        assert_eq!(offered(&gpu(30, 0), None), [50, 80]);
        assert_eq!(offered(&gpu(20, 20), Some((Some(30), 30))), [80, 80]);
        assert_eq!(offered(&gpu(45, 40), Some((Some(30), 30))), [65, 80]);
        // What an outsider frees beside a whole claim is not for others.
        assert_eq!(offered(&gpu(70, 70), Some((None, 79)))[0], 79);
    }

    #[test]
    fn a_gpu_that_is_faulty_or_taken_is_tainted_or_else_withheld() {
        let mut faulty = gpu(0, 0);
        faulty.device.health = Health::Faulty("Xid 79".into());
        let with =
            |gpu: &Gpu, shares, taints| describe(gpu, &Report::default(), &[], Gates { shares, taints });
        assert_eq!(with(&faulty, true, true).device["taints"][0]["value"], "faulty");
        assert_eq!(with(&gpu(30, 0), false, true).device["taints"][0]["value"], "in-use");
        assert!(with(&faulty, true, false).is_withheld && with(&gpu(30, 0), false, false).is_withheld);
        assert!(with(&Gpu { lent_to: Some(Default::default()), ..gpu(0, 0) }, true, false).is_withheld);
        assert!(!with(&gpu(1, 0), false, false).is_withheld && !with(&faulty, true, true).is_withheld);
    }
}
