use std::process::ExitCode;

use gpuyard_core::job::MoveMethod;
use gpuyard_core::text::{list, packed};

use super::job_options::gpu_index;
use super::moment::{self, Moment};
use super::output;

const HELP: &str = "\
Examples:
  gpuyard drain 2
  gpuyard drain --undo 2
  gpuyard drain --by 12h
  gpuyard drain --by '2027-01-31 09:00'

Jobs that can't be moved run on. It returns once no more can be moved, and says which are left.";

#[derive(clap::Args)]
#[command(after_help = HELP, override_usage = "gpuyard drain <INDEX>...\n       gpuyard drain --by <WHEN>\n       gpuyard drain --undo [INDEX]...")]
pub struct Drain {
    /// The GPUs to give no more jobs
    #[arg(required_unless_present_any = ["by", "undo"], value_name = "INDEX", value_delimiter = ',', value_parser = gpu_index)]
    gpus: Vec<u32>,
    /// Have the whole server empty in this time, such as 12h, or by this date, starting only what will have ended by then
    #[arg(long, value_name = "WHEN", conflicts_with_all = ["gpus", "undo"])]
    by: Option<Moment>,
    /// Give those GPUs jobs again, or with no INDEX the server
    #[arg(long)]
    undo: bool,
}

impl Drain {
    pub fn execute(mut self) -> anyhow::Result<ExitCode> {
        if self.gpus.is_empty() {
            return whole_server(self.by).map(|()| ExitCode::SUCCESS);
        }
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
                _ if job.request.means == MoveMethod::Never => {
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

fn whole_server(by: Option<Moment>) -> anyhow::Result<()> {
    let now = gpuyard_agent::now();
    let within = match by {
        Some(Moment::Absolute(moment)) if moment < now => {
            anyhow::bail!("{} has passed; `--by 0s` drains at once", moment::local(moment))
        }
        Some(Moment::Absolute(moment)) => Some(moment - now),
        Some(Moment::Relative(span)) => Some(span),
        None => None,
    };
    let overstayers = super::client()?.close(within)?;
    let Some(within) = within else { return output::line("jobs may start again") };
    output::line(format!(
        "only jobs that end by {} start, until `gpuyard drain --undo`",
        moment::local(now + within)
    ))?;
    if !overstayers.is_empty() {
        output::notice(&format!(
            "these jobs may still run then, and can't restart: {}; cancel them, or tell their owners",
            list(overstayers, 64)
        ));
    }
    Ok(())
}
