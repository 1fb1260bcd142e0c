//! Output as a terminal would leave it: redraws written over each other, and colours and other controls left out.

use std::collections::VecDeque;
use std::path::Path;

use gpuyard_core::units::Bytes;

use super::{Piece, Reader};
use crate::sys::error::Result;

pub const MOST_LINES: usize = 1_000_000;
/// A longer line goes on in the next, as at a terminal's edge.
const WIDTH: usize = 1 << 20;
/// How far the cursor can go up. Nested progress bars need a line each.
const HEIGHT: usize = 64;
const FIRST_LOOK: Bytes = Bytes(64 << 10);

#[derive(Default)]
pub struct Screen {
    parser: vte::Parser,
    page: Page,
}

#[derive(Default)]
struct Page {
    /// The lines that the cursor can no longer reach.
    scrolled: Vec<String>,
    rows: VecDeque<Vec<char>>,
    row: usize,
    column: usize,
}

impl Screen {
    /// Returns the lines that have scrolled out of reach.
    pub fn write(&mut self, output: &[u8]) -> Vec<String> {
        self.parser.advance(&mut self.page, output);
        std::mem::take(&mut self.page.scrolled)
    }

    /// Takes the lines above the cursor, for a reader who can't wait for them to scroll.
    pub fn take_whole_lines(&mut self) -> Vec<String> {
        let count = std::mem::take(&mut self.page.row);
        self.page.rows.drain(..count).map(String::from_iter).collect()
    }

    /// The lines that are left, and whether the last has no line end yet.
    pub fn finish(mut self) -> (Vec<String>, bool) {
        let page = &mut self.page;
        // The blank lines under the cursor are where nested bars were.
        while page.rows.len() > page.row
            && page.rows.pop_back_if(|row| row.iter().all(|c| *c == ' ')).is_some()
        {}
        let is_open = page.rows.len() > page.row;
        (self.page.rows.into_iter().map(String::from_iter).collect(), is_open)
    }
}

impl Page {
    fn current(&mut self) -> &mut Vec<char> {
        if self.rows.len() <= self.row {
            self.rows.resize(self.row + 1, Vec::new());
        }
        &mut self.rows[self.row]
    }

    fn next_line(&mut self) {
        // A bar is erased by writing spaces over it.
        let column = self.column;
        let row = self.current();
        while row.len() > column && row.pop_if(|last| *last == ' ').is_some() {}
        self.column = 0;
        if self.row + 1 < HEIGHT {
            self.row += 1;
        } else {
            self.scrolled.extend(self.rows.pop_front().map(String::from_iter));
        }
    }
}

impl vte::Perform for Page {
    fn print(&mut self, character: char) {
        if character.is_control() && character != '\t' {
            return;
        }
        if self.column == WIDTH {
            self.next_line();
        }
        let column = self.column;
        let row = self.current();
        if row.len() <= column {
            row.resize(column + 1, ' ');
        }
        row[column] = character;
        self.column += 1;
    }

    fn execute(&mut self, control: u8) {
        match control {
            b'\n' => self.next_line(),
            b'\r' => self.column = 0,
            // It is kept, so that tab-separated results can still be cut.
            b'\t' => self.print('\t'),
            0x08 => self.column = self.column.saturating_sub(1),
            _ => {}
        }
    }

    fn csi_dispatch(&mut self, parameters: &vte::Params, _: &[u8], _: bool, action: char) {
        let number =
            parameters.iter().next().and_then(|first| first.first()).map_or(0, |first| usize::from(*first));
        let column = self.column;
        match (action, number) {
            ('A', _) => self.row = self.row.saturating_sub(number.max(1)),
            ('D', _) => self.column = column.saturating_sub(number.max(1)),
            ('G', _) => self.column = number.saturating_sub(1),
            ('K', 0) => self.current().truncate(column),
            ('K', 2) => self.current().clear(),
            _ => {}
        }
    }
}

pub struct LastLines {
    pub lines: VecDeque<String>,
    /// The last of them has no line end yet.
    pub is_open: bool,
    /// It goes on from there.
    pub reader: Reader,
}

/// The last `count` lines of a log, from at most its last `furthest` bytes.
pub fn last_lines(head: &Path, count: usize, furthest: Bytes) -> Result<LastLines> {
    let mut reach = FIRST_LOOK.min(furthest);
    loop {
        let mut reader = Reader::near_end(head.to_owned(), reach);
        let is_last_try = reader.position() == 0 || reach >= furthest;
        let mut screen = Screen::default();
        let mut lines = VecDeque::new();
        while let Some(piece) = reader.next_piece()? {
            lines.extend(screen.write(&Piece::into_bytes(piece)));
            lines.drain(..lines.len().saturating_sub(count + 1));
        }
        let (rest, is_open) = screen.finish();
        lines.extend(rest);
        // The first line that was read may be only the end of one.
        if is_last_try || lines.len() > count {
            lines.drain(..lines.len().saturating_sub(count));
            return Ok(LastLines { lines, is_open, reader });
        }
        reach = Bytes(reach.0.saturating_mul(8)).min(furthest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_left_as_a_terminal_leaves_it() {
        for (output, lines, is_open) in [
            ("a\n\nb\tc\r\n", &["a", "", "b\tc"][..], false),
            ("\r 10% █\r100% ██\nend", &["100% ██", "end"], true),
            ("\r10%|   |\r        \rok \n", &["ok "], false),
            ("loading...\rdone\n", &["doneing..."], false),
            ("loading...\r\x1b[Kdone\n", &["done"], false),
            ("1/9\x08\x08\x089/9\n", &["9/9"], false),
            ("\x1b[31mred\x1b[0m\x1b]0;title\x07\n", &["red"], false),
            ("outer\n\rin 1\x1b[A\n\rin 2\x1b[A\n\r    \x1b[A\rOUTER", &["OUTER"], true),
        ] {
            let mut screen = Screen::default();
            assert!(screen.write(output.as_bytes()).is_empty());
            let (shown, open) = screen.finish();
            assert_eq!(
                (shown, open),
                (lines.iter().map(|line| line.to_string()).collect(), is_open),
                "{output:?}"
            );
        }
    }
}
