//! Start-up, and which devices a process sees.

use std::ffi::{c_char, c_int};
use std::sync::atomic::Ordering;

use super::errors::{INVALID_VALUE, NO_DEVICE, SYSTEM_DRIVER_MISMATCH, UNKNOWN};
use super::{PROCESS, Process, allocations, with_device, with_process};
use crate::node::{Address, Device, Node};
use crate::{Code, Out, export};

/// The devices that this process sees, in CUDA's order: only those it can open, and fastest first by default.
fn enumerate(node: &Node) -> Vec<Address> {
    let files = std::env::var("STANDIN_DEVICE_FILES").ok();
    let opens = |device: &Device| {
        let has_file = files
            .as_ref()
            .is_none_or(|folder| std::fs::File::open(format!("{folder}/nvidia{}", device.minor())).is_ok());
        has_file && !device.gpu.errors.contains_key("handle") && !device.gpu.errors.contains_key("all")
    };
    let mut gpus: Vec<_> =
        node.devices().filter(|device| device.instance.is_none() && opens(device)).collect();
    gpus.sort_by_key(|device| device.gpu.pci.bus_id.to_ascii_uppercase());
    if std::env::var_os("CUDA_DEVICE_ORDER").is_none_or(|order| order != "PCI_BUS_ID") {
        gpus.sort_by_key(|device| std::cmp::Reverse(device.gpu.compute_capability));
    }
    let named = |entry: &str| match entry.trim().parse::<usize>() {
        Ok(number) => gpus.get(number).copied(),
        Err(_) => {
            node.devices().filter(opens).find(|device| entry.len() > 4 && device.uuid().starts_with(entry))
        }
    };
    let chosen = match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(mask) => mask.split(',').map_while(named).collect(),
        Err(_) => gpus.clone(),
    };
    // Once a MIG instance is in view, a process sees that one and nothing else.
    let instance = chosen.iter().find_map(|device| match device.instance {
        Some(_) => Some(*device),
        None => {
            node.devices().find(|other| other.address.gpu == device.address.gpu && other.instance.is_some())
        }
    });
    let whole =
        || chosen.iter().filter(|device| !device.is_partitioned()).map(|device| device.address).collect();
    instance.map_or_else(whole, |instance| vec![instance.address])
}

pub fn uuid_of(device: &Device) -> Option<[u8; 16]> {
    let digits: String = device.uuid().split('-').skip(1).collect();
    u128::from_str_radix(&digits, 16).ok().map(u128::to_be_bytes)
}

fn attribute(device: &Device, which: c_int) -> Result<c_int, Code> {
    const UNIFIED_ADDRESSING: c_int = 41;
    const CAPABILITY_MAJOR: c_int = 75;
    const CAPABILITY_MINOR: c_int = 76;
    const MANAGED_MEMORY: c_int = 83;
    const VIRTUAL_MEMORY: c_int = 102;
    const MEMORY_POOLS: c_int = 115;
    match which {
        CAPABILITY_MAJOR => Ok(device.gpu.compute_capability.ok_or(UNKNOWN)?[0]),
        CAPABILITY_MINOR => Ok(device.gpu.compute_capability.ok_or(UNKNOWN)?[1]),
        UNIFIED_ADDRESSING | MANAGED_MEMORY | VIRTUAL_MEMORY | MEMORY_POOLS => Ok(1),
        _ => Err(INVALID_VALUE),
    }
}

export! {
    fn cuInit(_flags: u32) {
        const NVML_MISMATCH: Code = 18;
        let node = Node::for_call("init", None).map_err(|code| if code == NVML_MISMATCH { SYSTEM_DRIVER_MISMATCH } else { NO_DEVICE })?;
        let visible = enumerate(&node);
        visible.first().ok_or(NO_DEVICE)?;
        PROCESS.lock().map_err(|_| UNKNOWN)?.get_or_insert(Process { visible, ..Process::default() });
        allocations::ARE_UNCOUNTED.store(node.free_allocations, Ordering::Relaxed);
        Ok(())
    }

    fn cuDriverGetVersion(version: Out<c_int>) {
        version.set(Node::load().ok_or(UNKNOWN)?.cuda_version).ok_or(INVALID_VALUE)
    }

    fn cuDeviceGetCount(count: Out<c_int>) {
        with_process(|process| count.set(process.visible.len() as c_int).ok_or(INVALID_VALUE))
    }

    fn cuDeviceGet(device: Out<c_int>, ordinal: c_int) {
        with_device(ordinal as usize, |_, _| device.set(ordinal).ok_or(INVALID_VALUE))
    }

    fn cuDeviceGetName(name: Out<c_char>, room: c_int, ordinal: c_int) {
        with_device(ordinal as usize, |_, device| name.set_text(&device.name(), room as usize).ok_or(INVALID_VALUE))
    }

    fn cuDeviceGetAttribute(value: Out<c_int>, which: c_int, ordinal: c_int) {
        with_device(ordinal as usize, |_, device| value.set(attribute(&device, which)?).ok_or(INVALID_VALUE))
    }

    fn cuDeviceComputeCapability(major: Out<c_int>, minor: Out<c_int>, ordinal: c_int) {
        with_device(ordinal as usize, |_, device| {
            let [first, second] = device.gpu.compute_capability.ok_or(UNKNOWN)?;
            major.set(first).and(minor.set(second)).ok_or(INVALID_VALUE)
        })
    }

    fn cuDeviceTotalMem_v2(bytes: Out<usize>, ordinal: c_int) {
        with_device(ordinal as usize, |_, device| bytes.set(device.size().ok_or(UNKNOWN)?.0 as usize).ok_or(INVALID_VALUE))
    }

    fn cuDeviceTotalMem(bytes: Out<usize>, ordinal: c_int) {
        with_device(ordinal as usize, |_, device| bytes.set(device.size().ok_or(UNKNOWN)?.0 as usize).ok_or(INVALID_VALUE))
    }

    fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, ordinal: c_int) {
        with_device(ordinal as usize, |_, device| uuid.set(uuid_of(&device).ok_or(UNKNOWN)?).ok_or(INVALID_VALUE))
    }
}
