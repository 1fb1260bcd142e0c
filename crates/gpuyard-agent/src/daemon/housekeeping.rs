//! Keeping the home within its limits.

use std::time::{Duration, Instant};

use gpuyard_core::job::JobId;
use gpuyard_core::units::{Bytes, Millis};

use super::{Daemon, Stop, log};
use crate::formats::logs;
use crate::formats::store::{Forgotten, Spared};
use crate::job::Job;
use crate::sys::error::Result;
use crate::sys::identity::FsUidGuard;

/// Pruning reads every finished job, so it is done once for this many.
const JOBS_BETWEEN_PRUNINGS: usize = 1000;
const PRUNE_BY_AGE_EVERY: Duration = Duration::from_secs(3600);
const KEEP_USAGE: Millis = Millis::days(3 * 365);
/// After this many jobs have passed through memory, it is worth giving back.
const JOBS_BETWEEN_TRIMS: usize = 1000;

#[derive(Default)]
pub struct Chores {
    ended_since_pruning: usize,
    pruned_at: Option<Instant>,
    changed_since_trim: usize,
}

impl Chores {
    pub fn job_ended(&mut self) {
        self.ended_since_pruning += 1;
    }

    pub fn note_changes(&mut self, jobs: usize) {
        self.changed_since_trim += jobs;
    }

    pub fn prune_soon(&mut self) {
        self.pruned_at = None;
    }
}

impl Daemon {
    pub(super) fn keep_house(&mut self) {
        if !self.seat.is_held(&self.home) {
            log("the daemon's folder has been deleted, so it stops");
            self.stopping = Some(Stop::Deliberate);
        } else if let Err(error) =
            self.seat.keep_listening(&self.home, &self.poller).and_then(|()| self.prune())
        {
            log(error);
        }
        if self.chores.changed_since_trim >= JOBS_BETWEEN_TRIMS {
            self.chores.changed_since_trim = 0;
            crate::sys::os::trim_memory();
        }
        if self.home.is_service && self.stopping.is_none() {
            self.home.heartbeat();
        }
        crate::sys::logging::rotate_if_large();
    }

    /// Whether there is upkeep to do even with no jobs.
    pub(super) fn has_chores(&self) -> bool {
        self.chores.pruned_at.is_none()
            || self.chores.changed_since_trim >= JOBS_BETWEEN_TRIMS
            || self.has_too_many_jobs()
    }

    fn has_too_many_jobs(&self) -> bool {
        let keep = self.config.current.queue.keep_finished;
        self.last_id.0 > keep as u64 && self.chores.ended_since_pruning >= JOBS_BETWEEN_PRUNINGS.min(keep)
    }

    /// The newest job stays, so that no id is reused. So does any that a client, a notification or a commit still needs.
    pub(super) fn spared(&self, recent_groups: bool) -> Result<Spared> {
        let unsaved = self.journal.changed_jobs().filter(|id| self.is_stored_as_ended(*id));
        let needed = self.connections.awaited_jobs().chain(self.notifications.subscribers()).chain(unsaved);
        Ok(Spared {
            from: needed.fold(self.store.last_id()?, JobId::min),
            live_groups: self.groups.values().map(|group| group.name.clone()).collect(),
            recent_groups,
        })
    }

    /// One that is being rerun, or warned, would be lost if its row went before that is committed.
    fn is_stored_as_ended(&self, id: JobId) -> bool {
        self.store.job(id).is_ok_and(|stored| stored.is_some_and(|job| job.state.is_final()))
    }

    fn prune(&mut self) -> Result<()> {
        let queue = self.config.current.queue.clone();
        let interval = PRUNE_BY_AGE_EVERY.min(queue.keep_for.as_duration());
        let is_time = self.chores.pruned_at.is_none_or(|then| then.elapsed() > interval);
        if !is_time && !self.has_too_many_jobs() {
            return Ok(());
        }
        self.chores.ended_since_pruning = 0;
        if is_time {
            self.chores.pruned_at = Some(Instant::now());
            self.store.save_clock()?;
            self.store.prune_audit(self.store.date_before(self.config.current.service.keep_audit))?;
            self.store.prune_usage(self.store.date_before(KEEP_USAGE))?;
            self.store.prune_groups(queue.keep_for)?;
        }
        let pruned = self.store.prune_jobs(queue.keep_finished, queue.keep_for, &self.spared(true)?)?;
        self.remove_files(pruned);
        self.store.give_back_space()
    }

    pub(super) fn remove_files(&mut self, jobs: Vec<Forgotten>) {
        self.chores.note_changes(jobs.len());
        for job in jobs {
            self.users.known.entry(job.uid).and_modify(|user| user.stored = None);
            if job.has_run {
                self.log_keeper.let_go(job.id);
                let home = self.home.of_user(Some(job.uid));
                let _as_user = FsUidGuard::of(self.home.is_service.then_some(job.uid));
                logs::remove(&home.log(job.id));
                _ = std::fs::remove_file(crate::helpers::hook::stored_path(&home.state, job.id));
            }
        }
    }

    /// `None` for a job that has no log.
    pub(super) fn measure_log(&self, job: &Job) -> Option<Bytes> {
        let _as_user = FsUidGuard::of(job.uid());
        // A sparse file can claim any size.
        let size = logs::stored(&self.home.of_user(job.uid()).log(job.id)).min(Bytes::gib(1 << 20));
        (job.client.is_none() && job.adopted.is_none()).then_some(size)
    }
}
