"""Reads for people and for steps: lists, counts, history, children."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from orchestrator_stores.db.schema import history, runs
from orchestrator_stores.enums import Status
from orchestrator_stores.records import Entry, RunRow
from orchestrator_stores.runs.rows import IS_MISSING_CODE, WITH_STATE, WITHOUT_STATE, read_run

GROUPS = {"flow": "flow", "status": "status", "step": "step", "error": "error_type", "queue": "queue"}
ENTRY = [history.c[field.name] for field in fields(Entry)]


class Cutoffs(NamedTuple):
    """A run is overdue if it was due before `due`, and has run for long if it was claimed before `claimed`."""

    due: datetime
    claimed: datetime


def trouble(cutoffs: Cutoffs) -> sa.Case[Any]:
    """Why a run stands still without an error: "purpose", "long", "late" or "unknown"; or else "none"."""
    return sa.case(
        (runs.c.status == Status.PAUSED.value, sa.case((runs.c.error_type.is_(None), "purpose"), else_="none")),
        (runs.c.status == Status.RUNNING.value, sa.case((runs.c.claimed_at < cutoffs.claimed, "long"), else_="none")),
        (runs.c.ended_at.is_not(None), "none"),
        (runs.c.due_at < cutoffs.due, "late"),
        (IS_MISSING_CODE, "unknown"),
        else_="none",
    )


@dataclass(frozen=True, slots=True)
class RunFilter:
    """Which runs. A field that is named like a column is compared with it.

    Ids begin with the time, so `low <= id < high` is a range of start times. `cause` is what `trouble` must give.
    """

    flow: str | None = None
    step: str | None = None
    error_type: str | None = None
    hero_type: str | None = None
    hero_id: str | None = None
    run_key: str | None = None
    parent_id: str | None = None
    statuses: Sequence[str] = ()
    changed_since: datetime | None = None
    low: str | None = None
    high: str | None = None
    cause: tuple[str, Cutoffs] | None = None
    tenant: str | None = None  # a schema map; a run that has none stored may be any tenant's

    def where(self) -> list[sa.ColumnElement[bool]]:
        named = {field.name: getattr(self, field.name) for field in fields(self) if field.name in runs.c}
        found = [runs.c[name] == value for name, value in named.items() if value is not None]
        # MySQL ignores trailing spaces when it compares.
        exact = [name for name in ("run_key", "hero_id") if named[name]]
        found += [sa.func.char_length(runs.c[name]) == len(named[name]) for name in exact]
        if self.statuses:
            found.append(runs.c.status.in_([str(status) for status in self.statuses]))
        if self.tenant:
            # Oracle compares no CLOB, and after a cast MySQL would ignore case, which REPLACE does not.
            same = sa.func.replace(sa.cast(runs.c.schema_map, sa.String(4000)), self.tenant, "=") == "="
            found.append(sa.or_(same, runs.c.schema_map.is_(None)))
        if self.changed_since:
            found.append(runs.c.updated_at >= self.changed_since)
        if self.low:
            found.append(runs.c.id >= self.low)
        if self.high:
            found.append(runs.c.id < self.high)
        if self.cause:
            found.append(trouble(self.cause[1]) == self.cause[0])
        return found


def page(
    connection: sa.Connection, which: RunFilter, limit: int | None, after: str | None = None, *, state: bool = True
) -> list[RunRow]:
    """Newest first."""
    query = sa.select(*(WITH_STATE if state else WITHOUT_STATE)).where(*which.where())
    if after:
        query = query.where(runs.c.id < after)
    return [read_run(row) for row in connection.execute(query.order_by(runs.c.id.desc()).limit(limit))]


def count(connection: sa.Connection, which: RunFilter, by: Sequence[str]) -> list[dict[str, Any]]:
    columns = [runs.c[GROUPS[name]] for name in by]
    query = sa.select(*columns, sa.func.count()).select_from(runs).where(*which.where()).group_by(*columns)
    rows = connection.execute(query.order_by(sa.func.count().desc(), *columns))
    return [dict(zip([*by, "count"], row, strict=True)) for row in rows]


def entries(connection: sa.Connection, run_id: str, limit: int | None = None, after: int | None = None) -> list[Entry]:
    query = sa.select(*ENTRY).where(history.c.run_id == run_id, history.c.id > (after or 0))
    return [Entry(*row) for row in connection.execute(query.order_by(history.c.id).limit(limit))]


def was_restarted(connection: sa.Connection, run_id: str) -> bool:
    query = sa.select(history.c.id).where(history.c.run_id == run_id, history.c.outcome == "restarted")
    return connection.execute(query.limit(1)).first() is not None


class ChildSize(NamedTuple):
    """How many bytes a child's result and reason take, and how many its whole row does."""

    id: str
    number: int
    status: str
    outcome: int
    row: int


def _children_of(parent_id: str, visit: int) -> sa.ColumnElement[bool]:
    return sa.and_(runs.c.parent_id == parent_id, runs.c.parent_visit == visit)


def child_sizes(connection: sa.Connection, parent_id: str, visit: int) -> list[ChildSize]:
    """For each of one spawn's children, in order."""
    length = sa.func.length if connection.dialect.name == "sqlite" else sa.func.octet_length
    columns = (runs.c.result, runs.c.state, runs.c.reason, runs.c.context)
    sizes = [sa.func.coalesce(length(sa.cast(column, sa.Text)), 0) for column in columns]
    query = sa.select(runs.c.id, runs.c.child_no, runs.c.status, *sizes)
    rows = connection.execute(query.where(_children_of(parent_id, visit)).order_by(runs.c.child_no))
    return [
        ChildSize(child_id, number, status, (result or state) + reason, result + state + reason + context)
        for child_id, number, status, result, state, reason, context in rows
    ]


def children(connection: sa.Connection, parent_id: str, visit: int, numbers: Sequence[int]) -> list[RunRow]:
    """These children of one spawn, in order. One that has a result is read without its state."""
    state = sa.case((runs.c.result.is_(None), runs.c.state)).label("state")
    query = sa.select(*(state if column is runs.c.state else column for column in WITH_STATE))
    query = query.where(_children_of(parent_id, visit), runs.c.child_no.in_(numbers))
    return [read_run(row) for row in connection.execute(query.order_by(runs.c.child_no))]


def states(connection: sa.Connection, run_ids: Sequence[str]) -> dict[str, str]:
    rows = connection.execute(sa.select(runs.c.id, runs.c.state).where(runs.c.id.in_(run_ids)))
    return {row.id: row.state for row in rows}
