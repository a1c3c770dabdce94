"""Waits until something is true of a run, for blocking and async callers alike.

A `check` is a short blocking read that returns None until it has a value. It is made at once, again whenever the run
may have changed, and a last time at the timeout. For an async caller it runs on another thread, outside the caller's
transaction and context.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from orchestrator.runtime.engine import Engine
from orchestrator.runtime.polling import Waiter
from orchestrator_stores.errors import DatabaseUnavailable

T = TypeVar("T")

_LONGEST_SLEEP = 3600.0


class _Wait(Generic[T]):
    def __init__(
        self, engine: Engine, waiter: Waiter, check: Callable[[], T | None], timeout: float, drives: bool, strict: bool
    ) -> None:
        self._environment = engine.environment
        self._waiter, self._check, self._drives, self._strict = waiter, check, drives, strict
        self._deadline = time.monotonic() + self._environment.patience(timeout)
        self.found: T | None = None

    def look(self) -> None:
        if not self._passes() and self._drives:
            self._environment.run_until(self._passes)

    def _passes(self) -> bool:
        self.found = self._check()
        self._strict = False
        return self.found is not None

    def outlast(self, outage: DatabaseUnavailable) -> None:
        if self._strict:
            raise outage
        self._waiter.seen = None

    def sleep(self) -> float | None:
        """How long to sleep unless woken, or None if the wait is over."""
        left = self._deadline - time.monotonic()
        return min(left, _LONGEST_SLEEP) if self.found is None and left > 0 else None


def until(
    engine: Engine,
    run_id: str,
    check: Callable[[], T | None],
    timeout: float,
    *,
    drives: bool = False,
    stream: bool = False,
    strict: bool = False,
) -> T | None:
    """The first value that `check` gives, or None after `timeout` seconds. The harness lets no time pass.

    With `drives`, the harness runs due messages until the check passes. With `stream`, what the run emits counts as
    a change. An outage of the database is waited out, except that with `strict` the first check raises it.
    """
    woken = threading.Event()
    waiter = Waiter(run_id, woken.set, stream)
    wait = _Wait(engine, waiter, check, timeout, drives, strict)
    with engine.environment.subscribed(waiter):
        while True:
            woken.clear()
            try:
                wait.look()
            except DatabaseUnavailable as outage:
                wait.outlast(outage)
            if (seconds := wait.sleep()) is None:
                return wait.found
            woken.wait(seconds)


async def auntil(
    engine: Engine,
    run_id: str,
    check: Callable[[], T | None],
    timeout: float,
    *,
    drives: bool = False,
    stream: bool = False,
    strict: bool = False,
) -> T | None:
    """`until`, without a thread or a connection of its own."""
    loop, woken = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the loop was closed with this task unfinished
            loop.call_soon_threadsafe(woken.set)

    waiter = Waiter(run_id, wake, stream)
    wait = _Wait(engine, waiter, check, timeout, drives, strict)
    with engine.environment.subscribed(waiter):
        while True:
            woken.clear()
            try:
                await aread(engine, wait.look)
            except DatabaseUnavailable as outage:
                wait.outlast(outage)
            if (seconds := wait.sleep()) is None:
                return wait.found
            timer = loop.call_later(seconds, woken.set)
            try:
                await woken.wait()
            finally:
                timer.cancel()


async def aread(engine: Engine, read: Callable[[], T]) -> T:
    """Make one short read where an async caller's checks are made, such as to explain a timeout."""
    return await engine.environment.read_for_waiter(engine.integration, read)
