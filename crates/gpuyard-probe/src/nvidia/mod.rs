//! NVIDIA GPUs, through `libnvidia-ml.so.1` loaded at run time.
//!
//! Only the device count, handles, memory and process lists are needed. Any other call may be missing.

mod activity;
pub mod checkpoint;
pub mod cuda;
mod device;
mod events;
mod features;
mod install;
pub mod limits;
mod raw;
pub mod runtime;
mod sensors;
pub(crate) mod tegra;
mod topology;

use std::mem::ManuallyDrop;
use std::sync::Arc;

use gpuyard_core::inventory::{Device, Health, Inventory, Vendor};
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use self::events::Events;
use self::install::LoadedLibrary;
pub(crate) use self::install::has_dxcore;
pub use self::install::has_nvidia_hardware;
use self::sensors::Watch;
use self::topology::Topology;
use crate::gpus::{GpuReader, Source};
use crate::{Depth, DriverFault, process};

/// `nvml-wrapper` panics on drop if `nvmlShutdown` is missing, and a shutdown can hang; so it is never called.
type Session = Arc<ManuallyDrop<Nvml>>;

pub(crate) struct Nvidia {
    nvml: Session,
    library: Option<LoadedLibrary>,
    version: Option<String>,
    cuda_version: Option<u32>,
    events: Arc<Events>,
    topology: Topology,
}

impl Nvidia {
    /// `None` on a machine that has no driver.
    pub fn open() -> Result<Option<Self>, DriverFault> {
        match Self::start() {
            // A toolkit's stub, or a library that outlived its card.
            Err(DriverFault::NotLoaded) if !has_nvidia_hardware() => Ok(None),
            other => other,
        }
    }

    /// `None` if there is no library.
    pub fn start() -> Result<Option<Self>, DriverFault> {
        let nvml = match Nvml::init() {
            Ok(nvml) => Arc::new(ManuallyDrop::new(nvml)),
            Err(NvmlError::LibloadingError(error)) if install::is_not_found(&error.to_string()) => {
                return Ok(None);
            }

            Err(error) => return Err(fault(error)),
        };
        Ok(Some(Self {
            library: LoadedLibrary::find(),
            version: nvml.sys_driver_version().ok(),
            cuda_version: raw::cuda_version(&nvml),
            events: Arc::new(Events::new(nvml.clone())),
            topology: Topology::default(),
            nvml,
        }))
    }
}

impl Source for Nvidia {
    fn count(&mut self) -> Result<u32, DriverFault> {
        // After an upgrade the loaded library works on, while every new job would fail to start.
        if self.library.as_ref().is_some_and(LoadedLibrary::is_replaced) {
            return Err(DriverFault::Replaced);
        }
        self.nvml.device_count().map_err(fault)
    }

    fn reader(&self, index: u32) -> GpuReader {
        let (nvml, mut watch) = (self.nvml.clone(), Watch::new(self.nvml.clone(), self.events.clone()));
        Box::new(move |depth| device::read(&nvml, index, &mut watch, depth).map_err(fault))
    }

    fn complete(&mut self, mut devices: Vec<Device>, depth: Depth) -> Result<Inventory, DriverFault> {
        // That is what a container sees once the host has taken its device access away.
        let unknown = NvmlError::Unknown.to_string();
        let is_cut_off = |device: &Device| matches!(&device.health, Health::Lost(cause) | Health::Faulty(cause) if *cause == unknown);
        let has_answered =
            |device: &Device| device.features.as_ref().is_some_and(|found| found.problem.is_none());
        if !devices.is_empty() && devices.iter().all(is_cut_off) && !devices.iter().any(has_answered) {
            return Err(DriverFault::AccessLost);
        }
        if depth > Depth::Features {
            self.topology.describe(&self.nvml, &mut devices);
        }
        self.events.deliver(&mut devices);
        let host_pids = process::in_host_pid_namespace() && !install::is_wsl();
        Ok(Inventory {
            vendor: Vendor::Nvidia,
            devices,
            driver_version: self.version.clone(),
            cuda_version: self.cuda_version,
            host_pids,
        })
    }

    fn library(&self) -> &'static str {
        "/libcuda.so"
    }
}

fn fault(error: NvmlError) -> DriverFault {
    match error {
        NvmlError::LibRmVersionMismatch => DriverFault::Mismatch {
            library: raw::library_version(),
            kernel: install::kernel_driver_version(),
        },
        NvmlError::DriverNotLoaded => DriverFault::NotLoaded,
        NvmlError::NoPermission => DriverFault::Forbidden,
        NvmlError::Unknown => DriverFault::AccessLost,
        other @ NvmlError::UnexpectedVariant(_) => DriverFault::Failed(device::cause(&other)),
        other => DriverFault::Failed(other.to_string()),
    }
}
