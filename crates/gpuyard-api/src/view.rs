//! What the daemon tells of jobs and GPUs. These are the objects that `--json` prints, so users' programs rely on them.

use gpuyard_core::inventory::{ComputeMode, Link, Vendor};
use gpuyard_core::job::{JobId, JobState, MoveMethod, MoveRecord};
use gpuyard_core::metrics::usage::Totals;
use gpuyard_core::moves::Purpose;
use gpuyard_core::phases::Training;
use gpuyard_core::selector::Selector;
use gpuyard_core::signal::Signal;
use gpuyard_core::units::{Bytes, Millis};
use serde::{Deserialize, Serialize};

use crate::metrics::Snapshot;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobView {
    pub id: JobId,
    /// As the user names it, if it was reached as another server.
    #[serde(default)]
    pub server: Option<String>,
    #[serde(default)]
    pub uuid: Option<uuid::Uuid>,
    pub name: String,
    pub user: String,
    /// Its owner's, under the system service.
    #[serde(default)]
    pub uid: Option<u32>,
    /// It is another user's, so its command, folder, warnings and training are left out.
    #[serde(default)]
    pub redacted: bool,
    /// Any user may know its name.
    #[serde(default)]
    pub is_named: bool,
    pub state: JobState,
    pub gpus: Vec<u32>,
    pub gpu_uuids: Vec<Option<String>>,
    /// The slot of its MIG instance, if it has one.
    pub mig_slot: Option<u32>,
    /// Why it got those GPUs.
    pub placement: Option<String>,
    pub exit_code: Option<i32>,
    /// Why it waits, or why it ended as it did.
    pub reason: Option<String>,
    pub warnings: Vec<String>,
    /// From 1, among the jobs that are ready to start.
    pub position: Option<usize>,
    /// When it will probably start, if it waits and that can be known.
    #[serde(default)]
    pub estimated_start_ms: Option<Millis>,
    /// The GPUs that it would then get.
    #[serde(default)]
    pub estimated_gpus: Vec<u32>,
    #[serde(default)]
    pub estimated_end_ms: Option<Millis>,
    pub command: Vec<String>,
    pub cwd: String,
    /// `None` outside a git checkout.
    #[serde(default)]
    pub code: Option<CodeView>,
    pub foreground: bool,
    pub priority: i32,
    #[serde(default)]
    pub group: Option<String>,
    #[serde(default)]
    pub project: Option<String>,
    #[serde(default)]
    pub held: bool,
    /// For a task of a Slurm script's array, its first job.
    #[serde(default)]
    pub array: Option<JobId>,
    /// It was running before `adopt` made a job of it.
    #[serde(default)]
    pub adopted: bool,
    pub request: RequestView,
    pub restarts: u32,
    /// Its last few, oldest first. One that is under way has no outcome.
    #[serde(default)]
    pub moves: Vec<MoveRecord>,
    /// What it has on each GPU now. For a job that waits or has ended, the share that it will get or last had.
    #[serde(default)]
    pub booked_bytes: Option<Bytes>,
    #[serde(default)]
    pub books_whole_gpus: bool,
    /// With `--mem auto`, what it books and why.
    #[serde(default)]
    pub sizing: Option<String>,
    /// The guard holds, or held, its current or last attempt.
    #[serde(default)]
    pub guarded: bool,
    /// Why not.
    #[serde(default)]
    pub unguarded_reason: Option<String>,
    pub gpu_memory_used_bytes: Option<Bytes>,
    pub gpu_utilization_percent: Option<f32>,
    /// Its first few processes, as of the last sample.
    pub pids: Vec<u32>,
    pub cpu_cores: Option<f32>,
    pub ram_bytes: Option<Bytes>,
    pub held_idle: bool,
    /// Those of its GPUs that it leaves alone while it computes on others.
    #[serde(default)]
    pub unused_gpus: Vec<u32>,
    /// While its hook sees it train.
    #[serde(default)]
    pub training: Option<Training>,
    /// Of its current or last attempt.
    pub totals: Totals,
    /// A `--mem` that would have been enough, going by its peak.
    pub suggested_mem_bytes: Option<Bytes>,
    pub submitted_ms: Millis,
    pub started_ms: Option<Millis>,
    /// How long it ran before it was last restarted for a move.
    #[serde(default)]
    pub earlier_runs_ms: Millis,
    pub ended_ms: Option<Millis>,
    /// How much of its output was kept, once an attempt has ended.
    pub log_bytes: Option<Bytes>,
    /// How much of the end of its output the disk never took.
    #[serde(default)]
    pub unwritten_bytes: Option<Bytes>,
    /// The path of its `--output`.
    #[serde(default)]
    pub output: Option<String>,
}

impl JobView {
    /// Leaves what any user may know.
    pub fn redact(&mut self) {
        self.redacted = true;
        self.command.clear();
        self.cwd.clear();
        self.output = None;
        self.code = None;
        if !self.is_named {
            self.name.clear();
        }
        // These can quote the command, or what it printed.
        self.warnings.clear();
        self.training = None;
        self.reason.take_if(|_| self.state.is_final());
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RequestView {
    pub gpus: Option<u32>,
    pub mem_bytes: Option<Bytes>,
    #[serde(default)]
    pub mem_auto: bool,
    pub models: Vec<String>,
    #[serde(default)]
    pub pin: Vec<Selector>,
    #[serde(default)]
    pub exclude: Vec<Selector>,
    pub cpus: Option<f64>,
    pub ram_bytes: Option<Bytes>,
    pub time_ms: Option<Millis>,
    pub after: Vec<JobId>,
    #[serde(default)]
    pub after_groups: Vec<String>,
    pub retries: u32,
    #[serde(default, rename = "move")]
    pub means: MoveMethod,
    #[serde(default)]
    pub signal: Option<Signal>,
    #[serde(default)]
    pub grace_ms: Option<Millis>,
    #[serde(default)]
    pub begin_ms: Option<Millis>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CodeView {
    /// When the job was submitted. Both are `None` after a rerun, until it starts.
    pub commit: Option<String>,
    pub dirty: Option<bool>,
    /// Whether it started on other code than that. `None` until it has started.
    pub changed: Option<bool>,
    /// The commit that it then found.
    pub started_commit: Option<String>,
    /// The path of the archive that it runs from.
    pub snapshot: Option<String>,
}

/// Moves that the rebalancer would make together. Gains and costs are seconds.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PlanView {
    pub purpose: Purpose,
    pub reason: String,
    /// `None` where the jobs must go whatever it costs.
    pub gain_seconds: Option<f64>,
    pub steps: Vec<StepView>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StepView {
    pub job: JobId,
    pub means: MoveMethod,
    pub from: Vec<u32>,
    /// Empty for a suspension.
    pub to: Vec<u32>,
    pub cost_seconds: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GpuView {
    #[serde(default)]
    pub server: Option<String>,
    pub index: u32,
    pub mig_slot: Option<u32>,
    pub uuid: Option<String>,
    pub name: Option<String>,
    pub vendor: Vendor,
    pub healthy: bool,
    /// Why no job may start on it.
    pub problem: Option<String>,
    #[serde(default)]
    pub drained: bool,
    /// The config keeps it out of the pool.
    #[serde(default)]
    pub excluded: bool,
    /// What is worth knowing, and keeps no job away.
    pub concerns: Vec<String>,
    /// How long it has been held while doing nothing.
    pub idle_ms: Option<Millis>,
    pub held_idle: bool,
    /// It has stopped answering, and these figures are from before.
    pub stale: bool,
    pub read_ms: Millis,
    pub memory: Option<MemoryView>,
    pub utilization_percent: Option<u32>,
    pub owners: Vec<OwnerView>,
    /// The waiting job for which room is kept here.
    pub reserved_for: Option<JobId>,
    /// The present or next one that has it.
    #[serde(default)]
    pub reservation: Option<ReservationView>,
    pub compute_mode: Option<ComputeMode>,
    pub bus_id: Option<String>,
    pub core_mhz: Option<u64>,
    pub numa_node: Option<u32>,
    pub cpus: Option<Vec<u32>>,
    pub links: Vec<Link>,
    pub mig_instances: Vec<GpuView>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MemoryView {
    pub total_bytes: Bytes,
    pub reserved_bytes: Option<Bytes>,
    pub used_bytes: Bytes,
    pub free_bytes: Bytes,
    pub booked_bytes: Bytes,
    /// Neither booked nor used: what a new `--mem` can have.
    pub available_bytes: Bytes,
    pub unified: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OwnerView {
    pub kind: OwnerKind,
    /// Who it is, in words.
    pub label: String,
    pub job: Option<JobId>,
    pub pid: Option<u32>,
    pub name: Option<String>,
    pub user: Option<String>,
    pub whole: bool,
    pub booked_bytes: Option<Bytes>,
    pub used_bytes: Option<Bytes>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OwnerKind {
    Job,
    /// A job of another gpuyard on this host.
    Claim,
    Process,
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ReservationView {
    pub id: u64,
    /// One of these two is given.
    pub user: Option<String>,
    pub group: Option<String>,
    pub gpus: Vec<u32>,
    pub from_ms: Millis,
    pub until_ms: Millis,
    /// Others' jobs that may still run there when it begins, and can't be moved.
    pub in_the_way: Vec<JobId>,
}

impl ReservationView {
    pub fn beneficiary(&self) -> String {
        self.user.clone().unwrap_or_else(|| format!("group {}", self.group.as_deref().unwrap_or_default()))
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LimitView {
    /// As in the config.
    pub setting: String,
    /// The Unix group whose members have it together.
    pub group: Option<String>,
    /// Sizes are in bytes, and times in milliseconds. `None` if there is no limit.
    pub limit: Option<f64>,
    pub used: Option<f64>,
}

/// All that `top` shows.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TopSnapshot {
    /// `None` until the first is taken.
    pub snapshot: Option<Snapshot>,
    /// Those that run, then the head of the queue in its order. Long commands are cut.
    pub jobs: Vec<JobView>,
    pub queued_jobs: usize,
    #[serde(default)]
    pub reservations: Vec<ReservationView>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StatusView {
    pub pid: u32,
    pub version: String,
    pub started_ms: Millis,
    pub queued_jobs: usize,
    pub running_jobs: usize,
    pub driver_version: Option<String>,
    pub problems: Vec<String>,
    /// It is the system service.
    #[serde(default)]
    pub system: bool,
    /// When the server is to be empty for maintenance.
    #[serde(default)]
    pub closes_ms: Option<Millis>,
}

/// `ps` gives a larger group one line.
pub const MOST_UNFOLDED: usize = 8;

/// Queued jobs that an overview leaves out: the rest of one group, or with no group of all that a user has besides.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Omitted {
    pub user: String,
    pub group: Option<String>,
    pub queued: usize,
    pub held: usize,
    pub ids: (JobId, JobId),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UsageView {
    pub user: String,
    /// Booked through the queue. A share counts as its part of the GPU's memory.
    pub gpu_hours: f64,
    /// Used outside it.
    pub outside_gpu_hours: f64,
    /// Of both. `None`, like the energy, where the driver gave no figures.
    pub idle_gpu_hours: Option<f64>,
    pub energy_kwh: Option<f64>,
    /// What fair share goes by: all GPU-hours up to now, halved for each half-life of their age.
    pub decayed_gpu_hours: f64,
    pub weight: f64,
}
