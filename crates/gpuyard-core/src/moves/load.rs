//! How much of a GPU each job wants, which on a full GPU is more than it gets.

use std::collections::BTreeMap;

use crate::inventory::DeviceKey;
use crate::job::JobId;
use crate::ledger::{Account, Owner};
use crate::scheduler::Grant;
use crate::units::Millis;

const FULL: f64 = 0.95;
/// A job with less than this is idle, and contends with nobody.
const IDLE: f64 = 0.02;
/// Jobs that fill a GPU between them may want more than they once took alone, and only a move would show it.
const LEAST_CONTENTION: f64 = 1.25;
/// A job that gets this much more than it took alone has changed.
const CHANGED: f64 = 0.1;

/// One of our jobs, or all else on the GPU.
pub type User = Option<JobId>;

/// A mean over the last `span` or so.
#[derive(Debug, Clone, Copy, Default)]
struct Mean {
    value: f64,
    covers: Millis,
}

impl Mean {
    fn add(&mut self, value: f64, elapsed: Millis, span: Millis) {
        self.covers = self.covers.min(span) + elapsed;
        self.value += (value - self.value) * elapsed.0 as f64 / self.covers.0.max(1) as f64;
    }
}

#[derive(Debug, Clone, Copy)]
pub struct GpuDemand {
    /// What it has got since the GPU's jobs last changed.
    share: Mean,
    /// What it takes when the GPU has time to spare.
    alone: Option<Mean>,
    pub demand: f64,
}

/// A job that has not been measured may want it all.
const UNKNOWN: GpuDemand =
    GpuDemand { share: Mean { value: 0.0, covers: Millis::ZERO }, alone: None, demand: 1.0 };

#[derive(Debug, Clone, Default)]
pub struct Load {
    pub users: BTreeMap<User, GpuDemand>,
    /// It has been full in every reading since.
    pub full_since: Option<Millis>,
    /// Until then a job that has come is not yet at its usual work, so readings don't add up.
    pub unsettled_until: Millis,
    /// Until then they show a move, and say nothing.
    frozen_until: Millis,
}

/// The seconds that work waits, for each second of it, on a GPU of which `demand` is asked.
pub fn delay(demand: f64) -> f64 {
    demand * (demand - 1.0).max(0.0)
}

/// Takes a job's demand from the GPUs that it leaves to those that it comes to.
pub fn shift(loads: &mut BTreeMap<DeviceKey, Load>, job: JobId, source: &Grant, target: &Grant) {
    let left = source.devices().filter(|device| !target.has(device));
    for (from, to) in left.zip(target.devices().filter(|device| !source.has(device))) {
        if let Some(demand) = loads.get_mut(from).and_then(|load| load.users.remove(&Some(job))) {
            loads.entry(to.clone()).or_default().users.insert(Some(job), demand);
        }
    }
}

/// What each user gets. Where the driver doesn't say, they get the same.
fn shares(account: &Account, busy: f64) -> BTreeMap<User, f64> {
    let mut shares: BTreeMap<User, Option<f64>> = BTreeMap::new();
    for holder in &account.holders {
        let user =
            if let (Owner::Job(job), Some(_)) = (&holder.owner, holder.booked) { Some(*job) } else { None };
        let sum = shares.entry(user).or_insert(Some(0.0));
        *sum = sum.zip(holder.utilization_percent).map(|(sum, percent)| sum + f64::from(percent) / 100.0);
    }
    let unknown = shares.values().filter(|share| share.is_none()).count();
    let rest = (busy - shares.values().flatten().sum::<f64>()).max(0.0);
    shares.into_iter().map(|(user, share)| (user, share.unwrap_or(rest / unknown as f64))).collect()
}

impl Load {
    pub fn demand(&self) -> f64 {
        self.users.values().map(|user| user.demand).sum()
    }

    /// What its demands are multiplied by, for a move to a GPU that would have time to spare even so.
    pub fn suspicion(&self) -> f64 {
        if self.full_since.is_some() && self.demand() >= FULL {
            (LEAST_CONTENTION / self.demand()).max(1.0)
        } else {
            1.0
        }
    }

    /// How many contend for it.
    pub fn crowd(&self) -> usize {
        self.users.values().filter(|user| user.demand > IDLE).count()
    }

    /// For a move to or from it.
    pub fn freeze(&mut self, until: Millis) {
        self.unsettled_until = until;
        self.frozen_until = until;
        for user in self.users.values_mut() {
            user.share.covers = Millis::ZERO;
        }
    }

    /// `span` is how far back its means reach, and `settling` how long a newcomer needs.
    pub fn observe(
        &mut self,
        account: &Account,
        now: Millis,
        elapsed: Millis,
        span: Millis,
        settling: Millis,
    ) {
        let busy = account.device.utilization_percent.map(|percent| f64::from(percent) / 100.0);
        let shares = shares(account, busy.unwrap_or(0.0));
        if !shares.keys().flatten().eq(self.users.keys().flatten()) {
            self.unsettled_until = now + settling;
        }
        self.users.retain(|user, _| shares.contains_key(user));
        for user in shares.keys() {
            self.users.entry(*user).or_insert(UNKNOWN);
        }
        let Some(busy) = busy.filter(|_| !account.device.stale) else {
            self.full_since = None;
            return;
        };
        let is_contended = busy >= FULL && shares.values().filter(|share| **share > IDLE).count() > 1;
        if now < self.frozen_until {
            return;
        }
        self.full_since = is_contended.then(|| self.full_since.unwrap_or(now));
        let span = if now < self.unsettled_until { Millis::ZERO } else { span };
        for (user, share) in self.users.values_mut().zip(shares.into_values()) {
            user.share.add(share, elapsed, span);
            if !is_contended {
                user.alone.get_or_insert_default().add(share, elapsed, span);
            }
            user.alone.take_if(|alone| is_contended && user.share.value > alone.value + CHANGED);
        }
        self.estimate();
    }

    fn estimate(&mut self) {
        let known = self.users.values().filter_map(|user| Some((user.alone?.value, user.share.value)));
        let (took, gets) = known.fold((0.0, 0.0), |sums, (alone, share)| (sums.0 + alone, sums.1 + share));
        let most = self.users.values().map(|user| user.share.value).fold(IDLE, f64::max);
        // All are slowed alike. With none to compare, the busiest is taken to want the whole GPU.
        let slowdown = if gets > CHANGED { (took / gets).max(1.0) } else { 1.0 / most };
        for user in self.users.values_mut() {
            user.demand = user
                .alone
                .map_or(user.share.value * slowdown, |alone| alone.value.max(user.share.value))
                .min(1.0);
        }
    }
}
