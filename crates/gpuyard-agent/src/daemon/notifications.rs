//! Noticing what jobs' owners want to hear of, and putting it into words.

use std::time::Instant;

use gpuyard_core::job::{JobId, JobState, NotifyEvent};
use gpuyard_core::metrics::usage::Consumer;
use gpuyard_core::phases::Verdict;
use gpuyard_core::text::{count, packed};
use gpuyard_core::units::Millis;

use super::Daemon;
use super::notice_queue::{Notice, Subject};
use crate::job::Job;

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
    pub fn observe(&mut self, usage: &Consumer, stall_after: Millis) -> Vec<(NotifyEvent, String)> {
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
        [(NotifyEvent::Stall, &mut self.is_stalled, stall), (NotifyEvent::Idle, &mut self.is_idle, idleness)]
            .into_iter()
            .filter_map(|(event, was, now)| {
                let is_new = !std::mem::replace(was, now.is_some());
                Some((event, now.filter(|_| is_new)?))
            })
            .collect()
    }
}

impl Daemon {
    /// `reason` is for a stall or idleness. An end must be on disk.
    pub(super) fn announce(&mut self, id: JobId, event: NotifyEvent, reason: Option<&str>) {
        let Some(job) = self.jobs.get(&id) else { return };
        if let Some(own) = job.options.notify.clone().filter(|own| own.wants(event)) {
            self.post(job.uid(), &own.line, self.job_notice(job, event, reason));
        }
        let Some(job) = self.jobs.get(&id) else { return };
        let Some((name, key)) = job.options.group.as_ref().zip(job.group_key()) else { return };
        let Some(group) = self.groups.get_mut(&key) else { return };
        let is_groups = match event {
            NotifyEvent::Start => !std::mem::replace(&mut group.has_started, true),
            NotifyEvent::End => self.scheduler.members_left(&key) == 0,
            NotifyEvent::Stall | NotifyEvent::Idle => true,
        };
        let subscription =
            group.subscription.as_ref().filter(|(wanted, _)| is_groups && wanted.wants(event)).cloned();
        if is_groups && event == NotifyEvent::End {
            self.groups.remove(&key);
        }
        if let Some((subscription, subscriber)) = subscription {
            let subject = Subject::Group(name.clone());
            let (summary, details) = match event {
                NotifyEvent::Start => (format!("group {name} has started"), vec![detail("GROUP", name)]),
                NotifyEvent::End => self.describe_groups_end(job.uid(), name),
                NotifyEvent::Stall | NotifyEvent::Idle => {
                    let notice = self.job_notice(job, event, reason);
                    (notice.summary, notice.details)
                }
            };
            self.post(job.uid(), &subscription.line, Notice { subject, subscriber, event, summary, details });
        }
    }

    fn job_notice(&self, job: &Job, event: NotifyEvent, reason: Option<&str>) -> Notice {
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
            NotifyEvent::Start => format!(
                "has started{}",
                gpus.as_ref().map(|gpus| format!(" on GPU {gpus}")).unwrap_or_default()
            ),
            NotifyEvent::End => job.state.to_string(),
            NotifyEvent::Stall => "has stalled".to_owned(),
            NotifyEvent::Idle => "is idle".to_owned(),
        };
        let summary = format!(
            "job {} ({name}) {news}{}",
            job.id,
            reason.map(|reason| format!(": {reason}")).unwrap_or_default()
        );
        let ran = job.started.map(|started| job.ended.unwrap_or_else(crate::now) - started + job.time_spent);
        let details = [
            ("JOB_ID", Some(job.id.to_string())),
            ("JOB_UUID", job.uuid.map(|uuid| uuid.to_string())),
            ("JOB_NAME", Some(name)),
            ("GROUP", job.options.group.clone()),
            ("STATE", Some(job.state.to_string())),
            ("EXIT_CODE", job.exit_code.map(|code| code.to_string())),
            ("REASON", reason.map(str::to_owned)),
            ("GPUS", gpus),
            ("SECONDS", ran.map(|ran| (ran.0 / 1000).to_string())),
            ("RESTART_COUNT", Some(job.restarts.to_string())),
        ];
        let details = details.into_iter().filter_map(|(name, value)| Some(detail(name, value?))).collect();
        Notice { subject: Subject::Job(job.id), subscriber: job.id, event, summary, details }
    }

    fn describe_groups_end(&self, uid: Option<u32>, name: &str) -> (String, Vec<(String, String)>) {
        let mut details = vec![detail("GROUP", name)];
        let Ok((all, succeeded)) = self.store.tally(&(uid.unwrap_or(0), name.to_owned())) else {
            return (format!("group {name} has ended"), details);
        };
        let state = if succeeded == all { JobState::Succeeded } else { JobState::Failed };
        details.extend([
            detail("STATE", state),
            detail("SUCCEEDED", succeeded),
            detail("FAILED", all - succeeded),
        ]);
        (format!("group {name} has ended: {succeeded} of {} succeeded", count(all, "job")), details)
    }

    fn post(&mut self, uid: Option<u32>, line: &str, notice: Notice) {
        if !self.notifications.post(uid, line, notice.clone()) {
            self.note_failed_notification(&notice, "was dropped, because too many were waiting");
        }
    }
}

fn detail(name: &str, value: impl ToString) -> (String, String) {
    (name.to_owned(), value.to_string())
}
