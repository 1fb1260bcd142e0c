//! The time of one choice among 8 devices. `cargo bench --bench select`
//!
//! It uses this machine's GPUs if there are 8, so that live readings are in play, and described devices otherwise.

use std::hint::black_box;
use std::io::Write;
use std::sync::Arc;
use std::time::Instant;

use gpuyard::SelectionStrategy::{Affinity, BestScore, LeastLoaded, RoundRobin};
use gpuyard::{GpuDevice, LoadBalancer};

const CALLS: u32 = 200_000;

fn median_nanoseconds<T>(call: impl Fn() -> T) -> u128 {
    let mut rounds = [(); 11].map(|()| {
        let begun = Instant::now();
        for _ in 0..CALLS {
            drop(black_box(call()));
        }
        (begun.elapsed() / CALLS).as_nanos()
    });
    rounds.sort_unstable();
    rounds[rounds.len() / 2]
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (kind, devices) = match GpuDevice::discover()? {
        found if found.len() == 8 => ("discovered", found),
        _ => (
            "described",
            (0..8).map(|index| Arc::new(GpuDevice::new(index, "simulated", 80 << 30))).collect(),
        ),
    };
    let mut out = std::io::stdout();
    writeln!(out, "| 8 {kind} devices | ns |\n|---|---:|")?;
    for strategy in [RoundRobin, LeastLoaded, BestScore, Affinity] {
        let balancer = LoadBalancer::new(devices.clone(), strategy);
        for index in 0..8 {
            balancer.register_workload(index, 1 << 30, (index * 5 % 8) as f32 / 8.0, 0)?;
        }
        writeln!(
            out,
            "| `select_device`, {strategy:?} | {} |",
            median_nanoseconds(|| balancer.select_device())
        )?;
        if strategy == Affinity {
            writeln!(out, "| `select_weighted` | {} |", median_nanoseconds(|| balancer.select_weighted()))?;
        }
    }
    Ok(())
}
