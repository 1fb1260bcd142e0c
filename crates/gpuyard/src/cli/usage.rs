use std::process::ExitCode;

use gpuyard_api::view::UsageView;
use gpuyard_core::units::Millis;

use super::moment::Moment;
use super::output;
use super::table::{self, cell, optional};

const HELP: &str = "\
Examples:
  gpuyard usage --since 7d
  gpuyard usage --since 2026-11-01 --until 2026-12-01 --csv

GPU-HOURS is what jobs booked, or used if that was more, and OUTSIDE what other processes used. IDLE and KWH are of both. Fair share \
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
    /// Print an array of users
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print the same for a spreadsheet
    #[arg(long)]
    csv: bool,
}

impl Usage {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let (since, until) =
            (self.since.past(), self.until.map_or(gpuyard_agent::now() + Millis(1), Moment::past));
        anyhow::ensure!(since < until, "--since must be before --until, and before now");
        let users = super::client()?.usage(since, until)?;
        if self.json {
            output::json(&users)?;
        } else if self.csv {
            output::bytes(&sheet(&users)?)?;
        } else if users.is_empty() {
            output::notice("no use of a GPU was recorded in that time");
        } else {
            let figure = |value: Option<f64>| optional(value.map(|value| format!("{value:.2}")));
            let rows = users.iter().map(|user| {
                [cell(&user.user)]
                    .into_iter()
                    .chain(figures(user).into_iter().take(5).map(figure))
                    .chain([cell(user.weight)])
                    .collect()
            });
            table::print(&["USER", "GPU-HOURS", "OUTSIDE", "IDLE", "KWH", "DECAYED", "WEIGHT"], rows)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn figures(user: &UsageView) -> [Option<f64>; 6] {
    [
        Some(user.gpu_hours),
        Some(user.outside_gpu_hours),
        user.idle_gpu_hours,
        user.energy_kwh,
        Some(user.decayed_gpu_hours),
        Some(user.weight),
    ]
}

fn sheet(users: &[UsageView]) -> anyhow::Result<Vec<u8>> {
    let mut sheet = csv::Writer::from_writer(Vec::new());
    sheet.write_record([
        "user",
        "gpu_hours",
        "outside_gpu_hours",
        "idle_gpu_hours",
        "energy_kwh",
        "decayed_gpu_hours",
        "weight",
    ])?;
    for user in users {
        // A spreadsheet would take it for a formula.
        let guard = if user.user.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
        let figures = figures(user).map(|value| value.map(|value| format!("{value:.6}")).unwrap_or_default());
        sheet.write_record(
            [format!("{guard}{}", gpuyard_core::text::printable(&user.user))].into_iter().chain(figures),
        )?;
    }
    Ok(sheet.into_inner()?)
}
