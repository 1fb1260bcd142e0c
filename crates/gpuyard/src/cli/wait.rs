use std::process::ExitCode;
use std::time::Instant;

use gpuyard_core::job::JobState;
use gpuyard_core::units::Millis;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::selection::Selection;
use super::{figures, output};

const HELP: &str = "\
Examples:
  gpuyard wait 12 13
  gpuyard wait --group lr || gpuyard rerun --group lr";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Wait {
    #[command(flatten)]
    jobs: Selection,
}

impl Wait {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let mut client = super::client()?;
        let ids = self.jobs.resolve(&mut client, true)?;
        let mut progress = Progress::new(ids.len());
        let ended = client.wait(ids, |left| progress.show(left));
        progress.bar.finish_and_clear();
        let (failures, more) = ended?;
        for job in &failures {
            let reason = job.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            output::notice(&format!("job {} ({}) {}{reason}", job.id, job.name, job.state));
        }
        if more {
            output::notice("more did not succeed; `gpuyard ps --all` lists them");
        }
        if let Some(group) =
            self.jobs.group.filter(|_| failures.iter().any(|job| job.state != JobState::Cancelled))
        {
            output::notice(&format!("`gpuyard rerun --group {group}` queues the failed ones again"));
        }
        Ok(if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

/// For several jobs, on a terminal.
struct Progress {
    bar: ProgressBar,
    total: usize,
    /// When the wait began, and how many were left then.
    first: Option<(Instant, usize)>,
}

impl Progress {
    fn new(total: usize) -> Self {
        let is_shown = total > 1 && output::is_capable_terminal(std::io::stderr());
        let bar = ProgressBar::with_draw_target(
            Some(total as u64),
            if is_shown { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() },
        );
        ProgressStyle::with_template("{wide_bar} {pos} of {len} ended{msg}")
            .into_iter()
            .for_each(|style| bar.set_style(style));
        Self { bar, total, first: None }
    }

    fn show(&mut self, left: usize) {
        let (since, at_first) = *self.first.get_or_insert((Instant::now(), left));
        if at_first > left {
            let rest = since.elapsed().mul_f64(left as f64 / (at_first - left) as f64);
            self.bar.set_message(format!(", about {} left", figures::whole_seconds(Millis::from(rest))));
        }
        self.bar.set_position(self.total.saturating_sub(left) as u64);
        self.bar.tick();
    }
}
