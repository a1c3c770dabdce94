"""Asks a server about a backend: its own end of one of the library's connections.

These run on a driver's connection, since the first is needed before SQLAlchemy has been given it.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

from orchestrator_stores.db.drivers import LIBPQ

_POSTGRES_STARTED = "CAST(extract(epoch FROM pg_postmaster_start_time()) AS text)"
_POSTGRES_SELF = f"SELECT pg_backend_pid(), {_POSTGRES_STARTED}, current_setting('transaction_read_only') = 'on'"
_POSTGRES_OTHERS = f"""
    SELECT pid, {_POSTGRES_STARTED}, application_name,
        coalesce(state, '') NOT LIKE 'idle%' AND coalesce(wait_event, '') NOT IN ('ClientRead', 'ClientWrite'),
        coalesce(extract(epoch FROM clock_timestamp() - state_change), 0)
    FROM pg_stat_activity
    WHERE usename = session_user AND datname = current_database() AND pid <> pg_backend_pid()
"""
_MYSQL_SELF = """
    SELECT CONNECTION_ID(), (SELECT host FROM information_schema.processlist WHERE id = CONNECTION_ID()), @@read_only
"""
# `time` counts the seconds that have begun, so it may be nearly one too many.
_MYSQL_OTHERS = """
    SELECT id, host, NULL, command <> 'Sleep', time - 1 FROM information_schema.processlist
    WHERE id <> CONNECTION_ID() AND user = SUBSTRING_INDEX(USER(), '@', 1)
"""


@dataclass(frozen=True, slots=True)
class Identity:
    """Which backend a connection has. `origin` tells it from one with the same id on a server that took over.

    Behind a pooler such as PgBouncer (`pooled`), each transaction may have another backend.
    """

    id: int
    origin: str
    read_only: bool
    pooled: bool


@dataclass(frozen=True, slots=True)
class Backend:
    """What a backend is doing. It began or ended a statement at least `seconds` ago."""

    id: int
    origin: str
    name: str | None
    working: bool
    seconds: float


def identify(raw: Any, driver: str) -> Identity:
    """Ask a new connection which backend it has."""
    if driver in LIBPQ:
        query, announced = _POSTGRES_SELF, raw.info.backend_pid
    else:
        query, announced = _MYSQL_SELF, raw.thread_id()
    [(backend_id, origin, read_only)] = _fetch(raw, query)
    raw.rollback()
    # A pooler announces an id of its own.
    return Identity(backend_id, origin, bool(read_only), pooled=backend_id != announced)


def others(raw: Any, driver: str) -> list[Backend]:
    """The other backends of this user. On PostgreSQL this begins a transaction."""
    if driver in LIBPQ:
        # A role that the connection has assumed may not see or end the backends of the user who logged in.
        raw.rollback()
        raw.autocommit = False
        _fetch(raw, "SELECT set_config('role', 'none', true)")
    rows = _fetch(raw, _POSTGRES_OTHERS if driver in LIBPQ else _MYSQL_OTHERS)
    return [Backend(pid, origin, name, bool(working), float(seconds)) for pid, origin, name, working, seconds in rows]


def end(raw: Any, driver: str, backend: Backend) -> None:
    """End a backend, which rolls back its transaction and frees its locks."""
    if driver in LIBPQ:
        _fetch(raw, f"SELECT pg_terminate_backend({backend.id:d})")
    else:
        _fetch(raw, f"KILL {backend.id:d}")


def _fetch(raw: Any, query: str) -> list[Any]:
    with contextlib.closing(raw.cursor()) as cursor:
        cursor.execute(query)
        return list(cursor.fetchall())
