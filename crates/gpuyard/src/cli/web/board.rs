//! What the page is told of one server.

use gpuyard_api::view::{JobView, ReservationView};
use gpuyard_core::job::{JobId, JobState};
use gpuyard_core::metrics::usage::Consumer;
use gpuyard_core::metrics::{self, GpuMetrics};
use gpuyard_core::units::{Bytes, Millis};
use serde::Serialize;

use crate::cli::report::text;
use crate::cli::servers::feed::Feed;
use crate::cli::{figures, table};

#[derive(Serialize, Default)]
pub struct Board {
    /// Its position among the page's.
    server: usize,
    /// Why nothing is known of it.
    unknown: Option<String>,
    daemon: Option<u32>,
    problem: Option<String>,
    gpus: Vec<Gpu>,
    jobs: Vec<Job>,
    queued: usize,
    reservations: Vec<ReservationView>,
}

#[derive(Serialize)]
struct Gpu {
    label: String,
    index: u32,
    model: Option<String>,
    busy: Option<f32>,
    used: Option<Bytes>,
    booked: Option<u64>,
    total: Option<Bytes>,
    trouble: Option<String>,
    is_faulty: bool,
    holders: Vec<Holder>,
}

#[derive(Serialize)]
struct Holder {
    /// Of a job in this queue.
    job: Option<JobId>,
    user: Option<String>,
    name: Option<String>,
    since: Option<Millis>,
    used: Option<Bytes>,
}

#[derive(Serialize)]
pub struct Job {
    id: JobId,
    name: String,
    user: String,
    state: JobState,
    is_held: bool,
    is_mine: bool,
    gpus: Vec<u32>,
    wanted_gpus: Option<u32>,
    note: Option<String>,
    is_warning: bool,
    used: Option<Bytes>,
    booked: Option<Bytes>,
    busy: Option<f32>,
    submitted: Millis,
    /// For a job that has yet to start or end, these and its GPUs are estimates.
    start: Option<Millis>,
    end: Option<Millis>,
}

impl Job {
    /// `viewer` is the user's uid on that server, where that is known.
    pub fn of(mut job: JobView, viewer: Option<u32>, is_public: bool) -> Self {
        if is_public {
            job.redact();
        }
        let training = job.training.as_ref().map(text::live);
        let alarm = training.clone().and_then(|(text, is_alarm)| is_alarm.then_some(text));
        let idle =
            job.held_idle.then(|| format!("its GPU has been {}", figures::idleness(job.totals.idle_ms)));
        let warning = alarm
            .or(idle)
            .or(figures::unused_gpus(&job))
            .or(job.warnings.last().cloned())
            .filter(|_| job.reason.is_none());
        let command = (!job.redacted).then(|| table::shortened(&table::command(&job), 200));
        let waits = job.state == JobState::Queued;
        Self {
            id: job.id,
            is_held: job.held,
            is_mine: !job.redacted && job.uid.zip(viewer).is_none_or(|(owner, viewer)| owner == viewer),
            wanted_gpus: job.request.gpus,
            is_warning: warning.is_some(),
            note: job.reason.or(warning).or(training.map(|(text, _)| text)).or(command),
            used: job.gpu_memory_used_bytes,
            booked: job.booked_bytes.filter(|_| !job.books_whole_gpus),
            busy: job.gpu_utilization_percent,
            submitted: job.submitted_ms,
            start: if waits { job.estimated_start_ms } else { job.started_ms },
            end: job.ended_ms.or(job.estimated_end_ms),
            gpus: if waits { job.estimated_gpus } else { job.gpus },
            name: job.name,
            user: job.user,
            state: job.state,
        }
    }
}

fn holders<'a>(gpu: &GpuMetrics, consumers: impl Iterator<Item = &'a Consumer>) -> Vec<Holder> {
    let holder = |who: &Consumer| {
        let used = who.gpus.iter().find(|on| on.label() == figures::label(gpu))?.memory_bytes;
        // A job's name comes with the job, which may have been redacted.
        let (job, name) = if who.own { (who.job, None) } else { (None, who.name.clone()) };
        Some(Holder { job, user: who.user.clone(), name, since: who.started_ms, used })
    };
    consumers.filter_map(holder).collect()
}

impl Board {
    pub fn of(server: usize, feed: Result<Feed, String>, is_public: bool) -> Self {
        let Feed { daemon, uid, top } = match feed {
            Ok(feed) => feed,
            // What `ssh` says can name the accounts and hosts of whoever runs the page.
            Err(_) if is_public => {
                return Self { server, unknown: Some("it does not answer".to_owned()), ..Self::default() };
            }
            Err(problem) => return Self { server, unknown: Some(problem), ..Self::default() },
        };
        let mut board = Self {
            server,
            daemon,
            queued: top.queued_jobs,
            reservations: top.reservations,
            ..Self::default()
        };
        board.jobs = top.jobs.into_iter().map(|job| Job::of(job, uid, is_public)).collect();
        let Some(snapshot) = &top.snapshot else {
            board.problem = Some("its GPUs have not been read yet".to_owned());
            return board;
        };
        board.problem = snapshot.metrics.driver_problem.clone();
        for gpu in metrics::devices(&snapshot.metrics.gpus) {
            let (trouble, is_faulty) = figures::trouble(gpu).unzip();
            board.gpus.push(Gpu {
                label: figures::label(gpu).to_string(),
                index: gpu.index,
                model: gpu
                    .name
                    .as_deref()
                    .map(|name| figures::model(name, gpu.mig_slot.is_some()).to_owned()),
                busy: gpu.utilization_percent,
                used: gpu.memory_bytes.map(|memory| memory.used()),
                booked: gpu.booked_bytes,
                total: gpu.memory_bytes.map(|memory| memory.total),
                trouble,
                is_faulty: is_faulty == Some(true),
                holders: holders(gpu, snapshot.jobs.iter().chain(&snapshot.processes)),
            });
        }
        board
    }
}
