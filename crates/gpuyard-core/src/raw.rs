//! Arguments, paths and variables, byte for byte.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use serde::{Deserialize, Serialize};

/// Any bytes. In JSON it is a string where that is possible, and an array of numbers where not.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Raw {
    Text(String),
    Bytes(Vec<u8>),
}

impl<T: Into<OsString>> From<T> for Raw {
    fn from(text: T) -> Self {
        text.into().into_string().map_or_else(|bytes| Self::Bytes(bytes.into_vec()), Self::Text)
    }
}

impl Raw {
    pub fn as_os_str(&self) -> &OsStr {
        match self {
            Self::Text(text) => text.as_ref(),
            Self::Bytes(bytes) => OsStrExt::from_bytes(bytes),
        }
    }

    pub fn as_path(&self) -> &Path {
        self.as_os_str().as_ref()
    }

    pub fn lossy(&self) -> String {
        self.as_os_str().to_string_lossy().into_owned()
    }
}
