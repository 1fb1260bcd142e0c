//! What takes the whole screen: help, one row's details, and a log.

use gpuyard_agent::formats::logs::Reader;
use gpuyard_core::job::JobId;
use gpuyard_core::metrics::usage::Consumer;
use gpuyard_core::text::printable;
use gpuyard_core::units::Bytes;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;

use super::canvas::{FAINT, HEADING, PLAIN, Pen, take_top};
use super::rows::Row;
use super::state::State;
use crate::cli::{figures, output, show};

const NAME_WIDTH: u16 = 15;
const LOG_TAIL: Bytes = Bytes(256 << 10);

const HELP: [(&str, &str); 17] = [
    ("↑ ↓ j k", "choose a row; also PgUp, PgDn, Home and End"),
    ("enter", "all that is known of it"),
    ("l", "follow its log"),
    ("c", "cancel it, after asking"),
    ("s r", "sort by the next column; reverse"),
    ("/", "filter by words, such as a user, a name, idle or gpu:2"),
    ("g tab", "the GPUs one by one, with charts, sensors and errors"),
    ("+ -", "a longer or shorter past in the graphs"),
    ("q", "quit; also Ctrl-C. Ctrl-Z suspends, and Ctrl-L repaints"),
    ("", ""),
    ("■□·", "memory that is used, booked but unused, and free"),
    ("p1234", "a process that gpuyard didn't start, by its pid"),
    ("idle", "it has held a GPU for a while without using it"),
    ("~", "an estimated share of a GPU that others use too"),
    ("stale, OLD", "the GPU has stopped answering, and its figures are old"),
    ("-", "the driver or the kernel doesn't report this"),
    ("CPU", "100% is one core"),
];

pub fn wrapped(text: &str, width: u16) -> Vec<String> {
    output::wrapped(&printable(text), width.into()).lines().map(str::to_owned).collect()
}

fn fields<'a>(
    buffer: &mut Buffer,
    area: Rect,
    offset: &mut usize,
    fields: impl Iterator<Item = (&'a str, String)>,
) {
    let width = area.width.saturating_sub(NAME_WIDTH + 1).max(8);
    let mut lines = Vec::new();
    for (name, value) in fields {
        // A word that is longer than a line is broken too.
        let pieces: Vec<String> =
            wrapped(&value, width).iter().flat_map(|line| broken(line, width)).collect();
        let names = [name].into_iter().chain(std::iter::repeat(""));
        lines.extend(names.zip(if pieces.is_empty() { vec![String::new()] } else { pieces }));
    }
    *offset = (*offset).min(lines.len().saturating_sub(area.height.into()));
    for (row, (name, text)) in lines.iter().skip(*offset).enumerate().take(area.height.into()) {
        Pen::new(buffer, area, row).left(name, NAME_WIDTH, HEADING).put(text, PLAIN);
    }
}

fn broken(line: &str, width: u16) -> Vec<String> {
    let characters: Vec<char> = line.chars().collect();
    let pieces: Vec<String> = characters.chunks(width.max(1).into()).map(String::from_iter).collect();
    if pieces.is_empty() { vec![String::new()] } else { pieces }
}

pub fn help(buffer: &mut Buffer, area: Rect, state: &mut State) {
    fields(buffer, area, &mut state.offset, HELP.into_iter().map(|(key, meaning)| (key, meaning.to_owned())));
}

pub fn details(buffer: &mut Buffer, area: Rect, state: &mut State) {
    let rows = state.rows();
    let known = match state.selection(&rows).map(|at| (rows[at].job, rows[at].usage, &rows[at])) {
        Some((Some(job), ..)) => show::fields(job).map(|(name, value)| (name, value.content())).collect(),
        Some((None, Some(usage), row)) => describe(usage, row),
        _ => vec![("", "it has ended".to_owned())],
    };
    fields(buffer, area, &mut state.offset, known.into_iter());
}

fn describe(who: &Consumer, row: &Row) -> Vec<(&'static str, String)> {
    let fields = [
        ("job", who.job.map(|id| format!("{id}, in another queue"))),
        ("pid", who.pid.map(|pid| pid.to_string())),
        ("name", who.name.clone()),
        ("user", who.user.clone().or(Some("unknown: the driver's pids aren't this container's".to_owned()))),
        ("command", row.command()),
        ("ran for", row.age().map(|age| age.to_string())),
        ("runs in", figures::origin(who)),
        ("GPU", figures::places(who)),
        ("GPU memory", who.gpu_memory_bytes.map(figures::size)),
        ("GPU memory peak", who.totals.gpu_memory_peak_bytes.map(figures::size)),
        ("GPU busy", figures::amount(who.gpu_utilization_percent, "%")),
        ("GPU held", who.held_idle.then(|| figures::idleness(who.totals.idle_ms))),
        ("GPU energy", figures::energy(&who.totals).map(|energy| energy + " while it was watched")),
        ("CPU", figures::cores(who.cpu_cores)),
        ("RAM", who.ram_bytes.map(figures::size)),
        ("storage", figures::traffic(who)),
    ];
    fields.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

pub fn log(buffer: &mut Buffer, mut area: Rect, state: &mut State, job: JobId, owner: Option<u32>) {
    let (mut reader, mut bytes) =
        (Reader::near_end(state.home.of_user(owner).log(job), LOG_TAIL), Vec::new());
    while let Ok(Some(piece)) = reader.next_piece()
        && bytes.len() as u64 <= 2 * LOG_TAIL.0
    {
        bytes.extend(piece.into_bytes());
    }
    let (title, text) = (take_top(&mut area, 1), String::from_utf8_lossy(&bytes));
    let wanted = state.offset.saturating_add(area.height.into());
    let from_the_end =
        text.lines().rev().flat_map(|line| broken(&as_last_shown(line), area.width).into_iter().rev());
    let lines: Vec<String> = from_the_end.take(wanted).collect();
    state.offset = state.offset.min(lines.len().saturating_sub(area.height.into()));
    let place = match state.offset {
        _ if lines.is_empty() => " has no output yet".to_owned(),
        0 => ", followed".to_owned(),
        back => format!(", {back} lines back; End follows it"),
    };
    Pen::new(buffer, title, 0).put(&format!("The log of job {job}"), HEADING).put(&place, FAINT);
    for (row, line) in lines[state.offset..].iter().rev().enumerate() {
        Pen::new(buffer, area, row).put(line, PLAIN);
    }
}

/// A progress bar's last state, without its colours. Any other control character is shown as text.
fn as_last_shown(line: &str) -> String {
    let mut parts = line.rsplit('\r').find(|part| !part.is_empty()).unwrap_or_default().split("\x1b[");
    let first = parts.next().unwrap_or_default().to_owned();
    let plain = parts.fold(first, |text, part| {
        match part.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';').strip_prefix(['m', 'K']) {
            Some(rest) => text + rest,
            None => text + "\x1b[" + part,
        }
    });
    printable(&plain.replace('\t', "    "))
}
