//! Phases of a process that has no hook, from samples of its threads' states and its Python stacks.

use std::collections::BTreeMap;

use super::WorkloadPhase::{DataLoading, GpuCompute, NcclCollective, OptimizerStep, Unknown};
use super::verdict::{Loading, Observed};
use super::{ByPhase, Rank, Report, Source, WorkloadPhase};

const LEAST_SAMPLES: f64 = 50.0;

/// What a main thread is doing, as far as the kernel says.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MainThread {
    Running,
    /// On a pipe or a socket, as for a worker's batch.
    Polling,
    /// On a lock or a condition, as for another thread's work.
    OnFutex,
    OnDisk,
    OnTimer,
    /// Where is hidden from us, or is nothing that we know.
    Sleeping,
    Stopped,
}

/// What shows a process to be training.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Signs {
    pub has_loader_workers: bool,
    /// It waits for its batches on a lock, since a thread pins them.
    pub has_pinning_thread: bool,
    pub has_collective_threads: bool,
    pub has_autograd_threads: bool,
    pub uses_gpu: bool,
}

/// The optimizer can't be told from the passes before it.
pub fn from_thread(main: MainThread, signs: Signs) -> WorkloadPhase {
    let may_wait_for_threads = signs.has_collective_threads || signs.has_autograd_threads;
    match main {
        MainThread::Running if signs.has_loader_workers || may_wait_for_threads => GpuCompute,
        MainThread::Polling | MainThread::OnDisk if signs.has_loader_workers => DataLoading,
        MainThread::Sleeping if signs.has_loader_workers && !may_wait_for_threads => DataLoading,
        // With a GPU, the backward pass runs on a thread of its own while this one sleeps.
        MainThread::OnFutex if signs.uses_gpu && !signs.has_pinning_thread && signs.has_autograd_threads => {
            GpuCompute
        }
        MainThread::OnFutex if !signs.uses_gpu && signs.has_collective_threads => NcclCollective,
        _ => Unknown,
    }
}

/// The innermost frame that any of these names decides.
const FRAMES: [(&str, WorkloadPhase); 7] = [
    ("torch/distributed/distributed_c10d.py", NcclCollective),
    ("torch/autograd/", GpuCompute),
    ("torch/nn/", GpuCompute),
    ("torch/cuda/", GpuCompute),
    ("torch/_inductor/", GpuCompute),
    ("torch/_functorch/", GpuCompute),
    ("torch/optim/", OptimizerStep),
];

/// `stack` has its frames outermost first, with `;` between them.
pub fn from_stack(stack: &str) -> WorkloadPhase {
    // Transforms are modules too, so anything under a loader is loading.
    if stack.contains("torch/utils/data/") {
        return DataLoading;
    }
    let known = |frame: &str| FRAMES.iter().find(|(path, _)| frame.contains(path)).map(|(_, phase)| *phase);
    stack.rsplit(';').find_map(known).unwrap_or_default()
}

/// One process's samples.
#[derive(Debug, Clone, Default)]
pub struct Sampled {
    pub pid: u32,
    pub rank: Option<u32>,
    pub signs: Signs,
    /// How many of its main thread's states suggested each phase.
    pub states: ByPhase,
    /// py-spy's `raw` format: a line for each stack, beginning with its thread and ending with its count.
    pub stacks: Option<String>,
}

impl Sampled {
    /// Of the thread that trains, which is the one that is most often in a pass or a step.
    fn stack_counts(&self) -> Option<ByPhase> {
        let mut threads: BTreeMap<&str, ByPhase> = BTreeMap::new();
        for (stack, count) in self.stacks.as_ref()?.lines().filter_map(|line| line.rsplit_once(' ')) {
            let thread = stack.split(';').next().unwrap_or_default();
            threads.entry(thread).or_default()[from_stack(stack)] +=
                f64::from(count.parse::<u32>().unwrap_or(0));
        }
        let work = |counts: &ByPhase| {
            (
                counts[OptimizerStep] > 0.0,
                (counts[GpuCompute] + counts[OptimizerStep]) as u64,
                counts[DataLoading] as u64,
            )
        };
        let mut counts = threads.into_values().max_by_key(work).filter(|counts| counts.total() > 0.0)?;
        // DDP waits for its gradients inside the backward pass, where only the thread's state shows it.
        let exchanging = self.states.shares().unwrap_or_default()[NcclCollective] * counts.total();
        let hidden = (exchanging - counts[NcclCollective]).clamp(0.0, counts[GpuCompute]);
        counts[NcclCollective] += hidden;
        counts[GpuCompute] -= hidden;
        Some(counts)
    }
}

pub fn report(processes: &[Sampled], seconds: f64, mut notes: Vec<String>) -> Report {
    let stacks: Option<Vec<_>> = processes.iter().map(Sampled::stack_counts).collect();
    let source = if stacks.is_some() { Source::Stacks } else { Source::Proc };
    let counts = stacks.unwrap_or_else(|| processes.iter().map(|process| process.states).collect());
    let (mut ranks, mut observed) = (Vec::new(), Vec::new());
    for ((position, process), counts) in (0..).zip(processes).zip(counts) {
        let (rank, shares) = (process.rank.unwrap_or(position), counts.shares().unwrap_or_default());
        let host = ByPhase::from_fn(|phase| shares[phase] * seconds);
        ranks.push(Rank { rank, pid: process.pid, phases: host, ..Rank::default() });
        observed.push(Observed {
            rank,
            is_distributed: process.signs.has_collective_threads,
            has_enough: counts.total() - counts[Unknown] >= LEAST_SAMPLES,
            uses_gpu: process.signs.uses_gpu,
            host,
            loading: if source == Source::Proc && !process.signs.has_loader_workers {
                Loading::Unseen
            } else {
                Loading::Seen
            },
            host_evaluating: ByPhase::default(),
            device_evaluating: ByPhase::default(),
            device: None,
            steps_per_second: None,
            standing: None,
        });
    }
    ranks.sort_by_key(|rank| rank.rank);
    notes.push("these are samples, which show neither steps nor the GPU's side".to_owned());
    if source == Source::Proc {
        notes.push(
            "without stacks, the optimizer and any loading in the main process count as computing".to_owned(),
        );
    }
    Report::assemble(source, ranks, &observed, notes)
}
