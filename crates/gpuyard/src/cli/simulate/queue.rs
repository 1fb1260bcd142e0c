use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::PathBuf;
use std::str::FromStr;

use gpuyard_core::placement::Policy;
use gpuyard_core::scheduler::{QueuePolicy, Settings};
use gpuyard_core::simulation::Node;
use gpuyard_core::simulation::queue::{self, Job, Run};
use gpuyard_core::units::Millis;
use serde::Serialize;

use super::jobs::Columns;
use super::number::Decimal;
use super::plot::{self, Panel};
use super::source::Source;
use super::trace::{MOST_GPUS, MOST_GPUS_A_NODE, MOST_NODES};
use super::{Report, write_csv};
use crate::cli::output;
use crate::cli::table::{self, cell};

const HELP: &str = "\
Examples:
  gpuyard simulate queue --jobs jobs.csv --cluster 4x8 --policy default,fifo
  sacct -aXP -S 2026-04-01 -o JobID,Submit,Start,End,Elapsed,Timelimit,State,AllocTRES > sacct.txt
  gpuyard simulate queue --jobs sacct.txt --cluster 4x8
  gpuyard simulate queue --jobs log.csv --cluster 4x8 --columns submit=queued,duration=runtime,gpus=cards";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Queue {
    /// CSV with job_id, num_gpu, submit_time and duration; the output of `sacct -P`; or a Helios, Acme or
    /// Alibaba trace
    #[arg(long, value_name = "FILE")]
    jobs: PathBuf,
    /// Which column is which, in any other file. The fields are submit, gpus, duration (or start and end), id
    /// and limit
    #[arg(long, value_name = "FIELD=NAME,...")]
    columns: Option<Columns>,
    /// Nodes, and GPUs in each, such as 120x8
    #[arg(long, value_name = "NxG")]
    cluster: Cluster,
    /// One or both of default and fifo
    #[arg(long, value_delimiter = ',', default_value = "default")]
    policy: Vec<QueuePolicy>,
    /// How GPUs are chosen, as for `simulate pack` [default: default, or best-fit under fifo]
    #[arg(long, value_name = "POLICY")]
    placement: Option<Policy>,
    /// The time that a job loses when it is moved, in the file's unit, or in seconds if it has dates
    #[arg(long, value_name = "TIME", default_value = "0", allow_negative_numbers = true)]
    move_cost: Decimal,
    /// Never move a running job, as if none had opted in
    #[arg(long, conflicts_with = "move_cost")]
    no_moves: bool,
    /// Write when the first policy ran each job: job_id,start,end
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// For the benchmarks: estimate the start of one job in so many, and give the median error
    #[arg(long, hide = true)]
    estimate_every: Option<NonZero<usize>>,
    #[command(flatten)]
    report: Report,
}

#[derive(Clone, Copy)]
struct Cluster {
    nodes: usize,
    gpus: u32,
}

impl FromStr for Cluster {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = |text: &str| text.trim().parse::<u64>().ok().filter(|number| *number > 0);
        match text.split_once(['x', 'X', '×']).and_then(|(nodes, gpus)| number(nodes).zip(number(gpus))) {
            Some((nodes, gpus))
                if nodes <= MOST_NODES && gpus <= MOST_GPUS_A_NODE && nodes * gpus <= MOST_GPUS =>
            {
                Ok(Self { nodes: nodes as usize, gpus: gpus as u32 })
            }
            Some(_) => Err(format!(
                "the limits are {MOST_NODES} nodes, {MOST_GPUS_A_NODE} GPUs in each, and {MOST_GPUS} in all"
            )),
            None => Err("write the nodes and the GPUs in each, such as 120x8".to_owned()),
        }
    }
}

/// Times are in the file's unit.
#[derive(Serialize)]
struct Summary {
    policy: QueuePolicy,
    placement: Policy,
    #[serde(flatten)]
    all: Waits,
    by_size: Vec<Size>,
    last_end: f64,
    moves: u64,
    cpu_seconds: f64,
    /// As a fraction of the wait, among the jobs that waited.
    #[serde(skip_serializing_if = "Option::is_none")]
    median_estimate_error: Option<f64>,
}

#[derive(Serialize)]
struct Size {
    gpus: u32,
    #[serde(flatten)]
    waits: Waits,
}

#[derive(Serialize)]
struct Waits {
    jobs: usize,
    mean_wait: f64,
    median_wait: f64,
    p95_wait: f64,
    longest_wait: f64,
    #[serde(skip)]
    sorted: Vec<f64>,
}

impl Waits {
    fn new(mut sorted: Vec<f64>) -> Self {
        sorted.sort_by(f64::total_cmp);
        let jobs = sorted.len();
        let at = |percent: usize| {
            sorted.get((jobs * percent).div_ceil(100).saturating_sub(1)).copied().unwrap_or_default()
        };
        let mean_wait = sorted.iter().sum::<f64>() / jobs.max(1) as f64;
        Self { jobs, mean_wait, median_wait: at(50), p95_wait: at(95), longest_wait: at(100), sorted }
    }
}

impl Queue {
    pub fn execute(self) -> anyhow::Result<()> {
        super::check_outputs(&[&self.jobs], &[&self.out, &self.report.plot])?;
        let columns = self.columns.unwrap_or_default();
        let (jobs, notices) = super::jobs::read(Source::read(&self.jobs)?, &columns, self.cluster.gpus)?;
        for notice in &notices {
            output::notice(notice);
        }
        let nodes = vec![Node { gpus: self.cluster.gpus, ..Node::default() }; self.cluster.nodes];
        let mut summaries = Vec::new();
        for policy in self.report.policies(&self.policy, &QueuePolicy::ALL) {
            let settings = Settings::new(policy, self.placement);
            // A strict queue is the baseline, and stands for a scheduler that moves nothing.
            let may_move = !self.no_moves && policy != QueuePolicy::Fifo;
            let move_cost = may_move.then_some(Millis(self.move_cost.0));
            let (runs, cpu_seconds) = super::measured(policy, jobs.items.len(), |step| {
                queue::run(
                    &nodes,
                    &jobs.items,
                    settings,
                    move_cost,
                    self.estimate_every.map(NonZero::get),
                    step,
                )
            });
            if let Some(path) = self.out.as_ref().filter(|_| summaries.is_empty()) {
                let row = |(name, run): (&String, &Option<Run>)| {
                    run.map(|run| {
                        [name.clone(), Decimal(run.start.0).to_string(), Decimal(run.end.0).to_string()]
                    })
                };
                write_csv(path, ["job_id", "start", "end"], jobs.names.iter().zip(&runs).filter_map(row))?;
            }
            summaries.push(Summary::new(settings, &jobs.items, &runs, cpu_seconds));
        }
        if let Some(path) = &self.report.plot {
            super::write(path, plot::svg(&panels(&summaries))?)?;
        }
        if self.report.json { output::json(&summaries) } else { print(&summaries) }
    }
}

fn median_estimate_error(jobs: &[queue::Job], runs: &[Option<Run>]) -> Option<f64> {
    let error = |(job, run): (&queue::Job, &Option<Run>)| {
        let Run { start, estimate, .. } = (*run)?;
        Some(estimate?.0.abs_diff(start.0) as f64 / (start - job.submitted).0.max(1) as f64)
    };
    let mut errors: Vec<f64> = jobs.iter().zip(runs).filter_map(error).collect();
    errors.sort_by(f64::total_cmp);
    errors.get(errors.len() / 2).copied()
}

impl Summary {
    fn new(settings: Settings, jobs: &[Job], runs: &[Option<Run>], cpu_seconds: f64) -> Self {
        let mut by_size: BTreeMap<u32, Vec<f64>> = BTreeMap::new();
        for (job, run) in jobs.iter().zip(runs) {
            by_size
                .entry(job.gpus)
                .or_default()
                .extend(run.map(|run| Decimal((run.start - job.submitted).0).as_f64()));
        }
        Self {
            policy: settings.queue,
            placement: settings.placement,
            all: Waits::new(by_size.values().flatten().copied().collect()),
            by_size: by_size
                .into_iter()
                .map(|(gpus, waits)| Size { gpus, waits: Waits::new(waits) })
                .collect(),
            last_end: runs.iter().flatten().map(|run| Decimal(run.end.0).as_f64()).fold(0.0, f64::max),
            moves: runs.iter().flatten().map(|run| u64::from(run.moves)).sum(),
            median_estimate_error: median_estimate_error(jobs, runs),
            cpu_seconds,
        }
    }
}

/// All jobs, and the largest, which are the ones that pay for a short mean wait.
fn panels(summaries: &[Summary]) -> Vec<Panel> {
    let panel = |title: String, waits: fn(&Summary) -> &Waits| {
        let line = |summary| {
            let Waits { jobs, mean_wait, sorted, .. } = waits(summary);
            let points =
                sorted.iter().zip(1..).map(|(wait, rank)| (100.0 * f64::from(rank) / *jobs as f64, *wait));
            let start = sorted.first().map(|shortest| (0.0, *shortest));
            (format!("{} (mean {mean_wait:.1})", summary.policy), start.into_iter().chain(points).collect())
        };
        Panel {
            title,
            x_label: "Jobs, shortest wait first (%)",
            y_label: "Wait",
            lines: summaries.iter().map(line).collect(),
        }
    };
    let mut panels = vec![panel("All jobs".to_owned(), |summary| &summary.all)];
    if let Some([_, .., largest]) = summaries.first().map(|summary| summary.by_size.as_slice()) {
        panels.push(panel(format!("{}-GPU jobs", largest.gpus), |summary| {
            summary.by_size.last().map_or(&summary.all, |size| &size.waits)
        }));
    }
    panels
}

fn print(summaries: &[Summary]) -> anyhow::Result<()> {
    // Enough for a file in hours or days.
    let decimals = if summaries.iter().all(|summary| summary.all.longest_wait < 10.0) { 3 } else { 1 };
    let row = |policy: String, gpus: String, waits: &Waits, moves: String| {
        let times = [waits.mean_wait, waits.median_wait, waits.p95_wait, waits.longest_wait]
            .map(|time| format!("{time:.decimals$}"));
        [policy, gpus, waits.jobs.to_string()].into_iter().chain(times).chain([moves]).map(cell).collect()
    };
    let rows = summaries.iter().flat_map(|summary| {
        let sizes = summary
            .by_size
            .iter()
            .map(|size| row(String::new(), size.gpus.to_string(), &size.waits, String::new()));
        [row(summary.policy.to_string(), "any".to_owned(), &summary.all, summary.moves.to_string())]
            .into_iter()
            .chain(sizes)
    });
    table::print(&["POLICY", "GPUS", "JOBS", "MEAN WAIT", "MEDIAN", "95%", "LONGEST", "MOVES"], rows)
}
