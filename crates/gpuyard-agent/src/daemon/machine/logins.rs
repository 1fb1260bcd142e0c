//! `service.jobs_only`: keeping logins from computing on the GPUs. It lasts only while the service runs.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use crate::sys::fence::Fence;

/// systemd puts every login below this. The second is where it has version 2 beside version 1.
const LOGINS: [&str; 2] = ["/sys/fs/cgroup/user.slice", "/sys/fs/cgroup/unified/user.slice"];

#[derive(Default)]
pub struct LoginFence {
    held: Option<(Fence, OwnedFd)>,
    problem: Option<String>,
}

impl LoginFence {
    pub fn problem(&self) -> Option<&str> {
        self.problem.as_deref()
    }

    /// At each tick, since the device files come with their driver, and can then get other numbers.
    pub fn follow(&mut self, is_wanted: bool) {
        if !is_wanted {
            *self = Self::default();
            return;
        }
        let problem = self
            .raise()
            .err()
            .map(|cause| format!("logins are not kept off the GPUs (service.jobs_only), since {cause}"));
        if let Some(new) = problem.as_ref().filter(|_| problem != self.problem) {
            tracing::warn!("{new}");
        }
        self.problem = problem;
    }

    fn raise(&mut self) -> Result<(), String> {
        let fence = Fence::around_computing()
            .ok_or("there is no /dev/nvidia-uvm; have `nvidia-modprobe -u -c0` run at boot")?;
        if self.held.as_ref().is_some_and(|(held, _)| *held == fence) {
            return Ok(());
        }
        let folder = logins()?;
        let link = fence.hold(&folder).map_err(|error| {
            format!("{} takes no filter, which needs Linux 5.7: {error}", folder.display())
        })?;
        self.held = Some((fence, link));
        Ok(())
    }
}

fn logins() -> Result<PathBuf, String> {
    let own = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    if own.lines().any(|line| line.starts_with("0::/user.slice/")) {
        return Err(
            "the service itself runs in a login, so its jobs would be kept off too; start it with systemctl"
                .to_owned(),
        );
    }
    let found = LOGINS.iter().map(Path::new).find(|folder| folder.exists());
    found
        .map(Path::to_owned)
        .ok_or_else(|| "there is no user.slice in version 2 cgroups, which systemd makes".to_owned())
}
