//! The job database. A commit that has returned survives a crash or a power cut.

mod audit;
mod clock;
mod commit;
mod groups;
mod notices;
mod pruning;
mod runs;
mod schema;
mod usage;

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use gpuyard_api::invocation::{Command, Context};
use gpuyard_core::group::LAPSES_AFTER;
use gpuyard_core::job::{Dependencies, Job, JobId};
use gpuyard_core::units::{Bytes, Millis};
use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Connection, ErrorCode, Params, Row, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::clock::Clock;

pub use self::pruning::{Forgotten, Spared};
pub use self::runs::MOST_PAST_JOBS;
use self::schema::MIGRATIONS;

use crate::sys::error::{Error, Result};

/// What is stored once, when a job is submitted.
pub struct Arrival {
    pub id: JobId,
    pub token: i64,
    pub command: Command,
    pub context: Option<Rc<Context>>,
    /// What it counts for against its user's space, under the service.
    pub size: Bytes,
}

pub struct Store {
    connection: Connection,
    path: PathBuf,
    clock: Clock,
    /// The list that was read last, and its row. The jobs of a sweep are read one after another, and share it.
    last_dependencies: RefCell<Option<(i64, Rc<Dependencies>)>>,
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
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 128; PRAGMA cache_size = -512;
                 PRAGMA journal_size_limit = 1048576",
            )?;
            if !steps.is_empty() {
                let transaction = connection.transaction()?;
                for step in steps {
                    transaction.execute_batch(step)?;
                }
                transaction.pragma_update(None, "user_version", MIGRATIONS.len())?;
                transaction.commit()?;
            }
            Ok(())
        };
        prepare().map_err(failed)?;
        let clock = Clock::load(&connection).map_err(failed)?;
        let store = Self { connection, path: path.to_owned(), clock, last_dependencies: RefCell::default() };
        store.shorten_write_log();
        Ok(store)
    }

    fn query<T>(
        &self,
        query: &str,
        parameters: impl Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        let run =
            || self.connection.prepare_cached(query)?.query_map(parameters, read)?.collect::<Result<_, _>>();
        run().map_err(|error| describe(&self.path, &error))
    }

    fn rows<T: FromSql>(&self, query: &str, parameters: impl Params) -> Result<Vec<T>> {
        self.query(query, parameters, |row| row.get(0))
    }

    fn ids(&self, query: &str, parameters: impl Params) -> Result<Vec<JobId>> {
        self.query(query, parameters, |row| row.get(0).map(JobId))
    }

    /// Makes all the changes or none. Those that `are_many` could fill a disk, which must not stay full if they do.
    fn transact<T>(
        &self,
        are_many: bool,
        change: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T> {
        if are_many {
            // The log can be cut only once all in it has been copied, and there may be no space for that afterwards.
            _ = self.connection.execute_batch("PRAGMA wal_checkpoint(PASSIVE)");
        }
        let run = || {
            let transaction = self.connection.unchecked_transaction()?;
            let result = change(&transaction)?;
            transaction.commit().map(|()| result)
        };
        let result = run();
        if are_many || result.is_err() {
            self.shorten_write_log();
        }
        result.map_err(|error| describe(&self.path, &error))
    }

    /// A short one is left, since on a full disk it is the only room for a commit.
    fn shorten_write_log(&self) {
        let length = std::fs::metadata(self.path.with_extension("db-wal")).map_or(0, |log| log.len());
        if Bytes(length) > Bytes::mib(1) {
            _ = self.connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
        }
    }

    fn row<T: FromSql>(&self, query: &str, parameters: impl Params) -> Result<Option<T>> {
        Ok(self.rows(query, parameters)?.pop())
    }

    pub fn last_id(&self) -> Result<JobId> {
        Ok(JobId(self.row("SELECT id FROM jobs ORDER BY id DESC LIMIT 1", [])?.unwrap_or(0)))
    }

    pub fn live_jobs(&self) -> Result<Vec<Job>> {
        self.jobs("SELECT record, dependencies FROM jobs WHERE ended ISNULL ORDER BY id", [])
    }

    pub fn job(&self, id: JobId) -> Result<Option<Job>> {
        Ok(self.jobs("SELECT record, dependencies FROM jobs WHERE id = ?", [id.0])?.pop())
    }

    fn jobs(&self, query: &str, parameters: impl Params) -> Result<Vec<Job>> {
        self.query(query, parameters, |row| {
            let Json::<Job>(mut job) = row.get(0)?;
            job.dependencies = match row.get(1)? {
                Some(list) => Some(self.dependencies(list)?),
                // Format 3 has them in the record.
                None => Dependencies::new(job.options.after.clone(), Vec::new()).map(Rc::new),
            };
            Ok(job)
        })
    }

    fn dependencies(&self, id: i64) -> rusqlite::Result<Rc<Dependencies>> {
        if let Some((_, list)) = self.last_dependencies.borrow().as_ref().filter(|(known, _)| *known == id) {
            return Ok(list.clone());
        }
        let mut query = self.connection.prepare_cached("SELECT context FROM contexts WHERE id = ?")?;
        let list = Rc::new(query.query_row([id], |row| row.get::<_, Json<Dependencies>>(0))?.0);
        self.last_dependencies.replace(Some((id, list.clone())));
        Ok(list)
    }

    pub fn ids_after(&self, after: JobId, most: usize) -> Result<Vec<JobId>> {
        self.ids("SELECT id FROM jobs WHERE id > ? ORDER BY id LIMIT ?", params![after.0, most])
    }

    /// The later jobs that were cancelled because one that they waited for did not succeed.
    pub fn blocked_after(&self, after: JobId) -> Result<Vec<JobId>> {
        self.ids("SELECT id FROM jobs WHERE result = 'blocked' AND id > ?", [after.0])
    }

    /// A user's jobs that have ended without succeeding during a wait that has lasted for `waited`, and the failures
    /// from shortly before of which no `wait` had told them when it began. An answer since then may have been lost with
    /// the link to another server.
    pub fn unreported_failures(&self, uid: u32, waited: Millis) -> Result<Vec<JobId>> {
        let query = "SELECT id FROM jobs WHERE ended > ?1 AND uid = ?2 AND result != 'succeeded'
            AND (ended > ?3 OR (result != 'cancelled' AND (NOT was_waited_for OR was_waited_for > ?3)))";
        let began = self.now() - waited;
        self.ids(query, params![(began - LAPSES_AFTER).0, uid, began.0])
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
            (store.last_id().unwrap(), store.members(&(0, "any".into()), true, JobId(0), 1).unwrap()),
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
