//! The library's migrators, on real processes.

use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use gpuyard::{
    GpuDevice, LiveMigrator, LoadBalancer, MigrationPlan, Migrator, RestartMigrator, SelectionStrategy,
};

use crate::rig::{Process, Rig, assert_has, is_inside, until};

fn balancer(migrator: impl Migrator + 'static) -> (LoadBalancer, Vec<Arc<GpuDevice>>, u64) {
    let devices = GpuDevice::discover().unwrap();
    let balancer = LoadBalancer::new(devices.clone(), SelectionStrategy::LeastLoaded).with_migrator(migrator);
    let [_, minor] = [9, 1].map(|priority| balancer.register_workload(0, 1 << 30, 0.9, priority).unwrap());
    (balancer, devices, minor)
}

fn trainer() -> Command {
    let mut command = Command::new("testjob");
    command.args(["--train", "steps"]).stdout(Stdio::null());
    command
}

fn progresses() -> u64 {
    let steps = || std::fs::read_to_string("steps").unwrap_or_default().trim().parse::<u64>().unwrap_or(0);
    let before = steps();
    until("it takes steps", || steps() > before + 1);
    before
}

fn processes_on_each() -> Vec<usize> {
    gpuyard::discover().unwrap().iter().map(|gpu| gpu.processes.as_ref().unwrap().len()).collect()
}

#[test]
fn rebalance_restarts_a_real_process_on_the_other_gpu() {
    if !is_inside() {
        return Rig::new(2).run_inside();
    }
    let migrator = Arc::new(RestartMigrator::new("USR1", Duration::from_secs(30)).unwrap());
    let (balancer, devices, minor) = balancer(migrator.clone());
    migrator.start(minor, &devices[0], trainer).unwrap();
    progresses();
    let results = balancer.rebalance().unwrap();
    assert!(results[0].success && results[0].bytes_transferred > 0, "{results:?}");
    assert_eq!(processes_on_each(), [0, 1]);
    assert!(progresses() >= std::fs::read_to_string("steps.saved").unwrap().parse().unwrap());
    assert_eq!(migrator.stop(minor).unwrap().code(), Some(3));
    assert_eq!(processes_on_each(), [0, 0]);
}

#[test]
fn execute_migration_moves_a_real_process_live_once_doctor_has_passed() {
    if !is_inside() {
        return Rig::new(2).run_inside();
    }
    let migrator = Arc::new(LiveMigrator::new("gpuyard"));
    let (balancer, _, minor) = balancer(migrator.clone());
    let process = Process::start(trainer().env("CUDA_VISIBLE_DEVICES", "0"));
    migrator.attach(minor, process.0.id()).unwrap();
    progresses();
    let plan = MigrationPlan {
        approved: true,
        ..balancer.create_migration_plan(balancer.workload(minor).unwrap(), 1).unwrap()
    };
    assert_has(balancer.execute_migration(&plan).unwrap().error_message.unwrap(), "gpuyard doctor");
    assert!(Command::new("gpuyard").arg("doctor").output().unwrap().status.success());
    let result = balancer.execute_migration(&plan).unwrap();
    assert!(result.success, "{result:?}");
    assert_eq!(processes_on_each(), [0, 1]);
    progresses();
}
