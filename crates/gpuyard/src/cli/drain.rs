use std::process::ExitCode;

use gpuyard_core::job::Means;
use gpuyard_core::text::packed;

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
    pub fn execute(mut self) -> anyhow::Result<ExitCode> {
        self.gpus.sort();
        self.gpus.dedup();
        let mut client = super::client()?;
        let moves = client.drain(self.gpus.clone(), self.undo)?;
        let names = packed(&self.gpus);
        if self.undo {
            return output::line(format!("jobs may start on GPU {names} again")).map(|()| ExitCode::SUCCESS);
        }
        let is_drained = |gpus: &[u32]| gpus.iter().any(|index| self.gpus.contains(index));
        let status = super::r#move::report(moves.into_iter().filter(|view| is_drained(&view.from)))?;
        for job in client.list(false, None)?.iter().filter(|job| is_drained(&job.gpus)) {
            let fate = match job.moves.last().and_then(|view| view.problem.as_ref()) {
                _ if job.request.means == Means::Never => {
                    "runs on there until it ends, since it was not started with --move".to_owned()
                }
                Some(problem) => {
                    format!("is still there, and is tried again later; its last move failed: {problem}")
                }
                None => {
                    "is still there, and is moved once it can be; `gpuyard move` says what stands in the way"
                        .to_owned()
                }
            };
            output::notice(&format!("job {} {fate}", job.id));
        }
        output::line(format!("no job starts on GPU {names} until `gpuyard drain --undo {names}`"))?;
        Ok(status)
    }
}
