//! The rebalancer on a machine whose jobs share each GPU's speed, with a reading each second.

use gpuyard_core::job::{JobId, MoveMethod};
use gpuyard_core::moves::{Movable, PlanContext, Rebalancer};
use gpuyard_core::request::Needs;
use gpuyard_core::units::{Bytes, Millis};

use crate::machine::{Machine, share};

struct Floor {
    machine: Machine,
    rebalancer: Rebalancer,
    moves: usize,
}

impl Floor {
    /// Job N starts on the Nth of `places`.
    fn new(gpus: u32, places: &[usize]) -> Self {
        let mut machine = Machine::new(gpus);
        for gpu in places {
            let allowed = Some([machine.inventory.devices[*gpu].key()].into());
            let job = machine.submit(Needs { allowed, ..share(2) });
            machine.uses(*gpu, job as u32, 1);
        }
        Self { machine, rebalancer: Rebalancer::default(), moves: 0 }
    }

    /// Returns the work that was done, in GPUs.
    fn second(&mut self, demands: &[f64]) -> f64 {
        let (machine, mut work) = (&mut self.machine, 0.0);
        machine.now += Millis::seconds(1);
        for device in &mut machine.inventory.devices {
            let processes = device.processes.as_mut().unwrap();
            let asked: f64 = processes.iter().map(|process| demands[process.pid as usize - 1]).sum();
            let percent = |demand: f64| Some((100.0 * demand / asked.max(1.0)).round() as u32);
            for process in processes {
                process.utilization_percent = percent(demands[process.pid as usize - 1]);
            }
            device.utilization_percent = percent(asked);
            work += asked.min(1.0);
        }
        machine.step();
        let now = machine.now;
        self.rebalancer.observe(&machine.scheduler, |_| false, now);
        let bytes = Bytes::gib(1);
        let movable = |job: &u64| Movable {
            job: JobId(*job),
            priority: 0,
            means: MoveMethod::Restart,
            needs: share(2),
            bytes,
            started: Millis::ZERO,
        };
        let (movable, context) = (
            machine.running.keys().map(movable).collect(),
            PlanContext { now, asked: None, awaits_room: false },
        );
        for step in self
            .rebalancer
            .plan(&mut machine.scheduler, movable, context)
            .into_iter()
            .flat_map(|plan| plan.steps)
            .take(2)
        {
            let (job, target) = (step.job, step.target.unwrap());
            machine.uses(machine.gpus_of(job.0)[0] as usize, job.0 as u32, 0);
            self.rebalancer.began(job, &machine.running.insert(job.0, target.clone()).unwrap(), &target, now);
            self.rebalancer.ended(job, MoveMethod::Restart, bytes, Some(Millis::seconds(10)), now);
            machine.scheduler.regrant(job, target);
            machine.uses(machine.gpus_of(job.0)[0] as usize, job.0 as u32, 1);
            self.moves += 1;
        }
        work
    }
}

/// The most work that any arrangement gives.
fn ideal(loads: &mut [f64], demands: &[f64]) -> f64 {
    let Some((first, rest)) = demands.split_first() else {
        return loads.iter().map(|load| load.min(1.0)).sum();
    };
    let used = loads.iter().take_while(|load| **load > 1e-9).count();
    (0..loads.len().min(used + 1)).fold(0.0, |best: f64, gpu| {
        loads[gpu] += first;
        let work = ideal(loads, rest);
        loads[gpu] -= first;
        best.max(work)
    })
}

#[test]
fn from_a_skewed_start_it_gets_within_a_tenth_of_the_best_arrangement_and_stops() {
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..40 {
        let (gpus, jobs) = (random.u32(2..=4), random.usize(2..=9));
        let demands: Vec<_> = (0..jobs).map(|_| 0.2 + 0.8 * random.f64()).collect();
        let mut floor = Floor::new(gpus, &vec![0; jobs]);
        let work = (0..900).map(|_| floor.second(&demands)).last().unwrap();
        let best = ideal(&mut vec![0.0; gpus as usize], &demands);
        assert!(work >= 0.9 * best, "{work:.2} of {best:.2} on {gpus} GPUs: {demands:.2?}");
        for _ in 0..2700 {
            floor.second(&demands);
        }
        let moves = floor.moves;
        for _ in 0..1800 {
            floor.second(&demands);
        }
        assert!(
            floor.moves == moves && moves <= 2 * jobs,
            "{moves}, then {} moves: {demands:.2?}",
            floor.moves
        );
    }
}

#[test]
fn a_balanced_or_noisy_load_causes_no_move_in_a_day() {
    let mut random = fastrand::Rng::with_seed(8);
    // Jobs on each GPU, their mean demand, and how far it strays; with one GPU to spare where they fit anyway.
    for (each, mean, noise, gpus) in
        [(2, 1.0, 0.0, 3), (2, 0.5, 0.6, 3), (2, 0.8, 0.25, 3), (6, 0.2, 1.0, 3), (2, 0.4, 1.0, 4)]
    {
        let places: Vec<_> = (0..3 * each).map(|job| job % 3).collect();
        let mut floor = Floor::new(gpus, &places);
        for _ in 0..86_400 {
            floor.second(
                &places.iter().map(|_| mean * (1.0 + noise * (2.0 * random.f64() - 1.0))).collect::<Vec<_>>(),
            );
        }
        assert_eq!(floor.moves, 0, "{each} jobs of {mean} ± {noise}");
    }
}

#[test]
fn an_overload_must_last_and_a_move_must_pay() {
    let mut floor = Floor::new(2, &[0, 0]);
    for second in 0..600 {
        floor.second(&[1.0, if second % 40 < 20 { 1.0 } else { 0.0 }]);
    }
    assert_eq!(floor.moves, 0);

    let hour = Some(Millis::seconds(3600));
    floor.rebalancer.ended(JobId(99), MoveMethod::Restart, Bytes::gib(1), hour, floor.machine.now);
    for _ in 0..100 {
        floor.second(&[1.0, 1.0]);
    }
    assert_eq!(floor.moves, 0);

    floor.rebalancer = Rebalancer::default();
    for _ in 0..100 {
        floor.second(&[1.0, 1.0]);
    }
    assert_eq!(floor.moves, 1);
}
