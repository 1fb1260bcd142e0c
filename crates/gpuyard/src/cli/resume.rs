use std::process::ExitCode;

use gpuyard_agent::protocol::Wish;
use gpuyard_core::job::JobId;

#[derive(clap::Args)]
#[command(after_help = "Returns once the job runs, or at once if it must wait for room.")]
pub struct Resume {
    id: JobId,
}

impl Resume {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        super::r#move::report(super::client()?.wish(self.id, Wish::Resume)?)
    }
}
