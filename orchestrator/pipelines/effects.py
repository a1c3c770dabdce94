"""What the handlers of one attempt have done, apart from giving results."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class Effects:
    printed: list[str] = field(default_factory=list)
    secrets: set[str] = field(default_factory=set)  # the values that `secret()` has given
    unrepeatable: str | None = None  # a request that was carried out, and that a retry would send again


# Set while a pipeline's step, hook or handler runs.
current: ContextVar[Effects] = ContextVar("orchestrator_pipeline_effects")


def of_this_attempt() -> Effects:
    """The running attempt's effects or, for a handler that is called directly, some that nobody reads."""
    return current.get(None) or Effects()


def may_repeat(method: object, idempotent: object) -> bool:
    """Whether a request is safe to send twice. An expression that has no value yet counts as unsafe."""
    if idempotent is None:
        return str(method).upper() in ("GET", "HEAD", "PUT", "DELETE", "OPTIONS")
    return idempotent is True
