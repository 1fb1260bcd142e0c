//! The choices that shape a node's labels.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Which labels a node gets. The defaults are gpu-feature-discovery's.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct LabelConfig {
    pub mig_strategy: MigStrategy,
    pub discovery: Discovery,
    pub sharing: Sharing,
    /// Holds the machine's model. If the path is empty, that is unknown.
    pub machine_type_file: PathBuf,
    /// Whether a driver that doesn't start is an error, rather than a node with no GPU.
    pub fail_on_init_error: bool,
    pub timestamp: bool,
    /// Add the labels under `gpuyard.io/`.
    pub extra_labels: bool,
}

impl Default for LabelConfig {
    fn default() -> Self {
        Self {
            mig_strategy: MigStrategy::None,
            discovery: Discovery::Auto,
            sharing: Sharing::default(),
            machine_type_file: "/sys/class/dmi/id/product_name".into(),
            fail_on_init_error: true,
            timestamp: true,
            extra_labels: false,
        }
    }
}

/// How a node offers its MIG devices.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MigStrategy {
    /// Only whole GPUs are labelled.
    #[default]
    None,
    /// All are of one profile, and stand in for whole GPUs as `nvidia.com/gpu`.
    Single,
    /// Each profile is a resource of its own, `nvidia.com/mig-<profile>`.
    Mixed,
}

/// Where NVIDIA's GPUs are looked for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Discovery {
    /// `Tegra` on such a chip, and otherwise `Nvml`.
    #[default]
    Auto,
    Nvml,
    /// Through CUDA, for Jetson and other integrated GPUs.
    Tegra,
    /// On the PCI bus, for GPUs that are passed through to guests.
    Vfio,
}

/// Their names are exact, since the device plugin reads the same settings and accepts no other spelling.
macro_rules! named {
    ($kind:ty: $($variant:ident $name:literal),*) => {
        impl fmt::Display for $kind {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str(match self { $(Self::$variant => $name),* })
            }
        }

        impl FromStr for $kind {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                match text {
                    $($name => Ok(Self::$variant),)*
                    _ => Err(format!("it must be one of {}", [$($name),*].join(", "))),
                }
            }
        }
    };
}

named!(MigStrategy: None "none", Single "single", Mixed "mixed");
named!(Discovery: Auto "auto", Nvml "nvml", Tegra "tegra", Vfio "vfio");
named!(SharingMethod: TimeSlicing "time-slicing", Mps "mps");

/// How the device plugin lets several pods use one device.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum SharingMethod {
    #[default]
    TimeSlicing,
    Mps,
}

/// Which resources the device plugin shares. The default is none.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sharing {
    pub method: SharingMethod,
    /// Shared resources are offered under other names, so their products don't end in `-SHARED`.
    pub renamed: bool,
    /// By resource, such as `nvidia.com/gpu` or `nvidia.com/mig-1g.10gb`.
    pub replicas: BTreeMap<String, u64>,
}

impl Sharing {
    /// `replicas` is of each whole GPU.
    pub fn of_gpus(method: SharingMethod, replicas: u64) -> Self {
        Self { method, renamed: false, replicas: [("nvidia.com/gpu".to_owned(), replicas)].into() }
    }
}
