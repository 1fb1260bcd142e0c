use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use gpuyard_agent::client::Batch;
use gpuyard_agent::sys::invocation::is_on_path;
use gpuyard_api::invocation::{Command, Context};
use gpuyard_api::protocol::Point;
use gpuyard_core::job::{ARRAY_MARK, JobId};
use gpuyard_core::raw::Raw;
use gpuyard_core::sweep::Axis;
use gpuyard_core::text::{count, list, printable};

use super::job_options::JobOptions;
use super::script::{self, Script};
use super::servers::submission::{Destination, Parcel};
use super::{output, output_path, sweep, table};

const HELP: &str = "\
Examples:
  id=$(gpuyard submit --gpus 2 --time 8h -- torchrun --nproc-per-node 2 train.py)
  gpuyard submit --mem 8G --group lr --each lr=1e-3,3e-4 --name lr-{lr} -- python train.py --lr {lr}
  gpuyard submit --from commands.txt --group ablation --max-running 3
  gpuyard submit --script train.sbatch

`gpuyard logs -f $id` follows a job's output, and `gpuyard wait --group lr` waits for a sweep.";

const USAGE: &str = "\
gpuyard submit [OPTIONS] -- <COMMAND>...
       gpuyard submit [OPTIONS] --from <FILE>
       gpuyard submit [OPTIONS] --script <FILE> [-- <ARGUMENT>...]";

#[derive(clap::Args)]
#[command(after_help = HELP, override_usage = USAGE)]
pub struct Submit {
    #[command(flatten)]
    job: JobOptions,
    /// Queue each line of this file as a shell command, all or none; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["command", "each"])]
    from: Option<PathBuf>,
    /// Queue a copy of this script, with the options in its #SBATCH and #GPUYARD lines
    #[arg(long, value_name = "FILE", conflicts_with = "from")]
    script: Option<PathBuf>,
    /// Queue a job for each value, with it in place of {NAME} in the command and --name; 1..5 is a range, and several
    /// give every combination
    #[arg(long, value_name = "NAME=VALUE,…")]
    each: Vec<Axis>,
    /// Also add the job's output to this file, whole; {id}, {name} and the names of --each are filled in
    #[arg(long, value_name = "PATH")]
    output: Option<OsString>,
    /// Check the jobs and print their commands, but queue nothing
    #[arg(long)]
    dry_run: bool,
    /// Print an array of the jobs, and not their ids
    #[arg(long)]
    json: bool,
    /// The program and its arguments, which no shell reads again
    #[arg(required_unless_present_any = ["from", "script"], trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn exists(program: &Path) -> bool {
    if program.components().count() > 1 {
        return program.exists();
    }
    is_on_path(program, std::env::var_os("PATH").as_deref())
}

impl Submit {
    pub fn execute(self, destination: Option<&Destination>) -> anyhow::Result<ExitCode> {
        let script = self.script.as_deref().map(Script::read).transpose()?;
        let submit = script.as_ref().map_or(Ok(self), |script| script.options(destination))?;
        match destination {
            Some(destination) => submit.send(script, destination),
            None => submit.queue(script),
        }
    }

    fn send(self, script: Option<Script>, destination: &Destination) -> anyhow::Result<ExitCode> {
        let (is_dry_run, wants_json) = (self.dry_run, self.json);
        let (batch, script) = self.into_batch(script, true)?;
        let parcel = Parcel::new(batch, script)?;
        let division = destination.divide(&parcel)?;
        if !is_dry_run {
            return destination.submit(parcel, division, wants_json);
        }
        for (server, share) in division.into_iter().flatten() {
            output::notice(&format!("{} would go to {}", count(share, "job"), server.label()));
        }
        print_rehearsal(&rehearsals(&parcel.batch), wants_json)
    }

    fn queue(self, script: Option<Script>) -> anyhow::Result<ExitCode> {
        let (is_dry_run, wants_json) = (self.dry_run, self.json);
        let (batch, _) = self.into_batch(script, false)?;
        let mut client = super::client()?;
        // It may still appear before the job starts, so this is no reason to refuse.
        let may_appear = !batch.options.after.is_empty() || !batch.options.after_groups.is_empty();
        let missing = batch
            .command
            .argv
            .first()
            .filter(|program| !may_appear && !exists(program.as_path()))
            .map(Raw::lossy);
        let mention_missing = |job: String| {
            if let Some(program) = &missing {
                let hint = if program.contains(' ') { "; for a shell line, use sh -c '…'" } else { "" };
                output::notice(&format!(
                    "there is no command {program:?} now, so {job} will probably fail{hint}"
                ));
            }
        };
        if is_dry_run {
            mention_missing("the job".to_owned());
            let jobs = rehearsals(&batch);
            client.try_submitting(batch)?;
            return print_rehearsal(&jobs, wants_json);
        }
        let group = batch.options.group.clone();
        let ids = client.submit(batch, None)?;
        mention_missing(format!("job {}", list(ids.first(), 1)));
        if let [first, .., _] = ids[..] {
            let group = group.unwrap_or_else(|| format!("sweep-{first}"));
            output::notice(&format!("queued {} jobs as group {group}", ids.len()));
        }
        if wants_json {
            output::json(&client.show_all(&ids)?)?;
        } else {
            output::line(list(&ids, usize::MAX).replace(", ", "\n"))?;
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Also gives the path of the script's copy.
    fn into_batch(
        mut self,
        script: Option<Script>,
        travels: bool,
    ) -> anyhow::Result<(Batch, Option<PathBuf>)> {
        let is_array = script.as_ref().is_some_and(Script::has_array);
        let mut scripts_own = Context::default();
        let mut copy = None;
        if let Some(script) = script {
            let (command, path) = script.prepare(self.command, &mut self.each, &mut scripts_own)?;
            self.command = command;
            copy = Some(path);
        }
        let named_variables = self.job.env.clone();
        let Batch { request, mut options, mut command, mut context, .. } =
            self.job.resolve(self.command, travels)?;
        for (name, value) in scripts_own.variables {
            context.set(name, value);
        }
        for axis in &self.each {
            let mark = format!("{{{}}}", axis.name());
            let mut named = named_variables.iter();
            anyhow::ensure!(
                !named.any(|word| word.to_string_lossy().contains(&mark)),
                "--env is the same for all the jobs, so {mark} isn't filled in there; start the command with `env NAME={mark}`"
            );
        }
        options.array = is_array.then_some(JobId(0));
        if self.script.is_none() {
            script::mention_unread_directives(&command.argv);
        }
        let mut points = match &self.from {
            Some(path) => sweep::from_file(path, options.name.as_deref())?,
            None if self.each.is_empty() => {
                vec![Point(options.name.clone(), command.argv.clone(), Vec::new())]
            }
            None => sweep::from_grid(&self.each, &command.argv, options.name.as_deref())?,
        };
        if let Some(path) = &self.output {
            output_path::fill(path, &self.each, &mut points, is_array)?;
        }
        if !points.is_empty() {
            Point(options.name, command.argv, options.output) = points.remove(0);
        }
        // A sweep of one gets no group unless it names one, and its job stands for the group.
        if points.is_empty() && options.group.is_none() && (self.from.is_some() || !self.each.is_empty()) {
            options.max_running = None;
            options.notify = options.notify.or(options.notify_group.take());
        }
        Ok((Batch { request, options, command, context, more: points }, copy))
    }
}

#[derive(serde::Serialize)]
struct Rehearsal {
    name: String,
    command: Vec<String>,
    output: Option<String>,
}

fn rehearsals(batch: &Batch) -> Vec<Rehearsal> {
    let words = |words: &[Raw]| words.iter().map(Raw::lossy).collect::<Vec<_>>();
    let rehearsal = |name: &Option<String>, argv: &[Raw], output: &[Raw]| Rehearsal {
        name: name.clone().unwrap_or_else(|| Command::name_of_words(argv)),
        command: words(argv),
        output: (!output.is_empty()).then(|| words(output).join("{id}").replace(ARRAY_MARK, "{array}")),
    };
    let mut jobs = vec![rehearsal(&batch.options.name, &batch.command.argv, &batch.options.output)];
    jobs.extend(batch.more.iter().map(|Point(name, argv, output)| rehearsal(name, argv, output)));
    jobs
}

fn print_rehearsal(jobs: &[Rehearsal], wants_json: bool) -> anyhow::Result<ExitCode> {
    if wants_json {
        output::json(&jobs)?;
    } else {
        let lines: Vec<_> = jobs.iter().map(|job| printable(&table::shell_words(&job.command))).collect();
        output::line(lines.join("\n"))?;
    }
    output::notice(&format!("{} would be queued; this was a dry run", count(jobs.len(), "job")));
    Ok(ExitCode::SUCCESS)
}
