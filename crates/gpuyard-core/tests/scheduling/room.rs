//! What the planner does for waiting jobs on one server, where moves are made at once.

use gpuyard_core::job::{JobId, MoveMethod};
use gpuyard_core::moves::{Movable, Plan, PlanContext, Purpose, Rebalancer, Step};
use gpuyard_core::request::Needs;
use gpuyard_core::units::{Bytes, Millis};

use crate::machine::{Machine, share, whole};

struct Server {
    machine: Machine,
    rebalancer: Rebalancer,
    movable: Vec<Movable>,
    moves: usize,
}

impl Server {
    fn new(gpus: u32) -> Self {
        let rebalancer = Rebalancer::with_known_cost(Millis::ZERO);
        Self { machine: Machine::new(gpus), rebalancer, movable: Vec::new(), moves: 0 }
    }

    /// Queues a job that has opted in to moves.
    fn enqueue(&mut self, needs: Needs) -> u64 {
        let job = self.machine.enqueue(needs.clone(), 0, &[]);
        self.opt_in(job, needs);
        job
    }

    fn start_on(&mut self, gpu: usize, needs: Needs) -> u64 {
        let allowed = Some([self.machine.inventory.devices[gpu].key()].into());
        let job = self.machine.submit(Needs { allowed, ..needs.clone() });
        self.opt_in(job, needs);
        job
    }

    fn opt_in(&mut self, job: u64, needs: Needs) {
        let (means, bytes, started) = (MoveMethod::Restart, Bytes::ZERO, Millis::ZERO);
        self.movable.push(Movable { job: JobId(job), priority: 0, means, needs, bytes, started });
    }

    fn plan(&mut self) -> Vec<Plan> {
        let context = PlanContext { now: self.machine.now, asked: None, awaits_room: false };
        self.rebalancer.plan(&mut self.machine.scheduler, self.movable.clone(), context)
    }

    /// Gives the planner its turn and then the queue, and returns the jobs that started.
    fn round(&mut self) -> Vec<u64> {
        let plans = self.plan();
        self.machine.scheduler.keep_room(plans.iter().find_map(|plan| plan.room.clone()));
        for Step { job, target, .. } in plans.into_iter().flat_map(|plan| plan.steps) {
            self.machine.running.insert(job.0, target.clone().unwrap());
            self.machine.scheduler.regrant(job, target.unwrap());
            self.moves += 1;
        }
        self.machine.step()
    }

    fn finish(&mut self, job: u64) -> Vec<u64> {
        self.machine.running.remove(&job);
        self.machine.scheduler.finish(JobId(job), true);
        self.machine.scheduler.release_job(JobId(job));
        self.round()
    }

    /// Replaces `job` by a new one-GPU job, and so on, while they can start. Returns how many did.
    fn stream(&mut self, mut job: u64) -> usize {
        for passed in 0..50 {
            let next = self.enqueue(whole(1));
            if self.finish(job) != [next] {
                return passed;
            }
            job = next;
        }
        usize::MAX
    }
}

#[test]
fn later_jobs_pass_until_a_job_is_overdue_and_then_it_gets_each_gpu_that_comes_free() {
    let mut server = Server::new(4);
    let running: Vec<_> = (0..4).map(|gpu| server.start_on(gpu, whole(1))).collect();
    let pair = server.enqueue(whole(2));
    assert_eq!(server.stream(running[3]), 6);
    assert!(server.machine.why(pair + 7).contains(&format!("reserved for job {pair}")));
    assert_eq!(server.finish(running[2]), [pair]);
}

#[test]
fn no_gpu_is_idled_for_an_overdue_job_that_moves_could_never_help() {
    let mut server = Server::new(2);
    let running: Vec<_> = (0..2).map(|gpu| server.start_on(gpu, whole(1))).collect();
    server.enqueue(whole(2));
    assert_eq!(server.stream(running[1]), usize::MAX);

    let mut server = Server::new(4);
    let running: Vec<_> = (0..4).map(|_| server.machine.submit(whole(1))).collect();
    server.enqueue(whole(2));
    assert_eq!(server.stream(running[3]), usize::MAX);
}

#[test]
fn a_job_that_fits_goes_before_one_that_needs_moves_unless_that_outranks_it() {
    for (priority, first) in [(0, 1), (1, 0)] {
        let mut server = Server::new(2);
        server.start_on(0, share(30));
        server.start_on(1, share(30));
        let waiting = [server.machine.enqueue(whole(1), priority, &[]), server.enqueue(share(40))];
        assert_eq!(server.round(), [waiting[first]]);
    }
}

#[test]
fn room_is_made_once_the_wait_has_cost_as_much_as_the_moves() {
    let mut server = Server::new(2);
    server.rebalancer = Rebalancer::with_known_cost(Millis::seconds(10));
    server.start_on(0, share(30));
    server.start_on(1, share(30));
    let job = server.enqueue(whole(1));
    for _ in 0..10 {
        assert!(server.round().is_empty());
        server.machine.now += Millis::seconds(1);
    }
    assert_eq!((server.round(), server.moves), (vec![job], 1));
}

#[test]
fn a_live_move_starts_before_a_restart_and_none_before_its_target_is_free() {
    let mut server = Server::new(3);
    let jobs: Vec<_> = (0..3).map(|gpu| server.start_on(gpu, share(20))).collect();
    server.enqueue(whole(2));
    let plan = server.plan().remove(0);
    let starting = |server: &Server| -> Vec<_> {
        plan.steps_to_start(&server.machine.scheduler, &server.movable).iter().map(|step| step.job).collect()
    };
    assert_eq!(starting(&server).len(), 2);

    let live = plan.steps[1].job;
    server.movable.iter_mut().find(|job| job.job == live).unwrap().means = MoveMethod::Live;
    assert_eq!(starting(&server), [live]);

    let staying = jobs.iter().find(|job| plan.steps.iter().all(|step| step.job.0 != **job)).unwrap();
    let mut grown = server.machine.running[staying].clone();
    grown.bookings[0].bytes = Bytes::gib(70);
    server.machine.scheduler.regrant(JobId(*staying), grown);
    assert!(starting(&server).is_empty());
}

#[test]
fn tidying_closes_a_gap_but_never_packs_jobs_that_would_slow_each_other() {
    for books_compute in [true, false] {
        let mut server = Server::new(3);
        let needs = |gib| Needs { books_compute, ..share(gib) };
        for (gpu, gib) in [50, 50, 30].into_iter().enumerate() {
            server.start_on(gpu, needs(gib));
        }
        // The placer learns that hardly any job will come that fits the gaps beside the first two.
        for _ in 0..30 {
            let job = server.machine.submit(needs(50));
            server.machine.finish(job);
        }
        let plans: Vec<_> = (0..2).flat_map(|_| server.plan()).collect();
        assert_eq!(!plans.is_empty(), books_compute, "{plans:?}");
        assert!(plans.iter().all(|plan| plan.purpose == Purpose::Room && plan.room.is_none()));
    }
}
