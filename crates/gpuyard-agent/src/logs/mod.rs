//! A job's output, capped by keeping its head and its tail.
//!
//! `ID.log` is the start of the output, as plain text. Once that has its half of the cap, output goes to
//! `ID.tail0` and `ID.tail1` in turn, each new one replacing the older. A tail's first line gives the position of
//! its first byte in the whole output, which tells a reader the order and what is missing.

mod reader;
mod writer;

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use gpuyard_core::units::Bytes;

pub use self::reader::{Piece, Reader};
pub(crate) use self::writer::Writer;

/// Twenty digits and a line end.
const HEADER: u64 = 21;

struct Segment {
    file: File,
    /// Which tail it is; `None` for the head.
    tail: Option<usize>,
    /// The part of the whole output that it holds.
    start: u64,
    end: u64,
}

impl Segment {
    fn header(&self) -> u64 {
        self.tail.map_or(0, |_| HEADER)
    }
}

fn path_of(head: &Path, tail: Option<usize>) -> PathBuf {
    tail.map_or_else(|| head.to_owned(), |number| head.with_extension(format!("tail{number}")))
}

const PARTS: [Option<usize>; 3] = [None, Some(0), Some(1)];

/// The segments that exist, in order.
fn segments(head: &Path) -> Vec<Segment> {
    let open = |tail: Option<usize>| {
        let mut file = crate::home::open_plain(&path_of(head, tail), File::options().read(true)).ok()?;
        let mut header = String::new();
        (&mut file).take(tail.map_or(0, |_| HEADER)).read_to_string(&mut header).ok()?;
        let start: u64 = if tail.is_some() { header.strip_suffix('\n')?.parse().ok()? } else { 0 };
        let length = file.metadata().ok()?.len().saturating_sub(header.len() as u64);
        Some(Segment { file, tail, start, end: start.checked_add(length)? })
    };
    let mut segments: Vec<_> = PARTS.into_iter().filter_map(open).collect();
    segments.sort_by_key(|segment| segment.start);
    segments
}

pub(crate) fn stored(head: &Path) -> Bytes {
    PARTS
        .into_iter()
        .flat_map(|tail| fs::symlink_metadata(path_of(head, tail)))
        .filter(fs::Metadata::is_file)
        .map(|file| Bytes(file.len()))
        .sum()
}

pub(crate) fn remove(head: &Path) {
    for tail in PARTS {
        _ = fs::remove_file(path_of(head, tail));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const CAP: u64 = 4096;

    /// The output as a reader sees it, with `None` for each dropped byte.
    fn drain(reader: &mut Reader, into: &mut Vec<Option<u8>>) {
        while let Some(piece) = reader.next_piece().unwrap() {
            match piece {
                Piece::Text(text) => into.extend(text.into_iter().map(Some)),
                Piece::Dropped(count) => into.extend((0..count.0).map(|_| None)),
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn head_and_tail_survive_restarts_and_followers(writes in proptest::collection::vec((1..3000usize, any::<bool>(), any::<bool>()), 1..20)) {
            let folder = tempfile::tempdir().unwrap();
            let head = folder.path().join("1.log");
            let (mut writer, mut follower) = (Writer::new(head.clone(), Bytes(CAP)), Reader::new(head.clone()));
            let (mut output, mut followed, mut read) = (Vec::new(), Vec::new(), Vec::new());
            for (length, restart, follow) in writes {
                let chunk: Vec<_> = (output.len()..).take(length).map(|position| (position % 251) as u8).collect();
                writer.write(&chunk);
                output.extend(chunk);
                if restart {
                    writer = Writer::new(head.clone(), Bytes(CAP));
                }
                if follow {
                    drain(&mut follower, &mut followed);
                }
            }
            drain(&mut follower, &mut followed);
            drain(&mut Reader::new(head), &mut read);
            for seen in [followed, read] {
                prop_assert_eq!(seen.len(), output.len());
                for (position, (seen, written)) in seen.into_iter().zip(&output).enumerate() {
                    let must_be_kept = position < CAP as usize / 2 || output.len() - position <= CAP as usize / 4;
                    prop_assert!(seen.map_or(!must_be_kept, |seen| seen == *written));
                }
            }
            prop_assert!(writer.stored().0 <= CAP + 2 * HEADER);
        }
    }
}
