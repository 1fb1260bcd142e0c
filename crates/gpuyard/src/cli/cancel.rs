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
        let ids = self.jobs.resolve(&mut client, false)?;
        client.cancel(ids)?;
        Ok(ExitCode::SUCCESS)
    }
}
