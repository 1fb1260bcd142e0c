//! Groups of jobs of which only so many may run at once.
//!
//! Only as many of a group are in the queue as may still start. So the rest have no room kept, and cost a pass nothing.

use std::collections::BTreeSet;

use super::invariants::require;
use super::queue::Rank;
use super::{Entry, Scheduler};
use crate::job::JobId;

#[derive(Debug, Clone, Default)]
pub struct Group {
    pub most: Option<usize>,
    members: usize,
    running: BTreeSet<JobId>,
    queued: BTreeSet<Rank>,
    /// Ready, but for the limit.
    pub held_back: BTreeSet<Rank>,
}

impl Scheduler {
    pub(super) fn join_group(&mut self, name: &str, most: Option<usize>) {
        let group = self.groups.entry(name.to_owned()).or_default();
        group.members += 1;
        group.most = most.or(group.most);
    }

    /// How many jobs of a group have yet to end.
    pub fn members_left(&self, name: &str) -> usize {
        self.groups.get(name).map_or(0, |group| group.members)
    }

    pub(super) fn leave_group(&mut self, name: &str) {
        let Some(group) = self.groups.get_mut(name) else { return };
        group.members -= 1;
        if group.members == 0 {
            self.groups.remove(name);
        }
    }

    pub(super) fn check_groups(&self) -> Result<(), String> {
        for (name, group) in &self.groups {
            let members = self.entries.values().filter(|entry| entry.group.as_ref() == Some(name));
            let running = members.clone().map(|entry| entry.rank.job).filter(|job| self.cluster.runs(*job));
            require(members.count() == group.members && running.eq(group.running.iter().copied()), || {
                format!("group {name} has other members than its jobs say")
            })?;
        }
        Ok(())
    }

    /// Records whether a job is ready or runs, and lets the best of its group into the queue.
    pub(super) fn regroup(&mut self, job: JobId, is_ready: bool) {
        let Some(Entry { rank, group: Some(name), .. }) = self.entries.get(&job) else { return };
        let Some(group) = self.groups.get_mut(name) else { return };
        if self.cluster.runs(job) {
            group.running.insert(job);
        } else {
            group.running.remove(&job);
        }
        if !is_ready {
            group.queued.remove(rank);
            group.held_back.remove(rank);
        } else if !group.queued.contains(rank) {
            group.held_back.insert(*rank);
        }
        let room = group.most.unwrap_or(usize::MAX).saturating_sub(group.running.len());
        let mut changes = Vec::new();
        loop {
            let is_outranked =
                group.held_back.first().zip(group.queued.last()).is_some_and(|(out, inside)| out < inside);
            if group.queued.len() < room
                && let Some(rank) = group.held_back.pop_first()
            {
                group.queued.insert(rank);
                changes.push((rank.job, true));
            } else if (group.queued.len() > room || is_outranked)
                && let Some(rank) = group.queued.pop_last()
            {
                group.held_back.insert(rank);
                changes.push((rank.job, false));
            } else {
                break;
            }
        }
        for (job, enters) in changes {
            if enters { self.insert_in_queue(job) } else { self.remove_from_queue(job) }
        }
    }
}
