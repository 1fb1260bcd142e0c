//! From an inventory to Kubernetes node labels, with the keys and values of NVIDIA's gpu-feature-discovery.

pub mod config;
mod extra;
pub mod go;
pub mod legal;
mod node;
pub mod resources;
mod settings;
#[cfg(test)]
mod tests;
mod vgpu;

use std::collections::BTreeMap;
use std::fmt::Display;

use serde::{Deserialize, Serialize};

pub use self::node::timestamp;
pub use self::settings::{Discovery, LabelConfig, MigStrategy, Sharing, SharingMethod};
pub use self::vgpu::{PciConfig, vgpu};
use crate::inventory::Inventory;

/// All that one look at a node found. Each error says why that part is unknown.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Survey {
    /// An error if the driver couldn't be started.
    pub nvidia: Result<Inventory, String>,
    pub found_by: Discovery,
    /// For the extra labels: NVIDIA's GPUs again, with their health and wiring.
    pub closer: Result<Inventory, String>,
    pub amd: Result<Inventory, String>,
    pub machine_type: Result<String, String>,
    pub pci: Result<Vec<PciConfig>, String>,
    /// A process has been moved live here, under this driver.
    pub moves_live: bool,
}

/// The labels that depend on NVIDIA's GPUs. A node without any has none.
pub fn nvidia(survey: &Survey, config: &LabelConfig) -> Result<Draft, Unlabelled> {
    match &survey.nvidia {
        Ok(inventory) => node::describe(inventory, survey, config),
        Err(cause) if config.fail_on_init_error => Err(Unlabelled::NotStarted(cause.clone())),
        Err(cause) => Ok(Draft::warning(format!("the node is labelled as having no NVIDIA GPU: {cause}"))),
    }
}

/// Every label that `config` asks for. `started` is in seconds since 1970.
pub fn all(survey: &Survey, config: &LabelConfig, started: u64) -> Result<Draft, Unlabelled> {
    let mut draft = nvidia(survey, config)?;
    draft.overlay(vgpu(&survey.pci)?);
    if config.timestamp {
        draft.overlay(timestamp(started));
    }
    if config.extra_labels {
        draft.overlay(extra::describe(survey));
    }
    Ok(draft)
}

/// Why no labels could be made.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Unlabelled {
    #[error("the GPUs can't be read: {0}; with --fail-on-init-error=false such a node counts as having none")]
    NotStarted(String),
    #[error("the driver doesn't give its {0}; see what `nvidia-smi` says")]
    Unreported(&'static str),
    #[error("the driver's version is {0:?}, not two or three parts with dots between; reinstall the driver")]
    DriverVersion(String),
    #[error("GPU {0} is in MIG mode, where MPS can't share it; remove sharing.mps, or turn MIG off")]
    MpsWithMig(u32),
    #[error(
        "the MIG devices of GPU {gpu} can't be read: {cause}; in a container, set NVIDIA_MIG_MONITOR_DEVICES=all \
         and add SYS_ADMIN, or use --mig-strategy=none"
    )]
    Mig { gpu: u32, cause: String },
    #[error("the vGPU at {0} gives only part of its host's driver version; check the host's vGPU manager")]
    VgpuRecord(String),
}

/// Labels that are all legal in Kubernetes, and what an operator should know about them.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Draft {
    pub labels: BTreeMap<String, String>,
    pub warnings: Vec<String>,
}

impl Draft {
    fn warning(text: String) -> Self {
        Self { warnings: vec![text], ..Self::default() }
    }

    /// `other` wins.
    pub fn overlay(&mut self, other: Self) {
        self.labels.extend(other.labels);
        self.warnings.extend(other.warnings);
    }

    /// One of NVIDIA's labels.
    fn set(&mut self, name: &str, value: impl Display) {
        self.set_with_ending(format!("nvidia.com/{name}"), &value.to_string(), "");
    }

    /// The value is `stem` then `ending`, and only the stem gives way if Kubernetes would refuse that.
    fn set_with_ending(&mut self, key: String, stem: &str, ending: &str) {
        let (wanted, value) = (format!("{stem}{ending}"), legal::fit("", stem, ending));
        if value != wanted {
            self.warnings.push(format!("Kubernetes would refuse {wanted:?} for {key}, so it is {value:?}"));
        }
        self.labels.insert(key, value);
    }
}
