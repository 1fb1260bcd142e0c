//! What every part of the daemon may read.

use std::rc::Rc;

use gpuyard_core::engine::{Annotation, Engine, Event};
use gpuyard_core::group::GroupName;
use gpuyard_core::identity::Identity;
use gpuyard_core::job::{Job, JobId};
use gpuyard_core::policy::limits::Team;
use gpuyard_core::rejection::{ErrorCode, Rejection};

use super::database::Database;
use super::poller::Poller;
use super::site::Site;
use crate::formats::config::Config;
use crate::formats::home::Home;
use crate::formats::store::Store;
use crate::sys::identity::user_id;

#[derive(Clone, Copy)]
pub struct Shared<'a> {
    pub engine: &'a Engine,
    pub site: &'a Site,
    pub database: &'a Database,
    pub poller: &'a Poller,
}

impl<'a> Shared<'a> {
    pub fn home(self) -> &'a Home {
        self.site.home()
    }

    pub fn config(self) -> &'a Config {
        self.site.config()
    }

    pub fn store(self) -> &'a Store {
        self.database.store()
    }

    pub fn team(self) -> &'a Team {
        &self.engine.settings().team
    }

    /// A job, live or finished.
    pub fn find(self, id: JobId) -> Result<Rc<Job>, Rejection> {
        if let Some(job) = self.engine.jobs().get(id) {
            return Ok(job.clone());
        }
        let unknown = || {
            Rejection::new(
                ErrorCode::NotFound,
                format!("there is no job {id}; `gpuyard ps --all` lists the jobs"),
            )
        };
        self.store().job(id)?.map(Rc::new).ok_or_else(unknown)
    }

    /// The caller's group of this name, or for an admin also `USER/NAME`.
    pub fn find_group(self, caller: Option<&Identity>, name: &str) -> Result<GroupName, Rejection> {
        let own = (caller.map_or(0, |caller| caller.uid), name.to_owned());
        let others =
            name.split_once('/').filter(|_| caller.is_some_and(|caller| self.team().is_admin(caller)));
        let others = others.and_then(|(user, name)| Some((user_id(user)?, name.to_owned())));
        for group in [own].into_iter().chain(others) {
            if self.store().group(&group)?.is_some() {
                return Ok(group);
            }
        }
        let whose = if caller.is_some() { " of yours (an admin names another's as USER/NAME)" } else { "" };
        let message = format!("there is no group {name:?}{whose}; `gpuyard ps --all` lists the jobs");
        Err(Rejection::new(ErrorCode::NotFound, message))
    }

    /// What all may know a job by. Outside the service, a name that was made from its command will do.
    pub fn public_name(self, job: &Job) -> Option<String> {
        match job.public_name() {
            None if job.owner.is_none() => Some(self.database.command(job.id).ok()?.default_name()),
            name => name.cloned(),
        }
    }

    /// `None` for a job that has been forgotten.
    pub fn annotate(self, id: JobId, annotation: Annotation) -> Option<Event> {
        Some(Event::Annotate(self.find(id).ok()?, annotation))
    }
}
