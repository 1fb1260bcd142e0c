//! The machine apart from its GPUs: who it is, what it has, and what this process may use of it.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use gpuyard_core::units::{Bytes, Millis};
use rustix::fs::Access;

use crate::files::{field, text};
use crate::logind::Logind;

/// The machine's RAM, and how much of it is available.
pub(crate) fn ram(root: &Path) -> Option<(Bytes, Bytes)> {
    let info = text(root.join("proc/meminfo"));
    let kibibytes = |key| field(&info, key).map(|amount| Bytes(amount.saturating_mul(1024)));
    kibibytes("MemTotal:").zip(kibibytes("MemAvailable:"))
}

/// The CPUs that this process may run on.
pub fn allowed_cpus() -> Vec<u32> {
    let Ok(set) = rustix::thread::sched_getaffinity(None) else { return Vec::new() };
    (0..rustix::thread::CpuSet::MAX_CPU).filter(|cpu| set.is_set(*cpu)).map(|cpu| cpu as u32).collect()
}

/// Milliseconds since the Unix epoch.
pub fn now() -> Millis {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().into()
}

/// The time since boot, which setting the clock doesn't change.
pub fn uptime() -> Millis {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    Millis(time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000)
}

/// The namespace that this process has its host name from, and whether that is the machine's own.
pub fn name_namespace() -> Option<(u64, bool)> {
    /// The kernel gives the first one this fixed inode number (`PROC_UTS_INIT_INO`).
    const MACHINES: u64 = 0xEFFF_FFFE;
    let inode = fs::metadata("/proc/self/ns/uts").ok()?.ino();
    Some((inode, inode == MACHINES))
}

/// The addresses of the real network cards, in order. They tell apart machines that were cloned from one image.
pub fn card_addresses() -> Vec<String> {
    let cards = crate::files::entries("/sys/class/net").filter(|(_, card)| card.join("device").exists());
    let mut addresses: Vec<_> = cards.filter_map(|(_, card)| first_line(card.join("address"))).collect();
    addresses.sort();
    addresses
}

pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub fn machine_id() -> Option<String> {
    first_line("/etc/machine-id")
}

pub fn boot_id() -> Option<String> {
    first_line("/proc/sys/kernel/random/boot_id")
}

pub(crate) fn first_line(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.lines().next()?.trim().to_owned())
}

pub fn user_name(uid: u32) -> String {
    let user = nix::unistd::User::from_uid(uid.into()).ok().flatten();
    user.map_or_else(|| uid.to_string(), |user| user.name)
}

/// The N of each `/dev/nvidiaN` that this process may open; `None` where there are no such files.
///
/// It asks without opening them: opening wakes a GPU, which can take seconds. Device cgroups answer too.
pub fn openable_gpu_minors() -> Option<BTreeSet<u32>> {
    rustix::fs::access("/dev/nvidiactl", Access::EXISTS).ok()?;
    let minor = |entry: fs::DirEntry| {
        let minor = entry.file_name().to_str()?.strip_prefix("nvidia")?.parse().ok()?;
        rustix::fs::access(entry.path(), Access::READ_OK | Access::WRITE_OK).is_ok().then_some(minor)
    };
    Some(fs::read_dir("/dev").ok()?.flatten().filter_map(minor).collect())
}

/// Whether a daemon started by this process would be ended by something other than its owner.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Lifespan {
    #[error(
        "this machine kills a login's processes at logout (KillUserProcesses), the daemon and its jobs too; \
         run `loginctl enable-linger`, then `gpuyard daemon stop` and `systemd-run --user -p KillMode=process gpuyard daemon run`"
    )]
    EndsAtLogout,
    #[error(
        "a daemon started inside a Slurm allocation ends with it; `gpuyard wait` for your jobs before you leave"
    )]
    EndsWithAllocation,
}

pub fn lifespan(user: &str) -> Option<Lifespan> {
    if crate::slurm::Allocation::current().is_some() {
        return Some(Lifespan::EndsWithAllocation);
    }
    lifespan_in(&text("/proc/self/cgroup"), || Logind::read().kills_processes_of(user))
}

fn lifespan_in(cgroups: &str, logout_kills: impl Fn() -> bool) -> Option<Lifespan> {
    if cgroups.contains("/slurm") && cgroups.contains("/job_") {
        return Some(Lifespan::EndsWithAllocation);
    }
    (cgroups.contains("/session-") && logout_kills()).then_some(Lifespan::EndsAtLogout)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logout_is_a_danger_only_where_logind_kills_this_session() {
        let session = "0::/user.slice/user-1000.slice/session-3.scope\n";
        let service = "0::/user.slice/user-1000.slice/user@1000.service/app.slice/run-1.service\n";
        let allocation = "4:devices:/slurm/uid_1/job_7/step_0\n";
        assert_eq!(lifespan_in(session, || false), None);
        assert_eq!(lifespan_in(session, || true), Some(Lifespan::EndsAtLogout));
        assert_eq!(lifespan_in(service, || true), None);
        assert_eq!(lifespan_in(allocation, || false), Some(Lifespan::EndsWithAllocation));
    }
}
