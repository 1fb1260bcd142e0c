//! The system service's engine on two empty GPUs, with I/O that does as it is told.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use gpuyard_core::engine::{
    AttemptAction, AttemptNews, Command, Effect, Engine, Event, HostReading, Inspection, Instance, NewJobs,
    Reply, RequestId, Setting, Settings, Survey, Variant,
};
use gpuyard_core::guard::Counts;
use gpuyard_core::identity::Identity;
use gpuyard_core::inventory::{Device, Inventory, Memory};
use gpuyard_core::job::{Job, JobId, Options, Origin};
use gpuyard_core::ledger::Tolerance;
use gpuyard_core::outcome::{Cause, Outcome};
use gpuyard_core::policy::enforcement::Overuse;
use gpuyard_core::policy::limits::{Team, UserLimits};
use gpuyard_core::policy::outcome::Risk;
use gpuyard_core::rejection::Rejection;
use gpuyard_core::request::Request;
use gpuyard_core::time::Now;
use gpuyard_core::units::{Bytes, MilliCpus, Millis};

pub const BOOT: &str = "boot";

pub struct Rig {
    pub engine: Engine,
    pub now: Now,
    pub disk: BTreeMap<JobId, Rc<Job>>,
    pub is_disk_full: bool,
    /// What each survey finds in the guards' ledgers.
    pub counts: BTreeMap<JobId, Counts>,
    settings: Vec<Setting>,
    /// All that the engine has asked for, in order.
    pub effects: Vec<Effect>,
}

pub fn alice() -> Identity {
    Identity { uid: 1000, gid: 1000, groups: Vec::new() }
}

pub fn share(gib: u64) -> Request {
    Request { mem: Some(Bytes::gib(gib)), ..Request::default() }
}

pub fn settings(limits: UserLimits) -> Settings {
    Settings {
        scheduling: Default::default(),
        max_jobs: 100,
        max_running: 100,
        max_unbooked: 0,
        hold_under_pressure: true,
        grace: Millis::seconds(10),
        tolerance: Tolerance { memory: Bytes::gib(2), utilization_percent: 10 },
        exclude: Vec::new(),
        bind_cpus: true,
        boost: true,
        guard: Default::default(),
        sizes_by_default: false,
        rebalancing: Default::default(),
        max_moves: 2,
        offers_live_moves: true,
        overuse: Overuse::Move,
        reclaim_idle: None,
        stall_after: Millis::seconds(600),
        half_life: Millis::days(7),
        team: Team { everybody: limits, ..Team::default() },
    }
}

fn engine(now: Now, boot_id: &str, last_id: JobId) -> Engine {
    let instance = Instance { is_service: true, user: "root".to_owned(), boot_id: boot_id.to_owned() };
    let mut random = fastrand::Rng::with_seed(last_id.0);
    Engine::new(now, instance, settings(UserLimits::default()), last_id, Box::new(move || random.u64(..)))
}

impl Rig {
    pub fn new() -> Self {
        let now = Now { offset: 1_800_000_000_000, ..Now::default() };
        let engine = engine(now, BOOT, JobId(0));
        let mut rig = Self {
            engine,
            now,
            disk: BTreeMap::new(),
            is_disk_full: false,
            counts: BTreeMap::new(),
            settings: Vec::new(),
            effects: Vec::new(),
        };
        rig.start();
        rig.turn();
        rig
    }

    /// A new engine takes over what is on disk.
    pub fn restart(&mut self, boot_id: &str) {
        self.engine = engine(self.now, boot_id, self.engine.last_id());
        self.start();
    }

    fn start(&mut self) {
        self.tell(Event::User { identity: alice(), name: "alice".to_owned() });
        for job in self.disk.clone().into_values().filter(|job| !job.has_ended()) {
            self.tell(Event::Restore(job));
        }
        for setting in self.settings.clone() {
            self.tell(Event::Saved { request: None, setting });
        }
        self.tell(Event::Host(HostReading {
            cpus: MilliCpus::cores(16),
            ram: None,
            capacity: (100, String::new()),
        }));
    }

    pub fn pass(&mut self, seconds: u64) {
        self.now.steady = self.now.steady + Duration::from_secs(seconds);
    }

    /// Of the attempt that is on disk.
    pub fn hear(&mut self, job: JobId, news: AttemptNews) {
        let token = self.disk[&job].attempt().unwrap().token.clone();
        self.tell(Event::Attempt { token, news });
    }

    pub fn limit(&mut self, limits: UserLimits) {
        self.tell(Event::Configure(Box::new(settings(limits))));
    }

    pub fn tell(&mut self, event: Event) {
        let mut events = VecDeque::from([event]);
        while let Some(event) = events.pop_front() {
            self.now.steady = self.now.steady + Duration::from_millis(1);
            for effect in self.engine.handle(self.now, event) {
                events.extend(self.answer(&effect));
                self.effects.push(effect);
            }
            self.engine.check_invariants().unwrap();
        }
    }

    fn answer(&mut self, effect: &Effect) -> Option<Event> {
        Some(match effect {
            Effect::Survey { .. } => {
                Event::Surveyed(Survey { has_lock: true, counts: self.counts.clone(), ..Survey::default() })
            }
            Effect::Commit(_) if self.is_disk_full => Event::Committed(Err("the disk is full".to_owned())),
            Effect::Commit(changes) => {
                self.disk.extend(changes.jobs.iter().map(|job| (job.id, job.clone())));
                Event::Committed(Ok(()))
            }
            Effect::Save(request, setting) => {
                self.settings.push(setting.clone());
                Event::Saved { request: *request, setting: setting.clone() }
            }
            Effect::Attempt { token, action: AttemptAction::Launch } => {
                Event::Attempt { token: token.clone(), news: AttemptNews::Launched }
            }
            Effect::Attempt { token, action: AttemptAction::Prepare { .. } } => {
                Event::Attempt { token: token.clone(), news: AttemptNews::Confined(Default::default()) }
            }
            _ => return None,
        })
    }

    /// With a new reading.
    pub fn turn(&mut self) {
        let gpu = |index| Device {
            index,
            uuid: Some(format!("GPU-{index}")),
            name: Some("NVIDIA H100".to_owned()),
            memory: Some(Memory::own(Bytes::gib(80), None, Bytes::gib(80))),
            processes: Some(Vec::new()),
            ..Device::default()
        };
        let inventory = Inventory {
            devices: vec![gpu(0), gpu(1)],
            host_pids: true,
            cuda_version: Some(13_000),
            ..Inventory::default()
        };
        self.tell(Event::Reading { asked: self.now.steady, result: Ok(inventory) });
        self.tell(Event::Schedule);
        self.tell(Event::Flush { has_witness: true });
    }

    /// Has alice ask, and gives the refusal if there is one by the end of the turn.
    pub fn command(&mut self, command: Command) -> Result<(), Rejection> {
        let before = self.effects.len();
        self.tell(Event::Command { request: RequestId(before as u64), caller: Some(alice()), command });
        self.turn();
        let refusal = self.effects[before..].iter().find_map(|effect| match effect {
            Effect::Reply(_, Reply::Refused(rejection)) => Some(rejection.clone()),
            _ => None,
        });
        refusal.map_or(Ok(()), Err)
    }

    pub fn submit(&mut self, origin: Origin, request: Request, options: Options) -> Result<JobId, Rejection> {
        let variants = vec![Variant { signature: Some(Default::default()), ..Variant::default() }];
        let jobs = NewJobs {
            origin,
            request,
            options,
            variants,
            dependencies: None,
            blocker: None,
            continues_group: false,
            is_dry_run: false,
            past: None,
        };
        self.command(Command::Submit(Box::new(jobs))).map(|()| self.engine.last_id())
    }

    /// A failure waits for a reading before it counts, and its record is then read again.
    pub fn end(&mut self, job: JobId, exit_code: i32, cause: Cause, out_of_memory: bool) {
        let token = self.disk[&job].attempt().unwrap().token.clone();
        for _ in 0..2 {
            let outcome = Box::new(Outcome {
                out_of_memory,
                ..Outcome::new(exit_code, cause.clone(), self.now.wall())
            });
            let news = AttemptNews::Inspected(Inspection::Ended {
                outcome,
                is_occupied: false,
                risk: Risk::Untouched,
            });
            self.tell(Event::Attempt { token: token.clone(), news });
            self.turn();
        }
    }
}
