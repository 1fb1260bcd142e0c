//! Seeded runs of a cluster under every policy, with jobs that fail, are cancelled and are moved, and GPUs that fail.

use std::collections::BTreeMap;

use fastrand::Rng;
use gpuyard_core::inventory::{Device, Health, Memory};
use gpuyard_core::job::{JobId, MoveMethod};
use gpuyard_core::ledger::Account;
use gpuyard_core::moves::{Movable, Plan, PlanContext, Rebalancer};
use gpuyard_core::placement::Policy;
use gpuyard_core::request::{Host, Needs};
use gpuyard_core::scheduler::{Grant, QueuePolicy, Scheduler, Settings, Start, Submission, Trust, Wait};
use gpuyard_core::units::{Bytes, MilliCpus, Millis};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const GPUS: [u32; 5] = [4, 4, 4, 2, 1];
const CAPACITY: Bytes = Bytes::gib(80);
const CPUS: MilliCpus = MilliCpus::cores(16);
const RAM: Bytes = Bytes::gib(64);
const LONGEST_RUN: u64 = 8;

struct World {
    random: Rng,
    settings: Settings,
    scheduler: Scheduler,
    /// `None` where no job can be moved.
    rebalancer: Option<Rebalancer>,
    /// Whether it also makes plans that it throws away.
    dry_runs: bool,
    now: Millis,
    broken: Option<(usize, u32)>,
    needs: Vec<Needs>,
    waiting: Vec<JobId>,
    /// Each with its end.
    running: BTreeMap<JobId, (Grant, Millis)>,
    /// Each place that a job was given, in order.
    history: Vec<(JobId, Grant)>,
}

fn model(node: usize) -> &'static str {
    if node < 2 { "H100" } else { "L40" }
}

impl World {
    fn new(seed: u64, (settings, move_cost): (Settings, Option<Millis>)) -> Self {
        let mut world = Self {
            random: Rng::with_seed(seed),
            settings,
            scheduler: Scheduler::default(),
            rebalancer: move_cost.map(Rebalancer::with_known_cost),
            dry_runs: false,
            now: Millis::ZERO,
            broken: None,
            needs: Vec::new(),
            waiting: Vec::new(),
            running: BTreeMap::new(),
            history: Vec::new(),
        };
        world.scheduler.configure(settings);
        world.observe();
        world
    }

    fn observe(&mut self) {
        for (node, gpus) in GPUS.into_iter().enumerate() {
            let account = |index| {
                let health = if self.broken == Some((node, index)) {
                    Health::Faulty("test".into())
                } else {
                    Health::Healthy
                };
                let memory = Some(Memory::own(CAPACITY, None, CAPACITY));
                let uuid = Some(format!("GPU-{node}-{index}"));
                let device = Device {
                    index,
                    uuid,
                    name: Some(model(node).into()),
                    health,
                    memory,
                    ..Device::default()
                };
                Account {
                    key: device.key(),
                    device,
                    holders: Vec::new(),
                    outside: Bytes::ZERO,
                    taken: false,
                    drained: false,
                    withheld: false,
                }
            };
            self.scheduler.observe(node, (0..gpus).map(account).collect());
            self.scheduler.observe_host(
                node,
                Host {
                    cpus: CPUS,
                    ram: RAM,
                    under_pressure: false,
                    ram_available: None,
                    max_running: 6,
                    max_unbooked: 2,
                },
            );
        }
    }

    fn draw(&mut self, most_gpus: u32) -> Needs {
        let random = &mut self.random;
        let gpus = random.u32(0..=most_gpus).min(random.u32(1..=most_gpus));
        Needs {
            gpus,
            mem: (gpus > 0 && random.bool()).then(|| Bytes::gib(10 * random.u64(1..7))),
            models: if gpus > 0 && random.u8(..5) == 0 {
                vec![model(random.usize(..4)).into()]
            } else {
                Vec::new()
            },
            cpus: MilliCpus::cores(random.u64(0..7)),
            ram: Bytes::gib(8 * random.u64(0..4)),
            duration: (random.u8(..3) == 0).then(|| Millis::seconds(random.u64(1..=LONGEST_RUN))),
            books_compute: random.bool(),
            ..Needs::default()
        }
    }

    fn submit(&mut self, needs: Needs) -> JobId {
        let job = JobId(self.needs.len() as u64);
        self.scheduler.submit(Submission { affinity: job.0 % 3, ..Submission::new(job, needs.clone()) });
        self.needs.push(needs);
        self.waiting.push(job);
        job
    }

    fn mishap(&mut self) {
        let job = JobId(self.random.u64(..self.needs.len() as u64));
        match self.random.u8(..6) {
            0 => {
                self.waiting.retain(|other| *other != job);
                self.running.remove(&job);
                self.scheduler.finish(job, false);
            }
            1 | 2 => {
                if let Some((failed, _)) = self.running.pop_last() {
                    self.waiting.push(failed);
                    self.scheduler.requeue(failed);
                }
            }
            3 => {
                self.broken = self.random.bool().then(|| (self.random.usize(..3), self.random.u32(..4)));
                self.observe();
            }
            _ => {}
        }
    }

    fn step(&mut self) {
        self.now += Millis::seconds(1);
        for (job, _) in self.running.extract_if(.., |_, (_, end)| *end <= self.now) {
            self.scheduler.finish(job, true);
        }
        for job in self.scheduler.leaving().collect::<Vec<_>>() {
            self.scheduler.release_job(job);
        }
        self.make_round();
        for Start { job, grant, .. } in self.scheduler.plan(self.now, Trust::Current) {
            let is_strict = self.settings.queue == QueuePolicy::Fifo;
            assert!(self.waiting.contains(&job) && (!is_strict || self.waiting.iter().min() == Some(&job)));
            self.waiting.retain(|other| *other != job);
            let end = self.now + Millis::seconds(self.random.u64(1..=LONGEST_RUN));
            self.put(job, grant.clone(), end.min(grant.until.unwrap_or(end)));
        }
        if self.dry_runs {
            self.dry_run();
        }
        self.scheduler.check_invariants().unwrap();
        for job in &self.waiting {
            assert_ne!(
                self.scheduler.explain(*job, self.now).unwrap(),
                Wait::Starting,
                "job {job} waits for no reason"
            );
        }
    }

    fn movable(&self, priority: i32) -> Vec<Movable> {
        let describe = |job: &JobId| Movable {
            job: *job,
            priority,
            means: MoveMethod::Restart,
            needs: self.needs[job.0 as usize].clone(),
            bytes: Bytes::ZERO,
            started: Millis::ZERO,
        };
        // Some jobs have not opted in.
        self.running.keys().filter(|job| !job.0.is_multiple_of(7)).map(describe).collect()
    }

    /// Makes the planned moves at once, which shows that they are possible one by one.
    fn make_round(&mut self) {
        let movable = self.movable(0);
        let Some(rebalancer) = &mut self.rebalancer else { return };
        let context = PlanContext { now: self.now, asked: None, awaits_room: false };
        let plans = rebalancer.plan(&mut self.scheduler, movable, context);
        self.scheduler.keep_room(plans.iter().find_map(|plan| plan.room.clone()));
        for step in plans.into_iter().flat_map(|plan| plan.steps) {
            let target = step.target.unwrap();
            assert!(self.scheduler.has_room(step.job, &target));
            self.scheduler.regrant(step.job, target.clone());
            self.put(step.job, target, self.running[&step.job].1);
        }
    }

    /// Asks all that can be asked without effect, with preemption too.
    fn dry_run(&mut self) {
        let (movable, now) = (self.movable(-1), self.now);
        let before = self.visible_state();
        let context = PlanContext { now, asked: Some(now), awaits_room: false };
        let mut plan = || Rebalancer::default().plan(&mut self.scheduler, movable.clone(), context);
        let plans: [Vec<Plan>; 2] = [plan(), plan()];
        assert_eq!(format!("{:?}", plans[0]), format!("{:?}", plans[1]));
        let jobs: Vec<_> = movable.iter().map(|job| job.job).collect();
        self.scheduler.idle_in_the_way(&jobs, &jobs[..jobs.len() / 4], now);
        if let Some(job) = movable.first() {
            self.scheduler.place_for(job.job, &job.needs, now);
            self.scheduler.obstacles(job.job, &job.needs, now);
        }
        assert_eq!(self.visible_state(), before);
    }

    fn visible_state(&self) -> impl PartialEq + std::fmt::Debug + use<> {
        let scheduler = &self.scheduler;
        let of_job = |job| (job, scheduler.grant_of(job).cloned(), scheduler.explain(job, self.now));
        let jobs: Vec<_> = scheduler.jobs().map(of_job).collect();
        let reservers: Vec<_> = scheduler.accounts().map(|gpu| scheduler.kept_for(&gpu.key)).collect();
        (jobs, reservers, scheduler.has_news())
    }

    /// Runs jobs among mishaps, and then until none waits. Returns the history.
    fn run_through_failures(mut self) -> Vec<(JobId, Grant)> {
        for _ in 0..40 {
            for _ in 0..self.random.u8(1..5) {
                let needs = self.draw(4);
                self.submit(needs);
            }
            self.mishap();
            self.step();
        }
        self.broken = None;
        self.observe();
        while !self.waiting.is_empty() {
            self.step();
            assert!(!self.running.is_empty(), "jobs wait on an empty cluster");
        }
        self.history
    }

    /// Records where a job now runs, and checks that nothing is overbooked.
    fn put(&mut self, job: JobId, grant: Grant, end: Millis) {
        self.running.insert(job, (grant.clone(), end));
        let needs = &self.needs[job.0 as usize];
        assert_eq!(
            (grant.bookings.len(), grant.cpus, grant.ram),
            (needs.gpus as usize, needs.cpus, needs.ram)
        );
        assert!(needs.models.iter().all(|wanted| wanted == model(grant.node)));
        let neighbours =
            || self.running.values().map(|(other, _)| other).filter(|other| other.node == grant.node);
        assert!(neighbours().map(|other| other.cpus).sum::<MilliCpus>() <= CPUS && neighbours().count() <= 6);
        assert!(neighbours().map(|other| other.ram).sum::<Bytes>() <= RAM);
        for booking in &grant.bookings {
            let broken = self.broken.map(|(node, index)| (node, format!("GPU-{node}-{index}")));
            assert_ne!(broken, Some((grant.node, booking.device.0.clone())));
            assert_eq!(booking.bytes, needs.mem.unwrap_or(CAPACITY));
            let sharers =
                neighbours().flat_map(|other| &other.bookings).filter(|other| other.device == booking.device);
            assert!(sharers.map(|other| other.bytes).sum::<Bytes>() <= CAPACITY);
        }
        self.history.push((job, grant));
    }
}

/// The scheduler's settings, and the cost of a move if there are any.
fn settings() -> impl Strategy<Value = (Settings, Option<Millis>)> {
    let move_cost = proptest::option::weighted(0.7, (0..3u64).prop_map(Millis::seconds));
    let queue = prop_oneof![3 => Just(QueuePolicy::Default), 1 => Just(QueuePolicy::Fifo)];
    let placement = prop_oneof![Just(Policy::Default), proptest::sample::select(&Policy::ALL[..])];
    (queue, placement, move_cost)
        .prop_map(|(queue, placement, cost)| (Settings::new(queue, Some(placement)), cost))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 0, ..ProptestConfig::default() })]

    #[test]
    fn through_failures_nothing_is_overbooked_or_lost_and_the_plan_repeats(seed: u64, settings in settings()) {
        let run = || World::new(seed, settings).run_through_failures();
        prop_assert_eq!(run(), run());
    }

    #[test]
    fn planning_leaves_the_scheduler_as_it_was(seed: u64, settings in settings()) {
        let run = |dry_runs| World { dry_runs, ..World::new(seed, settings) }.run_through_failures();
        prop_assert_eq!(run(true), run(false));
    }

    #[test]
    fn a_stream_of_small_jobs_starves_no_big_one(seed: u64, settings in settings()) {
        let mut world = World::new(seed, settings);
        let mut big = None;
        for second in 0..12 * LONGEST_RUN {
            while world.waiting.len() < 12 {
                let needs = world.draw(1);
                world.submit(needs);
            }
            if second == 5 {
                big = Some(world.submit(Needs { gpus: 4, cpus: CPUS, ..Needs::default() }));
            }
            world.step();
        }
        prop_assert!(!world.waiting.contains(&big.unwrap()));
    }
}
