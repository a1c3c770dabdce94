"""Reads what a restart goes on from: an earlier spawn's children, and the runs that have restarted them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from orchestrator_stores.db.schema import history, inbox, runs
from orchestrator_stores.enums import InboxKind, Status
from orchestrator_stores.records import RunRow
from orchestrator_stores.runs.rows import WITH_STATE, read_run

_BATCH = 500


def _batches(ids: Sequence[str]) -> Iterator[Sequence[str]]:
    for start in range(0, len(ids), _BATCH):
        yield ids[start : start + _BATCH]


def children(connection: sa.Connection, parent_id: str, visit: int) -> list[RunRow]:
    query = sa.select(*WITH_STATE).where(runs.c.parent_id == parent_id, runs.c.parent_visit == visit)
    return [read_run(row) for row in connection.execute(query.order_by(runs.c.child_no))]


def about_to_be_undone(connection: sa.Connection, parent_id: str, visit: int) -> set[str]:
    """The children of a spawn for which a request to undo them is committed, and not yet delivered."""
    query = sa.select(runs.c.id).join(inbox, inbox.c.run_id == runs.c.id).where(inbox.c.kind == InboxKind.UNDO.value)
    return set(connection.scalars(query.where(runs.c.parent_id == parent_id, runs.c.parent_visit == visit)))


def latest(connection: sa.Connection, found: Sequence[RunRow]) -> list[RunRow]:
    """For each run, the one to go on from: itself, or among its restarts one that finished, is live or is newest."""
    best = list(found)
    line = {run.id: place for place, run in enumerate(found) if run.status is not Status.FINISHED}
    while line:
        places: dict[str, int] = {}
        for ids in _batches(list(line)):
            restarts = sa.select(history.c.run_id, history.c.detail).where(history.c.outcome == "restarted")
            places |= {new: line[old] for old, new in connection.execute(restarts.where(history.c.run_id.in_(ids)))}
        for ids in _batches(list(places)):
            for run in map(read_run, connection.execute(sa.select(*WITH_STATE).where(runs.c.id.in_(ids)))):
                best[places[run.id]] = max(best[places[run.id]], run, key=_precedence)
        line = places
    return best


def restarts_of(connection: sa.Connection, run_id: str) -> list[str]:
    """The ids of the runs that restart this one, oldest first."""
    query = sa.select(history.c.detail).where(history.c.run_id == run_id, history.c.outcome == "restarted")
    return list(connection.scalars(query.order_by(history.c.id)))


def _precedence(run: RunRow) -> tuple[bool, bool, str]:
    return run.status is Status.FINISHED, not run.status.ended, run.id


def attempted(connection: sa.Connection, found: Sequence[RunRow]) -> set[tuple[str, int]]:
    """The id and last visit of each of these runs that attempted a body or an `on_enter` in that visit."""
    query = (
        sa.select(history.c.run_id, history.c.visit)
        .join(runs, sa.and_(runs.c.id == history.c.run_id, runs.c.visit == history.c.visit))
        .where(history.c.kind == "attempt", history.c.outcome != "skipped")
        .where(sa.or_(history.c.hook.is_(None), history.c.hook == "on_enter"))
        .distinct()
    )
    visits: set[tuple[str, int]] = set()
    for ids in _batches([run.id for run in found]):
        visits.update((run_id, visit) for run_id, visit in connection.execute(query.where(history.c.run_id.in_(ids))))
    return visits
