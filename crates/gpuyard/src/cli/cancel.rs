use std::process::ExitCode;

use super::selection::Selection;

const HELP: &str = "\
Examples:
  gpuyard cancel 12 13
  gpuyard cancel --group lr

A running job gets its --signal, and KILL after its --grace.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Cancel {
    #[command(flatten)]
    jobs: Selection,
}

impl Cancel {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let mut client = super::client()?;
        match &self.jobs.group {
            Some(name) => client.cancel_group(name)?,
            None => client.cancel(self.jobs.ids())?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
