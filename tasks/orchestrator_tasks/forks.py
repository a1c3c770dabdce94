"""A prefork pool forks replacement children while the sweeper runs. A child must inherit no lock that it holds."""

from __future__ import annotations

import functools
import gc
import os
import threading

_WAIT_SECONDS = 1.0


class _Gate:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._fork = threading.local()

    def __enter__(self) -> None:
        self.lock.acquire()

    def __exit__(self, *_: object) -> None:
        self.lock.release()

    def before_fork(self) -> None:
        self._fork.acquired = self.lock.acquire(timeout=_WAIT_SECONDS)

    def in_parent(self) -> None:
        if self._fork.acquired:
            self.lock.release()

    def in_child(self) -> None:
        self.lock = threading.RLock()
        if self._fork.acquired:
            return
        # The sweeper is stuck on a socket. Kombu connects inside cached properties, whose locks belong to the class.
        for thing in gc.get_objects():
            if issubclass(type(thing), functools.cached_property) and hasattr(thing, "lock"):
                thing.lock = threading.RLock()


@functools.cache
def between_forks() -> _Gate:
    """A fork waits up to a second for this block to end. Made on first use, so that its wait precedes the store's."""
    gate = _Gate()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=gate.before_fork, after_in_parent=gate.in_parent, after_in_child=gate.in_child)
    return gate
