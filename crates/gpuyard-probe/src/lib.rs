//! Reads the machine for gpuyard, and decides nothing. Internal: use the `gpuyard` crate.

mod amd;
pub mod cgroup;
pub mod counters;
mod files;
mod gpus;
pub mod host;
pub mod inspect;
pub mod logind;
pub mod nvidia;
pub mod origin;
pub mod pci;
pub mod process;
pub mod rings;
pub mod simulated;
pub mod slurm;
pub mod survey;
pub mod tasks;
pub mod trainers;

use serde::{Deserialize, Serialize};

pub use self::files::read_up_to;
pub use self::gpus::{Depth, Gpus};

/// A driver that is present and does not work. A machine without one simply has no GPUs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum DriverFault {
    #[error(
        "the NVIDIA library ({}) does not match the kernel's driver ({}); reboot, or reload the nvidia kernel module",
        library.as_deref().unwrap_or("version unknown"),
        kernel.as_deref().unwrap_or("version unknown")
    )]
    Mismatch { library: Option<String>, kernel: Option<String> },
    #[error(
        "the NVIDIA kernel driver is not loaded; ask an administrator to run `modprobe nvidia` or reinstall it"
    )]
    NotLoaded,
    #[error(
        "this user may not use the NVIDIA driver; ask for access to /dev/nvidia* (often the video group)"
    )]
    Forbidden,
    #[error("the NVIDIA library was replaced while it was in use")]
    Replaced,
    #[error(
        "access to the GPUs is lost (an unknown error from all of them); in a container, make it anew, and otherwise see what `nvidia-smi` and `dmesg` say"
    )]
    AccessLost,
    #[error("the GPUs have been repartitioned, added or removed, and must be read anew")]
    Changed,
    #[error("the GPU driver failed ({0}); see what `nvidia-smi` and `dmesg` say")]
    Failed(String),
}
