use std::process::ExitCode;

use gpuyard_agent::protocol::Wish;
use gpuyard_core::job::JobId;

#[derive(clap::Args)]
#[command(after_help = "The job must have been started with --move restart or --move live.")]
pub struct Suspend {
    id: JobId,
}

impl Suspend {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        super::r#move::report(super::client()?.wish(self.id, Wish::Suspend)?)
    }
}
