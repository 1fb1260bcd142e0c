//! The driver and each GPU, as this shell sees them.

use std::time::Duration;

use gpuyard_agent::helpers::driver;
use gpuyard_agent::sys::invocation;
use gpuyard_core::inventory::{ComputeMode, Device, DeviceKind, Health, Inventory, NOTABLY_RETAINED, Vendor};
use gpuyard_core::text::{count, list};
use gpuyard_core::units::Bytes;
use gpuyard_core::visibility::Viewpoint;
use gpuyard_probe::nvidia;

use super::{Finding, Level};

const PATIENCE: Duration = Duration::from_secs(20);
/// More than a driver that counts its own memory as used would show.
const UNLISTED_USE: Bytes = Bytes::gib(2);

pub fn check(retest: bool) -> Vec<Finding> {
    let is_slow =
        || crate::cli::output::notice(&format!("waiting up to {}s for the GPU driver", PATIENCE.as_secs()));
    let inventory = match driver::read_once(PATIENCE, is_slow) {
        Ok(inventory) if !inventory.devices.is_empty() => inventory,
        Ok(_) => return vec![no_gpus()],
        Err(fault) => return vec![Finding::new("driver", Level::Problem, fault)],
    };
    let gpus = inventory.devices.iter().filter(|device| !device.is_mig_instance());
    let version = inventory.driver_version.as_deref().unwrap_or("of unknown version");
    let mut findings = vec![Finding::ok(
        "driver",
        format!(
            "{} driver {version}, {}",
            if inventory.vendor == Vendor::Amd { "AMD" } else { "NVIDIA" },
            count(gpus.clone().count(), "GPU")
        ),
    )];
    for device in &inventory.devices {
        findings.extend(
            ailment(device, &inventory)
                .map(|(level, text)| Finding::new("gpu", level, format!("GPU {} {text}", device.label()))),
        );
    }
    findings.extend(inventory.devices.iter().filter_map(unheld_memory));
    let sleepy: Vec<_> = gpus.filter(|gpu| gpu.persistence_mode == Some(false)).map(Device::label).collect();
    if !sleepy.is_empty() {
        let text = format!(
            "GPU {} can take seconds to open; as root, start nvidia-persistenced or run `nvidia-smi -pm 1`",
            list(sleepy, 16)
        );
        findings.push(Finding::new("persistence", Level::Warning, text));
    }
    if !inventory.host_pids {
        let text = "in a container or WSL, GPU memory may be known only in total, not by job; share the host's pid namespace (docker --pid=host) to see more";
        findings.push(Finding::new("processes", Level::Warning, text));
    }
    findings.extend(mask(&inventory));
    findings.extend(super::guard::check(&inventory, retest));
    findings.extend(super::moves::check(&inventory, retest));
    findings
}

fn no_gpus() -> Finding {
    if nvidia::has_nvidia_hardware() {
        let text = "there is an NVIDIA card but no driver shows it, so jobs run on the CPU; install the driver, put libnvidia-ml.so.1 on \
                    LD_LIBRARY_PATH, or start the container with --gpus";
        Finding::new("driver", Level::Problem, text)
    } else {
        Finding::new(
            "driver",
            Level::Warning,
            "no NVIDIA or AMD GPU or driver found, so jobs run on the CPU; if there is a GPU, install its driver",
        )
    }
}

/// The rest of a sentence that starts "GPU 2".
fn ailment(device: &Device, inventory: &Inventory) -> Option<(Level, String)> {
    let index = device.index;
    let has_instances = inventory.mig_problem(device).is_none();
    let (level, text) = match (&device.health, device.kind) {
        (Health::Forbidden, _) if inventory.vendor == Vendor::Amd => (Level::Warning, "is closed to this user; ask for access to /dev/kfd and /dev/dri (often the render group)".to_owned()),
        (Health::Lost(cause) | Health::Faulty(cause), _) if inventory.vendor == Vendor::Amd => (Level::Problem, format!("has failed: {cause}; as root, see what `dmesg` says of amdgpu")),
        (Health::Healthy, _) if device.stale => (Level::Problem, "isn't answering; as root, see what `dmesg` says, then reset it or reboot".to_owned()),
        (Health::Healthy, _) if inventory.vendor == Vendor::Amd && device.problem().is_some() => return None,
        (Health::Healthy, _) if device.is_nameless => (Level::Problem, "has the same UUID as another, and MIG or a lost GPU leaves its number in doubt, so it gets no jobs; as root, turn MIG off or reset the lost GPU".to_owned()),
        (Health::Healthy, DeviceKind::Gpu) if inventory.vendor == Vendor::Nvidia && device.shared_uuid.is_some() => {
            (Level::Warning, "has the same UUID as another, so jobs get it by number, and pods and live moves can't use it; name it by its index, and report the fault to the card's maker".to_owned())
        }
        (Health::Forbidden, _) => (Level::Warning, "is closed to this user; unless a job scheduler hides it, ask for access to /dev/nvidia*".to_owned()),
        (Health::Lost(cause) | Health::Faulty(cause), _) => {
            (Level::Problem, format!("has failed: {cause}; as root, look for an Xid in `dmesg`, then run `nvidia-smi -r -i {index}` or reboot"))
        }
        _ if device.compute_mode == Some(ComputeMode::Prohibited) => {
            (Level::Warning, format!("prohibits compute; as root, run `nvidia-smi -i {index} -c DEFAULT`"))
        }
        _ if device.compute_mode == Some(ComputeMode::Exclusive) => {
            (Level::Warning, format!("takes one process at a time, so --mem can't share it; as root, run `nvidia-smi -i {index} -c DEFAULT`"))
        }
        (_, DeviceKind::MigParent) if has_instances => return None,
        (_, DeviceKind::MigParent) => (Level::Warning, "is in MIG mode with no instances; as root, make some with `nvidia-smi mig -cgi … -C`".to_owned()),
        (_, DeviceKind::MigInstance { shares_memory: true, .. }) => {
            (Level::Warning, "shares its memory with another instance, and gets no jobs; give each GPU instance one compute instance".to_owned())
        }
        _ if device.memory.is_none() => (Level::Warning, "reports no memory figures; use it whole, without --mem".to_owned()),
        _ if device.processes.is_none() => (Level::Warning, "lists no processes, so its users can't be named; a newer driver may list them".to_owned()),
        _ => return None,
    };
    Some((level, text))
}

/// Memory that shows as used, and is no listed process's.
fn unheld_memory(device: &Device) -> Option<Finding> {
    const CHECK: &str = "memory";
    let (gpu, retained) = (device.label(), device.retained());
    let used = device.usable_memory().filter(|memory| !memory.unified)?.used();
    if retained >= NOTABLY_RETAINED {
        let text = format!(
            "GPU {gpu} is a NUMA node, and the {retained} that the system has retained there counts as free; if a job \
             runs out all the same, as root run `echo 1 > /proc/sys/vm/drop_caches`"
        );
        Some(Finding::new(CHECK, Level::Warning, text))
    } else if used >= UNLISTED_USE && device.processes.as_ref().is_some_and(Vec::is_empty) {
        let text = format!(
            "GPU {gpu} has {used} in use by no process that is listed here, and jobs don't get that; look for one \
             in another container, or as root reset the GPU"
        );
        Some(Finding::new(CHECK, Level::Warning, text))
    } else {
        let text = format!("GPU {gpu} is a NUMA node, so only what its listed processes hold counts as used");
        device.is_numa_node.then(|| Finding::ok(CHECK, text))
    }
}

fn mask(inventory: &Inventory) -> Option<Finding> {
    const CHECK: &str = "visibility";
    let viewpoint = Viewpoint { minors: None, ..invocation::viewpoint() };
    let (variable, mask) = *viewpoint.masks(inventory.vendor).first()?;
    Some(match viewpoint.allowed(inventory) {
        Err(error) => Finding::new(CHECK, Level::Problem, error),
        Ok(Some(allowed)) if allowed.is_empty() => {
            Finding::new(CHECK, Level::Warning, format!("{variable} hides every GPU; unset it to use them"))
        }
        Ok(_) => Finding::ok(CHECK, format!("jobs from this shell are limited to {variable}={mask}")),
    })
}
