//! Whom the planner evicts on a cluster whose queue is Kubernetes'.

use gpuyard_core::ledger::Booking;
use gpuyard_core::moves::eviction::{Mobility, Newcomers, Who, find_room};
use gpuyard_core::scheduler::{Fleet, FleetJob, Grant};
use gpuyard_core::units::{Bytes, MilliCpus};

use crate::machine::{CAPACITY, Machine, whole};

fn evictable(priority: i32) -> Mobility {
    Mobility::Evictable { priority, needs: whole(1) }
}

/// The node that is cleared for a pod of four GPUs and priority 5, and how many pods leave it. Each node has four GPUs,
/// and each of its pods has one.
fn cleared(nodes: &[Vec<Mobility>], may_use: impl Fn(Who, usize) -> bool) -> Option<(usize, usize)> {
    let mut machine = Machine::new(4);
    machine.step();
    let accounts: Vec<_> = machine.scheduler.accounts().cloned().collect();
    let grant = |gpu: usize| {
        let booking = Booking {
            device: accounts[gpu].key.clone(),
            bytes: CAPACITY,
            whole: true,
            baseline: Bytes::ZERO,
        };
        Grant { bookings: vec![booking], ..Grant::default() }
    };
    let mut fleet = Fleet::default();
    for (node, pods) in nodes.iter().enumerate() {
        fleet.set_node(
            node,
            (MilliCpus::ZERO, Bytes::ZERO),
            accounts.clone(),
            (0..pods.len()).map(grant).collect(),
        );
    }
    let mobility = |pod: FleetJob| nodes[pod.node][pod.position].clone();
    let newcomers = Newcomers { needs: &[whole(4)], priority: 5, keep_apart: false };
    let place = find_room(&mut fleet, &newcomers, mobility, may_use)?.pop()?;
    Some((place.grant.node, place.evicted.len()))
}

#[test]
fn the_least_important_pods_are_evicted_and_of_those_the_fewest() {
    let with =
        |one: Vec<Mobility>| cleared(&[vec![Mobility::Fixed], vec![evictable(0); 2], one], |_, _| true);
    assert_eq!(with(vec![evictable(0)]), Some((2, 1)));
    assert_eq!(with(vec![evictable(1)]), Some((1, 2)));
    assert_eq!(with(vec![evictable(0), Mobility::Ending, Mobility::Ending]), Some((2, 1)));
}

#[test]
fn none_is_evicted_that_outranks_the_newcomer_is_its_equal_with_nowhere_to_go_or_need_not_leave() {
    let beside_fixed = |pods| [vec![Mobility::Fixed], pods];
    assert_eq!(cleared(&beside_fixed(vec![evictable(5)]), |_, _| true), Some((1, 1)));
    assert_eq!(cleared(&beside_fixed(vec![evictable(6)]), |_, _| true), None);
    assert_eq!(cleared(&beside_fixed(vec![evictable(5)]), |_, node| node == 1), None);
    assert_eq!(cleared(&beside_fixed(vec![evictable(5); 4]), |_, _| true), None);
    assert_eq!(cleared(&beside_fixed(vec![evictable(4); 4]), |_, _| true), Some((1, 4)));
    assert_eq!(cleared(&[vec![evictable(0)], vec![Mobility::Ending; 2]], |_, _| true), Some((1, 0)));
}
