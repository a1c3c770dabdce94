"""`/api/v1/wfw/job`, `/task` and `/history`: reading jobs and their tasks in HERA's words."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

from fastapi import APIRouter, Query
from pydantic import AwareDatetime, Field

from orchestrator import validation
from orchestrator.client import reading
from orchestrator.errors import InvalidInput, RunNotFound
from orchestrator.facade import Orchestrator
from orchestrator.pipelines import credentials, naming
from orchestrator.pipelines.execution.joblog import task_id
from orchestrator.pipelines.expressions.syntax import has_expression
from orchestrator.runtime.engine import Engine
from orchestrator.snapshots import Run
from orchestrator.validation import one_of
from orchestrator.web.workflows import Camel
from orchestrator_stores.reports import jobs
from orchestrator_stores.reports.browsing import first_id_at

T = TypeVar("T")
Word = Literal["CREATED", "STARTED", "DELEGATING", "PAUSING", "PAUSED", "COMPLETED", "FAILED", "CANCELLED"]

_MOST = 1000
_JOB_SORTS = {"createdAt": "id", "updatedAt": "updated_at", "endedAt": "ended_at"}
_JOB_SORTS |= {"jobId": "id", "workflowId": "flow", "status": "status"}
_TASK_SORTS = {"startedAt": "started_at", "endedAt": "ended_at", "workflowId": "flow", "status": "status"}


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


class Page(Camel, Generic[T]):
    content: list[T]
    total_elements: int
    total_pages: int
    number: int
    size: int
    first: bool
    last: bool


class JobSearch(Camel, extra="forbid"):
    page: int = Field(0, ge=0, le=1_000_000)
    size: int = Field(20, ge=1, le=_MOST)
    sort: list[str] = Field([], max_length=5)
    """`field` or `field,desc`. Newest first by default."""
    job_id: str | None = None
    workflow_id: str | None = None
    status: Word | Literal[""] | None = None
    since: AwareDatetime | None = None
    """Only jobs that were created at or after this time."""

    def order(self, fields: Mapping[str, str], default: str) -> jobs.Order:
        order = []
        for entry in list(filter(None, self.sort)) or [f"{default},desc"]:
            field, _, direction = (part.strip() for part in entry.partition(","))
            one_of(field, fields, "The field to sort by", InvalidInput)
            one_of(direction.lower() or "asc", ("asc", "desc"), "The direction of a sort", InvalidInput)
            order.append((fields[field], direction.lower() == "desc"))
        return order

    def filters(self) -> dict[str, Any]:
        """A form sends a field that was left blank as empty text."""
        return {
            "offset": self.page * self.size,
            "limit": self.size,
            "job_id": reading.run_id_of(self.job_id) if self.job_id else None,
            "pipeline_id": naming.checked_id(self.workflow_id) if self.workflow_id else None,
            "status": self.status,
            "since_id": self.since and first_id_at(self.since),
        }

    def counts(self, total: int) -> dict[str, Any]:
        pages = -(-total // self.size)
        edges = {"first": self.page == 0, "last": self.page + 1 >= pages}
        return {"total_elements": total, "total_pages": pages, "number": self.page, "size": self.size, **edges}


class TaskSearch(JobSearch):
    type: str | None = None


def _summaries(engine: Engine, rows: Sequence[jobs.JobRow]) -> list[dict[str, Any]]:
    runs = reading.snapshots(engine, [row.run for row in rows])
    return [_summary(run.masked(), row) for run, row in zip(runs, rows, strict=True)]


def _summary(run: Run, row: jobs.JobRow) -> dict[str, Any]:
    return {
        "job_id": run.id,
        "workflow_id": naming.id_in(run.flow),
        "status": row.status,
        "inputs": run.state.get("inputs", {}),
        "outputs": run.result,
        "error": run.reason if row.status == "FAILED" else None,
        "started_at": row.started_at,
        **{name: getattr(run, name) for name in ("version", "reason", "created_at", "updated_at", "ended_at")},
    }


def _tasks(flows: Orchestrator, rows: Sequence[jobs.TaskRow]) -> list[Task]:
    if not rows:
        return []
    attempts = defaultdict(list)
    with flows.engine.database.connect() as connection:
        for entry in jobs.entries_of(connection, rows):
            attempts[entry.run_id, entry.visit].append(entry)
        owners = jobs.jobs_of(connection, {row.run_id for row in rows})
    return [_task(flows, row, attempts[row.run_id, row.visit], owners[row.run_id]) for row in rows]


def _task(flows: Orchestrator, row: jobs.TaskRow, attempts: Sequence[Any], job_id: str) -> Task:
    bodies = [entry for entry in attempts if entry.hook is None]
    labels = [entry.detail for entry in bodies if entry.outcome in ("done", "finished", "goto", "stay", "spawned")]
    output = next((entry.output for entry in reversed(attempts) if entry.output), None)
    return Task(
        task_id=task_id(row.run_id, row.visit),
        job_id=job_id,
        workflow_id=naming.id_in(row.flow),
        run_id=row.run_id,
        step=row.step,
        type=row.step.partition(jobs.TASK_MARK)[2],
        label=_label(flows, row, labels),
        status=row.status,  # type: ignore[arg-type]
        attempts=max((entry.attempt for entry in bodies), default=0),
        output=json.loads(output) if output and row.status == "COMPLETED" else None,
        error=None if row.status in ("COMPLETED", "CANCELLED") else _error(flows, row, attempts),
        started_at=row.started_at,
        ended_at=row.ended_at,
    )


def _label(flows: Orchestrator, row: jobs.TaskRow, evaluated: Sequence[str | None]) -> str | None:
    """As it was written, until an attempt has got far enough to record it with its expressions evaluated."""
    definition = flows.pipelines.find(row.flow, row.version)
    written: str | None = definition.source.steps[row.step].task.label if definition else None
    detail = next(filter(None, evaluated), None)
    if detail and has_expression(written):
        return detail.partition("\n")[0]
    return written and credentials.in_label(written)


def _error(flows: Orchestrator, row: jobs.TaskRow, attempts: Sequence[Any]) -> str | None:
    for entry in attempts[::-1]:
        if entry.error or entry.outcome == "failed":
            return str(entry.error or entry.detail)
        if entry.outcome == "deadline":
            return "DeadlineExceeded: it ran past its timeout"
        if entry.outcome == "spawned" and row.status == "FAILED":
            with flows.engine.database.connect() as connection:
                return jobs.first_failure(connection, row.run_id, row.visit)
    return None


def routes(flows: Orchestrator) -> APIRouter:
    router, engine = APIRouter(), flows.engine

    @router.get("/job/{jobId}")
    def show_job(jobId: str) -> Job:
        """A job and its tasks."""
        job_id = reading.run_id_of(jobId)
        with engine.database.connect() as connection:
            found, _ = jobs.job_page(connection, (), 0, 2, job_id=job_id)
            if not found:
                raise RunNotFound(f"There is no job {job_id!r}. Runs of any flow are under /api/v1/runs.")
            rows, count = jobs.task_page(connection, [("started_at", False)], 0, _MOST, job_id=job_id)
        return Job(**_summaries(engine, found)[0], tasks=_tasks(flows, rows), task_count=count)

    @router.get("/task/{taskId}")
    def show_task(taskId: str) -> Task:
        """One task of a job, with all of its attempts taken together."""
        row = None
        if parts := re.fullmatch(r"([0-9a-f-]{36})\.([0-9]{1,9})", taskId):
            with engine.database.connect() as connection:
                row = jobs.task(connection, parts[1], int(parts[2]))
        if row is None:
            raise RunNotFound(f"There is no task {taskId[:80]!r}. A job's `tasks` have their ids.")
        return _tasks(flows, [row])[0]

    @router.get("/history/jobs/pageable")
    def list_jobs(search: Annotated[JobSearch, Query()]) -> Page[JobSummary]:
        """A page of jobs."""
        with engine.database.connect() as connection:
            rows, total = jobs.job_page(connection, search.order(_JOB_SORTS, "createdAt"), **search.filters())
        return Page(content=[JobSummary(**job) for job in _summaries(engine, rows)], **search.counts(total))

    @router.get("/history/task/pageable")
    def list_tasks(search: Annotated[TaskSearch, Query()]) -> Page[Task]:
        """A page of tasks."""
        kind = validation.name(search.type, "type") if search.type else None
        with engine.database.connect() as connection:
            rows, total = jobs.task_page(
                connection, search.order(_TASK_SORTS, "startedAt"), kind=kind, **search.filters()
            )
        return Page(content=_tasks(flows, rows), **search.counts(total))

    return router
