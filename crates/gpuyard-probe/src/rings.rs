//! Reading the rings that a job's hook writes. The folder is the job's, so nothing in it may block or be endless.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpuyard_core::phases::ring::{self, Ring};
use rustix::fs::{Dir, FileType, Mode, OFlags};
use rustix::process::{FlockType, Pid};
use rustix::time::{ClockId, clock_gettime};

use crate::inspect;

pub const FOLDER_VARIABLE: &str = "GPUYARD_PHASES";
/// Only root can add to it, and no logout empties it.
pub const SERVICE_FOLDER: &str = "/run/gpuyard/phases";
/// The hook keeps to this too.
pub const MOST_RINGS: usize = 256;
pub const TEND_EVERY: Duration = Duration::from_millis(500);
/// What the hook gives the thread that trains.
const BOOSTED_NICENESS: i32 = -15;

#[derive(Clone, Copy)]
pub enum Detail {
    Totals,
    Timeline,
}

/// In memory, since a mapped file on a disk can stall its writer. Unless the service has made one for the attempt, the
/// hook makes it, if the job trains.
pub fn folder_for(token: &str) -> PathBuf {
    let services = service_folder_for(token);
    if services.exists() { services } else { format!("/dev/shm/gpuyard-phases-{token}").into() }
}

pub fn service_folder_for(token: &str) -> PathBuf {
    Path::new(SERVICE_FOLDER).join(token)
}

/// The hook's clock.
pub fn now_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// None, unless the folder belongs to `owner`.
fn open_all(folder: &Path, owner: u32, access: OFlags) -> impl Iterator<Item = File> + use<> {
    let flags = OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY;
    let folder = rustix::fs::open(folder, flags | OFlags::DIRECTORY, Mode::empty()).ok();
    let folder = folder.filter(|folder| rustix::fs::fstat(folder).is_ok_and(|found| found.st_uid == owner));
    let listing = folder.as_ref().and_then(|folder| Dir::read_from(folder).ok()).into_iter().flatten();
    let entries = listing.map_while(Result::ok).take(MOST_RINGS + 2);
    entries.filter(|entry| entry.file_type() == FileType::RegularFile).filter_map(move |entry| {
        rustix::fs::openat(folder.as_ref()?, entry.file_name(), flags | access, Mode::empty())
            .ok()
            .map(File::from)
    })
}

fn parse(file: &File, size: usize) -> Option<Ring> {
    let mut bytes = Vec::with_capacity(size);
    file.take(size as u64).read_to_end(&mut bytes).ok()?;
    Ring::parse(&bytes, now_ns())
}

/// None, unless the folder belongs to `owner`.
pub fn read(folder: &Path, owner: u32, detail: Detail) -> Vec<Ring> {
    let size = if let Detail::Totals = detail { ring::HEAD_SIZE } else { ring::SIZE };
    open_all(folder, owner, OFlags::RDONLY).filter_map(|file| parse(&file, size)).collect()
}

/// Does for a job what would otherwise take a thread inside it: notes that each of its processes still runs, and ends
/// a boost that has lasted too long. Call it every [`TEND_EVERY`]. Returns whether any process was there.
pub fn tend(folder: &Path) -> bool {
    let mut has_found_one = false;
    for file in open_all(folder, rustix::process::geteuid().as_raw(), OFlags::RDWR) {
        // A process locks its ring for as long as it lives, and the kernel names it as we would.
        let lock = rustix::process::fcntl_getlk(&file, &FlockType::WriteLock.into()).ok().flatten();
        let Some(pid) = lock.and_then(|lock| lock.pid).map(|pid| pid.as_raw_pid() as u32) else { continue };
        let Some(ring) = parse(&file, ring::HEAD_SIZE) else { continue };
        has_found_one = true;
        if !inspect::is_stopped(pid) {
            _ = file.write_at(&now_ns().to_le_bytes(), ring::SEEN_ALIVE as u64 * 8);
        }
        if let Some(thread) = ring.thread_to_unboost() {
            unboost(pid, thread);
        }
    }
    has_found_one
}

fn unboost(pid: u32, thread: u32) {
    if let Some(id) = Pid::from_raw(thread as i32 & i32::MAX)
        && Path::new(&format!("/proc/{pid}/task/{thread}")).exists()
        && rustix::process::getpriority_process(Some(id)) == Ok(BOOSTED_NICENESS)
    {
        _ = rustix::process::setpriority_process(Some(id), 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_owners_ordinary_files_are_read_and_only_so_many() {
        let (folder, uid) = (tempfile::tempdir().unwrap(), rustix::process::geteuid().as_raw());
        let path = |name: &str| folder.path().join(name);
        let write = |name: &str, size| {
            std::fs::write(path(name), b"gyring01").unwrap();
            std::fs::File::options().write(true).open(path(name)).unwrap().set_len(size).unwrap();
        };
        write("huge", 1 << 40);
        write("truncated", 100);
        std::os::unix::fs::symlink(path("huge"), path("link")).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, path("pipe"), Mode::RWXU).unwrap();
        assert_eq!([uid, uid + 1].map(|owner| read(folder.path(), owner, Detail::Timeline).len()), [1, 0]);
        for number in 0..1000 {
            write(&number.to_string(), ring::SIZE as u64);
        }
        assert!((250..=MOST_RINGS + 2).contains(&read(folder.path(), uid, Detail::Totals).len()));
    }
}
