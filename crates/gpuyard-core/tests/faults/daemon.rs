//! Stands in for the daemon's I/O: it carries out the engine's effects on the simulated machine, and may die between any two.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use gpuyard_core::engine::{
    AttemptAction, AttemptNews, Effect, Engine, Event, Exit, Inspection, MoverStatus, Processes, ShimOrder,
    StartFault, Survey,
};
use gpuyard_core::guard::DriverLimit;
use gpuyard_core::inventory::{DeviceKey, Inventory};
use gpuyard_core::job::{Job, JobId, JobState};
use gpuyard_core::outcome::Cause;
use gpuyard_core::process::JobCgroup;
use gpuyard_core::scheduler::Wait;
use gpuyard_core::time::Moment;

use crate::dice::Fault;
use crate::machine::{Process, Record, Shim, process_id};
use crate::world::Surroundings;
use crate::{guards, users};

/// A pass that saves a setting starts nothing, and a job may come back to the queue just after its turn.
const MOST_IDLE_PASSES: u32 = 5;

/// The daemon has died, and with it all that was only in its memory.
pub struct Crashed;

pub struct Daemon {
    pub engine: Engine,
    /// The tokens of the attempts that it has prepared or reattached, and not yet released.
    pub tracked: BTreeSet<String>,
    /// Those whose shims' pipes it holds.
    pub connected: BTreeSet<String>,
    /// Those whose records could not be read at the last try.
    unreadable: BTreeSet<String>,
    /// The GPUs of those that are prepared or on offer.
    pub orders: BTreeMap<String, Vec<DeviceKey>>,
    pub wants_reading: bool,
    /// Those that the driver is given with its next question.
    pub driver_limits: Vec<DriverLimit>,
    /// When the driver was asked, when it answers, and what.
    pub question: Option<(Moment, Moment, Result<Inventory, String>)>,
    pub next_tick: Moment,
    /// How many passes in a row have left each job "about to start".
    passed_over: BTreeMap<JobId, u32>,
}

impl Daemon {
    pub fn new(engine: Engine, now: Moment) -> Self {
        Self {
            engine,
            tracked: BTreeSet::new(),
            connected: BTreeSet::new(),
            unreadable: BTreeSet::new(),
            orders: BTreeMap::new(),
            wants_reading: true,
            driver_limits: Vec::new(),
            question: None,
            next_tick: now,
            passed_over: BTreeMap::new(),
        }
    }

    pub fn dispatch(
        &mut self,
        world: &mut Surroundings,
        events: impl IntoIterator<Item = Event>,
    ) -> Result<(), Crashed> {
        let mut events: VecDeque<_> = events.into_iter().collect();
        while let Some(event) = events.pop_front() {
            world.pass_a_moment();
            world.trace("event", &event);
            let may_give_gpus = matches!(event, Event::Surveyed(Survey { has_lock: true, .. }));
            let effects = self.engine.handle(world.now, event);
            self.engine.check_invariants().unwrap();
            if may_give_gpus {
                self.check_nobody_waits_for_nothing();
            }
            for effect in effects {
                // These two leave no trace that outlives a daemon.
                if !matches!(effect, Effect::Log(..) | Effect::ReadDriver) && world.dice.strikes(Fault::Crash)
                {
                    return Err(Crashed);
                }
                world.trace("  effect", &effect);
                events.extend(self.perform(world, effect));
            }
            world.disk.check_processes(&world.machine);
        }
        Ok(())
    }

    fn check_nobody_waits_for_nothing(&mut self) {
        let before = std::mem::take(&mut self.passed_over);
        for id in self.engine.scheduler().order() {
            if self.engine.wait_of(id) == Some(Wait::Starting) {
                let passes = before.get(&id).unwrap_or(&0) + 1;
                assert!(
                    passes <= MOST_IDLE_PASSES,
                    "job {id} could start, and pass after pass leaves it waiting"
                );
                self.passed_over.insert(id, passes);
            }
        }
    }

    fn perform(&mut self, world: &mut Surroundings, effect: Effect) -> Vec<Event> {
        let Surroundings { machine, disk, users, dice, .. } = world;
        match effect {
            Effect::ReadDriver => self.wants_reading |= self.question.is_none(),
            Effect::LimitInDriver(limit) => self.driver_limits.push(limit),
            Effect::Survey { lock } => {
                let has_lock = lock && !dice.strikes(Fault::LockIsTaken);
                let attempts =
                    self.engine.started_jobs().map(|job| (job.id, processes(world, job))).collect();
                let counts = self
                    .engine
                    .started_jobs()
                    .filter_map(|job| Some((job.id, guards::counts(&world.machine, job)?)))
                    .collect();
                return vec![Event::Surveyed(Survey { has_lock, claims: Vec::new(), attempts, counts })];
            }
            Effect::Attempt { token, action } => {
                let news = self.act(world, &token, action);
                return news.into_iter().map(|news| Event::Attempt { token: token.clone(), news }).collect();
            }
            Effect::FindClient(job, client) if !users.clients.contains_key(&client.pid) => {
                return vec![Event::ClientLeft(job)];
            }
            Effect::Commit(_) if dice.strikes(Fault::CommitFails) => {
                return vec![Event::Committed(Err("the disk is full".to_owned()))];
            }
            Effect::Commit(changes) => {
                let has_waited =
                    |job: &&Rc<Job>| disk.live.get(&job.id).is_none_or(|stored| !stored.state().is_placed());
                let started: Vec<_> =
                    changes.jobs.iter().filter(|job| job.state().is_placed()).filter(has_waited).collect();
                let has_grown = |job: &&Rc<Job>| {
                    disk.live.get(&job.id).is_some_and(|stored| {
                        stored.runs_undisturbed()
                            && job.runs_undisturbed()
                            && stored.restarts == job.restarts
                            && stored.booked() < job.booked()
                    })
                };
                let grown: Vec<_> = changes.jobs.iter().filter(has_grown).collect();
                disk.commit(&changes, machine, dice);
                machine.guards.check_limits(disk);
                for job in &started {
                    if job.guess.as_ref().is_some_and(|guess| guess.estimate().is_some()) {
                        dice.note("sized by a guess");
                    }
                    if job.guess.as_ref().is_some_and(|guess| guess.has_been_too_low) {
                        dice.note("guessed too low");
                    }
                }
                if !grown.is_empty() {
                    dice.note("booking grown");
                }
                for job in started.into_iter().chain(grown) {
                    if let Some(uid) = job.uid() {
                        disk.check_quota(job, &self.engine.settings().team.limits(uid).at_once);
                    }
                }
                return vec![Event::Committed(Ok(()))];
            }
            Effect::Save(request, setting) => {
                disk.settings.push(setting.clone());
                disk.check_reservations(self.engine.now().wall());
                return vec![Event::Saved { request, setting }];
            }
            Effect::Annotate(job, annotation) => {
                return Vec::from_iter(
                    disk.jobs.get(&job).map(|job| Event::Annotate(job.clone(), annotation)),
                );
            }
            Effect::Reply(request, reply) => users.take_reply(request, reply, machine, disk, dice),
            Effect::Notify(notification) => {
                assert!(
                    disk.jobs[&notification.job.id].has_ended(),
                    "an end was announced before it was on disk"
                );
            }
            Effect::StatesChanged(changes) => {
                for change in changes {
                    assert_eq!(
                        disk.jobs[&change.job].label(),
                        change.state,
                        "a change was told before it was on disk"
                    );
                }
            }
            Effect::Log(..)
            | Effect::FindClient(..)
            | Effect::Archived(_)
            | Effect::ReopenLog(_)
            | Effect::LackOfSpace(_) => {}
        }
        Vec::new()
    }

    fn act(&mut self, world: &mut Surroundings, token: &str, action: AttemptAction) -> Vec<AttemptNews> {
        let Surroundings { machine, movers, disk, dice, now, .. } = world;
        match action {
            AttemptAction::Prepare { job, grant, .. } => {
                assert!(self.tracked.insert(token.to_owned()));
                // A move has chosen its place earlier, and an adopted process has had its own all along.
                let was_moving = disk.live.get(&job.id).is_some_and(|stored| stored.active_move().is_some());
                if !was_moving && job.active_move().is_none() && job.adopted().is_none() {
                    disk.check_place(&job, &grant, self.engine.now().wall(), dice);
                }
                let cgroup =
                    JobCgroup { folders: vec![token.to_owned()], is_version_2: true, ..JobCgroup::default() };
                let mut news = Vec::from_iter(job.owner.as_ref().map(|_| AttemptNews::Confined(cgroup)));
                if job.adopted().is_none() {
                    self.orders.insert(token.to_owned(), grant.devices().cloned().collect());
                    machine.records.insert(token.to_owned(), Record::Empty);
                    machine.guards.prepare(token, &job, &grant);
                    news.extend(start_failure(world));
                }
                return news;
            }
            AttemptAction::Reattach(_) => assert!(self.tracked.insert(token.to_owned())),
            AttemptAction::Release { void } => {
                assert!(self.tracked.remove(token), "attempt {token} was released twice");
                if void && let Inspection::Void = machine.inspect(token, Default::default()) {
                    dice.note("attempt voided");
                }
                let process = machine.pid_of(token).map(|pid| &machine.processes[&pid]);
                assert!(
                    process.is_none_or(|process| !process.has_begun()),
                    "attempt {token} was released while it ran"
                );
                self.connected.remove(token);
                self.orders.remove(token);
            }
            AttemptAction::Discard => {
                assert!(
                    disk.with_attempt(token).is_none(),
                    "attempt {token} lost its record while the disk named it"
                );
                machine.records.remove(token);
                machine.guards.ledgers.remove(token);
            }
            AttemptAction::WriteMoveOrder { ticket, .. } if dice.strikes(Fault::MoveOrderFails) => {
                return vec![AttemptNews::MoveOrderFailed { ticket, problem: "the disk is full".to_owned() }];
            }
            AttemptAction::WriteMoveOrder { ticket, task, .. } => movers.write_order(token, ticket, *task),
            AttemptAction::PollMover { ticket, may_start } => {
                let status = movers.poll(token, ticket, may_start, *now, dice);
                if let MoverStatus::Idle { started: true, .. } = status {
                    let stored = disk.with_attempt(token).and_then(|job| job.active_move());
                    assert!(
                        stored.is_some_and(|stored| stored.ticket == ticket),
                        "a mover was started before its move was on disk"
                    );
                }
                return vec![AttemptNews::Mover { ticket, status }];
            }
            AttemptAction::SetLimits(limits) => {
                machine.guards.set_limits(token, &limits);
                machine.guards.check_limits(disk);
            }
            AttemptAction::DiscardMoveLog { ticket } => _ = movers.0.remove(&(token.to_owned(), ticket)),
            action => {
                if let Some(job) = self.engine.jobs().with_attempt(token).cloned() {
                    assert!(self.tracked.contains(token));
                    return Vec::from_iter(self.act_on_processes(world, token, &job, action));
                }
            }
        }
        Vec::new()
    }

    fn act_on_processes(
        &mut self,
        world: &mut Surroundings,
        token: &str,
        job: &Job,
        action: AttemptAction,
    ) -> Option<AttemptNews> {
        let pid = pid_of(world, job);
        let Surroundings { machine, movers, disk, dice, now, .. } = world;
        let risk = movers.risk(token, job.active_move().map(|active_move| active_move.ticket));
        match action {
            AttemptAction::Launch => {
                assert!(
                    disk.with_attempt(token).is_some(),
                    "attempt {token} was launched before it was on disk"
                );
                if job.adopted().is_none() && !job.is_foreground() {
                    if let Some(failure) = start_failure(world) {
                        return Some(failure);
                    }
                    self.spawn_shim(world, job);
                    self.connected.insert(token.to_owned());
                }
                return Some(AttemptNews::Launched);
            }
            AttemptAction::Inspect => {
                let had_shim = self.connected.remove(token);
                self.orders.remove(token);
                self.unreadable.remove(token);
                if dice.strikes(Fault::RecordUnreadable) {
                    self.unreadable.insert(token.to_owned());
                    return Some(AttemptNews::Inspected(Inspection::Unreadable));
                }
                return Some(match machine.inspect(token, risk) {
                    Inspection::Void if had_shim => AttemptNews::StartFailed {
                        cause: "no shim took it".to_owned(),
                        fault: StartFault::Host,
                    },
                    inspection => {
                        if let Inspection::Running { .. } = inspection {
                            self.connected.insert(token.to_owned());
                        }
                        AttemptNews::Inspected(inspection)
                    }
                });
            }
            AttemptAction::Order(order) if self.connected.contains(token) => {
                if order == ShimOrder::Move {
                    let stored = disk.with_attempt(token).map(|job| job.label());
                    assert_eq!(
                        stored,
                        Some(JobState::Moving),
                        "a job was stopped before its move was on disk"
                    );
                }
                machine.order(token, order, *now, dice);
            }
            AttemptAction::Search { .. } | AttemptAction::Salvage => {
                self.connected.remove(token);
                // A user can keep their record from the service, so at its deadline that gives up on it.
                if self.unreadable.contains(token)
                    && job.owner.is_some()
                    && (job.is_stopping() || job.request.time.is_some())
                {
                    machine.work.entry(job.id).and_modify(|work| work.has_recorded_success = false);
                }
                if pid.is_some() {
                    return Some(AttemptNews::OrphansRemain);
                }
                let exit = job
                    .adopted()
                    .filter(|_| matches!(action, AttemptAction::Search { .. }) && dice.chance(0.5));
                return Some(AttemptNews::OrphansGone {
                    exit: exit.map(|_| Exit { code: 0, signal: None }),
                    log_bytes: None,
                    risk,
                });
            }
            // A process may ignore the signal.
            AttemptAction::AskToSave(_) if dice.chance(0.7) => {
                dice.note("orphans asked to save");
                machine.processes.get_mut(&pid?)?.stop_by(now.steady + dice.millis(0..300), Cause::Cancelled);
            }
            AttemptAction::Kill => {
                machine.processes.get_mut(&pid?)?.shim = Shim::Gone;
                machine.kill(pid?, *now);
            }
            _ => {}
        }
        None
    }

    /// For an attempt whose order it has.
    pub fn spawn_shim(&mut self, world: &mut Surroundings, job: &Job) {
        let token = job.attempt().unwrap().token.clone();
        let begins_at = world.now.steady + world.dice.millis(0..5);
        let work = &world.machine.work[&job.id];
        let process = Process {
            gpus: self.orders.remove(&token).unwrap(),
            attempt: Some((job.id, token)),
            user: users::name(job.uid().unwrap_or(0)),
            memory: work.memory,
            shim: Shim::Starting(begins_at),
            is_frozen: false,
            ends_at: begins_at + work.left,
            stops: job
                .request
                .time
                .map(|limit| (begins_at + (limit - job.time_spent).as_duration(), Cause::TimeLimit)),
        };
        world.machine.spawn(process);
    }
}

fn start_failure(world: &mut Surroundings) -> Option<AttemptNews> {
    if !world.dice.strikes(Fault::StartFails) {
        return None;
    }
    let fault = world.dice.pick([StartFault::Host, StartFault::Shortage, StartFault::Owner])?;
    Some(AttemptNews::StartFailed { cause: "it can't be spawned".to_owned(), fault })
}

/// `None` unless the job's process lives.
fn pid_of(world: &Surroundings, job: &Job) -> Option<u32> {
    match job.adopted() {
        Some(process) => Some(process.pid).filter(|pid| world.machine.processes.contains_key(pid)),
        None => {
            world.machine.pid_of(&job.attempt()?.token).filter(|pid| world.machine.processes[pid].has_begun())
        }
    }
}

fn processes(world: &Surroundings, job: &Job) -> Processes {
    let pid = pid_of(world, job);
    let record = job.attempt().and_then(|attempt| world.machine.records.get(&attempt.token));
    Processes {
        roots: Some(Vec::from_iter(pid)),
        shim: pid.map(process_id),
        has_started: job.adopted().is_some() || matches!(record, Some(Record::Started | Record::Ended(_))),
        client_is_stopped: false,
        image_is_gone: job.image().is_some() && pid.is_none(),
    }
}
