//! The list of what runs, and the queue under it.

use gpuyard_core::text::printable;
use gpuyard_core::units::Bytes;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;

use super::canvas::{self, FAINT, HEADING, PLAIN, Pen, WARNING, take_bottom, take_top};
use super::pages;
use super::rows::{Key, Order, Row};
use super::state::State;
use crate::cli::figures::{self, amount, size};
use crate::cli::table;

struct Column {
    title: &'static str,
    width: u16,
    /// The narrowest terminal that has it.
    from: u16,
    order: Option<Order>,
    value: fn(&Row) -> Option<String>,
}

const fn column(
    title: &'static str,
    width: u16,
    from: u16,
    order: Option<Order>,
    value: fn(&Row) -> Option<String>,
) -> Column {
    Column { title, width, from, order, value }
}

/// The figures, which follow the id, the user and the name.
const COLUMNS: [Column; 9] = [
    column("GPU", 4, 0, Some(Order::Gpu), |row| row.places()),
    column("USED/BOOKED", 12, 0, Some(Order::Memory), memory),
    column("BUSY", 5, 0, Some(Order::Busy), |row| amount(row.usage?.gpu_utilization_percent, "%")),
    column("CPU", 5, 70, Some(Order::Cpu), |row| figures::cores(row.usage?.cpu_cores)),
    column("RAM", 5, 70, Some(Order::Ram), |row| row.usage?.ram_bytes.map(size)),
    column("I/O", 7, 110, None, |row| figures::traffic(row.usage?)),
    column("POWER", 6, 100, None, |row| {
        Some(format!(
            "{}{:.0}W",
            if row.usage?.totals.energy_apportioned { "~" } else { "" },
            row.usage?.gpu_power_watts?
        ))
    }),
    column("ENERGY", 8, 130, None, |row| figures::energy(&row.usage?.totals)),
    column("TIME", 6, 90, None, |row| Some(row.age()?.to_string())),
];

fn memory(row: &Row) -> Option<String> {
    let usage = row.usage.filter(|usage| !usage.gpus.is_empty())?;
    let used = usage.gpu_memory_bytes.map_or(table::ABSENT.to_owned(), size);
    let booked = usage.gpus.iter().map(|on| on.booked_bytes).sum::<Option<Bytes>>();
    Some(booked.map_or_else(|| used.clone(), |booked| format!("{used}/{}", size(booked))))
}

/// With both headings, and two lines for the chosen row's sentence.
pub fn lines_wanted(rows: &[Row]) -> usize {
    rows.len().max(1) + 4
}

pub fn lists(buffer: &mut Buffer, mut area: Rect, state: &State, rows: &[Row], firsts: &mut [usize; 3]) {
    let (running, queued) = rows.split_at(rows.partition_point(|row| !row.is_queued()));
    let selected = state.selection(rows);
    // A row has room for only the start of its reason or command.
    if let Some(row) = selected.map(|at| &rows[at]) {
        let sentence = row.job.and_then(|job| job.reason.clone()).unwrap_or_else(|| row.note().0);
        let mut lines = pages::wrapped(&format!("{}: {sentence}", row.id()), area.width);
        let room = if row.is_queued() || usize::from(area.height) > lines_wanted(rows) { 3 } else { 1 };
        let rest = lines.split_off(lines.len().min(room));
        if let Some(last) = lines.last_mut() {
            last.extend(rest.iter().map(|line| &line[1..]));
        }
        let place = take_bottom(&mut area, lines.len());
        for (row, line) in lines.iter().enumerate() {
            Pen::new(buffer, place, row).put(line, FAINT);
        }
    }
    let height = usize::from(area.height);
    let for_queue = if queued.is_empty() {
        0
    } else {
        (queued.len() + 1).min((height / 3).max(2).max(height.saturating_sub(running.len().max(1) + 1)))
    };
    let top = take_top(&mut area, (running.len().max(1) + 1).min(height.saturating_sub(for_queue)));
    let widths = Widths::new(top.width, rows);
    list_running(
        buffer,
        top,
        state,
        &widths,
        running,
        selected.filter(|at| *at < running.len()),
        &mut firsts[0],
    );
    if !queued.is_empty() {
        list_queue(
            buffer,
            area,
            state,
            &widths,
            queued,
            selected.and_then(|at| at.checked_sub(running.len())),
            &mut firsts[1],
        );
    }
}

struct Widths {
    id: u16,
    user: u16,
    name: u16,
}

impl Widths {
    fn new(total: u16, rows: &[Row]) -> Self {
        let widest = |least: usize, most: u16, text: &dyn Fn(&Row) -> usize| {
            rows.iter().map(text).fold(least, usize::max).min(most.into()) as u16
        };
        let spare = total.saturating_sub(80) / 6;
        Self {
            id: widest(3, 12, &|row| row.id().len()),
            user: widest(5, 8 + spare / 2, &|row| row.user().map_or(0, str::len)),
            name: widest(5, 12 + spare, &|row| row.name().map_or(0, |name| printable(name).len())),
        }
    }

    fn identify(&self, pen: &mut Pen, row: &Row) {
        pen.right(Some(row.id()), self.id, if matches!(row.key, Key::Own(_)) { PLAIN } else { FAINT })
            .left(row.user().unwrap_or("unknown"), self.user, PLAIN)
            .left(row.name().unwrap_or(table::ABSENT), self.name, PLAIN);
    }
}

fn list_running(
    buffer: &mut Buffer,
    area: Rect,
    state: &State,
    widths: &Widths,
    rows: &[Row],
    selected: Option<usize>,
    first: &mut usize,
) {
    let room = usize::from(area.height).saturating_sub(1);
    let from = canvas::scroll(first, selected, rows.len(), room);
    let columns = || COLUMNS.iter().filter(|column| area.width >= column.from);
    let title = |title: &str, order| {
        let descends =
            matches!(state.order, Order::Memory | Order::Busy | Order::Cpu | Order::Ram) != state.reversed;
        format!(
            "{title}{}",
            if order != Some(state.order) {
                ""
            } else if descends {
                "▼"
            } else {
                "▲"
            }
        )
    };
    let mut pen = Pen::new(buffer, area, 0);
    pen.right(Some(title("ID", Some(Order::Id))), widths.id, HEADING)
        .left(&title("USER", Some(Order::User)), widths.user, HEADING)
        .left(&title("NAME", Some(Order::Name)), widths.name, HEADING);
    for column in columns() {
        pen.right(Some(title(column.title, column.order)), column.width, HEADING);
    }
    if rows.len() > room {
        pen.skip(1).put(&format!("{}-{} of {}", from + 1, from + room, rows.len()), FAINT);
    }
    if rows.is_empty() {
        Pen::new(buffer, area, 1).put(
            if state.filter.is_empty() {
                "nothing is running"
            } else {
                "nothing that runs matches the filter"
            },
            FAINT,
        );
    }
    for (line, row) in (1..).zip(rows.iter().skip(from).take(room)) {
        let (mut pen, (note, is_warning)) = (Pen::new(buffer, area, line), row.note());
        widths.identify(&mut pen, row);
        for column in columns() {
            pen.right((column.value)(row), column.width, PLAIN);
        }
        pen.skip(1).put(&note, if is_warning { WARNING } else { FAINT });
    }
    if let Some(at) = selected {
        canvas::select(buffer, area, (at + 1).saturating_sub(from));
    }
}

fn list_queue(
    buffer: &mut Buffer,
    area: Rect,
    state: &State,
    widths: &Widths,
    rows: &[Row],
    selected: Option<usize>,
    first: &mut usize,
) {
    let room = usize::from(area.height).saturating_sub(1);
    let from = canvas::scroll(first, selected, rows.len(), room);
    Pen::new(buffer, area, 0)
        .put("QUEUE", HEADING)
        .put(&format!(" {} waiting", state.look.queued_jobs), FAINT);
    for (line, row) in (1..).zip(rows.iter().skip(from).take(room)) {
        let mut pen = Pen::new(buffer, area, line);
        widths.identify(&mut pen, row);
        pen.right(row.job.and_then(table::elapsed).map(|time| time.to_string()), 6, PLAIN)
            .put(row.job.and_then(|job| job.reason.as_deref()).unwrap_or_default(), PLAIN);
    }
    if let Some(at) = selected {
        canvas::select(buffer, area, (at + 1).saturating_sub(from));
    }
}
