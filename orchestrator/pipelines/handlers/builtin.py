"""The handlers that every application has. None reaches outside the job."""

from __future__ import annotations

import logging
import random
import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import WithJsonSchema

from orchestrator.pipelines import effects
from orchestrator.pipelines.errors import TaskRefused
from orchestrator.pipelines.values import as_text

printed = logging.getLogger("orchestrator.pipelines.print")

# A parameter that takes any value and writes it out as text, so that `1.10` must stay as it was written.
Printable = Annotated[Any, WithJsonSchema({"type": ["string", "number", "boolean", "array", "object", "null"]})]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


def loggable(text: str) -> str:
    """Text that can neither steer a terminal nor pass for another line of the log."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.rstrip("\n")).replace("\n", "\n  ")


def print_text(text: Printable) -> None:
    """Writes `text` to the worker's log and to the job's history."""
    effects.of_this_attempt().printed.append(as_text(text))
    # Celery logs a task's own print() at this level, the lowest that a worker shows by default.
    printed.warning("%s", loggable(as_text(text)))


def random_int(startInclusive: int = 0, endInclusive: int = 100) -> int:
    """Gives a whole number from the range, both ends included."""
    if startInclusive > endInclusive:
        raise TaskRefused(f"startInclusive ({startInclusive}) is above endInclusive ({endInclusive}).")
    return random.SystemRandom().randint(startInclusive, endInclusive)


def uppercase(value: str) -> str:
    """Gives `value` in capitals."""
    return value.upper()


def variable(value: Any) -> Any:
    """Gives `value`, for `output` to store."""
    return value


def nothing() -> None:
    """Does nothing."""


BUILT_IN: dict[str, Callable[..., Any]] = {
    "io/print": print_text,
    "random/int": random_int,
    "text/uppercase": uppercase,
    "core/var": variable,
    "core/pass": nothing,
}
