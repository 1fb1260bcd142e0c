use std::process::ExitCode;

use gpuyard_core::job::{JobId, MoveCommand};

const HELP: &str = "\
Examples:
  gpuyard resume 12

Returns once the job runs, or at once if it must wait for room.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Resume {
    /// The job's id
    id: JobId,
}

impl Resume {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        super::r#move::report(super::client()?.move_job(self.id, MoveCommand::Resume)?)
    }
}
