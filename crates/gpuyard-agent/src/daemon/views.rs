//! The daemon's state, as clients see it.

use std::cell::OnceCell;

use gpuyard_api::view::{
    GpuView, JobView, MemoryView, OwnerKind, OwnerView, RequestView, StatusView, TopSnapshot,
};
use gpuyard_core::job::{JobId, JobState};
use gpuyard_core::ledger::{Account, Holder, Owner};
use gpuyard_core::raw::Raw;
use gpuyard_core::scheduler::{Scheduler, Shortage, Wait};
use gpuyard_core::text::count;
use gpuyard_core::units::{Bytes, Millis};
use gpuyard_core::visibility::Viewpoint;

use super::Daemon;
use super::overview::Overview;
use crate::job::Job;

/// `top` shows no more of the queue than this, nor of a command.
const MOST_QUEUED_SHOWN: usize = 100;
const MOST_DEPENDENCIES_SHOWN: usize = 1024;
const MOST_COMMAND_BYTES: usize = 1024;

/// Places in the queue, counted only if somebody asks, and once for all who do.
#[derive(Default)]
pub struct Positions {
    by_id: OnceCell<Vec<(JobId, usize)>>,
    pub overview: OnceCell<Overview>,
}

impl Positions {
    pub fn of(&self, job: JobId, scheduler: &Scheduler) -> Option<usize> {
        let by_id = self.by_id.get_or_init(|| {
            let mut places: Vec<_> = scheduler.order().zip(1..).collect();
            places.sort_unstable();
            places
        });
        by_id.binary_search_by_key(&job, |(id, _)| *id).ok().map(|at| by_id[at].1)
    }
}

impl Daemon {
    pub(super) fn describe_wait(&self, job: JobId, wait: &Wait) -> String {
        match (wait, &self.sensor.fault, self.placement.stalled_by()) {
            (Wait::Driver, Some(fault), _) => format!("GPU jobs are held, because {fault}"),
            (Wait::Starting, _, Some(cause)) => format!("no job can be started: {cause}"),
            (Wait::Gpus { .. }, ..) if self.sensor.inventory.is_none() => Wait::Driver.to_string(),
            (Wait::Parked, ..) if let Some(postponement) = self.describe_postponement(job) => postponement,
            (Wait::Host { shortage: Shortage::Running(most), .. }, ..)
                if *most < self.config.current.queue.max_running =>
            {
                format!(
                    "{} may run at once, since the daemon is limited to {}",
                    count(*most, "job"),
                    self.capacity.most_running().1
                )
            }
            _ => wait.to_string(),
        }
    }

    fn describe_background_work(&self, job: &Job) -> Option<String> {
        let watch =
            self.watches.get(&job.id).filter(|_| job.adopted.is_none() && job.cancelling.is_none())?;
        let reason = "its command has exited; waiting for the work that it left in the background";
        watch.awaits_background_work().then(|| reason.to_owned())
    }

    pub(super) fn job_view(&self, id: JobId, positions: &Positions) -> Result<JobView, String> {
        let job = self.find(id)?;
        let command = self.store.command(id).map_err(|error| error.to_string())?;
        let wait = self.scheduler.explain(id, crate::now());
        let holdings = self
            .scheduler
            .accounts()
            .flat_map(|account| account.holders.iter().map(move |holder| (account, holder)));
        let own = holdings.filter(|(_, holder)| holder.owner == Owner::Job(id));
        let used: Vec<_> =
            own.map(|(account, holder)| holder.used.filter(|_| !account.device.stale)).collect();
        let measured = job.state == JobState::Running && !used.is_empty() && self.sensor.fault.is_none();
        let usage = self.watches.get(&id).and_then(|watch| watch.usage.as_deref());
        Ok(JobView {
            id,
            uuid: job.uuid,
            name: job.options.name.clone().unwrap_or_else(|| command.default_name()),
            user: self.user_of(&job),
            uid: job.uid(),
            redacted: false,
            is_named: job.public_name().is_some(),
            state: job.state,
            gpus: job.devices.iter().map(|device| device.label.index).collect(),
            gpu_uuids: job.devices.iter().map(|device| device.uuid.clone()).collect(),
            mig_slot: job.devices.first().and_then(|device| device.label.mig),
            placement: job.placement.clone().filter(|_| !job.devices.is_empty()),
            exit_code: job.exit_code,
            position: wait.as_ref().and_then(|_| positions.of(id, &self.scheduler)),
            reason: job
                .is_held
                .then(|| format!("it is held; `gpuyard release {id}` lets it start"))
                .or_else(|| self.describe_move(id))
                .or_else(|| wait.map(|wait| self.describe_wait(id, &wait)))
                .or_else(|| self.describe_background_work(&job))
                .or_else(|| job.reason.clone()),
            warnings: job.warnings.clone(),
            command: command.argv.iter().map(Raw::lossy).collect(),
            cwd: command.cwd.lossy(),
            foreground: job.client.is_some(),
            priority: job.options.priority,
            group: job.options.group.clone(),
            held: job.is_held,
            adopted: job.adopted.is_some(),
            request: RequestView {
                gpus: job.needs.as_ref().map(|needs| needs.gpus).or(job.request.gpus),
                mem_bytes: job.request.mem,
                models: job.request.models.clone(),
                pin: job.request.pin.clone(),
                exclude: job.request.exclude.clone(),
                cpus: job.request.cpus.map(|cpus| cpus.0 as f64 / 1000.0),
                ram_bytes: job.request.ram,
                time_ms: job.request.time,
                after: job
                    .dependencies
                    .as_ref()
                    .map(|dependencies| dependencies.named.clone())
                    .unwrap_or_default(),
                after_groups: job.options.after_groups.clone(),
                retries: job.options.retries,
                means: job.options.means,
                signal: job.options.signal,
                grace_ms: job.options.grace,
            },
            restarts: job.restarts,
            moves: job
                .moves
                .iter()
                .map(|(_, view)| view)
                .chain(job.flight.iter().map(|flight| &flight.view))
                .cloned()
                .collect(),
            gpu_memory_used_bytes: used.into_iter().sum::<Option<Bytes>>().filter(|_| measured),
            gpu_utilization_percent: usage.and_then(|usage| usage.gpu_utilization_percent),
            pids: usage.map(|usage| usage.pids.clone()).unwrap_or_default(),
            cpu_cores: usage.and_then(|usage| usage.cpu_cores),
            ram_bytes: usage.and_then(|usage| usage.ram_bytes),
            held_idle: usage.is_some_and(|usage| usage.held_idle),
            training: usage.and_then(|usage| usage.training.clone()),
            totals: (*job.totals).clone(),
            suggested_mem_bytes: job
                .totals
                .suggested_mem()
                .filter(|_| !job.out_of_memory && job.state != JobState::Failed),
            submitted_ms: job.submitted,
            started_ms: job.started,
            earlier_runs_ms: job.time_spent,
            ended_ms: job.ended,
            log_bytes: job.log_bytes,
            unwritten_bytes: job.unwritten_bytes,
            output: job.output_path().as_ref().map(Raw::lossy),
        })
    }

    /// With a long command cut.
    pub(super) fn brief_view(&self, id: JobId, positions: &Positions) -> Result<JobView, String> {
        let mut job = self.job_view(id, positions)?;
        job.request.after.truncate(MOST_DEPENDENCIES_SHOWN);
        let mut room = MOST_COMMAND_BYTES;
        job.command.retain_mut(|word| {
            let had_room = room > 0;
            word.truncate(word.floor_char_boundary(room));
            room = room.saturating_sub(word.len() + 1);
            had_room
        });
        Ok(job)
    }

    pub(super) fn look(&self, positions: &Positions) -> Result<TopSnapshot, String> {
        let mut queued: Vec<JobId> = self.scheduler.order().take(MOST_QUEUED_SHOWN).collect();
        if queued.len() < MOST_QUEUED_SHOWN {
            let blocked = self.queued().map(|job| job.id).filter(|id| !queued.contains(id));
            queued.extend(blocked.take(MOST_QUEUED_SHOWN - queued.len()).collect::<Vec<_>>());
        }
        queued.retain(|id| self.jobs.get(id).is_some_and(|job| job.state == JobState::Queued));
        let suspended =
            self.in_state(JobState::Suspended).map(|job| job.id).filter(|id| !self.watches.contains_key(id));
        let started = self.watches.keys().copied().chain(suspended.take(MOST_QUEUED_SHOWN));

        Ok(TopSnapshot {
            snapshot: self.observer.snapshot().cloned(),
            jobs: started
                .chain(queued)
                .map(|id| self.brief_view(id, positions))
                .collect::<Result<_, String>>()?,
            queued_jobs: self.queued().count(),
        })
    }

    pub(super) fn queued(&self) -> impl Iterator<Item = &Job> {
        self.in_state(JobState::Queued)
    }

    pub(super) fn in_state(&self, state: JobState) -> impl Iterator<Item = &Job> {
        self.jobs.values().filter(move |job| job.state == state)
    }

    /// With those that are moving.
    pub(super) fn running_jobs(&self) -> usize {
        self.watches
            .keys()
            .filter(|id| self.jobs.get(id).is_some_and(|job| job.state != JobState::Suspended))
            .count()
    }

    /// The GPUs that a client may use, each with its MIG instances.
    pub(super) fn gpu_views(&self, viewpoint: &Viewpoint, stale: bool) -> Result<Vec<GpuView>, String> {
        let Some(inventory) = self.sensor.inventory.as_ref().filter(|known| !known.devices.is_empty()) else {
            return Ok(Vec::new());
        };
        let allowed = viewpoint.allowed(inventory).map_err(|error| error.to_string())?;
        let is_allowed =
            |account: &Account| allowed.as_ref().is_none_or(|allowed| allowed.contains(&account.key));
        let views =
            self.scheduler.accounts().filter(|account| !account.device.is_mig_instance()).filter_map(|gpu| {
                let is_instance = |other: &&Account| {
                    other.device.is_mig_instance() && other.device.index == gpu.device.index
                };
                let instances =
                    self.scheduler.accounts().filter(is_instance).filter(|instance| is_allowed(instance));
                let mig_instances: Vec<_> =
                    instances.map(|instance| self.gpu_view(instance, stale)).collect();
                (is_allowed(gpu) || !mig_instances.is_empty())
                    .then(|| GpuView { mig_instances, ..self.gpu_view(gpu, stale) })
            });
        Ok(views.collect())
    }

    fn gpu_view(&self, account: &Account, stale: bool) -> GpuView {
        let device = &account.device;
        let is_in_use = !account.holders.is_empty()
            && device
                .utilization_percent
                .is_some_and(|percent| percent <= gpuyard_core::metrics::IDLE_PERCENT);
        let sampled = self.observer.snapshot().and_then(|snapshot| {
            snapshot.metrics.gpus.iter().find(|gpu| gpu.uuid == device.uuid && gpu.index == device.index)
        });
        let idle = sampled.and_then(|gpu| gpu.idle_ms).filter(|_| is_in_use).map(Millis);
        let driver_problem = self.sensor.fault.as_ref().map(|_| "the driver isn't working".to_owned());
        let mig_problem = self.sensor.inventory.as_ref().and_then(|inventory| inventory.mig_problem(device));
        GpuView {
            index: device.index,
            mig_slot: device.label().mig,
            uuid: device.uuid.clone(),
            name: device.name.clone(),
            vendor: self.sensor.inventory.as_ref().map(|inventory| inventory.vendor).unwrap_or_default(),
            healthy: device.ailment().is_none() && driver_problem.is_none(),
            problem: account.problem().or(driver_problem).or(mig_problem.map(str::to_owned)),
            drained: account.drained,
            excluded: account.withheld,
            concerns: device.concerns(crate::now().0),
            idle_ms: idle,
            held_idle: idle.is_some_and(|idle| idle >= self.config.current.metrics.idle_after),
            stale: stale || device.stale,
            read_ms: device.read_ms.map_or(self.sensor.read_at, Millis),
            memory: device.memory.map(|memory| MemoryView {
                total_bytes: memory.total,
                reserved_bytes: memory.reserved,
                used_bytes: memory.used(),
                free_bytes: memory.free,
                booked_bytes: account.holders.iter().filter_map(|holder| holder.booked).sum(),
                available_bytes: account.available().unwrap_or_default(),
                unified: memory.unified,
            }),
            utilization_percent: device.utilization_percent,
            owners: account.holders.iter().map(|holder| self.owner_view(holder)).collect(),
            reserved_for: self.scheduler.reserver_of(&account.key),
            compute_mode: device.compute_mode,
            bus_id: device.bus_id.clone(),
            core_mhz: device.core_mhz,
            numa_node: device.numa_node,
            cpus: device.cpus.clone(),
            links: device.links.clone(),
            mig_instances: Vec::new(),
        }
    }

    /// Outside the service, one that was made from its command will do.
    pub(super) fn public_name(&self, job: &Job) -> Option<String> {
        let arriving = || Some(self.journal.arriving_command(job.id)?.default_name());
        let derived = || arriving().or_else(|| Some(self.store.command(job.id).ok()?.default_name()));
        job.public_name().cloned().or_else(|| job.owner.is_none().then(derived)?)
    }

    fn owner_view(&self, holder: &Holder) -> OwnerView {
        let (kind, job, pid, name, user) = match holder.owner.clone() {
            Owner::Job(id) => {
                let job = self.find(id).ok();
                (
                    OwnerKind::Job,
                    Some(id),
                    None,
                    job.as_ref().and_then(|job| self.public_name(job)),
                    job.map(|job| self.user_of(&job)),
                )
            }
            Owner::Claim { user, job, name } => (OwnerKind::Claim, Some(job), None, name, Some(user)),
            Owner::Process { pid, name, user } => {
                (OwnerKind::Process, None, Some(pid), Some(name), Some(user))
            }
            Owner::Unknown { pid } => (OwnerKind::Unknown, None, Some(pid), None, None),
        };
        OwnerView {
            kind,
            label: match user.as_ref().filter(|_| kind == OwnerKind::Job && self.home.is_service) {
                Some(user) => format!("{user}'s {holder}"),
                None if kind == OwnerKind::Claim && self.home.is_service => {
                    format!("{holder}, outside the service")
                }
                None => holder.to_string(),
            },
            job,
            pid,
            name,
            user,
            whole: holder.whole,
            booked_bytes: holder.booked,
            used_bytes: holder.used,
        }
    }

    pub(super) fn status_view(&self) -> StatusView {
        let problems = [
            self.config.problem.clone(),
            self.exclusion_problem(),
            self.renumbering(),
            self.faulty.problem.clone(),
            self.users.problem.clone(),
            self.home_problem.clone(),
            self.warden.problem.clone(),
            self.sensor.fault.as_ref().map(ToString::to_string),
            self.journal.problem(),
            self.placement.stalled_by().map(str::to_owned),
            self.placement.claims_problem.clone(),
            self.observer.exporter_problem.clone(),
            self.observer.history_problem(),
        ];
        StatusView {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            started_ms: self.started,
            queued_jobs: self.queued().count(),
            running_jobs: self.running_jobs(),
            driver_version: self
                .sensor
                .inventory
                .as_ref()
                .and_then(|inventory| inventory.driver_version.clone()),
            problems: problems.into_iter().flatten().collect(),
            system: self.home.is_service,
            closes_ms: self.closes_at,
        }
    }
}
