//! The config's `sharing` and `resources`.

use std::collections::BTreeMap;

use serde_json::Value;

use super::Result;
use super::yaml::{Case, Item, Table};
use crate::labels::legal::is_subdomain;
use crate::labels::{Sharing, SharingMethod};

const PREFIX: &str = "nvidia.com/";

pub fn read(mut section: Table, warnings: &mut Vec<String>) -> Result<Sharing> {
    let mut sharing = Sharing::default();
    for block in section.all("timeSlicing") {
        sharing = read_block(&block, SharingMethod::TimeSlicing, warnings)?;
    }
    if let Some(block) = section.get("mps") {
        if !sharing.replicas.is_empty() {
            warnings.push("sharing.timeSlicing is ignored, since there is a sharing.mps".to_owned());
        }
        sharing = read_block(&block, SharingMethod::Mps, warnings)?;
    }
    section.finish(warnings);
    Ok(sharing)
}

fn read_block(block: &Item, method: SharingMethod, warnings: &mut Vec<String>) -> Result<Sharing> {
    let mut keys = block.table(Case::Exact)?;
    let renamed = keys.boolean("renameByDefault")?.unwrap_or(false);
    keys.boolean("failRequestsGreaterThanOne")?;
    let resources = keys.required("resources")?;
    let (mut replicas, mut is_customised) = (BTreeMap::new(), false);
    for entry in resources.list()? {
        let mut entry = entry.table(Case::Exact)?;
        let (name, count) = (resource_name(&entry.required("name")?)?, entry.required("replicas")?);
        let enough = u64::try_from(count.integer()?).ok().filter(|count| *count >= 2);
        replicas.entry(name).or_insert(enough.ok_or_else(|| count.wrong("2 or more"))?);
        for rename in entry.all("rename") {
            resource_name(&rename)?;
            is_customised = true;
        }
        for devices in entry.all("devices") {
            check_devices(&devices)?;
            is_customised |= devices.value != "all";
        }
        entry.finish(warnings);
    }
    if replicas.is_empty() {
        return Err(resources.refused("it needs at least one entry"));
    }
    if is_customised {
        warnings.push(format!(
            "`rename` and `devices` in {} are ignored, as by the device plugin",
            resources.place
        ));
    }
    keys.finish(warnings);
    Ok(Sharing { method, renamed, replicas })
}

fn resource_name(item: &Item) -> Result<String> {
    let name = item.value.as_str().map(|name| name.strip_prefix(PREFIX).unwrap_or(name));
    let name = name.filter(|name| is_subdomain(name) && PREFIX.len() + name.len() <= 63);
    name.map(|name| format!("{PREFIX}{name}")).ok_or_else(|| {
        item.wrong("a name such as nvidia.com/gpu, in lower case and of at most 63 characters")
    })
}

fn check_devices(devices: &Item) -> Result<()> {
    let is_valid = match devices.value {
        Value::Array(_) => devices.list()?.iter().all(|device| match device.value.as_str() {
            Some(text) => is_device(text),
            None => device.is_null() || device.integer().is_ok_and(|index| index >= 0),
        }),
        other => other == "all" || devices.integer().is_ok_and(|count| count > 0),
    };
    is_valid
        .then_some(())
        .ok_or_else(|| devices.wrong("`all`, a count above 0, or a list of indexes or UUIDs"))
}

/// `0`, `0:1`, `GPU-<uuid>`, `MIG-<uuid>` or `MIG-GPU-<uuid>/1/0`.
fn is_device(text: &str) -> bool {
    let is_index = |text: &str| !text.starts_with('+') && text.parse::<u64>().is_ok();
    let is_uuid = |text: &str| {
        let lengths: Vec<_> = text.split('-').map(str::len).collect();
        matches!(lengths[..], [8, 4, 4, 4, 12] | [32])
            && text.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
    };
    let is_gpu = |text: &str| text.strip_prefix("GPU-").is_some_and(is_uuid);
    match text.strip_prefix("MIG-").map(|rest| rest.split('/').collect::<Vec<_>>()).as_deref() {
        Some([uuid]) => is_uuid(uuid),
        Some([gpu, gpu_instance, compute_instance]) => {
            is_gpu(gpu) && is_index(gpu_instance) && is_index(compute_instance)
        }
        _ => is_gpu(text) || text.splitn(2, ':').all(is_index),
    }
}

/// The top-level `resources`, which would rename resources by pattern.
pub fn check_patterns(mut section: Table, warnings: &mut Vec<String>) -> Result<()> {
    let entries = [section.list("gpus")?, section.list("mig")?].concat();
    for entry in &entries {
        let mut entry = entry.table(Case::Exact)?;
        let pattern = entry.required("pattern")?;
        if !pattern.is_null() {
            pattern.text()?;
        }
        resource_name(&entry.required("name")?)?;
    }
    if !entries.is_empty() {
        warnings.push("`resources` is ignored, as by the device plugin".to_owned());
    }
    Ok(())
}
