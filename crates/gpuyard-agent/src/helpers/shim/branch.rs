//! One process that a script has left, with its descendants: what it is called, and what it has been doing.

use std::collections::BTreeMap;

use gpuyard_core::background::{Activity, Effort, is_monitor};
use gpuyard_core::text::printable;
use gpuyard_core::units::{Bytes, Millis};
use gpuyard_probe::process::Tree;
use gpuyard_probe::tasks;

use crate::sys::signal_targets::is_shell;

/// Names go into a record that has to fit one disk block.
const LONGEST_NAME: usize = 60;

#[derive(Default)]
pub struct Branch {
    pub name: String,
    pub activity: Activity,
    pub has_worked: bool,
    /// The sums at the last look.
    totals: Option<Effort>,
    /// What each process had read by then, and the mark of the children that it had collected.
    reads: BTreeMap<u32, (Bytes, u64)>,
    /// As they were when the script exited.
    pub handled_signals: u64,
    pub was_dying: bool,
}

impl Branch {
    /// `family` has the branch's own pid first. `span` is the time since the last look.
    pub fn measure(&mut self, tree: &Tree, family: &[u32], now: Millis, span: Millis) {
        let mut totals = Effort::default();
        let mut recent = Effort::default();
        let mut reads = BTreeMap::new();
        let mut age = Millis::ZERO;
        let mut under_monitors = Vec::new();
        for (pid, vitals) in family.iter().filter_map(|pid| Some((*pid, tasks::vitals(*pid)?))) {
            totals.cpu += vitals.cpu;
            totals.written += vitals.written.unwrap_or_default();
            age = age.max(vitals.age);
            if is_monitor(&vitals.name) {
                under_monitors.extend(tree.descendants(pid, &[]).iter().map(|below| below.pid));
            }
            if !under_monitors.contains(&pid) && !vitals.is_exiting && !is_shell(pid, &vitals.name) {
                self.activity.note_program(&vitals.name);
            }
            if vitals.is_runnable {
                recent.runnable = span;
            }
            // Each command of a monitoring loop reads a lot as it starts, so only a lasting process's own reading counts.
            let read = vitals.read.unwrap_or_default();
            if let Some((before, _)) =
                self.reads.get(&pid).filter(|(_, mark)| *mark == vitals.childrens_faults)
            {
                recent.read += read - *before;
            }
            reads.insert(pid, (read, vitals.childrens_faults));
            // It may have become another program since the script exited.
            if pid == family[0] && !vitals.is_exiting {
                self.name = name_of(pid, &vitals.name);
            }
        }
        self.reads = reads;
        let before = self.totals.replace(totals).unwrap_or(totals);
        recent.cpu = totals.cpu - before.cpu;
        recent.written = totals.written - before.written;
        self.activity.record(now, recent);
        self.has_worked |=
            self.activity.is_working() || (totals.has_working_pace(age) && !self.activity.only_monitors());
    }
}

pub fn name_of(pid: u32, name: &str) -> String {
    let line = tasks::command_line(pid, name).filter(|line| !line.is_empty());
    let line = printable(line.as_deref().unwrap_or(name));
    if line.len() <= LONGEST_NAME {
        line
    } else {
        format!("{}…", &line[..line.floor_char_boundary(LONGEST_NAME)])
    }
}
