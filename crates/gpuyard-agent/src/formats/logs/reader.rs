//! Reading a log in order, while it may grow, shrink or be compressed.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use gpuyard_core::units::Bytes;

use super::parts::{self, Part, Source};
use crate::sys::error::{Doing, Result};

const CHUNK: usize = 256 << 10;
/// A file that is gone by the time it is opened has been replaced, which can't keep happening.
const MOST_TRIES: usize = 8;

pub enum Piece {
    Text(Vec<u8>),
    /// The text that follows has lost its progress bars' redraws. It is given once.
    RedrawsDropped,
    Dropped(Bytes),
}

impl Piece {
    /// As it is shown to a user.
    pub fn into_bytes(self) -> Vec<u8> {
        let mark = match self {
            Self::Text(text) => return text,
            Self::RedrawsDropped => "redraws of progress bars dropped from here on, to save space".to_owned(),
            Self::Dropped(size) => format!("{size} of output dropped here"),
        };
        format!("\n[gpuyard: {mark}]\n").into_bytes()
    }
}

/// What is left of a range of the output.
pub(super) struct Stretch {
    pub start: u64,
    pub end: u64,
    pub text: Vec<u8>,
}

impl Stretch {
    pub fn is_whole(&self) -> bool {
        self.text.len() as u64 == self.end - self.start
    }
}

struct OpenFile {
    file: File,
    start: u64,
    offset: u64,
}

pub struct Reader {
    head: PathBuf,
    position: u64,
    /// It can be read to its end even after it has been removed.
    open: Option<OpenFile>,
    /// The parts that lie ahead, as they were last listed.
    ahead: VecDeque<Part>,
    pieces: VecDeque<Piece>,
    has_marked_redraws: bool,
}

impl Reader {
    pub fn new(head: PathBuf) -> Self {
        Self::from_position(head, 0)
    }

    /// From about `bytes` of kept text before the log's end.
    pub fn near_end(head: PathBuf, bytes: Bytes) -> Self {
        let mut wanted = bytes.0;
        let mut position = 0;
        for part in parts::list(&head).iter().rev() {
            let length = match &part.source {
                Source::Block(_, block) => block.text_length,
                Source::Plain(_) => part.end - part.start,
            };
            if length >= wanted {
                let is_whole = length == part.end - part.start;
                position = if is_whole { part.end - wanted } else { part.start };
                break;
            }
            wanted -= length;
        }
        Self::from_position(head, position)
    }

    pub(super) fn from_position(head: PathBuf, position: u64) -> Self {
        Self {
            head,
            position,
            open: None,
            ahead: VecDeque::new(),
            pieces: VecDeque::new(),
            has_marked_redraws: false,
        }
    }

    pub(super) fn position(&self) -> u64 {
        self.position
    }

    /// `None` when there is no more for now.
    pub fn next_piece(&mut self) -> Result<Option<Piece>> {
        if self.pieces.is_empty() {
            let position = self.position;
            let Some(stretch) = self.next_stretch().doing_to("read", &self.head)? else { return Ok(None) };
            if stretch.start > position {
                self.pieces.push_back(Piece::Dropped(Bytes(stretch.start - position)));
            }
            if !stretch.is_whole() && !self.has_marked_redraws {
                self.has_marked_redraws = true;
                self.pieces.push_back(Piece::RedrawsDropped);
            }
            self.pieces.push_back(Piece::Text(stretch.text));
        }
        Ok(self.pieces.pop_front())
    }

    pub(super) fn next_stretch(&mut self) -> io::Result<Option<Stretch>> {
        for _ in 0..MOST_TRIES {
            if let Some(stretch) = self.read_open_file()? {
                return Ok(Some(stretch));
            }
            let Some(part) = self.next_part() else { return Ok(None) };
            let start = self.position.max(part.start);
            match part.source {
                Source::Plain(plain) => match plain.open(part.start) {
                    Ok(file) => {
                        self.open = Some(OpenFile { file, start: part.start, offset: plain.offset });
                        self.position = start;
                    }
                    Err(error) if error.kind() == io::ErrorKind::NotFound => self.ahead.clear(),
                    Err(error) => return Err(error),
                },
                Source::Block(file, block) => {
                    let mut text = block.text(&file)?;
                    // With redraws taken out, less of the text may lie behind us. Repeating it beats losing it.
                    let dropped = (block.end - block.start) - block.text_length;
                    text.drain(..((start - block.start).saturating_sub(dropped) as usize).min(text.len()));
                    self.position = block.end;
                    let start = if block.is_thinned() { block.start } else { start };
                    return Ok(Some(Stretch { start, end: block.end, text }));
                }
            }
        }
        Ok(None)
    }

    fn read_open_file(&mut self) -> io::Result<Option<Stretch>> {
        let Some(open) = &self.open else { return Ok(None) };
        let mut text = vec![0; CHUNK];
        let count = open.file.read_at(&mut text, self.position - open.start + open.offset)?;
        if count == 0 {
            self.open = None;
            return Ok(None);
        }
        text.truncate(count);
        let start = self.position;
        self.position = start.saturating_add(count as u64);
        Ok(Some(Stretch { start, end: self.position, text }))
    }

    /// A part may grow while the next is being listed, so a gap is believed only on a second look.
    fn next_part(&mut self) -> Option<Part> {
        for _ in 0..2 {
            while self.ahead.pop_front_if(|part| part.end <= self.position).is_some() {}
            if self.ahead.front().is_some_and(|part| part.start <= self.position) {
                break;
            }
            self.ahead =
                parts::list(&self.head).into_iter().filter(|part| part.end > self.position).collect();
            if self.ahead.is_empty() {
                break;
            }
        }
        self.ahead.pop_front()
    }
}
