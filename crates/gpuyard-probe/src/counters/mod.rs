//! The kernel's counters, from procfs, sysfs and cgroups. Whatever can't be read is left out.

pub(crate) mod compute;
mod devices;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gpuyard_core::metrics::{HostCounters, HostMemory};

use self::compute::Limits;
use self::devices::Devices;
use crate::cgroup::Cgroups;

/// Finding out what to read costs more than reading it, and the answer seldom changes.
const LAYOUT_LASTS: Duration = Duration::from_secs(15);

#[derive(Debug)]
pub struct Counters {
    root: PathBuf,
    surveyed: Instant,
    limits: Limits,
    devices: Devices,
}

impl Default for Counters {
    fn default() -> Self {
        Self::under(Path::new("/"))
    }
}

impl Counters {
    /// For the machine whose `/proc` and `/sys` are under `root`.
    fn under(root: &Path) -> Self {
        let limits = Limits::find(root, &Cgroups::of_this_process(root));
        Self { root: root.to_owned(), surveyed: Instant::now(), limits, devices: Devices::default() }
    }

    fn refresh(&mut self) {
        if self.surveyed.elapsed() > LAYOUT_LASTS {
            *self = Self::under(&self.root);
        }
    }

    pub fn read(&mut self) -> HostCounters {
        self.refresh();
        let (root, devices) = (&self.root, &mut self.devices);
        let (physical_network, virtual_network) = devices.network(root);
        HostCounters {
            cpu: self.limits.cpu(root),
            memory: self.limits.memory(root),
            physical_network,
            virtual_network,
            disks: devices.disks(root),
            energy: devices::energy(root),
            hottest_celsius: devices.hottest(root),
        }
    }

    /// The RAM that this process and its children may use, and the CPUs if a cgroup allows fewer than there are.
    /// Unlike [`Counters::read`], it touches no device, so it can't hang.
    pub fn allowance(&mut self) -> (Option<HostMemory>, Option<f64>) {
        self.refresh();
        (self.limits.memory_level(&self.root), self.limits.cpus())
    }
}
