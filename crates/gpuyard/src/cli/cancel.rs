use std::process::ExitCode;

use super::selection::Selection;

#[derive(clap::Args)]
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
