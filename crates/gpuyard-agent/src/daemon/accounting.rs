//! Charging users for GPUs, inside the queue and around it, and telling the scheduler how they stand.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use gpuyard_api::metrics::Snapshot;
use gpuyard_api::view::UsageView;
use gpuyard_core::charges::{Charges, Meter, part_of};
use gpuyard_core::inventory::DeviceLabel;
use gpuyard_core::job::JobId;
use gpuyard_core::ledger::Booking;
use gpuyard_core::metrics::IDLE_PERCENT;
use gpuyard_core::scheduler::{FairShare, Grant, Measured, decayed};
use gpuyard_core::text::list;
use gpuyard_core::units::Millis;
use gpuyard_core::usage::Use;

use super::users::User;
use super::{Daemon, IDLE_TICK, TICK, log};
use crate::sys::identity::user_id;

/// Older use counts for less than a millionth.
const HALF_LIVES: u64 = 20;
/// Use outside the queue that comes back within this time is the same entry of the audit trail.
const OUTSIDE_USE_ENDS_AFTER: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Accounting {
    /// GPU-seconds by user, as they counted at `decayed_at`.
    recent: BTreeMap<String, f64>,
    decayed_at: Millis,
    sampled_at: Option<Instant>,
    meter: Meter,
    counted_at: Option<Instant>,
    outside_users: BTreeSet<u32>,
    /// When each user was last seen on each GPU outside the queue.
    outside_seen: BTreeMap<(u32, DeviceLabel), Instant>,
}

/// The time that a reading stands for. One after a gap says nothing of the gap.
fn seconds_since(last: &mut Option<Instant>) -> f64 {
    last.replace(Instant::now()).map_or(0.0, |before| before.elapsed().min(IDLE_TICK + TICK).as_secs_f64())
}

impl Accounting {
    /// A jump is no time that has passed, and must not wipe out anybody's use.
    pub fn follow_clock(&mut self, jump: i64) {
        self.decayed_at = crate::sys::clock::shifted(self.decayed_at, jump);
    }
}

impl Daemon {
    /// How many GPUs a grant counts as.
    pub(super) fn gpus_in(&self, grant: &Grant) -> f64 {
        let part = |booking: &Booking| {
            let gpu = self.sensor.inventory.as_ref()?.device(&booking.device).filter(|_| !booking.whole)?;
            part_of(gpu, booking.bytes)
        };
        grant.bookings.iter().map(|booking| part(booking).unwrap_or(1.0)).sum()
    }

    /// Charges an attempt up to `until`, and has it count as `gpus` from then on. Both go into one commit.
    pub(super) fn charge(&mut self, id: JobId, until: Millis, gpus: Option<f64>) {
        let Some(attempt) = self.jobs.get_mut(&id).and_then(|job| job.attempt.as_mut()) else { return };
        let (held, since) = attempt.charge;
        attempt.charge = (gpus.unwrap_or(held), until.max(since));
        self.journal.changed(id);
        if let Some(job) = self.jobs.get(&id).filter(|_| held > 0.0) {
            let booked = held * (until - since).as_duration().as_secs_f64();
            self.add_use(self.user_of(job), Use { booked, ..Use::default() });
        }
    }

    pub(super) fn charge_running(&mut self) {
        self.watches
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.charge(id, crate::now(), None));
    }

    fn add_use(&mut self, user: String, used: Use) {
        *self.accounting.recent.entry(user.clone()).or_default() += used.booked + used.outside;
        self.journal.add_use(user, used);
    }

    /// Whenever the accounts have been settled: charges what is held beyond bookings, and counts it towards quotas.
    pub(super) fn count_use(&mut self) {
        let mut meter = std::mem::take(&mut self.accounting.meter);
        let user_of = |id| self.jobs.get(&id).map(|job| self.user_of(job));
        let tolerance = self.config.current.gpus.tolerance();
        let charges =
            meter.measure(crate::sys::clock::monotonic(), self.scheduler.accounts(), tolerance, user_of);
        self.accounting.meter = meter;

        let seconds = seconds_since(&mut self.accounting.counted_at);
        for charge in charges.users.iter().filter(|charge| charge.above_bookings + charge.outside > 0.0) {
            let (booked, outside) = (charge.above_bookings * seconds, charge.outside * seconds);
            self.add_use(charge.user.clone(), Use { booked, outside, ..Use::default() });
        }
        if self.home.is_service {
            self.hold_to_quotas(charges);
        }
    }

    fn hold_to_quotas(&mut self, charges: Charges) {
        let thousandths = |gpus: f64| (gpus * 1000.0).round() as u64;
        let mut measured = Measured {
            jobs: charges.jobs.into_iter().map(|(job, gpus)| (job, thousandths(gpus))).collect(),
            strays: charges.strays,
            outside: BTreeMap::new(),
        };
        self.accounting.outside_seen.retain(|_, then| then.elapsed() < OUTSIDE_USE_ENDS_AFTER);
        for charge in charges.users.iter().filter(|charge| !charge.outsiders.is_empty()) {
            let Some(who) = self.users.identify(&charge.user) else { continue };
            let held = measured.outside.entry(who.uid).or_default();
            *held.entry(charge.gpu.index).or_default() += thousandths(charge.outside);
            if self.accounting.outside_seen.insert((who.uid, charge.gpu), Instant::now()).is_none() {
                let detail = format!(
                    "GPU {} is used outside the queue, by {}",
                    charge.gpu,
                    list(&charge.outsiders, 3)
                );
                self.audit(Some(&who), "outside", &detail, None);
            }
        }
        let outside_users = measured.outside.keys().copied().collect();
        self.scheduler.set_measured(measured);
        if outside_users != self.accounting.outside_users {
            self.accounting.outside_users = outside_users;
            self.share_out();
        }
    }

    /// Idle time and energy, which only a sample shows.
    pub(super) fn account_for(&mut self, snapshot: &Snapshot) {
        let seconds = seconds_since(&mut self.accounting.sampled_at);
        for who in snapshot.jobs.iter().chain(&snapshot.processes).filter(|who| !who.gpus.is_empty()) {
            let Some(user) = &who.user else { continue };
            let mut used =
                Use { joules: who.gpu_power_watts.map(|watts| f64::from(watts) * seconds), ..Use::default() };
            for gpu in &who.gpus {
                let mut devices = self.sensor.inventory.iter().flat_map(|inventory| &inventory.devices);
                let device = devices.find(|device| device.label() == gpu.label());
                let bytes = gpu.booked_bytes.max(gpu.memory_bytes);
                let held =
                    device.zip(bytes).and_then(|(device, bytes)| part_of(device, bytes)).unwrap_or(0.0);
                let idle = gpu
                    .utilization_percent
                    .map(|percent| if percent <= IDLE_PERCENT { held * seconds } else { 0.0 });
                used += Use { idle, ..Use::default() };
            }
            self.add_use(user.clone(), used);
        }
    }

    /// At the start, and when the half-life may have changed.
    pub(super) fn recall_usage(&mut self) {
        let (now, half_life) = (crate::now(), self.config.current.service.half_life);
        let mut recent: BTreeMap<String, f64> = BTreeMap::new();
        let recalled =
            self.each_use(now - Millis(half_life.0 * HALF_LIVES), now + Millis(1), |hour, user, used| {
                *recent.entry(user.to_owned()).or_default() +=
                    decayed(used.booked + used.outside, now - hour.middle(), half_life)
            });
        recalled.err().into_iter().for_each(log);
        (self.accounting.recent, self.accounting.decayed_at) = (recent, now);
        self.share_out();
    }

    /// What is on disk, and what is about to be.
    fn each_use(
        &self,
        since: Millis,
        until: Millis,
        mut visit: impl FnMut(gpuyard_core::usage::Hour, &str, Use),
    ) -> crate::Result<()> {
        let hours = gpuyard_core::usage::Hour::of(since)..=gpuyard_core::usage::Hour::of(until - Millis(1));
        let pending = self.journal.books.usage.iter().filter(|((hour, _), _)| hours.contains(hour));
        pending.for_each(|((hour, user), used)| visit(*hour, user, *used));
        self.store.usage(since, until, visit)
    }

    /// Tells the scheduler how the users who have jobs, or GPUs outside the queue, stand.
    pub(super) fn share_out(&mut self) {
        let age = crate::now() - std::mem::replace(&mut self.accounting.decayed_at, crate::now());
        let half_life = self.config.current.service.half_life;
        self.accounting.recent.values_mut().for_each(|used| *used = decayed(*used, age, half_life));
        let is_active =
            |(uid, user): &(&u32, &User)| user.jobs > 0 || self.accounting.outside_users.contains(uid);
        let terms = self.users.known.iter().filter(is_active).filter_map(|(uid, user)| {
            let gpu_seconds = self.accounting.recent.get(&user.name).copied().unwrap_or(0.0);
            Some((
                *uid,
                FairShare {
                    weight: self.users.allowed(*uid).weight,
                    gpu_seconds,
                    quotas: self.users.quotas(user.identity.as_ref()?),
                },
            ))
        });
        self.scheduler.set_shares(terms.collect());
    }

    /// The heaviest first.
    pub(super) fn usage_views(&self, since: Millis, until: Millis) -> Result<Vec<UsageView>, String> {
        let mut totals: BTreeMap<String, Use> = BTreeMap::new();
        self.each_use(since, until, |_, user, used| *totals.entry(user.to_owned()).or_default() += used)
            .map_err(|error| error.to_string())?;
        let hours = |seconds: f64| seconds / 3600.0;
        let view = |(user, used): (String, Use)| UsageView {
            gpu_hours: hours(used.booked),
            outside_gpu_hours: hours(used.outside),
            // Idleness is sampled, so that of a short job can come out longer than the job.
            idle_gpu_hours: used.idle.map(|idle| hours(idle.min(used.booked + used.outside))),
            energy_kwh: used.joules.map(|joules| joules / 3.6e6),
            decayed_gpu_hours: hours(self.accounting.recent.get(&user).copied().unwrap_or(0.0)),
            weight: self.users.allowed(user_id(&user).unwrap_or(u32::MAX)).weight,
            user,
        };
        let mut views: Vec<_> = totals.into_iter().map(view).collect();
        views.sort_by(|one, other| {
            (other.gpu_hours + other.outside_gpu_hours).total_cmp(&(one.gpu_hours + one.outside_gpu_hours))
        });
        Ok(views)
    }
}
