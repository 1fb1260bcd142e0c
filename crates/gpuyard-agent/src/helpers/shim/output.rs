//! Carrying a submitted job's output from its pipe to its log, and to its `--output`.

use std::fs::{DirBuilder, File};
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use gpuyard_core::outcome::Outcome;
use gpuyard_core::raw::Raw;
use gpuyard_core::units::Bytes;
use serde::{Deserialize, Serialize};

use super::spool::Spool;
use crate::client;
use crate::formats::home::Home;
use crate::formats::logs;

const CHUNK: usize = 32 << 10;
/// A job that has printed this much is read in larger pieces, and less often.
const HEAVY: u64 = 4 << 20;
/// With what a spool may hold before the job is kept waiting, this must fit in the spool.
const HEAVY_CHUNK: usize = 512 << 10;
/// The most that Linux allows by default. Each user has only 64M for all their pipes, so few jobs get this.
const HEAVY_PIPE: usize = 1 << 20;
/// Waking for each of a million short lines would cost far more than copying them, so the pipe is left to fill.
const LONGEST_REST: Duration = Duration::from_millis(20);
const RETRY_EVERY: Duration = Duration::from_millis(100);
const CHECK_FILE_EVERY: Duration = Duration::from_secs(1);
const LAST_WORDS: usize = 32 << 10;

/// Where a job's output goes.
#[derive(Serialize, Deserialize)]
pub struct Destination {
    pub log: Raw,
    pub cap: Bytes,
    /// Its `--output`.
    pub copy: Option<Raw>,
    /// The state folder of the daemon, which can make space, and whether that is the service's.
    pub state: Raw,
    pub is_service: bool,
}

pub struct Output {
    pipe: Option<PipeReader>,
    log: Spool<logs::Writer>,
    copy: Option<Spool<File>>,
    pub copy_path: Option<Raw>,
    home: Home,
    chunk: Vec<u8>,
    total: u64,
    oom_detect: Vec<u8>,
    /// How much to let gather in the pipe, once that has been enlarged.
    batch: Option<usize>,
    read_at: Instant,
    rests_until: Option<Instant>,
    retried: Instant,
    checked: Instant,
}

impl Output {
    pub fn new(destination: &Destination) -> Self {
        Self {
            pipe: None,
            log: Spool::new(logs::Writer::new(destination.log.as_path().to_owned(), destination.cap)),
            copy: None,
            copy_path: destination.copy.clone(),
            home: Home::with_state(destination.state.as_path(), destination.is_service),
            chunk: Vec::new(),
            total: 0,
            oom_detect: Vec::new(),
            batch: None,
            read_at: Instant::now(),
            rests_until: None,
            retried: Instant::now(),
            checked: Instant::now(),
        }
    }

    /// Returns the job's end of the pipe.
    pub fn open_pipe(&mut self) -> io::Result<File> {
        let (reader, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&reader, true)?;
        self.read_from(reader);
        // Open for reading too, so that the job gets no SIGPIPE if the shim is killed, and only waits for a output copier.
        let both_ways =
            File::options().read(true).write(true).open(format!("/proc/self/fd/{}", writer.as_raw_fd()));
        Ok(both_ways.unwrap_or_else(|_| OwnedFd::from(writer).into()))
    }

    /// `pipe` must not block.
    pub fn read_from(&mut self, pipe: PipeReader) {
        self.pipe = Some(pipe);
    }

    /// False once every writer has closed it.
    pub fn has_pipe(&self) -> bool {
        self.pipe.is_some()
    }

    /// It is added to, so that neither a retry nor a second job of the same name costs an earlier one's output.
    pub fn open_copy(&mut self, umask: u32) -> io::Result<()> {
        let Some(path) = self.copy_path.as_ref().map(Raw::as_path) else { return Ok(()) };
        let open = || {
            if let Some(folder) = path.parent() {
                DirBuilder::new().recursive(true).create(folder)?;
            }
            File::options()
                .append(true)
                .create(true)
                .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
                .open(path)
        };
        let own_umask = rustix::process::umask(rustix::fs::Mode::from_raw_mode(umask));
        let opened = open();
        rustix::process::umask(own_umask);
        self.copy = Some(Spool::new(opened?));
        Ok(())
    }

    /// `None` while it isn't to be read.
    pub fn pipe(&self) -> Option<BorrowedFd<'_>> {
        let must_wait = self.rests_until.is_some()
            || self.log.is_nearly_full()
            || self.copy.as_ref().is_some_and(Spool::is_nearly_full);
        self.pipe.as_ref().filter(|_| !must_wait).map(AsFd::as_fd)
    }

    fn is_blocked(&self) -> bool {
        self.log.is_blocked() || self.copy.as_ref().is_some_and(Spool::is_blocked)
    }

    pub fn next_wake(&self) -> Option<Instant> {
        self.rests_until.or(self.is_blocked().then(|| self.retried + RETRY_EVERY))
    }

    /// Does what has come due.
    pub fn tend(&mut self) {
        self.rests_until.take_if(|until| *until <= Instant::now());
        if self.is_blocked() && self.retried.elapsed() >= RETRY_EVERY {
            self.retry();
        }
    }

    fn retry(&mut self) {
        self.retried = Instant::now();
        self.log.retry();
        if let Some(copy) = &mut self.copy {
            copy.retry();
        }
        if self.log.may_recover() || (self.log.lacks_space() && self.checked.elapsed() >= CHECK_FILE_EVERY) {
            self.checked = Instant::now();
            client::report_lack_of_space(&self.home);
        }
    }

    /// Reads the pipe once. Returns whether it had anything.
    pub fn read(&mut self) -> bool {
        let Some(pipe) = &mut self.pipe else { return false };
        let is_heavy = self.total >= HEAVY;
        let size = if is_heavy { HEAVY_CHUNK } else { CHUNK };
        if is_heavy && self.chunk.len() < size {
            self.batch = nix::fcntl::fcntl(&*pipe, nix::fcntl::FcntlArg::F_SETPIPE_SZ(HEAVY_PIPE as i32))
                .ok()
                .map(|_| HEAVY_CHUNK);
        }
        let mut chunk = std::mem::take(&mut self.chunk);
        if chunk.len() < size {
            // Its pages cost nothing until they are used.
            chunk = vec![0; size];
        }
        let count = match pipe.read(&mut chunk) {
            Ok(0) => {
                self.pipe = None;
                0
            }
            Ok(count) => count,
            Err(_) => 0,
        };
        let took = std::mem::replace(&mut self.read_at, Instant::now()).elapsed();
        if let Some(batch) = self.batch.filter(|batch| count < *batch) {
            let to_fill = took.min(LONGEST_REST).mul_f64(batch as f64 / count.max(1) as f64);
            self.rests_until = Some(self.read_at + to_fill.min(LONGEST_REST));
        }
        self.write(&chunk[..count]);
        self.chunk = chunk;
        count > 0
    }

    pub fn write(&mut self, output: &[u8]) {
        self.total += output.len() as u64;
        if self.checked.elapsed() >= CHECK_FILE_EVERY && !self.log.is_blocked() {
            self.checked = Instant::now();
            _ = self.log.file.restore_if_deleted();
        }
        self.log.write(output);
        if let Some(copy) = &mut self.copy {
            copy.write(output);
        }
        self.oom_detect.extend(&output[output.len().saturating_sub(LAST_WORDS)..]);
        if self.oom_detect.len() > 2 * LAST_WORDS {
            self.oom_detect.drain(..self.oom_detect.len() - LAST_WORDS);
        }
    }

    pub fn oom_detect(&self) -> &[u8] {
        &self.oom_detect[self.oom_detect.len().saturating_sub(LAST_WORDS)..]
    }

    /// For a job whose processes are gone.
    pub fn drain(&mut self) {
        // A pipe holds no more than this, unless a process that is not the job's keeps writing.
        let end = self.total + 2 * HEAVY_PIPE as u64;
        loop {
            while self.log.may_recover() || self.copy.as_ref().is_some_and(Spool::may_recover) {
                self.retry();
                std::thread::sleep(RETRY_EVERY);
            }
            if self.total >= end || !self.read() {
                return;
            }
        }
    }

    /// Writes what still can be, and says what has been lost.
    pub fn close(mut self, outcome: &mut Outcome) {
        self.retry();
        if self.log.is_blocked() {
            self.log.hold_at_most(LAST_WORDS);
            self.log.file.allow(2 * LAST_WORDS as u64);
            self.log.retry();
            self.log.hold_at_most(0);
        }
        if self.log.file.restore_if_deleted().is_err() {
            self.log.file.losses.deleted += self.log.file.kept();
        }
        outcome.log_bytes = Some(self.log.file.kept());
        outcome.unwritten_bytes = self.log.unmarked;
        let (losses, cap) = (&self.log.file.losses, self.log.file.cap());
        let warnings = &mut outcome.warnings;
        if losses.over_cap > Bytes::ZERO {
            let size = losses.over_cap;
            warnings.push(format!("its log reached its cap of {cap}, so {size} of output was dropped from the middle; --output keeps all of it"));
        } else if losses.redraws > Bytes::ZERO {
            let why = if losses.lacked_space {
                "the disk was short of space".to_owned()
            } else {
                format!("its log reached its cap of {cap}")
            };
            warnings.push(format!("{why}, so {} of progress bars' redraws was dropped", losses.redraws));
        }
        if losses.for_space > Bytes::ZERO {
            warnings.push(format!(
                "{} of its earlier output is lost, because the disk was full",
                losses.for_space
            ));
        }
        if losses.deleted > Bytes::ZERO {
            warnings.push(format!(
                "{} of its output is lost, because its log was deleted while it ran",
                losses.deleted
            ));
        }
        if let Some(cause) = &self.log.cause {
            warnings.push(format!("{} of its output is lost, because {cause}", self.log.lost));
        }
        if let Some(copy) = &mut self.copy {
            copy.hold_at_most(0);
            if let Some(cause) = &copy.cause {
                warnings
                    .push(format!("its --output file lacks {} of its output, because {cause}", copy.lost));
            }
        }
    }
}
