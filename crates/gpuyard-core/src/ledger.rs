//! Who holds each device's memory: bookings set against one reading.
//!
//! A job is charged the greater of what it booked and what it uses, and memory that belongs to no booking is
//! charged as outside use. Where a job's processes can't be recognised, only totals are known, and the outside
//! use lies somewhere between `used - booked` and `used`. The ledger then keeps the figure that it last knew,
//! moved only as far as those bounds demand.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::inventory::{Device, DeviceKey, GpuProcess, Inventory};
use crate::job::JobId;
use crate::units::{Bytes, Millis};

/// A job's hold on one device.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Booking {
    pub device: DeviceKey,
    pub bytes: Bytes,
    pub whole: bool,
    /// The device's outside use when this was booked, for a daemon that can only compare totals.
    pub baseline: Bytes,
}

/// A job with bookings: ours, or one that another gpuyard has claimed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tenant {
    /// Tells this attempt from every other on the host.
    pub token: String,
    pub owner: Owner,
    pub bookings: Vec<Booking>,
    /// Its processes are these and their descendants. `None` when we can't see them.
    pub roots: Option<Vec<u32>>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Owner {
    Job(JobId),
    Claim {
        user: String,
        job: JobId,
        name: Option<String>,
    },
    Process {
        pid: u32,
        name: String,
        user: String,
    },
    /// A process that the driver lists, under a pid that means nothing here.
    Unknown {
        pid: u32,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Holder {
    pub owner: Owner,
    /// `None` for an outside process, and for a job on a device that it was not given.
    pub booked: Option<Bytes>,
    pub whole: bool,
    pub used: Option<Bytes>,
    pub utilization_percent: Option<u32>,
    /// Its position among the tenants that were settled.
    pub tenant: Option<usize>,
}

impl Holder {
    pub fn charge(&self) -> Bytes {
        self.booked.max(self.used).unwrap_or_default()
    }

    /// Which of our jobs it is.
    pub fn job(&self) -> Option<JobId> {
        if let Owner::Job(job) = self.owner { Some(job) } else { None }
    }

    /// Whose it is, if it is outside our queue and that is known.
    pub fn outside_user(&self) -> Option<&str> {
        match &self.owner {
            Owner::Claim { user, .. } | Owner::Process { user, .. } => Some(user),
            Owner::Job(_) | Owner::Unknown { .. } => None,
        }
    }

    pub fn is_own_booking(&self) -> bool {
        self.booked.is_some() && matches!(self.owner, Owner::Job(_))
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = self.booked.max(self.used).filter(|_| !self.whole).map(|charge| charge.to_string());
        let (name, note) = match &self.owner {
            Owner::Job(job) => (format!("job {job}"), None),
            Owner::Claim { user, job, .. } => (format!("{user}'s job {job}"), None),
            Owner::Process { pid, name, user } => (format!("{user}'s {name}"), Some(format!("pid {pid}"))),
            Owner::Unknown { pid } => (format!("pid {pid}"), Some("owner unknown".to_owned())),
        };
        match [note, size].into_iter().flatten().collect::<Vec<_>>().join(", ") {
            details if details.is_empty() => out.write_str(&name),
            details => write!(out, "{name} ({details})"),
        }
    }
}

/// One device, with everything on it accounted for.
#[derive(Debug, Clone, PartialEq)]
pub struct Account {
    pub key: DeviceKey,
    pub device: Device,
    pub holders: Vec<Holder>,
    /// Memory in use that belongs to no booking.
    pub outside: Bytes,
    /// The outside use is too large or too busy to give the device to a job as a whole.
    pub taken: bool,
    /// It is being emptied, and gets no jobs.
    pub drained: bool,
    /// The config keeps it out of the pool. Jobs that are on it stay.
    pub withheld: bool,
}

impl Account {
    /// Why no job may start on it now.
    pub fn problem(&self) -> Option<String> {
        let closed = [(self.drained, "drained"), (self.withheld, "kept out of the pool (gpus.exclude)")];
        self.device
            .problem()
            .or_else(|| closed.iter().find(|(applies, _)| *applies).map(|(_, why)| why.to_string()))
    }

    /// What is neither booked nor used.
    pub fn available(&self) -> Option<Bytes> {
        let booked = self.holders.iter().filter(|holder| holder.booked.is_some());
        let whole = booked.clone().any(|holder| holder.whole);
        let rest = self.device.memory?.capacity() - self.outside - booked.map(Holder::charge).sum();
        Some(if whole || !self.device.takes_jobs() { Bytes::ZERO } else { rest })
    }
}

/// The outside use that a whole-GPU job puts up with: a desktop, or a forgotten notebook.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tolerance {
    pub memory: Bytes,
    pub utilization_percent: u32,
}

/// A small program pauses between bursts; it counts as busy for this long after one.
const BUSY_FOR: Millis = Millis::seconds(5);
/// Utilisation is an average over up to a second, so for a while it still shows a job that has left.
const UTILIZATION_LAG: Millis = Millis::seconds(2);

#[derive(Debug, Default)]
pub struct Ledger {
    devices: BTreeMap<DeviceKey, History>,
}

#[derive(Debug, Default)]
struct History {
    outside: Bytes,
    /// Processes that were there when every booking could be measured, and so belong to none.
    strangers: BTreeMap<u32, Bytes>,
    tenants: BTreeSet<String>,
    booked_at: Option<Millis>,
    busy_at: Option<Millis>,
}

impl Ledger {
    /// Accounts for every device of a reading that was taken at `now`.
    pub fn settle(
        &mut self,
        now: Millis,
        inventory: &Inventory,
        tenants: &[Tenant],
        tolerance: Tolerance,
    ) -> Vec<Account> {
        let mut roots = BTreeMap::new();
        for (position, tenant) in tenants.iter().enumerate() {
            roots.extend(tenant.roots.iter().flatten().map(|pid| (*pid, position)));
        }
        let mut earlier = std::mem::take(&mut self.devices);
        let mut accounts = Vec::new();
        for device in &inventory.devices {
            let key = device.key();
            let mut history = earlier.remove(&key).unwrap_or_default();
            let census = Census::take(device, &key, tenants, &roots, inventory.host_pids);
            let outside = history.estimate_outside(device, &census);
            let busy = history.is_busy(now, device, &census, tolerance);
            // Where the memory is the host's, or unreported, only the listed processes say anything about the GPU.
            let own_memory = device.memory.is_some_and(|memory| !memory.unified);
            let large = if own_memory { outside } else { census.listed_outside } > tolerance.memory;
            self.devices.insert(key.clone(), history);
            accounts.push(Account {
                key,
                device: device.clone(),
                holders: census.holders,
                outside,
                taken: large || busy,
                drained: false,
                withheld: false,
            });
        }
        accounts
    }
}

/// One device's processes, sorted by whose they are.
#[derive(Default)]
struct Census<'a> {
    holders: Vec<Holder>,
    bookings: Vec<(&'a Tenant, &'a Booking)>,
    /// The memory of booked jobs that could be measured.
    measured: Bytes,
    /// The bookings of those that could not.
    unmeasured: Option<Bytes>,
    /// The memory of processes that are known to have no booking here.
    listed_outside: Bytes,
    /// Processes that were matched to no booking here.
    unmatched: BTreeMap<u32, Bytes>,
}

impl<'a> Census<'a> {
    fn take(
        device: &Device,
        key: &DeviceKey,
        tenants: &'a [Tenant],
        roots: &BTreeMap<u32, usize>,
        host_pids: bool,
    ) -> Self {
        let mut census = Self::default();
        let mut by_tenant: BTreeMap<usize, Vec<&GpuProcess>> = BTreeMap::new();
        let mut others = Vec::new();
        for process in device.processes.iter().flatten() {
            match process.local.iter().flat_map(|local| &local.lineage).find_map(|pid| roots.get(pid)) {
                Some(position) => by_tenant.entry(*position).or_default().push(process),
                None => others.push(process),
            }
        }
        for (position, tenant) in tenants.iter().enumerate() {
            let processes = by_tenant.get(&position);
            let booking = tenant.bookings.iter().find(|booking| booking.device == *key);
            let (used, utilization_percent) = match processes {
                Some(processes) => (
                    processes.iter().map(|process| process.memory).sum(),
                    processes
                        .iter()
                        .map(|process| process.utilization_percent)
                        .sum::<Option<u32>>()
                        .map(|sum| sum.min(100)),
                ),
                None if booking.is_none() => continue,
                None => (host_pids && tenant.roots.is_some() && device.processes.is_some())
                    .then_some((Bytes::ZERO, 0))
                    .unzip(),
            };
            match (booking, used) {
                (Some(_), Some(used)) => census.measured += used,
                (Some(booking), None) => *census.unmeasured.get_or_insert_default() += booking.bytes,
                (None, used) => census.listed_outside += used.unwrap_or_default(),
            }
            census.bookings.extend(booking.map(|booking| (tenant, booking)));
            let (booked, whole) =
                (booking.map(|booking| booking.bytes), booking.is_some_and(|booking| booking.whole));
            census.holders.push(Holder {
                owner: tenant.owner.clone(),
                booked,
                whole,
                used,
                utilization_percent,
                tenant: Some(position),
            });
        }
        let all_have_roots = census.bookings.iter().all(|(tenant, _)| tenant.roots.is_some());
        for process in others {
            let (pid, bytes) = (process.pid, process.memory.unwrap_or_default());
            census.unmatched.insert(pid, bytes);
            // In a pid namespace, one that has been found there is still known to be no tenant's.
            let is_stranger = all_have_roots && (host_pids || process.local.is_some());
            if is_stranger || census.unmeasured.is_none() {
                census.listed_outside += bytes;
            }
            let owner = match &process.local {
                Some(local) => Owner::Process { pid, name: local.name.clone(), user: local.user.clone() },
                None => Owner::Unknown { pid },
            };
            census.holders.push(Holder {
                owner,
                booked: None,
                whole: false,
                used: process.memory,
                utilization_percent: process.utilization_percent,
                tenant: None,
            });
        }
        census
    }
}

impl History {
    fn estimate_outside(&mut self, device: &Device, census: &Census) -> Bytes {
        // A reading without figures says nothing, so what was known stands.
        let Some(memory) = device.usable_memory() else { return self.outside };

        let before: Bytes = self.strangers.values().copied().sum();
        self.strangers.retain(|pid, bytes| census.unmatched.get(pid).map(|now| *bytes = *now).is_some());
        self.outside = self.outside + self.strangers.values().copied().sum() - before;
        for (tenant, booking) in &census.bookings {
            if !self.tenants.contains(&tenant.token) {
                self.outside = self.outside.max(booking.baseline);
            }
        }
        self.tenants = census.bookings.iter().map(|(tenant, _)| tenant.token.clone()).collect();

        let most = (memory.used() - census.measured).max(census.listed_outside);
        match census.unmeasured {
            None => {
                self.strangers = census.unmatched.clone();
                self.outside = most;
                most
            }
            Some(booked) => {
                self.outside = self.outside.min(most);
                // An excess over the bookings may be a job that has outgrown its own, so it isn't remembered.
                self.outside.max(most - booked).max(census.listed_outside)
            }
        }
    }

    fn is_busy(&mut self, now: Millis, device: &Device, census: &Census, tolerance: Tolerance) -> bool {
        let within =
            |moment: Option<Millis>, span| moment.is_some_and(|moment| moment <= now && now - moment < span);
        if !census.bookings.is_empty() {
            self.booked_at = Some(now);
            return false;
        }
        // Drawing a desktop keeps a GPU a little busy for ever, so only compute processes count. In a container
        // they may be unlisted.
        let listed = device.processes.as_deref().unwrap_or_default();
        let in_use = device.memory.is_some_and(|memory| !memory.unified && memory.used() > Bytes::mib(64));
        let computes = listed.iter().any(|process| !process.graphics) || (listed.is_empty() && in_use);
        let busy = device.utilization_percent.is_some_and(|percent| percent > tolerance.utilization_percent);
        if busy && !within(self.booked_at, UTILIZATION_LAG) {
            self.busy_at = Some(now);
        }
        computes && (busy || within(self.busy_at, BUSY_FOR))
    }
}
