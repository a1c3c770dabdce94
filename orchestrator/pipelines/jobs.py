"""Reads jobs and their tasks, masked, in the words of the HTTP API."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from orchestrator.client import reading
from orchestrator.errors import RunNotFound
from orchestrator.pipelines import credentials, naming
from orchestrator.pipelines.execution.joblog import task_id
from orchestrator.pipelines.expressions.syntax import has_expression
from orchestrator.runtime.engine import Engine
from orchestrator_stores.reports import jobs as store

MOST = 1000
Word = Literal["CREATED", "STARTED", "DELEGATING", "PAUSING", "PAUSED", "COMPLETED", "FAILED", "CANCELLED"]


class Camel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, use_attribute_docstrings=True)


class Task(Camel):
    task_id: str
    job_id: str
    workflow_id: str
    run_id: str
    """The job's id, or that of the branch that ran the task."""
    step: str
    type: str
    label: str | None
    status: Word
    attempts: int
    output: Any
    error: str | None
    started_at: datetime | None
    ended_at: datetime | None


class JobSummary(Camel):
    job_id: str
    workflow_id: str
    version: int
    status: Word
    inputs: dict[str, Any]
    outputs: Any
    error: str | None
    reason: str | None
    """What the job waits for, or why it is paused or was cancelled."""
    created_at: datetime
    started_at: datetime | None
    updated_at: datetime
    ended_at: datetime | None


class Job(JobSummary):
    tasks: list[Task]
    """The first 1,000, in the order that they started."""
    task_count: int


def job(engine: Engine, job_id: str) -> Job:
    job_id = reading.run_id_of(job_id)
    found, _ = job_page(engine, (), offset=0, limit=2, job_id=job_id)
    if not found:
        raise RunNotFound(f"There is no job {job_id!r}. Runs of any flow are under /api/v1/runs.")
    tasks, count = task_page(engine, [("started_at", False)], offset=0, limit=MOST, job_id=job_id)
    return Job(**dict(found[0]), tasks=tasks, task_count=count)


def job_page(engine: Engine, order: store.Order, **filters: Any) -> tuple[list[JobSummary], int]:
    """A page of jobs, and how many match."""
    with engine.database.connect() as connection:
        rows, total = store.job_page(connection, order, **filters)
    runs = [run.masked() for run in reading.snapshots(engine, [row.run for row in rows])]
    summaries = [
        JobSummary(
            job_id=run.id,
            workflow_id=naming.id_in(run.flow),
            status=row.status,  # type: ignore[arg-type]
            inputs=run.state.get("inputs", {}),
            outputs=run.result,
            error=run.reason if row.status == "FAILED" else None,
            started_at=row.started_at,
            **{name: getattr(run, name) for name in ("version", "reason", "created_at", "updated_at", "ended_at")},
        )
        for run, row in zip(runs, rows, strict=True)
    ]
    return summaries, total


def task(engine: Engine, id: str) -> Task:
    row = None
    if parts := re.fullmatch(r"([0-9a-f-]{36})\.([0-9]{1,9})", id):
        with engine.database.connect() as connection:
            row = store.task(connection, parts[1], int(parts[2]))
    if row is None:
        raise RunNotFound(f"There is no task {id[:80]!r}. A job's `tasks` have their ids.")
    return _tasks(engine, [row])[0]


def task_page(engine: Engine, order: store.Order, **filters: Any) -> tuple[list[Task], int]:
    """A page of tasks, and how many match."""
    with engine.database.connect() as connection:
        rows, total = store.task_page(connection, order, **filters)
    return _tasks(engine, rows), total


def _tasks(engine: Engine, rows: Sequence[store.TaskRow]) -> list[Task]:
    if not rows:
        return []
    attempts = defaultdict(list)
    with engine.database.connect() as connection:
        for entry in store.entries_of(connection, rows):
            attempts[entry.run_id, entry.visit].append(entry)
        owners = store.jobs_of(connection, {row.run_id for row in rows})
    return [_task(engine, row, attempts[row.run_id, row.visit], owners[row.run_id]) for row in rows]


def _task(engine: Engine, row: store.TaskRow, attempts: Sequence[Any], job_id: str) -> Task:
    bodies = [entry for entry in attempts if entry.hook is None]
    labels = [entry.detail for entry in bodies if entry.outcome in ("done", "finished", "goto", "stay", "spawned")]
    output = next((entry.output for entry in reversed(attempts) if entry.output), None)
    return Task(
        task_id=task_id(row.run_id, row.visit),
        job_id=job_id,
        workflow_id=naming.id_in(row.flow),
        run_id=row.run_id,
        step=row.step,
        type=row.step.partition(store.TASK_MARK)[2],
        label=_label(engine, row, labels),
        status=row.status,  # type: ignore[arg-type]
        attempts=max((entry.attempt for entry in bodies), default=0),
        output=json.loads(output) if output and row.status == "COMPLETED" else None,
        error=None if row.status in ("COMPLETED", "CANCELLED") else _error(engine, row, attempts),
        started_at=row.started_at,
        ended_at=row.ended_at,
    )


def _label(engine: Engine, row: store.TaskRow, evaluated: Sequence[str | None]) -> str | None:
    """As it was written, until an attempt has got far enough to record it with its expressions evaluated."""
    definition = next(filter(None, (source(row.flow, row.version) for source in engine.registry.sources)), None)
    written: str | None = definition.source.steps[row.step].task.label if definition else None
    detail = next(filter(None, evaluated), None)
    if detail and has_expression(written):
        return detail.partition("\n")[0]
    return written and credentials.in_label(written)


def _error(engine: Engine, row: store.TaskRow, attempts: Sequence[Any]) -> str | None:
    for entry in attempts[::-1]:
        if entry.error or entry.outcome == "failed":
            return str(entry.error or entry.detail)
        if entry.outcome == "deadline":
            return "DeadlineExceeded: it ran past its timeout"
        if entry.outcome == "spawned" and row.status == "FAILED":
            with engine.database.connect() as connection:
                return store.first_failure(connection, row.run_id, row.visit)
    return None
