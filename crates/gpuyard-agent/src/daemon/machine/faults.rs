//! Hardware Xids are told once, so those that still stand are kept for the next daemon of this boot.

use std::collections::BTreeSet;

use gpuyard_api::lines;
use gpuyard_core::inventory::{DeviceKey, XidTallies};
use serde::{Deserialize, Serialize};

use crate::daemon::site::Site;
use crate::formats::home::replace;
use crate::helpers::driver::Sensor;

#[derive(Serialize, Deserialize)]
struct Faults {
    boot_id: String,
    gpus: XidTallies,
}

/// How the file stands.
#[derive(Default)]
pub struct StoredFaults {
    codes: BTreeSet<(DeviceKey, u32)>,
    /// Why it is out of date.
    problem: Option<String>,
}

fn outstanding(gpus: &XidTallies) -> BTreeSet<(DeviceKey, u32)> {
    let mut codes = BTreeSet::new();
    for (gpu, (xids, _)) in gpus {
        codes.extend(xids.iter().filter(|xid| xid.outstanding).map(|xid| (gpu.clone(), xid.code)));
    }
    codes
}

impl StoredFaults {
    pub fn load(site: &Site, sensor: &mut Sensor) -> Self {
        let faults = std::fs::read(site.home().faults())
            .ok()
            .and_then(|bytes| serde_json::from_slice::<Faults>(&bytes).ok());
        let Some(faults) = faults.filter(|faults| faults.boot_id == site.boot_id()) else {
            return Self::default();
        };
        let codes = outstanding(&faults.gpus);
        sensor.inherited_xids = faults.gpus;
        Self { codes, problem: None }
    }

    pub fn problem(&self) -> Option<&str> {
        self.problem.as_deref()
    }

    pub fn store(&mut self, site: &Site, sensor: &Sensor) {
        let Some(inventory) = &sensor.inventory else { return };
        let mut gpus = inventory.xid_tallies();
        gpus.extend(sensor.inherited_xids.clone());
        gpus.retain(|_, (xids, _)| xids.iter().any(|xid| xid.outstanding));
        let codes = outstanding(&gpus);
        if codes == self.codes {
            self.problem = None;
            return;
        }
        let faults = Faults { boot_id: site.boot_id().to_owned(), gpus };
        match replace(&site.home().faults(), &lines::encode(&faults)) {
            Ok(()) => *self = Self { codes, problem: None },
            Err(error) => {
                let problem = format!("a new daemon would not know which GPUs are faulty: {error}");
                if self.problem.is_none() {
                    tracing::warn!("{problem}");
                }
                self.problem = Some(problem);
            }
        }
    }
}
