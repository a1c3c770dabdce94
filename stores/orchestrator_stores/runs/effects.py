"""Reads what a run has done that a compensation may have to undo."""

from __future__ import annotations

from collections.abc import Sequence

import sqlalchemy as sa

from orchestrator_stores.db.schema import history, runs
from orchestrator_stores.enums import Status
from orchestrator_stores.records import NO_VISIT, Entry, RunRow
from orchestrator_stores.runs.queries import ENTRY
from orchestrator_stores.runs.rows import UNDO_STEP, WITHOUT_STATE, read_run

_FINISHED = runs.c.status == Status.FINISHED.value


def _last_attempts(run_id: str, steps: Sequence[str]) -> sa.Select[int]:
    effect = sa.or_(history.c.hook.is_(None), history.c.hook == "on_enter")
    return (
        sa.select(sa.func.max(history.c.id))
        .where(history.c.run_id == run_id, history.c.kind == "attempt", history.c.step.in_(steps))
        .where(effect, history.c.outcome != "skipped")
    )


def _entries(connection: sa.Connection, ids: sa.Select[int]) -> list[Entry]:
    query = sa.select(*ENTRY).where(history.c.id.in_(connection.scalars(ids).all())).order_by(history.c.id.desc())
    return [Entry(*row) for row in connection.execute(query)]


def of_steps(connection: sa.Connection, run_id: str, steps: Sequence[str]) -> list[Entry]:
    """For each of these steps, its last attempt that may have had an effect; newest first."""
    return _entries(connection, _last_attempts(run_id, steps).group_by(history.c.step))


def of_visits(connection: sa.Connection, run_id: str, steps: Sequence[str], before: int, limit: int) -> list[Entry]:
    """The same for each of their newest visits below `before`."""
    ids = _last_attempts(run_id, steps).where(history.c.visit < before).group_by(history.c.visit)
    return _entries(connection, ids.order_by(history.c.visit.desc()).limit(limit))


def spawns_to_undo(connection: sa.Connection, run_id: str, before: int, limit: int) -> list[tuple[int, str, int]]:
    """The visit, step and highest finished child of the newest spawns with `undo=True` below the visit `before`."""
    visit = runs.c.parent_visit
    query = (
        sa.select(visit, sa.func.max(UNDO_STEP), sa.func.max(runs.c.child_no))
        .where(runs.c.parent_id == run_id, visit > NO_VISIT, visit < before, _FINISHED, UNDO_STEP.is_not(None))
        .group_by(visit)
    )
    return [(row[0], row[1], row[2]) for row in connection.execute(query.order_by(visit.desc()).limit(limit))]


def finished_children(connection: sa.Connection, run_id: str, visit: int, before: int, limit: int) -> list[RunRow]:
    """Those of one spawn whose numbers are below `before`, highest first."""
    query = sa.select(*WITHOUT_STATE).where(
        runs.c.parent_id == run_id, runs.c.parent_visit == visit, runs.c.child_no < before, _FINISHED
    )
    return [read_run(row) for row in connection.execute(query.order_by(runs.c.child_no.desc()).limit(limit))]
