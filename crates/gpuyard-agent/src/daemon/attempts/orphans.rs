//! The processes of an attempt that has no shim: it was killed, or they were adopted.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use gpuyard_core::engine::Exit;
use gpuyard_core::job::Job;
use gpuyard_core::process::{JobCgroup, ProcessId};
use gpuyard_core::signal::Signal;
use gpuyard_probe::cgroup::JobCgroupExt;
use gpuyard_probe::process::{ProcessIdExt, Tree};
use gpuyard_probe::{inspect, tasks};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::formats::attempt::MARKER;
use crate::sys::role::INDEPENDENT;
use crate::sys::signal::SignalExt;
use crate::sys::signal_targets::SignalTargets;
use crate::sys::{cgroup, os};

#[derive(Default)]
pub struct Orphans {
    processes: BTreeSet<ProcessId>,
    /// Those that were asked to save, while any is left.
    saving: Option<SignalTargets>,
    /// For an adopted process's exit status.
    pidfd: Option<OwnedFd>,
}

impl Orphans {
    pub fn adopted(process: ProcessId) -> Self {
        let pidfd =
            Pid::from_raw(process.pid as i32).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        Self {
            processes: BTreeSet::from([process]),
            saving: None,
            pidfd: pidfd.filter(|_| process.is_alive()),
        }
    }

    pub fn add(&mut self, processes: Vec<ProcessId>) {
        self.processes.extend(processes);
    }

    pub fn pids(&self) -> Vec<u32> {
        self.processes.iter().map(|process| process.pid).collect()
    }

    /// `None` where the kernel doesn't say.
    pub fn exit_of(&self, adopted: ProcessId) -> Option<Exit> {
        let status = ExitStatus::from_raw(
            adopted.wait_status().or_else(|| os::wait_status(self.pidfd.as_ref()?.as_fd()))?,
        );
        let code = status.code().or(status.signal().map(|signal| 128 + signal))?;
        Some(Exit { code, signal: status.signal() })
    }

    /// Returns whether any is left. `confinement` is the service's cgroup, and `own_cgroup` one that the shim made.
    pub fn search(
        &mut self,
        job: &Job,
        confinement: Option<&JobCgroup>,
        own_cgroup: Option<&JobCgroup>,
        thorough: bool,
    ) -> bool {
        let adopted = job.adopted().filter(ProcessId::is_alive);
        if let Some(cgroup) = confinement {
            self.processes = cgroup::members(cgroup).into_iter().chain(adopted).collect();
        } else {
            self.processes.retain(ProcessId::is_alive);
            // Once an adopted process has ended, nothing ties its children to it.
            if let Some(adopted) = adopted {
                self.processes.extend(
                    tasks::descendants(adopted.pid, &INDEPENDENT).into_iter().filter_map(ProcessId::of),
                );
            }
            if thorough || self.processes.is_empty() {
                self.search_everywhere(job, own_cgroup);
            }
        }
        // The shells around those that have saved would otherwise go on to their next command.
        if self.saving.take_if(SignalTargets::have_finished).is_some() {
            self.send(Signal::TERM);
        }
        !self.processes.is_empty()
    }

    /// With no common parent left, they are those known so far, those in its cgroup or with its token, and their descendants.
    fn search_everywhere(&mut self, job: &Job, cgroup: Option<&JobCgroup>) {
        let tree = Tree::scan();
        self.processes.extend(cgroup.iter().flat_map(|cgroup| cgroup.members()).filter_map(ProcessId::of));
        self.processes.retain(ProcessId::is_alive);
        if let Some(attempt) = job.attempt() {
            self.processes.extend(tree.marked_with(&format!("{MARKER}={}", attempt.token)));
        }
        let descendants: Vec<_> =
            self.processes.iter().flat_map(|process| tree.descendants(process.pid, &INDEPENDENT)).collect();
        self.processes.extend(descendants);
        // Anybody can carry the token, and the record may name anybody.
        self.processes.retain(|process| job.uid().is_none_or(|uid| inspect::owner(process.pid) == Some(uid)));
    }

    pub fn ask_to_save(&mut self, signal: Signal) {
        let tree = Tree::below(self.pids());
        let below: BTreeSet<_> =
            self.processes.iter().flat_map(|process| tree.children_alive_or_not(process.pid)).collect();
        // A shell among these is told by its program, so they need no names.
        let tops: Vec<_> = self
            .processes
            .iter()
            .filter(|process| !below.contains(&process.pid))
            .map(|top| (*top, ""))
            .collect();
        self.saving = Some(SignalTargets::signal(&tree, &tops, signal, Vec::new()));
    }

    pub fn kill(&self) {
        self.send(Signal::KILL);
    }

    fn send(&self, signal: Signal) {
        signal.send_to(&Vec::from_iter(self.processes.iter().copied()));
    }
}
