//! Starting attempts, and keeping their claims.

use std::time::{Duration, Instant};

use gpuyard_api::order::{Allowance, HookMode, Order};
use gpuyard_core::job::{JobId, JobState, MoveMethod, NotifyEvent};
use gpuyard_core::live::Mask;
use gpuyard_core::process::ProcessId;
use gpuyard_core::scheduler::Grant;
use gpuyard_core::signal::Signal;
use gpuyard_core::visibility::Viewpoint;
use gpuyard_probe::process::ProcessIdExt;

use super::poller::Source;
use super::watch::{Link, Watch};
use super::{Daemon, log};
use crate::formats::claims::{Folder, Published};
use crate::helpers::shim::output_copier::OutputCopier;
use crate::helpers::shim::{Destination, Launch, Setting};
use crate::job::{Attempt, Job};
use crate::sys::error::{Doing, Result};
use crate::sys::identity::Handover;

/// A `run` that takes longer than this to start its shim has been stopped, and loses its turn.
const OFFER_FOR: Duration = Duration::from_secs(5);

const LOWER_LIMITS: &str = "it has lower resource limits than its submitter had, since the daemon was started under those; \
    `gpuyard daemon stop`, and then any command from the submitter's shell, lifts them for later jobs";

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
        let is_live = self.jobs.get(&id).is_some_and(|job| job.options.means == MoveMethod::Live);
        let (placed, proof) = (self.placed(grant), is_live.then(|| self.proof().ok()).flatten());
        let charge = (self.gpus_in(grant), crate::now());
        self.log_keeper.let_go(id);
        self.restore_folders(id);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let token = crate::formats::attempt::new_token(id);
        let inventory = self.sensor.inventory.as_ref();
        let devices: Vec<_> =
            grant.bookings.iter().filter_map(|booking| inventory?.device(&booking.device)).collect();
        let ram_limit = job.request.ram.map(|_| grant.ram);
        let (confinement, fenced) = match job.owner {
            Some(_) => self.warden.confine(
                job,
                &token,
                ram_limit,
                inventory.map(|inventory| (inventory, &devices[..])),
                &self.config.current,
            ),
            None => (None, None),
        };
        let cgroup = confinement.as_ref().map(|made| made.cgroup.clone());
        job.uuid.get_or_insert_with(uuid::Uuid::new_v4);
        // CUDA numbers what the job can open: a foreground job what its client can, and any other what we can.
        let viewpoint = if job.client.is_some() { &job.request.viewpoint } else { &Viewpoint::default() };
        let wanted = if job.options.uuids { Mask::Uuid } else { Mask::Number };
        let mask = proof.and_then(|proof| {
            proof.masks.contains(&wanted).then_some(wanted).or(proof.masks.first().copied())
        });
        let visible_devices = match inventory {
            Some(inventory) if inventory.devices.is_empty() => None,
            _ if let Some(inside) = &fenced => {
                Some(Viewpoint::default().visible_devices(inside, &devices, job.options.uuids))
            }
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
            uuid: job.uuid,
            token: token.clone(),
            claim: None,
            devices: devices.iter().map(|device| device.label()).collect(),
            uuids: devices
                .iter()
                .map(|device| device.uuid.clone().unwrap_or_else(|| device.index.to_string()))
                .collect(),
            minors: devices.iter().filter_map(|device| device.minor).collect(),
            visible_devices,
            vendor: inventory.map(|inventory| inventory.vendor).unwrap_or_default(),
            outer: Viewpoint { minors: None, ..job.request.viewpoint.clone() },
            cpu_limit: job.request.cpus.filter(|cpus| cpus.0 > 0),
            ram_limit,
            allowance: job.request.mem.and_then(|_| {
                Some(Allowance {
                    bytes: grant.bookings.iter().map(|booking| booking.bytes).min()?,
                    of: devices.iter().filter_map(|device| Some(device.memory?.total)).max()?,
                    whole: grant.bookings.iter().all(|booking| booking.whole),
                })
            }),
            wants_cgroup: self.config.current.jobs.cgroups && job.owner.is_none(),
            confinement,
            hook: match (self.config.current.jobs.hook, self.config.current.jobs.boost) {
                (false, _) => HookMode::Off,
                (true, false) => HookMode::Watch,
                (true, true) => HookMode::Boost,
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
            ends_with_first_process: job.options.ends_with_first_process,
            library_path: Some(self.sensor.library_path()),
        };
        let watch =
            Watch::new(&self.home, job, &token, grant, cgroup.clone(), Link::Prepared(Box::new(order)));
        let created = watch.files.create();
        self.watches.insert(id, watch);
        if let Some(uid) = job.uid().filter(|_| self.config.current.jobs.hook) {
            _ = crate::helpers::logout::make_rings_folder(&token, uid, self.users.admins);
        }
        job.devices = placed;
        job.placement = (!devices.is_empty()).then_some(reason);
        if job.flight.is_some() {
            self.scheduler.regrant(id, held.clone());
        }
        job.attempt = Some(Box::new(Attempt {
            token,
            boot_id: self.boot_id.clone(),
            grant: held,
            mask,
            cgroup,
            charge,
            clock_offset: Some(crate::sys::clock::offset()),
        }));
        job.packed_log_bytes = None;
        job.unwritten_bytes = None;
        (job.state, job.started) =
            (if job.flight.is_some() { JobState::Moving } else { JobState::Running }, Some(crate::now()));
        (job.totals, job.out_of_memory) = (Box::default(), false);
        self.journal.prepared(id);
        match created {
            Ok(()) => self.keep_claim(id, claims),
            Err(error) => self.fail_to_start(id, error),
        }
    }

    /// Somebody may have cleared them out to free space.
    fn restore_folders(&self, id: JobId) {
        let uid = self.jobs.get(&id).and_then(Job::uid);
        let home = self.home.of_user(uid);
        if !home.attempts().exists() || (uid.is_some() && !home.logs().exists()) {
            match uid {
                Some(uid) => _ = crate::helpers::hook::set_up_user(&self.home, uid, self.users.admins),
                None => _ = crate::formats::home::create_folder(&home.attempts()),
            }
        }
    }

    /// Publishes the attempt's claim if it has none, as at its start or after a restart.
    pub(super) fn keep_claim(&mut self, id: JobId, folder: Option<&Folder>) {
        let lacks_claim =
            |watch: &Watch| watch.has_gpus && !watch.claim.as_ref().is_some_and(Published::exists);
        let Some(folder) = folder.filter(|_| self.watches.get(&id).is_some_and(lacks_claim)) else { return };
        let name = self.name_of_running(id).unwrap_or_default();
        let owner = self.jobs.get(&id).and_then(Job::uid);
        let attempt = self.jobs.get(&id).and_then(|job| job.attempt.as_ref());
        let (Some(watch), Some(attempt)) = (self.watches.get_mut(&id), attempt) else { return };
        self.claim_watch.watch(&self.config.current.gpus.claims_dir, &self.poller);
        if !matches!(watch.link, Link::Prepared(_)) {
            watch.locate();
        }
        match folder.publish(&attempt.token, id, &name, &attempt.grant.bookings, &watch.whereabouts, owner) {
            Ok(claim) => (watch.claim, self.placement.claims_problem) = (Some(claim), None),
            Err(error) => self.placement.note_claims_problem(error),
        }
        // The last daemon may have died between changing the one and the other.
        if self
            .jobs
            .get(&id)
            .is_some_and(|job| job.options.means != MoveMethod::Never || job.adopted.is_some())
        {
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
                self.announce(id, NotifyEvent::Start, None);
            }
        }
    }

    fn destination(&self, job: &Job) -> Destination {
        Destination {
            log: self.home.of_user(job.uid()).log(job.id).into(),
            cap: self.log_cap(job.uid()),
            copy: job.output_path(),
            state: self.home.state.clone().into(),
            is_service: self.home.is_service,
        }
    }

    /// For a submitted job whose shim has been killed after starting `main`.
    pub(super) fn spawn_carrier(&self, id: JobId, main: ProcessId) -> Option<ProcessId> {
        let job = self.jobs.get(&id).filter(|job| job.client.is_none())?;
        let attempt = job.attempt.as_ref()?;
        let handover = job
            .owner
            .as_ref()
            .map(|owner| Handover { cgroup: attempt.cgroup.clone(), ..Handover::to(owner) });
        let cwd = self.store.command(id).ok()?.cwd;
        let carrier =
            OutputCopier { token: attempt.token.clone(), main, cwd, destination: self.destination(job) };
        let helper = carrier
            .spawn(handover)
            .inspect_err(|error| log(format_args!("job {id}'s output can't be carried on: {error}")));
        ProcessId::of(helper.ok()?.id())
    }

    fn spawn_shim(&mut self, id: JobId, order: Order) -> Result<()> {
        let Some(destination) = self.jobs.get(&id).map(|job| self.destination(job)) else { return Ok(()) };
        let (Some(watch), Some(job)) = (self.watches.get_mut(&id), self.jobs.get_mut(&id)) else {
            return Ok(());
        };
        let (home, context) = (self.home.of_user(job.uid()), self.store.context(id)?);
        if super::capacity::would_restrict(&context.attributes) && job.warn(LOWER_LIMITS.to_owned()) {
            self.journal.changed(id);
        }
        let handover = job.owner.as_ref().map(|owner| Handover {
            cgroup: watch.confinement.clone(),
            limits: context.attributes.limits.clone(),
            ..Handover::to(owner)
        });
        let setting = Setting::Detached { context, destination };
        let launch =
            Launch { order, attempts: home.attempts().into(), command: self.store.command(id)?, setting };
        // The shim holds the pipe from birth, as its standard input, so even its failure to start is an event.
        let shims_end = watch.files.listen().doing("open the shim's pipe")?;
        let pipe = watch.files.connect().doing("open the shim's pipe")?;
        self.poller.watch(&pipe, Source::Shim(id))?;
        launch.spawn(shims_end.into(), handover)?;
        watch.link = Link::Pipe(pipe);
        Ok(())
    }
}
