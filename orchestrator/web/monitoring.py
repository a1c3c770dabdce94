"""The routes that machines poll: health, metrics and the dump."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel

from orchestrator.client import admin
from orchestrator.contrib import prometheus
from orchestrator.errors import OrchestratorError
from orchestrator.facade import Orchestrator
from orchestrator.runtime.engine import log


class Health(BaseModel):
    status: Literal["ok", "unavailable"]


def health(flows: Orchestrator) -> APIRouter:
    router = APIRouter()

    @router.get("/healthz", responses={503: {"model": Health}})
    def healthz(response: Response) -> Health:
        """Whether the database answers. It needs no token, so the cause of a failure goes only to the log."""
        try:
            admin.check_health(flows.engine)
        except OrchestratorError as error:
            log.warning("The health check failed. %s", error)
            response.status_code = 503
            return Health(status="unavailable")
        return Health(status="ok")

    return router


def routes(flows: Orchestrator) -> APIRouter:
    router = APIRouter()

    @router.get("/api/v1/dump")
    def dump(limit: Annotated[int, Query(ge=0, le=10_000)] = 1000) -> dict[str, Any]:
        """Definitions, schedules, workers, counts and the newest live runs. It holds no state."""
        return flows.dump(limit)

    @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    def metrics() -> Response:
        """Prometheus metrics."""
        return Response(prometheus.exposition(flows), media_type=prometheus.CONTENT_TYPE)

    return router
