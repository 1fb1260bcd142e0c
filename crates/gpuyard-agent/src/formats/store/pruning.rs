//! Forgetting jobs that have ended, and giving their space back.

use std::collections::{BTreeMap, BTreeSet};

use gpuyard_core::group::{FAILURES_KEPT_FOR, GroupName};
use gpuyard_core::job::JobId;
use gpuyard_core::retention::SMALL_LOG;
use gpuyard_core::units::{Bytes, Millis};
use rusqlite::{Params, params};

use super::Store;
use crate::sys::error::Result;

const CANDIDATES: &str =
    "SELECT id, uid, group_name, result, record ->> 'started' NOTNULL OR record ->> 'restarts' > 0 FROM jobs";
/// Less free space than this, in pages of 4K, isn't worth writing the database anew.
const FEWEST_FREE_PAGES: u64 = 1024;

/// What must not be forgotten.
pub struct Spared {
    /// This job, and all after it.
    pub from: JobId,
    /// The failures of these groups, which have jobs yet to end.
    pub live_groups: BTreeSet<GroupName>,
    /// Also those of the groups that have ended lately.
    pub recent_groups: bool,
}

pub struct Forgotten {
    pub id: JobId,
    pub uid: u32,
    /// It may have a log.
    pub has_run: bool,
    group: Option<String>,
    result: String,
}

impl Store {
    /// Forgets all but the last `keep` jobs to end, and those that ended over `keep_for` ago.
    pub fn prune_jobs(&self, keep: usize, keep_for: Millis, spared: &Spared) -> Result<Vec<Forgotten>> {
        let oldest = (self.now() - keep_for).0;
        let candidates = format!(
            "{CANDIDATES} WHERE id IN (SELECT id FROM jobs WHERE ended < ? UNION
                SELECT id FROM (SELECT id FROM jobs WHERE ended NOTNULL ORDER BY ended DESC, id DESC LIMIT -1 OFFSET ?))"
        );
        self.forget(&candidates, params![oldest, keep], spared)
    }

    /// Forgets the groups that have no jobs left, and whose last ended over `keep_for` ago.
    pub fn prune_groups(&self, keep_for: Millis) -> Result<()> {
        let delete = "DELETE FROM groups WHERE last_end < ? AND NOT EXISTS
            (SELECT 1 FROM jobs WHERE group_name = groups.name AND jobs.uid = groups.uid)";
        self.rows::<i64>(delete, [(self.now() - keep_for.max(FAILURES_KEPT_FOR)).0]).map(drop)
    }

    /// What a user's jobs take of the database.
    pub fn size(&self, uid: u32) -> Result<Bytes> {
        let query = "SELECT (SELECT coalesce(sum(size), 0) FROM jobs WHERE size > 0 AND uid = ?1)
            + (SELECT coalesce(sum(size), 0) FROM contexts WHERE uid = ?1)";
        Ok(Bytes(self.row(query, [uid])?.unwrap_or(0)))
    }

    /// Forgets a user's jobs that ended first, until all of theirs fit in `limit` or no more may go.
    pub fn prune_users_jobs(&self, uid: u32, limit: Bytes, spared: &Spared) -> Result<Vec<Forgotten>> {
        let ended = "FROM jobs WHERE size > 0 AND uid = ?1 AND ended NOTNULL";
        let candidates = format!(
            "{CANDIDATES} WHERE id IN (SELECT id {ended} ORDER BY ended DESC, id DESC LIMIT -1 OFFSET ?2)"
        );
        let mut keep: usize = self.row(&format!("SELECT count(*) {ended}"), [uid])?.unwrap_or(0);
        let mut forgotten = Vec::new();
        // What a job frees depends on who shares its environment, so this goes by halves.
        while keep > 0 && self.size(uid)? > limit {
            keep /= 2;
            forgotten.extend(self.forget(&candidates, params![uid, keep], spared)?);
        }
        Ok(forgotten)
    }

    fn forget(&self, candidates: &str, parameters: impl Params, spared: &Spared) -> Result<Vec<Forgotten>> {
        let candidates = self.query(candidates, parameters, |row| {
            Ok(Forgotten {
                id: JobId(row.get(0)?),
                uid: row.get(1)?,
                group: row.get(2)?,
                result: row.get(3)?,
                has_run: row.get(4)?,
            })
        })?;
        let mut groups = BTreeMap::new();
        let mut jobs = Vec::new();
        for job in candidates.into_iter().filter(|job| job.id < spared.from) {
            if let Some(name) = job.group.clone().map(|name| (job.uid, name)) {
                if !groups.contains_key(&name) {
                    groups.insert(name.clone(), self.group(&name)?);
                }
                if let Some(Some(group)) = groups
                    .get_mut(&name)
                    .filter(|group| group.as_ref().is_some_and(|group| group.first_job <= job.id))
                {
                    let is_wanted = spared.live_groups.contains(&name)
                        || (spared.recent_groups && group.age < FAILURES_KEPT_FOR);
                    match job.result.as_str() {
                        "failed" | "blocked" if is_wanted => continue,
                        "succeeded" => group.forgotten_successes += 1,
                        _ => group.forgotten_others += 1,
                    }
                }
            }
            jobs.push(job);
        }
        if jobs.is_empty() {
            return Ok(jobs);
        }
        self.last_dependencies.take();
        self.transact(true, |database| {
            for job in &jobs {
                database.prepare_cached("DELETE FROM jobs WHERE id = ?")?.execute([job.id.0])?;
            }
            for ((uid, name), group) in &groups {
                let Some(group) = group else { continue };
                let update = "UPDATE groups SET forgotten_successes = ?, forgotten_others = ? WHERE uid = ? AND name = ?";
                database.prepare_cached(update)?.execute(params![group.forgotten_successes, group.forgotten_others, uid, name])?;
            }
            database.execute_batch(
                "DELETE FROM contexts WHERE id NOT IN (SELECT context FROM jobs WHERE context NOTNULL
                    UNION SELECT dependencies FROM jobs WHERE dependencies NOTNULL)",
            )
        })?;
        Ok(jobs)
    }

    /// Shrinks the file once over half of it is free, so that the work is never more than that of the pruning.
    pub fn give_back_space(&self) -> Result<()> {
        let pages = |pragma: &str| self.row::<u64>(pragma, []).map(Option::unwrap_or_default);
        let free = pages("PRAGMA freelist_count")?;
        if free < FEWEST_FREE_PAGES || free * 2 < pages("PRAGMA page_count")? {
            return Ok(());
        }
        let vacuumed = self.connection.execute_batch("VACUUM");
        _ = self.connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
        vacuumed.map_err(|error| super::describe(&self.path, &error))
    }

    /// What the logs of finished jobs take: those of `uid`, or of all.
    pub fn log_total(&self, uid: Option<u32>) -> Result<Bytes> {
        let query = format!("SELECT coalesce(sum(log_bytes), 0) FROM jobs WHERE {}", logged(uid));
        Ok(Bytes(self.row(&query, [uid])?.unwrap_or(0)))
    }

    /// The same one by one, oldest first.
    pub fn log_sizes(&self, uid: Option<u32>) -> Result<Vec<(JobId, Bytes)>> {
        let query = format!("SELECT id, log_bytes FROM jobs WHERE {} ORDER BY ended, id", logged(uid));
        self.query(&query, [uid], |row| Ok((JobId(row.get(0)?), Bytes(row.get(1)?))))
    }

    /// The finished jobs whose logs are yet to be compressed, each with its uid.
    pub fn unpacked_logs(&self) -> Result<Vec<(JobId, u32)>> {
        let query = "SELECT id, uid FROM jobs WHERE log_bytes > 0 AND log_bytes > ? AND record ->> 'packed_log_bytes' ISNULL";
        self.query(query, [SMALL_LOG.0], |row| Ok((JobId(row.get(0)?), row.get(1)?)))
    }
}

/// Each form has an index.
fn logged(uid: Option<u32>) -> &'static str {
    if uid.is_some() { "log_bytes > 0 AND size > 0 AND uid = ?1" } else { "log_bytes > 0 AND ?1 ISNULL" }
}
