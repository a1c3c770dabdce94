"""The step that is running in this thread or task, if any."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

current: contextvars.ContextVar[Any] = contextvars.ContextVar("orchestrator_step", default=None)


@contextlib.contextmanager
def outside_steps() -> Iterator[None]:
    """For what follows a commit. What a listener starts must not join the step that happened to cause it."""
    token = current.set(None)
    try:
        yield
    finally:
        current.reset(token)
