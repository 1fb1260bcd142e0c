use std::process::ExitCode;

use gpuyard_core::job::JobId;
use gpuyard_core::text::{count, list};

use super::filter::{Filter, is_own};
use super::ids::{self, Ids};
use super::output;

const HELP: &str = "\
Examples:
  gpuyard cancel 12 13
  gpuyard cancel --group lr
  gpuyard cancel --state queued
  gpuyard cancel --user bob --reason 'the disk is full'

Without ids, a group or --user, the filters choose among your own jobs. A running job gets its --signal, and KILL after \
its --grace.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Cancel {
    /// The jobs' ids
    #[arg(value_name = "ID", required_unless_present_any = ["group", "Filter"], conflicts_with = "group")]
    ids: Vec<Ids>,
    /// Every job of this group
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    #[command(flatten)]
    filter: Filter,
    /// Why, for the jobs' owners and the audit trail
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    reason: Option<String>,
}

impl Cancel {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let mut client = super::client()?;
        let named = ids::flatten(&self.ids);
        if self.filter.is_empty() {
            match &self.group {
                Some(name) if self.reason.is_none() => client.cancel_group(name)?,
                Some(name) => {
                    let members = client.members(name, false)?;
                    client.cancel(members, self.reason)?
                }
                None => client.cancel(named, self.reason)?,
            }
            return Ok(ExitCode::SUCCESS);
        }
        let mut jobs = if named.is_empty() {
            client.list(false, self.group.as_deref())?
        } else {
            named.iter().map(|id| client.show(*id)).collect::<Result<_, _>>()?
        };
        if named.is_empty() && self.group.is_none() && self.filter.user.is_none() {
            jobs.retain(is_own);
        }
        let chosen = jobs.iter().filter(|job| !job.state.is_final() && self.filter.allows(job));
        let chosen: Vec<JobId> = chosen.map(|job| job.id).collect();
        if chosen.is_empty() {
            output::notice("no such job is running or queued, so none was cancelled");
        } else {
            client.cancel(chosen.clone(), self.reason)?;
            output::line(format!("{} cancelled: {}", count(chosen.len(), "job"), list(&chosen, 12)))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
