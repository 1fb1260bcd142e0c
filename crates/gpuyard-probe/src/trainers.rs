//! Finding the processes that train, and seeing from outside what their main threads do.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use gpuyard_core::phases::ring::Ring;
use gpuyard_core::phases::samples::{MainThread, Signs};

use crate::files::{Often, entries, record, text};
use crate::rings::{self, Detail};
use crate::tasks::{descendants, is_named};

const LOADER_WORKER: &str = "pt_data_worker";
const MOST_TRAINERS: usize = 16;

fn variable(pid: u32, name: &str) -> Option<String> {
    let environment = text(format!("/proc/{pid}/environ"));
    environment.split('\0').find_map(|entry| Some(entry.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
}

pub fn rank(pid: u32) -> Option<u32> {
    variable(pid, "RANK")?.parse().ok()
}

/// What the hook has recorded for this process and those below it, if it was started with one.
pub fn hooked(pid: u32, detail: Detail) -> Vec<Ring> {
    let family = [vec![pid], descendants(pid, &[])].concat();
    let rings_of = |pid: &u32| {
        let (folder, owner) =
            (variable(*pid, rings::FOLDER_VARIABLE)?, std::fs::metadata(format!("/proc/{pid}")).ok()?.uid());
        Some(rings::read(Path::new(&format!("/proc/{pid}/root{folder}")), owner, detail))
    };
    // In a container it knows itself by another number.
    let own_number = |pid: &u32| {
        let status = text(format!("/proc/{pid}/status"));
        let innermost = status
            .lines()
            .find_map(|line| line.strip_prefix("NSpid:")?.split_whitespace().last()?.parse().ok());
        innermost.unwrap_or(*pid)
    };
    let mut rings = family.iter().find_map(rings_of).unwrap_or_default();
    let numbers: Vec<u32> =
        if rings.is_empty() { Vec::new() } else { family.iter().map(own_number).collect() };
    rings.retain(|ring| numbers.contains(&ring.pid()));
    rings
}

pub fn signs(pid: u32) -> Signs {
    let threads: Vec<_> =
        entries(format!("/proc/{pid}/task")).map(|(_, task)| (record(task.join("comm")), task)).collect();
    let has =
        |starts: &[&str]| threads.iter().any(|(name, _)| starts.iter().any(|start| name.starts_with(start)));
    let is_worker = |child: &str| child.parse().is_ok_and(|child| is_named(child, &[LOADER_WORKER]));
    Signs {
        has_loader_workers: threads
            .iter()
            .any(|(_, task)| text(task.join("children")).split_whitespace().any(is_worker)),
        has_pinning_thread: has(&["pt_data_pin"]),
        has_collective_threads: has(&["pt_gloo", "gloo_", "pt_nccl"]),
        has_autograd_threads: has(&["pt_autograd"]),
        uses_gpu: has(&["cuda-EvtHandlr", "pt_autograd"]),
    }
}

/// Those that show signs of training, from `root` down, since it may be a launcher. Otherwise its Pythons, or itself.
pub fn find(root: u32) -> Vec<u32> {
    let mut family = [vec![root], descendants(root, &[LOADER_WORKER])].concat();
    family.truncate(1024);
    let those = |is_wanted: &dyn Fn(u32) -> bool| {
        let found: Vec<_> =
            family.iter().copied().filter(|pid| is_wanted(*pid)).take(MOST_TRAINERS).collect();
        (!found.is_empty()).then_some(found)
    };
    those(&|pid| signs(pid) != Signs::default())
        .or_else(|| those(&|pid| text(format!("/proc/{pid}/maps")).contains("/libtorch")))
        .unwrap_or(vec![root])
}

/// A process's main thread.
pub struct Watched {
    stat: Often,
    waits_in: Often,
}

impl Watched {
    pub fn new(pid: u32) -> Self {
        let file = |name| Often::new(format!("/proc/{pid}/task/{pid}/{name}"));
        Self { stat: file("stat"), waits_in: file("wchan") }
    }

    /// `None` once it has ended.
    pub fn state(&self) -> Option<MainThread> {
        Some(match self.stat.read().rsplit_once(") ")?.1.chars().next()? {
            'R' => MainThread::Running,
            'D' => MainThread::OnDisk,
            'T' | 't' => MainThread::Stopped,
            'Z' | 'X' => return None,
            _ => match self.waits_in.read() {
                place
                    if ["poll", "select", "pipe", "unix_stream"].iter().any(|part| place.contains(part)) =>
                {
                    MainThread::Polling
                }
                place if place.contains("futex") => MainThread::OnFutex,
                place if place.contains("nanosleep") => MainThread::OnTimer,
                _ => MainThread::Sleeping,
            },
        })
    }
}
