//! Compressing a finished log, and cutting it if it must be smaller still.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

use gpuyard_core::retention::SMALL_LOG;
use gpuyard_core::units::Bytes;
use serde::{Deserialize, Serialize};

use super::archive::{self, Archive, HEADER, LARGEST_BLOCK};
use super::parts;
use super::reader::{Reader, Stretch};
use super::redraws::{LOOKAHEAD, without_redraws};
use super::writer::open_for_writing;

/// What the log has lost to its limit.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Loss {
    Nothing,
    Redraws,
    Middle,
}

pub fn pack(head: &Path, limit: Bytes) -> io::Result<Loss> {
    let (draft, target) = (parts::draft_path(head), parts::archive_path(head));
    _ = fs::remove_file(&draft);
    let old_files = parts::files(head);
    let plan = Plan::make(head, limit)?;
    let write = |file: File| {
        let mut file = plan.write(file)?;
        file.rewind().map(|()| file)
    };
    if let Err(error) = open_for_writing(&draft).and_then(write).and_then(|file| file.sync_all()) {
        _ = fs::remove_file(&draft);
        if limit > SMALL_LOG || !crate::sys::error::is_shortage(&error) {
            return Err(error);
        }
        // On a disk with no room for a copy, the little that stays waits in memory while the log makes way.
        let mut kept =
            write(rustix::fs::memfd_create("gpuyard-log", rustix::fs::MemfdFlags::CLOEXEC)?.into())?;
        super::remove(head);
        io::copy(&mut kept, &mut open_for_writing(&draft)?)?;
    }
    fs::rename(&draft, &target)?;
    for file in old_files.into_iter().filter(|file| *file != target) {
        _ = fs::remove_file(file);
    }
    _ = fs::remove_dir(parts::folder(head));
    Ok(plan.loss)
}

struct Plan {
    head: PathBuf,
    block_size: usize,
    loss: Loss,
    /// The numbers of the blocks that are left out.
    dropped: std::ops::Range<usize>,
}

impl Plan {
    fn make(head: &Path, limit: Bytes) -> io::Result<Self> {
        let mut plan =
            Self { head: head.to_owned(), block_size: LARGEST_BLOCK, loss: Loss::Nothing, dropped: 0..0 };
        // Compression adds less than an eighth to text that it can't shorten.
        let stored = super::stored(head).0;
        if stored + stored / 8 <= limit.0 || plan.sizes()?.iter().sum::<u64>() <= limit.0 {
            return Ok(plan);
        }
        plan.loss = Loss::Redraws;
        if plan.sizes()?.iter().sum::<u64>() <= limit.0 {
            return Ok(plan);
        }
        plan.loss = Loss::Middle;
        plan.block_size = (limit.0 / 8).clamp(32, LARGEST_BLOCK as u64) as usize;
        let sizes = plan.sizes()?;
        let first = fitting(sizes.iter(), limit.0 / 2);
        let last = fitting(sizes[first..].iter().rev(), limit.0 - sizes[..first].iter().sum::<u64>());
        plan.dropped = first..sizes.len() - last;
        Ok(plan)
    }

    /// What each block would take. One without text only lengthens the range of the block before it.
    fn sizes(&self) -> io::Result<Vec<u64>> {
        let mut sizes = Vec::new();
        let mut last_end = None;
        self.each_block(|start, end, text| {
            let is_merged = text.is_empty() && last_end == Some(start);
            sizes.push(if is_merged { 0 } else { HEADER + archive::compress(text)?.len() as u64 });
            last_end = Some(end);
            Ok(())
        })?;
        Ok(sizes)
    }

    fn write(&self, file: File) -> io::Result<File> {
        let mut archive = Archive::new(file);
        let mut number = 0;
        let mut is_in_gap = false;
        self.each_block(|start, end, text| {
            // A block without text would need a header of its own after the gap, which was not planned for.
            is_in_gap = self.dropped.contains(&number) || (is_in_gap && text.is_empty());
            number += 1;
            if is_in_gap { Ok(()) } else { archive.add(start, end, text) }
        })?;
        Ok(archive.into_file())
    }

    fn each_block(&self, mut visit: impl FnMut(u64, u64, &[u8]) -> io::Result<()>) -> io::Result<()> {
        let mut reader = Reader::new(self.head.clone());
        let mut next = reader.next_stretch()?;
        while let Some(Stretch { mut start, end, mut text }) = next {
            next = reader.next_stretch()?;
            if self.loss != Loss::Nothing {
                let length = text.len();
                if let Some(following) = next.as_ref().filter(|following| following.start == end) {
                    text.extend(following.text.iter().take(LOOKAHEAD));
                }
                text = without_redraws(&text, length);
            }
            let mut rest = &text[..];
            while rest.len() > self.block_size {
                visit(start, start + self.block_size as u64, &rest[..self.block_size])?;
                start += self.block_size as u64;
                rest = &rest[self.block_size..];
            }
            visit(start, end, rest)?;
        }
        Ok(())
    }
}

/// How many of the first `sizes` fit in `room`.
fn fitting<'a>(sizes: impl Iterator<Item = &'a u64>, room: u64) -> usize {
    let mut sum = 0;
    let fits = |size: &&u64| {
        sum += **size;
        sum <= room
    };
    sizes.take_while(fits).count()
}
