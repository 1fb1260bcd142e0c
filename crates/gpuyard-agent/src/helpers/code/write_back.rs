//! Moving what a job has written in its copy to the real folders.
//!
//! A real file is replaced only if the job has seen it as it is. Otherwise both are kept. Nothing is ever deleted.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::snapshot::{self, BYTECODE, FILE_TIME};

pub struct WriteBack<'a> {
    archive: &'a Path,
    /// What stands for `/` in the copy.
    top: PathBuf,
    /// What the copy was made with, by real path: the archive's entries, and links to the real thing.
    packed: BTreeMap<PathBuf, Packed>,
    links: BTreeSet<PathBuf>,
    made_at: (i64, i64),
    /// It is added to the name of a file that is set aside.
    ending: String,
    /// The snapshot's files that the job's have replaced.
    pub replaced: BTreeSet<PathBuf>,
    pub set_aside: Vec<PathBuf>,
}

enum Packed {
    File { start: u64, size: u64 },
    Link(PathBuf),
}

/// No program can set this time.
fn changed_at(file: &Metadata) -> (i64, i64) {
    (file.ctime(), file.ctime_nsec())
}

fn are_equal(one: impl Read, other: impl Read) -> io::Result<bool> {
    let (mut one, mut other) = (BufReader::new(one), BufReader::new(other));
    loop {
        let (ones, others) = (one.fill_buf()?, other.fill_buf()?);
        let length = ones.len().min(others.len());
        if length == 0 || ones[..length] != others[..length] {
            return Ok(ones.is_empty() && others.is_empty());
        }
        one.consume(length);
        other.consume(length);
    }
}

impl<'a> WriteBack<'a> {
    /// `made` is the last thing that was made of the copy.
    pub fn new(
        archive: &'a Path,
        root: &Path,
        top: PathBuf,
        links: BTreeSet<PathBuf>,
        made: &Metadata,
        ending: String,
    ) -> io::Result<Self> {
        let mut packed = BTreeMap::new();
        for entry in snapshot::open(archive)?.entries_with_seek()? {
            let entry = entry?;
            let kind = match entry.link_name()? {
                Some(target) => Packed::Link(target.into_owned()),
                None => Packed::File { start: entry.raw_file_position(), size: entry.size() },
            };
            packed.insert(root.join(entry.path()?), kind);
        }
        packed.retain(|place, _| !links.contains(place));
        Ok(Self {
            archive,
            top,
            packed,
            links,
            made_at: changed_at(made),
            ending,
            replaced: BTreeSet::new(),
            set_aside: Vec::new(),
        })
    }

    /// `folder` is the real one.
    pub fn move_folder(&mut self, folder: &Path) -> io::Result<()> {
        for entry in fs::read_dir(self.top.join(folder.strip_prefix("/").unwrap_or(folder)))? {
            let entry = entry?;
            let (copied, place, found) = (entry.path(), folder.join(entry.file_name()), entry.metadata()?);
            if found.is_dir() && !place.ends_with(BYTECODE) {
                let was_packed = self
                    .packed
                    .range(place.clone()..)
                    .next()
                    .is_some_and(|(first, _)| first.starts_with(&place));
                if !was_packed {
                    fs::create_dir_all(&place)?;
                }
                self.move_folder(&place)?;
            } else if found.is_symlink() {
                self.move_link(fs::read_link(copied)?, place)?;
            } else if found.is_file() && !self.is_untouched(&copied, &found, &place) {
                self.move_file(&copied, &found, place)?;
            }
        }
        Ok(())
    }

    fn is_untouched(&self, copied: &Path, found: &Metadata, place: &Path) -> bool {
        let is_old = found.mtime() as u64 == FILE_TIME && changed_at(found) < self.made_at;
        self.packed.contains_key(place) && (is_old || self.is_as_packed(copied, place))
    }

    /// Whether `file` has the bytes that the archive has for `place`.
    fn is_as_packed(&self, file: &Path, place: &Path) -> bool {
        let Some(Packed::File { start, size }) = self.packed.get(place) else { return false };
        let compare = || {
            let mut archive = File::open(self.archive)?;
            archive.seek(SeekFrom::Start(*start))?;
            are_equal(archive.take(*size), File::open(file)?)
        };
        file.is_file() && compare().unwrap_or(false)
    }

    fn move_link(&mut self, target: PathBuf, place: PathBuf) -> io::Result<()> {
        if target == place || matches!(self.packed.get(&place), Some(Packed::Link(old)) if *old == target) {
            return Ok(());
        }
        let target = target.strip_prefix(&self.top).map(|inner| Path::new("/").join(inner)).unwrap_or(target);
        // A link holds no data, and one such as `latest` is meant to be replaced.
        let may_replace = place.is_symlink();
        self.put(place, may_replace, |draft| symlink(target, draft))
    }

    fn move_file(&mut self, copied: &Path, found: &Metadata, place: PathBuf) -> io::Result<()> {
        let real = place.symlink_metadata().ok().filter(Metadata::is_file);
        if real.as_ref().is_some_and(|real| real.len() == found.len())
            && are_equal(File::open(copied)?, File::open(&place)?)?
        {
            return Ok(());
        }
        let may_replace = real.as_ref().is_some_and(|real| {
            (self.links.contains(&place) && changed_at(real) <= self.made_at)
                || self.is_as_packed(&place, &place)
        });
        if may_replace && self.packed.contains_key(&place) {
            self.replaced.insert(place.clone());
        }
        self.put(place, may_replace, |draft| {
            fs::hard_link(copied, draft).or_else(|_| fs::copy(copied, draft).map(drop))?;
            let file = File::open(draft)?;
            if let Some(real) = real {
                file.set_permissions(real.permissions())?;
            }
            if found.mtime() as u64 == FILE_TIME {
                file.set_modified(SystemTime::now())?;
            }
            // On another disk, the copy is about to be the only one.
            if file.metadata()?.nlink() == 1 { file.sync_all() } else { Ok(()) }
        })
    }

    /// `make` is given a new name beside `place`, so that nobody sees half a file there.
    fn put(
        &mut self,
        place: PathBuf,
        may_replace: bool,
        make: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        fs::create_dir_all(place.parent().unwrap_or(&place))?;
        let draft = place.with_file_name(format!(".gpuyard-{:x}", crate::sys::os::random()));
        let put = make(&draft)
            .and_then(|()| if may_replace { fs::rename(&draft, place) } else { self.add(&draft, &place) });
        _ = fs::remove_file(draft);
        put
    }

    /// The name is taken first, since another job may be ending at this very moment.
    fn add(&mut self, draft: &Path, place: &Path) -> io::Result<()> {
        let mut name = place.to_owned();
        while let Err(error) = File::create_new(&name) {
            if error.kind() != io::ErrorKind::AlreadyExists {
                return Err(error);
            }
            name.add_extension(&self.ending);
        }
        fs::rename(draft, &name)?;
        if name != place {
            self.set_aside.push(name);
        }
        Ok(())
    }
}
