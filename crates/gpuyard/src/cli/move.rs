use std::process::ExitCode;

use gpuyard_core::job::{JobId, MoveCommand, MoveOutcome, MoveRecord};
use gpuyard_core::text::printable;

use super::job_options::gpu_index;
use super::output;

const HELP: &str = "\
Examples:
  id=$(gpuyard submit --mem 20G --move restart --signal USR1 --grace 2m -- python train.py)
  gpuyard move $id --to 3";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Move {
    /// The job's id
    id: JobId,
    /// The GPU to go to, or one for each that it has [default: the best others]
    #[arg(long, value_name = "INDEX", value_delimiter = ',', value_parser = gpu_index)]
    to: Vec<u32>,
}

impl Move {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        report(super::client()?.move_job(self.id, MoveCommand::Move(self.to))?)
    }
}

/// Says how moves went. It fails if any did.
pub fn report(moves: impl IntoIterator<Item = MoveRecord>) -> anyhow::Result<ExitCode> {
    let mut status = ExitCode::SUCCESS;
    for view in moves {
        let sentence = format!("job {} was {view}", view.job);
        if view.outcome == Some(MoveOutcome::Succeeded) {
            output::line(printable(&sentence))?;
        } else {
            output::notice(&sentence);
            status = ExitCode::FAILURE;
        }
        if let Some(warning) = &view.warning {
            output::notice(&format!("job {}: {warning}", view.job));
        }
    }
    Ok(status)
}
