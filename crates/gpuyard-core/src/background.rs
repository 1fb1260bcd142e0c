//! What a script leaves running when it exits: whether that is work, and whether its end fails the job.

use std::collections::VecDeque;

use crate::units::{Bytes, Millis};

/// Leftovers that have not worked for this long are ended.
pub const IDLE_AFTER: Millis = Millis::seconds(10);
/// Any one of these within [`IDLE_AFTER`] is work. A loop that logs a few figures stays well below them.
const WORK: Effort = Effort {
    cpu: Millis::seconds(1),
    runnable: Millis::seconds(5),
    read: Bytes(2560 << 10),
    written: Bytes(640 << 10),
};
/// Starting an interpreter, or activating an environment, takes less CPU than this.
const MORE_THAN_A_START: Millis = Millis(450);
/// On a large machine these pass for work by any measure, so they are known by name.
const MONITORS: [&str; 19] = [
    "nvidia-smi",
    "rocm-smi",
    "amd-smi",
    "dcgmi",
    "gpustat",
    "nvitop",
    "nvtop",
    "tensorboard",
    "top",
    "htop",
    "ps",
    "watch",
    "free",
    "vmstat",
    "iostat",
    "mpstat",
    "pidstat",
    "sar",
    "dstat",
];
/// What a monitoring loop runs beside those.
const GLUE: [&str; 12] =
    ["sleep", "date", "cat", "tee", "head", "tail", "grep", "awk", "sed", "sort", "cut", "ts"];
/// A loop that has them and uses this much is doing something else as well.
const MORE_THAN_ANY_MONITOR: Millis = Millis::seconds(8);
/// A process that ends this soon after its script was ended by it, if a signal can explain that.
const AT_ONCE: Millis = Millis(300);

/// Linux's numbers for the signals with which scripts end their helpers: HUP, INT, QUIT, KILL, PIPE and TERM.
const ENDING_SIGNALS: [i32; 6] = [1, 2, 3, 9, 13, 15];
const TERM: i32 = 15;

/// What some processes have done in some time.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Effort {
    pub cpu: Millis,
    /// The time in which they ran or waited for a CPU or a disk. It shows work that a busy machine starves.
    pub runnable: Millis,
    pub read: Bytes,
    pub written: Bytes,
}

impl Effort {
    fn plus(self, more: Self) -> Self {
        Self {
            cpu: self.cpu + more.cpu,
            runnable: self.runnable + more.runnable,
            read: self.read + more.read,
            written: self.written + more.written,
        }
    }

    fn is_work(self) -> bool {
        self.cpu >= WORK.cpu
            || self.runnable >= WORK.runnable
            || self.read >= WORK.read
            || self.written >= WORK.written
    }

    /// Whether this, spread over `span`, is a worker's pace.
    pub fn has_working_pace(self, span: Millis) -> bool {
        let windows = span.0 as f64 / IDLE_AFTER.0 as f64;
        let is_busy = self.cpu >= MORE_THAN_A_START && self.cpu.0 as f64 >= WORK.cpu.0 as f64 * windows;
        is_busy || self.written.0 as f64 >= WORK.written.0 as f64 * windows.max(1.0)
    }

    /// Whether a job that has done this since its start, `span` ago, has worked at all.
    pub fn shows_any_work(self, span: Millis) -> bool {
        self.is_work() || self.has_working_pace(span)
    }
}

/// The recent efforts of one leftover and its descendants.
#[derive(Debug, Default)]
pub struct Activity {
    looks: VecDeque<(Millis, Effort)>,
    has_run_monitor: bool,
    has_run_other: bool,
}

pub fn is_monitor(program: &str) -> bool {
    MONITORS.contains(&program)
}

impl Activity {
    /// For each process that is neither a shell nor started by a monitor.
    pub fn note_program(&mut self, program: &str) {
        self.has_run_monitor |= is_monitor(program);
        self.has_run_other |= !is_monitor(program) && !GLUE.contains(&program);
    }

    pub fn only_monitors(&self) -> bool {
        self.has_run_monitor && !self.has_run_other
    }

    /// `effort` is since the last call. Moments are on any clock that doesn't jump.
    pub fn record(&mut self, now: Millis, effort: Effort) {
        self.looks.retain(|(then, _)| now - *then < IDLE_AFTER);
        self.looks.push_back((now, effort));
    }

    pub fn is_working(&self) -> bool {
        let effort = self.looks.iter().map(|(_, effort)| *effort).fold(Effort::default(), Effort::plus);
        if self.only_monitors() { effort.cpu >= MORE_THAN_ANY_MONITOR } else { effort.is_work() }
    }
}

/// How a process ended by itself after its script had exited.
#[derive(Debug, Clone, Copy, Default)]
pub struct Exit {
    /// 128 + N for signal N.
    pub code: i32,
    pub age: Millis,
    pub since_script_exit: Millis,
    pub has_worked: bool,
    /// A fatal signal had already reached it when the script exited.
    pub was_dying: bool,
    /// The signals that it had handlers for then. Bit N - 1 stands for signal N.
    pub handled_signals: u64,
}

impl Exit {
    fn handled(&self, signal: i32) -> bool {
        self.handled_signals >> (signal - 1) & 1 == 1
    }

    /// Linux doesn't say who signalled a process, so this goes by how and when it ended.
    fn was_signalled_by_script(&self, job_has_worked: bool) -> bool {
        let is_at_once = self.since_script_exit <= AT_ONCE;
        let is_soon = self.since_script_exit <= IDLE_AFTER;
        match ending_signal(self.code) {
            // Without a handler it would have died at once, so a later signal was somebody else's.
            Some(signal) => is_at_once || self.was_dying || (is_soon && self.handled(signal)),
            // A handler may exit with any status.
            None => self.handled(TERM) && job_has_worked && (is_at_once || (is_soon && !self.has_worked)),
        }
    }

    pub fn fails_job(&self, job_has_worked: bool) -> bool {
        // A young one may be a trainer that crashed before it got to work.
        let is_idle_helper = job_has_worked && !self.has_worked && self.age > IDLE_AFTER;
        self.code != 0 && !is_idle_helper && !self.was_signalled_by_script(job_has_worked)
    }
}

pub fn ending_signal(code: i32) -> Option<i32> {
    ENDING_SIGNALS.into_iter().find(|signal| code == 128 + signal)
}

/// For a detached process that failed while the script still ran, where the script could not see that.
/// Libraries' helpers end in all sorts of ways, so it counts only if it was the job's main work.
pub fn early_exit_fails_job(code: i32, its_cpu: Millis, jobs_cpu: Millis, job_has_worked: bool) -> bool {
    let was_main_work = !job_has_worked || its_cpu + its_cpu > jobs_cpu;
    code != 0 && ending_signal(code).is_none() && was_main_work
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cpu(millis: u64) -> Effort {
        Effort { cpu: Millis(millis), ..Effort::default() }
    }

    fn works(each_second: impl Fn(u64) -> Effort) -> bool {
        let mut activity = Activity::default();
        for second in 0..60 {
            activity.record(Millis::seconds(second), each_second(second));
        }
        activity.is_working()
    }

    #[test]
    fn a_monitor_is_not_work_and_a_slow_copy_is() {
        assert!(!works(|_| Effort { written: Bytes(5000), read: Bytes(100_000), ..cpu(50) }));
        assert!(!works(|second| cpu(if second % 5 == 0 { 300 } else { 0 })));
        assert!(works(|_| cpu(150)));
        assert!(works(|_| Effort { written: Bytes(100_000), ..cpu(0) }));
        assert!(works(|_| Effort { read: Bytes(300_000), ..cpu(0) }));
        assert!(works(|_| Effort { runnable: Millis(1000), ..cpu(10) }));
    }

    #[test]
    fn a_costly_monitor_is_not_work_until_its_loop_runs_something_else() {
        let mut activity = Activity::default();
        activity.record(Millis::ZERO, Effort { written: Bytes::mib(5), ..cpu(4000) });
        for (program, works) in [("sleep", true), ("nvidia-smi", false), ("grep", false), ("python", true)] {
            activity.note_program(program);
            assert_eq!(activity.is_working(), works, "{program}");
        }
    }

    #[test]
    fn work_is_remembered_for_ten_seconds() {
        assert!(works(|second| cpu(if second <= 50 { 1000 } else { 0 })));
        assert!(!works(|second| cpu(if second < 50 { 1000 } else { 0 })));
    }

    #[test]
    fn starting_up_and_polling_are_no_work_at_all() {
        assert!(!cpu(60).shows_any_work(Millis(60)));
        assert!(!cpu(600).shows_any_work(Millis::seconds(10)));
        assert!(!cpu(300).shows_any_work(Millis(400)));
        assert!(cpu(600).shows_any_work(Millis(700)));
        assert!(cpu(1500).shows_any_work(Millis::seconds(3600)));
    }

    #[test]
    fn a_crash_fails_the_job_and_an_end_that_the_script_asked_for_does_not() {
        let later = Exit { since_script_exit: Millis(2000), age: Millis(3000), ..Exit::default() };
        let worker = Exit { has_worked: true, ..later };
        let trapping = 1 << (TERM - 1);
        for (exit, fails) in [
            (worker, false),
            (Exit { code: 7, ..worker }, true),
            (Exit { code: 7, ..Exit::default() }, true),
            (Exit { code: 139, ..Exit::default() }, true),
            (Exit { code: 137, ..worker }, true),
            (Exit { code: 143, ..worker }, true),
            (Exit { code: 1, handled_signals: trapping, ..worker }, true),
            (Exit { code: 143, ..Exit::default() }, false),
            (Exit { code: 137, was_dying: true, ..worker }, false),
            (Exit { code: 143, handled_signals: trapping, ..worker }, false),
            (Exit { code: 1, handled_signals: trapping, ..later }, false),
            (Exit { code: 1, age: Millis::seconds(3600), ..later }, false),
            (Exit { code: 1, age: Millis::seconds(3600), ..worker }, true),
        ] {
            assert_eq!(exit.fails_job(true), fails, "{exit:?}");
        }
        assert!(Exit { code: 1, age: Millis::seconds(3600), ..later }.fails_job(false));
    }

    #[test]
    fn an_early_exit_counts_only_for_the_main_work() {
        assert!(early_exit_fails_job(1, Millis(3000), Millis(3100), true));
        assert!(early_exit_fails_job(1, Millis(0), Millis(10), false));
        assert!(!early_exit_fails_job(1, Millis(3000), Millis(900_000), true));
        assert!(!early_exit_fails_job(143, Millis(3000), Millis(3100), true));
    }
}
