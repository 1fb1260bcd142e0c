//! Hardware Xids are told once, so those that still stand are kept for the next daemon of this boot.

use std::fs;

use gpuyard_core::inventory::XidTallies;
use serde::{Deserialize, Serialize};

use super::{Daemon, log};
use crate::lines;

#[derive(Serialize, Deserialize)]
struct Faults {
    boot_id: String,
    gpus: XidTallies,
}

impl Daemon {
    pub(super) fn load_faults(&mut self) {
        let stored =
            fs::read(self.home.faults()).ok().and_then(|bytes| serde_json::from_slice::<Faults>(&bytes).ok());
        self.faulty = stored.iter().flat_map(|faults| faults.gpus.keys().cloned()).collect();
        self.sensor.inherited_xids = stored
            .filter(|faults| faults.boot_id == self.boot_id)
            .map(|faults| faults.gpus)
            .unwrap_or_default();
    }

    /// After each reading.
    pub(super) fn store_faults(&mut self) {
        let Some(mut gpus) = self.sensor.inventory.as_ref().map(|inventory| inventory.xid_tallies()) else {
            return;
        };
        gpus.retain(|_, (xids, _)| xids.iter().any(|xid| xid.outstanding));
        if gpus.keys().eq(&self.faulty) {
            return;
        }
        self.faulty = gpus.keys().cloned().collect();
        let (path, faults) = (self.home.faults(), Faults { boot_id: self.boot_id.clone(), gpus });
        crate::home::replace(&path, &lines::encode(&faults)).err().into_iter().for_each(log);
    }
}
