//! `metrics --since`.

use comfy_table::Cell;
use gpuyard_agent::formats::history;
use gpuyard_agent::formats::home::Home;
use gpuyard_core::metrics::history::{Point, resample};
use gpuyard_core::units::{Bytes, Millis};

use super::figures::{self, amount, flow, size};
use super::moment::Moment;
use super::output;
use super::table::{self, cell, optional};

/// What the other columns take.
const BESIDE_THE_GRAPH: u16 = 36;

pub fn show(since: Moment, as_json: bool) -> anyhow::Result<()> {
    let now = gpuyard_agent::now();
    let span = match since {
        Moment::Relative(span) => span,
        Moment::Absolute(moment) => figures::whole_seconds(now - moment.min(now)),
    };
    anyhow::ensure!(span > Millis(0), "--since must be before now");
    let points = history::read(&Home::locate()?.history(), now - span);
    if points.is_empty() {
        output::notice(&format!(
            "nothing was recorded in the last {span}; the daemon records while it runs, and `gpuyard ps` starts it"
        ));
    }
    match points.first() {
        _ if as_json => output::json(&points),
        Some(first) => describe(&points, first.start().max(now - span), now, span),
        None => Ok(()),
    }
}

fn describe(points: &[Point], from: Millis, to: Millis, asked: Millis) -> anyhow::Result<()> {
    let width =
        output::width(std::io::stdout()).unwrap_or(80).saturating_sub(BESIDE_THE_GRAPH).clamp(10, 120);
    let all = Point::merge(points);
    // With no `full`, a graph is scaled to its own highest point.
    let row = |name: String,
               full: Option<f32>,
               peak: Option<u64>,
               value: &dyn Fn(&Point) -> Option<f32>,
               shown: fn(f32) -> Option<String>| {
        let (mean, highest) = (value(&all)?, points.iter().filter_map(value).reduce(f32::max)?);
        let heights = resample(points, from, to, width.into(), value);
        let graph: String = heights
            .into_iter()
            .map(|height| figures::block(height.map(|it| it / full.unwrap_or(highest).max(1e-6))))
            .collect();
        Some(vec![
            cell(name),
            optional(shown(mean)),
            optional(shown(peak.map_or(highest, |peak| peak as f32))),
            Cell::new(graph),
        ])
    };
    let percent = |value| amount(Some(value), "%");
    let megabytes = |value: f32| Some(size(Bytes::mib(value as u64)));
    let watts = |value| amount(Some(value), "W");
    let mut rows = vec![
        row("CPU".into(), Some(100.0), None, &|it| it.system.cpu_utilization, percent),
        row(
            "RAM".into(),
            all.memory_total_mb.map(|total| total as f32),
            all.memory_peak_mb,
            &|it| Some(it.system.memory_usage_mb? as f32),
            megabytes,
        ),
        row("network".into(), None, None, &|it| it.system.network_bandwidth_mbps, |rate| flow(Some(rate))),
        row("disk".into(), None, None, &|it| it.system.disk_io_mbps, |rate| flow(Some(rate))),
        row("power".into(), None, None, &|it| it.system.power_watts, watts),
    ];
    for gpu in &all.gpus {
        let index = gpu.index;
        rows.push(row(
            format!("GPU {index} busy"),
            Some(100.0),
            None,
            &|it| it.gpu(index)?.utilization_percent,
            percent,
        ));
        rows.push(row(
            format!("GPU {index} memory"),
            gpu.memory_total_mb.map(|total| total as f32),
            gpu.memory_peak_mb,
            &|it| Some(it.gpu(index)?.memory_mb? as f32),
            megabytes,
        ));
    }
    let covered = figures::whole_seconds(to - from);
    let title = if covered < figures::whole_seconds(asked) {
        format!("THE LAST {covered}, ALL THAT IS RECORDED")
    } else {
        format!("THE LAST {asked}")
    };
    table::print(&["", "MEAN", "PEAK", &title], rows.into_iter().flatten())
}
