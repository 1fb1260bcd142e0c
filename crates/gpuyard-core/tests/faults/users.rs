//! The people who submit and steer jobs, and their `gpuyard run` commands.

use std::collections::BTreeMap;
use std::rc::Rc;

use gpuyard_core::engine::{
    Answer, Blocker, Command, Engine, Event, NewJobs, NewReservation, Reply, RequestId, Variant,
};
use gpuyard_core::identity::Identity;
use gpuyard_core::job::{
    Change, Dependencies, Job, JobId, JobState, Mem, MoveCommand, MoveMethod, NotifyEvent, Options, Origin,
    Precedent, Subscription, Update,
};
use gpuyard_core::policy::amendment::{self, Selection};
use gpuyard_core::policy::outcome::never_succeeded;
use gpuyard_core::policy::sizing::{Estimate, Run, Signature};
use gpuyard_core::rejection::{ErrorCode, Rejection};
use gpuyard_core::request::{Auto, Request};
use gpuyard_core::reservation::Beneficiary;
use gpuyard_core::time::Now;
use gpuyard_core::units::{Bytes, Millis};

use crate::checks::Disk;
use crate::dice::Dice;
use crate::guards;
use crate::machine::{Machine, Process, Shim, Work, key, process_id};

pub const USERS: [u32; 3] = [1, 2, 3];
/// Few enough that each gets to run while the faults last.
const MOST_LIVE_JOBS: usize = 7;

pub struct Users {
    is_service: bool,
    last_request: u64,
    /// Each that the daemon owes an answer, with a submission's work.
    pub requests: BTreeMap<RequestId, Vec<Work>>,
    /// The jobs that they have been told are accepted.
    pub acknowledged: Vec<JobId>,
    numbered: BTreeMap<RequestId, JobId>,
    /// The pid of each `run` that lives, and whether it is stopped.
    pub clients: BTreeMap<u32, bool>,
}

pub fn identity(uid: u32) -> Identity {
    Identity { uid, gid: uid, groups: Vec::new() }
}

pub fn name(uid: u32) -> String {
    format!("user{uid}")
}

fn find(engine: &Engine, disk: &Disk, id: JobId) -> Result<Rc<Job>, Rejection> {
    let job = engine.jobs().get(id).or(disk.jobs.get(&id));
    job.cloned().ok_or_else(|| Rejection::new(ErrorCode::NotFound, "no such job"))
}

/// Its command's history may be too low.
fn variant(number: usize, dice: &mut Dice) -> Variant {
    let run = Run {
        job: JobId(0),
        peak: Bytes::gib(dice.random.u64(5..45)),
        busy_percent: dice.random.u32(..=100),
        is_complete: true,
    };
    Variant {
        signature: Some(Signature::of(&"/".into(), &[number.to_string().as_str().into()], 1)),
        history: Estimate::of([run]).filter(|_| dice.chance(0.6)),
        ..Variant::default()
    }
}

impl Users {
    pub fn new(is_service: bool) -> Self {
        Self {
            is_service,
            last_request: 0,
            requests: BTreeMap::new(),
            acknowledged: Vec::new(),
            numbered: BTreeMap::new(),
            clients: BTreeMap::new(),
        }
    }

    fn ask(&mut self, caller: Option<Identity>, command: Command, work: Vec<Work>) -> Event {
        self.last_request += 1;
        let request = RequestId(self.last_request);
        self.requests.insert(request, work);
        Event::Command { request, caller, command }
    }

    pub fn lose_connections(&mut self) {
        self.requests.clear();
        self.numbered.clear();
    }

    pub fn take_reply(
        &mut self,
        request: RequestId,
        reply: Reply,
        machine: &mut Machine,
        disk: &Disk,
        dice: &mut Dice,
    ) {
        assert!(self.requests.contains_key(&request), "{reply:?} came after the last reply");
        match reply {
            Reply::Notice(_) | Reply::Accepted => return,
            Reply::Numbered(first) => {
                self.numbered.insert(request, first);
                machine.work.extend((first.0..).map(JobId).zip(self.requests[&request].clone()));
                return;
            }
            Reply::Refused(_) => {
                if let Some(first) = self.numbered.remove(&request) {
                    assert!(!disk.jobs.contains_key(&first), "job {first} was refused, and is on disk");
                    dice.note("submission refused");
                }
            }
            Reply::Done(Answer::Submitted(last)) => {
                for id in (self.numbered.remove(&request).unwrap().0..=last.0).map(JobId) {
                    assert!(disk.jobs.contains_key(&id), "job {id} was acknowledged before it was on disk");
                    self.acknowledged.push(id);
                }
            }
            Reply::Done(Answer::Reserved(id)) => assert!(
                disk.reservations().last_id >= id,
                "reservation {id} was acknowledged before it was on disk"
            ),
            Reply::Done(_) => {}
        }
        self.requests.remove(&request);
    }

    /// What somebody does next, if anything.
    pub fn act(
        &mut self,
        engine: &Engine,
        disk: &Disk,
        machine: &mut Machine,
        now: Now,
        dice: &mut Dice,
    ) -> Option<Event> {
        let has_room = engine.jobs().len() < MOST_LIVE_JOBS;
        let gpus = machine.gpus.len() as u32;
        let live = dice.pick(engine.jobs().live().map(|job| job.id));
        let command = match dice.random.u8(..81) {
            78 | 79 => {
                let uid = dice.pick(USERS).filter(|_| self.is_service).unwrap_or(dice.random.u32(..2));
                let from = now.wall() + dice.millis(0..8000).into();
                Command::Reserve(NewReservation {
                    ticket: dice.random.u64(..),
                    beneficiary: Beneficiary::User { uid, name: name(uid) },
                    gpus: dice.random.u32(1..3),
                    models: Vec::new(),
                    from,
                    until: from + dice.millis(500..6000).into(),
                })
            }
            80 => Command::Unreserve { id: dice.pick(engine.reservations())?.id, again: false },
            0..14 if has_room => return Some(self.submit(engine, disk, machine, dice)),
            14 => Command::Cancel { jobs: vec![live?], reason: None },
            15 | 16 => {
                let change =
                    dice.pick([Change::Hold, Change::Release, Change::Priority(-1), Change::Priority(1)])?;
                return self.amend(engine, disk, live?, change);
            }
            17 | 18 if has_room => {
                let failed =
                    dice.pick(disk.jobs.values().rev().take(8).filter(|job| job.has_ended_badly()))?;
                return self.amend(engine, disk, failed.id, Change::Rerun).inspect(|_| dice.note("rerun"));
            }
            19..32 | 40..60 => {
                let movable = engine
                    .jobs()
                    .live()
                    .filter(|job| job.options.means != MoveMethod::Never && !job.is_held());
                let job =
                    dice.pick(movable.filter(|job| job.attempt().is_some() || job.suspension().is_some()))?;
                let to = vec![dice.random.u32(..gpus)];
                let command = match job.suspension() {
                    Some(_) => MoveCommand::Resume,
                    None => dice.pick([
                        MoveCommand::Move(Vec::new()),
                        MoveCommand::Move(to),
                        MoveCommand::Suspend,
                    ])?,
                };
                Command::Move {
                    job: find(engine, disk, job.id).ok()?,
                    command,
                    ticket: dice.random.u64(..),
                    again: false,
                }
            }
            32 | 33 => Command::Drain { gpus: vec![dice.random.u32(..gpus)], undo: dice.chance(0.7) },
            34 => Command::Close(Some(dice.millis(0..4000).into()).filter(|_| dice.chance(0.15))),
            35 => dice.pick([Command::Rebalance, Command::Plan])?,
            60..72 => guards::allocate(machine, dice)?,
            72..78 => {
                let mem = [Mem::Size(Bytes::gib(dice.random.u64(1..70))), Mem::Auto, Mem::Whole];
                let update = Update {
                    gpus: Some(dice.random.u32(..3)).filter(|_| dice.chance(0.1)),
                    mem: dice.pick(mem).filter(|_| dice.chance(0.5)),
                    time: Some(dice.millis(500..20_000).into()).filter(|_| dice.chance(0.5)),
                    begin: Some(now.wall() + dice.millis(0..2000).into()).filter(|_| dice.chance(0.1)),
                    ..Update::default()
                };
                Command::Update { jobs: vec![(live?, Precedent::default())], update: Box::new(update) }
            }
            36 | 37 => return self.work_outside(machine, now, dice),
            38 if has_room => return self.adopt(engine, machine, dice),
            39 => {
                let is_stopped = dice.pick(self.clients.values_mut())?;
                *is_stopped = !*is_stopped;
                return None;
            }
            _ => return None,
        };
        Some(self.ask(None, command, Vec::new()))
    }

    fn amend(&mut self, engine: &Engine, disk: &Disk, job: JobId, change: Change) -> Option<Event> {
        let blocked = disk
            .jobs
            .values()
            .filter(|other| other.id > job && other.blocked_by().is_some())
            .map(|other| other.id);
        let selection = Selection { jobs: &[job], strict: true, again: false };
        let jobs =
            amendment::choose(selection, change, blocked.collect(), |id| find(engine, disk, id)).ok()?;
        Some(self.ask(None, Command::Amend { jobs, change }, Vec::new()))
    }

    fn caller(&self, dice: &mut Dice) -> Option<Identity> {
        dice.pick(USERS).filter(|_| self.is_service).map(identity)
    }

    fn submit(&mut self, engine: &Engine, disk: &Disk, machine: &mut Machine, dice: &mut Dice) -> Event {
        let method = dice.pick([MoveMethod::Never, MoveMethod::Restart, MoveMethod::Live]).unwrap();
        let gpus = if method == MoveMethod::Live { 1 } else { dice.pick([0, 1, 1, 1, 1, 2]).unwrap() };
        let mem = dice
            .pick([None, Some(10), Some(20), Some(30), Some(50)])
            .unwrap()
            .filter(|_| gpus > 0)
            .map(Bytes::gib);
        let request = Request {
            gpus: Some(gpus),
            mem,
            auto: dice
                .pick([Auto::ByUser, Auto::ByAdmin])
                .filter(|_| gpus > 0 && mem.is_none() && dice.chance(0.6)),
            time: dice.chance(0.2).then(|| dice.millis(200..3000).into()),
            ..Request::default()
        };
        let is_foreground = dice.chance(0.12);
        let count = if is_foreground { 1 } else { dice.pick([1, 1, 1, 3]).unwrap() };
        let group = dice.chance(0.2).then(|| "sweep".to_owned());
        let options = Options {
            means: method,
            retries: dice.random.u32(..3),
            priority: dice.pick([0, 0, 0, -1]).unwrap(),
            grace: Some(Millis(400)),
            max_running: dice.pick([None, Some(1), Some(2)]).unwrap().filter(|_| group.is_some()),
            group,
            notify: Some(Box::new(Subscription { line: "true".to_owned(), events: vec![NotifyEvent::End] })),
            ..Options::default()
        };
        let mut origin = Origin::Submitted;
        if is_foreground {
            let pid = machine.new_pid();
            self.clients.insert(pid, false);
            origin = Origin::Foreground { client: process_id(pid), boot_id: machine.boot_id() };
        }
        let awaited =
            dice.pick(self.acknowledged.iter().rev().take(4).copied()).filter(|_| dice.chance(0.15));
        let has_failed = |id: &JobId| find(engine, disk, *id).is_ok_and(|job| job.has_ended_badly());
        let jobs = NewJobs {
            origin,
            request,
            options,
            variants: (0..count).map(|number| variant(number, dice)).collect(),
            dependencies: Dependencies::new(Vec::from_iter(awaited), Vec::new()),
            blocker: awaited.filter(has_failed).map(|job| Blocker { job, reason: never_succeeded(job) }),
            continues_group: false,
            is_dry_run: false,
            past: None,
        };
        // One in ten takes more than it books.
        let memory = Bytes(mem.unwrap_or(Bytes::gib(40)).0 / 10 * if dice.chance(0.1) { 15 } else { 9 });
        let work = |_| Work {
            left: dice.millis(10..2500),
            memory,
            failures: dice.pick([0, 0, 0, 1, 3]).unwrap(),
            has_recorded_success: false,
            is_done: false,
        };
        let work = (0..count).map(work).collect();
        self.ask(self.caller(dice), Command::Submit(Box::new(jobs)), work)
    }

    fn work_outside(&mut self, machine: &mut Machine, now: Now, dice: &mut Dice) -> Option<Event> {
        let gpu = key(dice.random.usize(..machine.gpus.len()));
        let memory = Bytes::gib(dice.random.u64(1..30)).min(machine.free(&gpu));
        machine.spawn(Process {
            attempt: None,
            user: name(dice.pick(USERS)?),
            gpus: vec![gpu],
            memory,
            shim: Shim::Gone,
            is_frozen: false,
            ends_at: now.steady + dice.millis(100..2000),
            stops: None,
        });
        None
    }

    fn adopt(&mut self, engine: &Engine, machine: &Machine, dice: &mut Dice) -> Option<Event> {
        let is_adopted = |pid: u32| engine.jobs().live().any(|job| job.adopted() == Some(process_id(pid)));
        let (pid, process) = dice.pick(
            machine.processes.iter().filter(|(pid, process)| process.attempt.is_none() && !is_adopted(**pid)),
        )?;
        let jobs = NewJobs {
            origin: Origin::Adopted(process_id(*pid)),
            request: Request {
                mem: Some(process.memory + Bytes::gib(2)).filter(|_| dice.chance(0.8)),
                ..Request::default()
            },
            options: Options { grace: Some(Millis(400)), ..Options::default() },
            variants: vec![Variant::default()],
            dependencies: None,
            blocker: None,
            continues_group: false,
            is_dry_run: false,
            past: None,
        };
        let owner = USERS.into_iter().find(|uid| self.is_service && name(*uid) == process.user).map(identity);
        Some(self.ask(owner, Command::Submit(Box::new(jobs)), Vec::new()))
    }

    /// Lifts whatever somebody has held, suspended or drained.
    pub fn let_everything_go_on(
        &mut self,
        engine: &Engine,
        disk: &Disk,
        gpus: usize,
        dice: &mut Dice,
    ) -> Vec<Event> {
        for is_stopped in self.clients.values_mut() {
            *is_stopped = false;
        }
        let mut events = Vec::new();
        if !self.requests.is_empty() {
            return events;
        }
        // The clock may have been set far back.
        if let Some(far) = engine
            .reservations()
            .find(|reservation| reservation.until > engine.now().wall() + Millis::seconds(20))
        {
            return vec![self.ask(None, Command::Unreserve { id: far.id, again: false }, Vec::new())];
        }
        if engine.closes_at().is_some() {
            events.push(self.ask(None, Command::Close(None), Vec::new()));
        }
        if !engine.drained().is_empty() {
            events.push(self.ask(
                None,
                Command::Drain { gpus: (0..gpus as u32).collect(), undo: true },
                Vec::new(),
            ));
        }
        for job in engine.jobs().live() {
            if job.is_held() {
                events.extend(self.amend(engine, disk, job.id, Change::Release));
            } else if job.label() == JobState::Queued && job.options.begin > Some(engine.now().wall()) {
                // The clock may have been set far back.
                let update = Box::new(Update { begin: Some(Millis::ZERO), ..Update::default() });
                events.push(self.ask(
                    None,
                    Command::Update { jobs: vec![(job.id, Precedent::default())], update },
                    Vec::new(),
                ));
            } else if job.awaits_resume() {
                let job = find(engine, disk, job.id).unwrap();
                let command = Command::Move {
                    job,
                    command: MoveCommand::Resume,
                    ticket: dice.random.u64(..),
                    again: false,
                };
                events.push(self.ask(None, command, Vec::new()));
            }
        }
        events
    }
}
