//! A job as it is stored. Fields may be added with defaults; anything else needs a schema migration.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{
    ActiveMove, Attempt, Checkpoint, Ending, FoundCode, Job, JobId, JobResult, JobState, MoveRecord, Options,
    Origin, Placed, State, Suspension,
};
use crate::guard::GuardStatus;
use crate::identity::Identity;
use crate::live::Image;
use crate::metrics::usage::Totals;
use crate::policy::sizing::Guess;
use crate::process::ProcessId;
use crate::request::{Needs, Request};
use crate::units::{Bytes, Millis};

#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    id: JobId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    owner: Option<Identity>,
    request: Request,
    options: Options,
    client: Option<(ProcessId, String)>,
    needs: Option<Needs>,
    grace: Millis,
    state: JobState,
    attempt: Option<Box<Attempt>>,
    devices: Vec<Placed>,
    #[serde(default)]
    placement: Option<String>,
    #[serde(default)]
    affinity: u64,
    restarts: u32,
    cancelling: Option<String>,
    exit_code: Option<i32>,
    reason: Option<String>,
    warnings: Vec<String>,
    submitted: Millis,
    started: Option<Millis>,
    ended: Option<Millis>,
    log_bytes: Option<Bytes>,
    #[serde(default)]
    totals: Box<Totals>,
    #[serde(default)]
    out_of_memory: bool,
    #[serde(default, rename = "flight", skip_serializing_if = "Option::is_none")]
    active_move: Option<Box<ActiveMove>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    suspension: Option<Box<StoredSuspension>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    moves: Vec<(u64, MoveRecord)>,
    #[serde(default)]
    free_restarts: u32,
    #[serde(default)]
    time_spent: Millis,
    #[serde(default)]
    is_held: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    adopted: Option<ProcessId>,
    #[serde(default)]
    uuid: Option<Uuid>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    blocked_by: Option<JobId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    parent: Option<JobId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    packed_log_bytes: Option<Bytes>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    unwritten_bytes: Option<Bytes>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    command_digest: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    guess: Option<Box<Guess>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    guard: Option<GuardStatus>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    found_code: Option<Box<FoundCode>>,
}

#[derive(Serialize, Deserialize)]
struct StoredSuspension {
    reason: String,
    wakes: bool,
    image: Option<Image>,
}

impl Record {
    fn take_state(&mut self) -> State {
        let result = match self.state {
            JobState::Succeeded => JobResult::Succeeded,
            JobState::Failed => JobResult::Failed,
            JobState::Cancelled => JobResult::Cancelled,
            JobState::Lost => JobResult::Lost,
            JobState::Queued | JobState::Running | JobState::Moving | JobState::Suspended => {
                return self.take_live_state();
            }
        };
        State::Ended(Box::new(Ending {
            result,
            reason: self.reason.take(),
            exit_code: self.exit_code,
            at: self.ended.unwrap_or(self.submitted),
            blocked_by: self.blocked_by,
        }))
    }

    /// The label follows from what the job has, so that no record can give a state without its data.
    fn take_live_state(&mut self) -> State {
        let (suspension, image) = match self.suspension.take() {
            Some(stored) => (Some(Suspension { reason: stored.reason, wakes: stored.wakes }), stored.image),
            None => (None, None),
        };
        let Some(mut attempt) = self.attempt.take() else {
            return match suspension {
                Some(suspension) => State::Suspended(Box::new(suspension)),
                None => State::Queued { held: self.is_held },
            };
        };
        attempt.cancelling = self.cancelling.take();
        let checkpoint =
            suspension.zip(image).map(|(suspension, image)| Box::new(Checkpoint { suspension, image }));
        match (checkpoint, self.active_move.take()) {
            (None, None) => State::Running(attempt),
            (None, Some(active_move)) => State::Moving { attempt, active_move },
            (Some(checkpoint), None) => State::Checkpointed { attempt, checkpoint },
            (Some(checkpoint), Some(active_move)) => State::Resuming { attempt, checkpoint, active_move },
        }
    }
}

impl From<Record> for Job {
    fn from(mut record: Record) -> Self {
        Self {
            state: record.take_state(),
            id: record.id,
            uuid: record.uuid,
            owner: record.owner,
            origin: match (record.client, record.adopted) {
                (Some((client, boot_id)), _) => Origin::Foreground { client, boot_id },
                (None, Some(process)) => Origin::Adopted(process),
                (None, None) => Origin::Submitted,
            },
            request: record.request,
            options: record.options,
            needs: record.needs,
            grace: record.grace,
            affinity: record.affinity,
            dependencies: None,
            parent: record.parent,
            submitted: record.submitted,
            devices: record.devices,
            placement: record.placement,
            started: record.started,
            restarts: record.restarts,
            free_restarts: record.free_restarts,
            time_spent: record.time_spent,
            totals: record.totals,
            out_of_memory: record.out_of_memory,
            moves: record.moves,
            warnings: record.warnings,
            log_bytes: record.log_bytes,
            packed_log_bytes: record.packed_log_bytes,
            unwritten_bytes: record.unwritten_bytes,
            command_digest: record.command_digest,
            guess: record.guess,
            guard: record.guard,
            found_code: record.found_code,
        }
    }
}

impl From<Job> for Record {
    fn from(job: Job) -> Self {
        let ending = job.ending();
        let suspension = job.suspension().map(|suspension| StoredSuspension {
            reason: suspension.reason.clone(),
            wakes: suspension.wakes,
            image: job.image().cloned(),
        });
        Self {
            state: job.label(),
            attempt: job.attempt().cloned().map(Box::new),
            cancelling: job.cancelling().map(str::to_owned),
            active_move: job.active_move().cloned().map(Box::new),
            suspension: suspension.map(Box::new),
            is_held: job.is_held(),
            exit_code: ending.and_then(|ending| ending.exit_code),
            reason: ending.and_then(|ending| ending.reason.clone()),
            ended: ending.map(|ending| ending.at),
            blocked_by: job.blocked_by(),
            adopted: job.adopted(),
            client: match job.origin {
                Origin::Foreground { client, boot_id } => Some((client, boot_id)),
                Origin::Submitted | Origin::Adopted(_) => None,
            },
            id: job.id,
            owner: job.owner,
            request: job.request,
            options: job.options,
            needs: job.needs,
            grace: job.grace,
            devices: job.devices,
            placement: job.placement,
            affinity: job.affinity,
            restarts: job.restarts,
            warnings: job.warnings,
            submitted: job.submitted,
            started: job.started,
            log_bytes: job.log_bytes,
            totals: job.totals,
            out_of_memory: job.out_of_memory,
            moves: job.moves,
            free_restarts: job.free_restarts,
            time_spent: job.time_spent,
            uuid: job.uuid,
            parent: job.parent,
            packed_log_bytes: job.packed_log_bytes,
            unwritten_bytes: job.unwritten_bytes,
            command_digest: job.command_digest,
            guess: job.guess,
            guard: job.guard,
            found_code: job.found_code,
        }
    }
}
