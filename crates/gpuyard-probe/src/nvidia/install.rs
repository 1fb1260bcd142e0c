//! What the file system says about the driver, for when the driver itself can't.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::host::first_line;
use crate::pci;

pub const LIBRARY: &str = "libnvidia-ml.so.1";

/// The file that this process has mapped as the NVML library.
pub struct LoadedLibrary {
    path: PathBuf,
    inode: u64,
}

impl LoadedLibrary {
    pub fn find() -> Option<Self> {
        let maps = fs::read_to_string("/proc/self/maps").ok()?;
        let line = maps.lines().find(|line| line.contains("/libnvidia-ml.so"))?;
        let path = PathBuf::from(line.get(line.find('/')?..)?);
        Some(Self { inode: fs::metadata(&path).ok()?.ino(), path })
    }

    pub fn is_replaced(&self) -> bool {
        match fs::metadata(&self.path) {
            Ok(now) => now.ino() != self.inode,
            Err(error) => error.kind() == std::io::ErrorKind::NotFound,
        }
    }

    /// The driver installs it as `libnvidia-ml.so.570.133.20`.
    pub fn version(&self) -> Option<String> {
        let version = self.path.file_name()?.to_str()?.strip_prefix("libnvidia-ml.so.")?;
        version.contains('.').then(|| version.to_owned())
    }
}

/// Whether a `dlopen` message says that the library is absent, rather than damaged or missing a dependency.
/// For a file that it did find, the loader names the full path.
pub fn is_not_found(message: &str) -> bool {
    message.contains(&format!("{LIBRARY}: cannot open shared object file: No such"))
        && !message.contains(&format!("/{LIBRARY}"))
}

pub fn kernel_driver_version() -> Option<String> {
    let from_banner = || {
        let is_version =
            |word: &&str| word.contains('.') && word.chars().all(|c| c.is_ascii_digit() || c == '.');
        first_line("/proc/driver/nvidia/version")?.split_whitespace().find(is_version).map(str::to_owned)
    };
    first_line("/sys/module/nvidia/version").or_else(from_banner)
}

/// Whether the PCI bus has an NVIDIA display or 3D controller that isn't given to a guest or another driver.
pub fn has_nvidia_hardware() -> bool {
    pci::nvidia_devices(pci::DEVICES.as_ref()).unwrap_or_default().iter().any(|(_, device)| {
        first_line(device.join("class")).is_some_and(|class| class.starts_with("0x03"))
            && !fs::read_link(device.join("driver")).is_ok_and(|driver| !driver.ends_with("nvidia"))
    })
}

/// Under WSL the driver is Windows', and its process list can't be relied on.
pub fn is_wsl() -> bool {
    rustix::system::uname().release().to_string_lossy().to_ascii_lowercase().contains("microsoft")
}

/// Whether WSL's GPU library is here.
#[allow(unsafe_code)]
pub fn has_dxcore() -> bool {
    // SAFETY: NVIDIA's own libraries load it in this way, and nothing in it is called.
    unsafe { libloading::Library::new("libdxcore.so") }.map(std::mem::forget).is_ok()
}
