//! Which of a job's processes should get the signal to save, for a move, a cancel or a time limit.
//!
//! Not all: a loader's worker that dies of it fails the step that was to be saved, and `torchrun` kills its ranks
//! 30 seconds after it gets one.

use std::time::{Duration, Instant};

use gpuyard_core::process::ProcessId;
use gpuyard_core::signal::Signal;
use gpuyard_probe::inspect;
use gpuyard_probe::process::{ProcessIdExt, Tree};

use crate::sys::role::INDEPENDENT;
use crate::sys::signal::SignalExt;

const SHELLS: [&str; 7] = ["sh", "bash", "dash", "zsh", "ksh", "ash", "fish"];
/// A launcher gives one of these to its ranks, and has none itself.
const LAUNCHED: [&str; 4] = ["TORCHELASTIC_RUN_ID=", "OMPI_COMM_WORLD_RANK=", "PMI_RANK=", "CROSS_RANK="];
const RANKED: [&str; 2] = ["LOCAL_RANK=", "RANK="];
/// A launcher ends by itself after its ranks, and logs a signal as a crash.
const LAUNCHERS_END_WITHIN: Duration = Duration::from_secs(5);
const DEEPEST: usize = 64;

/// A job that has been asked to save and stop.
#[derive(Default)]
pub struct SignalTargets {
    /// Those that are waited for now.
    processes: Vec<ProcessId>,
    /// The shells and other parents above those, outermost last. They are stopped, so that none goes on to its next
    /// step or cleans up early, and each gets the signal in its turn.
    parents: Vec<ProcessId>,
    launchers: Vec<ProcessId>,
    /// A shell runs its trap only once the command that it waits for has ended.
    awaited_commands: Vec<ProcessId>,
    signal: Option<Signal>,
    told: Vec<ProcessId>,
    gone_since: Option<Instant>,
    pub have_handlers: bool,
    /// Then the job's status is a shell's, and says nothing of the save.
    pub held_a_shell: bool,
}

fn variables(pid: u32, names: &[&str]) -> Vec<String> {
    inspect::environment(pid)
        .into_iter()
        .filter(|entry| names.iter().any(|name| entry.starts_with(name)))
        .collect()
}

/// By its program, since a script with a `#!` line goes by its own name.
pub fn is_shell(pid: u32, name: &str) -> bool {
    let program = std::fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
    SHELLS.iter().any(|shell| name == *shell || program.ends_with(shell))
}

/// Whether it is a launcher of ranks, or a wrapper that would pass the signal on to one.
fn launches(tree: &Tree, pid: u32, depth: usize) -> bool {
    let own = variables(pid, &LAUNCHED);
    depth < DEEPEST
        && tree.children(pid).any(|(child, _)| {
            variables(child.pid, &LAUNCHED).len() > own.len() || launches(tree, child.pid, depth + 1)
        })
}

impl SignalTargets {
    /// Signals those among `tops` and their descendants that should save. If none handles the signal, all get it.
    /// Those in `told` have had it by another way, and are only waited for.
    pub fn signal(tree: &Tree, tops: &[(ProcessId, &str)], signal: Signal, told: Vec<ProcessId>) -> Self {
        let mut targets = Self { signal: Some(signal), told, ..Self::default() };
        for top in tops {
            targets.visit(tree, *top, None, signal, 0);
        }
        targets.have_handlers = !targets.processes.is_empty();
        if !targets.have_handlers {
            let family = |top: ProcessId| [top].into_iter().chain(tree.descendants(top.pid, &INDEPENDENT));
            targets.processes = tops.iter().flat_map(|(top, _)| family(*top)).collect();
        }
        crate::sys::signal::freeze(&targets.parents);
        signal.send_to(
            &targets
                .processes
                .iter()
                .copied()
                .filter(|process| !targets.told.contains(process))
                .collect::<Vec<_>>(),
        );
        signal.send_to(&targets.awaited_commands);
        targets
    }

    /// `handler` is the nearest ancestor that saves. Its children are its helpers, unless they are ranks of their own.
    fn visit(
        &mut self,
        tree: &Tree,
        (process, name): (ProcessId, &str),
        handler: Option<u32>,
        signal: Signal,
        depth: usize,
    ) {
        if depth > DEEPEST || INDEPENDENT.contains(&name) {
            return;
        }
        let (pid, known) = (process.pid, self.processes.len());
        let is_helper = handler.is_some_and(|handler| variables(pid, &RANKED) == variables(handler, &RANKED));
        let (is_shell, catches) = (!is_helper && is_shell(pid, name), inspect::catches(pid, signal.number()));
        let is_launcher = !is_helper && !is_shell && launches(tree, pid, 0);
        let saves = self.told.contains(&process) || (catches && !(is_helper || is_shell || is_launcher));
        if is_launcher {
            self.launchers.push(process);
        }
        if saves {
            self.processes.push(process);
        }
        for child in tree.children(pid) {
            self.visit(tree, child, saves.then_some(pid).or(handler), signal, depth + 1);
        }
        if self.processes.len() > known && !(saves || is_helper || is_launcher) {
            self.parents.push(process);
            self.held_a_shell |= is_shell;
        } else if is_shell && catches {
            self.processes.push(process);
            for (child, name) in tree.children(pid) {
                if !INDEPENDENT.contains(&name) && (name == "sleep" || !inspect::is_in_background(child.pid))
                {
                    self.awaited_commands.push(child);
                    self.awaited_commands.extend(tree.descendants(child.pid, &INDEPENDENT));
                }
            }
        }
    }

    /// Whether those that were signalled last have exited.
    pub fn are_gone(&self) -> bool {
        !self.processes.iter().any(ProcessId::is_alive)
    }

    /// Gives the next parent its turn when that has come. Returns whether whatever is left of the job may be ended.
    pub fn have_finished(&mut self) -> bool {
        while self.are_gone() {
            let is_patient =
                self.gone_since.get_or_insert_with(Instant::now).elapsed() < LAUNCHERS_END_WITHIN;
            // One with a stopped shell below it would wait in vain.
            if is_patient
                && self.launchers.iter().any(|launcher| {
                    launcher.is_alive()
                        && self.parents.first().is_none_or(|shell| shell.start <= launcher.start)
                })
            {
                return false;
            }
            let Some(signal) = self.signal.filter(|_| !self.parents.is_empty()) else { return true };
            self.processes = vec![self.parents.remove(0)];
            // One that ignored the signal would go on to its next command.
            let is_ignored = inspect::ignores(self.processes[0].pid, signal.number());
            let has_trap = inspect::catches(self.processes[0].pid, signal.number());
            if has_trap || (signal == Signal::TERM && !is_ignored) { signal } else { Signal::KILL }
                .send_to(&self.processes);
        }
        false
    }
}
