use std::collections::BTreeSet;
use std::path::PathBuf;

use gpuyard_core::placement::Policy;
use gpuyard_core::simulation::pack::{self, Packing};
use gpuyard_core::simulation::{Ask, Location, Node};
use gpuyard_core::text::{count, list};
use serde::Serialize;

use super::number::Decimal;
use super::plot::{self, Panel};
use super::trace::{self, Named};
use super::{Report, write_csv};
use crate::cli::output;
use crate::cli::table::{self, cell};

const HELP: &str = "\
Examples:
  gpuyard simulate pack --nodes nodes.csv --pods pods.csv --policy default,fgd,best-fit";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Pack {
    /// CSV with sn, cpu_milli, memory_mib and gpu; optionally model and performance
    #[arg(long, value_name = "FILE")]
    nodes: PathBuf,
    /// CSV with name, cpu_milli, memory_mib, num_gpu and gpu_milli, in order of arrival; optionally gpu_spec
    #[arg(long, value_name = "FILE")]
    pods: PathBuf,
    /// One or more of default, best-fit, fgd, round-robin, least-loaded, best-score, weighted and affinity
    #[arg(long, value_delimiter = ',', default_value = "default")]
    policy: Vec<Policy>,
    /// Allow this many moves of running pods for each pod that has arrived
    #[arg(long, value_name = "X", default_value = "0", allow_negative_numbers = true)]
    moves_per_pod: Decimal,
    /// Write where the first policy put each pod: name,node,gpus
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Write the first policy's moves: before,name,node,gpus
    #[arg(long, value_name = "FILE")]
    moves_out: Option<PathBuf>,
    #[command(flatten)]
    report: Report,
}

#[derive(Serialize)]
struct Summary {
    policy: Policy,
    /// Percent of the GPUs. Absent if demand never comes to 100% of them.
    allocated_at_100: Option<f64>,
    allocated_at_end: f64,
    demand_at_end: f64,
    pods: usize,
    placed: usize,
    cpu_only_pods: usize,
    cpu_only_placed: usize,
    moves: usize,
    cpu_seconds: f64,
}

impl Pack {
    pub fn execute(self) -> anyhow::Result<()> {
        super::check_outputs(&[&self.nodes, &self.pods], &[&self.out, &self.moves_out, &self.report.plot])?;
        let (nodes, pods) = (trace::nodes(&self.nodes)?, trace::pods(&self.pods)?);
        warn_of_hopeless_pods(&nodes.items, &pods.items);
        let (mut summaries, mut curves) = (Vec::new(), Vec::new());
        for policy in self.report.policies(&self.policy, &[Policy::Default, Policy::Fgd, Policy::BestFit]) {
            let (packing, cpu_seconds) = super::measured(policy, pods.items.len(), |step| {
                pack::run(&nodes.items, &pods.items, policy, self.moves_per_pod.as_f64(), step)
            });
            if summaries.is_empty() {
                self.write_files(&nodes, &pods, &packing)?;
            }
            let curve = packing.curve(&nodes.items, &pods.items);
            summaries.push(Summary::new(policy, &pods.items, &packing, &curve, cpu_seconds));
            curves.push((policy.to_string(), curve));
        }
        if let Some(path) = &self.report.plot {
            super::write(path, plot::svg(&[idle_despite_demand(curves)])?)?;
        }
        if self.report.json { output::json(&summaries) } else { print(&summaries) }
    }

    fn write_files(&self, nodes: &Named<Node>, pods: &Named<Ask>, packing: &Packing) -> anyhow::Result<()> {
        let cells = |at: &Location| {
            (nodes.names[at.node].clone(), at.gpus.iter().map(u32::to_string).collect::<Vec<_>>().join("|"))
        };
        if let Some(path) = &self.out {
            let rows = pods.names.iter().zip(&packing.placements).map(|(name, at)| {
                let (node, gpus) = at.as_ref().map(cells).unwrap_or_default();
                [name.clone(), node, gpus]
            });
            write_csv(path, ["name", "node", "gpus"], rows)?;
        }
        if let Some(path) = &self.moves_out {
            let rows = packing.moves.iter().map(|moved| {
                let (node, gpus) = cells(&moved.to);
                [pods.names[moved.before].clone(), pods.names[moved.pod].clone(), node, gpus]
            });
            write_csv(path, ["before", "name", "node", "gpus"], rows)?;
        } else if self.out.is_some() && !packing.moves.is_empty() {
            output::notice(
                "--out has only each pod's first place; add --moves-out for the moves that followed",
            );
        }
        Ok(())
    }
}

fn warn_of_hopeless_pods(nodes: &[Node], pods: &[Ask]) {
    let known: BTreeSet<_> = nodes.iter().filter_map(|node| node.model.as_ref()).collect();
    let largest = nodes.iter().map(|node| node.gpus).max().unwrap_or(0);
    let too_wide = pods.iter().filter(|pod| pod.gpus > largest).count();
    if too_wide > 0 {
        output::notice(&format!("no node has enough GPUs for {}", count(too_wide, "pod")));
    }
    let homeless =
        pods.iter().filter(|pod| pod.gpus > 0 && !pod.models.iter().any(|model| known.contains(model)));
    let unknown: BTreeSet<_> = homeless.flat_map(|pod| &pod.models).collect();
    if !unknown.is_empty() {
        output::notice(&format!(
            "some pods ask only for models that no node has ({}); names must match exactly",
            list(unknown, 5)
        ));
    }
}

/// Policies differ only near the end, and by a few points, so this shows that part and that gap.
fn idle_despite_demand(curves: Vec<(String, Vec<(f64, f64)>)>) -> Panel {
    let gap = |(arrived, allocated): (f64, f64)| (arrived, arrived.min(100.0) - allocated);
    let lines = curves.into_iter().map(|(name, curve)| {
        let from = curve.last().map_or(0.0, |(arrived, _)| (arrived / 2.0).min(70.0));
        (name, curve.into_iter().filter(|(arrived, _)| *arrived >= from).map(gap).collect())
    });
    Panel {
        title: "GPUs left idle while pods are turned away (lower is better)".to_owned(),
        x_label: "GPUs asked for so far (% of the cluster)",
        y_label: "% of the cluster",
        lines: lines.collect(),
    }
}

impl Summary {
    fn new(policy: Policy, pods: &[Ask], packing: &Packing, curve: &[(f64, f64)], cpu_seconds: f64) -> Self {
        let cpu_only = pods.iter().zip(&packing.placements).filter(|(pod, _)| pod.gpus == 0);
        let (demand_at_end, allocated_at_end) = curve.last().copied().unwrap_or_default();
        Self {
            policy,
            allocated_at_100: pack::allocation_at_100(curve),
            allocated_at_end,
            demand_at_end,
            pods: pods.len(),
            placed: packing.placements.iter().flatten().count(),
            cpu_only_pods: cpu_only.clone().count(),
            cpu_only_placed: cpu_only.filter(|(_, at)| at.is_some()).count(),
            moves: packing.moves.len(),
            cpu_seconds,
        }
    }
}

fn print(summaries: &[Summary]) -> anyhow::Result<()> {
    let percent = |value: f64| format!("{value:.2}%");
    let rows = summaries.iter().map(|run| {
        vec![
            cell(run.policy),
            table::optional(run.allocated_at_100.map(percent)),
            cell(percent(run.allocated_at_end)),
            cell(format!("{}/{}", run.placed, run.pods)),
            cell(format!("{}/{}", run.cpu_only_placed, run.cpu_only_pods)),
            cell(run.moves),
        ]
    });
    table::print(&["POLICY", "ALLOCATED AT 100%", "AT THE END", "PLACED", "CPU-ONLY", "MOVES"], rows)?;
    match summaries.first().filter(|run| run.allocated_at_100.is_none()).map(|run| run.demand_at_end) {
        Some(demand @ ..100.0) => output::notice(&format!(
            "these pods ask for only {demand:.1}% of the GPUs; policies differ most on a full cluster"
        )),
        Some(_) => output::notice(
            "one pod takes the demand from under 99.5% to over 100.5%, so there is no figure at 100%",
        ),
        None => {}
    }
    Ok(())
}
