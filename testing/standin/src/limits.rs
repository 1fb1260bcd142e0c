//! Driver 615's limit on the memory that a cgroup may take from a GPU. The limits are in `limits/`, a file for each GPU.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::node::Device;
use crate::{folder, usage};

const FIRST_DRIVER: u32 = 615;

#[derive(Serialize, Deserialize)]
pub struct Limit {
    /// It is only remembered.
    pub soft: u64,
    pub hard: u64,
    /// These tell the cgroup from a later one of the same name, which has no limit.
    pub cgroup_folder: PathBuf,
    pub inode: u64,
}

pub fn are_supported(device: &Device) -> bool {
    let major = device.node.driver_version.split('.').next().and_then(|major| major.parse::<u32>().ok());
    major.is_some_and(|major| major >= FIRST_DRIVER) && device.is_whole() && device.size().is_some()
}

fn file_of(device: &Device) -> PathBuf {
    folder().join("limits").join(usage::name_of(device))
}

/// A device's limits, by each cgroup's path as `/proc/PID/cgroup` gives it.
pub fn on(device: &Device) -> BTreeMap<PathBuf, Limit> {
    let text = are_supported(device).then(|| fs::read(file_of(device)).ok()).flatten();
    let mut limits: BTreeMap<_, Limit> =
        text.and_then(|text| serde_json::from_slice(&text).ok()).unwrap_or_default();
    // A process in a container may not see the folder, and is limited all the same.
    limits
        .retain(|_, limit| !fs::metadata(&limit.cgroup_folder).is_ok_and(|found| found.ino() != limit.inode));
    limits
}

pub fn set(device: &Device, cgroup: PathBuf, limit: Limit) -> io::Result<()> {
    let _lock = usage::lock(device)?;
    let mut limits = on(device);
    limits.insert(cgroup, limit);
    // Jobs of any user read it, and must never find it half written.
    if fs::create_dir(folder().join("limits")).is_ok() {
        fs::set_permissions(folder().join("limits"), fs::Permissions::from_mode(0o755))?;
    }
    let draft = file_of(device).with_extension("new");
    fs::write(&draft, serde_json::to_vec(&limits)?)?;
    fs::set_permissions(&draft, fs::Permissions::from_mode(0o644))?;
    fs::rename(draft, file_of(device))
}

/// The path of the version 2 cgroup that a folder is. The folder's own path must have no links in it.
pub fn cgroup_at(cgroup_folder: &Path) -> Option<PathBuf> {
    fs::read_to_string("/proc/self/mountinfo").ok()?.lines().rev().find_map(|line| {
        let (mount, _) = line.split_once(" - cgroup2 ")?;
        let [_, _, _, root, mount_point, ..] = mount.split(' ').collect::<Vec<_>>()[..] else { return None };
        Some(Path::new(root).join(cgroup_folder.strip_prefix(mount_point).ok()?))
    })
}

fn cgroup_of(process: &str) -> Option<PathBuf> {
    let text = fs::read_to_string(format!("/proc/{process}/cgroup")).ok()?;
    text.lines().find_map(|line| line.strip_prefix("0::")).map(PathBuf::from)
}

/// What the processes in a cgroup and below it hold on a device.
pub fn used(device: &Device, cgroup: &Path) -> u64 {
    let is_inside = |pid: u32| cgroup_of(&pid.to_string()).is_some_and(|path| path.starts_with(cgroup));
    let real = usage::of_real_processes(device).into_iter();
    real.filter(|it| is_inside(it.pid - device.node.pid_offset)).map(|it| it.bytes).sum()
}

/// How much more the limits on this process's cgroup, and on those above it, let it take.
pub fn room(device: &Device) -> Option<u64> {
    let limits = Some(on(device)).filter(|limits| !limits.is_empty())?;
    let own = cgroup_of("self")?;
    let above = limits.iter().filter(|(cgroup, _)| own.starts_with(cgroup));
    above.map(|(cgroup, limit)| limit.hard.saturating_sub(used(device, cgroup))).min()
}

/// The hard limit on this process's own cgroup, and what is left of it. `cuMemGetInfo` shows no other.
pub fn shown(device: &Device) -> Option<(u64, u64)> {
    let limits = Some(on(device)).filter(|limits| !limits.is_empty())?;
    let own = cgroup_of("self")?;
    let hard = limits.get(&own)?.hard;
    Some((hard, hard.saturating_sub(used(device, &own))))
}
