//! Notifications that wait their turn, and those that run. None is lost with a daemon: the next one finds it in the
//! store, or a helper takes it over.

use std::collections::{BTreeMap, VecDeque};
use std::io::Read;
use std::process::ChildStdout;

use gpuyard_core::identity::Identity;
use gpuyard_core::job::{JobId, NotifyEvent};
use gpuyard_core::process::ProcessId;
use gpuyard_core::text::digest;
use gpuyard_probe::process::ProcessIdExt;
use serde::{Deserialize, Serialize};

use super::poller::Source;
use super::{Daemon, log};
use crate::helpers::notifier::{Backlog, Delivery, MOST_OF_ONE_COMMAND};
use crate::sys::error::{Doing, Error, Result};

const MOST_AT_ONCE: usize = 8;
/// Enough for the start and the end of each job of the largest sweep.
const MOST_WAITING: usize = 200_002;
/// The same for each user of the service, where `max_jobs` is lower.
const MOST_WAITING_FOR_A_USER: usize = 40_002;
const DETAILS: [&str; 14] = [
    "EVENT",
    "SUMMARY",
    "JOB_ID",
    "JOB_UUID",
    "JOB_NAME",
    "GROUP",
    "STATE",
    "EXIT_CODE",
    "REASON",
    "GPUS",
    "SECONDS",
    "RESTART_COUNT",
    "SUCCEEDED",
    "FAILED",
];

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
struct Posted {
    id: u64,
    uid: Option<u32>,
    line: String,
    notice: Notice,
}

struct Running {
    posted: Posted,
    helper: Option<ProcessId>,
    output: ChildStdout,
}

#[derive(Default)]
pub struct NoticeQueue {
    /// By user, so that one's hanging commands hold up nobody else's.
    desks: BTreeMap<Option<u32>, Desk>,
    last_id: u64,
    /// How the store differs from what waits. Most are started at once, and never get there.
    unsaved: BTreeMap<u64, Posted>,
    started: Vec<u64>,
}

#[derive(Default)]
struct Desk {
    /// By command.
    waiting: BTreeMap<String, VecDeque<Posted>>,
    running: BTreeMap<u64, Running>,
}

impl Desk {
    fn next(&mut self) -> Option<Posted> {
        self.waiting.retain(|_, notices| !notices.is_empty());
        let running = self.running.values().map(|running| &running.posted);
        let share = |line: &String| running.clone().filter(|other| other.line == *line).count();
        let is_free =
            |posted: &Posted| running.clone().all(|other| other.notice.subject != posted.notice.subject);
        let (_, notices, position) = self
            .waiting
            .iter_mut()
            .filter(|(line, _)| running.len() < MOST_AT_ONCE && share(line) < MOST_OF_ONE_COMMAND)
            .filter_map(|(line, notices)| {
                notices.iter().position(is_free).map(|position| (line, notices, position))
            })
            .min_by_key(|(line, ..)| share(line))?;
        notices.remove(position)
    }
}

impl NoticeQueue {
    /// Returns false if the user has too many waiting.
    pub fn post(&mut self, uid: Option<u32>, line: &str, notice: Notice) -> bool {
        let desk = self.desks.entry(uid).or_default();
        let most = if uid.is_some() { MOST_WAITING_FOR_A_USER } else { MOST_WAITING };
        if desk.waiting.values().map(VecDeque::len).sum::<usize>() >= most {
            return false;
        }
        self.last_id += 1;
        let posted = Posted { id: self.last_id, uid, line: line.to_owned(), notice };
        self.unsaved.insert(posted.id, posted.clone());
        self.line_for(&posted).push_back(posted);
        true
    }

    fn line_for(&mut self, posted: &Posted) -> &mut VecDeque<Posted> {
        self.desks.entry(posted.uid).or_default().waiting.entry(posted.line.clone()).or_default()
    }

    fn note_started(&mut self, id: u64) {
        if self.unsaved.remove(&id).is_none() {
            self.started.push(id);
        }
    }

    fn waiting(&self) -> impl Iterator<Item = &Posted> {
        self.desks.values().flat_map(|desk| desk.waiting.values().flatten())
    }

    pub fn has_waiting(&self) -> bool {
        self.waiting().next().is_some()
    }

    /// The jobs whose folders and environments are still needed.
    pub fn subscribers(&self) -> impl Iterator<Item = JobId> {
        self.waiting().map(|posted| posted.notice.subscriber)
    }
}

impl Daemon {
    pub(super) fn load_notices(&mut self) {
        for posted in self.store.notices::<Posted>().inspect_err(|error| log(error)).unwrap_or_default() {
            self.notifications.last_id = posted.id;
            self.notifications.line_for(&posted).push_back(posted);
        }
    }

    /// Starts the helpers that there is room for.
    pub(super) fn notify(&mut self) {
        while let Some(posted) = self.notifications.desks.values_mut().find_map(Desk::next) {
            match self.start_notifier(&posted) {
                Ok((helper, output)) => {
                    self.notifications.note_started(posted.id);
                    let desk = self.notifications.desks.entry(posted.uid).or_default();
                    desk.running.insert(posted.id, Running { posted, helper, output });
                }
                Err(error) if error.is_shortage() => {
                    self.notifications.line_for(&posted).push_front(posted);
                    break;
                }
                Err(error) => {
                    self.notifications.note_started(posted.id);
                    self.note_failed_notification(&posted.notice, &format!("could not be started: {error}"));
                }
            }
        }
        self.save_notices();
    }

    /// On a full disk that is tried again at each turn.
    fn save_notices(&mut self) {
        let NoticeQueue { unsaved, started, .. } = &mut self.notifications;
        if !(unsaved.is_empty() && started.is_empty())
            && self.store.update_notices(unsaved.iter(), started).is_ok()
        {
            unsaved.clear();
            started.clear();
        }
    }

    fn delivery(&self, Posted { line, notice, .. }: &Posted) -> Result<Delivery> {
        let mut known: BTreeMap<_, _> = notice.details.iter().cloned().collect();
        known.insert("EVENT".to_owned(), notice.event.to_string());
        known.insert("SUMMARY".to_owned(), notice.summary.clone());
        Ok(Delivery {
            line: line.clone(),
            cwd: self.store.command(notice.subscriber)?.cwd,
            details: DETAILS.iter().map(|name| (format!("GPUYARD_{name}"), known.remove(*name))).collect(),
            deadline: self.config.current.notify.deadline,
        })
    }

    fn subscribers_identity(&self, notice: &Notice) -> Result<Option<Identity>> {
        Ok(self.find(notice.subscriber).map_err(Error::Daemon)?.owner.clone())
    }

    fn start_notifier(&self, posted: &Posted) -> Result<(Option<ProcessId>, ChildStdout)> {
        let context = self.store.context(posted.notice.subscriber)?;
        let owner = self.subscribers_identity(&posted.notice)?;
        let mut helper = self.delivery(posted)?.spawn(&context, owner.as_ref()).doing("start a helper")?;
        let output = helper.stdout.take().ok_or(std::io::ErrorKind::BrokenPipe).doing("start a helper")?;
        // It runs now, so a failure from here on is no shortage to try again after.
        self.poller
            .watch(&output, Source::Notifier(posted.id))
            .map_err(|error| Error::Daemon(error.to_string()))?;
        Ok((ProcessId::of(helper.id()), output))
    }

    /// A helper writes once, just before it exits.
    pub(super) fn close_notification(&mut self, id: u64) {
        let Some(mut running) =
            self.notifications.desks.values_mut().find_map(|desk| desk.running.remove(&id))
        else {
            return;
        };
        let mut complaint = [0; 1024];
        if let Ok(length @ 1..) = running.output.read(&mut complaint) {
            self.note_failed_notification(
                &running.posted.notice,
                &String::from_utf8_lossy(&complaint[..length]),
            );
        }
    }

    pub(super) fn note_failed_notification(&mut self, notice: &Notice, problem: &str) {
        let whose = if let Subject::Group(_) = notice.subject { "its group's" } else { "its" };
        self.warn(notice.subscriber, format!("{whose} {} notification {problem}", notice.event));
    }

    /// For a daemon that stops. What no helper takes over stays in the store.
    pub(super) fn hand_over_notices(&mut self) {
        for desk in std::mem::take(&mut self.notifications.desks).into_values() {
            let mut waiting: Vec<_> = desk.waiting.into_values().flatten().collect();
            waiting.sort_by_key(|posted| posted.id);
            let earlier = desk.running.values().filter_map(|running| running.helper).collect();
            match self.start_courier(&waiting, earlier) {
                Ok(()) => waiting.iter().for_each(|posted| self.notifications.note_started(posted.id)),
                Err(error) => log(format_args!("notifications wait for the next daemon: {error}")),
            }
        }
        self.save_notices();
    }

    fn start_courier(&self, waiting: &[Posted], earlier: Vec<ProcessId>) -> Result<()> {
        let Some(last) = waiting.last() else { return Ok(()) };
        let mut backlog = Backlog { earlier, ..Backlog::default() };
        for posted in waiting {
            let context = self.store.context(posted.notice.subscriber)?;
            let index = backlog
                .contexts
                .iter()
                .rposition(|known| *known == context)
                .unwrap_or(backlog.contexts.len());
            if index == backlog.contexts.len() {
                backlog.contexts.push(context);
            }
            let lane = match &posted.notice.subject {
                Subject::Job(job) => job.0 as usize,
                Subject::Group(name) => digest(&[name]) as usize,
            };
            backlog.lanes[lane % MOST_OF_ONE_COMMAND].push((self.delivery(posted)?, index));
        }
        backlog.spawn(self.subscribers_identity(&last.notice)?.as_ref()).map(drop).doing("start a helper")
    }
}
