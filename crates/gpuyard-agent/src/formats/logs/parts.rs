//! Finding the parts of a log. The folder is its user's, so nothing in it is trusted.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::archive::{self, Block};
use crate::formats::home::open_plain;

/// The line that begins a tail: twenty digits and a line end.
const TAIL_HEADER: u64 = 21;
/// Far more than a cap of 1T gives.
const MOST_FILES: usize = 1 << 16;

pub struct Part {
    /// The range of the whole output that it stands for.
    pub start: u64,
    pub end: u64,
    pub source: Source,
}

pub enum Source {
    Plain(PlainFile),
    Block(Rc<File>, Block),
}

#[derive(Clone)]
pub struct PlainFile {
    pub path: PathBuf,
    /// Where in the file the text begins.
    pub offset: u64,
}

impl PlainFile {
    /// `start` is the part's. A tail may have been replaced by a later one of the same name.
    pub fn open(&self, start: u64) -> io::Result<File> {
        let file = open_plain(&self.path, File::options().read(true))?;
        if self.offset > 0 && tail_start(&file) != Some(start) {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(file)
    }
}

pub fn folder(head: &Path) -> PathBuf {
    head.with_extension("parts")
}

pub fn archive_path(head: &Path) -> PathBuf {
    head.with_extension("log.zst")
}

pub fn draft_path(head: &Path) -> PathBuf {
    head.with_extension("log.draft")
}

/// The plain file that begins at this position.
pub fn path_at(head: &Path, start: u64) -> PathBuf {
    if start == 0 { head.to_owned() } else { folder(head).join(start.to_string()) }
}

fn tail_paths(head: &Path) -> [PathBuf; 2] {
    ["tail0", "tail1"].map(|extension| head.with_extension(extension))
}

fn tail_start(file: &File) -> Option<u64> {
    let mut header = String::new();
    file.take(TAIL_HEADER).read_to_string(&mut header).ok()?;
    header.strip_suffix('\n')?.parse().ok()
}

fn numbered(head: &Path) -> impl Iterator<Item = (u64, PathBuf)> + use<> {
    let entries = fs::read_dir(folder(head)).into_iter().flatten().flatten().take(MOST_FILES);
    entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())))
}

/// Every file that a log may have.
pub fn files(head: &Path) -> Vec<PathBuf> {
    let mut files = vec![head.to_owned(), archive_path(head), draft_path(head)];
    files.extend(tail_paths(head));
    files.extend(numbered(head).map(|(_, path)| path));
    files
}

/// The plain parts, in order.
pub fn plain(head: &Path) -> Vec<Part> {
    let part = |start: u64, path: PathBuf, offset: u64| {
        let length = fs::symlink_metadata(&path).ok().filter(fs::Metadata::is_file)?.len();
        let end = start.checked_add(length.saturating_sub(offset))?;
        Some(Part { start, end, source: Source::Plain(PlainFile { path, offset }) })
    };
    let mut parts = Vec::from_iter(part(0, head.to_owned(), 0));
    for path in tail_paths(head) {
        let file = open_plain(&path, File::options().read(true));
        if let Some(start) = file.ok().and_then(|file| tail_start(&file)) {
            parts.extend(part(start, path, TAIL_HEADER));
        }
    }
    parts.extend(numbered(head).filter_map(|(start, path)| part(start, path, 0)));
    parts.sort_by_key(|part| part.start);
    parts
}

/// All the parts, in order. Text only ever moves from plain files to the archive, so that is looked at last.
pub fn list(head: &Path) -> Vec<Part> {
    let mut parts = plain(head);
    if let Ok(file) = open_plain(&archive_path(head), File::options().read(true)).map(Rc::new) {
        for block in archive::blocks(&file) {
            parts.push(Part {
                start: block.start,
                end: block.end,
                source: Source::Block(file.clone(), block),
            });
        }
        parts.sort_by_key(|part| part.start);
    }
    parts
}
