//! One node: its devices, its CPUs and RAM, and the jobs that run or have room kept there.

use std::collections::BTreeSet;

use super::Grant;
use super::device::{Counts, DeviceShare, DeviceState, Occupant, Others, Presence, drawback};
use super::queue::Rank;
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
pub struct PlacedJob {
    pub rank: Rank,
    pub grant: Grant,
    /// It has ended, and no reading has yet shown what it left on its GPUs.
    pub leaving: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Pool {
    pub node: usize,
    pub host: Host,
    pub gpus: Vec<DeviceState>,
    pub on_host: Vec<Occupant<HostShare>>,
    pub jobs: Vec<PlacedJob>,
}

/// A copy of which jobs and kept room a node has.
#[derive(Debug, Clone)]
pub struct Occupancy {
    jobs: Vec<PlacedJob>,
    on_host: Vec<Occupant<HostShare>>,
    on_gpus: Vec<Vec<Occupant<DeviceShare>>>,
}

impl Pool {
    pub fn occupancy(&self) -> Occupancy {
        let on_gpus = self.gpus.iter().map(|gpu| gpu.occupants.clone()).collect();
        Occupancy { jobs: self.jobs.clone(), on_host: self.on_host.clone(), on_gpus }
    }

    /// The GPUs must be those that the copy was taken of.
    pub fn restore(&mut self, occupancy: Occupancy) {
        self.jobs = occupancy.jobs;
        self.on_host = occupancy.on_host;
        for (gpu, occupants) in self.gpus.iter_mut().zip(occupancy.on_gpus) {
            gpu.occupants = occupants;
        }
    }

    /// Returns whether the new accounts could change what fits. If so, its kept room is gone.
    pub fn set_accounts(&mut self, accounts: Vec<Account>, mut model_of: impl FnMut(Model) -> u16) -> bool {
        let mut changed = accounts.len() != self.gpus.len();
        let mut earlier = std::mem::take(&mut self.gpus).into_iter();
        self.gpus.reserve_exact(accounts.len());
        for account in accounts {
            let others = Others::of(&account);
            let same = earlier.next().filter(|gpu| gpu.account.key == account.key && gpu.others == others);
            changed |= same.is_none();
            self.gpus.push(DeviceState {
                model: model_of(Model::of(&account.device)),
                drawback: drawback(&account),
                performance: 1.0,
                account,
                others,
                occupants: same.map(|gpu| gpu.occupants).unwrap_or_default(),
            });
        }
        if changed {
            self.rebuild_occupants();
        }
        changed
    }

    /// Drops the kept room, and charges the jobs afresh.
    pub fn rebuild_occupants(&mut self) {
        self.on_host.clear();
        for gpu in &mut self.gpus {
            gpu.occupants.clear();
        }
        let jobs = std::mem::take(&mut self.jobs);
        for PlacedJob { rank, grant, .. } in &jobs {
            self.occupy(*rank, Presence::Running { until: grant.until }, grant);
        }
        self.jobs = jobs;
    }

    pub fn add_job(&mut self, rank: Rank, grant: Grant) {
        self.occupy(rank, Presence::Running { until: grant.until }, &grant);
        self.jobs.push(PlacedJob { rank, grant, leaving: false });
    }

    pub fn placed_job(&self, job: JobId) -> Option<&PlacedJob> {
        self.jobs.iter().find(|placed| placed.rank.job == job && !placed.leaving)
    }

    /// Removes a running job, or the oldest of its attempts that are leaving.
    pub fn remove_job(&mut self, job: JobId, leaving: bool) -> Option<PlacedJob> {
        let position =
            self.jobs.iter().position(|placed| placed.rank.job == job && placed.leaving == leaving)?;
        let gone = self.jobs.remove(position);
        self.remove_occupants(|rank, presence| {
            rank.job == job && matches!(presence, Presence::Running { .. })
        });
        let attempts = self.jobs.iter().filter(|placed| placed.rank.job == job);
        for grant in attempts.map(|placed| placed.grant.clone()).collect::<Vec<_>>() {
            self.occupy(gone.rank, Presence::Running { until: grant.until }, &grant);
        }
        Some(gone)
    }

    pub fn remove_occupants(&mut self, goes: impl Counts) {
        self.on_host.retain(|occupant| !goes(occupant.rank, occupant.presence));
        for gpu in &mut self.gpus {
            gpu.occupants.retain(|occupant| !goes(occupant.rank, occupant.presence));
        }
    }

    pub fn occupy(&mut self, rank: Rank, presence: Presence, grant: &Grant) {
        self.occupy_devices(rank, presence, grant);
        self.on_host.push(Occupant { rank, presence, share: HostShare::of(grant) });
    }

    pub fn occupy_devices(&mut self, rank: Rank, presence: Presence, grant: &Grant) {
        for booking in &grant.bookings {
            let Some(gpu) = self.gpus.iter_mut().find(|gpu| gpu.account.key == booking.device) else {
                continue;
            };
            let overrun = gpu.others.overruns.iter().find(|(owner, _)| *owner == Owner::Job(rank.job));
            let bytes = overrun.map_or(booking.bytes, |(_, used)| booking.bytes.max(*used));
            let share = DeviceShare {
                bytes,
                whole: booking.whole,
                width: grant.bookings.len() as u32,
                busy_percent: grant.busy_percent,
            };
            gpu.occupants.push(Occupant { rank, presence, share });
        }
    }

    pub fn gpus_of<'a>(&'a self, grant: &'a Grant) -> impl Iterator<Item = (usize, &'a DeviceState)> + Clone {
        let booked =
            |gpu: &DeviceState| grant.bookings.iter().any(|booking| booking.device == gpu.account.key);
        self.gpus.iter().enumerate().filter(move |(_, gpu)| booked(gpu))
    }

    /// The node as a policy sees it.
    pub fn room(&self, counts: impl Counts, may_use: impl Fn(&DeviceState) -> bool) -> Room {
        let (cpus, ram, _) = self.host_room(counts);
        let slot =
            |gpu: &DeviceState| if may_use(gpu) { gpu.slot(counts) } else { gpu.slot(counts).closed() };
        Room::new(cpus, ram, self.gpus.iter().map(slot).collect())
    }

    /// The RAM in use that belongs to no booking. Jobs' own use isn't known here, so this is what it was when they
    /// started, moved only as far as the total demands.
    pub fn outside_ram(&self) -> Bytes {
        let Some(available) = self.host.ram_available else { return Bytes::ZERO };
        let used = self.host.ram - available;
        let grants = self.jobs.iter().map(|placed| &placed.grant).filter(|grant| grant.ram > Bytes::ZERO);
        let baseline = grants.clone().map(|grant| grant.ram_baseline).max().unwrap_or_default();
        baseline.clamp(used - grants.map(|grant| grant.ram).sum(), used)
    }

    /// Takes the devices with the lowest `cost` among those where the job fits. The host is not checked.
    pub fn choose<Cost: Ord>(
        &self,
        needs: &Needs,
        counts: impl Counts,
        cost: impl Fn(&DeviceState, Portion) -> Cost,
    ) -> Option<Grant> {
        self.pick(needs, counts, cost).map(|taken| self.grant(needs, &taken))
    }

    pub fn pick<Cost: Ord>(
        &self,
        needs: &Needs,
        counts: impl Counts,
        cost: impl Fn(&DeviceState, Portion) -> Cost,
    ) -> Option<Vec<Take>> {
        let Some(last) = (needs.gpus as usize).checked_sub(1) else { return Some(Vec::new()) };
        let take = |(slot, gpu): (usize, &DeviceState)| {
            gpu.portion(needs)
                .filter(|portion| gpu.fits(*portion, counts) && gpu.has_time_for(needs, counts))
                .map(|portion| Take { slot, portion })
        };
        let mut taken: Vec<_> = self.gpus.iter().enumerate().filter_map(take).collect();
        taken.get(last)?;
        if taken.len() > last + 1 {
            taken.sort_by_cached_key(|take| cost(&self.gpus[take.slot], take.portion));
            taken.truncate(last + 1);
            taken.sort_by_key(|take| take.slot);
        }
        Some(taken)
    }

    pub fn grant(&self, needs: &Needs, taken: &[Take]) -> Grant {
        let mut grant = Grant {
            node: self.node,
            cpus: needs.cpus,
            ram: needs.ram,
            busy_percent: needs.busy_percent,
            ..Grant::default()
        };
        for (gpu, portion) in taken.iter().map(|take| (&self.gpus[take.slot], take.portion)) {
            if let (Portion::Share(bytes), Some(true)) =
                (portion, gpu.account.device.memory.map(|m| m.unified))
            {
                grant.ram += bytes;
            }
            grant.bookings.push(gpu.book(portion));
        }
        grant
    }

    /// The CPUs next to a job's GPUs, if they are known and other jobs have left it as many as it booked.
    pub fn cpus_near(&self, grant: &Grant) -> Option<Vec<u32>> {
        let near = |grant: &Grant| {
            let lists = self.gpus_of(grant).map(|(_, gpu)| gpu.account.device.cpus.as_deref());
            Some(lists.collect::<Option<Vec<_>>>()?.concat().into_iter().collect::<BTreeSet<u32>>())
        };
        let cpus = near(grant).filter(|cpus| !cpus.is_empty())?;
        let shares_them =
            |other: &&Grant| near(other).is_some_and(|theirs| !theirs.is_empty() && theirs.is_subset(&cpus));
        let grants = self.jobs.iter().filter(|placed| !placed.leaving).map(|placed| &placed.grant);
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
