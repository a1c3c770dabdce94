"""What operators have done to runs, read from the history."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from orchestrator_stores.schema import history, runs


class Intervention(NamedTuple):
    outcome: str
    actor: str | None


def last_entry_ids(connection: sa.Connection, run_ids: Sequence[str]) -> dict[str, int]:
    """The id of each run's newest history entry, or 0 for a run that has none."""
    newest = sa.select(sa.func.max(history.c.id)).where(history.c.run_id == runs.c.id).scalar_subquery()
    rows = connection.execute(sa.select(runs.c.id, newest).where(runs.c.id.in_(run_ids)))
    return {run_id: entry_id or 0 for run_id, entry_id in rows}


def since(connection: sa.Connection, run_id: str, entry_id: int) -> list[Intervention]:
    """The operators' actions that took effect on a run after this entry of its history, oldest first."""
    query = sa.select(history.c.id, history.c.outcome, history.c.actor).where(
        history.c.run_id == run_id, history.c.id > entry_id, history.c.kind == "operator"
    )
    rows = sorted(connection.execute(query), key=lambda row: row.id)
    return [Intervention(row.outcome, row.actor) for row in rows if row.outcome != "refused"]


def restarted(connection: sa.Connection, run_ids: Sequence[str]) -> set[str]:
    """Those of these runs that have been restarted."""
    query = sa.select(history.c.run_id).where(history.c.run_id.in_(run_ids), history.c.outcome == "restarted")
    return set(connection.execute(query).scalars())
