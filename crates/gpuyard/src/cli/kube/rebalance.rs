use std::process::ExitCode;

use gpuyard_core::text::printable;
use gpuyard_core::units::Millis;
use gpuyard_kube::rebalance::{self, Eviction, Settings};

use super::{Common, Scheduling};
use crate::cli::job_options::positive;
use crate::cli::output;

const HELP: &str = "\
Examples:
  gpuyard kube rebalance --dry-run --kubeconfig ~/.kube/config

A pod opts in with the annotation gpuyard.io/evictable: \"true\", and must have a controller.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Rebalance {
    #[command(flatten)]
    common: Common,
    /// Say what one round would evict, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Make a round this often until stopped [default: one round]
    #[arg(long, value_name = "DURATION", value_parser = positive::<Millis>)]
    every: Option<Millis>,
    #[command(flatten)]
    scheduling: Scheduling,
    /// How old a waiting pod must be before pods of its own priority are moved for it
    #[arg(long, value_name = "DURATION", default_value = "1m")]
    patience: Millis,
    /// How long the room is kept for it
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = positive::<Millis>)]
    hold: Millis,
    /// Print each eviction as a line of JSON
    #[arg(long)]
    json: bool,
}

impl Rebalance {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        crate::cli::exporter::exit_on_signals()?;
        let Self { common, dry_run, every, scheduling, patience, hold, json } = self;
        let Scheduling { scheduler_name, metrics } = scheduling;
        let settings = Settings {
            scheduler_name,
            patience,
            hold,
            interval: every.map(Millis::as_duration),
            dry_run,
            metrics: metrics.map(|address| address.0),
        };
        let mut is_quiet = true;
        rebalance::run(common.into(), settings, &mut |eviction| {
            let Eviction { pod, node, reason, .. } = &eviction;
            let sentence = printable(&format!(
                "{} {pod} from {node}, {reason}",
                if dry_run { "would evict" } else { "evicted" }
            ));
            _ = output::line(if json {
                serde_json::to_string(&eviction).unwrap_or_default()
            } else {
                sentence
            });
            is_quiet = false;
        })?;
        if is_quiet {
            output::notice("no eviction would help");
        }
        Ok(ExitCode::SUCCESS)
    }
}
