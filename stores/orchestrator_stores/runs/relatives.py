"""Finds the runs that hold a run's data: its descendants, and those that restarts and canvas links tie to them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from orchestrator_stores.db.schema import history, runs
from orchestrator_stores.enums import Outcome

BATCH = 500
_RESTARTS = (Outcome.RESTARTED.value, Outcome.CONTINUES.value, Outcome.UNDONE.value)
_LINKS = (*_RESTARTS, Outcome.STARTED.value)


class Relative(NamedTuple):
    id: str
    flow: str
    status: str
    parent_id: str | None


_RELATIVES = sa.select(*(runs.c[name] for name in Relative._fields))


def batches(items: Collection[str]) -> Iterator[list[str]]:
    ordered = sorted(items)
    for start in range(0, len(ordered), BATCH):
        yield ordered[start : start + BATCH]


def read(connection: sa.Connection, ids: Collection[str]) -> list[Relative]:
    found = (connection.execute(_RELATIVES.where(runs.c.id.in_(batch))) for batch in batches(ids))
    return [Relative(*row) for rows in found for row in rows]


def matching(connection: sa.Connection, conditions: Sequence[sa.ColumnElement[bool]]) -> set[str]:
    return set(connection.scalars(sa.select(runs.c.id).where(*conditions)))


def linked(connection: sa.Connection, ids: Collection[str], outcomes: Sequence[str] = _LINKS) -> set[str]:
    """The ids that these runs' histories name as a restart, a predecessor, an undoing, or a canvas's link."""
    query = sa.select(history.c.detail).where(history.c.outcome.in_(outcomes))
    return {other for batch in batches(ids) for other in connection.scalars(query.where(history.c.run_id.in_(batch)))}


def _with_restarts(connection: sa.Connection, ids: Collection[str]) -> set[str]:
    found, new = set(ids), set(ids)
    while new := linked(connection, new, _RESTARTS) - found:
        found |= new
    return found


def lineage_of(connection: sa.Connection, run_id: str) -> set[str]:
    """A run and its restarts. For a child, also the run that undid it, and its copies under its parent's restarts."""
    found: set[str] = set()
    new = {run_id}
    while new:
        found = _with_restarts(connection, found | new)
        parents = _with_restarts(connection, {run.parent_id for run in read(connection, found) if run.parent_id})
        # Only a copy's own history has the link.
        copies = sa.select(runs.c.id).join(history, history.c.run_id == runs.c.id)
        copies = copies.where(runs.c.parent_id.in_(parents), history.c.outcome == Outcome.CONTINUES.value)
        new = set(connection.scalars(copies.where(sa.cast(history.c.detail, sa.String(36)).in_(found)))) - found
    return found


def walk(connection: sa.Connection, ids: Collection[str]) -> Iterator[Relative]:
    """These runs and all their relatives, once each. A child's id is not remembered, since one parent leads to it."""
    seen, unvisited = set(ids), set(ids)
    while unvisited:
        batch = [unvisited.pop() for _ in range(min(len(unvisited), BATCH))]
        for page in _with_descendants(connection, read(connection, batch)):
            yield from page
            others = read(connection, linked(connection, [run.id for run in page]) - seen)
            new = {run.id for run in others if run.parent_id is None}
            seen |= new
            unvisited |= new


def _with_descendants(connection: sa.Connection, first: list[Relative]) -> Iterator[list[Relative]]:
    pending = [iter([first])]
    while pending:
        page = next(pending[-1], None)
        if page is None:
            pending.pop()
        else:
            yield page
            pending.append(_children(connection, [run.id for run in page]))


def _children(connection: sa.Connection, parent_ids: Sequence[str]) -> Iterator[list[Relative]]:
    """Pages of children. Each is a range of the index, so that the last costs what the first does."""
    among = runs.c.parent_id.in_(parent_ids)
    few = connection.execute(_RELATIVES.where(among).limit(BATCH + 1)).all()
    if len(few) <= BATCH:
        if few:
            yield [Relative(*row) for row in few]
        return
    spawns = sa.select(runs.c.parent_id, runs.c.parent_visit, sa.func.max(runs.c.child_no))
    spawns = spawns.where(among).group_by(runs.c.parent_id, runs.c.parent_visit)
    for parent_id, visit, last in connection.execute(spawns).all():
        spawn = _RELATIVES.where(runs.c.parent_id == parent_id, runs.c.parent_visit == visit)
        for start in range(0, last + 1, BATCH):
            rows = connection.execute(spawn.where(runs.c.child_no.between(start, start + BATCH - 1)))
            yield [Relative(*row) for row in rows]
