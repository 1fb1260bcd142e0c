//! Removing what earlier daemons have left.

use std::fs;

use gpuyard_core::units::Millis;

use crate::daemon::shared::Shared;
use crate::formats::guard_ledger::GuardLedger;
use crate::formats::home::ALLOCATION_PREFIX;
use crate::formats::move_log;
use crate::sys::cgroup;
use crate::sys::identity::FsUidGuard;

/// A user can put any number of files among theirs.
const MOST_SWEPT: usize = 10_000;
const KEEP_ALLOCATIONS_AT_LEAST: Millis = Millis::days(30);

/// Removes the files of attempts and moves that the last daemon never committed, or had finished with.
pub fn sweep_attempts(shared: Shared) {
    let home = shared.home();
    for uid in [None].into_iter().chain(home.users().into_iter().map(Some)) {
        let as_user = FsUidGuard::of(uid);
        let mut stale = Vec::new();
        for entry in
            fs::read_dir(home.of_user(uid).attempts()).into_iter().flatten().flatten().take(MOST_SWEPT)
        {
            let path = entry.path();
            let Some(token) = path.file_stem().and_then(|stem| stem.to_str()) else { continue };
            if let Some(ticket) = move_log::ticket_of(&path) {
                if !shared.engine.needs_move_log(token, ticket) {
                    _ = fs::remove_file(&path);
                }
            } else if shared.engine.jobs().with_attempt(token).is_none() && fs::remove_file(&path).is_ok() {
                stale.push(token.to_owned());
            }
        }
        drop(as_user);
        for token in &stale {
            GuardLedger::of(token, uid).remove();
        }
        if uid.is_some() {
            cgroup::sweep(&stale);
        }
    }
}

/// Each Slurm allocation leaves a folder, and no daemon ever returns to it.
pub fn forget_old_allocations(shared: Shared) {
    let home = shared.home();
    let keep_for = shared.config().queue.keep_for.max(KEEP_ALLOCATIONS_AT_LEAST).as_duration();
    // On a shared home the file server dates the folders, and this node's clock may be wrong.
    let Ok(now) = fs::metadata(home.wanted_mark()).and_then(|mark| mark.modified()) else { return };
    let folders = home.state.parent().into_iter().flat_map(fs::read_dir).flatten().flatten();
    for folder in folders.filter(|folder| folder.file_name().to_string_lossy().starts_with(ALLOCATION_PREFIX))
    {
        let files = fs::read_dir(folder.path()).into_iter().flatten().flatten();
        let youngest = files.filter_map(|file| file.metadata().ok()?.modified().ok()).max();
        if folder.path() != home.state
            && youngest.and_then(|moment| now.duration_since(moment).ok()) > Some(keep_for)
        {
            _ = fs::remove_dir_all(folder.path());
        }
    }
}
