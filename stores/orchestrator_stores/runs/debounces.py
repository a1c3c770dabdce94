"""The latest start of each debounced run that has not begun.

A start writes this row and never the run's, so it can be made in a caller's transaction. The run begins by taking
the row's values and deleting it, after which a start finds no row and makes another run.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass
from datetime import datetime

import sqlalchemy as sa

from orchestrator_stores.db.database import Database, ensure_row
from orchestrator_stores.db.schema import debounces, runs
from orchestrator_stores.records import RunRow

_TAKEN = ("version", "step", "state", "context", "hidden")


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


def lock(connection: sa.Connection, first: LatestStart) -> LatestStart:
    """The row with this token, locked. `first` is stored if there is none."""
    query = sa.select(debounces).where(debounces.c.token == first.token).with_for_update()
    while True:
        ensure_row(connection, debounces, asdict(first))
        if row := connection.execute(query).first():
            return LatestStart(*row)


def save(connection: sa.Connection, start: LatestStart) -> None:
    connection.execute(debounces.update().where(debounces.c.token == start.token).values(asdict(start)))


def of_run(connection: sa.Connection, run_id: str) -> LatestStart | None:
    row = connection.execute(sa.select(debounces).where(debounces.c.run_id == run_id)).first()
    return LatestStart(*row) if row else None


def take(database: Database, run: RunRow, token: str, now: datetime) -> datetime | None:
    """Give the run, and this row of it, the values of its latest start. If that is not due yet, return its time."""
    mine = sa.and_(debounces.c.token == token, debounces.c.run_id == run.id)
    with database.transaction() as connection:
        row = connection.execute(sa.select(debounces).where(mine).with_for_update()).first()
        if row is None:
            return None
        start = LatestStart(*row)
        if start.due_at > now:
            return start.due_at
        values = {name: getattr(start, name) for name in _TAKEN}
        if connection.execute(
            runs.update().where(runs.c.id == run.id, runs.c.fence == run.fence).values(values)
        ).rowcount:
            connection.execute(debounces.delete().where(mine))
        start.give_to(run)  # before the commit, whose answer may be lost
    return None
