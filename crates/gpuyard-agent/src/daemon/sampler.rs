//! When a sample is due, the thread that takes it, and the exporter that serves it.
//!
//! Sensors, other processes' files and the history's disk can all block, so the loop only posts and collects.

use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gpuyard_api::metrics::{Queue, RunningJob, RunningJobs, Snapshot};
use gpuyard_api::protocol::Request;
use gpuyard_core::engine::{Engine, Event};
use gpuyard_core::inventory::{DeviceKey, Inventory};
use gpuyard_core::job::{Job, JobState};
use gpuyard_core::metrics::history::Point;
use gpuyard_core::units::Millis;
use gpuyard_probe::Depth;

use super::attempts::Attempts;
use super::instance::IDLE_TICK;
use super::machine::Machine;
use super::shared::Shared;
use crate::formats::config;
use crate::formats::history::Recorder;
use crate::formats::home::Home;
use crate::monitor::exporter::Server;
use crate::monitor::{Input, Latest, Monitor};
use crate::sys::error::{Doing, Result};

/// An open driver keeps an administrator from resetting a GPU or reloading the module.
const RELEASE_DRIVER_AFTER: Duration = Duration::from_secs(600);
/// How long after a request from `top` samples are taken every second.
const TOP_LINGERS: Duration = Duration::from_secs(3);
/// A sample after a longer gap says nothing of the gap.
const LONGEST_INTERVAL: Duration = IDLE_TICK.saturating_add(Duration::from_secs(1));

pub struct Sampler {
    inputs: SyncSender<Input>,
    latest: Latest,
    /// The last that the engine has been told of.
    taken: Option<Arc<Snapshot>>,
    due: Option<Due>,
    needed_at: Instant,
    top_asked_at: Option<Instant>,
    exporter: Option<(config::Exporter, Server)>,
    exporter_problem: Option<String>,
    history_problem: Arc<Mutex<Option<String>>>,
}

/// A sample that waits for the driver.
struct Due {
    has_asked_driver: bool,
}

fn take_samples(
    inputs: Receiver<Input>,
    latest: Latest,
    mut recorder: Recorder,
    problem: Arc<Mutex<Option<String>>>,
) {
    let mut monitor = Monitor::new();
    let mut last = None;
    for input in inputs {
        let snapshot = monitor.sample(&input);
        let span = last.replace(Instant::now()).map(|last| last.elapsed().min(LONGEST_INTERVAL));
        let point = span.map(|span| Point::of(&snapshot.metrics, span.into()));
        latest.publish(snapshot);
        let failure =
            point.filter(|_| input.config.metrics.history).and_then(|point| recorder.record(point).err());
        if let Ok(mut problem) = problem.lock() {
            *problem = failure.map(|error| format!("no history is kept: {error}"));
        }
    }
}

impl Sampler {
    pub fn start(home: &Home) -> Result<Self> {
        let (inputs, posted) = mpsc::sync_channel(1);
        let sampler = Self {
            inputs,
            latest: Latest::default(),
            taken: None,
            due: None,
            needed_at: Instant::now(),
            top_asked_at: None,
            exporter: None,
            exporter_problem: None,
            history_problem: Arc::default(),
        };
        let latest = sampler.latest.clone();
        let problem = sampler.history_problem.clone();
        let recorder = Recorder::new(home.history());
        let thread = std::thread::Builder::new().name("gpuyard-metrics".to_owned());
        thread.spawn(move || take_samples(posted, latest, recorder, problem)).doing("start a thread")?;
        Ok(sampler)
    }

    /// Whether anybody wants a sample every second.
    pub fn has_audience(&self) -> bool {
        self.exporter.is_some() || self.top_asked_at.is_some_and(|then| then.elapsed() < TOP_LINGERS)
    }

    pub fn snapshot(&self) -> Option<&Snapshot> {
        self.taken.as_deref()
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        let history = self.history_problem.lock().ok().and_then(|problem| problem.clone());
        self.exporter_problem.clone().into_iter().chain(history)
    }

    pub fn note_request(&mut self, request: &Request) {
        if let Request::TopSnapshot = request {
            self.top_asked_at = Some(Instant::now());
        }
        if !matches!(request, Request::RunningJobs | Request::Status) {
            self.needed_at = Instant::now();
        }
    }

    /// An address that is taken is tried again at every tick.
    pub fn configure_exporter(&mut self, wanted: &config::Exporter) {
        if self.exporter.as_ref().is_some_and(|(running, _)| running == wanted) {
            return;
        }
        self.exporter = None;
        let earlier_problem = self.exporter_problem.take();
        let Some(address) = &wanted.listen else { return };
        match Server::start(address, wanted.dcgm.then(|| wanted.dcgm_host_label.clone()), self.latest.clone())
        {
            Ok(server) => {
                tracing::info!("serving http://{}/metrics", server.address);
                self.exporter = Some((wanted.clone(), server));
            }
            Err(error) => {
                let problem = format!("no metrics are served: {error}");
                if earlier_problem.as_ref() != Some(&problem) {
                    tracing::warn!("{problem}");
                }
                self.exporter_problem = Some(problem);
            }
        }
    }

    /// At each tick. A sample that the driver has kept waiting since the last goes ahead without it.
    pub fn begin_sample(&mut self, shared: Shared, machine: &mut Machine, attempts: &Attempts) {
        self.post(shared, machine, attempts);
        self.configure_exporter(&shared.config().exporter);
        // The service charges outside use, so it always watches, except while it is drained for somebody to work on it.
        let is_on_duty = shared.home().is_service
            && shared.engine.closes_at().is_none_or(|closing| closing > crate::now());
        if !shared.engine.jobs().is_empty()
            || self.has_audience()
            || shared.config().metrics.always
            || is_on_duty
        {
            self.needed_at = Instant::now();
        }
        let reads_gpus = self.needed_at.elapsed() < RELEASE_DRIVER_AFTER || !machine.may_release_driver();
        if reads_gpus {
            machine.want_sensors(if self.exporter.is_some() { Depth::Activity } else { Depth::Sensors });
        } else {
            machine.release_driver();
        }
        self.due = Some(Due { has_asked_driver: reads_gpus });
    }

    /// At each turn.
    pub fn post_if_read(&mut self, shared: Shared, machine: &Machine, attempts: &Attempts) {
        if !machine.is_reading() {
            self.post(shared, machine, attempts);
        }
    }

    fn post(&mut self, shared: Shared, machine: &Machine, attempts: &Attempts) {
        let Some(Due { has_asked_driver }) = self.due.take() else { return };
        let (inventory, driver_problem) = machine.for_sample(has_asked_driver);
        let running = Some(self.running_jobs(shared, attempts));
        // While the thread is stuck, samples are skipped, and their absence shows.
        _ = self.inputs.try_send(Input {
            counted: None,
            inventory,
            driver_problem,
            running,
            config: shared.config().clone(),
        });
    }

    /// `None` unless the thread has a new one.
    pub fn take_sample(&mut self) -> Option<Event> {
        let (_, snapshot) = self.latest.get()?;
        if self.taken.as_ref().is_some_and(|taken| Arc::ptr_eq(taken, &snapshot)) {
            return None;
        }
        let jobs = snapshot.tokens.iter().cloned().zip(snapshot.jobs.iter().cloned()).collect();
        let sample = Event::Sample { jobs, processes: snapshot.processes.clone() };
        self.taken = Some(snapshot);
        Some(sample)
    }

    /// What a sample needs that only the daemon knows.
    pub fn running_jobs(&self, shared: Shared, attempts: &Attempts) -> RunningJobs {
        let engine = shared.engine;
        let describe = |job: &Job| {
            let attempt = job.attempt()?;
            Some(RunningJob {
                id: job.id,
                user: engine.users().owner_name(job),
                uid: job.uid(),
                name: attempts.public_name(shared, job),
                token: attempt.token.clone(),
                bookings: attempt.grant.bookings.clone(),
                whereabouts: attempts.whereabouts(&attempt.token)?.clone(),
                totals: (*job.totals).clone(),
            })
        };
        let sampled = self.snapshot().map_or(&[][..], |snapshot| &snapshot.metrics.gpus);
        RunningJobs {
            jobs: engine.started_jobs().filter_map(|job| describe(job)).collect(),
            queue: count_queue(engine),
            moves: engine.move_tallies(),
            drained: engine.drained(),
            out_of_memory: engine.out_of_memory_counts().clone(),
            counted: engine.counted().clone(),
            idle: sampled
                .iter()
                .filter_map(|gpu| Some((DeviceKey(gpu.uuid.clone()?), Millis(gpu.idle_ms?))))
                .collect(),
            xids: engine.driver().inventory().map(Inventory::xid_tallies).unwrap_or_default(),
        }
    }
}

/// The running jobs include those that are moving.
pub fn count_queue(engine: &Engine) -> Queue {
    let mut queue =
        Queue { running_jobs: 0, moving_jobs: 0, suspended_jobs: 0, queued_jobs: 0, longest_wait_ms: None };
    for job in engine.jobs().all() {
        queue.running_jobs += usize::from(job.state().is_placed());
        match job.label() {
            JobState::Moving => queue.moving_jobs += 1,
            JobState::Suspended => queue.suspended_jobs += 1,
            JobState::Queued => {
                queue.queued_jobs += 1;
                queue.longest_wait_ms.get_or_insert_with(|| crate::now() - job.submitted);
            }
            _ => {}
        }
    }
    queue
}
