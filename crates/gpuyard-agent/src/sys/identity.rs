//! Looking users up, and the two ways in which the system service becomes one.

use std::ffi::CString;
use std::io;

use gpuyard_api::invocation::Limit;
use gpuyard_core::identity::Identity;
use gpuyard_core::process::JobCgroup;
use nix::unistd::{self, Gid, Uid};
use serde::{Deserialize, Serialize};

use crate::sys::os;

/// Holds a [`Handover`], in an environment that has nothing of the user's.
pub const HANDOVER: &str = "GPUYARD_HANDOVER";
/// A user's own limit on these could keep a shim from recording the job's end, so only the job gets it.
const NEEDED_BY_HELPERS: [u32; 6] = [
    libc::RLIMIT_CPU as _,
    libc::RLIMIT_FSIZE as _,
    libc::RLIMIT_DATA as _,
    libc::RLIMIT_STACK as _,
    libc::RLIMIT_NOFILE as _,
    libc::RLIMIT_AS as _,
];
/// Linux's own stand-in for a group that has no name.
const NO_GROUP: u32 = 65534;

/// With the groups that the system gives the user at a login.
pub fn look_up(uid: u32) -> Identity {
    let Ok(Some(user)) = unistd::User::from_uid(Uid::from_raw(uid)) else {
        return without_groups(uid);
    };
    let groups = CString::new(user.name).ok().and_then(|name| unistd::getgrouplist(&name, user.gid).ok());
    Identity { uid, gid: user.gid.as_raw(), groups: groups.into_iter().flatten().map(Gid::as_raw).collect() }
}

/// What a helper does before it reads anything of the user's. It is done after `exec`, since a user could stop a
/// child that was theirs before it, and the daemon would wait for that child for ever.
#[derive(Serialize, Deserialize)]
pub struct Handover {
    pub identity: Identity,
    pub cgroup: Option<JobCgroup>,
    pub limits: Vec<Limit>,
}

impl Handover {
    pub fn to(identity: &Identity) -> Self {
        Self { identity: identity.clone(), cgroup: None, limits: Vec::new() }
    }

    pub fn apply_to(&self, helper: &mut std::process::Command) {
        helper.env_clear().env(HANDOVER, serde_json::to_string(self).unwrap_or_default()).current_dir("/");
    }

    /// Does nothing in a helper that was given none.
    pub fn carry_out_if_given() -> io::Result<()> {
        let Some(text) = std::env::var_os(HANDOVER) else { return Ok(()) };
        serde_json::from_slice::<Self>(text.as_encoded_bytes())?.carry_out()
    }

    pub fn carry_out(self) -> io::Result<()> {
        let Self { identity, cgroup, limits } = self;
        // Away from the admin's terminal and keys.
        rustix::process::setsid()?;
        os::join_new_keyring();
        if let Some(cgroup) = &cgroup {
            crate::sys::cgroup::admit(cgroup, 0)?;
        }
        for (resource, _, hard) in limits {
            let own = os::limit(resource).filter(|_| NEEDED_BY_HELPERS.contains(&resource));
            os::set_limit(
                own.map_or((resource, hard, hard), |(_, soft, ours)| (resource, soft, hard.max(ours))),
            );
        }
        let (uid, gid) = (Uid::from_raw(identity.uid), Gid::from_raw(identity.gid));
        unistd::setgroups(&identity.groups.into_iter().map(Gid::from_raw).collect::<Vec<_>>())?;
        unistd::setresgid(gid, gid, gid)?;
        unistd::setresuid(uid, uid, uid)?;
        // Otherwise its files in /proc stay root's, and neither it nor its job could read them.
        Ok(rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::Dumpable)?)
    }
}

/// While this lives, the thread reaches files with a user's rights instead of root's.
pub struct FsUidGuard(Option<(Uid, Gid)>);

impl FsUidGuard {
    /// It changes nothing for `None`, or in a process that isn't root's.
    pub fn of(uid: Option<u32>) -> Self {
        let assume = |uid| (unistd::setfsuid(Uid::from_raw(uid)), unistd::setfsgid(Gid::from_raw(NO_GROUP)));
        Self(uid.filter(|_| unistd::geteuid().is_root()).map(assume))
    }
}

impl Drop for FsUidGuard {
    fn drop(&mut self) {
        if let Some((uid, gid)) = self.0 {
            unistd::setfsuid(uid);
            unistd::setfsgid(gid);
        }
    }
}

/// A group's name or number.
pub fn group_id(name: &str) -> Option<u32> {
    unistd::Group::from_name(name).ok().flatten().map(|group| group.gid.as_raw()).or(name.parse().ok())
}

/// Its number, if it has no name.
pub fn group_name(gid: u32) -> String {
    unistd::Group::from_gid(Gid::from_raw(gid))
        .ok()
        .flatten()
        .map_or_else(|| gid.to_string(), |group| group.name)
}

pub fn user_id(name: &str) -> Option<u32> {
    unistd::User::from_name(name).ok().flatten().map(|user| user.uid.as_raw()).or(name.parse().ok())
}

pub fn without_groups(uid: u32) -> Identity {
    Identity { uid, gid: NO_GROUP, groups: Vec::new() }
}
