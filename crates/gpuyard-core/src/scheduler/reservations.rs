//! Keeping jobs off the GPUs that an administrator has reserved for others.

use std::collections::BTreeSet;

use super::{Entry, OwnerId, Scheduler, Wait};
use crate::inventory::DeviceKey;
use crate::job::JobId;
use crate::request::Needs;
use crate::reservation::{Reservation, Stay};
use crate::units::Millis;

/// A reservation in the scheduler's terms. Its GPUs include their MIG instances.
#[derive(Debug, Clone, PartialEq)]
pub struct SetAside {
    pub reservation: Reservation,
    /// Those whom it is for.
    pub owners: BTreeSet<OwnerId>,
}

impl Scheduler {
    pub fn set_reservations(&mut self, reservations: Vec<SetAside>) {
        if self.reservations != reservations {
            self.reservations = reservations;
            self.considered = None;
        }
    }

    /// Call as time passes. Room that is kept for a waiting job may by now be too near a reservation for it.
    pub fn approach_reservations(&mut self) {
        if !self.reservations.is_empty() {
            self.considered = None;
        }
    }

    /// Forgets those that are over.
    pub(super) fn end_reservations(&mut self, now: Millis) {
        if self.reservations.extract_if(.., |set| set.reservation.until <= now).count() > 0 {
            self.considered = None;
        }
    }

    pub(super) fn next_end_of_reservation(&self) -> Option<Millis> {
        self.reservations.iter().map(|set| set.reservation.until).min()
    }

    /// How long a job would stay if it were put on a GPU now.
    pub fn stay_of(&self, job: JobId, now: Millis) -> Option<Stay> {
        let needs = self.entries.get(&job)?.needs.as_ref()?;
        let until = match self.grant_of(job) {
            Some(grant) => grant.until,
            None => needs.duration.map(|duration| now + duration),
        };
        Some(Stay { until, notice: needs.notice })
    }

    /// Others' reservations that a job with this stay may not be on.
    pub fn reservations_against(
        &self,
        job: JobId,
        stay: Stay,
        now: Millis,
    ) -> impl Iterator<Item = &Reservation> {
        let owner = self.entries.get(&job).map(|entry| entry.owner);
        let others = self
            .reservations
            .iter()
            .filter(move |set| owner.is_some_and(|owner| !set.owners.contains(&owner)));
        others.map(|set| &set.reservation).filter(move |reservation| !reservation.tolerates(stay, now))
    }

    fn only_on(&self, needs: &Needs, admits: impl Fn(&DeviceKey) -> bool) -> Needs {
        let is_allowed = |key: &DeviceKey| needs.allowed.as_ref().is_none_or(|allowed| allowed.contains(key));
        let keys = self.gpus().map(|gpu| &gpu.account.key).filter(|key| is_allowed(key) && admits(key));
        Needs { allowed: Some(keys.cloned().collect()), ..needs.clone() }
    }

    /// Narrows `needs` to the GPUs that others' reservations leave, and names the first that takes any away.
    pub(super) fn off_reserved(&self, entry: &Entry, needs: &Needs, now: Millis) -> Option<(Needs, Wait)> {
        if self.reservations.is_empty() || needs.gpus == 0 {
            return None;
        }
        let job = entry.rank.job;
        let suits = |reservation: &&Reservation| {
            self.gpus().any(|gpu| reservation.gpus.contains(&gpu.account.key) && gpu.portion(needs).is_some())
        };
        let against: Vec<_> =
            self.reservations_against(job, self.stay_of(job, now)?, now).filter(suits).collect();
        let first = against.iter().min_by_key(|reservation| reservation.from)?;
        let wait = Wait::Reservation {
            id: first.id,
            beneficiary: first.beneficiary.to_string(),
            begins_in: first.from - now,
            ends_in: first.until - now,
        };
        Some((self.only_on(needs, |key| against.iter().all(|other| !other.gpus.contains(key))), wait))
    }

    /// The same for the GPUs that are reserved for the job's owner while it runs. Using those first leaves the rest to others.
    pub(super) fn on_own_reservation(&self, entry: &Entry, needs: &Needs, now: Millis) -> Option<Needs> {
        let stay = Stay { until: needs.duration.map(|duration| now + duration), notice: None };
        let is_own =
            |set: &&SetAside| set.owners.contains(&entry.owner) && set.reservation.is_reached_by(stay, now);
        let own: BTreeSet<_> =
            self.reservations.iter().filter(is_own).flat_map(|set| &set.reservation.gpus).collect();
        (needs.gpus > 0 && !own.is_empty()).then(|| self.only_on(needs, |key| own.contains(key)))
    }
}
