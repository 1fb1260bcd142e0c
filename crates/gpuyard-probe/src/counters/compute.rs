//! CPU and RAM: the machine's, or those of the cgroup that sets the tightest limit below the machine's.

use std::path::{Path, PathBuf};

use gpuyard_core::metrics::{Cpu, HostMemory};
use gpuyard_core::units::Bytes;

use crate::cgroup::Cgroups;
use crate::files::{self, cpu_list, field, number, text};
use crate::host;

const HUGE_PAGE: u64 = 2 << 20;

/// Each limit, with the folder that counts what is used of it.
#[derive(Debug)]
pub struct Limits {
    cpus: Option<(f64, Option<PathBuf>)>,
    ram: Option<(Bytes, PathBuf)>,
}

fn either(folder: &Path, names: [&str; 2]) -> Option<Bytes> {
    names.iter().find_map(|name| number(folder.join(name))).map(Bytes)
}

impl Limits {
    pub fn find(root: &Path, cgroups: &Cgroups) -> Self {
        let online = text(root.join("proc/stat"))
            .lines()
            .filter(|line| line.starts_with("cpu"))
            .count()
            .saturating_sub(1);
        // In version 1 a process can be elsewhere in the hierarchy that counts, among others than share its limit.
        let counted_in = |limited: PathBuf| {
            let place = cgroups.place("cpuacct").filter(|place| place.inside.starts_with(&limited))?;
            Some(place.mount.join(limited))
        };
        let cpus = cpu_limit(cgroups, online as f64).map(|(limited, cpus)| (cpus, counted_in(limited)));
        let (machine, folders) = (host::ram(root).map(|(total, _)| total), cgroups.lineage("memory"));
        let limits = folders
            .into_iter()
            .rev()
            .filter_map(|folder| Some((either(&folder, ["memory.max", "memory.limit_in_bytes"])?, folder)));
        Self { cpus, ram: limits.filter(|(limit, _)| Some(*limit) < machine).min_by_key(|(limit, _)| *limit) }
    }

    pub fn cpus(&self) -> Option<f64> {
        self.cpus.as_ref().map(|(cpus, _)| *cpus)
    }

    pub fn cpu(&self, root: &Path) -> Option<Cpu> {
        let limited = || {
            let (cpus, folder) =
                self.cpus.as_ref().and_then(|(cpus, folder)| Some((*cpus, folder.as_ref()?)))?;
            let version_1 =
                || number::<u64>(folder.join("cpuacct.usage")).map(|nanoseconds| nanoseconds / 1000);
            Some(Cpu::Limited {
                used_us: field(&text(folder.join("cpu.stat")), "usage_usec").or_else(version_1)?,
                cpus,
            })
        };
        limited().or_else(|| {
            let stat = text(root.join("proc/stat"));
            // The columns after these eight count guests' time a second time.
            let words = stat.lines().next()?.split_whitespace().skip(1).take(8);
            let ticks: Vec<u64> = words.map_while(|word| word.parse().ok()).collect();
            let (total, idle) = (ticks.iter().sum::<u64>(), ticks.get(3)? + ticks.get(4)?);
            Some(Cpu::Machine { busy: total - idle, total })
        })
    }

    /// How much there is, how much is used, and the stalls.
    pub fn memory_level(&self, root: &Path) -> Option<HostMemory> {
        let (total, used, pressure) = match &self.ram {
            Some((limit, folder)) => {
                let stat = text(folder.join("memory.stat"));
                let cached =
                    |kind: &str| field(&stat, &format!("total_{kind}")).or(field(&stat, kind)).unwrap_or(0);
                let droppable = cached("inactive_file").saturating_add(cached("active_file"));
                let used = either(folder, ["memory.current", "memory.usage_in_bytes"])? - Bytes(droppable);
                (*limit, used, folder.join("memory.pressure"))
            }
            None => host::ram(root)
                .map(|(total, available)| (total, total - available, root.join("proc/pressure/memory")))?,
        };
        Some(HostMemory { total, used, stalled: stalled(&text(pressure)), ..HostMemory::default() })
    }

    pub fn memory(&self, root: &Path) -> Option<HostMemory> {
        let level = HostMemory {
            scattered: scattered(&text(root.join("proc/buddyinfo"))),
            ..self.memory_level(root)?
        };
        if let Some((_, folder)) = &self.ram {
            let oom_kills = ["memory.events", "memory.oom_control"]
                .iter()
                .find_map(|name| field(&text(folder.join(name)), "oom_kill"));
            return Some(HostMemory { oom_kills, ..level });
        }
        let events = text(root.join("proc/vmstat"));
        let pages = |count: u64| Bytes(count.saturating_mul(files::page_size()));
        let by_zone = events.lines().filter(|line| line.starts_with("pgalloc_"));
        let allocated =
            by_zone.filter_map(|line| line.split_once(' ')?.1.parse().ok()).reduce(u64::saturating_add);
        let turnover = allocated.map(pages).zip(field(&events, "pgfree").map(pages));
        Some(HostMemory { oom_kills: field(&events, "oom_kill"), turnover, ..level })
    }
}

/// How many CPUs the tightest cgroup allows, and its path in its hierarchy.
fn cpu_limit(cgroups: &Cgroups, online: f64) -> Option<(PathBuf, f64)> {
    let quota = |folder: &Path| {
        let version_1 = || {
            format!("{} {}", text(folder.join("cpu.cfs_quota_us")), text(folder.join("cpu.cfs_period_us")))
        };
        let both =
            Some(text(folder.join("cpu.max"))).filter(|text| !text.is_empty()).unwrap_or_else(version_1);
        // No limit is written `max` or `-1`, and neither parses.
        let mut words = both.split_whitespace().map(|word| word.parse::<u64>().ok());
        Some(words.next()?? as f64 / words.next()?? as f64)
    };
    let set = |folder: &Path| {
        let list = text(folder.join("cpuset.cpus.effective")) + &text(folder.join("cpuset.effective_cpus"));
        cpu_list(&list).map(|cpus| cpus.len() as f64)
    };
    let limits = |controller, limit: &dyn Fn(&Path) -> Option<f64>| {
        let Some(place) = cgroups.place(controller) else { return Vec::new() };
        let found = |path: &Path| Some((path.to_owned(), limit(&place.mount.join(path))?));
        place.inside.ancestors().filter_map(found).collect()
    };
    // Of equal limits the outermost is taken, since that is the one that everything inside shares.
    (limits("cpu", &quota).into_iter().chain(limits("cpuset", &set)))
        .filter(|(_, cpus)| *cpus < online)
        .min_by(|one, other| one.1.total_cmp(&other.1).then(one.0.cmp(&other.0)))
}

fn stalled(pressure: &str) -> Option<f32> {
    let percent: f32 = pressure.strip_prefix("some avg10=")?.split(' ').next()?.parse().ok()?;
    percent.is_finite().then(|| (percent / 100.0).clamp(0.0, 1.0))
}

/// A line is "Node 0, zone Normal", then the number of free blocks of 1, 2, 4… pages.
fn scattered(buddies: &str) -> Option<f32> {
    let (mut small, mut all) = (0.0, 0.0);
    for line in buddies.lines() {
        for (count, order) in line.split_whitespace().skip(4).zip(0..32) {
            let block = files::page_size() << order;
            let bytes = count.parse::<u64>().ok()? as f64 * block as f64;
            small += if block < HUGE_PAGE { bytes } else { 0.0 };
            all += bytes;
        }
    }
    (all > 0.0).then(|| (small / all) as f32)
}
