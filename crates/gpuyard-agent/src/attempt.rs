//! The two files through which a daemon and a shim share one attempt, across any number of daemon restarts.
//!
//! The **record** decides whether the attempt runs. The daemon creates it empty. Whoever locks it first and finds
//! it still empty writes the verdict: the shim a `started` line, or the daemon a byte that voids it. The shim keeps
//! the lock for life and appends lines; one without its line end doesn't count.
//!
//! The **control** pipe carries orders to the shim, and breaks when the shim is gone.
//!
//! A shim may be older than its daemon: add fields with defaults, and raise [`FORMAT`] for anything else.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use gpuyard_core::inventory::{DeviceLabel, Vendor};
use gpuyard_core::job::{JobId, Means};
use gpuyard_core::metrics::usage::Totals;
use gpuyard_core::units::{Bytes, MilliCpus, Millis};
use gpuyard_core::visibility::Viewpoint;
use gpuyard_probe::cgroup::JobCgroup;
use gpuyard_probe::process::ProcessId;
use rustix::fs::{CWD, Mode};
use serde::{Deserialize, Serialize};

use crate::cgroup::Confinement;
use crate::container::Registration;
use crate::error::{Doing, Result};
use crate::home::{open_plain, read_plain};
use crate::identity::Guise;
use crate::invocation::Raw;
use crate::lines;
use crate::shim::Allowance;
use crate::signal::Signal;

const FORMAT: u32 = 1;
const LARGEST_RECORD: u64 = 64 << 10;
const GUESTS: &str = "guests";
/// Every process of an attempt has this variable, set to its token.
pub const MARKER: &str = "GPUYARD_ATTEMPT";

/// What the daemon decided about an attempt.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Order {
    pub job: JobId,
    pub token: String,
    pub claim: Option<Raw>,
    pub devices: Vec<DeviceLabel>,
    #[serde(default)]
    pub uuids: Vec<String>,
    /// `None` on a machine without GPUs, where the variable is left alone.
    pub visible_devices: Option<String>,
    pub vendor: Vendor,
    /// Its submitter's masks.
    pub outer: Viewpoint,
    /// The CPUs next to its GPUs, and how many it booked.
    #[serde(default)]
    pub near_cpus: Option<(Vec<u32>, MilliCpus)>,
    pub cpu_limit: Option<MilliCpus>,
    pub ram_limit: Option<Bytes>,
    #[serde(default)]
    pub allowance: Option<Allowance>,
    pub wants_cgroup: bool,
    /// The cgroup that the service has made, and puts the shim in.
    #[serde(default)]
    pub confinement: Option<Confinement>,
    #[serde(default)]
    pub hook: crate::hook::Mode,
    pub restarts: u32,
    pub has_retries_left: bool,
    pub time_limit: Option<Millis>,
    /// What it had used of that before it was moved.
    #[serde(default)]
    pub time_spent: Millis,
    #[serde(default)]
    pub means: Means,
    pub signal: Signal,
    pub grace: Millis,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub exit_code: i32,
    /// The signal that ended it.
    pub signal: Option<i32>,
    pub cause: Cause,
    pub ended: Millis,
    pub log_bytes: Option<Bytes>,
    /// Its last output says that a GPU ran out of memory.
    pub out_of_memory: bool,
    /// How many processes outlived the first, and had to be ended.
    #[serde(default)]
    pub left_behind: usize,
    #[serde(default)]
    pub ram_shortage: Option<RamShortage>,
    /// How it took a move's signal.
    #[serde(default)]
    pub stop: Option<Stop>,
    /// Its shim was sent SIGTERM shortly before, as when the machine shuts down.
    #[serde(default)]
    pub told_to_end: bool,
    /// What the kernel had counted by the end. It knows nothing of GPUs.
    #[serde(default)]
    pub totals: Box<Totals>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    /// Its own first process handled it, so the status is that of the save.
    Handled,
    /// Processes below a shell did.
    HandledBelow,
    /// None of its processes had a handler for the signal.
    Unhandled,
    /// One that had was still there at the end of the grace time.
    Overstayed,
}

/// Why a process of a job was killed for lack of RAM.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RamShortage {
    /// It went over its `--ram`.
    Limit(Bytes),
    Host,
    /// It died of SIGKILL, and the kernel killed something for memory while it ran.
    Likely,
}

impl std::fmt::Display for RamShortage {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Limit(limit) => write!(out, "killed for running out of memory: it needed more than its --ram {limit}"),
            Self::Host => out.write_str("killed by the kernel when the machine or container ran out of memory; --ram books some for it"),
            Self::Likely => out.write_str("killed by SIGKILL, probably because the machine or container ran out of memory while it ran"),
        }
    }
}

/// Where an attempt's processes are.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Whereabouts {
    pub shim: Option<ProcessId>,
    pub cgroup: Option<JobCgroup>,
    /// Processes that are the job's, with their descendants, though no shim started them: a container's first, or an adopted one.
    #[serde(default)]
    pub guests: Vec<ProcessId>,
    /// The job has started, so there is no more to learn.
    pub is_complete: bool,
    /// The cgroup is the service's, and so has every process of the job.
    #[serde(default)]
    pub is_confined: bool,
}

impl Whereabouts {
    /// The pids that its processes descend from; `None` if they are in a pid namespace that we can't see.
    pub fn roots(&self) -> Option<Vec<u32>> {
        let members = self.cgroup.as_ref().filter(|_| self.is_confined).map(JobCgroup::members);
        let named = self.shim.iter().filter(|_| !self.is_confined).chain(&self.guests);
        named
            .map(|root| root.is_visible().then_some(root.pid))
            .chain(members.into_iter().flatten().map(Some))
            .collect()
    }
}

pub fn describe_leftovers(count: usize) -> String {
    let noun = if count == 1 { "process" } else { "processes" };
    format!(
        "its command exited with {count} {noun} still running, which had to be ended; have it `wait` for what it starts"
    )
}

impl Outcome {
    pub fn new(exit_code: i32, cause: Cause) -> Self {
        Self {
            exit_code,
            signal: None,
            cause,
            ended: crate::now(),
            log_bytes: None,
            out_of_memory: false,
            left_behind: 0,
            ram_shortage: None,
            stop: None,
            told_to_end: false,
            totals: Box::default(),
        }
    }

    /// Only a failure of the job's own may go better a second time.
    pub fn deserves_retry(&self) -> bool {
        self.cause == Cause::Exited && self.exit_code != 0
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// It ended by itself.
    Exited,
    Unstartable(String),
    Cancelled,
    TimeLimit,
    /// Its `run` was sent this signal, as by Ctrl-C or a hang-up.
    Interrupted(i32),
    ClientGone,
    /// It was stopped, to be started again.
    Moved,
    /// It was killed, since a live move had lost its GPU memory.
    Lost,
}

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
    Ended(Outcome),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Control {
    Stop,
    /// Have it save and stop.
    Move,
    /// Kill it, as [`Cause::Lost`].
    Abandon,
    /// Whether its time counts towards its limit.
    Clock(bool),
    /// From the job itself: a container is about to start.
    Contain(Registration),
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

    pub fn in_home(home: &crate::home::Home, token: &str, owner: Option<u32>) -> Self {
        Self { owner, ..Self::new(&home.of_user(owner).attempts(), token) }
    }

    pub fn create(&self) -> Result<()> {
        let _guise = Guise::of(self.owner);
        OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&self.record)
            .doing_to("create", &self.record)?;
        rustix::fs::mkfifoat(CWD, &self.control, Mode::from_raw_mode(0o600)).doing_to("create", &self.control)
    }

    pub fn remove(&self) {
        let _guise = Guise::of(self.owner);
        _ = fs::remove_file(&self.record);
        _ = fs::remove_file(&self.control);
        _ = fs::remove_file(self.last_error());
        _ = fs::remove_file(self.record.with_extension(GUESTS));
    }

    /// The service makes the folder for every attempt, and one that never ran has no shim to remove it.
    pub fn remove_rings(&self) {
        if let Some(token) = self.owner.and(self.record.file_name()) {
            let _guise = Guise::of(self.owner);
            _ = fs::remove_dir(gpuyard_probe::rings::folder_for(&token.to_string_lossy()));
        }
    }

    /// They come and go without limit, so they aren't in the record.
    pub fn publish_guests(&self, guests: &[ProcessId]) -> Result<()> {
        crate::home::replace(&self.record.with_extension(GUESTS), &lines::encode(&guests))
    }

    /// `None` for a job that has had no container.
    pub fn guests(&self) -> Option<Vec<ProcessId>> {
        serde_json::from_slice(&self.contents(&self.record.with_extension(GUESTS))).ok()
    }

    pub fn last_error(&self) -> PathBuf {
        self.record.with_extension("error")
    }

    fn contents(&self, path: &Path) -> Vec<u8> {
        let _guise = Guise::of(self.owner);
        read_plain(path, LARGEST_RECORD as usize)
    }

    /// After a reboot: leaves the attempt [`Status::Abandoned`] unless an end was recorded that `stands`.
    pub fn forget_unless_ended(&self, stands: impl Fn(&Outcome) -> bool) {
        if !parse(&self.contents(&self.record))
            .any(|line| matches!(line, Line::Ended(outcome) if stands(&outcome)))
        {
            self.remove();
        }
    }

    fn open_record(&self) -> io::Result<File> {
        // NFS grants an exclusive lock only on a file that is open for writing.
        let _guise = Guise::of(self.owner);
        open_plain(&self.record, OpenOptions::new().read(true).write(true))
    }

    fn open_pipe(&self, reads: bool) -> io::Result<File> {
        let _guise = Guise::of(self.owner);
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
                Line::Spawned(_) | Line::Ended(_) => found.is_complete = true,
            }
        }
        found
    }

    /// Whether its owner has put something else in the record's place.
    fn is_spoilt(&self, error: &io::Error) -> bool {
        self.owner.is_some()
            && !matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::EIO))
    }

    /// Finds out how the attempt stands, and voids it if no shim has taken it.
    pub fn settle(&self) -> Result<Status> {
        let inspect = || {
            let file = match self.open_record() {
                // Somebody deleted it, so whether the job ran is unknown.
                Err(error) if error.kind() == io::ErrorKind::NotFound || self.is_spoilt(&error) => {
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
                    Line::Started { .. } | Line::Confined(_) => {}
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

    pub fn ended(&mut self, outcome: &Outcome) -> io::Result<()> {
        self.append(&Line::Ended(outcome.clone()))
    }
}

#[cfg(test)]
mod tests {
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
