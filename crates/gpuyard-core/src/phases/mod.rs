//! Where a training job's time goes, from what its hook publishes or from samples of its stacks and threads.

mod report;
pub mod ring;
pub mod samples;
#[cfg(test)]
mod tests;
pub mod timeline;
mod verdict;

use std::fmt;
use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

pub use self::report::{Allocator, Rank, Report, Source, Training};
pub use self::verdict::Verdict;

/// What a training job is doing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum WorkloadPhase {
    /// Reading and preparing input.
    DataLoading,
    /// Launching GPU work or waiting for it. In a job with no GPU, its forward and backward passes.
    GpuCompute,
    /// Exchanging with other ranks.
    NcclCollective,
    /// Updating its weights.
    OptimizerStep,
    /// None of these that can be told.
    #[default]
    Unknown,
}

impl WorkloadPhase {
    pub const ALL: [Self; 5] =
        [Self::DataLoading, Self::GpuCompute, Self::NcclCollective, Self::OptimizerStep, Self::Unknown];
}

impl fmt::Display for WorkloadPhase {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&format!("{self:?}"))
    }
}

/// One word, for tables.
pub fn short_name(phase: WorkloadPhase) -> &'static str {
    ["data", "compute", "comms", "optimizer", "other"][phase as usize]
}

/// A number for each phase: seconds, or parts of a whole.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ByPhase {
    data_loading: f64,
    gpu_compute: f64,
    nccl_collective: f64,
    optimizer_step: f64,
    unknown: f64,
}

impl ByPhase {
    pub fn from_fn(value: impl Fn(WorkloadPhase) -> f64) -> Self {
        let [data_loading, gpu_compute, nccl_collective, optimizer_step, unknown] =
            WorkloadPhase::ALL.map(value);
        Self { data_loading, gpu_compute, nccl_collective, optimizer_step, unknown }
    }

    pub fn total(&self) -> f64 {
        WorkloadPhase::ALL.iter().map(|phase| self[*phase]).sum()
    }

    /// `None` if there is nothing to divide.
    pub fn shares(&self) -> Option<Self> {
        let total = self.total();
        (total > 0.0).then(|| Self::from_fn(|phase| self[phase] / total))
    }

    pub fn largest(&self) -> WorkloadPhase {
        WorkloadPhase::ALL
            .into_iter()
            .max_by(|one, other| self[*one].total_cmp(&self[*other]))
            .unwrap_or_default()
    }

    fn plus(self, other: Self) -> Self {
        Self::from_fn(|phase| self[phase] + other[phase])
    }

    fn since(self, earlier: Self) -> Self {
        Self::from_fn(|phase| (self[phase] - earlier[phase]).max(0.0))
    }

    fn mean(all: impl Iterator<Item = Self>) -> Option<Self> {
        let (sum, count) =
            all.fold((Self::default(), 0.0), |(sum, count), each| (sum.plus(each), count + 1.0));
        (count > 0.0).then(|| Self::from_fn(|phase| sum[phase] / count))
    }
}

impl Index<WorkloadPhase> for ByPhase {
    type Output = f64;

    fn index(&self, phase: WorkloadPhase) -> &f64 {
        [&self.data_loading, &self.gpu_compute, &self.nccl_collective, &self.optimizer_step, &self.unknown]
            [phase as usize]
    }
}

impl IndexMut<WorkloadPhase> for ByPhase {
    fn index_mut(&mut self, phase: WorkloadPhase) -> &mut f64 {
        match phase {
            WorkloadPhase::DataLoading => &mut self.data_loading,
            WorkloadPhase::GpuCompute => &mut self.gpu_compute,
            WorkloadPhase::NcclCollective => &mut self.nccl_collective,
            WorkloadPhase::OptimizerStep => &mut self.optimizer_step,
            WorkloadPhase::Unknown => &mut self.unknown,
        }
    }
}

/// "12%".
pub fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}
