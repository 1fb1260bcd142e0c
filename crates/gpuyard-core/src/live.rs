//! Live moves, in which the driver carries a process's GPU memory through the host's.

use serde::{Deserialize, Serialize};

use crate::inventory::{Device, DeviceKey, Inventory};
use crate::process::ProcessId;
use crate::units::Bytes;
use crate::visibility::Viewpoint;

/// A process whose GPU memory is, or is about to be, in its RAM.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Image {
    pub process: ProcessId,
    pub source: DeviceKey,
    pub bytes: Bytes,
    /// What a GPU must have free to take it back. A restore that runs out loses the process.
    pub room: Bytes,
    /// The driver has refused to put it on another GPU.
    pub is_pinned: bool,
}

/// Where the process has ended up. `trouble` is the first thing that went wrong on the way.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Report {
    /// It was not touched.
    Refused(String),
    /// The driver lists it there, and nowhere else.
    Running {
        on: DeviceKey,
        bytes: Bytes,
        trouble: Option<String>,
    },
    Parked {
        image: Image,
        trouble: Option<String>,
    },
    /// It lives, and will never get its GPU back.
    Lost(String),
    Gone {
        trouble: Option<String>,
    },
}

impl Report {
    /// The bytes that were moved if it runs on `target`, and otherwise what became of it.
    pub fn arrival(self, target: &DeviceKey) -> Result<Bytes, String> {
        let (fate, trouble) = match self {
            Self::Running { on, bytes, .. } if on == *target => return Ok(bytes),
            Self::Refused(reason) => return Err(reason),
            Self::Running { trouble, .. } => ("it runs where it was", trouble),
            Self::Parked { trouble, .. } => ("it is suspended, with its GPU memory in RAM", trouble),
            Self::Lost(trouble) => ("its GPU memory is lost", Some(trouble)),
            Self::Gone { trouble } => ("its process has ended", trouble),
        };
        Err(trouble.map_or(fate.to_owned(), |trouble| format!("{trouble}, and {fate}")))
    }
}

/// How a process is told its GPU, which may decide whether it can leave it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mask {
    Number,
    Uuid,
    /// It sees every GPU, with its own first.
    All,
}

impl Mask {
    pub fn text(self, viewpoint: &Viewpoint, inventory: &Inventory, gpu: &Device) -> String {
        let others = inventory
            .devices
            .iter()
            .filter(|other| self == Self::All && other.index != gpu.index && other.is_twin_of(gpu));
        viewpoint.visible_devices(
            inventory,
            &[gpu].into_iter().chain(others).collect::<Vec<_>>(),
            self == Self::Uuid,
        )
    }
}

/// What a trial has shown to work on this host and driver.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SelfTest {
    pub driver_version: String,
    /// Those under which the test passed, best first.
    pub masks: Vec<Mask>,
    /// Why only suspending works, and not moving.
    pub limit: Option<String>,
}

impl SelfTest {
    pub fn can_move(&self) -> bool {
        self.limit.is_none()
    }
}

/// `root` is the process, or an ancestor of it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MoveKind {
    Move { root: ProcessId, source: DeviceKey, target: DeviceKey },
    Suspend { root: ProcessId, source: DeviceKey },
    Resume { image: Image, target: DeviceKey },
}
