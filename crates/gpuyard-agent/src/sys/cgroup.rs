//! Making a cgroup for a job, below the one that gpuyard was started in, so that every limit above still holds.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use gpuyard_api::order::Confinement;
use gpuyard_core::process::JobCgroup;
use gpuyard_core::units::{Bytes, MilliCpus};
use gpuyard_probe::cgroup::{Cgroups, JobCgroupExt, Place, subgroups};
use gpuyard_probe::process::ProcessIdExt;

use crate::sys::signal::SignalExt;

const JOB_PREFIX: &str = "gpuyard-job-";
/// In version 2 a cgroup can limit its children only if it has no processes itself, so the daemon moves down here.
const DAEMON_LEAF: &str = "gpuyard-daemon";
const CONTROLLERS: [&str; 3] = ["memory", "cpuacct", "cpu"];
/// The service's jobs are in these too, for their weight, their fence, and a kill that no fork outruns.
const SERVICE_CONTROLLERS: [&str; 3] = ["cpu", "devices", "pids"];
/// Beside the service's systemd unit, which in version 2 could not be started again while jobs were limited below it.
const BESIDE_UNIT: &str = "gpuyard-jobs";
const PERIOD_US: u64 = 100_000;
const LEAST_QUOTA_US: u64 = 1000;

pub fn own() -> Cgroups {
    Cgroups::of_this_process(Path::new("/"))
}

/// Where jobs' cgroups go: above any of ours that this process is in.
fn base(place: &Place) -> PathBuf {
    let is_ours =
        |part: &std::ffi::OsStr| part == DAEMON_LEAF || part.to_string_lossy().starts_with(JOB_PREFIX);
    place.mount.join(place.inside.iter().take_while(|part| !is_ours(part)).collect::<PathBuf>())
}

fn service_base(place: &Place) -> PathBuf {
    let base = base(place);
    let is_a_unit = place.is_version_2 && base.file_name().is_some_and(|name| name == "gpuyard.service");
    if is_a_unit { base.with_file_name(BESIDE_UNIT) } else { base }
}

/// All may read it, since a job's shim and others' monitors do.
fn make_folder(folder: &Path) -> Option<()> {
    fs::create_dir(folder).and_then(|()| fs::set_permissions(folder, fs::Permissions::from_mode(0o755))).ok()
}

fn write(folder: &Path, file: &str, value: impl ToString) -> bool {
    let opened = File::options().write(true).open(folder.join(file));
    opened.and_then(|mut file| std::io::Write::write_all(&mut file, value.to_string().as_bytes())).is_ok()
}

/// A daemon or a shim that a job has started isn't that job's, and must not be counted, limited or killed with it.
pub fn leave_any_job(cgroups: &Cgroups) {
    for place in CONTROLLERS.iter().filter_map(|controller| cgroups.place(controller)) {
        if place.inside.to_string_lossy().contains(JOB_PREFIX) {
            let base = base(&place);
            _ = write(&base, "cgroup.procs", 0) || write(&base.join(DAEMON_LEAF), "cgroup.procs", 0);
        }
    }
}

/// Lets jobs have limits under version 2, if the daemon has its cgroup to itself, as in a delegated systemd unit.
pub fn prepare_for_jobs(is_service: bool) {
    let Some(place) = own().place("memory").filter(|place| place.is_version_2) else { return };
    let base = if is_service { service_base(&place) } else { base(&place) };
    make_folder(&base);
    let read = |file| fs::read_to_string(base.join(file)).unwrap_or_default();
    if !read("cgroup.controllers").contains("memory") {
        return;
    }
    if read("cgroup.procs").trim() == std::process::id().to_string() {
        _ = fs::create_dir(base.join(DAEMON_LEAF));
        write(&base.join(DAEMON_LEAF), "cgroup.procs", 0);
    }
    // Where processes remain the first is refused. The second isn't, and would make the cgroup useless for children.
    _ = write(&base, "cgroup.subtree_control", "+memory") && write(&base, "cgroup.subtree_control", "+cpu");
}

pub fn confine(token: &str, cpus: Option<MilliCpus>, ram: Option<Bytes>) -> Option<Confinement> {
    // Whoever had an open `cgroup.procs` could move anybody's process in.
    let Prepared { cgroup, limits_ram, .. } = create_with(&own(), token, cpus, ram, true)?;
    Some(Confinement { cgroup, limits_ram })
}

/// Moves a process in; 0 is this one, which must have one thread.
pub fn admit(cgroup: &JobCgroup, pid: u32) -> std::io::Result<()> {
    let list = if pid == 0 && !cgroup.is_version_2 { "tasks" } else { "cgroup.procs" };
    for folder in folders(cgroup) {
        fs::write(folder.join(list), pid.to_string())?;
    }
    Ok(())
}

/// How much CPU it gets when that is short, where an ordinary group has 1.
pub fn weigh(cgroup: &JobCgroup, weight: u32) {
    let (file, unit) = if cgroup.is_version_2 { ("cpu.weight", 100) } else { ("cpu.shares", 1024) };
    for folder in folders(cgroup) {
        if write(folder, file, weight.clamp(1, 100) * unit) {
            return;
        }
    }
}

/// Kills every member, under either version. Call it again until none is left.
pub fn purge(cgroup: &JobCgroup) {
    for folder in folders(cgroup) {
        write(folder, "pids.max", 0);
    }
    kill(cgroup);
    gpuyard_core::signal::Signal::KILL.send_to(&members(cgroup));
}

pub fn members(cgroup: &JobCgroup) -> Vec<gpuyard_core::process::ProcessId> {
    cgroup.members().into_iter().filter_map(gpuyard_core::process::ProcessId::of).collect()
}

/// Removes those that an earlier service made for these attempts, if they are empty.
pub fn sweep(tokens: &[String]) {
    let cgroups = own();
    for place in
        CONTROLLERS.iter().chain(&SERVICE_CONTROLLERS).filter_map(|controller| cgroups.place(controller))
    {
        for token in tokens {
            _ = fs::remove_dir(service_base(&place).join(format!("{JOB_PREFIX}{token}")));
        }
    }
}

/// A new cgroup, before the job is in it.
pub struct Prepared {
    pub cgroup: JobCgroup,
    /// A process joins by writing `0` to each.
    pub cgroup_procs_files: Vec<File>,
    pub limits_ram: bool,
}

/// `None` where we may not make one.
pub fn create(
    cgroups: &Cgroups,
    token: &str,
    cpus: Option<MilliCpus>,
    ram: Option<Bytes>,
) -> Option<Prepared> {
    create_with(cgroups, token, cpus, ram, false)
}

fn create_with(
    cgroups: &Cgroups,
    token: &str,
    cpus: Option<MilliCpus>,
    ram: Option<Bytes>,
    is_service: bool,
) -> Option<Prepared> {
    let mut made =
        Prepared { cgroup: JobCgroup::default(), cgroup_procs_files: Vec::new(), limits_ram: false };
    let is_version_2 = cgroups.place("memory")?.is_version_2;
    made.cgroup.is_version_2 = is_version_2;
    let mut folder_for = |controller: &str| {
        let place = cgroups.place(controller).filter(|place| place.is_version_2 == is_version_2)?;
        let folder =
            if is_service { service_base(&place) } else { base(&place) }.join(format!("{JOB_PREFIX}{token}"));
        let name = folder.to_str()?.to_owned();
        if !made.cgroup.folders.contains(&name) {
            make_folder(&folder)?;
            // Moving one thread, which is all that a new process has, spares a wait of milliseconds for every CPU.
            let procs_file = File::options().write(true).open(folder.join(if is_version_2 {
                "cgroup.procs"
            } else {
                "tasks"
            }));
            made.cgroup_procs_files.push(procs_file.inspect_err(|_| _ = fs::remove_dir(&folder)).ok()?);
            made.cgroup.folders.push(name.clone());
        }
        Some((made.cgroup.folders.iter().position(|known| *known == name)?, folder))
    };
    let (memory, accounting) = (folder_for("memory"), folder_for("cpuacct"));
    if is_service {
        for controller in SERVICE_CONTROLLERS {
            folder_for(controller);
        }
    }
    if let Some((cpus, (_, folder))) = cpus.and_then(|cpus| Some((cpus, folder_for("cpu")?))) {
        let quota = (cpus.0.saturating_mul(PERIOD_US) / 1000).max(LEAST_QUOTA_US);
        _ = write(&folder, "cpu.max", format!("{quota} {PERIOD_US}"))
            || write(&folder, "cpu.cfs_quota_us", quota);
    }
    let memory = memory.filter(|(_, folder)| folder.join("memory.stat").exists());
    if let (Some(ram), Some((_, folder))) = (ram, &memory) {
        made.limits_ram = write(folder, "memory.max", ram.0) || write(folder, "memory.limit_in_bytes", ram.0);
        // Otherwise a job over its limit would crawl on in swap, holding its GPU.
        _ = write(folder, "memory.swap.max", 0) || write(folder, "memory.memsw.limit_in_bytes", ram.0);
    }
    made.cgroup.memory = memory.map(|(at, _)| at);
    made.cgroup.cpu = accounting.map(|(at, _)| at);
    (!made.cgroup_procs_files.is_empty()).then_some(made)
}

/// Kills every member at once, so that none can fork its way out. Only version 2 has this, from Linux 5.14.
pub fn kill(cgroup: &JobCgroup) {
    for folder in folders(cgroup) {
        write(folder, "cgroup.kill", 1);
    }
}

/// The kernel refuses while a process is left.
pub fn remove(cgroup: &JobCgroup) {
    fn remove_tree(folder: &Path, depth: usize) {
        if fs::remove_dir(folder).is_err() && depth > 0 {
            for below in subgroups(folder) {
                remove_tree(&below, depth - 1);
            }
            _ = fs::remove_dir(folder);
        }
    }
    for folder in folders(cgroup) {
        remove_tree(folder, 16);
    }
}

/// The list comes from a file, so nothing but a job's cgroup is ever acted on.
fn folders(cgroup: &JobCgroup) -> impl Iterator<Item = &Path> {
    let is_a_jobs = |folder: &&Path| {
        folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with(JOB_PREFIX))
    };
    cgroup.folders.iter().map(Path::new).filter(is_a_jobs)
}
