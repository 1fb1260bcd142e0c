//! The files of nodes and of pods.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::ensure;
use gpuyard_core::simulation::{Ask, Node};
use gpuyard_core::units::{Bytes, MilliCpus};

use super::sheet::{Row, Sheet};

pub const MOST_NODES: u64 = 100_000;
pub const MOST_GPUS_A_NODE: u64 = 64;
pub const MOST_GPUS: u64 = 1_000_000;
const MOST_MODELS: usize = 256;
const MOST_UNITS: u64 = 1_000_000_000;

/// A file's rows, and the name of each.
pub struct Named<T> {
    pub names: Vec<String>,
    pub items: Vec<T>,
}

fn gather<T>(
    sheet: &Sheet,
    name: &'static str,
    read: impl Fn(Row) -> anyhow::Result<T>,
) -> anyhow::Result<Named<T>> {
    let column = sheet.column(name)?;
    sheet.refuse_totals(column)?;
    let items = sheet.rows().map(read).collect::<Result<_, _>>()?;
    let names = sheet.names(column)?;
    sheet.mention_garbled(column);
    Ok(Named { names, items })
}

pub fn nodes(path: &Path) -> anyhow::Result<Named<Node>> {
    let sheet = Sheet::open(path, &["sn", "cpu_milli", "memory_mib", "gpu"], &["model", "performance"])?;
    let [cpus, ram, gpus] = sheet.whole_columns(["cpu_milli", "memory_mib", "gpu"])?;
    let (model, performance) = (sheet.column("model")?, sheet.decimal_column("performance")?);
    let nodes = gather(&sheet, "sn", |row| {
        Ok(Node {
            cpus: MilliCpus(row.whole(cpus, MOST_UNITS)?),
            ram: Bytes::mib(row.whole(ram, MOST_UNITS)?),
            gpus: row.whole(gpus, MOST_GPUS_A_NODE)? as u32,
            model: Some(row.exact_text(model)?.to_owned()).filter(|model| !model.is_empty()),
            performance: row.optional(performance)?.map(|speed| speed.0),
        })
    })?;
    let (path, total) = (path.display(), nodes.items.iter().map(|node| u64::from(node.gpus)).sum::<u64>());
    let models: BTreeSet<_> = nodes.items.iter().map(|node| &node.model).collect();
    ensure!(total > 0, "{path}: no node has a GPU, so there is nothing to allocate");
    ensure!(
        nodes.items.len() as u64 <= MOST_NODES && total <= MOST_GPUS && models.len() <= MOST_MODELS,
        "{path} is past the limit of {MOST_NODES} nodes, {MOST_GPUS} GPUs and {MOST_MODELS} models"
    );
    Ok(nodes)
}

pub fn pods(path: &Path) -> anyhow::Result<Named<Ask>> {
    let sheet =
        Sheet::open(path, &["name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli"], &["gpu_spec"])?;
    let [cpus, ram, gpus, share] =
        sheet.whole_columns(["cpu_milli", "memory_mib", "num_gpu", "gpu_milli"])?;
    let models = sheet.column("gpu_spec")?;
    gather(&sheet, "name", |row| {
        let names = row.exact_text(models)?.split('|').map(str::trim).filter(|name| !name.is_empty());
        let pod = Ask {
            cpus: MilliCpus(row.whole(cpus, MOST_UNITS)?),
            ram: Bytes::mib(row.whole(ram, MOST_UNITS)?),
            gpus: row.whole(gpus, MOST_GPUS)? as u32,
            gpu_milli: row.whole(share, 1000)? as u32,
            models: names.map(str::to_owned).collect(),
        };
        if pod.gpus > 0 && pod.gpu_milli == 0 {
            return Err(row.error("gpu_milli is 0 though num_gpu isn't; write 1000 for whole GPUs"));
        }
        Ok(pod)
    })
}
