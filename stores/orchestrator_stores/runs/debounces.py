"""The latest start of each debounced run that has not begun.

A start writes this row and never the run's, so it can be made in a caller's transaction. The run begins by taking
the row's values and emptying it, after which a start makes another run.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from orchestrator_stores.db.database import Database, ensure_row, insert_unless_duplicate
from orchestrator_stores.db.schema import debounces, runs
from orchestrator_stores.records import RunRow

_TAKEN = ("version", "step", "state", "context", "hidden")
_EMPTY: dict[str, Any] = {"run_id": "-", "version": 0, "step": "-", "state": "{}", "context": None, "hidden": None}


@dataclass(slots=True)
class LatestStart:
    token: str
    run_id: str
    version: int
    step: str  # the first of that version
    state: str
    context: str | None
    hidden: str | None
    due_at: datetime
    latest_at: datetime | None

    def give_to(self, run: RunRow) -> None:
        for name in _TAKEN:
            setattr(run, name, getattr(self, name))


def provide(connection: sa.Connection, token: str, now: datetime) -> None:
    """Commit an empty row unless there is one. On MySQL, a rolled-back insert deadlocks those who waited for it."""
    if connection.scalar(sa.select(debounces.c.token).where(debounces.c.token == token)) is None:
        insert_unless_duplicate(connection, debounces, {**_EMPTY, "token": token, "due_at": now})


def forget_empty(connection: sa.Connection, before: datetime) -> None:
    old = sa.and_(debounces.c.run_id == _EMPTY["run_id"], debounces.c.due_at < before)
    # The tokens first, or MySQL would wait for the rows that callers hold.
    while tokens := connection.scalars(sa.select(debounces.c.token).where(old).limit(500)).all():
        connection.execute(debounces.delete().where(debounces.c.token.in_(tokens), old))


def lock(connection: sa.Connection, first: LatestStart) -> LatestStart:
    """The row with this token, locked. `first` is stored if there is none."""
    query = sa.select(debounces).where(debounces.c.token == first.token).with_for_update()
    while True:
        ensure_row(connection, debounces, asdict(first))
        if row := connection.execute(query).first():
            return LatestStart(*row)


def save(connection: sa.Connection, start: LatestStart) -> None:
    connection.execute(debounces.update().where(debounces.c.token == start.token).values(asdict(start)))


def replace(connection: sa.Connection, old: LatestStart, new: LatestStart) -> None:
    """Give the token to another run. One that never began keeps its row, under its own id, for a restart."""
    if old.run_id == _EMPTY["run_id"]:
        save(connection, new)
        return
    connection.execute(debounces.update().where(debounces.c.token == old.token).values(token=old.run_id))
    connection.execute(debounces.insert().values(asdict(new)))


def of_run(connection: sa.Connection, run_id: str) -> LatestStart | None:
    row = connection.execute(sa.select(debounces).where(debounces.c.run_id == run_id)).first()
    return LatestStart(*row) if row else None


def delete_orphans(database: Database, run_ids: Collection[str] | None = None) -> None:
    """Delete the rows whose runs have been deleted: of these runs, or of all.

    A caller's transaction may hold such rows in any order, so each is waited for with no other lock held.
    """
    has_run = sa.exists().where(runs.c.id == debounces.c.run_id)
    query = sa.select(debounces.c.token, debounces.c.run_id).where(debounces.c.run_id != _EMPTY["run_id"], ~has_run)
    if run_ids is not None:
        query = query.where(debounces.c.run_id.in_(run_ids))
    while True:
        with database.connect() as connection:
            found = connection.execute(query.limit(500)).all()  # again, since `replace` may have renamed a row
        if not found:
            return
        for token, run_id in found:
            # By its token alone, as a start does. Through the index of runs, MySQL would deadlock with `replace`.
            this = debounces.c.token == token
            with database.transaction() as connection:
                if connection.scalar(sa.select(debounces.c.run_id).where(this).with_for_update()) == run_id:
                    connection.execute(debounces.delete().where(this))


def take(database: Database, run: RunRow, token: str, now: datetime) -> datetime | None:
    """Give the run, and this row of it, the values of its latest start. If it cannot, return when to look again."""
    mine = sa.and_(debounces.c.token == token, debounces.c.run_id == run.id)
    with database.transaction() as connection:
        row = connection.execute(sa.select(debounces).where(mine).with_for_update()).first()
        if row is None:  # the run is being cancelled, and a later start has given the token to the next one
            return now
        start = LatestStart(*row)
        if start.due_at > now:
            return start.due_at
        values = {name: getattr(start, name) for name in _TAKEN}
        not_taken_over = sa.and_(runs.c.id == run.id, runs.c.fence == run.fence)
        if connection.execute(runs.update().where(not_taken_over).values(values)).rowcount:
            connection.execute(debounces.update().where(mine).values(_EMPTY))
        start.give_to(run)  # before the commit, whose answer may be lost
    return None
