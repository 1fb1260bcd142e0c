//! Putting into words what a job's owner wants to hear of.

use gpuyard_core::engine::Notification;
use gpuyard_core::group::GroupName;
use gpuyard_core::job::{Job, JobState, NotifyEvent};
use gpuyard_core::text::{count, packed};

use super::queue::{Notice, Subject};
use crate::daemon::shared::Shared;

/// A sentence, and variables by their names after `GPUYARD_`.
type Words = (String, Vec<(String, String)>);

pub fn notice(shared: Shared, notification: &Notification) -> Notice {
    let Notification { subscriber, event, is_groups, job, reason, .. } = notification;
    let group = job.group_name().filter(|_| *is_groups);
    let (summary, details) = match (&group, event) {
        (Some((_, name)), NotifyEvent::Start) => {
            (format!("group {name} has started"), vec![detail("GROUP", name)])
        }
        (Some(group), NotifyEvent::End) => of_groups_end(shared, group),
        _ => of_job(shared, job, *event, reason.as_deref()),
    };
    let subject = group.map_or(Subject::Job(job.id), |(_, name)| Subject::Group(name));
    Notice { subject, subscriber: *subscriber, event: *event, summary, details }
}

fn of_job(shared: Shared, job: &Job, event: NotifyEvent, reason: Option<&str>) -> Words {
    let name = job
        .options
        .name
        .clone()
        .or_else(|| Some(shared.database.command(job.id).ok()?.default_name()))
        .unwrap_or_default();
    let ending = job.ending();
    let reason = reason.or(ending.and_then(|ending| ending.reason.as_deref()));
    let gpus = (!job.devices.is_empty()).then(|| packed(job.devices.iter().map(|device| device.label.index)));
    let news = match (event, &gpus) {
        (NotifyEvent::Start, Some(gpus)) => format!("has started on GPU {gpus}"),
        (NotifyEvent::Start, None) => "has started".to_owned(),
        (NotifyEvent::End, _) => job.label().to_string(),
        (NotifyEvent::Stall, _) => "has stalled".to_owned(),
        (NotifyEvent::Idle, _) => "is idle".to_owned(),
    };
    let summary = match reason {
        Some(reason) => format!("job {} ({name}) {news}: {reason}", job.id),
        None => format!("job {} ({name}) {news}", job.id),
    };
    let until = ending.map_or_else(crate::now, |ending| ending.at);
    let ran = job.started.map(|started| until - started + job.time_spent);
    let details = [
        ("JOB_ID", Some(job.id.to_string())),
        ("JOB_UUID", job.uuid.map(|uuid| uuid.to_string())),
        ("JOB_NAME", Some(name)),
        ("GROUP", job.options.group.clone()),
        ("STATE", Some(job.label().to_string())),
        ("EXIT_CODE", ending.and_then(|ending| ending.exit_code).map(|code| code.to_string())),
        ("REASON", reason.map(str::to_owned)),
        ("GPUS", gpus),
        ("SECONDS", ran.map(|ran| (ran.0 / 1000).to_string())),
        ("RESTART_COUNT", Some(job.restarts.to_string())),
    ];
    (summary, details.into_iter().filter_map(|(name, value)| Some(detail(name, value?))).collect())
}

fn of_groups_end(shared: Shared, group: &GroupName) -> Words {
    let (_, name) = group;
    let mut details = vec![detail("GROUP", name)];
    let Ok((all, succeeded)) = shared.store().tally(group) else {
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

fn detail(name: &str, value: impl ToString) -> (String, String) {
    (name.to_owned(), value.to_string())
}
