use std::process::ExitCode;

use gpuyard_core::job::Means;
use gpuyard_core::text::list;

use super::output;

#[derive(clap::Args)]
#[command(
    after_help = "Jobs that can't be moved run on. It returns once no more can be moved, and says which are left."
)]
pub struct Drain {
    #[arg(required = true, value_name = "INDEX", value_delimiter = ',')]
    gpus: Vec<u32>,
    /// Give it jobs again
    #[arg(long)]
    undo: bool,
}

impl Drain {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let mut client = super::client()?;
        let moves = client.drain(self.gpus.clone(), self.undo)?;
        let names = list(&self.gpus, 16);
        if self.undo {
            return output::line(format!("GPU {names} takes jobs again")).map(|()| ExitCode::SUCCESS);
        }
        let is_drained = |gpus: &[u32]| gpus.iter().any(|index| self.gpus.contains(index));
        let status = super::r#move::report(moves.into_iter().filter(|view| is_drained(&view.from)))?;
        for job in client.list(false)?.iter().filter(|job| is_drained(&job.gpus)) {
            let fate = match job.request.means {
                Means::Never => "runs on there until it ends, since it was not started with --move",
                _ => "is still there, and is moved as soon as it can be",
            };
            output::notice(&format!("job {} {fate}", job.id));
        }
        output::line(format!(
            "GPU {names} takes no jobs until `gpuyard drain --undo {}`",
            list(&self.gpus, usize::MAX).replace(' ', "")
        ))?;
        Ok(status)
    }
}
