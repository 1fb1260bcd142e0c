//! Where a process's cgroups are, in version 1 or 2, and what a job's own cgroup says.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gpuyard_core::process::JobCgroup;
use gpuyard_core::units::Bytes;

use crate::files::{Often, entries, field, record, text};

#[derive(Debug, Clone)]
pub struct Cgroups {
    root: PathBuf,
    membership: String,
    mounts: String,
}

/// A process's cgroup in one hierarchy.
pub struct Place {
    pub mount: PathBuf,
    pub inside: PathBuf,
    pub is_version_2: bool,
}

impl Cgroups {
    /// On the machine whose `/proc` and `/sys` are under `root`.
    pub fn of_this_process(root: &Path) -> Self {
        Self::of(root, "self")
    }

    pub(crate) fn of(root: &Path, process: impl std::fmt::Display) -> Self {
        let all = text(root.join("proc/self/mountinfo"));
        let mounts = all.lines().filter(|line| line.contains(" - cgroup")).collect::<Vec<_>>().join("\n");
        Self { root: root.to_owned(), membership: text(root.join(format!("proc/{process}/cgroup"))), mounts }
    }

    /// Reads again which cgroups this process is in, but not where they are mounted.
    pub fn with_current_membership(self) -> Self {
        Self { membership: text(self.root.join("proc/self/cgroup")), ..self }
    }

    /// The folders whose `controller` can limit this process: its own cgroup's, then each visible ancestor's.
    pub(crate) fn lineage(&self, controller: &str) -> Vec<PathBuf> {
        let lineage = |place: Place| place.inside.ancestors().map(|path| place.mount.join(path)).collect();
        self.place(controller).map(lineage).unwrap_or_default()
    }

    /// In the version 1 hierarchy that has `controller`, or else in version 2.
    pub fn place(&self, controller: &str) -> Option<Place> {
        let has_it = |list: &str| list.split(',').any(|name| name == controller);
        let version_1 = self.locate(has_it, |kind, options| kind == "cgroup" && has_it(options));
        version_1.or_else(|| self.locate(str::is_empty, |kind, _| kind == "cgroup2"))
    }

    /// A container may have only a subtree mounted.
    fn locate(
        &self,
        is_listed: impl Fn(&str) -> bool,
        is_mounted: impl Fn(&str, &str) -> bool,
    ) -> Option<Place> {
        let mut lines = self.membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let (controllers, own) = lines.find(|(controllers, _)| is_listed(controllers))?;
        self.mounts.lines().find_map(|line| {
            let (place, source) = line.split_once(" - ")?;
            let (mut place, mut source) = (place.split(' '), source.split(' '));
            let (subtree, mount) = (unescape(place.nth(3)?), unescape(place.next()?));
            // A cgroup outside this process's cgroup namespace is shown as a path upwards.
            let inside =
                Path::new(own).strip_prefix(subtree).ok().filter(|inside| !inside.starts_with(".."))?;
            is_mounted(source.next()?, source.nth(1)?).then(|| Place {
                mount: self.root.join(mount.trim_start_matches('/')),
                inside: inside.to_owned(),
                is_version_2: controllers.is_empty(),
            })
        })
    }
}

/// `mountinfo` writes these in octal, and `/proc/PID/cgroup` doesn't. systemd's names are full of backslashes.
fn unescape(path: &str) -> String {
    path.replace(r"\040", " ").replace(r"\011", "\t").replace(r"\012", "\n").replace(r"\134", r"\")
}

/// What the files of a [`JobCgroup`] say.
pub trait JobCgroupExt: Sized {
    /// With those in any cgroups that the job has made below it.
    fn members(&self) -> Vec<u32>;

    fn gauges(&self) -> Gauges;

    /// How many of its processes the kernel has killed for lack of memory, whether its own or the host's.
    fn oom_kills(&self) -> Option<u64>;

    fn has_hit_its_limit(&self) -> bool;
}

impl JobCgroupExt for JobCgroup {
    fn members(&self) -> Vec<u32> {
        const MOST_GROUPS: usize = 1024;
        let (mut pids, mut folders) = (Vec::new(), Vec::from_iter(self.folders.first().map(PathBuf::from)));
        for _ in 0..MOST_GROUPS {
            let Some(folder) = folders.pop() else { break };
            pids.extend(text(folder.join("cgroup.procs")).lines().filter_map(|pid| pid.parse::<u32>().ok()));
            folders.extend(subgroups(&folder));
        }
        // The kernel may list one twice if it changes cgroups meanwhile.
        let mut seen = BTreeSet::new();
        pids.retain(|pid| seen.insert(*pid));
        pids
    }

    fn gauges(&self) -> Gauges {
        Gauges {
            is_version_2: self.is_version_2,
            cpu: file_of(self, self.cpu, ["cpuacct.usage", "cpu.stat"]).map(Often::new),
            memory: file_of(self, self.memory, ["memory.stat"; 2]).map(Often::new),
            charge: file_of(self, self.memory, ["memory.usage_in_bytes", "memory.current"]).map(Often::new),
            last: None,
        }
    }

    fn oom_kills(&self) -> Option<u64> {
        field(&record(file_of(self, self.memory, ["memory.oom_control", "memory.events"])?), "oom_kill")
    }

    fn has_hit_its_limit(&self) -> bool {
        let count = |name: &str| -> Option<u64> {
            file_of(self, self.memory, [name, name])
                .map(record)
                .and_then(|text| text.trim().parse().ok().or(field(&text, "oom")))
        };
        if self.is_version_2 {
            return count("memory.events") > Some(0);
        }
        // Newer kernels don't count the failures at version 1's limit on RAM and swap together, which is met first.
        let has_filled = |counter: &str| {
            let peak = count(&format!("{counter}.max_usage_in_bytes"));
            let limit = count(&format!("{counter}.limit_in_bytes"));
            peak.zip(limit)
                .is_some_and(|(peak, limit)| limit.saturating_sub(peak) <= LARGEST_FATAL_ALLOCATION)
        };
        ["memory", "memory.memsw"]
            .into_iter()
            .any(|counter| count(&format!("{counter}.failcnt")) > Some(0) || has_filled(counter))
    }
}

/// The kernel kills for a request of up to 8 pages, and a page has at most 64K.
const LARGEST_FATAL_ALLOCATION: u64 = 8 * (64 << 10);

fn file_of(cgroup: &JobCgroup, folder: Option<usize>, [version_1, version_2]: [&str; 2]) -> Option<String> {
    Some(format!(
        "{}/{}",
        cgroup.folders.get(folder?)?,
        if cgroup.is_version_2 { version_2 } else { version_1 }
    ))
}

/// The files of a [`JobCgroup`] that count its use.
pub struct Gauges {
    is_version_2: bool,
    cpu: Option<Often>,
    memory: Option<Often>,
    charge: Option<Often>,
    /// The last RAM figure, with the whole charge at that time.
    last: Option<(Instant, u64, Bytes)>,
}

impl Gauges {
    pub fn cpu_us(&self) -> Option<u64> {
        let text = self.cpu.as_ref()?.read();
        if self.is_version_2 {
            field(&text, "usage_usec")
        } else {
            text.trim().parse::<u64>().ok().map(|nanoseconds| nanoseconds / 1000)
        }
    }

    /// Anonymous and shared memory: what would have to be swapped, each page once.
    pub fn ram(&mut self) -> Option<Bytes> {
        // The breakdown is the dearest file of a sample, and while the whole stands still it has seldom moved.
        const STILL: u64 = 1 << 20;
        let charge: u64 = self.charge.as_ref()?.read().trim().parse().ok()?;
        let holds = |(when, then, _): &(Instant, u64, Bytes)| {
            charge.abs_diff(*then) < STILL && when.elapsed() < Duration::from_secs(10)
        };
        self.last = self.last.filter(holds).or_else(|| Some((Instant::now(), charge, self.read_ram()?)));
        self.last.map(|(.., ram)| ram)
    }

    fn read_ram(&self) -> Option<Bytes> {
        let stat = self.memory.as_ref()?.read();
        let [own, shared] = if self.is_version_2 { ["anon", "shmem"] } else { ["total_rss", "total_shmem"] };
        Some(Bytes(field(&stat, own)?) + Bytes(field(&stat, shared).unwrap_or(0)))
    }
}

pub fn subgroups(folder: &Path) -> Vec<PathBuf> {
    use std::os::unix::fs::MetadataExt;
    // A folder has two links, and one more for each folder in it. That saves listing dozens of files.
    let has_any = std::fs::metadata(folder).is_ok_and(|found| found.nlink() != 2);
    let listed = has_any.then(|| entries(folder).map(|(_, path)| path).filter(|path| path.is_dir()));
    listed.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::tree;

    #[test]
    fn a_mounts_escaped_paths_are_found() {
        let root = tree(&[
            ("proc/self/cgroup", r"4:memory:/machine-a\x2db.scope/job"),
            ("proc/self/mountinfo", r"1 0 0:1 /machine-a\134x2db.scope /c\040g rw - cgroup cgroup rw,memory"),
        ]);
        let place = Cgroups::of_this_process(root.path()).place("memory").unwrap();
        assert_eq!((place.mount, place.inside), (root.path().join("c g"), "job".into()));
    }

    #[test]
    fn a_member_is_listed_once() {
        let root = tree(&[("cgroup.procs", "9\n7\n9\n"), ("inner/cgroup.procs", "7\n8\n")]);
        let cgroup = JobCgroup { folders: vec![root.path().display().to_string()], ..JobCgroup::default() };
        assert_eq!(cgroup.members(), [9, 7, 8]);
    }
}
