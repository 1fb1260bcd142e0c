//! GPUs that an administrator has set aside for somebody over a period. Fields may be added with defaults, since they
//! are stored.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::identity::Identity;
use crate::inventory::DeviceKey;
use crate::units::Millis;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Beneficiary {
    User { uid: u32, name: String },
    Group { gid: u32, name: String },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    pub id: u64,
    /// Chosen by the client, so that asking again doesn't make a second.
    pub ticket: u64,
    pub beneficiary: Beneficiary,
    pub gpus: BTreeSet<DeviceKey>,
    pub from: Millis,
    pub until: Millis,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Reservations {
    pub last_id: u64,
    /// In order of id.
    pub all: Vec<Reservation>,
}

/// How long a job will be on its GPUs, as far as a reservation is concerned.
#[derive(Debug, Clone, Copy)]
pub struct Stay {
    /// When it will be gone at the latest, if it has a time limit.
    pub until: Option<Millis>,
    /// How long it takes to give way, if it can.
    pub notice: Option<Millis>,
}

impl Beneficiary {
    pub fn includes(&self, who: &Identity) -> bool {
        match self {
            Self::User { uid, .. } => who.uid == *uid,
            Self::Group { gid, .. } => who.is_in(*gid),
        }
    }
}

impl fmt::Display for Beneficiary {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::User { name, .. } => out.write_str(name),
            Self::Group { name, .. } => write!(out, "group {name}"),
        }
    }
}

impl Reservation {
    pub fn overlaps(&self, from: Millis, until: Millis) -> bool {
        self.from < until && from < self.until
    }

    /// Whether a job that stayed to its end could be there during the period.
    pub fn is_reached_by(&self, stay: Stay, now: Millis) -> bool {
        self.overlaps(now, stay.until.unwrap_or(Millis(u64::MAX)))
    }

    /// Whether somebody else's job may be on its GPUs now: that ends first, or still has the time to give way.
    pub fn tolerates(&self, stay: Stay, now: Millis) -> bool {
        !self.is_reached_by(stay, now) || stay.notice.is_some_and(|notice| now + notice < self.from)
    }
}
