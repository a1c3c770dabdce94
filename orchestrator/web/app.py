"""Puts the server together."""

from __future__ import annotations

from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Security
from fastapi.security import HTTPBearer

from orchestrator.contrib import prometheus
from orchestrator.facade import Orchestrator
from orchestrator.web import console, jobs, monitoring, problems, runs, workflows
from orchestrator.web.access import Access, Auth
from orchestrator.web.gate import Gate


def create_app(
    flows: Orchestrator, *, auth: Auth, read_only: bool = False, max_request_bytes: int | None = None
) -> FastAPI:
    """The HTTP API and the console, to serve or to mount.

    `auth` is a token, `Loopback()`, or a function of the request that returns the caller's name, or None to refuse.
    `max_request_bytes` is by default the setting `max_state_bytes`.

    >>> site.mount("/flows", create_app(flows, auth=lambda request: request.session.get("staff_name")))
    """
    access = Access(flows.engine, auth, read_only=read_only)
    app = FastAPI(
        title="celery-orchestrator",
        version=version("celery-orchestrator"),
        # These pages would load their scripts from the network.
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.add_middleware(Gate, access=access, max_bytes=max_request_bytes or flows.engine.settings.max_state_bytes)
    problems.install(app)
    prometheus.count(flows)

    # The gate checks the token. This only tells OpenAPI about it.
    documented = [Security(HTTPBearer(auto_error=False))] if access.uses_token else []
    api = APIRouter(dependencies=documented, responses=problems.DOCUMENTED)
    api.include_router(workflows.routes(flows, access), prefix="/api/v1/wfw", tags=["pipelines"])
    api.include_router(jobs.routes(flows), prefix="/api/v1/wfw", tags=["jobs"])
    api.include_router(runs.routes(flows, access), prefix="/api/v1", tags=["runs"])
    api.include_router(monitoring.routes(flows), tags=["monitoring"])
    app.include_router(api)
    app.include_router(monitoring.health(flows), tags=["monitoring"])
    console.install(app, flows, access)
    return app
