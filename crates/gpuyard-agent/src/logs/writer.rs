//! Appending to a log, and keeping it within its cap.
//!
//! At the cap, the oldest plain file loses its redraws and goes into the archive. Only once that holds half of the
//! cap are lines dropped, from the middle.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use gpuyard_core::retention::{self, SMALL_LOG};
use gpuyard_core::units::Bytes;

use super::archive::{Archive, HEADER, LARGEST_BLOCK};
use super::parts::{self, PlainFile, Source};
use super::redraws::{LOOKAHEAD, without_redraws};
use crate::home::{Disk, create_folder, open_plain, open_up};

const LARGEST_FILE: u64 = 32 << 20;

struct Segment {
    start: u64,
    end: u64,
    plain: PlainFile,
}

/// What a log has lost while this writer had it.
#[derive(Default)]
pub struct Losses {
    pub redraws: Bytes,
    pub over_cap: Bytes,
    /// Somebody removed the files that held it.
    pub deleted: Bytes,
}

pub struct Writer {
    head: PathBuf,
    cap: u64,
    position: u64,
    /// The plain files, oldest first.
    segments: VecDeque<Segment>,
    /// The last of those, while it is being written.
    file: Option<File>,
    archive: Option<Archive>,
    /// What the archive counts for against the cap.
    archived: u64,
    /// How much may be written before the disk's free space is looked at again; unknown until the first write.
    allowance: Option<u64>,
    pub losses: Losses,
}

impl Writer {
    /// Goes on from where an earlier attempt stopped. A job that prints nothing gets no file.
    pub fn new(head: PathBuf, cap: Bytes) -> Self {
        let mut writer = Self {
            head,
            cap: cap.0.max(8),
            position: 0,
            segments: VecDeque::new(),
            file: None,
            archive: None,
            archived: 0,
            allowance: None,
            losses: Losses::default(),
        };
        for part in parts::list(&writer.head) {
            writer.position = writer.position.max(part.end);
            match part.source {
                Source::Plain(plain) => {
                    writer.segments.push_back(Segment { start: part.start, end: part.end, plain })
                }
                Source::Block(file, _) if writer.archived == 0 => {
                    writer.archived = file.metadata().map_or(0, |found| found.len())
                }
                Source::Block(..) => {}
            }
        }
        // A longer log may have been in the packer's hands a moment ago, so its files are left as they are.
        if writer.position <= SMALL_LOG.0 && writer.archived == 0 && writer.segments.len() == 1 {
            writer.file = open_for_appending(&writer.segments[0].plain.path).ok();
        }
        writer
    }

    pub fn cap(&self) -> Bytes {
        Bytes(self.cap)
    }

    /// Lets a job's last words into the disk's reserve.
    pub fn allow(&mut self, bytes: u64) {
        self.allowance = Some(bytes);
    }

    /// What is kept of the output: the archive as it was found, and whatever has been added before compression.
    pub fn kept(&self) -> Bytes {
        Bytes(self.archived + self.plain_bytes())
    }

    fn plain_bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.end - segment.start).sum()
    }

    fn segment_size(&self) -> u64 {
        (self.cap / 8).min(LARGEST_FILE)
    }

    /// Writes the open file again if it has been deleted, as by somebody who clears out `logs/`.
    pub fn restore_if_deleted(&mut self) -> io::Result<()> {
        let (Some(old), Some(last)) = (&mut self.file, self.segments.back()) else { return Ok(()) };
        if old.metadata()?.nlink() > 0 {
            return Ok(());
        }
        let mut new = create(&self.head, last.start)?;
        old.rewind()?;
        if let Err(error) = io::copy(old, &mut new) {
            _ = fs::remove_file(&last.plain.path);
            return Err(error);
        }
        self.file = Some(new);
        let before = self.kept();
        self.segments.retain(|segment| segment.plain.path.exists());
        if !parts::archive_path(&self.head).exists() {
            self.archive = None;
            self.archived = 0;
        }
        self.losses.deleted += before - self.kept();
        Ok(())
    }

    fn check_space(&mut self) -> io::Result<u64> {
        let disk = self.head.ancestors().skip(1).find_map(Disk::of);
        let Some(disk) = disk else { return Ok(u64::MAX) };
        let reserve = retention::reserve(disk.size);
        if self.allowance.is_some() && disk.free < reserve {
            return Err(io::ErrorKind::StorageFull.into());
        }
        Ok(reserve.0 / 4)
    }

    fn begin_segment(&mut self) -> io::Result<()> {
        self.restore_if_deleted()?;
        self.file = None;
        self.segments.pop_back_if(|last| last.start == last.end);
        while self.kept().0 + self.segment_size() > self.cap && self.can_shrink() {
            self.shrink()?;
        }
        self.file = Some(create(&self.head, self.position)?);
        let plain = PlainFile { path: parts::path_at(&self.head, self.position), offset: 0 };
        self.segments.push_back(Segment { start: self.position, end: self.position, plain });
        Ok(())
    }

    /// The last quarter of the cap always stays as it was written.
    fn can_shrink(&self) -> bool {
        self.segments
            .front()
            .is_some_and(|oldest| self.plain_bytes() - (oldest.end - oldest.start) >= self.cap / 4)
    }

    fn shrink(&mut self) -> io::Result<()> {
        let Some(oldest) = self.segments.front() else { return Ok(()) };
        let length = Bytes(oldest.end - oldest.start);
        if self.archived >= self.cap / 2 {
            self.losses.over_cap += length;
        } else {
            match self.archive_oldest() {
                Err(error) if error.kind() == io::ErrorKind::NotFound => self.losses.deleted += length,
                archived => archived?,
            }
        }
        if let Some(oldest) = self.segments.pop_front() {
            _ = fs::remove_file(oldest.plain.path);
        }
        Ok(())
    }

    fn archive_oldest(&mut self) -> io::Result<()> {
        let oldest = &self.segments[0];
        let file = oldest.plain.open(oldest.start)?;
        let archive = match &mut self.archive {
            Some(archive) => archive,
            unopened => unopened.insert(Archive::new(open_for_writing(&parts::archive_path(&self.head))?)),
        };
        // An earlier try may have got part of the way.
        let mut start = oldest.start.max(archive.end());
        while start < oldest.end {
            let length = (oldest.end - start).min(LARGEST_BLOCK as u64) as usize;
            let mut output = vec![0; (oldest.end - start).min((length + LOOKAHEAD) as u64) as usize];
            file.read_exact_at(&mut output, start - oldest.start + oldest.plain.offset)?;
            if output.len() < length + LOOKAHEAD {
                output.extend(following(&self.segments));
            }
            let text = without_redraws(&output, length);
            archive.add(start, start + length as u64, &text)?;
            if !text.is_empty() {
                self.archived += HEADER + text.len() as u64;
            }
            self.losses.redraws += Bytes((length - text.len()) as u64);
            start += length as u64;
        }
        Ok(())
    }
}

/// The output just after the oldest segment.
fn following(segments: &VecDeque<Segment>) -> Vec<u8> {
    let mut output = vec![0; LOOKAHEAD];
    let next = segments.get(1).filter(|next| next.start == segments[0].end);
    let count =
        next.and_then(|next| next.plain.open(next.start).ok()?.read_at(&mut output, next.plain.offset).ok());
    output.truncate(count.unwrap_or(0));
    output
}

impl Write for Writer {
    fn write(&mut self, output: &[u8]) -> io::Result<usize> {
        let allowance = match self.allowance {
            None | Some(0) => self.check_space()?,
            Some(left) => left,
        };
        self.allowance = Some(allowance);
        let used = self.segments.back().map_or(0, |last| last.end - last.start);
        if self.file.is_none() || used >= self.segment_size() {
            self.begin_segment()?;
        }
        let size = self.segment_size();
        let (Some(file), Some(last)) = (&mut self.file, self.segments.back_mut()) else { return Ok(0) };
        let room = (size - (last.end - last.start)).min(allowance);
        let count = match file.write(&output[..(output.len() as u64).min(room) as usize]) {
            // `ulimit -f` is for each file, so the log goes on in the next.
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge && last.end > last.start => {
                self.file = None;
                return self.write(output);
            }
            written => written?,
        };
        self.position += count as u64;
        last.end = self.position;
        self.allowance = Some(allowance - count as u64);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn create(head: &Path, start: u64) -> io::Result<File> {
    let path = parts::path_at(head, start);
    match open_for_appending(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            for folder in [head.parent(), path.parent()].into_iter().flatten() {
                create_folder(folder)?;
            }
            open_for_appending(&path)
        }
        opened => opened,
    }
}

fn open_for_appending(path: &Path) -> io::Result<File> {
    open_plain(path, File::options().read(true).append(true).create(true).mode(0o600))
        .inspect(|_| open_up(path))
}

pub(super) fn open_for_writing(path: &Path) -> io::Result<File> {
    open_plain(path, File::options().read(true).write(true).create(true).mode(0o600))
        .inspect(|_| open_up(path))
}
