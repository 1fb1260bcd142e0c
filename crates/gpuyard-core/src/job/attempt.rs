//! One run of a job's command. Fields may be added with defaults, since it is stored.

use serde::{Deserialize, Serialize};

use super::JobId;
use crate::inventory::DeviceLabel;
use crate::live::Mask;
use crate::process::JobCgroup;
use crate::scheduler::Grant;
use crate::units::Millis;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Attempt {
    /// Names its files and its claim, and marks its processes.
    pub token: String,
    pub boot_id: String,
    pub grant: Grant,
    /// How it was told its GPU, if that was chosen for live moves.
    #[serde(default)]
    pub mask: Option<Mask>,
    /// The cgroup that the service has made for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cgroup: Option<JobCgroup>,
    #[serde(default)]
    pub charge: Charge,
    /// The [`crate::time::Now::offset`] under which its job's moments were taken.
    #[serde(default)]
    pub clock_offset: Option<i64>,
    /// Whether its shim can take a new time limit, and has to be told of one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub takes_new_limit: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_new_limit: bool,
    /// Why it is being cancelled. The record has this beside the attempt.
    #[serde(skip)]
    pub cancelling: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(from = "(f64, Millis)", into = "(f64, Millis)")]
pub struct Charge {
    /// How many GPUs the attempt counts as.
    pub gpus: f64,
    /// Its owner has been charged for them up to this time.
    pub until: Millis,
}

impl From<(f64, Millis)> for Charge {
    fn from((gpus, until): (f64, Millis)) -> Self {
        Self { gpus, until }
    }
}

impl From<Charge> for (f64, Millis) {
    fn from(charge: Charge) -> Self {
        (charge.gpus, charge.until)
    }
}

/// A device that a job has been put on.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Placed {
    pub label: DeviceLabel,
    pub uuid: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
}

pub fn new_token(job: JobId, random: u64) -> String {
    format!("{job}-{random:016x}")
}

pub fn job_of_token(token: &str) -> Option<JobId> {
    token.split_once('-')?.0.parse().ok()
}
