//! Which finished logs make way, when they are over a limit or the disk is short.

use crate::job::JobId;
use crate::units::Bytes;

/// A log of at most this size is never compressed or cut. It is kept whole or deleted.
pub const SMALL_LOG: Bytes = Bytes(64 << 10);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Relief {
    Nothing,
    /// Shrink this job's log to this size: its redraws go first, and then its middle.
    Cut(JobId, Bytes),
    Delete(Vec<JobId>),
}

/// The free space below which logs stop growing, so that the database and jobs' own files still have some.
pub fn reserve(disk: Bytes) -> Bytes {
    Bytes(disk.0 / 50).clamp(Bytes(512 << 10), Bytes::mib(256))
}

/// The free space below which finished logs make way. It leaves running jobs room to write meanwhile.
pub fn comfortable_space(disk: Bytes) -> Bytes {
    Bytes(reserve(disk).0 * 3)
}

/// The free space below which a running job's log drops its redraws and is compressed, before any other makes way.
pub fn ample_space(disk: Bytes) -> Bytes {
    Bytes(reserve(disk).0 * 5)
}

fn total(logs: &[(JobId, Bytes)]) -> Bytes {
    logs.iter().map(|(_, size)| *size).sum()
}

/// Of several as large, the oldest.
fn largest(logs: &[(JobId, Bytes)]) -> Option<(JobId, Bytes)> {
    logs.iter().rev().copied().max_by_key(|(_, size)| *size)
}

fn oldest(logs: &[(JobId, Bytes)], to_free: Bytes) -> Relief {
    let mut freed = Bytes::ZERO;
    let mut jobs = Vec::new();
    for (job, size) in logs {
        if freed >= to_free {
            break;
        }
        freed += *size;
        jobs.push(*job);
    }
    Relief::Delete(jobs)
}

/// The next step towards fitting `logs`, oldest first, in `limit`. A log that takes over half of that pays for
/// the excess itself. Otherwise the oldest go.
pub fn to_fit(logs: &[(JobId, Bytes)], limit: Bytes) -> Relief {
    let excess = total(logs) - limit;
    let Some((job, size)) = largest(logs).filter(|_| excess > Bytes::ZERO) else { return Relief::Nothing };
    if size > SMALL_LOG && size.0 > limit.0 / 2 {
        let least = Bytes(limit.0 / 10).min(Bytes::mib(1));
        return Relief::Cut(job, (size - excess).max(least));
    }
    oldest(logs, excess)
}

/// The next step towards freeing `needed` on a disk that has `free`. The largest logs are cut first.
///
/// `running` is the size of the largest log that is still being written. If that alone outweighs all the finished
/// ones, it is the cause, and costs none that is far smaller.
pub fn to_free(logs: &[(JobId, Bytes)], needed: Bytes, free: Bytes, running: Bytes) -> Relief {
    let is_flooded = running > total(logs);
    match largest(logs) {
        Some((_, size)) if is_flooded && (size <= SMALL_LOG || size.0 <= running.0 / 8) => Relief::Nothing,
        Some((job, size)) if size > SMALL_LOG => {
            // The shorter copy is written before the log is removed, so it has to fit beside that.
            let target = (size - needed).min(Bytes(size.0 / 2)).min(Bytes(free.0 / 2));
            Relief::Cut(job, target.max(SMALL_LOG))
        }
        // When something else has filled the disk, deleting every small log would gain nothing.
        _ if total(logs) >= needed => oldest(logs, needed),
        _ => Relief::Nothing,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn logs(kibibytes: &[u64]) -> Vec<(JobId, Bytes)> {
        (1..).map(JobId).zip(kibibytes.iter().map(|size| Bytes(size << 10))).collect()
    }

    #[test]
    fn one_large_log_pays_for_itself_and_otherwise_the_oldest_go() {
        let limit = Bytes(1000 << 10);
        assert_eq!(to_fit(&logs(&[400, 600]), limit), Relief::Nothing);
        assert_eq!(to_fit(&logs(&[1, 99, 5000]), limit), Relief::Cut(JobId(3), Bytes(900 << 10)));
        assert_eq!(to_fit(&logs(&[500, 490, 5000]), limit), Relief::Cut(JobId(3), Bytes(100 << 10)));
        assert_eq!(to_fit(&logs(&[100, 300, 400, 400]), limit), Relief::Delete(vec![JobId(1), JobId(2)]));
    }

    #[test]
    fn a_running_flood_costs_no_log_that_is_far_smaller() {
        let relief = |sizes: &[u64]| to_free(&logs(sizes), Bytes(100 << 10), Bytes::mib(100), Bytes::mib(20));
        assert_eq!([relief(&[60, 60, 60]), relief(&[60, 2000])], [Relief::Nothing, Relief::Nothing]);
        assert_eq!(relief(&[60, 8000]), Relief::Cut(JobId(2), Bytes(4000 << 10)));
    }

    #[test]
    fn a_short_disk_costs_small_logs_only_if_that_helps() {
        let (needed, free) = (Bytes(100 << 10), Bytes::mib(100));
        assert_eq!(
            to_free(&logs(&[1, 8000, 2000]), needed, free, Bytes::ZERO),
            Relief::Cut(JobId(2), Bytes(4000 << 10))
        );
        assert_eq!(
            to_free(&logs(&[1, 8000]), needed, Bytes::ZERO, Bytes::ZERO),
            Relief::Cut(JobId(2), SMALL_LOG)
        );
        assert_eq!(to_free(&logs(&[1, 60, 1]), needed, free, Bytes::ZERO), Relief::Nothing);
        assert_eq!(
            to_free(&logs(&[60, 60, 60]), needed, free, Bytes::ZERO),
            Relief::Delete(vec![JobId(1), JobId(2)])
        );
    }
}
