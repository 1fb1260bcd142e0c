//! NVIDIA's devices as the PCI bus shows them, with no driver.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use gpuyard_core::inventory::features::Features;
use gpuyard_core::inventory::{Device, Inventory};
use gpuyard_core::labels::PciConfig;
use gpuyard_core::units::Bytes;

use crate::files::text;
use crate::host::first_line;

pub const DEVICES: &str = "/sys/bus/pci/devices";
const NVIDIA: u32 = 0x10de;
/// VGA and 3D controllers.
const GPU_CLASSES: [u32; 2] = [0x03_0000, 0x03_0200];
const ID_DATABASES: [&str; 4] = [
    "/usr/share/misc/pci.ids",
    "/usr/local/share/pci.ids",
    "/usr/share/hwdata/pci.ids",
    "/usr/share/pci.ids",
];
const BUILT_IN_IDS: &str = include_str!(concat!(env!("OUT_DIR"), "/nvidia.ids"));

fn hexadecimal(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).ok()
}

fn attribute(folder: &Path, name: &str) -> Option<u32> {
    hexadecimal(&first_line(folder.join(name))?)?.try_into().ok()
}

/// The driver writes the PCI domain with eight digits, and sysfs with at least four.
pub(crate) fn folder(bus_id: &str) -> Option<PathBuf> {
    let (domain, rest) = bus_id.split_once(':')?;
    Some(Path::new(DEVICES).join(format!("{:04x}:{}", hexadecimal(domain)?, rest.to_ascii_lowercase())))
}

pub(crate) fn class(bus_id: &str) -> Option<u32> {
    attribute(&folder(bus_id)?, "class")
}

/// Each one's address and folder, in order.
pub(crate) fn nvidia_devices(bus: &Path) -> Result<Vec<(String, PathBuf)>, String> {
    let listed = fs::read_dir(bus).map_err(|error| format!("{} can't be listed: {error}", bus.display()))?;
    let entries =
        listed.flatten().map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()));
    let mut devices: Vec<_> =
        entries.filter(|(_, folder)| attribute(folder, "vendor") == Some(NVIDIA)).collect();
    devices.sort();
    Ok(devices)
}

pub fn configs(bus: &Path) -> Result<Vec<PciConfig>, String> {
    let read = |(address, folder): (String, PathBuf)| {
        let mut bytes = vec![0; 256];
        match File::open(folder.join("config")).and_then(|mut file| file.read_exact(&mut bytes)) {
            Ok(()) => Ok(PciConfig { address, bytes }),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Err(format!("only a privileged process can read all of the PCI configuration of {address}"))
            }
            Err(error) => Err(format!("the PCI configuration of {address} can't be read: {error}")),
        }
    };
    nvidia_devices(bus)?.into_iter().map(read).collect()
}

/// The GPUs that are bound to `vfio-pci`, for guests.
pub(crate) fn passed_through(bus: &Path) -> Result<Inventory, String> {
    let is_wanted = |(_, folder): &(String, PathBuf)| {
        attribute(folder, "class").is_some_and(|class| GPU_CLASSES.contains(&class))
            && fs::read_link(folder.join("driver")).is_ok_and(|driver| driver.ends_with("vfio-pci"))
    };
    let installed = ID_DATABASES.iter().map(text).find(|ids| !ids.is_empty()).unwrap_or_default();
    let describe = |(index, (address, folder)): (u32, (String, PathBuf))| {
        let name =
            attribute(&folder, "device").and_then(|id| name_in(&installed, id).or(name_in(BUILT_IN_IDS, id)));
        let mut features = Features::default();
        features.pci_class = attribute(&folder, "class");
        features.memory = window(&text(folder.join("resource")));
        let name = Some(name.unwrap_or("UNKNOWN_DEVICE").to_owned());
        Device { index, name, bus_id: Some(address), features: Some(features), ..Device::default() }
    };
    let gpus = nvidia_devices(bus)?.into_iter().filter(is_wanted);
    Ok(Inventory { devices: (0..).zip(gpus).map(describe).collect(), ..Inventory::default() })
}

fn name_in(database: &str, device: u32) -> Option<&str> {
    let from_vendor = database.lines().skip_while(|line| !line.starts_with("10de ")).skip(1);
    let mut entries = from_vendor.take_while(|line| line.is_empty() || line.starts_with(['\t', '#']));
    let id = format!("\t{device:04x} ");
    entries.find_map(|line| line.strip_prefix(&id)).map(str::trim)
}

/// The sum of the 64-bit BARs, up to a power of two.
fn window(resources: &str) -> Option<Bytes> {
    const TYPE: u64 = 0x06;
    const WIDE: u64 = 0x04;
    let size = |line: &str| match line.split_whitespace().map(hexadecimal).collect::<Option<Vec<_>>>()?[..] {
        [start, end, flags] if flags & TYPE == WIDE => end.checked_sub(start)?.checked_add(1),
        _ => None,
    };
    resources
        .lines()
        .take(6)
        .filter_map(size)
        .reduce(u64::saturating_add)?
        .checked_next_power_of_two()
        .map(Bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::tree;

    #[test]
    fn only_gpus_that_are_bound_to_vfio_are_passed_through() {
        let bars = "0x1000000 0x1ffffff 0x40200\n0x2000000000 0x27ffffffff 0x14220c\n0x0 0x0 0x0\n0x3000000000 0x3001ffffff 0x14220c\n";
        let bus = tree(&[]);
        for (address, class, id, driver) in [
            ("0000:02:00.0", "0x030200", "0xfffe", "vfio-pci"),
            ("0000:01:00.0", "0x030200", "0x1eb8", "vfio-pci"),
            ("0000:01:00.1", "0x040300", "0x10f8", "vfio-pci"),
            ("0000:03:00.0", "0x030200", "0x1eb8", "nvidia"),
        ] {
            let folder = bus.path().join(address);
            fs::create_dir(&folder).unwrap();
            for (name, contents) in
                [("vendor", "0x10de\n"), ("class", class), ("device", id), ("resource", bars)]
            {
                fs::write(folder.join(name), contents).unwrap();
            }
            std::os::unix::fs::symlink(format!("../drivers/{driver}"), folder.join("driver")).unwrap();
        }
        let gpus = passed_through(bus.path()).unwrap().devices;
        let names: Vec<_> = gpus.iter().map(|gpu| gpu.name.as_deref().unwrap()).collect();
        assert_eq!(names, ["TU104GL [Tesla T4]", "UNKNOWN_DEVICE"]);
        assert_eq!(gpus[0].features.as_ref().unwrap().memory, Some(Bytes::gib(64)));
    }

    #[test]
    fn a_name_is_never_another_vendors_or_a_subsystems() {
        let ids = "10dd  Before\n\t0002  Theirs\n10de  NVIDIA\n# note\n\t0001  Ours\n\t\t0002 0002  Board\n10df  After\n\t0002  Theirs\n";
        assert_eq!((name_in(ids, 1), name_in(ids, 2)), (Some("Ours"), None));
    }

    #[test]
    fn a_short_configuration_fails_the_scan() {
        let bus = tree(&[("a/vendor", "0x10de"), ("a/config", &"x".repeat(64)), ("b/vendor", "0x8086")]);
        assert!(configs(bus.path()).err().unwrap().contains("privileged"));
        fs::write(bus.path().join("a/config"), [7; 4096]).unwrap();
        assert_eq!(
            configs(bus.path()).unwrap().iter().map(|found| &found.bytes[..]).collect::<Vec<_>>(),
            [[7; 256]]
        );
    }
}
