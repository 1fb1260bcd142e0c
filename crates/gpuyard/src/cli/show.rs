use std::fmt::Display;
use std::process::ExitCode;

use comfy_table::{Cell, Color};
use gpuyard_agent::formats::home::Home;
use gpuyard_agent::formats::logs;
use gpuyard_api::view::{JobView, RequestView};
use gpuyard_core::job::{JobId, JobState, MoveMethod};
use gpuyard_core::text::{list, printable};
use gpuyard_core::units::Bytes;

use super::report::text;
use super::table::{self, cell};
use super::{figures, moment, output};

const MOST_DEPENDENCIES: usize = 100;
const LAST_LINES: usize = 10;
const LONGEST_LINE: usize = 1000;
const FURTHEST_BACK: Bytes = Bytes::mib(4);

const HELP: &str = "\
Examples:
  gpuyard show 12
  gpuyard show 12 --json";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Show {
    /// The job's id
    id: JobId,
    /// Print the job as an object
    #[arg(long)]
    json: bool,
}

impl Show {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let mut client = super::client()?;
        let job = client.show(self.id)?;
        if self.json {
            output::json(&job)?;
        } else {
            describe(&job)?;
            if matches!(job.state, JobState::Failed | JobState::Lost) {
                print_last_lines(&client.home, &job)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

pub fn refuse_if_redacted(job: &JobView, what: &str) -> anyhow::Result<()> {
    anyhow::ensure!(
        !job.redacted,
        "job {} is {}'s, and only they or an admin may read its {what}",
        job.id,
        job.user
    );
    Ok(())
}

fn print_last_lines(home: &Home, job: &JobView) -> anyhow::Result<()> {
    let Ok(path) = super::logs::locate(home, job) else { return Ok(()) };
    let lines = logs::last_lines(&path, LAST_LINES, FURTHEST_BACK)?.lines;
    if !lines.is_empty() {
        output::line(format!("\nIts last lines (`gpuyard logs {}` has all):", job.id))?;
    }
    for line in lines {
        output::line(format!(
            "  {}",
            printable(&table::shortened(&line.replace('\t', "    "), LONGEST_LINE))
        ))?;
    }
    Ok(())
}

fn describe(job: &JobView) -> anyhow::Result<()> {
    table::print(&[], fields(job).map(|(name, value)| vec![cell(name), value]))
}

pub fn fields(job: &JobView) -> impl Iterator<Item = (&'static str, Cell)> {
    let uuids = job.gpu_uuids.iter().flatten().cloned().collect::<Vec<_>>().join(" ");
    let (totals, percent) = (&job.totals, |value| figures::amount(value, "%"));
    let training = job.training.as_ref();
    let mut fields = vec![
        ("job", Some(cell(job.id))),
        ("name", (!job.name.is_empty()).then(|| cell(&job.name))),
        ("group", job.group.as_ref().map(cell)),
        ("project", job.project.as_ref().map(cell)),
        ("user", Some(cell(&job.user))),
        ("state", Some(table::state(job.state))),
        ("reason", job.reason.as_ref().map(cell)),
        ("place in queue", job.position.map(cell)),
        ("starts", (job.state == JobState::Queued).then(|| cell(start(job)))),
        ("exit code", job.exit_code.map(cell)),
    ];
    fields.extend(job.warnings.iter().map(|warning| ("warning", Some(cell(warning).fg(Color::DarkYellow)))));
    fields.extend([
        ("command", (!job.redacted).then(|| cell(table::command(job)))),
        ("pids", (!job.pids.is_empty()).then(|| cell(list(&job.pids, 8)))),
        ("folder", (!job.redacted).then(|| cell(&job.cwd))),
        ("code", job.code.as_ref().map(super::code::describe)),
        ("output", job.output.as_ref().map(cell)),
        ("request", Some(cell(flags(&job.request, job.priority)))),
        ("GPU", table::gpus(job).map(|gpus| cell(format!("{gpus}  {uuids}")))),
        ("placement", job.placement.as_ref().map(cell)),
        ("booking", booking(job).map(cell)),
        (
            "guard",
            if job.guarded {
                Some(cell("on"))
            } else {
                job.unguarded_reason.as_ref().map(|reason| cell(format!("off, since {reason}")))
            },
        ),
        (
            "GPU memory",
            now_and_over_all(
                job.gpu_memory_used_bytes,
                if job.gpus.len() > 1 { "peak on one GPU" } else { "peak" },
                totals.gpu_memory_peak_bytes,
            ),
        ),
        (
            "next time",
            job.suggested_mem_bytes
                .and_then(|mem| advice(mem, &job.request))
                .map(|text| cell(text + if job.state.is_final() { "" } else { " so far" })),
        ),
        (
            "GPU busy",
            now_and_over_all(
                percent(job.gpu_utilization_percent),
                "mean",
                percent(totals.gpu_utilization_mean_percent),
            ),
        ),
        (
            "training",
            training.map(|training| cell(format!("{}, now in {}", text::live(training).0, training.phase))),
        ),
        (
            "host time",
            training.and_then(|training| training.shares).map(|shares| cell(text::breakdown(&shares))),
        ),
        (
            "GPU time",
            training.and_then(|training| training.gpu_shares).map(|shares| cell(text::breakdown(&shares))),
        ),
        (
            "allocator",
            training.and_then(|training| training.allocator).map(|figures| cell(text::allocator(&figures))),
        ),
        ("GPU held", job.held_idle.then(|| cell(figures::idleness(totals.idle_ms)).fg(Color::DarkYellow))),
        ("GPU unused", figures::unused_gpus(job).map(|advice| cell(advice).fg(Color::DarkYellow))),
        (
            "GPU energy",
            figures::energy(totals).map(|energy| {
                cell(
                    energy
                        + if totals.energy_apportioned {
                            " (apportioned, since it shared a GPU)"
                        } else {
                            ""
                        },
                )
            }),
        ),
        ("CPU", now_and_over_all(figures::cores(job.cpu_cores), "time", totals.cpu_ms)),
        ("RAM", now_and_over_all(job.ram_bytes, "peak", totals.ram_peak_bytes)),
        (
            "storage",
            totals
                .read_bytes
                .zip(totals.written_bytes)
                .map(|(read, written)| cell(format!("read {read}, wrote {written}"))),
        ),
        ("restarts", (job.restarts > 0).then(|| cell(job.restarts))),
    ]);
    let past = job.moves.iter().filter(|view| view.outcome.is_some());
    fields.extend(past.map(|view| ("move", Some(cell(format!("{}  {view}", moment::local(view.began_ms)))))));
    fields.extend([
        ("submitted", Some(cell(moment::local(job.submitted_ms)))),
        ("started", job.started_ms.map(moment::local).map(cell)),
        ("ended", job.ended_ms.map(moment::local).map(cell)),
        (if job.state == JobState::Queued { "waited" } else { "ran for" }, table::elapsed(job).map(cell)),
    ]);
    fields.into_iter().filter_map(|(name, value)| Some((name, value?)))
}

fn start(job: &JobView) -> String {
    match job.estimated_start_ms {
        Some(start) => format!("probably {} ({})", moment::from_now(start), moment::local(start)),
        None => "unknown; an estimate needs a --time, or earlier runs, for the jobs in its way".to_owned(),
    }
}

/// `None` if it is what the request says.
fn booking(job: &JobView) -> Option<String> {
    let grown = job
        .booked_bytes
        .zip(job.request.mem_bytes)
        .filter(|(booked, asked)| booked > asked && !job.books_whole_gpus);
    job.sizing.clone().or(grown.map(|(booked, asked)| format!("{booked}, having grown from {asked}")))
}

fn now_and_over_all(now: Option<impl Display>, kind: &str, over_all: Option<impl Display>) -> Option<Cell> {
    let parts = [now.map(|now| format!("{now} now")), over_all.map(|value| format!("{kind} {value}"))];
    parts.into_iter().flatten().reduce(|now, rest| format!("{now}, {rest}")).map(cell)
}

fn advice(mem: Bytes, request: &RequestView) -> Option<String> {
    match request.mem_bytes {
        _ if request.mem_auto => None,
        Some(booked) if booked == mem => None,
        Some(booked) if booked < mem => Some(format!("--mem {mem} would leave room above its peak")),
        _ => Some(format!("--mem {mem} would be enough, going by its peak")),
    }
}

/// The request as the flags that would make it.
fn flags(request: &RequestView, priority: i32) -> String {
    let joined = |items: String| (!items.is_empty()).then(|| items.replace(", ", ","));
    let flags = [
        ("gpus", Some(request.gpus.unwrap_or(1).to_string())),
        (
            "mem",
            if request.mem_auto {
                Some("auto".to_owned())
            } else {
                request.mem_bytes.map(|mem| mem.to_string())
            },
        ),
        ("model", joined(request.models.join(","))),
        ("pin", joined(list(&request.pin, usize::MAX))),
        ("exclude", joined(list(&request.exclude, usize::MAX))),
        ("cpus", request.cpus.map(|cpus| cpus.to_string())),
        ("ram", request.ram_bytes.map(|ram| ram.to_string())),
        ("time", request.time_ms.map(|time| time.to_string())),
        ("begin", request.begin_ms.map(|begin| format!("'{}'", moment::local(begin)))),
        ("after", joined(list(&request.after, MOST_DEPENDENCIES))),
        ("after-group", joined(request.after_groups.join(" --after-group "))),
        ("retries", (request.retries > 0).then(|| request.retries.to_string())),
        ("move", (request.means != MoveMethod::Never).then(|| request.means.to_string())),
        ("signal", request.signal.map(|signal| signal.to_string())),
        ("grace", request.grace_ms.map(|grace| grace.to_string())),
        ("priority", (priority != 0).then(|| priority.to_string())),
    ];
    flags
        .into_iter()
        .filter_map(|(name, value)| Some(format!("--{name} {}", value?)))
        .collect::<Vec<_>>()
        .join(" ")
}
