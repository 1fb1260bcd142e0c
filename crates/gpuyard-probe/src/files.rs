//! Reading the kernel's small files. One that can't be read is empty.

use std::fs;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::buffer::spare_capacity;
use rustix::fs::{Mode, OFlags};

fn open(path: &Path) -> rustix::io::Result<OwnedFd> {
    rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
}

/// Hundreds are read every second, so this makes no call that it can do without.
fn read(path: &Path, is_one_record: bool) -> rustix::io::Result<String> {
    const LARGEST: usize = 16 << 20;
    let file = open(path)?;
    let mut bytes = Vec::with_capacity(4096);
    while rustix::io::read(&file, spare_capacity(&mut bytes))? > 0 && bytes.len() < LARGEST {
        if is_one_record && bytes.len() < bytes.capacity() {
            break;
        }
        bytes.reserve(2048);
    }
    Ok(String::from_utf8(bytes)
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
}

pub fn try_text(path: impl AsRef<Path>) -> rustix::io::Result<String> {
    read(path.as_ref(), false)
}

pub fn text(path: impl AsRef<Path>) -> String {
    try_text(path).unwrap_or_default()
}

/// For a file that the kernel writes in one go, so that a short read is its end.
pub fn record(path: impl AsRef<Path>) -> String {
    read(path.as_ref(), true).unwrap_or_default()
}

/// A [`record`] that is read every second. Opening it costs more than reading, so it stays open.
pub struct Often {
    path: String,
    file: Option<OwnedFd>,
}

/// Files beyond these are opened each time. They never take over an eighth of the limit on descriptors.
static MOST_KEPT_OPEN: LazyLock<usize> = LazyLock::new(|| {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    limit.map_or(512, |limit| (limit / 8).min(512) as usize)
});
static KEPT_OPEN: AtomicUsize = AtomicUsize::new(0);

impl Often {
    pub fn new(path: String) -> Self {
        let has_room = KEPT_OPEN.load(Ordering::Relaxed) < *MOST_KEPT_OPEN;
        let file = has_room.then(|| open(path.as_ref()).ok()).flatten();
        KEPT_OPEN.fetch_add(file.iter().len(), Ordering::Relaxed);
        Self { path, file }
    }

    pub fn read(&self) -> String {
        let Some(file) = &self.file else { return record(&self.path) };
        let mut bytes = [0; 4096];
        let count = rustix::io::pread(file, &mut bytes, 0).unwrap_or(0);
        String::from_utf8_lossy(&bytes[..count]).into_owned()
    }
}

impl Drop for Often {
    fn drop(&mut self) {
        KEPT_OPEN.fetch_sub(self.file.iter().len(), Ordering::Relaxed);
    }
}

pub fn number<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    record(path).trim().parse().ok()
}

/// The number after `key`, in a file with one of those to a line.
pub fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let rest = line.strip_prefix(key).filter(|rest| rest.starts_with([' ', '\t']))?;
        rest.split_ascii_whitespace().next()?.parse().ok()
    })
}

/// At most `limit` bytes of a file that somebody named, which may have no end.
pub fn read_up_to(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    fs::File::open(path)?.take(limit as u64).read_to_end(&mut bytes).map(|_| bytes)
}

pub fn page_size() -> u64 {
    rustix::param::page_size() as u64
}

/// A list such as `0-3,8`.
pub fn cpu_list(list: &str) -> Option<Vec<u32>> {
    let span = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
    };
    let spans: Vec<_> = list.trim().split(',').map(span).collect::<Option<_>>()?;
    Some(spans.into_iter().flatten().map(u32::from).collect())
}

pub fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = (String, PathBuf)> {
    let found = fs::read_dir(folder).into_iter().flatten().flatten();
    found.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))
}

#[cfg(test)]
pub fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    root
}
