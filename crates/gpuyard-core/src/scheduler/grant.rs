//! What the scheduler gives a job.

use serde::{Deserialize, Serialize};

use crate::inventory::DeviceKey;
use crate::ledger::Booking;
use crate::units::{Bytes, MilliCpus, Millis};

/// What a running job has been given.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    #[serde(default)]
    pub node: usize,
    pub bookings: Vec<Booking>,
    pub cpus: MilliCpus,
    /// Includes its share of any GPU whose memory is the host's.
    pub ram: Bytes,
    /// The RAM that was in use outside all bookings when this was granted.
    pub ram_baseline: Bytes,
    /// When it will be gone at the latest.
    pub until: Option<Millis>,
    /// How much of each GPU's time it is known to want.
    #[serde(default, skip_serializing_if = "crate::request::is_zero")]
    pub busy_percent: u32,
}

impl Grant {
    pub fn devices(&self) -> impl Iterator<Item = &DeviceKey> + Clone {
        self.bookings.iter().map(|booking| &booking.device)
    }

    pub fn has(&self, device: &DeviceKey) -> bool {
        self.devices().any(|own| own == device)
    }

    pub fn has_place_of(&self, other: &Self) -> bool {
        self.node == other.node && self.devices().eq(other.devices())
    }

    /// What a job holds on its way from here to `target`.
    pub fn with(&self, target: &Self) -> Self {
        let left = self.bookings.iter().filter(|booking| !target.has(&booking.device));
        Self { bookings: left.chain(&target.bookings).cloned().collect(), ..target.clone() }
    }
}
