"""Runs `async def` code from a worker's blocking task, and leaves nothing of it running."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import logging
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from typing import Any

from orchestrator.errors import StepTimeout
from orchestrator.runtime import event_loop

log = logging.getLogger("orchestrator")

Around = Callable[[Executor], AbstractAsyncContextManager[Any]]


class _CallingThread(Executor):
    """Runs what is submitted on the thread that calls `work_until`."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        job: Future[Any] = Future()
        with self._changed:
            self._jobs.append((job, functools.partial(fn, *args, **kwargs)))
            self._changed.notify()
        return job

    def _wake(self, _: Future[Any]) -> None:
        with self._changed:
            self._changed.notify()

    def work_until(self, outcome: Future[Any]) -> None:
        outcome.add_done_callback(self._wake)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or outcome.done())
                if not self._jobs:
                    return
                job, action = self._jobs.popleft()
            try:
                if job.set_running_or_notify_cancel():
                    job.set_result(action())
            except BaseException as error:
                if job.done():
                    raise
                job.set_exception(error)


def run_to_end(awaitable: Awaitable[Any], timeout: float | None = None, around: Around = contextlib.nullcontext) -> Any:
    """Run it on the process's loop, and return once all that it began has finished or been cancelled.

    `around` makes a context manager to run it in, from an executor for the calling thread.
    """
    if event_loop.can_leave_loop():  # an async listener, told of something that an async step did
        return event_loop.off_loop(lambda: run_to_end(awaitable, timeout, around))
    if event_loop.on_shared_loop():  # the same, from a plain callback, which cannot give the loop back
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(asyncio.run, _within(awaitable, timeout)).result()
    call = _Call(awaitable, timeout, around)
    loop = event_loop.shared_loop()
    context = contextvars.copy_context()
    context.run(event_loop.current_scope.set, None)
    try:
        loop.call_soon_threadsafe(call.start, context=context)
        call.thread.work_until(call.outcome)
    except BaseException:
        # A soft time limit interrupts this thread, not the step, which must not go on without it.
        loop.call_soon_threadsafe(call.cancel)
        call.thread.work_until(call.outcome)
        raise
    return call.outcome.result()


class _Call:
    """Its methods run on the loop."""

    def __init__(self, awaitable: Awaitable[Any], timeout: float | None, around: Around) -> None:
        self._awaitable, self._timeout, self._around = awaitable, timeout, around
        self.thread = _CallingThread()
        self.outcome: Future[Any] = Future()
        self._supervisor: asyncio.Task[None] | None = None
        self._main: asyncio.Task[Any] | None = None
        self._cancelled = False

    def start(self) -> None:
        self._supervisor = asyncio.create_task(self._supervise())

    def cancel(self) -> None:
        self._cancelled = True
        if self._main is not None:
            self._main.cancel()
        elif self._supervisor is None:
            self.outcome.cancel()

    async def _supervise(self) -> None:
        try:
            async with self._around(self.thread):
                result = await self._run()
        except BaseException as error:
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(result)

    async def _run(self) -> Any:
        scope = event_loop.Scope(self.thread)
        context = contextvars.copy_context()
        context.run(event_loop.current_scope.set, scope)
        main = self._main = asyncio.create_task(_within(self._awaitable, self._timeout), context=context)
        if self._cancelled:
            main.cancel()
        try:
            result = await main
            if scope.tasks - {main}:
                log.warning("Async code returned while tasks that it began were running. They are cancelled.")
            return result
        finally:
            await scope.close()


async def _within(awaitable: Awaitable[Any], timeout: float | None) -> Any:
    limit = asyncio.timeout(timeout)
    try:
        async with limit:
            return await awaitable
    except TimeoutError as error:
        if limit.expired():
            raise StepTimeout from error
        raise
