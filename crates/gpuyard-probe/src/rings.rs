//! Reading the rings that a job's hook writes. The folder is the job's, so nothing in it may block or be endless.

use std::io::Read;
use std::path::{Path, PathBuf};

use gpuyard_core::phases::ring::{self, Ring};
use rustix::fs::{Dir, FileType, Mode, OFlags};
use rustix::time::{ClockId, clock_gettime};

pub const FOLDER_VARIABLE: &str = "GPUYARD_PHASES";
/// The hook keeps to this too.
pub const MOST_RINGS: usize = 256;

#[derive(Clone, Copy)]
pub enum Detail {
    Totals,
    Timeline,
}

/// In memory, since a mapped file on a disk can stall its writer. The hook makes it, if the job trains.
pub fn folder_for(token: &str) -> PathBuf {
    format!("/dev/shm/gpuyard-phases-{token}").into()
}

/// The hook's clock.
pub fn now_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// None, unless the folder belongs to `owner`.
pub fn read(folder: &Path, owner: u32, detail: Detail) -> Vec<Ring> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY;
    let Ok(folder) = rustix::fs::open(folder, flags | OFlags::DIRECTORY, Mode::empty()) else {
        return Vec::new();
    };
    let is_theirs = rustix::fs::fstat(&folder).is_ok_and(|found| found.st_uid == owner);
    let size = if let Detail::Totals = detail { ring::HEAD_SIZE } else { ring::SIZE };
    let ring = |entry: rustix::fs::DirEntry| {
        (entry.file_type() == FileType::RegularFile).then_some(())?;
        let file =
            std::fs::File::from(rustix::fs::openat(&folder, entry.file_name(), flags, Mode::empty()).ok()?);
        let mut bytes = Vec::with_capacity(size);
        file.take(size as u64).read_to_end(&mut bytes).ok()?;
        Ring::parse(&bytes, now_ns())
    };
    let listing = Dir::read_from(&folder).into_iter().filter(|_| is_theirs).flatten();
    listing.map_while(Result::ok).take(MOST_RINGS + 2).filter_map(ring).collect()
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
        (0..1000).for_each(|number| write(&number.to_string(), ring::SIZE as u64));
        assert!((250..=MOST_RINGS + 2).contains(&read(folder.path(), uid, Detail::Totals).len()));
    }
}
