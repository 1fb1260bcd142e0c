use std::process::ExitCode;
use std::time::Duration;

use gpuyard_agent::formats::config::{Address, HostLabel};
use gpuyard_agent::monitor::exporter::Server;
use gpuyard_agent::monitor::{Latest, StandaloneMonitor};
use gpuyard_api::metrics::Snapshot;

use super::output;

const HELP: &str = "\
Examples:
  gpuyard exporter
  gpuyard exporter --listen :9400 --dcgm

It serves /metrics and /health until it is stopped, and needs no daemon.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Exporter {
    /// Where to listen; :9400 is every interface
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9400")]
    listen: Address,
    /// Serve dcgm-exporter's default metrics too
    #[arg(long)]
    dcgm: bool,
    /// Their label for the host's name: Hostname, or hostname as in newer releases
    #[arg(long, value_name = "LABEL", default_value_t, requires = "dcgm")]
    dcgm_host_label: HostLabel,
}

/// As a container's first process it would otherwise ignore these.
pub fn exit_on_signals() -> std::io::Result<()> {
    for signal in [signal_hook::consts::SIGTERM, signal_hook::consts::SIGINT] {
        signal_hook::flag::register_conditional_shutdown(signal, 0, std::sync::Arc::new(true.into()))?;
    }
    Ok(())
}

impl Exporter {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        self.serve(|_, _| ())
    }

    /// `complete` sees each sample before it is served.
    pub fn serve(
        self,
        mut complete: impl FnMut(&mut Snapshot, &mut StandaloneMonitor),
    ) -> anyhow::Result<ExitCode> {
        exit_on_signals()?;
        let latest = Latest::default();
        let server = Server::start(&self.listen, self.dcgm.then_some(self.dcgm_host_label), latest.clone())?;
        output::notice(&format!("serving http://{}/metrics", server.address));
        let (mut monitor, mut problem) = (StandaloneMonitor::new(true, output::notice), None);
        loop {
            let mut snapshot = monitor.next_sample(Duration::from_secs(1));
            complete(&mut snapshot, &mut monitor);
            if snapshot.metrics.driver_problem != problem {
                problem = snapshot.metrics.driver_problem.clone();
                output::notice(problem.as_deref().unwrap_or("the GPU driver works again"));
            }
            latest.publish(snapshot);
        }
    }
}
