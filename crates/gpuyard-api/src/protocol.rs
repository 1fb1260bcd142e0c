//! The local API: one JSON line for each request, answered by any number of notices and then a reply.
//!
//! Every request can be sent again safely, which is how clients outlive a daemon.

use gpuyard_core::audit::AuditEntry;
use gpuyard_core::engine::Prospect;
use gpuyard_core::job::{Change, JobId, MoveCommand, MoveRecord, Options, Update};
use gpuyard_core::process::ProcessId;
use gpuyard_core::raw::Raw;
use gpuyard_core::rejection::Rejection;
use gpuyard_core::request;
use gpuyard_core::reservation::Beneficiary;
use gpuyard_core::units::{Bytes, Millis};
use gpuyard_core::usage::{Breakdown, Use};
use gpuyard_core::visibility::Viewpoint;
use serde::{Deserialize, Serialize};

use crate::event::JobEvent;
use crate::invocation::{Command, Context};
use crate::metrics::RunningJobs;
use crate::order::Order;
use crate::view::{
    GpuView, JobView, LimitView, Omitted, PlanView, ReservationView, StatusView, TopSnapshot, UsageView,
};

/// The oldest version that is spoken, which is that of the first release.
pub const OLDEST_VERSION: u32 = 4;
/// From this version, a submission can wait for groups and name an output file.
const OUTPUT_VERSION: u32 = 5;
/// From this version, replies carry their request's id, refusals have a code, and a client can subscribe.
pub const ID_VERSION: u32 = 6;
/// From this version, a job can have `--mem auto`, and its guard can ask for more.
const GROWTH_VERSION: u32 = 7;
/// From this version, a job can be updated, begin later or run a snapshot, and a submission can be a dry run.
const UPDATE_VERSION: u32 = 8;
/// From this version there are reservations, projects, reasons for a cancel, and what other machines ask for.
const LAB_VERSION: u32 = 9;
/// The newest version that is spoken. It is raised when an older program would misread a request or a reply.
pub const NEWEST_VERSION: u32 = 9;
/// Room for the largest sweep, at 300 bytes a job.
pub const LARGEST_REQUEST: Bytes = Bytes::mib(32);
pub const LONGEST_NAME: usize = 256;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Submit(Box<Submission>),
    /// From `run`: it is ready for its job's next attempt.
    Attach(JobId),
    /// From `run`: its shim has taken the attempt.
    Started(JobId),
    /// From the shim of a `run`: put this process in the attempt's cgroup. The reply has the job unless the attempt is off.
    Enter {
        job: JobId,
        token: String,
    },
    /// The jobs that have not ended, with only the head of a long queue.
    Overview,
    /// One page of jobs with ids above `after`.
    List {
        all: bool,
        after: JobId,
        #[serde(default)]
        group: Option<String>,
    },
    /// The jobs of a group.
    Members {
        group: String,
        all: bool,
    },
    /// With `strict`, one that can't be changed so is an error, and nothing is changed.
    Amend {
        jobs: Vec<JobId>,
        change: Change,
        strict: bool,
        /// For [`Change::Update`] and [`Change::Rerun`].
        #[serde(default)]
        update: Option<Box<Update>>,
    },
    Show(JobId),
    /// Answered when all have ended.
    Wait(Vec<JobId>),
    /// The same, with word of how many are left.
    Watch(Vec<JobId>),
    /// Answered, once any has ended, with those that have, in that order.
    WatchAny(Vec<JobId>),
    /// The same as `Watch` for a group, with any jobs that join it meanwhile.
    WatchGroup(String),
    /// The same for all the caller's jobs, or from inside an attempt, for those that its job has submitted.
    WatchAll {
        attempt: Option<String>,
        /// The machine's uptime when the wait began, so that a new daemon can tell what has ended since.
        began: Millis,
    },
    Cancel(Vec<JobId>),
    CancelGroup(String),
    CancelBecause {
        jobs: Vec<JobId>,
        reason: String,
    },
    /// From a shim: the disk has refused its job's output. It gets no reply.
    LackOfSpace,
    /// From a guard, which writes this by hand: an allocation would take its job over its limit on the GPU at this position
    /// in its ledger. Answered once the ledger has the daemon's decision.
    Grow {
        token: String,
        gpu: usize,
        bytes: Bytes,
    },
    /// Answered when that is verified, or has failed.
    Move {
        job: JobId,
        #[serde(rename = "wish")]
        command: MoveCommand,
        ticket: u64,
    },
    /// Answered, like the next, once no more can be moved.
    Drain {
        gpus: Vec<u32>,
        undo: bool,
    },
    /// Have the server empty in this time, or with `None` open again.
    Close(Option<Millis>),
    Reserve {
        ticket: u64,
        beneficiary: Beneficiary,
        gpus: u32,
        models: Vec<String>,
        from: Millis,
        until: Millis,
    },
    Unreserve(u64),
    Reservations,
    /// Those of this user, or else of the caller.
    Limits(Option<u32>),
    /// The jobs that have ended last, the latest first.
    LastEnded(usize),
    UsageBy {
        by: Breakdown,
        since: Millis,
        until: Millis,
    },
    Rebalance,
    /// What `Rebalance` would do.
    Plan,
    Gpus(Viewpoint),
    /// From `top`: the latest figures, which are then taken every second for a while.
    #[serde(rename = "look")]
    TopSnapshot,
    /// From a monitor that takes its own figures: whom to take them of.
    #[serde(rename = "roster")]
    RunningJobs,
    Usage {
        since: Millis,
        until: Millis,
    },
    /// One page of the entries after this one.
    Audit {
        since: Millis,
        after: u64,
    },
    /// Answered by [`Reply::Subscribed`], and then by a [`Reply::Event`] whenever a job's state changes.
    Subscribe,
    Status,
    Stop,
}

impl Request {
    /// The oldest version in which it means the same.
    pub fn version(&self) -> u32 {
        match self {
            Self::Submit(submission) if submission.needs_lab_version() => LAB_VERSION,
            Self::CancelBecause { .. }
            | Self::Reserve { .. }
            | Self::Unreserve(_)
            | Self::Reservations
            | Self::Limits(_)
            | Self::LastEnded(_)
            | Self::UsageBy { .. } => LAB_VERSION,
            Self::Submit(submission) if submission.needs_update_version() => UPDATE_VERSION,
            Self::Amend { update: Some(_), .. } | Self::WatchAny(_) => UPDATE_VERSION,
            Self::Submit(submission) if submission.request.auto.is_some() => GROWTH_VERSION,
            Self::Grow { .. } => GROWTH_VERSION,
            Self::Submit(submission)
                if !submission.options.after_groups.is_empty() || !submission.options.output.is_empty() =>
            {
                OUTPUT_VERSION
            }
            Self::Subscribe => ID_VERSION,
            _ => OLDEST_VERSION,
        }
    }

    /// Whether its client may stay connected for as long as jobs take.
    pub fn is_lasting(&self) -> bool {
        match self {
            Self::Submit(submission) => matches!(submission.mode, Mode::Foreground(..)),
            other => {
                matches!(
                    other,
                    Self::Wait(_)
                        | Self::Watch(_)
                        | Self::WatchAny(_)
                        | Self::WatchGroup(_)
                        | Self::WatchAll { .. }
                        | Self::Subscribe
                )
            }
        }
    }
}

/// How one job of a sweep differs from the others: its name, its arguments and its [`Options::output`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Point(
    pub Option<String>,
    pub Vec<Raw>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")] pub Vec<Raw>,
);

#[derive(Serialize, Deserialize)]
pub struct Submission {
    /// Chosen by the client, so that sending it again doesn't make a second job.
    pub token: i64,
    pub request: request::Request,
    pub options: Options,
    pub command: Command,
    pub mode: Mode,
    /// The names and arguments of further jobs, which are accepted with it or not at all.
    #[serde(default)]
    pub more: Vec<Point>,
    /// The client is ready to be told [`Reply::Outgrown`].
    #[serde(default)]
    pub may_replace_daemon: bool,
    /// It is only judged. The reply has no ids.
    #[serde(default)]
    pub is_dry_run: bool,
    /// A dry run is answered with [`Reply::Prospect`].
    #[serde(default)]
    pub wants_prospect: bool,
}

impl Submission {
    fn needs_lab_version(&self) -> bool {
        let Options { project, code, .. } = &self.options;
        self.wants_prospect || project.is_some() || code.as_ref().is_some_and(|code| code.has_travelled)
    }

    fn needs_update_version(&self) -> bool {
        let Options { begin, array, code, .. } = &self.options;
        self.is_dry_run
            || begin.is_some()
            || array.is_some()
            || code.as_ref().is_some_and(|code| code.snapshot.is_some())
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// The daemon starts it, with this context.
    Detached(Context),
    /// This client starts it, and its context is sent only for notifications to run in.
    Foreground(ProcessId, Option<Context>),
    /// It runs already. Likewise.
    Adopted(ProcessId, Option<Context>),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Notice(String),
    Error(Rejection),
    /// What an [`Error`](Self::Error) is before [`ID_VERSION`].
    Refused(String),
    /// The daemon has no room for this client now, which should hang up and try again.
    Busy(String),
    /// The submitter has higher limits than this daemon can give a job, and should start another in its place.
    Outgrown,
    /// How many jobs are being watched.
    Watching(usize),
    /// The last of a sweep, whose ids are in a row.
    Submitted(JobId),
    Ids(Vec<JobId>),
    /// How many of those that are watched have yet to end.
    Left(usize),
    Jobs {
        jobs: Vec<JobView>,
        more: bool,
    },
    Overview {
        jobs: Vec<JobView>,
        omitted: Vec<Omitted>,
    },
    Usage(Vec<UsageView>),
    UsageBy(Vec<(Option<String>, Use)>),
    Prospect(Prospect),
    Reserved(u64),
    Reservations(Vec<ReservationView>),
    Limits(Vec<LimitView>),
    Audit(Vec<AuditEntry>),
    Gpus(Vec<GpuView>),
    #[serde(rename = "look")]
    TopSnapshot(Box<TopSnapshot>),
    #[serde(rename = "roster")]
    RunningJobs(Box<RunningJobs>),
    Moves(Vec<MoveRecord>),
    Plans(Vec<PlanView>),
    Status(StatusView),
    /// Every change from here on is sent as an [`Event`](Self::Event).
    Subscribed,
    Event(JobEvent),
    /// To `run`, whenever it changes.
    Waiting {
        position: Option<usize>,
        reason: String,
        #[serde(default)]
        estimated_start_ms: Option<Millis>,
    },
    /// To `run`: start this attempt.
    Go(Box<Order>),
    /// To `run`: there will be no further attempt.
    Ended(Box<JobView>),
}
