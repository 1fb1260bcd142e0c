//! The compressed part of a log. It is an ordinary zstd file, which `zstdcat` reads.
//!
//! Each block is a frame of its own, after a skippable frame that says which range of the output it stands for.
//! So the end of a log can be read without its start, and a block that a crash cut short is passed over.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// The most text in one block.
pub const LARGEST_BLOCK: usize = 1 << 20;
/// Five little-endian words: the skippable frame's magic number and size, `start`, `end`, `text_length`, `frame_length`.
pub const HEADER: u64 = 40;
const SKIPPABLE_FRAME: u64 = 0x184D_2A50 | (HEADER - 8) << 32;
const LEVEL: i32 = 1;

#[derive(Debug, Clone, Copy)]
pub struct Block {
    pub start: u64,
    pub end: u64,
    pub text_length: u64,
    /// Where its header is in the file.
    offset: u64,
    frame_length: u64,
}

impl Block {
    /// Whether redraws were taken out of its range.
    pub fn is_thinned(&self) -> bool {
        self.text_length < self.end - self.start
    }

    pub fn text(&self, file: &File) -> io::Result<Vec<u8>> {
        let mut frame = vec![0; self.frame_length as usize];
        file.read_exact_at(&mut frame, self.offset + HEADER)?;
        zstd::bulk::decompress(&frame, self.text_length as usize)
    }

    fn header(&self) -> Vec<u8> {
        [SKIPPABLE_FRAME, self.start, self.end, self.text_length, self.frame_length]
            .map(u64::to_le_bytes)
            .concat()
    }

    fn read(file: &File, offset: u64) -> Option<Self> {
        let mut words = [[0; 8]; 5];
        file.read_exact_at(words.as_flattened_mut(), offset).ok()?;
        let [magic, start, end, text_length, frame_length] = words.map(u64::from_le_bytes);
        let is_sound = magic == SKIPPABLE_FRAME
            && text_length <= end.checked_sub(start)?.min(LARGEST_BLOCK as u64)
            && frame_length <= 2 * LARGEST_BLOCK as u64;
        is_sound.then_some(Self { start, end, text_length, offset, frame_length })
    }

    fn next_offset(&self) -> u64 {
        self.offset + HEADER + self.frame_length
    }
}

/// The whole ones, in order.
pub fn blocks(file: &File) -> impl Iterator<Item = Block> {
    let length = file.metadata().map_or(0, |found| found.len());
    let all = std::iter::successors(Block::read(file, 0), |block| Block::read(file, block.next_offset()));
    all.take_while(move |block| block.next_offset() <= length)
}

pub fn compress(text: &[u8]) -> io::Result<Vec<u8>> {
    zstd::bulk::compress(text, LEVEL)
}

/// An archive that is being added to.
pub struct Archive {
    file: File,
    last: Option<Block>,
}

impl Archive {
    /// `file` must be open for reading and writing.
    pub fn new(file: File) -> Self {
        let last = blocks(&file).last();
        Self { file, last }
    }

    pub fn length(&self) -> u64 {
        self.last.map_or(0, |last| last.next_offset())
    }

    /// The position in the output up to which it goes.
    pub fn end(&self) -> u64 {
        self.last.map_or(0, |last| last.end)
    }

    /// Adds `text` as what is left of the range from `start` to `end`.
    pub fn add(&mut self, start: u64, end: u64, text: &[u8]) -> io::Result<()> {
        // Otherwise a progress bar that never ends would fill the archive with headers.
        if let Some(last) = self.last.filter(|last| text.is_empty() && last.end == start) {
            let longer = Block { end, ..last };
            self.file.write_all_at(&longer.header(), longer.offset)?;
            self.last = Some(longer);
            return Ok(());
        }
        let frame = compress(text)?;
        let offset = self.length();
        let block =
            Block { start, end, text_length: text.len() as u64, offset, frame_length: frame.len() as u64 };
        if let Err(error) = self.file.write_all_at(&[block.header(), frame].concat(), offset) {
            _ = self.file.set_len(offset);
            return Err(error);
        }
        self.last = Some(block);
        Ok(())
    }

    pub fn into_file(self) -> File {
        self.file
    }
}
