//! The one scheduler: a deterministic state machine. Events go in through its methods, [`Scheduler::plan`]
//! gives the jobs to start, and [`Scheduler::explain`] says why another one waits.
//!
//! Jobs are tried in order of rank. One that doesn't fit lets later ones pass for as long as something else
//! keeps it out anyway. Once only later jobs, or jobs with a time limit, are in its way, room is kept for what it
//! needs; so it waits at most one more job's run than it would have in a strict queue.
//!
//! It moves nothing itself. [`crate::moves`] plans that on a trial, and has it keep the place that is being cleared.

mod cluster;
mod dependencies;
pub(crate) mod device;
mod explain;
mod fleet;
mod forecast;
mod grant;
mod groups;
mod growth;
mod invariants;
mod kept_room;
mod owners;
mod pass;
pub(crate) mod pool;
pub(crate) mod queue;
mod quotas;
mod relocation;
mod reservations;
mod settings;
mod trial;

use std::collections::BTreeMap;

use self::cluster::Cluster;
use self::dependencies::Dependencies;
use self::device::{DeviceState, Presence};
pub use self::explain::{Obstacle, Wait};
pub use self::fleet::{Fleet, FleetJob, Lack};
pub use self::forecast::{Estimate, Future};
pub use self::grant::Grant;
use self::groups::Group;
pub use self::growth::Ceilings;
use self::owners::Owners;
pub use self::owners::{FairShare, Measured, OwnerId, decayed};
pub use self::pool::Shortage;
use self::queue::{Queue, Rank};
pub use self::quotas::{Filled, Limit, Quota};
pub use self::relocation::Blocked;
pub use self::reservations::SetAside;
pub use self::settings::{QueuePolicy, Settings};
pub(crate) use self::trial::{Trial, Waiter};
use crate::inventory::DeviceKey;
use crate::job::JobId;
use crate::ledger::Account;
use crate::placement::Reason;
use crate::request::{Host, Needs};
use crate::units::{Bytes, Millis};

/// A job is overdue once the GPUs given out since it came are this many times its own and those queued ahead of it.
/// At 1 it would start about when a strict queue would start it, and small jobs would gain nothing by passing.
const PATIENCE: u64 = 3;
const MOST_DEPENDENCIES_NAMED: usize = 8;

/// A job that should start now.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Start {
    pub job: JobId,
    pub grant: Grant,
    pub reason: Reason,
}

#[derive(Debug, Clone)]
pub struct Submission<'a> {
    pub job: JobId,
    pub owner: OwnerId,
    pub priority: i32,
    /// Without them it waits for [`Scheduler::admit`].
    pub needs: Option<Needs>,
    /// Those that the scheduler doesn't know count as having succeeded.
    pub after: &'a [JobId],
    /// Under the affinity policy, jobs with one key go to the same GPU.
    pub affinity: u64,
    pub group: Option<&'a str>,
    /// How many of its group may run at once, from now on.
    pub most_running: Option<usize>,
}

impl Submission<'_> {
    pub fn new(job: JobId, needs: Needs) -> Self {
        Self {
            job,
            owner: 0,
            priority: 0,
            needs: Some(needs),
            after: &[],
            affinity: 0,
            group: None,
            most_running: None,
        }
    }
}

/// How far the accounts last given to [`Scheduler::observe`] can be trusted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trust {
    /// Jobs may start on them.
    Current,
    /// A newer reading is due. A GPU job that seems to fit keeps its place until it comes.
    Aging,
    /// The driver is broken or silent. GPU jobs wait, and keep nothing from other jobs.
    None,
}

#[derive(Debug, Clone)]
struct Entry {
    rank: Rank,
    owner: OwnerId,
    needs: Option<Needs>,
    parked: bool,
    affinity: u64,
    group: Option<String>,
    /// It is overdue when this many GPUs have been given out.
    due_at: u64,
}

#[derive(Debug, Clone, Default)]
pub struct Scheduler {
    entries: BTreeMap<JobId, Entry>,
    dependencies: Dependencies,
    /// GPU jobs that have ended, oldest first and each with its node, until [`Scheduler::release_job`].
    leaving: Vec<(usize, JobId)>,
    queue: Queue,
    groups: BTreeMap<String, Group>,
    owners: Owners,
    closes_at: Option<Millis>,
    reservations: Vec<SetAside>,
    largest_gpu: Bytes,
    settings: Settings,
    /// The nodes as the last pass left them, with kept room.
    cluster: Cluster,
    /// The last rank that a pass has considered; `None` when the next must start from the top.
    considered: Option<Rank>,
    /// When [`Scheduler::plan`] was last called.
    planned_at: Millis,
    /// In a strict queue, the job at which the last pass stopped.
    barrier: Option<Rank>,
    awaits_reading: bool,
    driver_down: bool,
    /// The needs, less their duration, that this pass has failed to place, each with the shortest duration tried.
    unplaced: BTreeMap<Needs, Millis>,
    /// How many GPUs have been given out so far. A job without any counts as one.
    gpus_given: u64,
    /// The place that is being cleared for a waiting job.
    kept: Option<(JobId, Grant)>,
}

impl Scheduler {
    pub fn configure(&mut self, settings: Settings) {
        if std::mem::replace(&mut self.settings, settings) != settings {
            self.considered = None;
        }
        self.cluster.placer.set_policy(settings.placement);
    }

    /// Gives the policy the workload in advance. It then learns nothing from arrivals.
    pub fn set_workload<'a>(&mut self, workload: impl IntoIterator<Item = &'a Needs>) {
        self.cluster.placer.set_workload(workload);
    }

    /// Adds a waiting job.
    pub fn submit(&mut self, submission: Submission) {
        let rank = self.enter(submission);
        self.enqueue(rank.job);
    }

    /// Adds a job that waits for whatever `sibling` does, at a cost that doesn't depend on how many those are.
    pub fn submit_beside(&mut self, submission: Submission, sibling: JobId) {
        self.dependencies.add_beside(submission.job, sibling);
        self.submit(Submission { after: &[], ..submission });
    }

    fn enter(&mut self, submission: Submission) -> Rank {
        let Submission { job, owner, priority, needs, after, affinity, group, most_running } = submission;
        if let Some(name) = group {
            self.join_group(name, most_running);
        }
        self.dependencies.add(job, after, |other| self.entries.contains_key(other));
        if let Some(needs) = &needs {
            self.cluster.placer.note_arrival(needs);
        }
        let rank = Rank::new(priority, job);
        let own_gpus = needs.as_ref().map_or(1, |needs| u64::from(needs.gpus.max(1)));
        let due_at = self.gpus_given + (self.queue.backlog(rank) + own_gpus) * PATIENCE;
        self.entries.insert(
            job,
            Entry { rank, owner, needs, parked: false, affinity, group: group.map(str::to_owned), due_at },
        );
        rank
    }

    pub fn admit(&mut self, job: JobId, needs: Needs) {
        self.cluster.placer.note_arrival(&needs);
        self.change(job, |entry| entry.needs = Some(needs));
    }

    /// A parked job keeps its rank, but is not started and has no room kept.
    pub fn set_parked(&mut self, job: JobId, parked: bool) {
        self.change(job, |entry| entry.parked = parked);
    }

    /// For a job that runs, it counts from its next wait.
    pub fn set_priority(&mut self, job: JobId, priority: i32) {
        self.change(job, |entry| entry.rank = Rank::new(priority, job));
    }

    /// Notes that a running job has submitted another, and so may be waiting for it. Keeping room behind such a job
    /// could keep that other one out, and so wait for ever.
    pub fn note_parent(&mut self, job: JobId) {
        if self.entries.contains_key(&job) && self.cluster.parents.insert(job) {
            self.considered = None;
        }
    }

    /// Records that a submitted job already runs, as after a restart.
    pub fn adopt(&mut self, job: JobId, grant: Grant) {
        self.dequeue(job);
        if let Some(entry) = self.entries.get(&job) {
            self.cluster.add_job(entry.rank, grant);
        }
        self.recount(job);
        self.regroup(job, false);
        self.considered = None;
    }

    /// Puts a running job back in the queue, at the place that it had.
    pub fn requeue(&mut self, job: JobId) {
        self.vacate(job);
        self.enqueue(job);
    }

    /// Frees what the job's oldest ended attempt still holds. Call it once a reading shows what that left behind.
    pub fn release_job(&mut self, job: JobId) {
        if let Some(position) = self.leaving.iter().position(|(_, other)| *other == job) {
            let (node, _) = self.leaving.remove(position);
            self.cluster.release(node, job);
            self.considered = None;
        }
    }

    /// Every job that waits or runs, in order of id.
    pub fn jobs(&self) -> impl Iterator<Item = JobId> {
        self.entries.keys().copied()
    }

    /// The job of each ended attempt that still holds GPUs, oldest first.
    pub fn leaving(&self) -> impl Iterator<Item = JobId> {
        self.leaving.iter().map(|(_, job)| *job)
    }

    /// Removes a job. If it failed, all that depend on it go too: each is returned with the job that it awaited.
    pub fn finish(&mut self, job: JobId, succeeded: bool) -> Vec<(JobId, JobId)> {
        let mut doomed = Vec::new();
        let mut ending = vec![(job, None)];
        while let Some((job, cause)) = ending.pop() {
            self.dequeue(job);
            self.vacate(job);
            self.regroup(job, false);
            let Some(entry) = self.entries.remove(&job) else { continue };
            if let Some(name) = &entry.group {
                self.leave_group(name);
            }
            if let Some(cause) = cause {
                doomed.push((job, cause));
            }
            for dependent in self.dependencies.finish(job, succeeded) {
                if succeeded {
                    self.enqueue(dependent);
                } else {
                    ending.push((dependent, Some(job)));
                }
            }
        }
        doomed
    }

    /// Nodes are numbered from zero.
    pub fn observe(&mut self, node: usize, accounts: Vec<Account>) {
        let sizes = accounts.iter().filter_map(|account| Some(account.device.memory?.total));
        self.largest_gpu = sizes.fold(self.largest_gpu, Bytes::max);
        if self.cluster.observe(node, accounts) {
            self.considered = None;
        }
    }

    pub fn observe_host(&mut self, node: usize, host: Host) {
        let known = self.cluster.pools().get(node).map(|pool| pool.host).unwrap_or_default();
        // Available RAM moves all the time, and matters only to a job that waits for it.
        let same_limits = Host { ram_available: host.ram_available, ..known } == host;
        if !same_limits || (known != host && self.queue.wants_ram()) {
            self.considered = None;
        }
        self.cluster.set_host(node, host);
    }

    /// Narrows `needs` to the GPUs that reservations and quotas let a job take, and gives a reason.
    fn narrowed(&self, entry: &Entry, needs: &Needs, now: Millis) -> Option<(Needs, Wait)> {
        let unreserved = self.off_reserved(entry, needs, now);
        self.within_quotas(entry, unreserved.as_ref().map_or(needs, |(needs, _)| needs)).or(unreserved)
    }

    fn gpus(&self) -> impl Iterator<Item = &DeviceState> + Clone {
        self.cluster.pools().iter().flat_map(|pool| &pool.gpus)
    }

    pub fn accounts(&self) -> impl Iterator<Item = &Account> + Clone {
        self.gpus().map(|gpu| &gpu.account)
    }

    /// The CPUs that a running job should keep to: those next to its GPUs, unless more are booked there than exist.
    pub fn cpus_near(&self, job: JobId) -> Option<Vec<u32>> {
        let grant = &self.cluster.placed_job(job)?.grant;
        self.cluster.pools()[grant.node].cpus_near(grant)
    }

    /// The first waiting job for which room is kept on a device.
    pub fn kept_for(&self, device: &DeviceKey) -> Option<JobId> {
        let gpu = self.gpus().find(|gpu| gpu.account.key == *device)?;
        gpu.occupants
            .iter()
            .find(|occupant| matches!(occupant.presence, Presence::Kept { .. }))
            .map(|occupant| occupant.rank.job)
    }

    pub fn has_gpu_jobs_ready(&self) -> bool {
        self.queue.wants_gpus()
    }

    /// Whether a GPU job would start if the reading were current.
    pub fn awaits_reading(&self) -> bool {
        self.awaits_reading
    }

    /// Why a job waits; `None` if it runs or is unknown.
    pub fn explain(&self, job: JobId, now: Millis) -> Option<Wait> {
        let entry = self.entries.get(&job).filter(|_| !self.cluster.runs(job))?;
        let group = entry.group.as_ref().and_then(|name| self.groups.get(name));
        let rank = self.queue.standing(entry.owner, entry.rank);
        let barrier = self.barrier.filter(|barrier| *barrier < rank && self.considered.is_some());
        Some(match &entry.needs {
            _ if let Some(awaited) = self.dependencies.awaited_by(job) => Wait::Dependencies {
                first: awaited.iter().copied().take(MOST_DEPENDENCIES_NAMED).collect(),
                count: awaited.len(),
            },
            _ if entry.parked => Wait::Parked,
            _ if let Some(group) = group.filter(|group| group.held_back.contains(&entry.rank)) => {
                Wait::Group(group.most.unwrap_or_default())
            }
            _ if let Some(wait) = self.bar(entry, now) => wait,
            Some(needs) if needs.gpus == 0 || !self.driver_down => match barrier {
                Some(barrier) => Wait::Behind(barrier.job),
                None => {
                    let explain = |needs: &Needs| {
                        let waits = self.cluster.pools().iter().map(|pool| pool.explain(rank, needs, now));
                        waits.min_by_key(Wait::distance).unwrap_or(Wait::Driver)
                    };
                    let unlimited = explain(needs);
                    let unreserved = self.off_reserved(entry, needs, now);
                    let leaves_too_few = |left: &Needs| {
                        left.allowed.as_ref().is_some_and(|gpus| gpus.len() < needs.gpus as usize)
                    };
                    if let Some((left, wait @ Wait::Reservation { begins_in: Millis::ZERO, .. })) =
                        &unreserved
                        && leaves_too_few(left)
                    {
                        return Some(wait.clone());
                    }
                    let limits = [unreserved, self.narrowed(entry, needs, now)];
                    let mut limits = limits.into_iter().flatten().filter(|_| unlimited == Wait::Starting);
                    limits
                        .find(|(narrowed, _)| explain(narrowed) != Wait::Starting)
                        .map_or(unlimited.clone(), |(_, wait)| wait)
                }
            },
            _ => Wait::Driver,
        })
    }

    /// The jobs that are ready to start, in the order in which they are tried.
    pub fn order(&self) -> impl Iterator<Item = JobId> {
        self.queue.order()
    }

    fn vacate(&mut self, job: JobId) {
        self.cluster.parents.remove(&job);
        match self.cluster.placed_job(job).map(|placed| placed.grant.bookings.is_empty()) {
            Some(true) => {
                self.cluster.remove_job(job);
                self.considered = None;
            }
            Some(false) => {
                if let Some(node) = self.cluster.begin_leaving(job) {
                    self.leaving.push((node, job));
                }
            }
            None => {}
        }
        self.recount(job);
    }

    fn change(&mut self, job: JobId, edit: impl FnOnce(&mut Entry)) {
        self.dequeue(job);
        if let Some(entry) = self.entries.get_mut(&job) {
            edit(entry);
        }
        self.enqueue(job);
    }

    fn is_ready(&self, entry: &Entry) -> bool {
        entry.needs.is_some()
            && !entry.parked
            && self.dependencies.awaited_by(entry.rank.job).is_none()
            && !self.cluster.runs(entry.rank.job)
    }

    fn enqueue(&mut self, job: JobId) {
        let Some(entry) = self.entries.get(&job) else { return };
        let is_ready = self.is_ready(entry);
        match entry.group {
            Some(_) => self.regroup(job, is_ready),
            None if is_ready => self.insert_in_queue(job),
            None => {}
        }
    }

    fn dequeue(&mut self, job: JobId) {
        self.remove_from_queue(job);
        self.regroup(job, false);
    }

    fn insert_in_queue(&mut self, job: JobId) {
        if let Some(Entry { rank, owner, needs: Some(needs), .. }) = self.entries.get(&job)
            && self.queue.insert(*owner, needs, *rank)
            && Some(self.queue.standing(*owner, *rank)) <= self.considered
        {
            self.considered = None;
        }
    }

    fn remove_from_queue(&mut self, job: JobId) {
        if let Some(Entry { rank, needs: Some(needs), .. }) = self.entries.get(&job)
            && self.queue.remove(needs, *rank)
        {
            self.considered = None;
        }
    }
}
