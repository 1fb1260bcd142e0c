//! What a device is, and its modes.

use std::ffi::{c_char, c_int};

use super::{Handle, NOT_SUPPORTED, put, put_text};
use crate::{Out, export};

export! {
    fn nvmlDeviceGetName(device: Handle, out: Out<c_char>, room: u32) {
        device.call("name", |device| put_text(&out, room, &device.name()))
    }

    fn nvmlDeviceGetUUID(device: Handle, out: Out<c_char>, room: u32) {
        device.call("uuid", |device| put_text(&out, room, device.uuid()))
    }

    fn nvmlDeviceGetIndex(device: Handle, out: Out<u32>) {
        device.answer("index", out, |device| Some(device.address.slot.unwrap_or(device.index())))
    }

    fn nvmlDeviceGetMinorNumber(device: Handle, out: Out<u32>) {
        device.answer("minor", out, |device| Some(device.minor()))
    }

    fn nvmlDeviceGetCudaComputeCapability(device: Handle, major: Out<c_int>, minor: Out<c_int>) {
        device.call("compute_capability", |device| {
            let [first, second] = device.gpu.compute_capability.ok_or(NOT_SUPPORTED)?;
            put(&major, first).and(put(&minor, second))
        })
    }

    fn nvmlDeviceGetNumGpuCores(device: Handle, out: Out<u32>) {
        device.answer("speed", out, |device| device.gpu.cores.filter(|_| device.is_whole()))
    }

    fn nvmlDeviceGetMaxClockInfo(device: Handle, clock: u32, out: Out<u32>) {
        const GRAPHICS_OR_SM: std::ops::RangeInclusive<u32> = 0..=1;
        device.answer("speed", out, |device| device.gpu.max_clock_mhz.filter(|_| GRAPHICS_OR_SM.contains(&clock)))
    }

    fn nvmlDeviceGetComputeMode(device: Handle, out: Out<u32>) {
        device.answer("compute_mode", out, |device| Some(device.gpu.compute_mode as u32))
    }

    fn nvmlDeviceGetPersistenceMode(device: Handle, out: Out<u32>) {
        device.answer("persistence_mode", out, |device| Some(u32::from(!device.gpu.no_persistence)))
    }

    fn nvmlDeviceGetMigMode(device: Handle, current: Out<u32>, pending: Out<u32>) {
        device.call("mig_mode", |device| {
            let mig = device.gpu.mig.as_ref().filter(|_| device.instance.is_none()).ok_or(NOT_SUPPORTED)?;
            put(&current, mig.enabled.into()).and(put(&pending, mig.pending.into()))
        })
    }

    fn nvmlDeviceGetMaxMigDeviceCount(device: Handle, out: Out<u32>) {
        device.answer("mig_count", out, |device| Some(device.gpu.mig.as_ref().map_or(0, |mig| mig.max_devices)))
    }

    fn nvmlDeviceIsMigDeviceHandle(device: Handle, out: Out<u32>) {
        device.answer("mig_handle", out, |device| Some(device.instance.is_some().into()))
    }

    fn nvmlDeviceGetGpuInstanceId(device: Handle, out: Out<u32>) {
        device.answer("gpu_instance", out, |device| Some(device.instance?.gi_id))
    }

    fn nvmlDeviceGetComputeInstanceId(device: Handle, out: Out<u32>) {
        device.answer("gpu_instance", out, |device| Some(device.instance?.ci_id))
    }
}
