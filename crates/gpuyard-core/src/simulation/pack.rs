//! The packing experiment: each pod gets one attempt, in order, and never leaves.

use super::{Ask, Location, Node, SimulatedCluster};
use crate::job::JobId;
use crate::placement::Policy;
use crate::placement::spread::scramble;
use crate::scheduler::{Action, Moves, QueuePolicy, Settings, Submission};
use crate::units::Millis;

/// Until the cluster is this full, later arrivals fill the gaps for nothing.
const TIDY_FROM_PERCENT: u64 = 50;
const TIDIED_PER_POD: usize = 2;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Move {
    /// The pod that arrives just after it.
    pub before: usize,
    pub pod: usize,
    pub to: Location,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Packing {
    /// Where each pod was first put.
    pub placements: Vec<Option<Location>>,
    pub moves: Vec<Move>,
}

/// FGD is told the workload in advance, as in its paper; no other policy is. `progress` is called after each pod.
pub fn run(
    nodes: &[Node],
    pods: &[Ask],
    policy: Policy,
    moves_per_pod: f64,
    mut progress: impl FnMut(),
) -> Packing {
    let moves =
        (moves_per_pod > 0.0).then_some(Moves { cost: Millis::ZERO, per_arrival: Some(moves_per_pod) });
    let mut cluster = SimulatedCluster::new(nodes, Settings::new(QueuePolicy::Default, Some(policy), moves));
    if policy == Policy::Fgd {
        cluster.scheduler.set_workload(&pods.iter().map(Ask::needs).collect::<Vec<_>>());
    }
    let (capacity, mut allocated) = (milli_gpus(nodes), 0);
    let mut packing = Packing::default();
    for (number, pod) in pods.iter().enumerate() {
        let untidy = moves.is_some() && allocated * 100 >= capacity * TIDY_FROM_PERCENT;
        let mut actions = cluster.scheduler.tidy(if untidy { TIDIED_PER_POD } else { 0 }, Millis::ZERO);
        // Pods that ask for the same are taken to be replicas of one program.
        let affinity =
            [pod.cpus.0, pod.ram.0, pod.milli_gpus()].into_iter().fold(0, |key, word| scramble(key ^ word));
        let submission = Submission { affinity, ..Submission::new(JobId(number as u64), pod.needs()) };
        actions.extend(cluster.scheduler.try_once(submission, Millis::ZERO));
        let mut placement = None;
        for action in actions {
            match action {
                Action::Start { grant, .. } => placement = Some(cluster.locate(&grant)),
                Action::Move { job, grant } => packing.moves.push(Move {
                    before: number,
                    pod: job.0 as usize,
                    to: cluster.locate(&grant),
                }),
            }
        }
        allocated += placement.as_ref().map_or(0, |_| pod.milli_gpus());
        packing.placements.push(placement);
        progress();
    }
    packing
}

fn milli_gpus(nodes: &[Node]) -> u64 {
    nodes.iter().map(|node| u64::from(node.gpus) * 1000).sum()
}

impl Packing {
    /// After each pod, the GPU that has been asked for and that has been allocated, in percent of the cluster's.
    pub fn curve(&self, nodes: &[Node], pods: &[Ask]) -> Vec<(f64, f64)> {
        let (unit, mut arrived, mut allocated) = (100.0 / milli_gpus(nodes).max(1) as f64, 0, 0);
        let point = |(pod, placement): (&Ask, &Option<Location>)| {
            arrived += pod.milli_gpus();
            allocated += placement.as_ref().map_or(0, |_| pod.milli_gpus());
            (arrived as f64 * unit, allocated as f64 * unit)
        };
        pods.iter().zip(&self.placements).map(point).collect()
    }
}

/// The mean allocation while the demand so far rounds to 100%, which is the figure that FGD's paper gives.
pub fn allocation_at_100(curve: &[(f64, f64)]) -> Option<f64> {
    let near: Vec<_> = curve.iter().filter(|(arrived, _)| arrived.round_ties_even() == 100.0).collect();
    (!near.is_empty()).then(|| near.iter().map(|(_, allocated)| allocated).sum::<f64>() / near.len() as f64)
}
