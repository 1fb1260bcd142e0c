//! Running users' notifications. None is lost with a daemon: the next one finds it in the store, or a helper takes it over.

mod queue;
mod wording;

use std::collections::BTreeMap;
use std::io::Read;
use std::process::ChildStdout;

use gpuyard_core::engine::{Annotation, Event, Notification};
use gpuyard_core::identity::Identity;
use gpuyard_core::job::JobId;
use gpuyard_core::process::ProcessId;
use gpuyard_core::text::digest;
use gpuyard_probe::process::ProcessIdExt;

use self::queue::{Notice, Posted, Running, Subject, UserQueue};
use super::poller::Source;
use super::shared::Shared;
use crate::formats::store::Store;
use crate::helpers::notifier::{Backlog, Delivery, MOST_OF_ONE_COMMAND};
use crate::sys::error::{Doing, Error, Result};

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

#[derive(Default)]
pub struct Notifier {
    /// By user, so that one's hanging commands hold up nobody else's.
    queues: BTreeMap<Option<u32>, UserQueue>,
    last_id: u64,
    /// How the store differs from what waits. Most are started at once, and never get there.
    unsaved: BTreeMap<u64, Posted>,
    started: Vec<u64>,
}

impl Notifier {
    pub fn load(store: &Store) -> Self {
        let mut notifier = Self::default();
        for posted in
            store.notices::<Posted>().inspect_err(|error| tracing::error!("{error}")).unwrap_or_default()
        {
            notifier.last_id = posted.id;
            notifier.queues.entry(posted.uid).or_default().push(posted);
        }
        notifier
    }

    pub fn has_waiting(&self) -> bool {
        self.subscribers().next().is_some()
    }

    /// The jobs whose folders and environments are still needed.
    pub fn subscribers(&self) -> impl Iterator<Item = JobId> {
        self.queues.values().flat_map(UserQueue::waiting).map(|posted| posted.notice.subscriber)
    }

    /// Gives a warning for the job if its owner has too many waiting.
    pub fn post(&mut self, shared: Shared, notification: &Notification) -> Option<Event> {
        let uid = notification.job.uid();
        let notice = wording::notice(shared, notification);
        let queue = self.queues.entry(uid).or_default();
        let most = if uid.is_some() { MOST_WAITING_FOR_A_USER } else { MOST_WAITING };
        if queue.waiting_count() >= most {
            return warning(shared, &notice, "was dropped, because too many were waiting");
        }
        self.last_id += 1;
        let posted = Posted { id: self.last_id, uid, line: notification.line.clone(), notice };
        self.unsaved.insert(posted.id, posted.clone());
        queue.push(posted);
        None
    }

    /// Starts the helpers that there is room for. Gives warnings for those that can't be started.
    pub fn start_waiting(&mut self, shared: Shared) -> Vec<Event> {
        let mut warnings = Vec::new();
        while let Some(posted) = self.queues.values_mut().find_map(UserQueue::take_next) {
            let id = posted.id;
            let queue = self.queues.entry(posted.uid).or_default();
            match start_helper(shared, &posted) {
                Ok((helper, output)) => _ = queue.running.insert(id, Running { posted, helper, output }),
                Err(error) if error.is_shortage() => {
                    queue.put_back(posted);
                    break;
                }
                Err(error) => warnings.extend(warning(
                    shared,
                    &posted.notice,
                    &format!("could not be started: {error}"),
                )),
            }
            self.note_started(id);
        }
        self.save(shared.store());
        warnings
    }

    fn note_started(&mut self, id: u64) {
        if self.unsaved.remove(&id).is_none() {
            self.started.push(id);
        }
    }

    /// On a full disk that is tried again at each turn.
    fn save(&mut self, store: &Store) {
        let has_changes = !self.unsaved.is_empty() || !self.started.is_empty();
        if has_changes && store.update_notices(self.unsaved.iter(), &self.started).is_ok() {
            self.unsaved.clear();
            self.started.clear();
        }
    }

    /// A helper writes once, just before it exits, and only to complain.
    pub fn finish(&mut self, shared: Shared, id: u64) -> Option<Event> {
        let mut running = self.queues.values_mut().find_map(|queue| queue.running.remove(&id))?;
        let mut complaint = [0; 1024];
        let length = running.output.read(&mut complaint).ok().filter(|length| *length > 0)?;
        warning(shared, &running.posted.notice, &String::from_utf8_lossy(&complaint[..length]))
    }

    /// For a daemon that stops. What no helper takes over stays in the store.
    pub fn hand_over(&mut self, shared: Shared) {
        for queue in std::mem::take(&mut self.queues).into_values() {
            let mut waiting: Vec<_> = queue.waiting().collect();
            waiting.sort_by_key(|posted| posted.id);
            let earlier = queue.running.values().filter_map(|running| running.helper).collect();
            if let Err(error) = hand_over_backlog(shared, &waiting, earlier) {
                tracing::warn!("notifications wait for the next daemon: {error}");
                continue;
            }
            for posted in waiting {
                self.note_started(posted.id);
            }
        }
        self.save(shared.store());
    }
}

fn warning(shared: Shared, notice: &Notice, problem: &str) -> Option<Event> {
    let whose = if let Subject::Group(_) = notice.subject { "its group's" } else { "its" };
    shared.annotate(
        notice.subscriber,
        Annotation::Warning(format!("{whose} {} notification {problem}", notice.event)),
    )
}

fn delivery(shared: Shared, Posted { line, notice, .. }: &Posted) -> Result<Delivery> {
    let mut known: BTreeMap<_, _> = notice.details.iter().cloned().collect();
    known.insert("EVENT".to_owned(), notice.event.to_string());
    known.insert("SUMMARY".to_owned(), notice.summary.clone());
    Ok(Delivery {
        line: line.clone(),
        cwd: shared.store().command(notice.subscriber)?.cwd,
        details: DETAILS.iter().map(|name| (format!("GPUYARD_{name}"), known.remove(*name))).collect(),
        deadline: shared.config().notify.deadline,
    })
}

fn owner_of(shared: Shared, notice: &Notice) -> Result<Option<Identity>> {
    Ok(shared.find(notice.subscriber).map_err(Error::Refused)?.owner.clone())
}

fn start_helper(shared: Shared, posted: &Posted) -> Result<(Option<ProcessId>, ChildStdout)> {
    let context = shared.store().context(posted.notice.subscriber)?;
    let owner = owner_of(shared, &posted.notice)?;
    let mut helper = delivery(shared, posted)?.spawn(&context, owner.as_ref()).doing("start a helper")?;
    let output = helper.stdout.take().ok_or(std::io::ErrorKind::BrokenPipe).doing("start a helper")?;
    // It runs now, so a failure from here on is no shortage to try again after.
    shared
        .poller
        .watch(&output, Source::Notifier(posted.id))
        .map_err(|error| Error::Daemon(error.to_string()))?;
    Ok((ProcessId::of(helper.id()), output))
}

fn hand_over_backlog(shared: Shared, waiting: &[&Posted], earlier: Vec<ProcessId>) -> Result<()> {
    let Some(last) = waiting.last() else { return Ok(()) };
    let mut backlog = Backlog { earlier, ..Backlog::default() };
    for posted in waiting {
        let context = shared.store().context(posted.notice.subscriber)?;
        let index =
            backlog.contexts.iter().rposition(|known| *known == context).unwrap_or(backlog.contexts.len());
        if index == backlog.contexts.len() {
            backlog.contexts.push(context);
        }
        let lane = match &posted.notice.subject {
            Subject::Job(job) => job.0 as usize,
            Subject::Group(name) => digest(&[name]) as usize,
        };
        backlog.lanes[lane % MOST_OF_ONE_COMMAND].push((delivery(shared, posted)?, index));
    }
    backlog.spawn(owner_of(shared, &last.notice)?.as_ref()).map(drop).doing("start a helper")
}
