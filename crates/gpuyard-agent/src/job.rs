//! A job as it is stored. Fields may be added with defaults; anything else needs a schema migration.

use std::ffi::OsString;
use std::rc::Rc;

use gpuyard_core::identity::Identity;
use gpuyard_core::inventory::DeviceLabel;
use gpuyard_core::job::{JobId, JobState, MoveMethod, MoveRecord, Options};
use gpuyard_core::live::{Image, Mask};
use gpuyard_core::metrics::usage::Totals;
use gpuyard_core::process::{JobCgroup, ProcessId};
use gpuyard_core::raw::Raw;
use gpuyard_core::request::{Needs, Request};
use gpuyard_core::scheduler::Grant;
use gpuyard_core::units::{Bytes, Millis};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::flight::{Flight, Suspension};

const MOST_WARNINGS: usize = 32;
const LONGEST_WARNING: usize = 500;
/// The rest are kept for what a job of many retries must still be told, such as a loss of output.
const MOST_REPEATED_WARNINGS: usize = 16;
const MOST_MOVES: usize = 16;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    /// `None` outside the system service, where every job is the daemon's user's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<Identity>,
    pub request: Request,
    pub options: Options,
    /// The `run` that starts its attempts, and the boot that it belongs to.
    pub client: Option<(ProcessId, String)>,
    /// `None` until the driver has said what the machine has.
    pub needs: Option<Needs>,
    pub grace: Millis,
    pub state: JobState,
    pub attempt: Option<Box<Attempt>>,
    /// Where it runs, or last ran.
    pub devices: Vec<Placed>,
    /// Why it was put there.
    #[serde(default)]
    pub placement: Option<String>,

    /// Its name's key, for the affinity policy.
    #[serde(default)]
    pub affinity: u64,
    pub restarts: u32,
    /// Why it is being cancelled.
    pub cancelling: Option<String>,
    pub exit_code: Option<i32>,
    pub reason: Option<String>,
    pub warnings: Vec<String>,
    pub submitted: Millis,
    pub started: Option<Millis>,
    pub ended: Option<Millis>,
    pub log_bytes: Option<Bytes>,
    /// Of its current or last attempt.
    #[serde(default)]
    pub totals: Box<Totals>,
    /// That attempt ran out of GPU memory, so its peak says too little.
    #[serde(default)]
    pub out_of_memory: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flight: Option<Box<Flight>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suspension: Option<Box<Suspension>>,
    /// The last few that are over, each with its ticket.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub moves: Vec<(u64, MoveRecord)>,
    /// Those of its restarts that use up no retry: for a move, after somebody took its memory, or from before it was rerun.
    #[serde(default)]
    pub free_restarts: u32,
    /// How long it ran before it was last restarted for a move.
    #[serde(default)]
    pub time_spent: Millis,
    /// It is not to start until it is released.
    #[serde(default)]
    pub is_held: bool,
    /// The process that it is, if gpuyard did not start that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adopted: Option<ProcessId>,
    /// One that was stored without it gets it at its next start.
    #[serde(default)]
    pub uuid: Option<Uuid>,
    /// It is stored once for all the jobs that share it.
    #[serde(skip)]
    pub dependencies: Option<Rc<Dependencies>>,
    /// It was cancelled because this job did not succeed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocked_by: Option<JobId>,
    /// The job that submitted it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<JobId>,
    /// What its log takes on disk, once that has been compressed, cut or deleted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub packed_log_bytes: Option<Bytes>,
    /// The output at the end of its log that the disk never took.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unwritten_bytes: Option<Bytes>,
}

/// The jobs that must succeed before one may start.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Dependencies {
    /// As `--after` named them.
    pub named: Vec<JobId>,
    /// The jobs that the groups of its `--after-group` had when it was submitted, together with those. They are in order.
    pub all: Vec<JobId>,
}

impl Dependencies {
    /// `None` if there are none.
    pub fn new(named: Vec<JobId>, mut members: Vec<JobId>) -> Option<Self> {
        members.extend(&named);
        members.sort();
        members.dedup();
        (!members.is_empty()).then_some(Self { named, all: members })
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Attempt {
    /// Names its files and its claim, and marks its processes.
    pub token: String,
    pub boot_id: String,
    pub grant: Grant,
    /// How it was told its GPU, if that was chosen for live moves.
    #[serde(default)]
    pub mask: Option<Mask>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cgroup: Option<JobCgroup>,
    /// How many GPUs it counts as, and until when its owner has been charged for them.
    #[serde(default)]
    pub charge: (f64, Millis),
    /// The [`crate::sys::clock::offset`] under which its job's moments were taken.
    #[serde(default)]
    pub clock_offset: Option<i64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Placed {
    pub label: DeviceLabel,
    pub uuid: Option<String>,
}

pub fn group_key(uid: Option<u32>, name: &str) -> String {
    format!("{}/{name}", uid.unwrap_or(0))
}

impl Job {
    pub fn new(
        id: JobId,
        request: Request,
        options: Options,
        client: Option<(ProcessId, String)>,
        needs: Option<Needs>,
        grace: Millis,
    ) -> Self {
        Self {
            id,
            owner: None,
            request,
            options,
            client,
            needs,
            grace,
            state: JobState::Queued,
            attempt: None,
            devices: Vec::new(),
            placement: None,
            affinity: 0,
            restarts: 0,
            cancelling: None,
            exit_code: None,
            reason: None,
            warnings: Vec::new(),
            submitted: crate::now(),
            started: None,
            ended: None,
            log_bytes: None,
            totals: Box::default(),
            out_of_memory: false,
            flight: None,
            suspension: None,
            moves: Vec::new(),
            free_restarts: 0,
            time_spent: Millis::ZERO,
            is_held: false,
            adopted: None,
            uuid: None,
            dependencies: None,
            blocked_by: None,
            parent: None,
            packed_log_bytes: None,
            unwritten_bytes: None,
        }
    }

    pub fn uid(&self) -> Option<u32> {
        self.owner.as_ref().map(|owner| owner.uid)
    }

    /// Each user has their own names for groups.
    pub fn group_key(&self) -> Option<String> {
        self.options.group.as_ref().map(|name| group_key(self.uid(), name))
    }

    pub fn group_name(&self) -> Option<(u32, String)> {
        Some((self.uid().unwrap_or(0), self.options.group.clone()?))
    }

    /// What all may know it by. A name that was made from its command is part of that.
    pub fn public_name(&self) -> Option<&String> {
        self.options.name.as_ref().filter(|_| self.owner.is_none() || self.options.is_named)
    }

    /// Returns whether the warning is new.
    pub fn warn(&mut self, warning: String) -> bool {
        let new = self.warnings.len() < MOST_WARNINGS && !self.warnings.contains(&warning);
        self.warnings.extend(new.then_some(warning));
        new
    }

    /// The shim runs as the job's user, who can make it say anything.
    pub fn warn_for_shim(&mut self, warning: &str) -> bool {
        self.warn(warning.chars().take(LONGEST_WARNING).collect())
    }

    /// For a kind of warning of which there can be any number.
    pub fn warn_if_few(&mut self, warning: String) -> bool {
        self.warnings.len() < MOST_REPEATED_WARNINGS && self.warn(warning)
    }

    pub fn note_failed_attempt(&mut self, reason: &str) {
        self.warn_if_few(format!("attempt {} failed: {reason}", self.restarts));
    }

    pub fn awaited(&self) -> &[JobId] {
        self.dependencies.as_ref().map_or(&[], |dependencies| &dependencies.all)
    }

    pub fn log_on_disk(&self) -> Bytes {
        self.packed_log_bytes.or(self.log_bytes).unwrap_or_default()
    }

    pub fn output_path(&self) -> Option<Raw> {
        let (first, rest) = self.options.output.split_first()?;
        let mut path = OsString::from(first.as_os_str());
        for piece in rest {
            path.push(self.id.to_string());
            path.push(piece.as_os_str());
        }
        Some(path.into())
    }

    /// Moves its moments along with a jump of the clock, so that the time between them and now stays what it was.
    pub fn follow_clock(&mut self) {
        let Some(attempt) = &mut self.attempt else { return };
        let offset = crate::sys::clock::offset();
        let jump = attempt.clock_offset.map_or(0, |known| offset - known);
        attempt.clock_offset = Some(offset);
        let mut moments = vec![&mut self.submitted, &mut attempt.charge.1];
        moments.extend(&mut self.started);
        moments.extend(&mut attempt.grant.until);
        if let Some(flight) = &mut self.flight {
            moments.push(&mut flight.view.began_ms);
            moments.extend(&mut flight.source.until);
            moments.extend(flight.target.as_mut().and_then(|target| target.until.as_mut()));
        }
        for moment in moments {
            *moment = crate::sys::clock::shifted(*moment, jump);
        }
    }

    pub fn note_move(&mut self, ticket: u64, view: MoveRecord) {
        self.moves.drain(..self.moves.len().saturating_sub(MOST_MOVES - 1));
        self.moves.push((ticket, view));
    }

    /// Whether its runs until `moment` add up to its time limit.
    pub fn is_out_of_time(&self, moment: Millis) -> bool {
        self.request
            .time
            .is_some_and(|limit| self.time_spent + (moment - self.started.unwrap_or(moment)) >= limit)
    }

    /// Its process, while that is suspended.
    pub fn image(&self) -> Option<&Image> {
        self.suspension.as_ref()?.image.as_ref()
    }

    /// It is suspended until somebody resumes it.
    pub fn is_asleep(&self) -> bool {
        self.suspension.as_ref().is_some_and(|suspension| !suspension.wakes)
    }

    /// It saves its work, and the daemon can start it.
    pub fn can_restart(&self) -> bool {
        self.options.means == MoveMethod::Restart && self.client.is_none() && self.cancelling.is_none()
    }

    pub fn has_retries_left(&self) -> bool {
        self.restarts - self.free_restarts < self.options.retries && self.cancelling.is_none()
    }

    /// Whether it is tried again after a failure that was somebody else's doing. A `run` waits only while it has retries.
    pub fn may_retry_freely(&self) -> bool {
        self.has_retries_left()
            || (self.options.retries > 0 && self.client.is_none() && self.cancelling.is_none())
    }

    /// It left the number of GPUs to us, and there are none for it.
    pub fn cpu_notice(&self) -> Option<&'static str> {
        let falls_back = self.request.gpus.is_none() && self.needs.as_ref()?.gpus == 0;
        falls_back.then_some(match self.request.viewpoint.mask {
            Some(_) => "no GPU is visible (CUDA_VISIBLE_DEVICES is set), so the job runs on the CPU",
            None => "no GPU found, so the job runs on the CPU",
        })
    }
}
