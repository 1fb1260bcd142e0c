//! Notifications that wait their turn, so that a daemon's death doesn't lose them.

use rusqlite::params;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Json, Store, json};
use crate::sys::error::Result;

impl Store {
    pub fn notices<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        self.query("SELECT notice FROM notices ORDER BY id", [], |row| Ok(row.get::<_, Json<T>>(0)?.0))
    }

    pub fn update_notices<'a, T: Serialize + 'a>(
        &self,
        added: impl Iterator<Item = (&'a u64, &'a T)>,
        removed: &[u64],
    ) -> Result<()> {
        self.transact(false, |database| {
            for (id, notice) in added {
                database
                    .prepare_cached("INSERT INTO notices VALUES (?, ?)")?
                    .execute(params![id, json(notice)?])?;
            }
            for id in removed {
                database.prepare_cached("DELETE FROM notices WHERE id = ?")?.execute([id])?;
            }
            Ok(())
        })
    }
}
