//! One run: a time of faults, and then a calm in which every job must end and leave nothing behind.

use std::fmt::Debug;
use std::rc::Rc;
use std::time::Duration;

use gpuyard_core::engine::{Engine, Event, HostReading, Instance, Settings};
use gpuyard_core::job::{Job, JobId, Origin};
use gpuyard_core::ledger::Tolerance;
use gpuyard_core::live::{Mask, SelfTest};
use gpuyard_core::moves;
use gpuyard_core::outcome::Cause;
use gpuyard_core::policy::enforcement::Overuse;
use gpuyard_core::policy::limits::{Caps, Team, UserLimits};
use gpuyard_core::scheduler::{self, QueuePolicy, Wait};
use gpuyard_core::time::{Moment, Now};
use gpuyard_core::units::{Bytes, MilliCpus, Millis};

use crate::checks::Disk;
use crate::daemon::{Crashed, Daemon};
use crate::dice::{Dice, Fault, Tally};
use crate::machine::Machine;
use crate::movers::Movers;
use crate::users::{self, USERS, Users};

const TURNS_WITH_FAULTS: usize = 600;
/// A failed resumption can be put off for over ten minutes.
const CALM_ENOUGH: Duration = Duration::from_secs(1800);
const MOST_CALM_TURNS: usize = 20_000;
const TICK: Duration = Duration::from_secs(1);

/// All but the daemon.
pub struct Surroundings {
    pub now: Now,
    pub dice: Dice,
    pub machine: Machine,
    pub movers: Movers,
    pub disk: Disk,
    pub users: Users,
    /// Of the times at which the engine was called.
    digest: u64,
}

pub struct World {
    around: Surroundings,
    daemon: Option<Daemon>,
    is_service: bool,
    settings: Settings,
    is_calm: bool,
}

impl Surroundings {
    pub fn pass_a_moment(&mut self) {
        self.now.steady = self.now.steady + Duration::from_micros(self.dice.random.u64(1..100));
        self.digest = self.digest.rotate_left(7) ^ self.now.steady.0.as_micros() as u64;
    }

    pub fn trace(&self, kind: &str, what: &impl Debug) {
        if self.dice.is_traced {
            let text: String = format!("{what:?}").chars().take(400).collect();
            println!("{:.4} {kind} {text}", self.now.steady.0.as_secs_f64());
        }
    }
}

fn draw_settings(dice: &mut Dice) -> Settings {
    let caps = [
        Caps { running: Some(2), ..Caps::default() },
        Caps { milli_gpus: Some(1000), ..Caps::default() },
        Caps { milli_gpus: Some(2500), running: Some(3), ..Caps::default() },
    ];
    let users = USERS
        .into_iter()
        .zip(caps)
        .map(|(uid, at_once)| (uid, UserLimits { at_once, ..UserLimits::default() }));
    let queue = if dice.chance(0.15) { QueuePolicy::Fifo } else { QueuePolicy::Default };
    Settings {
        scheduling: scheduler::Settings { queue, ..Default::default() },
        max_jobs: 100,
        max_running: 100,
        max_unbooked: 2,
        hold_under_pressure: true,
        grace: Millis(400),
        tolerance: Tolerance { memory: Bytes::gib(2), utilization_percent: 10 },
        exclude: Vec::new(),
        bind_cpus: true,
        boost: true,
        guard: Default::default(),
        sizes_by_default: false,
        rebalancing: moves::Settings { patience: Millis(300), cooldown: Millis(500), ..Default::default() },
        max_moves: 2,
        offers_live_moves: true,
        overuse: dice.pick([Overuse::Warn, Overuse::Move, Overuse::Stop]).unwrap(),
        reclaim_idle: None,
        stall_after: Millis::seconds(600),
        half_life: Millis::days(7),
        team: Team { users: users.collect(), ..Team::default() },
    }
}

impl World {
    pub fn new(seed: u64, is_traced: bool) -> Self {
        let mut dice = Dice::new(seed, is_traced);
        let is_service = dice.chance(0.5);
        let settings = draw_settings(&mut dice);
        let around = Surroundings {
            now: Now { steady: Moment(Duration::from_secs(100)), offset: 1_800_000_000_000 },
            machine: Machine::new(dice.random.usize(2..=4)),
            movers: Movers::default(),
            disk: Disk::default(),
            users: Users::new(is_service),
            digest: 0,
            dice,
        };
        Self { around, daemon: None, is_service, settings, is_calm: false }
    }

    /// Gives what happened, and a digest of the whole run.
    pub fn run(mut self) -> (Tally, u64) {
        for _ in 0..TURNS_WITH_FAULTS {
            self.inject_faults();
            self.step();
        }
        self.around.dice.stop_faults();
        self.is_calm = true;
        let deadline = self.around.now.steady + CALM_ENOUGH;
        let mut turns = 0;
        while !self.is_at_rest() {
            turns += 1;
            assert!(
                turns < MOST_CALM_TURNS && !self.around.now.has_reached(deadline),
                "not all has ended: {}",
                self.describe()
            );
            self.step();
        }
        self.check_nothing_is_left();
        (self.around.dice.tally, self.around.digest)
    }

    fn inject_faults(&mut self) {
        let Surroundings { now, dice, machine, movers, users, disk, .. } = &mut self.around;
        machine.inject_faults(*now, self.is_service, dice);
        if dice.strikes(Fault::ClockJumps) {
            now.offset += dice.pick([1, 60_000, 86_400_000]).unwrap() * dice.random.i64(-300..300).max(-30);
        }
        if let Some(pid) = dice.pick(users.clients.keys().copied())
            && disk.live.values().any(|job| client_of(job) == Some(pid))
            && dice.strikes(Fault::ClientKilled)
        {
            users.clients.remove(&pid);
        }
        if dice.strikes(Fault::PowerCut) {
            machine.cut_power(dice);
            movers.cut_power();
            users.clients.clear();
            self.bury_daemon();
        }
    }

    fn bury_daemon(&mut self) {
        self.daemon = None;
        self.around.users.lose_connections();
    }

    fn step(&mut self) {
        if self.daemon.is_none() && self.around.dice.strikes(Fault::LongOutage) {
            let back = self.around.now.steady + self.around.dice.millis(1000..30_000);
            while !self.around.now.has_reached(back) {
                self.pass_time();
            }
        }
        self.pass_time();
        let result = match self.daemon.take() {
            Some(mut daemon) => self.turn(&mut daemon).map(|()| daemon),
            None => self.start_daemon(),
        };
        match result {
            Ok(daemon) => self.daemon = Some(daemon),
            Err(Crashed) => self.bury_daemon(),
        }
    }

    /// Until the next thing that happens. A daemon may wake late, and a dead one is away for a while.
    fn pass_time(&mut self) {
        let Surroundings { now, dice, machine, movers, disk, .. } = &mut self.around;
        let mut wakes = vec![machine.next_step(), movers.next_step()];
        if let Some(daemon) = &self.daemon {
            wakes.extend([
                daemon.engine.next_wake(),
                Some(daemon.next_tick),
                daemon.question.as_ref().map(|(_, due, _)| *due),
            ]);
        }
        if !self.is_calm || self.daemon.is_none() {
            wakes.push(Some(now.steady + dice.millis(1..200)));
        }
        let wake = wakes.into_iter().flatten().min().unwrap().max(now.steady);
        now.steady = wake + if self.is_calm { dice.millis(0..100) } else { dice.millis(0..20) };
        for pid in machine.advance(*now, dice) {
            if let Some((job, _)) = machine.processes.get(&pid).and_then(|process| process.attempt.as_ref()) {
                disk.check_start(*job, machine);
            }
        }
        movers.advance(machine, *now, dice);
        disk.check_processes(machine);
    }

    fn start_daemon(&mut self) -> Result<Daemon, Crashed> {
        let around = &mut self.around;
        let instance =
            Instance { is_service: self.is_service, user: users::name(0), boot_id: around.machine.boot_id() };
        let last_id = around.disk.jobs.keys().last().copied().unwrap_or(JobId(0));
        let mut random = around.dice.random.fork();
        let engine = Engine::new(
            around.now,
            instance,
            self.settings.clone(),
            last_id,
            Box::new(move || random.u64(..)),
        );
        let mut daemon = Daemon::new(engine, around.now.steady);

        let mut events: Vec<_> = USERS
            .into_iter()
            .map(|uid| Event::User { identity: users::identity(uid), name: users::name(uid) })
            .collect();
        // Going through the stored form is slow, so only some restarts do.
        let is_reread = around.dice.chance(0.1);
        events.extend(
            around
                .disk
                .live
                .values()
                .map(|job| Event::Restore(if is_reread { reread(job) } else { job.clone() })),
        );
        events.extend(
            around
                .disk
                .settings
                .iter()
                .map(|setting| Event::Saved { request: None, setting: setting.clone() }),
        );
        events.push(Event::Host(HostReading {
            cpus: MilliCpus::cores(16),
            ram: None,
            capacity: (100, String::new()),
        }));
        events.push(Event::SelfTest(Ok(SelfTest {
            driver_version: "580".to_owned(),
            masks: vec![Mask::Number],
            limit: None,
        })));
        daemon.dispatch(around, events)?;

        let engine = &daemon.engine;
        around.machine.records.retain(|token, _| engine.jobs().with_attempt(token).is_some());
        around.movers.0.retain(|(token, ticket), _| engine.needs_move_log(token, *ticket));
        around.machine.guards.ledgers.retain(|token, _| engine.jobs().with_attempt(token).is_some());
        around.machine.exited.clear();
        Ok(daemon)
    }

    fn turn(&mut self, daemon: &mut Daemon) -> Result<(), Crashed> {
        let around = &mut self.around;
        for token in std::mem::take(&mut around.machine.exited) {
            if let Some(job) =
                daemon.engine.jobs().with_attempt(&token).filter(|_| daemon.connected.contains(&token))
            {
                daemon.dispatch(around, [Event::AttemptStirred(job.id)])?;
            }
        }
        if let Some((asked, _, result)) = daemon.question.take_if(|(_, due, _)| around.now.has_reached(*due))
        {
            daemon.dispatch(around, [Event::Reading { asked, result }])?;
        }
        let ticked = around.now.has_reached(daemon.next_tick);
        if ticked {
            daemon.next_tick = around.now.steady + TICK;
            daemon.wants_reading |= daemon.question.is_none();
            daemon.dispatch(around, [Event::Tick])?;
        }
        serve_foreground_clients(daemon, around)?;
        let Surroundings { now, dice, machine, disk, users, .. } = around;
        let commands = match self.is_calm {
            true => users.let_everything_go_on(&daemon.engine, disk, machine.gpus.len(), dice),
            false if dice.chance(0.6) => Vec::from_iter(users.act(&daemon.engine, disk, machine, *now, dice)),
            false => Vec::new(),
        };
        daemon.dispatch(around, commands)?;

        daemon.dispatch(around, [Event::Schedule])?;
        let has_witness = around.dice.chance(0.5);
        daemon.dispatch(around, [Event::Flush { has_witness }])?;
        if daemon.engine.jobs().unsaved_ids().next().is_none() {
            around.disk.check_is_up_to_date(&daemon.engine);
        }
        if ticked
            && daemon
                .engine
                .jobs()
                .live()
                .any(|job| matches!(daemon.engine.wait_of(job.id), Some(Wait::Quota(..))))
        {
            around.dice.note("waited for a quota");
        }
        if std::mem::take(&mut daemon.wants_reading)
            || (daemon.question.is_none() && !daemon.driver_limits.is_empty())
        {
            around.pass_a_moment();
            let result = if around.dice.strikes(Fault::DriverFails) {
                Err("no answer".to_owned())
            } else {
                for limit in std::mem::take(&mut daemon.driver_limits) {
                    around.dice.note("limited in the driver");
                    around.machine.guards.limit_in_driver(&limit);
                    daemon.dispatch(around, [Event::LimitedInDriver(limit, Ok(()))])?;
                }
                Ok(around.machine.read(around.now))
            };
            daemon.question =
                Some((around.now.steady, around.now.steady + around.dice.millis(1..30), result));
        }
        Ok(())
    }

    fn is_at_rest(&self) -> bool {
        let is_idle = |daemon: &Daemon| {
            daemon.engine.jobs().is_empty() && daemon.engine.scheduler().leaving().next().is_none()
        };
        self.daemon.as_ref().is_some_and(|daemon| is_idle(daemon) && daemon.engine.next_wake().is_none())
            && self.around.users.requests.is_empty()
    }

    fn describe(&self) -> String {
        let Some(Daemon { engine, .. }) = &self.daemon else { return "no daemon runs".to_owned() };
        let describe = |job: &Job| {
            format!(
                "job {} is {}: {:?}",
                job.id,
                job.label(),
                engine.describe(job, engine.wait_of(job.id).as_ref())
            )
        };
        let jobs: Vec<_> = engine.jobs().all().map(describe).collect();
        format!("{jobs:#?}, {:?}, {:?}", self.around.machine.processes, self.around.users.requests)
    }

    fn check_nothing_is_left(&self) {
        let Surroundings { machine, movers, disk, users, .. } = &self.around;
        let daemon = self.daemon.as_ref().unwrap();
        for id in &users.acknowledged {
            assert!(disk.jobs[id].has_ended(), "job {id} was forgotten before its end");
        }
        assert!(
            machine.processes.values().all(|process| process.attempt.is_none()),
            "a job's process is left"
        );
        assert_eq!(daemon.tracked.first(), None, "an attempt still has its claim");
        assert_eq!(machine.records.keys().next(), None, "a record is left");
        assert_eq!(movers.0.keys().next(), None, "a move's log is left");
        assert_eq!(daemon.engine.live_groups().next(), None, "a group is left");
    }
}

fn client_of(job: &Job) -> Option<u32> {
    if let Origin::Foreground { client, .. } = job.origin { Some(client.pid) } else { None }
}

fn reread(job: &Job) -> Rc<Job> {
    let mut stored: Job = serde_json::from_str(&serde_json::to_string(job).unwrap()).unwrap();
    stored.dependencies.clone_from(&job.dependencies);
    Rc::new(stored)
}

/// Each `run` takes the attempts that it is offered, and takes its job with it when it dies.
fn serve_foreground_clients(daemon: &mut Daemon, around: &mut Surroundings) -> Result<(), Crashed> {
    let ids: Vec<_> =
        daemon.engine.jobs().live().filter(|job| job.is_foreground()).map(|job| job.id).collect();
    for id in ids {
        let Some(job) = daemon.engine.jobs().get(id).filter(|job| !job.has_ended()).cloned() else {
            continue;
        };
        let token = job.attempt().map(|attempt| attempt.token.as_str());
        let process = token
            .and_then(|token| around.machine.pid_of(token))
            .and_then(|pid| around.machine.processes.get_mut(&pid));
        let is_offered = daemon.engine.is_offered(id);
        let event = match (around.users.clients.get(&client_of(&job).unwrap()), process) {
            (None, process) if job.cancelling().is_none() => {
                if let Some(process) = process {
                    process.stop_by(around.now.steady, Cause::ClientGone);
                }
                Event::ClientLeft(id)
            }
            (Some(false), Some(process)) if is_offered && process.has_begun() => Event::AttemptStirred(id),
            (Some(false), None)
                if is_offered && token.is_some_and(|token| daemon.orders.contains_key(token)) =>
            {
                around.dice.note("run started");
                daemon.spawn_shim(around, &job);
                continue;
            }
            (Some(false), None) if token.is_none() && around.dice.chance(0.3) => Event::ClientAttached(id),
            _ => continue,
        };
        daemon.dispatch(around, [event])?;
    }
    Ok(())
}
