//! `gpuyard report`, and the forms that it shares with `profile`.

pub mod html;
pub mod text;
mod trace;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use gpuyard_core::job::{JobId, JobState};
use gpuyard_core::phases::ring::Ring;
use gpuyard_core::phases::{Report, timeline};
use gpuyard_core::unhooked;

use super::output;

pub const NOTHING_SEEN: &str = "the hook needs Python 3.9 or later, started without -I, -E or -S and in the job's environment, \
    and GPUYARD_HOOK not 0; frameworks other than PyTorch and JAX mark their phases with `import gpuyard`";

#[derive(clap::Args)]
pub struct Files {
    /// Write the report as JSON
    #[arg(long, value_name = "FILE")]
    json_out: Option<PathBuf>,
    /// Write it as one web page, with a timeline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the last 4,096 phases of each rank for Perfetto or chrome://tracing
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

impl Files {
    /// So that a mistyped folder is found before a long run, not after it.
    pub fn check(&self) -> anyhow::Result<()> {
        for path in [&self.json_out, &self.html, &self.trace].into_iter().flatten() {
            anyhow::ensure!(!path.is_dir(), "can't write {}: it is a folder; name a file", path.display());
            let folder =
                path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
            rustix::fs::access(if path.exists() { path } else { folder }, rustix::fs::Access::WRITE_OK)
                .with_context(|| format!("can't write {}", path.display()))?;
        }
        Ok(())
    }

    pub fn write(&self, title: &str, report: &Report, rings: &[Ring]) -> anyhow::Result<()> {
        let lanes = timeline::lanes(rings);
        let write = |path: &Option<PathBuf>, contents: &dyn Fn() -> anyhow::Result<String>| match path {
            Some(path) => std::fs::write(path, contents()? + "\n")
                .with_context(|| format!("can't write {}", path.display())),
            None => Ok(()),
        };
        let results = [
            write(&self.json_out, &|| Ok(serde_json::to_string_pretty(report)?)),
            write(&self.html, &|| Ok(html::page(title, report, &lanes))),
            write(&self.trace, &|| Ok(trace::events(rings, &lanes).to_string())),
        ];
        results.into_iter().collect()
    }
}

const HELP: &str = "\
Examples:
  gpuyard report 12
  gpuyard report 12 --html report.html";

#[derive(clap::Args)]
#[command(after_help = HELP, override_usage = "gpuyard report [OPTIONS] <ID>\n       gpuyard report [OPTIONS] --merge <DIR>")]
pub struct ShowReport {
    /// The job's id
    #[arg(required_unless_present = "merge")]
    id: Option<JobId>,
    /// Instead of a job, the tasks that `profile` has left in this folder under `srun`
    #[arg(long, value_name = "DIR", conflicts_with = "id")]
    merge: Option<PathBuf>,
    /// Print the report as an object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    files: Files,
}

impl ShowReport {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let Some(id) = self.id else {
            let folder = super::profile::ranks::Folder(self.merge.unwrap_or_default());
            let rings = folder.merge()?;
            let report = Report::of(&rings);
            self.files.write(&folder.0.to_string_lossy(), &report, &rings)?;
            return print(&report, self.json);
        };
        let mut client = super::client()?;
        let job = client.show(id)?;
        super::show::refuse_if_redacted(&job, "report")?;
        let rings = gpuyard_agent::helpers::hook::recorded(&client.home, job.id, job.uid);
        let mut report = Report::of(&rings);
        if let Some(reason) =
            job.warnings.iter().rfind(|warning| warning.starts_with(unhooked::WARNING_START))
        {
            report.notes.push(reason.clone());
        } else if rings.is_empty() {
            report.notes.push(
                if job.state == JobState::Queued { "it hasn't started" } else { NOTHING_SEEN }.to_owned(),
            );
        }
        self.files.write(&format!("job {}: {}", job.id, job.name), &report, &rings)?;
        print(&report, self.json)
    }
}

pub fn print(report: &Report, as_json: bool) -> anyhow::Result<ExitCode> {
    let printed = match as_json {
        true => output::json(report),
        false => output::line(text::whole(report, output::width(std::io::stdout()))),
    };
    printed.map(|()| ExitCode::SUCCESS)
}
