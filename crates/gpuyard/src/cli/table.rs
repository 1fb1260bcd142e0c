//! Tables that fit the terminal, and the cells that several of them share.

use comfy_table::{Attribute, Cell, Color, ColumnConstraint, ContentArrangement, Table, Width, presets};
use gpuyard_api::view::JobView;
use gpuyard_core::inventory::DeviceLabel;
use gpuyard_core::job::JobState;
use gpuyard_core::text::{packed, printable};
use gpuyard_core::units::Millis;

use super::{figures, output};

pub const ABSENT: &str = "-";
/// The least that is worth giving to the last column, which holds sentences.
const NARROWEST_TEXT: u16 = 24;

/// All text goes through here, so that nobody's job or process name can act on the terminal.
pub fn cell(text: impl ToString) -> Cell {
    Cell::new(printable(&text.to_string()))
}

pub fn optional(value: Option<impl ToString>) -> Cell {
    value.map_or_else(|| cell(ABSENT), cell)
}

/// Cuts `text` to `most` characters, ending in an ellipsis.
pub fn shortened(text: &str, most: usize) -> String {
    if text.chars().count() <= most {
        text.to_owned()
    } else {
        text.chars().take(most - 1).chain(['…']).collect()
    }
}

fn plain(header: &[&str], rows: impl IntoIterator<Item = Vec<Cell>>) -> Table {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).force_no_tty();
    if !header.is_empty() {
        table.set_header(header.iter().map(|title| Cell::new(title).add_attribute(Attribute::Bold)));
    }
    table.add_rows(rows);
    if output::wants_colour() {
        table.enforce_styling().style_text_only();
    }
    let last = table.column_count().saturating_sub(1);
    for column in table.column_iter_mut() {
        column.set_padding((0, if column.index == last { 0 } else { 2 }));
    }
    table
}

/// Prints rows under a header, if there is one. On a terminal the last column wraps; the others only if they must.
pub fn print(header: &[&str], rows: impl IntoIterator<Item = Vec<Cell>>) -> anyhow::Result<()> {
    let mut table = plain(header, rows);
    let last = table.column_count().saturating_sub(1);
    if let Some(width) = output::width(std::io::stdout()) {
        let fixed: u32 =
            table.column_max_content_widths().iter().take(last).map(|width| u32::from(*width) + 2).sum();
        table.set_width(width).set_content_arrangement(ContentArrangement::Dynamic);
        let text = table.column_max_content_widths().last().map_or(0, |text| NARROWEST_TEXT.min(*text));
        if fixed + u32::from(text) <= width.into() {
            table.set_constraints((0..last).map(|_| ColumnConstraint::ContentWidth));
        } else if let Some(text) = table.column_mut(last) {
            text.set_constraint(ColumnConstraint::LowerBoundary(Width::Fixed(width / 4)));
        }
    }
    output::line(table.trim_fmt())
}

/// The same, but on a narrow terminal each row's last cell goes below it, and a narrower one gets only the `essential`
/// columns, with names and GPUs cut to fit.
pub fn print_with_details(
    header: &[&str],
    essential: &[&str],
    rows: impl IntoIterator<Item = Vec<Cell>>,
) -> anyhow::Result<()> {
    let mut rows: Vec<_> = rows.into_iter().collect();
    let Some(width) = output::width(std::io::stdout()) else { return print(header, rows) };
    let mut widths = plain(header, rows.clone()).column_max_content_widths();
    let text = widths.pop().unwrap_or(0).min(NARROWEST_TEXT);
    let fixed: u32 = widths.iter().map(|width| u32::from(*width) + 2).sum();
    if fixed + u32::from(text) <= width.into() {
        return print(header, rows);
    }
    let shown = if fixed <= u32::from(width) + 2 { &header[..header.len() - 1] } else { essential };
    let details: Vec<_> = rows.iter_mut().filter_map(Vec::pop).collect();
    let narrow = |row: Vec<Cell>| {
        row.into_iter().zip(header).filter(|(_, title)| shown.contains(title)).map(|(cell, _)| cell).collect()
    };
    let titles: Vec<_> = header.iter().copied().filter(|title| shown.contains(title)).collect();
    let mut table = plain(&titles, rows.into_iter().map(narrow));
    table.set_width(width).set_content_arrangement(ContentArrangement::Dynamic).set_truncation_indicator("…");
    table.set_constraints(titles.iter().map(|title| match *title {
        "NAME" | "GPU" => ColumnConstraint::LowerBoundary(Width::Fixed(title.len() as u16 + 2)),
        _ => ColumnConstraint::ContentWidth,
    }));
    for row in table.row_iter_mut() {
        row.max_height(1);
    }
    let table = table.trim_fmt();
    for (line, detail) in table.lines().zip([None].into_iter().chain(details.into_iter().map(Some))) {
        output::line(line)?;
        if let Some(detail) = detail {
            output::line(indented(detail, width))?;
        }
    }
    Ok(())
}

fn indented(text: Cell, width: u16) -> String {
    let mut table = plain(&[], [vec![text]]);
    table.set_width(width).set_content_arrangement(ContentArrangement::Dynamic);
    for column in table.column_iter_mut() {
        column.set_padding((2, 0));
    }
    table.trim_fmt()
}

pub fn state(state: JobState) -> Cell {
    cell(state).fg(match state {
        JobState::Queued => Color::DarkYellow,
        JobState::Running => Color::DarkCyan,
        JobState::Moving => Color::DarkMagenta,
        JobState::Suspended => Color::DarkBlue,
        JobState::Succeeded => Color::DarkGreen,
        JobState::Failed | JobState::Lost => Color::DarkRed,
        JobState::Cancelled => Color::DarkGrey,
    })
}

/// "gpu2:12", for what is another server's.
pub fn on_server(server: &Option<String>, number: impl std::fmt::Display) -> String {
    server.as_ref().map_or_else(|| number.to_string(), |server| format!("{server}:{number}"))
}

/// "0,1", or "2:1" for a MIG instance.
pub fn gpus(job: &JobView) -> Option<String> {
    let labels = job.gpus.iter().map(|index| DeviceLabel { index: *index, mig: job.mig_slot });
    (!job.gpus.is_empty()).then(|| packed(labels))
}

/// How long it has run, or has waited if it still does, to the second.
pub fn elapsed(job: &JobView) -> Option<Millis> {
    let since = job.started_ms.or((job.state == JobState::Queued).then_some(job.submitted_ms));
    let latest = since.map(|since| job.ended_ms.unwrap_or_else(gpuyard_agent::now) - since);
    let earlier =
        Some(job.earlier_runs_ms).filter(|time| *time > Millis::ZERO && job.state != JobState::Queued);
    latest.into_iter().chain(earlier).reduce(|latest, earlier| latest + earlier).map(figures::whole_seconds)
}

/// The command as one would type it into a shell.
pub fn command(job: &JobView) -> String {
    shell_words(&job.command)
}

pub fn shell_words(words: &[String]) -> String {
    let is_plain = |word: &str| {
        !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_=/.,:+@%".contains(c))
    };
    let quoted = |word: &String| {
        if is_plain(word) { word.clone() } else { format!("'{}'", word.replace('\'', r"'\''")) }
    };
    words.iter().map(quoted).collect::<Vec<_>>().join(" ")
}
