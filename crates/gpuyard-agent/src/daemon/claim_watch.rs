//! Claims that a cleaner of temporary files removes: putting ours back, and honouring colleagues' until they have.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use gpuyard_core::job::JobId;
use gpuyard_core::ledger::Tenant;
use gpuyard_core::process::ProcessId;
use gpuyard_probe::process::ProcessIdExt;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::Daemon;
use super::poller::{Poller, Source};
use crate::formats::claims::SUFFIX;

/// An `rm -r` of the folder gets this long to finish, and would fail if a claim came back sooner.
const RESTORE_AFTER: Duration = Duration::from_millis(5);
/// A shim puts its claim back within a second, and a daemon of version 0.1 within six.
const HONOURED_FOR: Duration = Duration::from_secs(7);

#[derive(Default)]
pub struct ClaimWatch {
    inotify: Option<OwnedFd>,
    /// The jobs whose claims may be gone, unless the whole folder is.
    suspects: BTreeSet<JobId>,
    is_folder_gone: bool,
    pub restore_at: Option<Instant>,
    /// Colleagues' claims as they were last seen, each with since when it has been missing.
    others: BTreeMap<String, (Tenant, Option<Instant>)>,
}

impl ClaimWatch {
    /// Where that fails, the regular check of the claims finds a loss a few seconds later.
    pub fn watch(&mut self, folder: &Path, poller: &Poller) {
        if self.inotify.is_none() {
            let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
            self.inotify = inotify.filter(|inotify| poller.watch(inotify, Source::Claims).is_ok());
        }
        if let Some(inotify) = &self.inotify {
            let events = WatchFlags::DELETE | WatchFlags::MOVED_FROM | WatchFlags::MOVE_SELF;
            _ = inotify::add_watch(inotify, folder, events | WatchFlags::DONT_FOLLOW);
        }
    }

    pub fn read(&mut self) {
        let Some(inotify) = &self.inotify else { return };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(inotify, &mut buffer);
        while let Ok(event) = events.next() {
            match event.file_name().map(|name| name.to_string_lossy()) {
                Some(name) => {
                    self.suspects.extend(name.strip_suffix(SUFFIX).and_then(crate::formats::attempt::job_of))
                }
                None => self.is_folder_gone = true,
            }
            if events.is_buffer_empty() {
                break;
            }
        }
    }

    /// Adds to `present` the claims that have just vanished while their jobs run on.
    pub fn with_vanished(&mut self, mut present: Vec<Tenant>) -> Vec<Tenant> {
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
}

impl Daemon {
    /// At each turn.
    pub(super) fn restore_claims(&mut self) {
        let watch = &mut self.claim_watch;
        if std::mem::take(&mut watch.is_folder_gone) {
            watch.suspects.extend(self.watches.keys());
        }
        watch.suspects.retain(|id| self.watches.contains_key(id));
        if watch.suspects.is_empty() {
            watch.restore_at = None;
        } else if *watch.restore_at.get_or_insert(Instant::now() + RESTORE_AFTER) <= Instant::now() {
            watch.restore_at = None;
            let suspects = std::mem::take(&mut watch.suspects);
            let folder = self.open_claims();
            for id in suspects {
                self.keep_claim(id, folder.as_ref());
            }
        }
    }
}
