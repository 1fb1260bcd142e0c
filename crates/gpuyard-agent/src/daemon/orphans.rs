//! Jobs without a shim: it was killed, or they were adopted. The daemon stands in to see them end, or end them.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Instant;

use gpuyard_core::job::JobId;
use gpuyard_core::outcome::{Cause, Outcome};
use gpuyard_core::process::{JobCgroup, ProcessId};
use gpuyard_core::signal::Signal;
use gpuyard_probe::cgroup::JobCgroupExt;
use gpuyard_probe::process::{ProcessIdExt, Tree};
use gpuyard_probe::{inspect, tasks};

use super::Daemon;
use super::watch::{Link, Watch};
use crate::flight::Flight;
use crate::formats::attempt::{MARKER, outcome_now};
use crate::sys::role::INDEPENDENT;
use crate::sys::signal::SignalExt;
use crate::sys::signal_targets::SignalTargets;

pub struct Orphans {
    processes: Vec<ProcessId>,
    kill_at: Option<Instant>,
    /// Those that were asked to save, while any is left.
    savers: Option<SignalTargets>,
    /// For an adopted process's exit status.
    pidfd: Option<OwnedFd>,
}

impl Orphans {
    pub fn new(known: impl IntoIterator<Item = ProcessId>) -> Self {
        Self { processes: known.into_iter().collect(), kill_at: None, savers: None, pidfd: None }
    }

    /// For a job whose shim has not ended it in time.
    pub fn condemned() -> Self {
        Self { kill_at: Some(Instant::now()), ..Self::new(None) }
    }

    pub fn adopted(process: ProcessId) -> Self {
        let pid = rustix::process::Pid::from_raw(process.pid as i32);
        let pidfd =
            pid.and_then(|pid| rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty()).ok());
        Self { pidfd: pidfd.filter(|_| process.is_alive()), ..Self::new(Some(process)) }
    }

    /// `None` where the kernel doesn't say.
    fn outcome(&self, adopted: ProcessId, cause: Cause) -> Option<Outcome> {
        let status = ExitStatus::from_raw(
            adopted.wait_status().or_else(|| crate::sys::os::wait_status(self.pidfd.as_ref()?.as_fd()))?,
        );
        let exit_code = status.code().or(status.signal().map(|signal| 128 + signal))?;
        Some(Outcome { signal: status.signal(), ..outcome_now(exit_code, cause) })
    }

    pub fn pids(&self) -> Vec<u32> {
        self.processes.iter().map(|process| process.pid).collect()
    }

    fn ask_to_save(&mut self, signal: Signal) {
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
        self.savers = Some(SignalTargets::signal(&tree, &tops, signal, Vec::new()));
    }

    /// With no common parent left, they are those known so far, those in its cgroup or with its token, and their descendants.
    fn search(&mut self, token: &str, cgroup: Option<&JobCgroup>) {
        let tree = Tree::scan();
        self.processes.extend(cgroup.iter().flat_map(|cgroup| cgroup.members()).filter_map(ProcessId::of));
        self.processes.retain(ProcessId::is_alive);
        self.processes.extend(tree.marked_with(&format!("{MARKER}={token}")));
        let descendants: Vec<_> =
            self.processes.iter().flat_map(|process| tree.descendants(process.pid, &INDEPENDENT)).collect();
        self.processes.extend(descendants);
        self.processes.sort_by_key(|process| process.pid);
        self.processes.dedup();
    }
}

impl Daemon {
    pub(super) fn check_orphans(&mut self, id: JobId) {
        let (
            Some(Watch { link: Link::Orphaned(orphans), whereabouts, confinement, involvement, .. }),
            Some(job),
        ) = (self.watches.get_mut(&id), self.jobs.get_mut(&id))
        else {
            return;
        };
        let Some(attempt) = &job.attempt else { return };
        if attempt.boot_id != self.boot_id {
            return self.lose_to_reboot(id);
        }
        // A move that has begun to stop it may have left its shells frozen.
        let is_moves_end = job.flight.as_deref().is_some_and(Flight::ends_its_processes);
        let must_stop = is_moves_end
            || job.cancelling.is_some()
            || attempt.grant.until.is_some_and(|until| crate::now() + job.grace >= until);
        if let Some(adopted) = job.adopted.filter(|adopted| confinement.is_none() && adopted.is_alive()) {
            // Once it has ended, nothing ties its children to it.
            let family = tasks::descendants(adopted.pid, &INDEPENDENT).into_iter().filter_map(ProcessId::of);
            orphans.processes.retain(ProcessId::is_alive);
            orphans
                .processes
                .extend(family.filter(|process| !orphans.processes.contains(process)).collect::<Vec<_>>());
        }
        // A search reads every process, so it waits until those already known are gone.
        if let Some(cgroup) = confinement {
            orphans.processes = crate::sys::cgroup::members(cgroup);
        } else if must_stop || !orphans.processes.iter().any(ProcessId::is_alive) {
            orphans.search(&attempt.token, whereabouts.cgroup.as_ref());
            // Anybody can carry the token, and the record may name anybody.
            orphans
                .processes
                .retain(|process| job.uid().is_none_or(|uid| inspect::owner(process.pid) == Some(uid)));
        }
        let grace_ends = Instant::now() + involvement.grace(job).as_duration();
        orphans.kill_at = orphans.kill_at.map(|kill_at| kill_at.min(grace_ends));
        let signalled = orphans.kill_at.is_some() && !is_moves_end;
        match orphans.kill_at {
            _ if let Some(adopted) = job.adopted.filter(|_| orphans.processes.is_empty()) => {
                let cause = match (signalled, &job.cancelling) {
                    (false, _) => Cause::Exited,
                    (true, Some(_)) => Cause::Cancelled,
                    (true, None) => Cause::TimeLimit,
                };
                return match orphans.outcome(adopted, cause) {
                    Some(outcome) => self.conclude(id, outcome),
                    None => self.lose(
                        id,
                        "it has ended, and its exit status is unknown, since it was adopted",
                        signalled,
                    ),
                };
            }
            _ if orphans.processes.is_empty() => {
                whereabouts.cgroup.iter().for_each(crate::sys::cgroup::remove);
                return self.lose(id, "its shim was killed, so its exit status is unknown", signalled);
            }
            None if must_stop => {
                orphans.ask_to_save(job.options.signal.unwrap_or(Signal::TERM));
                orphans.kill_at = Some(grace_ends);
            }
            Some(kill_at) if Instant::now() >= kill_at => {
                confinement.iter().for_each(crate::sys::cgroup::purge);
                Signal::KILL.send_to(&orphans.processes);
            }
            _ if orphans.savers.take_if(SignalTargets::have_finished).is_some() => {
                Signal::TERM.send_to(&orphans.processes)
            }
            _ => {}
        }
        if job.adopted.is_none()
            && job.warn(
                "its shim was killed, so its exit status is lost, and perhaps some of its output".to_owned(),
            )
        {
            self.journal.changed(id);
        }
    }
}
