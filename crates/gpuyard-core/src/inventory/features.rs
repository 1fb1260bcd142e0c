//! What a device is, as opposed to what it is doing: the facts that node labels describe.

use serde::{Deserialize, Serialize};

use crate::units::Bytes;

/// The lasting facts about an NVIDIA GPU or MIG instance.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Features {
    /// The size of a GPU's own memory. For one that is passed through to a guest, its PCI window.
    pub memory: Option<Bytes>,
    /// Major and minor.
    pub compute_capability: Option<(u32, u32)>,
    /// It can be partitioned, whether or not it is.
    pub mig_capable: bool,
    /// `0x030200` for a 3D controller, `0x030000` for VGA.
    pub pci_class: Option<u32>,
    pub clique: Option<Clique>,
    /// What a MIG instance is made of.
    pub mig: Option<MigShape>,
    /// Why a GPU's facts are incomplete and can't be relied on.
    pub problem: Option<String>,
    /// Why a GPU's MIG instances couldn't all be listed, or an instance's shape couldn't be read.
    pub mig_problem: Option<String>,
}

/// GPUs, on any number of machines, that reach each other over NVLink.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Clique {
    /// Lower case, with hyphens.
    pub cluster_uuid: String,
    pub id: u32,
}

impl Clique {
    #[doc(hidden)]
    pub fn new(cluster: [u8; 16], id: u32) -> Self {
        Self { cluster_uuid: uuid::Uuid::from_bytes(cluster).to_string(), id }
    }
}

/// A MIG instance's part of its GPU.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MigShape {
    /// As it is written in a resource's name: `1g.10gb`, `1c.3g.40gb` or `1g.10gb.me`.
    pub profile: String,
    pub memory_mib: u64,
    pub multiprocessors: u32,
    pub gpu_slices: u32,
    pub compute_slices: u32,
    pub copy_engines: u32,
    pub decoders: u32,
    pub encoders: u32,
    pub jpeg_engines: u32,
    pub optical_flow_engines: u32,
}

/// The slices and suffix of each `NVML_GPU_INSTANCE_PROFILE_*`, by its value.
pub const GPU_PROFILES: [(u32, &str); 18] = [
    (1, ""),
    (2, ""),
    (3, ""),
    (4, ""),
    (7, ""),
    (8, ""),
    (6, ""),
    (1, ".me"),
    (2, ".me"),
    (1, ""),
    (1, ".gfx"),
    (2, ".gfx"),
    (4, ".gfx"),
    (1, "-me"),
    (2, "-me"),
    (1, ".me.all"),
    (2, ".me.all"),
    (3, ".gfx"),
];
/// The slices of each `NVML_COMPUTE_INSTANCE_PROFILE_*`, by its value.
pub const COMPUTE_PROFILES: [u32; 9] = [1, 2, 3, 4, 7, 8, 6, 1, 7];

/// An instance's profile, from its entries in those tables. Its size is its part of the GPU, in whole eighths.
pub fn profile_name(
    (slices, suffix): (u32, &str),
    compute_slices: u32,
    memory_mib: u64,
    gpu: Bytes,
) -> String {
    let whole = u128::from(gpu.0.max(1));
    let eighths = (u128::from(memory_mib) << 23).div_ceil(whole);
    let gigabytes = (eighths * whole.div_ceil(1 << 30) + 4) / 8;
    let part = if compute_slices == slices { String::new() } else { format!("{compute_slices}c.") };
    format!("{part}{slices}g.{gigabytes}gb{suffix}")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sizes are those that an H200's driver gives, and the names those in NVIDIA's MIG guide.
    #[test]
    fn profiles_have_nvidias_names() {
        let name = |gpu: usize, compute: usize, mib| {
            profile_name(GPU_PROFILES[gpu], COMPUTE_PROFILES[compute], mib, Bytes(150_754_820_096))
        };
        assert_eq!(name(0, 0, 16_384), "1g.18gb");
        assert_eq!(name(7, 0, 16_384), "1g.18gb.me");
        assert_eq!(name(9, 7, 33_280), "1g.35gb");
        assert_eq!(name(2, 1, 71_424), "2c.3g.71gb");
        assert_eq!(name(4, 8, 143_360), "7g.141gb");
    }
}
