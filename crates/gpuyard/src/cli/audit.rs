use std::process::ExitCode;

use super::moment::{self, Moment};
use super::output;
use super::table::{self, cell};

const HELP: &str = "\
Examples:
  gpuyard audit --since 2h

An admin sees everybody's entries, and others their own.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Audit {
    /// From this long ago, or from this date
    #[arg(long, value_name = "WHEN", default_value = "1d")]
    since: Moment,
    /// Print an array of entries
    #[arg(long)]
    json: bool,
}

impl Audit {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let mut client = super::client()?;
        anyhow::ensure!(
            client.home.is_service,
            "only the system service keeps an audit trail, and none runs here"
        );
        let entries = client.audit(self.since.past())?;
        if self.json {
            output::json(&entries)?;
        } else if entries.is_empty() {
            output::notice("nothing was done in that time");
        } else {
            let rows = entries.iter().map(|entry| {
                let refusal = entry.refusal.as_ref().map(|reason| format!(" (refused: {reason})"));
                let detail = entry.detail.clone() + &refusal.unwrap_or_default();
                let who = entry.user.as_deref().unwrap_or("(service)");
                vec![cell(moment::local(entry.time_ms)), cell(who), cell(&entry.action), cell(detail.trim())]
            });
            table::print(&["TIME", "WHO", "ACTION", "DETAIL"], rows)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
