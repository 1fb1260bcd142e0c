//! Profiling a process that already runs: from its hook if it has one, else with py-spy, else from /proc alone.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use gpuyard_core::phases::Report;
use gpuyard_core::phases::ring::Ring;
use gpuyard_core::phases::samples::{self, Sampled};
use gpuyard_core::process::ProcessId;
use gpuyard_core::text::count;
use gpuyard_probe::process::ProcessIdExt;
use gpuyard_probe::rings::Detail;
use gpuyard_probe::trainers::{self, Watched};
use rustix::process::{Pid, Signal};

use crate::cli::output;

/// Primes, so that they don't keep step with a loop.
const STACKS_A_SECOND: u32 = 17;
const STATE_EVERY: Duration = Duration::from_millis(41);
/// Loader workers come and go with each epoch.
const SIGNS_EVERY: Duration = Duration::from_secs(2);
const LARGEST_STACKS: usize = 64 << 20;

struct Spy {
    child: Child,
    output: PathBuf,
}

impl Spy {
    /// It never stops the process, so a sample can be torn, and is then dropped.
    fn start(pid: u32, duration: Duration, folder: &Path) -> std::io::Result<Self> {
        let output = folder.join(pid.to_string());
        let mut spy = Command::new("py-spy");
        spy.args([
            "record",
            "--format=raw",
            "--nonblocking",
            "--idle",
            "--threads",
            "--full-filenames",
            "--nolineno",
        ]);
        spy.arg(format!("--rate={STACKS_A_SECOND}")).arg(format!("--duration={}", duration.as_secs() + 5));
        spy.arg(format!("--pid={pid}")).arg("--output").arg(&output);
        let errors = std::fs::File::create(output.with_extension("errors"))?;
        Ok(Self { child: spy.stdin(Stdio::null()).stdout(Stdio::null()).stderr(errors).spawn()?, output })
    }

    fn finish(mut self) -> Result<String, String> {
        _ = rustix::process::kill_process(Pid::from_child(&self.child), Signal::INT);
        _ = self.child.wait();
        let read = |path: &Path| {
            let bytes = gpuyard_probe::read_up_to(path, LARGEST_STACKS).unwrap_or_default();
            String::from_utf8_lossy(&bytes).into_owned()
        };
        Some(read(&self.output)).filter(|stacks| !stacks.is_empty()).ok_or_else(|| {
            let said = read(&self.output.with_extension("errors"));
            let cause = gpuyard_core::text::printable(said.lines().next().unwrap_or("it gave no samples"));
            format!("py-spy couldn't read its stacks, which takes Python and the right to trace it: {cause}")
        })
    }
}

pub fn profile(pid: u32, duration: Duration) -> anyhow::Result<(Report, Vec<Ring>)> {
    ProcessId::of(pid)
        .filter(ProcessId::is_alive)
        .with_context(|| format!("there is no process {pid}; `gpuyard top` shows the pids on GPUs"))?;
    ensure!((1..=3600).contains(&duration.as_secs()), "--duration must be from 1s to 1h");
    let rings = trainers::hooked(pid, Detail::Timeline);
    if !rings.is_empty() {
        return Ok((Report::of(&rings), rings));
    }
    let (folder, stop) =
        (tempfile::tempdir().context("can't make a temporary folder")?, Arc::new(AtomicBool::new(false)));
    for signal in [signal_hook::consts::SIGINT, signal_hook::consts::SIGTERM] {
        signal_hook::flag::register(signal, stop.clone())?;
    }
    let mut processes: Vec<_> = trainers::find(pid)
        .into_iter()
        .map(|pid| Sampled { pid, rank: trainers::rank(pid), ..Sampled::default() })
        .collect();
    let what = if processes.len() == 1 {
        format!("process {}", processes[0].pid)
    } else {
        count(processes.len(), "rank")
    };
    output::notice(&format!("sampling {what} for {}s; Ctrl-C ends it sooner", duration.as_secs()));
    let spies: Vec<_> =
        processes.iter().map(|process| Spy::start(process.pid, duration, folder.path())).collect();
    let seconds = watch_states(&mut processes, duration, &stop);

    let mut notes = Vec::new();
    for (process, spy) in processes.iter_mut().zip(spies) {
        let missing = |error| {
            format!("py-spy couldn't be started ({error}); `pip install py-spy` gives better figures")
        };
        process.stacks = spy.map_err(missing).and_then(Spy::finish).map_err(|note| notes.push(note)).ok();
    }
    notes.dedup();
    Ok((samples::report(&processes, seconds, notes), Vec::new()))
}

/// Gives the seconds that it took.
fn watch_states(processes: &mut [Sampled], duration: Duration, stop: &AtomicBool) -> f64 {
    let threads: Vec<_> = processes.iter().map(|process| Watched::new(process.pid)).collect();
    let (started, mut signs_due, mut any_lives) = (Instant::now(), Duration::ZERO, true);
    while any_lives && started.elapsed() < duration && !stop.load(Ordering::Relaxed) {
        let wants_signs = started.elapsed() >= signs_due;
        signs_due += if wants_signs { SIGNS_EVERY } else { Duration::ZERO };
        any_lives = false;
        for (process, thread) in processes.iter_mut().zip(&threads) {
            let Some(state) = thread.state() else { continue };
            if wants_signs {
                process.signs = trainers::signs(process.pid);
            }
            process.states[samples::from_thread(state, process.signs)] += 1.0;
            any_lives = true;
        }
        std::thread::sleep(STATE_EVERY);
    }
    started.elapsed().as_secs_f64()
}
