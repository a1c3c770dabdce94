"""What the sweeper asks: which runs need a message, and which have lost their worker. All indexed and bounded."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from orchestrator_stores.columns import ServerTime
from orchestrator_stores.db.database import Database
from orchestrator_stores.db.schema import events, inbox, runs, subscriptions
from orchestrator_stores.enums import Status
from orchestrator_stores.records import RunRow
from orchestrator_stores.runs import erasure
from orchestrator_stores.runs.rows import WITHOUT_STATE, read_run

log = logging.getLogger("orchestrator.store")

Where = sa.ColumnElement[bool]

# Built once, since building a statement costs more than running it.
_TIMERS = (
    sa.select(*WITHOUT_STATE)
    .where(runs.c.backlog.is_(None), runs.c.send_at <= sa.bindparam("until"))
    .order_by(runs.c.backlog, runs.c.send_at, runs.c.id)
)
_RUNNING = sa.select(*WITHOUT_STATE).where(runs.c.status == Status.RUNNING.value).order_by(runs.c.id)
# Skipping locked rows is what lets one transaction hold many runs: it never waits for one.
_LOCK_UNSENT = (
    sa.select(runs.c.id, runs.c.fence, runs.c.sends)
    .where(runs.c.id.in_(sa.bindparam("ids", expanding=True)))
    .where(sa.func.coalesce(runs.c.send_at, runs.c.resend_at).is_not(None))
    .with_for_update(skip_locked=True)
)
_MARK_SENT = runs.update().where(runs.c.id == sa.bindparam("run")).values(send_at=None, backlog=None)


@dataclass(frozen=True, slots=True)
class Survey:
    first_timer: datetime | None  # when the first run without a message is due
    overdue: bool
    running: bool
    messages: bool
    events: bool
    erasures: bool


def _earliest(column: sa.Column[Any], *where: Where) -> sa.ScalarSelect[Any]:
    # Ordering by the column holds the planner to its index, which EXISTS would not.
    return sa.select(column).where(column.is_not(None), *where).order_by(column).limit(1).scalar_subquery()


def survey(database: Database, queues: Collection[str] | None, *, now: datetime, posted: datetime) -> Survey:
    """Whether there is anything to do, in the one query that an idle worker makes each second."""
    sent = [_earliest(runs.c.resend_at)] if queues is None else []
    sent += [_earliest(runs.c.resend_at, runs.c.queue == queue) for queue in queues or ()]
    query = sa.select(
        sa.null() if database.clock else ServerTime(),
        _earliest(runs.c.send_at),
        _earliest(runs.c.status, runs.c.status == Status.RUNNING.value),
        _earliest(inbox.c.pending_since),
        _earliest(events.c.created_at, events.c.state == "new"),
        _earliest(inbox.c.state, inbox.c.run_id == erasure.LIST),
        *sent,
    )
    with database.connect() as connection:
        asked = time.monotonic()
        reading, timer, running, message, event, erasing, *resends = connection.execute(query).one()
    if reading:
        database.set_time(reading, asked)
    return Survey(
        first_timer=timer,
        overdue=any(at and at <= now for at in resends),
        running=bool(running),
        messages=bool(message and message <= posted),
        events=bool(event and event <= posted),
        erasures=bool(erasing),
    )


def _select(connection: sa.Connection, order: sa.Column[Any], limit: int | None, *where: Where) -> list[RunRow]:
    return _readable(connection.execute(sa.select(*WITHOUT_STATE).where(*where).order_by(order).limit(limit)))


def _readable(rows: Iterable[sa.Row[Any]]) -> list[RunRow]:
    found = []
    for row in rows:
        try:
            found.append(read_run(row))
        except (ValueError, AttributeError) as error:  # the rest must still be swept
            log.error("Run %s cannot be read (%r). Correct or delete its row in %s.", row.id, error, runs.name)
    return found


def _pages(database: Database, size: int, *where: Where) -> Iterator[list[RunRow]]:
    """Oldest first. No connection is held between two pages."""
    page = query = sa.select(*WITHOUT_STATE).where(*where).order_by(runs.c.id).limit(size)
    while True:
        with database.connect() as connection:
            rows = connection.execute(page).all()
        yield _readable(rows)
        if len(rows) < size:
            return
        page = query.where(runs.c.id > rows[-1].id)


def timers(connection: sa.Connection, until: datetime, limit: int) -> list[RunRow]:
    """Runs due by `until` that have neither a message nor a place in the backlog, soonest first."""
    return _readable(connection.execute(_timers(limit), {"until": until}))


@functools.lru_cache(maxsize=8)
def _timers(limit: int) -> sa.Executable:
    return _TIMERS.limit(limit)


def overdue(connection: sa.Connection, queue: str, before: datetime, limit: int, priority: Any = ...) -> list[RunRow]:
    """Runs whose message should have arrived well before `before`."""
    where = [runs.c.queue == queue, runs.c.resend_at <= before]
    if priority is not ...:
        where.append(runs.c.priority == priority)
    return _select(connection, runs.c.resend_at, limit, *where)


def overdue_among(connection: sa.Connection, run_ids: Collection[str], before: datetime) -> list[RunRow]:
    ids, found = sorted(run_ids), []
    for start in range(0, len(ids), 500):
        found += _select(
            connection, runs.c.id, None, runs.c.id.in_(ids[start : start + 500]), runs.c.resend_at <= before
        )
    return sorted(found, key=lambda run: run.resend_at or before)


def overdue_queues(connection: sa.Connection, before: datetime) -> list[str]:
    # In this form MySQL, whose index also holds the ended runs, skips from queue to queue.
    query = sa.select(runs.c.queue, sa.func.min(runs.c.resend_at)).where(runs.c.resend_at <= before)
    return list(connection.scalars(query.group_by(runs.c.queue)))


def overdue_priorities(connection: sa.Connection, queue: str, before: datetime) -> list[int | None]:
    query = sa.select(runs.c.priority).where(runs.c.queue == queue, runs.c.resend_at <= before).distinct()
    return list(connection.scalars(query))


def within(database: Database, until: datetime, size: int) -> Iterator[list[RunRow]]:
    """Pages of the runs that count on a message in the broker, or will by `until`."""
    resting = runs.c.status.in_([Status.READY.value, Status.WAITING.value])
    return _pages(database, size, resting, sa.or_(runs.c.resend_at.is_not(None), runs.c.send_at <= until))


def paused(database: Database, size: int, error_type: str | None = None) -> Iterator[RunRow]:
    where = [runs.c.status == Status.PAUSED.value, *([runs.c.error_type == error_type] if error_type else [])]
    return (run for page in _pages(database, size, *where) for run in page)


def running(connection: sa.Connection) -> list[RunRow]:
    """As many as the workers have slots."""
    return _readable(connection.execute(_RUNNING))


def subscribers_of_new_events(connection: sa.Connection) -> Sequence[str]:
    """A run's id for each event that has not been routed to it yet."""
    query = sa.select(subscriptions.c.run_id).join(events, events.c.topic == subscriptions.c.topic)
    return connection.scalars(query.where(events.c.state == "new")).all()


def mark_sent(database: Database, found: Sequence[RunRow], again_at: Callable[[RunRow], datetime]) -> list[RunRow]:
    """Note that these runs get a message now, and return those that no other sweeper has just taken."""
    if not found:
        return []
    seen = {run.id: run for run in found}
    with database.transaction() as connection:
        rows = connection.execute(_LOCK_UNSENT, {"ids": list(seen)})
        same = {row.id for row in rows if (row.fence, row.sends) == (seen[row.id].fence, seen[row.id].sends)}
        won = [run for run in found if run.id in same]
        if won:
            connection.execute(_MARK_SENT, [{"run": r.id, "sends": r.sends + 1, "resend_at": again_at(r)} for r in won])
    return won


def _explain(database: Database, values: dict[str, Any], *where: Where) -> None:
    """Set the `reason` of runs that cannot say it themselves. It moves nothing, so it needs no fence."""
    with database.connect() as connection:
        ids = connection.execute(sa.select(runs.c.id).where(*where).limit(1000)).scalars().all()
    if ids:
        with database.transaction() as connection:
            free = sa.select(runs.c.id).where(runs.c.id.in_(ids), *where).with_for_update(skip_locked=True)
            locked = connection.execute(free).scalars().all()
            connection.execute(runs.update().where(runs.c.id.in_(locked)).values(values))


def explain_queue(database: Database, queue: str, before: datetime, reason: str | None, known: Sequence[str]) -> None:
    """Give a queue's overdue runs this reason or, if there is none, take back any of the `known` ones."""
    # A cast makes Oracle's CLOB comparable.
    says = sa.func.coalesce(sa.cast(runs.c.reason, sa.String(1000)), "-")
    wrong = says != reason if reason else says.in_(known)
    _explain(database, {"reason": reason}, runs.c.queue == queue, runs.c.resend_at <= before, wrong)


def explain_attempt(database: Database, run: RunRow, reason: str) -> None:
    """A checkpoint writes only what it sees changed, so the new revision makes it read this reason and clear it."""
    values = {"reason": reason, "revision": runs.c.revision + 1}
    _explain(database, values, runs.c.id == run.id, runs.c.fence == run.fence, runs.c.reason.is_(None))


def next_time(connection: sa.Connection, after: datetime) -> datetime | None:
    """When a timer or an overdue message next needs the sweeper."""
    times = [_earliest(column, column > after) for column in (runs.c.send_at, runs.c.resend_at)]
    return min(filter(None, connection.execute(sa.select(*times)).one()), default=None)
