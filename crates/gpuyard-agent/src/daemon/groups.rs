//! What the jobs of a group have in common. It is rebuilt from them when a daemon starts.

use gpuyard_core::group::starts_afresh;
use gpuyard_core::job::{JobId, Options, Subscription};

use super::Daemon;
use crate::formats::store::GroupName;
use crate::job::{Job, group_key};

#[derive(Default)]
pub struct Group {
    pub name: GroupName,
    max_running: Option<usize>,
    /// With the job in whose folder and environment it runs.
    pub subscription: Option<(Subscription, JobId)>,
    pub has_started: bool,
}

impl Daemon {
    pub(super) fn is_group_live(&self, (uid, name): &GroupName) -> bool {
        self.groups.contains_key(&group_key(Some(*uid), name))
    }

    /// For a submission whose first job is `first`.
    pub(super) fn start_group_if_new(&mut self, group: GroupName, first: JobId) -> crate::Result<()> {
        let is_new = !self.is_group_live(&group)
            && self
                .store
                .group(&group)?
                .is_none_or(|old| starts_afresh(old.was_waited_for, old.since_last_end));
        if is_new {
            self.journal.books.new_groups.push((group, first));
        }
        Ok(())
    }

    /// A newcomer takes on what it doesn't give, and the others take on what it does.
    pub(super) fn share_with_group(&mut self, uid: Option<u32>, options: &mut Options) {
        let Some(group) = options.group.as_ref().and_then(|name| self.groups.get(&group_key(uid, name)))
        else {
            return;
        };
        options.max_running = options.max_running.or(group.max_running);
        if options.max_running != group.max_running {
            for job in
                self.jobs.values_mut().filter(|job| job.uid() == uid && job.options.group == options.group)
            {
                job.options.max_running = options.max_running;
                self.journal.changed(job.id);
            }
        }
    }

    pub(super) fn join_group(&mut self, job: &Job) {
        let Some((key, name)) = job.group_key().zip(job.group_name()) else { return };
        let group = self.groups.entry(key).or_insert_with(|| Group { name, ..Group::default() });
        group.max_running = job.options.max_running;
        group.has_started |= job.started.is_some();
        if let Some(subscription) = &job.options.notify_group {
            group.subscription = Some(((**subscription).clone(), job.id));
        }
    }
}
