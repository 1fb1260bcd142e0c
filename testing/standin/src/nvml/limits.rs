//! Setting and reading a cgroup's memory limits.

use std::ffi::c_char;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use super::{Handle, INVALID_ARGUMENT, NO_PERMISSION, NOT_FOUND, NOT_SUPPORTED, put};
use crate::limits::{self, Limit};
use crate::{Code, Out, export};

const OPERATING_SYSTEM: Code = 17;
const UNKNOWN: Code = 999;
const NO_LIMIT: u64 = u64::MAX;

/// An `nvmlSetMemoryLimits_v1_t`.
#[repr(C)]
pub struct Limits {
    cgroup_folder: Out<c_char>,
    soft: u64,
    hard: u64,
}

/// An `nvmlGetMemoryLimits_v1_t`.
#[repr(C)]
pub struct LimitsAndUse {
    limits: Limits,
    used: u64,
}

/// The folder that the caller named, and the cgroup that it is.
fn find_cgroup(name: &Out<c_char>) -> Result<(PathBuf, PathBuf), Code> {
    let folder = fs::canonicalize(name.text().ok_or(INVALID_ARGUMENT)?).map_err(|_| OPERATING_SYSTEM)?;
    let cgroup = limits::cgroup_at(&folder).filter(|_| folder.is_dir()).ok_or(OPERATING_SYSTEM)?;
    Ok((folder, cgroup))
}

export! {
    fn nvmlDeviceSetMemoryLimits_v1(device: Handle, given: Out<Limits>) {
        device.call("memory_limits", |device| {
            let (total, _) = device.size().filter(|_| limits::are_supported(&device)).ok_or(NOT_SUPPORTED)?;
            // SAFETY: it has no arguments, and can't fail.
            if unsafe { libc::geteuid() } != 0 {
                return Err(NO_PERMISSION);
            }
            let Limits { cgroup_folder, soft, hard } = given.get().ok_or(INVALID_ARGUMENT)?;
            if soft > hard.min(total) || (hard > total && hard != NO_LIMIT) {
                return Err(INVALID_ARGUMENT);
            }
            let (cgroup_folder, cgroup) = find_cgroup(&cgroup_folder)?;
            let inode = fs::metadata(&cgroup_folder).map_err(|_| OPERATING_SYSTEM)?.ino();
            limits::set(&device, cgroup, Limit { soft, hard, cgroup_folder, inode }).map_err(|_| UNKNOWN)
        })
    }

    fn nvmlDeviceGetMemoryLimits_v1(device: Handle, out: Out<LimitsAndUse>) {
        device.call("memory_limits", |device| {
            limits::are_supported(&device).then_some(()).ok_or(NOT_SUPPORTED)?;
            let cgroup_folder = out.get().ok_or(INVALID_ARGUMENT)?.limits.cgroup_folder;
            let (_, cgroup) = find_cgroup(&cgroup_folder)?;
            let Limit { soft, hard, .. } = limits::on(&device).remove(&cgroup).ok_or(NOT_FOUND)?;
            put(&out, LimitsAndUse { limits: Limits { cgroup_folder, soft, hard }, used: limits::used(&device, &cgroup) })
        })
    }
}
