//! One node: its devices, its CPUs and RAM, and the jobs that run or have reserved room there.

use std::collections::BTreeSet;

use super::Grant;
use super::queue::Rank;
use super::seat::{Counts, DeviceShare, Occupant, Others, Presence, Seat, blemish};
use crate::job::JobId;
use crate::ledger::{Account, Owner};
use crate::placement::{Room, Take};
use crate::request::{Host, Model, Needs, Portion};
use crate::units::{Bytes, MilliCpus};

#[derive(Debug, Clone, Copy, Default)]
pub struct HostShare {
    pub cpus: MilliCpus,
    pub ram: Bytes,
    pub jobs: usize,
    pub unbooked_jobs: usize,
}

#[derive(Debug, Clone)]
pub struct Resident {
    pub rank: Rank,
    pub grant: Grant,
    /// It has ended, and no reading has yet shown what it left on its GPUs.
    pub leaving: bool,
}

#[derive(Debug, Default)]
pub struct Pool {
    pub node: usize,
    pub host: Host,
    pub seats: Vec<Seat>,
    pub on_host: Vec<Occupant<HostShare>>,
    pub residents: Vec<Resident>,
}

impl Pool {
    /// Returns whether the new accounts could change what fits. If so, its reservations are gone.
    pub fn set_accounts(&mut self, accounts: Vec<Account>, mut model_of: impl FnMut(Model) -> u16) -> bool {
        let mut changed = accounts.len() != self.seats.len();
        let mut earlier = std::mem::take(&mut self.seats).into_iter();
        self.seats.reserve_exact(accounts.len());
        for account in accounts {
            let others = Others::of(&account);
            let same = earlier.next().filter(|seat| seat.account.key == account.key && seat.others == others);
            changed |= same.is_none();
            self.seats.push(Seat {
                model: model_of(Model::of(&account.device)),
                blemish: blemish(&account),
                performance: 1.0,
                account,
                others,
                occupants: same.map(|seat| seat.occupants).unwrap_or_default(),
            });
        }
        if changed {
            self.reseat();
        }
        changed
    }

    /// Drops the reservations, and seats the residents afresh.
    pub fn reseat(&mut self) {
        self.on_host.clear();
        self.seats.iter_mut().for_each(|seat| seat.occupants.clear());
        let residents = std::mem::take(&mut self.residents);
        for Resident { rank, grant, .. } in &residents {
            self.occupy(*rank, Presence::Running { until: grant.until }, grant);
        }
        self.residents = residents;
    }

    pub fn move_in(&mut self, rank: Rank, grant: Grant) {
        self.occupy(rank, Presence::Running { until: grant.until }, &grant);
        self.residents.push(Resident { rank, grant, leaving: false });
    }

    pub fn resident(&self, job: JobId) -> Option<&Resident> {
        self.residents.iter().find(|resident| resident.rank.job == job && !resident.leaving)
    }

    /// Removes a running job, or the oldest of its attempts that are leaving.
    pub fn move_out(&mut self, job: JobId, leaving: bool) -> Option<Resident> {
        let position = self
            .residents
            .iter()
            .position(|resident| resident.rank.job == job && resident.leaving == leaving)?;
        let gone = self.residents.remove(position);
        self.unseat(|rank, presence| rank.job == job && matches!(presence, Presence::Running { .. }));
        let attempts = self.residents.iter().filter(|resident| resident.rank.job == job);
        for grant in attempts.map(|resident| resident.grant.clone()).collect::<Vec<_>>() {
            self.occupy(gone.rank, Presence::Running { until: grant.until }, &grant);
        }
        Some(gone)
    }

    pub fn unseat(&mut self, goes: impl Counts) {
        self.on_host.retain(|occupant| !goes(occupant.rank, occupant.presence));
        for seat in &mut self.seats {
            seat.occupants.retain(|occupant| !goes(occupant.rank, occupant.presence));
        }
    }

    pub fn occupy(&mut self, rank: Rank, presence: Presence, grant: &Grant) {
        self.occupy_devices(rank, presence, grant);
        self.on_host.push(Occupant { rank, presence, share: HostShare::of(grant) });
    }

    pub fn occupy_devices(&mut self, rank: Rank, presence: Presence, grant: &Grant) {
        for booking in &grant.bookings {
            let Some(seat) = self.seats.iter_mut().find(|seat| seat.account.key == booking.device) else {
                continue;
            };
            let overrun = seat.others.overruns.iter().find(|(owner, _)| *owner == Owner::Job(rank.job));
            let bytes = overrun.map_or(booking.bytes, |(_, used)| booking.bytes.max(*used));
            let share = DeviceShare { bytes, whole: booking.whole, width: grant.bookings.len() as u32 };
            seat.occupants.push(Occupant { rank, presence, share });
        }
    }

    pub fn seats_of<'a>(&'a self, grant: &'a Grant) -> impl Iterator<Item = (usize, &'a Seat)> + Clone {
        let booked = |seat: &Seat| grant.bookings.iter().any(|booking| booking.device == seat.account.key);
        self.seats.iter().enumerate().filter(move |(_, seat)| booked(seat))
    }

    /// The node as a policy sees it.
    pub fn room(&self, counts: impl Counts, may_use: impl Fn(&Seat) -> bool) -> Room {
        let (cpus, ram, _) = self.host_room(counts);
        let slot = |seat: &Seat| if may_use(seat) { seat.slot(counts) } else { seat.slot(counts).closed() };
        Room::new(cpus, ram, self.seats.iter().map(slot).collect())
    }

    /// The RAM in use that belongs to no booking. Jobs' own use isn't known here, so this is what it was when they
    /// started, moved only as far as the total demands.
    pub fn outside_ram(&self) -> Bytes {
        let Some(available) = self.host.ram_available else { return Bytes::ZERO };
        let used = self.host.ram - available;
        let grants =
            self.residents.iter().map(|resident| &resident.grant).filter(|grant| grant.ram > Bytes::ZERO);
        let baseline = grants.clone().map(|grant| grant.ram_baseline).max().unwrap_or_default();
        baseline.clamp(used - grants.map(|grant| grant.ram).sum(), used)
    }

    /// Takes the devices with the lowest `cost` among those where the job fits. The host is not checked.
    pub fn choose<Cost: Ord>(
        &self,
        needs: &Needs,
        counts: impl Counts,
        cost: impl Fn(&Seat, Portion) -> Cost,
    ) -> Option<Grant> {
        self.pick(needs, counts, cost).map(|taken| self.grant(needs, &taken))
    }

    pub fn pick<Cost: Ord>(
        &self,
        needs: &Needs,
        counts: impl Counts,
        cost: impl Fn(&Seat, Portion) -> Cost,
    ) -> Option<Vec<Take>> {
        let Some(last) = (needs.gpus as usize).checked_sub(1) else { return Some(Vec::new()) };
        let take = |(slot, seat): (usize, &Seat)| {
            seat.portion(needs)
                .filter(|portion| seat.fits(*portion, counts))
                .map(|portion| Take { slot, portion })
        };
        let mut taken: Vec<_> = self.seats.iter().enumerate().filter_map(take).collect();
        taken.get(last)?;
        if taken.len() > last + 1 {
            taken.sort_by_cached_key(|take| cost(&self.seats[take.slot], take.portion));
            taken.truncate(last + 1);
            taken.sort_by_key(|take| take.slot);
        }
        Some(taken)
    }

    pub fn grant(&self, needs: &Needs, taken: &[Take]) -> Grant {
        let mut grant = Grant { node: self.node, cpus: needs.cpus, ram: needs.ram, ..Grant::default() };
        for (seat, portion) in taken.iter().map(|take| (&self.seats[take.slot], take.portion)) {
            if let (Portion::Share(bytes), Some(true)) =
                (portion, seat.account.device.memory.map(|m| m.unified))
            {
                grant.ram += bytes;
            }
            grant.bookings.push(seat.book(portion));
        }
        grant
    }

    /// The CPUs next to a job's GPUs, if they are known and other jobs have left it as many as it booked.
    pub fn cpus_near(&self, grant: &Grant) -> Option<Vec<u32>> {
        let near = |grant: &Grant| {
            let lists = self.seats_of(grant).map(|(_, seat)| seat.account.device.cpus.as_deref());
            Some(lists.collect::<Option<Vec<_>>>()?.concat().into_iter().collect::<BTreeSet<u32>>())
        };
        let cpus = near(grant).filter(|cpus| !cpus.is_empty())?;
        let shares_them =
            |other: &&Grant| near(other).is_some_and(|theirs| !theirs.is_empty() && theirs.is_subset(&cpus));
        let grants =
            self.residents.iter().filter(|resident| !resident.leaving).map(|resident| &resident.grant);
        let booked: MilliCpus = grants.filter(shares_them).map(|other| other.cpus).sum();
        (booked <= MilliCpus::cores(cpus.len() as u64)).then(|| cpus.into_iter().collect())
    }

    /// The CPUs and RAM that are free, and what is taken.
    pub fn host_room(&self, counts: impl Counts) -> (MilliCpus, Bytes, HostShare) {
        let mut taken = HostShare::default();
        for Occupant { share, .. } in
            self.on_host.iter().filter(|occupant| counts(occupant.rank, occupant.presence))
        {
            taken.cpus += share.cpus;
            taken.ram += share.ram;
            taken.jobs += share.jobs;
            taken.unbooked_jobs += share.unbooked_jobs;
        }
        (self.host.cpus - taken.cpus, self.host.ram - self.outside_ram() - taken.ram, taken)
    }

    /// The first thing that the host is short of for `grant`.
    pub fn host_lacks(&self, grant: &Grant, counts: impl Counts) -> Option<Shortage> {
        let wanted = HostShare::of(grant);
        let (cpus, ram, taken) = self.host_room(counts);
        if wanted.cpus > cpus {
            Some(Shortage::Cpus { needed: wanted.cpus, free: cpus })
        } else if wanted.ram > ram {
            Some(Shortage::Ram { needed: wanted.ram, free: ram })
        } else if self.host.under_pressure {
            Some(Shortage::Pressure)
        } else if taken.jobs >= self.host.max_running {
            Some(Shortage::Running(self.host.max_running))
        } else if wanted.unbooked_jobs > 0 && taken.unbooked_jobs >= self.host.max_unbooked {
            Some(Shortage::Unbooked(self.host.max_unbooked))
        } else {
            None
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shortage {
    Cpus {
        needed: MilliCpus,
        free: MilliCpus,
    },
    Ram {
        needed: Bytes,
        free: Bytes,
    },
    /// Its RAM is under pressure.
    Pressure,
    /// This many jobs run already.
    Running(usize),
    /// This many jobs that book nothing run already.
    Unbooked(usize),
}

impl HostShare {
    fn of(grant: &Grant) -> Self {
        let unbooked = grant.bookings.is_empty() && grant.cpus == MilliCpus::ZERO;
        Self { cpus: grant.cpus, ram: grant.ram, jobs: 1, unbooked_jobs: usize::from(unbooked) }
    }
}
