"""The backlog: runs that are due, and wait in SQL because the broker already holds enough of their messages.

A run's `backlog` column is its window, which stands for its queue and priority, followed by its `turn_key`. Within a
window the keys take turns, and the runs of one key go in the order in which they fell due.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from orchestrator_stores.columns import Instant, digest
from orchestrator_stores.db.database import Database
from orchestrator_stores.db.direct import first_row
from orchestrator_stores.db.schema import runs
from orchestrator_stores.records import RunRow
from orchestrator_stores.runs.rows import WITHOUT_STATE, read_run

KEY_LENGTH = 16
BATCH = 500  # the most runs that are taken at once, since a statement can name only so many
END = "g"  # sorts after every digest
_ORDER = (runs.c.backlog, runs.c.send_at, runs.c.id)
_ONE = sa.literal_column("1", sa.Integer)


@functools.lru_cache(maxsize=1024)
def window_of(queue: str, priority: int | None) -> str:
    return digest(queue, str(priority))[:KEY_LENGTH]


def place_of(run: RunRow) -> str:
    return window_of(run.queue, run.priority) + (run.turn_key or "0")


def add(run: RunRow) -> None:
    """Make a due run that is about to be written wait in the backlog, in place of getting a message."""
    # A limit's slot is idle while its run waits, so that run does not go behind younger ones again.
    since = run.created_at if run.ticket else run.due_at
    run.backlog, run.send_at, run.resend_at, run.sends = place_of(run), since, None, 0


def add_stored(database: Database, timers: Sequence[RunRow]) -> None:
    """Move timers that have fallen due to the backlog, unless they have changed since they were read."""
    seen = {run.id: run for run in timers}
    with database.transaction() as connection:
        query = sa.select(runs.c.id, runs.c.fence).where(runs.c.id.in_(seen), runs.c.send_at.is_not(None))
        places = defaultdict(list)
        for run_id, fence in connection.execute(query.with_for_update(skip_locked=True)):
            if fence == seen[run_id].fence:
                places[place_of(seen[run_id])].append(run_id)
        for place, run_ids in places.items():
            connection.execute(runs.update().where(runs.c.id.in_(run_ids)).values(backlog=place))


def first_after(after: str, now: Any, *columns: Any) -> sa.Select[Any]:
    """The first run whose place is after the bound parameter of this name, and before the parameter `end`."""
    within = (runs.c.backlog > sa.bindparam(after), runs.c.backlog < sa.bindparam("end"), runs.c.send_at <= now)
    return sa.select(*columns).where(*within).order_by(*_ORDER).limit(_ONE)


ANY = (
    sa.select(runs.c.backlog)
    .where(runs.c.backlog > sa.literal_column("'0'"), runs.c.send_at.is_not(None))
    .order_by(runs.c.backlog)
    .limit(_ONE)
    .correlate(None)
    .scalar_subquery()
)
_NOW = sa.bindparam("now", type_=Instant)
_FIRST = first_after("after", _NOW, *WITHOUT_STATE)
_OF_KEY = sa.select(*WITHOUT_STATE).where(runs.c.backlog == sa.bindparam("place"), runs.c.send_at <= _NOW)


def _read(connection: sa.Connection, row: Any) -> RunRow | None:
    """A row that cannot be read leaves the backlog, or it would hold up the rest. The sweep of timers reports it."""
    try:
        return read_run(row)
    except (ValueError, AttributeError):
        run_id = row[WITHOUT_STATE.index(runs.c.id)]
        connection.execute(runs.update().where(runs.c.id == run_id).values(backlog=None))
        return None


def _first(connection: sa.Connection, after: str, end: str, now: datetime) -> RunRow | None:
    while row := first_row(connection, _FIRST, {"after": after, "end": end, "now": now}):
        if run := _read(connection, row):
            return run
    return None


def windows(database: Database, now: datetime) -> Iterator[RunRow]:
    """One run of each window that has a backlog."""
    after = "0"
    while True:
        with database.connect() as connection:
            run = _first(connection, after, END, now)
        if run is None or run.backlog is None:
            return
        window = run.backlog[:KEY_LENGTH]
        if _is_misplaced(run):
            with database.connect() as connection:
                first_runs = next_runs(connection, window, window, now, BATCH)
            add_stored(database, list(filter(_is_misplaced, first_runs)))
        yield run
        after = window + END


def _is_misplaced(run: RunRow) -> bool:
    """A process on 0.1.0 leaves a run's place as it was when it moves the run to another queue."""
    return run.backlog != place_of(run)


def next_runs(connection: sa.Connection, window: str, after: str, now: datetime, count: int) -> list[RunRow]:
    """Up to `count` runs, in turns, beginning with the key that follows the place `after`."""
    heads: list[RunRow] = []
    for begin, end in ((after, window + END), (window, after + "0")):
        while len(heads) < count and (head := _first(connection, begin, end, now)):
            heads.append(head)
            begin = head.backlog or end
    if len(heads) in (0, count):
        return heads
    found: list[tuple[int, int, RunRow]] = []
    for number, head in enumerate(heads):
        share = (count - len(found)) // (len(heads) - number)
        rows = connection.execute(_OF_KEY.order_by(*_ORDER).limit(share), {"place": head.backlog, "now": now})
        readable = filter(None, [_read(connection, row) for row in rows.all()])
        found += [(turn, number, run) for turn, run in enumerate(readable)]
    return [run for _, _, run in sorted(found, key=lambda each: each[:2])]


@functools.cache
def _counting(has_priority: bool) -> sa.Executable:
    priority = runs.c.priority == sa.bindparam("priority") if has_priority else runs.c.priority.is_(None)
    sent = (
        sa.select(runs.c.due_at)
        .where(runs.c.queue == sa.bindparam("queue"), runs.c.resend_at.is_not(None), priority)
        .order_by(runs.c.resend_at)
        .limit(sa.bindparam("most", type_=sa.Integer))
        .subquery()
    )
    return sa.select(sa.func.count(sa.case((sent.c.due_at <= _NOW, _ONE))), sa.func.count()).select_from(sent)


def count_messages(connection: sa.Connection, run: RunRow, now: datetime, most: int) -> tuple[int, int]:
    """How many runs of this one's window have a message and are due, and how many have a countdown. `most` in all."""
    values = {"queue": run.queue, "priority": run.priority, "now": now, "most": most}
    due, total = first_row(connection, _counting(run.priority is not None), values)
    return due, total - due
