"""Makes the row of a new run."""

from __future__ import annotations

import contextlib
from datetime import datetime, timedelta
from typing import Any

from orchestrator import validation
from orchestrator.authoring.definition import Definition, NewRun
from orchestrator.durations import moment
from orchestrator.errors import InvalidInput
from orchestrator.machine.beginning import first
from orchestrator.runtime import topics
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.publishing import message_for
from orchestrator_stores.columns import digest
from orchestrator_stores.engine_state import Branch, Debounce, KeyOrigin, Overrides, StartOptions
from orchestrator_stores.enums import Phase, Status
from orchestrator_stores.records import RunRow
from orchestrator_stores.runs import backlog
from orchestrator_tasks import headers


def new_run(
    engine: Engine,
    new: NewRun,
    now: datetime,
    *,
    hero_model: str | None = None,
    exclusive: bool = False,
    origin: KeyOrigin | None = None,
    batch: str | None = None,
    branch: Branch | None = None,
    debounce: Debounce | None = None,
    **fields: Any,
) -> RunRow:
    """`fields` are those of `RunRow`, such as the hero's. `batch` names the spawn or `start_many` that makes it."""
    definition, run_id = new.definition, fields.pop("id", None) or validation.new_run_id()
    options = StartOptions(origin=origin, exclusive=exclusive, hero_model=hero_model, reports_end=new.reports_end)
    options.branch, options.debounce = branch, debounce
    redacted = tuple(sorted({*definition.redacted, *new.redacted}))
    if redacted or new.queue or new.timeout or new.label:
        options.overrides = Overrides(queue=new.queue, timeout=new.timeout, label=new.label, redacted=redacted)
    step = new.step or definition.first
    defaults = {"version": definition.version, "step": step, "root_id": run_id, "priority": new.priority}
    fields = {**defaults, "options": options, **fields}
    run = RunRow(run_id, definition.name, queue="", created_at=now, updated_at=now, state=new.state, **fields)
    run.due_at = now if new.delay is None else moment(new.delay, now, "delay")
    engine.observers.starting(run)
    placed = first(run, now, engine.rules, definition)
    if arrival := arrival_of(placed, definition, now):
        placed = first(run, now, engine.rules, definition, arrival)
    if definition.handler_events:
        _subscribe_handlers(placed, definition)
    if "headers" not in fields:  # a child or a restart inherits them
        placed.headers = _starting_headers(engine, placed)
    placed.headers = headers.merged(placed.headers, headers.decode(new.headers))
    placed.turn_key = _turn_key(placed, definition, batch)
    engine.environment.windows.admit(placed)
    return placed


def _subscribe_handlers(run: RunRow, definition: Definition) -> None:
    """The keys of a run that is yet to be prepared are read then. An event with a key is kept for it meanwhile."""
    state = None
    if not run.control.unprepared:
        state, run.handler_digest = definition.codec.load(run.state or "", run.version), definition.handler_digest
    found = topics.of_handlers(definition, state, InvalidInput)
    run.wait.handler_topics = {name: its_topics for name, its_topics in found.items() if its_topics}


def _turn_key(run: RunRow, definition: Definition, batch: str | None) -> str | None:
    """What the run takes turns by in a backlog: its `fair_key`, else its limit's key, else its batch."""
    key = run.fair_key
    if key is None and definition.first_limit_key and not definition.described:
        # A key that needs what a later step sets is no error: that step's attempt asks for it again.
        with contextlib.suppress(Exception):
            key = str(definition.first_limit_key(definition.codec.load(run.state or "", run.version)))
    key = key or batch
    return None if key is None else digest(key)[: backlog.KEY_LENGTH]


def _starting_headers(engine: Engine, run: RunRow) -> str | None:
    """The Celery headers that the application gives to a task that is sent from here, as JSON."""
    try:
        return headers.capture(engine.app, message_for(run, run.created_at))
    except TypeError as error:
        raise InvalidInput(f"A run keeps its Celery headers, so each must be a JSON value: {error}.") from error


def arrival_of(run: RunRow, definition: Definition, now: datetime, lag: float = 0) -> datetime | None:
    """Work out the delay of the step that a run has just reached, which saves it a task.

    An error is left for that task to meet again, where it counts against the right step. A duration is made longer
    by `lag`, the most seconds by which `now` can be behind.
    """
    spec = definition.find(run.step)
    if (run.phase, run.status, run.due_at) != (Phase.COMPUTE_DELAY, Status.READY, now) or not (
        spec and callable(spec.delay)
    ):
        return None
    try:
        delay = spec.delay(definition.codec.load(run.state or "", run.version), now)
        arrival = moment(delay, now, "delay")
    except Exception:
        return None
    if arrival > now and not isinstance(delay, datetime):
        arrival += timedelta(seconds=lag)
    return arrival
