"""One request to the console, as its pages see it."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Mapping
from datetime import datetime
from functools import cached_property
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from orchestrator import errors
from orchestrator.client import browsing
from orchestrator.display.graph import title_of
from orchestrator.facade import Orchestrator
from orchestrator.snapshots import Run
from orchestrator.web.access import Access
from orchestrator.web.console import rendering
from orchestrator.web.console.refusals import refusal_page


class Call:
    """The server's gate has let it in: it is from this site, by someone allowed, and no write if read-only."""

    def __init__(self, flows: Orchestrator, access: Access, request: Request, form: Mapping[str, str]) -> None:
        self.flows, self.engine, self.request, self.form = flows, flows.engine, request, form
        self.query: Mapping[str, str] = request.query_params
        self.path: Mapping[str, str] = request.path_params
        self.read_only, self.has_login, self.by = access.read_only, access.uses_token, access.actor(request)

    @cached_property
    def now(self) -> datetime:
        return self.engine.database.now()

    def here(self, /, **changes: Any) -> str:
        """This page's address, with some of its query changed."""
        return rendering.url(self.request, rendering.path_of(self.request), **{**self.query, **changes})

    def step_title(self, run: Run) -> str:
        return title_of(browsing.definition_of(self.engine, run), run.step)

    def page(self, template: str, status: int = 200, /, **values: Any) -> Response:
        flower = self.engine.settings.flower_url
        return rendering.render(self.request, template, status, call=self, now=self.now, flower=flower, **values)

    def redirect(self, path: str, /, **query: Any) -> Response:
        return RedirectResponse(rendering.url(self.request, path, **query), 303)


def endpoint(
    page: Callable[[Call], Response], flows: Orchestrator, access: Access
) -> Callable[[Request], Awaitable[Response]]:
    def answer(call: Call) -> Response:
        try:
            return page(call)
        except errors.OrchestratorError as error:
            return refusal_page(call.request, error, call.form)

    async def receive(request: Request) -> Response:
        # The gate has bounded the whole body, and a pipeline's text triples when it is percent-encoded.
        async with request.form(max_files=0, max_part_size=2**31) as sent:
            # A browser sends every line break as CRLF.
            form = {name: str(value).replace("\r\n", "\n") for name, value in sent.items()}
        return await run_in_threadpool(answer, Call(flows, access, request, form))

    return receive


def whole_number(values: Mapping[str, str], name: str) -> int | None:
    if text := values.get(name):
        if not re.fullmatch(r"[0-9]{1,18}", text):
            raise errors.InvalidInput(f"{name} must be a whole number, not {text[:40]!r}.")
        return int(text)
    return None
