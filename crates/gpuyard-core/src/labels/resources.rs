//! The labels of what pods can ask for: whole GPUs, and MIG devices under each strategy.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use itertools::Itertools;

use super::legal::sanitised;
use super::{Draft, MigStrategy, Sharing, Unlabelled};
use crate::inventory::features::{Features, MigShape};
use crate::inventory::{Device, DeviceKind};
use crate::text::list;

/// How many MIG devices of each profile a node has.
pub type MigDeviceCounts = BTreeMap<String, usize>;

/// They drive a workstation's screen.
const DISPLAY_ADAPTERS: [&str; 2] = ["DGX Display", "NVIDIA DGX Display"];

/// A GPU that answered in full.
#[derive(Clone, Copy)]
pub struct Gpu<'a> {
    pub device: &'a Device,
    pub name: &'a str,
    pub features: &'a Features,
    instances: &'a [Device],
}

pub(super) fn is_display_adapter(device: &Device) -> bool {
    device.name.as_deref().is_some_and(|name| DISPLAY_ADAPTERS.contains(&name))
}

impl<'a> Gpu<'a> {
    /// The error says why it can't be labelled.
    pub fn new(device: &'a Device, instances: &'a [Device]) -> Result<Self, String> {
        let features = device.features.as_ref().filter(|_| !device.stale);
        match (features.and_then(|features| features.problem.clone()), features, &device.name) {
            (Some(problem), ..) => Err(problem),
            (None, Some(features), Some(name)) => Ok(Self { device, name, features, instances }),
            _ => Err(device.ailment().unwrap_or_else(|| "its name or features are unknown".to_owned())),
        }
    }

    pub fn is_partitioned(&self) -> bool {
        self.device.kind == DeviceKind::MigParent
    }

    fn mig_error(&self, cause: &str) -> Unlabelled {
        Unlabelled::Mig { gpu: self.device.index, cause: cause.to_owned() }
    }

    fn instances(&self) -> Result<&'a [Device], Unlabelled> {
        self.features.mig_problem.as_ref().map_or(Ok(self.instances), |cause| Err(self.mig_error(cause)))
    }

    pub fn shape_of(&self, instance: &'a Device) -> Result<&'a MigShape, Unlabelled> {
        let features = instance.features.as_ref();
        let cause = features.and_then(|features| features.mig_problem.as_deref());
        (features.and_then(|features| features.mig.as_ref()))
            .ok_or_else(|| self.mig_error(cause.unwrap_or("a device has no profile")))
    }
}

/// The GPUs that can be labelled, and a warning for each of the others.
pub fn usable(devices: &[Device]) -> (Vec<Gpu<'_>>, Draft) {
    let families = devices.chunk_by(|_, next| next.is_mig_instance()).filter_map(<[_]>::split_first);
    let (gpus, warnings) = families
        .filter(|(gpu, _)| !gpu.is_mig_instance() && !is_display_adapter(gpu))
        .map(|(gpu, instances)| {
            Gpu::new(gpu, instances)
                .map_err(|cause| format!("GPU {} is left out of the labels: {cause}", gpu.index))
        })
        .partition_result();
    (gpus, Draft { warnings, ..Draft::default() })
}

/// What every resource has. With no `sharing`, pods can't have the resource at all.
fn resource(
    name: &str,
    (model, part): (&str, Option<&str>),
    count: usize,
    sharing: Option<&Sharing>,
) -> Draft {
    let configured = |sharing: &Sharing| sharing.replicas.get(&format!("nvidia.com/{name}")).copied();
    let replicas = sharing.map_or(0, |sharing| configured(sharing).unwrap_or(1).max(1));
    let shared = sharing.filter(|_| replicas > 1);
    let mut ending = part.map_or(String::new(), |part| format!("-MIG-{part}"));
    if shared.is_some_and(|sharing| !sharing.renamed) && !(model.is_empty() && part.is_none()) {
        ending += "-SHARED";
    }
    let mut draft = Draft::default();
    let ending = if model.is_empty() { ending.trim_start_matches('-') } else { &ending };
    draft.set_with_ending(format!("nvidia.com/{name}.product"), &sanitised(model), ending);
    draft.set(&format!("{name}.count"), count);
    draft.set(&format!("{name}.replicas"), replicas);
    let method = shared.map_or("none".to_owned(), |sharing| sharing.method.to_string());
    draft.set(&format!("{name}.sharing-strategy"), method);
    draft
}

pub fn whole_gpu(gpu: &Gpu, count: usize, sharing: Option<&Sharing>) -> Draft {
    if count == 0 {
        return Draft::default();
    }
    let mut draft = resource("gpu", (gpu.name, None), count, sharing);
    if let Some(mebibytes) = gpu.features.memory.map(|size| size.0 >> 20).filter(|size| *size > 0) {
        draft.set("gpu.memory", mebibytes);
    }
    if let Some((major, minor)) = gpu.features.compute_capability.filter(|(major, _)| *major > 0) {
        draft.set("gpu.compute.major", major);
        draft.set("gpu.compute.minor", minor);
        draft.set("gpu.family", family(major, minor));
    }
    draft
}

fn family(major: u32, minor: u32) -> &'static str {
    match (major, minor) {
        (1, _) => "tesla",
        (2, _) => "fermi",
        (3, _) => "kepler",
        (5, _) => "maxwell",
        (6, _) => "pascal",
        (7, ..5) => "volta",
        (7, _) => "turing",
        (8, ..9) => "ampere",
        (8, _) => "ada-lovelace",
        (9, _) => "hopper",
        (10..=12, _) => "blackwell",
        (13, _) => "rubin",
        _ => "undefined",
    }
}

/// One profile's devices, as `strategy` offers them.
pub fn mig_resource(
    gpu: &Gpu,
    shape: &MigShape,
    count: usize,
    strategy: MigStrategy,
    sharing: &Sharing,
) -> Draft {
    let name = match strategy {
        MigStrategy::Single if count > 0 => "gpu".to_owned(),
        MigStrategy::Mixed if count > 0 => format!("mig-{}", shape.profile),
        _ => return Draft::default(),
    };
    let mut draft = resource(&name, (gpu.name, Some(&shape.profile)), count, Some(sharing));
    draft.set(&format!("{name}.memory"), shape.memory_mib);
    for (attribute, value) in [
        ("multiprocessors", shape.multiprocessors),
        ("slices.gi", shape.gpu_slices),
        ("slices.ci", shape.compute_slices),
        ("engines.copy", shape.copy_engines),
        ("engines.decoder", shape.decoders),
        ("engines.encoder", shape.encoders),
        ("engines.jpeg", shape.jpeg_engines),
        ("engines.ofa", shape.optical_flow_engines),
    ] {
        draft.set(&format!("{name}.{attribute}"), value);
    }
    draft
}

/// A profile's first device, and how many there are.
type Profile<'a> = (Gpu<'a>, &'a MigShape, usize);

fn profiles<'a>(gpus: &[Gpu<'a>]) -> Result<BTreeMap<&'a str, Profile<'a>>, Unlabelled> {
    let mut found = BTreeMap::new();
    for gpu in gpus {
        for instance in gpu.instances()? {
            let shape = gpu.shape_of(instance)?;
            found.entry(shape.profile.as_str()).or_insert((*gpu, shape, 0)).2 += 1;
        }
    }
    Ok(found)
}

pub fn mig_device_counts(gpus: &[Gpu]) -> Result<MigDeviceCounts, Unlabelled> {
    Ok(profiles(gpus)?.into_iter().map(|(name, (.., count))| (name.to_owned(), count)).collect())
}

pub fn all(gpus: &[Gpu], strategy: MigStrategy, sharing: &Sharing) -> Result<Draft, Unlabelled> {
    let mut draft = whole_gpus(gpus, sharing);
    match strategy {
        _ if gpus.is_empty() => return Ok(draft),
        MigStrategy::None => return Ok(draft),
        MigStrategy::Single => draft.overlay(single(gpus, sharing)?),
        MigStrategy::Mixed => {
            for (gpu, shape, count) in profiles(gpus)?.into_values() {
                draft.overlay(mig_resource(&gpu, shape, count, strategy, sharing));
            }
        }
    }
    draft.set("mig.strategy", strategy);
    Ok(draft)
}

/// The labels have room for one model. GPUs that pods can have whole come before those in MIG mode.
fn whole_gpus(gpus: &[Gpu], sharing: &Sharing) -> Draft {
    let count = |name: &str| gpus.iter().filter(|gpu| gpu.name == name).count();
    let (mut draft, mut labelled) = (Draft::default(), "");
    for partitioned in [true, false] {
        let group = gpus.iter().filter(|gpu| gpu.is_partitioned() == partitioned);
        let commonest = group.clone().min_by_key(|gpu| Reverse(count(gpu.name)));
        if let Some(gpu) = commonest.and_then(|first| group.rev().find(|gpu| gpu.name == first.name)) {
            draft.overlay(whole_gpu(gpu, count(gpu.name), (!partitioned).then_some(sharing)));
            labelled = gpu.name;
        }
    }
    let others =
        gpus.iter().map(|gpu| gpu.name).filter(|name| *name != labelled).sorted().dedup().collect_vec();
    if !others.is_empty() {
        draft.warnings.push(format!(
            "this node has several models, and the nvidia.com/gpu labels describe {labelled}, not {}; \
             --extra-labels counts each",
            list(others, 4)
        ));
    }
    draft
}

fn single(gpus: &[Gpu], sharing: &Sharing) -> Result<Draft, Unlabelled> {
    let Some(first) = gpus.iter().find(|gpu| gpu.is_partitioned()) else { return Ok(Draft::default()) };
    for gpu in gpus.iter().filter(|gpu| gpu.is_partitioned()) {
        if gpu.instances()?.is_empty() {
            return Ok(invalid(
                first,
                &format!("GPU {} is in MIG mode and has no devices", gpu.device.index),
            ));
        }
    }
    if let Some(whole) = gpus.iter().find(|gpu| !gpu.is_partitioned()) {
        return Ok(invalid(first, &format!("GPU {} isn't in MIG mode while others are", whole.device.index)));
    }
    let profiles = profiles(gpus)?;
    Ok(match profiles.values().exactly_one() {
        Ok((gpu, shape, count)) => mig_resource(gpu, shape, *count, MigStrategy::Single, sharing),
        Err(_) => invalid(first, &format!("there are several profiles ({})", list(profiles.keys(), 4))),
    })
}

fn invalid(gpu: &Gpu, reason: &str) -> Draft {
    let mut draft = resource("gpu", (gpu.name, Some("INVALID")), 0, None);
    draft.set("gpu.sharing-strategy", "");
    draft.set("gpu.memory", 0);
    draft.warnings.push(format!(
        "the MIG layout is labelled invalid, since {reason}; partition every GPU alike, or use --mig-strategy=mixed"
    ));
    draft
}
