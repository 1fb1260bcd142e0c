use std::process::ExitCode;

use gpuyard_core::job::{JobId, MoveCommand};

const HELP: &str = "\
Examples:
  gpuyard suspend 12

The job must have been started with --move restart or --move live. `gpuyard resume` lets it go on.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Suspend {
    /// The job's id
    id: JobId,
}

impl Suspend {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        super::r#move::report(super::client()?.move_job(self.id, MoveCommand::Suspend)?)
    }
}
