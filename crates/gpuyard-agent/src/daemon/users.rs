//! The service's users: what the config allows each, and what each has now.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gpuyard_core::identity::Identity;
use gpuyard_core::scheduler::Quota;
use gpuyard_core::units::Bytes;
use gpuyard_probe::host;

use super::{Daemon, log};
use crate::formats::config::{Allowed, Config, GroupLimits, Limits};
use crate::job::Job;
use crate::sys::identity::{group_id, user_id};

/// The daemon works for one user this long at a stretch, and beyond that for half of the time.
const STRETCH: Duration = Duration::from_millis(250);

pub struct User {
    pub name: String,
    /// As of their latest job, or else from the system's list of users.
    pub identity: Option<Identity>,
    /// Their jobs that have not ended.
    pub jobs: usize,
    /// What all their jobs take of the database, once that has been looked up.
    pub stored: Option<Bytes>,
    /// Why their jobs can't be started, and until when none is tried.
    pub postponed: Option<(String, Instant)>,
    /// When the time that the daemon has spent on them will have been earned.
    busy_until: Instant,
}

#[derive(Default)]
pub struct Users {
    pub known: BTreeMap<u32, User>,
    pub admins: Option<u32>,
    all: Limits,
    named: BTreeMap<u32, Limits>,
    groups: Vec<(u32, String, GroupLimits)>,
    /// Names in the config that nobody has.
    pub problem: Option<String>,
}

impl Users {
    pub fn configure(&mut self, config: &Config) {
        let mut unknown = Vec::new();
        let mut look_up = |kind: &str, name: &str, find: fn(&str) -> Option<u32>| {
            find(name).or_else(|| {
                unknown.push(format!("{kind} {name:?}"));
                None
            })
        };
        self.admins = config.service.admin_group.as_ref().and_then(|name| look_up("group", name, group_id));
        self.all = config.limits.clone();
        self.named = config
            .users
            .iter()
            .filter_map(|(name, limits)| Some((look_up("user", name, user_id)?, limits.clone())))
            .collect();
        let groups = config.groups.iter();
        self.groups = groups
            .filter_map(|(name, limits)| {
                Some((look_up("group", name, group_id)?, format!("group {name}"), limits.clone()))
            })
            .collect();
        self.problem = (!unknown.is_empty()).then(|| {
            format!(
                "the config names {}, unknown here; correct it, or send SIGHUP once that exists",
                gpuyard_core::text::list(unknown, 8)
            )
        });
    }

    pub fn meet(&mut self, uid: u32) -> &mut User {
        self.known.entry(uid).or_insert_with(|| User {
            name: host::user_name(uid),
            identity: None,
            jobs: 0,
            stored: None,
            postponed: None,
            busy_until: Instant::now(),
        })
    }

    /// For somebody who is seen on a GPU, and may never have sent a request.
    pub fn identify(&mut self, name: &str) -> Option<Identity> {
        let known = self.known.iter().find(|(_, user)| user.name == name).map(|(uid, _)| *uid);
        let uid = known.or_else(|| user_id(name))?;
        Some(self.meet(uid).identity.get_or_insert_with(|| crate::sys::identity::look_up(uid)).clone())
    }

    pub fn name(&self, uid: u32) -> String {
        self.known.get(&uid).map_or_else(|| host::user_name(uid), |user| user.name.clone())
    }

    pub fn is_admin(&self, who: &Identity) -> bool {
        who.uid == 0 || self.admins.is_some_and(|gid| who.is_in(gid))
    }

    pub fn allowed(&self, uid: u32) -> Allowed {
        self.named.get(&uid).unwrap_or(&self.all).over(&self.all)
    }

    pub fn quotas(&self, who: &Identity) -> Vec<Quota> {
        let shared = self
            .groups
            .iter()
            .filter(|(gid, ..)| who.is_in(*gid))
            .flat_map(|(_, holder, limits)| limits.quotas(holder));
        self.allowed(who.uid).at_once.quotas(&self.name(who.uid)).into_iter().chain(shared).collect()
    }

    /// `since` is a reading of [`work_clock`].
    pub fn bill(&mut self, who: Option<&Identity>, since: Duration) {
        if let Some(who) = who {
            let user = self.meet(who.uid);
            user.busy_until = user.busy_until.max(Instant::now()) + work_clock().saturating_sub(since) * 2;
        }
    }

    /// When a user who has had too much of the daemon's time is served again.
    pub fn rests_until(&self, who: Option<&Identity>) -> Option<Instant> {
        self.known.get(&who?.uid)?.busy_until.checked_sub(STRETCH * 2).filter(|until| *until > Instant::now())
    }
}

/// This thread's CPU time.
pub fn work_clock() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

impl Daemon {
    pub(super) fn user_of(&self, job: &Job) -> String {
        job.uid().map_or_else(|| self.user.clone(), |uid| self.users.name(uid))
    }

    pub(super) fn configure_users(&mut self) {
        if !self.home.is_service {
            return;
        }
        self.users.configure(&self.config.current);
        for uid in self.home.users() {
            self.users.meet(uid);
            crate::helpers::hook::set_up_user(&self.home, uid, self.users.admins)
                .err()
                .into_iter()
                .for_each(log);
        }
        self.recall_usage();
    }

    /// For a job that is new to this daemon.
    pub(super) fn count_in(&mut self, job: &Job) {
        let Some(owner) = &job.owner else { return };
        let user = self.users.meet(owner.uid);
        user.jobs += 1;
        if user.jobs == 1 || user.identity.as_ref() != Some(owner) {
            user.identity = Some(owner.clone());
            self.share_out();
        }
    }
}
