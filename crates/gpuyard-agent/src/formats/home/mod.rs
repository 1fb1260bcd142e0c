//! Where a daemon keeps its things.

mod host_folder;
mod service;

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use gpuyard_core::job::JobId;
use gpuyard_core::units::Bytes;
use gpuyard_probe::host;
use gpuyard_probe::slurm::Allocation;

pub(crate) use self::service::{give_folder, make_public};
use crate::sys::error::{Doing, Error, Result};

/// New jobs are refused a little before the disk is full, which leaves room to record the ones that run.
pub const SPACE_TO_KEEP: Bytes = Bytes(256 << 10);
pub(crate) const ALLOCATION_PREFIX: &str = "slurm-";
pub(crate) const GUARD: &str = "guard";
const SOCKET: &str = "gpuyard.sock";
/// A socket address holds 108 bytes.
const LONGEST_SOCKET_PATH: usize = 100;

#[derive(Debug, Clone)]
pub struct Home {
    /// May be shared with other servers.
    pub root: PathBuf,
    pub config: PathBuf,
    /// This host's alone.
    pub state: PathBuf,
    pub is_private: bool,
    /// It is the system service's, which root runs for everybody.
    pub is_service: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Disk {
    pub size: Bytes,
    pub free: Bytes,
}

impl Disk {
    /// The one that has `path`. `None` if it doesn't say its size.
    pub fn of(path: &Path) -> Option<Self> {
        let disk = rustix::fs::statvfs(path).ok().filter(|disk| disk.f_blocks > 0)?;
        let bytes = |blocks: u64| Bytes(blocks.saturating_mul(disk.f_frsize));
        Some(Self { size: bytes(disk.f_blocks), free: bytes(disk.f_bavail) })
    }
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

impl Home {
    /// `GPUYARD_HOME` if it is set, else the system service's if there is one, else this user's.
    pub fn locate() -> Result<Self> {
        // Inside an allocation the GPUs are Slurm's to give, and not the service's.
        Self::running_service().filter(|_| Allocation::current().is_none()).map_or_else(Self::own, Ok)
    }

    /// The same, but never the service's.
    pub fn own() -> Result<Self> {
        let private = variable("GPUYARD_HOME");
        let (root, config) = match &private {
            Some(folder) => {
                let root = std::path::absolute(folder).doing_to("find GPUYARD_HOME", folder)?;
                (root.clone(), root)
            }
            None => {
                (user_folder("XDG_STATE_HOME", ".local/state")?, user_folder("XDG_CONFIG_HOME", ".config")?)
            }
        };
        let state = Allocation::current().map_or_else(
            || host_folder::find(&root.join("hosts")),
            |allocation| state_in(&root, &allocation),
        );
        Ok(Self {
            root,
            config: config.join("config.toml"),
            state,
            is_private: private.is_some(),
            is_service: false,
        })
    }

    /// Enough of a home to reach its daemon.
    pub(crate) fn with_state(state: &Path, is_service: bool) -> Self {
        Self {
            root: state.to_owned(),
            config: PathBuf::new(),
            state: state.to_owned(),
            is_private: true,
            is_service,
        }
    }

    /// Makes the folders, readable by their owner alone.
    pub fn create(&self) -> Result<()> {
        if self.is_service {
            return Ok(());
        }
        let make = |folder: &Path| {
            DirBuilder::new().recursive(true).mode(0o700).create(folder).doing_to("create", folder)
        };
        make(&self.state)?;
        let found = fs::metadata(&self.state).doing_to("inspect", &self.state)?;
        if found.uid() != rustix::process::geteuid().as_raw() {
            let (folder, owner) = (self.state.display(), host::user_name(found.uid()));
            return Err(Error::Home(format!(
                "{folder} belongs to {owner}; set GPUYARD_HOME to a folder of your own"
            )));
        }
        if found.mode() & 0o077 != 0 {
            fs::set_permissions(&self.state, fs::Permissions::from_mode(0o700))
                .doing_to("protect", &self.state)?;
        }
        make(&self.attempts()).and_then(|()| make(&self.logs()))
    }

    pub fn free_space(&self) -> Option<Bytes> {
        Some(Disk::of(&self.state)?.free)
    }

    /// The proxy driver and its self-test. Under the service each user has their own.
    pub fn guard(&self) -> PathBuf {
        self.state.join(GUARD)
    }

    pub fn socket(&self) -> PathBuf {
        self.state.join(SOCKET)
    }

    /// A second name for the socket, at the top of the home. With several hosts, the last to start has it.
    pub(crate) fn socket_alias(&self) -> PathBuf {
        self.root.join(SOCKET)
    }

    /// Calls `action` with a path to the socket that is short enough to bind or connect to.
    pub(crate) fn with_socket<T>(&self, action: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        let path = self.socket();
        if path.as_os_str().len() <= LONGEST_SOCKET_PATH {
            return action(&path);
        }
        let folder = File::open(&self.state)?;
        action(Path::new(&format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd())))
    }

    pub(crate) fn lock(&self) -> PathBuf {
        self.state.join("daemon.lock")
    }

    pub(crate) fn database(&self) -> PathBuf {
        self.state.join("jobs.db")
    }

    pub fn daemon_log(&self) -> PathBuf {
        self.state.join("daemon.log")
    }

    pub fn faults(&self) -> PathBuf {
        self.state.join("faults.json")
    }

    pub(crate) fn self_test(&self) -> PathBuf {
        self.state.join("live-moves.json")
    }

    pub(crate) fn drained(&self) -> PathBuf {
        self.state.join("drained.json")
    }

    pub(crate) fn maintenance(&self) -> PathBuf {
        self.state.join("maintenance.json")
    }

    pub(crate) fn reservations(&self) -> PathBuf {
        self.state.join("reservations.json")
    }

    pub fn history(&self) -> PathBuf {
        self.state.join("history")
    }

    pub(crate) fn attempts(&self) -> PathBuf {
        self.state.join("attempts")
    }

    /// It exists from a daemon's start until somebody asks that to stop.
    pub(crate) fn wanted_mark(&self) -> PathBuf {
        self.state.join("daemon.wanted")
    }

    pub(crate) fn library_path(&self) -> PathBuf {
        self.state.join("library-path")
    }

    pub(crate) fn logs(&self) -> PathBuf {
        self.state.join("logs")
    }

    pub fn log(&self, job: JobId) -> PathBuf {
        self.state.join(format!("logs/{job}.log"))
    }
}

/// Opens a file in a folder where its owner may have put a link or a pipe instead.
pub(crate) fn open_plain(path: &Path, options: &mut fs::OpenOptions) -> io::Result<File> {
    let file = options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it isn't a plain file")) }
}

/// Up to `limit` bytes of such a file; none if it can't be read.
pub(crate) fn read_plain(path: &Path, limit: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    _ = open_plain(path, File::options().read(true))
        .and_then(|file| io::Read::read_to_end(&mut io::Read::take(file, limit as u64), &mut bytes));
    bytes
}

/// Whatever the umask, lets a file or a folder be read by all who may enter the folder that has it.
pub(crate) fn open_up(path: &Path) {
    if path
        .parent()
        .and_then(|folder| fs::metadata(folder).ok())
        .is_some_and(|folder| folder.mode() & 0o011 != 0)
        && let Ok(file) =
            File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
    {
        _ = file.set_permissions(fs::Permissions::from_mode(if path.is_dir() { 0o755 } else { 0o644 }));
    }
}

/// Makes a folder, unless it is there, for the same readers as its parent.
pub(crate) fn create_folder(path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        created => created.inspect(|()| open_up(path)),
    }
}

/// Leaves the old contents or the new, whatever happens.
pub(crate) fn replace(path: &Path, contents: &[u8]) -> Result<()> {
    let draft = path.with_extension(format!("{:x}", crate::sys::os::random()));
    let write = |mut file: File| io::Write::write_all(&mut file, contents).and_then(|()| file.sync_all());
    let replaced = File::create_new(&draft)
        .inspect(|_| open_up(&draft))
        .and_then(write)
        .and_then(|()| fs::rename(&draft, path));
    replaced.inspect_err(|_| _ = fs::remove_file(&draft)).doing_to("write", path)
}

fn user_folder(xdg_variable: &str, under_home: &str) -> Result<PathBuf> {
    let standard = || Some(std::env::home_dir()?.join(under_home));
    let base = variable(xdg_variable)
        .filter(|path| path.is_absolute())
        .or_else(standard)
        .filter(|path| path.is_absolute());
    let base =
        base.ok_or_else(|| Error::Home("this user has no home folder; set HOME or GPUYARD_HOME".to_owned()))?;
    Ok(base.join("gpuyard"))
}

/// A step has its own, since it ends first, unless its job's batch script has one already.
fn state_in(root: &Path, Allocation { job, step, node }: &Allocation) -> PathBuf {
    let cluster = variable("SLURM_CLUSTER_NAME").unwrap_or_default();
    let folder = |step: &str| {
        root.join("hosts")
            .join(plain(&format!("{ALLOCATION_PREFIX}{}-{job}{step}-{node}", cluster.display())))
    };
    step.filter(|_| !folder("").exists()).map_or_else(|| folder(""), |step| folder(&format!("_{step}")))
}

fn plain(name: &str) -> String {
    name.chars().take(128).map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' }).collect()
}
