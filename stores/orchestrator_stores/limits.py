"""Shared limits: a line of tickets per bucket, served in order under the bucket's row lock.

A ticket is `waiting`, then `granted`, `started` and `left`. It holds a concurrency slot while granted or started.
A rate of N per period is N tokens: a ticket holds one from its grant until a period after its real start, so no
backlog can bunch starts together. `free_at` is when a granted ticket may start, and afterwards when its token
comes free. A waiter is granted such a token ahead of time, so nothing has to poll for it.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from orchestrator_stores.db.database import Database, ensure_row
from orchestrator_stores.db.schema import limits, runs, tickets
from orchestrator_stores.enums import InboxKind
from orchestrator_stores.messages import inbox
from orchestrator_stores.records import InboxMessage, RunRow

_SPENT = tickets.c.state.in_(["started", "left"])
_BATCH = 500
_BATCHES_AT_ONCE = 40


@dataclass(frozen=True, slots=True)
class Bucket:
    bucket: str
    concurrency: int | None
    starts: int | None
    period: float | None


@dataclass(frozen=True, slots=True)
class Admission:
    ticket: int
    started: bool
    not_before: datetime | None
    woken: list[str]


def admit(database: Database, run: RunRow, bucket: Bucket) -> Admission | None:
    """Join the line, or start if it is this run's turn. None when the attempt has been taken over."""
    values = {**asdict(bucket), "used_at": database.now()}
    with database.transaction() as connection:
        held = connection.execute(sa.select(runs.c.ticket).where(_fenced(run)).with_for_update()).first()
        if held is None:
            return None
        # A deploy may give the step another limit. The run keeps its place in the line that it is in, whose
        # numbers other steps may still rely on.
        name = _bucket_of(connection, held.ticket)
        line = None if name in (None, bucket.bucket) else _lock(connection, name)
        while line is None:
            ensure_row(connection, limits, values)
            if connection.execute(limits.update().where(limits.c.bucket == bucket.bucket).values(values)).rowcount:
                line = bucket
        return _admit(connection, run, held.ticket, line, _time(database, connection))


def _fenced(run: RunRow) -> sa.ColumnElement[bool]:
    return sa.and_(runs.c.id == run.id, runs.c.fence == run.fence)


def _admit(connection: sa.Connection, run: RunRow, ticket: int | None, bucket: Bucket, now: datetime) -> Admission:
    if ticket is None:
        new: Any = connection.execute(tickets.insert().values(bucket=bucket.bucket, run_id=run.id, state="waiting"))
        ticket = int(new.inserted_primary_key[0])
        connection.execute(runs.update().where(_fenced(run)).values(ticket=ticket))
    # Before the commit: a time limit that strikes right after it must not leave a slot that the run never frees.
    run.ticket = ticket
    woken = _grant(connection, bucket, now, run.id)
    this = tickets.c.id == ticket
    state, free_at = connection.execute(sa.select(tickets.c.state, tickets.c.free_at).where(this)).one()
    if state == "granted" and free_at <= now:
        state, free_at = "started", now + timedelta(seconds=bucket.period or 0)
        connection.execute(tickets.update().where(this).values(state=state, free_at=free_at))
        woken += _grant(connection, bucket, now, run.id)
    return Admission(ticket, state == "started", free_at, woken)


def vacate(database: Database, run_id: str, ticket: int) -> list[str]:
    """Give up a ticket, and return the runs whose turn it now is. Doing it twice does no harm."""
    database.now()
    with database.transaction() as connection:
        bucket = _lock(connection, _bucket_of(connection, ticket))
        if bucket is None:
            return []
        # SQLite gives a deleted row's id to the next one.
        connection.execute(
            tickets.update().where(tickets.c.id == ticket, tickets.c.run_id == run_id).values(state="left")
        )
        return _grant(connection, bucket, database.estimate(), None)


def _lock(connection: sa.Connection, name: str | None) -> Bucket | None:
    columns = (limits.c.bucket, limits.c.concurrency, limits.c.starts, limits.c.period)
    row = connection.execute(sa.select(*columns).where(limits.c.bucket == name).with_for_update()).first()
    return Bucket(*row) if row else None


def _time(database: Database, connection: sa.Connection) -> datetime:
    """A start is timed under the bucket's lock by the database itself. A busy worker's estimate would free it early."""
    if not database.clock:
        database.read_time(connection)
    return database.estimate()


def _bucket_of(connection: sa.Connection, ticket: int | None) -> str | None:
    if ticket is None:
        return None
    return connection.execute(sa.select(tickets.c.bucket).where(tickets.c.id == ticket)).scalar()


def _grant(connection: sa.Connection, bucket: Bucket, now: datetime, asking: str | None) -> list[str]:
    here = tickets.c.bucket == bucket.bucket

    def count(*where: sa.ColumnElement[bool]) -> int:
        return connection.execute(sa.select(sa.func.count()).where(here, *where)).scalar_one()

    cooling = sa.and_(_SPENT, tickets.c.free_at > now)
    room = bucket.starts or 0
    if bucket.concurrency:
        room = bucket.concurrency - count(tickets.c.state.in_(["granted", "started"]))
    line = sa.select(tickets.c.id, tickets.c.run_id).where(here, tickets.c.state == "waiting").order_by(tickets.c.id)
    waiters = connection.execute(line.limit(room)).all() if room > 0 else []
    times = [now] * len(waiters)
    if bucket.starts and waiters:
        free = bucket.starts - count(tickets.c.state == "granted") - count(cooling)
        times = times[: max(free, 0)]
        soonest = sa.select(tickets.c.id, tickets.c.free_at).where(here, cooling).order_by(tickets.c.free_at)
        # `free` is below zero after a deploy lowered the rate: that many tokens lapse unused.
        for token in connection.execute(soonest.offset(max(-free, 0)).limit(len(waiters) - len(times))).all():
            connection.execute(tickets.update().where(tickets.c.id == token.id).values(free_at=None))
            times.append(token.free_at)
    woken = []
    for waiter, at in zip(waiters, times, strict=False):
        connection.execute(tickets.update().where(tickets.c.id == waiter.id).values(state="granted", free_at=at))
        if waiter.run_id != asking:
            woken.append(waiter.run_id)
    inbox.post(connection, [InboxMessage(run_id, InboxKind.RESOURCE_FREE) for run_id in woken], now)
    connection.execute(tickets.delete().where(here, _over(now)))
    return woken


def _over(now: datetime) -> sa.ColumnElement[bool]:
    return sa.and_(tickets.c.state == "left", sa.or_(tickets.c.free_at.is_(None), tickets.c.free_at <= now))


def forget_idle(database: Database, before: datetime) -> None:
    """Drop the buckets of keys that nobody has used for a while."""
    now = database.now()
    in_use = sa.exists().where(tickets.c.bucket == limits.c.bucket, ~_over(now))
    idle = sa.and_(limits.c.used_at < before, ~in_use)
    for _ in range(_BATCHES_AT_ONCE):
        with database.transaction() as connection:
            found = connection.execute(sa.select(limits.c.bucket).where(idle).limit(_BATCH)).scalars().all()
            # Whoever takes a ticket moves `used_at` under this lock.
            free = sa.select(limits.c.bucket).where(limits.c.bucket.in_(found), limits.c.used_at < before)
            names = connection.execute(free.with_for_update(skip_locked=True)).scalars().all()
            if not names:
                return
            connection.execute(tickets.delete().where(tickets.c.bucket.in_(names)))
            connection.execute(limits.delete().where(limits.c.bucket.in_(names)))
