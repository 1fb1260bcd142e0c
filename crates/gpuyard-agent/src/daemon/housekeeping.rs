//! Keeping the home within its limits.

use std::time::{Duration, Instant};

use gpuyard_core::job::JobId;
use gpuyard_core::units::{Bytes, Millis};

use super::{Daemon, log};
use crate::error::Result;
use crate::identity::Guise;
use crate::job::Job;
use crate::logs;

/// Counting finished jobs reads them all, so it is done once for this many.
const JOBS_BETWEEN_PRUNINGS: usize = 1000;
const PRUNE_BY_AGE_EVERY: Duration = Duration::from_secs(3600);
const KEEP_USAGE: Millis = Millis::days(3 * 365);
const LARGEST_DAEMON_LOG: i64 = 1 << 20;

#[derive(Default)]
pub struct Chores {
    logs_grew: bool,
    ended_since_pruning: usize,
    pruned_at: Option<Instant>,
}

impl Chores {
    pub fn job_ended(&mut self, log_bytes: Option<Bytes>) {
        self.logs_grew |= log_bytes > Some(Bytes::ZERO);
        self.ended_since_pruning += 1;
    }

    pub fn prune_soon(&mut self) {
        *self = Self { logs_grew: true, ended_since_pruning: JOBS_BETWEEN_PRUNINGS, pruned_at: None };
    }
}

impl Daemon {
    pub(super) fn keep_house(&mut self) {
        if !self.seat.is_held(&self.home) {
            log("the daemon's folder has been deleted, so it stops");
            self.stopping = true;
        } else if let Err(error) =
            self.seat.keep_listening(&self.home, &self.poller).and_then(|()| self.prune())
        {
            log(error);
        }
        if self.home.is_service && !self.stopping {
            self.home.beat();
        }
        let own_log = rustix::stdio::stderr();
        if self.seat.owns_log
            && rustix::fs::fstat(own_log).is_ok_and(|file| file.st_size > LARGEST_DAEMON_LOG)
        {
            _ = rustix::fs::ftruncate(own_log, 0);
        }
    }

    /// The first job that must not be forgotten: the newest, so that no id is reused, or one that a client awaits.
    pub(super) fn spared(&self) -> Result<JobId> {
        Ok(self.connections.awaited_jobs().fold(self.store.last_id()?, JobId::min))
    }

    fn prune(&mut self) -> Result<()> {
        let (queue, now) = (self.config.current.queue.clone(), crate::now());
        let is_time = self.chores.pruned_at.is_none_or(|then| then.elapsed() > PRUNE_BY_AGE_EVERY);
        if is_time {
            self.chores.pruned_at = Some(Instant::now());
            self.store.prune_audit(now - self.config.current.service.keep_audit)?;
            self.store.prune_usage(now - KEEP_USAGE)?;
        }
        let may_be_too_many = self.last_id.0 > queue.keep_finished as u64
            && self.chores.ended_since_pruning >= JOBS_BETWEEN_PRUNINGS.min(queue.keep_finished);
        if is_time || may_be_too_many {
            self.chores.ended_since_pruning = 0;
            let pruned = self.store.prune_jobs(queue.keep_finished, now - queue.keep_for, self.spared()?)?;
            self.remove_files(pruned);
        }
        // Each user's first, so that one's flood costs the others nothing.
        let grown = self
            .users
            .known
            .iter_mut()
            .filter_map(|(uid, user)| std::mem::take(&mut user.logs_grew).then_some(*uid));
        let mut limits: Vec<_> = grown
            .collect::<Vec<_>>()
            .into_iter()
            .map(|uid| (Some(uid), self.users.allowed(uid).logs))
            .collect();
        limits.extend(
            (std::mem::take(&mut self.chores.logs_grew) && !self.home.is_service)
                .then_some((None, self.config.current.logs.total)),
        );
        for (whose, limit) in limits {
            for (job, uid) in self.store.prune_logs(whose, limit)? {
                let _guise = Guise::of(self.home.is_service.then_some(uid));
                logs::remove(&self.home.of_user(Some(uid)).log(job));
            }
        }
        Ok(())
    }

    /// Of jobs that have been forgotten, each with its uid.
    pub(super) fn remove_files(&mut self, jobs: Vec<(JobId, u32)>) {
        for (job, uid) in jobs {
            self.users.known.entry(uid).and_modify(|user| user.stored = None);
            let (home, _guise) =
                (self.home.of_user(Some(uid)), Guise::of(self.home.is_service.then_some(uid)));
            logs::remove(&home.log(job));
            _ = std::fs::remove_file(crate::hook::stored_path(&home.state, job));
        }
    }

    /// `None` for a job that has no log.
    pub(super) fn measure_log(&self, job: &Job) -> Option<Bytes> {
        let _guise = Guise::of(job.uid());
        // A sparse file can claim any size.
        let size = logs::stored(&self.home.of_user(job.uid()).log(job.id)).min(Bytes::gib(1 << 20));
        (job.client.is_none() && job.adopted.is_none()).then_some(size)
    }
}
