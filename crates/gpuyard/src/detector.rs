//! [`PhaseDetector`]: what a training process is doing now.

use gpuyard_core::phases::{WorkloadPhase, samples};
use gpuyard_core::process::ProcessId;
use gpuyard_probe::process::ProcessIdExt;
use gpuyard_probe::rings::Detail;
use gpuyard_probe::trainers::{self, Watched};

/// What a phase was told from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PhaseSource {
    /// gpuyard started the process, and it says so itself.
    Hook,
    /// Its threads' names and states, which show less, and never the optimizer.
    Proc,
}

/// Tells the phase of one process, without disturbing it.
///
/// ```
/// use gpuyard::{PhaseDetector, WorkloadPhase};
///
/// let detector = PhaseDetector::new(std::process::id());
/// assert_eq!(detector.phase(), WorkloadPhase::Unknown);
/// ```
#[derive(Debug, Clone)]
pub struct PhaseDetector(Option<ProcessId>);

impl PhaseDetector {
    pub fn new(pid: u32) -> Self {
        Self(ProcessId::of(pid))
    }

    /// With too little evidence, or once the process has ended, it is [`WorkloadPhase::Unknown`].
    pub fn phase(&self) -> WorkloadPhase {
        self.detect().map(|(phase, _)| phase).unwrap_or_default()
    }

    /// The phase and what it was told from, while the process lives. A launcher has its first rank's, if that has a hook.
    pub fn detect(&self) -> Option<(WorkloadPhase, PhaseSource)> {
        let pid = self.0.filter(ProcessId::is_alive)?.pid;
        let rings = trainers::hooked(pid, Detail::Totals);
        Some(match rings.iter().filter(|ring| !ring.is_gone()).min_by_key(|ring| ring.rank()) {
            Some(ring) => (ring.current().phase, PhaseSource::Hook),
            None => {
                (samples::from_thread(Watched::new(pid).state()?, trainers::signs(pid)), PhaseSource::Proc)
            }
        })
    }
}
