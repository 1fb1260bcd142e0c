use std::process::ExitCode;
use std::time::Instant;

use gpuyard_agent::client::{Awaited, Client};
use gpuyard_core::job::JobState;
use gpuyard_core::units::Millis;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::selection::Selection;
use super::{figures, output, sharing};

const HELP: &str = "\
Examples:
  gpuyard wait 12 13
  gpuyard wait --all
  gpuyard wait --group lr || gpuyard rerun --group lr";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Wait {
    #[command(flatten)]
    jobs: Selection,
    /// All your jobs that have not ended, and any that has lately failed without a `wait`
    #[arg(long, group = "Selection")]
    all: bool,
}

impl Wait {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let mut client = super::client()?;
        let awaited = match &self.jobs.group {
            _ if self.all => Awaited::All,
            Some(name) => Awaited::Group(name.clone()),
            None => Awaited::Jobs(self.jobs.ids()),
        };
        let mut progress = Progress::new();
        let ended = client.wait(awaited, |left, total| progress.show(left, total));
        progress.bar.finish_and_clear();
        let (failures, more) = ended?;
        for job in &failures {
            let reason = job.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            output::notice(&format!("job {} ({}) {}{reason}", job.id, job.name, job.state));
        }
        if more && !failures.is_empty() {
            output::notice("more did not succeed; `gpuyard ps --all` lists them");
        }
        if failures.is_empty()
            && let Some(advice) = self.sharing_advice(&mut client)
        {
            output::notice(&advice);
        }
        if let Some(group) =
            self.jobs.group.filter(|_| failures.iter().any(|job| job.state != JobState::Cancelled))
        {
            output::notice(&format!("`gpuyard rerun --group {group}` queues the failed ones again"));
        }
        Ok(if failures.is_empty() && !more { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    /// For a group, or for the group of the first of several jobs. No failure to give it is worth reporting.
    fn sharing_advice(&self, client: &mut Client) -> Option<String> {
        let group = match (&self.jobs.group, &self.jobs.ids()[..]) {
            (Some(group), _) => group.clone(),
            (None, [first, _, ..]) => client.show(*first).ok()?.group?,
            (None, _) => return None,
        };
        if !sharing::JOBS.contains(&client.members(&group, true).ok()?.len()) {
            return None;
        }
        sharing::advice(&client.list(true, Some(&group)).ok()?, || client.gpus().ok())
    }
}

/// For several jobs, on a terminal.
struct Progress {
    bar: ProgressBar,
    /// When the wait began, and how many were left then.
    first: Option<(Instant, usize)>,
}

impl Progress {
    fn new() -> Self {
        let bar = ProgressBar::hidden();
        if let Ok(style) = ProgressStyle::with_template("{wide_bar} {pos} of {len} ended{msg}") {
            bar.set_style(style);
        }
        Self { bar, first: None }
    }

    fn show(&mut self, left: usize, total: usize) {
        if total > 1 && self.bar.is_hidden() && output::is_capable_terminal(std::io::stderr()) {
            self.bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        self.bar.set_length(total as u64);
        let (since, at_first) = *self.first.get_or_insert((Instant::now(), left));
        if at_first > left {
            let rest = since.elapsed().mul_f64(left as f64 / (at_first - left) as f64);
            self.bar.set_message(format!(", about {} left", figures::whole_seconds(Millis::from(rest))));
        }
        self.bar.set_position(total.saturating_sub(left) as u64);
        self.bar.tick();
    }
}
