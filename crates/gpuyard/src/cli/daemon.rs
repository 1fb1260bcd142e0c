use std::process::ExitCode;

use anyhow::Context;
use gpuyard_core::text::{count, printable};
use serde_json::json;

use super::{figures, output};

const HELP: &str = "\
Examples:
  gpuyard daemon status
  gpuyard daemon stop";

#[derive(clap::Subcommand)]
#[command(after_help = HELP)]
pub enum Daemon {
    /// Run the daemon in the foreground
    #[command(after_help = "Examples:\n  gpuyard daemon run\n  sudo gpuyard daemon run --system")]
    Run {
        /// As root: serve every user, each as themselves
        #[arg(long)]
        system: bool,
    },
    /// Stop the daemon; running jobs carry on, and the next command starts it again
    #[command(
        after_help = "Examples:\n  gpuyard daemon stop\n\nNo command starts the system service again; an admin must."
    )]
    Stop {
        /// Give jobs again to GPUs that have had a hardware Xid
        #[arg(long)]
        forget_faults: bool,
    },
    /// Say whether the daemon runs; exit 1 if not
    #[command(after_help = "Examples:\n  gpuyard daemon status\n  gpuyard daemon status --json")]
    Status {
        /// Print the status as an object
        #[arg(long)]
        json: bool,
    },
}

impl Daemon {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Run { system } => gpuyard_agent::daemon::run(system)?,
            Self::Stop { forget_faults } => stop(forget_faults)?,
            Self::Status { json } => return status(json),
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn stop(forget_faults: bool) -> anyhow::Result<()> {
    let mut client = super::client()?;
    // First, since an open `top` starts the next daemon at once. A running one writes it only for a new fault.
    let faults = client.home.faults();
    if forget_faults && faults.exists() {
        std::fs::remove_file(&faults).with_context(|| format!("can't delete {}", faults.display()))?;
    }
    match client.stop()? {
        None => output::notice("no daemon is running"),
        Some(last) if last.running_jobs + last.queued_jobs == 0 => {}
        Some(last) => output::notice(&format!(
            "stopped, leaving {} running and {} queued until {}",
            count(last.running_jobs, "job"),
            last.queued_jobs,
            if last.system { "it is started again" } else { "the next command" }
        )),
    }
    Ok(())
}

fn status(as_json: bool) -> anyhow::Result<ExitCode> {
    let mut client = super::client()?;
    let status = client.status()?;
    let state = client.home.state.to_string_lossy();
    match &status {
        _ if as_json => {
            let mut object = status.as_ref().map_or(Ok(json!({"pid": null})), serde_json::to_value)?;
            object["running"] = status.is_some().into();
            object["state_dir"] = state.into();
            output::json(&object)?;
        }
        None if client.home.is_service => {
            output::line("the system service isn't running; an admin must start it")?
        }
        None => output::line("not running; it starts when a command needs it")?,
        Some(status) => {
            let uptime = figures::whole_seconds(gpuyard_agent::now() - status.started_ms);
            let role = if status.system { ", the system service," } else { "" };
            output::line(format!(
                "gpuyard {}{role} has run for {uptime} as pid {}",
                status.version, status.pid
            ))?;
            output::line(format!(
                "{} running, {} queued",
                count(status.running_jobs, "job"),
                status.queued_jobs
            ))?;
            if let Some(closing) = status.closes_ms {
                output::line(format!("drained for maintenance from {}", super::moment::local(closing)))?;
            }
            output::line(format!("state in {}", printable(&state)))?;
            status
                .problems
                .iter()
                .try_for_each(|problem| output::line(format!("problem: {}", printable(problem))))?;
        }
    }
    Ok(if status.is_some() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
