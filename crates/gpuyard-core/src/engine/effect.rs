//! What the engine has done for it. Effects are carried out in order, and some answer with an event.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::{Annotation, Prospect, RequestId, Setting};
use crate::audit::AuditEntry;
use crate::group::GroupName;
use crate::guard::{DriverLimit, Limit};
use crate::policy::sizing::Run;

use crate::job::{Job, JobId, JobState, MoveMethod, MoveRecord, NotifyEvent};
use crate::live::MoveKind;
use crate::moves::Purpose;
use crate::process::ProcessId;
use crate::rejection::Rejection;
use crate::scheduler::Grant;
use crate::signal::Signal;
use crate::units::Millis;
use crate::usage::{Hour, Payer, Use};

#[derive(Debug)]
pub enum Effect {
    Log(Level, String),
    /// Have the driver read soon, unless it is being read already.
    ReadDriver,
    /// Answer with `LimitedInDriver`, in the order of asking, once the driver has.
    LimitInDriver(DriverLimit),
    /// Answer with `Surveyed`. With `lock`, try for the claims' lock first, and keep it until the engine is at rest.
    Survey {
        lock: bool,
    },
    Attempt {
        token: String,
        action: AttemptAction,
    },
    /// Answer with `ClientLeft` or `ClientUnseen`, unless the process lives.
    FindClient(JobId, ProcessId),

    /// Store all of it or none, and answer with `Committed`.
    Commit(Changes),
    /// Answer with `Saved`, or refuse the request.
    Save(Option<RequestId>, Setting),
    /// Answer with `Annotate`, if the disk still has the job.
    Annotate(JobId, Annotation),

    Reply(RequestId, Reply),
    Notify(Box<Notification>),
    /// These are on disk.
    StatesChanged(Vec<StateChange>),
    /// These have ended, and from now on only the disk has them.
    Archived(Vec<Rc<Job>>),
    /// The job's log is about to be written again.
    ReopenLog(JobId),
    /// This user, or with `None` everybody, may have been refused space on the disk.
    LackOfSpace(Option<u32>),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Level {
    Debug,
    Info,
    Warn,
    Error,
}

#[derive(Debug)]
pub enum AttemptAction {
    /// Before the commit: make its empty record and its cgroup, and publish its claim. It runs on `grant`, and its job's
    /// attempt holds that and any place that it is moving from.
    Prepare {
        job: Rc<Job>,
        grant: Box<Grant>,
        near_cpus: Option<Vec<u32>>,
    },
    /// Take over an attempt that the last daemon left.
    Reattach(Rc<Job>),
    /// After the commit: start its shim, or offer it to its `run`.
    Launch,
    /// Read its record, and void it if no shim has taken it.
    Inspect,
    Order(ShimOrder),
    /// Bring its claim into line with its grant.
    AmendClaim,
    SetCpuWeight(u32),
    /// For each GPU of its guard's ledger, in order.
    SetLimits(Vec<Limit>),
    /// Kill what is left in its cgroup.
    PurgeCgroup,

    /// Stand in for a shim that has been killed: carry its output on, and find its processes from its record.
    TakeOver,
    /// Look for its processes. `thorough` reads every process even while some are known.
    Search {
        thorough: bool,
    },
    AskToSave(Signal),
    Kill,
    /// It is of an earlier boot. Keep what it has left on disk, and answer with `OrphansGone`.
    Salvage,

    /// Before the commit: write what a mover is to do. It may wait for the end of a training step, unless the GPU is failing.
    WriteMoveOrder {
        ticket: u64,
        task: Box<MoveKind>,
        waits_for_step: bool,
    },
    PollMover {
        ticket: u64,
        may_start: bool,
    },
    DiscardMoveLog {
        ticket: u64,
    },

    /// It is over: withdraw its claim and remove its cgroup. With `void`, first see to it that no shim ever takes it.
    Release {
        void: bool,
    },
    /// Remove its files, which the database no longer needs.
    Discard,
}

/// A shim takes each order once, however often it comes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ShimOrder {
    Stop,
    /// When it is stopped, it has no longer than this to save.
    Hurry(Millis),
    /// Have it save and stop.
    Move,
    /// Kill it, since a live move has lost its GPU memory.
    Abandon,
    /// Whether its time counts towards its limit.
    Clock(bool),
    /// It takes the place of the one in its order.
    TimeLimit(Millis),
    /// It has been seen to hold GPU memory.
    UsedGpu,
}

#[derive(Debug)]
pub struct Changes {
    /// In order of id.
    pub jobs: Vec<Rc<Job>>,
    pub books: Rc<Books>,
}

/// What a commit stores beside the jobs.
#[derive(Debug, Clone, Default)]
pub struct Books {
    pub usage: BTreeMap<(Hour, Payer), Use>,
    pub audit: Vec<AuditEntry>,
    /// The names that stand for a new group from these jobs on.
    pub new_groups: Vec<(GroupName, JobId)>,
    /// Those of which a job is being rerun, each with the last such job.
    pub reopened_groups: BTreeMap<GroupName, JobId>,
    /// Each with its owner and the digest of its command.
    pub runs: Vec<(u32, u64, Run)>,
}

/// A command gets any number of the first three, and then one of the last two.
#[derive(Debug)]
pub enum Reply {
    Notice(String),
    /// It is being carried out.
    Accepted,
    /// A submission's jobs have the ids from this one on. The next commit must store their commands.
    Numbered(JobId),
    Refused(Rejection),
    /// It comes only after the commit of what the command changed.
    Done(Answer),
}

#[derive(Debug)]
pub enum Answer {
    /// The last of its jobs.
    Submitted(JobId),
    Jobs(Vec<JobId>),
    Moves(Vec<MoveRecord>),
    Plans(Vec<PlannedMoves>),
    Prospect(Prospect),
    /// The id of the latest reservation.
    Reserved(u64),
}

/// Moves that the rebalancer would make together. Gains and costs are seconds.
#[derive(Debug)]
pub struct PlannedMoves {
    pub purpose: Purpose,
    pub reason: String,
    pub gain: Option<f64>,
    pub steps: Vec<PlannedStep>,
}

#[derive(Debug)]
pub struct PlannedStep {
    pub job: JobId,
    pub method: MoveMethod,
    pub from: Vec<u32>,
    pub to: Vec<u32>,
    pub cost: f64,
}

#[derive(Debug)]
pub struct Notification {
    /// The user's command.
    pub line: String,
    /// The job in whose folder and environment that runs.
    pub subscriber: JobId,
    pub event: NotifyEvent,
    /// It is the job's group that is told of.
    pub is_groups: bool,
    pub job: Rc<Job>,
    /// For a stall or idleness.
    pub reason: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct StateChange {
    pub job: JobId,
    pub uid: Option<u32>,
    pub state: JobState,
}
