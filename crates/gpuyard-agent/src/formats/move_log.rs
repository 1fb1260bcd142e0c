//! The record of one live move. Whoever works on it holds its lock.
//!
//! It is lines of JSON, and then zeros: all its space is taken at the start, so that a disk that fills loses no line.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use gpuyard_api::lines;
use gpuyard_core::inventory::DeviceKey;
use gpuyard_core::live::{Image, MoveKind, Report};
use gpuyard_core::units::Millis;
use gpuyard_probe::nvidia::cuda::CudaError;
use serde::{Deserialize, Serialize};

use super::home::Home;
use crate::sys::error::{Doing, Result};

const SIZE: usize = 32 << 10;
/// Kept for the last steps, however many silences come before them.
const SPARE: usize = 8 << 10;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MoveOrder {
    #[serde(rename = "errand")]
    pub kind: MoveKind,
    /// The job's phase rings, to wait for the end of a step by.
    pub rings: Option<PathBuf>,
    pub deadline: Millis,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    Lock,
    Checkpoint,
    Restore(DeviceKey),
    Unlock,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Failure {
    /// `None` for what isn't a call's error.
    pub call: Option<(Call, i32)>,
    pub text: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Line {
    Order(MoveOrder),
    Found(Image),
    Calling(Call),
    Failed(Failure),
    /// A helper has given up without a report.
    Silence(String),
    Report(Report),
}

#[derive(Default)]
pub struct MoveLogState {
    pub order: Option<MoveOrder>,
    pub image: Option<Image>,
    pub calls: Vec<Call>,
    pub failures: Vec<Failure>,
    pub silences: usize,
    pub report: Option<Report>,
}

impl MoveLogState {
    /// Why the move is off. One call in the wrong state isn't that: an earlier helper's may have finished meanwhile.
    pub fn trouble(&self) -> Option<String> {
        let is_stale = |failure: &Failure| matches!(failure.call, Some((_, CudaError::ILLEGAL_STATE)));
        let excused = self.failures.first().is_some_and(is_stale);
        self.failures.get(usize::from(excused)).map(|failure| failure.text.clone())
    }

    /// The error codes that `call` has given.
    pub fn errors(&self, call: &Call) -> Vec<i32> {
        self.failures
            .iter()
            .filter_map(|failure| failure.call.as_ref())
            .filter(|(made, _)| made == call)
            .map(|(_, code)| *code)
            .collect()
    }

    /// Whether its GPU memory may have been touched, so that its end could be the move's doing.
    pub fn has_put_at_risk(&self) -> bool {
        self.calls.contains(&Call::Checkpoint) || self.has_tried_to_restore()
    }

    pub fn gone(&self) -> Report {
        Report::Gone { trouble: self.trouble().filter(|_| self.has_put_at_risk()) }
    }

    pub fn has_tried_to_restore(&self) -> bool {
        self.calls.iter().any(|call| matches!(call, Call::Restore(_)))
    }
}

pub struct MoveLog(File);

pub fn path(home: &Home, token: &str, ticket: u64) -> PathBuf {
    home.attempts().join(format!("{token}.move-{ticket:x}"))
}

/// `None` for a file that is no move's log.
pub fn ticket_of(path: &Path) -> Option<u64> {
    u64::from_str_radix(path.extension()?.to_str()?.strip_prefix("move-")?, 16).ok()
}

impl MoveLog {
    fn begin(file: File, order: &MoveOrder) -> io::Result<Self> {
        let mut bytes = lines::encode(&Line::Order(order.clone()));
        bytes.resize(SIZE, 0);
        file.write_all_at(&bytes, 0).map(|()| Self(file))
    }

    pub fn create(path: &Path, order: &MoveOrder) -> Result<Self> {
        let file = OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(path);
        file.and_then(|file| Self::begin(file, order))
            .inspect_err(|_| _ = std::fs::remove_file(path))
            .doing_to("create", path)
    }

    pub fn in_memory(order: &MoveOrder) -> Result<Self> {
        let file = rustix::fs::memfd_create("gpuyard-move", rustix::fs::MemfdFlags::CLOEXEC)
            .doing("make a file in memory")?;
        Self::begin(file.into(), order).doing("write a file in memory")
    }

    pub fn open(path: &Path) -> Result<Self> {
        OpenOptions::new().read(true).write(true).open(path).map(Self).doing_to("open", path)
    }

    /// A helper's, which is its standard input.
    pub fn inherited() -> io::Result<Self> {
        std::os::fd::AsFd::as_fd(&io::stdin()).try_clone_to_owned().map(File::from).map(Self)
    }

    pub fn share(&self) -> io::Result<File> {
        self.0.try_clone()
    }

    /// Returns false while a helper has it.
    pub fn try_lock(&self) -> bool {
        self.0.try_lock().is_ok()
    }

    /// For a helper that may never manage to exit.
    pub fn unlock(&self) {
        _ = self.0.unlock();
    }

    /// Its whole lines.
    fn text(&self) -> Vec<u8> {
        let mut bytes = vec![0; SIZE];
        _ = self.0.read_at(&mut bytes, 0);
        bytes.truncate(bytes.iter().position(|byte| *byte == 0).unwrap_or(SIZE));
        bytes.truncate(bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1));
        bytes
    }

    pub fn write(&self, line: &Line) -> io::Result<()> {
        let (at, bytes) = (self.text().len(), lines::encode(line));
        let room = if let Line::Silence(_) = line { SIZE - SPARE } else { SIZE };
        if at + bytes.len() > room {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write_all_at(&bytes, at as u64)
    }

    pub fn read(&self) -> MoveLogState {
        let mut logged = MoveLogState::default();
        for line in
            self.text().split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok())
        {
            match line {
                Line::Order(order) => logged.order = Some(order),
                Line::Found(image) => logged.image = Some(image),
                Line::Calling(call) => logged.calls.push(call),
                Line::Failed(failure) => logged.failures.push(failure),
                Line::Silence(text) => {
                    logged.silences += 1;
                    logged.failures.push(Failure { call: None, text });
                }
                Line::Report(report) => logged.report = Some(report),
            }
        }
        logged
    }
}
