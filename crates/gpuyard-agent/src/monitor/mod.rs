//! One sample of everything: the host, the GPUs, every gpuyard's jobs, and the processes outside them.

pub mod exporter;
mod standalone;
mod subjects;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use gpuyard_api::metrics::{RunningJobs, Snapshot};
use gpuyard_core::guard::Counted;
use gpuyard_core::inventory::{DeviceKey, Inventory};
use gpuyard_core::ledger::{Ledger, Owner, Tenant};
use gpuyard_core::metrics::usage::Tracker;
use gpuyard_core::metrics::{Meter, Sample};
use gpuyard_probe::counters::Counters;
use gpuyard_probe::host;

pub use self::standalone::StandaloneMonitor;
use self::subjects::Subjects;
use crate::formats::attempt::WhereaboutsExt;
use crate::formats::claims::Folder;
use crate::formats::config::Config;

pub(crate) struct Input {
    pub inventory: Option<Inventory>,
    pub driver_problem: Option<String>,
    pub running: Option<RunningJobs>,
    /// By guards that are no daemon's.
    pub counted: Option<BTreeMap<DeviceKey, Counted>>,
    pub config: Config,
}

/// The last snapshot and when it was taken, for other threads.
#[derive(Clone, Default)]
pub struct Latest(Arc<Mutex<Option<Taken>>>);

type Taken = (Instant, Arc<Snapshot>);

impl Latest {
    pub fn publish(&self, snapshot: Snapshot) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some((Instant::now(), Arc::new(snapshot)));
    }

    pub(crate) fn get(&self) -> Option<Taken> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

pub(crate) struct Monitor {
    started: Instant,
    sampled: Instant,
    counters: Counters,
    meter: Meter,
    ledger: Ledger,
    tracker: Tracker,
    subjects: Subjects,
    users: BTreeMap<u32, String>,
    network_bytes: Option<f64>,
    disk_bytes: Option<f64>,
}

impl Monitor {
    pub fn new() -> Self {
        Self {
            started: Instant::now(),
            sampled: Instant::now(),
            counters: Counters::default(),
            meter: Meter::new(host::name()),
            ledger: Ledger::default(),
            tracker: Tracker::default(),
            subjects: Subjects::default(),
            users: BTreeMap::new(),
            network_bytes: None,
            disk_bytes: None,
        }
    }

    pub fn sample(&mut self, input: &Input) -> Snapshot {
        let (now, timestamp, host) = (Instant::now(), crate::now(), self.counters.read());
        let (at, running, idle_after) =
            (now - self.started, input.running.as_ref(), input.config.metrics.idle_after);
        let tenants = self.tenants(input);
        let settle =
            |inventory| self.ledger.settle(timestamp, inventory, &tenants, input.config.gpus.tolerance());
        let accounts = input.inventory.as_ref().map(settle).unwrap_or_default();

        let subjects = self.subjects.read(&tenants, running, &accounts);
        let mut jobs = self.tracker.measure(at, &accounts, subjects, idle_after);
        let processes = jobs.split_off(tenants.len());
        self.meter.idle_after = idle_after;
        let mut metrics = self.meter.measure(Sample {
            at,
            timestamp,
            host,
            inventory: input.inventory.as_ref(),
            driver_problem: input.driver_problem.clone(),
            accounts: Some(&accounts),
            out_of_memory: running.map(|running| &running.out_of_memory),
            counted: input.counted.as_ref().or(running.map(|running| &running.counted)),
        });

        let is_drained = |index| {
            let mut devices = input.inventory.iter().flat_map(|inventory| &inventory.devices);
            let gpu = devices.find(|device| device.index == index);
            running.zip(gpu).is_some_and(|(running, gpu)| running.drained.contains(&gpu.key()))
        };
        for gpu in metrics.gpus.iter_mut().filter(|gpu| is_drained(gpu.index)) {
            gpu.concerns.push("drained".to_owned());
        }

        let seconds = (now - std::mem::replace(&mut self.sampled, now)).as_secs_f64();
        let grow = |total: &mut Option<f64>, rate: Option<f32>| {
            if let Some(rate) = rate {
                *total.get_or_insert(0.0) += (f64::from(rate) * seconds * 1_048_576.0).round()
            }
            *total
        };
        Snapshot {
            network_bytes: grow(&mut self.network_bytes, metrics.system.network_bandwidth_mbps),
            disk_bytes: grow(&mut self.disk_bytes, metrics.system.disk_io_mbps),
            queue: running.map(|running| running.queue),
            moves: running.map(|running| running.moves.clone()).unwrap_or_default(),
            tokens: tenants.into_iter().map(|tenant| tenant.token).collect(),
            metrics,
            jobs,
            processes,
            pods: Vec::new(),
        }
    }

    /// Other daemons' jobs, then our own, so that a false claim on one of our pids loses.
    fn tenants(&mut self, input: &Input) -> Vec<Tenant> {
        let own = input.running.as_ref().map_or(&[][..], |running| &running.jobs);
        let has_gpus = input.inventory.as_ref().is_some_and(|inventory| !inventory.devices.is_empty());
        let folder = has_gpus.then(|| Folder::open_existing(&input.config.gpus.claims_dir).ok()).flatten();
        let tokens: BTreeSet<&str> = own.iter().map(|job| job.token.as_str()).collect();
        let is_own = |token: &str| tokens.contains(token);
        let mut tenants = folder.map(|folder| folder.read(is_own, &mut self.users)).unwrap_or_default();
        // Containers that share the folder may have different GPUs.
        let here: BTreeSet<_> =
            input.inventory.iter().flat_map(|known| &known.devices).map(|gpu| gpu.key()).collect();
        tenants.retain(|tenant| tenant.bookings.iter().any(|booking| here.contains(&booking.device)));
        tenants.sort_by(|one, other| one.token.cmp(&other.token));
        tenants.extend(own.iter().map(|job| Tenant {
            token: job.token.clone(),
            owner: Owner::Job(job.id),
            bookings: job.bookings.clone(),
            roots: job.whereabouts.roots(),
        }));
        tenants
    }
}
