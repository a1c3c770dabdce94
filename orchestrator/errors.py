"""The errors that users catch or raise."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING

from orchestrator_stores.errors import ConfigurationError, DatabaseUnavailable, OrchestratorError, SchemaError

if TYPE_CHECKING:
    from orchestrator.snapshots import Run

__all__ = [
    "ConfigurationError",
    "DatabaseUnavailable",
    "DefinitionError",
    "DuplicateRun",
    "InvalidInput",
    "InvalidTransition",
    "NonRetryable",
    "OrchestratorError",
    "Rejected",
    "RunCancelled",
    "RunFailed",
    "RunNotFound",
    "RunPaused",
    "SchemaError",
    "StaleSignal",
    "StateError",
    "StepMisuse",
    "StepTimeout",
    "UnknownFlow",
    "UnknownSignal",
    "nearest",
]


class DefinitionError(OrchestratorError, TypeError, ValueError):
    """A flow, a step or one of their options is written wrongly. Raised at import."""


class InvalidInput(OrchestratorError, ValueError):
    """An argument of a call is wrong. Nothing was changed."""


class StateError(InvalidInput):
    """A value would not come back from the database as it went in, or is past a limit."""


class UnknownFlow(OrchestratorError, LookupError):
    """No such flow is registered in this process, and no worker has had it."""


class UnknownSignal(InvalidInput):
    """The flow neither waits for nor handles a signal of this name."""


class RunNotFound(OrchestratorError, LookupError):
    """No run has this id."""


class InvalidTransition(OrchestratorError):
    """The action makes no sense for the run as it is now."""


class StaleSignal(InvalidTransition):
    """The visit that the signal was meant for is over."""


class Rejected(OrchestratorError):
    """Raise it to turn down the signal or event in hand. The attempt's changes are discarded, and `ask` raises it.

    >>> raise Rejected("This card has expired.")
    """


class _AboutRun(OrchestratorError):
    run: Run

    def __init__(self, message: str, run: Run | None = None) -> None:
        """`run` is optional for pickle and Celery's result backends, which rebuild an error from its message."""
        super().__init__(message)
        if run is not None:
            self.run = run


class DuplicateRun(_AboutRun):
    """A live run of this flow already has this hero or key. It is in `run`."""


class RunFailed(_AboutRun):
    """Raised by `result` for a failed run, which is in `run`."""


class RunCancelled(_AboutRun):
    """Raised by `result` for a cancelled run, which is in `run`."""


class RunPaused(_AboutRun):
    """Raised by `result` for a paused run, which is in `run`."""


class NonRetryable(Exception):
    """Raise it from a step when trying again cannot help. The run goes straight to its `Retry.then`.

    >>> raise NonRetryable("the card was reported stolen")
    """


class RetryLater(Exception):
    """A failure whose retry must wait at least `retry_after` seconds, as a server's `Retry-After` asks."""

    retry_after: float = 0.0


class StepTimeout(Exception):
    """An attempt ran past its `timeout`. It is retried only when `Retry(on=...)` names this class."""


class StepMisuse(OrchestratorError):
    """A step broke a rule, such as making a result without returning it. The run pauses until it is fixed."""


def nearest(name: object, choices: Iterable[str]) -> str:
    """A suggestion to append to an error about a mistyped name, or nothing."""
    spellings = {choice.lower(): choice for choice in choices}
    found = difflib.get_close_matches(str(name)[:200].lower(), spellings, n=1)
    return f" Did you mean {spellings[found[0]]!r}?" if found else ""
