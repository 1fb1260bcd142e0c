//! A user's folder of snapshots and submitted scripts, each under the digest of its contents.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use gpuyard_core::units::Millis;
use twox_hash::XxHash3_128;

use super::copy::AFTERWARDS;
use super::{Checkout, WorkingCopy, snapshot, touch};
use crate::formats::home::Home;
use crate::sys::error::{Doing, Error, Result};

/// After its last use, for a rerun.
const KEPT_FOR: Millis = Millis::days(30);
const ARCHIVE: &str = "snapshot.tar";

pub struct CodeStore {
    folder: PathBuf,
}

struct Digest(XxHash3_128);

impl Write for Digest {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn create_private(folder: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

impl CodeStore {
    /// It is the user's own under the service too, which so never holds their code.
    pub fn own() -> Result<Self> {
        let home = Home::own()?;
        home.create()?;
        Ok(Self { folder: home.state.join("code") })
    }

    pub fn add_snapshot(&self, checkout: &Checkout, travels: bool) -> Result<PathBuf> {
        self.add(ARCHIVE.as_ref(), |file| {
            snapshot::pack(checkout, travels, BufWriter::new(file)).map_err(|problem| {
                let place = format!("no snapshot can be taken of {}", checkout.root.display());
                Error::Config { place, problem }
            })
        })
    }

    /// For a file of another machine's store. A stream that ends early stores nothing.
    pub fn receive(&self, name: &OsStr, size: u64, source: &mut impl Read) -> Result<PathBuf> {
        self.add(name, |mut file| {
            let copied =
                io::copy(&mut source.take(size), &mut file).doing_to("store code in", &self.folder)?;
            if copied == size {
                Ok(())
            } else {
                Err(io::Error::from(io::ErrorKind::UnexpectedEof)).doing("receive the code")
            }
        })
    }

    pub fn add_script(&self, name: &OsStr, text: &str) -> Result<PathBuf> {
        self.add(name, |mut file| {
            file.write_all(text.as_bytes()).doing_to("copy the script into", &self.folder)
        })
    }

    fn add(&self, name: &OsStr, write: impl FnOnce(&File) -> Result<()>) -> Result<PathBuf> {
        create_private(&self.folder).doing_to("create", &self.folder)?;
        let draft = self.folder.join(format!("draft-{:x}", crate::sys::os::random()));
        let file = File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .open(&draft)
            .doing_to("create", &draft)?;
        let stored =
            write(&file).and_then(|()| self.keep(file, &draft, name).doing_to("store code in", &self.folder));
        _ = fs::remove_file(draft);
        stored
    }

    fn keep(&self, mut file: File, draft: &Path, name: &OsStr) -> io::Result<PathBuf> {
        let mut digest = Digest(XxHash3_128::new());
        file.rewind()?;
        io::copy(&mut file, &mut digest)?;
        let folder = self.folder.join(format!("{:032x}", digest.0.finish_128()));
        let path = folder.join(name);
        if !path.exists() {
            // The job is on disk once it has been acknowledged, and so must its code be.
            create_private(&folder)?;
            file.set_permissions(fs::Permissions::from_mode(0o500))?;
            file.sync_all()?;
            fs::rename(draft, &path)?;
            File::open(&folder)?.sync_all()?;
            File::open(&self.folder)?.sync_all()?;
        }
        touch(&folder);
        Ok(path)
    }

    /// Removes what has long gone unused, and gives back what jobs had written before a crash. `needed` gives the paths
    /// that waiting and running jobs name, and is called only if there may be something to do.
    pub fn tidy(&self, needed: impl FnOnce() -> Option<Vec<PathBuf>>) {
        let is_old = |folder: &PathBuf| {
            let age = fs::metadata(folder)
                .and_then(|found| found.modified())
                .ok()
                .and_then(|then| then.elapsed().ok());
            age > Some(KEPT_FOR.as_duration())
        };
        let folders = fs::read_dir(&self.folder)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
            .filter(|path| path.extension().is_none());
        let candidates: Vec<_> = folders
            .filter(|folder| is_old(folder) || !WorkingCopy::abandoned_in(folder).is_empty())
            .collect();
        let Some(needed) = (!candidates.is_empty()).then(needed).flatten() else { return };
        let needed: BTreeSet<_> = needed.iter().filter_map(|path| path.parent()).collect();
        for folder in candidates.iter().filter(|folder| !needed.contains(folder.as_path())) {
            let was_old = is_old(folder);
            for copy in WorkingCopy::abandoned_in(folder) {
                WorkingCopy::recover(&copy, &folder.join(ARCHIVE));
            }
            let files: Vec<_> =
                fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
            // A copy that is left has something that could not be given back.
            if was_old
                && files.iter().all(|file| !file.is_dir() || file.is_symlink() || file.ends_with(AFTERWARDS))
            {
                _ = fs::remove_dir_all(folder).or_else(|_| fs::remove_file(folder));
            }
        }
    }
}
