//! What logs take of the disk, and may take.

use std::fs::File;
use std::io::Write;

use gpuyard_core::job::{Job, Origin};
use gpuyard_core::units::Bytes;

use crate::daemon::shared::Shared;
use crate::formats::home::{Home, open_plain};
use crate::formats::logs;
use crate::sys::error::is_lack_of_space;
use crate::sys::identity::FsUidGuard;
use crate::sys::os;

/// A quota doesn't show in the free space, so a write of this size tests it.
const PROBE: usize = 256 << 10;
/// A sparse file can claim any size.
const LARGEST_LOG: Bytes = Bytes::gib(1 << 20);

/// The most that one log may take.
pub fn log_cap(shared: Shared, user: Option<u32>) -> Bytes {
    let per_job = shared.config().logs.per_job;
    user.map_or(per_job, |uid| per_job.min(shared.team().limits(uid).logs))
}

/// `None` for a job that has no log.
pub fn measure_log(home: &Home, job: &Job) -> Option<Bytes> {
    if job.origin != Origin::Submitted {
        return None;
    }
    let _as_user = FsUidGuard::of(job.uid());
    Some(logs::stored(&home.of_user(job.uid()).log(job.id)).min(LARGEST_LOG))
}

pub fn is_out_of_quota(home: &Home, user: Option<u32>) -> bool {
    let _as_user = FsUidGuard::of(user);
    let path = home.of_user(user).attempts().join("probe");
    let opened = open_plain(&path, File::options().write(true).create(true));
    // Zeros would take no space on a disk that compresses. NFS tells only at the sync.
    let noise: Vec<u8> =
        std::iter::repeat_with(os::random).take(PROBE / 8).flat_map(u64::to_le_bytes).collect();
    let written = opened.and_then(|mut file| file.write_all(&noise).and_then(|()| file.sync_data()));
    _ = std::fs::remove_file(&path);
    written.is_err_and(|error| is_lack_of_space(&error))
}
