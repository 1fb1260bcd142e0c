//! Where the driver's library is looked for.

use std::process::Command;

use gpuyard_core::raw::Raw;
use serde::{Deserialize, Serialize};

const VARIABLE: &str = "LD_LIBRARY_PATH";
const LIBRARY: &str = "libnvidia-ml.so.1";
pub const LONGEST: usize = 128 << 10;

/// A value of `LD_LIBRARY_PATH`. An empty one stands for the system's own folders.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LibraryPath(pub Raw);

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
}
