use std::process::ExitCode;
use std::time::Instant;

use gpuyard_agent::client::{Awaited, Client};
use gpuyard_api::view::JobView;
use gpuyard_core::job::{JobId, JobState};
use gpuyard_core::rejection::{ErrorCode, Rejection};
use gpuyard_core::text::list;
use gpuyard_core::units::Millis;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::filter::is_own;
use super::selection::Selection;
use super::{figures, output, sharing};

const HELP: &str = "\
Examples:
  gpuyard wait 12 13
  gpuyard wait --all --timeout 2h
  id=$(gpuyard wait --any 12 13)
  gpuyard wait --group lr || gpuyard rerun --group lr";

/// As from `timeout`.
const TIMED_OUT: u8 = 124;

#[derive(clap::Args)]
#[command(after_help = HELP, mut_group("Selection", |group| group.required(false)))]
#[command(group = clap::ArgGroup::new("awaited").args(["ids", "group", "all", "any"]).multiple(true).required(true))]
pub struct Wait {
    #[command(flatten)]
    jobs: Selection,
    /// All your jobs that have not ended, and any that has lately failed without a `wait`
    #[arg(long, group = "Selection")]
    all: bool,
    /// Only until the first has ended, and print its id; without ids or a group, the first of your jobs
    #[arg(long)]
    any: bool,
    /// Give up after this long, and exit 124; the jobs go on
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    timeout: Option<Millis>,
    /// Print an array of the jobs that have ended
    #[arg(long)]
    json: bool,
}

impl Wait {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let deadline = self.timeout.and_then(|timeout| Instant::now().checked_add(timeout.as_duration()));
        let waited = super::servers::follow_link()?;
        let mut client = super::client()?;
        let status = if self.any {
            self.first(&mut client, deadline)?
        } else {
            self.every(&mut client, deadline, waited)?
        };
        Ok(status.unwrap_or_else(|| {
            let message =
                format!("the wait has timed out after {}; the jobs go on", self.timeout.unwrap_or_default());
            output::notice(&message);
            if self.json {
                output::json_error(ErrorCode::TimedOut, &message);
            }
            ExitCode::from(TIMED_OUT)
        }))
    }

    /// Those that were named, or else those of the group or the caller that have yet to end.
    fn present_jobs(&self, client: &mut Client) -> anyhow::Result<Vec<JobId>> {
        Ok(match (&self.jobs.group, self.jobs.ids()) {
            (Some(group), _) => client.members(group, false)?,
            (None, named) if !named.is_empty() => named,
            (None, _) => client.list(false, None)?.into_iter().filter(is_own).map(|job| job.id).collect(),
        })
    }

    /// `None` if the time runs out.
    fn first(&self, client: &mut Client, deadline: Option<Instant>) -> anyhow::Result<Option<ExitCode>> {
        let ids = self.present_jobs(client)?;
        if ids.is_empty() {
            let message = "there is no job to wait for: none is running or queued";
            return Err(gpuyard_agent::Error::Refused(Rejection::new(ErrorCode::NotFound, message)).into());
        }
        let Some(mut ended) = client.wait_for_any(ids, deadline)? else { return Ok(None) };
        if self.json {
            output::json(&client.show_all(&ended)?)?;
        } else {
            ended.truncate(1);
            output::line(list(&ended, 1))?;
        }
        let results = client.wait(Awaited::Jobs(ended), deadline, |_, _| ())?;
        Ok(results.map(|(failures, more)| tell_of_failures(&failures, more)))
    }

    /// `None` if the time runs out.
    fn every(
        &self,
        client: &mut Client,
        deadline: Option<Instant>,
        waited: Millis,
    ) -> anyhow::Result<Option<ExitCode>> {
        let awaited = match &self.jobs.group {
            _ if self.all => Awaited::All { waited },
            Some(name) => Awaited::Group(name.clone()),
            None => Awaited::Jobs(self.jobs.ids()),
        };
        let mut shown = if self.json { self.present_jobs(client)? } else { Vec::new() };
        let mut progress = Progress::new();
        let ended = client.wait(awaited, deadline, |left, total| progress.show(left, total));
        progress.bar.finish_and_clear();
        let Some((failures, more)) = ended? else { return Ok(None) };
        let status = tell_of_failures(&failures, more);
        if failures.is_empty()
            && let Some(advice) = self.sharing_advice(client)
        {
            output::notice(&advice);
        }
        if let Some(group) =
            self.jobs.group.as_ref().filter(|_| failures.iter().any(|job| job.state != JobState::Cancelled))
        {
            output::notice(&format!("`gpuyard rerun --group {group}` queues the failed ones again"));
        }
        match &self.jobs.group {
            _ if !self.json => {}
            Some(group) => output::json(&client.list(true, Some(group))?)?,
            None => {
                shown.extend(
                    failures.iter().map(|job| job.id).filter(|id| !shown.contains(id)).collect::<Vec<_>>(),
                );
                output::json(&client.show_all(&shown)?)?;
            }
        }
        Ok(Some(status))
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

/// Gives the status to exit with.
fn tell_of_failures(failures: &[JobView], more: bool) -> ExitCode {
    for job in failures {
        let reason = job.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        output::notice(&format!("job {} ({}) {}{reason}", job.id, job.name, job.state));
    }
    if more && !failures.is_empty() {
        output::notice("more did not succeed; `gpuyard ps --all` lists them");
    }
    if failures.is_empty() && !more { ExitCode::SUCCESS } else { ExitCode::FAILURE }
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
