//! The copy of a snapshot that one attempt runs from.
//!
//! It has the checkout's whole path below `files/`, and links to whatever else is in the real folders. What the job
//! writes there all the same is moved to the real folder at its end.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use gpuyard_core::raw::Raw;
use gpuyard_core::text::list;

use super::snapshot::{BYTECODE, FILE_TIME};
use super::{is_source, store};

/// The hook reads these.
const ROOT_VARIABLE: &str = "GPUYARD_SNAPSHOT_ROOT";
const COPY_VARIABLE: &str = "GPUYARD_SNAPSHOT_COPY";
const PREFIX: &str = "copy-";
const FILES: &str = "files";
/// A link to the checkout. It is made last, so a copy without it has never been used.
const ORIGIN: &str = "origin";
/// A folder with more than this gets no links, since those would slow every start.
const MOST_LINKS: usize = 2000;

pub struct WorkingCopy {
    folder: PathBuf,
    archive: PathBuf,
    root: PathBuf,
    _lock: File,
}

/// A job that another has submitted doesn't run that one's snapshot.
pub fn forget_outer_copy(job: &mut Command) {
    job.env_remove(ROOT_VARIABLE).env_remove(COPY_VARIABLE);
}

fn open(archive: &Path) -> io::Result<tar::Archive<BufReader<File>>> {
    Ok(tar::Archive::new(BufReader::new(File::open(archive)?)))
}

fn lock(folder: &Path) -> io::Result<File> {
    let lock = File::create(folder.join("lock"))?;
    lock.try_lock()?;
    Ok(lock)
}

impl WorkingCopy {
    /// `name` is the same for each of a job's attempts, so that one finds what a crash has left of the last.
    pub fn make(archive: &Path, root: &Path, name: &str) -> io::Result<Self> {
        let folder = archive.with_file_name(format!("{PREFIX}{name}"));
        let mut packed = open(archive)?;
        if folder.exists() {
            Self::recover(&folder, archive);
        }
        fs::create_dir(&folder)?;
        let copy = Self { _lock: lock(&folder)?, folder, archive: archive.to_owned(), root: root.to_owned() };
        let made = copy.unpack(&mut packed).and_then(|()| symlink(root, copy.folder.join(ORIGIN)));
        if made.is_err() {
            _ = fs::remove_dir_all(&copy.folder);
        }
        made.map(|()| copy)
    }

    /// Where the copy has what is really at `place`.
    fn mirror(&self, place: &Path) -> PathBuf {
        self.folder.join(FILES).join(place.strip_prefix("/").unwrap_or(place))
    }

    fn unpack(&self, packed: &mut tar::Archive<impl Read>) -> io::Result<()> {
        let top = self.mirror(&self.root);
        fs::create_dir_all(&top)?;
        let mut folders = BTreeSet::from([self.root.clone()]);
        for entry in packed.entries()? {
            let mut entry = entry?;
            let path = entry.path()?.into_owned();
            for folder in path.ancestors().skip(1).collect::<Vec<_>>().into_iter().rev() {
                if folders.insert(self.root.join(folder)) {
                    fs::create_dir(top.join(folder))?;
                }
            }
            entry.unpack(top.join(&path))?;
        }
        // Data is often beside a checkout.
        folders.extend(self.root.parent().map(Path::to_owned));
        for folder in folders {
            let inside: Vec<_> =
                fs::read_dir(&folder).into_iter().flatten().flatten().take(MOST_LINKS + 1).collect();
            for place in inside.iter().filter(|_| inside.len() <= MOST_LINKS).map(fs::DirEntry::path) {
                // Code that has come since is no part of the snapshot.
                if !is_source(&place) && !place.ends_with(BYTECODE) && !self.mirror(&place).exists() {
                    _ = symlink(&place, self.mirror(&place));
                }
            }
        }
        Ok(())
    }

    /// The hook then leads interpreters to the copy.
    pub fn apply(&self, job: &mut Command) {
        job.env(ROOT_VARIABLE, &self.root).env(COPY_VARIABLE, self.mirror(&self.root));
    }

    /// For a command whose program may itself be in the snapshot.
    pub fn redirect(&self, program: &mut Raw, folder: &Path) {
        let own = fs::canonicalize(&self.folder).unwrap_or_else(|_| self.folder.clone());
        if program.lossy().contains('/')
            && let Ok(copied) = fs::canonicalize(self.mirror(&folder.join(program.as_path())))
            && copied.starts_with(own)
            && copied.is_file()
        {
            *program = copied.into();
        }
    }

    /// The copies in a snapshot's folder that no shim holds.
    pub(super) fn abandoned_in(folder: &Path) -> Vec<PathBuf> {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let copies = entries
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX))
            .map(|entry| entry.path());
        copies.filter(|copy| lock(copy).is_ok()).collect()
    }

    pub(super) fn recover(folder: &Path, archive: &Path) {
        let Ok(_lock) = lock(folder) else { return };
        match fs::read_link(folder.join(ORIGIN)) {
            Ok(root) => {
                _ = Self { folder: folder.to_owned(), archive: archive.to_owned(), root, _lock }.close()
            }
            Err(_) => _ = fs::remove_dir_all(folder),
        }
    }

    /// Moves what the job has written to the real folders, and removes the copy. Gives a warning if that was not plain.
    pub fn close(self) -> Option<String> {
        let mut set_aside = Vec::new();
        let moved =
            self.originals().and_then(|originals| self.move_back(Path::new("/"), &originals, &mut set_aside));
        if let Err(error) = moved {
            let place = self.mirror(&self.root);
            return Some(format!(
                "what it wrote beside its code could not all be moved to the real folder ({error}), and is in {}",
                place.display()
            ));
        }
        _ = fs::remove_dir_all(&self.folder);
        store::touch(self.archive.parent()?);
        let names = list(set_aside.iter().map(|path: &PathBuf| path.display()), 3);
        (!set_aside.is_empty()).then(|| format!("it changed files of its snapshot that others have changed too, so its own are kept as {names}"))
    }

    /// By real path: each link's target, or where a file's bytes are in the archive.
    fn originals(&self) -> io::Result<BTreeMap<PathBuf, Original>> {
        let mut originals = BTreeMap::new();
        for entry in open(&self.archive)?.entries_with_seek()? {
            let entry = entry?;
            let original = match entry.link_name()? {
                Some(target) => Original::Link(target.into_owned()),
                None => Original::File { start: entry.raw_file_position(), size: entry.size() },
            };
            originals.insert(self.root.join(entry.path()?), original);
        }
        Ok(originals)
    }

    fn move_back(
        &self,
        folder: &Path,
        originals: &BTreeMap<PathBuf, Original>,
        set_aside: &mut Vec<PathBuf>,
    ) -> io::Result<()> {
        for entry in fs::read_dir(self.mirror(folder))? {
            let entry = entry?;
            let (place, found) = (folder.join(entry.file_name()), entry.metadata()?);
            let original = originals.get(&place);
            if found.is_dir() && !place.ends_with(BYTECODE) {
                self.move_back(&place, originals, set_aside)?;
            } else if found.is_symlink() {
                let target = fs::read_link(entry.path())?;
                if target != place && !matches!(original, Some(Original::Link(old)) if *old == target) {
                    let real =
                        target.strip_prefix(self.folder.join(FILES)).map(|inner| Path::new("/").join(inner));
                    replace(&place, |draft| symlink(real.unwrap_or(target), draft))?;
                }
            } else if found.is_file() {
                let place = match original {
                    Some(Original::File { size, .. })
                        if (found.mtime() as u64, found.len()) == (FILE_TIME, *size) =>
                    {
                        continue;
                    }
                    Some(Original::File { start, size }) if !self.is_as_packed(&place, *start, *size) => {
                        let aside = self.name_aside(&place);
                        set_aside.push(aside.clone());
                        aside
                    }
                    _ => place,
                };
                replace(&place, |draft| {
                    fs::hard_link(entry.path(), draft).or_else(|_| copy_durably(&entry.path(), draft))
                })?;
            }
        }
        Ok(())
    }

    fn is_as_packed(&self, place: &Path, start: u64, size: u64) -> bool {
        let mut packed = vec![0; size as usize];
        let is_read =
            File::open(&self.archive).and_then(|archive| archive.read_exact_at(&mut packed, start)).is_ok();
        is_read
            && fs::metadata(place).is_ok_and(|real| real.len() == size)
            && fs::read(place).is_ok_and(|real| real == packed)
    }

    fn name_aside(&self, place: &Path) -> PathBuf {
        let own = self.folder.file_name().unwrap_or_default().to_string_lossy();
        let mut aside = place.with_added_extension(own.trim_start_matches(PREFIX));
        while aside.exists() {
            aside.add_extension("again");
        }
        aside
    }
}

enum Original {
    File { start: u64, size: u64 },
    Link(PathBuf),
}

/// `make` is given a new name beside `place`, so that nobody sees half a file there.
fn replace(place: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    fs::create_dir_all(place.parent().unwrap_or(place))?;
    let draft = place.with_file_name(format!(".gpuyard-{:x}", crate::sys::os::random()));
    let replaced = make(&draft).and_then(|()| fs::rename(&draft, place));
    _ = fs::remove_file(draft);
    replaced
}

fn copy_durably(from: &Path, to: &Path) -> io::Result<()> {
    fs::copy(from, to)?;
    File::open(to)?.sync_all()
}
