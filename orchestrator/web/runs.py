"""`/api/v1/runs`: the Python API, for runs of any flow."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from orchestrator.authoring.definition import PIPELINE
from orchestrator.errors import InvalidInput
from orchestrator.facade import OnDuplicate, Orchestrator
from orchestrator.maintenance.repair import LISTED_RUNS, RepairReport
from orchestrator.snapshots import HistoryEntry, Run
from orchestrator.web.access import Access
from orchestrator_stores.enums import Status

Count = Annotated[int, Query(ge=1, le=1000)]
Visit = Annotated[int, Field(ge=1, lt=2**31)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class Start(Body):
    flow: str
    """A Python flow's name, or `pipeline:<id>`."""
    state: dict[str, Any] = {}
    """The flow's fields, or the pipeline's inputs."""
    key: str | int | None = None
    hero: tuple[str, str | int] | None = None
    on_duplicate: OnDuplicate = "reject"
    dedupe: str | int | None = None
    """A second start of this flow with the same value returns the first run, even after that has ended."""
    context: dict[str, Any] | None = None
    delay: Annotated[float, Field(ge=0, strict=True)] | None = None
    """In seconds."""
    queue: str | None = None
    priority: Annotated[int, Field(ge=0, le=255)] | None = None
    fair_key: str | int | None = None
    """Runs that wait on one queue take turns by this key, such as a tenant."""


class Signalling(Body):
    name: str
    payload: Any = None
    dedupe: str | int | None = None
    visit: Visit | None = None


class Publishing(Body):
    name: str
    payload: Any = None
    key: str | int | None = None
    dedupe: str | int | None = None


class Pausing(Body):
    reason: str | None = None


class Cancelling(Pausing):
    force: bool = False


class AtStep(Body):
    step: str | None = None


class Skipping(Body):
    visit: Visit | None = None


class Repairing(Body):
    """`limit` shortens the lists of single runs, and null lists them all. `causes` always counts every run."""

    dry_run: bool = False
    limit: Annotated[int, Field(ge=0, lt=2**31)] | None = LISTED_RUNS


class Sent(BaseModel):
    """`accepted` is false for a `dedupe` that has been sent before."""

    accepted: bool


class Runs(BaseModel):
    """`next` is the `after` of the next page, if there may be one."""

    runs: list[Run]
    next: str | None


class Search(Body):
    flow: str | None = None
    status: list[Status] = []
    step: str | None = None
    error: str | None = None
    key: str | None = None
    parent: str | None = None
    hero_type: str | None = None
    hero_id: str | None = None
    since: AwareDatetime | None = None
    limit: int = Field(100, ge=1, le=1000)
    after: str | None = None


def routes(flows: Orchestrator, access: Access) -> APIRouter:
    router = APIRouter()

    @router.post("/runs")
    def start_run(body: Start) -> Run:
        """Start a run, without waiting for it."""
        options = {name: value for name, value in body if name not in ("flow", "state")}
        if body.flow.startswith(PIPELINE):
            return flows.pipelines.start(body.flow.removeprefix(PIPELINE), body.state, **options).masked()
        return flows.start(body.flow, state=body.state, **options).masked()

    @router.get("/runs")
    def list_runs(search: Annotated[Search, Query()]) -> Runs:
        """A page of runs, newest first."""
        filters = dict(search)
        hero = filters.pop("hero_type"), filters.pop("hero_id")
        if hero.count(None) == 1:
            raise InvalidInput("hero_type and hero_id go together.")
        found = flows.runs(**filters, hero=None if None in hero else hero)
        return Runs(runs=[run.masked() for run in found], next=found[-1].id if len(found) == search.limit else None)

    @router.post("/runs/repair")
    def repair(body: Repairing | None = None) -> RepairReport:
        """Send every due run again and recover lost attempts, now."""
        return flows.repair(**dict(body or Repairing()))

    @router.get("/runs/{id}")
    def show_run(id: str) -> Run:
        """The run as it is now."""
        return flows.get(id).masked()

    @router.get("/runs/{id}/history")
    def run_history(
        id: str, limit: Count = 1000, after: Annotated[int | None, Query(ge=0, lt=2**53)] = None
    ) -> list[HistoryEntry]:
        """Attempts, signals and operator actions, oldest first. `after` is an entry's id."""
        return flows.get(id).masked_history(flows.history(id, limit=limit, after=after))

    @router.post("/runs/{id}/signal")
    def signal_run(id: str, request: Request, body: Signalling) -> Sent:
        """Send a signal to one run."""
        return Sent(accepted=flows.signal(id, **dict(body), by=access.actor(request)))

    @router.post("/events")
    def publish_event(body: Publishing) -> Sent:
        """Send an event to every run that waits for it."""
        return Sent(accepted=flows.publish(**dict(body)))

    @router.post("/runs/{id}/pause")
    def pause_run(id: str, request: Request, body: Pausing | None = None) -> Run:
        """Hold a run, once its running attempt has ended."""
        return flows.pause(id, **dict(body or ()), by=access.actor(request)).masked()

    @router.post("/runs/{id}/resume")
    def resume_run(id: str, request: Request, body: AtStep | None = None) -> Run:
        """Let a paused run go on, where it was or at `step`."""
        return flows.resume(id, **dict(body or ()), by=access.actor(request)).masked()

    @router.post("/runs/{id}/skip")
    def skip_step(id: str, request: Request, body: Skipping | None = None) -> Run:
        """Go on without the step that the run is at. With `visit`, only if it is still that one."""
        return flows.skip(id, **dict(body or ()), by=access.actor(request)).masked()

    @router.post("/runs/{id}/cancel")
    def cancel_run(id: str, request: Request, body: Cancelling | None = None) -> Run:
        """End a run and its children."""
        return flows.cancel(id, **dict(body or ()), by=access.actor(request)).masked()

    @router.post("/runs/{id}/restart")
    def restart_run(id: str, request: Request, body: AtStep | None = None) -> Run:
        """A new run from an ended run's last state."""
        return flows.restart(id, **dict(body or ()), by=access.actor(request)).masked()

    return router
