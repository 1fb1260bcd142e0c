//! Where a device sits.

use std::ffi::c_ulong;

use super::{ARGUMENT_VERSION_MISMATCH, Handle, INVALID_ARGUMENT, NOT_SUPPORTED, put};
use crate::node::{Device, error_code};
use crate::{Code, Out, export};

#[repr(C)]
pub struct PciInfo {
    legacy_bus_id: [u8; 16],
    domain: u32,
    bus: u32,
    device: u32,
    device_id: u32,
    subsystem_id: u32,
    bus_id: [u8; 32],
}

#[repr(C)]
pub struct FabricInfo {
    cluster: [u8; 16],
    status: Code,
    clique: u32,
    state: u8,
}

#[repr(C)]
pub struct FabricInfoV2 {
    version: u32,
    info: FabricInfo,
    health: u32,
}

fn fabric(device: Device) -> Option<FabricInfo> {
    let fabric = device.gpu.fabric.as_ref()?;
    let cluster = u128::from_str_radix(&fabric.cluster_uuid.replace('-', ""), 16).ok()?.to_be_bytes();
    Some(FabricInfo {
        cluster,
        status: error_code(&fabric.status),
        clique: fabric.clique_id,
        state: fabric.state as u8,
    })
}

fn terminated<const SIZE: usize>(text: &str) -> [u8; SIZE] {
    std::array::from_fn(|position| {
        text.as_bytes().get(position).copied().filter(|_| position + 1 < SIZE).unwrap_or(0)
    })
}

fn pci_info(bus_id: &str) -> PciInfo {
    let field = |position| {
        bus_id.split([':', '.']).nth(position).and_then(|hex| u32::from_str_radix(hex, 16).ok()).unwrap_or(0)
    };
    PciInfo {
        legacy_bus_id: terminated(bus_id.get(4..).unwrap_or(bus_id)),
        domain: field(0),
        bus: field(1),
        device: field(2),
        device_id: 0x10de,
        subsystem_id: 0,
        bus_id: terminated(bus_id),
    }
}

fn put_mask(out: &Out<c_ulong>, words: u32, bits: &[u32]) -> Result<(), Code> {
    let word = |word| {
        bits.iter()
            .filter(|bit| *bit / c_ulong::BITS == word)
            .fold(0, |mask, bit| mask | 1 << (bit % c_ulong::BITS))
    };
    (0..words).try_for_each(|position| out.set_at(position as usize, word(position))).ok_or(INVALID_ARGUMENT)
}

/// The GPU at the far end of a link, or `None` for a switch.
fn far_end(device: &Device, link: u32) -> Result<Option<usize>, Code> {
    device.gpu.nvlinks.as_ref().ok_or(NOT_SUPPORTED)?.get(link as usize).copied().ok_or(INVALID_ARGUMENT)
}

export! {
    fn nvmlDeviceGetGpuFabricInfo(device: Handle, out: Out<FabricInfo>) {
        device.call("deprecated", |_| Ok(()))?;
        device.answer("fabric", out, fabric)
    }

    fn nvmlDeviceGetGpuFabricInfoV(device: Handle, out: Out<FabricInfoV2>) {
        let version = size_of::<FabricInfoV2>() as u32 | 2 << 24;
        out.get().filter(|asked| asked.version == version).ok_or(ARGUMENT_VERSION_MISMATCH)?;
        device.answer("fabric", out, |device| Some(FabricInfoV2 { version, info: fabric(device)?, health: 0 }))
    }

    fn nvmlDeviceGetPciInfo_v3(device: Handle, out: Out<PciInfo>) {
        device.answer("pci", out, |device| Some(pci_info(&device.gpu.pci.bus_id)))
    }

    fn nvmlDeviceGetNumaNodeId(device: Handle, out: Out<u32>) {
        device.answer("affinity", out, |device| device.gpu.own_numa_node)
    }

    fn nvmlDeviceGetCpuAffinity(device: Handle, words: u32, out: Out<c_ulong>) {
        device.call("affinity", |device| put_mask(&out, words, device.gpu.cpus.as_ref().ok_or(NOT_SUPPORTED)?))
    }

    fn nvmlDeviceGetMemoryAffinity(device: Handle, words: u32, out: Out<c_ulong>, _scope: u32) {
        device.call("affinity", |device| put_mask(&out, words, &[device.gpu.numa_node.ok_or(NOT_SUPPORTED)?]))
    }

    fn nvmlDeviceGetTopologyCommonAncestor(first: Handle, second: Handle, out: Out<u32>) {
        let second = second.address()?;
        first.answer("topology", out, |first| {
            let (first, second) = (first.gpu, first.node.device(second)?.gpu);
            let same_switch = first.pcie_switch.is_some() && first.pcie_switch == second.pcie_switch;
            Some(if same_switch { 10 } else if first.numa_node? == second.numa_node? { 40 } else { 50 })
        })
    }

    fn nvmlDeviceGetNvLinkState(device: Handle, link: u32, out: Out<u32>) {
        device.call("nvlink", |device| far_end(&device, link).and_then(|_| put(&out, 1)))
    }

    fn nvmlDeviceGetNvLinkRemotePciInfo_v2(device: Handle, link: u32, out: Out<PciInfo>) {
        device.call("nvlink", |device| {
            let peer = far_end(&device, link)?.and_then(|peer| device.node.gpus.get(peer));
            put(&out, pci_info(peer.map_or("FFFFFFFF:FF:FF.0", |peer| &peer.pci.bus_id)))
        })
    }
}
