//! Where each GPU sits: its NUMA node, its CPUs, and its links to the others. And how fast it is.

use std::ffi::c_ulong;

use gpuyard_core::inventory::{Device, DeviceKey, Link, PciePath};
use nvml_wrapper::enum_wrappers::device::{Clock, TopologyLevel};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device as Handle, Nvml};

use crate::host::first_line;
use crate::pci;

const MOST_NVLINKS: u32 = 36;
const CPU_MASK_WORDS: usize = 4096 / c_ulong::BITS as usize;
/// NVSwitches are NVIDIA's PCI bridge devices, and on newer systems hide behind an all-ones address.
const BRIDGE_CLASS: u32 = 0x0680;

/// Wiring takes hundreds of calls and doesn't change, so it is read again only when a GPU is new to it.
#[derive(Default)]
pub struct Topology {
    gpus: Vec<(u32, DeviceKey)>,
    places: Vec<Place>,
}

#[derive(Default)]
struct Place {
    index: u32,
    numa_node: Option<u32>,
    cpus: Option<Vec<u32>>,
    links: Vec<Link>,
    core_mhz: Option<u64>,
}

impl Topology {
    pub fn describe(&mut self, nvml: &Nvml, devices: &mut [Device]) {
        let answers =
            |device: &&Device| !device.is_mig_instance() && !device.stale && device.read_ms.is_some();
        let gpus: Vec<&Device> = devices.iter().filter(answers).collect();
        let keys: Vec<_> = gpus.iter().map(|gpu| (gpu.index, gpu.key())).collect();
        if !keys.iter().all(|key| self.gpus.contains(key)) {
            *self = Self { gpus: keys, places: survey(nvml, &gpus) };
        }
        for device in devices {
            let Some(place) = self.places.iter().find(|place| place.index == device.index) else { continue };
            device.numa_node = place.numa_node;
            device.cpus = place.cpus.clone();
            if !device.is_mig_instance() {
                device.links = place.links.clone();
                device.core_mhz = place.core_mhz;
            }
        }
    }
}

fn survey(nvml: &Nvml, gpus: &[&Device]) -> Vec<Place> {
    let open: Vec<_> =
        gpus.iter().filter_map(|gpu| Some((*gpu, nvml.device_by_index(gpu.index).ok()?))).collect();
    let ends: Vec<_> = open.iter().map(|(_, handle)| nvlink_ends(handle)).collect();
    let to_switches = |ends: &[String]| ends.iter().filter(|end| is_switch(end)).count();
    let place = |((gpu, handle), own_ends): (&(&Device, Handle), &Option<Vec<String>>)| {
        let link = |((peer, _), peer_ends): (&(&Device, Handle), &Option<Vec<String>>)| {
            let nvlinks = own_ends.as_deref().zip(peer_ends.as_deref()).map(|(own, theirs)| {
                let direct = own
                    .iter()
                    .filter(|end| peer.bus_id.as_ref().is_some_and(|id| id.eq_ignore_ascii_case(end)));
                (direct.count() + to_switches(own).min(to_switches(theirs))) as u32
            });
            let pcie = nvml
                .device_by_index(peer.index)
                .and_then(|peer| handle.topology_common_ancestor(peer))
                .ok()
                .map(path);
            (pcie.is_some() || nvlinks.is_some()).then_some(Link::new(peer.index, pcie, nvlinks))
        };
        let peers = open.iter().zip(&ends).filter(|((peer, _), _)| peer.index != gpu.index);
        Place {
            index: gpu.index,
            numa_node: numa_node(gpu, handle),
            cpus: handle
                .cpu_affinity(CPU_MASK_WORDS)
                .ok()
                .map(|mask| set_bits(&mask))
                .filter(|cpus| !cpus.is_empty()),
            links: peers.filter_map(link).collect(),
            core_mhz: core_mhz(handle),
        }
    };
    open.iter().zip(&ends).map(place).collect()
}

fn core_mhz(handle: &Handle) -> Option<u64> {
    let (cores, clock) = (handle.num_cores().ok()?, handle.max_clock_info(Clock::SM).ok()?);
    Some(u64::from(cores) * u64::from(clock)).filter(|speed| *speed > 0)
}

/// The PCI address at the far end of each active link; `None` if the driver doesn't say.
fn nvlink_ends(handle: &Handle) -> Option<Vec<String>> {
    let mut ends = None;
    for link in (0..MOST_NVLINKS).map(|link| handle.link_wrapper_for(link)) {
        match link.is_active() {
            Ok(active) => ends
                .get_or_insert_with(Vec::new)
                .extend(link.remote_pci_info().ok().filter(|_| active).map(|pci| pci.bus_id)),
            Err(NvmlError::NotSupported) => {}
            Err(_) => break,
        }
    }
    ends
}

fn is_switch(bus_id: &str) -> bool {
    bus_id.to_ascii_uppercase().starts_with("FFFFFFFF")
        || pci::class(bus_id).is_some_and(|class| class >> 8 == BRIDGE_CLASS)
}

fn numa_node(gpu: &Device, handle: &Handle) -> Option<u32> {
    const SCOPE_NODE: u32 = 0;
    let from_driver = || match set_bits(&handle.memory_affinity(16, SCOPE_NODE).ok()?)[..] {
        [node] => Some(node),
        _ => None,
    };
    from_driver().or_else(|| first_line(pci::folder(gpu.bus_id.as_ref()?)?.join("numa_node"))?.parse().ok())
}

fn set_bits(mask: &[c_ulong]) -> Vec<u32> {
    let is_set = |bit: &u32| mask[(bit / c_ulong::BITS) as usize] >> (bit % c_ulong::BITS) & 1 == 1;
    (0..mask.len() as u32 * c_ulong::BITS).filter(is_set).collect()
}

fn path(level: TopologyLevel) -> PciePath {
    match level {
        TopologyLevel::Internal => PciePath::Board,
        TopologyLevel::Single => PciePath::Switch,
        TopologyLevel::Multiple => PciePath::Switches,
        TopologyLevel::HostBridge => PciePath::HostBridge,
        TopologyLevel::Node => PciePath::NumaNode,
        TopologyLevel::System => PciePath::System,
    }
}
