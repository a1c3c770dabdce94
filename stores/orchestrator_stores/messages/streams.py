"""What steps emit, and how far runs have come, for those who wait for them.

An item is inserted under a shared lock on its run, on condition that the attempt's fence still holds. An attempt's
entry in the history is written with the next fence. So all of an attempt's items are committed before its entry, and
what one statement reads of both is the beginning of what any later one will.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from orchestrator_stores.db.schema import history, runs, streams
from orchestrator_stores.records import RunRow

_IDS_PER_QUERY = 1000  # Oracle takes no more
_RUN = sa.bindparam("run", type_=runs.c.id.type)
_IS_ATTEMPT = history.c.kind == sa.literal_column("'attempt'")
_ZERO: sa.ColumnClause[int] = sa.literal_column("0")
_PAGE = 200


class Mark(NamedTuple):
    """How far a run has come. `emitted` is the position of its newest item, if that was asked for."""

    revision: int
    emitted: int | None
    parent_id: str | None


def marks(connection: sa.Connection, run_ids: Sequence[str], *, with_streams: bool) -> dict[str, Mark]:
    """The marks of those of these runs that exist."""
    newest = sa.select(sa.func.max(streams.c.position)).where(streams.c.run_id == runs.c.id).scalar_subquery()
    query = sa.select(runs.c.id, runs.c.revision, newest if with_streams else sa.null(), runs.c.parent_id)
    found: dict[str, Mark] = {}
    for first in range(0, len(run_ids), _IDS_PER_QUERY):
        rows = connection.execute(query.where(runs.c.id.in_(run_ids[first : first + _IDS_PER_QUERY])))
        found |= {row[0]: Mark(*row[1:]) for row in rows}
    return found


class End(NamedTuple):
    """The position of a run's newest item, and the id of its newest attempt in the history. Each is 0 without one."""

    position: int
    entry: int


_END = sa.select(
    sa.select(sa.func.max(streams.c.position)).where(streams.c.run_id == _RUN).scalar_subquery(),
    sa.select(sa.func.max(history.c.id)).where(history.c.run_id == _RUN, _IS_ATTEMPT).scalar_subquery(),
)

FirstRow = Callable[[Any, dict[str, Any]], Any]  # runs a statement with these values


def end_of(first_row: FirstRow, run_id: str) -> End:
    position, entry = first_row(_END, {"run": run_id})
    return End(position or 0, entry or 0)


def _given(name: str) -> sa.BindParameter[Any]:
    return sa.bindparam(f"item_{name}", type_=streams.c[name].type)


@functools.cache
def _appending(postgres: bool) -> Any:
    names = ("position", "after_entry", "step", "visit", "task_id", "value")
    given = [sa.cast(_given(name), streams.c[name].type) if postgres else _given(name) for name in names]
    mine = sa.select(runs.c.id, *given).where(runs.c.id == _RUN, runs.c.fence == sa.bindparam("fence"))
    insert = streams.insert().from_select(["run_id", *names], mine.with_for_update(read=True))
    return insert.returning(streams.c.position) if postgres else insert


def append(first_row: FirstRow, run: RunRow, after: End, value: str, *, postgres: bool) -> None:
    """Add the item that follows `after`, unless the attempt has been taken over. Raises if there is one already."""
    item = {"position": after.position + 1, "after_entry": after.entry, "step": run.step, "visit": run.visit}
    item |= {"task_id": run.celery_task_id, "value": value}
    values = {f"item_{name}": each for name, each in item.items()}
    first_row(_appending(postgres), {"run": run.id, "fence": run.fence, **values})


class Line(NamedTuple):
    """An item, an entry of the history, or the run's own row. `source` is "item", the entry's kind, or "run"."""

    source: str
    visit: int
    entry: int  # an entry's id; for an item, that of the attempt before its own
    position: int  # of an item; for the run, its fence
    step: str
    task_id: str | None
    value: str | None  # an item's JSON
    outcome: str | None  # for the run, its status
    error_type: str | None


def _first(query: Any, order: sa.Column[Any]) -> sa.Select[Any]:
    named = (column.label(name) for column, name in zip(query.selected_columns, Line._fields, strict=True))
    return sa.select(query.with_only_columns(*named).order_by(order).limit(_PAGE).subquery())


def _lines() -> sa.CompoundSelect[Any]:
    item, entry, null = streams.c, history.c, sa.null
    items: Any = sa.select(
        *(sa.literal_column("'item'"), item.visit, item.after_entry, item.position, item.step, item.task_id),
        *(item.value, null(), null()),
    ).where(item.run_id == _RUN, item.position > sa.bindparam("position"))
    # Only attempts are sure to commit in the order of their ids. The others serve to show that a visit took place.
    wanted = sa.or_(_IS_ATTEMPT, entry.visit > sa.bindparam("visit"))
    entries = sa.select(
        *(entry.kind, entry.visit, entry.id, _ZERO, entry.step, entry.task_id),
        *(null(), entry.outcome, entry.error_type),
    ).where(entry.run_id == _RUN, entry.id > sa.bindparam("entry"), wanted)
    run: Any = sa.select(
        *(sa.literal_column("'run'"), runs.c.visit, _ZERO, runs.c.fence, runs.c.step, null()),
        *(null(), runs.c.status, null()),
    ).where(runs.c.id == _RUN)
    return sa.union_all(_first(items, item.position), _first(entries, entry.id), run)


_LINES = _lines()


def page(connection: sa.Connection, run_id: str, visit: int, entry: int, position: int) -> list[Line] | None:
    """What follows this visit, attempt and item, in order. The run's row ends the last page. None without a run."""
    rows = connection.execute(_LINES, {"run": run_id, "visit": visit, "entry": entry, "position": position})
    lines = sorted(map(Line._make, rows), key=lambda line: (line.source == "run", *line[1:4]))
    return lines[:_PAGE] if lines and lines[-1].source == "run" else None


def count_emitted(connection: sa.Connection, run_id: str, after_entry: int, task_id: str | None) -> int:
    """How many items the attempt with this task emitted, after the attempt `after_entry`."""
    mine = (streams.c.run_id == run_id, streams.c.after_entry == after_entry, streams.c.task_id == task_id)
    return connection.execute(sa.select(sa.func.count()).where(*mine)).scalar_one()
