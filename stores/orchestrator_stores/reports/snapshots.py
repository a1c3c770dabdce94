"""Finds what keeps PostgreSQL from clearing away dead rows, which makes every scan of a busy index slower."""

from __future__ import annotations

import sqlalchemy as sa

# Every snapshot is as old as the oldest transaction that has written, so among equals that one comes first.
_OLDEST = sa.text("""
    SELECT holder, behind FROM (
        SELECT format('the session with pid %s (user %s, application %L)', pid, usename, application_name) AS holder,
               greatest(age(backend_xmin), age(backend_xid)) AS behind, age(backend_xid) AS wrote
        FROM pg_stat_activity
        WHERE pid <> pg_backend_pid() AND (datname = current_database() OR datname IS NULL OR backend_xid IS NOT NULL)
        UNION ALL SELECT format('the replication slot %L', slot_name), age(xmin), NULL FROM pg_replication_slots
        UNION ALL SELECT format('the prepared transaction %L', gid), age(transaction), age(transaction)
        FROM pg_prepared_xacts
    ) AS holders WHERE behind >= :least ORDER BY behind DESC, wrote DESC NULLS LAST LIMIT 1
""")


def oldest(connection: sa.Connection, least: int) -> tuple[str, int] | None:
    """What holds the oldest snapshot, and how many transactions old that is, if at least `least`."""
    if connection.dialect.name != "postgresql":
        return None
    row = connection.execute(_OLDEST, {"least": least}).first()
    return (row.holder, row.behind) if row else None
