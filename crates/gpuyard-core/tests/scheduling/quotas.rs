//! Quotas on GPUs: what counts towards them, and on how many GPUs their owners may be.

use std::collections::BTreeSet;

use gpuyard_core::job::JobId;
use gpuyard_core::placement::Policy;
use gpuyard_core::request::Needs;
use gpuyard_core::scheduler::{FairShare, Limit, Measured, Quota};
use gpuyard_core::units::Bytes;

use crate::machine::{Machine, share, whole};

fn quotas(milli_gpus: u64) -> Vec<Quota> {
    vec![Quota { holder: "lab".to_owned(), limit: Limit::MilliGpus(milli_gpus) }]
}

/// Owners 1 and 2 share the quota. Left to itself, the policy would give each job its own GPU.
fn lab(milli_gpus: u64) -> Machine {
    let mut machine = Machine::new(4).with(Policy::RoundRobin);
    let terms = FairShare { weight: 1.0, gpu_seconds: 0.0, quotas: quotas(milli_gpus) };
    machine.scheduler.set_shares([(1, terms.clone()), (2, terms)].into());
    machine
}

fn start(machine: &mut Machine, owner: u32, needs: Needs) -> u64 {
    let job = machine.enqueue_as(owner, needs);
    machine.step();
    job
}

fn on(gpu: u32, needs: Needs, machine: &Machine) -> Needs {
    Needs { allowed: Some([machine.inventory.devices[gpu as usize].key()].into()), ..needs }
}

fn occupied(machine: &Machine) -> usize {
    machine.running.keys().flat_map(|job| machine.gpus_of(*job)).collect::<BTreeSet<_>>().len()
}

#[test]
fn small_jobs_are_kept_to_as_many_gpus_as_the_quota_has() {
    for (quota, gpus) in [(500, 1), (1000, 1), (1500, 2), (3000, 3)] {
        let mut machine = lab(quota);
        for owner in [1, 2, 1, 2, 1, 2] {
            machine.enqueue_as(owner, share(2));
        }
        assert_eq!((machine.step().len(), occupied(&machine)), (6, gpus));
    }
}

#[test]
fn a_wide_job_takes_only_the_new_gpus_that_are_left() {
    let mut machine = lab(3000);
    let wide = Needs { gpus: 2, ..share(2) };
    for _ in 0..3 {
        start(&mut machine, 1, wide.clone());
    }
    assert_eq!((machine.running.len(), occupied(&machine)), (3, 3));
    assert!(machine.scheduler.unmeetable_quota(&quotas(3000), &Needs { gpus: 4, ..share(1) }).is_some());
    assert!(machine.scheduler.unmeetable_quota(&quotas(3000), &Needs { gpus: 3, ..share(1) }).is_none());
}

#[test]
fn a_job_with_no_room_on_its_owners_gpu_says_so_and_is_not_starved_by_later_ones() {
    let mut machine = lab(1000);
    let [theirs, first, tiny] = [60, 2, 1].map(|gib| on(0, share(gib), &machine));
    start(&mut machine, 3, theirs);
    let first = start(&mut machine, 1, first);
    let waiting = start(&mut machine, 1, share(30));
    assert_eq!(
        machine.why(waiting),
        "it is over a quota: lab may hold 1 GPU at once, and occupies GPU 0 already"
    );
    let passer = start(&mut machine, 1, tiny.clone());
    assert!(machine.runs(passer));
    assert_eq!(machine.finish(first), [0; 0]);
    let later = start(&mut machine, 1, tiny);
    assert!(!machine.runs(later));
    assert_eq!(machine.finish(passer), [waiting]);
}

#[test]
fn what_jobs_use_and_what_is_held_outside_delay_starts() {
    let mut machine = lab(1000);
    let first = start(&mut machine, 1, share(2));
    machine.scheduler.set_measured(Measured { jobs: [(JobId(first), 990)].into(), ..Measured::default() });
    let second = start(&mut machine, 1, share(2));
    assert!(machine.why(second).contains("jobs count as the memory and GPU time that they use"));
    machine
        .scheduler
        .set_measured(Measured { outside: [(2, [(3, 960)].into())].into(), ..Measured::default() });
    assert!(machine.step().is_empty() && machine.why(second).contains("outside the queue"));
    machine.scheduler.set_measured(Measured::default());
    assert_eq!(machine.step(), [second]);
}

#[test]
fn a_gpu_that_is_used_outside_the_queue_or_without_a_booking_is_occupied() {
    let mut machine = lab(1000);
    machine
        .scheduler
        .set_measured(Measured { outside: [(2, [(3, 50)].into())].into(), ..Measured::default() });
    let job = start(&mut machine, 1, share(2));
    assert_eq!(machine.gpus_of(job), [3]);

    let mut machine = lab(2000);
    let [first, elsewhere] = [0, 1].map(|gpu| on(gpu, share(2), &machine));
    let first = start(&mut machine, 1, first);
    machine.scheduler.set_measured(Measured { strays: [(JobId(first), 2)].into(), ..Measured::default() });
    let elsewhere = start(&mut machine, 1, elsewhere);
    assert!(machine.why(elsewhere).ends_with("occupies GPU 0,2 already"));
}

#[test]
fn a_move_may_not_spread_an_owner_unless_their_gpu_is_drained() {
    let mut machine = lab(1000);
    let [here, there] = [0, 1].map(|gpu| on(gpu, share(2), &machine));
    let job = JobId(start(&mut machine, 1, here.clone()));
    assert!(machine.scheduler.place_for(job, &there, machine.now).is_some());
    start(&mut machine, 1, here);
    assert!(machine.scheduler.place_for(job, &there, machine.now).is_none());
    let mut accounts: Vec<_> = machine.scheduler.accounts().cloned().collect();
    accounts[0].drained = true;
    machine.scheduler.observe(0, accounts);
    assert!(machine.scheduler.place_for(job, &there, machine.now).is_some());
}

#[test]
fn the_largest_share_is_one_that_could_start() {
    let mut machine = lab(500);
    machine.step();
    assert_eq!(machine.scheduler.largest_share(&quotas(500), 1), Some(Bytes::gib(40)));
    assert_eq!(machine.scheduler.largest_share(&quotas(1500), 2), Some(Bytes::gib(60)));
    assert_eq!(machine.scheduler.largest_share(&quotas(2000), 2), None);
}

#[test]
fn idle_jobs_give_way_only_as_far_as_that_lets_a_job_start() {
    let mut machine = Machine::new(3);
    let [first, second, busy] = [(); 3].map(|()| JobId(machine.submit(whole(1))));
    let in_the_way = |machine: &mut Machine, going: &[JobId]| {
        machine
            .scheduler
            .idle_in_the_way(&[first, second], going, machine.now)
            .map(|(job, idle)| (job.0, idle.len()))
    };
    assert_eq!(in_the_way(&mut machine, &[]), None);
    let too_wide = machine.submit(whole(3));
    assert_eq!(in_the_way(&mut machine, &[]), None);
    assert_eq!(in_the_way(&mut machine, &[busy]), Some((too_wide, 2)));
    let narrow = machine.submit(whole(1));
    assert_eq!(in_the_way(&mut machine, &[]), Some((narrow, 1)));
}
