//! Whether the driver can be trusted with a process. Each error is a reason to leave it alone.

use gpuyard_core::inventory::{Device, DeviceKey, DeviceKind, Health, Inventory};
use gpuyard_core::live::Image;
use gpuyard_core::process::ProcessId;
use gpuyard_core::units::Bytes;
use gpuyard_probe::inspect;
use gpuyard_probe::nvidia::checkpoint::{REMAPS_FROM, Uuid, parse_uuid};
use gpuyard_probe::process::ProcessIdExt;

/// Beyond what the process had, on a GPU and in RAM alike.
const MARGIN: Bytes = Bytes::mib(256);

fn usable<'a>(inventory: &'a Inventory, key: &DeviceKey) -> Result<&'a Device, String> {
    let gpu = inventory.device(key).ok_or_else(|| format!("the driver no longer has {}", key.0))?;
    let problem = match gpu.kind {
        _ if gpu.stale || matches!(gpu.health, Health::Lost(_)) => "isn't answering",
        DeviceKind::MigParent | DeviceKind::MigInstance { .. } => "is in MIG mode",
        DeviceKind::Gpu if gpu.persistence_mode != Some(true) => {
            "isn't in persistence mode (as root, run `nvidia-smi -pm 1`)"
        }
        DeviceKind::Gpu
            if gpu
                .processes
                .iter()
                .flatten()
                .flat_map(|listed| &listed.local)
                .any(|it| it.name.starts_with("nvidia-cuda-mps")) =>
        {
            "is shared through MPS"
        }
        DeviceKind::Gpu => return Ok(gpu),
        _ => "isn't a whole GPU",
    };
    Err(format!("GPU {} {problem}", gpu.label()))
}

/// The one CUDA process at or below `root`.
pub fn find(inventory: &Inventory, root: ProcessId, source: &DeviceKey) -> Result<Image, String> {
    let gpu = usable(inventory, source)?;
    let everywhere = inventory
        .devices
        .iter()
        .flat_map(|device| device.processes.iter().flatten().map(move |listed| (device, listed)));
    let found: Vec<_> = everywhere
        .filter(|(_, listed)| listed.local.as_ref().is_some_and(|local| local.lineage.contains(&root.pid)))
        .collect();
    let listed = match found[..] {
        [] if gpu.processes.iter().flatten().any(|listed| listed.local.is_none()) => {
            return Err(
                "the driver's pids can't be matched to processes here, as in a container without --pid=host"
                    .to_owned(),
            );
        }
        [] => return Err("it has no process on a GPU yet".to_owned()),
        [(device, listed)] if device.key() == *source => listed,
        [(device, _)] => {
            return Err(format!("its process is on GPU {}, and not on GPU {}", device.label(), gpu.label()));
        }
        _ => {
            return Err(format!(
                "it has {} CUDA contexts, in several processes or on several GPUs",
                found.len()
            ));
        }
    };
    let process = ProcessId::of(listed.pid).filter(|_| root.is_alive()).ok_or("it has ended")?;
    let (bytes, memory) =
        listed.memory.zip(gpu.usable_memory()).ok_or("the driver doesn't say how much GPU memory it has")?;
    if listed.graphics {
        return Err("it draws rather than computes".to_owned());
    }
    if inspect::uses_nccl(process.pid) {
        return Err("it uses NCCL, which hangs the driver's calls".to_owned());
    }
    if inspect::uses_managed_memory(process.pid) {
        return Err("it seems to use managed memory, which the driver can't carry".to_owned());
    }
    check_awake(process)?;
    match inspect::ram_headroom(process.pid) {
        Some(free) if free >= bytes + MARGIN => {}
        Some(free) => {
            return Err(format!(
                "its {bytes} of GPU memory must pass through RAM, of which it can have only {free} more"
            ));
        }
        None => return Err("how much RAM is free is unknown".to_owned()),
    }
    // One that fills its GPU has no margin there, and could otherwise never go back.
    Ok(Image {
        process,
        source: source.clone(),
        bytes,
        room: bytes + MARGIN.min(memory.free),
        is_pinned: false,
    })
}

/// A thread of its own does the work, so a call on a stopped process never returns.
pub fn check_awake(process: ProcessId) -> Result<(), String> {
    if inspect::is_stopped(process.pid) {
        Err("its process is stopped, as by Ctrl-Z".to_owned())
    } else {
        Ok(())
    }
}

/// The map that restores it on `target`, if it is sure to fit there.
pub fn route(inventory: &Inventory, image: &Image, target: &DeviceKey) -> Result<Vec<[Uuid; 2]>, String> {
    let to = usable(inventory, target)?;
    let free = to.usable_memory().map(|memory| memory.free).unwrap_or_default();
    if free < image.room {
        return Err(format!("GPU {} has {free} free, and it needs {}", to.label(), image.room));
    }
    if *target == image.source {
        return Ok(Vec::new());
    }
    if inventory.cuda_version < Some(REMAPS_FROM) {
        return Err("a driver before 580 can't restore a process on another GPU".to_owned());
    }
    if let Some(problem) = to.problem() {
        return Err(format!("GPU {} is out of use: {problem}", to.label()));
    }
    if !inventory.device(&image.source).is_some_and(|from| from.is_twin_of(to)) {
        return Err(format!("GPU {} is of another model or size", to.label()));
    }
    let pair = |gpu: &Device| {
        let old = gpu.key();
        let new = if old == image.source {
            target
        } else if old == *target {
            &image.source
        } else {
            &old
        };
        let uuids = parse_uuid(&old.0).zip(parse_uuid(&new.0));
        uuids
            .map(<[Uuid; 2]>::from)
            .ok_or_else(|| format!("GPU {} gives no UUID, and the driver needs all of them", gpu.label()))
    };
    inventory
        .devices
        .iter()
        .filter(|gpu| !gpu.is_mig_instance() && gpu.health != Health::Forbidden)
        .map(pair)
        .collect()
}
