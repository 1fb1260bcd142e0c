//! Packing a checkout as it stands, edits and new files included, into a tar archive.
//!
//! What git ignores becomes a link to the real thing. Equal trees give equal archives.

use std::fs::{self, File};
use std::io::{self, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gpuyard_core::units::Bytes;
use tar::{Builder, EntryType, Header};

use super::Checkout;

const LARGEST: Bytes = Bytes::mib(500);
const MOST_FILES: usize = 100_000;
/// Every file has this time, which no write gives it.
pub const FILE_TIME: u64 = 1_000_000_000;
/// Python would take the real folder's for those of the copy.
pub const BYTECODE: &str = "__pycache__";

pub fn open(archive: &Path) -> io::Result<tar::Archive<BufReader<File>>> {
    Ok(tar::Archive::new(BufReader::new(File::open(archive)?)))
}

enum Entry {
    File {
        size: u64,
        is_executable: bool,
    },
    Link(PathBuf),
    /// One that git doesn't know yet, with its size. That is far more often a job's result than its configuration.
    NewJson(u64),
}

/// Adds what is in `checkout`, which is the folder `inside` the root.
fn gather(root: &Path, inside: &Path, entries: &mut Vec<(PathBuf, Entry)>) -> Result<(), String> {
    let checkout = Checkout::at(&root.join(inside), None);
    let tracked = checkout.list(&["--cached"])?;
    let listed = &tracked | &checkout.list(&["--others"])?;
    let mut plain_folder = PathBuf::new();
    for own_path in &listed {
        let path = inside.join(own_path);
        let place = root.join(&path);
        // Git still lists what it had in a folder that has become a link.
        let folder = place.parent().unwrap_or(root);
        if folder != plain_folder && !fs::canonicalize(folder).is_ok_and(|real| real == folder) {
            continue;
        }
        plain_folder = folder.to_owned();

        let found = match fs::symlink_metadata(&place) {
            Ok(found) => found,
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                continue;
            }
            Err(error) => return Err(format!("{} can't be read: {error}", path.display())),
        };
        if found.is_file()
            && !tracked.contains(own_path)
            && path.extension().is_some_and(|ending| ending == "json")
        {
            entries.push((path, Entry::NewJson(found.len())));
        } else if found.is_file() {
            entries.push((path, Entry::File { size: found.len(), is_executable: found.mode() & 0o100 != 0 }));
        } else if found.is_symlink() {
            let target = link_target(root, &path)
                .map_err(|error| format!("{} can't be read: {error}", path.display()))?;
            entries.push((path, Entry::Link(target)));
        } else if !found.is_dir() {
            return Err(format!("{} is not a plain file; have git ignore it", path.display()));
        } else if place.join(".git").exists() {
            gather(root, &path, entries)?;
        }
    }
    let mut last: Option<PathBuf> = None;
    for path in checkout.list(&["--others", "--ignored", "--directory"])? {
        // Git can name both a folder and what is in it.
        if !last.as_ref().is_some_and(|folder| path.starts_with(folder)) && !path.ends_with(BYTECODE) {
            let is_own_folder =
                listed.range(path.clone()..).next().is_some_and(|kept| kept.starts_with(&path));
            if !is_own_folder {
                let path: PathBuf = inside.join(&path).components().collect();
                entries.push((path.clone(), Entry::Link(root.join(path))));
            }
            last = Some(path).filter(|_| !is_own_folder);
        }
    }
    Ok(())
}

/// A link that leaves the checkout must lead to the same place from the copy.
fn link_target(root: &Path, path: &Path) -> io::Result<PathBuf> {
    let place = root.join(path);
    let stays_inside = fs::canonicalize(&place).is_ok_and(|end| end.starts_with(root));
    if stays_inside { fs::read_link(place) } else { Ok(place) }
}

fn check_size(entries: &[(PathBuf, Entry)]) -> Result<(), String> {
    let size = |entry: &Entry| if let Entry::File { size, .. } = entry { Bytes(*size) } else { Bytes::ZERO };
    let total: Bytes = entries.iter().map(|(_, entry)| size(entry)).sum();
    let Some((path, largest)) = entries.iter().max_by_key(|(_, entry)| size(entry)) else { return Ok(()) };
    if total <= LARGEST && entries.len() <= MOST_FILES {
        return Ok(());
    }
    Err(format!(
        "it has {} files of {total}, and the limits are {MOST_FILES} and {LARGEST}; have git ignore data and outputs, \
         such as {} ({}), which are then used where they are",
        entries.len(),
        path.display(),
        size(largest)
    ))
}

fn link(archive: &mut Builder<impl Write>, mut header: Header, path: &Path, target: &Path) -> io::Result<()> {
    header.set_entry_type(EntryType::Symlink);
    header.set_mode(0o777);
    archive.append_link(&mut header, path, target)
}

/// On another machine a link to the real thing would lead nowhere. There, the copy links to what that machine has.
fn prepare_for_travel(root: &Path, entries: &mut Vec<(PathBuf, Entry)>) {
    entries.retain_mut(|(path, entry)| {
        let place = root.join(path);
        match entry {
            Entry::NewJson(size) => *entry = Entry::File { size: *size, is_executable: false },
            Entry::Link(target) if *target == place => return false,
            Entry::Link(_) | Entry::File { .. } => {}
        }
        true
    });
}

pub fn pack(checkout: &Checkout, travels: bool, sink: impl Write) -> Result<(), String> {
    let mut entries = Vec::new();
    gather(&checkout.root, Path::new(""), &mut entries)?;
    if travels {
        prepare_for_travel(&checkout.root, &mut entries);
    }
    check_size(&entries)?;
    let mut archive = Builder::new(sink);
    for (path, entry) in entries {
        let mut header = Header::new_gnu();
        header.set_mtime(FILE_TIME);
        header.set_size(0);
        let added = match entry {
            // It may be changing, so its size is that of what was read.
            Entry::File { is_executable, .. } => fs::read(checkout.root.join(&path)).and_then(|bytes| {
                header.set_size(bytes.len() as u64);
                header.set_mode(if is_executable { 0o755 } else { 0o644 });
                archive.append_data(&mut header, &path, &bytes[..])
            }),
            Entry::Link(target) => link(&mut archive, header, &path, &target),
            Entry::NewJson(_) => link(&mut archive, header, &path, &checkout.root.join(&path)),
        };
        added.map_err(|error| format!("{} can't be copied: {error}", path.display()))?;
    }
    archive
        .into_inner()
        .and_then(|mut sink| sink.flush())
        .map_err(|error| format!("it can't be written: {error}"))
}
