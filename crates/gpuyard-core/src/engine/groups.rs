//! What the jobs of a group have in common, and whom an event is announced to. It is rebuilt from them at a restart.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::Notification;
use crate::group::GroupName;
use crate::job::{Job, JobId, NotifyEvent, Subscription};
use crate::scheduler::Scheduler;

/// Those that have jobs yet to end, or whose end is yet to be announced.
#[derive(Debug, Default)]
pub(super) struct Groups(BTreeMap<GroupName, Group>);

#[derive(Debug, Default)]
struct Group {
    max_running: Option<usize>,
    /// With the job in whose folder and environment it runs.
    subscription: Option<(Subscription, JobId)>,
    has_started: bool,
}

/// What the scheduler knows a group by.
pub(super) fn key((uid, name): &GroupName) -> String {
    format!("{uid}/{name}")
}

impl Groups {
    pub fn names(&self) -> impl Iterator<Item = &GroupName> {
        self.0.keys()
    }

    pub fn is_live(&self, name: &GroupName) -> bool {
        self.0.contains_key(name)
    }

    pub fn max_running(&self, name: &GroupName) -> Option<usize> {
        self.0.get(name)?.max_running
    }

    pub fn join(&mut self, job: &Job) {
        let Some(name) = job.group_name() else { return };
        let group = self.0.entry(name).or_default();
        group.max_running = job.options.max_running;
        group.has_started |= job.started.is_some();
        if let Some(subscription) = &job.options.notify_group {
            group.subscription = Some(((**subscription).clone(), job.id));
        }
    }

    /// For the groups of jobs that the disk has refused.
    pub fn forget_if_empty(&mut self, name: &GroupName, scheduler: &Scheduler) {
        if scheduler.members_left(&key(name)) == 0 {
            self.0.remove(name);
        }
    }

    /// The job's own notification and its group's, as far as they are wanted. A group is told of its first start and
    /// its last end.
    pub fn announce(
        &mut self,
        job: &Rc<Job>,
        event: NotifyEvent,
        reason: Option<String>,
        scheduler: &Scheduler,
    ) -> Vec<Notification> {
        let notification = |subscription: &Subscription, subscriber, is_groups| Notification {
            line: subscription.line.clone(),
            subscriber,
            event,
            is_groups,
            job: job.clone(),
            reason: reason.clone(),
        };
        let mut notifications = Vec::new();
        if let Some(own) = job.options.notify.as_ref().filter(|own| own.wants(event)) {
            notifications.push(notification(own, job.id, false));
        }
        let Some(name) = job.group_name() else { return notifications };
        let Some(group) = self.0.get_mut(&name) else { return notifications };
        let concerns_group = match event {
            NotifyEvent::Start => !std::mem::replace(&mut group.has_started, true),
            NotifyEvent::End => scheduler.members_left(&key(&name)) == 0,
            NotifyEvent::Stall | NotifyEvent::Idle => true,
        };
        if let Some((subscription, subscriber)) = &group.subscription
            && concerns_group
            && subscription.wants(event)
        {
            notifications.push(notification(subscription, *subscriber, true));
        }
        if concerns_group && event == NotifyEvent::End {
            self.0.remove(&name);
        }
        notifications
    }
}
