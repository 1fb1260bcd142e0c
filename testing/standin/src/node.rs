//! `node.json`: the hardware to pretend, and the faults to inject. It is read again whenever it changes.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::Deserialize;

use crate::{Code, folder};

const MIB: u64 = 1 << 20;

/// A call's short name, and the error that it gives (`GPU_IS_LOST`, without `NVML_ERROR_`) or `HANG`.
type Faults = BTreeMap<String, String>;

#[derive(Deserialize)]
pub struct Node {
    pub driver_version: String,
    pub library_version: Option<String>,
    pub cuda_version: i32,
    #[serde(default)]
    pub errors: Faults,
    pub gpus: Vec<Gpu>,
    /// Added to every pid that is reported, as a container sees the host's pids.
    #[serde(default)]
    pub pid_offset: u32,
    /// List no processes, as in some containers.
    #[serde(default)]
    pub hide_processes: bool,
    /// Report each process's memory as unavailable, as under WSL.
    #[serde(default)]
    pub hide_process_memory: bool,
    pub context_bytes: Option<u64>,
    /// `cuMemAlloc_v2` and `cuMemFree_v2` count nothing, so that a proxy's own cost can be measured.
    #[serde(default)]
    pub free_allocations: bool,
    #[serde(default)]
    pub checkpoint: Checkpoint,
}

#[derive(Deserialize, Default)]
#[serde(default)]
pub struct Checkpoint {
    /// For `state`, `lock`, `checkpoint`, `restore` or `unlock`: a CUDA error's number, or a fault from `docs/standin.md`.
    pub faults: Faults,
    /// How long NVML goes on listing a process that has left.
    pub lag_ms: u64,
}

#[derive(Deserialize)]
pub struct Gpu {
    pub name: String,
    pub uuid: String,
    /// The N of its `/dev/nvidiaN`.
    pub minor: Option<u32>,
    /// `None` where the memory is the host's.
    pub memory_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    /// It is a NUMA node, with this number.
    pub own_numa_node: Option<u32>,
    /// Shows as used, and gives way to any process that wants it.
    #[serde(default)]
    pub retained_bytes: u64,
    /// It has dropped off the list: the GPUs after it move up by one, and keep their handles.
    #[serde(default)]
    pub unlisted: bool,
    /// Figures that are reported in place of the true ones, by the names in `docs/standin.md`.
    #[serde(default)]
    pub lies: BTreeMap<String, u64>,
    pub compute_capability: Option<[i32; 2]>,
    pub cores: Option<u32>,
    pub max_clock_mhz: Option<u32>,
    pub celsius: Option<u32>,
    pub memory_celsius: Option<u32>,
    /// Its draw when idle. Work takes it towards the limit.
    pub milliwatts: Option<u32>,
    pub limit_milliwatts: Option<u32>,
    /// The energy count starts at this moment, and follows the idle draw alone.
    pub loaded_ms: Option<u64>,
    pub clocks_mhz: Option<[u32; 2]>,
    pub throttle_reasons: Option<u64>,
    /// Corrected and uncorrected.
    pub ecc_errors: Option<[u64; 2]>,
    #[serde(default)]
    pub remapped_rows: [u32; 2],
    #[serde(default)]
    pub row_remapping_pending: bool,
    pub recovery_action: Option<u32>,
    /// Appending a code raises that Xid.
    #[serde(default)]
    pub xids: Vec<u64>,
    /// It has Hopper's performance counters.
    #[serde(default)]
    pub gpm: bool,
    pub pci: Pci,
    pub mig: Option<Mig>,
    pub fabric: Option<Fabric>,
    #[serde(default)]
    pub errors: Faults,
    #[serde(default)]
    pub compute_mode: ComputeMode,
    #[serde(default)]
    pub no_persistence: bool,
    pub numa_node: Option<u32>,
    pub cpus: Option<Vec<u32>>,
    pub pcie_switch: Option<u32>,
    /// The far end of each link: a GPU's index, or null for a switch.
    pub nvlinks: Option<Vec<Option<usize>>>,
    #[serde(default)]
    pub row_remapping_failed: bool,
    /// Processes that are there without running: a desktop, or something on a container's host.
    #[serde(default)]
    pub processes: Vec<Resident>,
}

#[derive(Deserialize, Default, Clone, Copy, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum ComputeMode {
    #[default]
    Default = 0,
    Prohibited = 2,
    ExclusiveProcess = 3,
}

#[derive(Deserialize)]
pub struct Resident {
    pub pid: u32,
    pub bytes: u64,
    #[serde(default)]
    pub graphics: bool,
    #[serde(default)]
    pub utilization: u32,
}

#[derive(Deserialize)]
pub struct Pci {
    pub bus_id: String,
}

#[derive(Deserialize)]
pub struct Mig {
    pub enabled: bool,
    pub pending: bool,
    pub max_devices: u32,
    /// The whole GPU's memory can't be read, as in a container that was given only instances.
    #[serde(default)]
    pub restricted: bool,
    pub devices: Vec<Instance>,
}

#[derive(Deserialize)]
pub struct Instance {
    pub index: u32,
    pub uuid: String,
    pub gi_id: u32,
    pub ci_id: u32,
    /// The ending of its `NVML_GPU_INSTANCE_PROFILE_` name.
    pub gi_profile: Option<String>,
    pub ci_profile: Option<String>,
    pub attributes: Attributes,
}

#[derive(Deserialize, Default)]
#[serde(default)]
pub struct Attributes {
    pub memory_mib: u64,
    pub multiprocessors: u32,
    pub gi_slices: u32,
    pub ci_slices: u32,
    pub copy_engines: u32,
    pub decoders: u32,
    pub encoders: u32,
    pub jpeg_engines: u32,
    pub ofa_engines: u32,
}

#[derive(Deserialize)]
pub struct Fabric {
    pub cluster_uuid: String,
    pub clique_id: u32,
    pub state: FabricState,
    pub status: String,
}

#[derive(Deserialize, Clone, Copy)]
#[serde(rename_all = "snake_case")]
pub enum FabricState {
    NotSupported,
    NotStarted,
    InProgress,
    Completed,
}

/// A GPU's position in `gpus`, and the slot of one of its instances.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Address {
    pub gpu: usize,
    pub slot: Option<u32>,
}

#[derive(Clone, Copy)]
pub struct Device<'a> {
    pub node: &'a Node,
    pub address: Address,
    pub gpu: &'a Gpu,
    pub instance: Option<&'a Instance>,
}

impl Node {
    pub fn load() -> Option<Arc<Self>> {
        type Stamp = (u64, i64, i64);
        static LOADED: Mutex<Option<(Stamp, Arc<Node>)>> = Mutex::new(None);
        let path = folder().join("node.json");
        let file = std::fs::metadata(&path).ok()?;
        let stamp = (file.ino(), file.mtime(), file.mtime_nsec());
        let mut loaded = LOADED.lock().ok()?;
        if loaded.as_ref().is_none_or(|(known, _)| *known != stamp) {
            // A half-written file leaves the last good one in force.
            if let Ok(node) = serde_json::from_slice(&std::fs::read(&path).ok()?) {
                *loaded = Some((stamp, Arc::new(node)));
            }
        }
        loaded.as_ref().map(|(_, node)| Arc::clone(node))
    }

    /// Loads the node and gives the error injected into `call`, after waiting out any injected hang.
    pub fn for_call(call: &str, gpu: Option<usize>) -> Result<Arc<Self>, Code> {
        loop {
            let node = Self::load().ok_or(error_code("DRIVER_NOT_LOADED"))?;
            let own = gpu.and_then(|gpu| node.gpus.get(gpu)).map(|gpu| &gpu.errors);
            let fault = own
                .into_iter()
                .chain([&node.errors])
                .find_map(|faults| faults.get(call).or(faults.get("all")));
            match fault.map(String::as_str) {
                None => return Ok(node),
                Some("HANG") => std::thread::sleep(Duration::from_millis(20)),
                Some(name) => return Err(error_code(name)),
            }
        }
    }

    pub fn device(&self, address: Address) -> Option<Device<'_>> {
        self.devices().find(|device| device.address == address)
    }

    /// Each GPU, followed by its instances.
    pub fn devices(&self) -> impl Iterator<Item = Device<'_>> {
        self.gpus.iter().enumerate().filter(|(_, gpu)| !gpu.unlisted).flat_map(move |(position, gpu)| {
            let instances = gpu.mig.iter().filter(|mig| mig.enabled).flat_map(|mig| &mig.devices).map(Some);
            [None].into_iter().chain(instances).map(move |instance: Option<&Instance>| Device {
                node: self,
                address: Address { gpu: position, slot: instance.map(|i| i.index) },
                gpu,
                instance,
            })
        })
    }

    pub fn context_bytes(&self) -> u64 {
        self.context_bytes.unwrap_or(700 * MIB)
    }
}

impl<'a> Device<'a> {
    pub fn uuid(&self) -> &'a str {
        self.instance.map_or(&self.gpu.uuid, |instance| &instance.uuid)
    }

    /// Its GPU's position among those that are listed.
    pub fn index(&self) -> u32 {
        self.node.gpus[..self.address.gpu].iter().filter(|gpu| !gpu.unlisted).count() as u32
    }

    pub fn lie(&self, figure: &str) -> Option<u64> {
        self.gpu.lies.get(figure).copied()
    }

    /// The kernel numbers device files in the order in which it probed the cards, which need not be NVML's.
    pub fn minor(&self) -> u32 {
        self.gpu.minor.unwrap_or(((self.address.gpu + 1) % self.node.gpus.len()) as u32)
    }

    pub fn name(&self) -> String {
        match self.instance.map(|instance| &instance.attributes) {
            Some(size) => {
                format!("{} MIG {}g.{}gb", self.gpu.name, size.gi_slices, size.memory_mib.div_ceil(1024))
            }
            None => self.gpu.name.clone(),
        }
    }

    pub fn is_partitioned(&self) -> bool {
        self.instance.is_none() && self.gpu.mig.as_ref().is_some_and(|mig| mig.enabled)
    }

    /// Neither in MIG mode nor an instance, for both of which many figures are missing.
    pub fn is_whole(&self) -> bool {
        self.instance.is_none() && !self.is_partitioned()
    }

    /// Total and reserved bytes.
    pub fn size(&self) -> Option<(u64, u64)> {
        match self.instance {
            Some(instance) => Some((instance.attributes.memory_mib * MIB, 0)),
            None => self
                .gpu
                .memory_bytes
                .map(|total| (total, self.gpu.reserved_bytes.unwrap_or(total / MIB / 160 * MIB))),
        }
    }
}

const ERRORS: [(&str, Code); 18] = [
    ("SUCCESS", 0),
    ("UNINITIALIZED", 1),
    ("INVALID_ARGUMENT", 2),
    ("NOT_SUPPORTED", 3),
    ("NO_PERMISSION", 4),
    ("NOT_FOUND", 6),
    ("INSUFFICIENT_SIZE", 7),
    ("DRIVER_NOT_LOADED", 9),
    ("TIMEOUT", 10),
    ("FUNCTION_NOT_FOUND", 13),
    ("GPU_IS_LOST", 15),
    ("RESET_REQUIRED", 16),
    ("LIB_RM_VERSION_MISMATCH", 18),
    ("ARGUMENT_VERSION_MISMATCH", 25),
    ("DEPRECATED", 26),
    ("NOT_READY", 27),
    ("GPU_NOT_FOUND", 28),
    ("UNKNOWN", 999),
];

pub fn error_code(name: &str) -> Code {
    ERRORS.iter().find(|(known, _)| *known == name).map_or(999, |(_, code)| *code)
}
