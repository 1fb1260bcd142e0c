use std::process::ExitCode;

use comfy_table::{Cell, Color};
use gpuyard_api::view::GpuView;
use gpuyard_core::inventory::{DeviceLabel, Vendor};
use gpuyard_core::text::list;

use super::table::{self, cell, optional};
use super::{figures, output};

const HELP: &str = "\
Examples:
  gpuyard gpus
  gpuyard gpus --json

ROOM is the largest --mem that is neither booked nor used.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Gpus {
    /// Print an array of GPUs, with their topology
    #[arg(long)]
    json: bool,
}

impl Gpus {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let gpus = super::client()?.gpus()?;
        if self.json {
            output::json(&gpus)?;
            return Ok(ExitCode::SUCCESS);
        }
        let viewpoint = gpuyard_agent::sys::invocation::viewpoint();
        let vendors = gpus.first().map_or(vec![Vendor::Nvidia, Vendor::Amd], |gpu| vec![gpu.vendor]);
        match vendors.into_iter().flat_map(|vendor| viewpoint.masks(vendor)).next() {
            Some((variable, mask)) if gpus.is_empty() => {
                output::notice(&format!("no GPU is visible with {variable}={mask:?}, so jobs run on the CPU"))
            }
            Some((variable, mask)) => {
                output::notice(&format!("{variable}={mask} limits this list, and your jobs"))
            }
            None if gpus.is_empty() => {
                output::notice("no GPU found, so jobs run on the CPU; if there is one, try `gpuyard doctor`")
            }
            None => {}
        }
        self.print(&gpus).map(|()| ExitCode::SUCCESS)
    }

    pub fn print(&self, gpus: &[GpuView]) -> anyhow::Result<()> {
        if self.json {
            return output::json(&gpus);
        }
        if gpus.is_empty() {
            return Ok(());
        }
        let is_merged = gpus.iter().any(|gpu| gpu.server.is_some());
        let rows = gpus.iter().flat_map(|gpu| {
            let parts = [gpu].into_iter().chain(&gpu.mig_instances);
            parts.map(|part| gpu.server.iter().map(cell).chain(row(part)).collect())
        });
        let header = ["SERVER", "GPU", "NAME", "USED", "ROOM", "BUSY", "HELD BY"];
        table::print(&header[usize::from(!is_merged)..], rows)
    }
}

fn row(gpu: &GpuView) -> Vec<Cell> {
    let name = gpu.name.as_deref().map(|name| figures::model(name, gpu.mig_slot.is_some()));
    let reservation = gpu.reserved_for.map(|job| format!("reserved for job {job}"));
    let owners = list(reservation.iter().chain(gpu.owners.iter().map(|owner| &owner.label)), 8);
    let notes = gpu
        .problem
        .iter()
        .chain(&gpu.concerns)
        .cloned()
        .chain(gpu.reservation.as_ref().map(super::reserve::brief))
        .chain(gpu.held_idle.then(|| figures::idleness(gpu.idle_ms)));
    let holders = optional(
        Some(owners)
            .filter(|owners| !owners.is_empty())
            .into_iter()
            .chain(notes)
            .reduce(|all, note| format!("{all}; {note}")),
    );
    let holders = match gpu.problem {
        Some(_) => holders.fg(Color::DarkRed),
        None if gpu.held_idle || !gpu.concerns.is_empty() => holders.fg(Color::DarkYellow),
        None => holders,
    };
    let open = gpu.problem.is_none() && gpu.mig_instances.is_empty();
    vec![
        cell(DeviceLabel { index: gpu.index, mig: gpu.mig_slot }),
        optional(name.map(|name| table::shortened(name, 24))),
        optional(gpu.memory.as_ref().map(|memory| format!("{}/{}", memory.used_bytes, memory.total_bytes))),
        optional(gpu.memory.as_ref().filter(|_| open).map(|memory| memory.available_bytes)),
        optional(gpu.utilization_percent.map(|percent| format!("{percent}%"))),
        holders,
    ]
}
