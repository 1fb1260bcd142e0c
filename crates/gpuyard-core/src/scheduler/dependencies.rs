//! Which jobs wait for which others to succeed.
//!
//! Jobs that wait for the same others share one gate. So a sweep that comes after another costs the sum of their
//! sizes, and not the product.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::job::JobId;

type GateId = u64;

#[derive(Debug, Clone)]
struct Gate {
    /// The list that its jobs were submitted with.
    named: Arc<[JobId]>,
    /// Those of them that have yet to succeed.
    awaited: BTreeSet<JobId>,
    waiting: BTreeSet<JobId>,
}

#[derive(Debug, Clone, Default)]
pub struct Dependencies {
    gates: BTreeMap<GateId, Gate>,
    by_list: BTreeMap<Arc<[JobId]>, GateId>,
    by_waiting: BTreeMap<JobId, GateId>,
    by_awaited: BTreeSet<(JobId, GateId)>,
    last_gate: GateId,
}

impl Dependencies {
    /// Makes `job` wait for those of `after` that `is_live`.
    pub fn add(&mut self, job: JobId, after: &[JobId], is_live: impl Fn(&JobId) -> bool) {
        if let Some(gate) = self.by_list.get(after) {
            return self.join(job, *gate);
        }
        let awaited: BTreeSet<_> = after.iter().copied().filter(is_live).collect();
        if awaited.is_empty() {
            return;
        }
        self.last_gate += 1;
        let named = Arc::<[JobId]>::from(after);
        self.by_awaited.extend(awaited.iter().map(|other| (*other, self.last_gate)));
        self.by_list.insert(named.clone(), self.last_gate);
        self.gates.insert(self.last_gate, Gate { named, awaited, waiting: BTreeSet::new() });
        self.join(job, self.last_gate);
    }

    /// Makes `job` wait for whatever `sibling` does.
    pub fn add_beside(&mut self, job: JobId, sibling: JobId) {
        if let Some(gate) = self.by_waiting.get(&sibling) {
            self.join(job, *gate);
        }
    }

    fn join(&mut self, job: JobId, id: GateId) {
        if let Some(gate) = self.gates.get_mut(&id) {
            gate.waiting.insert(job);
            self.by_waiting.insert(job, id);
        }
    }

    /// `None` for a job that waits for no other.
    pub fn awaited_by(&self, job: JobId) -> Option<&BTreeSet<JobId>> {
        Some(&self.gates.get(self.by_waiting.get(&job)?)?.awaited)
    }

    /// Forgets a job that has ended. Returns the jobs whose wait that ends, for better or worse.
    pub fn finish(&mut self, job: JobId, succeeded: bool) -> Vec<JobId> {
        if let Some(id) = self.by_waiting.remove(&job)
            && let Some(gate) = self.gates.get_mut(&id)
        {
            gate.waiting.remove(&job);
            if gate.waiting.is_empty() {
                self.remove_gate(id);
            }
        }
        let affected: Vec<_> = self.by_awaited.range((job, 0)..=(job, GateId::MAX)).copied().collect();
        let mut released = Vec::new();
        for (_, id) in affected {
            self.by_awaited.remove(&(job, id));
            let Some(gate) = self.gates.get_mut(&id) else { continue };
            gate.awaited.remove(&job);
            if !succeeded || gate.awaited.is_empty() {
                released.extend(self.remove_gate(id));
            }
        }
        released
    }

    /// Returns the jobs that waited at it.
    fn remove_gate(&mut self, id: GateId) -> BTreeSet<JobId> {
        let Some(gate) = self.gates.remove(&id) else { return BTreeSet::new() };
        self.by_list.remove(&gate.named);
        for other in gate.awaited {
            self.by_awaited.remove(&(other, id));
        }
        for job in &gate.waiting {
            self.by_waiting.remove(job);
        }
        gate.waiting
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_with_one_list_share_a_gate_that_opens_once_all_have_succeeded() {
        let mut dependencies = Dependencies::default();
        let after = [1, 2, 3].map(JobId);
        for job in [10, 11] {
            dependencies.add(JobId(job), &after, |other| other.0 != 3);
        }
        dependencies.add_beside(JobId(12), JobId(11));
        assert_eq!((dependencies.gates.len(), dependencies.by_awaited.len()), (1, 2));
        assert_eq!(dependencies.finish(JobId(11), false), []);
        assert_eq!(dependencies.finish(JobId(1), true), []);
        assert_eq!(dependencies.awaited_by(JobId(12)), Some(&BTreeSet::from([JobId(2)])));
        assert_eq!(dependencies.finish(JobId(2), true), [JobId(10), JobId(12)]);
        assert!(dependencies.by_list.is_empty() && dependencies.by_waiting.is_empty());
    }

    #[test]
    fn the_first_failure_ends_the_wait() {
        let mut dependencies = Dependencies::default();
        dependencies.add(JobId(10), &[JobId(1), JobId(2)], |_| true);
        assert_eq!(dependencies.finish(JobId(2), false), [JobId(10)]);
        assert!(dependencies.by_awaited.is_empty());
    }
}
