"""Puts one request to an ASGI application from code that is not ASGI, and hands over the reply piece by piece."""

from __future__ import annotations

import asyncio
import contextvars
import os
import threading
import weakref
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future

from starlette.types import ASGIApp, Message, Scope

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process, since a fork leaves the thread behind
_lock = threading.Lock()


def _shared_loop() -> asyncio.AbstractEventLoop:
    with _lock:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="orchestrator-console", daemon=True).start()
        return _loops[os.getpid()]


async def _serve(app: ASGIApp, scope: Scope, body: bytes, replies: asyncio.Queue[Message | Exception | None]) -> None:
    """Ends the replies with None, or with the application's error."""
    requests: asyncio.Queue[Message] = asyncio.Queue()
    requests.put_nowait({"type": "http.request", "body": body})
    try:
        await app(scope, requests.get, replies.put)
    except Exception as error:
        await replies.put(error)
    else:
        await replies.put(None)


class Exchange:
    """The application runs on a loop of its own, one message ahead of the reader. Making one waits for the headers.

    Closing it, or dropping it, cancels the application, so an endless stream ends when its reader has gone.
    """

    def __init__(self, app: ASGIApp, scope: Scope, body: bytes) -> None:
        self._loop = _shared_loop()
        self._replies: asyncio.Queue[Message | Exception | None] = asyncio.Queue(1)
        # In the caller's context, `sync_to_async` would hand its calls to the caller's thread, which waits below.
        serve = _serve(app, scope, body, self._replies)
        serving = contextvars.Context().run(asyncio.run_coroutine_threadsafe, serve, self._loop)
        self.close = weakref.finalize(self, serving.cancel)
        start = _unwrapped(self._next().result())
        if start is None:
            raise RuntimeError("The application returned without a reply.")
        self.status: int = start["status"]
        self.headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in start["headers"]]

    def _next(self) -> Future[Message | Exception | None]:
        return asyncio.run_coroutine_threadsafe(self._replies.get(), self._loop)

    def chunks(self) -> Iterator[bytes]:
        try:
            while message := _unwrapped(self._next().result()):
                yield message.get("body", b"")
        finally:
            self.close()

    async def achunks(self) -> AsyncIterator[bytes]:
        try:
            while message := _unwrapped(await asyncio.wrap_future(self._next())):
                yield message.get("body", b"")
        finally:
            self.close()


def _unwrapped(reply: Message | Exception | None) -> Message | None:
    if isinstance(reply, Exception):
        raise reply
    return reply
