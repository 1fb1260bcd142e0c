use std::ffi::OsString;
use std::io::{IsTerminal, stderr};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use gpuyard_agent::client::Batch;
use gpuyard_agent::foreground::{self, Progress};
use gpuyard_agent::helpers::hook;
use gpuyard_api::invocation::Command;
use gpuyard_core::job::Options;
use gpuyard_core::phases::Report;
use gpuyard_core::request::Request;
use gpuyard_core::text::list;
use gpuyard_core::units::Millis;

use super::job_options::JobOptions;
use super::servers::submission::{Destination, Parcel};
use super::{moment, output};

/// A file or a pipe gets a new line about the wait at most this often.
const LINE_INTERVAL: Duration = Duration::from_secs(60);

const HELP: &str = "\
Examples:
  gpuyard run --mem 20G -- python train.py
  gpuyard run --gpus 2 --time 8h -- torchrun --nproc-per-node 2 train.py

Exits with the job's status, or 125 if gpuyard fails, 126 if the command can't run, and 127 if it isn't found.";

#[derive(clap::Args)]
#[command(after_help = HELP, override_usage = "gpuyard run [OPTIONS] -- <COMMAND>...")]
pub struct Run {
    #[command(flatten)]
    job: JobOptions,
    /// The program and its arguments, which no shell reads again
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Run {
    pub fn execute(self, destination: Option<&Destination>) -> anyhow::Result<ExitCode> {
        if destination.is_none() {
            self.job.adopt_variables()?;
        }
        start(self.job.resolve(self.command, destination.is_some())?, destination)
    }
}

pub fn start(batch: Batch, destination: Option<&Destination>) -> anyhow::Result<ExitCode> {
    match destination {
        Some(destination) => destination.attend(&Parcel::new(batch, None)?),
        None => attend(batch.request, batch.options, batch.command),
    }
}

pub fn attend(request: Request, options: Options, command: Command) -> anyhow::Result<ExitCode> {
    let asks_for_several = request.gpus > Some(1);
    let mut narrator = Narrator::default();
    let mut client = super::client()?;
    let ending =
        foreground::run(&mut client, request, options, command, &mut |progress| narrator.tell(progress))?;
    if let Some(reason) = &ending.reason {
        output::notice(reason);
    }
    if asks_for_several
        && let Some(advice) = client.show(ending.job).ok().and_then(|job| super::figures::unused_gpus(&job))
    {
        output::notice(&advice);
    }
    let report = Report::of(&hook::stored(&client.home.of_this_user(), ending.job));
    if report.steps > Some(0) {
        for line in super::report::text::brief(&report).iter() {
            output::notice(line);
        }
    }
    ending.pass_on_interrupt();
    Ok(ExitCode::from(ending.exit_code as u8))
}

#[derive(Default)]
struct Narrator {
    /// When the wait began, and when a line about it was last printed.
    wait: Option<(Instant, Instant)>,
    /// Where the last attempt was said to start.
    place: Option<String>,
}

impl Narrator {
    fn tell(&mut self, progress: Progress) {
        match progress {
            Progress::Waiting { job, position, reason, estimated_start } => {
                let place =
                    position.map(|position| format!(" (number {position} in the queue)")).unwrap_or_default();
                let start = match estimated_start {
                    Some(start) => format!("it will probably start {}", moment::from_now(start)),
                    None => "its start can't be estimated".to_owned(),
                };
                let text = format!("job {job} is waiting{place}: {reason}; {start}");
                // The first reason is printed whole; later ones share a line that the terminal may cut.
                match &mut self.wait {
                    Some(_) if output::is_capable_terminal(stderr()) => output::status(&text),
                    Some((_, printed)) if printed.elapsed() < LINE_INTERVAL => {}
                    wait => {
                        output::notice(&text);
                        wait.get_or_insert((Instant::now(), Instant::now())).1 = Instant::now();
                    }
                }
            }
            Progress::Starting { job, devices } => {
                let waited =
                    self.wait.take().map(|(since, _)| format!(" after {}", Millis::from(since.elapsed())));
                let place = (!devices.is_empty()).then(|| format!(" on GPU {}", list(devices, 16)));
                // A script's standard error stays the job's own, unless there was a wait to explain.
                let is_news = std::mem::replace(&mut self.place, place.clone()) != place;
                if waited.is_some() || (is_news && stderr().is_terminal()) {
                    output::notice(&format!(
                        "job {job} starts{}{}",
                        place.unwrap_or_default(),
                        waited.unwrap_or_default()
                    ));
                }
            }
            Progress::Left => output::clear_status(),
        }
    }
}
