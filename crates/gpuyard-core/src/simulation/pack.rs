//! The packing experiment: each pod gets one attempt, in order, and never leaves.

use std::collections::{BTreeMap, BTreeSet};

use super::{Ask, Location, Node, SimulatedCluster, movable};
use crate::job::JobId;
use crate::moves::{Movable, Plan, PlanContext, Rebalancer, Step};
use crate::placement::Policy;
use crate::placement::spread::scramble;
use crate::request::Needs;
use crate::scheduler::{QueuePolicy, Settings, Start, Submission, Trust};
use crate::units::Millis;

/// No time passes in this experiment, and moves take none.
const NOW: Millis = Millis::ZERO;
/// This many moves of the budget are not spent on tidying.
const KEPT_FOR_ROOM: usize = 3;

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
    let mut cluster = SimulatedCluster::new(nodes, Settings::new(QueuePolicy::Default, Some(policy)));
    if policy == Policy::Fgd {
        cluster.scheduler.set_workload(&pods.iter().map(Ask::needs).collect::<Vec<_>>());
    }
    let mut packer = Packer {
        cluster,
        rebalancer: Rebalancer::with_known_cost(Millis::ZERO),
        moves_per_pod,
        movable: BTreeMap::new(),
        hopeless: BTreeSet::new(),
        packing: Packing::default(),
    };
    for (number, pod) in pods.iter().enumerate() {
        packer.offer(number, pod);
        progress();
    }
    packer.packing
}

struct Packer {
    cluster: SimulatedCluster,
    rebalancer: Rebalancer,
    moves_per_pod: f64,
    movable: BTreeMap<JobId, Movable>,
    /// The planner found no room for these. No pod leaves, so it isn't asked about them again.
    hopeless: BTreeSet<Needs>,
    packing: Packing,
}

impl Packer {
    fn offer(&mut self, number: usize, pod: &Ask) {
        self.tidy(number);
        let job = JobId(number as u64);
        // Pods that ask for the same are taken to be replicas of one program.
        let affinity =
            [pod.cpus.0, pod.ram.0, pod.milli_gpus()].into_iter().fold(0, |key, word| scramble(key ^ word));
        let submission = Submission { affinity, ..Submission::new(job, pod.needs()) };
        let start = self.cluster.scheduler.start_or_submit(submission, NOW);
        let start = start.or_else(|| self.start_after_moves(number, pod));
        if start.is_none() {
            self.cluster.scheduler.finish(job, false);
        } else if self.moves_per_pod > 0.0 {
            self.movable.insert(job, movable(job, pod.needs(), NOW));
        }
        self.packing.placements.push(start.map(|start| self.cluster.locate(&start.grant)));
    }

    /// How many moves may yet be made before this pod starts.
    fn budget(&self, number: usize) -> usize {
        let earned = (self.moves_per_pod * (number + 1) as f64) as usize;
        earned.saturating_sub(self.packing.moves.len())
    }

    fn plan(&mut self) -> Vec<Plan> {
        let context = PlanContext { now: NOW, asked: None, awaits_room: false };
        self.rebalancer.plan_among(&mut self.cluster.scheduler, &self.movable, context)
    }

    fn carry_out(&mut self, plan: Plan, number: usize) {
        for Step { job, target, .. } in plan.steps {
            let Some(target) = target else { continue };
            let to = self.cluster.locate(&target);
            self.packing.moves.push(Move { before: number, pod: job.0 as usize, to });
            self.cluster.scheduler.regrant(job, target);
        }
    }

    /// Lets the planner look while no pod waits, which is when it moves pods to where they waste less.
    fn tidy(&mut self, number: usize) {
        if self.budget(number) > KEPT_FOR_ROOM {
            for plan in self.plan() {
                self.carry_out(plan, number);
            }
        }
    }

    /// Makes room for the pod that waits, if the budget covers all the moves.
    fn start_after_moves(&mut self, number: usize, pod: &Ask) -> Option<Start> {
        // Gathering CPUs for a pod without GPUs would take them from GPUs that could have been used.
        if pod.gpus == 0 || self.budget(number) == 0 || self.hopeless.contains(&pod.needs()) {
            return None;
        }
        let Some(plan) = self.plan().into_iter().find(|plan| !plan.steps.is_empty()) else {
            self.hopeless.insert(pod.needs());
            return None;
        };
        if plan.steps.len() > self.budget(number) {
            return None;
        }
        self.carry_out(plan, number);
        self.cluster.scheduler.plan(NOW, Trust::Current).pop()
    }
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
