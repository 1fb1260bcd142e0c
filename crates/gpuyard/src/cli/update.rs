//! `update` and `rerun`, which take the same changes to a job's request.

use std::process::ExitCode;

use gpuyard_core::job::{Change, JobState, Update};

use super::job_options::{self, Resources};
use super::selection::Selection;
use super::{amend, output};

const UPDATE_HELP: &str = "\
Examples:
  gpuyard update 12 --time 12h
  gpuyard update --group lr --mem 16G

What you don't name stays as it is. A job that has started can change only its --time, --mem, --priority \
and --retries.";

const RERUN_HELP: &str = "\
Examples:
  gpuyard rerun --group lr
  gpuyard rerun 12 --mem 40G

Of a group, the jobs that it doesn't apply to are passed over.";

#[derive(clap::Args)]
#[command(mut_args = without_default)]
struct Changes {
    #[command(flatten)]
    resources: Resources,
    /// Higher goes first
    #[arg(long, value_name = "N", value_parser = job_options::priority, allow_negative_numbers = true)]
    priority: Option<i32>,
    /// Run it again, up to this many times, if it fails
    #[arg(long, value_name = "N", value_parser = job_options::count, allow_negative_numbers = true)]
    retries: Option<u32>,
}

/// Here an option that isn't given leaves the job as it is.
fn without_default(option: clap::Arg) -> clap::Arg {
    let help = option.get_help().map(ToString::to_string).unwrap_or_default();
    match help.split_once(" [default") {
        Some((meaning, _)) => option.help(meaning.to_owned()),
        None => option,
    }
}

impl Changes {
    /// `None` if there are none.
    fn resolve(self) -> Option<Update> {
        let update =
            Update { priority: self.priority, retries: self.retries, ..self.resources.into_update() };
        (update != Update::default()).then_some(update)
    }
}

#[derive(clap::Args)]
#[command(after_help = UPDATE_HELP)]
pub struct UpdateJobs {
    #[command(flatten)]
    jobs: Selection,
    #[command(flatten)]
    changes: Changes,
}

impl UpdateJobs {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let Some(update) = self.changes.resolve() else {
            anyhow::bail!(
                "say what to change, such as --time 12h; `gpuyard update --help` lists the options"
            );
        };
        let has_new_size = update.mem.is_some();
        let status = amend::execute(&self.jobs, Change::Update, Some(update))?;
        if let [id] = self.jobs.ids()[..]
            && has_new_size
            && super::client()?.show(id).is_ok_and(|job| job.state == JobState::Running)
        {
            output::notice(
                "its booking has changed; a limit that PyTorch or JAX took at the start stays until the job restarts",
            );
        }
        Ok(status)
    }
}

#[derive(clap::Args)]
#[command(after_help = RERUN_HELP)]
pub struct Rerun {
    #[command(flatten)]
    jobs: Selection,
    #[command(flatten)]
    changes: Changes,
}

impl Rerun {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        amend::execute(&self.jobs, Change::Rerun, self.changes.resolve())
    }
}
