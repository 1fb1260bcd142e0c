use std::process::ExitCode;
use std::time::Duration;

use anyhow::bail;
use gpuyard_agent::logs::{Piece, Reader};
use gpuyard_core::job::{JobId, JobState};
use gpuyard_core::units::Bytes;

use super::output;

const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);

const HELP: &str = "\
Examples:
  gpuyard logs 12
  gpuyard logs -f 12

Python holds its output back unless PYTHONUNBUFFERED=1 is set when the job is submitted.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Logs {
    /// The job's id
    id: JobId,
    /// Keep printing until the job ends
    #[arg(short, long)]
    follow: bool,
}

impl Logs {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let mut client = super::client()?;
        let job = super::show::unless_redacted(client.show(self.id)?, "log")?;
        let path = client.home.of_user(job.uid).log(job.id);
        if job.foreground {
            bail!("job {} was started with `gpuyard run`, so its output went to that terminal", job.id);
        }
        if job.adopted {
            bail!("job {} was adopted, so its output goes where it always did", job.id);
        }
        if job.log_bytes > Some(Bytes::ZERO) && !path.exists() {
            bail!(
                "job {}'s log has been deleted; the oldest go when all logs together exceed {}",
                job.id,
                if client.home.is_service { "their owner's max_logs" } else { "logs.total" }
            );
        }
        if let (JobState::Queued, Some(reason)) = (job.state, &job.reason) {
            output::notice(&format!("job {} is waiting: {reason}", job.id));
        }
        let mut reader = Reader::new(path);
        let mut last_pass = !self.follow || job.state.is_final();
        loop {
            while let Some(piece) = reader.next_piece()? {
                match piece {
                    Piece::Text(text) => output::bytes(&text)?,
                    Piece::Dropped(size) => output::line(format!(
                        "\n[gpuyard: {size} of output dropped here; logs.per_job sets the cap]"
                    ))?,
                }
            }
            if last_pass {
                return Ok(ExitCode::SUCCESS);
            }
            last_pass = client.has_ended(job.id, FOLLOW_INTERVAL)?;
        }
    }
}
