//! Who is to blame when a GPU can no longer give its jobs what they booked.
//!
//! Taking memory that nobody has booked harms nobody, and stays harmless whatever others do later. So a shortfall is
//! the doing of those who have grown since the GPU last had enough.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::inventory::{DeviceKey, DeviceLabel};
use crate::job::JobId;
use crate::ledger::{Account, Holder, Owner};
use crate::units::Bytes;

/// What a job may hold on each of its `gpus` beyond its framework's pool.
///
/// A CUDA context and its libraries take about 700M that the program doesn't count, and NCCL as much again.
pub fn context_margin(gpus: usize) -> Bytes {
    Bytes::gib(if gpus > 1 { 2 } else { 1 })
}

/// A GPU on which bookings and use add up to more than there is.
#[derive(Debug, Clone, PartialEq)]
pub struct Shortfall {
    pub gpu: DeviceLabel,
    /// The fewest of our jobs that have caused it and whose going would end it. The worst comes first.
    pub offenders: Vec<Holder>,
    /// Those outside our queue that have caused it.
    pub outsiders: Vec<Holder>,
    /// The others that have a booking there.
    pub neighbours: Vec<Holder>,
}

#[derive(Debug, Default)]
pub struct Shortfalls {
    devices: BTreeMap<DeviceKey, History>,
}

#[derive(Debug, Default)]
struct History {
    /// What was held outside our queue at the last reading.
    foreign: Bytes,
    /// What each holder took while there was enough for all.
    harmless: Vec<(Owner, Bytes)>,
}

impl Shortfalls {
    /// An outsider that holds no more than `idle_memory` is not blamed.
    pub fn find<'a>(
        &mut self,
        accounts: impl Iterator<Item = &'a Account> + Clone,
        idle_memory: Bytes,
    ) -> Vec<Shortfall> {
        let mut widths: BTreeMap<JobId, usize> = BTreeMap::new();
        for holder in accounts.clone().flat_map(|account| &account.holders) {
            if let Some(job) = holder.job().filter(|_| holder.booked.is_some()) {
                *widths.entry(job).or_default() += 1;
            }
        }
        let tolerance = |job| context_margin(widths.get(&job).copied().unwrap_or(1));
        let mut earlier = std::mem::take(&mut self.devices);
        let mut found = Vec::new();
        for account in accounts {
            let mut history = earlier.remove(&account.key).unwrap_or_default();
            found.extend(history.examine(account, idle_memory, tolerance));
            self.devices.insert(account.key.clone(), history);
        }
        found
    }
}

impl History {
    fn examine(
        &mut self,
        account: &Account,
        idle_memory: Bytes,
        tolerance: impl Fn(JobId) -> Bytes,
    ) -> Option<Shortfall> {
        let capacity = account.device.memory.filter(|_| !account.device.stale)?.capacity();
        let holders = account.holders.iter();
        let ours: Bytes = holders.clone().filter(|holder| holder.job().is_some()).map(held).sum();
        let booked: Bytes = holders.clone().filter(|holder| holder.booked.is_some()).map(held).sum();
        let foreign = account.outside + booked - ours;
        let missing = ours + foreign - capacity;
        // Where a job and an outsider have grown between the same two readings, the queue's job came first.
        let jobs_did_no_harm = ours + foreign.min(self.foreign) <= capacity;

        let mut harmless = Vec::new();
        for holder in holders.clone() {
            let did_no_harm = missing == Bytes::ZERO || (holder.job().is_some() && jobs_did_no_harm);
            let level = if did_no_harm { held(holder) } else { self.level_of(holder).min(held(holder)) };
            harmless.push((holder.owner.clone(), level));
        }
        *self = Self { foreign, harmless };
        if missing == Bytes::ZERO {
            return None;
        }

        let offenders = self.offenders(account, missing, tolerance);
        let outsiders = self.outsiders(account, idle_memory);
        let is_neighbour = |holder: &&Holder| {
            holder.booked.is_some() && !offenders.contains(holder) && !outsiders.contains(holder)
        };
        let neighbours: Vec<_> = holders.filter(is_neighbour).cloned().collect();
        if neighbours.is_empty() || (offenders.is_empty() && outsiders.is_empty()) {
            return None;
        }
        Some(Shortfall { gpu: account.device.label(), offenders, outsiders, neighbours })
    }

    fn level_of(&self, holder: &Holder) -> Bytes {
        let known = self.harmless.iter().find(|(owner, _)| *owner == holder.owner);
        known.map(|(_, level)| *level).max(holder.booked).unwrap_or_default()
    }

    fn growth(&self, holder: &Holder) -> Bytes {
        held(holder) - self.level_of(holder)
    }

    fn offenders(
        &self,
        account: &Account,
        mut missing: Bytes,
        tolerance: impl Fn(JobId) -> Bytes,
    ) -> Vec<Holder> {
        let has_grown =
            |holder: &&Holder| holder.job().is_some_and(|job| self.growth(holder) > tolerance(job));
        let mut grown: Vec<_> = account.holders.iter().filter(has_grown).collect();
        grown.sort_by_key(|holder| Reverse(self.growth(holder)));
        let mut offenders = Vec::new();
        for holder in grown {
            if missing == Bytes::ZERO {
                break;
            }
            missing = missing - held(holder);
            offenders.push(holder.clone());
        }
        offenders
    }

    fn outsiders(&self, account: &Account, idle_memory: Bytes) -> Vec<Holder> {
        // Where a job's processes can't be recognised, a nameless one may be the job's own.
        let all_measured =
            account.holders.iter().all(|holder| holder.booked.is_none() || holder.used.is_some());
        let is_outsider = |holder: &&Holder| match holder.owner {
            Owner::Job(_) => false,
            Owner::Claim { .. } | Owner::Process { .. } => true,
            Owner::Unknown { .. } => all_measured,
        };
        let outsiders = account.holders.iter().filter(is_outsider);
        let is_to_blame = |holder: &&Holder| {
            let same_user = outsiders.clone().filter(|other| other.outside_user() == holder.outside_user());
            let holds: Bytes = same_user.clone().map(held).sum();
            let growth: Bytes = same_user.map(|other| self.growth(other)).sum();
            holds > idle_memory && growth > context_margin(1) && self.growth(holder) > Bytes::ZERO
        };
        outsiders.clone().filter(is_to_blame).cloned().collect()
    }
}

/// A whole GPU can't be outgrown.
fn held(holder: &Holder) -> Bytes {
    if holder.whole { holder.booked.unwrap_or_default() } else { holder.charge() }
}
