//! `gpuyard kube`: the components that the Helm chart runs.

mod node;
mod rebalance;
mod scheduler;
mod webhook;

use std::path::PathBuf;
use std::process::ExitCode;

use gpuyard_agent::formats::config::Address;
use gpuyard_kube::Cluster;

const HELP: &str = "\
Examples:
  gpuyard kube rebalance --dry-run --kubeconfig ~/.kube/config

The Helm chart runs them.";

#[derive(clap::Subcommand)]
#[command(after_help = HELP)]
pub enum Kube {
    /// On each GPU node: the device plugin or the DRA driver, the labels and the exporter
    Node(node::Node),
    /// Beside a kube-scheduler: the extender that chooses each pod's GPUs
    Scheduler(scheduler::Scheduler),
    /// Evict pods that have opted in, to make room for waiting pods and to empty failed GPUs
    Rebalance(rebalance::Rebalance),
    /// Send unchanged GPU pods to the scheduler, or under DRA steer them to the best GPUs
    Webhook(webhook::Webhook),
}

#[derive(clap::Args)]
struct Common {
    /// Credentials, outside a pod
    #[arg(long, value_name = "FILE", env = "KUBECONFIG")]
    kubeconfig: Option<PathBuf>,
    /// Where gpuyard keeps its records
    #[arg(long, value_name = "NAME", env = "POD_NAMESPACE", default_value = "gpuyard")]
    namespace: String,
    /// What pods ask for; nvidia.com/gpu leaves existing pods' requests as they are
    #[arg(long, value_name = "NAME", default_value = "gpuyard.io/gpu")]
    resource: String,
}

#[derive(clap::Args)]
struct Scheduling {
    /// What pods give as their schedulerName
    #[arg(long, value_name = "NAME", default_value = "gpuyard")]
    scheduler_name: String,
    /// Serve /metrics here; :9402 is every interface
    #[arg(long, value_name = "ADDR")]
    metrics: Option<Address>,
}

impl From<Common> for Cluster {
    fn from(Common { kubeconfig, namespace, resource }: Common) -> Self {
        Self { kubeconfig, namespace, resource }
    }
}

impl Kube {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        gpuyard_agent::sys::logging::init();
        match self {
            Self::Node(verb) => verb.execute(),
            Self::Scheduler(verb) => verb.execute(),
            Self::Rebalance(verb) => verb.execute(),
            Self::Webhook(verb) => verb.execute(),
        }
    }
}
