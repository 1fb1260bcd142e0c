//! A job's output, as parts that each hold a range of its bytes.
//!
//! | File | Holds |
//! |---|---|
//! | `ID.log` | the start of the output, as plain text; for most jobs that is all of it |
//! | `ID.parts/N` | plain text from position N |
//! | `ID.log.zst` | compressed blocks: the whole log once it is finished, or the start of one that is over its cap |
//! | `ID.tail0`, `ID.tail1` | plain text after a line with its position, as version 0.1 wrote it |
//!
//! A range that no part holds has been dropped. A part is removed only after its text is in another, so a reader
//! or a crash in between finds it twice rather than not at all.

mod archive;
mod packing;
mod parts;
mod reader;
mod redraws;
mod screen;
mod writer;

use std::fs;
use std::path::Path;

use gpuyard_core::units::Bytes;

pub(crate) use self::packing::{Loss, pack};
pub use self::reader::{Piece, Reader};
pub use self::screen::{LastLines, MOST_LINES, Screen, last_lines};
pub(crate) use self::writer::Writer;

/// What a log takes on disk.
pub(crate) fn stored(head: &Path) -> Bytes {
    let files = parts::files(head).into_iter().flat_map(fs::symlink_metadata).filter(fs::Metadata::is_file);
    files.map(|file| Bytes(file.len())).sum()
}

pub fn exists(head: &Path) -> bool {
    !parts::list(head).is_empty()
}

pub(crate) fn remove(head: &Path) {
    for file in parts::files(head) {
        _ = fs::remove_file(file);
    }
    _ = fs::remove_dir(parts::folder(head));
}

#[cfg(test)]
mod tests;
