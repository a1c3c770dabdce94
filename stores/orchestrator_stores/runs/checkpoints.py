"""Reads and locks a run, and writes its insert, and the commit of a transition."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from orchestrator_stores.db import schema
from orchestrator_stores.db.database import Database, insert_unless_duplicate
from orchestrator_stores.db.direct import first_row
from orchestrator_stores.db.schema import history, runs
from orchestrator_stores.enums import InboxKind
from orchestrator_stores.messages import inbox, subscribing
from orchestrator_stores.records import Entry, RunRow, Transition
from orchestrator_stores.runs import claims
from orchestrator_stores.runs.rows import WITH_STATE, WITHOUT_STATE, changed_values, entry_values, read_run, run_values

_THIS_RUN = runs.c.id == sa.bindparam("run")
_THIS_FENCE = runs.c.fence == sa.bindparam("old_fence")
_UNCHANGED = sa.and_(_THIS_RUN, _THIS_FENCE, runs.c.revision == sa.bindparam("old_revision"))
_UPDATE = runs.update().where(_UNCHANGED)
_AT_ADDRESS = sa.text("ctid = CAST(:address AS tid)")
_INSERT, _RECORD = runs.insert(), history.insert()
_READ = {True: sa.select(*WITH_STATE).where(_THIS_RUN), False: sa.select(*WITHOUT_STATE).where(_THIS_RUN)}
_LOCK = {wait: _READ[False].with_for_update(skip_locked=not wait) for wait in (True, False)}
_WITH_KEY = sa.select(*WITH_STATE).where(
    sa.or_(runs.c.unique_key == sa.bindparam("identity"), runs.c.wanted_key == sa.bindparam("identity"))
)


def insert(connection: sa.Connection, new: Sequence[RunRow]) -> None:
    """Names only the columns that have a value in some row, which is about a third of them."""
    rows = [_given(run_values(run)) for run in new]
    raw: Any = connection.connection.driver_connection
    if len(rows) == 1 and connection.dialect.driver == "psycopg" and raw.autocommit:
        first_row(connection, _inserting(tuple(rows[0])), rows[0])
    elif rows:
        nulls = dict.fromkeys(name for row in rows for name in row)
        connection.execute(_INSERT, [nulls | row for row in rows])
    subscribing.add_for_new(connection, new)


@functools.lru_cache(maxsize=256)
def _inserting(names: tuple[str, ...]) -> sa.Executable:
    return _INSERT.values({name: sa.bindparam(name, type_=runs.c[name].type) for name in names}).returning(runs.c.id)


def insert_unique(connection: sa.Connection, run: RunRow) -> bool:
    """False when a live run holds the same hero or key."""
    if insert_unless_duplicate(connection, runs, run_values(run)) is None:
        return False
    subscribing.add_for_new(connection, [run])
    return True


def read(connection: sa.Connection, run_id: str, *, state: bool = False) -> RunRow | None:
    row = connection.execute(_READ[state], {"run": run_id}).first()
    return read_run(row) if row else None


def read_many(connection: sa.Connection, run_ids: Sequence[str]) -> list[RunRow]:
    """Those of the runs that exist, without their state, oldest first."""
    query = sa.select(*WITHOUT_STATE).where(runs.c.id.in_(run_ids)).order_by(runs.c.id)
    return [read_run(row) for row in connection.execute(query)]


def read_whole(database: Database, run_id: str) -> RunRow | None:
    with database.connect() as connection:
        return read(connection, run_id, state=True)


def lock(connection: sa.Connection, run_id: str, *, wait: bool = True) -> RunRow | None:
    """Read a run and keep it locked. No transaction may lock a second one."""
    row = first_row(connection, _LOCK[wait], {"run": run_id})
    return read_run(row) if row else None


def runs_with_key(connection: sa.Connection, key: str) -> list[RunRow]:
    """The live runs that hold a hero or key, or wait to take it over, oldest first."""
    return sorted(map(read_run, connection.execute(_WITH_KEY, {"identity": key})), key=lambda run: run.id)


def take_key(database: Database, run: RunRow) -> bool:
    """Give a replacing run the hero or key that it waited for, unless another run got there first."""
    mine = sa.and_(runs.c.id == run.id, runs.c.fence == run.fence)
    try:
        with database.transaction() as connection:
            connection.execute(runs.update().where(mine).values(unique_key=run.wanted_key))
    except sa.exc.IntegrityError:
        return False
    return True


def commit(database: Database, transition: Transition, turn: claims.Turn | None = None) -> bool:
    """Write a transition by itself. False when the run has changed since it was read.

    The same commit claims the run whose `turn` it is, if it can.
    """
    if database.is_postgres and transition.only_moves_and_posts and _fits_one_statement(transition):
        return _write_in_one_statement(database.first_row, transition, turn, with_inbox=True)
    with database.transaction() as connection:
        written = write(connection, transition)
        if written and turn:
            claims.take_turn(connection, turn)
    return written


def _fits_one_statement(transition: Transition) -> bool:
    return len(transition.history) <= 1 and len(transition.messages) <= 1


def _write_run(connection: sa.Connection, transition: Transition, address: str | None = None) -> bool:
    """The run's row and its history."""
    if connection.dialect.name == "postgresql" and len(transition.history) <= 1 and not address:
        return _write_in_one_statement(functools.partial(first_row, connection), transition, None, with_inbox=False)
    update = _UPDATE.where(_AT_ADDRESS.bindparams(address=address)) if address else _UPDATE
    changes = changed_values(transition.before, transition.run)
    if not connection.execute(update, changes | _guard(transition.before)).rowcount:
        return False
    record(connection, transition.history)
    return True


def _write_in_one_statement(
    execute: Callable[..., Any], transition: Transition, turn: claims.Turn | None, *, with_inbox: bool
) -> bool:
    changes = changed_values(transition.before, transition.run)
    entry = _given(entry_values(transition.history[0])) if transition.history else {}
    messages = transition.messages if with_inbox else []
    message = _given(inbox.values_of(messages[0], transition.run.updated_at)) if messages else {}
    used = {"id": transition.used, **inbox.values_of_used(transition)} if with_inbox and transition.used else {}
    values = _guard(transition.before) | (turn.values() if turn else {})
    for prefix, given in (("new_", changes), ("entry_", entry), ("message_", message), ("used_", used)):
        values |= {prefix + name: value for name, value in given.items()}
    statement = _one_statement(tuple(changes), tuple(entry), tuple(message), bool(used), turn is not None)
    row = execute(statement, values)
    if row and turn and row[0] is not None:
        turn.claimed = read_run(row)
    return row is not None


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


@functools.lru_cache(maxsize=256)
def _one_statement(
    changed: tuple[str, ...], entry: tuple[str, ...], message: tuple[str, ...], uses: bool, takes_turn: bool
) -> Any:
    """For PostgreSQL: the checkpoint, its history row, its inbox messages and the next claim in one round trip."""
    update = _UPDATE.values({name: sa.bindparam(f"new_{name}", type_=runs.c[name].type) for name in changed})
    moved = update.returning(runs.c.id).cte("moved")
    statement: sa.Select[Any] = sa.select(moved.c.id)
    if takes_turn:
        taken = claims.turn_statement(sa.exists().select_from(moved)).cte("taken")
        statement = sa.select(taken).select_from(moved.outerjoin(taken, sa.true()))
    for prefix, table, names in (("entry", history, entry), ("message", schema.inbox, message)):
        if names:
            row = [sa.cast(sa.bindparam(f"{prefix}_{name}"), table.c[name].type) for name in names]
            statement = statement.add_cte(table.insert().from_select(names, sa.select(*row).select_from(moved)).cte())
    if uses:
        marks = {name: sa.bindparam(f"used_{name}", type_=schema.inbox.c[name].type) for name in ("state", "reply")}
        mine = sa.and_(schema.inbox.c.id == sa.bindparam("used_id"), sa.exists().select_from(moved))
        statement = statement.add_cte(schema.inbox.update().where(mine).values(marks).cte())
    return statement


def _guard(run: RunRow) -> dict[str, Any]:
    return {"run": run.id, "old_fence": run.fence, "old_revision": run.revision}


def write(connection: sa.Connection, transition: Transition, address: str | None = None) -> bool:
    """Write a transition inside the connection's transaction. False, with nothing written, if the run changed.

    `address` is where PostgreSQL keeps the run's row, from `isolation.reach_run_directly`.
    """
    now = transition.run.updated_at
    if not _write_run(connection, transition, address):
        return False
    insert(connection, transition.children)
    subscribing.write(connection, transition)
    inbox.settle(connection, transition)
    inbox.post(connection, transition.messages, now)
    if transition.release or transition.cancel_children:
        _write_to_children(connection, transition, now)
    return True


def _write_to_children(connection: sa.Connection, transition: Transition, now: datetime) -> None:
    run = transition.run
    children = sa.select(runs.c.id).where(runs.c.parent_id == run.id)
    group = run.related.child_group
    if group and not transition.cancels_all:
        children = children.where(runs.c.parent_visit == group.visit)
    if transition.release:
        numbered = children.where(runs.c.child_no.between(transition.release[0], transition.release[-1]))
        transition.messages += inbox.post_to_each(connection, numbered, InboxKind.START_CHILD, None, now)
    if transition.cancel_children:
        live = children.where(runs.c.ended_at.is_(None))
        transition.messages += inbox.post_to_each(connection, live, InboxKind.CANCEL, transition.cancel_children, now)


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
