//! Writing a turn's changes.

use std::collections::BTreeMap;
use std::rc::Rc;

use gpuyard_core::engine::Books;
use gpuyard_core::job::{Job, JobState};
use gpuyard_core::text::digest;
use rusqlite::{Connection, OptionalExtension, params};
use serde::Serialize;

use super::{Arrival, Store, audit, groups, json, runs, usage};

use crate::sys::error::Result;

/// More changed jobs than this make the write log grow beyond its usual size.
const MANY: usize = 100;

/// How a job counts for its group and for `rerun`. `None` until it has ended.
fn result_of(job: &Job) -> Option<&'static str> {
    Some(match job.label() {
        JobState::Succeeded => "succeeded",
        JobState::Failed | JobState::Lost => "failed",
        JobState::Cancelled if job.blocked_by().is_some() => "blocked",
        JobState::Cancelled => "cancelled",
        JobState::Queued | JobState::Running | JobState::Moving | JobState::Suspended => return None,
    })
}

/// Stores each environment, or list of dependencies, once for all of a user's jobs that have it.
struct Shared<T> {
    last: Option<(Rc<T>, u32, i64)>,
}

impl<T: Serialize> Shared<T> {
    fn row(
        &mut self,
        database: &Connection,
        value: Option<&Rc<T>>,
        uid: u32,
    ) -> rusqlite::Result<Option<i64>> {
        let Some(value) = value else { return Ok(None) };
        if let Some((_, _, id)) =
            self.last.as_ref().filter(|(last, owner, _)| Rc::ptr_eq(last, value) && *owner == uid)
        {
            return Ok(Some(*id));
        }
        let text = json(&**value)?;
        let values = params![uid, digest(&[&text]), text.len(), text];
        let query = "SELECT id FROM contexts WHERE uid = ? AND digest = ? AND size = ? AND context = ?";
        let id = match database.prepare_cached(query)?.query_row(values, |row| row.get(0)).optional()? {
            Some(id) => id,
            None => database
                .prepare_cached("INSERT INTO contexts (uid, digest, size, context) VALUES (?, ?, ?, ?)")?
                .insert(values)?,
        };
        self.last = Some((value.clone(), uid, id));
        Ok(Some(id))
    }
}

impl Store {
    /// Stores all of it or none. Each arrival's job must be among `jobs`, and both must be in order of id.
    pub fn commit(&self, arrivals: &[Arrival], jobs: &[Rc<Job>], books: &Books) -> Result<()> {
        let now = self.now();
        self.transact(jobs.len() > MANY, |database| {
            for (group, first_job) in &books.new_groups {
                groups::start(database, group, *first_job, now)?;
            }
            let (mut contexts, mut dependencies) = (Shared { last: None }, Shared { last: None });
            let mut arrivals = arrivals.iter().peekable();
            let mut last_to_end = BTreeMap::new();
            for job in jobs {
                let (uid, result, record) = (job.uid().unwrap_or(0), result_of(job), json(&**job)?);
                let ended = result.map(|_| now.0);
                if let (Some(name), Some(_)) = (&job.options.group, result) {
                    last_to_end.insert((uid, name), job.id);
                }
                let Some(arrival) = arrivals.next_if(|arrival| arrival.id == job.id) else {
                    // A job that had ended is only getting a warning or a smaller log, unless it is being rerun.
                    let update = "UPDATE jobs SET ended = iif(?1 ISNULL, NULL, coalesce(ended, ?1)), result = ?2,
                        was_waited_for = iif(?1 ISNULL, 0, was_waited_for), log_bytes = ?3, record = ?4 WHERE id = ?5";
                    let log_bytes = ended.map_or(0, |_| job.log_on_disk().0);
                    database.prepare_cached(update)?.execute(params![ended, result, log_bytes, record, job.id.0])?;
                    continue;
                };
                let insert = "INSERT INTO jobs (id, token, ended, result, context, dependencies, record, command, group_name, uid, size)
                    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
                database.prepare_cached(insert)?.execute(params![
                    job.id.0,
                    arrival.token,
                    ended,
                    result,
                    contexts.row(database, arrival.context.as_ref(), uid)?,
                    dependencies.row(database, job.dependencies.as_ref(), uid)?,
                    record,
                    json(&arrival.command)?,
                    job.options.group,
                    uid,
                    arrival.size.0
                ])?;
            }
            for ((uid, name), job) in last_to_end {
                groups::note_end(database, (uid, name), job, now)?;
            }
            for (group, job) in &books.reopened_groups {
                groups::reopen(database, group, *job)?;
            }
            runs::add(database, &books.runs)?; usage::add(database, &books.usage)?;
            audit::add(database, &books.audit)
        })
    }
}
