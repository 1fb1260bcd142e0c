//! Keeping the home within its limits.

use gpuyard_core::job::JobId;
use gpuyard_core::units::Bytes;

use super::{Daemon, log};
use crate::error::Result;
use crate::logs;

/// Counting finished jobs reads them all, so it is done once for this many.
const JOBS_BETWEEN_PRUNINGS: usize = 1000;
const LARGEST_DAEMON_LOG: i64 = 1 << 20;

#[derive(Default)]
pub struct Chores {
    logs_grew: bool,
    ended_since_pruning: usize,
}

impl Chores {
    pub fn job_ended(&mut self, log_bytes: Option<Bytes>) {
        self.logs_grew |= log_bytes > Some(Bytes::ZERO);
        self.ended_since_pruning += 1;
    }

    pub fn prune_soon(&mut self) {
        *self = Self { logs_grew: true, ended_since_pruning: JOBS_BETWEEN_PRUNINGS };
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
        let own_log = rustix::stdio::stderr();
        if self.seat.owns_log
            && rustix::fs::fstat(own_log).is_ok_and(|file| file.st_size > LARGEST_DAEMON_LOG)
        {
            _ = rustix::fs::ftruncate(own_log, 0);
        }
    }

    fn prune(&mut self) -> Result<()> {
        let (keep, log_limit) = (self.config.current.queue.keep_finished, self.config.current.logs.total);
        if self.chores.ended_since_pruning >= JOBS_BETWEEN_PRUNINGS.min(keep) {
            self.chores.ended_since_pruning = 0;
            if self.last_id.0 > keep as u64 {
                // The newest job stays, so that no id is reused, and so do those that a client awaits.
                let spared = self.connections.awaited_jobs().fold(self.store.last_id()?, JobId::min);
                for job in self.store.prune_jobs(keep, spared)? {
                    logs::remove(&self.home.log(job));
                    _ = std::fs::remove_file(crate::hook::stored_path(&self.home.state, job));
                }
            }
        }
        if std::mem::take(&mut self.chores.logs_grew) {
            let excess = self.store.log_bytes()? - log_limit;
            self.store.prune_logs(excess, |job| logs::remove(&self.home.log(job)))?;
        }
        Ok(())
    }
}
