"""The only writes that move a run: insert, claim, and commit of a transition."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from orchestrator_stores import inbox as letters
from orchestrator_stores.columns import Instant, ServerTime
from orchestrator_stores.database import Database, insert_unless_duplicate
from orchestrator_stores.direct import first_row
from orchestrator_stores.events import tenant_of
from orchestrator_stores.records import Entry, Post, RunRow, Transition
from orchestrator_stores.rows import (
    WITH_STATE,
    WITHOUT_STATE,
    changed_values,
    entry_values,
    read_run,
    run_values,
)
from orchestrator_stores.schema import history, runs, subscriptions

_THIS_RUN = runs.c.id == sa.bindparam("run")
_THIS_FENCE = runs.c.fence == sa.bindparam("old_fence")
_UNCHANGED = sa.and_(_THIS_RUN, _THIS_FENCE, runs.c.revision == sa.bindparam("old_revision"))
_UPDATE = runs.update().where(_UNCHANGED)
_AT_ADDRESS = sa.text("ctid = CAST(:address AS tid)")
_INSERT, _RECORD = runs.insert(), history.insert()
_SUBSCRIBE = subscriptions.insert()
_UNSUBSCRIBE = subscriptions.delete().where(subscriptions.c.run_id == sa.bindparam("run"))
_READ = {True: sa.select(*WITH_STATE).where(_THIS_RUN), False: sa.select(*WITHOUT_STATE).where(_THIS_RUN)}
_LOCK = {wait: _READ[False].with_for_update(skip_locked=not wait) for wait in (True, False)}
_RIVALS = sa.select(*WITH_STATE).where(
    sa.or_(runs.c.unique_key == sa.bindparam("identity"), runs.c.wanted_key == sa.bindparam("identity"))
)


def insert(connection: sa.Connection, new: Sequence[RunRow]) -> None:
    if new:
        connection.execute(_INSERT, [run_values(run) for run in new])


def insert_unique(connection: sa.Connection, run: RunRow) -> bool:
    """False when a live run holds the same hero or key."""
    return insert_unless_duplicate(connection, runs, run_values(run)) is not None


def read(connection: sa.Connection, run_id: str, *, state: bool = False) -> RunRow | None:
    row = connection.execute(_READ[state], {"run": run_id}).first()
    return read_run(row) if row else None


def read_many(connection: sa.Connection, run_ids: Sequence[str]) -> list[RunRow]:
    """Those of the runs that exist, without their state, oldest first."""
    query = sa.select(*WITHOUT_STATE).where(runs.c.id.in_(run_ids)).order_by(runs.c.id)
    return [read_run(row) for row in connection.execute(query)]


def lock(connection: sa.Connection, run_id: str, *, wait: bool = True) -> RunRow | None:
    """Read a run and keep it locked. No transaction may lock a second one."""
    row = first_row(connection, _LOCK[wait], {"run": run_id})
    return read_run(row) if row else None


def rivals(connection: sa.Connection, key: str) -> list[RunRow]:
    """The live runs that hold a hero or key, or wait to take it over, oldest first."""
    return sorted(map(read_run, connection.execute(_RIVALS, {"identity": key})), key=lambda run: run.id)


def take_key(database: Database, run: RunRow) -> bool:
    """Give a replacing run the hero or key that it waited for, unless another run got there first."""
    mine = sa.and_(runs.c.id == run.id, runs.c.fence == run.fence)
    try:
        with database.transaction() as connection:
            connection.execute(runs.update().where(mine).values(unique_key=run.wanted_key))
    except sa.exc.IntegrityError:
        return False
    return True


@functools.cache
def _claim_statement(server_clock: bool, returning: bool) -> sa.Update:
    now: Any = ServerTime() if server_clock else sa.bindparam("now", type_=Instant)
    # Only a ready or waiting run has a time to send or re-send, and testing that keeps the planner on the key.
    claimable = sa.func.coalesce(runs.c.send_at, runs.c.resend_at).is_not(None)
    statement = (
        runs.update()
        .where(_THIS_RUN, _THIS_FENCE, claimable, runs.c.due_at <= now)
        .values(
            status=sa.literal_column("'running'"),
            revision=runs.c.revision + sa.literal_column("1"),
            worker=sa.bindparam("by_worker"),
            task_id=sa.bindparam("by_task"),
            claim=sa.bindparam("by_number"),
            claimed_at=now,
            timeout=sa.func.coalesce(runs.c.timeout, sa.bindparam("by_timeout", type_=runs.c.timeout.type)),
            reason=sa.null(),
            send_at=sa.null(),
            resend_at=sa.null(),
        )
    )
    return statement.returning(*WITH_STATE) if returning else statement


def claim(
    database: Database,
    run_id: str,
    fence: int,
    worker: str,
    task_id: str,
    number: int = 0,
    timeout: float | None = None,
) -> RunRow | None:
    """Mark a due run as running and return it. None when the message is stale, doubled or early.

    `timeout` is the worker's time limit, which a run without a timeout takes for this attempt.
    """
    values: dict[str, Any] = {"run": run_id, "old_fence": fence}
    values |= {"by_worker": worker, "by_task": task_id, "by_number": number, "by_timeout": timeout}
    if database.clock:
        values["now"] = database.clock()
    if database.is_postgres or database.is_sqlite:
        with database.connect() as connection:
            row = first_row(connection, _claim_statement(not database.clock, True), values)
        run = read_run(row) if row else None
    else:
        with database.transaction() as connection:
            won = connection.execute(_claim_statement(not database.clock, False), values).rowcount
            run = read(connection, run_id, state=True) if won else None
    if run and run.claimed_at:
        database.set_time(run.claimed_at)
    return run


def commit(database: Database, transition: Transition) -> bool:
    """Write a transition by itself. False when the run has changed since it was read."""
    if database.is_postgres and transition.touches_only_the_run and len(transition.history) <= 1:
        with database.connect() as connection:
            return _write_run(connection, transition)
    with database.transaction() as connection:
        return write(connection, transition)


def _write_run(connection: sa.Connection, transition: Transition, address: str | None = None) -> bool:
    """The run's row and its history."""
    changes = changed_values(transition.before, transition.run)
    if connection.dialect.name != "postgresql" or len(transition.history) > 1 or address:
        update = _UPDATE.where(_AT_ADDRESS.bindparams(address=address)) if address else _UPDATE
        if moved := bool(connection.execute(update, changes | _guard(transition.before)).rowcount):
            record(connection, transition.history)
        return moved
    values = {f"new_{name}": value for name, value in changes.items()} | _guard(transition.before)
    noted = {
        name: value for entry in transition.history for name, value in entry_values(entry).items() if value is not None
    }
    values |= {f"entry_{name}": value for name, value in noted.items()}
    return first_row(connection, _single_statement(tuple(changes), tuple(noted)), values) is not None


@functools.lru_cache(maxsize=256)
def _single_statement(changed: tuple[str, ...], noted: tuple[str, ...]) -> sa.Executable:
    """The checkpoint and its history row in one round trip."""
    update = _UPDATE.values({name: sa.bindparam(f"new_{name}", type_=runs.c[name].type) for name in changed})
    if not noted:
        return update.returning(runs.c.id)
    moved = update.returning(runs.c.id).cte("moved")
    entry = [sa.cast(sa.bindparam(f"entry_{name}"), history.c[name].type) for name in noted]
    return history.insert().from_select(noted, sa.select(*entry).select_from(moved)).returning(history.c.id)


def _guard(run: RunRow) -> dict[str, Any]:
    return {"run": run.id, "old_fence": run.fence, "old_revision": run.revision}


def write(connection: sa.Connection, transition: Transition, address: str | None = None) -> bool:
    """Write a transition inside the connection's transaction. False, with nothing written, if the run changed.

    `address` is where PostgreSQL keeps the run's row, from `isolation.reach_run_directly`.
    """
    run, now = transition.run, transition.run.updated_at
    if not _write_run(connection, transition, address):
        return False
    insert(connection, transition.children)
    if transition.unsubscribe:
        connection.execute(_UNSUBSCRIBE, {"run": run.id})
    if transition.subscribe:
        if transition.before.subscribed:
            connection.execute(_UNSUBSCRIBE.where(subscriptions.c.name.in_(transition.subscribe)), {"run": run.id})
        common = {"run_id": run.id, "visit": run.visit, "tenant": tenant_of(run.schema_map)}
        pairs = [(name, topic) for name, topics in transition.subscribe.items() for topic in topics]
        connection.execute(_SUBSCRIBE, [{**common, "name": name, "topic": topic} for name, topic in pairs])
    letters.settle(connection, transition)
    letters.post(connection, transition.letters, now)
    if transition.release or transition.cancel_children:
        _write_to_children(connection, transition, now)
    return True


def _write_to_children(connection: sa.Connection, transition: Transition, now: datetime) -> None:
    run = transition.run
    children = sa.select(runs.c.id).where(runs.c.parent_id == run.id)
    if run.brood:
        children = children.where(runs.c.parent_visit == run.brood["visit"])
    if transition.release:
        numbered = children.where(runs.c.child_no.between(transition.release[0], transition.release[-1]))
        transition.letters += letters.post_to_each(connection, numbered, Post.RELEASE, None, now)
    if transition.cancel_children:
        live = children.where(runs.c.ended_at.is_(None))
        transition.letters += letters.post_to_each(connection, live, Post.CANCEL, transition.cancel_children, now)


def record(connection: sa.Connection, entries: Sequence[Entry]) -> None:
    if entries:
        connection.execute(_RECORD, [entry_values(entry) for entry in entries])


def touch(database: Database, run: RunRow) -> None:
    """A write that changes nothing, to learn whether the database takes any."""
    with database.connect() as connection:
        connection.execute(runs.update().where(runs.c.id == run.id).values(revision=runs.c.revision))


def report_progress(database: Database, run: RunRow, done: int, total: int | None) -> None:
    with database.connect() as connection:
        mine = sa.and_(runs.c.id == run.id, runs.c.fence == run.fence)
        connection.execute(runs.update().where(mine).values(progress_done=done, progress_total=total))
