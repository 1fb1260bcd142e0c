use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};

use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use gpuyard_core::units::Bytes;

use super::{Piece, Reader, path_of, segments};

/// Appends to a log. It never fails: what the disk refuses is dropped, and the log says so later.
pub struct Writer {
    head: PathBuf,
    cap: u64,
    /// The segment in use: which it is, and where it starts.
    tail: Option<usize>,
    start: u64,
    file: Option<File>,
    position: u64,
    /// Where this writer began.
    origin: u64,
    refused: Bytes,
}

impl Writer {
    /// Goes on from where an earlier attempt stopped. A job that prints nothing gets no file.
    pub fn new(head: PathBuf, cap: Bytes) -> Self {
        let (tail, start, position) =
            segments(&head).pop().map_or((None, 0, 0), |last| (last.tail, last.start, last.end));
        Self {
            head,
            cap: cap.0.max(4),
            tail,
            start,
            file: None,
            position,
            origin: position,
            refused: Bytes::ZERO,
        }
    }

    pub fn write(&mut self, mut output: &[u8]) {
        if self.refused > Bytes::ZERO {
            let notice =
                format!("\n[gpuyard: {} of output lost here, because the disk was full]\n", self.refused);
            if self.append(&mut notice.as_bytes()).is_ok() {
                self.refused = Bytes::ZERO;
            }
        }
        if self.refused > Bytes::ZERO || self.append(&mut output).is_err() {
            self.refused += Bytes(output.len() as u64);
        }
    }

    /// Leaves in `output` what could not be written.
    fn append(&mut self, output: &mut &[u8]) -> io::Result<()> {
        while !output.is_empty() {
            let size = if self.tail.is_some() { self.cap / 4 } else { self.cap / 2 };
            let room = (self.start + size).saturating_sub(self.position);
            if room == 0 {
                self.rotate()?;
                continue;
            }
            let file = match &mut self.file {
                Some(file) => file,
                closed => closed.insert(open(path_of(&self.head, self.tail))?),
            };
            let written = file.write(&output[..output.len().min(room as usize)])?;
            self.position += written as u64;
            *output = &output[written..];
        }
        Ok(())
    }

    fn rotate(&mut self) -> io::Result<()> {
        let next = Some(self.tail.map_or(0, |number| 1 - number));
        // A new file, so that a reader who has the old one open can finish it.
        _ = fs::remove_file(path_of(&self.head, next));
        let mut file = open(path_of(&self.head, next))?;
        file.write_all(format!("{:020}\n", self.position).as_bytes())?;
        (self.tail, self.start, self.file) = (next, self.position, Some(file));
        Ok(())
    }

    pub fn stored(&self) -> Bytes {
        if self.position == 0 { Bytes::ZERO } else { super::stored(&self.head) }
    }

    /// Up to `most` of the last bytes that this writer wrote.
    pub fn last_words(&self, most: u64) -> Vec<u8> {
        let mut reader =
            Reader::from_position(self.head.clone(), self.origin.max(self.position.saturating_sub(most)));
        let mut words = Vec::new();
        while let Ok(Some(piece)) = reader.next_piece() {
            if let Piece::Text(text) = piece {
                words.extend(text);
            }
        }
        words
    }
}

fn open(path: PathBuf) -> io::Result<File> {
    crate::home::open_plain(&path, OpenOptions::new().append(true).create(true).mode(0o600))
        .inspect(|_| crate::home::open_up(&path))
}
