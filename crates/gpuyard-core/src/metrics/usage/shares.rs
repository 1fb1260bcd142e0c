//! Dividing each GPU's figures among those who hold it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{GpuUse, HoldsAs};
use crate::inventory::possible::MOST_WATTS;
use crate::inventory::{Device, DeviceKey};
use crate::ledger::{Account, Holder, Owner};
use crate::metrics::IDLE_PERCENT;

/// The reading before may have been this old when it was sampled.
const SENSOR_LAG: Duration = Duration::from_secs(5);

/// One holder's part of one device.
#[derive(Debug)]
pub struct Share {
    pub used: GpuUse,
    /// It does more than draw a desktop.
    pub computes: bool,
    pub watts: Option<f32>,
    pub joules: Option<f64>,
    pub apportioned: bool,
}

/// `counted` has each GPU's energy count from `time` ago, and is brought up to date.
pub fn divide(
    accounts: &[Account],
    time: Duration,
    counted: &mut BTreeMap<DeviceKey, f64>,
) -> BTreeMap<HoldsAs, Vec<Share>> {
    let mut all: BTreeMap<HoldsAs, Vec<Share>> = BTreeMap::new();
    let before = std::mem::take(counted);
    // MIG instances follow their GPU, which has the only power sensor.
    for family in accounts.chunk_by(|one, other| one.device.index == other.device.index) {
        let mut shares: Vec<_> = family.iter().flat_map(on_device).collect();
        if let Some(gpu) = family.first().filter(|gpu| !gpu.device.stale) {
            let (now, watts) = (gpu.device.sensors.energy_joules, gpu.device.sensors.power_watts);
            counted.extend(now.map(|joules| (gpu.key.clone(), joules)));
            // A count that falls or leaps has been reset or misread.
            let possible = 0.0..=f64::from(MOST_WATTS) * (time + SENSOR_LAG).as_secs_f64();
            let spent = now.zip(before.get(&gpu.key)).map(|(now, then)| now - then);
            let spent = spent.filter(|joules| possible.contains(joules));
            apportion(&mut shares, watts, spent.or(watts.map(|watts| f64::from(watts) * time.as_secs_f64())));
        }
        for (holder, share) in shares {
            if let Some(key) = HoldsAs::of(holder) {
                all.entry(key).or_default().push(share);
            }
        }
    }
    all
}

/// What each holder uses of the device, as far as that can be told.
pub fn uses_on(account: &Account) -> Vec<(&Holder, GpuUse)> {
    on_device(account).into_iter().map(|(holder, share)| (holder, share.used)).collect()
}

fn only_draws(holder: &Holder, device: &Device) -> bool {
    let is_it = |pid| HoldsAs::of(holder) == Some(HoldsAs::Pid(pid));
    device.processes.iter().flatten().any(|process| process.graphics && is_it(process.pid))
}

fn on_device(account: &Account) -> Vec<(&Holder, Share)> {
    let device = &account.device;
    // Where pids can't be matched, a nameless process may be any job's, unless it was there before them.
    let unmatched_job = account.holders.iter().any(|holder| holder.booked.is_some() && holder.used.is_none());
    let may_be_a_jobs = |holder: &Holder| unmatched_job && matches!(holder.owner, Owner::Unknown { .. });
    let computes = |holder: &Holder| !only_draws(holder, device) && !may_be_a_jobs(holder);
    let is_alone = account.holders.iter().filter(|holder| computes(holder)).count() == 1;
    let is_only_booking = account.holders.iter().filter(|holder| holder.booked.is_some()).count() == 1;
    let share = |holder: &Holder| {
        let rest = device
            .usable_memory()
            .filter(|memory| !memory.unified)
            .map(|memory| memory.used() - account.outside);
        let nobody_else = account.outside.0 == 0 || holder.used.is_some() || holder.whole;
        let whole_figure = device
            .utilization_percent
            .filter(|percent| *percent <= IDLE_PERCENT || (is_alone && nobody_else && computes(holder)));
        let inferred = rest.filter(|_| is_only_booking && holder.booked.is_some() && holder.used.is_none());
        let used = GpuUse {
            index: device.index,
            mig_slot: device.label().mig,
            booked_bytes: holder.booked,
            memory_inferred: inferred.is_some(),
            memory_bytes: holder.used.or(inferred).filter(|_| !device.stale),
            utilization_percent: holder.utilization_percent.or(whole_figure).filter(|_| !device.stale),
        };
        Share { used, computes: computes(holder), watts: None, joules: None, apportioned: false }
    };
    account.holders.iter().map(|holder| (holder, share(holder))).collect()
}

/// By utilisation where that is known of all and some is busy, else by memory, else equally.
fn apportion(shares: &mut [(&Holder, Share)], watts: Option<f32>, joules: Option<f64>) {
    let mut payers: Vec<_> = shares.iter_mut().filter(|(_, share)| share.computes).collect();
    let weights_by = |weight: fn(&Holder, &Share) -> Option<f64>| {
        let weights: Vec<f64> =
            payers.iter().map(|(holder, share)| weight(holder, share)).collect::<Option<_>>()?;
        let sum: f64 = weights.iter().sum();
        (sum > 0.0).then(|| weights.into_iter().map(|weight| weight / sum).collect::<Vec<_>>())
    };
    let parts = weights_by(|_, share| share.used.utilization_percent.map(f64::from))
        .or_else(|| weights_by(|holder, _| Some(holder.charge().0 as f64)))
        .or_else(|| weights_by(|_, _| Some(1.0)))
        .unwrap_or_default();
    let is_shared = payers.len() > 1;
    for ((_, share), part) in payers.iter_mut().map(|payer| &mut **payer).zip(parts) {
        share.watts = watts.map(|watts| watts * part as f32);
        share.joules = joules.map(|joules| joules * part);
        share.apportioned = is_shared || share.used.mig_slot.is_some();
    }
}
