//! The daemon's side of sampling: when a sample is due, the thread that takes it, and what comes back.
//!
//! Sensors, other processes' files and the history's disk can all block, so the loop only posts and collects.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gpuyard_api::metrics::{Queue, RunningJob, RunningJobs, Snapshot};
use gpuyard_core::inventory::{DeviceKey, Inventory};
use gpuyard_core::job::{JobId, JobState};
use gpuyard_core::metrics::history::Point;
use gpuyard_core::units::{Bytes, Millis};
use gpuyard_probe::Depth;

use super::{Daemon, IDLE_TICK, TICK, log};
use crate::formats::config;
use crate::formats::history::Recorder;
use crate::formats::home::Home;
use crate::monitor::exporter::Server;
use crate::monitor::{Input, Latest, Monitor};
use crate::sys::error::{Doing, Result};

/// An open driver keeps an administrator from resetting a GPU or reloading the module.
const RELEASE_DRIVER_AFTER: Duration = Duration::from_secs(600);
const LOOKS_LAST: Duration = Duration::from_secs(3);
/// A daemon that is killed loses this much of its jobs' totals at most.
const STORE_TOTALS_EVERY: Duration = Duration::from_secs(60);

pub struct Observer {
    inputs: SyncSender<Input>,
    latest: Latest,
    /// The last that the jobs have been told of.
    taken: Option<Arc<Snapshot>>,
    /// A sample that waits for the driver, and whether it has asked it.
    due: Option<bool>,
    needed_at: Instant,
    looked_at: Option<Instant>,
    stored_at: Instant,
    out_of_memory: BTreeMap<DeviceKey, u32>,
    exporter: Option<(config::Exporter, Server)>,
    pub exporter_problem: Option<String>,
    history_problem: Arc<Mutex<Option<String>>>,
}

impl Observer {
    pub fn start(home: &Home) -> Result<Self> {
        let ((inputs, posted), latest) = (mpsc::sync_channel::<Input>(1), Latest::default());
        let (results, mut recorder) = (latest.clone(), Recorder::new(home.history()));
        let history_problem = Arc::<Mutex<Option<String>>>::default();
        let complaints = history_problem.clone();
        let work = move || {
            let (mut monitor, mut last) = (Monitor::new(), None);
            for input in posted {
                let snapshot = monitor.sample(&input);
                let span = last.replace(Instant::now()).map(|last| last.elapsed().min(IDLE_TICK + TICK));
                let point = span.map(|span| Point::of(&snapshot.metrics, span.into()));
                results.publish(snapshot);
                let failure = point
                    .filter(|_| input.config.metrics.history)
                    .and_then(|point| recorder.record(point).err());
                _ = complaints
                    .lock()
                    .map(|mut told| *told = failure.map(|error| format!("no history is kept: {error}")));
            }
        };
        std::thread::Builder::new().name("gpuyard-metrics".to_owned()).spawn(work).doing("start a thread")?;
        Ok(Self {
            inputs,
            latest,
            taken: None,
            due: None,
            needed_at: Instant::now(),
            looked_at: None,
            stored_at: Instant::now(),
            out_of_memory: BTreeMap::new(),
            exporter: None,
            exporter_problem: None,
            history_problem,
        })
    }

    /// Whether anybody wants a sample every second.
    pub fn has_audience(&self) -> bool {
        self.exporter.is_some() || self.looked_at.is_some_and(|then| then.elapsed() < LOOKS_LAST)
    }

    pub fn snapshot(&self) -> Option<&Snapshot> {
        self.taken.as_deref()
    }

    pub fn history_problem(&self) -> Option<String> {
        self.history_problem.lock().ok()?.clone()
    }

    /// An address that is taken is tried again at every tick.
    pub fn configure_exporter(&mut self, wanted: &config::Exporter) {
        if self.exporter.as_ref().is_some_and(|(running, _)| running == wanted) {
            return;
        }
        self.exporter = None;
        let started = wanted.listen.as_ref().map(|address| {
            Server::start(address, wanted.dcgm.then(|| wanted.dcgm_host_label.clone()), self.latest.clone())
        });
        let problem = match started.transpose() {
            Ok(server) => {
                server
                    .iter()
                    .for_each(|server| log(format_args!("serving http://{}/metrics", server.address)));
                self.exporter = server.map(|server| (wanted.clone(), server));
                None
            }
            Err(error) => Some(format!("no metrics are served: {error}")),
        };
        problem.iter().filter(|_| problem != self.exporter_problem).for_each(log);
        self.exporter_problem = problem;
    }
}

impl Daemon {
    /// At each tick. A sample that the driver has kept waiting since the last goes ahead without it.
    pub(super) fn begin_sample(&mut self) {
        self.post_sample();
        self.retry_storing_faults();
        self.observer.configure_exporter(&self.config.current.exporter);
        if !self.jobs.is_empty()
            || self.observer.has_audience()
            || self.config.current.metrics.always
            || self.is_on_duty()
        {
            self.observer.needed_at = Instant::now();
        }
        // A reader with a thread stuck in the kernel can't die, and no other could take its place.
        let has_hung_gpu = self.sensor.inventory.iter().flat_map(|known| &known.devices).any(|gpu| gpu.stale);
        let reads_gpus =
            self.observer.needed_at.elapsed() < RELEASE_DRIVER_AFTER || self.sensor.is_busy() || has_hung_gpu;
        if reads_gpus {
            self.sensor.want_to_watch(if self.observer.exporter.is_some() {
                Depth::Activity
            } else {
                Depth::Sensors
            });
        } else {
            self.sensor.dismiss();
        }
        self.observer.due = Some(reads_gpus);
    }

    /// The service charges outside use, so it always watches, except while the server is drained for somebody to work on it.
    fn is_on_duty(&self) -> bool {
        self.home.is_service && self.closes_at.is_none_or(|closing| closing > crate::now())
    }

    /// At each turn.
    pub(super) fn observe(&mut self) {
        if !self.sensor.is_busy() {
            self.post_sample();
        }
        self.take_snapshot();
        if self.stopping.is_some() || self.observer.stored_at.elapsed() >= STORE_TOTALS_EVERY {
            self.observer.stored_at = Instant::now();
            self.retry_storing_faults();
            self.charge_running();
            self.journal.hurry_books();
        }
    }

    pub(super) fn note_look(&mut self) {
        if !self.observer.has_audience() && self.jobs.is_empty() {
            self.next_tick = Instant::now();
        }
        self.observer.looked_at = Some(Instant::now());
    }

    pub(super) fn note_client(&mut self) {
        self.observer.needed_at = Instant::now();
    }

    fn post_sample(&mut self) {
        let Some(reads_gpus) = self.observer.due.take() else { return };
        let (inventory, driver_problem) = self.sensor.for_watching(reads_gpus);
        let input = Input {
            inventory,
            driver_problem,
            running: Some(self.roster()),
            config: self.config.current.clone(),
        };
        // While the thread is stuck, samples are skipped, and their absence shows.
        _ = self.observer.inputs.try_send(input);
    }

    /// Tells the jobs what the latest sample found.
    pub(super) fn take_snapshot(&mut self) {
        let is_new = |latest: &Arc<Snapshot>| {
            self.observer.taken.as_ref().is_none_or(|taken| !Arc::ptr_eq(taken, latest))
        };
        let Some(snapshot) = self.observer.latest.get().map(|(_, snapshot)| snapshot).filter(is_new) else {
            return;
        };
        let mut news = Vec::new();
        for (token, usage) in snapshot.tokens.iter().zip(&snapshot.jobs).filter(|(_, usage)| usage.own) {
            let found = usage.job.and_then(|id| self.jobs.get_mut(&id).zip(self.watches.get_mut(&id)));
            if let Some((job, watch)) =
                found.filter(|(job, _)| job.attempt.as_ref().is_some_and(|attempt| attempt.token == *token))
            {
                watch.host_work.record(&job.totals, usage);
                (*job.totals, watch.usage) = (usage.totals.clone(), Some(Box::new(usage.clone())));
                if usage.totals.gpu_memory_peak_bytes > Some(Bytes::ZERO) {
                    watch.tell_of_gpu_use();
                }
                if let Some(warning) = watch.shims_warning()
                    && job.warn_for_shim(&warning)
                {
                    self.journal.changed(job.id);
                }
                // One that is moving or suspended is meant to stand still.
                if job.state == JobState::Running {
                    news.extend(
                        watch
                            .vigil
                            .observe(usage, self.config.current.notify.stall_after)
                            .into_iter()
                            .map(|found| (job.id, found)),
                    );
                } else {
                    watch.vigil = Default::default();
                }
            }
        }
        news.into_iter().for_each(|(id, (event, reason))| self.announce(id, event, Some(&reason)));
        self.account_for(&snapshot);
        self.observer.taken = Some(snapshot);
    }

    /// The job's output doesn't say which of its GPUs it was, so each counts it.
    pub(super) fn count_out_of_memory(&mut self, id: JobId) {
        let attempt = self.jobs.get(&id).and_then(|job| job.attempt.as_ref());
        for booking in attempt.iter().flat_map(|attempt| &attempt.grant.bookings) {
            *self.observer.out_of_memory.entry(booking.device.clone()).or_default() += 1;
        }
    }

    pub(super) fn roster(&mut self) -> RunningJobs {
        let running: Vec<JobId> = self.watches.keys().copied().collect();
        let entry = |id| {
            let (name, whereabouts) = (self.name_of_running(id), self.watches.get_mut(&id)?.locate().clone());
            let job = self.jobs.get(&id)?;
            let attempt = job.attempt.as_ref()?;
            let (token, bookings) = (attempt.token.clone(), attempt.grant.bookings.clone());
            Some(RunningJob {
                id,
                user: self.user_of(job),
                uid: job.uid(),
                name,
                token,
                bookings,
                whereabouts,
                totals: (*job.totals).clone(),
            })
        };
        let jobs = running.into_iter().filter_map(entry).collect();
        let mut queue = Queue {
            running_jobs: self.running_jobs(),
            moving_jobs: 0,
            suspended_jobs: 0,
            queued_jobs: 0,
            longest_wait_ms: None,
        };
        for job in self.jobs.values() {
            match job.state {
                JobState::Moving => queue.moving_jobs += 1,
                JobState::Suspended => queue.suspended_jobs += 1,
                JobState::Queued => {
                    queue.queued_jobs += 1;
                    queue.longest_wait_ms.get_or_insert_with(|| crate::now() - job.submitted);
                }
                _ => {}
            }
        }
        let sampled = self.observer.snapshot().map_or(&[][..], |snapshot| &snapshot.metrics.gpus);
        let idle = sampled
            .iter()
            .filter_map(|gpu| Some((DeviceKey(gpu.uuid.clone()?), Millis(gpu.idle_ms?))))
            .collect();
        let xids = self.sensor.inventory.as_ref().map(Inventory::xid_tallies).unwrap_or_default();
        RunningJobs {
            idle,
            xids,
            jobs,
            queue,
            moves: self.moves.tallies(),
            drained: self.drained(),
            out_of_memory: self.observer.out_of_memory.clone(),
        }
    }
}
