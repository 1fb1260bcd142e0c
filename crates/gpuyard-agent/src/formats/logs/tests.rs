use std::io::Write;
use std::path::PathBuf;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::packing::{Loss, pack};
use super::*;

const CAP: u64 = 4096;

fn log() -> (tempfile::TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let head = folder.path().join("logs/1.log");
    (folder, head)
}

/// The output as a reader sees it, with `None` for each dropped byte.
fn drain(reader: &mut Reader, into: &mut Vec<Option<u8>>) {
    while let Some(piece) = reader.next_piece().unwrap() {
        match piece {
            Piece::Text(text) => into.extend(text.into_iter().map(Some)),
            Piece::Dropped(count) => into.extend((0..count.0).map(|_| None)),
            Piece::RedrawsDropped => unreachable!("this output has no redraws"),
        }
    }
}

fn shown(head: &Path) -> String {
    let mut reader = Reader::new(head.to_owned());
    let pieces = std::iter::from_fn(|| reader.next_piece().unwrap());
    String::from_utf8_lossy(&pieces.flat_map(Piece::into_bytes).collect::<Vec<_>>()).into_owned()
}

/// Digits that hardly compress.
fn noise(number: u64) -> u64 {
    (number ^ number << 21)
        .wrapping_mul(0x9E37_79B9_7F4A_7C15)
        .rotate_left(17)
        .wrapping_mul(0xD6E8_FEB8_6659_FD93)
}

fn write_epochs(writer: &mut Writer) {
    for epoch in 0..72 {
        let bar: String =
            (0..1500).map(|step| format!("\r{step}/1500 {}", noise(epoch * 1500 + step))).collect();
        writer.write_all(format!("{bar}\nRESULT {epoch}\n").as_bytes()).unwrap();
    }
}

fn results(head: &Path) -> Vec<u64> {
    shown(head).lines().filter_map(|line| line.strip_prefix("RESULT ")?.parse().ok()).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn head_and_tail_survive_restarts_and_followers(writes in proptest::collection::vec((1..3000usize, any::<bool>(), any::<bool>()), 1..20)) {
        let (_folder, head) = log();
        let (mut writer, mut follower) = (Writer::new(head.clone(), Bytes(CAP)), Reader::new(head.clone()));
        let (mut output, mut followed, mut read) = (Vec::new(), Vec::new(), Vec::new());
        for (length, restart, follow) in writes {
            let chunk: Vec<_> = (output.len()..).take(length).map(|position| 32 + (noise(position as u64) % 223) as u8).collect();
            writer.write_all(&chunk).unwrap();
            output.extend(chunk);
            if restart {
                writer = Writer::new(head.clone(), Bytes(CAP));
            }
            if follow {
                drain(&mut follower, &mut followed);
            }
        }
        drain(&mut follower, &mut followed);
        drain(&mut Reader::new(head.clone()), &mut read);
        for seen in [followed, read] {
            prop_assert_eq!(seen.len(), output.len());
            for (position, (seen, written)) in seen.into_iter().zip(&output).enumerate() {
                // Blocks' headers count towards the first half.
                let must_be_kept = position < CAP as usize * 3 / 8 || output.len() - position <= CAP as usize / 4;
                prop_assert!(seen.map_or(!must_be_kept, |seen| seen == *written));
            }
        }
        prop_assert!(stored(&head).0 <= CAP + CAP / 8);
    }
}

#[test]
fn at_the_cap_redraws_go_and_every_line_stays() {
    let (_folder, head) = log();
    let mut writer = Writer::new(head.clone(), Bytes(32 << 10));
    write_epochs(&mut writer);
    assert!(results(&head).into_iter().eq(0..72));
    assert!(stored(&head).0 <= 32 << 10 && writer.losses.over_cap == Bytes::ZERO);
    assert_eq!(shown(&head).matches("[gpuyard: redraws").count(), 1);
}

#[test]
fn packing_changes_no_byte_for_a_reader_a_follower_or_a_later_attempt() {
    let (_folder, head) = log();
    let mut writer = Writer::new(head.clone(), Bytes::mib(8));
    write_epochs(&mut writer);
    let before = shown(&head);
    let mut follower = Reader::new(head.clone());
    let mut followed = follower.next_piece().unwrap().unwrap().into_bytes();
    assert_eq!(pack(&head, Bytes::mib(8)).unwrap(), Loss::Nothing);
    assert!(stored(&head).0 < before.len() as u64 * 2 / 3);
    let archive = fs::File::open(parts::archive_path(&head)).unwrap();
    assert!(zstd::decode_all(archive).unwrap() == before.as_bytes());

    Writer::new(head.clone(), Bytes::mib(8)).write_all(b"again\n").unwrap();
    followed.extend(std::iter::from_fn(|| follower.next_piece().unwrap()).flat_map(Piece::into_bytes));
    assert!(shown(&head) == before + "again\n" && followed == shown(&head).as_bytes());
    assert_eq!(last_lines(&head, 2, Bytes(u64::MAX)).unwrap().lines, ["RESULT 71", "again"]);
    assert_eq!(last_lines(&head, 9999, Bytes(u64::MAX)).unwrap().lines.len(), 145);
}

#[test]
fn a_cut_takes_redraws_first_and_then_the_middle() {
    let (_folder, head) = log();
    write_epochs(&mut Writer::new(head.clone(), Bytes::mib(8)));
    assert_eq!(pack(&head, Bytes(16 << 10)).unwrap(), Loss::Redraws);
    assert!(results(&head).into_iter().eq(0..72));
    assert_eq!(pack(&head, Bytes(1200)).unwrap(), Loss::Middle);
    let left = results(&head);
    assert!(stored(&head).0 <= 1200 && left.starts_with(&[0]) && left.ends_with(&[71]), "{left:?}");
    assert!(shown(&head).contains("of output dropped here"));
}

#[test]
fn a_log_of_version_0_1_is_read_continued_and_packed() {
    let (_folder, head) = log();
    fs::create_dir(head.parent().unwrap()).unwrap();
    fs::write(&head, "head\n").unwrap();
    fs::write(head.with_extension("tail1"), format!("{:020}\nolder\n", 1029)).unwrap();
    fs::write(head.with_extension("tail0"), format!("{:020}\nnewer\n", 1035)).unwrap();
    Writer::new(head.clone(), Bytes(CAP)).write_all(b"more\n").unwrap();
    let expected = "head\n\n[gpuyard: 1K of output dropped here]\nolder\nnewer\nmore\n";
    assert_eq!(shown(&head), expected);
    pack(&head, Bytes(CAP)).unwrap();
    assert_eq!(shown(&head), expected);
    remove(&head);
    assert_eq!(fs::read_dir(head.parent().unwrap()).unwrap().count(), 0);
}

#[test]
fn a_damaged_archive_gives_what_is_whole_or_an_error() {
    let (_folder, head) = log();
    Writer::new(head.clone(), Bytes(CAP)).write_all(&b"line\n".repeat(300)).unwrap();
    pack(&head, Bytes(CAP)).unwrap();
    let path = parts::archive_path(&head);
    let sound = fs::read(&path).unwrap();
    for at in 0..sound.len() {
        fs::write(&path, &sound[..at]).unwrap();
        assert!("line\n".repeat(300).starts_with(&shown(&head)));
        let mut damaged = sound.clone();
        damaged[at] ^= 0xff;
        fs::write(&path, damaged).unwrap();
        assert!(last_lines(&head, 3, Bytes(u64::MAX)).is_ok_and(|last| last.lines.len() <= 3) || at >= 24);
    }
}
