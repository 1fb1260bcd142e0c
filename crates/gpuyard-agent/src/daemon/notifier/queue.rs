//! One user's notifications: those that wait their turn, and those that run.

use std::collections::{BTreeMap, VecDeque};
use std::process::ChildStdout;

use gpuyard_core::job::{JobId, NotifyEvent};
use gpuyard_core::process::ProcessId;
use serde::{Deserialize, Serialize};

use crate::helpers::notifier::MOST_OF_ONE_COMMAND;

const MOST_AT_ONCE: usize = 8;

/// Whom a notification is about. Those about one are run one after another.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Job(JobId),
    Group(String),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Notice {
    pub subject: Subject,
    /// The job that asked for it.
    pub subscriber: JobId,
    pub event: NotifyEvent,
    pub summary: String,
    /// Variables, by their names after `GPUYARD_`.
    pub details: Vec<(String, String)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Posted {
    pub id: u64,
    pub uid: Option<u32>,
    pub line: String,
    pub notice: Notice,
}

pub struct Running {
    pub posted: Posted,
    pub helper: Option<ProcessId>,
    pub output: ChildStdout,
}

#[derive(Default)]
pub struct UserQueue {
    /// By command.
    waiting: BTreeMap<String, VecDeque<Posted>>,
    pub running: BTreeMap<u64, Running>,
}

impl UserQueue {
    pub fn waiting(&self) -> impl Iterator<Item = &Posted> {
        self.waiting.values().flatten()
    }

    pub fn waiting_count(&self) -> usize {
        self.waiting.values().map(VecDeque::len).sum()
    }

    pub fn push(&mut self, posted: Posted) {
        self.waiting.entry(posted.line.clone()).or_default().push_back(posted);
    }

    pub fn put_back(&mut self, posted: Posted) {
        self.waiting.entry(posted.line.clone()).or_default().push_front(posted);
    }

    /// The first that may run now, of the command that has the fewest running.
    pub fn take_next(&mut self) -> Option<Posted> {
        self.waiting.retain(|_, notices| !notices.is_empty());
        if self.running.len() >= MOST_AT_ONCE {
            return None;
        }
        let running = self.running.values().map(|running| &running.posted);
        let share = |line: &String| running.clone().filter(|other| other.line == *line).count();
        let is_free =
            |posted: &Posted| running.clone().all(|other| other.notice.subject != posted.notice.subject);
        let (_, notices, position) = self
            .waiting
            .iter_mut()
            .filter(|(line, _)| share(line) < MOST_OF_ONE_COMMAND)
            .filter_map(|(line, notices)| {
                notices.iter().position(is_free).map(|position| (line, notices, position))
            })
            .min_by_key(|(line, ..)| share(line))?;
        notices.remove(position)
    }
}
