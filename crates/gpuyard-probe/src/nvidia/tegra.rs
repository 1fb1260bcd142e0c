//! Integrated GPUs, through `libcuda.so.1`, since their NVML is partial or missing.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};

use std::path::Path;

use gpuyard_core::inventory::features::Features;
use gpuyard_core::inventory::{Device, Inventory};
use gpuyard_core::units::Bytes;

use super::cuda::{Cuda, CudaError, call};
use crate::files::text;
use crate::gpus::MOST_GPUS;

const CAPABILITY_MAJOR: c_int = 75;
const CAPABILITY_MINOR: c_int = 76;

pub fn has_marker_files() -> bool {
    Path::new("/etc/nv_tegra_release").is_file()
        || text("/sys/devices/soc0/family").to_ascii_lowercase().starts_with("tegra")
}

pub fn is_integrated(gpu: &Device) -> bool {
    gpu.name.as_ref().is_some_and(|name| name.contains("(nvgpu)") || name.contains("NVIDIA Thor"))
}

impl Cuda {
    pub(crate) fn read(&self) -> Result<Inventory, CudaError> {
        let (mut count, mut version) = (0, 0);
        call!(self, "cuDeviceGetCount"(&mut count => *mut c_int))?;
        let has_version = call!(self, "cuDriverGetVersion"(&mut version => *mut c_int)).is_ok();
        let device = |index| {
            let (mut device, mut features) = (Device { index, ..Device::default() }, Features::default());
            features.problem = self.describe(&mut device, &mut features).err().map(|error| error.to_string());
            Device { features: Some(features), ..device }
        };
        let devices = (0..u32::try_from(count).unwrap_or(0).min(MOST_GPUS)).map(device).collect();
        Ok(Inventory {
            devices,
            cuda_version: version.try_into().ok().filter(|_| has_version),
            ..Inventory::default()
        })
    }

    fn describe(&self, device: &mut Device, features: &mut Features) -> Result<(), CudaError> {
        let (mut handle, mut name) = (0, [0u8; 257]);
        call!(self, "cuDeviceGet"(&mut handle => *mut c_int, device.index as c_int => c_int))?;
        call!(self, "cuDeviceGetName"(name.as_mut_ptr().cast() => *mut c_char, 256 => c_int, handle => c_int))?;
        device.name = CStr::from_bytes_until_nul(&name).ok().map(|name| name.to_string_lossy().into_owned());
        let attribute = |which| {
            let mut value = 0;
            call!(self, "cuDeviceGetAttribute"(&mut value => *mut c_int, which => c_int, handle => c_int))?;
            Ok::<_, CudaError>(u32::try_from(value).ok())
        };
        features.compute_capability = attribute(CAPABILITY_MAJOR)?.zip(attribute(CAPABILITY_MINOR)?);
        // The older call may write only the low half, which is first on every machine that CUDA runs on.
        let mut bytes = 0;
        let read = call!(self, "cuDeviceTotalMem_v2"(&mut bytes => *mut usize, handle => c_int))
            .or_else(|_| call!(self, "cuDeviceTotalMem"(&mut bytes => *mut usize, handle => c_int)));
        features.memory = read.ok().map(|()| Bytes(bytes as u64));
        Ok(())
    }
}
