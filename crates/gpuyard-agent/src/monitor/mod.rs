//! One sample of everything: the host, the GPUs, every gpuyard's jobs, and the processes outside them.

mod alone;
mod subjects;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use gpuyard_core::inventory::{DeviceKey, Inventory, XidTallies};
use gpuyard_core::job::{JobId, MoveTally};
use gpuyard_core::ledger::{Booking, Ledger, Owner, Tenant};
use gpuyard_core::metrics::usage::{Consumer, PodUse, Totals, Tracker};
use gpuyard_core::metrics::{Meter, Metrics, Sample};
use gpuyard_core::units::Millis;
use gpuyard_probe::counters::Counters;
use gpuyard_probe::host;
use serde::{Deserialize, Serialize};

pub use self::alone::Alone;
use self::subjects::Subjects;
use crate::attempt::Whereabouts;
use crate::claims::Folder;
use crate::config::Config;

/// This is what `metrics --json` prints, so users' programs rely on them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Snapshot {
    #[serde(flatten)]
    pub metrics: Metrics,
    pub jobs: Vec<Consumer>,
    pub processes: Vec<Consumer>,
    /// `None` while this user's daemon isn't running.
    pub queue: Option<Queue>,
    /// Those that its daemon has made since it started.
    #[serde(default)]
    pub moves: Vec<MoveTally>,
    /// Filled in by `kube node`.
    #[serde(skip)]
    pub pods: Vec<PodUse>,
    /// The attempt of each of `jobs`.
    #[serde(skip)]
    pub(crate) tokens: Vec<String>,
    /// Since the first sample.
    #[serde(skip)]
    pub(crate) network_bytes: Option<f64>,
    #[serde(skip)]
    pub(crate) disk_bytes: Option<f64>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Queue {
    pub running_jobs: usize,
    pub queued_jobs: usize,
    pub longest_wait_ms: Option<Millis>,
    #[serde(default)]
    pub moving_jobs: usize,
    #[serde(default)]
    pub suspended_jobs: usize,
}

/// What only a daemon knows.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Roster {
    /// In order of id.
    pub jobs: Vec<Entry>,
    pub queue: Queue,
    #[serde(default)]
    pub moves: Vec<MoveTally>,
    #[serde(default)]
    pub drained: BTreeSet<DeviceKey>,
    pub out_of_memory: BTreeMap<DeviceKey, u32>,
    /// What a monitor that has only just started can't have seen: each device's idle time and its Xids.
    pub idle: BTreeMap<DeviceKey, Millis>,
    pub xids: XidTallies,
}

/// A running job.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub id: JobId,
    pub user: String,
    /// Under the service.
    pub uid: Option<u32>,
    pub name: Option<String>,
    pub token: String,
    pub bookings: Vec<Booking>,
    pub whereabouts: Whereabouts,
    pub totals: Totals,
}

pub(crate) struct Input {
    pub inventory: Option<Inventory>,
    pub driver_problem: Option<String>,
    pub roster: Option<Roster>,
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
        let (at, roster, idle_after) =
            (now - self.started, input.roster.as_ref(), input.config.metrics.idle_after);
        let tenants = self.tenants(input);
        let settle =
            |inventory| self.ledger.settle(timestamp, inventory, &tenants, input.config.gpus.tolerance());
        let accounts = input.inventory.as_ref().map(settle).unwrap_or_default();

        let subjects = self.subjects.read(&tenants, roster, &accounts);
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
            out_of_memory: roster.map(|roster| &roster.out_of_memory),
        });

        let is_drained = |index| {
            let mut devices = input.inventory.iter().flat_map(|inventory| &inventory.devices);
            let gpu = devices.find(|device| device.index == index);
            roster.zip(gpu).is_some_and(|(roster, gpu)| roster.drained.contains(&gpu.key()))
        };
        metrics
            .gpus
            .iter_mut()
            .filter(|gpu| is_drained(gpu.index))
            .for_each(|gpu| gpu.concerns.push("drained".to_owned()));

        let seconds = (now - std::mem::replace(&mut self.sampled, now)).as_secs_f64();
        let grow = |total: &mut Option<f64>, rate: Option<f32>| {
            rate.into_iter().for_each(|rate| {
                *total.get_or_insert(0.0) += (f64::from(rate) * seconds * 1_048_576.0).round()
            });
            *total
        };
        Snapshot {
            network_bytes: grow(&mut self.network_bytes, metrics.system.network_bandwidth_mbps),
            disk_bytes: grow(&mut self.disk_bytes, metrics.system.disk_io_mbps),
            queue: roster.map(|roster| roster.queue),
            moves: roster.map(|roster| roster.moves.clone()).unwrap_or_default(),
            tokens: tenants.into_iter().map(|tenant| tenant.token).collect(),
            metrics,
            jobs,
            processes,
            pods: Vec::new(),
        }
    }

    /// Other daemons' jobs, then the roster's, so that a false claim on one of our pids loses.
    fn tenants(&mut self, input: &Input) -> Vec<Tenant> {
        let own = input.roster.as_ref().map_or(&[][..], |roster| &roster.jobs);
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
