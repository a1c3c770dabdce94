"""The console: server-rendered pages for operators."""

from __future__ import annotations

from functools import partial

from starlette.applications import Starlette

from orchestrator.facade import Orchestrator
from orchestrator.web.access import Access
from orchestrator.web.console import (
    bulk,
    erase,
    listing,
    overview,
    patch,
    pipelines,
    rendering,
    run,
    run_forms,
    search,
    stream,
)
from orchestrator.web.console.call import endpoint

__all__ = ["PUBLIC_PATHS", "install"]

PUBLIC_PATHS = frozenset(f"/static/{name}" for name in rendering.ASSETS)  # the sign-in page needs them

_ROUTES = [
    ("GET", "/", overview.overview_page),
    ("GET", "/login", overview.go_to_overview),
    ("GET", "/logout", overview.go_to_overview),
    ("GET", "/flows/{name:path}", overview.flow_page),
    ("GET", "/runs", listing.runs_page),
    ("GET", "/search", search.search_page),
    ("GET", "/runs/{id}", run.run_page),
    ("POST", "/runs/{id}", run_forms.submit),
    ("GET", "/runs/{id}/patch", patch.form_page),
    ("POST", "/runs/{id}/patch", patch.submit),
    ("GET", "/runs/{id}/erase", erase.confirmation),
    ("POST", "/runs/{id}/erase", erase.submit),
    ("GET", "/runs/{id}/{part}", run.whole_value),
    ("GET", "/bulk", bulk.confirmation),
    ("POST", "/bulk", bulk.perform),
    ("GET", "/pipelines", pipelines.list_page),
    ("GET", "/pipelines/{id}", pipelines.editor_page),
    ("POST", "/pipelines/{id}", pipelines.submit),
    ("GET", "/new-pipeline", pipelines.editor_page),
    ("POST", "/new-pipeline", pipelines.submit),
]


def install(app: Starlette, flows: Orchestrator, access: Access) -> None:
    """Add the console's pages to the server's application."""
    app.add_route("/runs/{id}/stream", partial(stream.events, flows), include_in_schema=False)
    for method, path, page in _ROUTES:
        app.add_route(path, endpoint(page, flows, access), [method], include_in_schema=False)
    for name in rendering.ASSETS:
        app.add_route(f"/static/{name}", partial(rendering.asset, name), include_in_schema=False)
