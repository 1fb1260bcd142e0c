mod group;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{bail, ensure};
use gpuyard_agent::formats::home::Home;
use gpuyard_agent::formats::logs::{self, LastLines, MOST_LINES, Reader};
use gpuyard_api::view::JobView;
use gpuyard_core::job::{JobId, JobState};
use gpuyard_core::units::Bytes;

use super::output;

const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);

const HELP: &str = "\
Examples:
  gpuyard logs 12
  gpuyard logs -n 20 12
  gpuyard logs -f --group lr";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Logs {
    /// The job's id
    #[arg(required_unless_present = "group", conflicts_with = "group")]
    id: Option<JobId>,
    /// Every job of this group, with its id before each line
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Keep printing until the job ends
    #[arg(short, long)]
    follow: bool,
    /// Only the last N lines, with progress bars as a terminal would leave them
    #[arg(short = 'n', long, value_name = "N", value_parser = line_count, allow_negative_numbers = true)]
    lines: Option<usize>,
}

fn line_count(text: &str) -> Result<usize, String> {
    let count = text.trim().parse().ok().filter(|count| *count <= MOST_LINES);
    count.ok_or_else(|| format!("it must be a whole number from 0 to {MOST_LINES}"))
}

impl Logs {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        super::servers::follow_link()?;
        match (self.id, &self.group) {
            (Some(id), _) => self.print_job(id)?,
            (None, Some(name)) => group::print(name, self.lines, self.follow)?,
            (None, None) => bail!("name a job, or a --group"),
        }
        Ok(ExitCode::SUCCESS)
    }

    fn print_job(&self, id: JobId) -> anyhow::Result<()> {
        let mut client = super::client()?;
        let mut job = client.show(id)?;
        let path = locate(&client.home, &job)?;
        if let (JobState::Queued, Some(reason)) = (job.state, &job.reason) {
            output::notice(&format!("job {id} is waiting: {reason}"));
        }
        let follows = self.follow && !job.state.is_final();
        let mut reader = match self.lines {
            Some(count) => {
                let LastLines { lines, is_open, reader } = logs::last_lines(&path, count, Bytes(u64::MAX))?;
                let mut text: String = lines.iter().flat_map(|line| [line, "\n"]).collect();
                if is_open && follows {
                    text.pop();
                }
                output::bytes(text.as_bytes())?;
                reader
            }
            None => Reader::new(path),
        };
        if self.lines.is_none() || follows {
            print_rest(&mut reader)?;
        }
        if follows {
            while !client.has_ended(id, FOLLOW_INTERVAL)? {
                print_rest(&mut reader)?;
            }
            print_rest(&mut reader)?;
            // It may have been forgotten already, and then there is no more to say.
            job = client.show(id).unwrap_or(job);
        }
        final_mark(&job).map_or(Ok(()), |mark| output::line(format!("\n{mark}")))
    }
}

fn print_rest(reader: &mut Reader) -> anyhow::Result<()> {
    while let Some(piece) = reader.next_piece()? {
        output::bytes(&piece.into_bytes())?;
    }
    Ok(())
}

/// A disk that stayed full to the end had no room for this in the log itself.
fn final_mark(job: &JobView) -> Option<String> {
    Some(format!("[gpuyard: {} of output lost here, because it could not be written]", job.unwritten_bytes?))
}

/// Where a job's log is, or why it has none.
pub fn locate(home: &Home, job: &JobView) -> anyhow::Result<PathBuf> {
    super::show::refuse_if_redacted(job, "log")?;
    let id = job.id;
    ensure!(!job.foreground, "job {id} was started with `gpuyard run`, so its output went to that terminal");
    ensure!(!job.adopted, "job {id} was adopted, so its output goes where it always did");
    let path = home.of_user(job.uid).log(id);
    if job.state.is_final() && job.log_bytes > Some(Bytes::ZERO) && !logs::exists(&path) {
        let cause =
            job.warnings.iter().rev().find_map(|warning| warning.strip_prefix("its log has been deleted"));
        bail!("job {id}'s log has been deleted{}", cause.unwrap_or_default());
    }
    Ok(path)
}
