"""Keeps the stream on a run's page live."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import Response

from orchestrator.display.text import without_passwords
from orchestrator.facade import Orchestrator
from orchestrator.web.streaming import event_stream

MOST_ITEMS = 1000
LONGEST_ITEM = 2000


async def events(flows: Orchestrator, request: Request) -> Response:
    # A browser that connects again keeps the address, and names the last event that it got.
    after = request.headers.get("last-event-id") or request.query_params.get("after")
    response = await event_stream(flows, request.path_params["id"], after)
    if isinstance(response, EventSourceResponse):
        response.body_iterator = _masked(response.body_iterator)
    return response


async def _masked(sent: AsyncIterable[Any]) -> AsyncIterator[Any]:
    """A page shows no password in a URL."""
    async for event in sent:
        yield {**event, "data": without_passwords(event["data"])}
