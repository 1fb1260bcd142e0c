//! A report in words.

use gpuyard_core::phases::{
    Allocator, ByPhase, Report, Source, Training, WorkloadPhase, percent, short_name,
};
use gpuyard_core::text::count;

use crate::cli::output::wrapped;

pub fn rate(steps_per_second: f64) -> String {
    match steps_per_second {
        100.0.. => format!("{steps_per_second:.0} steps/s"),
        1.0.. => format!("{steps_per_second:.1} steps/s"),
        _ => format!("{:.1} s/step", 1.0 / steps_per_second),
    }
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..1.0 => format!("{:.0} ms", seconds * 1e3),
        ..120.0 => format!("{seconds:.1} s"),
        ..7200.0 => format!("{:.1} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

/// "data 61%, compute 35%, optimizer 4%".
pub fn breakdown(times: &ByPhase) -> String {
    let shares = times.shares().unwrap_or_default();
    let seen = WorkloadPhase::ALL.into_iter().filter(|phase| shares[*phase] >= 0.005);
    seen.map(|phase| format!("{} {}", short_name(phase), percent(shares[phase])))
        .collect::<Vec<_>>()
        .join(", ")
}

pub fn evaluation(times: &ByPhase) -> String {
    format!("evaluation took {}: {}", duration(times.total()), breakdown(times))
}

/// For a row of a table. It says whether that is an alarm.
pub fn live(training: &Training) -> (String, bool) {
    let speed = training.steps_per_second.map(|speed| format!(", {}", rate(speed))).unwrap_or_default();
    match training.verdict.is_alarm() {
        true => (format!("{}: {}", training.verdict, training.evidence), true),
        false => (format!("step {}{speed}", training.steps), false),
    }
}

pub fn allocator(figures: &Allocator) -> String {
    let split =
        figures.fragmentation.map(|part| format!(" ({} fragmented)", percent(part))).unwrap_or_default();
    format!(
        "peak {}, holding {}{split}; {} retried, {} out of memory",
        figures.allocated_peak_bytes, figures.reserved_bytes, figures.retries, figures.out_of_memory
    )
}

pub fn headline(report: &Report) -> String {
    let speed = report.steps_per_second.map(|speed| format!(", {}", rate(speed))).unwrap_or_default();
    let time = duration(report.phases.total());
    report.steps.map_or(format!("{time} sampled"), |steps| {
        format!("{} in {time}{speed}", count(steps as usize, "step"))
    })
}

pub fn source(report: &Report) -> &'static str {
    match report.source {
        Source::Hook => "the hook",
        Source::Stacks => "Python stacks (py-spy) and thread states",
        Source::Proc => "thread states in /proc",
        Source::None => "nothing",
    }
}

/// The few lines at the end of a `run`.
pub fn brief(report: &Report) -> Vec<String> {
    let summary = [
        format!("{}: {}", headline(report), breakdown(&report.phases)),
        format!("{}: {}", report.verdict, report.evidence),
    ];
    summary.into_iter().chain(report.advice.clone()).collect()
}

pub fn whole(report: &Report, width: Option<u16>) -> String {
    let field = |name: &str, text: &str| {
        let text =
            wrapped(text, width.map_or(usize::MAX, |width| usize::from(width).saturating_sub(11).max(30)));
        format!("{name:<9} {}", text.replace("\n  ", "\n          "))
    };
    let mut lines = vec![field("verdict", &format!("{}: {}", report.verdict, report.evidence))];
    lines.extend(report.advice.iter().map(|advice| field("advice", advice)));
    if !report.ranks.is_empty() {
        lines.extend([
            field("measured", &format!("{}, from {}", headline(report), source(report))),
            String::new(),
        ]);
        lines.extend(table(report));
        lines.push(String::new());
    }
    lines.extend(report.evaluation_phases.map(|times| field("of which", &evaluation(&times))));
    let waited = report.ranks.iter().filter_map(|rank| rank.waited_for_gpu_seconds).reduce(f64::max);
    lines.extend(
        waited.map(|waited| field("GPU waits", &format!("{} of the host's compute", duration(waited)))),
    );
    lines.extend(report.allocator().map(|figures| field("allocator", &allocator(&figures))));
    lines.extend(report.notes.iter().map(|note| field("note", note)));
    lines.join("\n").trim_end().to_owned()
}

/// Each side of each rank, and what it is called.
pub fn sides(report: &Report) -> impl Iterator<Item = (String, ByPhase)> {
    report.ranks.iter().flat_map(|rank| {
        let name = |side: &str| match (report.ranks.len() > 1, rank.gpu_phases) {
            (true, None) => format!("rank {}", rank.rank),
            (true, Some(_)) => format!("rank {} {side}", rank.rank),
            (false, _) => side.to_owned(),
        };
        [(name("host"), rank.phases)].into_iter().chain(rank.gpu_phases.map(|times| (name("GPU"), times)))
    })
}

fn table(report: &Report) -> Vec<String> {
    let width = sides(report).map(|(name, _)| name.len()).max().unwrap_or(0).max(8);
    let row = |name: &str, cell: &dyn Fn(WorkloadPhase) -> String| {
        format!("{name:<width$}{}", WorkloadPhase::ALL.map(|phase| format!("{:>11}", cell(phase))).concat())
    };
    let rows = sides(report)
        .map(|(name, times)| row(&name, &|phase| percent(times.shares().unwrap_or_default()[phase])));
    [row("", &|phase| short_name(phase).to_owned())].into_iter().chain(rows).collect()
}
