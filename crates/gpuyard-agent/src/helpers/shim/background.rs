//! Watching what a job's script has left running, to tell work from what was only forgotten.
//!
//! Each child of the shim is a branch, with its descendants. The rules are in [`gpuyard_core::background`].

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gpuyard_api::order::Order;
use gpuyard_core::background::{Effort, Exit, IDLE_AFTER, early_exit_fails_job, ending_signal};
use gpuyard_core::process::ProcessId;
use gpuyard_core::text::{list, printable};
use gpuyard_core::units::Millis;
use gpuyard_probe::inspect;
use gpuyard_probe::process::Tree;
use gpuyard_probe::tasks::{self, Vitals};

use super::branch::{Branch, name_of};
use super::gpu_users::GpuUsers;
use crate::sys::signal_targets::is_shell;

/// Most leftovers are gone by the first look, as a `tee` is.
const FIRST_LOOK: Duration = Duration::from_millis(100);
const LOOK_EVERY: Duration = Duration::from_millis(500);
const MOST_NAMED: usize = 4;

/// How a process ended.
#[derive(Clone, Copy)]
pub struct Status {
    /// 128 + N for signal N.
    pub code: i32,
    pub signal: Option<i32>,
}

#[derive(Clone)]
pub struct Failure {
    pub status: Status,
    name: String,
    cpu: Millis,
}

impl Failure {
    pub fn describe(&self) -> String {
        let how = match self.status.signal {
            Some(signal) => format!("was killed by {}", gpuyard_core::signal::name(signal)),
            None => format!("exited with status {}", self.status.code),
        };
        format!("`{}`, which it left in the background, {how}", self.name)
    }
}

pub struct Background {
    shim: u32,
    began: Instant,
    script_exit: Option<Instant>,
    branches: BTreeMap<u32, Branch>,
    gpu_users: Option<GpuUsers>,
    looked: Instant,
    /// The last moment that counts as work, though no branch's activity may show it.
    busy_at: Instant,
    /// The job has done some work, at any time since its start.
    pub has_worked: bool,
    /// Some of that was after the script had exited.
    pub works_on: bool,
    early_failure: Option<Failure>,
    failure: Option<Failure>,
    /// Something has failed. What it leaves is its helpers, which may spin for ever, so no new branch counts.
    is_closed: bool,
    /// A failure that is taken to be none of the job's, but may be.
    pub excused: Option<Failure>,
}

/// What a look at the leftovers has found.
#[derive(PartialEq)]
pub enum Finding {
    Gone,
    Idle,
    Pending,
}

impl Background {
    pub fn new(shim: u32, order: &Order) -> Self {
        let now = Instant::now();
        Self {
            shim,
            began: now,
            script_exit: None,
            branches: BTreeMap::new(),
            gpu_users: order.visible_devices.as_ref().map(|_| GpuUsers::new(order)),
            looked: now,
            busy_at: now,
            has_worked: false,
            works_on: false,
            early_failure: None,
            failure: None,
            is_closed: false,
            excused: None,
        }
    }

    fn is_reader(&self, pid: u32) -> bool {
        self.gpu_users.as_ref().is_some_and(|users| users.readers.contains(&pid))
    }

    /// Call as soon as the script is seen to have exited, before any other child is collected. Returns when to look.
    pub fn begin(&mut self) -> Instant {
        let now = Instant::now();
        self.script_exit = Some(now);
        self.looked = now;
        self.busy_at = now;
        let mut effort = self.collected_effort();
        let tree = Tree::below([self.shim]);
        for pid in tree.children_alive_or_not(self.shim) {
            let Some(vitals) = tasks::vitals(pid) else { continue };
            let branch = self.branches.entry(pid).or_default();
            branch.handled_signals = inspect::caught_signals(pid);
            branch.was_dying = inspect::is_being_killed(pid) || vitals.is_exiting;
            branch.name = name_of(pid, &vitals.name);
        }
        effort.cpu += tree
            .descendants(self.shim, &crate::sys::role::INDEPENDENT)
            .iter()
            .filter_map(|process| Some(tasks::vitals(process.pid)?.cpu))
            .sum();
        self.has_worked |= effort.shows_any_work(self.began.elapsed().into());
        now + FIRST_LOOK
    }

    /// That of the job's processes that have ended. What the shim has written to the log counts with it.
    fn collected_effort(&self) -> Effort {
        let shim = tasks::vitals(self.shim);
        Effort {
            cpu: shim.as_ref().map(|shim| shim.childrens_cpu).unwrap_or_default(),
            written: shim.and_then(|shim| shim.written).unwrap_or_default(),
            ..Effort::default()
        }
    }

    /// For a script that has failed: only what it started with `&` is waited for. Returns whether there is any.
    pub fn keep_only_asked_for(&mut self) -> bool {
        self.is_closed = true;
        self.branches.retain(|pid, _| inspect::is_in_background(*pid));
        !self.branches.is_empty()
    }

    /// Takes the end of a child that was not the job's first process. `vitals` were read before it was collected.
    pub fn note_exit(&mut self, pid: u32, vitals: &Vitals, status: Status) {
        if self.is_reader(pid) {
            return;
        }
        let branch = self.branches.remove(&pid).unwrap_or_default();
        let name = if branch.name.is_empty() { printable(&vitals.name) } else { branch.name };
        let failure = Failure { status, name, cpu: vitals.cpu };
        let Some(script_exit) = self.script_exit else {
            if status.code != 0 && self.early_failure.as_ref().is_none_or(|known| known.cpu < failure.cpu) {
                self.early_failure = Some(failure);
            }
            return;
        };
        let has_worked =
            branch.has_worked || Effort { cpu: vitals.cpu, ..Effort::default() }.has_working_pace(vitals.age);
        let exit = Exit {
            code: status.code,
            age: vitals.age,
            since_script_exit: script_exit.elapsed().into(),
            has_worked,
            was_dying: branch.was_dying,
            handled_signals: branch.handled_signals,
        };
        if exit.fails_job(self.has_worked) {
            self.failure.get_or_insert(failure);
            self.is_closed = true;
        } else if status.code != 0 && ending_signal(status.code).is_none() {
            self.excused.get_or_insert(failure);
        }
        if has_worked {
            // Another leftover may have been waiting for this one.
            self.busy_at = Instant::now();
            self.has_worked = true;
        }
    }

    /// `guests` are containers' first processes, and `is_starting` says that one has none yet.
    pub fn look(&mut self, spared: &[&str], guests: &[ProcessId], is_starting: bool) -> Finding {
        let span = Millis::from(self.looked.elapsed());
        self.looked = Instant::now();
        let tree = Tree::below(guests.iter().map(|guest| guest.pid).chain([self.shim]));
        let children = tree
            .children(self.shim)
            .filter(|(child, name)| !spared.contains(name) && !self.is_reader(child.pid))
            .filter(|(child, _)| !self.is_closed || self.branches.contains_key(&child.pid));
        let roots: Vec<_> =
            children.map(|(child, _)| child.pid).chain(guests.iter().map(|guest| guest.pid)).collect();
        if roots.is_empty() && !is_starting {
            return Finding::Gone;
        }
        let families: Vec<Vec<u32>> = roots
            .into_iter()
            .map(|root| {
                [root]
                    .into_iter()
                    .chain(tree.descendants(root, spared).iter().map(|below| below.pid))
                    .collect()
            })
            .collect();
        let mut is_computing = false;
        for family in &families {
            let branch = self.branches.entry(family[0]).or_default();
            branch.measure(&tree, family, self.began.elapsed().into(), span);
            is_computing |= branch.activity.is_working();
            self.has_worked |= branch.has_worked;
        }
        let holds_gpu = self.look_at_gpus(&families, is_computing);
        if holds_gpu || is_starting || families.iter().flatten().any(|pid| awaits_other_jobs(*pid)) {
            self.busy_at = Instant::now();
            self.works_on = true;
        }
        self.works_on |= is_computing;
        self.has_worked |= self.works_on;
        if is_computing || self.busy_at.elapsed() < IDLE_AFTER.as_duration() {
            Finding::Pending
        } else {
            Finding::Idle
        }
    }

    /// Returns whether any holds GPU memory. While one computes, that would change nothing, so the driver is let go.
    fn look_at_gpus(&mut self, families: &[Vec<u32>], is_computing: bool) -> bool {
        let Some(users) = &mut self.gpu_users else { return false };
        if is_computing {
            users.dismiss();
            return false;
        }
        users.refresh();
        let mut holds_gpu = false;
        for family in families.iter().filter(|family| family.iter().any(|pid| users.includes(*pid))) {
            self.branches.entry(family[0]).or_default().has_worked = true;
            holds_gpu = true;
        }
        holds_gpu
    }

    pub fn next_look(&self) -> Instant {
        self.looked + LOOK_EVERY
    }

    /// For when there is no more to wait for.
    pub fn stop_looking(&mut self) {
        if let Some(users) = &mut self.gpu_users {
            users.dismiss();
        }
    }

    /// The first failure that counts as the job's.
    pub fn failure(&self) -> Option<Failure> {
        let counts = |early: &Failure| {
            early_exit_fails_job(early.status.code, early.cpu, self.collected_effort().cpu, self.has_worked)
        };
        self.failure.clone().or_else(|| self.early_failure.clone().filter(counts))
    }

    /// Names those of `processes` that are the shim's children, since the rest are theirs.
    pub fn name_all(&self, tree: &Tree, processes: &[ProcessId]) -> String {
        let children = tree
            .children(self.shim)
            .filter(|(child, _)| processes.contains(child) && !self.is_reader(child.pid));
        let names = children.map(|(child, name)| {
            // A subshell has its script's command line, which says less than the command that it waits for.
            let (pid, name) = tree
                .children(child.pid)
                .next()
                .filter(|_| is_shell(child.pid, name))
                .map_or((child.pid, name), |(below, name)| (below.pid, name));
            format!("`{}`", name_of(pid, name))
        });
        let names = list(names, MOST_NAMED);
        if names.is_empty() { "a container".to_owned() } else { names }
    }
}

/// A `gpuyard run` or `wait` sleeps while its jobs work, and ending a `run` would cancel its job.
fn awaits_other_jobs(pid: u32) -> bool {
    tasks::command_line(pid, "gpuyard")
        .is_some_and(|line| line.split(' ').any(|word| word == "run" || word == "wait"))
}

/// Whether the signals that a leftover ignores show that it was started with `&`.
pub enum FirstProcess {
    Ordinary,
    /// `run` was itself started with `&`, so every process of the job has that mark. It then means something only if
    /// the first was a shell, which has this name, and still is.
    Marked {
        shell: Option<String>,
    },
}

impl FirstProcess {
    pub fn of(pid: u32) -> Self {
        if !crate::sys::signal::is_ignored(libc::SIGINT) {
            return Self::Ordinary;
        }
        Self::Marked {
            shell: tasks::vitals(pid).map(|vitals| vitals.name).filter(|name| is_shell(pid, name)),
        }
    }

    /// Call before it is collected.
    pub fn may_have_used_ampersand(&self, pid: u32) -> bool {
        match self {
            Self::Ordinary => true,
            Self::Marked { shell } => shell.as_ref().is_some_and(|name| tasks::is_named(pid, &[name])),
        }
    }
}
