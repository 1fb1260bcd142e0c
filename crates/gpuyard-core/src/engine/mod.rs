//! The engine: every decision about jobs, as a deterministic state machine.
//!
//! [`Engine::handle`] takes an [`Event`] with its time, and gives [`Effect`]s. Whoever drives it carries those out in
//! order, and hands back any events that answer them until none is left. The daemon does so with real I/O, and
//! `tests/faults` in a seeded world where all of it can fail.
//!
//! A turn is any number of events, then `Schedule`, then `Flush`. What a crash must not take back, such as starting a
//! shim or acknowledging a job, is kept in [`commit::PendingCommit`] until the disk has what led to it.

mod accounting;
mod attempts;
mod bookings;
mod commands;
mod commit;
mod driver;
mod driver_limits;
mod effect;
mod endings;
mod event;
mod explain;
mod forecast;
mod groups;
mod growth;
mod guard;
mod guesses;
mod idleness;
mod invariants;
mod lifecycle;
mod moves;
mod placement;
mod reservations;
mod samples;
mod settings;
mod starts;
mod submissions;
mod updates;
mod users;
mod watch;

use std::collections::BTreeMap;

use self::accounting::Accounting;
use self::commit::PendingCommit;
pub use self::driver::Driver;
pub use self::effect::*;
pub use self::event::*;
pub use self::explain::Problems;
pub use self::forecast::{Forecast, PastJob, Prospect};
use self::groups::Groups;
use self::growth::GrowthRequests;
use self::guesses::Families;
use self::lifecycle::Intake;
use self::moves::Moves;
use self::placement::Placement;
pub use self::settings::{Instance, Settings};
use self::updates::WaitingUpdates;
pub use self::users::Users;
use self::watch::Watch;
use crate::job::{JobId, Jobs};
use crate::scheduler::Scheduler;
use crate::time::{Moment, Now};

pub struct Engine {
    instance: Instance,
    settings: Settings,
    /// Counts changes of the config, drains and reservations.
    settings_revision: u64,
    /// Gives tokens and UUIDs. A daemon's must be unguessable, and a simulation's is seeded.
    random: Box<dyn FnMut() -> u64>,
    started: Moment,
    /// The time of the latest event.
    now: Now,
    effects: Vec<Effect>,

    jobs: Jobs,
    intake: Intake,
    /// One for each job that has an attempt.
    watches: BTreeMap<JobId, Watch>,
    scheduler: Scheduler,
    driver: Driver,
    placement: Placement,
    moves: Moves,
    growth: GrowthRequests,
    updates: WaitingUpdates,
    families: Families,
    users: Users,
    groups: Groups,
    accounting: Accounting,
    pending: PendingCommit,
    /// The first rule of its own that the engine has been caught breaking.
    defect: Option<String>,
}

impl Engine {
    /// `last_id` is the highest id that the disk has.
    pub fn new(
        now: Now,
        instance: Instance,
        settings: Settings,
        last_id: JobId,
        random: Box<dyn FnMut() -> u64>,
    ) -> Self {
        Self {
            users: Users::new(instance.user.clone()),
            instance,
            settings,
            settings_revision: 0,
            random,
            started: now.steady,
            now,
            effects: Vec::new(),
            jobs: Jobs::default(),
            intake: Intake::new(last_id),
            watches: BTreeMap::new(),
            scheduler: Scheduler::default(),
            driver: Driver::default(),
            placement: Placement::default(),
            moves: Moves::default(),
            growth: GrowthRequests::new(),
            updates: WaitingUpdates::new(),
            families: Families::new(),
            groups: Groups::default(),
            accounting: Accounting::default(),
            pending: PendingCommit::default(),
            defect: None,
        }
    }

    pub fn handle(&mut self, now: Now, event: Event) -> Vec<Effect> {
        let has_jumped = now.offset != self.now.offset;
        self.now = now;
        if has_jumped {
            self.follow_clock();
        }
        match event {
            Event::Restore(job) => self.restore(job),
            Event::Configure(settings) => {
                self.settings_revision += 1;
                self.configure(*settings);
            }
            Event::User { identity, name } => self.users.introduce(identity, name),
            Event::UsageHistory(history) => self.recall_usage(&history),
            Event::Host(reading) => self.observe_host(reading),
            Event::Reading { asked, result } => self.driver.record(asked, result, now),
            Event::LimitedInDriver(limit, result) => self.take_driver_limit(limit, result),
            Event::DriverSought => self.driver.forget_answer(),
            Event::SelfTest(self_test) => self.moves.self_test = self_test,
            Event::Sample { jobs, processes } => self.take_sample(jobs, &processes),

            Event::Command { request, caller, command } => self.obey(request, caller, command),
            Event::Withdraw(request) => {
                self.moves.withdraw(request);
                self.growth.remove(&request);
                self.updates.remove(&request);
            }
            Event::ClientAttached(job) => self.client_attached(job),
            Event::ClientLeft(job) => self.client_left(job),
            Event::ClientUnseen(job) => self.client_unseen(job),
            Event::Audit { caller, action, detail, refusal } => {
                self.audit(caller, action, &detail, refusal.as_deref())
            }
            Event::Annotate(job, annotation) => self.annotate(job, annotation),

            Event::AttemptStirred(job) => self.check_attempt(job),
            Event::Attempt { token, news } => self.take_attempt_news(&token, news),

            Event::Tick => self.tick(),
            Event::Schedule => self.begin_pass(),
            Event::Surveyed(survey) => self.take_survey(survey),
            Event::Flush { has_witness } => self.flush(has_witness),
            Event::Committed(result) => self.take_commit(result),
            Event::Saved { request, setting } => {
                self.settings_revision += 1;
                self.apply_setting(request, setting);
            }
            Event::SettleBooks => self.settle_books(),
            Event::AllocationEnded => self.cancel_all("its Slurm allocation ended"),
            Event::Stopping => self.stop(),
        }
        self.pending.note_changes(self.jobs.has_unsaved(), now);
        std::mem::take(&mut self.effects)
    }

    /// When the next turn is due even if nothing happens, apart from ticks.
    pub fn next_wake(&self) -> Option<Moment> {
        let timers = [
            self.placement.next_wake(self.scheduler.has_news() || self.driver.has_news(), self.now),
            self.pending.due_at(),
            self.moves.next_wake(),
            self.watches.values().filter_map(|watch| watch.next_look(self.now)).min(),
        ];
        timers.into_iter().flatten().min()
    }

    pub fn jobs(&self) -> &Jobs {
        &self.jobs
    }

    /// A daemon that dies just before a move's commit, or just after that of its end, leaves a log that isn't needed.
    pub fn needs_move_log(&self, token: &str, ticket: u64) -> bool {
        let active_move = self.jobs.with_attempt(token).and_then(|job| job.active_move());
        active_move.is_some_and(|active_move| active_move.ticket == ticket)
    }

    pub fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    pub fn driver(&self) -> &Driver {
        &self.driver
    }

    pub fn users(&self) -> &Users {
        &self.users
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn now(&self) -> Now {
        self.now
    }

    fn configure(&mut self, settings: Settings) {
        self.settings = settings;
        self.update_host();
        self.show_accounts(self.scheduler.accounts().cloned().collect());
        self.update_shares();
    }

    fn tick(&mut self) {
        self.end_postponements();
        self.end_patience_with_growth();
        self.end_patience_with_updates();
        self.let_jobs_begin();
        self.poll_attempts();
        self.enforce_deadlines();
        self.update_shares();
        self.scheduler.approach_reservations();
        self.look_for_absent_clients();
        self.settle_books_if_due();
    }

    fn stop(&mut self) {
        self.placement.is_stopping = true;
        self.settle_books();
    }

    fn follow_clock(&mut self) {
        for id in self.attempt_ids() {
            let Some(job) = self.jobs.edit(id) else { continue };
            job.follow_clock(self.now.offset);
            if let Some(attempt) = job.attempt() {
                self.scheduler.regrant(id, attempt.grant.clone());
            }
        }
    }

    fn attempt_ids(&self) -> Vec<JobId> {
        self.watches.keys().copied().collect()
    }

    fn emit(&mut self, effect: Effect) {
        self.effects.push(effect);
    }

    fn log(&mut self, level: Level, message: impl Into<String>) {
        self.emit(Effect::Log(level, message.into()));
    }

    /// For the job's current attempt.
    fn act(&mut self, id: JobId, action: AttemptAction) {
        match self.jobs.get(id).and_then(|job| job.attempt()) {
            Some(attempt) => self.effects.push(Effect::Attempt { token: attempt.token.clone(), action }),
            None => self.note_defect(format!("job {id} has no attempt for {action:?}")),
        }
    }

    /// A daemon goes on, since its other jobs are worth more than a crash. A simulation stops.
    fn note_defect(&mut self, defect: String) {
        self.log(Level::Error, format!("this is a bug in gpuyard, so please report it: {defect}"));
        self.defect.get_or_insert(defect);
    }
}
