//! The library's balancer, on described devices. `cli/library.rs` has it on the stand-in driver.
#![allow(clippy::unwrap_used, clippy::panic)]

use std::collections::BTreeSet;
use std::sync::{Arc, Barrier, Mutex, OnceLock};

use gpuyard::SelectionStrategy::{Affinity, BestScore, LeastLoaded, RoundRobin};
use gpuyard::*;

const GIB: u64 = 1 << 30;

fn gpus(count: usize) -> Vec<Arc<GpuDevice>> {
    (0..count).map(|index| Arc::new(GpuDevice::new(index, "described", 80 * GIB))).collect()
}

fn obliging(workload: &MigratableWorkload, _: &GpuDevice, _: &GpuDevice) -> Result<u64, MigratorError> {
    Ok(workload.memory_size)
}

fn balancer(count: usize) -> LoadBalancer {
    LoadBalancer::new(gpus(count), LeastLoaded).with_migrator(obliging)
}

fn configure(balancer: &LoadBalancer, edit: impl FnOnce(&mut MigrationConfig)) {
    let mut config = balancer.migration_config();
    edit(&mut config);
    balancer.set_migration_config(config).unwrap();
}

/// Two workloads that together overload a device. The second matters less.
fn overload(balancer: &LoadBalancer, device: usize) -> [u64; 2] {
    [9, 1].map(|priority| balancer.register_workload(device, 10 * GIB, 0.7, priority).unwrap())
}

fn plan(balancer: &LoadBalancer, id: u64, target: usize) -> Result<MigrationPlan, BalanceError> {
    balancer.create_migration_plan(balancer.workload(id).unwrap(), target)
}

fn picks(balancer: &LoadBalancer, count: usize) -> Vec<usize> {
    let pick = |_| {
        balancer.select_device().map(|device| device.index()).inspect(|index| balancer.task_started(*index))
    };
    (0..count).map(pick).map(Result::unwrap).collect()
}

#[test]
fn each_strategy_chooses_as_it_says() {
    assert_eq!(picks(&LoadBalancer::new(gpus(3), RoundRobin), 5), [0, 1, 2, 0, 1]);

    let least = balancer(3);
    overload(&least, 0);
    assert_eq!(picks(&least, 5), [1, 2, 1, 2, 0]);

    let rated = |index, speed| Arc::new(GpuDevice::new(index, "rated", GIB).with_performance(speed).unwrap());
    let best = LoadBalancer::new(vec![rated(0, 100.0), rated(1, 300.0)], BestScore);
    assert_eq!(best.select_weighted().unwrap().index(), 1);
    assert_eq!(picks(&best, 40)[0], 1);
    assert_eq!(best.get_stats().active_tasks, [10, 30]);

    let sticky = LoadBalancer::new(gpus(4), Affinity);
    let of_a_thread = |_| std::thread::scope(|scope| scope.spawn(|| picks(&sticky, 3)).join().unwrap());
    let threads: Vec<_> = (0..64).map(of_a_thread).collect();
    assert!(threads.iter().all(|picks| picks == &[picks[0]; 3]));
    assert_eq!(threads.iter().map(|picks| picks[0]).collect::<BTreeSet<_>>().len(), 4);
}

#[test]
fn devices_are_known_by_their_own_index() {
    let balancer = LoadBalancer::new(
        [5, 2, 5].map(|index| Arc::new(GpuDevice::new(index, "odd", GIB))).into(),
        LeastLoaded,
    );
    assert_eq!((balancer.device_count(), picks(&balancer, 3)), (2, vec![5, 2, 5]));
    assert_eq!(balancer.register_workload(0, 1, 0.0, 0), Err(BalanceError::UnknownDevice(0)));
}

#[test]
fn a_move_is_the_migrators_and_changes_the_loads() {
    let calls = Arc::new(Mutex::new(Vec::new()));
    let noted = Arc::clone(&calls);
    let balancer =
        balancer(2).with_migrator(move |workload: &MigratableWorkload, from: &GpuDevice, to: &GpuDevice| {
            noted.lock().unwrap().push((workload.id, from.index(), to.index()));
            Ok(1234)
        });
    let [_, minor] = overload(&balancer, 0);
    let results = balancer.rebalance().unwrap();
    assert_eq!((results.len(), results[0].bytes_transferred), (1, 1234));
    assert_eq!(*calls.lock().unwrap(), [(minor, 0, 1)]);
    assert_eq!([0, 1].map(|index| balancer.get_device_utilization(index)), [0.7, 0.7]);
    assert!(!balancer.is_imbalanced());
    let stats = balancer.get_stats();
    assert_eq!((stats.migrations_from, stats.migrations_to), (vec![1, 0], vec![0, 1]));
}

#[test]
fn without_a_migrator_a_move_is_an_error() {
    let balancer = LoadBalancer::new(gpus(2), LeastLoaded);
    assert_eq!(balancer.rebalance(), Ok(Vec::new()));
    let [_, minor] = overload(&balancer, 0);
    assert_eq!(balancer.rebalance(), Err(BalanceError::NoMigrator));
    assert_eq!(
        balancer.execute_migration(&plan(&balancer, minor, 1).unwrap()),
        Err(BalanceError::NoMigrator)
    );
    assert_eq!((balancer.workload(minor).unwrap().source_device, balancer.get_migration_stats().0), (0, 0));
}

#[test]
fn a_failure_moves_nothing_and_makes_later_plans_dearer() {
    let balancer = balancer(2)
        .with_migrator(|_: &MigratableWorkload, _: &GpuDevice, _: &GpuDevice| Err("link down".into()));
    configure(&balancer, |config| config.migration_cooldown_secs = 0);
    let [_, minor] = overload(&balancer, 0);
    let before = plan(&balancer, minor, 1).unwrap().estimated_cost;
    let [result] = &balancer.rebalance().unwrap()[..] else { panic!("a failed pair is tried once") };
    assert_eq!(
        (result.success, result.bytes_transferred, result.error_message.as_deref()),
        (false, 0, Some("link down"))
    );
    assert_eq!(
        (balancer.get_migration_stats(), balancer.get_stats().memory_per_device),
        ((1, 0, 0.0), vec![20 * GIB, 0])
    );
    assert_eq!(plan(&balancer, minor, 1).unwrap().estimated_cost, before * 1.5);
    assert_eq!(balancer.calculate_transfer_cost(1, 0, 10 * GIB), Ok(before));
}

#[test]
fn a_migrator_that_panics_leaves_nothing_booked() {
    let balancer =
        balancer(2).with_migrator(|_: &MigratableWorkload, _: &GpuDevice, _: &GpuDevice| panic!("a bug"));
    let [_, minor] = overload(&balancer, 0);
    assert!(std::thread::scope(|scope| scope.spawn(|| balancer.rebalance()).join()).is_err());
    assert_eq!(balancer.suggest_device(80 * GIB).unwrap().index(), 1);
    assert_eq!(balancer.unregister_workload(0, minor), Ok(()));
}

#[test]
fn large_workloads_are_approved_at_a_cost_in_seconds_that_follows_experience() {
    let balancer = balancer(2);
    let ids = [0, 1].map(|priority| balancer.register_workload(0, 40 * GIB, 0.7, priority).unwrap());
    let plan = plan(&balancer, ids[0], 1).unwrap();
    assert!(plan.approved && (4.0..5.0).contains(&plan.estimated_cost), "{plan:?}");
    balancer.execute_migration(&plan).unwrap();
    assert!(balancer.calculate_transfer_cost(0, 1, 40 * GIB).unwrap() < plan.estimated_cost * 0.75);
}

#[test]
fn load_comes_from_readings_and_from_what_is_registered() {
    let devices = gpus(3);
    let balancer = LoadBalancer::new(devices.clone(), LeastLoaded);
    devices[0].report(Some(0.9), Some(72 * GIB)).unwrap();
    balancer.register_workload(1, 72 * GIB, 0.9, 0).unwrap();
    let overloaded = balancer.identify_overloaded_devices();
    assert_eq!(
        overloaded.iter().map(|load| (load.device_index, load.measured)).collect::<Vec<_>>(),
        [(0, true), (1, false)]
    );
    assert!(overloaded.iter().all(|load| (load.combined_load - 0.9).abs() < 1e-5));
    assert_eq!(balancer.identify_underutilized_devices()[0].device_index, 2);
    assert!((balancer.get_cluster_utilization() - 0.6).abs() < 1e-5);
}

#[test]
fn only_a_device_with_room_is_suggested_or_moved_to() {
    for strategy in [RoundRobin, LeastLoaded, BestScore, Affinity] {
        let devices = gpus(3);
        let balancer = LoadBalancer::new(devices.clone(), strategy);
        devices[0].report(None, Some(u64::MAX)).unwrap();
        devices[1].report(None, Some(50 * GIB)).unwrap();
        balancer.register_workload(1, 20 * GIB, 0.0, 0).unwrap();
        for _ in 0..9 {
            balancer.task_started(2);
        }
        for _ in 0..6 {
            assert_eq!(balancer.suggest_device(11 * GIB).unwrap().index(), 2);
        }
        assert_eq!(
            balancer.suggest_device(u64::MAX).unwrap_err(),
            BalanceError::NoRoom { needed: u64::MAX, free: 80 * GIB }
        );
    }

    let balancer = LoadBalancer::new(
        [80, 8]
            .iter()
            .enumerate()
            .map(|(index, gib)| Arc::new(GpuDevice::new(index, "mixed", gib * GIB)))
            .collect(),
        LeastLoaded,
    )
    .with_migrator(obliging);
    let [_, minor] = overload(&balancer, 0);
    assert!(matches!(plan(&balancer, minor, 1), Err(BalanceError::NoRoom { .. })));
    assert_eq!((balancer.find_migration_target(0), balancer.rebalance()), (Ok(None), Ok(Vec::new())));
}

#[test]
fn a_plan_is_checked_again_when_it_is_carried_out() {
    let balancer = balancer(2);
    let [_, minor] = overload(&balancer, 0);
    let good = plan(&balancer, minor, 1).unwrap();
    let bad_target = MigrationPlan { target_device: 7, ..good.clone() };
    assert_eq!(balancer.execute_migration(&bad_target), Err(BalanceError::UnknownDevice(7)));
    let hog = balancer.register_workload(1, 75 * GIB, 0.0, 0).unwrap();
    assert!(matches!(balancer.execute_migration(&good), Err(BalanceError::NoRoom { .. })));
    balancer.unregister_workload(1, hog).unwrap();
    assert!(balancer.execute_migration(&good).unwrap().success);
    assert_eq!(
        balancer.execute_migration(&good),
        Err(BalanceError::WrongDevice { id: minor, given: 0, actual: 1 })
    );
}

#[test]
fn a_plan_that_another_move_has_made_pointless_is_refused() {
    let balancer = balancer(2);
    let [first, second] = overload(&balancer, 0).map(|id| plan(&balancer, id, 1).unwrap());
    assert!(balancer.execute_migration(&first).unwrap().success && second.approved);
    assert_eq!(balancer.execute_migration(&second), Err(BalanceError::Outdated));
}

#[test]
fn a_workload_that_takes_more_than_it_declared_is_not_passed_back_and_forth() {
    let devices = gpus(2);
    let balancer = LoadBalancer::new(devices.clone(), LeastLoaded).with_migrator(obliging);
    configure(&balancer, |config| config.migration_cooldown_secs = 0);
    let id = balancer.register_workload(0, 48 * GIB, 0.3, 0).unwrap();
    for _ in 0..5 {
        let home = balancer.workload(id).unwrap().source_device;
        devices[home].report(Some(1.0), None).unwrap();
        devices[1 - home].report(Some(0.0), None).unwrap();
        balancer.rebalance().unwrap();
    }
    assert_eq!(balancer.get_migration_stats().0, 1);
}

#[test]
fn the_benefit_depends_on_both_loads() {
    let balancer = balancer(4);
    let [_, minor] = overload(&balancer, 0);
    balancer.register_workload(2, GIB, 0.3, 0).unwrap();
    let lone = balancer.register_workload(3, 20 * GIB, 1.0, 0).unwrap();
    let [idle, light, busy] = [1, 2, 3].map(|target| plan(&balancer, minor, target).unwrap());
    assert!(idle.expected_benefit > light.expected_benefit && light.approved && busy.net_benefit < 0.0);
    assert_eq!(balancer.execute_migration(&busy), Err(BalanceError::NotApproved));
    assert_eq!(plan(&balancer, lone, 1).unwrap().expected_benefit, 0.0, "that would only move the problem");
}

#[test]
fn the_least_important_workload_moves_and_both_ends_cool_down() {
    let balancer = balancer(4);
    configure(&balancer, |config| config.migration_cooldown_secs = u64::MAX);
    let ids = [5, 1, 9, 3].map(|priority| balancer.register_workload(0, GIB, 0.4, priority).unwrap());
    assert_eq!(balancer.select_workload_for_migration(0).unwrap().id, ids[1]);
    let moved = |results: Vec<MigrationResult>| {
        results.iter().map(|done| (done.workload_id, done.target_device)).collect::<Vec<_>>()
    };
    assert_eq!(moved(balancer.rebalance().unwrap()), [(ids[1], 1)]);
    assert_eq!((balancer.find_migration_target(0), balancer.rebalance()), (Ok(None), Ok(Vec::new())));

    overload(&balancer, 2);
    balancer.register_workload(3, GIB, 0.45, 0).unwrap();
    assert_eq!(balancer.find_migration_target(2), Ok(Some(3)), "device 1 is lighter, but cooling down");
}

#[test]
fn the_pending_limit_counts_moves_under_way_on_every_thread() {
    let gate = Arc::new(Barrier::new(2));
    let held = Arc::clone(&gate);
    let balancer = balancer(4).with_migrator(move |_: &MigratableWorkload, _: &GpuDevice, _: &GpuDevice| {
        for _ in 0..2 {
            held.wait();
        }
        Ok(1)
    });
    configure(&balancer, |config| config.max_pending_migrations = 1);
    let ([_, first], [_, second]) = (overload(&balancer, 0), overload(&balancer, 2));
    let plans = [plan(&balancer, first, 1).unwrap(), plan(&balancer, second, 3).unwrap()];
    std::thread::scope(|scope| {
        scope.spawn(|| balancer.execute_migration(&plans[0]));
        gate.wait();
        let seen = (
            balancer.execute_migration(&plans[1]),
            balancer.workload(first),
            balancer.unregister_workload(0, first),
        );
        let room = balancer.register_workload(1, 71 * GIB, 0.0, 0);
        gate.wait();
        assert_eq!(
            (seen.0, seen.2),
            (Err(BalanceError::TooManyPending(1)), Err(BalanceError::Migrating(first)))
        );
        assert!(seen.1.unwrap().migrating && room.is_err());
    });
    assert!(!balancer.workload(first).unwrap().migrating);

    let one_at_a_time = self::balancer(4);
    configure(&one_at_a_time, |config| config.max_pending_migrations = 1);
    for device in [0, 2] {
        overload(&one_at_a_time, device);
    }
    assert_eq!(one_at_a_time.rebalance().unwrap().len(), 2, "it is no cap on a call");
}

#[test]
fn a_rising_load_is_relieved_before_anything_is_overloaded() {
    for predictive in [true, false] {
        let devices = gpus(2);
        let balancer = LoadBalancer::new(devices.clone(), LeastLoaded).with_migrator(obliging);
        configure(&balancer, |config| config.enable_predictive_migration = predictive);
        for priority in [0, 1] {
            balancer.register_workload(0, 8 * GIB, 0.1, priority).unwrap();
        }
        devices[0].report(Some(0.2), None).unwrap();
        devices[0].report(Some(0.25), None).unwrap();
        devices[0].report(Some(0.3), None).unwrap();
        assert!(
            (balancer.get_device_loads()[0].trend - 0.05).abs() < 1e-5,
            "samples are kept before there is a need"
        );
        for busy in [0.5, 0.65, 0.8] {
            devices[0].report(Some(busy), None).unwrap();
        }
        assert!(balancer.identify_overloaded_devices().is_empty());
        assert_eq!(balancer.rebalance().unwrap().len(), usize::from(predictive));
    }
}

#[test]
fn a_dependency_holds_a_workload_until_it_clears() {
    let balancer = balancer(2);
    let [major, minor] = overload(&balancer, 0);
    balancer.add_dependency(minor, major).unwrap();
    assert_eq!(balancer.select_workload_for_migration(0).unwrap().id, major);
    assert_eq!(plan(&balancer, minor, 1), Err(BalanceError::HasDependencies(minor)));
    balancer.unregister_workload(0, major).unwrap();
    assert_eq!(balancer.select_workload_for_migration(0).unwrap().id, minor);
}

#[test]
fn threads_and_the_migrator_itself_can_use_it_while_the_config_changes() {
    static SHARED: OnceLock<LoadBalancer> = OnceLock::new();
    let shared = SHARED.get_or_init(|| {
        balancer(4).with_migrator(|workload: &MigratableWorkload, _: &GpuDevice, _: &GpuDevice| {
            configure(SHARED.wait(), |config| config.migration_cooldown_secs = 0);
            Ok(workload.memory_size)
        })
    });
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..300 {
                    configure(shared, |config| config.history_window_size = 7);
                    let ids = overload(shared, 0);
                    shared.rebalance().unwrap();
                    shared.task_completed(picks(shared, 1)[0], 2);
                    for id in ids {
                        while shared
                            .unregister_workload(shared.workload(id).unwrap().source_device, id)
                            .is_err()
                        {}
                    }
                }
            });
        }
    });
    let stats = shared.get_stats();
    assert_eq!((stats.memory_per_device, stats.time_per_device.iter().sum::<u64>()), (vec![0; 4], 2400));
    assert!(shared.get_migration_stats().1 > 0);
    shared.reset_stats();
    assert_eq!(
        (shared.get_stats().tasks_per_device, shared.get_migration_stats()),
        (vec![0; 4], (0, 0, 0.0))
    );
}

#[test]
fn bad_input_is_an_error_or_is_ignored() {
    let (empty, balancer) = (balancer(0), balancer(1));
    assert_eq!(
        [empty.select_device().err(), empty.select_weighted().err()],
        [const { Some(BalanceError::NoDevice) }; 2]
    );
    assert_eq!((empty.get_cluster_utilization(), empty.is_imbalanced()), (0.0, false));
    for bad in [f32::NAN, f32::INFINITY, -0.1] {
        assert!(balancer.register_workload(0, 1, bad, 0).is_err());
        assert!(GpuDevice::new(0, "bad", 1).with_performance(bad).is_err());
        assert!(gpus(1)[0].report(Some(bad), None).is_err());
        assert!(
            balancer
                .set_migration_config(MigrationConfig {
                    transfer_cost_base: bad.into(),
                    ..Default::default()
                })
                .is_err()
        );
    }
    let before = balancer.get_stats();
    balancer.task_started(9);
    balancer.task_completed(0, u64::MAX);
    assert!(
        balancer.register_workload(0, u64::MAX, 0.5, 0).is_err()
            && balancer.unregister_workload(0, 1).is_err()
    );
    assert!(balancer.calculate_transfer_cost(0, 9, 1).is_err() && balancer.find_migration_target(9).is_err());
    assert_eq!((balancer.select_workload_for_migration(9), balancer.get_stats()), (None, before));
    assert_eq!(balancer.migration_config(), MigrationConfig::default());
}

#[test]
fn its_data_survives_json() {
    fn survives<T: serde::Serialize + serde::de::DeserializeOwned + std::fmt::Debug>(value: T) {
        let back: T = serde_json::from_str(&serde_json::to_string(&value).unwrap()).unwrap();
        assert_eq!(format!("{back:?}"), format!("{value:?}"));
    }
    let balancer = balancer(2);
    let plan = MigrationPlan {
        estimated_cost: 1.5,
        expected_benefit: 3.0,
        net_benefit: 1.5,
        ..plan(&balancer, overload(&balancer, 0)[1], 1).unwrap()
    };
    survives((
        balancer.execute_migration(&plan).unwrap(),
        plan,
        balancer.get_device_loads(),
        balancer.get_stats(),
    ));
    survives((balancer.migration_config(), Affinity, GpuDevice::new(0, "described", GIB)));
}
