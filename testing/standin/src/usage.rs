//! The state that processes share: a locked file for each process on a device, which stops counting when its holder dies.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use crate::folder;
use crate::memory::Memory;
use crate::node::{Address, Device};

#[derive(Clone, Copy)]
pub struct Use {
    pub pid: u32,
    pub bytes: u64,
    pub utilization: u32,
    pub graphics: bool,
}

/// What a device's files are called in the node's folder.
pub fn name_of(device: &Device) -> String {
    // GPUs that report one UUID still have a memory each.
    let is_twin = device.node.gpus[..device.address.gpu].iter().any(|other| other.uuid == device.uuid());
    if is_twin { format!("{}-{}", device.uuid(), device.address.gpu) } else { device.uuid().to_owned() }
}

fn contexts(device: &Device) -> PathBuf {
    folder().join("contexts").join(name_of(device))
}

/// Everything on a device, with pids as the driver reports them.
pub fn on(device: &Device) -> Vec<Use> {
    let residents = device.gpu.processes.iter().filter(|_| device.instance.is_none());
    let mut uses: Vec<_> = residents
        .map(|it| Use { pid: it.pid, bytes: it.bytes, utilization: it.utilization, graphics: it.graphics })
        .chain(of_real_processes(device))
        .collect();
    uses.sort_by_key(|it| it.pid);
    uses
}

/// As [`on`], without the processes that only `node.json` has.
pub fn of_real_processes(device: &Device) -> Vec<Use> {
    let mut uses = Vec::new();
    for entry in fs::read_dir(contexts(device)).into_iter().flatten().flatten() {
        let Ok(file) = File::open(entry.path()) else { continue };
        let mut record = [0; 16];
        // The record is written after the lock is taken, so one that is unlocked and written is dead.
        if file.read_exact_at(&mut record, 0).is_err() {
            continue;
        }
        if file.try_lock_shared().is_ok() {
            drop(fs::remove_file(entry.path()));
            continue;
        }
        let record = u128::from_le_bytes(record);
        let is_ours = entry.path().extension().is_some_and(|namespace| *namespace == *pid_namespace());
        let pid = (!is_ours).then(|| locker(&file)).flatten().unwrap_or((record >> 96) as u32)
            + device.node.pid_offset;
        uses.push(Use { pid, bytes: record as u64, utilization: (record >> 64) as u32, graphics: false });
    }
    uses
}

fn pid_namespace() -> &'static str {
    static NUMBER: OnceLock<String> = OnceLock::new();
    NUMBER.get_or_init(|| fs::metadata("/proc/self/ns/pid").map_or(0, |link| link.ino()).to_string())
}

/// The pid, as this process numbers it, of one in a container below.
fn locker(file: &File) -> Option<u32> {
    let ending = format!(":{}", file.metadata().ok()?.ino());
    fs::read_to_string("/proc/locks").ok()?.lines().find_map(|line| {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, "FLOCK", _, "WRITE", pid, inode, ..] if inode.ends_with(&ending) => {
                pid.parse().ok().filter(|pid| *pid > 0)
            }
            _ => None,
        }
    })
}

thread_local! {
    static LAST_LOOK: RefCell<Option<(Address, Instant, Vec<Use>)>> = const { RefCell::new(None) };
}

/// As [`on`], but a burst of calls about one device shares one look. A look costs far more than the real driver's
/// calls, and would otherwise be most of what a benchmark measures.
pub fn seen(device: &Device) -> Vec<Use> {
    LAST_LOOK.with_borrow_mut(|last| {
        last.take_if(|(address, when, _)| {
            *address != device.address || when.elapsed() > Duration::from_millis(1)
        });
        last.get_or_insert_with(|| {
            let uses = on(device);
            (device.address, Instant::now(), uses)
        })
        .2
        .clone()
    })
}

/// Getting a handle begins a new burst.
pub fn look_again() {
    LAST_LOOK.set(None);
}

/// How many times longer work takes, on a device of which more is asked than it has.
pub fn slowdown(uses: &[Use]) -> f64 {
    (f64::from(uses.iter().map(|it| it.utilization).sum::<u32>()) / 100.0).max(1.0)
}

pub fn busy_percent(device: &Device) -> u32 {
    seen(device).iter().map(|it| it.utilization).sum::<u32>().min(100)
}

/// `None` for a device whose memory is the host's.
pub fn free(device: &Device, uses: &[Use]) -> Option<u64> {
    let (total, reserved) = device.size()?;
    Some(total.saturating_sub(reserved).saturating_sub(uses.iter().map(|it| it.bytes).sum()))
}

/// Keeps other processes from allocating on the device until it is dropped.
pub fn lock(device: &Device) -> io::Result<File> {
    let path = contexts(device);
    // `standin` makes these; this is for a device that was added to node.json later.
    if fs::create_dir(&path).is_ok() {
        fs::set_permissions(&path, fs::Permissions::from_mode(0o777))?;
    }
    let folder = File::open(path)?;
    folder.lock()?;
    Ok(folder)
}

/// This process's presence on one device.
pub struct Presence {
    file: File,
    pub bytes: u64,
    pub utilization: u32,
    pub memory: Memory,
}

impl Presence {
    pub fn create(device: &Device, bytes: u64) -> io::Result<Self> {
        let file = File::create_new(contexts(device).join(format!(
            "{:016x}.{}",
            fastrand::u64(..),
            pid_namespace()
        )))?;
        file.set_permissions(fs::Permissions::from_mode(0o644))?;
        file.lock()?;
        let presence = Self { file, bytes, utilization: 0, memory: Memory::default() };
        presence.publish()?;
        Ok(presence)
    }

    pub fn publish(&self) -> io::Result<()> {
        let record = u128::from(std::process::id()) << 96
            | u128::from(self.utilization) << 64
            | u128::from(self.bytes);
        self.file.write_all_at(&record.to_le_bytes(), 0)
    }
}
