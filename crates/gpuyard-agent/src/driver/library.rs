//! Where the driver's library is looked for. A daemon must find it even if the shell that started it could not.

use std::collections::VecDeque;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use gpuyard_core::raw::Raw;
use serde::{Deserialize, Serialize};

const VARIABLE: &str = "LD_LIBRARY_PATH";
const LIBRARY: &str = "libnvidia-ml.so.1";
const LONGEST: usize = 128 << 10;
const MOST_TRIED: usize = 64;

/// A value of `LD_LIBRARY_PATH`. An empty one stands for the system's own folders.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LibraryPath(Raw);

impl LibraryPath {
    /// This process's, with its folders made absolute.
    pub fn own() -> Self {
        let value = std::env::var_os(VARIABLE).unwrap_or_default();
        let absolute = std::env::split_paths(&value).filter_map(|folder| std::path::absolute(folder).ok());
        Self(std::env::join_paths(absolute).unwrap_or_default().into())
    }

    /// One that doesn't have the library makes no difference, and so is as good as none.
    pub fn if_it_has_the_driver(self) -> Self {
        let has_it = std::env::split_paths(self.0.as_os_str())
            .any(|folder| folder.is_absolute() && folder.join(LIBRARY).exists());
        if has_it && self.0.as_os_str().len() <= LONGEST { self } else { Self("".into()) }
    }

    pub fn is_empty(&self) -> bool {
        self.0.as_os_str().is_empty()
    }

    pub fn apply_to(&self, command: &mut Command) {
        if self.is_empty() {
            command.env_remove(VARIABLE);
        } else {
            command.env(VARIABLE, self.0.as_os_str());
        }
    }

    pub fn load(file: &Path) -> Self {
        Self(std::ffi::OsStr::from_bytes(&crate::home::read_plain(file, LONGEST)).into())
    }

    pub fn store(&self, file: &Path) -> crate::Result<()> {
        if *self == Self::load(file) {
            Ok(())
        } else {
            crate::home::replace(file, self.0.as_os_str().as_bytes())
        }
    }
}

/// The paths that a daemon tries, until one shows GPUs.
#[derive(Default)]
pub struct LibrarySearch {
    /// `None` is this process's own.
    pub current: Option<LibraryPath>,
    untried: VecDeque<LibraryPath>,
    known: Vec<LibraryPath>,
    /// The path at which a driver was found, though a broken one.
    broken: Option<LibraryPath>,
}

impl LibrarySearch {
    /// Returns whether it is a new one.
    pub fn offer(&mut self, path: LibraryPath) -> bool {
        if self.known.is_empty() {
            self.known.push(LibraryPath::own().if_it_has_the_driver());
        }
        let is_new = !self.known.contains(&path) && self.known.len() < MOST_TRIED;
        if is_new {
            self.known.push(path.clone());
            self.untried.push_back(path);
        }
        is_new
    }

    pub fn in_use(&self) -> LibraryPath {
        self.current.clone().unwrap_or_else(LibraryPath::own)
    }

    /// For when the current path has shown no GPU. Returns whether there is another to try.
    pub fn advance(&mut self, found_broken_driver: bool) -> bool {
        if found_broken_driver {
            self.broken = (!self.untried.is_empty()).then(|| self.in_use());
        }
        // A broken driver holds GPU jobs back, where "no GPUs" would send them to the CPU. So that one is returned to.
        let Some(next) = self.untried.pop_front().or_else(|| self.broken.take()) else { return false };
        self.current = Some(next);
        true
    }
}
