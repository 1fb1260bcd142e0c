//! Who is to blame when a GPU can't give its jobs what they booked.

use gpuyard_core::ledger::{Holder, Owner};
use gpuyard_core::request::Needs;
use gpuyard_core::shortfall::Shortfalls;
use gpuyard_core::units::Bytes;

use crate::machine::{Machine, share, whole};

const OUTSIDER: u32 = 1000;

struct Scene {
    machine: Machine,
    shortfalls: Shortfalls,
}

impl Scene {
    fn new(gpus: u32, jobs: &[Needs]) -> Self {
        let mut scene = Self { machine: Machine::new(gpus), shortfalls: Shortfalls::default() };
        for needs in jobs {
            let job = scene.machine.submit(needs.clone());
            assert!(scene.machine.runs(job));
        }
        assert_eq!(scene.blamed(&[]), [0; 0]);
        scene
    }

    /// The pids that are blamed at a reading before which these have changed what they use of GPU 0.
    fn blamed(&mut self, changes: &[(u32, u64)]) -> Vec<u32> {
        for (pid, gib) in changes {
            self.machine.uses(0, *pid, *gib);
        }
        self.machine.step();
        let found = self.shortfalls.find(self.machine.scheduler.accounts(), Bytes::gib(2));
        let pid = |holder: &Holder| match holder.owner {
            Owner::Job(job) => job.0 as u32,
            Owner::Process { pid, .. } | Owner::Unknown { pid } => pid,
            Owner::Claim { .. } => panic!("there are no claims"),
        };
        found
            .iter()
            .flat_map(|shortfall| shortfall.offenders.iter().chain(&shortfall.outsiders))
            .map(pid)
            .collect()
    }
}

#[test]
fn a_context_is_tolerated_on_a_full_gpu_and_more_is_not() {
    let mut scene = Scene::new(1, &[share(20), share(60)]);
    assert_eq!(scene.blamed(&[(1, 21)]), [0; 0]);
    assert_eq!(scene.blamed(&[(1, 22)]), [1]);
}

#[test]
fn a_job_with_peers_is_allowed_their_buffers_too() {
    let mut scene = Scene::new(2, &[Needs { gpus: 2, ..share(20) }, Needs { gpus: 2, ..share(60) }]);
    assert_eq!(scene.blamed(&[(1, 22)]), [0; 0]);
    assert_eq!(scene.blamed(&[(1, 23)]), [1]);
}

#[test]
fn memory_that_was_taken_harmlessly_stays_harmless() {
    let mut scene = Scene::new(1, &[share(20), share(40)]);
    assert_eq!(scene.blamed(&[(1, 35)]), [0; 0]);
    assert_eq!(scene.blamed(&[(OUTSIDER, 25)]), [OUTSIDER]);
    assert_eq!(scene.blamed(&[]), [OUTSIDER]);
    assert_eq!(scene.blamed(&[(1, 40)]), [1, OUTSIDER]);
}

#[test]
fn an_outsider_that_was_there_first_is_not_blamed_for_a_job_that_grows() {
    let mut scene = Scene::new(1, &[share(20), share(40)]);
    assert_eq!(scene.blamed(&[(OUTSIDER, 15)]), [0; 0]);
    assert_eq!(scene.blamed(&[(1, 30)]), [1]);
}

#[test]
fn a_job_that_grows_in_the_same_second_as_an_outsider_has_the_benefit_of_the_doubt() {
    let mut scene = Scene::new(1, &[share(20), share(40)]);
    assert_eq!(scene.blamed(&[(1, 35), (OUTSIDER, 25)]), [OUTSIDER]);
    assert_eq!(scene.blamed(&[]), [OUTSIDER]);
}

#[test]
fn the_job_that_grew_last_is_blamed_and_not_the_one_that_is_furthest_over() {
    let mut scene = Scene::new(1, &[share(10), share(10), share(30)]);
    assert_eq!(scene.blamed(&[(1, 38)]), [0; 0]);
    assert_eq!(scene.blamed(&[(2, 15)]), [2]);
}

#[test]
fn as_many_offenders_go_as_it_takes() {
    let mut scene = Scene::new(1, &[share(2), share(2), share(2), share(70)]);
    assert_eq!(scene.blamed(&[(1, 20), (2, 30), (3, 5)]), [2, 1]);
}

#[test]
fn a_job_alone_harms_nobody() {
    assert_eq!(Scene::new(1, &[share(2)]).blamed(&[(1, 80)]), [0; 0]);
}

#[test]
fn on_a_whole_gpu_an_idle_program_is_put_up_with_and_several_of_one_user_are_not() {
    let mut scene = Scene::new(1, &[whole(1)]);
    assert_eq!(scene.blamed(&[(OUTSIDER, 2)]), [0; 0]);
    assert_eq!(scene.blamed(&[(OUTSIDER + 1, 2)]), [OUTSIDER, OUTSIDER + 1]);
}

#[test]
fn a_job_on_a_gpu_that_it_was_not_given_is_an_offender_beyond_its_context() {
    let mut scene = Scene::new(2, &[whole(1), whole(1)]);
    let stray = if scene.machine.gpus_of(1) == [0] { 2 } else { 1 };
    assert_eq!(scene.blamed(&[(stray, 1)]), [0; 0]);
    assert_eq!(scene.blamed(&[(stray, 5)]), [stray]);
}
