//! What the engine is told.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::{PastJob, Settings};
use crate::guard::{Counts, DriverLimit};
use crate::identity::Identity;
use crate::inventory::{DeviceKey, Inventory};
use crate::job::{
    Change, Dependencies, FoundCode, Job, JobId, MoveCommand, Options, Origin, Precedent, Update,
};
use crate::ledger::Tenant;
use crate::live::{Report, SelfTest};
use crate::metrics::usage::Consumer;
use crate::outcome::Outcome;
use crate::policy::outcome::Risk;
use crate::policy::sizing::{Estimate, Signature};
use crate::process::{JobCgroup, ProcessId};
use crate::raw::Raw;
use crate::request::Request;
use crate::reservation::{Beneficiary, Reservations};
use crate::time::Moment;
use crate::units::{Bytes, MilliCpus, Millis};
use crate::usage::{Hour, Use};

#[derive(Debug)]
pub enum Event {
    /// A job that the last daemon left, in order of id.
    Restore(Rc<Job>),
    Configure(Box<Settings>),
    /// The system's word on a user, which comes before anything else that names them.
    User {
        identity: Identity,
        name: String,
    },
    /// What users have had, as the disk has it.
    UsageHistory(Vec<(Hour, String, Use)>),
    Host(HostReading),
    /// The driver's answer to a question that was `asked` then.
    Reading {
        asked: Moment,
        result: Result<Inventory, String>,
    },
    LimitedInDriver(DriverLimit, Result<(), String>),
    /// The driver is being looked for in another place, so what it has said no longer counts.
    DriverSought,
    /// Whether live moves have passed their test under this driver, or else what to do about that.
    SelfTest(Result<SelfTest, String>),
    /// What the jobs, by their attempts' tokens, and the processes outside them have been using.
    Sample {
        jobs: Vec<(String, Consumer)>,
        processes: Vec<Consumer>,
    },

    Command {
        request: RequestId,
        caller: Option<Identity>,
        command: Command,
    },
    /// The client of this request has gone.
    Withdraw(RequestId),
    /// The job's `run` is ready for its next attempt.
    ClientAttached(JobId),
    ClientLeft(JobId),
    /// The job's `run` is in a pid namespace that can't be seen from here.
    ClientUnseen(JobId),
    /// An entry for the audit trail. With no caller, it is the service's own doing.
    Audit {
        caller: Option<u32>,
        action: &'static str,
        detail: String,
        refusal: Option<String>,
    },
    /// For a job that may have ended, with what the disk has of it.
    Annotate(Rc<Job>, Annotation),

    /// The job's shim or `run` has given a sign, so its attempt's record is worth a look.
    AttemptStirred(JobId),
    Attempt {
        token: String,
        news: AttemptNews,
    },

    /// Once a second, for what gives no event.
    Tick,
    /// Once a turn, after the turn's other events: start and move what can be.
    Schedule,
    Surveyed(Survey),
    /// Once a turn, at its end: commit if that is due. `has_witness` says that a client is about to be told of jobs.
    Flush {
        has_witness: bool,
    },
    Committed(Result<(), String>),
    /// A setting is on disk. With no request, it has been found there.
    Saved {
        request: Option<RequestId>,
        setting: Setting,
    },
    /// Somebody is about to read the usage or the audit trail.
    SettleBooks,
    /// The Slurm allocation that the daemon runs in is over.
    AllocationEnded,
    /// The daemon is about to stop.
    Stopping,
}

/// Ties replies to the command that they answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(pub u64);

/// What a user asks for. The caller's right to it has been checked. Jobs are given as they are known, live or finished.
#[derive(Debug)]
pub enum Command {
    Submit(Box<NewJobs>),
    /// In order of id. It is done once they have been told to stop.
    Cancel {
        jobs: Vec<JobId>,
        reason: Option<String>,
    },
    Amend {
        jobs: Vec<Rc<Job>>,
        change: Change,
    },
    Update {
        jobs: Vec<(JobId, Precedent)>,
        update: Box<Update>,
    },
    /// `again` says that it has been sent before.
    Move {
        job: Rc<Job>,
        command: MoveCommand,
        ticket: u64,
        again: bool,
    },
    Drain {
        gpus: Vec<u32>,
        undo: bool,
    },
    /// Have the server empty in this time, or with `None` open again.
    Close(Option<Millis>),
    Reserve(NewReservation),
    Unreserve {
        id: u64,
        again: bool,
    },
    Rebalance,
    /// What `Rebalance` would do.
    Plan,
    /// From a guard: an allocation of this size would take its job over its limit on the GPU at this position in its
    /// ledger. It is done once the ledger has the answer.
    Grow {
        token: String,
        gpu: usize,
        bytes: Bytes,
    },
}

#[derive(Debug)]
pub struct NewReservation {
    pub ticket: u64,
    pub beneficiary: Beneficiary,
    pub gpus: u32,
    pub models: Vec<String>,
    pub from: Millis,
    pub until: Millis,
}

/// One job, or a sweep that is accepted whole or not at all.
#[derive(Debug)]
pub struct NewJobs {
    pub origin: Origin,
    pub request: Request,
    pub options: Options,
    pub variants: Vec<Variant>,
    pub dependencies: Option<Dependencies>,
    /// One of those has failed already.
    pub blocker: Option<Blocker>,
    /// The disk has a group of this name, and these jobs go on with it.
    pub continues_group: bool,
    /// They are only judged.
    pub is_dry_run: bool,
    /// With the jobs that have lately succeeded, a dry run is answered with its prospect.
    pub past: Option<Vec<PastJob>>,
}

/// How one job of a sweep differs from the others.
#[derive(Debug, Default)]
pub struct Variant {
    pub name: Option<String>,
    pub output: Vec<Raw>,
    pub affinity: u64,
    /// `None` for a process that is adopted.
    pub signature: Option<Signature>,
    /// What its command has needed before. It is looked up only if the job may get `--mem auto`.
    pub history: Option<Estimate>,
}

/// Why a job can never start.
#[derive(Debug)]
pub struct Blocker {
    pub job: JobId,
    pub reason: String,
}

#[derive(Debug)]
pub enum Annotation {
    Warning(String),
    /// Its log has been compressed, cut or deleted.
    LogSize {
        bytes: Bytes,
        warning: Option<String>,
    },
}

/// What an administrator sets that outlasts the daemon.
#[derive(Debug, Clone)]
pub enum Setting {
    Drained(BTreeSet<DeviceKey>),
    /// When the server is to be empty.
    Closing(Option<Millis>),
    Reservations(Reservations),
}

#[derive(Debug, Clone, Default)]
pub struct HostReading {
    pub cpus: MilliCpus,
    pub ram: Option<RamReading>,
    /// How many jobs the daemon's own limits let it run at once, and which limit that is.
    pub capacity: (usize, String),
}

#[derive(Debug, Clone, Copy)]
pub struct RamReading {
    pub total: Bytes,
    pub available: Bytes,
    pub is_under_pressure: bool,
}

/// What has to be known, beside a reading, to say who has each GPU.
#[derive(Debug, Default)]
pub struct Survey {
    /// No other daemon places jobs until this turn's are published.
    pub has_lock: bool,
    /// Other daemons' jobs.
    pub claims: Vec<Tenant>,
    pub attempts: BTreeMap<JobId, Processes>,
    /// For those that may be guarded.
    pub counts: BTreeMap<JobId, Counts>,
}

/// Where an attempt's processes are.
#[derive(Debug, Clone)]
pub struct Processes {
    /// The pids that they descend from; `None` if they can't be seen.
    pub roots: Option<Vec<u32>>,
    pub shim: Option<ProcessId>,
    pub has_started: bool,
    /// Its `run` is stopped, as by Ctrl-Z.
    pub client_is_stopped: bool,
    /// Its suspended process has ended.
    pub image_is_gone: bool,
}

impl Default for Processes {
    fn default() -> Self {
        Self {
            roots: Some(Vec::new()),
            shim: None,
            has_started: false,
            client_is_stopped: false,
            image_is_gone: false,
        }
    }
}

/// Each answers an `AttemptAction`, but for the last two.
#[derive(Debug)]
pub enum AttemptNews {
    Confined(JobCgroup),
    Launched,
    /// No shim has taken it, nor ever will.
    StartFailed {
        cause: String,
        fault: StartFault,
    },
    /// It comes before `Inspected`, for an attempt that may be guarded.
    Counted(Counts),
    Inspected(Inspection),
    /// Some of its processes are left, and it has no shim.
    OrphansRemain,
    /// None is left. `exit` is known only for an adopted process, on some kernels.
    OrphansGone {
        exit: Option<Exit>,
        log_bytes: Option<Bytes>,
        risk: Risk,
    },
    MoveOrderFailed {
        ticket: u64,
        problem: String,
    },
    Mover {
        ticket: u64,
        status: MoverStatus,
    },
    /// It may come from the shim, and so from the job's user.
    Warning(String),
    /// It comes from the shim too.
    FoundCode(FoundCode),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum StartFault {
    /// No job could have started.
    Host,
    /// Its owner lacks something that may come back, such as disk quota.
    Shortage,
    /// Its owner has spoilt their own folder.
    Owner,
}

/// What an attempt's record says.
#[derive(Debug)]
pub enum Inspection {
    /// It never ran, and now never will.
    Void,
    /// `is_connected` says that orders reach the shim, and that its end will stir the attempt.
    Running { is_connected: bool },
    /// `is_occupied` says that the service's cgroup still has processes.
    Ended { outcome: Box<Outcome>, is_occupied: bool, risk: Risk },
    /// The shim died without saying how the job ended. The job may still run.
    Abandoned,
    /// The record can't be read for now.
    Unreadable,
}

#[derive(Debug, Clone, Copy)]
pub struct Exit {
    pub code: i32,
    pub signal: Option<i32>,
}

#[derive(Debug)]
pub enum MoverStatus {
    Reported(Report),
    /// One is at work.
    Busy,
    /// None was, and there is no report. One has now been `started`, if that was allowed.
    Idle {
        started: bool,
        trouble: Option<String>,
    },
    /// None could be started. `is_untouched` says that the log shows no call to the driver.
    Failed {
        problem: String,
        is_untouched: bool,
    },
}
