//! The database's tables, as the steps that have made them.

/// Step N takes the schema from version N to N + 1. Released steps never change.
pub const MIGRATIONS: [&str; 6] = [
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
    // `contexts` now holds lists of dependencies too, and `ended` is a reading of the store's own clock.
    "
    ALTER TABLE contexts ADD COLUMN digest INTEGER;
    ALTER TABLE contexts ADD COLUMN uid INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE contexts ADD COLUMN size INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX digested_contexts ON contexts (uid, digest, size);
    ALTER TABLE jobs ADD COLUMN dependencies INTEGER;
    ALTER TABLE jobs ADD COLUMN result TEXT;
    ALTER TABLE jobs ADD COLUMN was_waited_for INTEGER NOT NULL DEFAULT 0;
    UPDATE jobs SET record = json_set(record, '$.blocked_by', CAST(substr(record ->> 'reason', 25) AS INTEGER))
        WHERE ended NOTNULL AND record ->> 'reason' LIKE 'it was to run after job %';
    UPDATE jobs SET was_waited_for = 1, result = CASE
        WHEN record ->> 'blocked_by' NOTNULL THEN 'blocked'
        WHEN record ->> 'state' = 'lost' THEN 'failed'
        ELSE record ->> 'state' END WHERE ended NOTNULL;
    CREATE INDEX ended_jobs ON jobs (ended) WHERE ended NOTNULL;
    CREATE INDEX blocked_jobs ON jobs (id) WHERE result = 'blocked';
    CREATE TABLE groups (
        uid INTEGER NOT NULL,
        name TEXT NOT NULL,
        first_job INTEGER NOT NULL,
        last_end INTEGER NOT NULL,
        last_end_date INTEGER NOT NULL,
        was_waited_for INTEGER NOT NULL DEFAULT 0,
        forgotten_successes INTEGER NOT NULL DEFAULT 0,
        forgotten_others INTEGER NOT NULL DEFAULT 0,
        PRIMARY KEY (uid, name)
    ) WITHOUT ROWID;
    INSERT INTO groups (uid, name, first_job, last_end, last_end_date)
        SELECT uid, group_name, min(id), coalesce(max(ended), 0), coalesce(max(ended), 0)
        FROM jobs WHERE group_name NOTNULL GROUP BY uid, group_name;
    CREATE TABLE notices (id INTEGER PRIMARY KEY, notice TEXT NOT NULL);
    CREATE TABLE clock (id INTEGER PRIMARY KEY, boot TEXT NOT NULL, uptime INTEGER NOT NULL, time INTEGER NOT NULL);
",
    "
    CREATE TABLE runs (
        id INTEGER PRIMARY KEY,
        uid INTEGER NOT NULL,
        command INTEGER NOT NULL,
        job INTEGER NOT NULL,
        peak INTEGER NOT NULL,
        busy INTEGER NOT NULL,
        is_complete INTEGER NOT NULL
    );
    CREATE INDEX commands_runs ON runs (uid, command);
",
    // A key can have no NULL, so -1 and empty text stand for none.
    "
    ALTER TABLE usage RENAME TO usage_by_user;
    CREATE TABLE usage (
        hour INTEGER NOT NULL,
        user TEXT NOT NULL,
        booked REAL NOT NULL,
        outside REAL NOT NULL,
        idle REAL,
        joules REAL,
        gid INTEGER NOT NULL DEFAULT -1,
        project TEXT NOT NULL DEFAULT '',
        model TEXT NOT NULL DEFAULT '',
        starts INTEGER NOT NULL DEFAULT 0,
        waited REAL NOT NULL DEFAULT 0,
        longest_wait REAL NOT NULL DEFAULT 0,
        PRIMARY KEY (hour, user, gid, project, model)
    ) WITHOUT ROWID;
    INSERT INTO usage (hour, user, booked, outside, idle, joules) SELECT * FROM usage_by_user;
    DROP TABLE usage_by_user;
",
];
