//! What is kept of each group: from which job on its name counts, and the results of its jobs that are forgotten.

use gpuyard_core::group::GroupName;
use gpuyard_core::job::JobId;
use gpuyard_core::units::Millis;
use rusqlite::{Connection, params};

use super::Store;
use crate::sys::error::Result;

pub struct StoredGroup {
    /// Earlier jobs of its name belong to an earlier group.
    pub first_job: JobId,
    /// By the store's clock, which stands still while the machine is off, or by the date, whichever is longer.
    pub since_last_end: Millis,
    /// By the store's clock alone.
    pub age: Millis,
    pub was_waited_for: bool,
    pub forgotten_successes: usize,
    pub forgotten_others: usize,
}

pub(super) fn start(
    database: &Connection,
    (uid, name): &GroupName,
    first_job: JobId,
    now: Millis,
) -> rusqlite::Result<()> {
    let insert = "INSERT OR REPLACE INTO groups (uid, name, first_job, last_end, last_end_date) VALUES (?, ?, ?, ?, ?)";
    database.prepare_cached(insert)?.execute(params![uid, name, first_job.0, now.0, crate::now().0]).map(drop)
}

pub(super) fn note_end(
    database: &Connection,
    (uid, name): (u32, &str),
    job: JobId,
    now: Millis,
) -> rusqlite::Result<()> {
    // The job's own row says when it ended, which was earlier if it has only been changed.
    let update = "UPDATE groups SET last_end = ?1, last_end_date = ?2
        WHERE uid = ?3 AND name = ?4 AND first_job <= ?5 AND ?1 = (SELECT ended FROM jobs WHERE id = ?5)";
    database.prepare_cached(update)?.execute(params![now.0, crate::now().0, uid, name, job.0]).map(drop)
}

pub(super) fn reopen(database: &Connection, (uid, name): &GroupName, job: JobId) -> rusqlite::Result<()> {
    let update = "UPDATE groups SET was_waited_for = 0 WHERE uid = ? AND name = ? AND first_job <= ?";
    database.prepare_cached(update)?.execute(params![uid, name, job.0]).map(drop)
}

impl Store {
    pub fn group(&self, (uid, name): &GroupName) -> Result<Option<StoredGroup>> {
        let query =
            "SELECT first_job, last_end, last_end_date, was_waited_for, forgotten_successes, forgotten_others
            FROM groups WHERE uid = ? AND name = ?";
        let mut found = self.query(query, params![uid, name], |row| {
            let age = self.now() - Millis(row.get(1)?);
            Ok(StoredGroup {
                first_job: JobId(row.get(0)?),
                since_last_end: age.max(crate::now() - Millis(row.get(2)?)),
                age,
                was_waited_for: row.get(3)?,
                forgotten_successes: row.get(4)?,
                forgotten_others: row.get(5)?,
            })
        })?;
        Ok(found.pop())
    }

    fn first_job(&self, group: &GroupName) -> Result<u64> {
        Ok(self.group(group)?.map_or(0, |group| group.first_job.0))
    }

    /// With `all`, those that have ended too. Without it, a job of an earlier group of the name that is being rerun.
    pub fn members(&self, group: &GroupName, all: bool, after: JobId, most: usize) -> Result<Vec<JobId>> {
        let after = if all { after.0.max(self.first_job(group)?.saturating_sub(1)) } else { after.0 };
        let query = "SELECT id FROM jobs WHERE group_name = ? AND uid = ? AND id > ? AND (? OR ended ISNULL) ORDER BY id LIMIT ?";
        self.ids(query, params![group.1, group.0, after, all, most.min(i64::MAX as usize)])
    }

    /// The group's jobs that have ended without succeeding.
    pub fn unsuccessful_members(&self, group: &GroupName) -> Result<Vec<JobId>> {
        let query = "SELECT id FROM jobs WHERE group_name = ? AND uid = ? AND id >= ? AND result != 'succeeded' ORDER BY id";
        self.ids(query, params![group.1, group.0, self.first_job(group)?])
    }

    /// How many jobs a group has had, and how many of those have succeeded.
    pub fn tally(&self, group: &GroupName) -> Result<(usize, usize)> {
        let Some(stored) = self.group(group)? else { return Ok((0, 0)) };
        let query = "SELECT result IS 'succeeded' FROM jobs WHERE group_name = ? AND uid = ? AND id >= ?";
        let kept: Vec<bool> = self.rows(query, params![group.1, group.0, stored.first_job.0])?;
        let successes = kept.iter().filter(|succeeded| **succeeded).count() + stored.forgotten_successes;
        Ok((kept.len() + stored.forgotten_successes + stored.forgotten_others, successes))
    }

    /// Notes that their owner has been told how these jobs and groups ended. A job's `was_waited_for` holds the
    /// time at which they were first told, by the store's clock.
    pub fn note_waited_for(&self, jobs: &[JobId], groups: &[GroupName]) -> Result<()> {
        self.transact(false, |database| {
            for job in jobs {
                let update = "UPDATE jobs SET was_waited_for = ? WHERE id = ? AND result IN ('failed', 'blocked') AND NOT was_waited_for";
                database.prepare_cached(update)?.execute([self.now().0, job.0])?;
            }
            for (uid, name) in groups {
                let update = "UPDATE groups SET was_waited_for = 1 WHERE uid = ? AND name = ? AND NOT was_waited_for";
                database.prepare_cached(update)?.execute(params![uid, name])?;
            }
            Ok(())
        })
    }

    pub fn groups_not_waited_for(&self, uid: u32) -> Result<Vec<GroupName>> {
        self.query("SELECT uid, name FROM groups WHERE uid = ? AND NOT was_waited_for", [uid], |row| {
            row.try_into()
        })
    }
}
