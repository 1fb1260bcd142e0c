use std::path::PathBuf;
use std::process::ExitCode;

use gpuyard_agent::formats::config::Address;
use gpuyard_kube::Mode;
use gpuyard_kube::webhook::{self, Settings};

use super::{Common, Scheduling};

const HELP: &str = "\
Examples:
  gpuyard kube webhook --certificate /etc/gpuyard/tls

It serves /mutate and /healthz over HTTPS.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Webhook {
    #[command(flatten)]
    common: Common,
    /// How pods get their GPUs: classic or dra
    #[arg(long, default_value = "classic")]
    mode: Mode,
    /// Where to listen
    #[arg(long, value_name = "ADDR", default_value = ":9443")]
    listen: Address,
    /// The folder that has tls.crt and tls.key
    #[arg(long, value_name = "DIR")]
    certificate: PathBuf,
    #[command(flatten)]
    scheduling: Scheduling,
}

impl Webhook {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        crate::cli::exporter::exit_on_signals()?;
        let Self { common, mode, listen, certificate, scheduling: Scheduling { scheduler_name, metrics } } =
            self;
        let metrics = metrics.map(|address| address.0);
        webhook::run(
            common.into(),
            Settings { mode, address: listen.0, metrics, certificate, scheduler_name },
        )?;
        Ok(ExitCode::SUCCESS)
    }
}
