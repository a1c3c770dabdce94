"""Each schedule's row says how far it has been handled. Its lock lets one worker fire each due time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import datetime

import sqlalchemy as sa

from orchestrator_stores.db.database import Database, ensure_row
from orchestrator_stores.db.schema import runs, schedules
from orchestrator_stores.enums import Status
from orchestrator_stores.runs.rows import WITHOUT_STATE, read_run


@dataclass(slots=True)
class ScheduleRow:
    name: str
    spec: str
    handled_until: datetime
    last_run_id: str | None = None
    skips: int = 0
    last_skipped_at: datetime | None = None
    error: str | None = None
    description: str | None = None


@contextmanager
def locked(database: Database, first: ScheduleRow) -> Iterator[tuple[sa.Connection, ScheduleRow]]:
    """A transaction that holds the schedule's row. `first` is stored if there is none."""
    query = sa.select(schedules).where(schedules.c.name == first.name).with_for_update()
    with database.transaction() as connection:
        ensure_row(connection, schedules, asdict(first))
        yield connection, ScheduleRow(*connection.execute(query).one())


def count_from(connection: sa.Connection, start: ScheduleRow) -> None:
    """Give a schedule this timetable, with no time due before `start.handled_until`."""
    ensure_row(connection, schedules, asdict(start))
    this = schedules.update().where(schedules.c.name == start.name)
    connection.execute(this.values(spec=start.spec))
    behind = this.where(schedules.c.handled_until < start.handled_until)
    connection.execute(behind.values(handled_until=start.handled_until))


def save(connection: sa.Connection, row: ScheduleRow) -> None:
    connection.execute(schedules.update().where(schedules.c.name == row.name).values(asdict(row)))


def describe(connection: sa.Connection, name: str, description: str) -> None:
    connection.execute(schedules.update().where(schedules.c.name == name).values(description=description))


def read_all(connection: sa.Connection) -> dict[str, ScheduleRow]:
    return {row.name: ScheduleRow(*row) for row in connection.execute(sa.select(schedules))}


def forget(connection: sa.Connection, name: str) -> None:
    connection.execute(schedules.delete().where(schedules.c.name == name))


def busy_run(connection: sa.Connection, name: str) -> str | None:
    """A run of this schedule that is live, and neither paused nor waiting only for paused children."""
    return _going(connection, runs.c.schedule == name)


def _going(connection: sa.Connection, among: sa.ColumnElement[bool]) -> str | None:
    busy = [Status.READY.value, Status.RUNNING.value, Status.WAITING.value]
    for row in connection.execute(sa.select(*WITHOUT_STATE).where(among, runs.c.status.in_(busy))).all():
        run = read_run(row)
        group = run.related.child_group
        blocked = run.status is Status.WAITING and group is not None and group.stuck > 0
        if not run.control.held and (not blocked or _going(connection, runs.c.parent_id == run.id)):
            return run.id
    return None
