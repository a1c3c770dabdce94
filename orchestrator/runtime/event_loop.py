"""The one event loop of a process, which knows which call began each of its tasks, timers and threads.

There is one, on a thread of its own, because an async client belongs to the loop on which it first connected.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet  # type: ignore[import-untyped]

T = TypeVar("T")

_MOST_THREADS = 256  # for `asyncio.to_thread`, shared by all steps; they are made as needed
_CANCEL_AGAIN_AFTER = 5.0

current_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("orchestrator_scope", default=None)


class Scope:
    """What one async step, hook or listener has begun. `caller` runs functions on the thread that waits for it."""

    def __init__(self, caller: Executor) -> None:
        self.caller = caller
        self.tasks: set[asyncio.Task[Any]] = set()
        self.timers: weakref.WeakSet[asyncio.TimerHandle] = weakref.WeakSet()
        self.jobs: set[Future[Any]] = set()
        self.blocked_on: Future[Any] | None = None  # while one task is in `off_loop`, the others do not run
        self.closed = False

    async def close(self) -> None:
        """Cancel everything that is left, and wait until it has stopped. A running thread can only be waited for."""
        try:
            while self.tasks or self.jobs:
                self._cancel_timers()
                tasks, jobs = list(self.tasks), list(self.jobs)
                for task in tasks:
                    task.cancel()
                for job in jobs:
                    job.cancel()
                await asyncio.wait([*tasks, *map(_when_done, jobs)], timeout=_CANCEL_AGAIN_AFTER)
                self.jobs.difference_update(job for job in jobs if job.done())
        finally:
            self.closed = True
            self._cancel_timers()

    def _cancel_timers(self) -> None:
        for timer in list(self.timers):
            timer.cancel()
        self.timers.clear()


def _open_scope(context: contextvars.Context | None = None) -> Scope | None:
    """A kept connection's callbacks still carry the scope that opened it, and what they begin is not that scope's."""
    scope = current_scope.get() if context is None else context.get(current_scope)
    return None if scope is None or scope.closed else scope


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__()
        self._threads = ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="orchestrator-async")

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        scope = _open_scope(options.get("context"))
        if scope is None or not asyncio.iscoroutine(coro):
            return super().create_task(coro, **options)
        task = super().create_task(_in_greenlets(coro, scope), **options)
        scope.tasks.add(task)
        task.add_done_callback(scope.tasks.discard)
        task.add_done_callback(lambda _: coro.close())  # it may have been cancelled before it began
        return task

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> asyncio.TimerHandle:  # type: ignore[override]
        timer = super().call_at(when, callback, *args, context=context)
        if scope := _open_scope(context):
            scope.timers.add(timer)
        return timer

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        job = (executor or self._threads).submit(func, *args)
        result = asyncio.wrap_future(job, loop=self)
        if scope := _open_scope():
            scope.jobs.add(job)
            _when_done(job).add_done_callback(lambda _: scope.jobs.discard(job))
        return result

    def serve(self) -> None:
        while True:
            # A task's `sys.exit()` stops the loop, after it has become that task's result.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self.run_forever()


def _when_done(job: Future[Any]) -> asyncio.Future[None]:
    """A future that is done once the job is. Cancelling it leaves the job alone."""
    loop = asyncio.get_running_loop()
    done: asyncio.Future[None] = loop.create_future()

    def finish() -> None:
        if not done.done():
            done.set_result(None)

    job.add_done_callback(lambda _: loop.call_soon_threadsafe(finish))
    return done


_loops: dict[int, Future[_Loop]] = {}  # by process id: a forked child has no thread, and must not close its parent's


def shared_loop() -> asyncio.AbstractEventLoop:
    """This process's loop, which is started on first use."""
    started: Future[_Loop] = Future()
    known = _loops.setdefault(os.getpid(), started)
    if known is started:
        try:
            _start_thread(functools.partial(_run_loop, started))
        except RuntimeError as error:
            _give_up(started, error)
    return known.result()


def _start_thread(target: Callable[[], None]) -> None:
    monkey = sys.modules.get("gevent.monkey")
    if monkey:
        # In a greenlet, the loop would seem to be running in every other greenlet too.
        monkey.get_original("_thread", "start_new_thread")(target, ())
    else:
        threading.Thread(target=target, name="orchestrator-loop", daemon=True).start()


def _run_loop(started: Future[_Loop]) -> None:
    try:
        loop = _Loop()
    except OSError as error:
        _give_up(started, error)
        return
    started.set_result(loop)
    contextvars.Context().run(loop.serve)


def _give_up(started: Future[_Loop], error: Exception) -> None:
    del _loops[os.getpid()]
    started.set_exception(error)


def on_shared_loop() -> bool:
    """Whether the shared loop is running the current code."""
    try:
        return isinstance(asyncio.get_running_loop(), _Loop)
    except RuntimeError:
        return False


# Steps share the loop, so one that waits on it for a row's lock would stop the step that holds that lock. Each task
# therefore runs in a greenlet, which lets blocking code give the loop back while its call is made elsewhere.


class _TaskGreenlet(greenlet):  # type: ignore[misc]
    scope: Scope


def can_leave_loop() -> bool:
    """Whether `off_loop` would make its call on another thread."""
    return isinstance(getcurrent(), _TaskGreenlet)


def off_loop(action: Callable[[], T]) -> T:
    """Make a blocking call. In an async step it is made on the attempt's own thread, while other steps go on."""
    current = getcurrent()
    if not isinstance(current, _TaskGreenlet):
        return action()
    job = current.scope.blocked_on = current.scope.caller.submit(contextvars.copy_context().run, action)
    assert current.parent is not None
    current.parent.switch()
    result: T = job.result()
    return result


async def _in_greenlets(coroutine: Coroutine[Any, Any, T], scope: Scope) -> T:
    result: T = await _drive(coroutine, scope)
    return result


@types.coroutine
def _drive(coroutine: Coroutine[Any, Any, Any], scope: Scope) -> Generator[Any, Any, Any]:
    """Does what `await coroutine` does, running the code between two awaits in a greenlet."""
    task = asyncio.current_task()
    assert task is not None
    resume: Callable[[], Any] = functools.partial(coroutine.send, None)
    while True:
        cancelled = False
        while scope.blocked_on is not None:
            cancelled |= yield from _wait_despite_cancel(scope.blocked_on)
        child = _TaskGreenlet(resume)
        child.scope, child.gr_context = scope, getcurrent().gr_context
        try:
            awaited = child.switch()
            while not child.dead:
                cancelled |= yield from _wait_despite_cancel(scope.blocked_on)
                scope.blocked_on = None
                awaited = child.switch()
        except StopIteration as stop:
            return stop.value
        if cancelled and task.cancelling():
            # Blocking code cannot be cancelled, so the request takes effect at the await that follows it.
            task.uncancel()
            task.cancel()
        try:
            resume = functools.partial(coroutine.send, (yield awaited))
        except GeneratorExit:
            raise
        except BaseException as error:
            resume = functools.partial(coroutine.throw, error)


def _wait_despite_cancel(job: Future[Any] | None) -> Generator[Any, Any, bool]:
    """Let the loop run at least once, and until the job is done. Returns whether the task was cancelled meanwhile."""
    cancelled = False
    while True:
        try:
            if job is None or job.done():
                yield
                return cancelled
            yield from _when_done(job)
        except asyncio.CancelledError:
            cancelled = True
