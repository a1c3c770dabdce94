"""The console's reads. Each takes a bounded time, and every `Run` and `HistoryEntry` that it returns is masked."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from orchestrator.authoring.definition import CANVAS, Definition
from orchestrator.client import asking, reading, streams
from orchestrator.client.views import history_entry, with_current_entry
from orchestrator.errors import InvalidInput
from orchestrator.machine import position
from orchestrator.runtime.engine import Engine
from orchestrator.snapshots import HistoryEntry, Run, RunUpdate
from orchestrator.validation import one_of
from orchestrator_stores import pipelines
from orchestrator_stores.enums import LIVE, Status
from orchestrator_stores.messages import inbox
from orchestrator_stores.records import NO_VISIT, RunRow
from orchestrator_stores.reports import browsing as store
from orchestrator_stores.runs import interventions
from orchestrator_stores.runs.queries import Cutoffs, RunFilter

WINDOW = 1000  # rows of one index range that a search reads
COUNT_WINDOW = 10_000  # and that the overview counts
SCAN_WINDOW = 200_000  # runs that the search box reads where no index helps
_LARGEST_CHILD_STATE = 65_536  # a run's page is read again every few seconds
PERIODS = {"15m": 900, "1h": 3600, "24h": 86400, "7d": 7 * 86400, "30d": 30 * 86400}
_COLUMNS = {"flow": "flow", "step": "step", "error": "error_type", "hero": "hero_id", "key": "run_key"}
FILTERS = (*_COLUMNS, "hero_type", "status", "cause", "id", "within", "from", "until")
STATUSES = {"live": LIVE, **{status.value: (status,) for status in Status}}
CAUSES = {"purpose": "Paused on purpose", "late": "Overdue", "long": "Running for long", "unknown": "Code missing"}
LATE = timedelta(seconds=60)
_ID_PREFIX = re.compile(r"[0-9a-f-]{1,36}")


def cutoffs(engine: Engine, now: datetime) -> Cutoffs:
    return Cutoffs(due=now - LATE, claimed=now - timedelta(seconds=engine.settings.long_step))


def to_filter(engine: Engine, given: Mapping[str, str], before: str | None = None) -> RunFilter:
    """`given` has some of `FILTERS`, as text. `before` is an id, or the beginning of one."""
    now = engine.database.estimate()
    for name, choices in (("status", STATUSES), ("cause", CAUSES), ("within", PERIODS)):
        if name in given:
            one_of(given[name], choices, name, InvalidInput)
    lows, highs = [], []
    if "within" in given:
        lows.append(store.first_id_at(now - timedelta(seconds=PERIODS[given["within"]])))
    if "from" in given:
        lows.append(store.first_id_at(_moment(given["from"])))
    if "until" in given:
        highs.append(store.first_id_at(_moment(given["until"])))
    if "id" in given:
        lows.append(_id_prefix(given["id"]))
        highs.append(lows[-1] + "g")
    if before:
        highs.append(_id_prefix(before))
    texts: dict[str, Any] = {column: given.get(name) for name, column in _COLUMNS.items()}
    return RunFilter(
        **texts,
        hero_type=given.get("hero_type"),
        statuses=STATUSES.get(given.get("status", ""), ()),
        cause=(given["cause"], cutoffs(engine, now)) if "cause" in given else None,
        low=max(lows, default=None),
        high=min(highs, default=None),
    )


def _moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidInput(f"{text!r} is not a time. Write it as 2030-01-31T09:30, in UTC.") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _id_prefix(text: str) -> str:
    if not _ID_PREFIX.fullmatch(text.lower()):
        raise InvalidInput(f"{text[:80]!r} is not the beginning of a run's id.")
    return text.lower()


def rows(engine: Engine, ids: Sequence[str], *, state: bool = False) -> list[RunRow]:
    """Newest first. They are not masked: show them through `masked`."""
    with engine.database.connect() as connection:
        return store.read_runs(connection, ids, state=state)


def masked(engine: Engine, stateless: Sequence[RunRow]) -> list[Run]:
    """Masking needs the state, to know what to look for in a key or a reason, so this reads it where it matters."""
    runs = reading.snapshots(engine, stateless)
    if private := [run.id for run in runs if run.redacted]:
        whole = {run.id: run for run in reading.snapshots(engine, rows(engine, private, state=True))}
        runs = [whole.get(run.id, run) for run in runs if run.id in whole or not run.redacted]
    return [run.masked() for run in runs]


def runs(engine: Engine, ids: Sequence[str]) -> list[Run]:
    return masked(engine, rows(engine, ids))


def search(engine: Engine, which: RunFilter, limit: int) -> store.Found:
    most = COUNT_WINDOW if which.cause else WINDOW  # as many as the overview read to count them
    with engine.database.connect() as connection:
        return store.search(connection, which, limit, most)


def scan(
    engine: Engine, id_end: str | None, names: list[str], heroes: list[tuple[str, str]], limit: int, before: str | None
) -> tuple[list[str], str | None]:
    """The ids of runs that no index finds, and where a further scan can go on."""
    high = _id_prefix(before) if before else None
    with engine.database.connect() as connection:
        return store.scan(connection, id_end, names, heroes, limit, high, SCAN_WINDOW)


def latest(engine: Engine, flow: str, limit: int) -> list[Run]:
    with engine.database.connect() as connection:
        found = store.latest_runs(connection, flow, limit)
    return masked(engine, found)


def hero_types(engine: Engine, hero_id: str) -> list[str]:
    with engine.database.connect() as connection:
        return store.hero_types(connection, hero_id, WINDOW)


def flow_names(engine: Engine) -> list[str]:
    known = [definition.name for definition in engine.registry.known()]
    with engine.database.connect() as connection:
        return sorted({*known, *store.flow_names(connection)}, key=str.casefold)


def pipeline_ids(engine: Engine) -> list[str]:
    """It works without the `pipelines` extra."""
    with engine.database.connect() as connection:
        return [row.id for row in pipelines.read_all(connection)]


def definition_of(engine: Engine, run: Run) -> Definition | None:
    """None for a canvas, whose steps are each run's own."""
    if run.flow.startswith(CANVAS):
        return None
    found = (source(run.flow, run.version) for source in engine.registry.sources)
    return next(filter(None, found), None) or engine.registry.get(run.flow)


class RunDetail(NamedTuple):
    """One run with a page of its history. `row` is not masked, and is for working out what to show.

    `earliest` and `latest` say whether the page reaches that end of the history. `answers` counts the signals that the
    run has been sent, `signals` names those that this visit still takes, and `handled` those that handlers do.
    """

    run: Run
    row: RunRow
    definition: Definition | None
    entries: list[HistoryEntry]
    earliest: bool
    latest: bool
    attempts: list[store.AttemptGroup]
    last_entry: int
    answers: int
    signals: list[str]
    restarted: bool
    handled: list[str]


def last_entry(engine: Engine, run_id: str) -> int:
    """The id of the run's newest history entry. Read it before the run, so that it is never newer than that."""
    with engine.database.connect() as connection:
        return interventions.last_entry_ids(connection, [run_id]).get(run_id, 0)


def detail(engine: Engine, run_id: str, limit: int, before: int | None, after: int | None) -> RunDetail:
    """The page has the entries next to one of the two ids, or else the latest."""
    # Forms send these back, so they are read first: they must never be newer than what the page shows.
    with engine.database.connect() as connection:
        answers = inbox.count_signals(connection, run_id)
    newest = last_entry(engine, run_id)
    row = reading.load(engine, run_id)
    with engine.database.connect() as connection:
        found = store.entries(connection, run_id, limit + 1, before, after)
        attempts = store.attempt_groups(connection, run_id)
    if after is None:
        page, earliest, latest = found[-limit:], len(found) <= limit, before is None
    else:
        page, earliest, latest = found[:limit], after == 0, len(found) <= limit
    entries = [history_entry(entry) for entry in page]
    run = reading.snapshots(engine, [row])[0]
    entries = run.masked_history(with_current_entry(row, entries) if latest else entries)
    awaited = [name for name, mailbox in row.wait.awaits.items() if mailbox or name not in row.wait.unread]
    signals = [name for name in awaited if position.takes(row, name, row.visit)]
    definition, restarted = engine.registry.find_or_described(row), row.status.ended and _was_restarted(engine, run_id)
    for_handlers = [name for name in definition.handlers if name in definition.signals] if definition else []
    handled = [name for name in for_handlers if position.takes(row, name, NO_VISIT)]
    shown = run.masked()
    return RunDetail(
        shown, row, definition, entries, earliest, latest, attempts, newest, answers, signals, restarted, handled
    )


class Answer(NamedTuple):
    """What has become of a signal: "used", "rejected", "unused" or "waiting". `value` is the reply or the reason."""

    state: str
    value: Any


def answer(engine: Engine, run_id: str, message_id: int) -> Answer | None:
    """None if the run was sent no such signal."""
    with engine.database.connect() as connection:
        found = inbox.answer(connection, message_id, None)
    if found is None or found.run_id != run_id:
        return None
    state = found.state if found.state in ("used", "rejected", "unused") else "waiting"
    return Answer(state, asking.masked(engine, run_id, json.loads(found.reply)) if found.reply else None)


class StreamTail(NamedTuple):
    """The latest items that count, and the cursor that goes on from them. `cut` if there are earlier ones."""

    items: list[RunUpdate]
    cursor: str
    cut: bool


def stream_tail(engine: Engine, run_id: str, most: int) -> StreamTail | None:
    """Those of the last `most` items that no retry has voided. None if the run has emitted nothing."""
    with engine.database.connect() as connection:
        first = store.first_of_last_items(connection, run_id, most)
    if first is None:
        return None
    cursor = streams.Place(run_id, first.visit, first.after_entry, first.position - 1).cursor
    items: list[RunUpdate] = []
    with contextlib.suppress(TimeoutError):
        # Any number of steps may lie between two items.
        for update in itertools.islice(streams.watch(engine, run_id, cursor, 0), 10 * most):
            cursor = update.cursor
            if update.kind == "emit":
                items.append(update)
            elif update.kind == "retry":
                del items[max(len(items) - update.value["void"], 0) :]
    return StreamTail(items[-most:], cursor, first.position > 1 or len(items) > most)


def _was_restarted(engine: Engine, run_id: str) -> bool:
    with engine.database.connect() as connection:
        return bool(interventions.restarted(connection, [run_id]))


def restarted_instead(engine: Engine, run: RunRow) -> RunRow | None:
    """The highest ancestor that stopped at, or still waits at, the spawn that this run comes from."""
    ancestor = None
    while run.parent_id:
        parent = next(iter(rows(engine, [run.parent_id])), None)
        if parent is None or parent.status is Status.FINISHED:
            break
        stopped_at = parent.cleanup.ending.place.visit if parent.cleanup.ending else parent.visit
        group = parent.related.child_group
        if parent.flow.startswith(CANVAS) and group and stopped_at == group.visit + 1:
            stopped_at = group.visit  # a canvas learns of a member's failure in the step after the spawn
        if stopped_at != run.parent_visit:
            break
        ancestor = run = parent
        if not parent.status.ended:
            break
    return ancestor


def children(
    engine: Engine, parent_id: str, visit: int, status: str | None, start: int, limit: int
) -> tuple[dict[str, int], list[tuple[int | None, Run]]]:
    """One spawn's counts by status, and a page of its children with their numbers."""
    counts, page = children_with_rows(engine, parent_id, visit, status, start, limit)
    return counts, [(row.child_no, run) for row, run in page]


def children_with_rows(
    engine: Engine, parent_id: str, visit: int, status: str | None, start: int, limit: int
) -> tuple[dict[str, int], list[tuple[RunRow, Run]]]:
    """The rows are not masked. A large state is left out."""
    with engine.database.connect() as connection:
        page = store.children(connection, parent_id, visit, status, min(start, 2**31 - 1), limit)
        counts = store.child_counts(connection, parent_id, visit)
        small = store.read_small_runs(connection, [row.id for row in page], _LARGEST_CHILD_STATE)
    shown = {run.id: run.masked() for run in reading.snapshots(engine, small)}
    shown |= {run.id: run for run in masked(engine, [row for row in page if row.id not in shown])}
    return counts, [(row, shown[row.id]) for row in page if row.id in shown]
