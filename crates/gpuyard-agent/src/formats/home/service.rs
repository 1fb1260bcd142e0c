//! The system service's home. All of it is root's, but for three folders of each user's, which root enters only as that user.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::{Home, open_up, variable};
use crate::sys::error::{Doing, Error, Result};

const ROOT: &str = "/var/lib/gpuyard";
const CONFIG: &str = "/etc/gpuyard/config.toml";
/// A service that was alive this recently is being restarted, and its users wait for it.
const AWAITED_FOR: Duration = Duration::from_secs(120);
const OTHERS_WRITE: u32 = 0o022;
const STICKY: u32 = 0o1000;

fn set_mode(path: &Path, mode: u32) -> Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode)).doing_to("set the permissions of", path)
}

/// Makes a folder of root's that all may enter.
pub(crate) fn make_public(folder: &Path) -> Result<()> {
    if !folder.exists() {
        if let Some(parent) = folder.parent() {
            make_public(parent)?;
        }
        fs::create_dir(folder).doing_to("create", folder)?;
        set_mode(folder, 0o755)?;
    }
    Ok(())
}

fn is_roots_alone(found: &fs::Metadata) -> bool {
    found.uid() == 0 && (found.mode() & OTHERS_WRITE == 0 || (found.is_dir() && found.mode() & STICKY != 0))
}

impl Home {
    /// The service's, whether or not there is one.
    pub fn service() -> Result<Self> {
        Ok(match variable("GPUYARD_HOME") {
            Some(folder) => {
                Self::service_in(std::path::absolute(&folder).doing_to("find GPUYARD_HOME", &folder)?)
            }
            None => Self { config: CONFIG.into(), is_private: false, ..Self::service_in(ROOT.into()) },
        })
    }

    pub(crate) fn service_in(root: PathBuf) -> Self {
        Self {
            config: root.join("config.toml"),
            state: root.join("system"),
            root,
            is_private: true,
            is_service: true,
        }
    }

    fn heartbeat_file(&self) -> PathBuf {
        self.state.join("alive")
    }

    /// When the service was last alive; `None` if root has never run one here, or the user wants their own daemon.
    pub(crate) fn last_alive(&self) -> Option<SystemTime> {
        let of_root = |path: &Path| fs::symlink_metadata(path).ok().filter(|found| found.uid() == 0);
        of_root(&self.state).filter(|_| variable("GPUYARD_OWN").is_none_or(|own| own == Path::new("0")))?;
        of_root(&self.heartbeat_file())?.modified().ok()
    }

    pub(super) fn running_service() -> Option<Self> {
        let home = Self::service().ok()?;
        let is_recent = home.last_alive()?.elapsed().is_ok_and(|age| age < AWAITED_FOR);
        (is_recent || home.is_private || home.with_socket(|path| UnixStream::connect(path)).is_ok())
            .then_some(home)
    }

    pub(crate) fn heartbeat(&self) {
        let file = File::options().write(true).create(true).truncate(false).open(self.heartbeat_file());
        _ = file
            .inspect(|_| open_up(&self.heartbeat_file()))
            .and_then(|file| file.set_modified(SystemTime::now()));
    }

    /// Returns what is unwise about its place, if anything.
    pub(crate) fn create_service(&self) -> Result<Option<String>> {
        if !rustix::process::geteuid().is_root() {
            return Err(Error::Home(
                "only root can run the system service; leave out --system for a daemon of your own"
                    .to_owned(),
            ));
        }
        for folder in [&self.root, &self.state] {
            make_public(folder)?;
            let found =
                if *folder == self.root { fs::metadata(folder) } else { fs::symlink_metadata(folder) };
            let found = found.doing_to("inspect", folder)?;
            if found.uid() != 0 || !found.is_dir() {
                return Err(Error::Home(format!(
                    "{} isn't a folder of root's, so its owner could act as the service; choose another",
                    folder.display()
                )));
            }
            if !is_roots_alone(&found) {
                set_mode(folder, found.mode() & !OTHERS_WRITE)?;
            }
        }
        make_public(&self.history())?;
        make_public(&self.state.join("users"))?;
        _ = fs::create_dir(self.attempts());
        let real = self.root.canonicalize().doing_to("find", &self.root)?;
        Ok(real.ancestors().find_map(|folder| match fs::metadata(folder).ok()? {
            found if !is_roots_alone(&found) => Some(format!(
                "others than root can change {}, and so could replace the service's folder",
                folder.display()
            )),
            found if found.mode() & 0o001 == 0 => {
                Some(format!("users can't enter {}, and so can't reach the service", folder.display()))
            }
            _ => None,
        }))
    }

    /// Whoever could write the config would be an admin.
    pub(crate) fn check_config_owner(path: &Path) -> Result<()> {
        if [fs::symlink_metadata(path).ok().filter(|link| link.uid() != 0), fs::metadata(path).ok()]
            .iter()
            .flatten()
            .all(is_roots_alone)
        {
            return Ok(());
        }
        let problem = "others than root can change it; `chown root` and `chmod go-w` it".to_owned();
        Err(Error::Config { place: path.display().to_string(), problem })
    }

    /// Where a user's attempts and logs are. Outside the service that is this home itself.
    pub fn of_user(&self, uid: Option<u32>) -> Self {
        let own = uid.filter(|_| self.is_service).map(|uid| self.state.join(format!("users/{uid}")));
        Self { state: own.unwrap_or_else(|| self.state.clone()), ..self.clone() }
    }

    /// The same for whoever runs this process.
    pub fn of_this_user(&self) -> Self {
        self.of_user(Some(rustix::process::geteuid().as_raw()))
    }

    pub(crate) fn users(&self) -> Vec<u32> {
        let entries = fs::read_dir(self.state.join("users")).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }

    /// Makes a user's folders, or brings them into line with the config.
    pub(crate) fn create_user_dirs(&self, uid: u32, admins: Option<u32>) -> Result<()> {
        let own = self.of_user(Some(uid));
        make_public(&own.state)?;
        for folder in [own.attempts(), own.logs(), own.guard()] {
            _ = fs::create_dir(&folder);
            give_folder(&folder, uid, admins).doing_to("create", &folder)?;
        }
        Ok(())
    }
}

/// Leaves a folder for only its user, root and the admins to read.
pub(crate) fn give_folder(folder: &Path, uid: u32, admins: Option<u32>) -> std::io::Result<()> {
    let flags = rustix::fs::OFlags::DIRECTORY | rustix::fs::OFlags::NOFOLLOW | rustix::fs::OFlags::CLOEXEC;
    let folder = File::from(rustix::fs::open(folder, flags, rustix::fs::Mode::empty())?);
    std::os::unix::fs::fchown(&folder, Some(uid), Some(admins.unwrap_or(0)))?;
    folder.set_permissions(Permissions::from_mode(0o750))
}
