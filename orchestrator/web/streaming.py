"""A run's stream as server-sent events, for the API and the console."""

from __future__ import annotations

import contextlib
import json
from collections.abc import AsyncIterator

from sse_starlette import EventSourceResponse
from starlette.responses import Response

from orchestrator.errors import DatabaseUnavailable, RunNotFound
from orchestrator.facade import Orchestrator

KEEP_ALIVE_SECONDS = 15


async def event_stream(flows: Orchestrator, run_id: str, after: str | None) -> Response:
    """One event for each update after the cursor: its `id` is the cursor, its name the kind, its data the update.

    A wrong id or cursor raises here, before any byte is sent. Past the run's ending the reply is 204, which tells an
    `EventSource` not to connect again. The stream ends when its client leaves or uvicorn begins to shut down.
    """
    with contextlib.suppress(TimeoutError):
        if await anext(flows.awatch(run_id, after, timeout=0), None) is None:
            return Response(status_code=204)
    return EventSourceResponse(_events(flows, run_id, after), ping=KEEP_ALIVE_SECONDS, sep="\n")


async def _events(flows: Orchestrator, run_id: str, after: str | None) -> AsyncIterator[dict[str, str]]:
    # The status has been sent, so the client learns the cause when it connects again. Only the harness times out.
    with contextlib.suppress(RunNotFound, DatabaseUnavailable, TimeoutError):
        async for update in flows.awatch(run_id, after):
            # As ASCII JSON, a user's text holds nothing that any client could take for the end of a line.
            yield {"id": update.cursor, "event": update.kind, "data": json.dumps(update._asdict())}
