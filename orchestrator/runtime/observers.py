"""Who is told what the engine does: users' listeners, and telemetry."""

from __future__ import annotations

import contextlib
import inspect
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from orchestrator.runtime.coroutines import run_to_end
from orchestrator_stores.enums import Status
from orchestrator_stores.records import RunRow, Transition

log = logging.getLogger("orchestrator")


class Observer:
    """The base of telemetry. Errors in these methods are logged and never touch a run."""

    def starting(self, run: RunRow) -> None:
        """Before a new run is written, in its caller's thread. It may set `run.options.trace`."""

    def started(self, run: RunRow) -> None:
        """After a new run's commit."""

    def attempt(self, run: RunRow) -> AbstractContextManager[Any]:
        """Around one claimed attempt and its checkpoint."""
        return contextlib.nullcontext()

    def checkpointing(self, transition: Transition) -> None:
        """Within `attempt`, before its checkpoint is written. It may set `transition.run.options.trace`."""

    def committed(self, transition: Transition) -> None:
        """After each transition, in the process that committed it."""

    def resent(self, run: RunRow) -> None:
        """A run's message was taken for lost, and is being sent again."""

    def publish_failed(self, count: int) -> None:
        """Messages were dropped."""

    def unclassified(self, error: BaseException) -> None:
        """The engine itself met an error that it has no rule for."""


class Observers(list[Observer]):
    """Tells each observer, and logs the error of one that fails."""

    def starting(self, run: RunRow) -> None:
        self._tell(lambda observer: observer.starting(run))

    def started(self, run: RunRow) -> None:
        self._tell(lambda observer: observer.started(run))

    def attempt(self, run: RunRow) -> AbstractContextManager[Any]:
        with contextlib.ExitStack() as stack:
            self._tell(lambda observer: stack.enter_context(observer.attempt(run)))
            return stack.pop_all()

    def checkpointing(self, transition: Transition) -> None:
        self._tell(lambda observer: observer.checkpointing(transition))

    def committed(self, transition: Transition) -> None:
        self._tell(lambda observer: observer.committed(transition))

    def resent(self, run: RunRow) -> None:
        self._tell(lambda observer: observer.resent(run))

    def publish_failed(self, count: int) -> None:
        self._tell(lambda observer: observer.publish_failed(count))

    def unclassified(self, error: BaseException) -> None:
        self._tell(lambda observer: observer.unclassified(error))

    def _tell(self, call: Callable[[Observer], object]) -> None:
        for observer in self:
            try:
                call(observer)
            except Exception:
                log.exception("An observer failed")


def step_name(run: RunRow) -> str:
    """The step as telemetry names it. A Celery task that runs as a child goes by the task's name."""
    return str(run.options.overrides.label or run.step)


@dataclass(frozen=True, slots=True)
class RunEvent:
    """What a listener is given. `kind` is run_started, step_entered, step_left, run_paused or run_ended.

    `status` and `reason` are the run's after the commit.
    """

    kind: str
    run_id: str
    flow: str
    step: str
    status: Status
    reason: str | None
    at: datetime


class Listening(Observer):
    def __init__(self, listener: Callable[[RunEvent], Any]) -> None:
        self._listener = listener

    def started(self, run: RunRow) -> None:
        self._tell("run_started", run.step, run)

    def committed(self, transition: Transition) -> None:
        for kind, step in transition.notices:
            self._tell(kind, step, transition.run)

    def _tell(self, kind: str, step: str, run: RunRow) -> None:
        try:
            told = self._listener(RunEvent(kind, run.id, run.flow, step, run.status, run.reason, run.updated_at))
            if inspect.isawaitable(told):
                run_to_end(told)
        except (Exception, SystemExit):
            log.exception("A listener failed on %s of run %s", kind, run.id)
