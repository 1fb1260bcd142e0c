//! Network ports, disks and sensors, each counted once.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use gpuyard_core::inventory::possible;
use gpuyard_core::metrics::{Energy, PerDevice};

use crate::files::{entries, number, text};

/// `/proc/diskstats` counts in these, whatever the disk's own sectors are.
const SECTOR: u64 = 512;
/// InfiniBand's data counters are in words.
const INFINIBAND_WORD: u64 = 4;
const ARPHRD_INFINIBAND: u32 = 32;

fn sum_of_columns(columns: &str, first: usize, second: usize) -> Option<u64> {
    let column = |at| columns.split_whitespace().nth(at)?.parse::<u64>().ok();
    Some(column(first)?.wrapping_add(column(second)?))
}

/// What sysfs has said of each device so far. A new one is asked about at once.
#[derive(Debug, Default)]
pub struct Devices {
    interfaces: BTreeMap<String, Interface>,
    is_real_disk: BTreeMap<String, bool>,
    thermometers: Option<Vec<PathBuf>>,
}

#[derive(Debug, Clone, Copy)]
enum Interface {
    Physical,
    /// The two ends of a veth pair name each other's indexes, and show the same bytes.
    Virtual(Option<(u32, u32)>),
    /// Its traffic is in another's count: a bridge, a bond, a VLAN, or IP over InfiniBand.
    Stacked,
}

fn classify(folder: &Path, has_infiniband: bool) -> Interface {
    let rides_infiniband = has_infiniband && number(folder.join("type")) == Some(ARPHRD_INFINIBAND);
    if rides_infiniband || entries(folder).any(|(entry, _)| entry.starts_with("lower_")) {
        Interface::Stacked
    } else if folder.join("device").exists() {
        Interface::Physical
    } else {
        let indexes = number::<u32>(folder.join("ifindex")).zip(number(folder.join("iflink")));
        Interface::Virtual(indexes.map(|(own, peer)| (own.min(peer), own.max(peer))))
    }
}

impl Devices {
    /// The physical ports, and the virtual interfaces.
    pub fn network(&mut self, root: &Path) -> (PerDevice, PerDevice) {
        let mut physical = infiniband(root);
        let (has_infiniband, mut ends) = (!physical.is_empty(), BTreeMap::new());
        let table = text(root.join("proc/net/dev"));
        for (name, columns) in table.lines().filter_map(|line| line.trim_start().split_once(':')) {
            let Some(bytes) = sum_of_columns(columns, 0, 8).filter(|_| name != "lo") else { continue };
            let found = || classify(&root.join("sys/class/net").join(name), has_infiniband);
            match *self.interfaces.entry(name.to_owned()).or_insert_with(found) {
                Interface::Physical => _ = physical.insert(name.to_owned(), bytes),
                Interface::Virtual(pair) => {
                    _ = ends.entry(pair.ok_or(name)).or_insert((name.to_owned(), bytes))
                }
                Interface::Stacked => {}
            }
        }
        (physical, ends.into_values().collect())
    }

    /// Whole disks that have hardware behind them: no partition, loop, RAM, RAID or device-mapper device. A multipath
    /// NVMe disk is counted by its hidden paths, since before Linux 6.2 the disk that stands for them reads zero.
    pub fn disks(&mut self, root: &Path) -> PerDevice {
        let disk = |line: &str| {
            let name = line.split_whitespace().nth(2)?;
            let counts = *self.is_real_disk.entry(name.to_owned()).or_insert_with(|| {
                let device =
                    root.join("sys/block").join(name.replace('/', "!")).join("device").canonicalize();
                let is_subsystem = |name: &OsStr| name.as_encoded_bytes().starts_with(b"nvme-subsys");
                device.is_ok_and(|device| !device.file_name().is_some_and(is_subsystem))
            });
            Some((name.to_owned(), sum_of_columns(line, 5, 9).filter(|_| counts)?.wrapping_mul(SECTOR)))
        };
        text(root.join("proc/diskstats")).lines().filter_map(disk).collect()
    }

    pub fn hottest(&mut self, root: &Path) -> Option<f32> {
        let inputs = self.thermometers.get_or_insert_with(|| {
            // A GPU's sensors are read with that GPU, since they can hang. Asking a disk for its own keeps it awake.
            let is_safe = |chip: &Path| !matches!(text(chip.join("name")).trim(), "amdgpu" | "drivetemp");
            let chips = entries(root.join("sys/class/hwmon")).filter(|(_, chip)| is_safe(chip));
            let files = chips.flat_map(|(_, chip)| entries(chip));
            files
                .filter(|(name, _)| name.starts_with("temp") && name.ends_with("_input"))
                .map(|(_, path)| path)
                .collect()
        });
        let celsius = inputs.iter().filter_map(number::<f32>).map(|thousandths| thousandths / 1000.0);
        celsius.filter_map(possible::celsius).reduce(f32::max)
    }
}

fn infiniband(root: &Path) -> PerDevice {
    let ports = entries(root.join("sys/class/infiniband")).flat_map(|(card, folder)| {
        entries(folder.join("ports")).filter_map(move |(port, folder)| {
            let words = |name| number::<u64>(folder.join("counters").join(name));
            let bytes =
                words("port_rcv_data")?.wrapping_add(words("port_xmit_data")?).wrapping_mul(INFINIBAND_WORD);
            Some((format!("{card}/{port}"), bytes))
        })
    });
    ports.collect()
}

/// RAPL's packages and RAM. Its other zones are parts of a package, include them, or repeat them through MMIO.
pub fn energy(root: &Path) -> BTreeMap<String, Energy> {
    let zones = entries(root.join("sys/class/powercap")).filter(|(zone, _)| zone.starts_with("intel-rapl:"));
    let read = zones.filter_map(|(zone, folder)| {
        let name = text(folder.join("name"));
        let energy = Energy {
            microjoules: number(folder.join("energy_uj"))?,
            range: number(folder.join("max_energy_range_uj"))?,
        };
        (name.starts_with("package") || name.trim() == "dram").then_some((zone, energy))
    });
    read.collect()
}
