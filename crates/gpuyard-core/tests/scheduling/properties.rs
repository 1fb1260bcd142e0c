use std::collections::BTreeMap;

use gpuyard_core::job::JobId;
use gpuyard_core::request::Needs;
use gpuyard_core::scheduler::Wait;
use gpuyard_core::units::{Bytes, MilliCpus, Millis};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::machine::{CAPACITY, CORES, Machine};

const GPUS: u32 = 4;
const LONGEST_RUN: u64 = 6;

#[derive(Debug, Clone)]
struct Arrival {
    needs: Needs,
    seconds: u64,
}

fn arrival(most_gpus: u32) -> impl Strategy<Value = Arrival> {
    let mem = proptest::option::of(1..50u64);
    (0..=most_gpus, mem, 0..=CORES / 2, 1..=LONGEST_RUN, any::<bool>()).prop_map(
        |(gpus, mem, cpus, seconds, limited)| {
            let needs = Needs {
                gpus,
                mem: mem.filter(|_| gpus > 0).map(Bytes::gib),
                cpus: MilliCpus::cores(cpus),
                duration: limited.then_some(Millis::seconds(seconds)),
                ..Needs::default()
            };
            Arrival { needs, seconds }
        },
    )
}

/// Runs jobs second by second, checking the invariants after each.
struct Simulation {
    machine: Machine,
    waiting: BTreeMap<u64, u64>,
    ends: BTreeMap<u64, Millis>,
    starts: Vec<(u64, Vec<u32>)>,
}

impl Simulation {
    fn new(machine: Machine) -> Self {
        Self { machine, waiting: BTreeMap::new(), ends: BTreeMap::new(), starts: Vec::new() }
    }

    fn add(&mut self, arrival: &Arrival) -> u64 {
        let job = self.machine.enqueue(arrival.needs.clone(), 0, &[]);
        self.waiting.insert(job, arrival.seconds);
        job
    }

    fn tick(&mut self) {
        self.machine.now += Millis::seconds(1);
        let now = self.machine.now;
        let mut started = self.machine.step();
        for (job, _) in self.ends.extract_if(.., |_, end| *end <= now) {
            started.extend(self.machine.finish(job));
        }
        for job in started {
            self.ends.insert(job, now + Millis::seconds(self.waiting.remove(&job).unwrap()));
            self.starts.push((job, self.machine.gpus_of(job)));
        }
        self.check();
    }

    fn check(&self) {
        self.machine.scheduler.check_invariants().unwrap();
        let grants = || self.machine.running.values();
        assert!(grants().map(|grant| grant.cpus).sum::<MilliCpus>() <= MilliCpus::cores(CORES));
        for device in &self.machine.inventory.devices {
            let bookings: Vec<_> =
                grants().flat_map(|grant| &grant.bookings).filter(|b| b.device == device.key()).collect();
            let outside = device.memory.unwrap().used();
            assert!(bookings.iter().map(|booking| booking.bytes).sum::<Bytes>() + outside <= CAPACITY);
            assert!(bookings.len() == 1 || bookings.iter().all(|booking| !booking.whole));
        }
        for job in self.waiting.keys() {
            let wait = self.machine.scheduler.explain(JobId(*job), self.machine.now).unwrap();
            assert_ne!(wait, Wait::Starting, "job {job} waits for no reason");
        }
    }

    fn drain(mut self, arrivals: &[Arrival]) -> Vec<(u64, Vec<u32>)> {
        for arrival in arrivals {
            self.add(arrival);
            self.tick();
        }
        for _ in 0..=arrivals.len() as u64 * LONGEST_RUN {
            self.tick();
        }
        self.starts
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn nothing_is_overbooked_everything_runs_and_the_plan_repeats(
        arrivals in proptest::collection::vec(arrival(GPUS - 1), 1..30),
        blind: bool,
    ) {
        let run = || {
            let mut machine = if blind { Machine::in_container(GPUS) } else { Machine::new(GPUS) };
            machine.uses(0, 1000, 25);
            Simulation::new(machine).drain(&arrivals)
        };
        let starts = run();
        prop_assert_eq!(starts.len(), arrivals.len());
        prop_assert_eq!(starts, run());
    }

    #[test]
    fn an_endless_stream_starves_nobody(big in arrival(GPUS), stream in proptest::collection::vec(arrival(1), 1..12)) {
        let mut simulation = Simulation::new(Machine::new(GPUS));
        simulation.add(&stream[0]);
        simulation.tick();
        let big = simulation.add(&Arrival { needs: Needs { cpus: MilliCpus::cores(CORES), ..big.needs }, ..big });
        // The job ahead ends, then those that passed leave the GPUs, then the CPUs.
        for small in stream.iter().cycle().take(3 * LONGEST_RUN as usize + 1) {
            simulation.add(small);
            simulation.tick();
        }
        prop_assert!(!simulation.waiting.contains_key(&big));
    }
}
