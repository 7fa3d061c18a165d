"""The table of jobs, and how one of an earlier format version becomes it."""

import sqlite3
from contextlib import suppress

FORMAT_VERSION = 5

_TABLE_OF_VERSION_3 = """
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    owner TEXT NOT NULL,     -- the name of the API key
    idempotency_key TEXT,
    digest TEXT NOT NULL,    -- of the request as it was sent
    format TEXT NOT NULL,
    ended_at REAL,
    bytes INTEGER NOT NULL,  -- of its record and its files
    record TEXT NOT NULL,    -- a quadtone.v1.Job, as JSON
    UNIQUE (owner, idempotency_key)
);
CREATE INDEX by_owner ON jobs (owner, number);
CREATE INDEX by_format ON jobs (owner, format, number);
CREATE INDEX by_end ON jobs (ended_at);
"""

_ADDED_IN_VERSION_4 = """
-- Both are as in the record. With no expires_at, the server's present retention applies.
ALTER TABLE jobs ADD COLUMN state TEXT;
ALTER TABLE jobs ADD COLUMN expires_at REAL;
-- The SHA-256 of request.pb. A job of an earlier version has none.
ALTER TABLE jobs ADD COLUMN request_digest TEXT;
UPDATE jobs SET state = json_extract(record, '$.state') WHERE json_valid(record);
-- An earlier version wrote the prompts into every output, so its waiting jobs still do.
UPDATE jobs SET record = json_set(record, '$.request.embed_prompt', json('true'))
    WHERE ended_at IS NULL AND json_valid(record);
CREATE INDEX by_state ON jobs (owner, state, number);
CREATE INDEX by_expiry ON jobs (expires_at, ended_at);
"""

_ADDED_IN_VERSION_5 = """
-- The scheme, host and port of its callback_url, and the next try of a callback that is pending.
ALTER TABLE jobs ADD COLUMN callback_origin TEXT;
ALTER TABLE jobs ADD COLUMN callback_due_at REAL;
UPDATE jobs SET record = json_set(record, '$.key', owner) WHERE json_valid(record);
CREATE INDEX by_callback ON jobs (owner, callback_origin, callback_due_at)
    WHERE callback_due_at IS NOT NULL;
PRAGMA user_version = 5;
"""


def create_table(database: sqlite3.Connection) -> None:
    script = _TABLE_OF_VERSION_3 + _ADDED_IN_VERSION_4 + _ADDED_IN_VERSION_5
    database.executescript(f"BEGIN; {script} COMMIT;")


def upgrade_table(database: sqlite3.Connection, version: int) -> None:
    """Upgrade a table of an earlier version. A record before version 3 only lacks some fields."""
    script = _ADDED_IN_VERSION_5
    if version < 4:
        # Free pages may hold the prompts of deleted jobs. Dropping them takes room for a copy.
        with suppress(sqlite3.OperationalError):
            database.execute("VACUUM")
        script = _ADDED_IN_VERSION_4 + script
    database.executescript(f"BEGIN; {script} COMMIT;")
