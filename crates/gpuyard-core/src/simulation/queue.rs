//! The queueing experiment: jobs arrive, wait, run and leave. The scheduler is told their limits, never their
//! durations. Times are in a unit of the caller's.

use std::collections::BTreeSet;

use super::{Ask, Node, SimulatedCluster};
use crate::job::JobId;
use crate::request::Needs;
use crate::scheduler::{Action, Settings, Submission, Trust};
use crate::units::Millis;

#[derive(Debug, Clone, PartialEq)]
pub struct Job {
    pub gpus: u32,
    pub submitted: Millis,
    pub duration: Millis,
    /// As with `--time`, the job is ended when it has run this long.
    pub limit: Option<Millis>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Run {
    pub start: Millis,
    pub end: Millis,
    pub moves: u32,
}

/// One run for each job; `None` for one that is larger than any node. A moved job loses the cost of a move, and the
/// job that takes its place starts that much later. `progress` is called as each job is settled.
pub fn run(nodes: &[Node], jobs: &[Job], settings: Settings, mut progress: impl FnMut()) -> Vec<Option<Run>> {
    let mut scheduler = SimulatedCluster::new(nodes, settings).scheduler;
    let cost = settings.move_cost();
    let largest = nodes.iter().map(|node| node.gpus).max();
    let mut order: Vec<usize> = (0..jobs.len()).filter(|job| Some(jobs[*job].gpus) <= largest).collect();
    order.sort_by_key(|job| jobs[*job].submitted);
    (order.len()..jobs.len()).for_each(|_| progress());

    let mut runs: Vec<Option<Run>> = vec![None; jobs.len()];
    let mut ends: BTreeSet<(Millis, JobId)> = BTreeSet::new();
    let mut arrivals = order.iter().map(|job| &jobs[*job]).zip((0..).map(JobId)).peekable();
    // When the last job to be moved off each node will have left it.
    let mut vacated = vec![Millis::ZERO; nodes.len()];
    let mut homes = vec![0; order.len()];
    loop {
        let next = [
            arrivals.peek().map(|(job, _)| job.submitted),
            ends.first().map(|(end, _)| *end),
            scheduler.next_wake(),
        ];
        let Some(now) = next.into_iter().flatten().min() else { return runs };
        for (_, job) in ends.extract_if(..=(now, JobId(u64::MAX)), |_| true) {
            scheduler.finish(job, true);
            scheduler.release_job(job);
            progress();
        }
        while let Some((job, id)) = arrivals.next_if(|(job, _)| job.submitted == now) {
            let ask = Ask { gpus: job.gpus, gpu_milli: 1000, ..Ask::default() };
            scheduler.submit(Submission::new(id, Needs { duration: job.limit, ..ask.needs() }));
        }
        for action in scheduler.plan_with_moves(now, Trust::Current) {
            match action {
                Action::Start { job: id, grant, .. } => {
                    let (job, start) = (&jobs[order[id.0 as usize]], now.max(vacated[grant.node]));
                    let end = start + job.limit.map_or(job.duration, |limit| limit.min(job.duration));
                    runs[order[id.0 as usize]] = Some(Run { start, end, moves: 0 });
                    homes[id.0 as usize] = grant.node;
                    ends.insert((end, id));
                }
                Action::Move { job: id, grant } => {
                    let Some(run) = &mut runs[order[id.0 as usize]] else { continue };
                    vacated[std::mem::replace(&mut homes[id.0 as usize], grant.node)] = now + cost;
                    ends.remove(&(run.end, id));
                    (run.end, run.moves) = (run.end + cost, run.moves + 1);
                    ends.insert((run.end, id));
                }
            }
        }
    }
}
