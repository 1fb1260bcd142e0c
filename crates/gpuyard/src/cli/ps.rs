use std::process::ExitCode;

use comfy_table::{Cell, Color};
use gpuyard_agent::view::JobView;
use gpuyard_core::job::JobState;

use super::output;
use super::report::text;
use super::table::{self, cell, optional};

#[derive(clap::Args)]
pub struct Ps {
    /// Include jobs that have ended
    #[arg(short, long)]
    all: bool,
    /// Print an array of jobs
    #[arg(long)]
    json: bool,
}

impl Ps {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let mut jobs = super::client()?.list(self.all)?;
        if self.json {
            output::json(&jobs)?;
        } else if jobs.is_empty() {
            output::notice(if self.all {
                "no jobs yet"
            } else {
                "no job is running or queued; --all shows those that have ended"
            });
        } else {
            // The past, the present, then the queue in its order.
            jobs.sort_by_key(|job| {
                (job.state == JobState::Queued, !job.state.is_final(), job.position.unwrap_or(usize::MAX))
            });
            let mut above = None;
            let has_phases = jobs.iter().any(|job| job.training.is_some());
            let rows = jobs.iter().map(|job| row(job, above.replace(job), has_phases));
            let mut header = vec!["ID", "NAME", "STATE", "GPU", "MEM", "TIME"];
            header.extend(has_phases.then_some("PHASE").into_iter().chain(["DETAIL"]));
            table::print(&header, rows)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn row(job: &JobView, above: Option<&JobView>, has_phases: bool) -> Vec<Cell> {
    let booked = job.request.mem_bytes.map_or("whole".to_owned(), |mem| mem.to_string());
    let memory = job.gpu_memory_used_bytes.map_or(booked.clone(), |used| format!("{used}/{booked}"));
    let waits_alike = job.state == JobState::Queued && above.is_some_and(|above| above.reason == job.reason);
    let detail = match (&job.reason, job.warnings.last()) {
        (Some(_), _) if waits_alike => cell("as above"),
        (Some(reason), _) => cell(reason),
        (None, _) if let Some((alarm, true)) = job.training.as_ref().map(text::live) => {
            cell(alarm).fg(Color::DarkYellow)
        }
        (None, Some(warning)) => cell(warning).fg(Color::DarkYellow),
        (None, None) if job.held_idle => {
            cell(format!("its GPU has been {}", super::figures::idleness(job.totals.idle_ms)))
                .fg(Color::DarkYellow)
        }
        (None, None) => {
            let progress = job.training.as_ref().map(|training| text::live(training).0 + ": ");
            cell(progress.unwrap_or_default() + &table::shortened(&table::command(job), 100))
        }
    };
    let mut cells = vec![
        cell(job.id),
        cell(table::shortened(&job.name, 20)),
        table::state(job.state),
        optional(table::gpus(job)),
        optional((job.request.gpus != Some(0)).then_some(memory)),
        optional(table::elapsed(job)),
    ];
    cells.extend(
        has_phases
            .then(|| optional(job.training.as_ref().map(|training| training.phase)))
            .into_iter()
            .chain([detail]),
    );
    cells
}
