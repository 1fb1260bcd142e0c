//! The Slurm allocation that this process is in, from the variables that Slurm gives its tasks.

use std::collections::BTreeSet;
use std::path::Path;

use gpuyard_core::process::ProcessId;

use crate::files::{cpu_list, entries, number, text};
use crate::process::{ProcessIdExt, stat};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Allocation {
    pub job: u32,
    /// `None` in a batch script.
    pub step: Option<u32>,
    pub node: String,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Allocation {
    /// `None` on a login node too, even under `salloc`.
    pub fn current() -> Option<Self> {
        Some(Self {
            job: variable("SLURM_JOB_ID")?.parse().ok()?,
            step: variable("SLURM_STEP_ID").and_then(|step| step.parse().ok()),
            node: variable("SLURMD_NODENAME")?,
        })
    }

    /// The `slurmstepd` that this process descends from, which ends when its step does.
    pub fn keeper() -> Option<ProcessId> {
        let mut lineage =
            std::iter::successors(Some(std::process::id()), |pid| Some(stat(*pid)?.parent)).take(64);
        ProcessId::of(lineage.find(|pid| stat(*pid).is_some_and(|found| found.name == "slurmstepd"))?)
    }

    /// The mask for a task that has none: Slurm sets none where it grants no GPU, and a script may unset it. `None` if a cgroup does the same.
    pub fn mask(openable: Option<usize>) -> Option<String> {
        let granted = variable("SLURM_STEP_GPUS").or_else(|| variable("SLURM_JOB_GPUS")).unwrap_or_default();
        (granted.is_empty() || openable != Some(granted.split(',').count())).then_some(granted)
    }

    /// How many tasks its step has.
    pub fn tasks(&self) -> usize {
        self.step.and(variable("SLURM_STEP_NUM_TASKS")).and_then(|count| count.parse().ok()).unwrap_or(1)
    }

    pub fn task() -> Option<u32> {
        variable("SLURM_PROCID")?.parse().ok()
    }
}

/// The cores of the sockets that have `cpus`, as Slurm counts cores: from 0, socket by socket, without their threads.
pub fn cores_of_sockets(root: &Path, cpus: &[u32]) -> Vec<u32> {
    let place = |(name, folder): (String, std::path::PathBuf)| {
        let first_thread = *cpu_list(&text(folder.join("topology/thread_siblings_list")))?.first()?;
        Some((
            name.strip_prefix("cpu")?.parse::<u32>().ok()?,
            (number::<i32>(folder.join("topology/physical_package_id"))?, first_thread),
        ))
    };
    let all: Vec<_> = entries(root.join("sys/devices/system/cpu")).filter_map(place).collect();
    let sockets: BTreeSet<_> =
        all.iter().filter(|(cpu, _)| cpus.contains(cpu)).map(|(_, (socket, _))| socket).collect();
    let cores: BTreeSet<_> = all.iter().map(|(_, core)| core).collect();
    cores
        .into_iter()
        .zip(0..)
        .filter(|((socket, _), _)| sockets.contains(socket))
        .map(|(_, position)| position)
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn cores_are_counted_socket_by_socket_however_linux_numbers_cpus() {
        // Even CPUs are on socket 0, and N + 4 is N's second thread.
        let files: Vec<_> = (0..8)
            .flat_map(|cpu| {
                let file = |name| format!("sys/devices/system/cpu/cpu{cpu}/topology/{name}");
                [
                    (file("physical_package_id"), (cpu % 2).to_string()),
                    (file("thread_siblings_list"), format!("{},{}", cpu % 4, cpu % 4 + 4)),
                ]
            })
            .collect();
        let root =
            crate::files::tree(&files.iter().map(|(path, text)| (&path[..], &text[..])).collect::<Vec<_>>());
        assert_eq!(super::cores_of_sockets(root.path(), &[1, 5]), [2, 3]);
        assert_eq!(super::cores_of_sockets(root.path(), &[0, 2, 4, 6]), [0, 1]);
    }
}
