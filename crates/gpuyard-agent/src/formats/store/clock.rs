//! The clock by which what is stored grows old. It counts the time that the machine has been up, so no wrong date
//! can make anything look old. It starts at the time of day, and falls behind that while the machine is off.

use gpuyard_core::units::Millis;
use gpuyard_probe::host;
use rusqlite::{Connection, OptionalExtension, params};

use super::Store;
use crate::sys::error::Result;

pub struct Clock {
    boot: String,
    /// Its reading less the machine's uptime.
    offset: i64,
}

impl Clock {
    pub fn load(database: &Connection) -> rusqlite::Result<Self> {
        let (boot, uptime) = (host::boot_id().unwrap_or_default(), host::uptime().0 as i64);
        let stored: Option<(String, i64, i64)> = database
            .query_row("SELECT boot, uptime, time FROM clock", [], |row| row.try_into())
            .optional()?;
        let last_end: Option<i64> =
            database.query_row("SELECT max(ended) FROM jobs WHERE ended NOTNULL", [], |row| row.get(0))?;
        let time = match stored {
            Some((stored_boot, then, time)) if stored_boot == boot => time + (uptime - then).max(0),
            Some((_, _, time)) => time + uptime,
            None => last_end.unwrap_or(crate::now().0 as i64),
        };
        Ok(Self { boot, offset: time.max(last_end.unwrap_or(0)) - uptime })
    }
}

impl Store {
    pub fn now(&self) -> Millis {
        gpuyard_core::time::shifted(host::uptime(), self.clock.offset)
    }

    /// What is older than `age` by this clock and by the date.
    pub fn date_before(&self, age: Millis) -> Millis {
        self.now().min(crate::now()) - age
    }

    /// The time after the last call is lost at a reboot.
    pub fn save_clock(&self) -> Result<()> {
        let values = params![self.clock.boot, host::uptime().0, self.now().0];
        self.rows::<i64>("INSERT OR REPLACE INTO clock VALUES (1, ?, ?, ?)", values).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use gpuyard_core::job::JobId;

    use super::*;

    #[test]
    fn a_failure_counts_for_every_wait_that_began_before_its_owner_was_told() {
        let folder = tempfile::tempdir().unwrap();
        let mut store = Store::open(&folder.path().join("jobs")).unwrap();
        let insert = "INSERT INTO jobs (id, token, record, command, uid, result, ended) VALUES (1, 0, '', '', 0, 'failed', ?)";
        store.connection.execute(insert, [store.now().0]).unwrap();
        store.clock.offset += 3_600_000;
        store.note_waited_for(&[JobId(1)], &[]).unwrap();
        store.clock.offset += 600_000;
        let after_waiting =
            |minutes: u64| store.unreported_failures(0, Millis::seconds(minutes * 60)).unwrap();
        assert_eq!((after_waiting(5), after_waiting(20)), (vec![], vec![JobId(1)]));
    }
}
