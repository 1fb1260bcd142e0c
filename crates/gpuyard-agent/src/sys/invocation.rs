//! Reading what a job takes from its submitter, and telling a program which GPUs it may see.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use gpuyard_api::invocation::{Attributes, Command, Context};
use gpuyard_core::inventory::Vendor;
use gpuyard_core::job::Options;
use gpuyard_core::raw::Raw;
use gpuyard_core::visibility::{CUDA_MASK, HIP_MASK, ROCR_MASK, Viewpoint};
use gpuyard_probe::host;
use gpuyard_probe::slurm::Allocation;
use rustix::fs::Mode;

use crate::sys::error::{Doing, Result};

/// The mask that gpuyard gave a job, and those that its submitter had.
pub(crate) const GIVEN_MASK: &str = gpuyard_guard::GIVEN_MASK_VARIABLE;
pub(crate) const OUTER_MASK: &str = "GPUYARD_OUTER_VISIBLE_DEVICES";

/// `argv`, to be run in the current folder.
pub fn command_here(argv: Vec<OsString>) -> Result<Command> {
    let cwd: PathBuf =
        std::env::current_dir().doing("find the current folder, which may have been deleted")?;
    Ok(Command { argv: argv.into_iter().map(Raw::from).collect(), cwd: cwd.into() })
}

/// This process's environment and attributes.
pub fn capture_context() -> Context {
    let umask = rustix::process::umask(Mode::empty());
    rustix::process::umask(umask);
    let attributes = Attributes {
        umask: umask.as_raw_mode(),
        limits: crate::sys::os::limits(),
        nice: rustix::process::getpriority_process(None).unwrap_or(0),
        cpus: allowed_cpus(),
    };
    Context {
        variables: std::env::vars_os().map(|(name, value)| (name.into(), value.into())).collect(),
        attributes,
    }
}

/// The context, if the job has notifications to run in it.
pub(crate) fn context_for_notifications(options: &Options) -> Option<Context> {
    options.subscriptions().next().map(|_| capture_context())
}

/// What this process sees of the GPUs.
///
/// A job that submits jobs is not limited to its own GPUs, where they would wait for it while it waits for them:
/// while its mask is still the one that gpuyard set, its submitter's counts instead.
pub fn viewpoint() -> Viewpoint {
    let variable = |name: &str| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned());
    let is_ours =
        variable(GIVEN_MASK).is_some_and(|given| variable(CUDA_MASK).or(variable(ROCR_MASK)) == Some(given));
    let outer = variable(OUTER_MASK).filter(|_| is_ours).and_then(|masks| serde_json::from_str(&masks).ok());
    let mut viewpoint = Viewpoint {
        minors: host::openable_gpu_minors(),
        ..outer.unwrap_or_else(|| Viewpoint::with_masks(variable))
    };
    if Allocation::current().is_some() && viewpoint.mask.is_none() && viewpoint.rocr_mask.is_none() {
        viewpoint.mask = Allocation::mask(viewpoint.minors.as_ref().map(|minors| minors.len()));
    }
    viewpoint
}

/// The mask for `count` GPUs that are all there is to see.
pub(crate) fn first_numbers(count: usize) -> String {
    (0..count).map(|number| number.to_string()).collect::<Vec<_>>().join(",")
}

/// Has `program` see only `devices`.
pub fn set_mask(program: &mut std::process::Command, vendor: Vendor, devices: &str) {
    match vendor {
        Vendor::Nvidia => program.env("CUDA_DEVICE_ORDER", "PCI_BUS_ID").env(CUDA_MASK, devices),
        // Each of the others picks again from among these. Ray refuses the first without HIP's, so that names them all.
        Vendor::Amd => program
            .env(ROCR_MASK, devices)
            .env(HIP_MASK, first_numbers(devices.split_terminator(',').count()))
            .env_remove(CUDA_MASK)
            .env_remove("GPU_DEVICE_ORDINAL"),
    };
}

/// Whether a folder of `path`, a value of `PATH`, has `program`. With no `PATH` it may be anywhere.
pub fn is_on_path(program: &Path, path: Option<&OsStr>) -> bool {
    path.is_none_or(|path| std::env::split_paths(path).any(|folder| folder.join(program).exists()))
}

/// In a job that we kept to some CPUs: those, and the ones that its submitter had.
pub(crate) const BOUND_CPUS: &str = "GPUYARD_BOUND_CPUS";

/// The CPUs that a new job may have. A job that submits another passes on its own submitter's, as with the mask.
pub(crate) fn allowed_cpus() -> Vec<u32> {
    let own = host::allowed_cpus();
    let bound =
        std::env::var(BOUND_CPUS).ok().and_then(|text| serde_json::from_str::<[Vec<u32>; 2]>(&text).ok());
    match bound {
        Some([given, outer]) if given == own => outer,
        _ => own,
    }
}
