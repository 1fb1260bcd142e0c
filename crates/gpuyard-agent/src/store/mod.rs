//! The job database. A commit that has returned survives a crash or a power cut.

mod audit;
mod usage;

use std::path::{Path, PathBuf};
use std::rc::Rc;

use gpuyard_core::job::JobId;
use gpuyard_core::units::{Bytes, Millis};
use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Connection, ErrorCode, Params, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::usage::{Hour, Use};
use crate::error::{Error, Result};
use crate::invocation::{Command, Context};
use crate::job::Job;
use crate::view::AuditView;

/// Step N takes the schema from version N to N + 1. Released steps never change.
const MIGRATIONS: [&str; 3] = [
    "
    CREATE TABLE contexts (id INTEGER PRIMARY KEY, context TEXT NOT NULL);
    CREATE TABLE jobs (
        id INTEGER PRIMARY KEY,
        token INTEGER NOT NULL,
        ended INTEGER,
        log_bytes INTEGER NOT NULL DEFAULT 0,
        context INTEGER,
        record TEXT NOT NULL,
        command TEXT NOT NULL
    );
    CREATE INDEX live_jobs ON jobs (id) WHERE ended ISNULL;
    CREATE INDEX logged_jobs ON jobs (ended, log_bytes) WHERE log_bytes > 0;
",
    "
    ALTER TABLE jobs ADD COLUMN group_name TEXT;
    CREATE INDEX grouped_jobs ON jobs (group_name, id) WHERE group_name NOTNULL;
",
    "
    ALTER TABLE jobs ADD COLUMN uid INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD COLUMN size INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX users_jobs ON jobs (uid, ended, size, log_bytes) WHERE size > 0;
    CREATE TABLE usage (
        hour INTEGER NOT NULL,
        user TEXT NOT NULL,
        booked REAL NOT NULL,
        outside REAL NOT NULL,
        idle REAL,
        joules REAL,
        PRIMARY KEY (hour, user)
    ) WITHOUT ROWID;
    CREATE TABLE audit (id INTEGER PRIMARY KEY, time INTEGER NOT NULL, uid INTEGER, entry TEXT NOT NULL);
    CREATE INDEX users_audit ON audit (uid, id);
",
];

/// What is stored once, when a job is submitted.
pub struct Arrival {
    pub id: JobId,
    pub token: i64,
    pub command: Command,
    pub context: Option<Rc<Context>>,
    /// What it counts for against its user's space, under the service.
    pub size: Bytes,
}

/// What a commit stores beside the jobs.
#[derive(Default)]
pub struct Books {
    pub usage: std::collections::BTreeMap<(Hour, String), Use>,
    pub audit: Vec<AuditView>,
}

pub struct Store {
    connection: Connection,
    path: PathBuf,
    /// Jobs from one shell have the same environment, and share its row.
    last_context: Option<(i64, Rc<Context>)>,
}

struct Json<T>(T);

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map(Self).map_err(FromSqlError::other)
    }
}

fn json(value: &impl Serialize) -> rusqlite::Result<String> {
    serde_json::to_string(value).map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
}

fn describe(path: &Path, error: &rusqlite::Error) -> Error {
    let advice = match error.sqlite_error_code() {
        Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure) => {
            "; the disk may be full, so free some space"
        }
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
            "; it is left as it is, so restore it or move it away"
        }
        _ => "",
    };
    Error::Store { path: path.to_owned(), problem: format!("{error}{advice}") }
}

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        let failed = |error| describe(path, &error);
        let mut connection = Connection::open(path).map_err(failed)?;
        // With an exclusive lock, WAL needs no shared memory, which is what makes it unsafe on NFS.
        connection.execute_batch("PRAGMA locking_mode = EXCLUSIVE").map_err(failed)?;
        let version: usize =
            connection.pragma_query_value(None, "user_version", |row| row.get(0)).map_err(failed)?;
        let Some(steps) = MIGRATIONS.get(version..) else {
            let problem = format!(
                "a newer gpuyard wrote it (format {version}, and this one reads {}); upgrade",
                MIGRATIONS.len()
            );
            return Err(Error::Store { path: path.to_owned(), problem });
        };
        let mut prepare = || {
            // A short log is soon written over in place, which syncs several times faster than growing it.
            connection.execute_batch(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 128; PRAGMA cache_size = -512",
            )?;
            if !steps.is_empty() {
                let transaction = connection.transaction()?;
                steps.iter().try_for_each(|step| transaction.execute_batch(step))?;
                transaction.pragma_update(None, "user_version", MIGRATIONS.len())?;
                transaction.commit()?;
            }
            Ok(())
        };
        prepare().map_err(failed)?;
        Ok(Self { connection, path: path.to_owned(), last_context: None })
    }

    fn rows<T: FromSql>(&self, query: &str, parameters: impl Params) -> Result<Vec<T>> {
        let run = || {
            self.connection
                .prepare_cached(query)?
                .query_map(parameters, |row| row.get(0))?
                .collect::<Result<_, _>>()
        };
        run().map_err(|error| describe(&self.path, &error))
    }

    fn row<T: FromSql>(&self, query: &str, parameters: impl Params) -> Result<Option<T>> {
        Ok(self.rows(query, parameters)?.pop())
    }

    pub fn last_id(&self) -> Result<JobId> {
        Ok(JobId(self.row("SELECT id FROM jobs ORDER BY id DESC LIMIT 1", [])?.unwrap_or(0)))
    }

    pub fn live_jobs(&self) -> Result<Vec<Job>> {
        Ok(self
            .rows("SELECT record FROM jobs WHERE ended ISNULL ORDER BY id", [])?
            .into_iter()
            .map(|Json(job)| job)
            .collect())
    }

    pub fn job(&self, id: JobId) -> Result<Option<Job>> {
        Ok(self.row("SELECT record FROM jobs WHERE id = ?", [id.0])?.map(|Json(job)| job))
    }

    pub fn ids_after(&self, after: JobId, most: usize) -> Result<Vec<JobId>> {
        Ok(self
            .rows("SELECT id FROM jobs WHERE id > ? ORDER BY id LIMIT ?", params![after.0, most])?
            .into_iter()
            .map(JobId)
            .collect())
    }

    /// With `all`, those that have ended too.
    pub fn members(
        &self,
        (uid, group): (u32, &str),
        all: bool,
        after: JobId,
        most: usize,
    ) -> Result<Vec<JobId>> {
        let query = "SELECT id FROM jobs WHERE group_name = ? AND uid = ? AND id > ? AND (? OR ended ISNULL) ORDER BY id LIMIT ?";
        Ok(self.rows(query, params![group, uid, after.0, all, most])?.into_iter().map(JobId).collect())
    }

    /// How many jobs a group has had, and how many of those have succeeded.
    pub fn tally(&self, uid: u32, group: &str) -> Result<(usize, usize)> {
        let succeeded: Vec<bool> = self.rows(
            "SELECT record ->> 'state' = 'succeeded' FROM jobs WHERE group_name = ? AND uid = ?",
            params![group, uid],
        )?;
        Ok((succeeded.len(), succeeded.iter().filter(|did| **did).count()))
    }

    /// Needed only after a broken connection, so it scans rather than make every submission update an index.
    pub fn id_with_token(&self, token: i64, uid: u32) -> Result<Option<JobId>> {
        Ok(self
            .row(
                "SELECT id FROM jobs WHERE token = ? AND uid = ? ORDER BY id DESC LIMIT 1",
                params![token, uid],
            )?
            .map(JobId))
    }

    pub fn command(&self, id: JobId) -> Result<Command> {
        self.required("SELECT command FROM jobs WHERE id = ?", id)
    }

    pub fn context(&self, id: JobId) -> Result<Context> {
        self.required(
            "SELECT contexts.context FROM jobs JOIN contexts ON contexts.id = jobs.context WHERE jobs.id = ?",
            id,
        )
    }

    fn required<T: DeserializeOwned>(&self, query: &str, id: JobId) -> Result<T> {
        let missing =
            || Error::Store { path: self.path.clone(), problem: format!("part of job {id} is missing") };
        self.row(query, [id.0])?.map(|Json(value)| value).ok_or_else(missing)
    }

    /// Stores all of it or none. Each arrival's job must be among `jobs`, and both must be in order of id.
    pub fn commit<'a>(
        &mut self,
        arrivals: &[Arrival],
        jobs: impl Iterator<Item = &'a Job>,
        books: &Books,
    ) -> Result<()> {
        let mut shared = self.last_context.take();
        let write = || {
            let transaction = self.connection.transaction()?;
            let mut arrivals = arrivals.iter().peekable();
            for job in jobs {
                let (ended, record) =
                    (job.state.is_final().then(|| job.ended.unwrap_or_default().0), json(job)?);
                let Some(arrival) = arrivals.next_if(|arrival| arrival.id == job.id) else {
                    let log_bytes = job.log_bytes.filter(|_| ended.is_some()).unwrap_or_default().0;
                    let update = "UPDATE jobs SET ended = ?, log_bytes = ?, record = ? WHERE id = ?";
                    transaction
                        .prepare_cached(update)?
                        .execute(params![ended, log_bytes, record, job.id.0])?;
                    continue;
                };
                if let Some(context) = &arrival.context
                    && shared.as_ref().is_none_or(|(_, known)| known != context)
                {
                    let id = transaction
                        .prepare_cached("INSERT INTO contexts (context) VALUES (?)")?
                        .insert([json(&**context)?])?;
                    shared = Some((id, context.clone()));
                }
                let context = arrival.context.as_ref().and(shared.as_ref()).map(|(id, _)| id);
                transaction
                    .prepare_cached("INSERT INTO jobs (id, token, ended, context, record, command, group_name, uid, size) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)")?
                    .execute(params![job.id.0, arrival.token, ended, context, record, json(&arrival.command)?, job.options.group, job.uid().unwrap_or(0), arrival.size.0])?;
            }
            usage::add(&transaction, &books.usage)?;
            audit::add(&transaction, &books.audit)?;
            transaction.commit()
        };
        write().map_err(|error| describe(&self.path, &error))?;
        self.last_context = shared;
        Ok(())
    }

    /// Jobs, each with its uid.
    fn owned(&self, query: &str, parameters: impl Params) -> Result<Vec<(JobId, u32)>> {
        let run = || {
            self.connection
                .prepare_cached(query)?
                .query_map(parameters, |row| Ok((JobId(row.get(0)?), row.get(1)?)))?
                .collect::<Result<_, _>>()
        };
        run().map_err(|error| describe(&self.path, &error))
    }

    /// Forgets the logs of the jobs that ended first, until those of `uid`, or of all, fit in `limit`. Returns whose they were.
    pub fn prune_logs(&mut self, uid: Option<u32>, limit: Bytes) -> Result<Vec<(JobId, u32)>> {
        let theirs = if uid.is_some() { "size > 0 AND uid = ?1" } else { "?1 ISNULL" };
        let total = format!("SELECT coalesce(sum(log_bytes), 0) FROM jobs WHERE log_bytes > 0 AND {theirs}");
        if self.row(&total, [uid])? <= Some(limit.0) {
            return Ok(Vec::new());
        }
        let beyond = format!("UPDATE jobs SET log_bytes = 0 WHERE id IN (SELECT id FROM
                (SELECT id, sum(log_bytes) OVER (ORDER BY ended DESC, id DESC) AS newer FROM jobs WHERE log_bytes > 0 AND {theirs})
                WHERE newer > ?2) RETURNING id, uid");
        self.owned(&beyond, params![uid, limit.0])
    }

    /// Forgets all but the last `keep` jobs to end, and those that ended before `oldest`. Those from `spared` on stay.
    pub fn prune_jobs(&mut self, keep: usize, oldest: Millis, spared: JobId) -> Result<Vec<(JobId, u32)>> {
        let beyond = "DELETE FROM jobs WHERE id < ? AND (ended < ? OR id IN
            (SELECT id FROM jobs WHERE ended NOTNULL ORDER BY ended DESC, id DESC LIMIT -1 OFFSET ?)) RETURNING id, uid";
        self.forget(beyond, params![spared.0, oldest.0, keep])
    }

    /// What a user's jobs take of the database.
    pub fn size(&self, uid: u32) -> Result<Bytes> {
        Ok(Bytes(
            self.row("SELECT coalesce(sum(size), 0) FROM jobs WHERE size > 0 AND uid = ?", [uid])?
                .unwrap_or(0),
        ))
    }

    /// Forgets a user's jobs that ended first, until those that have ended fit in `limit`.
    pub fn prune_users_jobs(&mut self, uid: u32, limit: Bytes, spared: JobId) -> Result<Vec<(JobId, u32)>> {
        let beyond = "DELETE FROM jobs WHERE id < ? AND id IN (SELECT id FROM
            (SELECT id, sum(size) OVER (ORDER BY ended DESC, id DESC) AS newer FROM jobs WHERE size > 0 AND uid = ? AND ended NOTNULL)
            WHERE newer > ?) RETURNING id, uid";
        self.forget(beyond, params![spared.0, uid, limit.0])
    }

    fn forget(&mut self, deletion: &str, parameters: impl Params) -> Result<Vec<(JobId, u32)>> {
        let removed = self.owned(deletion, parameters)?;
        if !removed.is_empty() {
            self.last_context = None;
            self.rows::<i64>(
                "DELETE FROM contexts WHERE id NOT IN (SELECT context FROM jobs WHERE context NOTNULL)",
                [],
            )?;
        }
        Ok(removed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_database_of_format_1_opens_with_its_jobs() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("old");
        let insert =
            "INSERT INTO jobs (id, token, record, command) VALUES (7, 0, '', ''); PRAGMA user_version = 1";
        Connection::open(&path).unwrap().execute_batch(&format!("{}{insert}", MIGRATIONS[0])).unwrap();
        let store = Store::open(&path).unwrap();
        assert_eq!(
            (store.last_id().unwrap(), store.members((0, "any"), true, JobId(0), 1).unwrap()),
            (JobId(7), vec![])
        );
    }

    #[test]
    fn a_newer_or_damaged_database_is_refused_and_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let (newer, damaged) = (folder.path().join("newer"), folder.path().join("damaged"));
        Connection::open(&newer).unwrap().pragma_update(None, "user_version", 99).unwrap();
        std::fs::write(&damaged, "not a database ".repeat(100)).unwrap();
        for (path, advice) in [(newer, "upgrade"), (damaged, "restore it")] {
            let before = std::fs::read(&path).unwrap();
            assert!(Store::open(&path).err().unwrap().to_string().contains(advice));
            assert_eq!(std::fs::read(&path).unwrap(), before);
        }
    }
}
