use gpuyard_core::inventory::ComputeMode;
use gpuyard_core::job::JobId;
use gpuyard_core::request::Needs;
use gpuyard_core::scheduler::Trust;
use gpuyard_core::units::MilliCpus;

use crate::machine::{CORES, Machine, cores, limited, share, whole};

#[test]
fn priority_goes_first_then_age() {
    let mut machine = Machine::new(1);
    let blocker = machine.submit(whole(1));
    let jobs = [0, 5, -1, 5].map(|priority| machine.enqueue(whole(1), priority, &[]));
    let mut order = machine.finish(blocker);
    for position in 0..3 {
        order.extend(machine.finish(order[position]));
    }
    assert_eq!(order, [jobs[1], jobs[3], jobs[0], jobs[2]]);
}

#[test]
fn small_jobs_pass_until_only_they_are_in_the_way() {
    let mut machine = Machine::new(2);
    let (earlier, big, small) =
        (machine.submit(whole(1)), machine.submit(whole(2)), machine.submit(whole(1)));
    assert!(machine.runs(small));
    let late = machine.submit(share(1));
    assert_eq!(machine.finish(earlier), [0; 0]);
    assert_eq!(machine.why(late), "needs 1 GPU with 1G: GPU 0 is reserved for job 2; GPU 1 is held by job 3");
    assert_eq!(machine.finish(small), [big]);
}

#[test]
fn exclusive_gpus_are_reserved_even_where_pids_cannot_be_matched() {
    let mut machine = Machine::in_container(2);
    for gpu in &mut machine.inventory.devices {
        gpu.compute_mode = Some(ComputeMode::Exclusive);
    }
    let [earlier, _, passer, _] = [1, 2, 1, 1].map(|gpus| machine.submit(whole(gpus)));
    machine.uses(1, passer as u32, 10);
    assert_eq!(machine.finish(earlier), [0; 0]);
}

#[test]
fn with_time_limits_only_a_job_that_ends_in_time_passes() {
    let mut machine = Machine::new(2);
    machine.submit(limited(whole(1), 100));
    machine.submit(whole(2));
    let jobs = [limited(whole(1), 101), whole(1), limited(whole(1), 100)].map(|needs| machine.submit(needs));
    assert_eq!(jobs.map(|job| machine.runs(job)), [false, false, true]);
}

#[test]
fn a_job_kept_out_by_an_outsider_idles_nothing() {
    let mut machine = Machine::new(2);
    machine.uses(0, 1000, 40);
    let big = machine.submit(whole(2));
    assert_eq!(
        machine.why(big),
        "needs 2 whole GPUs, and 1 is free: GPU 0 is held by u's python (pid 1000, 40G)"
    );
    for _ in 0..20 {
        let small = machine.submit(whole(1));
        assert!(machine.runs(small));
        machine.finish(small);
    }
}

#[test]
fn a_job_waiting_for_gpus_keeps_no_cpus() {
    let mut machine = Machine::new(1);
    let blocker = machine.submit(whole(1));
    let urgent = machine.enqueue(Needs { cpus: MilliCpus::cores(CORES), ..whole(1) }, 9, &[]);
    let first = machine.submit(cores(8));
    assert!(machine.runs(first));

    machine.finish(blocker);
    let second = machine.submit(cores(8));
    assert_eq!(machine.why(second), "needs --cpus 8, with 0 free; the rest is reserved for job 2");
    assert_eq!(machine.finish(first), [urgent]);
}

#[test]
fn jobs_that_book_nothing_are_limited() {
    let mut machine = Machine::new(0);
    let jobs = [(); 3].map(|()| machine.submit(Needs::default()));
    assert!(machine.why(jobs[2]).starts_with("2 jobs with no GPU"));
    assert_eq!(machine.finish(jobs[0]), [jobs[2]]);
}

#[test]
fn failure_runs_down_a_chain_of_any_length() {
    let mut machine = Machine::new(1);
    let first = machine.submit(whole(1));
    let last = (0..50_000).fold(first, |previous, _| machine.enqueue(whole(1), 0, &[previous]));
    assert_eq!(machine.why(first + 1), "waits for job 1 to succeed");
    let doomed = machine.scheduler.finish(JobId(first), false);
    assert_eq!((doomed.len(), doomed.last()), (50_000, Some(&(JobId(last), JobId(last - 1)))));
}

#[test]
fn a_gpu_job_keeps_its_cpus_while_a_reading_is_due_but_not_while_the_driver_is_down() {
    for (then, starts) in [(Trust::Current, 1), (Trust::None, 2)] {
        let mut machine = Machine::new(1);
        machine.step();
        machine.enqueue(Needs { cpus: MilliCpus::cores(CORES), ..whole(1) }, 0, &[]);
        machine.enqueue(cores(1), 0, &[]);
        assert_eq!(machine.plan(Trust::Aging), [0; 0]);
        assert!(machine.scheduler.awaits_reading());
        assert_eq!(machine.plan(then), [starts]);
    }
}

#[test]
fn joining_a_line_of_equal_jobs_needs_no_pass() {
    let mut machine = Machine::new(1);
    machine.submit(whole(1));
    machine.submit(share(5));
    machine.enqueue(share(5), 0, &[]);
    assert!(!machine.scheduler.has_news());
    machine.enqueue(share(6), 0, &[]);
    assert!(machine.scheduler.has_news());
}
