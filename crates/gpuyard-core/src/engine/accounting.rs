//! Charging users for GPUs, inside the queue and around it, and the trail of who did what.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use itertools::Itertools;

use super::Engine;
use crate::audit::AuditEntry;
use crate::charges::{Charges, Meter};
use crate::guard::Counted;
use crate::inventory::{DeviceKey, DeviceLabel};
use crate::job::{Charge, Job, JobId};
use crate::metrics::usage::Consumer;
use crate::policy::fair_share::{RecentUse, sampled_use};
use crate::scheduler::{FairShare, Measured};
use crate::text::list;
use crate::time::{Moment, Now};
use crate::units::Millis;
use crate::usage::{Hour, Payer, Use};

/// Use outside the queue that comes back within this time is the same entry of the audit trail.
const OUTSIDE_USE_ENDS_AFTER: Duration = Duration::from_secs(600);
/// A daemon that is killed loses this much of its jobs' totals at most.
const SETTLE_EVERY: Duration = Duration::from_secs(60);
/// An idle daemon reads the GPUs every ten seconds. A longer gap says nothing of what went on in it.
const LONGEST_INTERVAL: Duration = Duration::from_secs(11);
/// For a disk that stays full.
const MOST_UNWRITTEN_ENTRIES: usize = 100_000;
const LONGEST_DETAIL: usize = 200;

#[derive(Debug, Default)]
pub(super) struct Accounting {
    pub recent: RecentUse,
    /// How many attempts have run out of memory on each device.
    pub out_of_memory: BTreeMap<DeviceKey, u32>,
    pub counted: BTreeMap<DeviceKey, Counted>,
    meter: Meter,
    sampled_at: Option<Moment>,
    counted_at: Option<Moment>,
    settled_at: Option<Moment>,
    outside_users: BTreeSet<u32>,
    /// When each user was last seen on each GPU outside the queue.
    outside_seen: BTreeMap<(u32, DeviceLabel), Moment>,
}

/// The time that a reading stands for.
fn seconds_since(last: &mut Option<Moment>, now: Now) -> f64 {
    last.replace(now.steady).map_or(0.0, |before| now.since(before).min(LONGEST_INTERVAL).as_secs_f64())
}

impl Engine {
    /// Charges an attempt up to `until`, and has it count as `gpus` from then on. Both go into one commit.
    pub(super) fn charge(&mut self, id: JobId, until: Millis, gpus: Option<f64>) {
        let Some(job) = self.jobs.edit_without_revision(id) else { return };
        let Some(attempt) = job.attempt_mut() else { return };
        let before = attempt.charge;
        attempt.charge = Charge { gpus: gpus.unwrap_or(before.gpus), until: until.max(before.until) };
        let Some(job) = self.jobs.get(id).filter(|_| before.gpus > 0.0).cloned() else { return };
        let models =
            job.devices.iter().map(|device| device.model.clone()).pad_using(1, |_| None).collect_vec();
        let booked = before.gpus * (until - before.until).as_duration().as_secs_f64() / models.len() as f64;
        for model in models {
            self.add_use(self.payer_of(&job, model), Use { booked, ..Use::default() });
        }
    }

    /// For a job that has just been launched. One that awaited others says nothing of the queue.
    pub(super) fn count_wait(&mut self, id: JobId) {
        let is_first = |job: &&Rc<Job>| job.restarts == 0 && job.moves.is_empty() && job.adopted().is_none();
        let Some(job) = self.jobs.get(id).filter(is_first).filter(|job| job.dependencies.is_none()) else {
            return;
        };
        let Some((gpu, started)) = job.devices.first().zip(job.started) else { return };
        let waited =
            (started - job.submitted.max(job.options.begin.unwrap_or_default())).as_duration().as_secs_f64();
        self.add_use(
            self.payer_of(job, gpu.model.clone()),
            Use { starts: 1, waited, longest_wait: waited, ..Use::default() },
        );
    }

    fn payer_of(&self, job: &Job, model: Option<String>) -> Payer {
        Payer {
            user: self.users.owner_name(job),
            gid: job.owner.as_ref().map(|owner| self.settings.team.group_of(owner)),
            project: job.options.project.clone(),
            model,
        }
    }

    /// For what was measured on a GPU, with the job that did it, if one of ours did.
    fn payer_on(&self, gpu: DeviceLabel, user: &str, job: Option<JobId>) -> Payer {
        let mut devices = self.driver.inventory().into_iter().flat_map(|inventory| &inventory.devices);
        let model = devices.find(|device| device.label() == gpu).and_then(|device| device.name.clone());
        if let Some(job) = job.and_then(|id| self.jobs.get(id)) {
            return self.payer_of(job, model);
        }
        let known = self.users.all().find(|known| known.name == user);
        let gid = known.map(|known| self.settings.team.group_of(&known.identity));
        Payer { user: user.to_owned(), gid, project: None, model }
    }

    /// It waits for whichever commit comes next.
    fn add_use(&mut self, payer: Payer, used: Use) {
        self.accounting.recent.add(&payer.user, used);
        *self.pending.books_mut().usage.entry((Hour::of(self.now.wall()), payer)).or_default() += used;
    }

    pub(super) fn settle_books_if_due(&mut self) {
        let settled_at = *self.accounting.settled_at.get_or_insert(self.now.steady);
        if self.now.since(settled_at) >= SETTLE_EVERY {
            self.settle_books();
        }
    }

    pub(super) fn settle_books(&mut self) {
        self.accounting.settled_at = Some(self.now.steady);
        for id in self.attempt_ids() {
            self.charge(id, self.now.wall(), None);
        }
        let books = self.pending.books();
        if !books.usage.is_empty() || !books.audit.is_empty() {
            self.pending.hurry();
        }
    }

    /// Whenever the accounts have been settled: charges what is held beyond bookings, and counts it towards quotas.
    pub(super) fn count_use(&mut self) {
        let user_of = |id| self.jobs.get(id).map(|job| self.users.owner_name(job));
        let accounts = self.scheduler.accounts();
        let charges = self.accounting.meter.measure(
            self.now.steady.0.into(),
            accounts,
            self.settings.tolerance,
            user_of,
        );
        let seconds = seconds_since(&mut self.accounting.counted_at, self.now);
        for charge in &charges.users {
            if charge.above_bookings > 0.0 {
                let used = Use { booked: charge.above_bookings * seconds, ..Use::default() };
                self.add_use(self.payer_on(charge.gpu, &charge.user, charge.job), used);
            }
            if charge.outside > 0.0 {
                let used = Use { outside: charge.outside * seconds, ..Use::default() };
                self.add_use(self.payer_on(charge.gpu, &charge.user, None), used);
            }
        }
        if self.instance.is_service {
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
        self.accounting.outside_seen.retain(|_, then| self.now.since(*then) < OUTSIDE_USE_ENDS_AFTER);
        for charge in charges.users.iter().filter(|charge| !charge.outsiders.is_empty()) {
            let Some(uid) = self.users.uid_of(&charge.user) else { continue };
            *measured.outside.entry(uid).or_default().entry(charge.gpu.index).or_default() +=
                thousandths(charge.outside);
            if self.accounting.outside_seen.insert((uid, charge.gpu), self.now.steady).is_none() {
                let detail = format!(
                    "GPU {} is used outside the queue, by {}",
                    charge.gpu,
                    list(&charge.outsiders, 3)
                );
                self.audit(Some(uid), "outside", &detail, None);
            }
        }
        let outside_users = measured.outside.keys().copied().collect();
        self.scheduler.set_measured(measured);
        if outside_users != self.accounting.outside_users {
            self.accounting.outside_users = outside_users;
            self.update_shares();
        }
    }

    pub(super) fn account_for_sample<'a>(&mut self, consumers: impl Iterator<Item = &'a Consumer>) {
        let seconds = seconds_since(&mut self.accounting.sampled_at, self.now);
        for consumer in consumers {
            let Some(user) = &consumer.user else { continue };
            for gpu in &consumer.gpus {
                let payer = self.payer_on(gpu.label(), user, consumer.job.filter(|_| consumer.own));
                self.add_use(payer, sampled_use(consumer, gpu, self.driver.inventory(), seconds));
            }
        }
    }

    /// At the start, and when the half-life may have changed.
    pub(super) fn recall_usage(&mut self, stored: &[(Hour, String, Use)]) {
        let stored = stored.iter().map(|(hour, user, used)| (*hour, user.as_str(), *used));
        self.accounting.recent = RecentUse::from_history(
            stored.chain(self.unsaved_usage().map(|(hour, payer, used)| (hour, payer.user.as_str(), used))),
            self.settings.half_life,
            self.now,
        );
        self.update_shares();
    }

    /// Tells the scheduler how the users who have jobs, or GPUs outside the queue, stand.
    pub(super) fn update_shares(&mut self) {
        self.accounting.recent.decay(self.settings.half_life, self.now);
        let team = &self.settings.team;
        let mut shares = BTreeMap::new();
        for user in self.users.all() {
            let uid = user.identity.uid;
            if user.jobs > 0 || self.accounting.outside_users.contains(&uid) {
                let share = FairShare {
                    weight: team.limits(uid).weight,
                    gpu_seconds: self.accounting.recent.of(&user.name),
                    quotas: team.quotas(&user.identity, &user.name),
                };
                shares.insert(uid, share);
            }
        }
        self.scheduler.set_shares(shares);
        self.show_reservations();
    }

    pub(super) fn audit(&mut self, caller: Option<u32>, action: &str, detail: &str, refusal: Option<&str>) {
        if !self.instance.is_service || self.pending.books().audit.len() >= MOST_UNWRITTEN_ENTRIES {
            return;
        }
        let brief = |text: &str| text.chars().take(LONGEST_DETAIL).collect();
        let entry = AuditEntry {
            id: 0,
            time_ms: self.now.wall(),
            uid: caller,
            user: caller.map(|uid| self.users.name(uid)),
            action: action.to_owned(),
            detail: brief(detail),
            refusal: refusal.map(brief),
        };
        self.pending.books_mut().audit.push(entry);
    }

    /// The use that is not on disk yet.
    pub fn unsaved_usage(&self) -> impl Iterator<Item = (Hour, &Payer, Use)> {
        self.pending.books().usage.iter().map(|((hour, payer), used)| (*hour, payer, *used))
    }

    /// The GPU-seconds that fair share goes by.
    pub fn recent_use(&self, user: &str) -> f64 {
        self.accounting.recent.of(user)
    }

    pub fn counted(&self) -> &BTreeMap<DeviceKey, Counted> {
        &self.accounting.counted
    }

    /// The unguarded jobs that have run out of each GPU's memory.
    pub fn out_of_memory_counts(&self) -> &BTreeMap<DeviceKey, u32> {
        &self.accounting.out_of_memory
    }
}
