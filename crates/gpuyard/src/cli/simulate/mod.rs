//! `simulate`: trying policies on a recorded workload, with the scheduler that the daemon runs.

mod jobs;
mod number;
mod pack;
mod plot;
mod queue;
mod sheet;
mod source;
mod trace;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::output;

const HELP: &str = "\
Examples:
  gpuyard simulate pack --nodes nodes.csv --pods pods.csv
  gpuyard simulate queue --jobs jobs.csv --cluster 4x8

The source has such files in examples/workload.";

#[derive(clap::Subcommand)]
#[command(after_help = HELP)]
pub enum Simulate {
    /// Fill a cluster with pods that never leave, and see how much of it is allocated
    Pack(pack::Pack),
    /// Replay jobs that come and go, and see how long they wait
    Queue(queue::Queue),
}

#[derive(clap::Args)]
struct Report {
    /// Print the summary as an array, with an object for each policy
    #[arg(long)]
    json: bool,
    /// Draw the policies side by side. If only one is named, default and its baselines are run too
    #[arg(long, value_name = "FILE.svg", value_parser = svg_path)]
    plot: Option<PathBuf>,
}

fn svg_path(text: &str) -> Result<PathBuf, &'static str> {
    let path = PathBuf::from(text);
    let is_svg = path.extension().is_none_or(|extension| extension.eq_ignore_ascii_case("svg"));
    if is_svg { Ok(path) } else { Err("a plot is written as SVG, so end its name in .svg") }
}

impl Simulate {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Pack(pack) => pack.execute(),
            Self::Queue(queue) => queue.execute(),
        }?;
        Ok(ExitCode::SUCCESS)
    }
}

impl Report {
    /// The policies to run, each once, in the order given.
    fn policies<P: Copy + PartialEq>(&self, named: &[P], baselines: &[P]) -> Vec<P> {
        let added = if self.plot.is_some() && named.len() < 2 { baselines } else { &[] };
        let mut policies = Vec::new();
        for policy in named.iter().chain(added) {
            if !policies.contains(policy) {
                policies.push(*policy);
            }
        }
        policies
    }
}

/// Refuses, before any work, outputs that can't be written or that would replace an input or each other.
fn check_outputs(inputs: &[&Path], outputs: &[&Option<PathBuf>]) -> anyhow::Result<()> {
    let identity =
        |path: &Path| path.metadata().ok().filter(|file| file.is_file()).map(|file| (file.dev(), file.ino()));
    let outputs: Vec<&PathBuf> = outputs.iter().copied().flatten().collect();
    for (position, output) in outputs.iter().enumerate() {
        let (shown, absolute) = (output.display(), std::path::absolute(output).ok());
        ensure!(
            output.as_os_str() != "-",
            "standard output has the summary; name a file, or /dev/stdout for both"
        );
        ensure!(!output.is_dir(), "can't write {shown}: it is a folder; name a file");
        ensure!(
            absolute.as_deref().and_then(Path::parent).is_some_and(Path::is_dir),
            "can't write {shown}: its folder doesn't exist"
        );
        let is_input =
            identity(output).is_some() && inputs.iter().any(|input| identity(input) == identity(output));
        ensure!(!is_input, "{shown} is an input, and would be overwritten; name another file");
        let twice = outputs[..position].iter().any(|earlier| std::path::absolute(earlier).ok() == absolute);
        ensure!(
            !twice || output.starts_with("/dev"),
            "{shown} is named for two outputs; give each its own file"
        );
    }
    Ok(())
}

fn write(path: &Path, contents: impl AsRef<[u8]>) -> anyhow::Result<()> {
    std::fs::write(path, contents).with_context(|| format!("can't write {}", path.display()))
}

fn write_csv<const N: usize, Cell: AsRef<str>>(
    path: &Path,
    header: [&str; N],
    rows: impl Iterator<Item = [Cell; N]>,
) -> anyhow::Result<()> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(header)?;
    for row in rows {
        writer.write_record(row.iter().map(Cell::as_ref))?;
    }
    write(path, writer.into_inner()?)
}

/// Runs `work`, which calls its argument `steps` times, and returns the CPU seconds that it took. If it lasts, a
/// terminal shows a bar.
fn measured<T>(name: impl ToString, steps: usize, work: impl FnOnce(&mut dyn FnMut()) -> T) -> (T, f64) {
    const WORTH_A_BAR: Duration = Duration::from_millis(500);
    let cpu_time = || {
        let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
        time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
    };
    let bar = ProgressBar::with_draw_target(Some(steps as u64), ProgressDrawTarget::hidden())
        .with_message(name.to_string());
    if let Ok(style) = ProgressStyle::with_template("{msg} {wide_bar} {percent}%, {eta} left") {
        bar.set_style(style);
    }
    let (begun, cpu_before, mut done) = (Instant::now(), cpu_time(), 0u64);
    let mut to_show = output::is_capable_terminal(std::io::stderr());
    let result = work(&mut || {
        done += 1;
        if done.is_multiple_of(64) {
            if to_show && begun.elapsed() > WORTH_A_BAR {
                to_show = false;
                bar.set_draw_target(ProgressDrawTarget::stderr());
            }
            bar.set_position(done);
        }
    });
    bar.finish_and_clear();
    (result, cpu_time() - cpu_before)
}
