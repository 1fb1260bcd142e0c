//! Hardware Xids are told once, so those that still stand are kept for the next daemon of this boot.

use std::collections::BTreeSet;
use std::fs;

use gpuyard_api::lines;
use gpuyard_core::inventory::{DeviceKey, XidTallies};
use serde::{Deserialize, Serialize};

use super::{Daemon, log};

#[derive(Serialize, Deserialize)]
struct Faults {
    boot_id: String,
    gpus: XidTallies,
}

/// How the file stands.
#[derive(Default)]
pub struct Stored {
    codes: BTreeSet<(DeviceKey, u32)>,
    /// Why it is out of date.
    pub problem: Option<String>,
}

fn outstanding(gpus: &XidTallies) -> BTreeSet<(DeviceKey, u32)> {
    let mut codes = BTreeSet::new();
    for (gpu, (xids, _)) in gpus {
        codes.extend(xids.iter().filter(|xid| xid.outstanding).map(|xid| (gpu.clone(), xid.code)));
    }
    codes
}

impl Daemon {
    pub(super) fn load_faults(&mut self) {
        let Ok(bytes) = fs::read(self.home.faults()) else { return };
        let Ok(faults) = serde_json::from_slice::<Faults>(&bytes) else { return };
        if faults.boot_id == self.boot_id {
            self.faulty.codes = outstanding(&faults.gpus);
            self.sensor.inherited_xids = faults.gpus;
        }
    }

    /// After each reading, and at each tick for as long as the disk refuses.
    pub(super) fn store_faults(&mut self) {
        let Some(inventory) = &self.sensor.inventory else { return };
        let mut gpus = inventory.xid_tallies();
        gpus.extend(self.sensor.inherited_xids.clone());
        gpus.retain(|_, (xids, _)| xids.iter().any(|xid| xid.outstanding));
        let codes = outstanding(&gpus);
        if codes == self.faulty.codes {
            self.faulty.problem = None;
            return;
        }
        let faults = Faults { boot_id: self.boot_id.clone(), gpus };
        match crate::formats::home::replace(&self.home.faults(), &lines::encode(&faults)) {
            Ok(()) => self.faulty = Stored { codes, problem: None },
            Err(error) => {
                let problem = format!("a new daemon would not know which GPUs are faulty: {error}");
                if self.faulty.problem.is_none() {
                    log(&problem);
                }
                self.faulty.problem = Some(problem);
            }
        }
    }

    pub(super) fn retry_storing_faults(&mut self) {
        if self.faulty.problem.is_some() {
            self.store_faults();
        }
    }
}
