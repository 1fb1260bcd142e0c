use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use gpuyard_core::inventory::{Device, DeviceKind, Vendor};
use gpuyard_core::visibility::Viewpoint;
use gpuyard_probe::slurm::cores_of_sockets;

use super::NodeName;
use crate::cli::output;

const HELP: &str = "\
Examples:
  gpuyard slurm gres --shards 8 >> /etc/slurm/gres.conf";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Gres {
    #[command(flatten)]
    node: NodeName,
    /// Also offer each GPU as this many shards, for jobs that share it
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1000))]
    shards: Option<u32>,
    /// Where the device files are
    #[arg(long, value_name = "DIR", default_value = "/dev")]
    dev: PathBuf,
}

/// "NVIDIA A100-SXM4-80GB" is `a100-sxm4-80gb`, which is part of the name that Slurm's own detection gives, as it demands.
fn kind(gpu: &Device) -> String {
    let name = gpu.name.as_deref().unwrap_or("unknown").to_lowercase();
    let name = ["nvidia ", "amd "].iter().find_map(|maker| name.strip_prefix(maker)).unwrap_or(&name);
    name.chars().map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' }).collect()
}

/// `0-15,32-47`.
fn ranges(numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|one, next| one + 1 == *next);
    runs.map(|run| if let [first, .., last] = run { format!("{first}-{last}") } else { run[0].to_string() })
        .collect::<Vec<_>>()
        .join(",")
}

fn nvlinks(gpu: &Device, peer: &Device) -> u32 {
    gpu.links.iter().find(|link| link.peer == peer.index).and_then(|link| link.nvlinks).unwrap_or(0)
}

fn link(gpu: &Device, peer: &Device) -> String {
    if peer.index == gpu.index { "-1".to_owned() } else { nvlinks(gpu, peer).to_string() }
}

impl Gres {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let (node, inventory) = (self.node.resolve()?, super::read_gpus()?);
        ensure!(!inventory.devices.is_empty(), "this machine has no GPU; if it should, try `gpuyard doctor`");
        let mut gpus = Vec::new();
        for gpu in inventory.devices.iter().filter(|device| !device.is_mig_instance()) {
            let index = gpu.index;
            ensure!(
                gpu.kind != DeviceKind::MigParent,
                "GPU {index} is in MIG mode; for that, use Slurm's AutoDetect=nvml"
            );
            ensure!(
                gpu.ailment().is_none(),
                "GPU {index} is {}, so the file would be wrong; repair it first",
                gpu.ailment().unwrap_or_default()
            );
            gpus.push((
                gpu.minor.with_context(|| format!("the driver names no device file for GPU {index}"))?,
                gpu,
            ));
        }
        // Slurm numbers a GPU by the place of the -1 in its Links, and puts that number in a job's mask.
        let numbering = Viewpoint::default().numbering(&inventory);
        gpus.sort_by_key(|(_, gpu)| numbering.iter().position(|known| known.index == gpu.index));
        let (file, flags) = match inventory.vendor {
            Vendor::Nvidia => ("nvidia", "nvidia_gpu_env"),
            Vendor::Amd => ("dri/renderD", "amd_gpu_env"),
        };
        let is_linked = gpus.iter().any(|(_, gpu)| gpus.iter().any(|(_, peer)| nvlinks(gpu, peer) > 0));
        let (mut lines, mut shards, mut counts, mut features) =
            (Vec::new(), Vec::new(), BTreeMap::<_, u32>::new(), BTreeSet::new());
        for (minor, gpu) in &gpus {
            let file = format!("File={}{minor}", self.dev.join(file).display());
            let cores = cores_of_sockets(Path::new("/"), gpu.cpus.as_deref().unwrap_or_default());
            let cores = if cores.is_empty() { String::new() } else { format!(" Cores={}", ranges(&cores)) };
            let links: Vec<_> = gpus.iter().map(|(_, peer)| link(gpu, peer)).collect();
            lines.push(format!(
                "NodeName={node} Name=gpu Type={} {file}{cores} Links={} Flags={flags}",
                kind(gpu),
                links.join(",")
            ));
            shards
                .extend(self.shards.map(|count| format!("NodeName={node} Name=shard Count={count} {file}")));
            *counts.entry(kind(gpu)).or_default() += 1;
            features.extend(
                [kind(gpu)].into_iter().chain(
                    gpu.memory.map(|memory| {
                        format!("gpu_{}gb", (memory.total.0 as f64 / (1 << 30) as f64).round())
                    }),
                ),
            );
        }
        features.extend(
            is_linked.then(|| if inventory.vendor == Vendor::Amd { "xgmi" } else { "nvlink" }.to_owned()),
        );
        features.extend(inventory.cuda_version.map(|version| format!("cuda_{}", version / 1000)));
        let all_shards = self.shards.map(|each| format!("shard:{}", each as usize * gpus.len()));
        let offered: Vec<_> =
            counts.iter().map(|(kind, count)| format!("gpu:{kind}:{count}")).chain(all_shards).collect();
        let heading = [
            format!("# In slurm.conf: GresTypes=gpu{}", if self.shards.is_some() { ",shard" } else { "" }),
            format!(
                "# and on the line of NodeName={node}: Gres={} Features={}",
                offered.join(","),
                Vec::from_iter(features).join(",")
            ),
        ];
        output::line(heading.into_iter().chain(lines).chain(shards).collect::<Vec<_>>().join("\n"))?;
        Ok(ExitCode::SUCCESS)
    }
}
