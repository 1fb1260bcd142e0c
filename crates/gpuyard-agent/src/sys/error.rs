use std::io;
use std::path::{Path, PathBuf};

use gpuyard_api::connection;
use gpuyard_core::rejection::{ErrorCode, Rejection};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("can't {action} {}: {cause}{}", path.display(), advice(cause))]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("can't {action}: {cause}{}", advice(cause))]
    System { action: &'static str, cause: io::Error },
    #[error("can't listen on {address}: {cause}; give another address or port, or stop what has this one")]
    Listen { address: std::net::SocketAddr, cause: io::Error },
    #[error("{place}: {problem}")]
    Config { place: String, problem: String },
    #[error("can't use the job database {}: {problem}", path.display())]
    Store { path: PathBuf, problem: String },
    #[error("{0}")]
    Home(String),
    #[error("a daemon already runs for {}; `gpuyard daemon stop` ends it", .0.display())]
    AlreadyRunning(PathBuf),
    /// The daemon can't be started or reached.
    #[error("{0}")]
    Daemon(String),
    /// The daemon said no.
    #[error("{0}")]
    Refused(Rejection),
}

impl From<connection::Error> for Error {
    fn from(error: connection::Error) -> Self {
        match error {
            connection::Error::Refused(rejection) => Self::Refused(rejection),
            connection::Error::UnexpectedReply => Self::Daemon(error.to_string()),
        }
    }
}

/// Whether the cause is a lack of disk space, descriptors, processes or memory, which may pass.
pub(crate) fn is_shortage(cause: &io::Error) -> bool {
    let codes = [libc::EMFILE, libc::ENFILE, libc::EAGAIN, libc::ENOMEM];
    is_lack_of_space(cause) || cause.raw_os_error().is_some_and(|code| codes.contains(&code))
}

pub(crate) fn is_lack_of_space(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

impl Error {
    pub(crate) fn is_shortage(&self) -> bool {
        matches!(self, Self::File { cause, .. } | Self::System { cause, .. } if is_shortage(cause))
    }
}

fn advice(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "; the disk is full, so free some space",
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
            "; check its owner and permissions"
        }
        io::ErrorKind::WouldBlock => "; the limit on processes (`ulimit -u`, or TasksMax) is reached",
        _ if cause.raw_os_error() == Some(libc::EMFILE) => {
            "; the limit on open files (`ulimit -n`) is reached"
        }
        _ => "",
    }
}

/// Says what was being done when a system call failed.
pub(crate) trait Doing<T> {
    fn doing(self, action: &'static str) -> Result<T>;
    fn doing_to(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, action: &'static str) -> Result<T> {
        self.map_err(|cause| Error::System { action, cause: cause.into() })
    }

    fn doing_to(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::File { action, path: path.to_owned(), cause: cause.into() })
    }
}

/// What a client is told of a failure of the daemon's own.
impl From<Error> for Rejection {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(rejection) => rejection,
            Error::File { .. } | Error::Store { .. } | Error::Home(_) => {
                Self::new(ErrorCode::Storage, error.to_string())
            }
            _ => Self::new(ErrorCode::Unavailable, error.to_string()),
        }
    }
}
