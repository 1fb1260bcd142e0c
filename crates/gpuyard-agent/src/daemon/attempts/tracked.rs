//! One attempt, and where its processes are.

use std::cell::{OnceCell, Ref, RefCell};
use std::fs::File;

use gpuyard_api::metrics::Whereabouts;
use gpuyard_api::order::Order;
use gpuyard_core::engine::Processes;
use gpuyard_core::identity::Identity;
use gpuyard_core::job::{Job, MoveMethod, Origin};
use gpuyard_core::process::{JobCgroup, ProcessId};
use gpuyard_probe::process::ProcessIdExt;
use gpuyard_probe::{inspect, tasks};

use super::orphans::Orphans;
use crate::formats::attempt::{Files, WhereaboutsExt};
use crate::formats::home::Home;
use crate::sys::cgroup;
use crate::sys::identity::group_id;
use crate::sys::role::INDEPENDENT;

pub struct Tracked {
    pub files: Files,
    pub link: Link,
    /// The cgroup that the service made for it.
    pub confinement: Option<JobCgroup>,
    /// Its job's, once that has been looked up.
    pub name: OnceCell<Option<String>>,
    /// It is read from the record until that has all of it.
    whereabouts: RefCell<Whereabouts>,
    /// `Some` once it has no shim.
    orphans: Option<Orphans>,
    /// Under the service.
    owner: Option<Owner>,
    /// How many samples it has been in.
    samples: u32,
}

pub enum Link {
    Prepared(Box<Order>),
    /// For its `run` to start.
    Offered(Box<Order>),
    Pipe(File),
    Unconnected,
}

#[derive(Clone, Copy)]
struct Owner {
    uid: u32,
    /// They can have a container's processes run as other users.
    runs_as_others: bool,
}

impl Owner {
    fn of(identity: &Identity) -> Self {
        let runs_as_others = identity.uid == 0 || group_id("docker").is_some_and(|gid| identity.is_in(gid));
        Self { uid: identity.uid, runs_as_others }
    }
}

impl Tracked {
    pub fn new(home: &Home, job: &Job, token: &str, confinement: Option<JobCgroup>) -> Self {
        let tracked = Self {
            files: Files::in_home(home, token, job.uid()),
            link: Link::Unconnected,
            confinement,
            name: OnceCell::new(),
            whereabouts: RefCell::default(),
            orphans: job.adopted().map(Orphans::adopted),
            owner: job.owner.as_ref().map(Owner::of),
            samples: 0,
        };
        if let Some(process) = job.adopted() {
            let whereabouts =
                Whereabouts { guests: vec![process], is_complete: true, ..Whereabouts::default() };
            tracked.whereabouts.replace(tracked.verified(whereabouts));
        }
        tracked
    }

    /// Under the service, leaves out whatever the user has written of processes that aren't theirs.
    fn verified(&self, mut found: Whereabouts) -> Whereabouts {
        if let Some(Owner { uid, runs_as_others }) = self.owner {
            let is_theirs = |process: &ProcessId| inspect::owner(process.pid) == Some(uid);
            found.shim.take_if(|shim| !is_theirs(shim));
            found.guests.retain(|guest| runs_as_others || is_theirs(guest));
            found.cgroup.clone_from(&self.confinement);
            found.is_confined = self.confinement.is_some();
        }
        found
    }

    pub fn locate(&self) -> Ref<'_, Whereabouts> {
        let may_have_news = !self.whereabouts.borrow().is_complete && !matches!(self.link, Link::Prepared(_));
        // While a caller still holds the last answer, that one stands.
        if may_have_news && let Ok(mut whereabouts) = self.whereabouts.try_borrow_mut() {
            *whereabouts = self.verified(self.files.whereabouts());
        }
        self.whereabouts.borrow()
    }

    /// Returns whether they have changed.
    pub fn refresh_guests(&self) -> bool {
        let Some(guests) = self.files.guests() else { return false };
        let guests = self.verified(Whereabouts { guests, ..Whereabouts::default() }).guests;
        let mut whereabouts = self.whereabouts.borrow_mut();
        let has_changed = whereabouts.guests != guests;
        whereabouts.guests = guests;
        has_changed
    }

    pub fn processes(&self, job: &Job) -> Processes {
        let whereabouts = self.locate();
        let client_is_stopped = match job.origin {
            Origin::Foreground { client, .. } if job.options.means != MoveMethod::Never => {
                client.is_visible() && inspect::is_stopped(client.pid)
            }
            _ => false,
        };
        Processes {
            roots: self.orphans.as_ref().map(Orphans::pids).or_else(|| whereabouts.roots()),
            shim: whereabouts.shim,
            has_started: whereabouts.is_complete,
            client_is_stopped,
            image_is_gone: job.image().is_some_and(|image| !image.process.is_alive()),
        }
    }

    pub fn is_orphaned(&self) -> bool {
        self.orphans.is_some()
    }

    /// From the first call on, the attempt counts as having no shim.
    pub fn orphans(&mut self) -> &mut Orphans {
        self.link = Link::Unconnected;
        self.orphans.get_or_insert_default()
    }

    /// Puts an adopted process and its family in the service's cgroup. That waits for the commit, since a cgroup that is
    /// taken back is emptied by force.
    pub fn confine_adopted(&self, job: &Job) {
        let (Some(process), Some(confinement)) =
            (job.adopted().filter(ProcessId::is_alive), &self.confinement)
        else {
            return;
        };
        for pid in [process.pid].into_iter().chain(tasks::descendants(process.pid, &INDEPENDENT)) {
            if inspect::owner(pid) == job.uid() {
                _ = cgroup::admit(confinement, pid);
            }
        }
    }

    /// At each sample. A warning comes early if at all, so the record is read ever less often.
    pub fn read_warning(&mut self) -> Option<String> {
        self.samples = self.samples.wrapping_add(1);
        let is_due = self.samples.is_power_of_two() || self.samples.is_multiple_of(32);
        if is_due { self.files.warning() } else { None }
    }
}
