//! What the system service allows each user.

use std::collections::BTreeMap;

use crate::identity::Identity;
use crate::scheduler::{Limit, Quota};
use crate::units::{Bytes, MilliCpus, Millis};

/// What a user, or the members of a Unix group together, may have at once.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Caps {
    pub milli_gpus: Option<u64>,
    pub cpus: Option<MilliCpus>,
    pub ram: Option<Bytes>,
    pub running: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct UserLimits {
    pub weight: f64,
    pub at_once: Caps,
    /// Queued and running together.
    pub jobs: usize,
    pub connections: usize,
    pub priority: i32,
    pub default_time: Option<Millis>,
    pub time: Option<Millis>,
    pub grace: Millis,
    pub logs: Bytes,
}

impl Default for UserLimits {
    fn default() -> Self {
        Self {
            weight: 1.0,
            at_once: Caps { running: Some(256), ..Caps::default() },
            jobs: 20_000,
            connections: 256,
            priority: 0,
            default_time: None,
            time: None,
            grace: Millis::seconds(600),
            logs: Bytes::gib(20),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct GroupCaps {
    pub gid: u32,
    pub name: String,
    pub caps: Caps,
}

/// The config's limits, with its names resolved.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Team {
    pub admin_group: Option<u32>,
    pub everybody: UserLimits,
    pub users: BTreeMap<u32, UserLimits>,
    pub groups: Vec<GroupCaps>,
}

impl Caps {
    fn quotas(&self, holder: &str) -> Vec<Quota> {
        let limits = [
            self.milli_gpus.map(Limit::MilliGpus),
            self.cpus.map(Limit::Cpus),
            self.ram.map(Limit::Ram),
            self.running.map(|jobs| Limit::Jobs(jobs as u64)),
        ];
        limits.into_iter().flatten().map(|limit| Quota { holder: holder.to_owned(), limit }).collect()
    }
}

impl Team {
    pub fn is_admin(&self, who: &Identity) -> bool {
        who.uid == 0 || self.admin_group.is_some_and(|gid| who.is_in(gid))
    }

    pub fn limits(&self, uid: u32) -> &UserLimits {
        self.users.get(&uid).unwrap_or(&self.everybody)
    }

    /// For reports: the first of the config's groups that has the user, or else their primary group.
    pub fn group_of(&self, who: &Identity) -> u32 {
        self.groups.iter().map(|group| group.gid).find(|gid| who.is_in(*gid)).unwrap_or(who.gid)
    }

    /// The user's own, and those of their groups.
    pub fn quotas(&self, who: &Identity, name: &str) -> Vec<Quota> {
        let mut quotas = self.limits(who.uid).at_once.quotas(name);
        for group in self.groups.iter().filter(|group| who.is_in(group.gid)) {
            quotas.extend(group.caps.quotas(&format!("group {}", group.name)));
        }
        quotas
    }
}
