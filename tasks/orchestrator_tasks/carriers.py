"""The step task as the carrier of a canvas's task. Monitors see that task, under its own name and id, in its place.

A carrier has an id of its own, like any step: a doubled or stale message must not pass for the task.
"""

from __future__ import annotations

import contextvars
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from celery.utils.functional import maybe_list
from celery.worker import state
from celery.worker.strategy import default

LABEL = "celery.canvas"
REVOKED = "orchestrator_revoked"  # what the worker's main process adds to a carrier's request


class Revocations(NamedTuple):
    """What a worker has been told to revoke. A pool process has no other way to know."""

    ids: str = ""  # each on a line of its own
    stamps: Mapping[str, Any] = {}

    def cover(self, task_id: str, stamps: Mapping[str, Any]) -> bool:
        if f"\n{task_id}\n" in self.ids:
            return True
        both = stamps.keys() & self.stamps.keys()
        return any(value in maybe_list(self.stamps[name]) for name in both for value in maybe_list(stamps[name]) or ())


class Surroundings(NamedTuple):
    """`send_event` takes an event's kind, the task's id and its fields. It is None if no monitor listens."""

    revocations: Revocations = Revocations()
    send_event: Callable[..., None] | None = None


surroundings = contextvars.ContextVar("orchestrator_surroundings", default=Surroundings())  # noqa: B039


def revocations() -> Revocations:
    if not state.revoked and not state.revoked_stamps:
        return Revocations()
    return Revocations(_revoked_ids(len(state.revoked), int(time.monotonic())), dict(state.revoked_stamps))


@functools.lru_cache(maxsize=1)
def _revoked_ids(count: int, second: int) -> str:
    """There may be 50,000, so they are joined only when their number changes, or once a second."""
    return "\n".join(("", *map(str, state.revoked.as_dict()), ""))


def carrying_request(base: Any) -> Any:
    """A request class that sends no events about a carrier, and tells it of revocations as it goes to the pool."""

    class Request(base):  # type: ignore[misc]
        def send_event(self, *args: Any, **fields: Any) -> None:
            if self.name != LABEL:
                super().send_event(*args, **fields)

        @property
        def request_dict(self) -> dict[str, Any]:
            found: dict[str, Any] = super().request_dict
            if found.get("shadow") == LABEL:
                found[REVOKED] = revocations()
            return found

    return Request


def strategy(task: Any, *args: Any, **options: Any) -> Callable[..., Any]:
    """Celery's own strategy, but without a `task-received` event for a carrier."""
    shown, sends = default(task, *args, **options), task.send_events
    task.send_events = False
    try:
        hidden = default(task, *args, **options)
    finally:
        task.send_events = sends

    def receive(message: Any, *rest: Any, **more: Any) -> Any:
        handler = hidden if (message.headers or {}).get("shadow") == LABEL else shown
        return handler(message, *rest, **more)

    return receive
