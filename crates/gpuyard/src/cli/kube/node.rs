use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use gpuyard_agent::helpers::driver::Surveyor;
use gpuyard_core::inventory::Vendor;
use gpuyard_core::labels::{self, LabelConfig};
use gpuyard_core::units::Millis;
use gpuyard_kube::node::{Handover, NodeAgent, Sample, Settings};

use super::Common;
use crate::cli::exporter::Exporter;
use crate::cli::job_options::positive;
use crate::cli::output;

const LABEL_EVERY: Duration = Duration::from_secs(60);

const HELP: &str = "\
Examples:
  gpuyard kube node --node-name gpu-7 --listen :9400 --evict-overuse";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Node {
    #[command(flatten)]
    common: Common,
    /// Kubernetes' name for this node
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    node_name: String,
    /// The kubelet's --root-dir
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// The node takes this many GPU containers for each GPU
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..=100))]
    shares: u32,
    /// Hand GPUs over as CDI devices of this kind, and not by NVIDIA_VISIBLE_DEVICES
    #[arg(long, value_name = "KIND", num_args = 0..=1, default_missing_value = "nvidia.com/gpu")]
    cdi: Option<String>,
    /// Publish changes in the GPUs' use at most this often
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = positive::<Millis>)]
    report_every: Millis,
    /// Evict a pod that uses more GPU memory than it asked for
    #[arg(long)]
    evict_overuse: bool,
    /// Leave the node's labels alone
    #[arg(long)]
    no_labels: bool,
    #[command(flatten)]
    exporter: Exporter,
}

impl Node {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let settings = Settings {
            node: self.node_name,
            kubelet_dir: self.kubelet_dir,
            shares: self.shares,
            handover: self.cdi.map_or(Handover::Variable, Handover::Cdi),
            report_every: self.report_every.as_duration(),
            evicts_overuse: self.evict_overuse,
        };
        let agent = NodeAgent::start(self.common.into(), settings)?;
        if !self.no_labels {
            let agent = agent.clone();
            std::thread::Builder::new().spawn(move || keep_labels(&agent))?;
        }
        self.exporter.serve(|snapshot, monitor| {
            let inventory = monitor.inventory().cloned().unwrap_or_default();
            let unusable = match inventory.vendor {
                _ if inventory.devices.is_empty() => Some("it has no GPU, or no driver"),
                Vendor::Amd => Some("gpuyard's device plugin hands over only NVIDIA's GPUs"),
                Vendor::Nvidia => None,
            };
            let problem = snapshot.metrics.driver_problem.clone().or(unusable.map(str::to_owned));
            let consumers = snapshot.jobs.iter().chain(&snapshot.processes).cloned().collect();
            snapshot.pods = agent.observe(Sample { devices: inventory.devices, problem, consumers });
        })
    }
}

/// A pass that fails leaves the last one's labels.
fn keep_labels(agent: &NodeAgent) {
    let mut config = LabelConfig::default();
    config.extra_labels = true;
    config.timestamp = false;
    let (mut surveyor, mut complaint) = (Surveyor::default(), None);
    loop {
        let mut pass =
            || anyhow::Ok(labels::all(&surveyor.survey(&config, LABEL_EVERY)?, &config, 0)?.labels);
        let problem = pass()
            .map(|labels| agent.set_labels(labels))
            .err()
            .map(|error| format!("the labels are as they were: {error}"));
        if problem != complaint
            && let Some(problem) = &problem
        {
            output::notice(problem);
        }
        complaint = problem;
        std::thread::sleep(LABEL_EVERY);
    }
}
