//! AMD GPUs, from KFD's topology and amdgpu's sysfs files. No library is needed.

mod sensors;
#[cfg(test)]
mod tests;
mod topology;

use std::path::{Path, PathBuf};

use gpuyard_core::inventory::{Device, GpuProcess, Health, Inventory, Vendor, possible};
use gpuyard_core::units::Bytes;
use rustix::fs::Access;
use rustix::io::Errno;

use self::sensors::Watch;
use self::topology::Node;
use crate::files::{entries, number, record, try_text};
use crate::gpus::{GpuReader, Source};
use crate::{Depth, DriverFault, host, process};

pub(crate) struct Amd {
    root: PathBuf,
    /// As they were at the start: one that falls out keeps its place.
    nodes: Vec<Node>,
    generation: Option<u64>,
}

impl Amd {
    /// `None` if the machine whose `/sys` is under `root` has no such GPU.
    pub fn open(root: &Path) -> Option<Self> {
        let (generation, nodes) = (generation(root), topology::survey(root));
        nodes.iter().any(|node| !node.is_integrated).then(|| Self {
            root: root.to_owned(),
            nodes,
            generation,
        })
    }
}

impl Source for Amd {
    fn count(&mut self) -> Result<u32, DriverFault> {
        (generation(&self.root) == self.generation)
            .then_some(self.nodes.len() as u32)
            .ok_or(DriverFault::Changed)
    }

    fn reader(&self, index: u32) -> GpuReader {
        let (root, node) = (self.root.clone(), self.nodes.get(index as usize).cloned());
        let mut watch = Watch::default();
        Box::new(move |depth| Ok(node.iter().map(|node| read(&root, node, &mut watch, depth)).collect()))
    }

    fn complete(&mut self, devices: Vec<Device>, _: Depth) -> Result<Inventory, DriverFault> {
        // Only a driver that was installed apart from the kernel has a version.
        let driver_version = host::first_line(self.root.join("sys/module/amdgpu/version"));
        Ok(Inventory {
            vendor: Vendor::Amd,
            devices,
            driver_version,
            cuda_version: None,
            host_pids: process::in_host_pid_namespace(),
        })
    }

    fn library(&self) -> &'static str {
        "/libhsa-runtime"
    }
}

fn generation(root: &Path) -> Option<u64> {
    number(root.join("sys/class/kfd/kfd/topology/generation_id"))
}

fn read(root: &Path, node: &Node, watch: &mut Watch, depth: Depth) -> Device {
    let mut device = node.device.clone();
    if !may_open(root, node) {
        return Device { health: Health::Forbidden, ..device };
    }
    if !node.folder.exists() {
        return Device { health: Health::Lost("the driver no longer lists it".to_owned()), ..device };
    }
    device.processes = processes(root, node.gpu_id);
    let used = match node.is_partition {
        true => {
            device.processes.as_ref().and_then(|listed| listed.iter().map(|process| process.memory).sum())
        }
        false => number(node.folder.join("mem_info_vram_used")).map(Bytes),
    };
    device.memory = node.memory.zip(used).and_then(|(total, used)| possible::memory(total, used));
    if !node.is_partition {
        (device.utilization_percent, device.health) = load(&node.folder, try_text);
    }
    // A card's sensors go with its first partition, so that no sum counts them twice.
    if node.has_sensors {
        device.sensors = watch.read(&node.folder, depth);
    }
    if node.is_integrated {
        device.compute_mode = Some(gpuyard_core::inventory::ComputeMode::Prohibited);
    }
    device
}

/// The driver refuses to give a card's load during a reset: with `EPERM`, or in newer kernels `EBUSY`. But it may say
/// the same of an idle card that has powered down, which the next job will wake.
fn load(folder: &Path, read: impl FnOnce(PathBuf) -> Result<String, Errno>) -> (Option<u32>, Health) {
    let is_asleep = || {
        matches!(record(folder.join("power/runtime_status")).trim(), "suspending" | "suspended" | "resuming")
    };
    // It may fall asleep or wake up during the reading.
    let was_asleep = is_asleep();
    match read(folder.join("gpu_busy_percent")) {
        Ok(text) => (text.trim().parse().ok(), Health::Healthy),
        Err(Errno::PERM | Errno::BUSY) if was_asleep || is_asleep() => (Some(0), Health::Healthy),
        Err(Errno::PERM | Errno::BUSY) => (None, Health::Faulty("it is being reset".to_owned())),
        Err(_) => (None, Health::Healthy),
    }
}

/// ROCm passes over a GPU whose render node it can't open. A monitor's container has no device files, and needs none.
fn may_open(root: &Path, node: &Node) -> bool {
    let files =
        [root.join("dev/kfd"), root.join(format!("dev/dri/renderD{}", node.device.minor.unwrap_or(0)))];
    !files[0].exists()
        || files.iter().all(|file| rustix::fs::access(file, Access::READ_OK | Access::WRITE_OK).is_ok())
}

/// Every ROCm process has a file for every GPU, so only those that hold memory here count.
fn processes(root: &Path, gpu_id: u64) -> Option<Vec<GpuProcess>> {
    let folder = root.join("sys/class/kfd/kfd/proc");
    let process = |(pid, folder): (String, PathBuf)| {
        let memory = number(folder.join(format!("vram_{gpu_id}"))).filter(|bytes| *bytes > 0).map(Bytes)?;
        Some(GpuProcess::new(pid.parse().ok()?, Some(memory), false, None, None))
    };
    let mut listed: Vec<_> = entries(&folder).filter_map(process).collect();
    listed.sort_by_key(|process| process.pid);
    folder.exists().then_some(listed)
}
