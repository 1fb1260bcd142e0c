//! Which GPU is which, when UUIDs repeat, GPUs drop off the driver's list, or one stops answering.

use super::{Device, DeviceKind, Health, Inventory, Vendor};
use crate::sensors::Sensors;
use crate::text::list;
use crate::visibility::Viewpoint;

impl Device {
    fn is_in_place_of(&self, other: &Self) -> bool {
        match (&self.bus_id, &other.bus_id) {
            (Some(own), Some(theirs)) => own == theirs,
            _ => self.label() == other.label(),
        }
    }

    /// Its index when the driver last listed every GPU.
    pub(crate) fn first_index(&self) -> u32 {
        self.former_index.unwrap_or(self.index)
    }

    /// What is still known of it once it gives no figures.
    fn without_readings(&self, health: Health) -> Self {
        Self {
            health,
            xids: None,
            stale: true,
            memory: None,
            utilization_percent: None,
            processes: None,
            sensors: Sensors::default(),
            ..self.clone()
        }
    }
}

impl Inventory {
    /// A UUID that two devices report names neither, so they go by their numbers, as those without one do.
    pub(super) fn set_aside_shared_uuids(&mut self) {
        let is_shared = |(position, device): (usize, &Device)| {
            // A GPU that hangs repeats its last reading, which after a renumbering is another GPU's.
            let rivals = |other: &Device| other.uuid == device.uuid && (device.stale || !other.stale);
            device.uuid.is_some()
                && self.devices.iter().enumerate().any(|(at, other)| at != position && rivals(other))
        };
        let shared: Vec<bool> = self.devices.iter().enumerate().map(is_shared).collect();
        for (device, is_shared) in self.devices.iter_mut().zip(shared) {
            if is_shared {
                device.shared_uuid = device.uuid.take();
                if device.is_mig_instance() && device.health == Health::Healthy {
                    device.health = Health::Faulty(
                        "another device has the same UUID, so no job can be pointed at it".to_owned(),
                    );
                }
            }
        }
    }

    /// Bookings go by a GPU's key, so that must not change when its twin comes or goes.
    pub(super) fn keep_keys(&mut self, earlier: &Inventory) {
        for position in 0..self.devices.len() {
            let gpu = &self.devices[position];
            let is_it = |old: &&Device| !gpu.is_mig_instance() && !old.stale && old.is_in_place_of(gpu);
            let was_it = |old: &&Device| !gpu.is_mig_instance() && old.is_in_place_of(gpu);
            let Some(old) = earlier.devices.iter().find(is_it).or(earlier.devices.iter().find(was_it)) else {
                continue;
            };
            let is_free = || !self.devices.iter().any(|other| other.uuid == old.uuid);
            if gpu.shared_uuid.is_some() && old.uuid.is_some() && is_free() {
                self.devices[position].uuid.clone_from(&old.uuid);
            } else if gpu.shared_uuid.is_none() && old.uuid.is_none() && gpu.uuid == old.shared_uuid {
                let gpu = &mut self.devices[position];
                gpu.shared_uuid = gpu.uuid.take();
            }
        }
    }

    /// A GPU that is lost or silent keeps its jobs and its name.
    pub(super) fn keep_lost_gpus(&mut self, earlier: &Inventory) {
        for old in earlier.devices.iter().filter(|old| old.uuid.is_some()) {
            if self.devices.iter().any(|new| new.uuid == old.uuid) {
                continue;
            }
            let nameless = |new: &&mut Device| match old.is_unlisted {
                true => new.uuid.is_none() && !new.is_mig_instance() && new.index == old.first_index(),
                false => new.uuid.is_none() && new.label() == old.label(),
            };
            if let Some(new) = self.devices.iter_mut().find(nameless) {
                let known = old.without_readings(new.health.clone());
                *new = Device { index: new.index, xids: new.xids.take(), is_unlisted: false, ..known };
            } else if !old.is_mig_instance() {
                // Instances come and go as an administrator repartitions; whole GPUs don't. The driver has given
                // this one's index to the next GPU, so it goes to the end.
                let last = self.devices.iter().map(|device| device.index + 1).max().unwrap_or(0);
                let known = old.without_readings(Health::Lost("the driver no longer lists it".to_owned()));
                let index = last.max(old.index);
                self.devices.push(Device { index, is_unlisted: true, links: Vec::new(), ..known });
            }
        }
        self.devices.sort_by_key(Device::label);
        self.note_former_indexes(earlier);
    }

    fn note_former_indexes(&mut self, earlier: &Inventory) {
        let has_gap = self.devices.iter().any(|device| device.is_unlisted);
        for family in self.devices.chunk_by_mut(|one, other| one.index == other.index) {
            let Some(gpu) = family.first() else { continue };
            let old =
                earlier.devices.iter().find(|old| has_gap && old.uuid.is_some() && old.uuid == gpu.uuid);
            let former = old.map(Device::first_index).filter(|former| *former != gpu.index);
            for device in family {
                device.former_index = former;
            }
        }
    }

    /// A twin can be given to a job only by its number.
    pub(super) fn close_nameless_twins(&mut self) {
        let is_in_doubt = |gpu: &Device| {
            self.vendor == Vendor::Nvidia
                && gpu.kind == DeviceKind::Gpu
                && gpu.uuid.is_none()
                && gpu.shared_uuid.is_some()
                && !Viewpoint::default().can_number(self, gpu)
        };
        let doubts: Vec<bool> = self.devices.iter().map(is_in_doubt).collect();
        for (device, is_in_doubt) in self.devices.iter_mut().zip(doubts) {
            device.is_nameless = is_in_doubt;
        }
    }

    /// What to tell somebody who names GPUs by number, while those aren't what they were.
    pub fn renumbering(&self) -> Option<String> {
        let gpus = self.devices.iter().filter(|device| !device.is_mig_instance());
        let change = |gpu: &Device| Some(format!("{} is now {}", gpu.former_index?, gpu.index));
        let changes: Vec<_> = gpus.clone().filter(|gpu| !gpu.is_unlisted).filter_map(change).collect();
        if changes.is_empty() {
            return None;
        }
        Some(format!(
            "the driver no longer lists what was GPU {}, so the others are renumbered: {}; --pin, --exclude and \
             CUDA_VISIBLE_DEVICES go by the new numbers, so check them or use UUIDs",
            list(gpus.filter(|gpu| gpu.is_unlisted).map(Device::first_index), 8),
            list(changes, 8)
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::selector::Selector;

    /// Each GPU is its place on the bus and its UUID, without which it is lost.
    fn read(earlier: &Inventory, gpus: &[(u32, &str)]) -> Inventory {
        let gpu = |(index, (bus, uuid)): (u32, &(u32, &str))| match *uuid {
            "" => Device { index, health: Health::Lost("off the bus".into()), ..Device::default() },
            uuid => {
                Device { index, uuid: Some(uuid.into()), bus_id: Some(bus.to_string()), ..Device::default() }
            }
        };
        let mut now = Inventory { devices: (0..).zip(gpus).map(gpu).collect(), ..Inventory::default() };
        now.vet();
        now.remember(earlier);
        now
    }

    fn keys(inventory: &Inventory) -> Vec<String> {
        inventory.devices.iter().map(|device| device.key().0).collect()
    }

    #[test]
    fn twins_have_a_key_each_whichever_of_them_answers() {
        let both = read(&Inventory::default(), &[(1, "a"), (2, "a"), (3, "c")]);
        assert_eq!(keys(&both), ["index-0", "index-1", "c"]);
        assert!(both.devices.iter().all(|gpu| gpu.problem().is_none()));
        let first = read(&both, &[(1, "a"), (2, ""), (3, "c")]);
        assert_eq!((keys(&first), first.devices[0].problem()), (keys(&both), None));

        let second = read(&both, &[(1, ""), (2, "a"), (3, "c")]);
        assert_eq!(keys(&second), keys(&both));
        assert!(second.devices[1].problem().unwrap().contains("same UUID"), "its number is in doubt too");
    }

    #[test]
    fn a_gpu_keeps_its_key_when_a_twin_turns_up() {
        let apart = read(&Inventory::default(), &[(1, "a"), (2, "b")]);
        let alike = read(&apart, &[(1, "a"), (2, "a")]);
        assert_eq!(keys(&read(&alike, &[(1, "a"), (2, "a")])), ["a", "b"]);
        let alone = read(&Inventory::default(), &[(1, "a"), (2, "")]);
        assert_eq!(keys(&read(&alone, &[(1, "a"), (2, "a")])), ["a", "index-1"]);
    }

    #[test]
    fn after_a_gpu_drops_off_the_list_a_number_means_one_gpu_everywhere() {
        let all = [(1, "a"), (2, "b"), (3, "c")];
        let whole = read(&Inventory::default(), &all);
        let short = read(&read(&whole, &all[1..]), &all[1..]);
        assert_eq!(keys(&short), ["b", "c", "a"]);
        for (number, uuid) in [(0, "b"), (1, "c")] {
            let masked = Viewpoint { mask: Some(number.to_string()), ..Viewpoint::default() };
            assert_eq!(masked.cuda_devices(&short), Selector::Index(number).devices(&short));
            assert_eq!(masked.cuda_devices(&short)[0].key().0, uuid);
        }
        assert!(short.renumbering().unwrap().contains("GPU 0, so the others are renumbered: 1 is now 0"));

        let back = read(&short, &[(1, ""), all[1], all[2]]);
        assert_eq!((keys(&back), back.renumbering()), (keys(&whole), None));
        assert_eq!(read(&whole, &all[..2]).renumbering(), None, "the last GPU's going changes no number");
    }
}
