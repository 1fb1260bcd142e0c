//! Keeping the service's jobs from harm when their user logs out.
//!
//! They run in no login, so logind takes their user for gone, and by default deletes all that the user has in
//! `/dev/shm`. PyTorch dies of that, and the hook's rings would go too.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{fs, io};

use gpuyard_core::units::Millis;
use gpuyard_probe::logind::Logind;
use gpuyard_probe::rings;
use nix::mount::MsFlags;

use crate::formats::home::{give_folder, make_public};
use crate::sys::error::{Doing, Error, Result};

/// The Debian package has a file of this name too. One in `/etc` hides both.
const DROP_IN: &str = "/run/systemd/logind.conf.d/10-gpuyard.conf";
const SETTINGS: &str = "\
# From gpuyard's service, whose jobs use shared memory after their user has logged out.
[Login]
RemoveIPC=no
";
const RELOAD_WITHIN: Millis = Millis(5000);

/// Turns `RemoveIPC` off until the next boot, where no package has done so.
pub fn keep_shared_memory() -> Result<()> {
    let (logind, path) = (Logind::read(), Path::new(DROP_IN));
    if !logind.removes_ipc() {
        return Ok(());
    }
    if let Some(parent) = path.parent() {
        make_public(parent)?;
    }
    fs::write(path, SETTINGS)
        .and_then(|()| fs::set_permissions(path, fs::Permissions::from_mode(0o644)))
        .doing_to("write", path)?;
    if !logind.is_running() {
        return Ok(());
    }
    // Before systemd 253 the unit has no `reload`, though logind reads its config again on this signal.
    let mut reload = Command::new("systemctl");
    reload.args(["kill", "--kill-who=main", "--signal=HUP", "systemd-logind.service"]).process_group(0);
    match crate::sys::subprocess::run(reload, RELOAD_WITHIN) {
        Ok(_) => Ok(()),
        Err(failure) => Err(Error::Daemon(format!(
            "logind has not read {DROP_IN}, since systemctl {failure}; restart systemd-logind"
        ))),
    }
}

/// The rings get a file system of their own, so that a job can't fill `/run`.
fn mount_rings() -> Result<()> {
    let folder = Path::new(rings::SERVICE_FOLDER);
    make_public(folder)?;
    let device = |path: &Path| fs::metadata(path).map(|found| found.dev()).doing_to("inspect", path);
    if device(folder)? != device(&folder.join(".."))? {
        return Ok(());
    }
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    nix::mount::mount(Some("gpuyard"), folder, Some("tmpfs"), flags, Some("mode=755,size=10%"))
        .map_err(io::Error::from)
        .doing_to("mount", folder)
}

/// Makes an attempt's folder for rings, which its user and the admins can read. It is in `/dev/shm` only if the
/// service may not mount, as in a container.
pub fn make_rings_folder(token: &str, uid: u32, admins: Option<u32>) -> io::Result<()> {
    let folder = match mount_rings() {
        Ok(()) => rings::service_folder_for(token),
        Err(_) => rings::folder_for(token),
    };
    fs::create_dir(&folder)?;
    // The hook could not write to a folder that stayed root's.
    give_folder(&folder, uid, admins).inspect_err(|_| _ = fs::remove_dir(&folder))
}
