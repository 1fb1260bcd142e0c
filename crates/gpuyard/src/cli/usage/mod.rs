mod html;
pub mod report;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Context;
use clap::ValueEnum;
use gpuyard_core::text::printable;
use gpuyard_core::units::Millis;

use self::report::{By, Report, Row};
use super::moment::Moment;
use super::output;
use super::servers::ssh::Server;
use super::table::{self, optional};

const HELP: &str = "\
Examples:
  gpuyard usage --since 7d
  gpuyard usage --by project --since 2026-11-01 --until 2026-12-01 --csv
  gpuyard --server all usage --html report.html

GPU-HOURS is what jobs booked, or used if that was more, and OUTSIDE what other processes used. IDLE and KWH are of both, and SHARE \
is both as a part of all that the GPUs could have given. JOBS counts first starts, and WAIT is their mean wait. Fair share \
goes by DECAYED, in which older use counts for less, divided by WEIGHT.

Use is kept by the hour, so both ends are rounded outwards. A share of a GPU counts as its part of the memory.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Usage {
    /// From this long ago, or from this date
    #[arg(long, value_name = "WHEN", default_value = "30d")]
    since: Moment,
    /// Up to this long ago, or this date [default: now]
    #[arg(long, value_name = "WHEN")]
    until: Option<Moment>,
    /// What each row is
    #[arg(long, value_enum, default_value = "user", ignore_case = true)]
    by: By,
    /// Print an array of the rows
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print the same for a spreadsheet
    #[arg(long)]
    csv: bool,
    /// Write one web page, with a table of each kind
    #[arg(long, value_name = "FILE", conflicts_with_all = ["json", "csv", "by"])]
    html: Option<PathBuf>,
}

impl Usage {
    /// With no servers, it is this machine's.
    pub fn execute(self, servers: &[Arc<Server>]) -> anyhow::Result<ExitCode> {
        let period = self.since.past()..self.until.map_or(gpuyard_agent::now() + Millis(1), Moment::past);
        anyhow::ensure!(period.start < period.end, "--since must be before --until, and before now");
        let mut told = BTreeSet::new();
        let mut gather = |by: By| {
            let report = Report::gather(servers, by, period.clone())?;
            for unknown in report.unknown.iter().filter(|unknown| told.insert((*unknown).clone())) {
                output::notice(unknown);
            }
            anyhow::Ok(report)
        };
        if let Some(path) = &self.html {
            let reports =
                By::value_variants().iter().copied().map(gather).collect::<anyhow::Result<Vec<_>>>()?;
            std::fs::write(path, html::page(&reports, &period))
                .with_context(|| format!("can't write {}", path.display()))?;
            return Ok(ExitCode::SUCCESS);
        }
        let report = gather(self.by)?;
        if self.json {
            output::json(&report.rows.iter().map(|row| row.json(self.by)).collect::<Vec<_>>())?;
        } else if self.csv {
            output::bytes(&sheet(&report)?)?;
        } else if report.rows.is_empty() {
            output::notice("no use of a GPU was recorded in that time");
        } else {
            print(&report)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn wait(seconds: Option<f64>) -> Option<Millis> {
    let seconds = seconds?.round() as u64;
    Some(Millis::seconds(if seconds > 3600 { seconds / 60 * 60 } else { seconds }))
}

fn print(report: &Report) -> anyhow::Result<()> {
    let has_fair_share = report.totals.iter().any(|row| row.weight.is_some());
    let figure = |value: Option<f64>| optional(value.map(|value| format!("{value:.2}")));
    let cells = |row: &Row| {
        let mut cells = vec![optional(row.key.as_ref())];
        cells.extend(
            [Some(row.gpu_hours), Some(row.outside_gpu_hours), row.idle_gpu_hours, row.energy_kwh]
                .map(figure),
        );
        if has_fair_share {
            cells.extend([figure(row.decayed_gpu_hours), optional(row.weight)]);
        }
        cells.push(optional(row.capacity_percent.map(|percent| format!("{percent:.1}%"))));
        cells.extend([
            optional(row.jobs),
            optional(wait(row.mean_wait_seconds)),
            optional(wait(row.longest_wait_seconds)),
        ]);
        cells
    };
    let key = report.by.name().to_uppercase();
    let mut header = vec![&key[..], "GPU-HOURS", "OUTSIDE", "IDLE", "KWH"];
    if has_fair_share {
        header.extend(["DECAYED", "WEIGHT"]);
    }
    header.extend(["SHARE", "JOBS", "WAIT", "LONGEST"]);
    table::print(&header, report.totals.iter().map(cells))
}

fn sheet(report: &Report) -> anyhow::Result<Vec<u8>> {
    let mut columns = vec!["gpu_hours", "outside_gpu_hours", "idle_gpu_hours", "energy_kwh"];
    if report.by == By::User {
        columns.extend(["decayed_gpu_hours", "weight"]);
    }
    columns.extend(["capacity_percent", "jobs", "mean_wait_seconds", "longest_wait_seconds"]);
    let mut sheet = csv::Writer::from_writer(Vec::new());
    sheet.write_record([report.by.name()].iter().chain(&columns))?;
    for row in &report.totals {
        let (key, fields) = (row.key.as_deref().unwrap_or_default(), row.json(report.by));
        // A spreadsheet would take it for a formula.
        let guard = if key.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
        let figure = |column: &&str| match &fields[column] {
            count if count.is_u64() => count.to_string(),
            other => other.as_f64().map(|value| format!("{value:.6}")).unwrap_or_default(),
        };
        sheet.write_record(
            [format!("{guard}{}", printable(key))].into_iter().chain(columns.iter().map(figure)),
        )?;
    }
    Ok(sheet.into_inner()?)
}
