use gpuyard_core::inventory::{ComputeMode, DeviceKey};
use gpuyard_core::job::JobId;
use gpuyard_core::ledger::{Booking, Ledger, Owner, Tenant};
use gpuyard_core::placement::Policy;
use gpuyard_core::request::Needs;
use gpuyard_core::units::{Bytes, Millis};

use crate::machine::{Machine, cores, share, whole};

#[test]
fn a_job_is_charged_the_greater_of_booked_and_used() {
    let mut machine = Machine::new(1);
    let job = machine.submit(share(20)) as u32;
    assert_eq!(machine.available(0), 60);
    machine.uses(0, job, 15);
    assert_eq!(machine.available(0), 60);
    machine.uses(0, job, 50);
    let late = machine.submit(share(40));
    assert_eq!(machine.why(late), "needs 1 GPU with 40G: GPU 0 has 30G free beside job 1 (50G)");
}

#[test]
fn a_gpu_is_not_reused_before_a_reading_shows_what_was_left_on_it() {
    let mut machine = Machine::new(1);
    let (first, second) = (machine.submit(whole(1)), machine.submit(whole(1)));
    machine.scheduler.finish(JobId(first), true);
    assert_eq!(machine.step(), [0; 0]);
    assert_eq!(machine.finish(first), [second]);
}

#[test]
fn best_fit_counts_outside_use() {
    let mut machine = Machine::new(3).with(Policy::BestFit);
    machine.uses(1, 1000, 30);
    machine.uses(2, 1001, 70);
    let job = machine.submit(share(20));
    assert_eq!(machine.gpus_of(job), [1]);
}

#[test]
fn without_pids_a_job_is_not_charged_twice_nor_an_outsider_forgotten() {
    let mut machine = Machine::in_container(1);
    machine.uses(0, 1000, 30);
    let job = machine.submit(share(20)) as u32;
    assert_eq!(machine.available(0), 30, "before the job allocates");
    machine.uses(0, job, 20);
    assert_eq!(machine.available(0), 30, "after it has");
    machine.ledger = Ledger::default();
    assert_eq!(machine.available(0), 30, "after a restart");
}

#[test]
fn without_pids_an_outsider_that_leaves_or_grows_is_followed() {
    let mut machine = Machine::in_container(1);
    machine.uses(0, 1000, 10);
    let job = machine.submit(share(40)) as u32;
    machine.step();
    machine.uses(0, 1000, 25);
    assert_eq!(machine.available(0), 15);
    machine.uses(0, job, 40);
    machine.uses(0, 1000, 0);
    assert_eq!(machine.available(0), 40);
}

#[test]
fn without_pids_a_late_outsider_is_not_hidden_by_later_bookings() {
    let mut machine = Machine::in_container(1);
    let first = machine.submit(share(10)) as u32;
    machine.uses(0, first, 10);
    machine.uses(0, 1000, 45);
    let (second, third) = (machine.submit(share(20)), machine.submit(share(20)));
    assert!(machine.runs(second) && !machine.runs(third));
}

#[test]
fn a_whole_job_prefers_an_empty_gpu_but_accepts_a_small_idle_guest() {
    let mut machine = Machine::new(4);
    machine.uses(0, 1000, 1);
    machine.uses(1, 1001, 5);
    machine.uses(2, 1002, 1);
    machine.inventory.devices[2].utilization_percent = Some(90);
    let jobs = [(); 3].map(|()| machine.submit(whole(1)));
    assert_eq!((machine.gpus_of(jobs[0]), machine.gpus_of(jobs[1])), (vec![3], vec![0]));

    machine.inventory.devices[2].utilization_percent = Some(0);
    machine.now += Millis::seconds(1);
    assert_eq!(machine.step(), [0; 0], "one quiet moment is not idleness");
    machine.now += Millis::seconds(5);
    assert_eq!(machine.step(), [jobs[2]]);
}

#[test]
fn a_claim_is_honoured_and_named() {
    let mut machine = Machine::new(1);
    let booking = Booking {
        device: DeviceKey("GPU-0".into()),
        bytes: Bytes::gib(50),
        whole: false,
        baseline: Bytes::ZERO,
    };
    let owner = Owner::Claim { name: None, user: "u2".into(), job: JobId(7) };
    machine.claims.push(Tenant {
        token: "t".into(),
        owner,
        bookings: vec![booking],
        roots: Some(vec![1000]),
    });
    machine.uses(0, 1000, 45);
    assert_eq!(machine.available(0), 30);
    let job = machine.submit(whole(1));
    assert_eq!(machine.why(job), "needs 1 whole GPU: GPU 0 is held by u2's job 7 (50G)");
}

#[test]
fn a_gpu_in_exclusive_mode_takes_one_process() {
    let mut machine = Machine::new(2);
    for gpu in &mut machine.inventory.devices {
        gpu.compute_mode = Some(ComputeMode::Exclusive);
    }
    machine.uses(0, 1000, 1);
    let (first, second) = (machine.submit(share(1)), machine.submit(share(1)));
    assert_eq!(machine.gpus_of(first), [1]);
    assert!(!machine.runs(second));
}

#[test]
fn ram_that_is_booked_and_not_yet_used_is_not_booked_again() {
    let mut machine = Machine::new(0);
    let ram = Needs { ram: Bytes::gib(20), ..cores(1) };
    machine.ram_available(50);
    let jobs = [(); 3].map(|()| machine.submit(ram.clone()));
    assert_eq!(machine.why(jobs[2]), "needs 20G of RAM, with 10G free");
    machine.ram_available(10);
    assert_eq!(machine.why(jobs[2]), "needs 20G of RAM, with 10G free", "nor charged twice once it is used");
    machine.ram_available(30);
    assert_eq!(machine.finish(jobs[0]), [jobs[2]]);
}

#[test]
fn a_busy_guest_is_noticed_between_two_whole_jobs() {
    let mut machine = Machine::new(1);
    let (first, _) = (machine.submit(whole(1)), machine.submit(whole(1)));
    machine.uses(0, 1000, 1);
    machine.inventory.devices[0].utilization_percent = Some(100);
    assert_eq!(machine.finish(first), [0; 0]);
}

#[test]
fn unified_memory_is_one_pool_with_ram() {
    let mut machine = Machine::new(1);
    machine.inventory.devices[0].memory.as_mut().unwrap().unified = true;
    machine.submit(Needs { ram: Bytes::gib(50), ..Needs::default() });
    let job = machine.submit(share(40));
    assert_eq!(machine.why(job), "needs 40G of RAM, with 30G free");
}

#[test]
fn no_job_starts_on_a_host_under_pressure() {
    let mut machine = Machine::new(1);
    machine.set_pressure(true);
    let job = machine.submit(whole(1));
    assert!(!machine.runs(job) && machine.why(job).contains("short of memory"));
    machine.set_pressure(false);
    assert_eq!(machine.step(), [job]);
}
