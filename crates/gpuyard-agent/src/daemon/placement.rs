//! Feeding the scheduler: readings, other daemons' claims and the host, under the host-wide lock.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use gpuyard_core::inventory::{Device, DeviceKey};
use gpuyard_core::job::JobId;
use gpuyard_core::ledger::{Account, Ledger, Owner, Tenant};
use gpuyard_core::request::Host;
use gpuyard_core::scheduler::{Scheduler, Start, Trust};
use gpuyard_core::selector;
use gpuyard_core::units::{Bytes, MilliCpus};
use gpuyard_probe::counters::Counters;
use gpuyard_probe::{DriverFault, host};

use super::bookings::Enforcement;
use super::{Daemon, TICK, log};
use crate::formats::claims::Folder;

/// Daemons hold the claims lock for about a millisecond. One that holds it this long is stopped or hostile.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);
/// Any user can take it, and the service must not be theirs to slow.
const SERVICE_LOCK_PATIENCE: Duration = Duration::from_millis(50);
const LOCK_RETRY: Duration = Duration::from_millis(2);
/// Only a cleaner of temporary files removes one.
const CHECK_CLAIMS_EVERY: Duration = Duration::from_secs(5);
const FEWEST_UNBOOKED: usize = 16;
/// The scheduler's only node.
pub const NODE: usize = 0;

#[derive(Default)]
pub struct Placement {
    ledger: Ledger,
    pub enforcement: Enforcement,
    counters: Counters,
    /// When it was last checked that every running job's claim is still there.
    claims_checked: Option<Instant>,
    /// GPU jobs that have ended, and when, until the scheduler has released them.
    leaving: Vec<(Instant, Tenant)>,
    users: BTreeMap<u32, String>,
    locked_out_since: Option<Instant>,
    /// Why no job is started, and until when.
    stall: Option<(String, Instant)>,
    pub claims_problem: Option<String>,
    /// The driver's fault as the log last told of it.
    logged_fault: Option<DriverFault>,
    has_stored_library_path: bool,
}

impl Placement {
    pub fn is_due(&self, scheduler: &Scheduler) -> bool {
        self.stall.is_none() && scheduler.has_news()
    }

    pub fn resumes_at(&self) -> Option<Instant> {
        let retry = self.locked_out_since.map(|_| Instant::now() + LOCK_RETRY);
        self.stall.as_ref().map(|(_, until)| *until).filter(|until| *until > Instant::now()).or(retry)
    }

    /// Stops starting jobs for a moment, since the next would fail the same way.
    pub fn stall(&mut self, cause: impl ToString) {
        let cause = cause.to_string();
        if self.stalled_by() != Some(&cause) {
            log(format_args!("can't start jobs: {cause}"));
        }
        self.stall = Some((cause, Instant::now() + TICK));
    }

    pub fn stalled_by(&self) -> Option<&str> {
        self.stall.as_ref().map(|(cause, _)| cause.as_str())
    }

    pub fn has_leavers(&self) -> bool {
        !self.leaving.is_empty()
    }

    pub fn leave(&mut self, tenant: Tenant) {
        if !tenant.bookings.is_empty() {
            self.leaving.push((Instant::now(), tenant));
        }
    }

    pub fn note_claims_problem(&mut self, problem: impl std::fmt::Display) {
        let problem = format!("{problem}; other users' gpuyards may pick the same GPUs");
        if self.claims_problem.is_none() {
            log(&problem);
        }
        self.claims_problem = Some(problem);
    }

    /// Whether to go ahead: with the lock, or without it after too long a wait.
    fn lock(&mut self, folder: Option<&Folder>, patience: Duration) -> bool {
        folder.is_none_or(Folder::try_lock)
            || self.locked_out_since.get_or_insert_with(Instant::now).elapsed() > patience
    }
}

impl Daemon {
    pub(super) fn observe_host(&mut self) {
        let (cpus, limits) = (host::allowed_cpus().len().max(1), &self.config.current.queue);
        // A suspended process gives RAM back when it resumes.
        let brings_relief =
            self.scheduler.order().next().and_then(|job| self.jobs.get(&job)?.image()).is_some();
        let (ram, quota) = self.placement.counters.allowance();
        let cpus = quota.map_or(cpus, |quota| cpus.min(quota.ceil() as usize));
        let shims = || self.watches.values_mut().map(|watch| watch.locate().shim).collect();
        self.capacity.count_processes(self.scheduler.order().next().is_some(), shims);
        self.host = Host {
            cpus: MilliCpus::cores(cpus as u64),
            ram: ram.map_or(Bytes(u64::MAX), |ram| ram.total),
            ram_available: ram.map(|ram| ram.total - ram.used),
            under_pressure: !brings_relief
                && limits.hold_under_pressure
                && ram.is_some_and(|ram| ram.is_under_pressure()),
            max_running: limits.max_running.min(self.capacity.most_running().0),
            max_unbooked: if limits.max_unbooked == 0 {
                cpus.max(FEWEST_UNBOOKED)
            } else {
                limits.max_unbooked
            },
        };
        self.scheduler.observe_host(NODE, self.host);
        self.scheduler.configure(self.config.current.scheduling());
    }

    pub(super) fn schedule(&mut self) {
        let current = self.sensor.is_current();
        let new_reading = self.sensor.take_news();
        if new_reading {
            self.log_driver_news();
            self.remember_library_path();
            self.store_faults();
            self.follow_layout();
            self.admit_waiting();
        }
        self.release_leavers();
        self.placement.stall.take_if(|(_, until)| *until <= Instant::now());
        let may_start = self.placement.stall.is_none() && self.stopping.is_none();

        let undecided = new_reading || self.scheduler.has_news() || self.scheduler.awaits_reading();
        // The last tick's count may be from before the driver's reader had started its threads.
        if new_reading && self.capacity.is_short_of_processes() && self.scheduler.order().next().is_some() {
            self.observe_host();
        }
        let wants_round = (new_reading || self.placement.locked_out_since.is_some()) && self.wants_round();
        let places_gpus =
            may_start && current && (wants_round || (undecided && self.scheduler.has_gpu_jobs_ready()));
        let accounts_due = places_gpus || (new_reading && current);
        let folder = if accounts_due { self.open_claims() } else { None };
        let locked = places_gpus
            && self.placement.lock(
                folder.as_ref(),
                if self.home.is_service { SERVICE_LOCK_PATIENCE } else { LOCK_PATIENCE },
            );
        if locked || (new_reading && current) {
            self.settle_accounts(folder.as_ref());
        }
        if new_reading {
            self.verify_moves();
        }
        if locked && wants_round {
            self.make_round(folder.as_ref());
        } else if new_reading && current && !wants_round {
            self.uphold_bookings();
        }
        if may_start {
            let trust = match self.sensor.fault {
                Some(_) => Trust::None,
                None if locked => Trust::Current,
                None => Trust::Aging,
            };
            for Start { job, grant, reason } in self.scheduler.plan(crate::now(), trust) {
                if self.jobs.get(&job).is_some_and(|job| job.image().is_some()) {
                    self.begin_resuming(job, grant);
                    self.keep_claim(job, folder.as_ref());
                } else {
                    self.prepare_attempt(job, &grant, grant.clone(), reason.to_string(), folder.as_ref());
                }
            }
        }

        if locked || !may_start || !(self.scheduler.awaits_reading() || wants_round) {
            self.placement.locked_out_since = None;
        }

        let uses_gpus =
            self.watches.values().any(|watch| watch.has_gpus) || self.scheduler.has_gpu_jobs_ready();
        if !self.placement.leaving.is_empty()
            || (may_start && !current && (wants_round || self.scheduler.awaits_reading()))
        {
            self.sensor.want();
        } else if uses_gpus || !self.unadmitted.is_empty() {
            // Each tick's sample asks for a reading too, so this is for when the driver is broken.
            self.sensor.want_if_older(TICK * 3 / 2);
        }
    }

    /// The next daemon may be started by a shell that lacks it, as by cron.
    fn remember_library_path(&mut self) {
        if !self.home.is_service && !self.placement.has_stored_library_path && self.sensor.has_seen_gpus() {
            let path = self.sensor.library_path().if_it_has_the_driver();
            self.placement.has_stored_library_path =
                crate::helpers::driver::store_library_path(&path, &self.home.library_path()).is_ok();
        }
    }

    fn log_driver_news(&mut self) {
        if self.sensor.fault != self.placement.logged_fault {
            self.placement.logged_fault = self.sensor.fault.clone();
            log(self
                .sensor
                .fault
                .as_ref()
                .map_or("the GPU driver works again".to_owned(), ToString::to_string));
        }
    }

    /// A job's GPUs are free once a reading from after its end shows what it left on them.
    fn release_leavers(&mut self) {
        let shown = |ended: &Instant| self.sensor.fault.is_some() || self.sensor.has_answered_since(*ended);
        let count = self.placement.leaving.iter().take_while(|(ended, _)| shown(ended)).count();
        for (_, tenant) in self.placement.leaving.drain(..count).collect::<Vec<_>>() {
            self.blame_failed_gpus(&tenant);
            if let Owner::Job(job) = tenant.owner {
                self.scheduler.release_job(job);
            }
        }
    }

    /// A GPU's fault often kills its job before any reading shows it.
    fn blame_failed_gpus(&mut self, tenant: &Tenant) {
        let (Owner::Job(id), Some(inventory)) = (&tenant.owner, &self.sensor.inventory) else { return };
        let devices = tenant.bookings.iter().filter_map(|booking| inventory.device(&booking.device));
        for warning in devices.filter_map(failure_of).collect::<Vec<_>>() {
            self.warn(*id, warning);
        }
    }

    /// The job may have ended.
    pub(super) fn warn(&mut self, id: JobId, warning: String) {
        if let Ok(mut job) = self.find(id).map(std::borrow::Cow::into_owned)
            && job.warn(warning)
        {
            self.jobs.insert(id, job);
            self.journal.changed(id);
        }
    }

    pub(super) fn open_claims(&mut self) -> Option<Folder> {
        let has_gpus = self.sensor.inventory.as_ref().is_none_or(|inventory| !inventory.devices.is_empty());
        let opened = has_gpus.then(|| Folder::open(&self.config.current.gpus.claims_dir))?;
        opened.inspect_err(|error| self.placement.note_claims_problem(error)).ok()
    }

    pub(super) fn settle_accounts(&mut self, folder: Option<&Folder>) {
        let running: Vec<JobId> = self.watches.keys().copied().collect();
        let is_due = self.placement.claims_checked.is_none_or(|then| then.elapsed() > CHECK_CLAIMS_EVERY);
        if is_due || self.placement.claims_problem.is_some() {
            self.placement.claims_checked = Some(Instant::now());
            running.iter().for_each(|job| self.keep_claim(*job, folder));
        }
        let mut own: Vec<Tenant> = running.iter().filter_map(|job| self.tenant(*job)).collect();
        own.extend(self.placement.leaving.iter().map(|(_, tenant)| tenant.clone()));

        let is_own = |token: &str| own.iter().any(|tenant| tenant.token == token);
        let others = folder.map(|folder| folder.read(is_own, &mut self.placement.users)).unwrap_or_default();
        let mut tenants = self.claim_watch.with_vanished(others);
        // Ours go last, so that a false claim on one of our pids loses.
        tenants.extend(own);

        let Some(inventory) = &self.sensor.inventory else { return };
        let tolerance = self.config.current.gpus.tolerance();
        let accounts = self.placement.ledger.settle(self.sensor.read_at, inventory, &tenants, tolerance);
        self.show_accounts(accounts);
        self.warn_of_trouble();
        self.find_shortfalls();
        self.count_use();
    }

    pub(super) fn show_accounts(&mut self, mut accounts: Vec<Account>) {
        let (drained, withheld) = (self.drained(), self.withheld());
        for account in &mut accounts {
            (account.drained, account.withheld) =
                (drained.contains(&account.key), withheld.contains(&account.key));
        }
        self.scheduler.observe(NODE, accounts);
    }

    /// The GPUs that the config keeps out of the pool.
    pub(super) fn withheld(&self) -> BTreeSet<DeviceKey> {
        let excluded = &self.config.current.gpus.exclude;
        self.sensor
            .inventory
            .as_ref()
            .map(|inventory| selector::configured(excluded, inventory))
            .unwrap_or_default()
    }

    pub(super) fn exclusion_problem(&self) -> Option<String> {
        let unknown =
            selector::first_unknown(&self.config.current.gpus.exclude, self.sensor.for_admission()?)?;
        Some(format!("gpus.exclude has {unknown}, which names no one GPU here"))
    }

    /// Tells jobs' owners of a GPU that has failed under them, or that they use beyond what they were given.
    fn warn_of_trouble(&mut self) {
        for account in self.scheduler.accounts() {
            let gpu = account.device.label();
            for holder in &account.holders {
                let Owner::Job(id) = holder.owner else { continue };
                let warning = match (holder.booked, failure_of(&account.device)) {
                    (None, _) => format!(
                        "it uses GPU {gpu}, which it was not given; does it set CUDA_VISIBLE_DEVICES itself?"
                    ),
                    (Some(_), Some(failure)) => failure,
                    (Some(booked), None) if holder.used > Some(booked) && !holder.whole => format!(
                        "it has used more than the {booked} that it booked; others were placed on that promise"
                    ),
                    (Some(_), None) => continue,
                };
                if self.jobs.get_mut(&id).is_some_and(|job| job.warn(warning)) {
                    self.journal.changed(id);
                }
            }
        }
    }
}

fn failure_of(gpu: &Device) -> Option<String> {
    Some(format!("its GPU {} failed while it ran: {}", gpu.label(), gpu.health.problem()?))
}
