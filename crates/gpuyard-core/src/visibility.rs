//! How CUDA or ROCm numbers GPUs for one process: reading `CUDA_VISIBLE_DEVICES` and its twins, and writing them.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::inventory::{Device, DeviceKey, DeviceKind, Health, Inventory, Vendor};

/// What a client can see of the GPUs, which may be less than its daemon can.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Viewpoint {
    /// Its `CUDA_VISIBLE_DEVICES`.
    pub mask: Option<String>,
    /// The N of each `/dev/nvidiaN` that it may open; `None` when that is the same as for the daemon.
    pub minors: Option<BTreeSet<u32>>,
    /// Its `ROCR_VISIBLE_DEVICES`.
    #[serde(default)]
    pub rocr_mask: Option<String>,
    /// Its `HIP_VISIBLE_DEVICES`, which counts among the GPUs that `rocr_mask` leaves.
    #[serde(default)]
    pub hip_mask: Option<String>,
}

pub const CUDA_MASK: &str = "CUDA_VISIBLE_DEVICES";
pub const ROCR_MASK: &str = "ROCR_VISIBLE_DEVICES";
pub const HIP_MASK: &str = "HIP_VISIBLE_DEVICES";

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum MaskError {
    #[error("{0} starts with {1:?}, which names no GPU here; correct it or unset it")]
    Unknown(&'static str, String),
    #[error(
        "this shell can open GPUs that the daemon can't, so its CUDA_VISIBLE_DEVICES can't be translated; \
         list UUIDs in it, or set GPUYARD_HOME to get a daemon of its own"
    )]
    Untranslatable,
}

impl Viewpoint {
    /// The masks in an environment.
    pub fn with_masks(variable: impl Fn(&str) -> Option<String>) -> Self {
        Self {
            mask: variable(CUDA_MASK),
            rocr_mask: variable(ROCR_MASK),
            hip_mask: variable(HIP_MASK),
            minors: None,
        }
    }

    /// The variables that this vendor's runtime would apply, in order, with their values.
    pub fn masks(&self, vendor: Vendor) -> Vec<(&'static str, &str)> {
        let [cuda, rocr, hip] =
            [(CUDA_MASK, &self.mask), (ROCR_MASK, &self.rocr_mask), (HIP_MASK, &self.hip_mask)]
                .map(|(name, mask)| Some((name, mask.as_deref()?)));
        let applied = match vendor {
            Vendor::Nvidia => [cuda, None],
            // Slurm gives every vendor's variable the same list, and means it once.
            Vendor::Amd => [rocr, hip.or(cuda.filter(|_| self.mask != self.rocr_mask))],
        };
        applied.into_iter().flatten().collect()
    }

    fn can_open(&self, device: &Device, vendor: Vendor) -> bool {
        let minors = self.minors.as_ref().filter(|_| vendor == Vendor::Nvidia);
        let listed = minors.zip(device.minor).is_none_or(|(minors, minor)| minors.contains(&minor));
        listed && device.health != Health::Forbidden && !device.is_unlisted
    }

    fn sees_unknown_gpus(&self, inventory: &Inventory) -> bool {
        let known = |minor: &u32| inventory.devices.iter().any(|device| device.minor == Some(*minor));
        inventory.vendor == Vendor::Nvidia && !self.minors.iter().flatten().all(known)
    }

    /// The GPUs that it can open, as ROCm numbers them, or CUDA under `CUDA_DEVICE_ORDER=PCI_BUS_ID`.
    pub fn numbering<'a>(&self, inventory: &'a Inventory) -> Vec<&'a Device> {
        let mut gpus: Vec<_> = inventory
            .devices
            .iter()
            .filter(|device| !device.is_mig_instance() && self.can_open(device, inventory.vendor))
            .collect();
        if inventory.vendor == Vendor::Nvidia && gpus.iter().all(|gpu| gpu.bus_id.is_some()) {
            gpus.sort_by_key(|gpu| gpu.bus_id.as_deref().map(str::to_ascii_uppercase));
        }
        gpus
    }

    /// What its mask names, in order.
    fn named<'a>(&self, inventory: &'a Inventory) -> Result<Vec<&'a Device>, MaskError> {
        let mut gpus = self.numbering(inventory);
        for (variable, mask) in self.masks(inventory.vendor) {
            gpus = match mask.trim() {
                // Slurm writes the last when it grants no GPU.
                "" | "-1" | "none" | "void" | "NoDevFiles" => return Ok(Vec::new()),
                mask => self.named_by(variable, mask, &gpus, inventory)?,
            };
        }
        Ok(gpus)
    }

    /// The devices that a CUDA program would count from 0. For a GPU in MIG mode that is its first instance.
    pub fn cuda_devices<'a>(&self, inventory: &'a Inventory) -> Vec<&'a Device> {
        let mut seen = BTreeSet::new();
        let usable = |named: &'a Device| match named.kind {
            DeviceKind::MigParent => inventory
                .devices
                .iter()
                .find(|device| device.is_mig_instance() && device.index == named.index),
            _ => Some(named),
        };
        self.named(inventory)
            .unwrap_or_default()
            .into_iter()
            .filter(|device| seen.insert(device.label()))
            .filter_map(usable)
            .collect()
    }

    /// The devices that its jobs may have; `None` when nothing limits them.
    pub fn allowed(&self, inventory: &Inventory) -> Result<Option<BTreeSet<DeviceKey>>, MaskError> {
        if self.masks(inventory.vendor).is_empty() && self.minors.is_none() {
            return Ok(None);
        }
        let named = self.named(inventory)?;
        let covers = |named: &&Device, device: &Device| {
            named.key() == device.key()
                || (named.kind == DeviceKind::MigParent && named.index == device.index)
        };
        let allowed =
            inventory.devices.iter().filter(|device| named.iter().any(|named| covers(named, device)));
        Ok(Some(allowed.map(Device::key).collect()))
    }

    fn named_by<'a>(
        &self,
        variable: &'static str,
        mask: &str,
        gpus: &[&'a Device],
        inventory: &'a Inventory,
    ) -> Result<Vec<&'a Device>, MaskError> {
        let mut named = Vec::new();
        for entry in mask.split(',').map(str::trim) {
            let device = match entry.parse::<usize>() {
                Ok(_) if self.sees_unknown_gpus(inventory) => return Err(MaskError::Untranslatable),
                Ok(number) => gpus.get(number).copied(),
                Err(_) => by_uuid_prefix(entry, inventory)
                    .filter(|device| gpus.iter().any(|gpu| gpu.index == device.index)),
            };
            match device {
                Some(device) => named.push(device),
                None if named.is_empty() => return Err(MaskError::Unknown(variable, entry.to_owned())),
                // As in CUDA, the list ends at its first invalid entry.
                None => break,
            }
        }
        Ok(named)
    }

    /// Whether it is certain which number CUDA gives this device.
    pub(crate) fn can_number(&self, inventory: &Inventory, device: &Device) -> bool {
        let gpus = self.numbering(inventory);
        let number = gpus.iter().position(|gpu| gpu.index == device.index && gpu.uuid == device.uuid);
        number.is_some_and(|number| !gpus[..number].iter().any(|gpu| gpu.stale))
            && !self.sees_unknown_gpus(inventory)
            && !gpus.iter().any(|gpu| gpu.kind == DeviceKind::MigParent)
    }

    /// The `CUDA_VISIBLE_DEVICES` or `ROCR_VISIBLE_DEVICES` that shows exactly `granted` to a process with this viewpoint.
    ///
    /// Integers suit every framework, so UUIDs are used only on request or where CUDA's count is in doubt.
    pub fn visible_devices(&self, inventory: &Inventory, granted: &[&Device], prefer_uuids: bool) -> String {
        let gpus = self.numbering(inventory);
        let number = |device: &Device| {
            gpus.iter().position(|gpu| gpu.index == device.index && gpu.uuid == device.uuid)
        };
        // A UUID that two GPUs report would lead to the first.
        let has_twin = granted.iter().any(|device| device.shared_uuid.is_some());
        let integers =
            (!prefer_uuids || has_twin) && granted.iter().all(|device| self.can_number(inventory, device));
        let entry = |device: &&Device| match &device.uuid {
            Some(uuid) if !integers => uuid.clone(),
            _ => number(device).unwrap_or(device.index as usize).to_string(),
        };
        granted.iter().map(entry).collect::<Vec<_>>().join(",")
    }
}

pub(crate) fn by_uuid_prefix<'a>(prefix: &str, inventory: &'a Inventory) -> Option<&'a Device> {
    let starts =
        |uuid: &str| uuid.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix));
    let mut matches = inventory.devices.iter().filter(|device| device.uuid.as_deref().is_some_and(starts));
    matches.next().filter(|_| prefix.len() > "GPU-".len() && matches.next().is_none())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(count: u32) -> Inventory {
        let gpu = |index| Device {
            index,
            uuid: Some(format!("GPU-a{index}ff")),
            bus_id: Some(format!("00000000:{index:02X}:00.0")),
            minor: Some(index),
            ..Device::default()
        };
        Inventory { devices: (0..count).map(gpu).collect(), ..Inventory::default() }
    }

    fn masked(mask: &str) -> Viewpoint {
        Viewpoint { mask: Some(mask.to_owned()), ..Viewpoint::default() }
    }

    fn allowed(viewpoint: &Viewpoint, node: &Inventory) -> Vec<u32> {
        viewpoint.allowed(node).unwrap().unwrap().iter().map(|key| node.device(key).unwrap().index).collect()
    }

    fn visible(viewpoint: &Viewpoint, node: &Inventory, index: usize) -> String {
        viewpoint.visible_devices(node, &[&node.devices[index]], false)
    }

    #[test]
    fn masks_read_as_cuda_reads_them() {
        let node = node(4);
        assert_eq!(allowed(&masked("3, 1"), &node), [1, 3]);
        assert_eq!(allowed(&masked("GPU-A2,0"), &node), [0, 2]);
        assert_eq!(allowed(&masked("0,9,1"), &node), [0]);
        assert_eq!(allowed(&masked(""), &node), [0; 0]);
        assert_eq!(masked("GPU-a").allowed(&node), Err(MaskError::Unknown(CUDA_MASK, "GPU-a".into())));
    }

    #[test]
    fn a_confined_client_counts_only_what_it_can_open() {
        let node = node(8);
        let confined =
            Viewpoint { mask: Some("0,1".into()), minors: Some([4, 6].into()), ..Viewpoint::default() };
        assert_eq!(allowed(&confined, &node), [4, 6]);
        assert_eq!(visible(&confined, &node, 6), "1");
        assert_eq!(visible(&Viewpoint::default(), &node, 6), "6");
    }

    #[test]
    fn a_client_that_sees_more_than_the_daemon_is_never_given_a_guess() {
        let wider =
            Viewpoint { mask: Some("0".into()), minors: Some([0, 1, 5].into()), ..Viewpoint::default() };
        assert_eq!(wider.allowed(&node(2)), Err(MaskError::Untranslatable));
        assert_eq!(visible(&wider, &node(2), 1), "GPU-a1ff");
    }

    #[test]
    fn numbers_follow_the_bus_and_skip_forbidden_gpus() {
        let mut node = node(3);
        node.devices[0].bus_id = Some("00000000:ff:00.0".into());
        node.devices[1].health = Health::Forbidden;
        assert_eq!(visible(&Viewpoint::default(), &node, 2), "0");
        assert_eq!(visible(&Viewpoint::default(), &node, 0), "1");
    }

    #[test]
    fn amds_masks_apply_one_after_the_other() {
        let mut node = Inventory { vendor: Vendor::Amd, ..node(4) };
        node.devices[0].bus_id = Some("00000000:ff:00.0".into());
        let with = |variables: &[(&str, &str)]| {
            let value = |name: &str| Some(variables.iter().find(|(known, _)| *known == name)?.1.to_owned());
            allowed(&Viewpoint::with_masks(value), &node)
        };
        assert_eq!(with(&[(ROCR_MASK, "3,0"), (HIP_MASK, "1")]), [0]);
        assert_eq!(with(&[(ROCR_MASK, "2,3"), (CUDA_MASK, "2,3")]), [2, 3]);
        assert_eq!(with(&[(CUDA_MASK, "1")]), [1]);
        assert_eq!(visible(&Viewpoint::default(), &node, 0), "0");
    }

    #[test]
    fn numbers_after_a_lost_gpu_are_in_doubt() {
        let mut node = node(3);
        node.devices[1].health = Health::Lost("off the bus".into());
        node.remember(&Inventory::default());
        assert_eq!(visible(&Viewpoint::default(), &node, 0), "0");
        assert_eq!(visible(&Viewpoint::default(), &node, 2), "GPU-a2ff");
    }
}
