"""`/api/v1/wfw/job`, `/task` and `/history`: reading jobs and their tasks in HERA's words."""

from collections.abc import Mapping
from typing import Annotated, Any, Generic, Literal, TypeVar

from fastapi import APIRouter, Query
from pydantic import AwareDatetime, Field

from orchestrator import validation
from orchestrator.client import reading
from orchestrator.errors import InvalidInput
from orchestrator.facade import Orchestrator
from orchestrator.pipelines import jobs, naming
from orchestrator.pipelines.jobs import Camel, Job, JobSummary, Task, Word
from orchestrator.validation import one_of

T = TypeVar("T")

_JOB_SORTS = {"createdAt": "id", "updatedAt": "updated_at", "endedAt": "ended_at"}
_JOB_SORTS |= {"jobId": "id", "workflowId": "flow", "status": "status"}
_TASK_SORTS = {"startedAt": "started_at", "endedAt": "ended_at", "workflowId": "flow", "status": "status"}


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
    size: int = Field(20, ge=1, le=jobs.MOST)
    sort: list[str] = Field([], max_length=5)
    """`field` or `field,desc`. Newest first by default."""
    job_id: str | None = None
    workflow_id: str | None = None
    status: Word | Literal[""] | None = None
    since: AwareDatetime | None = None
    """Only jobs that were created at or after this time."""

    def order(self, fields: Mapping[str, str], default: str) -> list[tuple[str, bool]]:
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
            "since": self.since,
        }

    def counts(self, total: int) -> dict[str, Any]:
        pages = -(-total // self.size)
        edges = {"first": self.page == 0, "last": self.page + 1 >= pages}
        return {"total_elements": total, "total_pages": pages, "number": self.page, "size": self.size, **edges}


class TaskSearch(JobSearch):
    type: str | None = None


def routes(flows: Orchestrator) -> APIRouter:
    router, engine = APIRouter(), flows.engine

    @router.get("/job/{jobId}")
    def show_job(jobId: str) -> Job:
        """A job and its tasks."""
        return jobs.job(engine, jobId)

    @router.get("/task/{taskId}")
    def show_task(taskId: str) -> Task:
        """One task of a job, with all of its attempts taken together."""
        return jobs.task(engine, taskId)

    @router.get("/history/jobs/pageable")
    def list_jobs(search: Annotated[JobSearch, Query()]) -> Page[JobSummary]:
        """A page of jobs."""
        found, total = jobs.job_page(engine, search.order(_JOB_SORTS, "createdAt"), **search.filters())
        return Page(content=found, **search.counts(total))

    @router.get("/history/task/pageable")
    def list_tasks(search: Annotated[TaskSearch, Query()]) -> Page[Task]:
        """A page of tasks."""
        kind = validation.name(search.type, "type") if search.type else None
        found, total = jobs.task_page(engine, search.order(_TASK_SORTS, "startedAt"), kind=kind, **search.filters())
        return Page(content=found, **search.counts(total))

    return router
