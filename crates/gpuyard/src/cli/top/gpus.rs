//! The GPUs: a line each where that fits, a grid where it doesn't, and charts of one.

use gpuyard_api::metrics::Snapshot;
use gpuyard_core::metrics::GpuMetrics;
use gpuyard_core::metrics::history::Point;
use gpuyard_core::text::list;
use gpuyard_core::units::{Bytes, Millis};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Style;
use ratatui::widgets::{Block, Sparkline, SparklineBar, Widget};

use super::canvas::{self, BUSY, FAINT, FAULT, HEADING, MEMORY, PLAIN, Pen, WARNING, take_bottom, take_top};
use super::pages;
use super::screen::devices;
use super::state::State;
use crate::cli::figures::{self, amount, size};

const CELL: u16 = 10;

/// The columns that grow with the terminal.
struct Widths {
    name: u16,
    graph: u16,
    bar: u16,
}

impl Widths {
    fn new(total: u16) -> Self {
        let spare = total.saturating_sub(80);
        Self { name: (8 + spare / 5).min(22), graph: (10 + spare / 3).min(60), bar: (8 + spare / 6).min(30) }
    }
}

/// Takes what it needs off the top of `area`, and at most half.
pub fn panel(buffer: &mut Buffer, area: &mut Rect, state: &State) {
    let (gpus, most) = (devices(state), usize::from(area.height / 2));
    let has_no_driver =
        state.look.snapshot.as_ref().is_some_and(|snapshot| snapshot.metrics.driver_problem.is_none());
    if gpus.is_empty() && has_no_driver {
        Pen::new(buffer, take_top(area, 1), 0).put("no GPU found, so jobs run on the CPU", FAINT);
    } else if gpus.len() >= most {
        let across = usize::from(area.width / CELL).max(1);
        grid(buffer, take_top(area, (gpus.len().div_ceil(across) + 1).min(most)), &gpus, across);
    } else if !gpus.is_empty() {
        lines(buffer, take_top(area, gpus.len() + 1), state, &gpus);
    }
}

fn lines(buffer: &mut Buffer, area: Rect, state: &State, gpus: &[&GpuMetrics]) {
    let widths = Widths::new(area.width);
    Pen::new(buffer, area, 0)
        .right(Some("GPU"), 3, HEADING)
        .left("MODEL", widths.name, HEADING)
        .left("BUSY", 4, HEADING)
        .left(&format!("LAST {}", state.window()), widths.graph, FAINT)
        .left("MEMORY", widths.bar + 12, HEADING)
        .left("HEAT", 4, HEADING)
        .left("POWER", 5, HEADING)
        .put("HELD BY", HEADING);
    for (row, gpu) in (1..).zip(gpus) {
        line(&mut Pen::new(buffer, area, row), state, gpu, &widths);
    }
}

fn line(pen: &mut Pen, state: &State, gpu: &GpuMetrics, widths: &Widths) {
    let style = if gpu.stale { FAINT } else { PLAIN };
    let busy = |point: &Point| {
        Some(point.gpu(gpu.index).filter(|_| gpu.mig_slot.is_none())?.utilization_percent? / 100.0)
    };
    let graph: String = state.graph(widths.graph.into(), busy).into_iter().map(figures::block).collect();

    let name = figures::model(gpu.name.as_deref().unwrap_or("unknown"), gpu.mig_slot.is_some());
    let name = first_words(
        if name.len() > widths.name.into() { name.trim_start_matches("MIG ") } else { name },
        widths.name,
    );
    pen.right(Some(figures::label(gpu).to_string()), 3, style)
        .left(name, widths.name, style)
        .right(amount(gpu.utilization_percent, "%"), 4, style)
        .left(&graph, widths.graph, BUSY);
    bar(pen, gpu, widths.bar);
    pen.right(figures::in_use(gpu), 11, style)
        .right(amount(gpu.sensors.temperature_celsius, "°"), 4, style)
        .right(amount(gpu.sensors.power_watts, "W"), 5, style);
    match figures::trouble(gpu) {
        Some((text, true)) => pen.put(&text, FAULT),
        Some(_) if gpu.concerns.is_empty() => pen.put(
            &format!(
                "{}: {}",
                figures::idleness(gpu.idle_ms.map(Millis)),
                holders(state.look.snapshot.as_ref(), gpu)
            ),
            WARNING,
        ),
        Some((text, false)) => pen.put(&text, WARNING),
        None => pen.put(&holders(state.look.snapshot.as_ref(), gpu), PLAIN),
    };
}

/// "A100" says as much as "A100-SX…".
fn first_words(name: &str, width: u16) -> &str {
    let ends = name.match_indices([' ', '-']).map(|(at, _)| at).chain([name.len()]);
    ends.take_while(|end| *end <= width.into()).last().map_or(name, |end| &name[..end])
}

/// What is used, then what is booked beyond that, then the rest.
pub fn bar(pen: &mut Pen, gpu: &GpuMetrics, width: u16) {
    let Some(memory) = gpu.memory_bytes else {
        pen.skip(width + 1);
        return;
    };
    let cells = |bytes: Bytes| {
        ((bytes.0 as f64 / memory.capacity().0.max(1) as f64 * f64::from(width)).round() as usize)
            .min(width.into())
    };
    let used = cells(memory.used());
    let booked = cells(Bytes(gpu.booked_bytes.unwrap_or(0))).max(used);
    let is_pressed = gpu.memory.as_ref().is_some_and(|memory| memory.pressure_score > 0.5);
    pen.put(&"■".repeat(used), if is_pressed { WARNING } else { MEMORY })
        .put(&"□".repeat(booked - used), MEMORY)
        .put(&"·".repeat(usize::from(width) - booked), FAINT)
        .skip(1);
}

pub fn holders(snapshot: Option<&Snapshot>, gpu: &GpuMetrics) -> String {
    let all = snapshot.iter().flat_map(|snapshot| snapshot.jobs.iter().chain(&snapshot.processes));
    let here = all.filter(|who| who.gpus.iter().any(|on| on.label() == figures::label(gpu)));
    let mut users: Vec<_> = here.map(|who| who.user.as_deref().unwrap_or("unknown")).collect();
    users.sort_unstable();
    list(
        users.chunk_by(PartialEq::eq).map(|same| {
            if same.len() > 1 { format!("{} ×{}", same[0], same.len()) } else { same[0].to_owned() }
        }),
        8,
    )
}

fn grid(buffer: &mut Buffer, area: Rect, gpus: &[&GpuMetrics], across: usize) {
    let shown = gpus.len().min(across * usize::from(area.height.saturating_sub(1)));
    let title =
        if shown < gpus.len() { format!("{shown} of {} GPUs", gpus.len()) } else { format!("{shown} GPUs") };
    Pen::new(buffer, area, 0)
        .put(&title, HEADING)
        .put(": how busy and how full each is; g shows them one by one", FAINT);
    for (row, gpus) in (1..).zip(gpus.chunks(across)) {
        let mut pen = Pen::new(buffer, area, row);
        for gpu in gpus {
            let (text, style) = match figures::trouble(gpu) {
                Some((_, true)) => (Some(if gpu.stale { "OLD" } else { "FAIL" }.to_owned()), FAULT),
                Some(_) if gpu.held_idle => (Some("idle".to_owned()), WARNING),
                Some(_) => (amount(gpu.utilization_percent, "%"), WARNING),
                None => (amount(gpu.utilization_percent, "%"), BUSY),
            };
            let full = figures::block(gpu.memory.as_ref().map(|memory| memory.utilization_percent / 100.0));
            pen.right(Some(figures::label(gpu).to_string()), 3, FAINT)
                .right(text, 4, style)
                .put(&full.to_string(), MEMORY);
        }
    }
}

/// Utilisation and memory side by side, of one GPU or of all together.
pub fn charts(buffer: &mut Buffer, area: Rect, state: &State, index: Option<u32>) {
    let gpus = state
        .look
        .snapshot
        .iter()
        .flat_map(|snapshot| &snapshot.metrics.gpus)
        .filter(|gpu| index.is_none_or(|index| gpu.index == index));
    let size_of = |gpu: &GpuMetrics| gpu.memory_bytes.map(|memory| memory.total);
    let total: Bytes = gpus
        .map(|gpu| size_of(gpu).unwrap_or_else(|| gpu.mig_instances.iter().filter_map(size_of).sum()))
        .sum();
    let subject = index.map_or("all GPUs".to_owned(), |index| format!("GPU {index}"));
    let busy = |point: &Point| {
        index.map_or(point.system.gpu_utilization, |index| point.gpu(index)?.utilization_percent)
    };
    let used = |point: &Point| {
        Some(index.map_or(point.system.gpu_memory_mb, |index| point.gpu(index)?.memory_mb)? as f32)
    };

    let mut chart =
        |area: Rect, title: String, full: f32, value: &dyn Fn(&Point) -> Option<f32>, style: Style| {
            let frame = Block::bordered()
                .border_style(FAINT)
                .title(format!(" {title}, last {} ", state.window()))
                .title_style(PLAIN.not_dim());
            let heights = state.graph(frame.inner(area).width.into(), value);
            let bars = heights.into_iter().map(|height| {
                SparklineBar::from(height.map(|height| (height / full.max(1.0) * 1000.0) as u64))
            });
            Sparkline::default()
                .block(frame)
                .data(bars)
                .max(1000)
                .absent_value_symbol(" ")
                .style(style)
                .render(area, buffer);
        };
    let left = Rect { width: area.width / 2, ..area };
    chart(
        left,
        format!(
            "{subject} busy{}",
            figures::amount(state.latest(busy), "%").map_or(String::new(), |now| format!(": {now}"))
        ),
        100.0,
        &busy,
        BUSY,
    );
    let right = Rect { x: left.right(), width: area.width - left.width, ..area };
    chart(
        right,
        format!(
            "memory: {} of {}",
            state.latest(used).map_or("-".to_owned(), |now| size(Bytes::mib(now as u64))),
            size(total)
        ),
        (total.0 >> 20) as f32,
        &used,
        MEMORY,
    );
}

/// Every GPU in a list, and all that is known of the chosen one.
pub fn page(buffer: &mut Buffer, mut area: Rect, state: &mut State) {
    state.gpu = state.gpu.min(devices(state).len().saturating_sub(1));
    let (gpus, mut first) = (devices(state), state.firsts[2]);
    let Some(chosen) = gpus.get(state.gpu) else { return panel(buffer, &mut area, state) };
    let most = usize::from(area.height / 2).saturating_sub(1).max(2);
    let list = take_top(&mut area, (gpus.len() + 1).min(most));
    let from =
        canvas::scroll(&mut first, Some(state.gpu), gpus.len(), usize::from(list.height).saturating_sub(1));
    lines(buffer, list, state, &gpus[from..gpus.len().min(from + usize::from(list.height))]);
    canvas::select(buffer, list, (state.gpu + 1).saturating_sub(from));

    let facts = pages::wrapped(&describe(chosen), area.width);
    let text = take_bottom(&mut area, facts.len().min(6));
    for (row, line) in facts.iter().enumerate() {
        Pen::new(buffer, text, row).put(line, PLAIN);
    }
    charts(buffer, take_top(&mut area, 24), state, Some(chosen.index));
    state.firsts[2] = first;
}

fn describe(gpu: &GpuMetrics) -> String {
    let sensors = &gpu.sensors;
    let facts = [
        figures::trouble(gpu).map(|(text, _)| text),
        gpu.name.clone(),
        gpu.uuid.clone(),
        gpu.booked_bytes.map(|booked| format!("{} booked", Bytes(booked))),
        gpu.memory.as_ref().map(|memory| format!("peak {}", Bytes::mib(memory.peak_memory_mb))),
        sensors.core_clock_mhz.map(|clock| format!("core {clock} MHz")),
        sensors.memory_clock_mhz.map(|clock| format!("memory {clock} MHz")),
        sensors.power_limit_watts.map(|limit| format!("limit {limit:.0}W")),
        sensors.fan_percent.map(|speed| format!("fan {speed}%")),
        sensors
            .throttling
            .as_ref()
            .filter(|causes| !causes.is_empty())
            .map(|causes| format!("slowed by {}", list(causes, 4))),
        sensors
            .ecc_corrected
            .zip(sensors.ecc_uncorrected)
            .map(|(fixed, unfixed)| format!("ECC {fixed} corrected, {unfixed} not")),
        sensors
            .remapped_rows
            .map(|rows| format!("{} rows remapped", rows.corrected.saturating_add(rows.uncorrected))),
    ];
    let xids = gpu.xids.iter().flatten().map(|xid| format!("Xid {} ×{}", xid.code, xid.count));
    facts.into_iter().flatten().chain(xids).collect::<Vec<_>>().join(" · ")
}
