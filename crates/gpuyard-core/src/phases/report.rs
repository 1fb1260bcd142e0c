//! A job's report. These are printed as JSON, so users' programs rely on them.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::WorkloadPhase::{DataLoading, OptimizerStep};
use super::ring::{Flag, Ring, Tally};
use super::verdict::{self, Finding, Loading, Observed, Verdict};
use super::{ByPhase, WorkloadPhase};
use crate::units::Bytes;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Hook,
    /// Python's stacks, with threads' states.
    Stacks,
    /// Threads' names and states alone.
    Proc,
    /// Nothing was recorded.
    None,
}

/// What only PyTorch's allocator knows of a GPU's memory.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Allocator {
    pub reserved_bytes: Bytes,
    pub allocated_peak_bytes: Bytes,
    /// The part of what is reserved that is free, and can't be given back.
    pub fragmentation: Option<f64>,
    /// It had to empty its cache to make room.
    pub retries: u64,
    pub out_of_memory: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Rank {
    pub rank: u32,
    pub pid: u32,
    /// `None` once it has ended.
    pub phase: Option<WorkloadPhase>,
    pub steps: Option<u64>,
    /// The host's seconds.
    pub phases: ByPhase,
    /// The GPU's seconds. Those under `DataLoading` are its idle time for lack of data.
    pub gpu_phases: Option<ByPhase>,
    /// The part of `phases` that went to evaluation, if any did.
    pub evaluation_phases: Option<ByPhase>,
    pub waited_for_gpu_seconds: Option<f64>,
    pub allocator: Option<Allocator>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub source: Source,
    pub steps: Option<u64>,
    /// After the first step.
    pub steps_per_second: Option<f64>,
    /// MoveMethod over the ranks.
    pub phases: ByPhase,
    pub gpu_phases: Option<ByPhase>,
    pub evaluation_phases: Option<ByPhase>,
    pub verdict: Verdict,
    pub evidence: String,
    pub advice: Option<String>,
    pub ranks: Vec<Rank>,
    /// What is missing or approximate, and why.
    pub notes: Vec<String>,
}

/// How a job that runs is doing, over the last few seconds.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Training {
    /// Its first rank's, at this moment.
    pub phase: WorkloadPhase,
    pub steps: u64,
    pub steps_per_second: Option<f64>,
    /// From 0 to 1.
    pub shares: Option<ByPhase>,
    pub gpu_shares: Option<ByPhase>,
    pub verdict: Verdict,
    pub evidence: String,
    /// The worst of its ranks', figure by figure.
    pub allocator: Option<Allocator>,
}

/// A rank that was restarted, or a job that runs one script after another, has several rings for a rank.
pub(super) fn by_rank(rings: &[Ring]) -> Vec<Vec<&Ring>> {
    let in_order = rings.iter().sorted_by(|one, other| one.started().total_cmp(&other.started()));
    in_order
        .sorted_by_key(|ring| ring.rank())
        .chunk_by(|ring| ring.rank())
        .into_iter()
        .map(|(_, same)| same.collect())
        .collect()
}

fn sum(rings: &[&Ring], part: fn(&Ring) -> Tally) -> Tally {
    rings.iter().map(|ring| part(ring)).fold(Tally::default(), Tally::plus)
}

/// The hook takes batches for evaluation's until the job trains on one, which it may never be seen to do.
fn has_trained(rings: &[&Ring]) -> bool {
    rings.iter().any(|ring| ring.total().steps > 0 || ring.has(Flag::HasTrained))
}

fn loading(last: &Ring, tally: &Tally, evaluating: ByPhase) -> Loading {
    // Sums of seconds aren't exact.
    let has_loaded = tally.host[DataLoading] - evaluating[DataLoading] > 1e-7;
    // With no optimizer to be seen, the phases are the program's own marks, or JAX's, and hide nothing.
    let has_optimizer = tally.host[OptimizerStep] > 0.0;
    if last.has(Flag::IsJax) {
        Loading::Jax
    } else if has_loaded {
        Loading::Seen
    } else if last.has(Flag::LoadsElsewhere) {
        Loading::OnAnotherThread
    } else if has_optimizer {
        Loading::Unseen
    } else {
        Loading::Seen
    }
}

fn observe(rings: &[&Ring], window: fn(&Ring) -> Tally) -> Option<Observed> {
    let (last, tally) = (rings.last()?, sum(rings, window));
    let steps = sum(rings, Ring::total).steps;
    let [host_evaluating, device_evaluating] = if has_trained(rings) {
        [tally.host_evaluating, tally.device_evaluating]
    } else {
        Default::default()
    };
    Some(Observed {
        rank: last.rank(),
        is_distributed: last.world() > 1,
        has_enough: steps >= verdict::LEAST_STEPS || last.batches() >= 4 * verdict::LEAST_STEPS,
        uses_gpu: rings.iter().any(|ring| ring.has(Flag::UsesGpu)),
        loading: loading(last, &tally, host_evaluating),
        host_evaluating,
        device_evaluating,
        host: tally.host,
        device: Some(tally.device).filter(|device| device.total() > 0.0),
        steps_per_second: (tally.steps > 0 && tally.host.total() > 0.0)
            .then(|| tally.steps as f64 / tally.host.total()),
        standing: Some(verdict::Standing {
            event: last.current(),
            dwell: last.dwell(),
            steps,
            exchanges: last.exchanges(),
            has_ended: last.is_gone(),
        }),
    })
}

fn slowest(ranks: &[Observed]) -> Option<f64> {
    ranks.iter().filter_map(|rank| rank.steps_per_second).min_by(f64::total_cmp)
}

impl Report {
    pub fn of(rings: &[Ring]) -> Self {
        let groups = by_rank(rings);
        let rank = |rings: &Vec<&Ring>| {
            let (last, total) = (rings.last()?, sum(rings, Ring::total));
            let waited: f64 = rings.iter().map(|ring| ring.waited_for_gpu()).sum();
            Some(Rank {
                rank: last.rank(),
                pid: last.pid(),
                phase: (!last.is_gone()).then(|| last.current().phase),
                steps: Some(total.steps),
                phases: total.host,
                gpu_phases: Some(total.device).filter(|device| device.total() > 0.0),
                evaluation_phases: Some(total.host_evaluating)
                    .filter(|times| times.total() > 0.0 && has_trained(rings)),
                waited_for_gpu_seconds: (waited > 0.0 || last.has(Flag::UsesGpu)).then_some(waited),
                allocator: last.allocator(),
            })
        };
        let observed = groups.iter().filter_map(|rings| observe(rings, Ring::steady)).collect_vec();
        let source = if rings.is_empty() { Source::None } else { Source::Hook };
        Self::assemble(
            source,
            groups.iter().filter_map(rank).collect(),
            &observed,
            notes(rings, groups.len()),
        )
    }

    pub(super) fn assemble(
        source: Source,
        ranks: Vec<Rank>,
        observed: &[Observed],
        notes: Vec<String>,
    ) -> Self {
        let Finding { verdict, evidence, advice } = verdict::judge(observed);
        Self {
            source,
            steps: ranks.iter().filter_map(|rank| rank.steps).max(),
            steps_per_second: slowest(observed),
            phases: ByPhase::mean(ranks.iter().map(|rank| rank.phases)).unwrap_or_default(),
            gpu_phases: ByPhase::mean(ranks.iter().filter_map(|rank| rank.gpu_phases)),
            evaluation_phases: ByPhase::mean(
                ranks.iter().map(|rank| rank.evaluation_phases.unwrap_or_default()),
            )
            .filter(|times| times.total() > 0.0),
            verdict,
            evidence,
            advice,
            ranks,
            notes,
        }
    }

    pub fn allocator(&self) -> Option<Allocator> {
        worst(self.ranks.iter().filter_map(|rank| rank.allocator))
    }
}

fn worst(allocators: impl Iterator<Item = Allocator>) -> Option<Allocator> {
    allocators.reduce(|one, other| Allocator {
        reserved_bytes: one.reserved_bytes.max(other.reserved_bytes),
        allocated_peak_bytes: one.allocated_peak_bytes.max(other.allocated_peak_bytes),
        fragmentation: one.fragmentation.into_iter().chain(other.fragmentation).reduce(f64::max),
        retries: one.retries.max(other.retries),
        out_of_memory: one.out_of_memory.max(other.out_of_memory),
    })
}

impl Training {
    /// `None` unless some process is recording.
    pub fn of(rings: &[Ring]) -> Option<Self> {
        let groups = by_rank(rings);
        let latest = groups.iter().filter_map(|rings| rings.last().copied()).collect_vec();
        let phase = latest.iter().find(|ring| !ring.is_gone())?.current().phase;
        let observed = latest.iter().filter_map(|ring| observe(&[ring], Ring::recent)).collect_vec();
        let Finding { verdict, evidence, .. } = verdict::judge(&observed);
        Some(Self {
            phase,
            steps: groups.iter().map(|rings| sum(rings, Ring::total).steps).max()?,
            steps_per_second: slowest(&observed),
            shares: ByPhase::mean(observed.iter().filter_map(|rank| rank.host.shares())),
            gpu_shares: ByPhase::mean(observed.iter().filter_map(|rank| rank.device?.shares())),
            verdict,
            evidence,
            allocator: worst(latest.iter().filter_map(|ring| ring.allocator())),
        })
    }
}

const NOTES: [(Flag, &str); 10] = [
    (Flag::Failed, "the hook met an error and switched itself off, so the rest of the run is missing"),
    (Flag::NoLoaderHook, "this PyTorch's DataLoader couldn't be hooked, so loading counts as computing"),
    (
        Flag::NoBackwardHook,
        "this PyTorch's backward pass couldn't be hooked, so DDP's exchange counts as computing",
    ),
    (Flag::NoOptimizerHook, "this PyTorch has no optimizer hooks (2.0 added them), so steps aren't counted"),
    (Flag::NoCollectiveHook, "some of this PyTorch's collectives couldn't be hooked"),
    (Flag::NoWaitHook, "this PyTorch's waits for the GPU couldn't be hooked"),
    (
        Flag::IsJax,
        "under JAX, data is the device's idle time before each new batch, with whatever else the script does at every step",
    ),
    (Flag::DeviceFailed, "timing on the GPU failed, so the GPU's side is incomplete"),
    (
        Flag::MayNotBoost,
        "what feeds the GPU couldn't be given more CPU: that takes root, CAP_SYS_NICE or `ulimit -e 35`",
    ),
    (Flag::HasOwnPriority, "the job has a niceness or a scheduling policy of its own, which was left alone"),
];

fn notes(rings: &[Ring], ranks: usize) -> Vec<String> {
    let flagged = NOTES.iter().filter(|(flag, _)| rings.iter().any(|ring| ring.has(*flag)));
    let mut notes = flagged.map(|(_, note)| (*note).to_owned()).collect_vec();
    let (total, world) = (sum(&rings.iter().collect_vec(), Ring::total), rings.iter().map(Ring::world).max());
    if total.steps > 0 && total.host[DataLoading] == 0.0 && !rings.iter().any(|ring| ring.has(Flag::IsJax)) {
        notes.push("no DataLoader was seen, so any time spent making batches counts as computing".to_owned());
    }
    if total.steps == 0 && !rings.is_empty() {
        notes.push(
            "no optimizer step was seen; one that is compiled, or isn't a torch.optim.Optimizer, can't be"
                .to_owned(),
        );
    }
    if let Some(world) = world.filter(|world| *world as usize > ranks) {
        notes.push(format!("only {ranks} of its {world} ranks were seen here"));
    }
    if rings.len() > ranks {
        notes.push(format!("{} processes trained, and those of one rank are added up", rings.len()));
    }
    notes
}
