//! What each user has had of the GPUs, by the hour.

use std::collections::BTreeMap;

use gpuyard_core::policy::fair_share::horizon;
use gpuyard_core::units::Millis;
use gpuyard_core::usage::{HOUR, Hour, Payer, Use};
use rusqlite::{Connection, params};

use super::{Store, describe};
use crate::sys::error::Result;

pub(super) fn add(database: &Connection, usage: &BTreeMap<(Hour, Payer), Use>) -> rusqlite::Result<()> {
    let upsert = "INSERT INTO usage VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12)
        ON CONFLICT DO UPDATE SET booked = booked + ?3,
        outside = outside + ?4, idle = coalesce(idle + ?5, idle, ?5), joules = coalesce(joules + ?6, joules, ?6),
        starts = starts + ?10, waited = waited + ?11, longest_wait = max(longest_wait, ?12)";
    for ((hour, payer), used) in usage {
        database.prepare_cached(upsert)?.execute(params![
            hour.0,
            payer.user,
            used.booked,
            used.outside,
            used.idle,
            used.joules,
            payer.gid.map_or(-1, i64::from),
            payer.project.as_deref().unwrap_or_default(),
            payer.model.as_deref().unwrap_or_default(),
            used.starts,
            used.waited,
            used.longest_wait
        ])?;
    }
    Ok(())
}

impl Store {
    /// Visits each user's use in each hour that is at least partly from `since` and before `until`.
    pub fn usage(
        &self,
        since: Millis,
        until: Millis,
        mut visit: impl FnMut(Hour, &Payer, Use),
    ) -> Result<()> {
        let mut run = || {
            let mut query =
                self.connection.prepare_cached("SELECT * FROM usage WHERE hour >= ? AND hour < ?")?;
            let mut rows = query.query([Hour::of(since).0, until.0.div_ceil(HOUR)])?;
            while let Some(row) = rows.next()? {
                let used = Use {
                    booked: row.get(2)?,
                    outside: row.get(3)?,
                    idle: row.get(4)?,
                    joules: row.get(5)?,
                    starts: row.get(9)?,
                    waited: row.get(10)?,
                    longest_wait: row.get(11)?,
                };
                let text = |column| {
                    row.get::<_, String>(column).map(|text| Some(text).filter(|text| !text.is_empty()))
                };
                let payer = Payer {
                    user: row.get(1)?,
                    gid: row.get::<_, i64>(6)?.try_into().ok(),
                    project: text(7)?,
                    model: text(8)?,
                };
                visit(Hour(row.get(0)?), &payer, used);
            }
            Ok(())
        };
        run().map_err(|error| describe(&self.path, &error))
    }

    /// All that still counts towards fair share.
    pub fn recent_usage(&self, half_life: Millis) -> Result<Vec<(Hour, String, Use)>> {
        let now = crate::now();
        let mut history = Vec::new();
        self.usage(now - horizon(half_life), now + Millis(1), |hour, payer, used| {
            history.push((hour, payer.user.clone(), used))
        })?;
        Ok(history)
    }

    pub fn prune_usage(&self, oldest: Millis) -> Result<()> {
        self.rows::<i64>("DELETE FROM usage WHERE hour < ?", [Hour::of(oldest).0]).map(drop)
    }
}
