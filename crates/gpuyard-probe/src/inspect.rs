//! What procfs says of a process that is to be moved or adopted.

use std::path::{Path, PathBuf};

use gpuyard_core::units::Bytes;
use rustix::io::Errno;
use rustix::process::Signal;

use crate::cgroup::Cgroups;
use crate::counters::compute::Limits;
use crate::files::{entries, text, try_text};
use crate::host;

/// What it was started with, each as `NAME=value`.
pub fn environment(pid: u32) -> Vec<String> {
    let bytes = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    bytes.split(|byte| *byte == 0).map(|entry| String::from_utf8_lossy(entry).into_owned()).collect()
}

/// Its command line, which is empty once it has ended.
pub fn arguments(pid: u32) -> Vec<String> {
    text(format!("/proc/{pid}/cmdline")).split_terminator('\0').map(str::to_owned).collect()
}

pub fn program(pid: u32) -> Option<PathBuf> {
    std::fs::read_link(format!("/proc/{pid}/exe")).ok()
}

fn status(pid: u32, key: &str) -> Option<String> {
    text(format!("/proc/{pid}/status"))
        .lines()
        .find_map(|line| Some(line.strip_prefix(key)?.trim().to_owned()))
}

fn signal_mask(pid: u32, key: &str) -> u64 {
    status(pid, key).and_then(|mask| u64::from_str_radix(&mask, 16).ok()).unwrap_or(0)
}

fn has_signal(mask: u64, signal: i32) -> bool {
    mask.checked_shr(signal as u32 - 1).is_some_and(|bits| bits & 1 == 1)
}

/// Those that it has a handler for, or blocks, as one that waits for them does. Bit N - 1 stands for signal N.
pub fn caught_signals(pid: u32) -> u64 {
    signal_mask(pid, "SigCgt:") | signal_mask(pid, "SigBlk:")
}

pub fn catches(pid: u32, signal: i32) -> bool {
    has_signal(caught_signals(pid), signal)
}

pub fn ignores(pid: u32, signal: i32) -> bool {
    has_signal(signal_mask(pid, "SigIgn:"), signal)
}

/// Linux marks a process with a pending KILL as soon as any fatal signal is sent to it.
pub fn is_being_killed(pid: u32) -> bool {
    has_signal(signal_mask(pid, "SigPnd:") | signal_mask(pid, "ShdPnd:"), Signal::KILL.as_raw())
}

/// Whether a script started it, or an ancestor, with `&`. POSIX has the shell make those ignore INT and QUIT.
pub fn is_in_background(pid: u32) -> bool {
    let ignored = signal_mask(pid, "SigIgn:");
    has_signal(ignored, Signal::QUIT.as_raw()) && has_signal(ignored, Signal::INT.as_raw())
}

/// Whether it has loaded CUDA or ROCm, as any process that holds GPU memory has.
pub fn has_gpu_library(pid: u32) -> bool {
    let maps = text(format!("/proc/{pid}/maps"));
    maps.contains("/libcuda.so") || maps.contains("/libhsa-runtime")
}

/// Whether it has loaded PyTorch or JAX. `None` if it isn't ours to look into.
pub fn has_framework(pid: u32) -> Option<bool> {
    match try_text(format!("/proc/{pid}/maps")) {
        Ok(maps) => Some(maps.contains("/libtorch") || maps.contains("/jaxlib/")),
        Err(Errno::ACCESS | Errno::PERM) => None,
        Err(_) => Some(false),
    }
}

/// The file of NVIDIA's runtime that it has loaded. Some wheels give that a longer name.
pub fn cuda_runtime(pid: u32) -> Option<std::path::PathBuf> {
    let maps = try_text(format!("/proc/{pid}/maps")).ok()?;
    let mut files = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    files
        .find(|file| file.rsplit('/').next().is_some_and(|name| name.starts_with("libcudart")))
        .map(Into::into)
}

/// Its real uid.
pub fn owner(pid: u32) -> Option<u32> {
    status(pid, "Uid:")?.split_whitespace().next()?.parse().ok()
}

pub fn is_stopped(pid: u32) -> bool {
    status(pid, "State:").is_some_and(|state| state.starts_with(['T', 't']))
}

/// Every PyTorch has NCCL's library loaded, so this goes by what a live communicator has.
///
/// Its threads have names only under `NCCL_SET_THREAD_NAME` or some versions of PyTorch, and one rank needs no shared memory.
pub fn uses_nccl(pid: u32) -> bool {
    let is_nccls = |name: String| name.starts_with("pt_nccl_") || name.starts_with("NCCL");
    entries(format!("/proc/{pid}/task")).any(|(_, task)| is_nccls(text(task.join("comm"))))
        || mappings_of(pid, "/dev/shm/nccl-") > 0
        || has_socket(pid, "tmp/nccl-socket-")
}

/// Whether it holds a Unix socket whose name begins so, after the / of a path or the @ of an abstract one.
/// From NCCL 2.20 every communicator has one.
fn has_socket(pid: u32, start: &str) -> bool {
    let mut links = Vec::new();
    for line in text(format!("/proc/{pid}/net/unix")).lines() {
        let mut columns = line.split_whitespace().skip(6);
        if let (Some(inode), Some(name)) = (columns.next(), columns.next())
            && name.trim_start_matches(['@', '/']).starts_with(start)
        {
            links.push(PathBuf::from(format!("socket:[{inode}]")));
        }
    }
    !links.is_empty()
        && entries(format!("/proc/{pid}/fd"))
            .any(|(_, file)| std::fs::read_link(file).is_ok_and(|link| links.contains(&link)))
}

/// Any CUDA process may have one such mapping. Only those with managed memory are reported to have more.
pub fn uses_managed_memory(pid: u32) -> bool {
    mappings_of(pid, "/dev/nvidia-uvm") > 1
}

fn mappings_of(pid: u32, path: &str) -> usize {
    text(format!("/proc/{pid}/maps")).matches(path).count()
}

/// How much more RAM it could take, by the machine and by its cgroup.
pub fn ram_headroom(pid: u32) -> Option<Bytes> {
    let root = Path::new("/");
    let own = Limits::find(root, &Cgroups::of(root, pid)).memory_level(root)?;
    Some((own.total - own.used).min(host::ram(root)?.1))
}

/// Each resource's number with its soft and hard limit. The file lists them in the kernel's order, after a name of 25 columns.
pub fn limits(pid: u32) -> Option<Vec<(u32, u64, u64)>> {
    let limit = |(line, resource): (&str, u32)| {
        let mut values = line
            .get(25..)?
            .split_whitespace()
            .map(|word| if word == "unlimited" { Some(u64::MAX) } else { word.parse().ok() });
        Some((resource, values.next()??, values.next()??))
    };
    text(format!("/proc/{pid}/limits"))
        .lines()
        .skip(1)
        .zip(0..)
        .map(limit)
        .collect::<Option<Vec<_>>>()
        .filter(|all| !all.is_empty())
}

#[cfg(test)]
mod tests {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixDatagram};

    use super::*;

    #[test]
    fn a_communicator_whose_threads_have_no_names_is_known_by_its_socket() {
        let (own, parent) = (std::process::id(), std::os::unix::process::parent_id());
        assert!(!uses_nccl(own));
        // NCCL writes over the path's first character, and binds the whole address with its padding.
        let name = format!("{:\0<107}", format!("tmp/nccl-socket-0-{own:x}"));
        let _socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap();
        assert!(uses_nccl(own) && !uses_nccl(parent));
    }
}
