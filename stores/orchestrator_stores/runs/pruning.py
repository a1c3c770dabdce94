"""Deletes ended runs, a batch at a time."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from datetime import datetime, timedelta

import sqlalchemy as sa

from orchestrator_stores.db.database import Database
from orchestrator_stores.db.schema import canvas_pages, events, history, inbox, runs, starts, streams
from orchestrator_stores.messages import spent_events
from orchestrator_stores.messages.events import needed_since
from orchestrator_stores.messages.inbox import UNDELIVERED
from orchestrator_stores.runs import debounces

_BATCH = 500


def _prunable(database: Database, before: datetime) -> Iterator[list[str]]:
    """A child stays for as long as its parent and its root, which may read its result, even after a restart."""
    elder = runs.alias("elder")
    stays = _stays(elder, before)
    needed = [sa.exists().where(elder.c.id == link, stays) for link in (runs.c.parent_id, runs.c.root_id)]
    query = sa.select(runs.c.ended_at, runs.c.id, runs.c.parent_id, runs.c.root_id)
    query = query.where(runs.c.ended_at <= before, *(~exists for exists in needed))
    page = query = query.order_by(runs.c.ended_at, runs.c.id).limit(_BATCH)
    while True:
        with database.connect() as connection:
            found = connection.execute(page).all()
            if not found:
                return
            continued = _continued(connection, {run_id for row in found for run_id in row[1:] if run_id}, before)
        yield [row.id for row in found if continued.isdisjoint(row[1:])]
        last = found[-1]
        page = query.where(
            runs.c.ended_at >= last.ended_at, sa.or_(runs.c.ended_at > last.ended_at, runs.c.id > last.id)
        )


def _stays(table: sa.FromClause, before: datetime) -> sa.ColumnElement[bool]:
    return sa.or_(table.c.ended_at.is_(None), table.c.ended_at > before)


def _continued(connection: sa.Connection, run_ids: Collection[str], before: datetime) -> set[str]:
    """Those of the runs that are carried on by one that stays, through one restart or several."""
    query = sa.select(history.c.run_id, history.c.detail)
    restarts = connection.execute(query.where(history.c.run_id.in_(run_ids), history.c.outcome == "restarted")).all()
    if not restarts:
        return set()
    successors = {new for _, new in restarts}
    staying = connection.execute(sa.select(runs.c.id).where(runs.c.id.in_(successors), _stays(runs, before)))
    going = set(staying.scalars()) | _continued(connection, successors, before)
    return {old for old, new in restarts if new in going}


def count(database: Database, before: datetime) -> int:
    return sum(map(len, _prunable(database, before)))


def prune(database: Database, before: datetime, at_most: int | None = None) -> int:
    """Delete runs that ended by `before`, with their history and messages, and return how many."""
    deleted = 0
    for found in _prunable(database, before):
        with database.transaction() as connection:
            free = sa.select(runs.c.id).where(runs.c.id.in_(found)).with_for_update(skip_locked=True)
            ids = connection.execute(free).scalars().all()
            deleted += delete(connection, ids)
        if at_most is not None and deleted >= at_most:
            break
    debounces.delete_orphans(database)
    return deleted


def delete(connection: sa.Connection, ids: Collection[str]) -> int:
    """Delete these locked runs with their rows. Call `debounces.delete_orphans` after the commit.

    Undelivered messages stay, since others may wait for their answers.
    """
    connection.execute(inbox.delete().where(inbox.c.run_id.in_(ids), ~UNDELIVERED))
    for table in (history, starts, streams, canvas_pages):
        connection.execute(table.delete().where(table.c.run_id.in_(ids)))
    return connection.execute(runs.delete().where(runs.c.id.in_(ids))).rowcount


def prune_events(database: Database, before: datetime, keep: timedelta) -> None:
    """Delete the events from before `before` that no run may still be owed. Prune the runs first."""
    now, last = database.now(), 0
    while True:
        with database.transaction() as connection:
            taken = spent_events.taken_by_pruned_runs(connection, before, last)
            if not taken:
                break
            spent_events.remove_unless_held(connection, taken)
        last = taken[-1]
    with database.connect() as connection:
        before = min(before, needed_since(connection, now, keep))
        old = sa.and_(events.c.state.in_(["kept", "routed", "old"]), events.c.created_at < before)
        while ids := connection.execute(sa.select(events.c.id).where(old).limit(_BATCH)).scalars().all():
            connection.execute(events.delete().where(events.c.id.in_(ids)))
