//! Installing the proxy for one driver, in a folder that goes first on a job's library path.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use gpuyard_core::text::digest;
use gpuyard_core::units::Millis;
use gpuyard_guard::names::{DRIVER, DRIVER_FOLDERS, PROXY};
use gpuyard_guard::{LIBRARY, LIBRARY_DIGEST};
use rustix::fs::StatVfsMountFlags;

use super::libraries;
use crate::formats::home::create_folder;

const FOLDER_PREFIX: &str = "gpuyard-guard-";
const KEPT_FOR: Millis = Millis::days(90);

/// The proxy as one library path would have it.
pub struct Proxy {
    /// It is another for each build of the proxy and each driver, so a test's result can be kept in it.
    pub folder: PathBuf,
    driver: PathBuf,
    /// The path's own folders.
    pub others: Vec<PathBuf>,
}

fn is_proxy_folder(folder: &Path) -> bool {
    folder.file_name().is_some_and(|name| name.as_bytes().starts_with(FOLDER_PREFIX.as_bytes()))
}

/// The folders of an `LD_LIBRARY_PATH`, but for a proxy that an outer job was given.
pub fn own_folders(path: &OsStr) -> Vec<PathBuf> {
    if path.is_empty() {
        Vec::new()
    } else {
        std::env::split_paths(path).filter(|folder| !is_proxy_folder(folder)).collect()
    }
}

/// Each upgrade leaves one. If a job that still has it starts another program, that runs unguarded.
fn remove_old_proxies(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let age =
            entry.metadata().and_then(|found| found.modified()).ok().and_then(|then| then.elapsed().ok());
        if is_proxy_folder(&entry.path()) && age > Some(KEPT_FOR.as_duration()) {
            _ = fs::remove_dir_all(entry.path());
        }
    }
}

impl Proxy {
    /// `parent` is the user's folder for the guard. `None` if the path leads to no driver.
    pub fn locate(parent: &Path, path: &OsStr) -> Option<Self> {
        let others = own_folders(path);
        let driver = libraries::find(PROXY, &others)?;
        let file = fs::metadata(&driver).ok()?;
        let identity = digest(&[&driver.to_string_lossy(), &format!("{} {}", file.len(), file.mtime())]);
        Some(Self {
            folder: parent.join(format!("{FOLDER_PREFIX}{LIBRARY_DIGEST}-{identity:08x}")),
            driver,
            others,
        })
    }

    pub fn install(&self) -> io::Result<()> {
        // The loader gives these a meaning of their own.
        if self.folder.as_os_str().as_bytes().iter().any(|byte| b":;$".contains(byte)) {
            return Err(io::Error::other("a library path can't hold its name"));
        }
        if !self.folder.exists() {
            if let Some(parent) = self.folder.parent() {
                create_folder(parent)?;
                remove_old_proxies(parent);
            }
            let draft = self.folder.with_extension(format!("{:x}", crate::sys::os::random()));
            let written = self.write(&draft).and_then(|()| fs::rename(&draft, &self.folder));
            _ = fs::remove_dir_all(&draft);
            // Another job may have got there first.
            if !self.folder.exists() {
                written?;
            }
        }
        // The loader would fail the program, rather than look further.
        if rustix::fs::statvfs(&self.folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
            return Err(io::Error::other("its file system is mounted noexec"));
        }
        Ok(())
    }

    fn write(&self, folder: &Path) -> io::Result<()> {
        create_folder(folder)?;
        let mut library = fs::File::create_new(folder.join(PROXY))?;
        io::Write::write_all(&mut library, LIBRARY)?;
        // After a power cut an empty library would fail every job.
        library.sync_all()?;
        symlink(PROXY, folder.join("libcuda.so"))?;
        let debian = format!("/usr/lib/{}-linux-gnu/{PROXY}", std::env::consts::ARCH);
        let drivers = [self.driver.clone(), debian.into(), Path::new("/usr/lib64").join(PROXY)];
        for (name, driver) in DRIVER_FOLDERS.into_iter().zip(drivers) {
            fs::create_dir(folder.join(name))?;
            symlink(driver, folder.join(name).join(DRIVER))?;
        }
        Ok(())
    }

    /// The job's `LD_LIBRARY_PATH`.
    pub fn library_path(&self) -> OsString {
        std::env::join_paths([&self.folder].into_iter().chain(&self.others)).unwrap_or_default()
    }
}
