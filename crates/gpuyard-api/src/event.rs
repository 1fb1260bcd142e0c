//! What a client that has subscribed is told.

use gpuyard_core::job::{JobId, JobState};
use gpuyard_core::units::Millis;
use serde::{Deserialize, Serialize};

/// A job has entered a state.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobEvent {
    pub job: JobId,
    /// The job's owner, under the system service.
    pub uid: Option<u32>,
    pub state: JobState,
    pub time_ms: Millis,
}
