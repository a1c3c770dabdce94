"""The `dedupe` of each start, and the run that it gave. A row is pruned with its run."""

from __future__ import annotations

import sqlalchemy as sa

from orchestrator_stores.db.database import insert_unless_duplicate
from orchestrator_stores.db.schema import runs, starts
from orchestrator_stores.records import RunRow
from orchestrator_stores.runs.rows import WITH_STATE, read_run

_THIS = starts.c.dedupe == sa.bindparam("token")
_RUN = sa.select(*WITH_STATE).select_from(starts.join(runs, runs.c.id == starts.c.run_id)).where(_THIS)
_RUN_ID = sa.select(starts.c.run_id).where(_THIS)
_AS_READ = sa.and_(_THIS, starts.c.run_id == sa.bindparam("old"))
_REPOINT = starts.update().where(_AS_READ).values(run_id=sa.bindparam("new"))
_REMOVE = starts.delete().where(_AS_READ)


def run_of(connection: sa.Connection, token: str) -> RunRow | None:
    row = connection.execute(_RUN, {"token": token}).first()
    return read_run(row) if row else None


def run_id_of(connection: sa.Connection, token: str) -> str | None:
    run_id: str | None = connection.scalar(_RUN_ID, {"token": token})
    return run_id


def add(connection: sa.Connection, token: str, run_id: str) -> bool:
    """False if another start has this token. It waits for one that has not committed yet."""
    return insert_unless_duplicate(connection, starts, {"dedupe": token, "run_id": run_id}) is not None


def repoint(connection: sa.Connection, token: str, old: str, new: str) -> bool:
    """False if the token no longer gives the run `old`."""
    return bool(connection.execute(_REPOINT, {"token": token, "old": old, "new": new}).rowcount)


def remove(connection: sa.Connection, token: str, run_id: str) -> None:
    connection.execute(_REMOVE, {"token": token, "old": run_id})
