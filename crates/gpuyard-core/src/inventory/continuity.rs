//! What is carried from one reading to the next: GPUs' identities, and Xids.

use std::collections::BTreeMap;

use super::{Device, DeviceKey, Health, Inventory};
use crate::sensors::{Xid, count_xids};
use crate::xids::{self, Class, OFF_THE_BUS};

/// Each GPU's Xids, with its energy count, which shows a later reset by falling.
pub type XidTallies = BTreeMap<DeviceKey, (Vec<Xid>, Option<f64>)>;

impl Device {
    /// Whether it has been cured of `xid` since `earlier`. A GPU whose firmware is failing comes and goes, so its return
    /// proves only that it is on the bus.
    fn has_recovered_since(&self, earlier: &Self, xid: &Xid) -> bool {
        let (now, then) = (&self.sensors, &earlier.sensors);
        let is_back =
            matches!(earlier.health, Health::Lost(_)) && self.health == Health::Healthy && !self.stale;
        let counts_anew = now.energy_joules.zip(then.energy_joules).is_some_and(|(now, then)| now < then);
        (is_back && xid.code == OFF_THE_BUS)
            || counts_anew
            || (then.needs_recovery, now.needs_recovery) == (Some(true), Some(false))
    }
}

impl Inventory {
    /// Carries over from `earlier` what one reading can't know. Every reading must go through this, once.
    pub fn remember(&mut self, earlier: &Inventory) {
        self.keep_keys(earlier);
        self.keep_lost_gpus(earlier);
        self.remember_xids(earlier);
        for device in &mut self.devices {
            device.stale |= matches!(device.health, Health::Lost(_));
        }
        self.close_nameless_twins();
    }

    pub fn xid_tallies(&self) -> XidTallies {
        let tally = |gpu: &Device| {
            Some((gpu.key(), (gpu.xids.clone().filter(|xids| !xids.is_empty())?, gpu.sensors.energy_joules)))
        };
        self.devices.iter().filter_map(tally).collect()
    }

    /// Takes over the tallies of somebody who has watched for longer.
    pub fn adopt_xids(&mut self, tallies: &XidTallies) {
        let mut theirs = self.clone();
        for device in &mut theirs.devices {
            let (xids, joules) = tallies.get(&device.key()).cloned().unzip();
            device.xids = xids;
            device.sensors.energy_joules = joules.flatten();
        }
        self.remember_xids(&theirs);
    }

    /// A reading has only the Xids since the last. They are added up here, and one of the hardware's keeps its GPU faulty.
    fn remember_xids(&mut self, earlier: &Inventory) {
        let mut fault = None;
        for device in &mut self.devices {
            if !device.is_mig_instance() {
                let old = earlier
                    .devices
                    .iter()
                    .find(|old| old.uuid == device.uuid && (old.uuid.is_some() || old.index == device.index));
                let mut tally = old.and_then(|old| old.xids.clone());
                for xid in tally.iter_mut().flatten() {
                    xid.outstanding &= !old.is_some_and(|old| device.has_recovered_since(old, xid));
                }
                if let Some(new) = device.xids.take() {
                    count_xids(tally.get_or_insert_default(), new);
                }
                for xid in tally.iter_mut().flatten() {
                    if xids::class(xid.code) == Class::Mixed && device.sensors.needs_recovery == Some(false) {
                        xid.outstanding = false;
                    }
                }
                fault = tally.iter().flatten().find(|xid| xid.outstanding).map(Xid::to_string);
                device.xids = tally;
            }
            if let (Health::Healthy, Some(fault)) = (&device.health, &fault) {
                device.health = Health::Faulty(fault.clone());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sensors::Sensors;

    fn gpu(index: u32) -> Device {
        Device { index, uuid: Some(format!("GPU-{index}")), ..Device::default() }
    }

    #[test]
    fn a_lost_gpu_keeps_its_identity() {
        let earlier = Inventory { devices: vec![gpu(0), gpu(1), gpu(2)], ..Inventory::default() };
        let silent = Device { index: 1, health: Health::Lost("off the bus".into()), ..Device::default() };
        let mut now = Inventory { devices: vec![gpu(0), silent], ..Inventory::default() };
        now.remember(&earlier);
        let found: Vec<_> = now.devices.iter().map(|d| (d.key().0, d.problem().is_some())).collect();
        assert_eq!(found, [("GPU-0".into(), false), ("GPU-1".into(), true), ("GPU-2".into(), true)]);
    }

    #[test]
    fn the_catalogue_decides_which_xids_are_faults_and_the_driver_decides_for_nvlinks() {
        let faults = |needs_recovery| {
            let is_fault = |code: &u32| {
                let sensors = Sensors { needs_recovery, ..Sensors::default() };
                let xids = Some(vec![crate::sensors::xid(*code, 0)]);
                let mut now =
                    Inventory { devices: vec![Device { xids, sensors, ..gpu(0) }], ..Inventory::default() };
                now.remember(&Inventory::default());
                now.devices[0].problem().is_some()
            };
            (0..1000).filter(is_fault).collect::<Vec<_>>()
        };
        let mut expected =
            vec![46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 150, 151, 155, 156, 158];
        assert_eq!(faults(Some(false)), expected);
        expected.extend([144, 145, 146, 149]);
        expected.sort();
        assert_eq!((faults(Some(true)), faults(None)), (expected.clone(), expected));
    }

    #[test]
    fn a_hardware_xid_lasts_until_a_reset_and_a_programs_is_only_counted() {
        let mut known = Inventory::default();
        let mut read = |codes: &[u32], joules| {
            let xids = Some(codes.iter().map(|code| crate::sensors::xid(*code, 0)).collect());
            let sensors = Sensors { energy_joules: Some(joules), ..Sensors::default() };
            let mut now =
                Inventory { devices: vec![Device { xids, sensors, ..gpu(0) }], ..Inventory::default() };
            now.remember(&known);
            known = now;
            let counts: Vec<_> =
                known.devices[0].xids.iter().flatten().map(|xid| (xid.code, xid.count)).collect();
            (known.devices[0].problem().is_some(), counts)
        };
        assert_eq!(read(&[31, 31], 10.0), (false, vec![(31, 2)]));
        assert_eq!(read(&[48, 31], 20.0), (true, vec![(31, 3), (48, 1)]));
        assert_eq!(read(&[], 30.0), (true, vec![(31, 3), (48, 1)]));
        assert_eq!(read(&[], 1.0), (false, vec![(31, 3), (48, 1)]));
    }
}
