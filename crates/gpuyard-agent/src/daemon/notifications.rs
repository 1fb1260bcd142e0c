//! Noticing what jobs' owners want to hear of, and handing it to helpers. Nothing here waits for one.

use std::collections::{BTreeMap, VecDeque};
use std::io::Read;
use std::process::ChildStdout;
use std::time::Instant;

use gpuyard_core::job::{JobId, JobState};
use gpuyard_core::metrics::usage::Consumer;
use gpuyard_core::phases::Verdict;
use gpuyard_core::text::{count, packed};
use gpuyard_core::units::Millis;

use super::poller::Source;
use super::{Daemon, log};
use crate::error::Doing;
use crate::job::Job;
use crate::notify::{Delivery, Event};

const MOST_AT_ONCE: usize = 8;
/// So that one that hangs leaves room for the others.
const MOST_OF_ONE_COMMAND: usize = 4;
const MOST_WAITING: usize = 20_000;

/// Whom a notification is about. Those about one are run one after another.
#[derive(Clone, PartialEq)]
enum Subject {
    Job(JobId),
    Group(String),
}

struct Notice {
    subject: Subject,
    /// The job that asked for it.
    subscriber: JobId,
    event: Event,
    summary: String,
    /// Variables, by their names after `GPUYARD_`.
    details: Vec<(&'static str, String)>,
}

const DETAILS: [&str; 13] = [
    "EVENT",
    "SUMMARY",
    "JOB_ID",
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
pub struct Notifications {
    /// By user, so that one's hanging commands hold up nobody else's.
    desks: BTreeMap<Option<u32>, Desk>,
    last_id: u64,
}

#[derive(Default)]
struct Desk {
    /// By command.
    waiting: BTreeMap<String, VecDeque<Notice>>,
    running: BTreeMap<u64, (String, Notice, ChildStdout)>,
    has_dropped: bool,
}

/// What has been noticed of one attempt.
#[derive(Default)]
pub struct Vigil {
    /// Its count of steps, and since when.
    progress: Option<(u64, Instant)>,
    is_stalled: bool,
    is_idle: bool,
}

impl Vigil {
    /// What has begun with this sample, and how to say so.
    pub fn observe(&mut self, usage: &Consumer, stall_after: Millis) -> Vec<(Event, String)> {
        let training = usage.training.as_ref().filter(|training| training.steps > 0);
        self.progress = training.map(|training| {
            self.progress
                .filter(|(steps, _)| *steps == training.steps)
                .unwrap_or((training.steps, Instant::now()))
        });
        let stall = match (&usage.training, self.progress) {
            (Some(training), _) if training.verdict == Verdict::StalledCollective => {
                Some(training.evidence.clone())
            }
            (_, Some((steps, since))) if since.elapsed() >= stall_after.as_duration() => {
                Some(format!("it has taken no step for {stall_after}, after step {steps}"))
            }
            _ => None,
        };
        let idleness = usage.held_idle.then(|| "it holds a GPU and does nothing on it".to_owned());
        [(Event::Stall, &mut self.is_stalled, stall), (Event::Idle, &mut self.is_idle, idleness)]
            .into_iter()
            .filter_map(|(event, was, now)| {
                let is_new = !std::mem::replace(was, now.is_some());
                Some((event, now.filter(|_| is_new)?))
            })
            .collect()
    }
}

impl Desk {
    fn post(&mut self, line: &str, notice: Notice) {
        if self.waiting.values().map(VecDeque::len).sum::<usize>() < MOST_WAITING {
            self.waiting.entry(line.to_owned()).or_default().push_back(notice);
        } else if !std::mem::replace(&mut self.has_dropped, true) {
            log(format_args!("{MOST_WAITING} notifications are waiting, so further ones are dropped"));
        }
    }

    fn next(&mut self) -> Option<(String, Notice)> {
        self.waiting.retain(|_, notices| !notices.is_empty());
        self.has_dropped &= !self.waiting.is_empty();
        let running = self.running.values();
        let share = |line: &String| running.clone().filter(|(other, ..)| other == line).count();
        let is_free = |notice: &Notice| running.clone().all(|(_, other, _)| other.subject != notice.subject);
        let (line, notices, position) = self
            .waiting
            .iter_mut()
            .filter(|(line, _)| running.len() < MOST_AT_ONCE && share(line) < MOST_OF_ONE_COMMAND)
            .filter_map(|(line, notices)| {
                notices.iter().position(is_free).map(|position| (line, notices, position))
            })
            .min_by_key(|(line, ..)| share(line))?;
        Some((line.clone(), notices.remove(position)?))
    }
}

impl Daemon {
    /// `reason` is for a stall or idleness. An end must be on disk.
    pub(super) fn announce(&mut self, id: JobId, event: Event, reason: Option<&str>) {
        let Some(job) = self.jobs.get(&id) else { return };
        if let Some(own) = job.options.notify.as_ref().filter(|own| own.wants(event)) {
            let notice = self.job_notice(job, event, reason);
            self.notifications.desks.entry(job.uid()).or_default().post(&own.line, notice);
        }
        let Some((name, key)) = job.options.group.as_ref().zip(job.group_key()) else { return };
        let Some(group) = self.groups.get_mut(&key) else { return };
        let is_groups = match event {
            Event::Start => !std::mem::replace(&mut group.has_started, true),
            Event::End => self.scheduler.members_left(&key) == 0,
            Event::Stall | Event::Idle => true,
        };
        let subscription =
            group.subscription.as_ref().filter(|(wanted, _)| is_groups && wanted.wants(event)).cloned();
        if is_groups && event == Event::End {
            self.groups.remove(&key);
        }
        if let Some((subscription, subscriber)) = subscription {
            let subject = Subject::Group(name.clone());
            let (summary, details) = match event {
                Event::Start => (format!("group {name} has started"), vec![("GROUP", name.clone())]),
                Event::End => self.describe_groups_end(job.uid(), name),
                Event::Stall | Event::Idle => {
                    let notice = self.job_notice(job, event, reason);
                    (notice.summary, notice.details)
                }
            };
            self.notifications
                .desks
                .entry(job.uid())
                .or_default()
                .post(&subscription.line, Notice { subject, subscriber, event, summary, details });
        }
    }

    fn job_notice(&self, job: &Job, event: Event, reason: Option<&str>) -> Notice {
        let name = job
            .options
            .name
            .clone()
            .or_else(|| Some(self.store.command(job.id).ok()?.default_name()))
            .unwrap_or_default();
        let reason = reason.or(job.reason.as_deref());
        let gpus =
            (!job.devices.is_empty()).then(|| packed(job.devices.iter().map(|device| device.label.index)));
        let news = match event {
            Event::Start => format!(
                "has started{}",
                gpus.as_ref().map(|gpus| format!(" on GPU {gpus}")).unwrap_or_default()
            ),
            Event::End => job.state.to_string(),
            Event::Stall => "has stalled".to_owned(),
            Event::Idle => "is idle".to_owned(),
        };
        let summary = format!(
            "job {} ({name}) {news}{}",
            job.id,
            reason.map(|reason| format!(": {reason}")).unwrap_or_default()
        );
        let ran = job.started.map(|started| job.ended.unwrap_or_else(crate::now) - started + job.time_spent);
        let details = [
            ("JOB_ID", Some(job.id.to_string())),
            ("JOB_NAME", Some(name)),
            ("GROUP", job.options.group.clone()),
            ("STATE", Some(job.state.to_string())),
            ("EXIT_CODE", job.exit_code.map(|code| code.to_string())),
            ("REASON", reason.map(str::to_owned)),
            ("GPUS", gpus),
            ("SECONDS", ran.map(|ran| (ran.0 / 1000).to_string())),
            ("RESTART_COUNT", Some(job.restarts.to_string())),
        ];
        let details = details.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        Notice { subject: Subject::Job(job.id), subscriber: job.id, event, summary, details }
    }

    fn describe_groups_end(&self, uid: Option<u32>, name: &str) -> (String, Vec<(&'static str, String)>) {
        let mut details = vec![("GROUP", name.to_owned())];
        let Ok((all, succeeded)) = self.store.tally(uid.unwrap_or(0), name) else {
            return (format!("group {name} has ended"), details);
        };
        let state = if succeeded == all { JobState::Succeeded } else { JobState::Failed };
        details.extend([
            ("STATE", state.to_string()),
            ("SUCCEEDED", succeeded.to_string()),
            ("FAILED", (all - succeeded).to_string()),
        ]);
        (format!("group {name} has ended: {succeeded} of {} succeeded", count(all, "job")), details)
    }

    /// Starts the helpers that there is room for.
    pub(super) fn notify(&mut self) {
        while let Some((uid, (line, notice))) =
            self.notifications.desks.iter_mut().find_map(|(uid, desk)| Some((*uid, desk.next()?)))
        {
            self.notifications.last_id += 1;
            match self.start_notifier(&line, &notice) {
                Ok(output) => {
                    _ = self
                        .notifications
                        .desks
                        .entry(uid)
                        .or_default()
                        .running
                        .insert(self.notifications.last_id, (line, notice, output))
                }
                Err(error) => {
                    self.note_failed_notification(&notice, &format!("could not be started: {error}"))
                }
            }
        }
    }

    fn start_notifier(&self, line: &str, notice: &Notice) -> crate::Result<ChildStdout> {
        let mut known =
            BTreeMap::from([("EVENT", notice.event.to_string()), ("SUMMARY", notice.summary.clone())]);
        known.extend(notice.details.iter().cloned());
        let delivery = Delivery {
            line: line.to_owned(),
            cwd: self.store.command(notice.subscriber)?.cwd,
            context: self.store.context(notice.subscriber)?,
            details: DETAILS.iter().map(|name| (format!("GPUYARD_{name}"), known.remove(name))).collect(),
            deadline: self.config.current.notify.deadline,
        };
        let output = delivery
            .spawn(self.find(notice.subscriber).map_err(crate::Error::Refused)?.owner.as_ref())
            .and_then(|helper| helper.stdout.ok_or(std::io::ErrorKind::BrokenPipe.into()))
            .doing("start a helper")?;
        self.poller.watch(&output, Source::Notifier(self.notifications.last_id))?;
        Ok(output)
    }

    /// A helper writes once, just before it exits.
    pub(super) fn close_notification(&mut self, id: u64) {
        let Some((_, notice, mut output)) =
            self.notifications.desks.values_mut().find_map(|desk| desk.running.remove(&id))
        else {
            return;
        };
        let mut complaint = [0; 1024];
        if let Ok(length @ 1..) = output.read(&mut complaint) {
            self.note_failed_notification(&notice, &String::from_utf8_lossy(&complaint[..length]));
        }
    }

    fn note_failed_notification(&mut self, notice: &Notice, problem: &str) {
        let whose = if let Subject::Group(_) = notice.subject { "its group's" } else { "its" };
        self.warn(notice.subscriber, format!("{whose} {} notification {problem}", notice.event));
    }
}
