"""Reads runs for people and applications."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Any, NamedTuple, TypedDict
from uuid import UUID

from orchestrator import validation
from orchestrator.authoring.result_types import result_type_of
from orchestrator.client import waiting
from orchestrator.client.views import history_entry, snapshot, with_current_entry
from orchestrator.durations import Duration, seconds
from orchestrator.errors import InvalidInput, RunCancelled, RunFailed, RunNotFound, RunPaused, nearest
from orchestrator.machine.decide import decide
from orchestrator.machine.inputs import Delivered
from orchestrator.runtime import stalls
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.transactions import UnitOfWork, started_here, viewing
from orchestrator.snapshots import HistoryEntry, Run
from orchestrator.validation import one_of, whole
from orchestrator_stores.application.callers import off_the_loop
from orchestrator_stores.enums import InboxKind, Status
from orchestrator_stores.messages import inbox
from orchestrator_stores.records import RunRow
from orchestrator_stores.runs import checkpoints, queries


class Filters(TypedDict, total=False):
    """Which runs. `error` is an exception's class or name; `since` keeps those that changed at or after a time."""

    flow: str | type | None
    status: str | Iterable[str] | None
    step: str | None
    hero: Any
    key: Any
    parent: str | Run | None
    error: str | type[BaseException] | None
    since: datetime | Duration | None


def run_id_of(run: Any) -> str:
    try:
        return str(UUID(str(run.id if isinstance(run, Run) else run).strip()))
    except ValueError:
        raise not_found(run) from None


def not_found(run_id: Any) -> RunNotFound:
    return RunNotFound(f"There is no run {str(run_id)[:80]!r}. It may have been pruned, or its start not committed.")


def load(engine: Engine, run_id: Any, *, state: bool = True) -> RunRow:
    with engine.database.connect() as connection:
        run = checkpoints.read(connection, run_id_of(run_id), state=state)
    if run is None:
        raise not_found(run_id_of(run_id))
    return run


def as_left(engine: Engine, unit: UnitOfWork, run_id: str) -> RunRow | None:
    """The run with its state, as it will be once the actions that the caller's transaction holds are delivered."""
    run = unit.latest(lambda connection: checkpoints.read(connection, run_id, state=True))
    if run is None or not unit.joined:
        return run
    own = [message for message in inbox.undelivered(unit.connection, run_id) if message.kind is InboxKind.ACTION]
    if not own:
        return run
    return decide(run, Delivered(own), engine.database.estimate(), engine.rules, engine.registry.find_exact(run)).run


def get(engine: Engine, run_id: Any, session: Any = None) -> Run:
    with viewing(engine, session) as view:
        run = as_left(engine, view, run_id_of(run_id))
    if run is None:
        raise not_found(run_id_of(run_id))
    return snapshots(engine, [run])[0]


def snapshots(engine: Engine, runs: Sequence[RunRow]) -> list[Run]:
    off_the_loop(lambda: stalls.explain_on_reading(engine, runs))
    return [snapshot(run, engine.registry.redacted(run.flow)) for run in runs]


def to_filter(engine: Engine, given: Filters) -> queries.RunFilter:
    for name in given:
        if name not in Filters.__annotations__:
            raise InvalidInput(f"Runs cannot be filtered by {name!r}.{nearest(name, Filters.__annotations__)}")
    flow, status, error, since = (given.get(name) for name in ("flow", "status", "error", "since"))
    wanted: Any = [status] if isinstance(status, str) else status
    statuses = list(wanted or ())
    for each in statuses:
        one_of(each, [status.value for status in Status], "status", InvalidInput)
    if isinstance(since, datetime) and since.utcoffset() is None:
        raise InvalidInput("since is a datetime without a time zone. Give it a tzinfo, such as UTC.")
    if since is not None and not isinstance(since, datetime):
        since = off_the_loop(engine.database.now) - timedelta(seconds=seconds(since, "since"))
    hero = None if given.get("hero") is None else engine.integration.identify(given["hero"])
    texts: dict[str, Any] = {
        "flow": engine.registry.of_class(flow).name if isinstance(flow, type) else flow,
        "step": given.get("step"),
        "error_type": error.__name__ if isinstance(error, type) else error,
        "run_key": given.get("key"),
    }
    texts = {name: validation.key(text, name) for name, text in texts.items() if text is not None}
    return queries.RunFilter(
        **texts,
        hero_type=hero.type if hero else None,
        hero_id=hero.id if hero else None,
        parent_id=None if given.get("parent") is None else run_id_of(given["parent"]),
        statuses=statuses,
        changed_since=since,
        tenant=engine.integration.schema_map(None, given.get("hero")),
    )


def runs(engine: Engine, given: Filters, limit: int | None, after: Any, session: Any = None) -> list[Run]:
    which = to_filter(engine, given)
    limit = None if limit is None else whole(limit, 0, "limit", InvalidInput)
    with viewing(engine, session) as view:
        found = queries.page(view.connection, which, limit, None if after is None else run_id_of(after))
    return snapshots(engine, found)


def count(engine: Engine, given: Filters, by: Sequence[str], session: Any = None) -> list[dict[str, Any]]:
    by = [by] if isinstance(by, str) else list(dict.fromkeys(by))
    for name in by:
        one_of(name, queries.GROUPS, "A group", InvalidInput)
    which = to_filter(engine, given)
    with viewing(engine, session) as view:
        return queries.count(view.connection, which, by)


def history(
    engine: Engine, run_id: Any, limit: int | None, after: int | None, session: Any = None
) -> list[HistoryEntry]:
    limit = None if limit is None else whole(limit, 0, "limit", InvalidInput)
    run_id = run_id_of(run_id)
    with viewing(engine, session) as view:
        run = checkpoints.read(view.connection, run_id)
        if run is None:
            raise not_found(run_id)
        entries = queries.entries(view.connection, run_id, limit, after)
    found = [history_entry(entry) for entry in entries]
    return found if len(found) == limit else with_current_entry(run, found)


def patience(timeout: Duration | None) -> float:
    return math.inf if timeout is None else seconds(timeout, "timeout")


def timed_out(engine: Engine, run_id: str) -> TimeoutError:
    """The error for a wait that is over. It says where the run is, and why."""
    run = snapshots(engine, [load(engine, run_id)])[0].masked()
    parts = (f"Run {run.id} is still {run.status} at {run.step}.", run.reason, engine.environment.timeout_advice)
    return TimeoutError(" ".join(part for part in parts if part))


def refuse_uncommitted(engine: Engine, run_id: str) -> None:
    if started_here(engine, run_id):
        raise RunNotFound(f"Run {run_id} cannot begin until its start is committed. Wait for it after that.")


class _Stopped(NamedTuple):
    run: Run
    result: str | None  # what `ctx.finish` was given, as JSON text


def result(engine: Engine, given: Any, timeout: Duration | None) -> Any:
    run_id = run_id_of(given)
    stopped = waiting.until(engine, run_id, partial(_if_stopped, engine, run_id), patience(timeout), strict=True)
    if stopped is None:
        raise timed_out(engine, run_id)
    return _result_of(engine, stopped, typed=isinstance(given, Run))


async def aresult(engine: Engine, given: Any, timeout: Duration | None) -> Any:
    run_id = run_id_of(given)
    stopped = await waiting.auntil(engine, run_id, partial(_if_stopped, engine, run_id), patience(timeout), strict=True)
    if stopped is None:
        raise await waiting.aread(engine, partial(timed_out, engine, run_id))
    return _result_of(engine, stopped, typed=isinstance(given, Run))


def _if_stopped(engine: Engine, run_id: str) -> _Stopped | None:
    refuse_uncommitted(engine, run_id)
    # The state may be large, so it is read only at the end. By then a paused run may have been resumed.
    for state in (False, True):
        run = load(engine, run_id, state=state)
        if not run.status.ended and run.status is not Status.PAUSED:
            return None
    return _Stopped(snapshots(engine, [run])[0], run.result)


def _result_of(engine: Engine, stopped: _Stopped, *, typed: bool) -> Any:
    run = stopped.run
    if run.status is Status.FINISHED:
        definition = engine.registry.flows.get(run.flow)
        declared = result_type_of(definition.source) if typed and definition else None
        return declared.load(stopped.result, f"The result of run {run.id}") if declared else run.result
    error = {Status.FAILED: RunFailed, Status.CANCELLED: RunCancelled, Status.PAUSED: RunPaused}[run.status]
    raise error(
        f"Run {run.id} of {run.flow} {'has' if error is RunFailed else 'is'} {run.status}: {run.masked().reason}", run
    )
