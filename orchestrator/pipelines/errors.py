"""What can be wrong with a pipeline, when it is saved and when it runs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from orchestrator.authoring.results import StepResult
from orchestrator.errors import InvalidInput, NonRetryable, RetryLater
from orchestrator_stores.errors import OrchestratorError


def sentence(text: str) -> str:
    """The text with a full stop, unless it has one or is a question."""
    return text if text.endswith((".", "?")) else f"{text}."


class Fault(NamedTuple):
    """One mistake in a pipeline's text. Lines count from 1."""

    line: int
    message: str

    def __str__(self) -> str:
        return f"line {self.line}: {self.message}"


class Findings(NamedTuple):
    """What checking a text found. Faults stop a save. Warnings are about what is allowed, and is likely a mistake."""

    faults: list[Fault]
    warnings: list[Fault]


class InvalidPipeline(InvalidInput):
    """The text is not a valid pipeline. `faults` lists every mistake, in the order of the lines."""

    def __init__(self, faults: Iterable[Fault]) -> None:
        self.faults = sorted(dict.fromkeys(faults), key=lambda fault: fault.line)
        super().__init__(self.faults)

    def __str__(self) -> str:
        return "\n".join(map(str, self.faults))


class TaskRefused(NonRetryable, OrchestratorError):
    """A task cannot be carried out with these values, so trying again would not help."""


class ExpressionError(TaskRefused):
    """An expression is written wrongly, names something unknown, or goes past a limit."""


class UnknownHandler(TaskRefused):
    """This process has no handler for the task's type."""


class Diverted(TaskRefused):
    """A handler returned a result such as `ctx.fail()`. The task's step catches those that it can obey."""

    def __init__(self, kind: str, result: StepResult) -> None:
        super().__init__(
            f"{kind!r} returned ctx.{result.kind}(). A handler returns its value; as a task of its own, not a hook, it "
            "may also return ctx.fail, cancel, pause, stay or reattempt."
        )
        self.result = result


class TaskFailed(RetryLater, OrchestratorError):
    """A request or a script failed in a way that may pass, so the task's retries apply."""
