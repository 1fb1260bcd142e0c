//! What a job's hook can't do for itself: show that its process lives, and say that it is missing from a Python.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gpuyard_core::process::ProcessId;
use gpuyard_core::raw::Raw;
use gpuyard_core::unhooked::{self, Reason};
use gpuyard_probe::{inspect, rings, tasks};

use crate::helpers::hook;
use crate::sys::role::INDEPENDENT;

/// Looks are a tenth of the job's age apart, within these bounds. Importing PyTorch takes longer than the first.
const PAUSES: [Duration; 2] = [Duration::from_millis(300), Duration::from_secs(30)];

/// While no process of the job has a ring.
const LOOK_FOR_RINGS_EVERY: Duration = Duration::from_secs(2);

pub struct HookWatch {
    started: Instant,
    /// `None` if the hook couldn't be installed.
    rings: Option<PathBuf>,
    pub tend_at: Option<Instant>,
    has_memory_limit: bool,
    /// `None` once there is nothing to look for.
    pub look_at: Option<Instant>,
    pub warning: Option<String>,
}

impl HookWatch {
    pub fn new(command: &[Raw], is_wanted: bool, rings: Option<PathBuf>, has_memory_limit: bool) -> Self {
        let started = Instant::now();
        let words: Vec<_> = command.iter().map(Raw::lossy).collect();
        let reason = unhooked::isolating_option(&words).filter(|_| is_wanted);
        Self {
            started,
            tend_at: (is_wanted && rings.is_some()).then_some(started + rings::TEND_EVERY),
            rings,
            has_memory_limit,
            look_at: is_wanted.then_some(started + PAUSES[0]),
            warning: reason.map(|reason| reason.warning(has_memory_limit)),
        }
    }

    pub fn tend_rings(&mut self) {
        if let Some(folder) = &self.rings
            && self.tend_at.is_some_and(|due| due <= Instant::now())
        {
            let is_young = self.started.elapsed() < 5 * LOOK_FOR_RINGS_EVERY;
            let pause =
                if rings::tend(folder) || is_young { rings::TEND_EVERY } else { LOOK_FOR_RINGS_EVERY };
            self.tend_at = Some(Instant::now() + pause);
        }
    }

    /// Gives the warning when it finds such a Python below `shim`, or in the containers that `guests` are the first of.
    pub fn look(&mut self, shim: u32, guests: &[ProcessId]) -> Option<&str> {
        let pause = (self.started.elapsed() / 10).clamp(PAUSES[0], PAUSES[1]);
        self.look_at = Some(Instant::now() + pause);
        let reason = if guests.iter().any(|guest| container_trains(guest.pid)) {
            Reason::Container
        } else {
            // Tools such as pip and lsb_release isolate themselves, and lose nothing by it.
            let mut processes = tasks::descendants(shim, &INDEPENDENT).into_iter();
            let pid =
                processes.find(|pid| lack(*pid).is_some() && inspect::has_framework(*pid) == Some(true))?;
            // It may have been between two programs at the first reading.
            match lack(pid)? {
                Reason::Environment if self.rings.is_none() => Reason::NotInstalled,
                reason => reason,
            }
        };
        self.look_at = None;
        Some(self.warning.get_or_insert_with(|| reason.warning(self.has_memory_limit)))
    }
}

/// A container's processes are often root's, and then show only their command lines.
fn container_trains(first: u32) -> bool {
    let mut processes = [first].into_iter().chain(tasks::descendants(first, &[]));
    processes.any(|pid| lack(pid).is_some() && inspect::has_framework(pid) != Some(false))
}

/// `None` for a process that has the hook, has turned it off, or is no Python.
fn lack(pid: u32) -> Option<Reason> {
    // One that has set its title has written over its environment too, so nothing can be said of it.
    let command = inspect::arguments(pid);
    unhooked::python_version(command.first()?)?;
    let environment = inspect::environment(pid);
    let variable = |name: &str| {
        environment.iter().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('=')).unwrap_or_default()
    };
    if variable(hook::SWITCH) == "0" {
        return None;
    }
    if let Some(reason) = unhooked::isolating_option(&command) {
        return Some(reason);
    }
    if inspect::program(pid).is_some_and(|program| unhooked::is_too_old(&program.to_string_lossy())) {
        return Some(Reason::OldPython);
    }

    let mut libraries = variable("LD_PRELOAD").split([':', ' ']).map(Path::new);
    if libraries.any(|library| hook::is_library(library) && as_seen_by(pid, library).exists()) {
        return None;
    }
    let folders: Vec<_> = variable("PYTHONPATH").split(':').map(Path::new).collect();
    let Some(place) = folders.iter().position(|folder| hook::is_folder(folder)) else {
        return Some(Reason::Environment);
    };
    let has_sitecustomize = |folder: &&Path| as_seen_by(pid, &folder.join("sitecustomize.py")).exists();
    if !has_sitecustomize(&folders[place]) {
        return Some(Reason::Container);
    }
    folders[..place].iter().any(has_sitecustomize).then_some(Reason::OtherSitecustomize)
}

fn as_seen_by(pid: u32, path: &Path) -> PathBuf {
    match path.strip_prefix("/") {
        Ok(below_root) => Path::new(&format!("/proc/{pid}/root")).join(below_root),
        Err(_) => Path::new(&format!("/proc/{pid}/cwd")).join(path),
    }
}
