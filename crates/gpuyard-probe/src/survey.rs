//! One look at what GPUs a node has, for its labels.

use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use gpuyard_core::inventory::{Health, Inventory};
use gpuyard_core::labels::{Discovery, LabelConfig, Survey};

use crate::amd::Amd;
use crate::gpus::Source;
use crate::nvidia::{self, Nvidia, tegra};
use crate::{Depth, DriverFault, Gpus, pci, read_up_to};

/// Firmware gives at most 64 bytes.
const LONGEST_MACHINE_TYPE: usize = 4096;
const NO_LIBRARY: &str =
    "libnvidia-ml.so.1 wasn't found; install NVIDIA's driver, and in a container use NVIDIA's runtime";
const CLOSER_PATIENCE: Duration = Duration::from_secs(10);

enum Failure {
    NoLibrary,
    Start(String),
    Reading(DriverFault),
}

/// A driver that starts and then fails is an error. This may block for as long as the driver does.
pub fn take(config: &LabelConfig) -> Result<Survey, DriverFault> {
    let amd = config.extra_labels.then(|| Amd::open(Path::new("/"))).flatten();
    let (found_by, found) = find(config.discovery);
    let needs_no_nvidia =
        || amd.is_some() && config.discovery == Discovery::Auto && !nvidia::has_nvidia_hardware();
    let nvidia = match found {
        Ok(inventory) => Ok(inventory),
        Err(Failure::NoLibrary) if needs_no_nvidia() => Ok(Inventory::default()),
        Err(Failure::NoLibrary) => Err(NO_LIBRARY.to_owned()),
        Err(Failure::Start(cause)) => Err(cause),
        Err(Failure::Reading(fault)) => return Err(fault),
    };
    let closer = match &nvidia {
        Ok(found) if config.extra_labels && found_by == Discovery::Nvml && !found.devices.is_empty() => {
            look_closer(Nvidia::start)
        }
        found => Ok(found.clone().unwrap_or_default()),
    };
    let amd = amd.map_or(Ok(Inventory::default()), |amd| look_closer(|| Ok(Some(amd))));
    let (machine_type, pci) = (machine_type(&config.machine_type_file), pci::configs(pci::DEVICES.as_ref()));
    Ok(Survey { nvidia, found_by, closer, amd, machine_type, pci, moves_live: false })
}

/// The extra labels take many more calls, and none of those may cost the node its other labels.
fn look_closer<S: Source>(
    open: impl FnOnce() -> Result<Option<S>, DriverFault> + Send + 'static,
) -> Result<Inventory, String> {
    let read = move || {
        open()?.map_or(Ok(Inventory::default()), |mut source| {
            Gpus::default().read_from(&mut source, Depth::Everything)
        })
    };
    let (sender, answer) = mpsc::channel();
    _ = std::thread::Builder::new().spawn(move || _ = sender.send(read()));
    let silence = |_| DriverFault::Failed(format!("no answer within {}s", CLOSER_PATIENCE.as_secs()));
    answer.recv_timeout(CLOSER_PATIENCE).map_err(silence).flatten().map_err(|fault| fault.to_string())
}

fn machine_type(path: &Path) -> Result<String, String> {
    match read_up_to(path, LONGEST_MACHINE_TYPE) {
        _ if path.as_os_str().is_empty() => Ok("unknown".to_owned()),
        Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
        Err(error) => {
            Err(format!("the machine's type is unknown, since {} can't be read: {error}", path.display()))
        }
    }
}

fn find(discovery: Discovery) -> (Discovery, Result<Inventory, Failure>) {
    let failed = |cause| Failure::Reading(DriverFault::Failed(cause));
    match discovery {
        Discovery::Vfio => (discovery, pci::passed_through(pci::DEVICES.as_ref()).map_err(failed)),
        Discovery::Tegra => {
            let cuda = nvidia::cuda::Cuda::open().map_err(|cause| {
                Failure::Start(format!("CUDA didn't start ({cause}); check that its driver is installed"))
            });
            (discovery, cuda.and_then(|cuda| cuda.read().map_err(|error| failed(error.to_string()))))
        }
        _ => {
            let found = through_nvml();
            let is_tegra = match &found {
                Ok(inventory) => inventory.devices.iter().any(tegra::is_integrated),
                Err(failure) => matches!(failure, Failure::NoLibrary) && tegra::has_marker_files(),
            };
            match discovery == Discovery::Auto && is_tegra && !nvidia::has_dxcore() {
                true => find(Discovery::Tegra),
                false => (Discovery::Nvml, found),
            }
        }
    }
}

fn through_nvml() -> Result<Inventory, Failure> {
    let started = Nvidia::start().map_err(|fault| Failure::Start(fault.to_string()))?;
    let found = Gpus::default()
        .read_from(&mut started.ok_or(Failure::NoLibrary)?, Depth::Features)
        .map_err(Failure::Reading)?;
    // That is this process's set-up, and says nothing of the node.
    match !found.devices.is_empty() && found.devices.iter().all(|gpu| gpu.health == Health::Forbidden) {
        true => Err(Failure::Reading(DriverFault::Forbidden)),
        false => Ok(found),
    }
}
