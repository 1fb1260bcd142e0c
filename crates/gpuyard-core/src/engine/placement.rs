//! A pass: setting the latest reading against all bookings, moving jobs, and starting those that fit.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Effect, Engine, HostReading, Level, Survey};
use crate::inventory::{Device, DeviceKey, Health};
use crate::job::JobId;
use crate::ledger::{Account, Ledger, Owner, Tenant};
use crate::request::Host;
use crate::reservation::Reservations;
use crate::scheduler::{Start, Trust};
use crate::selector;
use crate::shortfall::{Shortfall, Shortfalls};
use crate::time::{Moment, Now};
use crate::units::{Bytes, Millis};

/// Daemons hold the claims lock for about a millisecond. One that holds it this long is stopped or hostile.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);
/// Any user can take it, and the service must not be theirs to slow.
const SERVICE_LOCK_PATIENCE: Duration = Duration::from_millis(50);
const LOCK_RETRY: Duration = Duration::from_millis(2);
const STALL_FOR: Duration = Duration::from_secs(1);
/// Each tick's sample asks for a reading, so one gets this old only while the driver is broken.
const OLDEST_READING: Duration = Duration::from_millis(1500);
const FEWEST_UNBOOKED: usize = 16;
/// The scheduler's only node.
pub(super) const NODE: usize = 0;

#[derive(Debug, Default)]
pub(super) struct Placement {
    ledger: Ledger,
    /// Other daemons' jobs, as of the last survey.
    claims: Vec<Tenant>,
    shortfall_detector: Shortfalls,
    /// As of the last reading.
    pub shortfalls: Vec<Shortfall>,
    pub host_reading: HostReading,
    pub host: Host,
    pub drained: BTreeSet<DeviceKey>,
    /// When the server is to be empty.
    pub closes_at: Option<Millis>,
    pub reservations: Reservations,
    /// Attempts that have left their GPUs. Those are free once a later reading shows what they left behind.
    pub leaving: Vec<Leaver>,
    /// The pass that waits for its survey.
    pass: Option<Pass>,
    locked_out_since: Option<Moment>,
    /// Why no job is started, and until when.
    stall: Option<(String, Moment)>,
    pub is_stopping: bool,
}

#[derive(Debug)]
pub(super) struct Leaver {
    pub job: JobId,
    since: Moment,
    tenant: Tenant,
}

#[derive(Debug, Clone, Copy)]
struct Pass {
    has_new_reading: bool,
    /// The reading is young enough to start jobs on.
    is_current: bool,
    may_start: bool,
    /// There are jobs that could be moved, or requests to move some.
    wants_round: bool,
    /// GPUs may be given out, which takes the claims lock.
    needs_lock: bool,
}

impl Placement {
    pub fn next_wake(&self, has_news: bool, now: Now) -> Option<Moment> {
        match &self.stall {
            Some((_, until)) => Some(*until),
            None if has_news && !self.is_stopping => Some(now.steady),
            None => self.locked_out_since.map(|_| now.steady + LOCK_RETRY),
        }
    }

    pub fn stalled_by(&self) -> Option<&str> {
        self.stall.as_ref().map(|(cause, _)| cause.as_str())
    }
}

impl Engine {
    pub(super) fn observe_host(&mut self, reading: HostReading) {
        self.placement.host_reading = reading;
        self.update_host();
    }

    pub(super) fn update_host(&mut self) {
        let HostReading { cpus, ram, capacity: (most_running, _) } = self.placement.host_reading;
        // A suspended process gives RAM back when it resumes.
        let next = self.scheduler.order().next().and_then(|id| self.jobs.get(id));
        let brings_relief = next.is_some_and(|job| job.image().is_some());
        let settings = &self.settings;
        self.placement.host = Host {
            cpus,
            ram: ram.map_or(Bytes(u64::MAX), |ram| ram.total),
            ram_available: ram.map(|ram| ram.available),
            under_pressure: !brings_relief
                && settings.hold_under_pressure
                && ram.is_some_and(|ram| ram.is_under_pressure),
            max_running: settings.max_running.min(most_running),
            max_unbooked: match settings.max_unbooked {
                0 => (cpus.0 as usize / 1000).max(FEWEST_UNBOOKED),
                most => most,
            },
        };
        self.scheduler.observe_host(NODE, self.placement.host);
        self.scheduler.configure(settings.scheduling);
    }

    /// Stops starting jobs for a moment, since the next would fail the same way.
    pub(super) fn stall(&mut self, cause: String) {
        if self.placement.stalled_by() != Some(&cause) {
            self.log(Level::Warn, format!("can't start jobs: {cause}"));
        }
        self.placement.stall = Some((cause, self.now.steady + STALL_FOR));
    }

    pub(super) fn begin_pass(&mut self) {
        let is_current = self.driver.is_current(self.now);
        let has_new_reading = self.take_reading();
        self.release_leavers();
        self.placement.stall.take_if(|(_, until)| self.now.has_reached(*until));

        let may_start = self.placement.stall.is_none() && !self.placement.is_stopping;
        let wants_round = (has_new_reading || self.placement.locked_out_since.is_some())
            && (self.wants_round() || !self.growth.is_empty() || !self.updates.is_empty());
        let is_undecided = has_new_reading || self.scheduler.has_news() || self.scheduler.awaits_reading();
        let gives_gpus = wants_round || (is_undecided && self.scheduler.has_gpu_jobs_ready());
        let needs_lock = may_start && is_current && gives_gpus;
        let pass = Pass { has_new_reading, is_current, may_start, wants_round, needs_lock };
        if needs_lock || (has_new_reading && is_current) {
            self.placement.pass = Some(pass);
            self.emit(Effect::Survey { lock: needs_lock });
        } else {
            self.finish_pass(pass, false);
        }
    }

    /// Returns whether the driver has answered since the last pass.
    fn take_reading(&mut self) -> bool {
        let Some(news) = self.driver.take_news() else { return false };
        if news.has_new_fault {
            match self.driver.fault() {
                Some(fault) => self.log(Level::Warn, fault.to_owned()),
                None => self.log(Level::Info, "the GPU driver works again"),
            }
        }
        if news.has_new_layout {
            self.follow_layout();
        }
        self.admit_waiting();
        true
    }

    pub(super) fn take_survey(&mut self, survey: Survey) {
        let Some(pass) = self.placement.pass.take() else { return };
        for (id, processes) in survey.attempts {
            self.watches.entry(id).and_modify(|watch| watch.processes = processes);
        }
        let may_give_gpus = pass.needs_lock && (survey.has_lock || self.has_waited_enough_for_lock());
        self.placement.claims = survey.claims;
        if may_give_gpus || pass.has_new_reading {
            self.settle_accounts();
            for (id, counts) in survey.counts {
                self.take_counts(id, counts, true);
            }
            self.finish_shrinking();
        }
        self.finish_pass(pass, may_give_gpus);
    }

    fn has_waited_enough_for_lock(&mut self) -> bool {
        let patience = if self.instance.is_service { SERVICE_LOCK_PATIENCE } else { LOCK_PATIENCE };
        self.now.since(*self.placement.locked_out_since.get_or_insert(self.now.steady)) > patience
    }

    fn finish_pass(&mut self, pass: Pass, may_give_gpus: bool) {
        if pass.has_new_reading {
            self.verify_moves();
        }
        if may_give_gpus || pass.has_new_reading {
            self.improve_reservations();
        }
        if pass.wants_round && may_give_gpus {
            self.serve_waiting_growth();
            self.make_round();
        } else if !pass.wants_round && pass.has_new_reading && pass.is_current {
            self.uphold_bookings();
        }
        // Nothing is put on a GPU that is about to be drained or reserved. The next reading follows at once.
        if pass.may_start && !self.is_saving_setting() {
            let trust = match self.driver.fault() {
                Some(_) => Trust::None,
                None if may_give_gpus => Trust::Current,
                None => Trust::Aging,
            };
            for Start { job, grant, reason } in self.scheduler.plan(self.now.wall(), trust) {
                if self.jobs.get(job).is_some_and(|job| job.image().is_some()) {
                    self.begin_resuming(job, grant);
                } else {
                    self.start_attempt(job, grant, Some(reason.to_string()));
                }
            }
        }

        if may_give_gpus {
            self.serve_new_growth();
            self.serve_waiting_updates();
        }

        let awaits_gpus = pass.may_start && (pass.wants_round || self.scheduler.awaits_reading());
        if may_give_gpus || !awaits_gpus {
            self.placement.locked_out_since = None;
        }
        let is_urgent = !self.placement.leaving.is_empty()
            || (awaits_gpus && !pass.is_current)
            || self.growth_awaits_reading()
            || self.updates.values().any(|(_, since)| !self.driver.has_answered_since(*since));
        if is_urgent
            || (!self.driver.has_answered_within(OLDEST_READING, self.now) && self.has_use_for_gpus())
        {
            self.emit(Effect::ReadDriver);
        }
        self.inspect_ending_attempts();
    }

    fn has_use_for_gpus(&self) -> bool {
        self.scheduler.has_gpu_jobs_ready()
            || !self.intake.unadmitted.is_empty()
            || self
                .started_jobs()
                .any(|job| job.attempt().is_some_and(|attempt| !attempt.grant.bookings.is_empty()))
    }

    /// Keeps jobs in step with the machine when GPUs are repartitioned or renumbered.
    fn follow_layout(&mut self) {
        let Some(inventory) = self.driver.inventory().cloned() else { return };
        if let Some(news) = inventory.renumbering() {
            self.log(Level::Warn, news);
        }
        let label_now = |uuid: &Option<String>| {
            inventory.devices.iter().find(|device| uuid.is_some() && device.uuid == *uuid).map(Device::label)
        };
        for id in self.jobs.live().map(|job| job.id).collect::<Vec<_>>() {
            let Some(job) = self.jobs.get(id) else { continue };
            let is_renumbered = job
                .devices
                .iter()
                .any(|placed| label_now(&placed.uuid).is_some_and(|now| now != placed.label));
            if let Some(needs) =
                job.needs.as_ref().and_then(|needs| job.request.follow_partitions(needs, &inventory))
            {
                self.set_needs(id, needs);
            }
            if is_renumbered && let Some(job) = self.jobs.edit(id) {
                for placed in &mut job.devices {
                    placed.label = label_now(&placed.uuid).unwrap_or(placed.label);
                }
            }
        }
    }

    /// The attempt as the ledger sees it.
    fn tenant(&self, id: JobId) -> Option<Tenant> {
        let attempt = self.jobs.get(id)?.attempt()?;
        Some(Tenant {
            token: attempt.token.clone(),
            owner: Owner::Job(id),
            bookings: attempt.grant.bookings.clone(),
            roots: self.watches.get(&id)?.processes.roots.clone(),
        })
    }

    /// For a job that is about to give up its GPUs.
    pub(super) fn begin_leaving(&mut self, job: JobId) {
        if let Some(tenant) = self.tenant(job).filter(|tenant| !tenant.bookings.is_empty()) {
            self.placement.leaving.push(Leaver { job, since: self.now.steady, tenant });
            self.emit(Effect::ReadDriver);
        }
    }

    fn release_leavers(&mut self) {
        let is_shown = |leaver: &mut Leaver| self.driver.has_had_its_say_on(leaver.since);
        for Leaver { job, tenant, .. } in self.placement.leaving.extract_if(.., is_shown).collect::<Vec<_>>()
        {
            self.scheduler.release_job(job);
            // A GPU's fault often kills its job before any reading shows it.
            let devices =
                tenant.bookings.iter().filter_map(|booking| self.driver.inventory()?.device(&booking.device));
            for warning in devices.filter_map(failure_of).collect::<Vec<_>>() {
                self.warn_any(job, warning);
            }
        }
    }

    pub(super) fn settle_accounts(&mut self) {
        let mut own: Vec<Tenant> = self.watches.keys().filter_map(|id| self.tenant(*id)).collect();
        own.extend(self.placement.leaving.iter().map(|leaver| leaver.tenant.clone()));
        let mut tenants = self.placement.claims.clone();
        tenants.retain(|claim| own.iter().all(|tenant| tenant.token != claim.token));
        // Ours go last, so that a false claim on one of our pids loses.
        tenants.extend(own);
        let Some(inventory) = self.driver.inventory() else { return };
        let tolerance = self.settings.tolerance;
        let accounts = self.placement.ledger.settle(self.driver.read_at(), inventory, &tenants, tolerance);
        self.show_accounts(accounts);
        self.warn_of_trouble();
        self.placement.shortfalls =
            self.placement.shortfall_detector.find(self.scheduler.accounts(), tolerance.memory);
        self.tell_of_shortfalls();
        self.count_use();
    }

    pub(super) fn show_accounts(&mut self, mut accounts: Vec<Account>) {
        let drained = self.drained();
        let withheld = self.withheld();
        for account in &mut accounts {
            account.drained = drained.contains(&account.key);
            account.withheld = withheld.contains(&account.key);
        }
        self.scheduler.observe(NODE, accounts);
    }

    /// The drained GPUs, with the MIG instances that they have now.
    pub fn drained(&self) -> BTreeSet<DeviceKey> {
        match self.driver.inventory() {
            Some(inventory) if !self.placement.drained.is_empty() => {
                inventory.with_instances(&self.placement.drained)
            }
            _ => BTreeSet::new(),
        }
    }

    /// The GPUs that the config keeps out of the pool.
    pub(super) fn withheld(&self) -> BTreeSet<DeviceKey> {
        let select = |inventory| selector::configured(&self.settings.exclude, inventory);
        self.driver.inventory().map(select).unwrap_or_default()
    }

    /// Tells jobs' owners of a GPU that has failed under them, or that they use beyond what they were given.
    fn warn_of_trouble(&mut self) {
        let is_any_lost =
            self.scheduler.accounts().any(|account| matches!(account.device.health, Health::Lost(_)));
        let cause_of_straying = if is_any_lost {
            "CUDA's numbers shift when a GPU is lost, which does no harm to a job with --uuids"
        } else {
            "does it set CUDA_VISIBLE_DEVICES itself?"
        };
        for account in self.scheduler.accounts() {
            let gpu = account.device.label();
            for holder in &account.holders {
                let Some(id) = holder.job() else { continue };
                let warning = match (holder.booked, failure_of(&account.device)) {
                    (None, _) => format!("it uses GPU {gpu}, which it was not given; {cause_of_straying}"),
                    (Some(_), Some(failure)) => failure,
                    (Some(booked), None) if holder.used > Some(booked) && !holder.whole => {
                        format!(
                            "it has used more than the {booked} that it booked; others were placed on that promise"
                        )
                    }
                    (Some(_), None) => continue,
                };
                self.jobs.warn(id, warning);
            }
        }
    }
}

fn failure_of(gpu: &Device) -> Option<String> {
    Some(format!("its GPU {} failed while it ran: {}", gpu.label(), gpu.health.problem()?))
}
