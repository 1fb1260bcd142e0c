//! Starting attempts and keeping watch on them.

use std::fs::File;
use std::time::{Duration, Instant};

use gpuyard_core::job::{JobId, JobState, Means};
use gpuyard_core::ledger::{Owner, Tenant};
use gpuyard_core::metrics::usage::Consumer;

use gpuyard_core::scheduler::Grant;
use gpuyard_core::units::Millis;
use gpuyard_core::visibility::Viewpoint;
use gpuyard_probe::process::ProcessId;

use super::notifications::Vigil;
use super::orphans::Orphans;
use super::poller::Source;
use super::{Daemon, log};
use crate::attempt::{Files, Order, Status, Whereabouts};
use crate::claims::{Folder, Published};
use crate::error::{Doing, Result};
use crate::hook::Mode;
use crate::job::Attempt;
use crate::mover::proof::Mask;
use crate::notify::Event;
use crate::os;
use crate::shim::{Allowance, Launch, Setting};
use crate::signal::Signal;

/// A `run` that takes longer than this to start its shim has been stopped, and loses its turn.
const OFFER_FOR: Duration = Duration::from_secs(5);

pub struct Watch {
    pub files: Files,
    pub claim: Option<Published>,
    pub has_gpus: bool,
    pub link: Link,
    pub whereabouts: Whereabouts,
    /// As of the last sample.
    pub usage: Option<Box<Consumer>>,
    pub vigil: Vigil,
    /// Its job's, once that has been looked up.
    name: Option<String>,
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
    pub fn new(files: Files, grant: &Grant, link: Link) -> Self {
        Self {
            files,
            claim: None,
            has_gpus: !grant.bookings.is_empty(),
            link,
            whereabouts: Whereabouts::default(),
            usage: None,
            vigil: Vigil::default(),
            name: None,
        }
    }

    /// Over a process that no shim started.
    pub fn over(self, process: ProcessId) -> Self {
        let whereabouts = Whereabouts { guests: vec![process], is_complete: true, ..Whereabouts::default() };
        Self { link: Link::Orphaned(Orphans::adopted(process)), whereabouts, ..self }
    }

    pub fn locate(&mut self) -> &Whereabouts {
        if !self.whereabouts.is_complete {
            self.whereabouts = self.files.whereabouts();
        }
        &self.whereabouts
    }
}

impl Daemon {
    /// Turns a grant into an attempt that is ready to commit. Its claim is published at once, under the lock.
    /// It runs on `grant`, and `held` is that and any place that it is moving from.
    pub(super) fn prepare_attempt(
        &mut self,
        id: JobId,
        grant: &Grant,
        held: Grant,
        reason: String,
        claims: Option<&Folder>,
    ) {
        self.note_resumption(id, grant);
        self.end_suspension(id);
        let is_live = self.jobs.get(&id).is_some_and(|job| job.options.means == Means::Live);
        let (placed, proof) = (self.placed(grant), is_live.then(|| self.proof().ok()).flatten());
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let token = format!("{id}-{:016x}", os::random());
        let inventory = self.sensor.inventory.as_ref();
        let devices: Vec<_> =
            grant.bookings.iter().filter_map(|booking| inventory?.device(&booking.device)).collect();
        // CUDA numbers what the job can open: a foreground job what its client can, and any other what we can.
        let viewpoint = if job.client.is_some() { &job.request.viewpoint } else { &Viewpoint::default() };
        let wanted = if job.options.uuids { Mask::Uuid } else { Mask::Number };
        let mask = proof.and_then(|proof| {
            proof.masks.contains(&wanted).then_some(wanted).or(proof.masks.first().copied())
        });
        let visible_devices = match inventory {
            Some(inventory) if inventory.devices.is_empty() => None,
            Some(inventory) if let (Some(mask), [gpu]) = (mask, &devices[..]) => {
                Some(mask.text(viewpoint, inventory, gpu))
            }
            Some(inventory) => Some(viewpoint.visible_devices(inventory, &devices, job.options.uuids)),
            None => Some(String::new()),
        };
        let binds = self.config.current.placement.bind_cpus;
        let near_cpus =
            if binds { self.scheduler.cpus_near(id).map(|cpus| (cpus, grant.cpus)) } else { None };
        let order = Order {
            job: id,
            token: token.clone(),
            claim: None,
            devices: devices.iter().map(|device| device.label()).collect(),
            uuids: devices
                .iter()
                .map(|device| device.uuid.clone().unwrap_or_else(|| device.index.to_string()))
                .collect(),
            visible_devices,
            vendor: inventory.map(|inventory| inventory.vendor).unwrap_or_default(),
            outer: Viewpoint { minors: None, ..job.request.viewpoint.clone() },
            cpu_limit: job.request.cpus.filter(|cpus| cpus.0 > 0),
            ram_limit: job.request.ram.map(|_| grant.ram),
            allowance: job.request.mem.and_then(|_| {
                Some(Allowance {
                    bytes: grant.bookings.iter().map(|booking| booking.bytes).min()?,
                    of: devices.iter().filter_map(|device| Some(device.memory?.total)).max()?,
                    whole: grant.bookings.iter().all(|booking| booking.whole),
                })
            }),
            wants_cgroup: self.config.current.jobs.cgroups,
            hook: match (self.config.current.jobs.hook, self.config.current.jobs.boost) {
                (false, _) => Mode::Off,
                (true, false) => Mode::Watch,
                (true, true) => Mode::Boost,
            },
            near_cpus,
            restarts: job.restarts,
            // If it fails on arrival, it goes back.
            has_retries_left: job.has_retries_left() || job.flight.is_some(),
            time_limit: job.request.time,
            time_spent: job.time_spent,
            means: job.options.means,
            signal: job.options.signal.unwrap_or(Signal::TERM),
            grace: job.grace,
        };
        let files = Files::new(&self.home.attempts(), &token);
        let created = files.create();
        self.watches.insert(id, Watch::new(files, grant, Link::Prepared(Box::new(order))));
        job.devices = placed;
        job.placement = (!devices.is_empty()).then_some(reason);
        if job.flight.is_some() {
            self.scheduler.regrant(id, held.clone());
        }
        job.attempt = Some(Box::new(Attempt { token, boot_id: self.boot_id.clone(), grant: held, mask }));
        (job.state, job.started) =
            (if job.flight.is_some() { JobState::Moving } else { JobState::Running }, Some(crate::now()));
        (job.totals, job.out_of_memory) = (Box::default(), false);
        self.journal.prepared(id);
        match created {
            Ok(()) => self.keep_claim(id, claims),
            Err(error) => self.fail_to_start(id, error),
        }
    }

    /// Publishes the attempt's claim if it has none, as at its start or after a restart.
    pub(super) fn keep_claim(&mut self, id: JobId, folder: Option<&Folder>) {
        let lacks_claim =
            |watch: &Watch| watch.has_gpus && !watch.claim.as_ref().is_some_and(Published::exists);
        let Some(folder) = folder.filter(|_| self.watches.get(&id).is_some_and(lacks_claim)) else { return };
        let name = self.name_of_running(id).unwrap_or_default();
        let attempt = self.jobs.get(&id).and_then(|job| job.attempt.as_ref());
        let (Some(watch), Some(attempt)) = (self.watches.get_mut(&id), attempt) else { return };
        match folder.publish(&attempt.token, id, &name, &attempt.grant.bookings) {
            Ok(claim) => (watch.claim, self.placement.claims_problem) = (Some(claim), None),
            Err(error) => self.placement.note_claims_problem(error),
        }
        // The last daemon may have died between changing the one and the other.
        if self.jobs.get(&id).is_some_and(|job| job.options.means != Means::Never || job.adopted.is_some()) {
            self.amend_claim(id);
        }
    }

    /// Brings the claim into line with what the attempt holds.
    pub(super) fn amend_claim(&mut self, id: JobId) {
        let attempt = self.jobs.get(&id).and_then(|job| job.attempt.as_ref());
        if let (Some(watch), Some(attempt)) = (self.watches.get_mut(&id), attempt)
            && watch.locate().is_complete
            && let Some(Err(error)) = watch
                .claim
                .as_ref()
                .map(|claim| claim.amend(&attempt.grant.bookings, &watch.whereabouts.guests))
        {
            self.placement.note_claims_problem(format!("a claim can't be changed: {error}"));
        }
    }

    pub(super) fn name_of_running(&mut self, id: JobId) -> Option<String> {
        let watch = self.watches.get_mut(&id)?;
        if watch.name.is_none() {
            let stored = || Some(self.store.command(id).ok()?.default_name());
            let arriving = || Some(self.journal.arriving_command(id)?.default_name());
            watch.name = self.jobs.get(&id)?.options.name.clone().or_else(arriving).or_else(stored);
        }
        watch.name.clone()
    }

    /// Starts the attempts that are now on disk.
    pub(super) fn launch_prepared(&mut self) {
        for id in self.journal.take_prepared() {
            let Some(watch) = self.watches.get_mut(&id) else { continue };
            let Link::Prepared(mut order) = std::mem::replace(&mut watch.link, Link::Polled) else {
                continue;
            };
            order.claim = watch.claim.as_ref().map(|claim| claim.path.clone().into());
            if self.jobs.get(&id).is_some_and(|job| job.client.is_some()) {
                watch.link = Link::Offered { order, until: Instant::now() + OFFER_FOR };
            } else if let Err(error) = self.spawn_shim(id, *order) {
                self.fail_to_start(id, error);
                continue;
            }
            if self.jobs.get(&id).is_some_and(|job| job.flight.is_none()) {
                self.announce(id, Event::Start, None);
            }
        }
    }

    fn spawn_shim(&mut self, id: JobId, order: Order) -> Result<()> {
        let Some(watch) = self.watches.get_mut(&id) else { return Ok(()) };
        let (log, log_cap) = (self.home.log(id).into(), self.config.current.logs.per_job);
        let setting = Setting::Detached { context: self.store.context(id)?, log, log_cap };
        let launch = Launch {
            order,
            attempts: self.home.attempts().into(),
            command: self.store.command(id)?,
            setting,
        };
        // The shim holds the pipe from birth, as its standard input, so even its failure to start is an event.
        let shims_end = watch.files.listen().doing("open the shim's pipe")?;
        let pipe = watch.files.connect().doing("open the shim's pipe")?;
        self.poller.watch(&pipe, Source::Shim(id))?;
        launch.spawn(shims_end.into())?;
        watch.link = Link::Pipe(pipe);
        Ok(())
    }

    /// For an attempt that no shim has taken, nor ever will.
    pub(super) fn fail_to_start(&mut self, id: JobId, cause: impl ToString) {
        self.placement.stall(cause);
        if let Some(watch) = self.watches.get(&id) {
            // Marks the record, in case this daemon dies before the next commit.
            _ = watch.files.settle();
        }
        self.take_back(id);
    }

    /// Looks at the attempt's record and acts on what it says. An attempt that has not started is taken back.
    pub(super) fn check_attempt(&mut self, id: JobId) {
        let Some(watch) = self.watches.get_mut(&id) else { return };
        if matches!(watch.link, Link::Orphaned(_)) {
            return self.check_orphans(id);
        }
        match (watch.files.settle(), std::mem::replace(&mut watch.link, Link::Polled)) {
            (Ok(Status::Ended(outcome)), _) => self.conclude(id, outcome),
            (Ok(Status::Void), Link::Pipe(_)) => {
                self.fail_to_start(
                    id,
                    format!(
                        "a shim could not take its job; is there space in {}?",
                        self.home.state.display()
                    ),
                );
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
                watch.locate();
                watch.link =
                    Link::Orphaned(Orphans::new(main.into_iter().chain(watch.whereabouts.guests.clone())));
                self.check_orphans(id);
            }
            (Err(error), _) => log(error),
        }
    }

    /// Learns of the containers that jobs have started.
    pub(super) fn poll_guests(&mut self) {
        let mut changed = Vec::new();
        for (id, watch) in &mut self.watches {
            if let Some(guests) = watch.files.guests().filter(|guests| *guests != watch.whereabouts.guests) {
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
            Link::Prepared(_) | Link::Pipe(_) | Link::Vacated(_) => false,
        };
        let jobs: Vec<_> =
            self.watches.iter().filter(|(_, watch)| due(&watch.link)).map(|(job, _)| *job).collect();
        jobs.into_iter().for_each(|job| self.check_attempt(job));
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
