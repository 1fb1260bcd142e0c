//! Replaying a workload through the scheduler, on nodes that exist only as numbers.

pub mod pack;
pub mod queue;

use crate::inventory::{Device, DeviceKey, Memory};
use crate::job::{JobId, MoveMethod};
use crate::ledger::Account;
use crate::moves::Movable;
use crate::request::{Host, Needs};
use crate::scheduler::{Grant, Scheduler, Settings};
use crate::units::{Bytes, MilliCpus, Millis};

/// A share is booked in thousandths of a GPU, so a simulated GPU has a thousand units of memory.
const MILLI_GPU: Bytes = Bytes::mib(1);

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Node {
    pub cpus: MilliCpus,
    pub ram: Bytes,
    pub gpus: u32,
    pub model: Option<String>,
    /// The speed of its GPUs, in any unit.
    pub performance: Option<u64>,
}

/// What a pod or a job of a trace asks for.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Ask {
    pub cpus: MilliCpus,
    pub ram: Bytes,
    pub gpus: u32,
    /// Thousandths of each GPU.
    pub gpu_milli: u32,
    pub models: Vec<String>,
}

impl Ask {
    fn needs(&self) -> Needs {
        let shares = self.gpus > 0 && self.gpu_milli < 1000;
        Needs {
            gpus: self.gpus,
            mem: shares.then_some(Bytes(MILLI_GPU.0 * u64::from(self.gpu_milli))),
            models: if self.gpus > 0 { self.models.clone() } else { Vec::new() },
            cpus: self.cpus,
            ram: self.ram,
            books_compute: true,
            exact_models: true,
            ..Needs::default()
        }
    }

    pub fn milli_gpus(&self) -> u64 {
        u64::from(self.gpus) * u64::from(self.gpu_milli)
    }
}

/// A node by its position in the list, and devices by their index on it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Location {
    pub node: usize,
    pub gpus: Vec<u32>,
}

/// A scheduler that knows the nodes in a fixed shuffled order. Ties go to the first node, and lists of nodes are
/// usually sorted by kind, which would make a policy look better or worse than it is.
struct SimulatedCluster {
    scheduler: Scheduler,
    positions: Vec<usize>,
}

impl SimulatedCluster {
    fn new(nodes: &[Node], settings: Settings) -> Self {
        let mut positions: Vec<usize> = (0..nodes.len()).collect();
        positions.sort_by_cached_key(|position| crate::placement::spread::scramble(*position as u64));
        let mut scheduler = Scheduler::default();
        scheduler.configure(settings);
        for (number, node) in positions.iter().map(|position| &nodes[*position]).enumerate() {
            let host = Host {
                under_pressure: false,
                cpus: node.cpus,
                ram: node.ram,
                ram_available: None,
                max_running: usize::MAX,
                max_unbooked: usize::MAX,
            };
            scheduler.observe_host(number, host);
            scheduler.observe(number, (0..node.gpus).map(|index| empty_gpu(node, number, index)).collect());
        }
        Self { scheduler, positions }
    }

    fn locate(&self, grant: &Grant) -> Location {
        let granted = self.scheduler.pools()[grant.node].gpus_of(grant);
        let gpus = granted.map(|(_, gpu)| gpu.account.device.index).collect();
        Location { node: self.positions[grant.node], gpus }
    }
}

/// A simulated job as the planner sees it. It has opted in to moves by restart, which can cross nodes.
fn movable(job: JobId, needs: Needs, started: Millis) -> Movable {
    Movable { job, priority: 0, means: MoveMethod::Restart, needs, bytes: Bytes::ZERO, started }
}

fn empty_gpu(node: &Node, number: usize, index: u32) -> Account {
    let total = Bytes(MILLI_GPU.0 * 1000);
    let memory = Some(Memory { total, reserved: None, free: total, unified: false });
    let device =
        Device { index, name: node.model.clone(), memory, core_mhz: node.performance, ..Device::default() };
    Account {
        key: DeviceKey(format!("{number}/{index}")),
        device,
        holders: Vec::new(),
        outside: Bytes::ZERO,
        taken: false,
        drained: false,
        withheld: false,
    }
}
