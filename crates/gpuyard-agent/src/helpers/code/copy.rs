//! The copy of a snapshot that one attempt runs from.
//!
//! It has the checkout's whole path below `files/`, and links to whatever else is in the real folders. What the job
//! writes there all the same is moved to the real folder at its end.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpuyard_core::raw::Raw;
use gpuyard_core::text::list;

use super::snapshot::{self, BYTECODE};
use super::write_back::WriteBack;
use super::{is_source, touch};

/// The hook reads these.
const ROOT_VARIABLE: &str = "GPUYARD_SNAPSHOT_ROOT";
const COPY_VARIABLE: &str = "GPUYARD_SNAPSHOT_COPY";
const PREFIX: &str = "copy-";
const FILES: &str = "files";
/// The real paths that it had links to. Each ends with a NUL.
const LINKS: &str = "links";
/// A link to the checkout. It is made last, so a copy without it has never been used.
const ORIGIN: &str = "origin";
/// A copy that is over becomes a link to this, so that paths which its job has recorded lead to the real files.
pub const AFTERWARDS: &str = "afterwards";
/// A folder above the checkout with more than this gets no links, since those would slow every start.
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

/// The real folder, if this process is in a job with a snapshot and `folder` is in its copy.
pub fn outside_own_copy(folder: &Path) -> Option<PathBuf> {
    let copy = fs::canonicalize(std::env::var_os(COPY_VARIABLE)?).ok()?;
    Some(
        Path::new(&std::env::var_os(ROOT_VARIABLE)?)
            .join(folder.strip_prefix(copy).ok()?)
            .components()
            .collect(),
    )
}

fn lock(folder: &Path) -> io::Result<File> {
    let lock = File::create(folder.join("lock"))?;
    lock.try_lock()?;
    Ok(lock)
}

/// Where the copy in `folder` has what is really at `place`.
fn mirror(folder: &Path, place: &Path) -> PathBuf {
    folder.join(FILES).join(place.strip_prefix("/").unwrap_or(place))
}

fn read_paths(file: &Path) -> BTreeSet<PathBuf> {
    let bytes = fs::read(file).unwrap_or_default();
    bytes
        .split(|byte| *byte == 0)
        .filter(|path| !path.is_empty())
        .map(|path| OsStr::from_bytes(path).into())
        .collect()
}

fn write_paths(file: &Path, paths: &BTreeSet<PathBuf>) -> io::Result<()> {
    fs::write(
        file,
        paths
            .iter()
            .flat_map(|path| path.as_os_str().as_bytes().iter().chain(&[0]))
            .copied()
            .collect::<Vec<_>>(),
    )
}

impl WorkingCopy {
    /// `name` is the same for each of a job's attempts, so that one finds what a crash has left of the last.
    pub fn make(archive: &Path, root: &Path, name: &str) -> io::Result<Self> {
        let folder = archive.with_file_name(format!("{PREFIX}{name}"));
        let mut packed = snapshot::open(archive)?;
        if folder.is_dir() && !folder.is_symlink() {
            Self::recover(&folder, archive);
        }
        _ = fs::remove_file(&folder);
        fs::create_dir(&folder)?;
        let copy = Self { _lock: lock(&folder)?, folder, archive: archive.to_owned(), root: root.to_owned() };
        let made = copy.unpack(&mut packed).and_then(|()| symlink(root, copy.folder.join(ORIGIN)));
        if made.is_err() {
            _ = fs::remove_dir_all(&copy.folder);
        }
        made.map(|()| copy)
    }

    fn mirror(&self, place: &Path) -> PathBuf {
        mirror(&self.folder, place)
    }

    fn name(&self) -> String {
        self.folder.file_name().unwrap_or_default().to_string_lossy().trim_start_matches(PREFIX).to_owned()
    }

    /// Lists the files of the snapshot that the job's earlier attempts have changed. It goes on with the real ones.
    fn written_list(&self) -> PathBuf {
        self.archive.with_file_name(format!("written-{}", self.name()))
    }

    fn unpack(&self, packed: &mut tar::Archive<impl Read>) -> io::Result<()> {
        fs::create_dir_all(self.mirror(&self.root))?;
        let written = read_paths(&self.written_list());
        let mut folders: BTreeSet<PathBuf> = self.root.ancestors().map(Path::to_owned).collect();
        let mut links = BTreeSet::new();
        for entry in packed.entries()? {
            let mut entry = entry?;
            let place = self.root.join(entry.path()?);
            if let Some(folder) = place.parent().filter(|folder| !folders.contains(*folder)) {
                fs::create_dir_all(self.mirror(folder))?;
                folders.extend(folder.ancestors().map(Path::to_owned));
            }
            if written.contains(&place) || entry.link_name()?.is_some_and(|target| target == place) {
                links.insert(place);
            } else {
                entry.unpack(self.mirror(&place))?;
            }
        }
        for folder in folders {
            let most = if folder.starts_with(&self.root) { usize::MAX - 1 } else { MOST_LINKS };
            let inside = fs::read_dir(&folder).into_iter().flatten().flatten().map(|entry| entry.path());
            let inside: Vec<_> = inside.take(most + 1).collect();
            if inside.len() <= most {
                links.extend(inside.into_iter().filter(|place| self.wants_link_to(place)));
            }
        }
        for place in &links {
            symlink(place, self.mirror(place))?;
        }
        write_paths(&self.folder.join(LINKS), &links)
    }

    /// Code that has come into the checkout since is no part of the snapshot, and could hide a module of that.
    fn wants_link_to(&self, place: &Path) -> bool {
        let is_new_code = || is_source(place) || place.join("__init__.py").exists();
        self.mirror(place).symlink_metadata().is_err()
            && !place.ends_with(BYTECODE)
            && !(place.starts_with(&self.root) && is_new_code())
    }

    /// Has this process, and so the job, work in the copy of `folder`. Gives that.
    pub fn enter(&self, folder: &Path) -> io::Result<PathBuf> {
        let copied = self.mirror(folder);
        fs::create_dir_all(&copied)?;
        std::env::set_current_dir(&copied).map(|()| copied)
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
        let is_copy = |entry: &fs::DirEntry| {
            entry.file_type().is_ok_and(|kind| kind.is_dir())
                && entry.file_name().as_bytes().starts_with(PREFIX.as_bytes())
        };
        let copies =
            fs::read_dir(folder).into_iter().flatten().flatten().filter(is_copy).map(|entry| entry.path());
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
        let set_aside = match self.write_back() {
            Ok(set_aside) => set_aside,
            Err(error) => {
                return Some(format!(
                    "what it wrote beside its code could not all be moved to the real folder ({error}), and is in {}",
                    self.mirror(&self.root).display()
                ));
            }
        };
        _ = fs::remove_dir_all(&self.folder);
        let forwarder = mirror(&self.archive.with_file_name(AFTERWARDS), &self.root);
        _ = fs::create_dir_all(forwarder.parent()?).and_then(|()| symlink(&self.root, forwarder));
        _ = symlink(AFTERWARDS, &self.folder);
        touch(self.archive.parent()?);
        let names = list(set_aside.iter().map(|path| path.display()), 3);
        (!set_aside.is_empty()).then(|| {
            format!(
                "files that it wrote beside its code would have replaced others, so they are kept as {names}"
            )
        })
    }

    /// Gives the files that could not have their own names.
    fn write_back(&self) -> io::Result<Vec<PathBuf>> {
        // Two jobs that end together must not both take a real file for unchanged.
        let turn = File::create(self.archive.with_file_name("../write-back.lock"))?;
        turn.lock()?;
        let links = read_paths(&self.folder.join(LINKS));
        let made = self.folder.join(ORIGIN).symlink_metadata()?;
        let mut back =
            WriteBack::new(&self.archive, &self.root, self.folder.join(FILES), links, &made, self.name())?;
        back.move_folder(Path::new("/"))?;
        if !back.replaced.is_empty() {
            back.replaced.extend(read_paths(&self.written_list()));
            write_paths(&self.written_list(), &back.replaced)?;
        }
        Ok(back.set_aside)
    }
}
