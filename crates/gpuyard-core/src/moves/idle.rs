//! Which idle jobs keep a waiting job out.

use super::clearing::Displaceable;
use super::room::Search;
use crate::job::JobId;
use crate::scheduler::Scheduler;
use crate::units::Millis;

/// Room is sought for this many of the queue's kinds of job.
const MOST_BLOCKED: usize = 16;

impl Scheduler {
    /// The first waiting job that could start without some of the `idle` jobs, and those. The jobs that are `going`
    /// count as gone.
    pub fn idle_in_the_way(
        &mut self,
        idle: &[JobId],
        going: &[JobId],
        now: Millis,
    ) -> Option<(JobId, Vec<JobId>)> {
        let describe = |job: &JobId| Displaceable::dispensable(*job, self.priority_of(*job), Millis::ZERO);
        let idle: Vec<_> = idle.iter().map(describe).collect();
        let blocked = self.blocked(now).take(MOST_BLOCKED);
        let waiting: Vec<JobId> = blocked.map(|blocked| blocked.job).collect();
        let mut trial = self.trial();
        for job in going {
            trial.remove(*job);
        }
        waiting.into_iter().find_map(|job| {
            let search = Search {
                waiter: &trial.waiter(job, now)?,
                displaceable: &|job, _| idle.iter().find(|other| other.job == job).cloned(),
                may_use: &|_, _| true,
                most_displaced: usize::MAX,
                may_suspend: true,
                now,
            };
            let room = search.find(&mut trial)?;
            Some((job, room.displaced.into_iter().map(|(job, _)| job).collect()))
        })
    }
}
