//! Keeping the home within its limits.

mod disk;
mod leftovers;
mod log_keeper;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use gpuyard_core::engine::Event;
use gpuyard_core::job::{Job, JobId};
use gpuyard_core::rejection::{ErrorCode, Rejection};
use gpuyard_core::units::{Bytes, Millis};

pub use self::disk::{is_out_of_quota, log_cap, measure_log};
use self::log_keeper::LogKeeper;
use super::shared::Shared;
use crate::formats::home::{Home, SPACE_TO_KEEP};
use crate::formats::logs;
use crate::formats::store::{Forgotten, Spared, Store};
use crate::helpers::hook;
use crate::sys::error::Result;
use crate::sys::identity::FsUidGuard;
use crate::sys::os;

/// Pruning reads every finished job, so it is done once for this many.
const JOBS_BETWEEN_PRUNINGS: usize = 1000;
const PRUNE_BY_AGE_EVERY: Duration = Duration::from_secs(3600);
const KEEP_USAGE: Millis = Millis::days(3 * 365);
/// After this many jobs have passed through memory, it is worth giving back.
const JOBS_BETWEEN_TRIMS: usize = 1000;
/// What one user's commands and environments may take of the database.
const MOST_STORED: Bytes = Bytes::mib(256);
/// A smaller submission fits in the space that is kept anyway.
const LARGE_SUBMISSION: Bytes = Bytes(128 << 10);

pub struct Housekeeper {
    logs: LogKeeper,
    ended_since_pruning: usize,
    pruned_at: Option<Instant>,
    changed_since_trim: usize,
    /// At most what each user's jobs take of the database, once that has been looked up.
    stored: BTreeMap<u32, Bytes>,
}

impl Housekeeper {
    pub fn new(home: &Home, store: &Store) -> Self {
        let logs = LogKeeper::new(home, store);
        Self { logs, ended_since_pruning: 0, pruned_at: None, changed_since_trim: 0, stored: BTreeMap::new() }
    }

    /// At the start: removes what earlier daemons have left.
    pub fn sweep(&self, shared: Shared, is_in_allocation: bool) {
        leftovers::sweep_attempts(shared);
        if is_in_allocation {
            leftovers::forget_old_allocations(shared);
        }
    }

    /// Whether there is upkeep to do even with no jobs.
    pub fn has_work(&self, shared: Shared) -> bool {
        self.pruned_at.is_none()
            || self.changed_since_trim >= JOBS_BETWEEN_TRIMS
            || self.has_too_many_jobs(shared)
            || self.logs.has_work()
    }

    pub fn note_changes(&mut self, jobs: usize) {
        self.changed_since_trim += jobs;
    }

    pub fn note_ended(&mut self, jobs: &[Rc<Job>]) {
        self.ended_since_pruning += jobs.len();
        for job in jobs {
            self.logs.note_ended(job);
        }
    }

    pub fn note_lack_of_space(&mut self, user: Option<u32>) {
        self.logs.note_lack_of_space(user);
    }

    pub fn let_go_of_log(&mut self, job: JobId) {
        self.logs.let_go(job);
    }

    /// After a change of the config.
    pub fn check_limits_soon(&mut self, home: &Home) {
        self.pruned_at = None;
        self.logs.check_all_limits(home);
    }

    /// At each turn, after the commit. Gives what the jobs are to be told of their logs.
    pub fn tend_logs(&mut self, shared: Shared, ticked: bool) -> Vec<Event> {
        self.logs.tend(shared, ticked)
    }

    pub fn finish_packing(&mut self, shared: Shared, job: JobId) -> Vec<Event> {
        self.logs.finish_packing(shared, job)
    }

    /// At each tick. `needed` gives the first job that a client or a notification still needs.
    pub fn prune(&mut self, shared: Shared, needed: impl Fn() -> Option<JobId>) {
        if let Err(error) = self.prune_if_due(shared, needed) {
            tracing::error!("{error}");
        }
        if self.changed_since_trim >= JOBS_BETWEEN_TRIMS {
            self.changed_since_trim = 0;
            os::trim_memory();
        }
    }

    fn has_too_many_jobs(&self, shared: Shared) -> bool {
        let keep = shared.config().queue.keep_finished;
        shared.engine.last_id().0 > keep as u64 && self.ended_since_pruning >= JOBS_BETWEEN_PRUNINGS.min(keep)
    }

    fn prune_if_due(&mut self, shared: Shared, needed: impl Fn() -> Option<JobId>) -> Result<()> {
        let store = shared.store();
        let queue = &shared.config().queue;
        let interval = PRUNE_BY_AGE_EVERY.min(queue.keep_for.as_duration());
        let is_time = self.pruned_at.is_none_or(|then| then.elapsed() > interval);
        if !is_time && !self.has_too_many_jobs(shared) {
            return Ok(());
        }
        self.ended_since_pruning = 0;
        if is_time {
            self.pruned_at = Some(Instant::now());
            store.save_clock()?;
            store.prune_audit(store.date_before(shared.config().service.keep_audit))?;
            store.prune_usage(store.date_before(KEEP_USAGE))?;
            store.prune_groups(queue.keep_for)?;
        }
        let pruned =
            store.prune_jobs(queue.keep_finished, queue.keep_for, &spared(shared, needed(), true)?)?;
        self.remove_files(shared.home(), pruned);
        store.give_back_space()
    }

    fn remove_files(&mut self, home: &Home, jobs: Vec<Forgotten>) {
        self.note_changes(jobs.len());
        for job in jobs {
            self.stored.remove(&job.uid);
            if job.has_run {
                self.logs.let_go(job.id);
                let _as_user = FsUidGuard::of(Some(job.uid).filter(|_| home.is_service));
                let home = home.of_user(Some(job.uid));
                logs::remove(&home.log(job.id));
                _ = std::fs::remove_file(hook::stored_path(&home.state, job.id));
            }
        }
    }

    /// Finds room for `more` among what a user of the service has stored. Their oldest jobs that have ended make way.
    pub fn make_room(
        &mut self,
        shared: Shared,
        uid: u32,
        more: Bytes,
        needed: impl Fn() -> Option<JobId>,
    ) -> Result<(), Rejection> {
        let over_limit = |message| Err(Rejection::new(ErrorCode::LimitReached, message));
        if more > MOST_STORED {
            return over_limit(format!(
                "a submission's commands and environment are limited to {MOST_STORED}; split it"
            ));
        }
        let measure = || shared.store().size(uid).map(|size| size + shared.database.arriving_size());
        // The running sum counts an environment for each submission, though it may be stored only once.
        let mut stored = self
            .stored
            .get(&uid)
            .copied()
            .filter(|sum| *sum + more <= MOST_STORED)
            .map_or_else(measure, Ok)?;
        for spares_recent_groups in [true, false] {
            if stored + more > MOST_STORED {
                let limit = Bytes(MOST_STORED.0 / 2).min(MOST_STORED - more);
                let pruned = shared.store().prune_users_jobs(
                    uid,
                    limit,
                    &spared(shared, needed(), spares_recent_groups)?,
                )?;
                self.remove_files(shared.home(), pruned);
                stored = measure()?;
            }
        }
        if stored + more > MOST_STORED {
            return over_limit(format!(
                "your jobs' commands and environments are limited to {MOST_STORED} together; wait, or cancel some"
            ));
        }
        self.stored.insert(uid, stored + more);
        Ok(())
    }

    /// A commit writes everything twice, and one that failed would have had the disk full meanwhile.
    pub fn check_disk(&mut self, home: &Home, size: Bytes) -> Result<(), Rejection> {
        let needed = if size > LARGE_SUBMISSION { size + size } else { Bytes::ZERO };
        let Some(free) = home.free_space().filter(|free| *free < SPACE_TO_KEEP + needed) else {
            return Ok(());
        };
        self.note_lack_of_space(None);
        let folder = home.state.display();
        let message = if free < SPACE_TO_KEEP {
            format!("the job was not accepted: the disk that holds {folder} is full, so free some space")
        } else {
            format!(
                "nothing was accepted: it needs {needed}, and the disk that holds {folder} is full but for {free}; free some space, or submit it in parts"
            )
        };
        Err(Rejection::new(ErrorCode::Storage, message))
    }
}

/// The newest job stays, so that no id is reused. So does one that is being rerun or warned, which would be lost if its
/// row went before that is committed.
fn spared(shared: Shared, needed: Option<JobId>, recent_groups: bool) -> Result<Spared> {
    let is_stored_as_ended =
        |id: &JobId| shared.store().job(*id).is_ok_and(|stored| stored.is_some_and(|job| job.has_ended()));
    let unsaved = shared.engine.jobs().unsaved_ids().find(is_stored_as_ended);
    Ok(Spared {
        from: needed.into_iter().chain(unsaved).fold(shared.store().last_id()?, JobId::min),
        live_groups: shared.engine.live_groups().cloned().collect(),
        recent_groups,
    })
}
