use std::process::{Command, ExitCode};

use anyhow::{Context, ensure};
use gpuyard_core::text::{count, list, printable};

use super::NodeName;
use crate::cli::output;

/// slurmd gives its health check no PATH.
const USUAL_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

const HELP: &str = "\
Examples:
  gpuyard slurm health --dry-run

It exits 1 if a GPU has failed. It never resumes a node, nor replaces the reason of one that is drained.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Health {
    #[command(flatten)]
    node: NodeName,
    /// Only say what is wrong
    #[arg(long)]
    dry_run: bool,
}

fn scontrol(arguments: &[&str]) -> anyhow::Result<String> {
    let path = std::env::var_os("PATH").unwrap_or_else(|| USUAL_PATH.into());
    let answer = Command::new("scontrol")
        .args(arguments)
        .env("PATH", path)
        .output()
        .context("can't run scontrol; put it on the PATH")?;
    let said = String::from_utf8_lossy(if answer.stderr.is_empty() || answer.status.success() {
        &answer.stdout
    } else {
        &answer.stderr
    });
    ensure!(answer.status.success(), "`scontrol {}` failed: {}", arguments.join(" "), said.trim());
    Ok(said.into_owned())
}

/// From a node's `Gres`, such as `gpu:a100:2(S:0,1),gpu:1,shard:16`.
fn configured_gpus(gres: &str) -> usize {
    let number = |entry: &str| {
        entry.strip_prefix("gpu:")?.split('(').next()?.rsplit(':').next()?.parse::<usize>().ok()
    };
    gres.split(',').filter_map(number).sum()
}

impl Health {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let node = self.node.resolve()?;
        let described = scontrol(&["--oneliner", "show", "node", &node])?;
        let field = |name: &str| {
            described.split_whitespace().find_map(|word| word.strip_prefix(name)).unwrap_or_default()
        };
        let configured = configured_gpus(field("Gres="));
        let faults = match super::read_gpus() {
            Err(fault) => vec![fault.to_string()],
            Ok(inventory) => {
                let found = inventory
                    .devices
                    .iter()
                    .filter(|device| device.kind != gpuyard_core::inventory::DeviceKind::MigParent)
                    .count();
                let missing =
                    (found < configured).then(|| format!("it has {} of {configured}", count(found, "GPU")));
                inventory
                    .devices
                    .iter()
                    .filter_map(|gpu| Some(format!("GPU {} is {}", gpu.label(), gpu.ailment()?)))
                    .chain(missing)
                    .collect()
            }
        };
        if faults.is_empty() {
            return output::line(format!("{node}: no GPU has failed")).map(|()| ExitCode::SUCCESS);
        }
        let reason = printable(&list(faults, 4));
        let fate = if field("State=").contains("DRAIN") {
            "is drained already"
        } else if self.dry_run {
            "would be drained"
        } else {
            scontrol(&[
                "update",
                &format!("NodeName={node}"),
                "State=DRAIN",
                &format!("Reason=gpuyard: {reason}"),
            ])?;
            "is now drained"
        };
        output::line(format!("{node} {fate}: {reason}")).map(|()| ExitCode::FAILURE)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_gpus_are_counted() {
        assert_eq!(super::configured_gpus("gpu:a100:2(S:0,1),gpu:1,shard:a100:16(S:0)"), 3);
        assert_eq!(super::configured_gpus("(null)"), 0);
    }
}
