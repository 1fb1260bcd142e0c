use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use gpuyard_agent::sys::invocation::is_on_path;
use gpuyard_api::protocol::Point;
use gpuyard_core::raw::Raw;
use gpuyard_core::sweep::Axis;
use gpuyard_core::text::list;

use super::job_options::JobOptions;
use super::{output, output_path, sweep};

const HELP: &str = "\
Examples:
  id=$(gpuyard submit --gpus 2 --time 8h -- torchrun --nproc-per-node 2 train.py)
  gpuyard submit --mem 8G --group lr --each lr=1e-3,3e-4 --name lr-{lr} -- python train.py --lr {lr}
  gpuyard submit --from commands.txt --group ablation --max-running 3

`gpuyard logs -f $id` follows a job's output, and `gpuyard wait --group lr` waits for a sweep.";

#[derive(clap::Args)]
#[command(after_help = HELP, override_usage = "gpuyard submit [OPTIONS] -- <COMMAND>...\n       gpuyard submit [OPTIONS] --from <FILE>")]
pub struct Submit {
    #[command(flatten)]
    job: JobOptions,
    /// Queue each line of this file as a shell command, all or none; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["command", "each"])]
    from: Option<PathBuf>,
    /// Queue a job for each value, with it in place of {NAME} in the command and --name; several give every combination
    #[arg(long, value_name = "NAME=VALUE,…")]
    each: Vec<Axis>,
    /// Also add the job's output to this file, whole; {id}, {name} and the names of --each are filled in
    #[arg(long, value_name = "PATH")]
    output: Option<OsString>,
    /// The program and its arguments, which no shell reads again
    #[arg(required_unless_present = "from", trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn exists(program: &Path) -> bool {
    if program.components().count() > 1 {
        return program.exists();
    }
    is_on_path(program, std::env::var_os("PATH").as_deref())
}

impl Submit {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let (request, mut options, mut command) = self.job.resolve(self.command)?;
        let mut points = match &self.from {
            Some(path) => sweep::from_file(path, options.name.as_deref())?,
            None if self.each.is_empty() => {
                vec![Point(options.name.clone(), command.argv.clone(), Vec::new())]
            }
            None => sweep::from_grid(&self.each, &command.argv, options.name.as_deref())?,
        };
        if let Some(path) = &self.output {
            output_path::fill(path, &self.each, &mut points)?;
        }
        if !points.is_empty() {
            Point(options.name, command.argv, options.output) = points.remove(0);
        }
        // A sweep of one gets no group unless it names one, and its job stands for the group.
        if points.is_empty() && options.group.is_none() && (self.from.is_some() || !self.each.is_empty()) {
            options.max_running = None;
            options.notify = options.notify.or(options.notify_group.take());
        }
        let group = options.group.clone();
        // It may still appear before the job starts, so this is no reason to refuse.
        let missing = command
            .argv
            .first()
            .filter(|program| {
                options.after.is_empty() && options.after_groups.is_empty() && !exists(program.as_path())
            })
            .map(Raw::lossy);
        let ids = super::client()?.submit(request, options, command, points)?;
        if let Some((program, id)) = missing.zip(ids.first()) {
            let hint = if program.contains(' ') { "; for a shell line, use sh -c '…'" } else { "" };
            output::notice(&format!(
                "there is no command {program:?} now, so job {id} will probably fail{hint}"
            ));
        }
        if let [first, .., _] = ids[..] {
            output::notice(&format!(
                "queued {} jobs as group {}",
                ids.len(),
                group.unwrap_or_else(|| format!("sweep-{first}"))
            ));
        }
        output::line(list(&ids, usize::MAX).replace(", ", "\n"))?;
        Ok(ExitCode::SUCCESS)
    }
}
