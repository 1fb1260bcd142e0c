//! Who did what.

use gpuyard_core::audit::AuditEntry;
use gpuyard_core::units::Millis;
use rusqlite::{Connection, params};

use super::{Json, Store, json};
use crate::sys::error::Result;

/// For each user, so that nobody can push out another's.
const MOST_ENTRIES: usize = 100_000;
const PAGE: usize = 1000;

pub(super) fn add(database: &Connection, entries: &[AuditEntry]) -> rusqlite::Result<()> {
    for entry in entries {
        let insert = "INSERT INTO audit (time, uid, entry) VALUES (?, ?, ?)";
        database.prepare_cached(insert)?.execute(params![entry.time_ms.0, entry.uid, json(entry)?])?;
    }
    Ok(())
}

impl Store {
    /// One page, of one user's or of all.
    pub fn audit(&self, uid: Option<u32>, since: Millis, after: u64) -> Result<Vec<AuditEntry>> {
        let query = "SELECT json_set(entry, '$.id', id) FROM audit WHERE id > ?1 AND time >= ?2 AND (?3 ISNULL OR uid = ?3) ORDER BY id LIMIT ?4";
        Ok(self
            .rows(query, params![after, since.0, uid, PAGE])?
            .into_iter()
            .map(|Json(entry)| entry)
            .collect())
    }

    pub fn prune_audit(&self, oldest: Millis) -> Result<()> {
        self.rows::<i64>("DELETE FROM audit WHERE time < ?", [oldest.0])?;
        let excess = "DELETE FROM audit WHERE uid IS ?1 AND id <= (SELECT id FROM audit WHERE uid IS ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)";
        for uid in self
            .rows::<Option<u32>>("SELECT uid FROM audit GROUP BY uid HAVING count(*) > ?", [MOST_ENTRIES])?
        {
            self.rows::<i64>(excess, params![uid, MOST_ENTRIES])?;
        }
        Ok(())
    }
}
