//! The thread that reads the driver for discovered devices, so that choosing one never has to.

use std::sync::{Arc, Weak};
use std::time::Duration;

use gpuyard_core::inventory::{DeviceKey, Inventory};
use gpuyard_core::load_balancer::Reading;
use gpuyard_core::visibility::Viewpoint;
use gpuyard_probe::{Depth, DriverFault, Gpus};

use super::GpuDevice;

const INTERVAL: Duration = Duration::from_millis(500);
const GOOD_FOR: Duration = Duration::from_secs(5);

type Watched = Vec<(DeviceKey, Weak<GpuDevice>)>;

pub fn start() -> Result<Vec<Arc<GpuDevice>>, DriverFault> {
    let mut driver = Gpus::default();
    let mut inventory = driver.read(Depth::Room)?;
    inventory.remember(&Inventory::default());
    let masks =
        Viewpoint::with_masks(|name| std::env::var_os(name).map(|mask| mask.to_string_lossy().into_owned()));
    let visible = masks.cuda_devices(&inventory);
    let devices: Vec<_> =
        visible.iter().enumerate().map(|(index, device)| Arc::new(GpuDevice::found(index, device))).collect();
    let watched: Watched =
        visible.iter().map(|device| device.key()).zip(devices.iter().map(Arc::downgrade)).collect();
    publish(&inventory, &watched);
    if !devices.is_empty() {
        (std::thread::Builder::new()
            .name("gpuyard-sampler".to_owned())
            .spawn(move || follow(driver, inventory, &watched)))
        .map_err(|error| DriverFault::Failed(format!("no thread could be started to read it: {error}")))?;
    }
    Ok(devices)
}

fn follow(mut driver: Gpus, mut known: Inventory, watched: &Watched) {
    loop {
        std::thread::sleep(INTERVAL);
        if watched.iter().all(|(_, device)| device.strong_count() == 0) {
            return;
        }
        // While the whole driver fails or hangs, the last readings expire and declared loads carry on.
        if let Ok(mut inventory) = driver.read(Depth::Room) {
            inventory.remember(&known);
            publish(&inventory, watched);
            known = inventory;
        }
    }
}

fn publish(inventory: &Inventory, watched: &Watched) {
    for (key, device) in watched {
        let found = inventory.device(key);
        // One that is only silent is like a silent driver.
        if found.is_some_and(|found| found.stale && found.health.problem().is_none()) {
            continue;
        }
        let found = found.filter(|found| found.problem().is_none());
        let reading = Reading {
            failed: found.is_none(),
            utilization: found
                .and_then(|found| found.utilization_percent)
                .map(|percent| percent as f32 / 100.0),
            memory_used: found.and_then(|found| found.usable_memory()).map(|memory| memory.used().0),
        };
        device.upgrade().inspect(|device| device.feed.push(reading, found.map(|_| GOOD_FOR)));
    }
}
