//! `hold`, `release`, `priority`, `update` and `rerun`.

use std::collections::BTreeSet;
use std::process::ExitCode;

use gpuyard_core::job::{Change, Update};
use gpuyard_core::text::{count, list};

use super::selection::Selection;
use super::{job_options, output};

const HELP: &str = "\
Examples:
  gpuyard priority --to 10 --group lr
  gpuyard priority --to -1 12";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Priority {
    /// Higher goes first
    #[arg(long, value_name = "N", value_parser = job_options::priority, allow_negative_numbers = true)]
    pub to: i32,
    #[command(flatten)]
    pub jobs: Selection,
}

/// Of a group, those that it doesn't apply to are passed over.
pub fn execute(jobs: &Selection, change: Change, update: Option<Update>) -> anyhow::Result<ExitCode> {
    let mut client = super::client()?;
    let ids = jobs.resolve(&mut client, change == Change::Rerun)?;
    let named: BTreeSet<_> = ids.iter().copied().collect();
    let changed = client.amend(ids, change, jobs.group.is_none(), update)?;
    let (changed, dependents): (Vec<_>, Vec<_>) = changed.into_iter().partition(|id| named.contains(id));
    let (done, wanted) = match change {
        Change::Hold => ("held", "is queued"),
        Change::Release => ("released", "is held"),
        Change::Priority(_) => ("changed", "has yet to end"),
        Change::Update => ("changed", "can be changed so"),
        Change::Rerun => ("queued again", "has failed and can be rerun"),
    };
    match changed.len() {
        0 => output::notice(&format!("none of those jobs {wanted}")),
        number => output::line(format!("{} {done}: {}", count(number, "job"), list(&changed, 12)))?,
    }
    if change == Change::Rerun
        && changed.first().is_some_and(|id| {
            client.show(*id).is_ok_and(|job| job.code.is_some_and(|code| code.snapshot.is_some()))
        })
    {
        output::notice("a rerun keeps its --snapshot; to run the code as it is now, submit the job again");
    }
    if !dependents.is_empty() {
        output::notice(&format!(
            "also queued again, to run afterwards: {} ({})",
            count(dependents.len(), "job"),
            list(&dependents, 12)
        ));
    }
    Ok(ExitCode::SUCCESS)
}
