//! Finding or making the CDI devices by which a container runtime gives a container its GPUs.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use gpuyard_core::inventory::Device;
use serde::Deserialize;
use serde_json::{Value, json};

/// What NVIDIA's toolkit writes by itself, or with `nvidia-ctk cdi generate`.
const NVIDIAS: &str = "nvidia.com/gpu";
/// All that the GPU Operator writes. It has one device, with every GPU in it.
const OPERATORS: &str = "management.nvidia.com/gpu";
/// What we make of that.
const DERIVED: &str = "gpuyard.io/nvidia";
const CONTROLS: [&str; 4] =
    ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"];
const CAPABILITIES: &str = "/proc/driver/nvidia/capabilities";
const LARGEST_SPEC: u64 = 16 << 20;
/// The first with `hostPath` for device files.
pub const VERSION: &str = "0.5.0";
/// Our own files begin so.
pub const PREFIX: &str = "gpuyard-";

/// Whether GPUs are handed over as CDI devices.
#[derive(Debug, Clone, PartialEq)]
pub enum Cdi {
    /// Otherwise by `NVIDIA_VISIBLE_DEVICES`.
    IfFound,
    Required,
    /// Devices of this kind, which are named by UUID.
    Kind(String),
    Never,
}

impl std::str::FromStr for Cdi {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "any" => Ok(Self::Required),
            "none" => Ok(Self::Never),
            kind if kind.contains('/') && !kind.contains('=') => Ok(Self::Kind(kind.to_owned())),
            _ => Err("it must be any, none, or a kind such as nvidia.com/gpu"),
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    cdi_version: String,
    kind: String,
    devices: Vec<SpecDevice>,
    #[serde(default)]
    container_edits: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SpecDevice {
    name: String,
    container_edits: Value,
}

impl Spec {
    /// One that was written before an upgrade names libraries that are gone, and would fail every container.
    fn is_for_another_driver(&self, running: Option<&str>) -> bool {
        let paths = self.container_edits["mounts"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|mount| mount["hostPath"].as_str());
        let versions: Vec<_> = paths
            .filter_map(|path| Some(path.rsplit_once("/libcuda.so.")?.1))
            .filter(|version| version.contains('.'))
            .collect();
        running.is_some_and(|running| !versions.is_empty() && !versions.contains(&running))
    }
}

/// The others' files, each with its size and time, by which a change is noticed.
pub type Listing = Vec<(PathBuf, u64, Option<SystemTime>)>;

pub fn list(folders: &[PathBuf]) -> Listing {
    let entries = folders.iter().flat_map(|folder| fs::read_dir(folder).into_iter().flatten().flatten());
    let describe = |path: PathBuf| {
        let is_spec = ["json", "yaml"].contains(&path.extension()?.to_str()?);
        let found = fs::metadata(&path).ok().filter(|found| found.is_file() && is_spec)?;
        (!path.file_name()?.to_str()?.starts_with(PREFIX)).then(|| (path, found.len(), found.modified().ok()))
    };
    let mut listing: Listing = entries.filter_map(|entry| describe(entry.path())).collect();
    listing.sort();
    listing
}

fn read((path, size, _): &(PathBuf, u64, Option<SystemTime>)) -> Result<Spec, String> {
    let failed = |cause: &dyn std::fmt::Display| {
        format!("{} can't be read ({})", path.display(), cause.to_string().lines().next().unwrap_or_default())
    };
    if *size > LARGEST_SPEC {
        return Err(failed(&"it is over 16M"));
    }
    // JSON is YAML too.
    serde_saphyr::from_str(&fs::read_to_string(path).map_err(|error| failed(&error))?)
        .map_err(|error| failed(&error))
}

/// Leaves the old contents or the new, so that a runtime never reads half a file.
pub fn replace(path: &Path, contents: &Value) -> Result<(), String> {
    let write = || -> io::Result<()> {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let draft = path.with_extension("draft");
        let mut file = fs::File::create(&draft)?;
        file.write_all(contents.to_string().as_bytes())?;
        file.sync_all()?;
        fs::rename(draft, path)
    };
    write().map_err(|error| format!("can't write {}: {error}", path.display()))
}

/// The kind in which each of `gpus` is a device, named by its UUID. `None` if CDI isn't to be used.
///
/// Any spec that must be made is written to `own_folder`.
pub fn resolve(
    wish: &Cdi,
    listing: &Listing,
    gpus: &[&Device],
    driver_version: Option<&str>,
    own_folder: &Path,
) -> Result<Option<String>, String> {
    let wanted = match wish {
        Cdi::Never => return Ok(None),
        Cdi::Kind(kind) => kind,
        Cdi::IfFound | Cdi::Required => NVIDIAS,
    };
    let mut specs = Vec::new();
    let mut damage = String::new();
    for file in listing {
        match read(file) {
            Ok(spec) if spec.is_for_another_driver(driver_version) => {
                damage = format!("; {} is for another version of the driver", file.0.display())
            }
            Ok(spec) => specs.push((file.0.parent(), spec)),
            Err(problem) => damage = format!("; {problem}"),
        }
    }
    // A runtime drops a device that two files of one folder have.
    let resolves = |gpu: &Device| {
        let mut counts = BTreeMap::<_, usize>::new();
        for (folder, spec) in specs.iter().filter(|(_, spec)| spec.kind == wanted) {
            *counts.entry(folder).or_default() +=
                spec.devices.iter().filter(|device| device.name == gpu.key().0).count();
        }
        counts.values().max() == Some(&1)
    };
    let Some(missing) = gpus.iter().find(|gpu| !resolves(gpu)) else { return Ok(Some(wanted.to_owned())) };
    match (wish, specs.iter().rfind(|(_, spec)| spec.kind == OPERATORS)) {
        (Cdi::IfFound | Cdi::Required, Some((_, operators))) => {
            replace(
                &own_folder.join(format!("{PREFIX}nvidia.json")),
                &derive(operators, gpus, CAPABILITIES.as_ref())?,
            )?;
            Ok(Some(DERIVED.to_owned()))
        }
        (Cdi::IfFound, None) => Ok(None),
        _ => Err(format!(
            "the CDI device {wanted}={} is in no spec, or in two{damage}; on the node, run \
             `nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml`",
            missing.key().0
        )),
    }
}

/// The device files that a MIG instance needs beside its GPU's: that of its GPU instance, and of the first compute instance there.
fn instance_files(instance: &Device, gpu_minor: u32, capabilities: &Path) -> Option<[String; 2]> {
    let folder = capabilities.join(format!("gpu{gpu_minor}/mig/gi{}", instance.gpu_instance?));
    let numbers = fs::read_dir(&folder).ok()?.flatten();
    let first = numbers
        .filter_map(|entry| entry.file_name().to_str()?.strip_prefix("ci")?.parse::<u32>().ok())
        .min()?;
    let file = |folder: &Path| {
        let text = fs::read_to_string(folder.join("access")).ok()?;
        let minor: u32 =
            text.lines().find_map(|line| line.strip_prefix("DeviceFileMinor:"))?.trim().parse().ok()?;
        Some(format!("/dev/nvidia-caps/nvidia-cap{minor}"))
    };
    Some([file(&folder)?, file(&folder.join(format!("ci{first}")))?])
}

/// A spec with the operator's libraries and hooks, and a device for each GPU.
fn derive(operators: &Spec, gpus: &[&Device], capabilities: &Path) -> Result<Value, String> {
    let all =
        operators.devices.iter().map(|device| &device.container_edits).chain([&operators.container_edits]);
    let files: Vec<_> = all.filter_map(|edits| edits["deviceNodes"].as_array()).flatten().collect();
    let find = |path: &str| files.iter().copied().find(|file| file["path"] == path).cloned();
    let device = |gpu: &&Device| {
        let lacking = || {
            format!(
                "the GPU Operator's CDI spec lacks a device file of GPU {}; restart its container toolkit on this node",
                gpu.label()
            )
        };
        let minor = gpu.minor.ok_or_else(lacking)?;
        let mut own = vec![find(&format!("/dev/nvidia{minor}")).ok_or_else(lacking)?];
        if gpu.is_mig_instance() {
            for path in instance_files(gpu, minor, capabilities).ok_or_else(lacking)? {
                own.push(find(&path).ok_or_else(lacking)?);
            }
        }
        Ok(json!({"name": gpu.key().0, "containerEdits": {"deviceNodes": own}}))
    };
    let devices = gpus.iter().map(device).collect::<Result<Vec<_>, String>>()?;
    let mut common = operators.container_edits.as_object().cloned().unwrap_or_default();
    common.insert("deviceNodes".to_owned(), CONTROLS.into_iter().filter_map(find).collect());
    let is_older = ["0.3.0", "0.4.0"].contains(&operators.cdi_version.as_str());
    let version = if is_older { VERSION } else { &operators.cdi_version };
    Ok(json!({"cdiVersion": version, "kind": DERIVED, "devices": devices, "containerEdits": common}))
}

#[cfg(test)]
mod tests {
    use gpuyard_core::inventory::DeviceKind;

    use super::*;

    const OPERATOR: &str = "cdiVersion: 0.5.0\nkind: management.nvidia.com/gpu\ndevices:\n- name: all\n  containerEdits:\n    \
        deviceNodes: [{path: /dev/nvidia0}, {path: /dev/nvidia3, hostPath: /driver/dev/nvidia3}, {path: /dev/nvidiactl},\n      \
        {path: /dev/nvidia-caps/nvidia-cap1}, {path: /dev/nvidia-caps/nvidia-cap12}, {path: /dev/nvidia-caps/nvidia-cap14}]\n\
        containerEdits: {env: [NVIDIA_VISIBLE_DEVICES=void]}\n";
    const TOOLKIT: &str =
        "cdiVersion: 0.5.0\nkind: nvidia.com/gpu\ndevices: [{name: GPU-a, containerEdits: {}}]\n";

    fn gpu() -> Device {
        Device { uuid: Some("GPU-a".into()), minor: Some(3), ..Device::default() }
    }

    fn resolved(wish: Cdi, files: &[&str]) -> Result<Option<String>, String> {
        let folder = tempfile::tempdir().unwrap();
        for (number, text) in files.iter().enumerate() {
            fs::write(folder.path().join(format!("{number}.yaml")), text).unwrap();
        }
        resolve(&wish, &list(&[folder.path().to_owned()]), &[&gpu()], Some("580.2"), folder.path())
    }

    #[test]
    fn a_kind_is_used_only_if_every_gpu_resolves_in_it() {
        let windows = format!("\u{feff}{}", TOOLKIT.replace('\n', "\r\n"));
        assert_eq!(resolved(Cdi::IfFound, &[OPERATOR, &windows]), Ok(Some(NVIDIAS.into())));
        assert_eq!(resolved(Cdi::IfFound, &[OPERATOR]), Ok(Some(DERIVED.into())));
        assert_eq!(resolved(Cdi::IfFound, &[]), Ok(None));
        let made_for = |version| {
            format!("{TOOLKIT}containerEdits: {{mounts: [{{hostPath: /lib/libcuda.so.{version}}}]}}")
        };
        assert_eq!(resolved(Cdi::IfFound, &[&made_for("580.2")]), Ok(Some(NVIDIAS.into())));
        assert_eq!(resolved(Cdi::IfFound, &[&made_for("570.1")]), Ok(None));
        assert_eq!(resolved(Cdi::Never, &[TOOLKIT]), Ok(None));
        assert!(resolved(Cdi::Required, &[TOOLKIT, TOOLKIT]).is_err());
        assert!(resolved(Cdi::Required, &["kind: ["]).unwrap_err().contains("0.yaml can't be read"));
        assert!(
            resolved(Cdi::Kind(NVIDIAS.into()), &[OPERATOR]).unwrap_err().contains("nvidia.com/gpu=GPU-a")
        );
        assert!(
            resolved(Cdi::IfFound, &[&OPERATOR.replace("nvidia3", "nvidia4")]).unwrap_err().contains("lacks")
        );
    }

    #[test]
    fn a_derived_device_has_only_its_own_files() {
        let folder = tempfile::tempdir().unwrap();
        for (inside, minor) in [("gi1", 12), ("gi1/ci1", 14), ("gi1/ci2", 15)] {
            let place = folder.path().join("gpu3/mig").join(inside);
            fs::create_dir_all(&place).unwrap();
            fs::write(place.join("access"), format!("DeviceFileMinor: {minor}\nDeviceFileMode: 292\n"))
                .unwrap();
        }
        let instance = Device {
            kind: DeviceKind::MigInstance { slot: 0, shares_memory: false },
            gpu_instance: Some(1),
            ..gpu()
        };
        let spec =
            derive(&serde_saphyr::from_str(OPERATOR).unwrap(), &[&gpu(), &instance], folder.path()).unwrap();
        let card = json!({"path": "/dev/nvidia3", "hostPath": "/driver/dev/nvidia3"});
        let cap = |minor| json!({"path": format!("/dev/nvidia-caps/nvidia-cap{minor}")});
        assert_eq!(spec["devices"][0]["containerEdits"]["deviceNodes"], json!([card]));
        assert_eq!(spec["devices"][1]["containerEdits"]["deviceNodes"], json!([card, cap(12), cap(14)]));
        assert_eq!(
            spec["containerEdits"],
            json!({"env": ["NVIDIA_VISIBLE_DEVICES=void"], "deviceNodes": [{"path": "/dev/nvidiactl"}]})
        );
    }
}
