//! A container's AMD GPUs. ROCm needs no toolkit: it counts the GPUs whose render nodes it can open.
//!
//! An engine starts a container outside the job's cgroup, so the job's own numbers may mean other GPUs there.

use gpuyard_core::visibility::{HIP_MASK, ROCR_MASK};
use rustix::fs::Access;

use super::ContainerResources;
use super::line::{Engine, Flag, Line};
use crate::sys::invocation::first_numbers;

const KFD: &str = "/dev/kfd";
const DRI: &str = "/dev/dri";
const RENDER_NODE: &str = "/dev/dri/renderD";
const UNKNOWN_NUMBERS: &str = "this container could open every GPU, and the job's have no UUIDs to tell them by; \
    leave out --privileged, or whatever else gives it all of /dev/dri";

/// Whether some GPU is closed to this process, as by the service's fence or Slurm's `ConstrainDevices`.
pub fn is_fenced() -> bool {
    let mut files = std::fs::read_dir(DRI).into_iter().flatten().flatten().map(|entry| entry.path());
    files.any(|file| {
        file.to_string_lossy().starts_with(RENDER_NODE)
            && rustix::fs::access(&file, Access::READ_OK | Access::WRITE_OK).is_err()
    })
}

/// The host's side of `PATH[:PATH[:OPTIONS]]`.
fn source(mapping: &str) -> &str {
    mapping.split(':').next().unwrap_or_default().trim_end_matches('/')
}

pub fn chooses_gpus(flag: &Flag) -> bool {
    let device = source(flag.value.as_deref().unwrap_or_default());
    flag.is("device")
        && (device == DRI || device.starts_with(RENDER_NODE) || device.starts_with("amd.com/gpu="))
}

/// An older daemon doesn't name the files.
fn knows_files(resources: &ContainerResources) -> bool {
    resources.minors.len() == resources.uuids.len()
}

pub fn options(line: &Line, resources: &ContainerResources) -> Vec<String> {
    let mut files = Vec::new();
    if !resources.uuids.is_empty() && !line.values("device").any(|device| source(device) == KFD) {
        files.push(KFD.to_owned());
    }
    if knows_files(resources) {
        files.extend(resources.minors.iter().map(|minor| format!("{RENDER_NODE}{minor}")));
    } else {
        files.push(DRI.to_owned());
    }
    files.iter().map(|file| format!("--device={file}")).collect()
}

fn opens_other_gpus(line: &Line, is_root: bool) -> bool {
    let mut mounted = line
        .values("v")
        .chain(line.values("volume"))
        .map(source)
        .chain(line.values("mount").flat_map(|mount| mount.split([',', '='])).map(source));
    // Without root, podman can't keep a container from a device file that it has.
    let has_mounted_them =
        line.engine == Engine::Podman && !is_root && mounted.any(|path| path == "/dev" || path == DRI);
    has_mounted_them
        || line.has_switch(' ', "privileged")
        || line.values("device-cgroup-rule").next().is_some()
        || line.values("runtime").any(|runtime| runtime == "amd")
}

pub fn masks(
    line: &Line,
    resources: &ContainerResources,
    is_root: bool,
    jobs_mask: Option<String>,
) -> Result<Vec<(&'static str, String)>, &'static str> {
    let numbers = first_numbers(resources.uuids.len());
    // A card with no UUID is listed by its number.
    let mask = if resources.uuids.iter().all(|uuid| uuid.starts_with("GPU-")) {
        resources.uuids.join(",")
    } else if knows_files(resources) && !opens_other_gpus(line, is_root) {
        numbers.clone()
    } else {
        jobs_mask.filter(|_| !resources.is_fenced).ok_or(UNKNOWN_NUMBERS)?
    };
    Ok(vec![(ROCR_MASK, mask), (HIP_MASK, numbers)])
}
