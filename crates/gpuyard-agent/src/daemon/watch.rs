//! Keeping watch on attempts, until each has ended.

use std::fs::File;
use std::time::{Duration, Instant};

use gpuyard_api::metrics::Whereabouts;
use gpuyard_api::order::Order;
use gpuyard_core::identity::Identity;
use gpuyard_core::job::JobId;
use gpuyard_core::ledger::{Owner, Tenant};
use gpuyard_core::metrics::usage::Consumer;
use gpuyard_core::process::{JobCgroup, ProcessId};
use gpuyard_core::scheduler::Grant;
use gpuyard_core::units::Millis;
use gpuyard_probe::cgroup::JobCgroupExt;
use gpuyard_probe::inspect;

use super::bookings::Involvement;
use super::notifications::Vigil;
use super::orphans::Orphans;
use super::poller::Source;
use super::reclaim::HostWork;
use super::warden::Ward;
use super::{Daemon, log};
use crate::formats::attempt::{Control, Files, Status, WhereaboutsExt};
use crate::formats::claims::Published;
use crate::formats::home::Home;
use crate::job::Job;
use crate::sys::identity::group_id;

/// A shim exits just after it has recorded the end. Whatever is in its cgroup after this long is killed.
const EXIT_WITHIN: Duration = Duration::from_secs(1);

pub struct Watch {
    pub files: Files,
    pub claim: Option<Published>,
    pub has_gpus: bool,
    pub link: Link,
    pub whereabouts: Whereabouts,
    /// As of the last sample.
    pub usage: Option<Box<Consumer>>,
    pub vigil: Vigil,
    pub ward: Ward,
    pub involvement: Involvement,
    pub host_work: HostWork,
    /// The cgroup that the service made for it.
    pub confinement: Option<JobCgroup>,
    /// Under the service, whose it is, and whether they can have a container's processes run as others.
    owner: Option<(u32, bool)>,
    /// Its job's, once that has been looked up.
    name: Option<Option<String>>,
    has_told_of_gpu_use: bool,
    /// How many samples it has been in.
    samples: u32,
}

/// How the daemon will learn of an attempt's end.
pub enum Link {
    /// Not yet on disk, so not yet started.
    Prepared(Box<Order>),
    /// For its `run` to start.
    Offered {
        order: Box<Order>,
        until: Instant,
    },
    Pipe(File),
    /// Looked at on every tick.
    Polled,
    /// Its end is recorded. Its cgroup has yet to be empty, or a reading has yet to show why it failed.
    Emptying(Instant),
    Orphaned(Orphans),
    /// It has stopped for a move: when we heard, and when by its shim.
    Vacated((Instant, Millis)),
}

impl Link {
    /// Whether it is yet to be known that a shim has the attempt.
    pub fn is_unsettled(&self) -> bool {
        matches!(self, Self::Prepared(_) | Self::Offered { .. } | Self::Polled)
    }
}

impl Watch {
    pub fn new(
        home: &Home,
        job: &Job,
        token: &str,
        grant: &Grant,
        confinement: Option<JobCgroup>,
        link: Link,
    ) -> Self {
        let runs_as_others =
            |owner: &Identity| owner.uid == 0 || group_id("docker").is_some_and(|gid| owner.is_in(gid));
        Self {
            files: Files::in_home(home, token, job.uid()),
            ward: Ward::default(),
            involvement: Involvement::default(),
            host_work: HostWork::default(),
            confinement,
            owner: job.owner.as_ref().map(|owner| (owner.uid, runs_as_others(owner))),
            claim: None,
            has_gpus: !grant.bookings.is_empty(),
            link,
            whereabouts: Whereabouts::default(),
            usage: None,
            vigil: Vigil::default(),
            name: None,
            has_told_of_gpu_use: false,
            samples: 0,
        }
    }

    /// Over a process that no shim started.
    pub fn over(self, process: ProcessId) -> Self {
        let whereabouts = Whereabouts { guests: vec![process], is_complete: true, ..Whereabouts::default() };
        let whereabouts = self.verified(whereabouts);
        Self { link: Link::Orphaned(Orphans::adopted(process)), whereabouts, ..self }
    }

    /// Under the service, leaves out whatever the user has written of processes that aren't theirs.
    fn verified(&self, mut found: Whereabouts) -> Whereabouts {
        if let Some((uid, runs_as_others)) = self.owner {
            let is_theirs = |process: &ProcessId| inspect::owner(process.pid) == Some(uid);
            found.shim.take_if(|shim| !is_theirs(shim));
            found.guests.retain(|guest| runs_as_others || is_theirs(guest));
            (found.cgroup, found.is_confined) = (self.confinement.clone(), self.confinement.is_some());
        }
        found
    }

    /// The shim can't see that for itself without asking the driver all the time.
    pub fn tell_of_gpu_use(&mut self) {
        if let (Link::Pipe(pipe), false) = (&self.link, self.has_told_of_gpu_use) {
            self.has_told_of_gpu_use = gpuyard_api::lines::send(pipe, &Control::UsedGpu).is_ok();
        }
    }

    /// `top` asks this of every job each second, so the record is read only if the last sample lacked its command.
    pub fn awaits_background_work(&self) -> bool {
        let seen = self.whereabouts.first.zip(self.usage.as_ref());
        !seen.is_some_and(|(first, usage)| usage.pids.contains(&first.pid))
            && self.files.awaits_background_work()
    }

    /// At each sample. A warning comes early if at all, so the record is read ever less often.
    pub fn shims_warning(&mut self) -> Option<String> {
        self.samples = self.samples.wrapping_add(1);
        let is_due = self.samples.is_power_of_two() || self.samples.is_multiple_of(32);
        if is_due { self.files.warning() } else { None }
    }

    pub fn locate(&mut self) -> &Whereabouts {
        if !self.whereabouts.is_complete {
            self.whereabouts = self.verified(self.files.whereabouts());
        }
        &self.whereabouts
    }
}

impl Daemon {
    pub(super) fn name_of_running(&mut self, id: JobId) -> Option<String> {
        if self.watches.get(&id)?.name.is_none() {
            let name = self.public_name(self.jobs.get(&id)?);
            self.watches.get_mut(&id)?.name = Some(name);
        }
        self.watches.get(&id)?.name.clone().flatten()
    }

    /// Looks at the attempt's record and acts on what it says. An attempt that has not started is taken back.
    pub(super) fn check_attempt(&mut self, id: JobId) {
        let Some(watch) = self.watches.get_mut(&id) else { return };
        if matches!(watch.link, Link::Orphaned(_)) {
            return self.check_orphans(id);
        }
        let occupied = watch.confinement.clone().filter(|cgroup| !cgroup.members().is_empty());
        let status = watch.files.settle();
        // A `run` with no retries has returned by now, and its job must be seen to have ended.
        let has_returned =
            self.jobs.get(&id).is_some_and(|job| job.client.is_some() && !job.has_retries_left());
        if let (Ok(Status::Ended(outcome)), Link::Pipe(_)) = (&status, &watch.link)
            && outcome.deserves_retry()
            && watch.has_gpus
            && !has_returned
            && self.sensor.fault.is_none()
        {
            watch.involvement.note_failure();
            self.sensor.want();
        }
        match (status, std::mem::replace(&mut watch.link, Link::Polled)) {
            (Ok(Status::Ended(_)), link) if occupied.is_some() || watch.involvement.awaits_reading() => {
                let since = if let Link::Emptying(since) = link { since } else { Instant::now() };
                watch.link = Link::Emptying(since);
                if let Some(cgroup) = occupied.filter(|_| since.elapsed() > EXIT_WITHIN) {
                    crate::sys::cgroup::purge(&cgroup);
                }
            }
            (Ok(Status::Ended(outcome)), _) => self.conclude(id, outcome),
            (Ok(Status::Void), Link::Pipe(_)) => {
                let cause = format!(
                    "a shim could not take its job; is there space in {}?",
                    self.home.state.display()
                );
                self.fail_to_start(id, crate::Error::Daemon(cause));
            }
            (Ok(Status::Void), link) => {
                self.scheduler.set_parked(id, matches!(link, Link::Offered { .. }));
                self.take_back(id);
            }
            (Ok(Status::Running), _) => {
                let pipe = watch
                    .files
                    .connect()
                    .ok()
                    .filter(|pipe| self.poller.watch(pipe, Source::Shim(id)).is_ok());
                watch.link = pipe.map_or(Link::Polled, Link::Pipe);
                self.brief_shim(id);
            }
            (Ok(Status::Abandoned { main }), _) => {
                let mut known = watch.locate().guests.clone();
                if let Some(main) = main {
                    known.push(main);
                    known.extend(self.spawn_carrier(id, main));
                }
                self.watches.entry(id).and_modify(|watch| watch.link = Link::Orphaned(Orphans::new(known)));
                self.check_orphans(id);
            }
            (Err(error), _) => log(error),
        }
    }

    /// Learns of the containers that jobs have started.
    pub(super) fn poll_guests(&mut self) {
        let mut changed = Vec::new();
        for (id, watch) in &mut self.watches {
            if let Some(guests) = watch
                .files
                .guests()
                .map(|guests| watch.verified(Whereabouts { guests, ..Whereabouts::default() }).guests)
                .filter(|guests| *guests != watch.whereabouts.guests)
            {
                watch.whereabouts.guests = guests;
                changed.push(*id);
            }
        }
        changed.into_iter().for_each(|id| self.amend_claim(id));
    }

    pub(super) fn poll_attempts(&mut self) {
        let due = |link: &Link| match link {
            Link::Offered { until, .. } => *until <= Instant::now(),
            Link::Polled | Link::Orphaned(_) => true,
            Link::Prepared(_) | Link::Pipe(_) | Link::Emptying(_) | Link::Vacated(_) => false,
        };
        let jobs: Vec<_> =
            self.watches.iter().filter(|(_, watch)| due(&watch.link)).map(|(job, _)| *job).collect();
        jobs.into_iter().for_each(|job| self.check_attempt(job));
    }

    fn emptying(&self) -> impl Iterator<Item = (JobId, Instant)> {
        self.watches.iter().filter_map(|(id, watch)| {
            if let Link::Emptying(since) = watch.link { Some((*id, since)) } else { None }
        })
    }

    pub(super) fn poll_emptying(&mut self) {
        self.emptying().collect::<Vec<_>>().into_iter().for_each(|(id, _)| self.check_attempt(id));
    }

    pub(super) fn next_emptying_look(&self) -> Option<Instant> {
        let pause =
            |(_, since): (JobId, Instant)| (since.elapsed() / 4).clamp(Duration::from_millis(1), super::TICK);
        self.emptying().map(pause).min().map(|pause| Instant::now() + pause)
    }

    /// The attempt as the ledger sees it.
    pub(super) fn tenant(&mut self, id: JobId) -> Option<Tenant> {
        let (watch, attempt) = (self.watches.get_mut(&id)?, self.jobs.get(&id)?.attempt.as_ref()?);
        watch.locate();
        let roots = match &watch.link {
            Link::Orphaned(orphans) => Some(orphans.pids()),
            _ => watch.whereabouts.roots(),
        };
        Some(Tenant {
            token: attempt.token.clone(),
            owner: Owner::Job(id),
            bookings: attempt.grant.bookings.clone(),
            roots,
        })
    }
}
