//! The machine's GPUs as one reading found them. What the driver could not report is `None`.

mod continuity;
pub mod features;
mod identity;
#[doc(hidden)]
pub mod possible;

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::continuity::XidTallies;
use self::features::Features;
use crate::metrics::IDLE_PERCENT;
use crate::sensors::{self, Sensors, Xid};
use crate::units::Bytes;

/// Less than this is not worth a word.
pub const NOTABLY_RETAINED: Bytes = Bytes::gib(1);

/// What a device is known by across readings, daemons and reboots: its UUID, where the driver gives one.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct DeviceKey(pub String);

/// A GPU, or one MIG instance of a GPU. It may gain fields, so end a literal or a pattern with `..`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Device {
    /// The GPU's number in `nvidia-smi`. A MIG instance has its GPU's.
    pub index: u32,
    pub kind: DeviceKind,
    /// `None` too if another device reports the same.
    pub uuid: Option<String>,
    /// The UUID that it reports, if another device does too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared_uuid: Option<String>,
    pub name: Option<String>,
    /// As the driver writes it: `00000000:1A:00.0`.
    pub bus_id: Option<String>,
    /// The N of `/dev/nvidiaN`, or for AMD of `/dev/dri/renderDN`.
    pub minor: Option<u32>,
    pub health: Health,
    pub memory: Option<Memory>,
    pub utilization_percent: Option<u32>,
    pub compute_mode: Option<ComputeMode>,
    pub persistence_mode: Option<bool>,
    /// Its CUDA cores times their highest clock in MHz: a rough measure of speed.
    pub core_mhz: Option<u64>,
    pub numa_node: Option<u32>,
    /// The CPUs nearest to it.
    pub cpus: Option<Vec<u32>>,
    pub links: Vec<Link>,
    pub processes: Option<Vec<GpuProcess>>,
    /// For a MIG instance, the id of its GPU instance.
    pub gpu_instance: Option<u32>,
    /// `None` if they weren't asked for, and for AMD's GPUs.
    pub features: Option<Features>,
    pub sensors: Sensors,
    /// `None` if the driver tells of no such events.
    pub xids: Option<Vec<Xid>>,
    /// It has stopped answering, and whatever is known of it is from before.
    pub stale: bool,
    /// When it last answered, since 1970.
    pub read_ms: Option<u64>,
    /// The operating system manages its memory, as on GH200 and GB200, and keeps pages that processes have left.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_numa_node: bool,
    /// Its index before a GPU dropped off the driver's list, if that was another.
    #[doc(hidden)]
    #[serde(skip)]
    pub former_index: Option<u32>,
    /// It has dropped off the driver's list, so CUDA doesn't count it, and its index is ours alone.
    #[doc(hidden)]
    #[serde(skip)]
    pub is_unlisted: bool,
    /// Neither a UUID nor a number is sure to lead a job to it.
    #[doc(hidden)]
    #[serde(skip)]
    pub is_nameless: bool,
    /// Stands in for `#[non_exhaustive]`, which would also forbid `..Device::default()` in the crates that read GPUs.
    #[doc(hidden)]
    #[serde(skip)]
    pub _non_exhaustive: (),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DeviceKind {
    #[default]
    Gpu,
    /// A GPU in MIG mode. Jobs run on its instances, not on it.
    MigParent,
    /// `shares_memory` marks each compute instance after the first of one GPU instance.
    MigInstance { slot: u32, shares_memory: bool },
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Health {
    #[default]
    Healthy,
    /// This user may not open it, so CUDA doesn't number it either.
    Forbidden,
    /// It no longer answers, and CUDA may or may not still number it.
    Lost(String),
    /// It answers, and reports a fault.
    Faulty(String),
}

impl Health {
    pub fn problem(&self) -> Option<String> {
        match self {
            Self::Healthy => None,
            Self::Forbidden => Some("this user may not open it".to_owned()),
            Self::Lost(cause) => Some(format!("lost ({cause})")),
            Self::Faulty(cause) => Some(format!("faulty ({cause})")),
        }
    }
}

/// A device's memory, as the driver gives it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Memory {
    pub total: Bytes,
    /// What the driver keeps for itself. Old drivers count it as used instead.
    pub reserved: Option<Bytes>,
    pub free: Bytes,
    /// The device has no memory of its own, and these are the host's figures.
    pub unified: bool,
}

impl Memory {
    #[doc(hidden)]
    pub fn own(total: Bytes, reserved: Option<Bytes>, free: Bytes) -> Self {
        Self { total, reserved, free, unified: false }
    }

    #[doc(hidden)]
    pub fn unified(total: Bytes, free: Bytes) -> Self {
        Self { total, reserved: None, free, unified: true }
    }

    /// What programs can have between them.
    pub fn capacity(&self) -> Bytes {
        self.total - self.reserved.unwrap_or_default()
    }

    pub fn used(&self) -> Bytes {
        self.capacity() - self.free
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ComputeMode {
    Shared,
    /// One process at a time.
    Exclusive,
    Prohibited,
}

/// How a GPU reaches another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Link {
    /// The other GPU's index.
    pub peer: u32,
    pub pcie: Option<PciePath>,
    /// Active NVLinks, direct or through a switch. AMD's xGMI counts as one.
    pub nvlinks: Option<u32>,
}

/// The farthest hop between two GPUs, nearest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PciePath {
    Board,
    Switch,
    Switches,
    HostBridge,
    NumaNode,
    System,
}

/// A process that the driver lists on a device.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GpuProcess {
    /// As the driver gives it. It names a process of ours only if `local` is set.
    pub pid: u32,
    pub memory: Option<Bytes>,
    /// It only draws, and holds no compute context.
    pub graphics: bool,
    /// The part of the time in which its kernels ran.
    pub utilization_percent: Option<u32>,
    pub local: Option<LocalProcess>,
}

/// What this machine knows of such a process.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LocalProcess {
    pub name: String,
    pub user: String,
    /// Its own pid, then its parent's, and so on up.
    #[doc(hidden)]
    pub lineage: Vec<u32>,
}

impl Link {
    #[doc(hidden)]
    pub fn new(peer: u32, pcie: Option<PciePath>, nvlinks: Option<u32>) -> Self {
        Self { peer, pcie, nvlinks }
    }
}

impl GpuProcess {
    #[doc(hidden)]
    pub fn new(
        pid: u32,
        memory: Option<Bytes>,
        graphics: bool,
        utilization_percent: Option<u32>,
        local: Option<LocalProcess>,
    ) -> Self {
        Self { pid, memory, graphics, utilization_percent, local }
    }
}

impl LocalProcess {
    #[doc(hidden)]
    pub fn new(name: String, user: String, lineage: Vec<u32>) -> Self {
        Self { name, user, lineage }
    }
}

/// From a MIG instance's name, and as it is written in a resource's: `1g.10gb` or `1g.10gb.me`.
#[doc(hidden)]
pub fn mig_profile(name: &str) -> Option<String> {
    Some(name.rsplit_once("MIG ")?.1.replace(['+', ','], "."))
}

impl Device {
    #[doc(hidden)]
    pub fn key(&self) -> DeviceKey {
        DeviceKey(self.uuid.clone().unwrap_or_else(|| format!("index-{}", self.label())))
    }

    pub fn label(&self) -> DeviceLabel {
        let mig = match self.kind {
            DeviceKind::MigInstance { slot, .. } => Some(slot),
            DeviceKind::Gpu | DeviceKind::MigParent => None,
        };
        DeviceLabel { index: self.index, mig }
    }

    /// Its speed from 0 to 1, where `fastest` is the highest `core_mhz` around. Unknown counts as the fastest.
    pub(crate) fn performance(&self, fastest: u64) -> f32 {
        self.core_mhz.map_or(1.0, |speed| (speed as f32 / fastest.max(1) as f32).min(1.0))
    }

    /// Whether the driver could carry a process from one to the other. It wants the same chip, and nobody knows if that is enough.
    #[doc(hidden)]
    pub fn is_twin_of(&self, other: &Self) -> bool {
        let model = |gpu: &Self| {
            gpu.name
                .clone()
                .zip(gpu.memory.map(|memory| memory.total))
                .filter(|_| gpu.kind == DeviceKind::Gpu)
        };
        model(self).is_some_and(|own| Some(own) == model(other))
    }

    pub fn is_mig_instance(&self) -> bool {
        self.label().mig.is_some()
    }

    /// Whether jobs could run on it when it is well and free.
    #[doc(hidden)]
    pub fn takes_jobs(&self) -> bool {
        let separate =
            matches!(self.kind, DeviceKind::Gpu | DeviceKind::MigInstance { shares_memory: false, .. });
        separate && self.health != Health::Forbidden
    }

    /// Why no job may start on it now.
    pub fn problem(&self) -> Option<String> {
        let closed = if self.compute_mode == Some(ComputeMode::Prohibited) {
            Some("its compute mode is prohibited")
        } else if self.is_nameless {
            Some("another GPU has the same UUID, and MIG or a lost GPU leaves its number in doubt")
        } else {
            None
        };
        self.ailment().or_else(|| closed.map(str::to_owned))
    }

    /// What is worth knowing, and no reason to keep jobs away.
    #[doc(hidden)]
    pub fn concerns(&self, now_ms: u64) -> Vec<String> {
        let mut concerns = sensors::concerns(&self.sensors, self.xids.as_deref().unwrap_or_default(), now_ms);
        if let Some(former) = self.former_index.filter(|_| !self.is_mig_instance()) {
            concerns.push(format!("renumbered from GPU {former}"));
        }
        if self.retained() >= NOTABLY_RETAINED {
            concerns.push(format!("{} is only kept by the system, and counts as free", self.retained()));
        }
        concerns
    }

    /// The memory that shows as used though no process holds it, where the operating system is known to keep some.
    #[doc(hidden)]
    pub fn retained(&self) -> Bytes {
        let (true, Some(memory), Some(listed)) = (self.is_numa_node, self.memory, &self.processes) else {
            return Bytes::ZERO;
        };
        // A container may not list its neighbours' processes, but their work shows.
        if listed.is_empty() && self.utilization_percent > Some(IDLE_PERCENT) {
            return Bytes::ZERO;
        }
        let held: Option<Bytes> = listed.iter().map(|process| process.memory).sum();
        held.map_or(Bytes::ZERO, |held| memory.used() - held)
    }

    /// Its memory as a new process would find it: what is only retained is free.
    #[doc(hidden)]
    pub fn usable_memory(&self) -> Option<Memory> {
        self.memory.map(|memory| Memory { free: memory.free + self.retained(), ..memory })
    }

    /// What is wrong with it, as opposed to how it is set up.
    #[doc(hidden)]
    pub fn ailment(&self) -> Option<String> {
        self.health.problem().or_else(|| self.stale.then(|| "not answering".to_owned()))
    }
}

/// A device as people name it: `2`, or `2:1` for the MIG instance in slot 1 of GPU 2.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceLabel {
    pub index: u32,
    pub mig: Option<u32>,
}

impl fmt::Display for DeviceLabel {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.mig {
            Some(slot) => write!(out, "{}:{slot}", self.index),
            None => write!(out, "{}", self.index),
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Vendor {
    #[default]
    Nvidia,
    Amd,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Inventory {
    pub vendor: Vendor,
    /// Each GPU in index order, followed by its MIG instances. Empty on a machine without a driver.
    pub devices: Vec<Device>,
    pub driver_version: Option<String>,
    /// The newest CUDA that the driver supports: 12080 is 12.8.
    pub cuda_version: Option<u32>,
    /// The driver's pids are sure to be ours, so a job with no process listed is using nothing.
    pub host_pids: bool,
}

impl Inventory {
    /// Takes out of a driver's reading what can't be true, and judges each GPU's health by the rest.
    pub fn vet(&mut self) {
        self.set_aside_shared_uuids();
        let mut fault = None;
        for device in &mut self.devices {
            device.drop_impossible();
            if !device.is_mig_instance() {
                fault = sensors::fault(&device.sensors);
            }
            if let (Health::Healthy, Some(fault)) = (&device.health, &fault) {
                device.health = Health::Faulty(fault.clone());
            }
        }
    }

    /// The GPUs among `keys`, with the MIG instances that they have now.
    pub fn with_instances(&self, keys: &BTreeSet<DeviceKey>) -> BTreeSet<DeviceKey> {
        let families = self.devices.chunk_by(|one, other| one.index == other.index);
        let chosen = families.filter(|family| family.first().is_some_and(|gpu| keys.contains(&gpu.key())));
        chosen.flatten().map(Device::key).collect()
    }

    /// Why a device takes no jobs, however well and free it is, unless its instances take them in its stead.
    pub fn mig_problem(&self, device: &Device) -> Option<&'static str> {
        let is_its_instance = |other: &Device| other.index == device.index && other.is_mig_instance();
        match device.kind {
            DeviceKind::MigParent if !self.devices.iter().any(is_its_instance) => {
                Some("in MIG mode with no instances")
            }
            DeviceKind::MigInstance { shares_memory: true, .. } => {
                Some("shares its memory with another instance")
            }
            _ => None,
        }
    }

    pub fn device(&self, key: &DeviceKey) -> Option<&Device> {
        self.devices.iter().find(|device| device.key() == *key)
    }
}
