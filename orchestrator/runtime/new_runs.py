"""Makes the row of a new run."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from orchestrator import validation
from orchestrator.authoring.definition import Definition, NewRun
from orchestrator.durations import moment
from orchestrator.machine.decide import first
from orchestrator.runtime.engine import Engine
from orchestrator_stores.enums import Phase, Status
from orchestrator_stores.records import INHERITED, RunRow
from orchestrator_tasks import headers


def new_run(engine: Engine, seed: NewRun, now: datetime, **fields: Any) -> RunRow:
    """`fields` are those of `RunRow`, such as the hero's or the parent's."""
    definition, run_id = seed.definition, fields.pop("id", None) or validation.new_run_id()
    home: dict[str, Any] = {"queue": seed.queue, "timeout": seed.timeout, "label": seed.label}
    # Kept on the run, so that a console without the flow's code masks them too.
    home["redacted"] = sorted({*definition.redacted, *seed.redacted}) or None
    fields = {
        "version": definition.version,
        "step": definition.first,
        "root_id": run_id,
        "priority": seed.priority,
        **fields,
    }
    run = RunRow(run_id, definition.name, queue="", created_at=now, updated_at=now, state=seed.state, **fields)
    run.home = {name: value for name, value in home.items() if value is not None} or None
    run.due_at = now if seed.delay is None else moment(seed.delay, now, "delay")
    engine.tell("starting", run)
    placed = first(run, now, engine.rules, definition)
    if arrival := arrival_of(placed, definition, now):
        placed = first(run, now, engine.rules, definition, arrival)
    if "headers" not in fields:  # a child or a restart inherits them
        placed.headers = engine.starting_headers(placed)
    placed.headers = headers.merged(placed.headers, headers.decode(seed.headers))
    return placed


def family_of(parent: RunRow) -> dict[str, Any]:
    """The fields that a child of the parent's current visit takes from it."""
    inherited = {name: getattr(parent, name) for name in INHERITED}
    return {"parent_id": parent.id, "parent_visit": parent.visit, "root_id": parent.root_id, **inherited}


def arrival_of(run: RunRow, definition: Definition, now: datetime) -> datetime | None:
    """Work out the delay of the step that a run has just reached, which saves it a task.

    An error is left for that task to meet again, where it counts against the right step.
    """
    spec = definition.find(run.step)
    if (run.phase, run.status, run.due_at) != (Phase.COMPUTE_DELAY, Status.READY, now) or not (
        spec and callable(spec.delay)
    ):
        return None
    try:
        return moment(spec.delay(definition.codec.load(run.state or "", run.version), now), now, "delay")
    except Exception:
        return None
