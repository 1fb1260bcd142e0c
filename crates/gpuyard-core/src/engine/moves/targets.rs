//! Whether a job can be moved now, and where to.

use std::collections::BTreeSet;

use crate::engine::Engine;
use crate::engine::placement::NODE;
use crate::engine::watch::Link;
use crate::inventory::{Device, DeviceKey};
use crate::job::{Job, JobState, MoveMethod};
use crate::ledger::Owner;
use crate::live::SelfTest;
use crate::moves::Movable;
use crate::request::Needs;
use crate::scheduler::{Grant, Wait};
use crate::text::count;
use crate::units::Bytes;

const MOST_GPUS_NAMED: usize = 256;

/// Why a job in this state, which isn't running, can't be moved.
pub(super) fn not_running(state: JobState) -> String {
    let verb = if matches!(state, JobState::Succeeded | JobState::Failed) { "has" } else { "is" };
    format!("it {verb} {state}")
}

impl Engine {
    /// The job as the rebalancer sees it, or why it can't be moved now.
    pub(super) fn movable(&self, job: &Job) -> Result<Movable, String> {
        let (JobState::Running, Some(attempt), Some(needs), Some(watch)) =
            (job.label(), job.attempt(), &job.needs, self.watches.get(&job.id))
        else {
            return Err(not_running(job.label()));
        };
        let gpu = attempt.grant.devices().next().ok_or("it has no GPU")?;
        if attempt.cancelling.is_some() {
            return Err("it is being cancelled".to_owned());
        }
        if watch.processes.client_is_stopped {
            return Err("its `gpuyard run` is stopped; resume it with `fg`".to_owned());
        }
        if watch.link != Link::Connected || !watch.processes.has_started {
            return Err("its shim can't be reached".to_owned());
        }
        let allowed = match job.options.means {
            MoveMethod::Never => {
                return Err("it was not started with --move restart or --move live".to_owned());
            }
            MoveMethod::Restart => needs.allowed.clone(),
            MoveMethod::Live => Some(self.restorable_on(job, gpu, Some(self.moves.self_test.as_ref()?))),
        };
        let holders = self.scheduler.accounts().flat_map(|account| &account.holders);
        let used: Vec<Bytes> = holders
            .filter(|holder| holder.owner == Owner::Job(job.id))
            .filter_map(|holder| holder.used)
            .collect();
        let shares =
            attempt.grant.bookings.iter().filter(|booking| !booking.whole).map(|booking| booking.bytes);
        let most = shares.chain(used.iter().copied()).max().unwrap_or_default();
        Ok(Movable {
            job: job.id,
            priority: job.options.priority,
            means: job.options.means,
            needs: Needs { allowed, mem: needs.mem.map(|mem| mem.max(most)), ..needs.clone() },
            bytes: used.into_iter().sum(),
            started: job.started.unwrap_or_default(),
        })
    }

    /// The GPUs that the driver could restore a job on that left `source`, which is one of them.
    fn restorable_on(
        &self,
        job: &Job,
        source: &DeviceKey,
        self_test: Option<&SelfTest>,
    ) -> BTreeSet<DeviceKey> {
        let mut gpus = BTreeSet::from([source.clone()]);
        let mask = job.attempt().and_then(|attempt| attempt.mask);
        let may_leave =
            self_test.zip(mask).is_some_and(|(test, mask)| test.can_move() && test.masks.contains(&mask));
        if may_leave
            && let Some(inventory) = self.driver.inventory()
            && let Some(own) = inventory.device(source)
        {
            let allowed = job.needs.as_ref().and_then(|needs| needs.allowed.as_ref());
            let alike = inventory.devices.iter().filter(|device| own.is_twin_of(device)).map(Device::key);
            gpus.extend(alike.filter(|key| allowed.is_none_or(|allowed| allowed.contains(key))));
        }
        gpus
    }

    /// `None` unless its process lives on. That has its RAM already.
    pub(in crate::engine) fn needs_to_resume(&self, job: &Job) -> Option<Needs> {
        let image = job.image()?;
        let needs = job.needs.clone()?;
        let self_test = self.moves.self_test.as_ref().ok().filter(|_| !image.is_pinned);
        let allowed = Some(self.restorable_on(job, &image.source, self_test));
        Some(Needs { allowed, mem: needs.mem.map(|mem| mem.max(image.room)), ram: Bytes::ZERO, ..needs })
    }

    /// For a live move. The mover checks the machine and the job's cgroup, and this what only the engine knows.
    pub(super) fn check_ram(&self, job: &Movable) -> Result<(), String> {
        let used = self.usage_of(job.job).and_then(|usage| usage.ram_bytes).unwrap_or_default();
        let free = self.scheduler.free_ram(NODE);
        let obstacle = match self.jobs.get(job.job).and_then(|job| job.request.ram) {
            Some(limit) if used + job.bytes > limit => format!("and its --ram is {limit}"),
            None if job.bytes > free => format!("of which {free} is free"),
            _ => return Ok(()),
        };
        Err(format!("its {} of GPU memory must pass through RAM, {obstacle}", job.bytes))
    }

    pub(in crate::engine) fn can_suspend(&self, job: &Job) -> bool {
        self.movable(job).is_ok_and(|job| job.means != MoveMethod::Live || self.check_ram(&job).is_ok())
    }

    /// The GPUs with these indexes, and their MIG instances.
    pub(super) fn named_gpus(&self, indexes: &[u32]) -> Result<Vec<&Device>, String> {
        if indexes.len() > MOST_GPUS_NAMED {
            return Err(format!("at most {MOST_GPUS_NAMED} GPUs can be named"));
        }
        let devices = self.scheduler.accounts().map(|account| &account.device);
        let devices: Vec<_> = devices.filter(|device| indexes.contains(&device.index)).collect();
        match indexes.iter().find(|index| !devices.iter().any(|device| device.index == **index)) {
            Some(index) => Err(format!("there is no GPU {index}; `gpuyard gpus` lists them")),
            None => Ok(devices),
        }
    }

    /// A place on the GPUs with these indexes, or with none given, on the best others.
    pub(super) fn target(&mut self, job: &Movable, indexes: &[u32]) -> Result<Grant, String> {
        let own = self.scheduler.grant_of(job.job).cloned().unwrap_or_default();
        let mut keys: BTreeSet<DeviceKey> = self.named_gpus(indexes)?.into_iter().map(Device::key).collect();
        let width = own.bookings.len();
        if indexes.is_empty() {
            keys = self
                .scheduler
                .accounts()
                .map(|account| account.key.clone())
                .filter(|key| !own.has(key))
                .collect();
        } else if indexes.len() != width || indexes.iter().collect::<BTreeSet<_>>().len() != width {
            return Err(format!("it has {}, so --to must name as many, each once", count(width, "GPU")));
        } else if own.devices().all(|key| keys.contains(key)) {
            return Ok(own);
        }
        let is_live = job.means == MoveMethod::Live;
        if is_live && let Ok(SelfTest { limit: Some(limit), .. }) = &self.moves.self_test {
            return Err(format!("a live job can only be suspended here, since {limit}"));
        }
        keys.retain(|key| job.needs.allowed.as_ref().is_none_or(|allowed| allowed.contains(key)));
        let needs = Needs { allowed: Some(keys), ..job.needs.clone() };
        if let Some(place) = self.scheduler.place_for(job.job, &needs, self.now.wall()) {
            return Ok(place);
        }
        Err(match self.scheduler.obstacles(job.job, &needs, self.now.wall()) {
            Some(Wait::Gpus { obstacles, .. }) if obstacles.is_empty() && is_live => {
                "a live move needs another GPU of the same model and size, which the job may use".to_owned()
            }
            Some(Wait::Gpus { obstacles, .. }) if obstacles.is_empty() => {
                format!("it needs {}, which it may use, and those aren't", needs.describe_gpus())
            }
            Some(wait @ (Wait::Gpus { .. } | Wait::Host { .. })) => format!("it {wait}"),
            Some(wait @ (Wait::Quota(..) | Wait::Reservation { .. })) => wait.to_string(),
            _ => "the room there is kept for a waiting job".to_owned(),
        })
    }
}
