//! Keeping a job's cgroup off the device files of GPUs that it wasn't given, and logins off them all.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use gpuyard_core::inventory::{Device, Inventory, Vendor};
use gpuyard_core::process::JobCgroup;

/// Character devices, by major and minor number.
#[derive(PartialEq)]
pub struct Fence(Vec<(u32, u32)>);

fn number(path: &str) -> Result<(u32, u32), String> {
    let found = fs::metadata(path).ok().filter(|found| found.file_type().is_char_device());
    let device = found.ok_or_else(|| format!("there is no device file {path}"))?.rdev();
    Ok((rustix::fs::major(device), rustix::fs::minor(device)))
}

impl Fence {
    /// A MIG instance brings its whole GPU inside. Also gives the machine as a job within would see it.
    pub fn around(inventory: &Inventory, granted: &[&Device]) -> Result<(Self, Inventory), String> {
        let is_inside = |device: &&Device| granted.iter().any(|own| own.index == device.index);
        let gpus = inventory.devices.iter().filter(|device| !device.is_mig_instance());
        let (prefix, mut minors) = match inventory.vendor {
            // The files, since a GPU that has failed may give no number and still be counted.
            Vendor::Nvidia => ("/dev/nvidia", gpuyard_probe::host::openable_gpu_minors().unwrap_or_default()),
            Vendor::Amd => ("/dev/dri/renderD", Default::default()),
        };
        minors.extend(gpus.clone().filter(|gpu| gpu.problem().is_none()).filter_map(|gpu| gpu.minor));
        for gpu in gpus.filter(is_inside) {
            let minor =
                gpu.minor.ok_or_else(|| format!("the driver names no device file for GPU {}", gpu.index))?;
            number(&format!("{prefix}{minor}"))?;
            minors.remove(&minor);
        }
        let outside =
            minors.iter().map(|minor| number(&format!("{prefix}{minor}"))).collect::<Result<_, _>>()?;
        let devices = inventory.devices.iter().filter(is_inside).cloned().collect();
        Ok((Self(outside), Inventory { devices, driver_version: None, ..*inventory }))
    }

    /// The files that computing needs and monitoring doesn't. CUDA can't start without the first, which NVML never opens.
    pub fn around_computing() -> Option<Self> {
        let files: Vec<_> =
            ["/dev/nvidia-uvm", "/dev/kfd"].into_iter().filter_map(|path| number(path).ok()).collect();
        (!files.is_empty()).then_some(Self(files))
    }

    /// Keeps all but root out, until the result is dropped. `folder` is a version 2 cgroup.
    pub fn hold(&self, folder: &Path) -> io::Result<OwnedFd> {
        crate::sys::os::filter_devices_while_held(File::open(folder)?.as_fd(), &self.program(true))
    }

    /// After an error the cgroup may be fenced in part.
    pub fn raise(&self, cgroup: &JobCgroup) -> io::Result<()> {
        let mut folders = cgroup.folders.iter().map(Path::new);
        if cgroup.is_version_2 {
            let folder = File::open(folders.next().ok_or(io::ErrorKind::NotFound)?)?;
            return crate::sys::os::filter_devices(folder.as_fd(), &self.program(false));
        }
        let list = folders.map(|folder| folder.join("devices.deny")).find(|list| list.exists());
        let list = list.ok_or_else(|| io::Error::other("no devices cgroup is mounted"))?;
        self.0.iter().try_for_each(|(major, minor)| fs::write(&list, format!("c {major}:{minor} rwm")))
    }

    /// It is given `bpf_cgroup_dev_ctx` in register 1: the kind of device, its major and its minor. It returns 1 to allow.
    fn program(&self, admits_root: bool) -> Vec<[u8; 8]> {
        const LOAD: u8 = 0x61;
        const AND: u8 = 0x57;
        const SET: u8 = 0xb7;
        const SKIP_UNLESS: u8 = 0x55;
        const COPY: u8 = 0xbf;
        const SHIFT_LEFT: u8 = 0x67;
        const CALL: u8 = 0x85;
        const GET_CURRENT_UID_GID: u32 = 15;
        const EXIT: u8 = 0x95;
        const CHARACTER_DEVICE: u32 = 2;
        let step = |code: u8, target: u8, source: u8, offset: u16, value: u32| {
            let registers =
                if cfg!(target_endian = "little") { source << 4 | target } else { target << 4 | source };
            let ([a, b], [c, d, e, f]) = (offset.to_ne_bytes(), value.to_ne_bytes());
            [code, registers, a, b, c, d, e, f]
        };
        let mut program = Vec::new();
        if admits_root {
            // A call keeps register 6, and gives the uid in the lower half of register 0.
            program.extend([
                step(COPY, 6, 1, 0, 0),
                step(CALL, 0, 0, 0, GET_CURRENT_UID_GID),
                step(SHIFT_LEFT, 0, 0, 0, 32),
                step(SKIP_UNLESS, 0, 0, 2, 0),
                step(SET, 0, 0, 0, 1),
                step(EXIT, 0, 0, 0, 0),
                step(COPY, 1, 6, 0, 0),
            ]);
        }
        program.extend([
            step(SET, 0, 0, 0, 1),
            step(LOAD, 2, 1, 0, 0),
            step(LOAD, 3, 1, 4, 0),
            step(LOAD, 4, 1, 8, 0),
            step(AND, 2, 0, 0, 0xffff),
            step(SKIP_UNLESS, 2, 0, 3 * self.0.len() as u16, CHARACTER_DEVICE),
        ]);
        for (major, minor) in &self.0 {
            program.extend([
                step(SKIP_UNLESS, 3, 0, 2, *major),
                step(SKIP_UNLESS, 4, 0, 1, *minor),
                step(SET, 0, 0, 0, 0),
            ]);
        }
        program.push(step(EXIT, 0, 0, 0, 0));
        program
    }
}
