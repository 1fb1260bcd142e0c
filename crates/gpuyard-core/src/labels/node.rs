//! The labels of the node as a whole.

use itertools::Itertools;

use super::legal::sanitised;
use super::resources::{self, Gpu};
use super::{Discovery, Draft, LabelConfig, SharingMethod, Survey, Unlabelled};
use crate::inventory::Inventory;

pub fn timestamp(unix_seconds: u64) -> Draft {
    let mut draft = Draft::default();
    draft.set("gfd.timestamp", unix_seconds);
    draft
}

pub fn describe(inventory: &Inventory, survey: &Survey, config: &LabelConfig) -> Result<Draft, Unlabelled> {
    let (gpus, mut draft) = resources::usable(&inventory.devices);
    if gpus.is_empty() {
        return Ok(draft);
    }
    draft.overlay(versions(inventory, survey.found_by)?);
    let mps = config.sharing.method == SharingMethod::Mps;
    if let Some(gpu) = gpus.iter().find(|gpu| mps && gpu.is_partitioned()) {
        return Err(Unlabelled::MpsWithMig(gpu.device.index));
    }
    draft.set("gpu.machine", sanitised(survey.machine_type.as_deref().unwrap_or("unknown")));
    draft.warnings.extend(survey.machine_type.clone().err());
    draft.set("mps.capable", mps);
    draft.set("mig.capable", gpus.iter().any(|gpu| gpu.features.mig_capable));
    draft.set("gpu.mode", mode(&gpus));
    match gpus.iter().filter_map(|gpu| gpu.features.clique.as_ref()).dedup().at_most_one() {
        Ok(Some(clique)) => draft.set("gpu.clique", format_args!("{}.{}", clique.cluster_uuid, clique.id)),
        Ok(None) => {}
        Err(_) => {
            draft.warnings.push("the GPUs are in different NVLink cliques, so none is labelled".to_owned())
        }
    }
    draft.overlay(resources::all(&gpus, config.mig_strategy, &config.sharing)?);
    Ok(draft)
}

fn versions(inventory: &Inventory, found_by: Discovery) -> Result<Draft, Unlabelled> {
    let driver = match found_by {
        Discovery::Tegra | Discovery::Vfio => "unknown.unknown.unknown",
        _ => inventory.driver_version.as_deref().ok_or(Unlabelled::Unreported("version"))?,
    };
    let (major, minor, revision) = match driver.split('.').collect_vec()[..] {
        [major, minor] => (major, minor, ""),
        [major, minor, revision] => (major, minor, revision),
        _ => return Err(Unlabelled::DriverVersion(driver.to_owned())),
    };
    let (cuda_major, cuda_minor) = match (found_by, inventory.cuda_version) {
        (Discovery::Vfio, _) => (0, 0),
        (_, None) => return Err(Unlabelled::Unreported("CUDA version")),
        // GFD drops the minor version's tens here, and selectors were written against what it gave.
        (Discovery::Tegra, Some(number)) => (number / 1000, number % 100 / 10),
        (_, Some(number)) => (number / 1000, number % 1000 / 10),
    };
    let mut draft = Draft::default();
    for deprecated_or_not in ["", "-version"] {
        draft.set(&format!("cuda.driver{deprecated_or_not}.major"), major);
        draft.set(&format!("cuda.driver{deprecated_or_not}.minor"), minor);
        draft.set(&format!("cuda.runtime{deprecated_or_not}.major"), cuda_major);
        draft.set(&format!("cuda.runtime{deprecated_or_not}.minor"), cuda_minor);
    }
    draft.set("cuda.driver.rev", revision);
    draft.set("cuda.driver-version.revision", revision);
    draft.set("cuda.driver-version.full", driver);
    draft.set("cuda.runtime-version.full", format_args!("{cuda_major}.{cuda_minor}"));
    Ok(draft)
}

fn mode(gpus: &[Gpu]) -> &'static str {
    match gpus.iter().map(|gpu| gpu.features.pci_class).all_equal_value() {
        Ok(Some(0x03_0000)) => "graphics",
        Ok(Some(0x03_0200)) => "compute",
        _ => "unknown",
    }
}
