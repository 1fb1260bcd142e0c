//! A move that is under way, and a suspension. Fields may be added with defaults, since they are stored.

use serde::{Deserialize, Serialize};

use super::{MoveMethod, MoveRecord};
use crate::inventory::DeviceKey;
use crate::moves::Purpose;
use crate::scheduler::Grant;
use crate::units::Bytes;

/// A move, a suspension or a resumption.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ActiveMove {
    /// Chosen by whoever asked, so that asking again doesn't make a second. It also names the move log.
    pub ticket: u64,
    /// What the job's history will say of it.
    #[serde(rename = "view")]
    pub record: MoveRecord,
    pub source: Grant,
    /// `None` for a suspension.
    pub target: Option<Grant>,
    /// The GPU memory that the job was seen to use.
    pub bytes: Bytes,
    pub stage: Stage,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// The job is saving, or is in the mover's hands.
    Leaving,
    /// It has been started on the target, and is yet to be seen there.
    Arriving,
    /// It failed there, and goes back.
    Returning,
    /// Its GPU memory is lost, and it is being killed.
    Lost,
}

#[derive(Debug, Clone)]
pub struct Suspension {
    pub reason: String,
    /// The job resumes as soon as there is room. Otherwise it waits for `gpuyard resume`.
    pub wakes: bool,
}

impl ActiveMove {
    pub fn method(&self) -> MoveMethod {
        self.record.means
    }

    pub fn target_device(&self) -> Option<&DeviceKey> {
        self.target.as_ref()?.devices().next()
    }

    pub fn ends_its_processes(&self) -> bool {
        matches!((self.method(), self.stage), (_, Stage::Lost) | (MoveMethod::Restart, Stage::Leaving))
    }

    /// A job that was preempted comes back by itself, and so does one whose move was cut short.
    pub fn suspension(&self, trouble: Option<String>) -> Suspension {
        Suspension {
            reason: trouble.unwrap_or_else(|| self.record.reason.clone()),
            wakes: self.target.is_some() || self.record.purpose != Purpose::Request,
        }
    }
}
