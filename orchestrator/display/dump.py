"""A picture of the definitions, schedules, workers and live runs, as plain JSON values."""

from __future__ import annotations

from typing import Any

from pydantic_core import to_jsonable_python

from orchestrator.authoring.definition import Definition, StepSpec, Timing
from orchestrator.client import browsing
from orchestrator.display.exits import exits_of
from orchestrator.display.graph import handlers_of
from orchestrator.maintenance.describing import described_schedules
from orchestrator.maintenance.scheduling import all_schedules
from orchestrator.runtime import stalls
from orchestrator.runtime.engine import Engine
from orchestrator_stores import schedules
from orchestrator_stores.enums import LIVE
from orchestrator_stores.runs import queries

_RUN_FIELDS = {"id", "flow", "status", "step", "attempt", "reason", "error_type", "queue", "due_at", "parent_id"}


def dump(engine: Engine, limit: int) -> dict[str, Any]:
    live = queries.RunFilter(statuses=LIVE)
    with engine.database.connect() as connection:
        counts = queries.count(connection, live, ["flow", "status", "step"])
        rows = queries.page(connection, live, limit, state=False)
    picture = {
        "now": engine.database.now(),
        "flows": [describe(definition) for definition in engine.registry.known()],
        "schedules": describe_schedules(engine),
        "workers": [
            {"name": each.name, "seen_at": each.seen_at, "queues": each.report.queues, "steps": len(each.report.runs)}
            for each in stalls.live_workers(engine)
        ],
        "counts": counts,
        "runs": [run.model_dump(include=_RUN_FIELDS) for run in browsing.masked(engine, rows)],
    }
    plain: dict[str, Any] = to_jsonable_python(picture)
    return plain


def describe(definition: Definition) -> dict[str, Any]:
    steps = [_step(definition, spec) for spec in definition.steps.values()]
    return {
        "name": definition.name,
        "version": definition.version,
        "express": definition.express is not False,
        "steps": steps,
        "handlers": [_handler(definition, spec) for spec in handlers_of(definition)],
    }


def _handler(definition: Definition, spec: StepSpec) -> dict[str, Any]:
    exits, events = exits_of(definition, spec), [event.name for event in spec.events]
    return {
        "name": spec.name,
        "signals": [wait.name for wait in spec.waits if wait.name not in events],
        "events": events,
        "goto": list(dict.fromkeys(target.name for name in exits.jumps if (target := definition.find(name)))),
        "endings": exits.endings,
        "timeout": spec.timeout,
        "max_retries": spec.retry.max_retries,
    }


def _step(definition: Definition, spec: StepSpec) -> dict[str, Any]:
    return {
        "name": spec.name,
        "next": spec.next,
        "branch": spec.branch,
        "delay": _timing(spec.delay),
        "timeout": spec.timeout,
        "max_retries": 0 if spec.at_most_once else spec.retry.max_retries,
        "queue": spec.queue,
        "wait_for": [wait.name for wait in spec.waits],
        "deadline": _timing(spec.deadline),
        "on_deadline": spec.on_deadline,
        "race": exits_of(definition, spec).races,
        "hooks": [*spec.hooks, *(["after"] if spec.reminders else [])],
    }


def _timing(timing: Timing | None) -> Any:
    return "computed" if callable(timing) else timing


def describe_schedules(engine: Engine) -> list[dict[str, Any]]:
    now = engine.database.now()
    with engine.database.connect() as connection:
        rows = schedules.read_all(connection)
    described = []
    own = {schedule.name: schedule.times for schedule in all_schedules(engine)}
    others = {name: times for name, times in described_schedules(engine, rows).items() if name not in own}
    for name, times in (own | others).items():
        row = rows.get(name)
        described.append(
            {
                "name": name,
                "when": str(times),
                "next_at": times.after(row.handled_until if row else now),
                "last_run_id": row and row.last_run_id,
                "skips": row.skips if row else 0,
                "last_skipped_at": row and row.last_skipped_at,
                "error": row and row.error,
            }
        )
    return described
