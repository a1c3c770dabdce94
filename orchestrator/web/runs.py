"""`/api/v1/runs`: the Python API, for runs of any flow."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response

from orchestrator.authoring.definition import PIPELINE
from orchestrator.client import asking, waiting
from orchestrator.display.text import counted
from orchestrator.errors import InvalidInput, Rejected
from orchestrator.facade import Orchestrator
from orchestrator.maintenance.repair import RepairReport
from orchestrator.runtime.engine import log
from orchestrator.snapshots import HistoryEntry, Run
from orchestrator.web.access import Access
from orchestrator.web.bodies import (
    Answer,
    Asking,
    AtStep,
    Cancelling,
    Erased,
    Erasing,
    Patching,
    Pausing,
    Publishing,
    Repairing,
    Runs,
    Search,
    Sent,
    Signalling,
    Skipping,
    Start,
    Waking,
    Woken,
)
from orchestrator.web.problems import Problem, problem
from orchestrator.web.streaming import event_stream

Count = Annotated[int, Query(ge=1, le=1000)]

_ASK_REPLIES: dict[int | str, dict[str, Any]] = {
    202: {"model": Problem, "description": "No reply yet. The signal is kept, and will be handled."},
    422: {"model": Problem, "description": "The flow rejected the signal."},
}
_STREAM_REPLIES: dict[int | str, dict[str, Any]] = {
    200: {"content": {"text/event-stream": {}}, "description": "An event for each update, until the run ends."},
    204: {"description": "The cursor is that of the run's ending."},
}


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
        """Send due runs again and recover lost attempts, now."""
        return flows.repair(**dict(body or Repairing()))

    @router.post("/runs/wake")
    async def wake_runs(request: Request, body: Waking) -> Woken:
        """Wake every matching run, oldest first."""
        report = await flows.abulk("wake", **dict(body), by=access.actor(request))
        return Woken(dry_run=body.dry_run, matched=report.matched, done=report.done, refused=report.refused)

    @router.post("/runs/erase")
    async def erase_runs(request: Request, body: Erasing) -> Erased:
        """Delete runs and all that holds their data."""
        number = await flows.aerase(**dict(body))
        if number and not body.dry_run:
            # No history is left to name the caller. The hero or key may be personal data, so it is not logged.
            log.info("%r erased %s.", access.actor(request), counted(number, "run"))
        return Erased(dry_run=body.dry_run, runs=number)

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

    @router.get("/runs/{id}/stream", response_class=Response, responses=_STREAM_REPLIES)
    async def watch_run(
        id: str, after: str | None = None, last_event_id: Annotated[str | None, Header()] = None
    ) -> Response:
        """What the run emits and does, as server-sent events. `after` and `Last-Event-ID` take an event's id."""
        # An EventSource connects again to the same address, so its header is the later of the two.
        return await event_stream(flows, id, last_event_id or after)

    @router.post("/runs/{id}/ask", response_model=Answer, responses=_ASK_REPLIES)
    async def ask_run(id: str, request: Request, body: Asking) -> Answer | Response:
        """Send a signal to one run, and wait for its reply."""

        async def masked(value: Any) -> Any:
            return await waiting.aread(flows.engine, partial(asking.masked, flows.engine, id, value))

        try:
            return Answer(reply=await masked(await flows.aask(id, **dict(body), by=access.actor(request))))
        except Rejected as error:
            return problem(422, "Rejected", await masked(str(error)))
        except TimeoutError as error:
            # Not 504 or 408, after which proxies and clients would send the signal a second time.
            return problem(202, "TimeoutError", str(error))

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

    @router.post("/runs/{id}/wake")
    def wake_run(id: str, request: Request) -> Run:
        """Make due now what a delay, a retry's wait or `ctx.stay` holds back."""
        return flows.wake(id, by=access.actor(request)).masked()

    @router.post("/runs/{id}/patch")
    def patch_run(id: str, request: Request, body: Patching) -> Run:
        """Change fields of a run that is not running."""
        return flows.patch(id, body.changes, by=access.actor(request)).masked()

    return router
