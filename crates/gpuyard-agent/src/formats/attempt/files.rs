//! The two files through which a daemon and a shim share one attempt, across any number of daemon restarts.
//!
//! The **record** decides whether the attempt runs. The daemon creates it empty. Whoever locks it first and finds
//! it still empty writes the verdict: the shim a `started` line, or the daemon a byte that voids it. The shim keeps
//! the lock for life and appends lines; one without its line end doesn't count.
//!
//! The **control** pipe carries orders to the shim, and breaks when the shim is gone.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use gpuyard_api::lines;
use gpuyard_api::metrics::Whereabouts;
use gpuyard_core::job::FoundCode;
use gpuyard_core::outcome::Outcome;
use gpuyard_core::process::{JobCgroup, ProcessId};
use rustix::fs::{CWD, Mode};
use serde::{Deserialize, Serialize};

use crate::formats::guard_ledger::GuardLedger;
use crate::formats::home::{open_plain, read_plain};
use crate::sys::error::{Doing, Result};
use crate::sys::identity::FsUidGuard;

const FORMAT: u32 = 1;
const LARGEST_RECORD: u64 = 64 << 10;
const GUESTS: &str = "guests";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Started {
        format: u32,
        shim: ProcessId,
    },
    /// The last of these counts.
    Confined(Option<JobCgroup>),
    Spawned(ProcessId),
    /// Its first process has exited, and what that left is being waited for.
    Background,
    /// One that its user should have before it ends. The outcome repeats it.
    Warning(String),
    FoundCode(FoundCode),
    Ended(Outcome),
}

#[derive(Debug, PartialEq)]
pub enum Status {
    /// It never ran, and now never will.
    Void,
    Running,
    Ended(Outcome),
    /// The shim died without saying how the job ended. The job may still run.
    Abandoned {
        main: Option<ProcessId>,
    },
}

pub struct Files {
    record: PathBuf,
    control: PathBuf,
    /// Under the service, whose they are. They are touched only as that user.
    owner: Option<u32>,
}

fn parse(record: &[u8]) -> impl Iterator<Item = Line> {
    let whole = record.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n"));
    whole.filter_map(|line| serde_json::from_slice(line).ok())
}

fn read(file: &File) -> io::Result<Vec<u8>> {
    let mut record = Vec::with_capacity(512);
    file.take(LARGEST_RECORD).read_to_end(&mut record)?;
    Ok(record)
}

impl Files {
    pub fn new(folder: &Path, token: &str) -> Self {
        Self { record: folder.join(token), control: folder.join(format!("{token}.control")), owner: None }
    }

    pub fn in_home(home: &crate::formats::home::Home, token: &str, owner: Option<u32>) -> Self {
        Self { owner, ..Self::new(&home.of_user(owner).attempts(), token) }
    }

    pub fn create(&self) -> Result<()> {
        let _as_user = FsUidGuard::of(self.owner);
        OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&self.record)
            .doing_to("create", &self.record)?;
        rustix::fs::mkfifoat(CWD, &self.control, Mode::from_raw_mode(0o600)).doing_to("create", &self.control)
    }

    pub fn remove(&self) {
        let as_user = FsUidGuard::of(self.owner);
        _ = fs::remove_file(&self.record);
        _ = fs::remove_file(&self.control);
        _ = fs::remove_file(self.last_error());
        _ = fs::remove_file(self.record.with_extension(GUESTS));
        drop(as_user);
        if let Some(token) = self.record.file_name() {
            GuardLedger::of(&token.to_string_lossy(), self.owner).remove();
        }
    }

    /// The service makes the folder for every attempt, and its user may only empty it.
    pub fn remove_rings(&self) {
        if let Some(token) = self.owner.and(self.record.file_name()) {
            _ = fs::remove_dir(gpuyard_probe::rings::folder_for(&token.to_string_lossy()));
        }
    }

    /// They come and go without limit, so they aren't in the record.
    pub fn publish_guests(&self, guests: &[ProcessId]) -> Result<()> {
        crate::formats::home::replace(&self.record.with_extension(GUESTS), &lines::encode(&guests))
    }

    /// `None` for a job that has had no container.
    pub fn guests(&self) -> Option<Vec<ProcessId>> {
        serde_json::from_slice(&self.contents(&self.record.with_extension(GUESTS))).ok()
    }

    pub fn last_error(&self) -> PathBuf {
        self.record.with_extension("error")
    }

    fn contents(&self, path: &Path) -> Vec<u8> {
        let _as_user = FsUidGuard::of(self.owner);
        read_plain(path, LARGEST_RECORD as usize)
    }

    fn open_record(&self) -> io::Result<File> {
        // NFS grants an exclusive lock only on a file that is open for writing.
        let _as_user = FsUidGuard::of(self.owner);
        open_plain(&self.record, OpenOptions::new().read(true).write(true))
    }

    fn open_pipe(&self, reads: bool) -> io::Result<File> {
        let _as_user = FsUidGuard::of(self.owner);
        let flags = libc::O_NONBLOCK | libc::O_NOFOLLOW | libc::O_NOCTTY;
        let pipe = OpenOptions::new().read(reads).write(true).custom_flags(flags).open(&self.control)?;
        if pipe.metadata()?.file_type().is_fifo() {
            Ok(pipe)
        } else {
            Err(io::Error::other("it isn't a pipe"))
        }
    }

    /// The shim's end. It is open for writing too, so that it doesn't report the end of file when a daemon dies.
    pub fn listen(&self) -> io::Result<File> {
        self.open_pipe(true)
    }

    /// The daemon's end. It fails when no shim listens.
    pub fn connect(&self) -> io::Result<File> {
        self.open_pipe(false)
    }

    pub fn whereabouts(&self) -> Whereabouts {
        let mut found = Whereabouts { guests: self.guests().unwrap_or_default(), ..Whereabouts::default() };
        for line in parse(&self.contents(&self.record)) {
            match line {
                Line::Started { shim, .. } => found.shim = Some(shim),
                Line::Confined(cgroup) => found.cgroup = cgroup,
                Line::Spawned(first) => {
                    found.first = Some(first);
                    found.is_complete = true;
                }
                Line::Background | Line::Warning(_) | Line::FoundCode(_) | Line::Ended(_) => {
                    found.is_complete = true
                }
            }
        }
        found
    }

    pub fn awaits_background_work(&self) -> bool {
        parse(&self.contents(&self.record)).any(|line| matches!(line, Line::Background))
    }

    pub fn found_code(&self) -> Option<FoundCode> {
        parse(&self.contents(&self.record)).find_map(|line| match line {
            Line::FoundCode(found) => Some(found),
            _ => None,
        })
    }

    pub fn warning(&self) -> Option<String> {
        parse(&self.contents(&self.record)).find_map(|line| match line {
            Line::Warning(warning) => Some(warning),
            _ => None,
        })
    }

    /// Whether its owner has put something else in the record's place.
    fn is_replaced(&self, error: &io::Error) -> bool {
        self.owner.is_some()
            && !matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::EIO))
    }

    /// Finds out how the attempt stands, and voids it if no shim has taken it.
    pub fn settle(&self) -> Result<Status> {
        let inspect = || {
            let file = match self.open_record() {
                // Somebody deleted it, so whether the job ran is unknown.
                Err(error) if error.kind() == io::ErrorKind::NotFound || self.is_replaced(&error) => {
                    return Ok(Status::Abandoned { main: None });
                }
                file => file?,
            };
            let shim_lives = match file.try_lock() {
                Ok(()) => false,
                Err(TryLockError::WouldBlock) => true,
                Err(TryLockError::Error(error)) => return Err(error),
            };
            let record = read(&file)?;
            let mut main = None;
            for line in parse(&record) {
                match line {
                    Line::Started { .. }
                    | Line::Confined(_)
                    | Line::Background
                    | Line::Warning(_)
                    | Line::FoundCode(_) => {}
                    Line::Spawned(process) => main = Some(process),
                    Line::Ended(outcome) => return Ok(Status::Ended(outcome)),
                }
            }
            if shim_lives {
                Ok(Status::Running)
            } else if record.contains(&b'\n') {
                Ok(Status::Abandoned { main })
            } else {
                // A hole needs no space, so this works on a full disk.
                file.set_len(1).map(|()| Status::Void)
            }
        };
        inspect().doing_to("read", &self.record)
    }

    /// Takes the attempt for this process. `None` if it is void or taken.
    pub fn take(&self, shim: ProcessId) -> Result<Option<Record>> {
        let take = || {
            let file = match self.open_record() {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                file => file?,
            };
            file.lock()?;
            if file.metadata()?.len() > 0 {
                return Ok(None);
            }
            let mut record = Record { file, length: 0 };
            record.append(&Line::Started { format: FORMAT, shim }).map(|()| Some(record))
        };
        take().doing_to("write", &self.record)
    }
}

/// The shim's hold on the record.
pub struct Record {
    file: File,
    length: u64,
}

impl Record {
    /// A failed write is written over by the next. All lines fit the block that the first one got, so a disk
    /// that has filled up since still takes them.
    fn append(&mut self, line: &Line) -> io::Result<()> {
        let line = lines::encode(line);
        self.file.write_all_at(&line, self.length)?;
        self.length += line.len() as u64;
        Ok(())
    }

    pub fn confined(&mut self, cgroup: Option<&JobCgroup>) {
        _ = self.append(&Line::Confined(cgroup.cloned()));
    }

    pub fn spawned(&mut self, main: ProcessId) {
        // It only helps to find the job if the shim is killed.
        _ = self.append(&Line::Spawned(main));
    }

    pub fn awaits_background_work(&mut self) {
        _ = self.append(&Line::Background);
    }

    pub fn found_code(&mut self, found: FoundCode) {
        _ = self.append(&Line::FoundCode(found));
    }

    pub fn warn(&mut self, warning: String) {
        _ = self.append(&Line::Warning(warning));
    }

    pub fn ended(&mut self, outcome: &Outcome) -> io::Result<()> {
        self.append(&Line::Ended(outcome.clone()))
    }
}

#[cfg(test)]
mod tests {
    use gpuyard_probe::process::ProcessIdExt;

    use super::*;

    fn attempt() -> (tempfile::TempDir, Files, ProcessId) {
        let folder = tempfile::tempdir().unwrap();
        let files = Files::new(folder.path(), "t");
        files.create().unwrap();
        (folder, files, ProcessId::current().unwrap())
    }

    #[test]
    fn a_late_shim_cannot_take_a_void_attempt() {
        let (_folder, files, shim) = attempt();
        assert_eq!(files.settle().unwrap(), Status::Void);
        assert!(files.take(shim).unwrap().is_none());
        assert_eq!(files.settle().unwrap(), Status::Void);
        files.remove();
        assert!(files.take(shim).unwrap().is_none());
    }

    #[test]
    fn a_taken_attempt_is_never_void() {
        let (_folder, files, shim) = attempt();
        let record = files.take(shim).unwrap();
        assert_eq!(files.settle().unwrap(), Status::Running);
        drop(record);
        assert_eq!(files.settle().unwrap(), Status::Abandoned { main: None });
        files.remove();
        assert_eq!(files.settle().unwrap(), Status::Abandoned { main: None });
    }

    #[test]
    fn format_1_is_read_and_half_a_line_is_not() {
        let (_folder, files, _) = attempt();
        let record = r#"{"started":{"format":1,"shim":{"pid":7,"start":8,"namespace":9}}}
{"ended":{"exit_code":3,"signal":null,"cause":"exited","ended":5,"log_bytes":0,"out_of_memory":false}}"#;
        fs::write(&files.record, record).unwrap();
        assert_eq!(files.settle().unwrap(), Status::Abandoned { main: None });
        fs::write(&files.record, format!("{record}\n")).unwrap();
        assert!(matches!(files.settle().unwrap(), Status::Ended(Outcome { exit_code: 3, .. })));
    }
}
