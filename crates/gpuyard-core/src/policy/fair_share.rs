//! What users are charged, and how much of that still counts towards their turn.

use std::collections::BTreeMap;

use crate::charges::part_of;
use crate::inventory::Inventory;
use crate::ledger::Booking;
use crate::metrics::IDLE_PERCENT;
use crate::metrics::usage::{Consumer, GpuUse};
use crate::scheduler::{Grant, decayed};
use crate::time::{Moment, Now};
use crate::units::Millis;
use crate::usage::{Hour, Use};

/// Older use counts for less than a millionth.
const HALF_LIVES: u64 = 20;

/// How far back use is worth reading from the disk.
pub fn horizon(half_life: Millis) -> Millis {
    Millis(half_life.0.saturating_mul(HALF_LIVES))
}

/// Each user's GPU-seconds, halved for each half-life of their age. They age by the steady clock, so that a jump of the
/// time of day wipes out nobody's use.
#[derive(Debug, Default)]
pub struct RecentUse {
    gpu_seconds: BTreeMap<String, f64>,
    decayed_at: Moment,
}

impl RecentUse {
    pub fn from_history<'a>(
        history: impl Iterator<Item = (Hour, &'a str, Use)>,
        half_life: Millis,
        now: Now,
    ) -> Self {
        let mut recent = Self { gpu_seconds: BTreeMap::new(), decayed_at: now.steady };
        for (hour, user, used) in history {
            let age = now.wall() - hour.middle();
            *recent.gpu_seconds.entry(user.to_owned()).or_default() +=
                decayed(used.booked + used.outside, age, half_life);
        }
        recent
    }

    pub fn add(&mut self, user: &str, used: Use) {
        *self.gpu_seconds.entry(user.to_owned()).or_default() += used.booked + used.outside;
    }

    pub fn decay(&mut self, half_life: Millis, now: Now) {
        let age = now.since(self.decayed_at).into();
        self.decayed_at = now.steady;
        for used in self.gpu_seconds.values_mut() {
            *used = decayed(*used, age, half_life);
        }
    }

    pub fn of(&self, user: &str) -> f64 {
        self.gpu_seconds.get(user).copied().unwrap_or(0.0)
    }
}

/// How many GPUs a grant counts as.
pub fn gpus_in(grant: &Grant, inventory: Option<&Inventory>) -> f64 {
    let part = |booking: &Booking| {
        let gpu = inventory?.device(&booking.device).filter(|_| !booking.whole)?;
        part_of(gpu, booking.bytes)
    };
    grant.bookings.iter().map(|booking| part(booking).unwrap_or(1.0)).sum()
}

/// Idle time and energy on one of a consumer's GPUs, which only a sample shows. Its energy is divided evenly.
pub fn sampled_use(consumer: &Consumer, gpu: &GpuUse, inventory: Option<&Inventory>, seconds: f64) -> Use {
    let joules =
        consumer.gpu_power_watts.map(|watts| f64::from(watts) * seconds / consumer.gpus.len() as f64);
    let mut devices = inventory.iter().flat_map(|inventory| &inventory.devices);
    let device = devices.find(|device| device.label() == gpu.label());
    let bytes = gpu.booked_bytes.max(gpu.memory_bytes);
    let held = device.zip(bytes).and_then(|(device, bytes)| part_of(device, bytes)).unwrap_or(0.0);
    let idle =
        gpu.utilization_percent.map(|percent| if percent <= IDLE_PERCENT { held * seconds } else { 0.0 });
    Use { idle, joules, ..Use::default() }
}
