//! What jobs and users count as.

use gpuyard_core::charges::{Charges, Meter};
use gpuyard_core::job::JobId;
use gpuyard_core::ledger::Tolerance;
use gpuyard_core::request::Needs;
use gpuyard_core::units::{Bytes, Millis};

use crate::machine::{Machine, share};

/// Jobs belong to `u`, as outside processes do, unless they are among `others`.
fn measure(machine: &mut Machine, meter: &mut Meter, others: &[u64]) -> Charges {
    machine.step();
    let tolerance = Tolerance { memory: Bytes::gib(2), utilization_percent: 10 };
    let user_of = |job: JobId| Some(if others.contains(&job.0) { "v" } else { "u" }.to_owned());
    meter.measure(machine.now, machine.scheduler.accounts(), tolerance, user_of)
}

fn set_busy(machine: &mut Machine, whole: u32, each: &[Option<u32>]) {
    let gpu = &mut machine.inventory.devices[0];
    gpu.utilization_percent = Some(whole);
    for (process, percent) in gpu.processes.iter_mut().flatten().zip(each) {
        process.utilization_percent = *percent;
    }
}

fn above_bookings(charges: &Charges) -> Vec<f64> {
    charges.users.iter().map(|charge| (charge.above_bookings * 1000.0).round() / 1000.0).collect()
}

fn two_small_jobs() -> Machine {
    let mut machine = Machine::new(1);
    for job in [1, 2] {
        machine.submit(share(8));
        machine.uses(0, job, 4);
    }
    machine
}

#[test]
fn a_job_counts_as_the_memory_that_it_uses_on_each_gpu() {
    let mut machine = Machine::new(2);
    machine.submit(Needs { gpus: 2, ..share(10) });
    machine.uses(0, 1, 70);
    machine.uses(1, 1, 5);
    let charges = measure(&mut machine, &mut Meter::default(), &[]);
    assert_eq!((above_bookings(&charges), charges.jobs[&JobId(1)]), (vec![0.75, 0.0], 1.0));
}

#[test]
fn a_job_within_its_booking_counts_as_that() {
    let mut machine = two_small_jobs();
    set_busy(&mut machine, 10, &[Some(5), Some(5)]);
    let charges = measure(&mut machine, &mut Meter::default(), &[2]);
    assert!(above_bookings(&charges) == [0.0, 0.0] && charges.jobs.is_empty());
}

#[test]
fn gpu_time_counts_and_is_never_more_than_the_gpu_has() {
    let mut machine = two_small_jobs();
    set_busy(&mut machine, 100, &[Some(70), Some(30)]);
    assert_eq!(above_bookings(&measure(&mut machine, &mut Meter::default(), &[2])), [0.6, 0.2]);
    set_busy(&mut machine, 100, &[Some(100), Some(100)]);
    assert_eq!(above_bookings(&measure(&mut machine, &mut Meter::default(), &[2])), [0.4, 0.4]);
    machine.uses(0, 2, 72);
    set_busy(&mut machine, 100, &[Some(100), Some(0)]);
    assert_eq!(above_bookings(&measure(&mut machine, &mut Meter::default(), &[])), [0.8]);
}

#[test]
fn time_that_the_driver_does_not_divide_is_charged_only_to_a_sole_user() {
    let mut machine = two_small_jobs();
    set_busy(&mut machine, 90, &[None, None]);
    assert_eq!(above_bookings(&measure(&mut machine, &mut Meter::default(), &[])), [0.7]);
    assert_eq!(above_bookings(&measure(&mut machine, &mut Meter::default(), &[2])), [0.0, 0.0]);
}

#[test]
fn a_pause_is_not_charged_and_frees_the_quota_only_slowly() {
    let (mut machine, mut meter) = (two_small_jobs(), Meter::default());
    set_busy(&mut machine, 100, &[Some(100), Some(0)]);
    measure(&mut machine, &mut meter, &[2]);
    set_busy(&mut machine, 0, &[Some(0), Some(0)]);
    machine.now += Millis::seconds(10);
    let charges = measure(&mut machine, &mut meter, &[2]);
    assert_eq!((above_bookings(&charges), charges.jobs[&JobId(1)]), (vec![0.0, 0.0], 0.5));
    machine.now += Millis::seconds(60);
    assert!(measure(&mut machine, &mut meter, &[2]).jobs.is_empty());
}

#[test]
fn outside_use_is_always_charged_and_counts_for_a_quota_unless_it_is_idle() {
    let mut machine = Machine::new(1);
    let outside = |machine: &mut Machine| {
        let charge = measure(machine, &mut Meter::default(), &[]).users.remove(0);
        (charge.outside, charge.outsiders.len())
    };
    machine.uses(0, 1000, 2);
    assert_eq!(outside(&mut machine), (0.025, 0));
    set_busy(&mut machine, 50, &[Some(50)]);
    assert_eq!(outside(&mut machine), (0.5, 1));
    machine.uses(0, 1001, 58);
    assert_eq!(outside(&mut machine), (0.75, 2));
}
