"""The console's reads. Each walks a bounded stretch of one index, so none slows as runs pile up.

An index range is the rows that share an index's leading columns, in the order of their ids. `most` is how many rows
of one range a function reads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from orchestrator_stores.columns import MYSQL
from orchestrator_stores.db.schema import history, runs, streams
from orchestrator_stores.enums import ENDED, LIVE, Status
from orchestrator_stores.records import NAME_LENGTH, NO_VISIT, Entry, RunRow
from orchestrator_stores.runs.queries import ENTRY, Cutoffs, RunFilter, trouble
from orchestrator_stores.runs.rows import WITH_STATE, WITHOUT_STATE, read_run

HISTORY_WINDOW = 50_000
MOST_FLOWS = 500

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_IndexRange = dict[str, str]
_INDEXED = ("hero_id", "run_key", "error_type", "step", "flow")  # the most selective first


def first_id_at(moment: datetime) -> str:
    """Text that sorts just before the id of every run started at or after this time."""
    digits = f"{max((moment - _EPOCH) // timedelta(milliseconds=1), 0):012x}"
    return f"{digits[:8]}-{digits[8:]}"


def _walk(
    connection: sa.Connection,
    table: sa.Table,
    index_range: _IndexRange,
    columns: Sequence[Any],
    limit: int,
    low: Any = None,
    high: Any = None,
    *,
    oldest: bool = False,
) -> sa.Select[Any]:
    """The range's newest (or oldest) rows with `low <= id < high`."""
    equal, order = [table.c[name] == value for name, value in index_range.items()], [table.c.id]
    if index_range and connection.dialect.name == "postgresql":
        # Given `=`, the planner may walk the primary key and filter, which reads the whole table when the matches
        # are old. It takes `= ANY` for no constant, so only the range's own index gives this order.
        name, value = next(iter(index_range.items()))
        equal[0] = table.c[name] == sa.any_(postgresql.array([value]))
        order.insert(0, table.c[name])
    query = sa.select(*columns).where(*equal).limit(limit)
    if low is not None:
        query = query.where(table.c.id >= low)
    if high is not None:
        query = query.where(table.c.id < high)
    if index_range and connection.dialect.name in MYSQL:
        index = next(index for index in table.indexes if index.columns.keys() == [*index_range, "id"])
        query = query.with_hint(table, f"FORCE INDEX ({index.name})")
    return query.order_by(*(key if oldest else key.desc() for key in order))


class Found(NamedTuple):
    """`ids` are newest first and leave out no match down to `resume`, where a further search can go on.

    `count` is of all the matches seen, and is a lower bound unless `exact`.
    """

    ids: list[str]
    resume: str | None
    count: int  # type: ignore[assignment]
    exact: bool


def _index_ranges(which: RunFilter) -> tuple[list[_IndexRange], list[sa.ColumnElement[bool]]]:
    """The ranges of the most selective index, and what is left to check in their rows."""
    leading = next(({name: getattr(which, name)} for name in _INDEXED if getattr(which, name)), {})
    rest = replace(which, low=None, high=None)
    if which.hero_id or which.run_key or not (leading or which.statuses):  # their indexes have no status
        return [leading], rest.where()
    ranges = [{**leading, "status": str(status)} for status in which.statuses or Status]
    return ranges, replace(rest, statuses=(), **dict.fromkeys(leading)).where()


def search(connection: sa.Connection, which: RunFilter, limit: int, most: int) -> Found:
    ranges, rest = _index_ranges(which)
    hit = (sa.case((sa.and_(*rest), 1), else_=0) if rest else sa.literal_column("1")).label("hit")
    ids: list[str] = []
    count, edges = 0, []
    for index_range in ranges:
        window = _walk(connection, runs, index_range, [runs.c.id, hit], most + 1, which.low, which.high).subquery()
        totals = sa.select(sa.func.count(), sa.func.sum(window.c.hit), sa.func.min(window.c.id))
        read, hits, edge = connection.execute(totals).one()
        count += min(int(hits or 0), most)
        if read > most:
            edges.append(edge)
        if hits and rest:
            query = sa.select(window.c.id).where(window.c.hit == 1).order_by(window.c.id.desc()).limit(limit + 1)
            ids += connection.execute(query).scalars()
        elif hits:
            query = _walk(connection, runs, index_range, [runs.c.id], limit + 1, which.low, which.high)
            ids += connection.execute(query).scalars()
    # Below the newest edge some range is unread, so a match from another range would come out of order.
    horizon = max(edges, default=None)
    ids = sorted((run_id for run_id in ids if run_id >= (horizon or "")), reverse=True)
    return Found(ids[:limit], ids[limit - 1] if len(ids) > limit else horizon, count, not edges)


def hero_types(connection: sa.Connection, hero_id: str, most: int) -> list[str]:
    """The types of the heroes with this id."""
    window = _walk(connection, runs, {"hero_id": hero_id}, [runs.c.hero_type], most).subquery()
    return sorted(connection.execute(sa.select(window.c.hero_type).distinct()).scalars())


def scan(
    connection: sa.Connection,
    id_end: str | None,
    names: Sequence[str],
    heroes: Sequence[tuple[str, str]],
    limit: int,
    high: str | None,
    most: int,
) -> tuple[list[str], str | None]:
    """The ids that match among `most` runs below `high`, newest first, and where a further scan can go on.

    A run matches if its id ends in `id_end`, or if it has one of the names or heroes in any letter case. A name is a
    hero's id, a key, a step or an error. A hero is a type and an id.
    """

    def same(column: sa.Column[Any], text: str) -> sa.ColumnElement[bool]:
        # SQLite's lower() changes only ASCII letters.
        return sa.or_(sa.func.lower(column) == text.lower(), column.in_([text.upper(), text.title()]))

    columns = (runs.c.hero_id, runs.c.run_key, runs.c.step, runs.c.error_type)
    tests = [same(column, name) for column in columns for name in names]
    tests += [sa.and_(same(runs.c.hero_type, kind), same(runs.c.hero_id, hero)) for kind, hero in heroes]
    if id_end:
        tests.append(runs.c.id.endswith(id_end))
    edge = connection.execute(_walk(connection, runs, {}, [runs.c.id], 1, high=high).offset(most - 1)).scalar()
    query = _walk(connection, runs, {}, [runs.c.id], limit + 1, edge, high).where(sa.or_(*tests))
    ids = list(connection.execute(query).scalars())
    return ids[:limit], ids[limit - 1] if len(ids) > limit else edge


def latest_runs(connection: sa.Connection, flow: str, limit: int) -> list[RunRow]:
    """A flow's newest runs. Unlike a search it counts nothing, so it reads only `limit` rows of each range."""
    ranges = [_walk(connection, runs, {"flow": flow, "status": each.value}, [runs.c.id], limit) for each in Status]
    ids = connection.execute(sa.union_all(*(sa.select(index_range.subquery()) for index_range in ranges))).scalars()
    return read_runs(connection, sorted(ids, reverse=True)[:limit])


def read_runs(connection: sa.Connection, ids: Sequence[str], *, state: bool = False) -> list[RunRow]:
    """Newest first."""
    rows = connection.execute(sa.select(*(WITH_STATE if state else WITHOUT_STATE)).where(runs.c.id.in_(ids)))
    return sorted(map(read_run, rows), key=lambda run: run.id, reverse=True)


def read_small_runs(connection: sa.Connection, ids: Sequence[str], largest: int) -> list[RunRow]:
    """Those of these runs whose state has at most `largest` characters, with their state."""
    text = sa.cast(runs.c.state, sa.Text) if connection.dialect.name == "postgresql" else runs.c.state
    small = sa.func.char_length(text) <= largest
    return [read_run(row) for row in connection.execute(sa.select(*WITH_STATE).where(runs.c.id.in_(ids), small))]


def flow_names(connection: sa.Connection) -> list[str]:
    """One probe of the index for each name, where DISTINCT would read it all."""
    names: list[str] = []
    while len(names) < MOST_FLOWS:
        query = sa.select(runs.c.flow).where(*(runs.c.flow > name for name in names[-1:]))
        name = connection.execute(query.order_by(runs.c.flow).limit(1)).scalar()
        if name is None:
            break
        names.append(name)
    return names


def flow_counts(connection: sa.Connection, flow: str, ended_since: datetime, most: int) -> dict[str, int]:
    """Live runs, and ended ones that started since a time, by status. A count stops past `most`."""
    counts = []
    for status in (*LIVE, *ENDED):
        low = first_id_at(ended_since) if status.ended else None
        index_range = _walk(connection, runs, {"flow": flow, "status": status.value}, [runs.c.id], most + 1, low)
        counts.append(sa.select(sa.func.count()).select_from(index_range.subquery()).scalar_subquery())
    return dict(zip(map(str, (*LIVE, *ENDED)), connection.execute(sa.select(*counts)).one(), strict=True))


class RunGroup(NamedTuple):
    """Live runs of one flow and status that stand alike. `error_type` is what paused them, if an error did.

    `trouble` is "purpose", "late", "long", "unknown" or "none".
    """

    step: str
    error_type: str | None
    trouble: str
    size: int
    since: datetime
    oldest_id: str


def run_groups(connection: sa.Connection, flow: str, status: str, cutoffs: Cutoffs, most: int) -> list[RunGroup]:
    """Among the range's oldest `most` runs, since those are the ones that are stuck."""
    # A run that waits to retry has an error too, and is not stuck for that.
    error = sa.case((runs.c.status == Status.PAUSED.value, runs.c.error_type)).label("error_type")
    columns = [runs.c.step, error, trouble(cutoffs).label("trouble"), runs.c.updated_at, runs.c.id]
    window = _walk(connection, runs, {"flow": flow, "status": status}, columns, most, oldest=True).subquery()
    alike = [window.c.step, window.c.error_type, window.c.trouble]
    query = sa.select(*alike, sa.func.count(), sa.func.min(window.c.updated_at), sa.func.min(window.c.id))
    return list(map(RunGroup._make, connection.execute(query.group_by(*alike))))


def entries(
    connection: sa.Connection, run_id: str, limit: int, before: int | None = None, after: int | None = None
) -> list[Entry]:
    """The entries next to one of the two ids, or else the latest; oldest first."""
    low = None if after is None else after + 1
    query = _walk(connection, history, {"run_id": run_id}, ENTRY, limit, low, before, oldest=after is not None)
    return sorted((Entry(**row) for row in connection.execute(query).mappings()), key=lambda entry: entry.id or 0)


class AttemptGroup(NamedTuple):
    """Attempts that ended alike. `source` is the step before, for those that began a visit.

    `handled` is the beginning of a handler's `detail`, which names its message.
    """

    step: str
    hook: str | None
    outcome: str
    source: str | None
    handled: str | None
    size: int
    first_id: int
    last_id: int
    last_visit: int


def attempt_groups(connection: sa.Connection, run_id: str) -> list[AttemptGroup]:
    """The path that a run took, summed up from its latest `HISTORY_WINDOW` entries."""
    columns = [history.c[name] for name in ("id", "kind", "step", "visit", "hook", "outcome")]
    # A rejection's reason may differ each time, and would make a group of each.
    is_handled = sa.and_(history.c.hook == "handler", history.c.outcome != "rejected")
    handled = sa.case((is_handled, sa.func.substr(history.c.detail, 1, 2 * NAME_LENGTH + 2))).label("handled")
    window = _walk(connection, history, {"run_id": run_id}, [*columns, handled], HISTORY_WINDOW).subquery()
    step_before, visit_before = (sa.func.lag(window.c[name]).over(order_by=window.c.id) for name in ("step", "visit"))
    source = sa.case((visit_before != window.c.visit, step_before)).label("source")
    moves = sa.or_(window.c.kind == "attempt", window.c.outcome == "skipped")
    path = sa.select(*window.c, source).where(moves).subquery()
    alike = [path.c.step, path.c.hook, path.c.outcome, path.c.source, path.c.handled]
    totals = [sa.func.count(), sa.func.min(path.c.id), sa.func.max(path.c.id), sa.func.max(path.c.visit)]
    query = sa.select(*alike, *totals).group_by(*alike)
    return sorted((AttemptGroup(*row) for row in connection.execute(query)), key=lambda group: group.first_id)


def children(
    connection: sa.Connection, parent_id: str, visit: int, status: str | None, start: int, limit: int
) -> list[RunRow]:
    """Children of one spawn, leaving out the first `start` that match. A spawn's size is limited, so this is too."""
    query = sa.select(*WITHOUT_STATE).where(runs.c.parent_id == parent_id, runs.c.parent_visit == visit)
    if status:
        # As an expression, so that no planner starts from the index of every run with this status.
        query = query.where(sa.func.lower(runs.c.status) == status)
    # An undo run has the number of the child that it undoes, so theirs have gaps and repeats.
    query = query.offset(start) if status or visit == NO_VISIT else query.where(runs.c.child_no >= start)
    order = [runs.c.child_no, runs.c.id] if visit == NO_VISIT else [runs.c.child_no]
    return [read_run(row) for row in connection.execute(query.order_by(*order).limit(limit))]


def child_counts(connection: sa.Connection, parent_id: str, visit: int) -> dict[str, int]:
    query = sa.select(runs.c.status, sa.func.count()).where(runs.c.parent_id == parent_id)
    rows = connection.execute(query.where(runs.c.parent_visit == visit).group_by(runs.c.status))
    return {row[0]: row[1] for row in rows}


class ItemPlace(NamedTuple):
    """Where an emitted item stands: its visit, the attempt before its own, and its number in the stream."""

    visit: int
    after_entry: int
    position: int


def first_of_last_items(connection: sa.Connection, run_id: str, most: int) -> ItemPlace | None:
    """The oldest of a stream's newest `most` items. None if the run has emitted nothing."""
    mine = streams.c.run_id == run_id
    newest = connection.execute(sa.select(sa.func.max(streams.c.position)).where(mine)).scalar()
    if newest is None:
        return None
    query = sa.select(streams.c.visit, streams.c.after_entry, streams.c.position).where(mine)
    row = connection.execute(query.where(streams.c.position == max(newest - most + 1, 1))).first()
    return ItemPlace(*row) if row else None
