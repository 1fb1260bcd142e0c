//! The waste that comes of a node's CPUs and RAM being out of proportion to its free GPUs.

use super::{GpuRequest, Table};
use crate::placement::room::Shape;
use crate::units::{Bytes, MilliCpus};

/// For the GPUs that would go unfed if requests of one shape filled the node.
const STARVED: f32 = 0.5;
/// A node is sent the lighter requests when it is short, so it needs only this much of what they ask on average.
const NEEDED_PART: f32 = 0.9;
/// For the GPUs of a node that is too short for the next request.
const SHUT_OUT: f32 = 0.5;
/// For spare CPUs that are too few for the next job without GPUs.
const CPU_SCRAPS: f32 = 0.3;
/// CPUs are spare beyond this many times what the node's usable GPUs need: in effect, once those are gone.
const CPUS_SPOKEN_FOR: f32 = 12.0;

/// CPUs or RAM.
#[derive(Debug, Clone, Default)]
struct Resource {
    /// The mean need of one GPU.
    per_gpu: f32,
    /// The fraction of GPUs unfed, by the amount free for each.
    starved: Table<65>,
    /// The fraction of requests that don't fit, by the amount free.
    shut_out: Table<257>,
}

impl Resource {
    fn learn(gpu_requests: &[GpuRequest], need: impl Fn(&Shape) -> f32) -> Self {
        let sum = |term: &dyn Fn(&GpuRequest) -> f32| {
            gpu_requests.iter().map(|request| request.count * term(request)).sum::<f32>()
        };
        let (requests, gpus) = (sum(&|_| 1.0), sum(&|request| request.size));
        let per_gpu = sum(&|request| need(request.shape)) / gpus;
        if per_gpu.is_nan() || per_gpu == 0.0 {
            return Self::default();
        }
        let unfed = |request: &GpuRequest, free: f32| {
            request.size * (1.0 - free * request.size / (NEEDED_PART * need(request.shape))).max(0.0)
        };
        let shut_out = Table::tail_sums(
            per_gpu / 64.0,
            gpu_requests.iter().map(|request| (need(request.shape), request.count / requests)),
        );
        Self {
            per_gpu,
            starved: Table::new(per_gpu / 16.0, |free| sum(&|request| unfed(request, free)) / gpus),
            shut_out,
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct HostWaste {
    cpus: Resource,
    ram: Resource,
    /// By the spare CPUs.
    scraps: Table<257>,
}

impl HostWaste {
    pub(super) fn learn(gpu_requests: &[GpuRequest], demand: &[(&Shape, f32)]) -> Self {
        let cpus = Resource::learn(gpu_requests, |shape| shape.cpus.0 as f32);
        let ram = Resource::learn(gpu_requests, |shape| shape.ram.0 as f32);
        let requests: f32 = demand.iter().map(|(_, count)| count).sum();
        let without_gpus: Vec<_> = demand.iter().filter(|(shape, _)| shape.gpus == 0).collect();
        let scrap = |spare: f32| {
            let too_large = without_gpus.iter().filter(|(shape, _)| shape.cpus.0 as f32 > spare);
            too_large.map(|(_, count)| count).sum::<f32>() / requests * spare / cpus.per_gpu
        };
        let scraps =
            if cpus.per_gpu > 0.0 { Table::new(cpus.per_gpu / 16.0, scrap) } else { Table::default() };
        Self { cpus, ram, scraps }
    }

    #[inline]
    pub fn waste(&self, cpus: MilliCpus, ram: Bytes, gpus: f32) -> f32 {
        // Signed integers convert in one instruction.
        let (cpus, ram) = (cpus.0.min(1 << 62) as i64 as f32, ram.0.min(1 << 62) as i64 as f32);
        let scraps = CPU_SCRAPS * self.scraps.below(cpus - CPUS_SPOKEN_FOR * self.cpus.per_gpu * gpus);
        if gpus < 1e-3 {
            return scraps;
        }
        let each = 1.0 / gpus;
        let starved = self.cpus.starved.between(cpus * each).max(self.ram.starved.between(ram * each));
        let shut_out = self.cpus.shut_out.below(cpus).max(self.ram.shut_out.below(ram));
        scraps + gpus * (STARVED * starved + SHUT_OUT * shut_out * shut_out)
    }
}
