//! This daemon's claims and its colleagues'. A cleaner of temporary files may remove either, so ours are put back, and
//! theirs are honoured until they have had time to do the same.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use gpuyard_core::engine::Survey;
use gpuyard_core::job::{Job, MoveMethod};
use gpuyard_core::ledger::Tenant;
use gpuyard_core::process::ProcessId;
use gpuyard_probe::process::ProcessIdExt;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::attempts::{Attempts, guards};
use super::poller::Source;
use super::shared::Shared;
use crate::formats::claims::{Folder, Published, SUFFIX};

/// An `rm -r` of the folder gets this long to finish, and would fail if a claim came back sooner.
const RESTORE_AFTER: Duration = Duration::from_millis(5);
/// A shim puts its claim back within a second, and a daemon of version 0.1 within six.
const HONOURED_FOR: Duration = Duration::from_secs(7);
/// For where inotify doesn't work.
const CHECK_EVERY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Claims {
    /// Open, and perhaps locked, until the engine is at rest.
    folder: Option<Folder>,
    /// By token.
    published: BTreeMap<String, Published>,
    /// Colleagues' claims as they were last seen, each with since when it has been missing.
    others: BTreeMap<String, (Tenant, Option<Instant>)>,
    user_names: BTreeMap<u32, String>,
    inotify: Option<OwnedFd>,
    /// The tokens of ours that have been deleted, and when to put them back.
    deleted: Option<(BTreeSet<String>, Instant)>,
    checked_at: Option<Instant>,
    problem: Option<String>,
}

impl Claims {
    pub fn problem(&self) -> Option<&str> {
        self.problem.as_deref()
    }

    pub fn next_wake(&self) -> Option<Instant> {
        self.deleted.as_ref().map(|(_, restore_at)| *restore_at)
    }

    pub fn path(&self, token: &str) -> Option<PathBuf> {
        self.published.get(token).map(|claim| claim.path.clone())
    }

    fn note_problem(&mut self, problem: impl Display) {
        let problem = format!("{problem}; other users' gpuyards may pick the same GPUs");
        if self.problem.is_none() {
            tracing::warn!("{problem}");
        }
        self.problem = Some(problem);
    }

    /// A machine without GPUs gets no folder.
    fn open(&mut self, shared: Shared) {
        let has_gpus =
            shared.engine.driver().inventory().is_none_or(|inventory| !inventory.devices.is_empty());
        if has_gpus && self.folder.is_none() {
            match Folder::open(&shared.config().gpus.claims_dir) {
                Ok(folder) => self.folder = Some(folder),
                Err(error) => self.note_problem(error),
            }
        }
    }

    pub fn unlock(&mut self) {
        self.folder = None;
    }

    pub fn survey(&mut self, shared: Shared, attempts: &Attempts, lock: bool) -> Survey {
        self.open(shared);
        let has_lock = lock && self.folder.as_ref().is_none_or(Folder::try_lock);
        if self.problem.is_some() || self.checked_at.is_none_or(|then| then.elapsed() > CHECK_EVERY) {
            self.checked_at = Some(Instant::now());
            for job in shared.engine.started_jobs() {
                self.publish(shared, attempts, job);
            }
        }
        let is_own = |token: &str| shared.engine.jobs().with_attempt(token).is_some();
        let present =
            self.folder.as_ref().map(|folder| folder.read(is_own, &mut self.user_names)).unwrap_or_default();
        let processes =
            shared.engine.started_jobs().filter_map(|job| Some((job.id, attempts.processes(job)?)));
        let counts = shared.engine.started_jobs().filter_map(|job| Some((job.id, guards::counts(job)?)));
        Survey {
            has_lock,
            claims: self.with_vanished(present),
            attempts: processes.collect(),
            counts: counts.collect(),
        }
    }

    /// Adds to `present` the claims that have just vanished while their jobs run on.
    fn with_vanished(&mut self, mut present: Vec<Tenant>) -> Vec<Tenant> {
        let earlier = std::mem::take(&mut self.others);
        self.others = present.iter().map(|tenant| (tenant.token.clone(), (tenant.clone(), None))).collect();
        for (token, (tenant, missing_since)) in earlier {
            let since = missing_since.unwrap_or_else(Instant::now);
            let runs = || {
                tenant
                    .roots
                    .iter()
                    .flatten()
                    .filter_map(|pid| ProcessId::of(*pid))
                    .any(|root| root.is_alive())
            };
            if !self.others.contains_key(&token) && since.elapsed() < HONOURED_FOR && runs() {
                present.push(tenant.clone());
                self.others.insert(token, (tenant, Some(since)));
            }
        }
        present
    }

    /// Publishes the claim of a job's attempt if it has GPUs and none, as at its start or after a restart.
    pub fn publish(&mut self, shared: Shared, attempts: &Attempts, job: &Job) {
        let Some(attempt) = job.attempt().filter(|attempt| !attempt.grant.bookings.is_empty()) else {
            return;
        };
        if self.published.get(&attempt.token).is_some_and(Published::exists) {
            return;
        }
        self.open(shared);
        self.watch(shared);
        let (Some(folder), Some(whereabouts)) = (&self.folder, attempts.whereabouts(&attempt.token)) else {
            return;
        };
        let name = attempts.public_name(shared, job).unwrap_or_default();
        match folder.publish(&attempt.token, job.id, &name, &attempt.grant.bookings, &whereabouts, job.uid())
        {
            Ok(claim) => {
                self.published.insert(attempt.token.clone(), claim);
                self.problem = None;
            }
            Err(error) => self.note_problem(error),
        }
        // The last daemon may have died between changing the grant and the claim.
        if job.options.means != MoveMethod::Never || job.adopted().is_some() {
            self.amend(attempts, job);
        }
    }

    /// Brings the claim into line with what the attempt holds. Its shim must have added its own line by then.
    pub fn amend(&mut self, attempts: &Attempts, job: &Job) {
        if let Some(attempt) = job.attempt()
            && let Some(claim) = self.published.get(&attempt.token)
            && let Some(whereabouts) = attempts.whereabouts(&attempt.token).filter(|found| found.is_complete)
            && let Err(error) = claim.amend(&attempt.grant.bookings, &whereabouts.guests)
        {
            self.note_problem(format!("a claim can't be changed: {error}"));
        }
    }

    pub fn withdraw(&mut self, token: &str) {
        if let Some(claim) = self.published.remove(token) {
            claim.withdraw();
        }
    }

    fn watch(&mut self, shared: Shared) {
        if self.inotify.is_none() {
            let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
            self.inotify = inotify.filter(|inotify| shared.poller.watch(inotify, Source::Claims).is_ok());
        }
        if let Some(inotify) = &self.inotify {
            let events = WatchFlags::DELETE | WatchFlags::MOVED_FROM | WatchFlags::MOVE_SELF;
            _ = inotify::add_watch(
                inotify,
                &shared.config().gpus.claims_dir,
                events | WatchFlags::DONT_FOLLOW,
            );
        }
    }

    pub fn note_deletions(&mut self) {
        let Some(inotify) = &self.inotify else { return };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(inotify, &mut buffer);
        let mut tokens = BTreeSet::new();
        while let Ok(event) = events.next() {
            match event.file_name().map(|name| name.to_string_lossy()) {
                Some(name) => tokens.extend(name.strip_suffix(SUFFIX).map(str::to_owned)),
                // The folder itself is gone.
                None => tokens.extend(self.published.keys().cloned()),
            }
            if events.is_buffer_empty() {
                break;
            }
        }
        tokens.retain(|token| self.published.contains_key(token));
        if !tokens.is_empty() {
            let (deleted, _) =
                self.deleted.get_or_insert_with(|| (BTreeSet::new(), Instant::now() + RESTORE_AFTER));
            deleted.append(&mut tokens);
        }
    }

    /// At each turn.
    pub fn restore(&mut self, shared: Shared, attempts: &Attempts) {
        let Some((tokens, _)) = self.deleted.take_if(|(_, restore_at)| *restore_at <= Instant::now()) else {
            return;
        };
        for job in tokens.iter().filter_map(|token| shared.engine.jobs().with_attempt(token)) {
            self.publish(shared, attempts, job);
        }
        self.unlock();
    }
}
