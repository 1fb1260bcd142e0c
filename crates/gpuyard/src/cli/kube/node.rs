use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpuyard_agent::helpers::driver::Surveyor;
use gpuyard_agent::helpers::guard;
use gpuyard_core::guard::GuardMode;
use gpuyard_core::inventory::{Inventory, Vendor};
use gpuyard_core::labels::{self, LabelConfig};
use gpuyard_core::units::Millis;
use gpuyard_kube::node::{Cdi, Folders, Sample, Settings};
use gpuyard_kube::{Mode, NodeAgent};

use super::Common;
use crate::cli::exporter::Exporter;
use crate::cli::job_options::positive;
use crate::cli::output;

const TRY_GUARD_EVERY: Duration = Duration::from_secs(60);
const LABEL_EVERY: Duration = Duration::from_secs(60);

const HELP: &str = "\
Examples:
  gpuyard kube node --node-name gpu-7 --listen :9400 --evict-overuse";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Node {
    #[command(flatten)]
    common: Common,
    /// How pods get their GPUs: classic or dra
    #[arg(long, default_value = "classic")]
    mode: Mode,
    /// Kubernetes' name for this node
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    node_name: String,
    /// The kubelet's --root-dir
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// The node takes this many GPU containers for each GPU
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..=100))]
    shares: u32,
    /// Hand GPUs over only as CDI devices of this kind, or of `any`, or with `none` never [default: if a spec has them]
    #[arg(long, value_name = "KIND", num_args = 0..=1, default_missing_value = "nvidia.com/gpu")]
    cdi: Option<Cdi>,
    /// When pods are held to their shares: auto (after a self-test), always or never
    #[arg(long, value_name = "WHEN", default_value_t)]
    guard: GuardMode,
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
        anyhow::ensure!(
            self.mode == Mode::Classic || self.cdi != Some(Cdi::Never),
            "DRA hands GPUs over only by CDI; leave --cdi out"
        );
        let settings = Settings {
            mode: self.mode,
            node: self.node_name,
            kubelet_dir: self.kubelet_dir,
            shares: self.shares,
            cdi: self.cdi.unwrap_or(Cdi::IfFound),
            report_every: self.report_every.as_duration(),
            evicts_overuse: self.evict_overuse,
        };
        let agent = Arc::new(NodeAgent::start(self.common.into(), settings)?);
        let mut guard = PodGuard { mode: self.guard, tried: None, said: None };
        if !self.no_labels {
            let agent = agent.clone();
            std::thread::Builder::new().spawn(move || keep_labels(&agent))?;
        }
        self.exporter.serve(|snapshot, monitor| {
            let inventory = monitor.inventory().cloned().unwrap_or_default();
            let unusable = match inventory.vendor {
                _ if inventory.devices.is_empty() => Some("it has no GPU, or no driver"),
                Vendor::Amd => Some("gpuyard gives pods only NVIDIA's GPUs"),
                Vendor::Nvidia => None,
            };
            let problem = snapshot.metrics.driver_problem.clone().or(unusable.map(str::to_owned));
            let consumers = snapshot.jobs.iter().chain(&snapshot.processes).cloned().collect();
            if problem.is_none() {
                guard.tend(&agent, &inventory);
            }
            let figures = agent.observe(Sample {
                devices: inventory.devices,
                driver_version: inventory.driver_version,
                problem,
                consumers,
            });
            snapshot.pods = figures.pods;
            monitor.counted = Some(figures.counted).filter(|counted| !counted.is_empty());
        })
    }
}

struct PodGuard {
    mode: GuardMode,
    tried: Option<Instant>,
    said: Option<Result<PathBuf, String>>,
}

impl PodGuard {
    /// It tries until the guard is installed, since the self-test may have to wait for a GPU.
    fn tend(&mut self, agent: &NodeAgent, inventory: &Inventory) {
        if matches!(self.said, Some(Ok(_)))
            || self.tried.is_some_and(|tried| tried.elapsed() < TRY_GUARD_EVERY)
        {
            return;
        }
        self.tried = Some(Instant::now());
        let installed = guard::pods::install(self.mode, &Folders::default().state, inventory);
        agent.set_guard(installed.clone().ok());
        match &installed {
            _ if self.said.as_ref() == Some(&installed) => {}
            Ok(_) => output::notice("pods that get their GPUs by CDI are guarded"),
            Err(cause) => output::notice(&format!("pods go without the guard, since {cause}")),
        }
        self.said = Some(installed);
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
