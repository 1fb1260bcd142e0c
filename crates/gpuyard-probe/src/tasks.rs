//! The CPU time, RAM and I/O of a job's processes, at a cost that doesn't grow with the machine's others.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use gpuyard_core::metrics::TaskCounters;
use gpuyard_core::process::{JobCgroup, ProcessId};
use gpuyard_core::units::{Bytes, Millis};

use crate::cgroup::{Cgroups, Gauges, JobCgroupExt};
use crate::files::{self, Often, field, record, text};
use crate::process::{ProcessIdExt, Stat, Tree, listed_children, lists_children, stat};

const MOST_PROCESSES: usize = 4096;
/// Finding a job's processes means a file for each thread, and a training job has hundreds.
const SEARCH_EVERY: Duration = Duration::from_secs(5);

fn microseconds(ticks: u64) -> u64 {
    ticks.saturating_mul(1_000_000 / rustix::param::clock_ticks_per_second().max(1))
}

fn resident(stat: &Stat) -> Bytes {
    Bytes(stat.resident_pages.saturating_mul(files::page_size()))
}

/// With that of the children that it has collected. Only its owner and root may read it.
pub fn io(pid: u32) -> Option<(Bytes, Bytes)> {
    parse_io(&record(format!("/proc/{pid}/io")))
}

fn parse_io(counts: &str) -> Option<(Bytes, Bytes)> {
    Some((Bytes(field(counts, "read_bytes:")?), Bytes(field(counts, "write_bytes:")?)))
}

pub fn is_named(pid: u32, names: &[&str]) -> bool {
    stat(pid).is_some_and(|stat| names.contains(&stat.name.as_str()))
}

/// When a process started, from its start time in clock ticks since boot.
pub fn started(start: u64) -> Millis {
    crate::host::now() - age(start)
}

fn age(start: u64) -> Millis {
    crate::host::uptime() - Millis(microseconds(start) / 1000)
}

/// What shows whether a process works. It can be read until the process is collected.
pub struct Vitals {
    pub name: String,
    pub age: Millis,
    /// With that of the children that it has collected, like the next two.
    pub cpu: Millis,
    /// Through files and pipes, cached or not. Only its owner and root may read them.
    pub read: Option<Bytes>,
    pub written: Option<Bytes>,
    pub childrens_cpu: Millis,
    /// It changes whenever the process collects a child.
    pub childrens_faults: u64,
    pub is_runnable: bool,
    pub is_exiting: bool,
}

pub fn vitals(pid: u32) -> Option<Vitals> {
    let stat = stat(pid)?;
    let counts = record(format!("/proc/{pid}/io"));
    Some(Vitals {
        age: age(stat.start),
        cpu: Millis(microseconds(stat.cpu[0] + stat.cpu[1]) / 1000),
        read: field(&counts, "rchar:").map(Bytes),
        written: field(&counts, "wchar:").map(Bytes),
        childrens_cpu: Millis(microseconds(stat.cpu[1]) / 1000),
        childrens_faults: stat.childrens_faults,
        is_runnable: stat.is_runnable,
        is_exiting: stat.is_exiting,
        name: stat.name,
    })
}

/// The start of its command line, as `ps` shows it to anyone, if it still has this name.
pub fn command_line(pid: u32, name: &str) -> Option<String> {
    let words = is_named(pid, &[name]).then(|| text(format!("/proc/{pid}/cmdline")))?;
    Some(words.trim_end_matches('\0').replace('\0', " ").chars().take(1024).collect())
}

/// One process alone, with its start time.
pub fn of_process(pid: u32) -> Option<(u64, TaskCounters)> {
    let stat = stat(pid)?;
    Some((
        stat.start,
        TaskCounters {
            cpu_us: Some(microseconds(stat.cpu[0])),
            ram: Some(resident(&stat)),
            io: io(pid),
            ..TaskCounters::default()
        },
    ))
}

/// The descendants of `root`, parents first, without the branches that start at a `skipped` name.
pub fn descendants(root: u32, skipped: &[&str]) -> Vec<u32> {
    if !lists_children() {
        return Tree::scan().descendants(root, skipped).iter().map(|process| process.pid).collect();
    }
    let (mut found, mut parents) = (Vec::new(), Vec::from_iter(stat(root).map(|stat| (root, stat.threads))));
    while let Some((parent, threads)) = parents.pop().filter(|_| found.len() < MOST_PROCESSES) {
        for child in listed_children(parent, threads) {
            if let Some(stat) = stat(child).filter(|stat| !skipped.contains(&stat.name.as_str())) {
                found.push(child);
                parents.push((child, stat.threads));
            }
        }
    }
    found
}

/// The anonymous and shared memory of these processes, if it exceeds `limit` even when each page counts once.
pub fn ram_beyond(pids: &[u32], limit: Bytes) -> Option<Bytes> {
    let proportional = |pid: &u32| {
        let sums = text(format!("/proc/{pid}/smaps_rollup"));
        let parts =
            field(&sums, "Pss_Anon:").zip(field(&sums, "Pss_Shmem:")).map(|(own, shared)| own + shared);
        Bytes(parts.unwrap_or(0) << 10)
    };
    // The exact figure walks every page, so the cheap one, which is never less, goes first.
    let most: Bytes = pids.iter().filter_map(|pid| stat(*pid)).map(|stat| resident(&stat)).sum();
    (most > limit).then(|| pids.iter().map(proportional).sum()).filter(|exact| *exact > limit)
}

/// How many processes the kernel has killed for lack of memory since boot.
pub fn oom_kills() -> Option<u64> {
    field(&text("/proc/vmstat"), "oom_kill")
}

/// One job's processes: those in its cgroup, or else its shim's descendants; and its guests with theirs.
pub struct Family {
    pub shim: Option<ProcessId>,
    guests: Vec<ProcessId>,
    cgroup: Option<(JobCgroup, Gauges)>,
    members: Vec<Member>,
    /// The shim's counts, which include every process that it has collected: clock ticks, and I/O.
    collected: Option<(u64, Option<(Bytes, Bytes)>)>,
    met: Instant,
    searched: Option<Instant>,
}

struct Member {
    pid: u32,
    /// Not needed where the cgroup counts all that it would.
    stat: Option<Often>,
    /// The cgroup, if there is one, counts it.
    is_inside: bool,
    io: Often,
}

impl Family {
    pub fn new(shim: Option<ProcessId>, cgroup: Option<&JobCgroup>) -> Self {
        let cgroup = cgroup.map(|cgroup| (cgroup.clone(), cgroup.gauges()));
        Self {
            shim,
            guests: Vec::new(),
            cgroup,
            members: Vec::new(),
            collected: None,
            met: Instant::now(),
            searched: None,
        }
    }

    pub fn read(&mut self, guests: &[ProcessId], skipped: &[&str]) -> TaskCounters {
        if self.guests != guests {
            self.guests = guests.to_vec();
            self.searched = None;
        }
        let (cpu_us, ram) =
            self.cgroup.as_mut().map_or((None, None), |(_, gauges)| (gauges.cpu_us(), gauges.ram()));
        // A new job is still starting its processes.
        let is_due =
            self.searched.is_none_or(|last| last.elapsed() >= SEARCH_EVERY.min(self.met.elapsed() / 4));
        let has_changed = is_due && self.search(skipped, cpu_us.is_none() || ram.is_none());
        // A process that has ended is in its parent's count, and parents are read first, so none is counted twice.
        let (mut ticks, mut flows, mut resident_sum) = self
            .collected
            .map_or((None, None, Bytes::ZERO), |(ticks, flows)| (Some(ticks), flows, Bytes::ZERO));
        let (mut ticks_outside, mut resident_outside) = (0, Bytes::ZERO);
        for member in &self.members {
            if let Some(stat) = member.stat.as_ref().and_then(|file| Stat::parse(&file.read())) {
                let (own_ticks, own_resident) = (stat.cpu[0] + stat.cpu[1], resident(&stat));
                ticks = ticks.map(|sum| sum + own_ticks);
                resident_sum += own_resident;
                if !member.is_inside {
                    ticks_outside += own_ticks;
                    resident_outside += own_resident;
                }
            }
            if let (Some(sum), Some(own)) = (&mut flows, parse_io(&member.io.read())) {
                *sum = (sum.0 + own.0, sum.1 + own.1);
            }
        }
        TaskCounters {
            cpu_us: cpu_us.map(|inside| inside + microseconds(ticks_outside)).or(ticks.map(microseconds)),
            ram: ram.map(|inside| inside + resident_outside).or(ticks.map(|_| resident_sum)),
            io: flows,
            cpu_jumped: has_changed && (cpu_us.is_none() || !self.guests.is_empty()),
            io_jumped: has_changed,
        }
    }

    pub fn pids(&self) -> impl Iterator<Item = u32> {
        self.members.iter().map(|member| member.pid)
    }

    /// Returns whether the members have changed.
    fn search(&mut self, skipped: &[&str], needs_stat: bool) -> bool {
        self.collected = match self.shim {
            Some(shim) => stat(shim.pid)
                .filter(|found| found.start == shim.start)
                .map(|found| (found.cpu[1], io(shim.pid))),
            None => Some((0, Some(Default::default()))),
        };
        let mut pids = match (&self.cgroup, self.shim) {
            (Some((cgroup, _)), _) => cgroup.members(),
            (None, Some(shim)) if self.collected.is_some() => descendants(shim.pid, skipped),
            (None, _) => Vec::new(),
        };
        let inside = pids.len();
        for guest in self.guests.iter().filter(|guest| guest.is_alive()) {
            if !pids.contains(&guest.pid) {
                pids.extend([guest.pid].into_iter().chain(descendants(guest.pid, skipped)));
            }
        }
        let has_changed = !self.pids().eq(pids.iter().copied());
        if has_changed {
            self.members.clear();
            let open = |pid: u32, file: &str| Often::new(format!("/proc/{pid}/{file}"));
            self.members.extend(pids.into_iter().enumerate().map(|(position, pid)| Member {
                pid,
                stat: (needs_stat || position >= inside).then(|| open(pid, "stat")),
                is_inside: position < inside,
                io: open(pid, "io"),
            }));
        }
        self.searched = Some(Instant::now());
        has_changed
    }
}

/// The threads of a process and of all that descend from it.
pub fn count_with_descendants(root: u32) -> u64 {
    descendants(root, &[]).into_iter().chain([root]).filter_map(stat).map(|stat| stat.threads).sum()
}

/// A limit on processes and threads that this process is under, and how many more that allows.
#[derive(Debug, Clone, Copy)]
pub struct Headroom {
    pub limit: u64,
    pub spare: u64,
}

/// The tightest of `ulimit -u` and the cgroups' `pids.max`. `None` while at least `plenty` are spare.
pub fn headroom(cgroups: &Cgroups, plenty: u64) -> Option<Headroom> {
    let of_cgroups = cgroups.lineage("pids").into_iter().filter_map(|folder| {
        let limit: u64 = files::number(folder.join("pids.max"))?;
        Some(Headroom { limit, spare: limit.saturating_sub(files::number(folder.join("pids.current"))?) })
    });
    of_cgroups.chain(users_headroom(plenty)).filter(|room| room.spare < plenty).min_by_key(|room| room.spare)
}

fn users_headroom(plenty: u64) -> Option<Headroom> {
    // The kernel doesn't hold root to this limit.
    let uid = Some(rustix::process::getuid()).filter(|uid| !uid.is_root())?.as_raw();
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nproc).current?;
    // Counting the user's reads all of /proc, so the machine's total goes first.
    let everybodys: u64 = record("/proc/loadavg").split([' ', '/']).nth(4)?.parse().ok()?;
    if everybodys + plenty <= limit {
        return None;
    }
    let used: u64 = files::entries("/proc")
        .filter(|(_, folder)| folder.metadata().is_ok_and(|found| found.uid() == uid))
        .filter_map(|(name, _)| Some(stat(name.parse().ok()?)?.threads))
        .sum();
    Some(Headroom { limit, spare: limit.saturating_sub(used) })
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    #[test]
    fn a_child_of_any_thread_is_a_descendant() {
        let from_a_thread = || {
            let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
            let is_found = super::descendants(std::process::id(), &[]).contains(&child.id());
            child.wait().unwrap();
            is_found
        };
        assert!(std::thread::spawn(from_a_thread).join().unwrap());
    }
}
