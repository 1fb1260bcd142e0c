//! Where a job is in its life, and the one function that changes that.

use super::{ActiveMove, Attempt, Job, JobId, JobState, Placed, Suspension};
use crate::live::Image;
use crate::units::Millis;

#[derive(Debug, Clone)]
pub enum State {
    Queued {
        /// It is not to start until it is released.
        held: bool,
    },
    Running(Box<Attempt>),
    /// It is on its way to other GPUs, or into suspension. The attempt holds both places.
    Moving {
        attempt: Box<Attempt>,
        active_move: Box<ActiveMove>,
    },
    /// It has saved its work and exited, and starts again when it resumes.
    Suspended(Box<Suspension>),
    /// Its process lives on, with its GPU memory in RAM.
    Checkpointed {
        attempt: Box<Attempt>,
        checkpoint: Box<Checkpoint>,
    },
    /// That memory is being put back on a GPU.
    Resuming {
        attempt: Box<Attempt>,
        checkpoint: Box<Checkpoint>,
        active_move: Box<ActiveMove>,
    },
    Ended(Box<Ending>),
}

#[derive(Debug, Clone)]
pub struct Checkpoint {
    pub suspension: Suspension,
    pub image: Image,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Ending {
    pub result: JobResult,
    pub reason: Option<String>,
    pub exit_code: Option<i32>,
    pub at: Millis,
    /// It was cancelled because this job did not succeed.
    pub blocked_by: Option<JobId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JobResult {
    Succeeded,
    Failed,
    Cancelled,
    /// It has ended, but how is unknown.
    Lost,
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "a transition is applied at once, and never stored")]
pub enum Transition {
    Hold,
    Release,
    Start(NewAttempt),
    BeginMove(ActiveMove),
    /// A job that has stopped for a move starts again. With no move, that is over.
    Restart(NewAttempt, Option<ActiveMove>),
    /// The move is over, and the job runs.
    EndMove,
    Suspend(Suspension),
    Checkpoint(Checkpoint),
    Requeue,
    End(Ending),
}

#[derive(Debug)]
pub struct NewAttempt {
    pub attempt: Attempt,
    pub devices: Vec<Placed>,
    pub at: Millis,
}

#[derive(Debug, thiserror::Error)]
#[error("job {job} is {state}, and can't {transition}")]
pub struct IllegalTransition {
    job: JobId,
    state: JobState,
    transition: &'static str,
}

impl Ending {
    pub fn new(result: JobResult, reason: Option<String>, at: Millis) -> Self {
        Self { result, reason, exit_code: None, at, blocked_by: None }
    }

    pub fn cancelled(reason: impl Into<String>, at: Millis) -> Self {
        Self::new(JobResult::Cancelled, Some(reason.into()), at)
    }
}

impl State {
    /// What users see of it.
    pub fn label(&self) -> JobState {
        match self {
            Self::Queued { .. } => JobState::Queued,
            Self::Running(_) => JobState::Running,
            Self::Moving { .. } | Self::Resuming { .. } => JobState::Moving,
            Self::Suspended(_) | Self::Checkpointed { .. } => JobState::Suspended,
            Self::Ended(ending) => match ending.result {
                JobResult::Succeeded => JobState::Succeeded,
                JobResult::Failed => JobState::Failed,
                JobResult::Cancelled => JobState::Cancelled,
                JobResult::Lost => JobState::Lost,
            },
        }
    }

    /// Whether the scheduler counts it as running.
    pub fn is_placed(&self) -> bool {
        matches!(self, Self::Running(_) | Self::Moving { .. } | Self::Resuming { .. })
    }
}

impl Transition {
    fn verb(&self) -> &'static str {
        match self {
            Self::Hold => "be held",
            Self::Release => "be released",
            Self::Start(_) => "start",
            Self::BeginMove(_) => "begin a move",
            Self::Restart(..) => "restart",
            Self::EndMove => "end a move",
            Self::Suspend(_) => "be suspended",
            Self::Checkpoint(_) => "be checkpointed",
            Self::Requeue => "be queued again",
            Self::End(_) => "end",
        }
    }
}

impl Job {
    /// Every change of state is made here. One that isn't listed leaves the job as it is.
    pub(super) fn transition(&mut self, transition: Transition) -> Result<(), IllegalTransition> {
        use State::{Checkpointed, Ended, Moving, Queued, Resuming, Running, Suspended};

        let illegal = IllegalTransition { job: self.id, state: self.label(), transition: transition.verb() };
        let state = std::mem::replace(&mut self.state, Queued { held: false });
        self.state = match (state, transition) {
            (Queued { .. }, Transition::Hold) => Queued { held: true },
            (Queued { .. }, Transition::Release) => Queued { held: false },
            (Queued { held: false } | Suspended(_), Transition::Start(new))
            | (Moving { .. }, Transition::Restart(new, None)) => Running(self.begin_attempt(new)),
            (Moving { .. }, Transition::Restart(new, Some(active_move))) => {
                Moving { attempt: self.begin_attempt(new), active_move: Box::new(active_move) }
            }
            (Running(attempt), Transition::BeginMove(active_move)) => {
                Moving { attempt, active_move: Box::new(active_move) }
            }
            (Checkpointed { attempt, checkpoint }, Transition::BeginMove(active_move)) => {
                Resuming { attempt, checkpoint, active_move: Box::new(active_move) }
            }
            (Moving { attempt, .. } | Resuming { attempt, .. }, Transition::EndMove) => Running(attempt),
            (Moving { .. }, Transition::Suspend(suspension)) => {
                self.devices.clear();
                Suspended(Box::new(suspension))
            }
            (Moving { attempt, .. } | Resuming { attempt, .. }, Transition::Checkpoint(checkpoint)) => {
                self.devices.clear();
                Checkpointed { attempt, checkpoint: Box::new(checkpoint) }
            }
            (Running(_) | Moving { .. } | Checkpointed { .. } | Resuming { .. }, Transition::Requeue) => {
                self.started = None;
                self.devices.clear();
                Queued { held: false }
            }
            (state, Transition::End(ending)) if !matches!(state, Ended(_)) => Ended(Box::new(ending)),
            (state, _) => {
                self.state = state;
                return Err(illegal);
            }
        };
        Ok(())
    }

    fn begin_attempt(&mut self, NewAttempt { attempt, devices, at }: NewAttempt) -> Box<Attempt> {
        self.devices = devices;
        self.started = Some(at);
        *self.totals = Default::default();
        self.out_of_memory = false;
        self.packed_log_bytes = None;
        self.unwritten_bytes = None;
        Box::new(attempt)
    }
}
