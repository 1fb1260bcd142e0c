//! What systemd's logind does at a logout, as its config files say.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::files::{entries, text};

/// A file hides one of the same name in an earlier place.
const PLACES: [&str; 4] = ["usr/lib/systemd", "usr/local/lib/systemd", "run/systemd", "etc/systemd"];
/// logind leaves the shared memory of system users alone.
const LAST_SYSTEM_UID: u32 = 999;

pub struct Logind {
    root: PathBuf,
    /// The text of all its files, in the order in which it reads them.
    config: String,
}

impl Logind {
    pub fn read() -> Self {
        Self::under(Path::new("/"))
    }

    fn under(root: &Path) -> Self {
        let (mut main, mut drop_ins) = (None, BTreeMap::new());
        for place in PLACES.map(|place| root.join(place)) {
            if place.join("logind.conf").exists() {
                main = Some(place.join("logind.conf"));
            }
            drop_ins.extend(entries(place.join("logind.conf.d")).filter(|(name, _)| name.ends_with(".conf")));
        }
        let texts: Vec<_> = main.into_iter().chain(drop_ins.into_values()).map(text).collect();
        Self { root: root.to_owned(), config: texts.join("\n") }
    }

    fn value(&self, key: &str) -> Option<&str> {
        let mut lines = self.config.lines().rev();
        lines.find_map(|line| Some(line.trim().strip_prefix(key)?.trim().strip_prefix('=')?.trim()))
    }

    fn flag(&self, key: &str) -> Option<bool> {
        let value = self.value(key)?.to_ascii_lowercase();
        Some(matches!(value.as_str(), "yes" | "y" | "true" | "t" | "on" | "1"))
    }

    /// Distributions build in different defaults, and show theirs as a comment in the file that they ship.
    fn default_flag(&self, key: &str) -> Option<bool> {
        self.flag(&format!("#{key}"))
    }

    pub fn is_running(&self) -> bool {
        self.root.join("run/systemd/seats").exists()
    }

    /// Whether a login's processes are killed when it ends.
    pub fn kills_processes_of(&self, user: &str) -> bool {
        let lists_user = |users: &str| users.split_whitespace().any(|name| name == user);
        if lists_user(self.value("KillExcludeUsers").unwrap_or("root")) {
            return false;
        }
        match self.value("KillOnlyUsers").filter(|users| !users.is_empty()) {
            Some(users) => lists_user(users),
            None => self.flag("KillUserProcesses").or(self.default_flag("KillUserProcesses")) == Some(true),
        }
    }

    /// Whether all that a user has in `/dev/shm` is deleted after their last login, though processes still use it.
    pub fn removes_ipc(&self) -> bool {
        self.flag("RemoveIPC")
            .unwrap_or_else(|| self.is_running() && self.default_flag("RemoveIPC").unwrap_or(true))
    }

    /// Whether that can happen to a process of this user's while it runs.
    pub fn removes_ipc_of(&self, pid: u32, uid: u32, user: &str) -> bool {
        // A login counts for as long as any process is left in its cgroup, even after the logout.
        let cgroups = text(self.root.join(format!("proc/{pid}/cgroup")));
        let is_in_login = cgroups.contains(&format!("/user-{uid}.slice/"));
        let lingers = self.root.join("var/lib/systemd/linger").join(user).exists();
        self.removes_ipc() && uid > LAST_SYSTEM_UID && !is_in_login && !lingers
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::tree;

    const MAIN: &str = "etc/systemd/logind.conf";
    const RUNNING: (&str, &str) = ("run/systemd/seats/seat0", "");
    const OURS: (&str, &str) = ("usr/lib/systemd/logind.conf.d/10-gpuyard.conf", "[Login]\nRemoveIPC=no");

    #[test]
    fn processes_are_killed_as_the_last_setting_says() {
        let kills = |main, drop_in| {
            let root = tree(&[(MAIN, main), ("etc/systemd/logind.conf.d/a.conf", drop_in)]);
            Logind::under(root.path()).kills_processes_of("u1")
        };
        assert!(!kills("#KillUserProcesses=no", ""));
        assert!(kills("#KillUserProcesses=yes", ""));
        assert!(kills("KillUserProcesses=no", "KillUserProcesses = Yes"));
        assert!(!kills("KillUserProcesses=yes", "KillExcludeUsers=root u1"));
        assert!(!kills("KillUserProcesses=yes", "KillOnlyUsers=u2"));
    }

    #[test]
    fn shared_memory_is_removed_unless_the_file_that_counts_says_otherwise() {
        let removes = |files: &[_]| Logind::under(tree(files).path()).removes_ipc();
        assert!(removes(&[RUNNING]));
        assert!(!removes(&[(MAIN, "#RemoveIPC=yes")]));
        assert!(!removes(&[RUNNING, ("usr/lib/systemd/logind.conf", "#RemoveIPC=no")]));
        assert!(!removes(&[RUNNING, (MAIN, "RemoveIPC=yes"), OURS]));
        assert!(removes(&[RUNNING, OURS, ("run/systemd/logind.conf.d/20-site.conf", "RemoveIPC=yes")]));
        assert!(!removes(&[RUNNING, OURS, ("etc/systemd/logind.conf.d/20-site.off", "RemoveIPC=yes")]));
        assert!(removes(&[RUNNING, OURS, ("etc/systemd/logind.conf.d/10-gpuyard.conf", "")]));
    }

    #[test]
    fn a_process_is_safe_in_its_own_users_login_or_if_they_linger() {
        let root = tree(&[
            RUNNING,
            ("proc/1/cgroup", "0::/user.slice/user-1000.slice/session-3.scope\n"),
            ("proc/2/cgroup", "0::/system.slice/jupyterhub.service\n"),
            ("var/lib/systemd/linger/u2", ""),
        ]);
        let logind = Logind::under(root.path());
        assert!(!logind.removes_ipc_of(1, 1000, "u0"));
        assert!(logind.removes_ipc_of(1, 1001, "u1"));
        assert!(logind.removes_ipc_of(2, 1000, "u0"));
        assert!(!logind.removes_ipc_of(2, 1002, "u2"));
        assert!(!logind.removes_ipc_of(2, 33, "www-data"));
    }
}
