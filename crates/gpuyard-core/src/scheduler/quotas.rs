//! How much an owner may hold at once. A quota only ever delays a start.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt;

use itertools::Itertools;

use super::device::{DeviceState, everyone};
use super::queue::Rank;
use super::{Entry, OwnerId, Scheduler, Wait};
use crate::job::JobId;
use crate::request::Needs;
use crate::units::{Bytes, MilliCpus, Millis};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Limit {
    Jobs(u64),
    /// Rounded up, it also bounds the number of different GPUs.
    MilliGpus(u64),
    Cpus(MilliCpus),
    Ram(Bytes),
}

/// A limit on what runs at once. It holds for all the owners that have an equal one, together.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Quota {
    /// "alice", or "group vision".
    pub holder: String,
    pub limit: Limit,
}

/// What fills a quota.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Filled {
    Bookings,
    /// Jobs that use more than they booked.
    Use,
    Outside,
    /// It allows no GPUs but these, and they have no room.
    Gpus(BTreeSet<u32>),
}

impl Limit {
    fn most(self) -> u64 {
        match self {
            Self::Jobs(most)
            | Self::MilliGpus(most)
            | Self::Cpus(MilliCpus(most))
            | Self::Ram(Bytes(most)) => most,
        }
    }
}

impl Quota {
    /// How many different GPUs it allows.
    pub(super) fn most_gpus(&self) -> Option<usize> {
        if let Limit::MilliGpus(most) = self.limit { Some(most.div_ceil(1000) as usize) } else { None }
    }
}

impl fmt::Display for Quota {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} may ", self.holder)?;
        match self.limit {
            Limit::Jobs(most) => write!(out, "run {}", crate::text::count(most as usize, "job")),
            Limit::MilliGpus(1000) => out.write_str("hold 1 GPU"),
            Limit::MilliGpus(most) => write!(out, "hold {} GPUs", most as f64 / 1000.0),
            Limit::Cpus(most) => write!(out, "book --cpus {most}"),
            Limit::Ram(most) => write!(out, "book {most} of RAM"),
        }?;
        out.write_str(" at once")
    }
}

impl fmt::Display for Filled {
    /// The rest of a sentence that has stated the quota.
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bookings => Ok(()),
            Self::Use => out.write_str(
                ", and jobs count as the memory and GPU time that they use, if that is more than they booked",
            ),
            Self::Outside => out.write_str(", and what is held outside the queue counts too"),
            Self::Gpus(gpus) => write!(out, ", and occupies GPU {} already", crate::text::packed(gpus)),
        }
    }
}

impl Scheduler {
    /// From now on a job starts only if it will be gone by then.
    pub fn close_at(&mut self, moment: Option<Millis>) {
        self.closes_at = moment;
        self.considered = None;
    }

    /// The quota that a job would exceed even if it ran alone.
    pub fn unmeetable_quota<'a>(&self, quotas: &'a [Quota], needs: &Needs) -> Option<&'a Quota> {
        quotas.iter().find(|quota| self.is_unmeetable(quota, needs))
    }

    fn is_unmeetable(&self, quota: &Quota, needs: &Needs) -> bool {
        self.draw(needs, quota.limit) > quota.limit.most()
            || quota.most_gpus().is_some_and(|most| needs.gpus as usize > most)
    }

    /// The largest `--mem` that the quotas allow a job with this many GPUs; `None` if they allow any.
    pub fn largest_share(&self, quotas: &[Quota], gpus: u32) -> Option<Bytes> {
        let limits = quotas.iter().filter(|quota| quota.most_gpus().is_some());
        let each = limits.map(|quota| quota.limit.most() / u64::from(gpus.max(1))).min()?;
        (each < 1000).then(|| Bytes::mib((self.largest_gpu.0 >> 20) * each / 1000))
    }

    /// The largest `--mem` that a running job could have beside the others under its quotas, and the quota that says so.
    pub(super) fn largest_share_now(&self, job: JobId) -> Option<(Bytes, Quota)> {
        let entry = self.entries.get(&job)?;
        let gpus = u64::from(entry.needs.as_ref()?.gpus.max(1));
        let left = |quota: &Quota| {
            let running = self
                .sharers(quota)
                .flat_map(|owner| self.running_of(owner))
                .filter(|other| other.rank.job != job);
            let outside =
                self.sharers(quota).flat_map(|owner| self.owners.outside_of(owner)).map(|(_, held)| held);
            let kept = self.kept_ahead(entry, quota).map(|needs| self.milli_gpus(needs));
            let taken: u64 =
                running.map(|other| self.milli_gpus_held(other)).chain(outside).chain(kept).sum();
            quota.limit.most().saturating_sub(taken) / gpus
        };
        let quotas = self.quotas_of(entry.owner).iter().filter(|quota| quota.most_gpus().is_some());
        let (each, quota) = quotas.map(|quota| (left(quota), quota)).min_by_key(|(each, _)| *each)?;
        (each < 1000).then(|| (Bytes::mib((self.largest_gpu.0 >> 20) * each / 1000), quota.clone()))
    }

    fn draw(&self, needs: &Needs, limit: Limit) -> u64 {
        match limit {
            Limit::Jobs(_) => 1,
            Limit::MilliGpus(_) => self.milli_gpus(needs),
            Limit::Cpus(_) => needs.cpus.0,
            Limit::Ram(_) => needs.ram.0,
        }
    }

    fn quotas_of(&self, owner: OwnerId) -> &[Quota] {
        self.owners.terms.get(&owner).map_or(&[], |terms| &terms.quotas)
    }

    fn sharers<'a>(&'a self, quota: &'a Quota) -> impl Iterator<Item = OwnerId> + Clone {
        self.owners.terms.iter().filter(|(_, terms)| terms.quotas.contains(quota)).map(|(owner, _)| *owner)
    }

    /// The waiting jobs ahead of `entry` for which the quota is kept.
    fn kept_ahead(&self, entry: &Entry, quota: &Quota) -> impl Iterator<Item = &Needs> {
        let rank = self.queue.standing(entry.owner, entry.rank);
        let ahead = self.owners.waiting.iter().filter(move |other| **other < rank && other.job != rank.job);
        let ahead = ahead.filter_map(|other| self.entries.get(&other.job));
        ahead
            .filter(|other| self.quotas_of(other.owner).contains(quota))
            .filter_map(|other| other.needs.as_ref())
    }

    /// The indexes of the GPUs that a quota's owners are on, outside the queue and with the running jobs that `count`.
    fn occupied(&self, quota: &Quota, counts: impl Fn(&Entry) -> bool) -> BTreeSet<u32> {
        let mut gpus = BTreeSet::new();
        for owner in self.sharers(quota) {
            gpus.extend(self.owners.outside_of(owner).map(|(gpu, _)| gpu));
            for job in self.running_of(owner).filter(|other| counts(other)).map(|other| other.rank.job) {
                let Some(grant) = self.grant_of(job) else { continue };
                let granted = self.cluster.pools()[grant.node].gpus_of(grant);
                gpus.extend(granted.map(|(_, gpu)| gpu.account.device.index));
                gpus.extend(
                    self.owners.measured.strays.range((job, 0)..=(job, u32::MAX)).map(|(_, gpu)| gpu),
                );
            }
        }
        gpus
    }

    /// What would take a job over a quota, beside the running jobs that `count` and those that it is kept for.
    fn filled(&self, entry: &Entry, quota: &Quota, counts: impl Fn(&Entry) -> bool) -> Option<Filled> {
        let (needs, most) = (entry.needs.as_ref()?, quota.limit.most());
        let own = self.draw(needs, quota.limit);
        if own == 0 {
            return None;
        }
        let running =
            self.sharers(quota).flat_map(|owner| self.running_of(owner)).filter(|other| counts(other));
        let running = running.collect_vec();
        let others =
            running.iter().filter_map(|other| other.needs.as_ref()).chain(self.kept_ahead(entry, quota));
        let booked = others.map(|needs| self.draw(needs, quota.limit)).fold(own, u64::saturating_add);
        if booked > most || self.is_unmeetable(quota, needs) {
            return Some(Filled::Bookings);
        }
        let most_gpus = quota.most_gpus()?;
        let excess = |other: &&Entry| {
            self.milli_gpus_held(other) - other.needs.as_ref().map_or(0, |needs| self.milli_gpus(needs))
        };
        let used = booked + running.iter().map(excess).sum::<u64>();
        let outside: u64 =
            self.sharers(quota).flat_map(|owner| self.owners.outside_of(owner)).map(|(_, held)| held).sum();
        let kept: usize = self.kept_ahead(entry, quota).map(|needs| needs.gpus as usize).sum();
        if used > most {
            Some(Filled::Use)
        } else if used + outside > most {
            Some(Filled::Outside)
        } else if kept > 0 && self.occupied(quota, counts).len() + kept > most_gpus {
            Some(Filled::Bookings)
        } else {
            None
        }
    }

    /// The quota that a waiting job's booking doesn't fit in beside those of the jobs that run, whatever they use.
    pub fn overbooked_quota(&self, job: JobId) -> Option<&Quota> {
        let entry = self.entries.get(&job)?;
        self.quotas_of(entry.owner)
            .iter()
            .find(|quota| self.filled(entry, quota, |_| true) == Some(Filled::Bookings))
    }

    fn exceeded(&self, entry: &Entry, counts: impl Fn(&Entry) -> bool + Copy) -> Option<Wait> {
        let wait = |quota: &Quota| Some(Wait::Quota(quota.clone(), self.filled(entry, quota, counts)?));
        self.quotas_of(entry.owner).iter().find_map(wait)
    }

    /// Why a job may not start, however much room there is.
    pub(super) fn bar(&self, entry: &Entry, now: Millis) -> Option<Wait> {
        let duration = entry.needs.as_ref()?.duration;
        match self.closes_at {
            Some(closing) if duration.is_none_or(|duration| now + duration > closing) => {
                Some(Wait::Closing(closing - now))
            }
            _ => self.exceeded(entry, |_| true),
        }
    }

    /// For the head that a pass has come to.
    pub(super) fn is_barred(&mut self, rank: Rank, now: Millis) -> bool {
        let Some(entry) = self.entries.get(&rank.job) else { return false };
        let Some(wait) = self.bar(entry, now) else { return false };
        if matches!(wait, Wait::Quota(..)) && self.exceeded(entry, |other| other.rank < entry.rank).is_none()
        {
            self.owners.waiting.push(rank);
        }
        true
    }

    /// Narrows `needs` to the GPUs that a job may take without its owner being on too many, and says which quota did.
    pub(super) fn within_quotas(&self, entry: &Entry, needs: &Needs) -> Option<(Needs, Wait)> {
        let mut narrowed: Option<(Needs, Wait)> = None;
        for quota in self.quotas_of(entry.owner) {
            let Some(most) = quota.most_gpus().filter(|_| needs.gpus > 0) else { continue };
            let mut occupied = self.occupied(quota, |other| other.rank.job != entry.rank.job);
            if self.cluster.runs(entry.rank.job) {
                // Jobs leave a drained or failed GPU one by one, and the first could go nowhere if it counted.
                for gpu in self.gpus().filter(|gpu| gpu.others.closed && gpu.account.device.takes_jobs()) {
                    occupied.remove(&gpu.account.device.index);
                }
            }
            let spare = most.saturating_sub(occupied.len());
            if needs.gpus as usize <= spare {
                continue;
            }
            let needs = narrowed.as_ref().map_or(needs, |(needs, _)| needs);
            let (held, others): (Vec<&DeviceState>, Vec<&DeviceState>) = self
                .gpus()
                .filter(|gpu| gpu.portion(needs).is_some())
                .partition(|gpu| occupied.contains(&gpu.account.device.index));
            let fits =
                |gpu: &DeviceState| gpu.portion(needs).is_some_and(|portion| gpu.fits(portion, everyone));
            let new =
                others.into_iter().sorted_by_key(|gpu| Reverse((fits(gpu), !gpu.others.closed))).take(spare);
            let allowed = held.into_iter().chain(new).map(|gpu| gpu.account.key.clone()).collect();
            let wait = Wait::Quota(quota.clone(), Filled::Gpus(occupied));
            narrowed = Some((Needs { allowed: Some(allowed), ..needs.clone() }, wait));
        }
        narrowed
    }

    /// For a head that has found no room on the GPUs to which a quota keeps it. If it fits elsewhere, and only later
    /// jobs keep it from there, the quota is kept for it.
    pub(super) fn keep_quota_if_passed(&mut self, rank: Rank, now: Millis) {
        let Some(entry) = self.entries.get(&rank.job) else { return };
        let Some(needs) = &entry.needs else { return };
        let leaves_enough = |quota: &Quota| {
            let wanted = |most| {
                self.occupied(quota, |other| other.rank < entry.rank).len() + needs.gpus as usize <= most
            };
            quota.most_gpus().is_none_or(wanted)
        };
        if self.quotas_of(entry.owner).iter().all(leaves_enough)
            && self.cluster.place(needs, entry.affinity, now).is_some()
        {
            self.owners.waiting.push(rank);
        }
    }
}
