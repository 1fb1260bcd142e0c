//! What each command has needed, for `--mem auto`, and how long jobs have taken.

use gpuyard_core::engine::PastJob;
use gpuyard_core::job::JobId;
use gpuyard_core::policy::sizing::{RUNS_KEPT, Run};
use gpuyard_core::units::{Bytes, Millis};
use rusqlite::{Connection, Row, params};

use super::Store;
use crate::sys::error::Result;

/// Of all commands together. That is about 10M.
const MOST_RUNS: i64 = 200_000;

pub(super) fn add(database: &Connection, runs: &[(u32, u64, Run)]) -> rusqlite::Result<()> {
    for (uid, command, run) in runs {
        let command = command.cast_signed();
        let insert =
            "INSERT INTO runs (uid, command, job, peak, busy, is_complete) VALUES (?, ?, ?, ?, ?, ?)";
        let peak = run.peak.0.min(i64::MAX as u64);
        let id = database.prepare_cached(insert)?.insert(params![
            uid,
            command,
            run.job.0,
            peak,
            run.busy_percent,
            run.is_complete
        ])?;
        let forget_older = "DELETE FROM runs WHERE id IN
            (SELECT id FROM runs WHERE uid = ? AND command = ? ORDER BY id DESC LIMIT -1 OFFSET ?)";
        database.prepare_cached(forget_older)?.execute(params![uid, command, RUNS_KEPT])?;
        database.prepare_cached("DELETE FROM runs WHERE id <= ?")?.execute([id - MOST_RUNS])?;
    }
    Ok(())
}

/// A forecast goes by this many.
pub const MOST_PAST_JOBS: usize = 2000;

impl Store {
    /// The latest comes first.
    pub fn last_ended(&self, most: usize) -> Result<Vec<JobId>> {
        self.query("SELECT id FROM jobs WHERE ended NOTNULL ORDER BY ended DESC LIMIT ?", [most], |row| {
            row.get(0).map(JobId)
        })
    }

    /// The latest jobs that have succeeded since `ended`, which is by the store's clock.
    pub fn successes_since(&self, ended: Millis, most: usize) -> Result<Vec<(JobId, PastJob)>> {
        let query = "SELECT id, uid, record -> 'command_digest', group_name,
            max((record ->> 'ended') - (record ->> 'started'), 0) + coalesce(record ->> 'time_spent', 0)
            FROM jobs WHERE ended >= ? AND result = 'succeeded' AND record ->> 'started' NOTNULL ORDER BY ended DESC LIMIT ?";
        self.query(query, params![ended.0, most], |row| {
            // As a number, a digest could be too large for SQLite.
            let command_digest = row.get::<_, Option<String>>(2)?.and_then(|digits| digits.parse().ok());
            let job =
                PastJob { uid: row.get(1)?, command_digest, group: row.get(3)?, length: Millis(row.get(4)?) };
            Ok((JobId(row.get(0)?), job))
        })
    }

    /// The oldest comes first.
    pub fn runs(&self, uid: u32, command: u64) -> Result<Vec<Run>> {
        let run = |row: &Row| {
            Ok(Run {
                job: JobId(row.get(0)?),
                peak: Bytes(row.get(1)?),
                busy_percent: row.get(2)?,
                is_complete: row.get(3)?,
            })
        };
        let query = "SELECT job, peak, busy, is_complete FROM runs WHERE uid = ? AND command = ? ORDER BY id";
        self.query(query, params![uid, command.cast_signed()], run)
    }
}
