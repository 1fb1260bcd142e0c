//! Processes, as procfs shows them. Any of them may vanish between two calls.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use gpuyard_core::inventory::{Inventory, LocalProcess};
use gpuyard_core::process::ProcessId;

use crate::files::{entries, record, text};
use crate::host;

/// The kernel gives the first pid namespace this fixed inode number (`PROC_PID_INIT_INO`).
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
/// From the kernel's `sched.h`.
const PF_EXITING: u64 = 4;
const DEEPEST_LINEAGE: usize = 64;
/// A process can change its name, its user and its ancestors, but seldom does.
const DESCRIPTIONS_LAST: Duration = Duration::from_secs(30);

/// What procfs says of a [`ProcessId`].
pub trait ProcessIdExt: Sized {
    fn of(pid: u32) -> Option<Self>;

    fn current() -> Option<Self>;

    fn is_visible(&self) -> bool;

    /// How it ended, as `wait` would put it, while its parent has yet to collect it.
    fn wait_status(&self) -> Option<i32>;

    /// False too for a process that we can't see.
    fn is_alive(&self) -> bool;
}

impl ProcessIdExt for ProcessId {
    fn of(pid: u32) -> Option<Self> {
        procfs_is_ours().then_some(id_from_stat(&stat(pid)?))
    }

    fn current() -> Option<Self> {
        Some(id_from_stat(&Stat::parse(&record("/proc/self/stat"))?))
    }

    fn is_visible(&self) -> bool {
        self.namespace == pid_namespace()
    }

    fn wait_status(&self) -> Option<i32> {
        let line = record(format!("/proc/{}/stat", self.pid));
        Stat::parse(&line).filter(|stat| stat.start == self.start && !runs(stat))?;
        // Field 52 reads 0 to whoever may not trace the process, and so does its `wchan`, where a zombie's is 1.
        let fields: Vec<&str> = line.rsplit_once(") ")?.1.split_whitespace().collect();
        fields.get(52 - 3).filter(|_| fields.get(35 - 3) != Some(&"0"))?.parse().ok()
    }

    fn is_alive(&self) -> bool {
        self.is_visible() && stat(self.pid).is_some_and(|stat| stat.start == self.start && runs(&stat))
    }
}

fn id_from_stat(stat: &Stat) -> ProcessId {
    ProcessId { pid: stat.pid, start: stat.start, namespace: pid_namespace() }
}

/// The fields of `/proc/PID/stat` that are used here. `procfs` parses all fifty, at several times the cost.
pub(crate) struct Stat {
    pid: u32,
    pub name: String,
    is_dead: bool,
    /// It runs, or waits for a CPU or a disk.
    pub is_runnable: bool,
    pub is_exiting: bool,
    /// The page faults of the children that it has collected, which change with each one.
    pub childrens_faults: u64,
    pub parent: u32,
    /// In clock ticks: its own, and that of the children that it has collected.
    pub cpu: [u64; 2],
    pub threads: u64,
    pub start: u64,
    pub resident_pages: u64,
}

impl Stat {
    pub fn parse(line: &str) -> Option<Self> {
        // The name can hold spaces and brackets.
        let ((pid, name), rest) =
            line.rsplit_once(") ").and_then(|(head, rest)| Some((head.split_once(" (")?, rest)))?;
        let fields: Vec<&str> = rest.split(' ').take(22).collect();
        // As proc(5) numbers them.
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        Some(Self {
            pid: pid.parse().ok()?,
            name: name.to_owned(),
            is_dead: matches!(*fields.first()?, "Z" | "X"),
            is_runnable: matches!(*fields.first()?, "R" | "D"),
            is_exiting: field(9)? & PF_EXITING != 0,
            childrens_faults: field(11)?,
            parent: field(4)? as u32,
            cpu: [field(14)?.saturating_add(field(15)?), field(16)?.saturating_add(field(17)?)],
            threads: field(20)?,
            start: field(22)?,
            resident_pages: field(24)?,
        })
    }
}

pub(crate) fn stat(pid: u32) -> Option<Stat> {
    Stat::parse(&record(format!("/proc/{pid}/stat")))
}

/// A process whose first thread has exited looks like a zombie while the others still hold its GPU memory.
fn runs(stat: &Stat) -> bool {
    !stat.is_dead || stat.threads > 1
}

fn pid_namespace() -> u64 {
    static NAMESPACE: std::sync::OnceLock<u64> = std::sync::OnceLock::new();
    *NAMESPACE.get_or_init(|| fs::metadata("/proc/self/ns/pid").map_or(HOST_PID_NAMESPACE, |link| link.ino()))
}

pub fn in_host_pid_namespace() -> bool {
    pid_namespace() == HOST_PID_NAMESPACE
}

/// Whether /proc shows this process's own pid namespace. It doesn't after `unshare --pid` with no new mount.
pub fn procfs_is_ours() -> bool {
    fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == std::process::id().to_string().as_str())
}

/// Names the processes that a driver lists.
#[derive(Default)]
pub(crate) struct Names {
    users: BTreeMap<u32, String>,
    /// Those of the last reading. Between two readings no pid comes round again.
    known: BTreeMap<u32, (Instant, Option<LocalProcess>)>,
}

impl Names {
    /// In a container the driver may give the host's pids, and one of ours with the same number is a stranger.
    /// There the pids are believed only if every one of them names a process that has `library` loaded.
    pub fn identify(&mut self, inventory: &mut Inventory, library: &str) {
        // A stale GPU's pids may have gone, or be other processes' by now.
        let fresh = inventory.devices.iter_mut().filter(|device| !device.stale);
        let mut listed: Vec<_> = fresh.flat_map(|device| device.processes.iter_mut().flatten()).collect();
        let mut earlier = std::mem::take(&mut self.known);
        earlier.retain(|_, (since, found)| found.is_some() && since.elapsed() < DESCRIPTIONS_LAST);
        let is_believed =
            |pid| earlier.contains_key(&pid) || text(format!("/proc/{pid}/maps")).contains(library);
        if !inventory.host_pids && !listed.iter().all(|listed| is_believed(listed.pid)) {
            return;
        }
        for listed in &mut listed {
            let (pid, users) = (listed.pid, &mut self.users);
            let found = || earlier.remove(&pid).unwrap_or_else(|| (Instant::now(), describe(pid, users)));
            listed.local = self.known.entry(pid).or_insert_with(found).1.clone();
        }
    }
}

fn describe(pid: u32, users: &mut BTreeMap<u32, String>) -> Option<LocalProcess> {
    let (own, uid) = (stat(pid)?, fs::metadata(format!("/proc/{pid}")).ok()?.uid());
    let parents = std::iter::successors(Some(own.parent), |pid| Some(stat(*pid)?.parent));
    let lineage = [pid].into_iter().chain(parents.take_while(|pid| *pid > 1)).take(DEEPEST_LINEAGE).collect();
    let user = users.entry(uid).or_insert_with(|| host::user_name(uid)).clone();
    Some(LocalProcess::new(own.name, user, lineage))
}

/// Some kernels are built without the files that list a thread's children.
pub(crate) fn lists_children() -> bool {
    std::path::Path::new("/proc/thread-self/children").exists()
}

/// With those that have ended and are yet to be collected. Each thread lists only the ones that it started itself.
pub(crate) fn listed_children(parent: u32, threads: u64) -> Vec<u32> {
    let lists: String = match threads {
        1 => text(format!("/proc/{parent}/task/{parent}/children")),
        _ => entries(format!("/proc/{parent}/task")).map(|(_, task)| text(task.join("children"))).collect(),
    };
    lists.split_ascii_whitespace().filter_map(|pid| pid.parse().ok()).collect()
}

/// Processes at one moment, for walking down from a parent.
pub struct Tree {
    children: BTreeMap<u32, Vec<Node>>,
}

struct Node {
    id: ProcessId,
    name: String,
    runs: bool,
}

impl Tree {
    pub fn scan() -> Self {
        let mut children: BTreeMap<u32, Vec<Node>> = BTreeMap::new();
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        for stat in entries.filter_map(|entry| stat(entry.file_name().to_str()?.parse().ok()?)) {
            let id = crate::process::id_from_stat(&stat);
            children.entry(stat.parent).or_default().push(Node { id, runs: runs(&stat), name: stat.name });
        }
        Self { children }
    }

    /// Only what descends from `roots`, at a cost that doesn't grow with the machine's other processes.
    pub fn below(roots: impl IntoIterator<Item = u32>) -> Self {
        if !lists_children() {
            return Self::scan();
        }
        let mut children: BTreeMap<u32, Vec<Node>> = BTreeMap::new();
        let mut parents: Vec<_> =
            roots.into_iter().filter_map(stat).map(|root| (root.pid, root.threads)).collect();
        while let Some((parent, threads)) = parents.pop() {
            if children.contains_key(&parent) {
                continue;
            }
            let nodes = children.entry(parent).or_default();
            for stat in listed_children(parent, threads).into_iter().filter_map(stat) {
                parents.push((stat.pid, stat.threads));
                nodes.push(Node {
                    id: crate::process::id_from_stat(&stat),
                    runs: runs(&stat),
                    name: stat.name,
                });
            }
        }
        Self { children }
    }

    /// The pids of the children of `pid`, with those that have ended and are yet to be collected.
    pub fn children_alive_or_not(&self, pid: u32) -> impl Iterator<Item = u32> {
        self.children.get(&pid).into_iter().flatten().map(|child| child.id.pid)
    }

    /// The living descendants of `pid`, parents first, without the branches that start at a `skipped` name.
    pub fn descendants(&self, pid: u32, skipped: &[&str]) -> Vec<ProcessId> {
        let mut found = Vec::new();
        let mut parents = vec![pid];
        // The scan is not atomic, so reused pids could form a loop.
        let mut visited = std::collections::BTreeSet::from([pid]);
        while let Some(parent) = parents.pop() {
            for child in self.children.get(&parent).into_iter().flatten() {
                if !skipped.contains(&child.name.as_str()) && visited.insert(child.id.pid) {
                    if child.runs {
                        found.push(child.id);
                    }
                    parents.push(child.id.pid);
                }
            }
        }
        found
    }

    /// The living children of `pid`, with their names.
    pub fn children(&self, pid: u32) -> impl Iterator<Item = (ProcessId, &str)> {
        self.children
            .get(&pid)
            .into_iter()
            .flatten()
            .filter(|child| child.runs)
            .map(|child| (child.id, child.name.as_str()))
    }

    /// The living processes that were started with `variable` (`NAME=value`) in their environment.
    pub fn marked_with(&self, variable: &str) -> Vec<ProcessId> {
        let marked =
            |node: &&Node| crate::inspect::environment(node.id.pid).iter().any(|entry| entry == variable);
        self.children.values().flatten().filter(|node| node.runs).filter(marked).map(|node| node.id).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_is_parsed_as_procfs_parses_it() {
        let line = record("/proc/self/stat").replacen(" (", " (a) R (\n", 1);
        let (ours, theirs) = (
            Stat::parse(&line).unwrap(),
            <procfs::process::Stat as procfs::FromRead>::from_read(line.as_bytes()).unwrap(),
        );
        assert_eq!((ours.name, ours.parent, ours.start), (theirs.comm, theirs.ppid as u32, theirs.starttime));
        assert_eq!(
            (ours.cpu[0], ours.threads, ours.resident_pages),
            (theirs.utime + theirs.stime, theirs.num_threads as u64, theirs.rss)
        );
    }

    #[test]
    fn a_reused_pid_is_another_process() {
        let own = ProcessId::current().unwrap();
        assert!(own.is_alive());
        assert!(!ProcessId { start: own.start + 1, ..own }.is_alive());
        assert!(!ProcessId { namespace: own.namespace + 1, ..own }.is_alive());
    }
}
