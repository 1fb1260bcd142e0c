//! One node's report and bookings, as the core sees a node.

use std::collections::BTreeSet;

use gpuyard_core::inventory::DeviceKey;
use gpuyard_core::ledger::{self, Account};
use gpuyard_core::request::{Instances, Needs, Portion};
use gpuyard_core::scheduler::{Fleet, Grant, Lack};
use gpuyard_core::units::{Bytes, MilliCpus};

use crate::model::records::{Booking, Gpu, Report, Uid};

/// The use outside all bookings that a pod with a whole GPU puts up with.
pub const TOLERATED: Bytes = Bytes::gib(2);

fn account(gpu: &Gpu, live: &[(&Uid, &Booking)], ended: &[&Uid]) -> Account {
    let (key, device) = (gpu.device.key(), gpu.device.clone());
    let here = live.iter().filter(|(_, booking)| booking.gpus.contains(&key));
    let used = device.memory.filter(|memory| !memory.unified).map(|memory| memory.used()).unwrap_or_default();
    let explained = match &gpu.pods {
        // One that has just ended may still be in the report.
        Some(pods) => here
            .map(|(uid, _)| *uid)
            .chain(ended.iter().copied())
            .filter_map(|uid| pods.get(uid).copied())
            .sum(),
        None => here.map(|(_, booking)| booking.memory.unwrap_or(used)).sum(),
    };
    let outside = used - explained;
    Account {
        key,
        device,
        holders: Vec::new(),
        outside,
        taken: outside > TOLERATED,
        drained: false,
        withheld: gpu.lent_to.is_some(),
    }
}

/// A pod is charged the greater of what it booked and what it uses.
fn grant(gpus: &[&Gpu], uid: &Uid, booking: &Booking) -> Grant {
    let book = |gpu: &Gpu| {
        let used = gpu.pods.as_ref().and_then(|pods| pods.get(uid).copied());
        let all = gpu.device.memory.map(|memory| memory.capacity()).unwrap_or_default();
        let bytes = booking.memory.map_or(all, |booked| booked.max(used.unwrap_or_default()));
        ledger::Booking {
            device: gpu.device.key(),
            bytes,
            whole: booking.memory.is_none(),
            baseline: Bytes::ZERO,
        }
    };
    Grant {
        bookings: gpus
            .iter()
            .copied()
            .filter(|gpu| booking.gpus.contains(&gpu.device.key()))
            .map(book)
            .collect(),
        ..Grant::default()
    }
}

/// The grants are in the order of `live`. `ended` have bookings, and are gone.
pub fn describe(report: &Report, live: &[(&Uid, &Booking)], ended: &[&Uid]) -> (Vec<Account>, Vec<Grant>) {
    // One that is listed twice must not be given out twice.
    let mut seen = BTreeSet::new();
    let gpus: Vec<_> = report.gpus.iter().filter(|gpu| seen.insert(gpu.device.key())).collect();
    (
        gpus.iter().map(|gpu| account(gpu, live, ended)).collect(),
        live.iter().map(|(uid, booking)| grant(&gpus, uid, booking)).collect(),
    )
}

/// The GPU memory that a grant counts for in a quota.
pub fn charge(grant: &Grant) -> Bytes {
    grant.bookings.iter().map(|booking| booking.bytes).sum()
}

/// The most that a pod could count for on a node, whichever of its GPUs it got.
pub fn most_charged(report: &Report, needs: &Needs) -> Bytes {
    let size = |gpu: &Gpu| match needs.portion(&gpu.device, &gpu.device.key())? {
        Portion::Share(bytes) => Some(bytes),
        Portion::Whole => Some(gpu.device.memory?.capacity()),
    };
    Bytes(report.gpus.iter().filter_map(size).max().unwrap_or_default().0.saturating_mul(needs.gpus.into()))
}

/// The same for every node that lacks the same, so that kube-scheduler counts them in one line.
pub fn explain(lack: Lack, needs: &Needs) -> String {
    let wanted = match &needs.instances {
        Instances::Only(profile) => {
            gpuyard_core::text::count(needs.gpus as usize, &format!("{profile} MIG instance"))
        }
        Instances::Allowed | Instances::Never => needs.describe_gpus(),
    };
    match lack {
        Lack::Size => format!("node(s) could never give {wanted}"),
        Lack::Health => format!("node(s) have too few working GPUs for {wanted}"),
        Lack::Room => format!("node(s) have no room for {wanted}"),
    }
}

/// Chooses on one node, keeping to `preferred` if those have room.
pub fn choose(
    (accounts, grants): (Vec<Account>, Vec<Grant>),
    needs: &Needs,
    preferred: &[DeviceKey],
) -> Result<Grant, String> {
    let mut fleet = Fleet::default();
    fleet.set_node(0, (MilliCpus(u64::MAX), Bytes(u64::MAX)), accounts, grants);
    let anywhere = Needs { cpus: MilliCpus::ZERO, ram: Bytes::ZERO, ..needs.clone() };
    let there = Needs { allowed: Some(preferred.iter().cloned().collect()), ..anywhere.clone() };
    let found = fleet.place(&there, |_| true).or_else(|| fleet.place(&anywhere, |_| true));
    found.ok_or_else(|| {
        explain(fleet.lack(0, needs).unwrap_or(Lack::Room), needs)
            .replacen("node(s)", "the node", 1)
            .replacen(" have ", " has ", 1)
    })
}
