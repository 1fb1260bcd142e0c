//! A job's moves and suspension, as they are stored with it. Fields may be added with defaults.

use gpuyard_core::job::{MoveMethod, MoveRecord};
use gpuyard_core::live::Image;
use gpuyard_core::scheduler::Grant;
use gpuyard_core::units::Bytes;
use serde::{Deserialize, Serialize};

/// A move, a suspension or a resumption that is under way. Meanwhile the job's attempt holds both places.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Flight {
    /// Chosen by whoever asked, so that asking again doesn't make a second. It also names the move log.
    pub ticket: u64,
    pub view: MoveRecord,
    pub source: Grant,
    /// `None` for a suspension.
    pub target: Option<Grant>,
    /// The GPU memory that it was seen to use.
    pub bytes: Bytes,
    pub stage: Stage,
}

impl Flight {
    pub fn ends_its_processes(&self) -> bool {
        matches!((self.view.means, self.stage), (_, Stage::Lost) | (MoveMethod::Restart, Stage::Leaving))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// It is saving, or is in the mover's hands.
    Leaving,
    /// It has been started on the target, and is yet to be seen there.
    Arriving,
    /// It failed there, and goes back.
    Returning,
    /// Its GPU memory is lost, and it is being killed.
    Lost,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Suspension {
    pub reason: String,
    /// It resumes as soon as there is room.
    pub wakes: bool,
    /// Its process, if that lives on.
    pub image: Option<Image>,
}
