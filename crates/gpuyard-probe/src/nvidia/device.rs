//! One GPU and its MIG instances.

use std::collections::BTreeSet;

use gpuyard_core::inventory::features::Features;
use gpuyard_core::inventory::{ComputeMode, Device, DeviceKind, GpuProcess, Health, Memory};
use gpuyard_core::units::Bytes;
use nvml_wrapper::enum_wrappers::device::ComputeMode as NvmlComputeMode;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device as Handle, Nvml};

use super::features;
use super::raw::{self, List};
use super::sensors::Watch;
use crate::{Depth, host};

const MOST_MIG_SLOTS: u32 = 64;
/// Chips that are known to have no memory but the host's.
const UNIFIED_CHIPS: [&str; 6] = ["GB10", "Orin", "Thor", "Xavier", "Tegra", "Jetson"];

/// The GPU at `index`, then its instances. An error is the whole driver's; one GPU's is its health.
pub fn read(nvml: &Nvml, index: u32, watch: &mut Watch, depth: Depth) -> Result<Vec<Device>, NvmlError> {
    let handle = match nvml.device_by_index(index) {
        Ok(handle) => handle,
        Err(error) if is_driver_wide(&error) || raw::is_missing(&error) => return Err(error),
        Err(NvmlError::NoPermission) => {
            return Ok(vec![Device { index, health: Health::Forbidden, ..Device::default() }]);
        }
        Err(error) => {
            return Ok(vec![Device { index, health: Health::Lost(cause(&error)), ..Device::default() }]);
        }
    };
    let partitioned = handle.mig_mode().is_ok_and(|mode| mode.current == 1);
    let kind = if partitioned { DeviceKind::MigParent } else { DeviceKind::Gpu };
    let bus_id = handle.pci_info().ok().map(|pci| pci.bus_id).filter(|id| !id.is_empty());
    let features = depth.wants_features().then(|| features::of_gpu(&handle, bus_id.as_deref()));
    let mut gpu = Device { index, kind, bus_id, features, ..Device::default() };
    if depth == Depth::Features {
        gpu.name = handle.name().ok();
    } else {
        read_state(&handle, &mut gpu, watch, depth)?;
    }
    let instances = if partitioned { read_instances(&handle, &mut gpu, depth)? } else { Vec::new() };
    if partitioned {
        // A privileged caller sees the instances' processes here too.
        gpu.processes = None;
    }
    Ok([gpu].into_iter().chain(instances).collect())
}

fn read_state(handle: &Handle, gpu: &mut Device, watch: &mut Watch, depth: Depth) -> Result<(), NvmlError> {
    let rates = handle.utilization_rates().ok();
    gpu.minor = handle.minor_number().ok();
    gpu.persistence_mode = handle.is_in_persistent_mode().ok();
    gpu.utilization_percent = rates.as_ref().map(|rates| rates.gpu);
    gpu.compute_mode = handle.compute_mode().ok().map(|mode| match mode {
        NvmlComputeMode::Default => ComputeMode::Shared,
        NvmlComputeMode::Prohibited => ComputeMode::Prohibited,
        NvmlComputeMode::ExclusiveProcess | NvmlComputeMode::ExclusiveThread => ComputeMode::Exclusive,
    });
    read_contents(handle, gpu)?;
    watch.add_to(gpu, handle, depth);
    gpu.sensors.memory_busy_percent = rates.map(|rates| rates.memory);
    Ok(())
}

/// A GPU that is lost halfway through is that GPU's trouble, not the MIG layout's.
fn mig_problem(gpu: &mut Device, error: &NvmlError) -> Option<String> {
    if let (NvmlError::GpuLost | NvmlError::ResetRequired, Some(features)) = (error, &mut gpu.features) {
        features.problem = Some(cause(error));
    }
    Some(cause(error))
}

/// The handle in each slot that has one.
fn instance_handles<'nvml>(parent: &Handle<'nvml>, gpu: &mut Device) -> Vec<(u32, Handle<'nvml>)> {
    let mut problem = None;
    let slots = parent.mig_device_count().map_err(|error| problem = mig_problem(gpu, &error)).unwrap_or(0);
    let open = |slot| match parent.mig_device_by_index(slot) {
        Err(NvmlError::NotFound | NvmlError::InvalidArg) => None,
        other => Some((slot, other.map_err(|error| problem = mig_problem(gpu, &error)).ok()?)),
    };
    let handles = (0..slots.min(MOST_MIG_SLOTS)).filter_map(open).collect();
    if let Some(features) = &mut gpu.features {
        features.mig_problem = problem;
    }
    handles
}

fn read_instances(parent: &Handle, gpu: &mut Device, depth: Depth) -> Result<Vec<Device>, NvmlError> {
    let mut instances = Vec::new();
    let mut gpu_instances = BTreeSet::new();
    for (slot, handle) in instance_handles(parent, gpu) {
        let gpu_instance = raw::gpu_instance_id(&handle).ok();
        let shares_memory = gpu_instance.is_some_and(|id| !gpu_instances.insert(id));
        let kind = DeviceKind::MigInstance { slot, shares_memory };
        let mut instance = Device {
            index: gpu.index,
            kind,
            minor: gpu.minor,
            is_numa_node: gpu.is_numa_node,
            gpu_instance,
            health: gpu.health.clone(),
            ..Device::default()
        };
        if depth.wants_features() {
            let found = instance.features.insert(Features::default());
            match features::shape(parent, &handle) {
                Ok(shape) => found.mig = Some(shape),
                Err(error) => found.mig_problem = mig_problem(gpu, &error),
            }
        }
        if depth > Depth::Features {
            read_contents(&handle, &mut instance)?;
            instance.name = instance.name.or_else(|| Some(format!("{} MIG", gpu.name.as_ref()?)));
            if instance.uuid.is_none() && instance.health == Health::Healthy {
                instance.health = Health::Faulty("it has no UUID, so no job can be pointed at it".to_owned());
            }
        }
        instances.push(instance);
    }
    Ok(instances)
}

/// What GPUs and instances both have: a name, processes and memory.
fn read_contents(handle: &Handle, device: &mut Device) -> Result<(), NvmlError> {
    device.uuid = identifying(handle.uuid(), device)?.filter(|uuid| !uuid.is_empty());
    device.name = identifying(handle.name(), device)?;
    // The list comes first, so that memory allocated between the two calls is counted rather than missed.
    device.processes = essential(processes(handle), device)?;
    let memory = memory(handle, device.name.as_deref());
    device.memory = essential(memory, device)?;
    Ok(())
}

/// A call whose failure says something only if the GPU is gone.
fn identifying<T>(result: Result<T, NvmlError>, device: &mut Device) -> Result<Option<T>, NvmlError> {
    match result {
        Err(NvmlError::GpuLost | NvmlError::ResetRequired) => essential(result, device),
        other => Ok(other.ok()),
    }
}

/// A call that a healthy GPU either answers or plainly doesn't offer.
fn essential<T>(result: Result<T, NvmlError>, device: &mut Device) -> Result<Option<T>, NvmlError> {
    match result {
        Ok(value) => return Ok(Some(value)),
        Err(error) if is_driver_wide(&error) => return Err(error),
        Err(error) if is_unoffered(&error) => {}
        Err(error @ NvmlError::GpuLost) => device.health = Health::Lost(cause(&error)),
        Err(error) if device.health == Health::Healthy => device.health = Health::Faulty(cause(&error)),
        Err(_) => {}
    }
    Ok(None)
}

fn is_driver_wide(error: &NvmlError) -> bool {
    matches!(error, NvmlError::Uninitialized | NvmlError::DriverNotLoaded | NvmlError::LibRmVersionMismatch)
}

fn is_unoffered(error: &NvmlError) -> bool {
    raw::is_missing(error) || matches!(error, NvmlError::NotSupported | NvmlError::NoPermission)
}

pub fn cause(error: &NvmlError) -> String {
    match error {
        NvmlError::GpuLost => "it has fallen off the bus".to_owned(),
        NvmlError::ResetRequired => "it needs a reset".to_owned(),
        NvmlError::UnexpectedVariant(raw::INSUFFICIENT_RESOURCES) => {
            "the driver is out of resources".to_owned()
        }
        NvmlError::UnexpectedVariant(raw::NOT_READY) => "the driver is not ready".to_owned(),
        NvmlError::UnexpectedVariant(raw::GPU_NOT_FOUND) => "no GPU was found".to_owned(),
        NvmlError::UnexpectedVariant(code) => format!("NVML error {code}"),
        other => other.to_string(),
    }
}

fn memory(handle: &Handle, name: Option<&str>) -> Result<Memory, NvmlError> {
    let own = match handle.memory_info() {
        Ok(info) => Ok(Memory::own(Bytes(info.total), Some(Bytes(info.reserved)), Bytes(info.free))),
        Err(error) if is_unoffered(&error) => {
            raw::memory_v1(handle).map_err(|older| if raw::is_missing(&older) { error } else { older })
        }
        Err(NvmlError::UnexpectedVariant(raw::STRUCT_VERSION_MISMATCH)) => raw::memory_v1(handle),
        Err(error) => Err(error),
    };
    let unified = name.is_some_and(|name| {
        name.split(|c: char| !c.is_alphanumeric()).any(|word| UNIFIED_CHIPS.contains(&word))
    });
    match own {
        Err(NvmlError::NotSupported) if unified => host_memory().ok_or(NvmlError::NotSupported),
        Ok(memory) if memory.total == Bytes::ZERO => Err(NvmlError::NotSupported),
        other => other,
    }
}

fn host_memory() -> Option<Memory> {
    let (total, free) = host::ram(std::path::Path::new("/"))?;
    Some(Memory::unified(total, free))
}

fn processes(handle: &Handle) -> Result<Vec<GpuProcess>, NvmlError> {
    let compute = raw::processes(handle, List::Compute)?.into_iter().map(|entry| (entry, false));
    let graphics =
        raw::processes(handle, List::Graphics).unwrap_or_default().into_iter().map(|entry| (entry, true));
    let mut processes: Vec<GpuProcess> = Vec::new();
    for ((pid, memory), graphics) in compute.chain(graphics) {
        // A process that both computes and draws is in both lists, each time with all its memory.
        if !(graphics && processes.iter().any(|known| known.pid == pid)) {
            processes.push(GpuProcess::new(pid, memory, graphics, None, None));
        }
    }
    Ok(processes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_retired_call_is_no_fault_and_a_newer_error_is_named() {
        let health = |code| {
            let mut gpu = Device::default();
            essential::<()>(Err(NvmlError::from(code)), &mut gpu).unwrap();
            gpu.health
        };
        assert_eq!(health(26), Health::Healthy);
        assert_eq!(health(27), Health::Faulty("the driver is not ready".to_owned()));
        assert_eq!(health(29), Health::Faulty("NVML error 29".to_owned()));
    }
}
