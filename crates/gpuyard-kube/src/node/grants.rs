//! What has been handed to containers. Each grant is a file, so that it outlasts the agent and a reboot.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use gpuyard_core::guard::uuid_bytes;
use gpuyard_core::inventory::DeviceKey;
use gpuyard_core::policy::sizing::unmeasured_context;
use gpuyard_core::units::Bytes;
use gpuyard_guard::LEDGER_VARIABLE;
use gpuyard_guard::file::{self, Terms};
use gpuyard_guard::ledger::NO_LIMIT;
use gpuyard_guard::names::{IN_CONTAINER, PRELOAD_LIST};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::cdi;
use crate::model::objects::ObjectName;
use crate::model::records::Uid;

/// Of the CDI device that carries a grant's variables and its guard.
pub const KIND: &str = "gpuyard.io/grant";
const LEDGER_IN_CONTAINER: &str = "/opt/gpuyard/ledger";

/// The GPUs of one container, or of one request of a claim. Fields are only added, with defaults.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Grant {
    /// The pod's uid, or the claim's.
    pub owner: Uid,
    pub pods: BTreeMap<Uid, ObjectName>,
    pub gpus: Vec<Portion>,
    pub claim: Option<Request>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub claim: ObjectName,
    pub name: String,
    /// It is for a monitor, which books nothing.
    pub is_admins: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Portion {
    pub uuid: String,
    /// `None` is all of it.
    pub memory: Option<Bytes>,
    pub total: Option<Bytes>,
    /// What DRA's allocator has counted for it, and the id that it gave to that.
    pub consumed: Option<Bytes>,
    pub share: Option<String>,
}

impl Grant {
    pub fn books(&self) -> bool {
        self.claim.as_ref().is_none_or(|request| !request.is_admins)
    }

    pub fn portion_of(&self, gpu: &DeviceKey) -> Option<&Portion> {
        self.gpus.iter().find(|portion| portion.uuid == gpu.0)
    }

    pub fn uuids(&self) -> String {
        self.gpus.iter().map(|portion| portion.uuid.as_str()).collect::<Vec<_>>().join(",")
    }

    pub fn variables(&self) -> BTreeMap<String, String> {
        let memory = self.gpus.iter().filter_map(|portion| portion.memory).min();
        let largest = self.gpus.iter().filter_map(|portion| portion.total).max();
        let fraction = memory
            .zip(largest)
            .map(|(memory, total)| format!("{:.4}", memory.0 as f64 / total.0.max(1) as f64));
        let variables = [
            ("GPUYARD_GPU_UUIDS", Some(self.uuids())),
            ("GPUYARD_MEM_BYTES", memory.map(|memory| memory.0.to_string())),
            ("GPUYARD_MEM_FRACTION", fraction),
        ];
        variables.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
    }

    /// `guard` is the guard's folder, and the grant's ledger.
    pub fn spec(&self, name: &str, guard: Option<(&Path, &Path)>) -> Value {
        let mut variables = self.variables();
        // CUDA's images set it to `all`, and NVIDIA's runtime would honour that too.
        variables.insert("NVIDIA_VISIBLE_DEVICES".to_owned(), "void".to_owned());
        let mut mounts = Vec::new();
        if let Some((folder, ledger)) = guard {
            let mount = |host: &Path, inside: &str, access: &str| json!({"hostPath": host, "containerPath": inside, "options": [access, "nosuid", "nodev", "bind"]});
            // A variable would replace the image's own library path.
            mounts.push(mount(&folder.join(PRELOAD_LIST), "/etc/ld.so.preload", "ro"));
            mounts.push(mount(folder, IN_CONTAINER, "ro"));
            mounts.push(mount(ledger, LEDGER_IN_CONTAINER, "rw"));
            variables.insert(LEDGER_VARIABLE.to_owned(), LEDGER_IN_CONTAINER.to_owned());
        }
        let variables: Vec<_> = variables.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let device = json!({"name": name, "containerEdits": {"env": variables, "mounts": mounts}});
        json!({"cdiVersion": cdi::VERSION, "kind": KIND, "devices": [device]})
    }

    /// Opens its ledger, and makes that if there is none. It names no socket, so the share never grows.
    pub fn open_ledger(&self, path: &Path) -> io::Result<File> {
        if let Ok(file) = File::options().read(true).write(true).open(path) {
            return Ok(file);
        }
        let terms = |portion: &Portion| {
            let size = portion.memory.or(portion.total)?;
            let limit = portion.memory.map_or(NO_LIMIT, |memory| memory.0);
            Some(Terms {
                uuid: uuid_bytes(&portion.uuid)?,
                size: size.0,
                is_guess: false,
                context: unmeasured_context(size).0,
                limit,
            })
        };
        let terms =
            self.gpus.iter().map(terms).collect::<Option<Vec<_>>>().ok_or(io::ErrorKind::Unsupported)?;
        // A container's user can be anybody, so only the folder keeps the host's users out.
        let folder = path.parent().unwrap_or(path);
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let draft = path.with_extension("draft");
        let file = File::options().read(true).write(true).create(true).truncate(true).open(&draft)?;
        file::write_new(&file, "", b"", &terms)?;
        file.set_permissions(fs::Permissions::from_mode(0o666))?;
        fs::rename(draft, path).map(|()| file)
    }
}

/// By name. One that is damaged is left out, and is made again if the kubelet asks.
pub fn load(folder: &Path) -> BTreeMap<String, Grant> {
    let read = |entry: fs::DirEntry| {
        let name = entry.file_name().to_str()?.strip_suffix(".json")?.to_owned();
        Some((name, serde_json::from_slice(&fs::read(entry.path()).ok()?).ok()?))
    };
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(read).collect()
}
