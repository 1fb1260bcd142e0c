//! All that is known of one job.

use std::ffi::OsString;
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::record::Record;
use super::{
    ARRAY_MARK, ActiveMove, Attempt, Ending, FoundCode, JobId, JobState, MoveMethod, MoveRecord, Options,
    Placed, State, Suspension,
};
use crate::group::GroupName;
use crate::guard::GuardStatus;
use crate::identity::Identity;
use crate::ledger::Booking;
use crate::live::Image;
use crate::metrics::usage::Totals;
use crate::policy::sizing::Guess;
use crate::process::ProcessId;
use crate::raw::Raw;
use crate::request::{Needs, Request};
use crate::signal::Signal;
use crate::time::shifted;
use crate::units::{Bytes, Millis};

const MOST_MOVES: usize = 16;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(from = "Record", into = "Record")]
pub struct Job {
    pub id: JobId,
    /// One that was stored without it gets it at its next start.
    pub uuid: Option<Uuid>,
    /// `None` outside the system service, where every job is the daemon's user's.
    pub owner: Option<Identity>,
    pub origin: Origin,
    pub request: Request,
    pub options: Options,
    /// `None` until the driver has said what the machine has.
    pub needs: Option<Needs>,
    pub grace: Millis,
    /// Its name's key, for the affinity policy.
    pub affinity: u64,
    /// Under which its runs are remembered. A job that was stored without one, or was adopted, has none.
    pub command_digest: Option<u64>,
    /// With `--mem auto`.
    pub guess: Option<Box<Guess>>,
    /// It is stored once for all the jobs that share it.
    pub dependencies: Option<Rc<Dependencies>>,
    /// The job that submitted it.
    pub parent: Option<JobId>,
    pub submitted: Millis,

    pub(super) state: State,

    /// Where it runs, or last ran.
    pub devices: Vec<Placed>,
    /// Why it was put there.
    pub placement: Option<String>,
    pub started: Option<Millis>,
    pub restarts: u32,
    /// Those of its restarts that use up no retry: for a move, after somebody took its memory, or from before it was rerun.
    pub free_restarts: u32,
    /// How long it ran before it was last restarted for a move.
    pub time_spent: Millis,
    /// Of its current or last attempt.
    pub totals: Box<Totals>,
    /// That attempt ran out of GPU memory, so its peak says too little.
    pub out_of_memory: bool,
    /// Whether that attempt was guarded, once that is known. One without GPUs has none.
    pub guard: Option<GuardStatus>,
    /// What its attempts found in its checkout. Once the code has been found changed, that stands.
    pub found_code: Option<Box<FoundCode>>,
    /// The last few that are over, each with its ticket.
    pub moves: Vec<(u64, MoveRecord)>,
    pub warnings: Vec<String>,
    pub log_bytes: Option<Bytes>,
    /// What its log takes on disk, once that has been compressed, cut or deleted.
    pub packed_log_bytes: Option<Bytes>,
    /// The output at the end of its log that the disk never took.
    pub unwritten_bytes: Option<Bytes>,
}

/// Who starts a job's attempts.
#[derive(Debug, Clone, PartialEq)]
pub enum Origin {
    /// The daemon does.
    Submitted,
    /// This `gpuyard run` does.
    Foreground { client: ProcessId, boot_id: String },
    /// It is this process, which was running already.
    Adopted(ProcessId),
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
        if members.is_empty() { None } else { Some(Self { named, all: members }) }
    }
}

impl Job {
    pub fn new(
        id: JobId,
        origin: Origin,
        request: Request,
        options: Options,
        grace: Millis,
        at: Millis,
    ) -> Self {
        Self {
            id,
            uuid: None,
            owner: None,
            origin,
            request,
            options,
            needs: None,
            grace,
            affinity: 0,
            command_digest: None,
            guess: None,
            dependencies: None,
            parent: None,
            submitted: at,
            state: State::Queued { held: false },
            devices: Vec::new(),
            placement: None,
            started: None,
            restarts: 0,
            free_restarts: 0,
            time_spent: Millis::ZERO,
            totals: Box::default(),
            out_of_memory: false,
            guard: None,
            found_code: None,
            moves: Vec::new(),
            warnings: Vec::new(),
            log_bytes: None,
            packed_log_bytes: None,
            unwritten_bytes: None,
        }
    }

    /// What `rerun` makes of a job that has ended: one with the same id and log, and all its retries again.
    pub fn afresh(mut self, at: Millis) -> Self {
        // Whoever reruns a job has usually just mended its code.
        if let Some(code) = self.options.code.as_mut().filter(|code| code.snapshot.is_none()) {
            code.revision = None;
        }
        let restarts = self.restarts + u32::from(self.started.is_some());
        Self {
            uuid: self.uuid,
            owner: self.owner,
            affinity: self.affinity,
            command_digest: self.command_digest,
            guess: self.guess,
            dependencies: self.dependencies,
            parent: self.parent,
            moves: self.moves,
            log_bytes: self.log_bytes,
            packed_log_bytes: self.packed_log_bytes,
            restarts,
            free_restarts: restarts,
            ..Self::new(self.id, self.origin, self.request, self.options, self.grace, at)
        }
    }

    pub(crate) fn note_code(&mut self, found: FoundCode) {
        if let Some(code) = &mut self.options.code {
            code.revision.get_or_insert_with(|| found.revision.clone());
        }
        if found.has_changed || self.found_code.is_none() {
            self.found_code = Some(Box::new(found));
        }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn label(&self) -> JobState {
        self.state.label()
    }

    pub fn ending(&self) -> Option<&Ending> {
        if let State::Ended(ending) = &self.state { Some(ending) } else { None }
    }

    pub fn has_ended(&self) -> bool {
        self.ending().is_some()
    }

    pub fn has_ended_badly(&self) -> bool {
        self.has_ended() && self.label() != JobState::Succeeded
    }

    pub fn blocked_by(&self) -> Option<JobId> {
        self.ending()?.blocked_by
    }

    pub fn is_held(&self) -> bool {
        matches!(self.state, State::Queued { held: true })
    }

    pub fn attempt(&self) -> Option<&Attempt> {
        match &self.state {
            State::Running(attempt)
            | State::Moving { attempt, .. }
            | State::Checkpointed { attempt, .. }
            | State::Resuming { attempt, .. } => Some(attempt),
            State::Queued { .. } | State::Suspended(_) | State::Ended(_) => None,
        }
    }

    pub(crate) fn attempt_mut(&mut self) -> Option<&mut Attempt> {
        match &mut self.state {
            State::Running(attempt)
            | State::Moving { attempt, .. }
            | State::Checkpointed { attempt, .. }
            | State::Resuming { attempt, .. } => Some(attempt),
            State::Queued { .. } | State::Suspended(_) | State::Ended(_) => None,
        }
    }

    pub fn active_move(&self) -> Option<&ActiveMove> {
        match &self.state {
            State::Moving { active_move, .. } | State::Resuming { active_move, .. } => Some(active_move),
            _ => None,
        }
    }

    pub(crate) fn active_move_mut(&mut self) -> Option<&mut ActiveMove> {
        match &mut self.state {
            State::Moving { active_move, .. } | State::Resuming { active_move, .. } => Some(active_move),
            _ => None,
        }
    }

    pub fn suspension(&self) -> Option<&Suspension> {
        match &self.state {
            State::Suspended(suspension) => Some(suspension),
            State::Checkpointed { checkpoint, .. } | State::Resuming { checkpoint, .. } => {
                Some(&checkpoint.suspension)
            }
            _ => None,
        }
    }

    pub(crate) fn set_suspension(&mut self, new: Suspension) {
        match &mut self.state {
            State::Suspended(suspension) => **suspension = new,
            State::Checkpointed { checkpoint, .. } | State::Resuming { checkpoint, .. } => {
                checkpoint.suspension = new
            }
            _ => {}
        }
    }

    /// Its process, while that is suspended.
    pub fn image(&self) -> Option<&Image> {
        match &self.state {
            State::Checkpointed { checkpoint, .. } | State::Resuming { checkpoint, .. } => {
                Some(&checkpoint.image)
            }
            _ => None,
        }
    }

    /// Keeps its suspended process to the GPU that it left.
    pub(crate) fn pin_image(&mut self) {
        if let State::Checkpointed { checkpoint, .. } = &mut self.state {
            checkpoint.image.is_pinned = true;
        }
    }

    /// It is suspended until somebody resumes it.
    pub fn awaits_resume(&self) -> bool {
        self.suspension().is_some_and(|suspension| !suspension.wakes)
    }

    /// Why it is being cancelled.
    pub fn cancelling(&self) -> Option<&str> {
        self.attempt()?.cancelling.as_deref()
    }

    /// It runs, and nothing is being done to it.
    pub fn runs_undisturbed(&self) -> bool {
        matches!(&self.state, State::Running(attempt) if attempt.cancelling.is_none())
    }

    /// Whether its attempt has a guard or may yet have one. A bypassed guard counts, since a later process may load it.
    pub fn may_be_guarded(&self) -> bool {
        matches!(self.guard, None | Some(GuardStatus::On | GuardStatus::Bypassed))
    }

    /// Its processes have been told to end, or are about to be.
    pub fn is_stopping(&self) -> bool {
        self.cancelling().is_some() || self.active_move().is_some_and(ActiveMove::ends_its_processes)
    }

    pub fn is_foreground(&self) -> bool {
        matches!(self.origin, Origin::Foreground { .. })
    }

    pub fn adopted(&self) -> Option<ProcessId> {
        if let Origin::Adopted(process) = self.origin { Some(process) } else { None }
    }

    pub fn uid(&self) -> Option<u32> {
        self.owner.as_ref().map(|owner| owner.uid)
    }

    pub fn group_name(&self) -> Option<GroupName> {
        Some((self.uid().unwrap_or(0), self.options.group.clone()?))
    }

    /// What all may know it by. A name that was made from its command is part of that.
    pub fn public_name(&self) -> Option<&String> {
        self.options.name.as_ref().filter(|_| self.owner.is_none() || self.options.is_named)
    }

    pub fn stop_signal(&self) -> Signal {
        self.options.signal.unwrap_or(Signal::TERM)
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
        let Some(first) = self.options.array else { return Some(path.into()) };
        Some(path.to_string_lossy().replace(ARRAY_MARK, &first.to_string()).into())
    }

    /// Moves its moments along with a jump of the clock, so that the time between them and now stays what it was.
    pub(crate) fn follow_clock(&mut self, offset: i64) {
        let Some(attempt) = self.attempt_mut() else { return };
        let jump = attempt.clock_offset.replace(offset).map_or(0, |known| offset - known);
        let shift = |moment: Option<&mut Millis>| {
            if let Some(moment) = moment {
                *moment = shifted(*moment, jump);
            }
        };
        shift(Some(&mut attempt.charge.until));
        shift(attempt.grant.until.as_mut());
        shift(Some(&mut self.submitted));
        shift(self.started.as_mut());
        if let Some(active_move) = self.active_move_mut() {
            shift(Some(&mut active_move.record.began_ms));
            shift(active_move.source.until.as_mut());
            shift(active_move.target.as_mut().and_then(|target| target.until.as_mut()));
        }
    }

    /// Changes its attempt's bookings, and those of both ends of a move.
    pub(crate) fn rebook(&mut self, change: impl Fn(&mut Booking)) {
        if let Some(attempt) = self.attempt_mut() {
            for booking in &mut attempt.grant.bookings {
                change(booking);
            }
        }
        if let Some(ActiveMove { source, target, .. }) = self.active_move_mut() {
            for booking in target.iter_mut().chain([source]).flat_map(|grant| &mut grant.bookings) {
                change(booking);
            }
        }
    }

    /// What it has on each GPU, or will get. `None` for a job that waits for whole GPUs, or has none.
    pub fn booked(&self) -> Option<Bytes> {
        match self.attempt() {
            Some(attempt) => attempt.grant.bookings.iter().map(|booking| booking.bytes).max(),
            None => self.needs.as_ref().map_or(self.request.mem, |needs| needs.mem),
        }
    }

    pub fn books_whole_gpus(&self) -> bool {
        match self.attempt() {
            Some(attempt) => attempt.grant.bookings.iter().any(|booking| booking.whole),
            None => self.needs.as_ref().is_some_and(|needs| needs.gpus > 0 && needs.mem.is_none()),
        }
    }

    pub(crate) fn note_move(&mut self, ticket: u64, record: MoveRecord) {
        self.moves.drain(..self.moves.len().saturating_sub(MOST_MOVES - 1));
        self.moves.push((ticket, record));
    }

    /// Counts a stop that uses up no retry, and keeps the time that it had run.
    pub(crate) fn count_free_restart(&mut self, stopped: Millis) {
        self.time_spent += stopped - self.started.take().unwrap_or(stopped);
        self.restarts += 1;
        self.free_restarts += 1;
    }

    /// Whether its runs until `moment` add up to its time limit.
    pub fn is_out_of_time(&self, moment: Millis) -> bool {
        let spent = self.time_spent + (moment - self.started.unwrap_or(moment));
        self.request.time.is_some_and(|limit| spent >= limit)
    }

    /// It saves its work, and the daemon can start it.
    pub fn can_restart(&self) -> bool {
        self.options.means == MoveMethod::Restart && !self.is_foreground() && self.cancelling().is_none()
    }

    pub fn has_retries_left(&self) -> bool {
        self.restarts.saturating_sub(self.free_restarts) < self.options.retries && self.cancelling().is_none()
    }

    /// It left the number of GPUs to us, and there are none for it.
    pub fn cpu_notice(&self) -> Option<&'static str> {
        if self.request.gpus.is_some() || self.needs.as_ref()?.gpus > 0 {
            return None;
        }
        Some(match self.request.viewpoint.mask {
            Some(_) => "no GPU is visible (CUDA_VISIBLE_DEVICES is set), so the job runs on the CPU",
            None => "no GPU found, so the job runs on the CPU",
        })
    }
}
