"""The cap on the connections that one process holds.

A pool with a plain limit would deadlock: steps take every connection for their sessions, and then each waits for a
second one to report progress. So sessions may not take the last few, and the very last is kept for a thread that
needs one more while it holds one.
"""

from __future__ import annotations

import logging
import threading
from collections import deque
from dataclasses import dataclass, field

from orchestrator_stores.errors import DatabaseUnavailable

log = logging.getLogger("orchestrator")

DEFAULT_LIMIT = 20
SMALLEST_LIMIT = 3
WAIT_SECONDS = 10.0


@dataclass(eq=False, slots=True)
class Slot:
    """The right to hold one connection. `granted` is made only for a thread that has to wait."""

    for_step: bool
    thread: int
    granted: threading.Event | None = field(default=None, repr=False)


class Slots:
    """Hands out at most `limit` slots, in the order in which they were asked for."""

    def __init__(self, limit: int) -> None:
        self.limit = max(limit, SMALLEST_LIMIT)
        self.step_limit = self.limit - max(2, self.limit // 4)
        self._lock = threading.RLock()  # the garbage collector may release a slot at any moment
        self._held: set[Slot] = set()
        self._waiting: deque[Slot] = deque()

    def acquire(self, *, for_step: bool) -> Slot:
        """A step's session waits for as long as it takes, since other steps may be long. Any other use gives up."""
        slot = Slot(for_step, threading.get_ident())
        try:
            with self._lock:
                if self._has_room_for(slot):
                    self._held.add(slot)
                    return slot
                slot.granted = threading.Event()
                self._waiting.append(slot)
            if not slot.granted.wait(WAIT_SECONDS):
                self._after_a_long_wait(slot.granted, for_step)
        except BaseException:
            self.release(slot)
            raise
        return slot

    def release(self, slot: Slot) -> None:
        """Give a slot back, or stop waiting for it. A second call does nothing."""
        with self._lock:
            if slot in self._held:
                self._held.remove(slot)
            elif slot in self._waiting:
                self._waiting.remove(slot)
            for waiter in list(self._waiting):
                if waiter.granted is not None and self._has_room_for(waiter):
                    self._waiting.remove(waiter)
                    self._held.add(waiter)
                    waiter.granted.set()

    def _after_a_long_wait(self, granted: threading.Event, for_step: bool) -> None:
        if not for_step:
            raise DatabaseUnavailable(
                f"This process's {self.limit} database connections have been in use for {WAIT_SECONDS:g} s. "
                "Look for a slow or blocked database, or raise the setting max_connections."
            )
        log.warning(
            "A step is waiting for ctx.session, which %d others in this process hold. Raise the setting "
            "max_connections, or lower the worker's concurrency.",
            self.step_limit,
        )
        granted.wait()

    def _has_room_for(self, slot: Slot) -> bool:
        if len(self._held) < self.step_limit:
            return True
        if len(self._held) >= self.limit:
            return False
        if slot.for_step and sum(1 for held in self._held if held.for_step) >= self.step_limit:
            return False
        if len(self._held) < self.limit - 1:
            return True
        return any(held.thread == slot.thread and not held.for_step for held in self._held)
