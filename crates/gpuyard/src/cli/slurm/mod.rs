//! `gpuyard slurm`: what a Slurm admin needs of a GPU node.

mod gres;
mod health;

use std::process::ExitCode;
use std::time::Duration;

use gpuyard_agent::helpers::driver::{self, Reading};

const HELP: &str = "\
Examples:
  gpuyard slurm gres
  gpuyard slurm health --dry-run";

#[derive(clap::Subcommand)]
#[command(after_help = HELP)]
pub enum Slurm {
    /// Print this node's gres.conf, and its line's Gres and Features for slurm.conf
    Gres(gres::Gres),
    /// Drain this node if a GPU has failed or is missing; for HealthCheckProgram
    Health(health::Health),
}

#[derive(clap::Args)]
struct NodeName {
    /// Slurm's name for this node [default: the host's, up to its first dot]
    #[arg(long = "node-name", value_name = "NAME", env = "SLURMD_NODENAME")]
    given: Option<String>,
}

impl NodeName {
    fn resolve(self) -> anyhow::Result<String> {
        let name = self
            .given
            .unwrap_or_else(|| gpuyard_probe::host::name().split('.').next().unwrap_or_default().to_owned());
        // Slurm would take brackets or commas for several nodes.
        let is_one = name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        anyhow::ensure!(is_one && name.len() <= 255, "{name:?} isn't one node's name; give --node-name");
        Ok(name)
    }
}

/// slurmd gives a health check a minute.
fn read_gpus() -> Reading {
    driver::read_once(Duration::from_secs(40), || ())
}

impl Slurm {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Gres(verb) => verb.execute(),
            Self::Health(verb) => verb.execute(),
        }
    }
}
