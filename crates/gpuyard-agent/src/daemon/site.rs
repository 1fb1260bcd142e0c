//! Where the daemon runs: its home, its config, and the system's users.

use std::collections::BTreeSet;

use gpuyard_core::engine::{Engine, Event, Settings};
use gpuyard_core::identity::Identity;
use gpuyard_core::policy::limits::{GroupCaps, Team};
use gpuyard_core::text::list;
use gpuyard_probe::host;

use crate::formats::config::{Config, Watched};
use crate::formats::home::Home;
use crate::sys::error::Result;
use crate::sys::identity::{group_id, look_up, user_id, without_groups};

pub struct Site {
    home: Home,
    config: Watched,
    boot_id: String,
    /// What is unwise about the service's folder.
    home_problem: Option<String>,
    /// Names in the config that nobody has.
    names_problem: Option<String>,
    /// Those seen on a GPU whom the system has been asked about.
    looked_up: BTreeSet<String>,
}

impl Site {
    pub fn load(home: Home, home_problem: Option<String>) -> Result<Self> {
        Ok(Self {
            config: Watched::load(&home)?,
            home,
            boot_id: host::boot_id().unwrap_or_default(),
            home_problem,
            names_problem: None,
            looked_up: BTreeSet::new(),
        })
    }

    pub fn home(&self) -> &Home {
        &self.home
    }

    pub fn config(&self) -> &Config {
        &self.config.current
    }

    pub fn boot_id(&self) -> &str {
        &self.boot_id
    }

    /// Why the config on disk is not the one in force.
    pub fn config_problem(&self) -> Option<&String> {
        self.config.problem.as_ref()
    }

    pub fn problems(&self) -> impl Iterator<Item = &String> {
        [&self.config.problem, &self.names_problem, &self.home_problem].into_iter().flatten()
    }

    /// Returns whether the file has changed.
    pub fn refresh_config(&mut self) -> bool {
        self.config.refresh()
    }

    /// The config in the engine's terms. Its names are looked up anew.
    pub fn settings(&mut self) -> Settings {
        self.looked_up.clear();
        let team = self.resolve_team();
        self.config.current.for_engine(self.home.is_service, team)
    }

    fn resolve_team(&mut self) -> Team {
        let config = &self.config.current;
        let mut team = Team { everybody: config.limits.over(&config.limits), ..Team::default() };
        if !self.home.is_service {
            return team;
        }
        let mut unknown = Vec::new();
        if let Some(name) = &config.service.admin_group {
            team.admin_group = group_id(name);
            if team.admin_group.is_none() {
                unknown.push(format!("group {name:?}"));
            }
        }
        for (name, limits) in &config.users {
            match user_id(name) {
                Some(uid) => _ = team.users.insert(uid, limits.over(&config.limits)),
                None => unknown.push(format!("user {name:?}")),
            }
        }
        for (name, limits) in &config.groups {
            match group_id(name) {
                Some(gid) => team.groups.push(GroupCaps { gid, name: name.clone(), caps: limits.caps() }),
                None => unknown.push(format!("group {name:?}")),
            }
        }
        self.names_problem = (!unknown.is_empty()).then(|| {
            format!(
                "the config names {}, unknown here; correct it, or send SIGHUP once that exists",
                list(unknown, 8)
            )
        });
        team
    }

    /// For those who are seen on a GPU, and may never have sent a request.
    pub fn introduce_outsiders<'a>(&mut self, names: impl Iterator<Item = &'a str>) -> Vec<Event> {
        let mut events = Vec::new();
        for name in names {
            if !self.looked_up.contains(name) {
                self.looked_up.insert(name.to_owned());
                events.extend(
                    user_id(name).map(|uid| Event::User { identity: look_up(uid), name: name.to_owned() }),
                );
            }
        }
        events
    }
}

/// Tells the engine of a user whom it doesn't know yet.
pub fn introduce(engine: &Engine, identity: &Identity) -> Option<Event> {
    if engine.users().knows(identity.uid) {
        return None;
    }
    Some(Event::User { identity: identity.clone(), name: host::user_name(identity.uid) })
}

/// The same for one who only has a folder here. Their groups come with their next job.
pub fn introduce_by_uid(engine: &Engine, uid: u32) -> Option<Event> {
    introduce(engine, &without_groups(uid))
}
