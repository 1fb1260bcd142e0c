//! Keeping a `run` informed of its job.

use gpuyard_api::protocol::Reply;
use gpuyard_core::job::{Job, JobId};
use gpuyard_core::rejection::Rejection;
use gpuyard_core::scheduler::Wait;

use super::connections::Client;
use crate::daemon::views::Views;

pub struct Follower {
    job: JobId,
    /// It isn't busy with an attempt.
    is_ready: bool,
    /// The place in the queue, the reason and the minute of its start that it was last told.
    told: Option<(Option<usize>, String, Option<u64>)>,
    warnings_told: usize,
    /// The ticket of the last move that it knows of.
    move_told: Option<u64>,
}

impl Follower {
    pub fn new(job: &Job) -> Self {
        let move_told = job.moves.last().map(|(ticket, _)| *ticket);
        Self { job: job.id, is_ready: true, told: None, warnings_told: 0, move_told }
    }

    pub fn job(&self) -> JobId {
        self.job
    }

    /// Gives a reply only when the job has ended.
    pub fn update(
        &mut self,
        views: &Views,
        client: &mut Client,
        ticked: bool,
    ) -> Result<Option<Reply>, Rejection> {
        let id = self.job;
        let engine = views.shared.engine;
        let Some(job) = engine.jobs().get(id).filter(|job| !job.has_ended()) else {
            return if self.is_ready { Ok(Some(Reply::Ended(Box::new(views.job(id)?)))) } else { Ok(None) };
        };
        for warning in job.warnings.iter().skip(self.warnings_told) {
            client.tell(format!("job {id}: {warning}"));
        }
        self.warnings_told = job.warnings.len();
        if let Some((ticket, record)) = job.moves.last()
            && self.move_told.replace(*ticket) != Some(*ticket)
        {
            client.tell(format!("job {id} was {record}"));
        }
        if !self.is_ready {
            return Ok(None);
        }
        if let Some(order) = views.attempts.offer(job) {
            self.is_ready = false;
            client.send(&Reply::Go(Box::new(order.clone())));
        } else if (ticked || self.told.is_none())
            && let Some(wait) = engine.wait_of(id)
            // A job that is a reading away from starting has nothing to report.
            && (ticked || (wait != Wait::Starting && !views.is_reading))
        {
            let start = views.estimated_start(id);
            let news = (
                views.position(id),
                engine.describe(job, Some(&wait)).unwrap_or_default(),
                start.map(|start| start.0 / 60_000),
            );
            if self.told.as_ref() != Some(&news) {
                client.send(&Reply::Waiting {
                    position: news.0,
                    reason: news.1.clone(),
                    estimated_start_ms: start,
                });
                self.told = Some(news);
            }
        }
        Ok(None)
    }
}
