"""What background work and workers do when the database is away."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from orchestrator.runtime.engine import Engine, log
from orchestrator_stores.errors import DatabaseUnavailable

T = TypeVar("T")
_FIRST_PAUSE = 0.05


def retry_during_outage(action: Callable[[], T]) -> T:
    """Wait out a database outage, for a worker that holds a run. Giving up would make its attempt a crash."""
    pause = _FIRST_PAUSE
    while True:
        try:
            return action()
        except DatabaseUnavailable as error:
            if pause == _FIRST_PAUSE:
                log.warning("%s. Waiting for it.", error)
            time.sleep(pause)
            pause = min(pause * 2, 1.0)


def log_unexpected(engine: Engine, doing: str, error: BaseException) -> None:
    """Log an error from work that the sweeper will do again."""
    if isinstance(error, DatabaseUnavailable):
        log.warning("Could not %s. %s", doing, error)
    else:
        log.error("Could not %s", doing, exc_info=error)
        engine.observers.unclassified(error)
