//! Where an attempt's guard keeps its counts. The layout is in `gpuyard-guard`.
//!
//! The file is in memory, since a mapped file on a disk can stall or kill its writer. It is the job's user's, so the
//! service touches it only with their rights.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use gpuyard_guard::file::{self, Terms};

use super::home::open_plain;
use crate::sys::identity::FsUidGuard;

pub struct GuardLedger {
    pub path: PathBuf,
    /// The job's, under the service.
    owner: Option<u32>,
}

impl GuardLedger {
    pub fn of(token: &str, owner: Option<u32>) -> Self {
        Self { path: format!("/dev/shm/gpuyard-guard-{token}").into(), owner }
    }

    pub fn create(&self, token: &str, socket: &Path, gpus: &[Terms]) -> io::Result<()> {
        let _as_user = FsUidGuard::of(self.owner);
        let file = File::options().write(true).create_new(true).mode(0o600).open(&self.path)?;
        file::write_new(&file, token, socket.as_os_str().as_bytes(), gpus)
            .inspect_err(|_| _ = fs::remove_file(&self.path))
    }

    /// Anybody can make a file of this name once the real one is gone.
    pub fn open(&self) -> Option<File> {
        let _as_user = FsUidGuard::of(self.owner);
        let file = open_plain(&self.path, File::options().read(true).write(true)).ok()?;
        let owner = self.owner.unwrap_or(rustix::process::geteuid().as_raw());
        let found = file.metadata().ok()?;
        (found.uid() == owner && found.nlink() == 1).then_some(file)
    }

    pub fn remove(&self) {
        let _as_user = FsUidGuard::of(self.owner);
        _ = fs::remove_file(&self.path);
    }
}
