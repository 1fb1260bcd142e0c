use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use gpuyard_core::units::Millis;
use gpuyard_kube::extender;

use super::{Common, Scheduling};

const HELP: &str = "\
Examples:
  gpuyard kube scheduler --kubeconfig ~/.kube/config

It serves /filter, /prioritize, /bind, /healthz, /readyz and /metrics.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Scheduler {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    scheduling: Scheduling,
    /// Where to listen, which must be loopback
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9401")]
    listen: SocketAddr,
    /// How long a node stays locked for a pod that its kubelet doesn't take
    #[arg(long, value_name = "DURATION", default_value = "15s")]
    lock_time: Millis,
    /// Only ask the extender that runs, and exit 0 if it is well
    #[arg(long, value_parser = ["healthz", "readyz"])]
    probe: Option<String>,
}

impl Scheduler {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        if let Some(path) = self.probe {
            let is_well = extender::probe(self.listen, &format!("/{path}"))
                .with_context(|| format!("no extender answers on {}", self.listen))?;
            ensure!(is_well, "the extender is still reading the cluster");
        } else {
            crate::cli::exporter::exit_on_signals()?;
            let Scheduling { scheduler_name, metrics } = self.scheduling;
            let metrics = metrics.map(|address| address.0);
            let settings = extender::Settings {
                address: self.listen,
                metrics,
                scheduler_name,
                lock_time: self.lock_time,
            };
            extender::run(self.common.into(), settings)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
