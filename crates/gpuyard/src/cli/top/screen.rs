//! Dividing the screen, and its first and last lines.

use gpuyard_core::metrics::{self, GpuMetrics};
use gpuyard_core::text::count;
use gpuyard_core::units::{Bytes, Millis};
use ratatui::Frame;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;

use super::canvas::{BOLD, FAINT, FAULT, HEADING, PLAIN, Pen, WARNING, take_bottom, take_top};
use super::state::{Mode, State};
use super::{gpus, jobs, pages};
use crate::cli::figures::{self, amount, flow, size};

const OLD_AFTER: Millis = Millis::seconds(4);
const LEAST_CHART: usize = 7;
const MOST_CHART: usize = 14;

pub fn draw(frame: &mut Frame, state: &mut State) {
    let (mut area, buffer) = (frame.area(), frame.buffer_mut());
    header(buffer, take_top(&mut area, 1), state);
    footer(buffer, take_bottom(&mut area, 1), state);
    if let Some(alarm) = alarm(state) {
        Pen::new(buffer, take_top(&mut area, 1), 0).put(&alarm, FAULT);
    }
    match state.mode {
        Mode::Help => pages::help(buffer, area, state),
        Mode::Details => pages::details(buffer, area, state),
        Mode::Log(job, owner) => pages::log(buffer, area, state, job, owner),
        Mode::Gpus => gpus::page(buffer, area, state),
        Mode::Jobs | Mode::Filtering | Mode::Confirming(_) => overview(buffer, area, state),
    }
}

pub fn devices(state: &State) -> Vec<&GpuMetrics> {
    state.look.snapshot.iter().flat_map(|snapshot| metrics::devices(&snapshot.metrics.gpus)).collect()
}

fn overview(buffer: &mut Buffer, mut area: Rect, state: &mut State) {
    let (rows, mut firsts) = (state.rows(), state.firsts);
    gpus::panel(buffer, &mut area, state);
    let spare = usize::from(area.height).saturating_sub(jobs::lines_wanted(&rows));
    if spare > LEAST_CHART && !devices(state).is_empty() {
        let selected = state.selection(&rows).and_then(|at| rows[at].usage?.gpus.first());
        gpus::charts(
            buffer,
            take_top(&mut area, (spare - 1).min(MOST_CHART)),
            state,
            selected.map(|on| on.index),
        );
    }
    jobs::lists(buffer, area, state, &rows, &mut firsts);
    state.firsts = firsts;
}

fn alarm(state: &State) -> Option<String> {
    let metrics = &state.look.snapshot.as_ref()?.metrics;
    let age = gpuyard_agent::now() - Millis(metrics.system.timestamp_ms);
    let old =
        (age > OLD_AFTER).then(|| format!("stale: these figures are {} old", figures::whole_seconds(age)));
    // A GPU's own line has room for only the start of this, and a grid for none.
    let faults: Vec<_> = metrics
        .gpus
        .iter()
        .filter_map(|gpu| Some(format!("GPU {}: {}", gpu.index, gpu.problem.as_ref()?)))
        .collect();
    old.or(metrics.driver_problem.clone()).or((!faults.is_empty()).then(|| faults.join("; ")))
}

fn header(buffer: &mut Buffer, area: Rect, state: &State) {
    let mut pen = Pen::new(buffer, area, 0);
    let Some(metrics) = state.look.snapshot.as_ref().map(|snapshot| &snapshot.metrics) else {
        pen.put("gpuyard: waiting for the first reading…", FAINT);
        return;
    };
    let (system, ram) = (&metrics.system, metrics.memory.as_ref());
    pen.put(&crate::cli::table::shortened(&gpuyard_probe::host::name(), 16), HEADING);
    let pressure = ram.map(|ram| ram.pressure_score).filter(|score| *score >= 0.05);
    let parts = [
        ("CPU", amount(system.cpu_utilization, "%"), PLAIN),
        (
            "RAM",
            ram.map(|ram| {
                format!(
                    "{}/{}",
                    size(Bytes::mib(ram.allocated_memory_mb)),
                    size(Bytes::mib(ram.total_memory_mb))
                )
            }),
            PLAIN,
        ),
        ("pressure", pressure.map(|score| format!("{score:.2}")), WARNING),
        ("net", flow(system.network_bandwidth_mbps), PLAIN),
        ("disk", flow(system.disk_io_mbps), PLAIN),
        ("power", amount(system.power_watts, "W"), PLAIN),
        ("driver", metrics.driver_version.clone(), PLAIN),
    ];
    for (name, value, style) in parts {
        if let Some(value) = value.filter(|value| name.len() + value.len() + 3 <= pen.room().into()) {
            pen.skip(2).put(name, FAINT).skip(1).put(&value, style);
        }
    }
}

fn footer(buffer: &mut Buffer, area: Rect, state: &State) {
    let mut pen = Pen::new(buffer, area, 0);
    let keys: &[(&str, &str)] = match (state.mode, &state.message) {
        (Mode::Confirming(id), _) => {
            let job = state.look.jobs.iter().find(|job| job.id == id);
            let name =
                job.map_or("which has ended".to_owned(), |job| crate::cli::table::shortened(&job.name, 24));
            pen.put(&format!("Cancel job {id} ({name})?"), FAULT).skip(2);
            &[("y", "yes"), ("n", "no")]
        }
        (Mode::Filtering, _) => {
            pen.put("filter: ", HEADING).put(&state.filter, PLAIN).put("▏", BOLD).skip(2);
            &[("enter", "keep"), ("esc", "clear")]
        }
        (_, Some(message)) => {
            pen.put(message, WARNING);
            &[]
        }
        (Mode::Jobs, _) if !state.filter.is_empty() => {
            pen.put(&format!("filter: {} ({})", state.filter, count(state.rows().len(), "row")), WARNING)
                .skip(2);
            &[("esc", "clear"), ("l", "log"), ("c", "cancel"), ("?", "help"), ("q", "quit")]
        }
        (Mode::Jobs, _) => &[
            ("enter", "details"),
            ("l", "log"),
            ("c", "cancel"),
            ("s", "sort"),
            ("/", "filter"),
            ("g", "GPUs"),
            ("?", "help"),
            ("q", "quit"),
        ],
        (Mode::Gpus, _) => {
            &[("↑↓", "choose"), ("+-", "time span"), ("g", "jobs"), ("?", "help"), ("q", "quit")]
        }
        _ => &[("↑↓", "scroll"), ("esc", "back")],
    };
    for (key, action) in keys {
        pen.put(key, HEADING).skip(1).put(action, FAINT).skip(2);
    }
}
