//! A daemon inside a Slurm allocation. Slurm may lose track of a detached process, so the daemon ends itself with its step.

use std::fs;

use gpuyard_probe::process::ProcessIdExt;

use super::{Daemon, log};
use crate::formats::home::ALLOCATION_PREFIX;

impl Daemon {
    /// At each tick. The GPUs may be another user's by now.
    pub(super) fn end_with_allocation(&mut self) {
        if self.keeper.is_some_and(|keeper| !keeper.is_alive()) {
            let jobs: Vec<_> =
                self.jobs.values().filter(|job| job.cancelling.is_none()).map(|job| job.id).collect();
            jobs.into_iter().rev().for_each(|id| self.cancel(id, "its Slurm allocation ended"));
            if self.watches.is_empty() {
                log("its Slurm allocation has ended");
                self.stopping = Some(super::Stop::Deliberate);
            }
        }
    }

    /// Each allocation leaves a folder, and no daemon ever returns to it.
    pub(super) fn forget_old_allocations(&self) {
        let keep_for =
            self.config.current.queue.keep_for.max(gpuyard_core::units::Millis::days(30)).as_duration();
        // On a shared home the file server dates the folders, and this node's clock may be wrong.
        let Ok(now) = fs::metadata(self.home.wanted_mark()).and_then(|mark| mark.modified()) else { return };
        let folders = self
            .home
            .state
            .parent()
            .filter(|_| self.keeper.is_some())
            .into_iter()
            .flat_map(fs::read_dir)
            .flatten()
            .flatten();
        for folder in
            folders.filter(|folder| folder.file_name().to_string_lossy().starts_with(ALLOCATION_PREFIX))
        {
            let files = fs::read_dir(folder.path()).into_iter().flatten().flatten();
            let youngest = files.filter_map(|file| file.metadata().ok()?.modified().ok()).max();
            if folder.path() != self.home.state
                && youngest.and_then(|moment| now.duration_since(moment).ok()) > Some(keep_for)
            {
                _ = fs::remove_dir_all(folder.path());
            }
        }
    }
}
