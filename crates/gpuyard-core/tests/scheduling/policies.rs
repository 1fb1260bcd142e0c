use gpuyard_core::inventory::{Link, PciePath};
use gpuyard_core::job::JobId;
use gpuyard_core::placement::Policy;
use gpuyard_core::request::Needs;
use gpuyard_core::scheduler::Submission;
use gpuyard_core::units::{Bytes, MilliCpus};

use crate::machine::{Machine, share, whole};

fn first_gpus<const N: usize>(machine: &mut Machine, sizes: [u64; N]) -> [u32; N] {
    sizes.map(|gib| {
        let job = machine.submit(share(gib));
        machine.gpus_of(job)[0]
    })
}

fn gpus(machine: &mut Machine, count: u32) -> Vec<u32> {
    let job = machine.submit(whole(count));
    machine.gpus_of(job)
}

/// `link` gives the NVLinks and the PCIe path between two GPUs.
fn wired(count: u32, link: impl Fn(u32, u32) -> (u32, PciePath)) -> Machine {
    let mut machine = Machine::new(count);
    for device in &mut machine.inventory.devices {
        let describe = |peer| {
            let (nvlinks, pcie) = link(device.index, peer);
            Link::new(peer, Some(pcie), Some(nvlinks))
        };
        device.links = (0..count).filter(|peer| *peer != device.index).map(describe).collect();
    }
    machine
}

/// A switch for each two GPUs, and a NUMA node for each four.
fn tree(one: u32, other: u32) -> PciePath {
    match one ^ other {
        1 => PciePath::Switch,
        2 | 3 => PciePath::NumaNode,
        _ => PciePath::System,
    }
}

#[test]
fn shares_spread_while_gpus_are_idle_and_pack_as_the_server_fills() {
    let mut machine = Machine::new(3);
    assert_eq!(first_gpus(&mut machine, [5, 5, 5, 5, 5, 5]), [0, 1, 2, 0, 1, 2]);

    let mut machine = Machine::new(3);
    assert!(matches!(first_gpus(&mut machine, [60, 60, 10, 10, 10, 10, 70]), [0, 1, 2, ..2, ..2, ..2, 2]));
    assert!(
        machine.reasons[&3].contains("spread while GPUs stand idle")
            && machine.reasons[&4].contains("over half full")
    );
}

#[test]
fn a_share_takes_the_smallest_idle_gpu_and_avoids_a_busy_outsider() {
    let mut machine = Machine::new(3);
    let memory = machine.inventory.devices[2].memory.as_mut().unwrap();
    memory.total = Bytes::gib(24);
    memory.free = Bytes::gib(24);
    machine.uses(0, 1000, 30);
    assert_eq!(first_gpus(&mut machine, [10, 10]), [2, 1]);
}

#[test]
fn a_share_joins_the_job_that_leaves_its_gpu_idle() {
    for (utilizations, chosen) in [([95, 20], 1), ([20, 95], 0)] {
        let mut machine = Machine::new(2);
        assert_eq!(first_gpus(&mut machine, [5, 5]), [0, 1]);
        for (gpu, busy) in machine.inventory.devices.iter_mut().zip(utilizations) {
            gpu.utilization_percent = Some(busy);
        }
        machine.step();
        assert_eq!(first_gpus(&mut machine, [5]), [chosen]);
    }
}

#[test]
fn booked_compute_is_packed_from_the_start() {
    let mut machine = Machine::new(3);
    let jobs = [(); 2].map(|()| machine.submit(Needs { books_compute: true, ..share(40) }));
    assert_eq!(jobs.map(|job| machine.gpus_of(job)), [[0], [0]]);
}

#[test]
fn the_default_learns_to_spare_a_model_that_is_asked_for() {
    let mut machine = Machine::new(4);
    for device in &mut machine.inventory.devices {
        device.name = Some(if device.index < 2 { "H100" } else { "L40" }.to_owned());
    }
    assert_eq!(gpus(&mut machine, 1), [0]);
    machine.finish(1);
    for _ in 0..8 {
        let job = machine.submit(Needs { models: vec!["h100".into()], ..whole(1) });
        machine.finish(job);
    }
    assert_eq!(gpus(&mut machine, 1), [2]);
}

#[test]
fn each_simple_policy_does_what_its_name_says() {
    let on = |policy, sizes| {
        let mut machine = Machine::new(3).with(policy);
        for (device, speed) in machine.inventory.devices.iter_mut().zip([10, 40, 20]) {
            device.core_mhz = Some(speed);
        }
        first_gpus(&mut machine, sizes)
    };
    assert_eq!(on(Policy::RoundRobin, [70, 5, 5, 20, 5]), [0, 1, 2, 1, 2]);
    assert_eq!(on(Policy::LeastLoaded, [30, 20, 10, 5, 5]), [0, 1, 2, 2, 1]);
    assert_eq!(on(Policy::BestScore, [30, 20, 30, 5, 5]), [1, 1, 2, 1, 1]);
    assert_eq!(on(Policy::Weighted, [30, 20, 30, 5, 5]), [1, 2, 1, 2, 0]);
    assert_eq!(on(Policy::BestFit, [30, 60, 20, 50, 5]), [0, 1, 1, 0, 2]);
}

#[test]
fn jobs_with_one_key_keep_to_one_gpu_while_it_has_room() {
    let mut machine = Machine::new(4).with(Policy::Affinity);
    let mut place = |job, affinity, gib| {
        machine.scheduler.submit(Submission { affinity, ..Submission::new(JobId(job), share(gib)) });
        machine.step();
        machine.gpus_of(job)[0]
    };
    let homes: Vec<_> = (0..16).map(|key| place(key, key, 1)).collect();
    assert_eq!(homes, (0..16).map(|key| place(100 + key, key, 1)).collect::<Vec<_>>());
    assert!((0..4).all(|gpu| homes.contains(&gpu)));
    assert_ne!(place(200, 0, 50), place(201, 0, 50));
}

#[test]
fn nvlink_comes_before_a_switch_and_a_switch_before_a_numa_node() {
    let mut machine = wired(8, |one, other| {
        (u32::from([one, other] == [3, 6] || [one, other] == [6, 3]), tree(one, other))
    });
    machine.uses(0, 1000, 50);
    assert_eq!([(); 3].map(|()| gpus(&mut machine, 2)), [[3, 6], [4, 5], [1, 2]]);
}

#[test]
fn small_jobs_fill_a_broken_island_before_they_break_another() {
    for policy in [Policy::Default, Policy::BestFit, Policy::Fgd, Policy::LeastLoaded] {
        let mut machine =
            wired(8, |one, other| (if one ^ other < 4 { 4 } else { 0 }, tree(one, other))).with(policy);
        machine.uses(5, 1000, 50);
        assert_eq!(
            [1, 2, 4].map(|count| gpus(&mut machine, count)),
            [vec![4], vec![6, 7], vec![0, 1, 2, 3]],
            "{policy}"
        );
    }
}

#[test]
fn a_job_gets_gpus_of_one_model_if_it_can() {
    let mut machine = wired(5, |one, other| (0, tree(one, other)));
    for (device, name) in machine.inventory.devices.iter_mut().zip(["H100", "L4", "H100", "T4", "A10"]) {
        device.name = Some(name.to_owned());
    }
    assert_eq!([(); 2].map(|()| gpus(&mut machine, 2)), [[0, 2], [1, 3]]);
    assert!(machine.reasons[&2].contains("they differ"));
}

#[test]
fn behind_an_nvswitch_a_job_keeps_to_one_numa_node() {
    let mut machine = wired(8, |one, other| (18, tree(one, other)));
    for gpu in [0, 1, 2] {
        machine.uses(gpu, 1000, 50);
    }
    assert!(gpus(&mut machine, 2).iter().all(|gpu| *gpu >= 4));
}

#[test]
fn a_very_large_node_is_searched_well_enough() {
    let mut machine = wired(32, |one, other| (u32::from(one % 4 == other % 4), PciePath::System));
    machine.uses(0, 1000, 50);
    assert_eq!(gpus(&mut machine, 8), [1, 5, 9, 13, 17, 21, 25, 29]);
}

#[test]
fn a_job_is_kept_to_its_gpus_cpus_unless_those_are_booked() {
    let mut machine = Machine::new(4);
    for device in &mut machine.inventory.devices {
        device.cpus = Some(if device.index < 2 { (0..8).collect() } else { (8..16).collect() });
    }
    let jobs = [6, 6, 2].map(|cpus| machine.submit(Needs { cpus: MilliCpus::cores(cpus), ..whole(1) }));
    machine.finish(jobs[1]);
    assert_eq!(machine.scheduler.cpus_near(JobId(jobs[2])), Some((8..16).collect()));
    let crowded = machine.submit(Needs { cpus: MilliCpus::cores(3), ..whole(1) });
    assert_eq!((machine.gpus_of(crowded), machine.scheduler.cpus_near(JobId(crowded))), (vec![1], None));
}
