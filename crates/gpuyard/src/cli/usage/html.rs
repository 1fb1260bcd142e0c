//! A report on use as one page, with no script and nothing to fetch.

use std::ops::Range;

use gpuyard_core::text::list;
use gpuyard_core::units::Millis;

use super::report::{Report, Row};
use super::wait;
use crate::cli::moment;
use crate::cli::report::html::escaped;

const STYLE: &str = concat!(include_str!("../report/page.css"), include_str!("page.css"));
const COLUMNS: [&str; 8] =
    ["GPU-hours", "Outside", "Idle", "kWh", "Of capacity", "Jobs", "Mean wait", "Longest"];

pub fn page(reports: &[Report], period: &Range<Millis>) -> String {
    let servers = escaped(&list(reports.iter().take(1).flat_map(|report| &report.servers), usize::MAX));
    let rows = reports.iter().take(1).flat_map(|report| &report.totals);
    let hours: f64 = rows.clone().map(Row::all_hours).sum();
    let share = rows
        .map(|row| row.capacity_percent)
        .sum::<Option<f64>>()
        .map(|percent| format!(", which is {:.1}% of capacity", percent.abs()));
    let (from, until) = (moment::local(period.start), moment::local(period.end));
    format!(
        "<!DOCTYPE html>\n<html lang=\"en\"><meta charset=\"utf-8\"><meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>GPU use on {servers}</title>\n<style>{STYLE}</style>\n<h1>GPU use on {servers}</h1>\n\
         <p class=\"faint\">From {from} until {until}</p>\n<div class=\"verdict\"><strong>{:.1} GPU-hours{}</strong></div>\n{}\
         <p class=\"faint\">GPU-hours are what jobs booked, or used if that was more. Outside is what other processes used. \
         Capacity is that of the GPUs that there are now.</p></html>\n",
        hours.abs(),
        share.unwrap_or_default(),
        reports.iter().map(section).collect::<String>()
    )
}

fn section(report: &Report) -> String {
    let most = report.totals.iter().map(Row::all_hours).fold(f64::MIN_POSITIVE, f64::max);
    let unknown: String =
        report.unknown.iter().map(|text| format!("<p class=\"faint\">{}</p>", escaped(text))).collect();
    let header: String = COLUMNS.iter().map(|title| format!("<th>{title}")).collect();
    let rows: String = report.totals.iter().map(|row| line(row, most)).collect();
    format!(
        "<h2>By {}</h2>{unknown}\n<div class=\"wide\"><table><tr><th><th>{header}\n{rows}</table></div>\n",
        report.by.name()
    )
}

fn line(row: &Row, most: f64) -> String {
    let figure = |value: Option<f64>| value.map(|value| format!("{value:.2}"));
    let time = |seconds| wait(seconds).map(|time| time.to_string());
    let cells = [
        figure(Some(row.gpu_hours)),
        figure(Some(row.outside_gpu_hours)),
        figure(row.idle_gpu_hours),
        figure(row.energy_kwh),
        row.capacity_percent.map(|percent| format!("{percent:.1}%")),
        row.jobs.map(|jobs| jobs.to_string()),
        time(row.mean_wait_seconds),
        time(row.longest_wait_seconds),
    ];
    let cells: String = cells.iter().map(|cell| format!("<td>{}", cell.as_deref().unwrap_or("–"))).collect();
    let key = row.key.as_deref().map_or("none".to_owned(), escaped);
    format!(
        "<tr><th>{key}<td class=\"meter\"><div class=\"compute\" style=\"width:{:.1}%\"></div>{cells}\n",
        row.all_hours() / most * 100.0
    )
}
