"""Templates, static files, and the headers that go with them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from orchestrator.client.browsing import CAUSES, COUNT_WINDOW, PERIODS, STATUSES
from orchestrator.display.consequences import named
from orchestrator.display.graph import title_of
from orchestrator.display.text import counted, span
from orchestrator.web.console import wording
from orchestrator_stores.enums import ENDED, LIVE

_FOLDER = Path(__file__).parent
_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
ASSETS = {file.name: file.read_bytes() for file in (_FOLDER / "static").iterdir() if file.suffix in _TYPES}
_DIGESTS = {name: hashlib.sha256(content).hexdigest()[:10] for name, content in ASSETS.items()}
_POLICY = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
}


def _total(counts: Iterable[int]) -> str:
    """A sum of counts, any of which may have stopped at the window."""
    counts = list(counts)
    more = "+" if max(counts, default=0) > COUNT_WINDOW else ""
    return f"{sum(min(count, COUNT_WINDOW) for count in counts):,}{more}"


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_FOLDER / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=wording.shown,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(title_of=title_of, all_statuses=(*LIVE, *ENDED), count_window=COUNT_WINDOW)
_templates.globals.update(statuses=STATUSES, periods=PERIODS, causes=CAUSES)
_templates.filters.update(
    number="{:,}".format,
    counted=counted,
    named=named,
    relative=wording.relative,
    clock=wording.clock,
    linked=wording.linked,
    coloured=wording.coloured,
    emitted=wording.emitted,
    shortened=wording.shortened,
    span=lambda seconds: span(max(seconds, 0)),
    size=lambda counts: sum(counts.values()),
    total=_total,
)


def root_of(request: Request) -> str:
    return str(request.scope.get("root_path", "")).rstrip("/")


def path_of(request: Request) -> str:
    """The request's path, without the prefix that the server is mounted at."""
    path, root = str(request.scope["path"]), root_of(request)
    return path[len(root) :] if path.startswith(f"{root}/") else path


def url(request: Request, path: str, /, **query: Any) -> str:
    """A path of the console, under the prefix that it is mounted at. Values of None are left out."""
    text = urlencode({name: value for name, value in query.items() if value is not None})
    return quote(root_of(request) + path, safe="/:") + (text and f"?{text}")


def render(request: Request, template: str, status: int, /, **values: Any) -> Response:
    def asset_url(name: str) -> str:
        return url(request, f"/static/{name}", v=_DIGESTS[name])

    shared = {"url": partial(url, request), "asset": asset_url, "searched": request.query_params.get("q", "")}
    text = _templates.get_template(template).render(**shared, **values)
    return HTMLResponse(text.encode(errors="backslashreplace"), status, _POLICY)


def asset(name: str, request: Request) -> Response:
    # During a deploy, an old server must not have its file kept under the new one's address.
    kept = "max-age=31536000, immutable" if request.query_params.get("v") == _DIGESTS[name] else "no-store"
    return Response(ASSETS[name], media_type=_TYPES[Path(name).suffix], headers={**_POLICY, "Cache-Control": kept})
