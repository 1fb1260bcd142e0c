//! Why a request was refused: a code for programs, and a sentence for people.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Rejection {
    pub code: ErrorCode,
    pub message: String,
}

impl Rejection {
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorCode {
    /// The input is bad.
    Invalid,
    NotFound,
    Forbidden,
    /// It can never be met on this server.
    Unsatisfiable,
    LimitReached,
    /// The job or GPU is not in a state that allows it.
    WrongState,
    /// The driver, the disk or room is lacking, which may pass.
    Unavailable,
    /// The database could not be read or written.
    Storage,
    UnsupportedVersion,
    /// The daemon has no room for this client now.
    Busy,
    /// A wait's time has run out.
    TimedOut,
    /// The daemon gave no code, or one that is newer than this program.
    #[serde(other)]
    Unknown,
}
