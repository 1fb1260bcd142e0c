//! One device: who occupies it, and what that leaves.

use super::queue::Rank;
use crate::inventory::ComputeMode;
use crate::ledger::{Account, Booking, Holder, Owner};
use crate::metrics::pressure;
use crate::placement::Slot;
use crate::placement::spread::Load;
use crate::request::{MOST_BUSY_PERCENT, Needs, Portion};
use crate::units::{Bytes, Millis};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Running {
        until: Option<Millis>,
    },
    /// Kept for a waiting job, which can start at `from` if that is known.
    Kept {
        from: Option<Millis>,
    },
}

#[derive(Debug, Clone, Copy)]
pub struct Occupant<Share> {
    pub rank: Rank,
    pub presence: Presence,
    pub share: Share,
}

#[derive(Debug, Clone, Copy)]
pub struct DeviceShare {
    pub bytes: Bytes,
    pub whole: bool,
    /// How many devices its job has.
    pub width: u32,
    pub busy_percent: u32,
}

/// Which occupants a question takes into account.
pub trait Counts: Fn(Rank, Presence) -> bool + Copy {}
impl<F: Fn(Rank, Presence) -> bool + Copy> Counts for F {}

pub fn everyone(_: Rank, _: Presence) -> bool {
    true
}

pub fn is_running(_: Rank, presence: Presence) -> bool {
    matches!(presence, Presence::Running { .. })
}

pub fn is_kept(_: Rank, presence: Presence) -> bool {
    matches!(presence, Presence::Kept { .. })
}

/// The occupants in the way of a job that starts now: all, but for room that is kept only from after it must end.
pub fn in_the_way(needs: &Needs, now: Millis) -> impl Counts + use<> {
    let end = needs.duration.map(|duration| now + duration);
    move |_, presence| !matches!((presence, end), (Presence::Kept { from: Some(from) }, Some(end)) if end <= from)
}

#[derive(Debug, Clone)]
pub struct DeviceState {
    pub account: Account,
    pub others: Others,
    pub occupants: Vec<Occupant<DeviceShare>>,
    /// As the placer numbers it.
    pub model: u16,
    pub drawback: u32,
    /// From 0 to 1, where 1 is the fastest device's.
    pub performance: f32,
}

/// What a device's account means for placement, apart from our own bookings.
#[derive(Debug, Clone, PartialEq)]
pub struct Others {
    pub closed: bool,
    /// What outside use and other daemons' claims leave.
    pub room: Bytes,
    pub bar_whole: bool,
    pub bar_shares: bool,
    pub one_process: bool,
    /// Our jobs that use more than they booked.
    pub overruns: Vec<(Owner, Bytes)>,
}

/// The bookings of other daemons.
fn claims(account: &Account) -> impl Iterator<Item = &Holder> + Clone {
    account.holders.iter().filter(|holder| holder.booked.is_some() && !holder.is_own_booking())
}

impl Others {
    pub fn of(account: &Account) -> Self {
        let device = &account.device;
        let claims = claims(account);
        let one_process = device.compute_mode == Some(ComputeMode::Exclusive);
        let computing = device.processes.iter().flatten().any(|process| !process.graphics);
        // With a booking there, the process is that job's, even where pids can't show it.
        let locked = one_process && computing && account.holders.iter().all(|holder| holder.booked.is_none());
        let capacity = device.memory.map(|memory| memory.capacity()).unwrap_or_default();
        let overrun = |holder: &&Holder| holder.is_own_booking() && holder.used > holder.booked;
        Self {
            closed: account.problem().is_some(),
            room: capacity - account.outside - claims.clone().map(Holder::charge).sum(),
            bar_whole: account.taken || locked || claims.clone().next().is_some(),
            bar_shares: locked || claims.clone().any(|claim| claim.whole || one_process),
            one_process,
            overruns: account.holders.iter().filter(overrun).map(|h| (h.owner.clone(), h.charge())).collect(),
        }
    }
}

/// Above this pressure, a GPU's jobs have so little to grow into that a share goes elsewhere if it can.
const PRESSED: f32 = 0.25;

/// Whole jobs take a full GPU before a MIG instance, a large instance before a small one, and an empty GPU before
/// one with a desktop on it.
pub fn drawback(account: &Account) -> u32 {
    let gib = account.device.memory.map_or(0, |memory| memory.total.0 >> 30).min(1022) as u32;
    let instance = if account.device.is_mig_instance() { 1023 - gib } else { 0 };
    let has_guests = account.holders.iter().any(|holder| holder.booked.is_none());
    // Empty GPUs differ by a few megabytes, which should not decide.
    instance << 12 | u32::from(has_guests) << 11 | (account.outside.0 >> 26).min(2047) as u32
}

impl DeviceState {
    pub fn portion(&self, needs: &Needs) -> Option<Portion> {
        needs.portion(&self.account.device, &self.account.key)
    }

    pub fn counted(&self, counts: impl Counts) -> impl Iterator<Item = &Occupant<DeviceShare>> {
        self.occupants.iter().filter(move |occupant| counts(occupant.rank, occupant.presence))
    }

    pub fn room(&self, counts: impl Counts) -> Bytes {
        let charge = |occupant: &Occupant<DeviceShare>| {
            if occupant.share.whole { self.others.room } else { occupant.share.bytes }
        };
        self.others.room - self.counted(counts).map(charge).sum()
    }

    pub fn fits(&self, portion: Portion, counts: impl Counts) -> bool {
        !self.others.closed
            && match portion {
                Portion::Whole => !self.others.bar_whole && self.counted(counts).next().is_none(),
                Portion::Share(bytes) => !self.others.bar_shares && bytes <= self.room(counts),
            }
    }

    pub fn has_time_for(&self, needs: &Needs, counts: impl Counts) -> bool {
        let others = || self.counted(counts).map(|other| other.share.busy_percent).sum::<u32>();
        needs.busy_percent == 0 || others() + needs.busy_percent <= MOST_BUSY_PERCENT
    }

    /// How much would have to be moved for `portion` to fit. A job counts once for each of its GPUs, since a wide one is
    /// hard to place.
    pub fn crowding(&self, portion: Portion) -> u64 {
        if self.fits(portion, everyone) {
            return 0;
        }
        self.occupants.iter().map(|occupant| u64::from(occupant.share.width)).sum()
    }

    /// The device as a policy sees it.
    pub fn slot(&self, counts: impl Counts) -> Slot {
        let (account, open) = (&self.account, !self.others.closed && self.account.device.takes_jobs());
        let (own, room) = (self.counted(counts).count(), self.room(counts));
        let capacity = account.device.memory.map(|memory| memory.capacity()).unwrap_or_default();
        let whole = open && own == 0 && !self.others.bar_whole;
        let shared = open && !self.others.bar_shares && !self.counted(counts).any(|other| other.share.whole);

        let jobs = (own + claims(account).count() + usize::from(account.taken)) as u32;
        let memory = if shared || whole { 1.0 - room.0 as f32 / capacity.0.max(1) as f32 } else { 1.0 };
        // A job that has just started shows in no reading yet, so its share of the memory stands in.
        let measured = account.device.utilization_percent.unwrap_or(0) as f32 / 100.0;
        let compute = if jobs == 0 { 0.0 } else { measured.max(memory) };
        Slot {
            model: self.model,
            whole,
            free: shared.then_some(room),
            drawback: self.drawback,
            pressed: account
                .device
                .usable_memory()
                .is_some_and(|memory| pressure(memory.used(), memory.capacity()) > PRESSED),
            load: Load {
                jobs,
                compute,
                memory: if whole { 0.0 } else { memory },
                performance: self.performance,
            },
        }
    }

    pub fn book(&self, portion: Portion) -> Booking {
        let bytes = match portion {
            Portion::Whole => self.account.device.memory.map(|memory| memory.capacity()).unwrap_or_default(),
            Portion::Share(bytes) => bytes,
        };
        let whole = portion == Portion::Whole || self.others.one_process;
        Booking { device: self.account.key.clone(), bytes, whole, baseline: self.account.outside }
    }
}
