//! A short story, told by running the real commands against a private daemon whose GPUs are simulated.

mod allocator;

use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use gpuyard_api::view::JobView;
use gpuyard_core::job::JobState;
use gpuyard_core::units::Bytes;
use gpuyard_core::visibility::{CUDA_MASK, HIP_MASK, ROCR_MASK};
use gpuyard_probe::simulated;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tempfile::TempDir;

use super::output;

const SMALL_JOBS: usize = 5;
const PATIENCE: Duration = Duration::from_secs(30);
/// On a terminal, so that each scene can be read.
const PAUSE: Duration = Duration::from_secs(2);

const HELP: &str = "\
Examples:
  gpuyard demo

It needs no GPU, touches none, and leaves nothing behind.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Demo {
    /// Be one of the demo's jobs
    #[arg(long, hide = true)]
    allocate: Option<Bytes>,
}

impl Demo {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        if let Some(size) = self.allocate {
            return allocator::run(size);
        }
        Stage::set()?.perform().map(|()| ExitCode::SUCCESS)
    }
}

struct Stage {
    folder: TempDir,
    program: PathBuf,
    interrupted: Arc<AtomicBool>,
}

impl Stage {
    fn set() -> anyhow::Result<Self> {
        let interrupted = Arc::<AtomicBool>::default();
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            signal_hook::flag::register(signal, interrupted.clone()).context("can't catch signals")?;
        }
        let folder = tempfile::Builder::new()
            .prefix("gpuyard-demo-")
            .tempdir()
            .context("can't make a temporary folder; set TMPDIR")?;
        let program = std::env::current_exe().context("can't find this program")?;
        let claims = serde_json::to_string(&folder.path().join("claims"))?;
        let config = format!(
            "[gpus]\nclaims_dir = {claims}\n[queue]\nhold_under_pressure = false\n[jobs]\ncgroups = false\nhook = false\nguard = \"always\"\n"
        );
        std::fs::create_dir(folder.path().join("gpus"))
            .and_then(|()| std::fs::write(folder.path().join("config.toml"), config))
            .and_then(|()| std::fs::write(folder.path().join("train.sh"), include_str!("job.sh")))
            .and_then(|()| std::os::unix::fs::symlink(&program, folder.path().join("pretend")))
            // A job is guarded only if it could find a driver. Nothing loads this one.
            .and_then(|()| std::os::unix::fs::symlink(&program, folder.path().join("libcuda.so.1")))
            .with_context(|| format!("can't write to {}", folder.path().display()))?;
        Ok(Self { folder, program, interrupted })
    }

    fn perform(&self) -> anyhow::Result<()> {
        self.say("This machine now seems to have four GPUs of 80G. They are SIMULATED; the queue and the jobs are real.")?;
        self.say("1. Packing: five small jobs, which can save when signalled, share the four.")?;
        for number in 1..=SMALL_JOBS {
            self.show(&format!(
                "submit --name small{number} --mem 20G --move restart --signal USR1 -- sh train.sh 18 900"
            ))?;
        }
        self.until(|jobs| jobs.iter().all(|job| job.gpu_memory_used_bytes.is_some_and(|used| used.0 > 0)))?;
        self.show("gpus")?;

        self.say("2. A wait, with its reason: a job wants two whole GPUs. There is memory enough, but none is empty.")?;
        self.show("submit --name big --gpus 2 -- sh train.sh 70 900")?;
        self.show("ps")?;

        self.say(
            "3. A move that makes room: once the wait has cost more than moving would, small jobs are moved.",
        )?;
        self.show("rebalance --dry-run")?;
        let jobs = self.until(|jobs| {
            jobs.iter().all(|job| {
                job.state == JobState::Running && job.gpu_memory_used_bytes.is_some_and(|used| used.0 > 0)
            })
        })?;
        self.say("The big job runs, and the others have lost no work:")?;
        self.show("gpus")?;
        for job in jobs.iter().filter(|job| !job.moves.is_empty()) {
            self.show(&format!("logs {}", job.id))?;
        }
        self.show_guard()?;
        self.say("That is all, and the demo's daemon is being removed. On real GPUs, try: gpuyard run --mem 20G -- python train.py")
    }

    fn show_guard(&self) -> anyhow::Result<()> {
        self.say(
            "4. A booking that holds: a job books 4G beside the small ones, and then asks for 50G of theirs.",
        )?;
        self.show_failure("run --name greedy --mem 4G -- ./pretend demo --allocate 50G")?;

        self.say("5. No guessing: with --mem auto, a command has a whole GPU the first time, and then what it needed.")?;
        self.show(&format!("cancel {}", SMALL_JOBS + 1))?;
        for _ in 0..2 {
            self.show("run --name sized --mem auto -- ./pretend demo --allocate 10G")?;
        }
        Ok(())
    }

    fn say(&self, text: &str) -> anyhow::Result<()> {
        if output::is_capable_terminal(std::io::stdout()) {
            self.rest(PAUSE)?;
        }
        let text = output::width(std::io::stdout())
            .map_or_else(|| text.to_owned(), |width| output::wrapped(text, width.into()));
        output::line(if output::wants_colour() {
            format!("\n\x1b[1m{text}\x1b[0m")
        } else {
            format!("\n{text}")
        })
    }

    fn rest(&self, time: Duration) -> anyhow::Result<()> {
        std::thread::sleep(time);
        ensure!(!self.interrupted.load(Ordering::Relaxed), "the demo was interrupted");
        Ok(())
    }

    fn command(&self, words: &str) -> Command {
        let (mut command, folder) = (Command::new(&self.program), self.folder.path());
        let theirs = std::env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty());
        let folders = [folder.to_owned()].into_iter().chain(theirs.iter().flat_map(std::env::split_paths));
        let library_path = std::env::join_paths(folders).unwrap_or_default();
        command.args(words.split(' ')).current_dir(folder).stdin(Stdio::null());
        command
            .env("GPUYARD_HOME", folder)
            .env(simulated::VARIABLE, folder.join("gpus"))
            .env("LD_LIBRARY_PATH", library_path)
            .env("GPUYARD_DEMO_PID", std::process::id().to_string());
        for mask in &[CUDA_MASK, ROCR_MASK, HIP_MASK] {
            command.env_remove(mask);
        }
        command
    }

    fn show(&self, words: &str) -> anyhow::Result<()> {
        ensure!(self.run(words)?, "the demo can't go on, since that command failed");
        Ok(())
    }

    fn show_failure(&self, words: &str) -> anyhow::Result<()> {
        ensure!(!self.run(words)?, "the demo can't go on, since that job should have been refused");
        Ok(())
    }

    /// Returns whether it succeeded.
    fn run(&self, words: &str) -> anyhow::Result<bool> {
        self.rest(Duration::ZERO)?;
        output::line(format!("$ gpuyard {words}"))?;
        let status = self.command(words).status().context("can't run gpuyard")?;
        self.rest(Duration::ZERO)?;
        Ok(status.success())
    }

    fn jobs(&self) -> anyhow::Result<Vec<JobView>> {
        Ok(serde_json::from_slice(&self.command("ps --json").output()?.stdout)?)
    }

    fn until(&self, holds: impl Fn(&[JobView]) -> bool) -> anyhow::Result<Vec<JobView>> {
        let started = Instant::now();
        while started.elapsed() < PATIENCE {
            let jobs = self.jobs();
            self.rest(Duration::from_millis(100))?;
            if let Some(jobs) = Some(jobs.context("can't list the demo's jobs")?).filter(|jobs| holds(jobs)) {
                return Ok(jobs);
            }
        }
        self.show("ps --all")?;
        bail!("the demo's jobs did not get that far within {}s", PATIENCE.as_secs())
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        let cancel = self
            .jobs()
            .unwrap_or_default()
            .iter()
            .fold("cancel".to_owned(), |words, job| format!("{words} {}", job.id));
        for words in [cancel.as_str(), "daemon stop"] {
            _ = self.command(words).output();
        }
    }
}
