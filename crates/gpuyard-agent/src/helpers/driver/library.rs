//! Where the driver's library is looked for. A daemon must find it even if the shell that started it could not.

use std::collections::VecDeque;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gpuyard_api::library_path::{LONGEST, LibraryPath};

const MOST_TRIED: usize = 64;

pub fn load_library_path(file: &Path) -> LibraryPath {
    LibraryPath(std::ffi::OsStr::from_bytes(&crate::formats::home::read_plain(file, LONGEST)).into())
}

pub fn store_library_path(path: &LibraryPath, file: &Path) -> crate::Result<()> {
    if *path == load_library_path(file) {
        Ok(())
    } else {
        crate::formats::home::replace(file, path.0.as_os_str().as_bytes())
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
