//! Appending to a log, and keeping it within its cap.
//!
//! At the cap, the oldest plain file loses its redraws and goes into the archive. Only once that holds half of the
//! cap are lines dropped, from the middle. On a disk that is short, the same is done before the cap.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use gpuyard_core::retention::{self, SMALL_LOG};
use gpuyard_core::units::Bytes;

use super::archive::{Archive, HEADER, LARGEST_BLOCK};
use super::parts::{self, PlainFile, Source};
use super::reader::Stretch;
use super::redraws::{LOOKAHEAD, without_redraws};
use crate::formats::home::{Disk, create_folder, open_plain, open_up};
use crate::sys::error::is_lack_of_space;

const LARGEST_FILE: u64 = 32 << 20;
/// The most that waits in memory while its file makes way.
const MOST_SQUEEZED: usize = 2 << 20;

struct Segment {
    start: u64,
    end: u64,
    plain: PlainFile,
}

/// What a log has lost while this writer had it.
#[derive(Default)]
pub struct Losses {
    pub redraws: Bytes,
    /// Some of those went for lack of space, and not for the cap.
    pub lacked_space: bool,
    pub over_cap: Bytes,
    /// Something else took the space that was freed for it.
    pub for_space: Bytes,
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
    /// A file can be archived only as a whole, so on a small disk the files are small too.
    largest_file: u64,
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
            largest_file: LARGEST_FILE,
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
        (self.cap / 8).min(self.largest_file)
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

    /// Returns how much may be written before the next look.
    fn check_space(&mut self) -> io::Result<u64> {
        let look = |head: &Path| head.ancestors().skip(1).find_map(Disk::of);
        let Some(mut disk) = look(&self.head) else { return Ok(u64::MAX) };
        let reserve = retention::reserve(disk.size);
        self.largest_file = LARGEST_FILE.min(reserve.0);
        while disk.free < retention::ample_space(disk.size)
            && self.segments.len() > 1
            && self.archived < self.cap / 2
        {
            if self.shrink().is_err() {
                break;
            }
            self.losses.lacked_space = true;
            disk = look(&self.head).unwrap_or(disk);
        }
        if self.allowance.is_some() && disk.free < reserve {
            return Err(io::ErrorKind::StorageFull.into());
        }
        Ok(reserve.0 / 4)
    }

    fn begin_segment(&mut self) -> io::Result<()> {
        self.restore_if_deleted()?;
        self.file = None;
        self.segments.pop_back_if(|last| last.start == last.end);
        self.leave_page_cache();
        while self.kept().0 + self.segment_size() > self.cap && self.can_shrink() {
            self.shrink()?;
        }
        self.file = Some(create(&self.head, self.position)?);
        let plain = PlainFile { path: parts::path_at(&self.head, self.position), offset: 0 };
        self.segments.push_back(Segment { start: self.position, end: self.position, plain });
        Ok(())
    }

    /// A long log would push the job's data out of the cache, and fresh pages cost more than reused ones. The first
    /// request only starts the writing to disk, so each file gets several.
    fn leave_page_cache(&self) {
        let recent =
            self.segments.iter().rev().take(3).filter(|segment| segment.end - segment.start >= LARGEST_FILE);
        for file in recent.flat_map(|segment| segment.plain.open(segment.start)) {
            _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
        }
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

    fn archive(&mut self) -> io::Result<&mut Archive> {
        Ok(match &mut self.archive {
            Some(archive) => archive,
            unopened => unopened.insert(Archive::new(open_for_writing(&parts::archive_path(&self.head))?)),
        })
    }

    fn archive_oldest(&mut self) -> io::Result<()> {
        // An earlier try may have got part of the way.
        let mut start = self.archive()?.end().max(self.segments[0].start);
        while start < self.segments[0].end {
            let stretch = self.thinned(start)?;
            start = stretch.end;
            self.add_to_archive(&stretch)?;
        }
        Ok(())
    }

    /// One block of the oldest segment, without its redraws.
    fn thinned(&self, start: u64) -> io::Result<Stretch> {
        let oldest = &self.segments[0];
        let length = (oldest.end - start).min(LARGEST_BLOCK as u64) as usize;
        let mut output = vec![0; (oldest.end - start).min((length + LOOKAHEAD) as u64) as usize];
        oldest
            .plain
            .open(oldest.start)?
            .read_exact_at(&mut output, start - oldest.start + oldest.plain.offset)?;
        if output.len() < length + LOOKAHEAD {
            output.extend(following(&self.segments));
        }
        Ok(Stretch { start, end: start + length as u64, text: without_redraws(&output, length) })
    }

    fn add_to_archive(&mut self, Stretch { start, end, text }: &Stretch) -> io::Result<()> {
        self.archive()?.add(*start, *end, text)?;
        if !text.is_empty() {
            self.archived += HEADER + text.len() as u64;
        }
        self.losses.redraws += Bytes(end - start - text.len() as u64);
        Ok(())
    }

    /// For a disk or a quota that takes nothing more. If the oldest file is mostly redraws, it is removed first, and
    /// its lines are archived in the space that this frees. Returns whether it was.
    fn archive_in_place(&mut self) -> io::Result<bool> {
        let Some(oldest) = self.segments.front().filter(|oldest| oldest.end - oldest.start > SMALL_LOG.0)
        else {
            return Ok(false);
        };
        let (end, most) = (oldest.end, MOST_SQUEEZED.min((oldest.end - oldest.start) as usize / 4));
        let mut start = oldest.start.max(self.archive.as_ref().map_or(0, Archive::end));
        let mut stretches = Vec::new();
        let mut size = 0;
        while start < end {
            let stretch = self.thinned(start)?;
            size += stretch.text.len();
            if size > most {
                return Ok(false);
            }
            start = stretch.end;
            stretches.push(stretch);
        }
        if self.segments.len() == 1 {
            self.file = None;
        }
        if let Some(oldest) = self.segments.pop_front() {
            _ = fs::remove_file(oldest.plain.path);
        }
        self.losses.lacked_space = true;
        for stretch in stretches {
            if self.add_to_archive(&stretch).is_err() {
                self.losses.for_space += Bytes(stretch.end - stretch.start);
            }
        }
        Ok(true)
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

impl Writer {
    fn append(&mut self, output: &[u8]) -> io::Result<usize> {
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
                return self.append(output);
            }
            written => written?,
        };
        self.position += count as u64;
        last.end = self.position;
        self.allowance = Some(allowance - count as u64);
        Ok(count)
    }
}

impl Write for Writer {
    fn write(&mut self, output: &[u8]) -> io::Result<usize> {
        match self.append(output) {
            Err(error) if is_lack_of_space(&error) && self.archive_in_place().unwrap_or(false) => {
                self.append(output)
            }
            written => written,
        }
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
