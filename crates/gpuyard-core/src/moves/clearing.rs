//! Which of one node's jobs would have to leave for a waiting job to fit there.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use crate::job::JobId;
use crate::request::{Needs, Portion};
use crate::scheduler::Grant;
use crate::scheduler::device::{Counts, DeviceState, everyone, is_running};
use crate::scheduler::pool::Pool;
use crate::scheduler::queue::Rank;
use crate::units::{Bytes, MilliCpus, Millis};

/// Where CPUs or RAM are short, at most this many jobs on other GPUs are considered. The work grows as its square.
const MOST_FOR_THE_HOST: usize = 256;

/// A running job that may give way.
#[derive(Debug, Clone)]
pub struct Displaceable {
    pub job: JobId,
    pub priority: i32,
    /// How long a move would stop it.
    pub cost: Millis,
    /// What it needs elsewhere.
    pub needs: Needs,
    pub can_be_suspended: bool,
    /// If its process outlives a suspension, the RAM that this adds to what it has.
    pub suspended_ram: Option<Bytes>,
}

impl Displaceable {
    /// A job that needs no other place, since it would just be ended.
    pub fn dispensable(job: JobId, priority: i32, cost: Millis) -> Self {
        Self { job, priority, cost, needs: Needs::nowhere(), can_be_suspended: true, suspended_ram: None }
    }

    /// The larger, the harder it is to place.
    pub fn size(&self) -> (u32, Bytes, MilliCpus) {
        (self.needs.gpus, self.needs.mem.unwrap_or(Bytes(u64::MAX)), self.needs.cpus)
    }

    /// Whether it shares one GPU, and slows the other jobs there.
    pub fn contends(&self) -> bool {
        self.needs.gpus == 1 && self.needs.contends()
    }
}

/// Lower is better, field by field.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Disturbance {
    highest_priority: Option<i32>,
    /// The time that the jobs stand still, times their GPUs.
    cost: Millis,
    jobs: usize,
}

impl Disturbance {
    fn of<'a>(jobs: impl Iterator<Item = &'a Displaceable>) -> Self {
        let mut sum = Self { highest_priority: None, cost: Millis::ZERO, jobs: 0 };
        for job in jobs {
            sum.highest_priority = sum.highest_priority.max(Some(job.priority));
            sum.cost += Millis(job.cost.0.saturating_mul(job.needs.gpus.max(1).into()));
            sum.jobs += 1;
        }
        sum
    }
}

/// A place that would do once some jobs had left it.
pub struct Clearing {
    pub grant: Grant,
    pub displaced: Vec<Displaceable>,
}

fn all_but(gone: &BTreeSet<JobId>) -> impl Counts {
    |rank: Rank, presence| !(is_running(rank, presence) && gone.contains(&rank.job))
}

fn is_on(gpu: &DeviceState, job: JobId) -> bool {
    gpu.occupants.iter().any(|occupant| occupant.rank.job == job)
}

impl Clearing {
    /// The GPUs of `pool` whose `jobs` matter least, and those of the jobs that must go, if that is at most `most`.
    pub fn of(pool: &Pool, needs: &Needs, mut jobs: Vec<Displaceable>, most: usize) -> Option<Self> {
        if jobs.is_empty() {
            return None;
        }
        let ids = |jobs: &[Displaceable]| jobs.iter().map(|job| job.job).collect::<BTreeSet<_>>();
        let cost = |gpu: &DeviceState, portion: Portion| {
            let is_in_the_way = |job: &&Displaceable| is_on(gpu, job.job) && !gpu.fits(portion, everyone);
            (Disturbance::of(jobs.iter().filter(is_in_the_way)), gpu.crowding(portion))
        };
        let grant = pool.choose(needs, all_but(&ids(&jobs)), cost)?;
        let gpus: Vec<&DeviceState> = pool.gpus_of(&grant).map(|(_, gpu)| gpu).collect();
        let fits_without = |gone: &BTreeSet<JobId>| {
            let has_room = |gpu: &&DeviceState| {
                gpu.portion(needs).is_some_and(|portion| gpu.fits(portion, all_but(gone)))
            };
            gpus.iter().all(has_room) && pool.host_lacks(&grant, all_but(gone)).is_none()
        };

        // Jobs on other GPUs leave only if their CPUs or RAM are needed.
        let mut elsewhere: Vec<_> =
            jobs.extract_if(.., |job| !gpus.iter().any(|gpu| is_on(gpu, job.job))).collect();
        if !fits_without(&ids(&jobs)) {
            elsewhere.sort_by_key(|job| (job.priority, Reverse((job.needs.cpus, job.needs.ram))));
            jobs.extend(elsewhere.into_iter().take(MOST_FOR_THE_HOST));
        }
        let mut gone = ids(&jobs);
        if !fits_without(&gone) {
            return None;
        }

        // Each is asked in turn whether it can stay, those that are worst to move first.
        jobs.sort_by_key(|job| Reverse((job.priority, job.cost, job.size())));
        let mut displaced = Vec::new();
        for job in jobs {
            gone.remove(&job.job);
            if !fits_without(&gone) {
                gone.insert(job.job);
                displaced.push(job);
            }
        }
        (displaced.len() <= most).then_some(Self { grant, displaced })
    }

    /// Between places that are otherwise equal, the one with the newer jobs is cleared.
    pub fn disturbance(&self) -> (Disturbance, Reverse<Option<JobId>>) {
        (Disturbance::of(self.displaced.iter()), Reverse(self.displaced.iter().map(|job| job.job).min()))
    }
}
