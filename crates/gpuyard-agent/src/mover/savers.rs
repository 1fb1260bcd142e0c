//! Which of a job's processes should get the signal to save.
//!
//! Not all: a loader's worker that dies of it fails the step that was to be saved, and `torchrun` kills its ranks
//! 30 seconds after it gets one.

use std::time::{Duration, Instant};

use gpuyard_probe::inspect;
use gpuyard_probe::process::{ProcessId, Tree};

use crate::role::INDEPENDENT;
use crate::signal::Signal;

const SHELLS: [&str; 7] = ["sh", "bash", "dash", "zsh", "ksh", "ash", "fish"];
/// A launcher gives one of these to its ranks, and has none itself.
const LAUNCHED: [&str; 4] = ["TORCHELASTIC_RUN_ID=", "OMPI_COMM_WORLD_RANK=", "PMI_RANK=", "CROSS_RANK="];
const RANKED: [&str; 2] = ["LOCAL_RANK=", "RANK="];
/// A launcher ends by itself after its ranks, and logs a signal as a crash.
const LAUNCHERS_END_WITHIN: Duration = Duration::from_secs(5);
const DEEPEST: usize = 64;

/// The processes that were signalled and are expected to save. The job has stopped once they are gone.
pub struct Savers {
    processes: Vec<ProcessId>,
    pub have_handlers: bool,
    launchers: Vec<ProcessId>,
    gone_since: Option<Instant>,
}

#[derive(Default)]
struct Choice {
    savers: Vec<ProcessId>,
    /// A shell that was spared would go on to its next command, as if the job had finished.
    shells: Vec<ProcessId>,
    /// A shell runs its trap only once the command that it waits for has ended.
    sleepers: Vec<ProcessId>,
    launchers: Vec<ProcessId>,
}

fn variables(pid: u32, names: &[&str]) -> Vec<String> {
    inspect::environment(pid)
        .into_iter()
        .filter(|entry| names.iter().any(|name| entry.starts_with(name)))
        .collect()
}

/// By its program, since a script with a `#!` line goes by its own name.
fn is_shell(pid: u32, name: &str) -> bool {
    let program = std::fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
    SHELLS.iter().any(|shell| name == *shell || program.ends_with(shell))
}

impl Choice {
    /// `saver` is the nearest ancestor that saves. Its children are its helpers, unless they are ranks of their own.
    fn visit(
        &mut self,
        tree: &Tree,
        (process, name): (ProcessId, &str),
        saver: Option<u32>,
        signal: Signal,
        depth: usize,
    ) {
        if depth > DEEPEST || INDEPENDENT.contains(&name) {
            return;
        }
        let pid = process.pid;
        let is_helper = saver.is_some_and(|saver| variables(pid, &RANKED) == variables(saver, &RANKED));
        let mut saver = saver;
        match inspect::catches(pid, signal.number()) {
            _ if is_helper => {}
            true if is_shell(pid, name) => self.savers.push(process),
            false if is_shell(pid, name) => self.shells.push(process),
            false if name == "sleep" => self.sleepers.push(process),
            _ if launches(tree, pid, 0) => self.launchers.push(process),
            true => {
                self.savers.push(process);
                saver = Some(pid);
            }
            false => {}
        }
        tree.children(pid).for_each(|child| self.visit(tree, child, saver, signal, depth + 1));
    }
}

/// Whether it is a launcher of ranks, or a wrapper that would pass the signal on to one.
fn launches(tree: &Tree, pid: u32, depth: usize) -> bool {
    let own = variables(pid, &LAUNCHED);
    depth < DEEPEST
        && tree.children(pid).any(|(child, _)| {
            variables(child.pid, &LAUNCHED).len() > own.len() || launches(tree, child.pid, depth + 1)
        })
}

impl Savers {
    /// Signals those among the children of `parent` that `is_the_jobs`, and their descendants. If none handles the
    /// signal, all get it.
    pub fn signal(parent: u32, is_the_jobs: impl Fn(u32) -> bool, signal: Signal) -> Self {
        let (tree, mut choice) = (Tree::scan(), Choice::default());
        let tops: Vec<_> = tree
            .children(parent)
            .filter(|(child, name)| is_the_jobs(child.pid) && !INDEPENDENT.contains(name))
            .collect();
        tops.iter().for_each(|top| choice.visit(&tree, *top, None, signal, 0));
        let have_handlers = !choice.savers.is_empty();
        if !have_handlers {
            choice.savers = tops
                .iter()
                .flat_map(|(top, _)| [*top].into_iter().chain(tree.descendants(top.pid, &INDEPENDENT)))
                .collect();
            (choice.shells, choice.sleepers) = Default::default();
        }
        signal.send_to(&choice.shells);
        signal.send_to(&choice.savers);
        signal.send_to(&choice.sleepers);
        Self { processes: choice.savers, have_handlers, launchers: choice.launchers, gone_since: None }
    }

    /// Whether whatever is left of the job may be ended.
    pub fn have_finished(&mut self) -> bool {
        self.are_gone()
            && (self.gone_since.get_or_insert_with(Instant::now).elapsed() > LAUNCHERS_END_WITHIN
                || !self.launchers.iter().any(ProcessId::is_alive))
    }

    pub fn are_gone(&self) -> bool {
        !self.processes.iter().any(ProcessId::is_alive)
    }
}
