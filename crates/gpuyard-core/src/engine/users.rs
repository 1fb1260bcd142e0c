//! The service's users, and what each has now.

use std::collections::BTreeMap;

use crate::identity::Identity;
use crate::job::Job;
use crate::time::{Moment, Now};

#[derive(Debug)]
pub struct Users {
    /// The daemon's own, whose jobs have no owner.
    own_name: String,
    known: BTreeMap<u32, User>,
}

#[derive(Debug)]
pub(super) struct User {
    pub name: String,
    /// As of their latest job, or else from the system's list of users.
    pub identity: Identity,
    /// Their jobs that have not ended.
    pub jobs: usize,
    /// Why their jobs can't be started, and until when none is tried.
    postponed: Option<(String, Moment)>,
}

impl Users {
    pub(super) fn new(own_name: String) -> Self {
        Self { own_name, known: BTreeMap::new() }
    }

    pub(super) fn introduce(&mut self, identity: Identity, name: String) {
        match self.known.get_mut(&identity.uid) {
            // Their jobs' groups are those that count.
            Some(user) if user.jobs > 0 => {}
            Some(user) => user.identity = identity,
            None => _ = self.known.insert(identity.uid, User { name, identity, jobs: 0, postponed: None }),
        }
    }

    pub fn knows(&self, uid: u32) -> bool {
        self.known.contains_key(&uid)
    }

    pub fn identities(&self) -> impl Iterator<Item = &Identity> {
        self.known.values().map(|user| &user.identity)
    }

    pub fn uid_of(&self, name: &str) -> Option<u32> {
        self.known.iter().find(|(_, user)| user.name == name).map(|(uid, _)| *uid)
    }

    pub fn name(&self, uid: u32) -> String {
        self.known.get(&uid).map_or_else(|| uid.to_string(), |user| user.name.clone())
    }

    pub fn owner_name(&self, job: &Job) -> String {
        job.uid().map_or_else(|| self.own_name.clone(), |uid| self.name(uid))
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &User> {
        self.known.values()
    }

    pub fn job_count(&self, uid: u32) -> usize {
        self.known.get(&uid).map_or(0, |user| user.jobs)
    }

    /// Returns whether the scheduler has to be told of the user anew.
    pub(super) fn count_in(&mut self, owner: &Identity) -> bool {
        if !self.knows(owner.uid) {
            self.introduce(owner.clone(), owner.uid.to_string());
        }
        let Some(user) = self.known.get_mut(&owner.uid) else { return false };
        user.jobs += 1;
        let has_new_groups = user.identity != *owner;
        if has_new_groups {
            user.identity = owner.clone();
        }
        user.jobs == 1 || has_new_groups
    }

    pub(super) fn count_out(&mut self, uid: u32) {
        self.known.entry(uid).and_modify(|user| user.jobs = user.jobs.saturating_sub(1));
    }

    pub(super) fn postpone(&mut self, uid: u32, cause: String, until: Moment) {
        self.known.entry(uid).and_modify(|user| user.postponed = Some((cause, until)));
    }

    pub(super) fn postponement(&self, job: &Job) -> Option<&str> {
        let (cause, _) = self.known.get(&job.uid()?)?.postponed.as_ref()?;
        Some(cause)
    }

    /// Returns the users whose jobs may be tried again.
    pub(super) fn end_postponements(&mut self, now: Now) -> Vec<u32> {
        let mut due = Vec::new();
        for (uid, user) in &mut self.known {
            if user.postponed.take_if(|(_, until)| now.has_reached(*until)).is_some() {
                due.push(*uid);
            }
        }
        due
    }
}
