use std::process::ExitCode;

use comfy_table::{Cell, Color};
use gpuyard_agent::monitor::StandaloneMonitor;
use gpuyard_api::metrics::Snapshot;
use gpuyard_core::metrics::usage::Consumer;
use gpuyard_core::metrics::{GpuMetrics, devices};
use gpuyard_core::units::{Bytes, Millis};

use super::figures::{self, amount, flow, size};
use super::moment::Moment;
use super::table::{self, cell, optional};
use super::{history, output};

const HELP: &str = "\
Examples:
  gpuyard metrics
  gpuyard metrics --since 1h
  gpuyard metrics --watch --interval 5s >> readings.jsonl";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct ShowMetrics {
    /// Print an object with `system`, `memory`, `gpus`, `jobs` and `processes`; with --since, an array of points
    #[arg(long)]
    json: bool,
    /// Go on until interrupted, with one line of JSON for each reading
    #[arg(long)]
    watch: bool,
    /// The time over which rates are measured, from 100ms to 1h
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = interval)]
    interval: Millis,
    /// Show what the daemon has recorded from this long ago, such as 1h or 7d, or from this date
    #[arg(long, value_name = "WHEN", conflicts_with_all = ["watch", "interval"], allow_hyphen_values = true)]
    since: Option<Moment>,
}

fn interval(text: &str) -> anyhow::Result<Millis> {
    let interval = text.parse()?;
    anyhow::ensure!((Millis(100)..=Millis::seconds(3600)).contains(&interval), "it must be from 100ms to 1h");
    Ok(interval)
}

impl ShowMetrics {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        if let Some(since) = self.since {
            return history::show(since, self.json).map(|()| ExitCode::SUCCESS);
        }
        let (mut monitor, interval) =
            (StandaloneMonitor::new(false, output::notice), self.interval.as_duration());
        monitor.next_sample(interval);
        loop {
            let snapshot = monitor.next_sample(interval);
            if self.watch {
                output::line(serde_json::to_string(&snapshot)?)?;
                continue;
            }
            if let Some(problem) = &snapshot.metrics.driver_problem {
                output::notice(problem);
            }
            if self.json { output::json(&snapshot) } else { describe(&snapshot) }?;
            return Ok(ExitCode::SUCCESS);
        }
    }
}

fn describe(Snapshot { metrics, jobs, processes, .. }: &Snapshot) -> anyhow::Result<()> {
    let (system, memory) = (&metrics.system, metrics.memory.as_ref());
    let host = [
        amount(system.cpu_utilization, "%"),
        memory.map(|ram| {
            format!("{}/{}", Bytes::mib(ram.allocated_memory_mb), Bytes::mib(ram.total_memory_mb))
        }),
        memory.map(|ram| format!("{:.2}", ram.pressure_score)),
        flow(system.network_bandwidth_mbps),
        flow(system.disk_io_mbps),
        amount(system.temperature_celsius, "°C"),
        amount(system.power_watts, "W"),
    ];
    table::print(
        &["CPU", "RAM", "PRESSURE", "NETWORK", "DISK", "HOTTEST", "POWER"],
        [host.map(optional).into()],
    )?;
    if !metrics.gpus.is_empty() {
        output::line("")?;
        let rows = devices(&metrics.gpus).map(gpu_row);
        table::print(&["GPU", "NAME", "BUSY", "MEMORY", "HEAT", "POWER", "HEALTH"], rows)?;
    }
    if !(jobs.is_empty() && processes.is_empty()) {
        output::line("")?;
        let header = ["WHO", "USER", "GPU", "MEMORY", "BUSY", "CPU", "RAM", "I/O", "ENERGY", "NAME"];
        table::print(&header, jobs.iter().chain(processes).map(consumer_row))?;
    }
    Ok(())
}

fn gpu_row(gpu: &GpuMetrics) -> Vec<Cell> {
    vec![
        cell(figures::label(gpu)),
        optional(gpu.name.as_ref().map(|name| figures::model(name, gpu.mig_slot.is_some()))),
        optional(amount(gpu.utilization_percent, "%")),
        optional(figures::in_use(gpu)),
        optional(amount(gpu.sensors.temperature_celsius, "°C")),
        optional(amount(gpu.sensors.power_watts, "W")),
        match figures::trouble(gpu) {
            Some((text, is_fault)) => {
                cell(text).fg(if is_fault { Color::DarkRed } else { Color::DarkYellow })
            }
            None => cell("ok"),
        },
    ]
}

fn consumer_row(who: &Consumer) -> Vec<Cell> {
    let notes = [
        who.name.clone(),
        (who.job.is_some() && !who.own).then(|| "in another queue".to_owned()),
        figures::origin(who),
        who.held_idle.then(|| figures::idleness(who.totals.idle_ms)),
    ];
    let notes = optional(notes.into_iter().flatten().reduce(|all, note| format!("{all}, {note}")));
    let columns = [
        who.job.map(|id| format!("job {id}")).or(who.pid.map(|pid| format!("pid {pid}"))),
        who.user.clone(),
        figures::places(who),
        who.gpu_memory_bytes.map(size),
        amount(who.gpu_utilization_percent, "%"),
        figures::cores(who.cpu_cores),
        who.ram_bytes.map(size),
        figures::traffic(who),
        // All that is known of anything else is this one second.
        figures::energy(&who.totals).filter(|_| who.own),
    ];
    columns
        .into_iter()
        .map(optional)
        .chain([if who.held_idle { notes.fg(Color::DarkYellow) } else { notes }])
        .collect()
}
