//! The GPUs of `gpuyard demo`. They are a folder, in which a process says what it uses in a file named by its pid:
//! the GPU's number, mebibytes, and percent busy.

use std::path::{Path, PathBuf};

use gpuyard_core::inventory::{Device, GpuProcess, Inventory, Memory};
use gpuyard_core::process::ProcessId;
use gpuyard_core::units::Bytes;

use crate::files::{entries, text};
use crate::gpus::{GpuReader, Source};
use crate::process::ProcessIdExt;
use crate::{Depth, DriverFault};

/// Names the folder.
pub const VARIABLE: &str = "GPUYARD_DEMO_GPUS";
const COUNT: u32 = 4;
const MEMORY: Bytes = Bytes::gib(80);

pub(crate) struct Simulated(PathBuf);

impl Simulated {
    pub fn open() -> Option<Self> {
        std::env::var_os(VARIABLE).map(PathBuf::from).filter(|folder| folder.is_dir()).map(Self)
    }
}

fn read(folder: &Path, index: u32) -> Device {
    let process = |(name, path): (String, PathBuf)| {
        let pid = ProcessId::of(name.parse().ok()?).filter(ProcessId::is_alive)?.pid;
        let figures: Vec<u32> = text(path).split_whitespace().map_while(|word| word.parse().ok()).collect();
        let [gpu, mebibytes, busy] = figures.try_into().ok()?;
        (gpu == index).then(|| {
            GpuProcess::new(pid, Some(Bytes::mib(mebibytes.into())), false, Some(busy.min(100)), None)
        })
    };
    let processes: Vec<_> = entries(folder).filter_map(process).collect();
    let used = processes.iter().filter_map(|process| process.memory).sum();
    Device {
        index,
        uuid: Some(format!("SIMULATED-{index:032}")),
        name: Some("Simulated GPU".to_owned()),
        memory: Some(Memory::own(MEMORY, None, MEMORY - used)),
        utilization_percent: Some(
            processes.iter().filter_map(|process| process.utilization_percent).sum::<u32>().min(100),
        ),
        processes: Some(processes),
        ..Device::default()
    }
}

impl Source for Simulated {
    fn count(&mut self) -> Result<u32, DriverFault> {
        Ok(COUNT)
    }

    fn reader(&self, index: u32) -> GpuReader {
        let folder = self.0.clone();
        Box::new(move |_| Ok(vec![read(&folder, index)]))
    }

    fn complete(&mut self, devices: Vec<Device>, _: Depth) -> Result<Inventory, DriverFault> {
        Ok(Inventory {
            devices,
            driver_version: Some("simulated".to_owned()),
            host_pids: true,
            cuda_version: Some(13_000),
            ..Inventory::default()
        })
    }

    fn library(&self) -> &'static str {
        ""
    }
}
