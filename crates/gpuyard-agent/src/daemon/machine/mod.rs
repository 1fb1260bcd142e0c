//! Reading the machine for the engine: its GPUs through the driver's reader, its CPUs and RAM, and its processes.

mod capacity;
mod faults;
mod logins;

use std::time::Instant;

use gpuyard_api::library_path::LibraryPath;
use gpuyard_core::engine::{Engine, Event, HostReading, RamReading};
use gpuyard_core::guard::DriverLimit;
use gpuyard_core::inventory::Inventory;
use gpuyard_core::job::JobId;
use gpuyard_core::ledger::{Owner, Tenant};
use gpuyard_core::process::ProcessId;
use gpuyard_core::units::MilliCpus;
use gpuyard_probe::counters::Counters;
use gpuyard_probe::process::ProcessIdExt;
use gpuyard_probe::{Depth, host};

pub use self::capacity::{Capacity, covers_ours, exceeds_ours, would_restrict};
use self::faults::StoredFaults;
use super::poller::Source;
use super::shared::Shared;
use super::site::Site;
use crate::helpers::driver::{Sensor, load_library_path, store_library_path};
use crate::helpers::mover::self_test;
use crate::sys::clock;

pub struct Machine {
    logins: logins::LoginFence,
    sensor: Sensor,
    faults: StoredFaults,
    has_stored_library_path: bool,
    counters: Counters,
    capacity: Capacity,
}

impl Machine {
    pub fn new(site: &Site) -> Self {
        let mut sensor = Sensor::default();
        let faults = StoredFaults::load(site, &mut sensor);
        let remembered = load_library_path(&site.home().library_path());
        if !site.home().is_service && !remembered.is_empty() {
            sensor.offer_library_path(remembered.if_it_has_the_driver());
        }
        sensor.want();
        Self {
            logins: Default::default(),
            sensor,
            faults,
            has_stored_library_path: false,
            counters: Counters::default(),
            capacity: Capacity::new(),
        }
    }

    pub fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    pub fn keep_logins_off(&mut self, site: &Site) {
        self.logins.follow(site.home().is_service && site.config().service.jobs_only);
    }

    pub fn logins_problem(&self) -> Option<&str> {
        self.logins.problem()
    }

    pub fn problem(&self) -> Option<&str> {
        self.faults.problem()
    }

    pub fn next_wake(&self) -> Option<Instant> {
        self.sensor.next_wake()
    }

    /// `shims` gives each running job's, where that is known yet.
    pub fn read_host(
        &mut self,
        engine: &Engine,
        shims: impl FnOnce() -> Vec<Option<ProcessId>>,
    ) -> HostReading {
        let cpus = host::allowed_cpus().len().max(1);
        let (ram, quota) = self.counters.allowance();
        self.capacity.count_processes(engine.scheduler().order().next().is_some(), shims);
        HostReading {
            cpus: MilliCpus::cores(quota.map_or(cpus, |quota| cpus.min(quota.ceil() as usize)) as u64),
            ram: ram.map(|ram| RamReading {
                total: ram.total,
                available: ram.total - ram.used,
                is_under_pressure: ram.is_under_pressure(),
            }),
            capacity: self.capacity.most_running(),
        }
    }

    pub fn find_client(&self, job: JobId, client: ProcessId) -> Option<Event> {
        if !client.is_visible() {
            Some(Event::ClientUnseen(job))
        } else if !client.is_alive() {
            Some(Event::ClientLeft(job))
        } else {
            None
        }
    }

    pub fn want_reading(&mut self) {
        self.sensor.want();
    }

    /// For a sample.
    pub fn want_sensors(&mut self, depth: Depth) {
        self.sensor.want_to_watch(depth);
    }

    pub fn ask_driver(&mut self, shared: Shared) {
        let deadline = shared.config().gpus.driver_deadline;
        self.sensor.ask_if_wanted(deadline, |socket| shared.poller.watch(socket, Source::Driver));
    }

    pub fn is_reading(&self) -> bool {
        self.sensor.is_busy()
    }

    pub fn limit(&mut self, limit: DriverLimit) {
        self.sensor.limit(limit);
    }

    /// Gives the driver's answers to limits. A reading is kept for [`Self::take_reading`].
    pub fn receive(&mut self) -> Vec<Event> {
        self.sensor.receive();
        let results = self.sensor.take_limit_results().into_iter();
        results.map(|(limit, result)| Event::LimitedInDriver(limit, result)).collect()
    }

    /// The driver's answer, or its silence past the deadline, if that is new.
    pub fn take_reading(&mut self, site: &Site) -> Option<Event> {
        self.sensor.enforce_deadline();
        let asked = clock::moment_of(self.sensor.take_answer()?);
        self.remember_library_path(site);
        self.faults.store(site, &self.sensor);
        let result = match &self.sensor.fault {
            Some(fault) => Err(fault.to_string()),
            None => Ok(self.sensor.inventory.clone()?),
        };
        Some(Event::Reading { asked, result })
    }

    pub fn retry_storing_faults(&mut self, site: &Site) {
        if self.faults.problem().is_some() {
            self.faults.store(site, &self.sensor);
        }
    }

    /// The last good reading for a sample, all marked stale if there should have been a newer one, and why.
    pub fn for_sample(&self, is_current: bool) -> (Option<Inventory>, Option<String>) {
        self.sensor.for_watching(is_current)
    }

    /// A reader with a thread stuck in the kernel can't die, and no other could take its place.
    pub fn may_release_driver(&self) -> bool {
        !self.sensor.is_busy()
            && !self.sensor.inventory.iter().flat_map(|known| &known.devices).any(|gpu| gpu.stale)
    }

    pub fn release_driver(&mut self) {
        self.sensor.dismiss();
    }

    /// `doctor` writes the result, so it is read whenever it may matter.
    pub fn read_self_test(&self, site: &Site) -> Option<Event> {
        Some(Event::SelfTest(self_test::require(site.home(), self.sensor.inventory.as_ref()?)))
    }

    /// The names of those who have a process or a claim on a GPU.
    pub fn users_on_gpus<'a>(&'a self, claims: &'a [Tenant]) -> impl Iterator<Item = &'a str> {
        let devices = self.sensor.inventory.iter().flat_map(|inventory| &inventory.devices);
        let processes = devices.flat_map(|device| device.processes.iter().flatten());
        let claimants = claims.iter().filter_map(|claim| match &claim.owner {
            Owner::Claim { user, .. } => Some(user.as_str()),
            _ => None,
        });
        processes.filter_map(|process| Some(process.local.as_ref()?.user.as_str())).chain(claimants)
    }

    pub fn library_path(&self) -> LibraryPath {
        self.sensor.library_path()
    }

    /// Has a client's library path tried, unless the driver has been found. The service's driver is root's to choose.
    pub fn offer_library_path(&mut self, site: &Site, path: Option<&LibraryPath>) -> Option<Event> {
        let path = path.filter(|_| !site.home().is_service && !self.sensor.has_seen_gpus())?;
        self.sensor.offer_library_path(path.clone().if_it_has_the_driver()).then_some(Event::DriverSought)
    }

    /// The next daemon may be started by a shell that lacks it, as by cron.
    fn remember_library_path(&mut self, site: &Site) {
        if !site.home().is_service && !self.has_stored_library_path && self.sensor.has_seen_gpus() {
            let path = self.sensor.library_path().if_it_has_the_driver();
            self.has_stored_library_path = store_library_path(&path, &site.home().library_path()).is_ok();
        }
    }
}
