"""The step that is running in this thread or task, if any."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from orchestrator.authoring.definition import Definition
from orchestrator.authoring.hidden_values import Secrets
from orchestrator.authoring.results import StepResult
from orchestrator.runtime.engine import Engine
from orchestrator_stores.application.sessions import StepTransaction
from orchestrator_stores.enums import HookName
from orchestrator_stores.messages.streams import End
from orchestrator_stores.records import InboxMessage, RunRow


@dataclass(slots=True)
class ActiveStep:
    """The engine's side of one attempt. The step's own code sees a `StepContext`."""

    engine: Engine
    run: RunRow
    definition: Definition
    transaction: StepTransaction
    secrets: Secrets
    hook: HookName | None = None  # the code that is running; None is the body
    results_made: list[StepResult] = field(default_factory=list)  # by that code, which must return them
    progress: tuple[int, int | None] | None = None
    output: str | None = None  # what `ctx.record` was given
    message: InboxMessage | None = None  # the signal or event in hand
    reply: str | None = None  # what `ctx.reply` was given
    timeout: float | None = None  # past which the attempt is late
    stream_end: End | None = None  # known from its first `ctx.emit`
    emitting: threading.Lock = field(default_factory=threading.Lock)

    @property
    def where(self) -> str:
        """Names the running code in an error."""
        if handler := self.definition.handler_of(self.run):
            return f"{self.run.flow}.{handler.name}"
        place = f"{self.run.flow}.{self.run.step}"
        return f"{place}'s {self.hook}" if self.hook else place


current: contextvars.ContextVar[ActiveStep | None] = contextvars.ContextVar("orchestrator_step", default=None)


def active_step() -> ActiveStep:
    """For code that only ever runs inside a step."""
    step = current.get()
    assert step is not None
    return step


def step_of(engine: Engine) -> ActiveStep | None:
    """The step that is calling, if any. A task that a step left behind inherits its context, but is not the step."""
    step = current.get()
    if step is None or step.engine is not engine or step.transaction.over:
        return None
    return step


@contextlib.contextmanager
def outside_steps() -> Iterator[None]:
    """For what follows a commit. What a listener starts must not join the step that happened to cause it."""
    token = current.set(None)
    try:
        yield
    finally:
        current.reset(token)
