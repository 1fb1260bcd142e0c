//! What the engine knows of the guard: the proxy driver that counts a job's allocations, and holds it to its booking.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::inventory::{Device, DeviceKey, Inventory, Vendor};
use crate::job::{Job, JobId, MoveMethod};
use crate::process::JobCgroup;
use crate::text::one_of;
use crate::time::Moment;
use crate::units::Bytes;

/// The first with every call that the guard wraps, so that no program can mistake a wrapper for a feature.
const OLDEST_CUDA: u32 = 12_000;
const FIRST_DRIVER_WITH_LIMITS: u32 = 615;

/// A program that has run out of memory can take this long to exit.
const EXITS_WITHIN: Duration = Duration::from_secs(60);

/// Whether a job that has just failed did so for lack of GPU memory. `failed_at` is when its last allocation failed.
pub fn explains_failure(failed_at: Option<Moment>, now: Moment) -> bool {
    failed_at.is_some_and(|then| now < then + EXITS_WITHIN)
}

/// As CUDA gives it, from NVML's `GPU-…` or `MIG-…`.
pub fn uuid_bytes(uuid: &str) -> Option<[u8; 16]> {
    Some(uuid::Uuid::try_parse(uuid.split_once('-')?.1).ok()?.into_bytes())
}

/// Which jobs get the guard.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GuardMode {
    /// Those whose user's self-test has passed with their driver.
    #[default]
    Auto,
    Always,
    Never,
}

impl fmt::Display for GuardMode {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for GuardMode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        one_of(text, &[Self::Auto, Self::Always, Self::Never])
    }
}

/// Whether an attempt is guarded, or else why not. Ledgers store the numbers, and job records the names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GuardStatus {
    On = 1,
    Untested = 2,
    FailedTest = 3,
    Container = 4,
    Unavailable = 5,
    Disabled = 6,
    Unsupported = 7,
    LiveMove = 8,
    Adopted = 9,
    Bypassed = 10,
}

impl GuardStatus {
    /// One of those that a shim can give.
    pub fn from_number(number: u64) -> Option<Self> {
        let all =
            [Self::On, Self::Untested, Self::FailedTest, Self::Container, Self::Unavailable, Self::Disabled];
        all.into_iter().find(|status| *status as u64 == number)
    }

    /// A clause that says why it is off.
    pub fn obstacle(self) -> Option<&'static str> {
        Some(match self {
            Self::On => return None,
            Self::Untested => {
                "it has yet to be tested with this driver and NVIDIA's runtime (see `gpuyard doctor`)"
            }
            Self::FailedTest => "it failed its test with this driver (see `gpuyard doctor`)",
            Self::Container => "the job runs in a container",
            Self::Unavailable => "its files could not be made, or the job's driver could not be found",
            Self::Disabled => "it is turned off (jobs.guard, or GPUYARD_MEM_LIMIT=0)",
            Self::Unsupported => {
                "it needs NVIDIA GPUs with memory of their own, and a driver for CUDA 12 or later"
            }
            Self::LiveMove => "the job has --move live",
            Self::Adopted => "the job was running already",
            Self::Bypassed => "the program loaded the driver by another path",
        })
    }
}

pub fn suits_driver(inventory: &Inventory) -> bool {
    inventory.vendor == Vendor::Nvidia && inventory.cuda_version >= Some(OLDEST_CUDA)
}

/// Why a job on these devices goes without the guard, as far as can be said before it starts.
pub fn ruled_out(
    mode: GuardMode,
    job: &Job,
    inventory: &Inventory,
    devices: &[&Device],
) -> Option<GuardStatus> {
    let suits =
        |device: &&Device| device.uuid.is_some() && device.memory.is_some_and(|memory| !memory.unified);

    if mode == GuardMode::Never {
        Some(GuardStatus::Disabled)
    } else if !suits_driver(inventory) || !devices.iter().all(suits) {
        Some(GuardStatus::Unsupported)
    } else if job.adopted().is_some() {
        Some(GuardStatus::Adopted)
    } else if job.options.means == MoveMethod::Live {
        // A restore changes the GPU under a process without its knowing.
        Some(GuardStatus::LiveMove)
    } else {
        None
    }
}

/// The cgroup in which the driver is to hold a job as well, if that is guarded. A guess is never held so: the driver
/// would show it as the GPU's size, and would fail a program that can't ask for more.
pub fn cgroup_to_limit<'a>(
    job: &Job,
    cgroup: Option<&'a JobCgroup>,
    inventory: &Inventory,
) -> Option<&'a str> {
    let has_share =
        job.request.mem.is_some() && job.attempt()?.grant.bookings.iter().any(|booking| !booking.whole);
    let cgroup = cgroup.filter(|cgroup| cgroup.is_version_2 && has_share)?;
    let major: u32 = inventory.driver_version.as_ref()?.split('.').next()?.parse().ok()?;
    cgroup.folders.first().filter(|_| major >= FIRST_DRIVER_WITH_LIMITS).map(String::as_str)
}

/// The most that the driver lets a job's cgroup take of one GPU.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DriverLimit {
    pub job: JobId,
    /// Its folder.
    pub cgroup: String,
    pub gpu: DeviceKey,
    pub bytes: Bytes,
}

/// An attempt's ledger. The job writes it, so it can be anything, and must harm nobody else.
#[derive(Debug, Clone, Default)]
pub struct Counts {
    /// `None` until the shim has decided.
    pub status: Option<GuardStatus>,
    /// A process has started CUDA through the guard.
    pub is_loaded: bool,
    pub has_asked_size: bool,
    /// In the ledger's order.
    pub gpus: Vec<GpuCounts>,
}

#[derive(Debug, Clone)]
pub struct GpuCounts {
    pub device: DeviceKey,
    /// What the job has allocated, or is about to.
    pub counted: Bytes,
    /// Since when that has been so, if it isn't changing now.
    pub steady_since: Option<Moment>,
    pub peak: Bytes,
    pub turnover: Turnover,
    /// When the latest allocation failed, if it did.
    pub failed_at: Option<Moment>,
    pub refusals: u64,
    /// What would have been counted, had the last of those been allowed.
    pub refused_total: Bytes,
    /// Two values of `CUDA_VISIBLE_DEVICES` that seem meant for different GPUs have both led to this one.
    pub has_mask_clash: bool,
}

/// Totals that only grow.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Turnover {
    pub allocated: Bytes,
    pub freed: Bytes,
    pub failures: u64,
}

impl Turnover {
    pub fn add_growth(&mut self, before: Self, after: Self) {
        self.allocated += after.allocated - before.allocated;
        self.freed += after.freed - before.freed;
        self.failures = self.failures.saturating_add(after.failures.saturating_sub(before.failures));
    }
}

/// What guards have counted on one GPU since the daemon started.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Counted {
    pub turnover: Turnover,
    /// The most in use, going by each job's peak and what the others had at the next reading.
    pub peak: Bytes,
}

/// What the guard is told of one GPU.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Limit {
    /// `None` if the GPU is the job's alone.
    pub bytes: Option<Bytes>,
    pub measure: Option<Measure>,
    /// The driver's own, if it has one.
    pub in_driver: Option<Bytes>,
}

/// How far the driver's figure for a job was from the guard's count.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Measure {
    /// Contexts, modules and graphs make it positive.
    pub correction: i64,
    pub at: Moment,
}

impl GpuCounts {
    /// Before the job has done anything.
    pub fn nothing(device: DeviceKey) -> Self {
        Self {
            device,
            counted: Bytes::ZERO,
            steady_since: None,
            peak: Bytes::ZERO,
            turnover: Turnover::default(),
            failed_at: None,
            refusals: 0,
            refused_total: Bytes::ZERO,
            has_mask_clash: false,
        }
    }

    /// `used` is the job's memory in a reading that was `asked` then. `None` if the count has moved meanwhile.
    pub fn measure(&self, used: Option<Bytes>, asked: Moment) -> Option<Measure> {
        self.steady_since.filter(|since| *since < asked)?;
        // Where the driver can't tell whose memory is whose, nothing is added to the count.
        let used = used.filter(|used| *used > Bytes::ZERO).unwrap_or(self.counted);
        Some(Measure { correction: used.0.checked_signed_diff(self.counted.0)?, at: asked })
    }
}
