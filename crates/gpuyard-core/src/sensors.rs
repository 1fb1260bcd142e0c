//! What a GPU reports beyond what placement needs, and what that says of its health.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::text::{count, list};
use crate::xids::{self, Class};

/// One GPU's sensors and error counts. What it can't report is `None`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sensors {
    /// Of its die.
    pub temperature_celsius: Option<f32>,
    /// Of its memory.
    pub memory_temperature_celsius: Option<f32>,
    /// Of its whole board.
    pub power_watts: Option<f32>,
    /// The draw above which it slows itself.
    pub power_limit_watts: Option<f32>,
    /// Since the driver was loaded.
    pub energy_joules: Option<f64>,
    /// Of its compute units.
    pub core_clock_mhz: Option<u32>,
    /// Of its memory.
    pub memory_clock_mhz: Option<u32>,
    /// The part of the time in which its memory was read or written.
    pub memory_busy_percent: Option<u32>,
    /// How busy its video encoder is.
    pub encoder_percent: Option<u32>,
    /// How busy its video decoder is.
    pub decoder_percent: Option<u32>,
    /// Of the fan's full speed.
    pub fan_percent: Option<u32>,
    /// PCIe packets that had to be sent again.
    pub pcie_replays: Option<u64>,
    /// Why it runs slower than it could.
    pub throttling: Option<Vec<Throttle>>,
    /// Memory errors that ECC has put right since the driver was loaded.
    pub ecc_corrected: Option<u64>,
    /// Those that it could not.
    pub ecc_uncorrected: Option<u64>,
    /// Bad rows of memory that spare ones stand in for.
    pub remapped_rows: Option<RemappedRows>,
    /// The driver asks for a reset, a reboot or another recovery of this GPU.
    pub needs_recovery: Option<bool>,
    /// The driver asks for its IMEX domain to be recovered, which matters only to memory shared between machines.
    pub imex_needs_recovery: Option<bool>,
    /// Read only by the exporter, and only from Hopper on.
    pub activity: Option<Activity>,
}

/// A cause of lowered clocks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Throttle {
    /// It draws all the power that it may, as a busy GPU often does.
    PowerCap,
    /// It is too hot.
    Thermal,
    /// The power supply has asked it to slow down.
    PowerBrake,
    /// Its own protection has cut the clocks by half or more.
    Hardware,
}

/// A GPU's use of its spare rows of memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RemappedRows {
    /// Rows replaced after errors that ECC put right.
    pub corrected: u32,
    /// Rows replaced after errors that it could not.
    pub uncorrected: u32,
    /// A replacement waits for the next reset.
    pub pending: bool,
    /// A bad row could not be replaced.
    pub failed: bool,
}

/// What a GPU's performance counters saw since the reading before.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Activity {
    /// The part of the time in which anything ran.
    pub engine_percent: Option<f32>,
    /// The part of the time in which tensor cores worked.
    pub tensor_percent: Option<f32>,
    /// The part of the memory's bandwidth that was used.
    pub memory_bandwidth_percent: Option<f32>,
    /// Megabytes a second from the GPU.
    pub pcie_sent_mbps: Option<f32>,
    /// Megabytes a second to it.
    pub pcie_received_mbps: Option<f32>,
}

/// The errors with one of NVIDIA's Xid codes that a GPU has had while it was watched.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Xid {
    /// As in the kernel's log.
    pub code: u32,
    /// How many.
    pub count: u64,
    /// When the last was noticed, since 1970.
    pub last_ms: u64,
    /// It is the hardware's fault, and the GPU has not been seen to recover.
    pub outstanding: bool,
}

/// One occurrence.
pub fn xid(code: u32, at_ms: u64) -> Xid {
    Xid { code, count: 1, last_ms: at_ms, outstanding: xids::class(code) != Class::Harmless }
}

/// Whether every error with this code leaves its GPU unfit.
pub fn is_hardware_xid(code: u32) -> bool {
    xids::class(code) == Class::Fatal
}

/// What a value of `nvmlDeviceGpuRecoveryAction_t` asks to have recovered: the GPU, and its IMEX domain.
pub fn recovery(action: u32) -> Option<(bool, bool)> {
    const RECOVER_IMEX_DOMAIN: u32 = 5;
    match action {
        0 => Some((false, false)),
        RECOVER_IMEX_DOMAIN => Some((false, true)),
        // Seven are defined, and drivers go on adding to them.
        1..=63 => Some((true, false)),
        _ => None,
    }
}

/// Adds `new` to `tally`, which stays in order of code.
pub(crate) fn count_xids(tally: &mut Vec<Xid>, new: impl IntoIterator<Item = Xid>) {
    const MOST_CODES: usize = 64;
    for xid in new {
        match tally.binary_search_by_key(&xid.code, |known| known.code) {
            Ok(at) => tally[at] = Xid { count: tally[at].count.saturating_add(xid.count), ..xid },
            Err(at) if tally.len() < MOST_CODES || xid.outstanding => tally.insert(at, xid),
            Err(_) => {}
        }
    }
}

impl fmt::Display for Xid {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Xid {}: {}", self.code, xids::meaning(self.code))
    }
}

impl fmt::Display for Throttle {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::PowerCap => "its power limit",
            Self::Thermal => "heat",
            Self::PowerBrake => "the power supply",
            Self::Hardware => "its own protection",
        })
    }
}

/// Why a GPU that reports this should get no jobs.
pub fn fault(sensors: &Sensors) -> Option<String> {
    match (sensors.needs_recovery, sensors.ecc_uncorrected) {
        _ if sensors.remapped_rows.is_some_and(|rows| rows.failed) => {
            Some("its memory has bad rows that can't be remapped".to_owned())
        }
        (Some(true), _) => Some("the driver asks for a reset or another recovery".to_owned()),
        // A driver that says when to reset also knows which errors it has contained.
        (None, Some(errors @ 1..)) => Some(count(errors as usize, "uncorrectable memory error")),
        _ => None,
    }
}

/// What is worth knowing, and no reason to keep jobs away.
pub fn concerns(sensors: &Sensors, xids: &[Xid], now_ms: u64) -> Vec<String> {
    let abnormal = sensors.throttling.iter().flatten().filter(|cause| **cause != Throttle::PowerCap);
    let slowed = Some(list(abnormal, usize::MAX)).filter(|causes| !causes.is_empty());
    let pending = sensors.remapped_rows.is_some_and(|rows| rows.pending);
    let contained =
        sensors.ecc_uncorrected.filter(|errors| *errors > 0 && sensors.needs_recovery == Some(false));
    let imex = sensors.imex_needs_recovery == Some(true);
    let recent = xids.iter().filter(|xid| !xid.outstanding && is_recent(xid, now_ms));
    [
        slowed.map(|causes| format!("slowed by {causes}")),
        pending.then(|| "bad memory will be remapped at its next reset".to_owned()),
        contained.map(|errors| count(errors as usize, "contained memory error")),
        imex.then(|| {
            "its IMEX domain must be recovered before it shares memory with other machines".to_owned()
        }),
    ]
    .into_iter()
    .flatten()
    .chain(recent.map(Xid::to_string))
    .collect()
}

/// An old Xid must not look current.
pub fn is_recent(xid: &Xid, now_ms: u64) -> bool {
    const FIVE_MINUTES: u64 = 300_000;
    now_ms.saturating_sub(xid.last_ms) < FIVE_MINUTES
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_uncorrected_error_is_a_fault_unless_the_driver_has_contained_it() {
        let errors =
            |needs_recovery| Sensors { ecc_uncorrected: Some(2), needs_recovery, ..Sensors::default() };
        assert_eq!(fault(&errors(None)).unwrap(), "2 uncorrectable memory errors");
        assert_eq!(fault(&errors(Some(false))), None);
        assert_eq!(concerns(&errors(Some(false)), &[], 0), ["2 contained memory errors"]);
    }

    #[test]
    fn a_power_cap_and_an_old_xid_are_no_concern() {
        let throttling = Some(vec![Throttle::PowerCap, Throttle::Thermal]);
        let sensors = Sensors { throttling, ..Sensors::default() };
        assert_eq!(
            concerns(&sensors, &[xid(13, 0), xid(31, 900_000)], 1_000_000),
            ["slowed by heat", "Xid 31: a program used a bad address"]
        );
    }
}
