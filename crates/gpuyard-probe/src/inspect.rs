//! What procfs says of a process that is to be moved or adopted.

use std::path::Path;

use gpuyard_core::units::Bytes;
use rustix::process::Signal;

use crate::cgroup::Cgroups;
use crate::counters::compute::Limits;
use crate::files::{entries, text};
use crate::host;

/// What it was started with, each as `NAME=value`.
pub fn environment(pid: u32) -> Vec<String> {
    let bytes = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    bytes.split(|byte| *byte == 0).map(|entry| String::from_utf8_lossy(entry).into_owned()).collect()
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

/// Its real uid.
pub fn owner(pid: u32) -> Option<u32> {
    status(pid, "Uid:")?.split_whitespace().next()?.parse().ok()
}

pub fn is_stopped(pid: u32) -> bool {
    status(pid, "State:").is_some_and(|state| state.starts_with(['T', 't']))
}

/// Every PyTorch has NCCL's library loaded, so this goes by the threads and shared memory of a live communicator.
pub fn uses_nccl(pid: u32) -> bool {
    let is_nccls = |name: String| name.starts_with("pt_nccl_") || name.starts_with("NCCL");
    entries(format!("/proc/{pid}/task")).any(|(_, task)| is_nccls(text(task.join("comm"))))
        || mappings_of(pid, "/dev/shm/nccl-") > 0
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
