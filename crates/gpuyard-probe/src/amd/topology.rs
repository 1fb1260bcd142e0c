//! KFD's nodes: which are GPUs, in the order in which ROCm numbers them, and what never changes about each.

use std::path::{Path, PathBuf};

use gpuyard_core::inventory::{Device, Link};
use gpuyard_core::units::Bytes;

use crate::files::{cpu_list, entries, field, number, text};
use crate::host::first_line;

const XGMI: u64 = 11;
/// Video memory that the CPU can reach, and that it can't.
const VIDEO_HEAPS: [Option<u64>; 2] = [Some(1), Some(2)];
/// A processor's built-in graphics with less than this set aside is there for the screen.
const LEAST_INTEGRATED_MEMORY: Bytes = Bytes::gib(8);

#[derive(Clone)]
pub struct Node {
    pub device: Device,
    pub gpu_id: u64,
    /// Its PCI device's, in sysfs.
    pub folder: PathBuf,
    pub memory: Option<Bytes>,
    /// It is one of several compute partitions of a card.
    pub is_partition: bool,
    pub has_sensors: bool,
    pub is_integrated: bool,
}

struct Entry {
    number: u64,
    folder: PathBuf,
    properties: String,
}

impl Entry {
    fn get(&self, key: &str) -> Option<u64> {
        field(&self.properties, key)
    }

    /// The PCI domain and slot. Partitions put their number where the function is.
    fn card(&self) -> Option<(u64, u64)> {
        Some((self.get("domain").unwrap_or(0), self.get("location_id").filter(|id| *id != 0)? >> 3))
    }

    fn render_device(&self, root: &Path) -> PathBuf {
        root.join(format!("sys/class/drm/renderD{}/device", self.get("drm_render_minor").unwrap_or(0)))
    }

    fn parts(&self, kind: &str) -> impl Iterator<Item = String> + use<> {
        entries(self.folder.join(kind)).map(|(_, part)| text(part.join("properties")))
    }

    fn banks(&self) -> Option<Bytes> {
        let video = self.parts("mem_banks").filter(|bank| VIDEO_HEAPS.contains(&field(bank, "heap_type")));
        video.filter_map(|bank| field(&bank, "size_in_bytes")).reduce(u64::saturating_add).map(Bytes)
    }
}

/// A node that this process's device cgroup hides can't be read, and ROCm doesn't count it either.
pub fn survey(root: &Path) -> Vec<Node> {
    let entry = |(name, folder): (String, PathBuf)| {
        Some(Entry { number: name.parse().ok()?, properties: text(folder.join("properties")), folder })
    };
    let nodes = entries(root.join("sys/class/kfd/kfd/topology/nodes")).filter_map(entry);
    let mut gpus: Vec<_> = nodes.filter(|node| node.get("simd_count") > Some(0)).collect();
    gpus.sort_by_key(|node| node.number);
    (0..).zip(&gpus).map(|(index, gpu)| describe(root, index, gpu, &gpus)).collect()
}

fn describe(root: &Path, index: u32, gpu: &Entry, gpus: &[Entry]) -> Node {
    let siblings: Vec<_> =
        gpus.iter().filter(|other| gpu.card().is_some() && other.card() == gpu.card()).collect();
    // SR-IOV functions share a slot too, but each has video memory of its own.
    let is_partition =
        siblings.iter().any(|other| !other.render_device(root).join("mem_info_vram_total").exists())
            && siblings.len() > 1;
    let first = siblings.first().copied().filter(|_| is_partition).unwrap_or(gpu);
    let folder = first.render_device(root);
    let whole = number(folder.join("mem_info_vram_total")).map(Bytes).filter(|_| !is_partition);
    // The partitions of one memory domain each report their own part of it.
    let memory = whole.or_else(|| gpu.banks()).filter(|total| *total > Bytes::ZERO);
    let has_northbridge = entries(folder.join("hwmon")).any(|(_, chip)| chip.join("in1_input").exists());
    let bus_id = gpu.get("location_id").filter(|id| *id != 0).map(|id| {
        format!("{:08X}:{:02X}:{:02X}.{:X}", gpu.get("domain").unwrap_or(0), id >> 8, id >> 3 & 31, id & 7)
    });
    let device = Device {
        index,
        uuid: unique_id(gpu, &folder),
        name: name(gpu, &folder),
        bus_id,
        minor: gpu.get("drm_render_minor").and_then(|minor| minor.try_into().ok()),
        core_mhz: core_mhz(gpu),
        numa_node: number(folder.join("numa_node")),
        cpus: cpu_list(&text(folder.join("local_cpulist"))),
        links: links(gpu, gpus),
        ..Device::default()
    };
    Node {
        device,
        gpu_id: number(gpu.folder.join("gpu_id")).unwrap_or(0),
        memory,
        is_partition,
        has_sensors: first.number == gpu.number,
        is_integrated: has_northbridge && memory < Some(LEAST_INTEGRATED_MEMORY),
        folder,
    }
}

/// As `ROCR_VISIBLE_DEVICES` takes it. Older cards have none, and on older kernels partitions share one.
fn unique_id(gpu: &Entry, folder: &Path) -> Option<String> {
    let id =
        gpu.get("unique_id").or_else(|| u64::from_str_radix(text(folder.join("unique_id")).trim(), 16).ok());
    id.filter(|id| *id != 0).map(|id| format!("GPU-{id:016x}"))
}

/// Only server cards know their product name; the others go by their instruction set.
fn name(gpu: &Entry, folder: &Path) -> Option<String> {
    let by_target = || {
        let version = gpu.get("gfx_target_version").filter(|version| *version > 0)?;
        Some(format!("AMD gfx{}{:x}{:x}", version / 10_000, version / 100 % 100, version % 100))
    };
    let by_chip = || {
        first_line(gpu.folder.join("name")).filter(|name| !name.is_empty()).map(|name| format!("AMD {name}"))
    };
    first_line(folder.join("product_name"))
        .filter(|name| !name.is_empty())
        .or_else(by_target)
        .or_else(by_chip)
}

fn core_mhz(gpu: &Entry) -> Option<u64> {
    const LANES_IN_A_COMPUTE_UNIT: u64 = 64;
    let units = gpu.get("simd_count")?.checked_div(gpu.get("simd_per_cu")?)?;
    units
        .checked_mul(LANES_IN_A_COMPUTE_UNIT)?
        .checked_mul(gpu.get("max_engine_clk_fcompute")?)
        .filter(|speed| *speed > 0)
}

fn links(gpu: &Entry, gpus: &[Entry]) -> Vec<Link> {
    let direct = gpu.parts("io_links").filter(|link| field(link, "type") == Some(XGMI));
    let ends: Vec<_> = direct.filter_map(|link| field(&link, "node_to")).collect();
    let peers = (0..).zip(gpus).filter(|(_, peer)| peer.number != gpu.number && !ends.is_empty());
    peers.map(|(peer, node)| Link::new(peer, None, Some(ends.contains(&node.number).into()))).collect()
}
