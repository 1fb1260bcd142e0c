use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;

use comfy_table::{Cell, Color};
use gpuyard_agent::view::JobView;
use gpuyard_core::job::JobState;
use gpuyard_core::text::list;

use super::output;
use super::report::text;
use super::table::{self, cell, optional};

/// A larger group takes one line.
const MOST_UNFOLDED: usize = 8;

#[derive(clap::Args)]
pub struct Ps {
    /// Include jobs that have ended
    #[arg(short, long)]
    all: bool,
    /// Only the jobs of this group, one by one
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Print an array of jobs
    #[arg(long)]
    json: bool,
}

impl Ps {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let mut jobs = super::client()?.list(self.all, self.group.as_deref())?;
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
            let mut groups: BTreeMap<&str, Vec<&JobView>> = BTreeMap::new();
            for job in jobs.iter().filter(|_| self.group.is_none()) {
                job.group.iter().for_each(|group| groups.entry(group).or_default().push(job));
            }
            groups.retain(|_, members| members.len() > MOST_UNFOLDED);
            let rows = jobs.iter().filter_map(|job| {
                match job.group.as_deref().and_then(|name| groups.get_key_value(name)) {
                    Some((name, members)) => (members[0].id == job.id).then(|| {
                        above = None;
                        folded(name, members, has_phases)
                    }),
                    None => Some(row(job, above.replace(job), has_phases)),
                }
            });
            let mut header = vec!["ID", "NAME", "STATE", "GPU", "MEM", "TIME"];
            header.extend(has_phases.then_some("PHASE").into_iter().chain(["DETAIL"]));
            table::print(&header, rows)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn folded(name: &str, members: &[&JobView], has_phases: bool) -> Vec<Cell> {
    let mut counts: Vec<(String, usize)> = Vec::new();
    for state in members.iter().map(|job| if job.held { "held".to_owned() } else { job.state.to_string() }) {
        match counts.iter_mut().find(|(known, _)| *known == state) {
            Some((_, count)) => *count += 1,
            None => counts.push((state, 1)),
        }
    }
    let (ids, live) =
        (members.iter().map(|job| job.id.0), members.iter().filter(|job| !job.state.is_final()));
    let gpus: BTreeSet<_> = live.clone().flat_map(|job| &job.gpus).collect();
    let first_wait =
        live.filter_map(|job| job.reason.as_ref()).next().map(|reason| format!("; next: {reason}"));
    let counts = list(counts.iter().map(|(state, count)| format!("{count} {state}")), usize::MAX);
    let mut cells = vec![
        cell(format!("{}-{}", ids.clone().min().unwrap_or(0), ids.max().unwrap_or(0))),
        cell(table::shortened(name, 20)),
        cell("group"),
        optional((!gpus.is_empty()).then(|| list(gpus, 8).replace(", ", ","))),
    ];
    cells.extend((0..2 + usize::from(has_phases)).map(|_| cell(table::ABSENT)));
    cells.push(cell(counts + &first_wait.unwrap_or_default()));
    cells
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
