//! What gpu-feature-discovery has no labels for, under `gpuyard.io/`.

use std::collections::BTreeMap;
use std::fmt::Display;

use itertools::Itertools;

use super::legal::{fit, sanitised};
use super::resources::is_display_adapter;
use super::{Draft, Survey};
use crate::inventory::{ComputeMode, Device, Inventory};

fn gpus(found: &Result<Inventory, String>) -> impl Iterator<Item = &Device> {
    let devices = found.iter().flat_map(|inventory| &inventory.devices);
    devices.filter(|device| !device.is_mig_instance() && !is_display_adapter(device))
}

pub fn describe(survey: &Survey) -> Draft {
    let (nvidia_gpus, closer) = (gpus(&survey.nvidia).collect_vec(), gpus(&survey.closer).collect_vec());
    // A processor's built-in graphics are closed to jobs.
    let amd_gpus =
        gpus(&survey.amd).filter(|gpu| gpu.compute_mode != Some(ComputeMode::Prohibited)).collect_vec();
    let all = [&nvidia_gpus[..], &amd_gpus].concat();

    let unread = [&survey.closer, &survey.amd].into_iter().filter_map(|found| found.as_ref().err());
    let warnings = unread.map(|cause| format!("some gpuyard.io labels are missing: {cause}")).collect_vec();
    let is_complete = warnings.is_empty();
    let mut draft = Draft { warnings, ..Draft::default() };
    let mut set = |name: &str, value: &dyn Display| {
        draft.set_with_ending(format!("gpuyard.io/{name}"), &value.to_string(), "");
    };
    if survey.amd.is_ok() {
        set("gpu.count", &all.len());
    }
    if is_complete {
        set("gpu.healthy", &closer.iter().chain(&amd_gpus).filter(|gpu| is_healthy(gpu)).count());
    }
    set("live-moves", &survey.moves_live);
    let mut models = BTreeMap::new();
    for model in
        all.iter().filter_map(|gpu| gpu.name.as_deref()).map(sanitised).filter(|name| !name.is_empty())
    {
        *models.entry(fit("model.", &model, ".count")).or_insert(0_usize) += 1;
    }
    for (name, count) in &models {
        set(name, count);
    }
    if let Some(size) = largest_island(&closer) {
        set("nvlink.largest-island", &size);
    }

    let like = |gpu: &Device| amd_gpus.iter().filter(|other| other.name == gpu.name).count();
    if let Some(commonest) = amd_gpus.iter().rev().max_by_key(|gpu| like(gpu)) {
        set("amd.count", &amd_gpus.len());
        if let Some(name) = &commonest.name {
            set("amd.product", &sanitised(name));
        }
        if let Some(memory) = &commonest.memory {
            set("amd.memory", &(memory.total.0 >> 20));
        }
        for version in survey.amd.iter().flat_map(|found| &found.driver_version) {
            set("amd.driver-version", version);
        }
        if let Some(size) = &largest_island(&amd_gpus) {
            set("amd.xgmi.largest-island", size);
        }
    }
    draft
}

fn is_healthy(gpu: &Device) -> bool {
    gpu.ailment().is_none() && gpu.features.as_ref().is_none_or(|features| features.problem.is_none())
}

/// The most healthy GPUs that reach each other over such links alone; `None` if the driver tells of none.
fn largest_island(gpus: &[&Device]) -> Option<usize> {
    gpus.iter().flat_map(|gpu| &gpu.links).find(|link| link.nvlinks.is_some())?;
    let mut unvisited: BTreeMap<_, _> =
        gpus.iter().filter(|gpu| is_healthy(gpu)).map(|gpu| (gpu.index, gpu)).collect();
    let mut largest = 0;
    while let Some((_, first)) = unvisited.pop_first() {
        let (mut frontier, mut size) = (vec![first], 0);
        while let Some(gpu) = frontier.pop() {
            size += 1;
            let linked = gpu.links.iter().filter(|link| link.nvlinks > Some(0));
            frontier.extend(linked.filter_map(|link| unvisited.remove(&link.peer)));
        }
        largest = largest.max(size);
    }
    Some(largest)
}
