//! Writing a line of the screen from left to right. All text goes through here, so none can act on the terminal.

use gpuyard_core::text::printable;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Color, Modifier, Style};
use ratatui::text::Span;

use crate::cli::table::ABSENT;

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().add_modifier(Modifier::BOLD);
pub const FAINT: Style = Style::new().add_modifier(Modifier::DIM);
pub const HEADING: Style = BOLD.fg(Color::Cyan);
pub const SELECTED: Style = Style::new().add_modifier(Modifier::REVERSED);
pub const BUSY: Style = Style::new().fg(Color::Green);
pub const MEMORY: Style = Style::new().fg(Color::Magenta);
pub const WARNING: Style = Style::new().fg(Color::Yellow);
pub const FAULT: Style = BOLD.fg(Color::Red);

pub struct Pen<'a> {
    buffer: &'a mut Buffer,
    /// What is left of the line.
    rest: Rect,
}

impl<'a> Pen<'a> {
    /// On line `row` of `area`. Below its last, nothing is written.
    pub fn new(buffer: &'a mut Buffer, area: Rect, row: usize) -> Self {
        let width = if row < area.height.into() { area.width } else { 0 };
        Self { buffer, rest: Rect::new(area.x, area.y.saturating_add(row as u16), width, 1) }
    }

    pub fn room(&self) -> u16 {
        self.rest.width
    }

    pub fn skip(&mut self, columns: u16) -> &mut Self {
        let columns = columns.min(self.rest.width);
        self.rest.x += columns;
        self.rest.width -= columns;
        self
    }

    /// With nothing after it.
    pub fn put(&mut self, text: &str, style: Style) -> &mut Self {
        let used = self.write(&printable(text), self.room(), style);
        self.skip(used)
    }

    /// Each column is followed by a space.
    pub fn left(&mut self, text: &str, width: u16, style: Style) -> &mut Self {
        self.write(&printable(text), width, style);
        self.skip(width.saturating_add(1))
    }

    pub fn right(&mut self, text: Option<impl AsRef<str>>, width: u16, style: Style) -> &mut Self {
        let (text, style) = text.as_ref().map_or((ABSENT, FAINT), |text| (text.as_ref(), style));
        let padding = usize::from(width).saturating_sub(Span::raw(text).width()) as u16;
        self.skip(padding).left(text, width - padding, style)
    }

    /// Text that doesn't fit ends in an ellipsis. Returns the columns that it took.
    fn write(&mut self, text: &str, width: u16, style: Style) -> u16 {
        let (Rect { x, y, .. }, width) = (self.rest, width.min(self.room()));
        if width == 0 {
            return 0;
        }
        let needed = Span::raw(text).width();
        if needed <= width.into() {
            self.buffer.set_stringn(x, y, text, width.into(), style);
            return needed as u16;
        }
        let (end, _) = self.buffer.set_stringn(x, y, text, usize::from(width - 1), style);
        self.buffer.set_string(end, y, "…", style);
        width
    }
}

/// Takes up to `rows` lines off the top of `area`.
pub fn take_top(area: &mut Rect, rows: usize) -> Rect {
    let height = rows.min(area.height.into()) as u16;
    let taken = Rect { height, ..*area };
    area.y += height;
    area.height -= height;
    taken
}

pub fn take_bottom(area: &mut Rect, rows: usize) -> Rect {
    let height = rows.min(area.height.into()) as u16;
    area.height -= height;
    Rect { y: area.bottom(), height, ..*area }
}

pub fn select(buffer: &mut Buffer, area: Rect, row: usize) {
    let line = Rect { y: area.y.saturating_add(row as u16), height: 1, ..area }.intersection(area);
    buffer.set_style(line, SELECTED.fg(Color::Reset).remove_modifier(Modifier::DIM));
}

/// The first of `count` rows to show in `room` lines, scrolled from `first` only as far as keeps `selected` in view.
pub fn scroll(first: &mut usize, selected: Option<usize>, count: usize, room: usize) -> usize {
    if let Some(selected) = selected {
        *first = (*first).min(selected).max((selected + 1).saturating_sub(room));
    }
    *first = (*first).min(count.saturating_sub(room));
    *first
}
