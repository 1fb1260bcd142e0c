//! What MIG instances are made of. A GPU instance's handle, and a compute instance's, is that of a device in it.

use super::{Handle, INVALID_ARGUMENT, NOT_FOUND, NOT_SUPPORTED, put};
use crate::node::{Device, Instance};
use crate::{Code, Out, export};

/// In the order of their constants in nvml.h.
const GPU_PROFILES: [&str; 18] = [
    "1_SLICE",
    "2_SLICE",
    "3_SLICE",
    "4_SLICE",
    "7_SLICE",
    "8_SLICE",
    "6_SLICE",
    "1_SLICE_REV1",
    "2_SLICE_REV1",
    "1_SLICE_REV2",
    "1_SLICE_GFX",
    "2_SLICE_GFX",
    "4_SLICE_GFX",
    "1_SLICE_NO_ME",
    "2_SLICE_NO_ME",
    "1_SLICE_ALL_ME",
    "2_SLICE_ALL_ME",
    "3_SLICE_GFX",
];
const COMPUTE_PROFILES: [&str; 9] = [
    "1_SLICE",
    "2_SLICE",
    "3_SLICE",
    "4_SLICE",
    "7_SLICE",
    "8_SLICE",
    "6_SLICE",
    "1_SLICE_REV1",
    "7_SLICE_NVL",
];

#[repr(C)]
pub struct Attributes {
    counts: [u32; 8],
    memory_mib: u64,
}

#[repr(C)]
pub struct Info<Parents> {
    parents: Parents,
    id: u32,
    profile_id: u32,
    placement: [u32; 2],
}

/// As on real GPUs, a profile's id is not its constant: an H200's `1_SLICE`, which is 0, has the id 19.
fn id_of(constant: usize) -> u32 {
    19 - constant as u32
}

fn constant(names: &[&str], name: Option<&String>, slices: u32) -> Result<usize, Code> {
    let name = name.cloned().unwrap_or_else(|| format!("{slices}_SLICE"));
    names.iter().position(|known| *known == name).ok_or(NOT_SUPPORTED)
}

fn gpu_profile(instance: &Instance) -> Result<usize, Code> {
    constant(&GPU_PROFILES, instance.gi_profile.as_ref(), instance.attributes.gi_slices)
}

fn compute_profile(instance: &Instance) -> Result<usize, Code> {
    constant(&COMPUTE_PROFILES, instance.ci_profile.as_ref(), instance.attributes.gi_slices)
}

fn sibling(device: Device, wanted: impl Fn(&Instance) -> bool) -> Result<Handle, Code> {
    let mut on_gpu = device.node.devices().filter(|other| other.address.gpu == device.address.gpu);
    on_gpu
        .find(|other| other.instance.is_some_and(&wanted))
        .map(|found| Handle::of(found.address))
        .ok_or(NOT_FOUND)
}

fn parent(device: Device) -> Handle {
    Handle::of(crate::node::Address { slot: None, ..device.address })
}

export! {
    fn nvmlDeviceGetAttributes_v2(device: Handle, out: Out<Attributes>) {
        device.answer("mig_attributes", out, |device| {
            let it = &device.instance?.attributes;
            let counts = [
                it.multiprocessors, it.copy_engines, it.decoders, it.encoders, it.jpeg_engines, it.ofa_engines,
                it.gi_slices, it.ci_slices,
            ];
            Some(Attributes { counts, memory_mib: it.memory_mib })
        })
    }

    fn nvmlDeviceGetGpuInstanceById(gpu: Handle, id: u32, out: Out<Handle>) {
        gpu.call("gpu_instance", |gpu| put(&out, sibling(gpu, |other| other.gi_id == id)?))
    }

    fn nvmlGpuInstanceGetComputeInstanceById(part: Handle, id: u32, out: Out<Handle>) {
        part.call("gpu_instance", |device| {
            let own = device.instance.ok_or(INVALID_ARGUMENT)?.gi_id;
            put(&out, sibling(device, |other| (other.gi_id, other.ci_id) == (own, id))?)
        })
    }

    fn nvmlGpuInstanceGetInfo(part: Handle, out: Out<Info<Handle>>) {
        part.call("gpu_instance", |device| {
            let instance = device.instance.ok_or(INVALID_ARGUMENT)?;
            let profile_id = id_of(gpu_profile(instance)?);
            put(&out, Info { parents: parent(device), id: instance.gi_id, profile_id, placement: [0; 2] })
        })
    }

    fn nvmlComputeInstanceGetInfo_v2(part: Handle, out: Out<Info<[Handle; 2]>>) {
        part.call("gpu_instance", |device| {
            let instance = device.instance.ok_or(INVALID_ARGUMENT)?;
            let profile_id = id_of(compute_profile(instance)?);
            put(&out, Info { parents: [parent(device), part], id: instance.ci_id, profile_id, placement: [0; 2] })
        })
    }

    // These two fill in only the id, which comes first, and know only the profiles that are in use.
    fn nvmlDeviceGetGpuInstanceProfileInfo(gpu: Handle, profile: u32, id: Out<u32>) {
        gpu.answer("gpu_instance", id, |gpu| {
            sibling(gpu, |other| gpu_profile(other) == Ok(profile as usize)).ok().map(|_| id_of(profile as usize))
        })
    }

    fn nvmlGpuInstanceGetComputeInstanceProfileInfo(part: Handle, profile: u32, _engines: u32, id: Out<u32>) {
        part.answer("gpu_instance", id, |device| {
            sibling(device, |other| compute_profile(other) == Ok(profile as usize)).ok().map(|_| id_of(profile as usize))
        })
    }
}
