"""One thread that serves all who wait for runs in a process, on one connection at a time.

It asks in one query which of their runs have changed, and makes the reads of those that wait on an event loop.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from orchestrator_stores.db.database import Database
from orchestrator_stores.db.notifications import stream_of
from orchestrator_stores.errors import DatabaseUnavailable
from orchestrator_stores.messages import streams

T = TypeVar("T")

_IDLE_FOR = 2.0  # seconds after which a thread that has no work ends
_SHORTEST = 0.005


@dataclass(eq=False, slots=True)
class Waiter:
    """`wake` is called, from any thread, whenever the run may have changed; with `stream`, also when it emits."""

    run_id: str
    wake: Callable[[], None]
    stream: bool = False
    seen: object = None  # what the last poll found; after None, the next poll wakes it
    is_child: bool = False
    began: float = field(default_factory=time.monotonic)
    polled: float = field(default_factory=time.monotonic)

    def interval(self, listening: bool) -> float:
        """The seconds between polls, which grow with the wait. Nothing notifies of a step, or of a child's end."""
        waited = self.polled - self.began
        if not listening:
            return min(_SHORTEST + waited / 20, 0.25)
        return min(0.1 + waited / 5, 0.25 if self.stream or self.is_child else 1.0)


class Poller:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._notifications = database.notifications
        self._lock = threading.Lock()
        self._more = threading.Event()
        self._waiters: set[Waiter] = set()
        self._reads: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._next_poll = math.inf
        self._rests_until = 0.0
        self._running = False

    @contextlib.contextmanager
    def subscribed(self, waiter: Waiter) -> Iterator[None]:
        notifications = self._notifications
        with contextlib.ExitStack() as stack:
            stack.enter_context(notifications.subscribed(waiter.run_id, waiter.wake))
            if waiter.stream:
                stack.enter_context(notifications.subscribed(stream_of(waiter.run_id), waiter.wake))
            # Only a poll starts the listener, so a wait that is over at once opens no connection for it.
            due = waiter.polled + waiter.interval(notifications.listening and notifications.listen())
            stack.callback(self._remove, waiter)
            with self._lock:
                self._waiters.add(waiter)
                sooner, self._next_poll = due < self._next_poll, min(due, self._next_poll)
            if sooner:
                self._rouse()
            yield

    def submit(self, read: Callable[[], T]) -> Future[T]:
        """Make a short read on the thread, in its turn."""
        future: Future[T] = Future()
        with self._lock:
            self._reads.append((future, read))
        self._rouse()
        return future

    def _remove(self, waiter: Waiter) -> None:
        with self._lock:
            self._waiters.discard(waiter)

    def _rouse(self) -> None:
        with self._lock:
            running, self._running = self._running, True
        if running:
            self._more.set()
            return
        try:
            threading.Thread(target=self._run, name="orchestrator-waiting", daemon=True).start()
        except RuntimeError:
            self._running = False
            raise

    def _run(self) -> None:
        while True:
            self._more.clear()
            pause = max(self._next_poll, self._rests_until) - time.monotonic()
            if pause <= 0:
                self._poll()
            elif self._reads:
                self._read()
            elif not self._more.wait(min(pause, _IDLE_FOR)):
                with self._lock:
                    if not self._reads and self._next_poll == math.inf:
                        self._running = False
                        return

    def _read(self) -> None:
        future, read = self._reads.popleft()
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(read())
        except DatabaseUnavailable as error:
            future.set_exception(error)
            self._fail_reads(error)
        except BaseException as error:
            future.set_exception(error)

    def _fail_reads(self, error: DatabaseUnavailable) -> None:
        """Each of them would wait out a connection's timeout in turn."""
        with self._lock:
            reads, self._reads = self._reads, deque()
        for future, _ in reads:
            if future.set_running_or_notify_cancel():
                future.set_exception(DatabaseUnavailable(*error.args))

    def _poll(self) -> None:
        began = time.monotonic()
        with self._lock:
            waiters, self._next_poll = list(self._waiters), math.inf
        if not waiters:
            return
        listening = self._notifications.listen()
        # Those that are half way to their next poll come along, so that all soon share one.
        due = [waiter for waiter in waiters if began >= waiter.polled + waiter.interval(listening) / 2]
        if due:
            self._wake_changed(due)
        now = time.monotonic()
        for waiter in due:
            waiter.polled = now
        following = min(waiter.polled + waiter.interval(listening) for waiter in waiters)
        self._rests_until = now + max(_SHORTEST, min(now - began, 1.0))
        with self._lock:
            self._next_poll = min(self._next_poll, following)

    def _wake_changed(self, waiters: list[Waiter]) -> None:
        if self._database.may_create_tables:
            # That is left to a waiter's own read, as a poll can outlast the waiter.
            for waiter in waiters:
                waiter.wake()
            return
        run_ids = list({waiter.run_id for waiter in waiters})
        try:
            with self._database.connect() as connection:
                marks = streams.marks(connection, run_ids, with_streams=any(waiter.stream for waiter in waiters))
        except DatabaseUnavailable as error:
            self._fail_reads(error)
            return
        except Exception:
            for waiter in waiters:
                waiter.wake()  # its own read raises the error to its caller
            return
        for waiter in waiters:
            seen: object = "missing"
            if mark := marks.get(waiter.run_id):
                seen = (mark.revision, mark.emitted if waiter.stream else None)
                waiter.is_child = mark.parent_id is not None
            if seen != waiter.seen:
                waiter.seen = seen
                waiter.wake()
