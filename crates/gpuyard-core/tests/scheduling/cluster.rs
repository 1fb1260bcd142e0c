//! Seeded runs of a cluster under every policy, with jobs that fail, are cancelled and are moved, and GPUs that fail.

use std::collections::BTreeMap;

use fastrand::Rng;
use gpuyard_core::inventory::{Device, Health, Memory};
use gpuyard_core::job::JobId;
use gpuyard_core::ledger::Account;
use gpuyard_core::placement::Policy;
use gpuyard_core::request::{Host, Needs};
use gpuyard_core::scheduler::{
    Action, Grant, Moves, QueuePolicy, Scheduler, Settings, Submission, Trust, Wait,
};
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
    now: Millis,
    broken: Option<(usize, u32)>,
    needs: Vec<Needs>,
    waiting: Vec<JobId>,
    /// Each with its end.
    running: BTreeMap<JobId, (Grant, Millis)>,
    actions: Vec<Action>,
}

fn model(node: usize) -> &'static str {
    if node < 2 { "H100" } else { "L40" }
}

impl World {
    fn new(seed: u64, settings: Settings) -> Self {
        let mut world = Self {
            random: Rng::with_seed(seed),
            settings,
            scheduler: Scheduler::default(),
            now: Millis::ZERO,
            broken: None,
            needs: Vec::new(),
            waiting: Vec::new(),
            running: BTreeMap::new(),
            actions: Vec::new(),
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
                let device =
                    Device { index, name: Some(model(node).into()), health, memory, ..Device::default() };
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
        let mut actions = self.scheduler.tidy(2, self.now);
        actions.extend(self.scheduler.plan_with_moves(self.now, Trust::Current));
        for action in actions {
            self.apply(action);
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

    fn apply(&mut self, action: Action) {
        let (job, grant) = match &action {
            Action::Start { job, grant, .. } => {
                let strict = self.settings.queue == QueuePolicy::Fifo;
                assert!(self.waiting.contains(job) && (!strict || self.waiting.iter().min() == Some(job)));
                self.waiting.retain(|other| other != job);
                let end = self.now + Millis::seconds(self.random.u64(1..=LONGEST_RUN));
                self.running.insert(*job, (grant.clone(), end.min(grant.until.unwrap_or(end))));
                (job, grant)
            }
            Action::Move { job, grant } => {
                assert!(self.settings.moves.is_some());
                self.running.get_mut(job).unwrap().0 = grant.clone();
                (job, grant)
            }
        };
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
            let broken = self.broken.map(|(node, index)| (node, format!("index-{index}")));
            assert_ne!(broken, Some((grant.node, booking.device.0.clone())));
            assert_eq!(booking.bytes, needs.mem.unwrap_or(CAPACITY));
            let sharers =
                neighbours().flat_map(|other| &other.bookings).filter(|other| other.device == booking.device);
            assert!(sharers.map(|other| other.bytes).sum::<Bytes>() <= CAPACITY);
        }
        self.actions.push(action);
    }
}

fn settings() -> impl Strategy<Value = Settings> {
    let moves = (0..3u64, proptest::option::of(0.0..0.5))
        .prop_map(|(cost, per_arrival)| Moves { cost: Millis::seconds(cost), per_arrival });
    let queue = prop_oneof![3 => Just(QueuePolicy::Default), 1 => Just(QueuePolicy::Fifo)];
    (queue, proptest::sample::select(&Policy::ALL[..]), proptest::option::weighted(0.7, moves))
        .prop_map(|(queue, placement, moves)| Settings::new(queue, Some(placement), moves))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 0, ..ProptestConfig::default() })]

    #[test]
    fn through_failures_nothing_is_overbooked_or_lost_and_the_plan_repeats(seed: u64, settings in settings()) {
        let run = || {
            let mut world = World::new(seed, settings);
            for _ in 0..40 {
                for _ in 0..world.random.u8(1..5) {
                    let needs = world.draw(4);
                    world.submit(needs);
                }
                world.mishap();
                world.step();
            }
            world.broken = None;
            world.observe();
            while !world.waiting.is_empty() {
                world.step();
                assert!(!world.running.is_empty(), "jobs wait on an empty cluster");
            }
            world.actions
        };
        prop_assert_eq!(run(), run());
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
