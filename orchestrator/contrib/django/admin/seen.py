"""Carries what a confirmation showed through its form, so that the action applies to the run as it was on screen."""

from __future__ import annotations

from typing import Any

from django.core import signing

from orchestrator.client.targets import RunTarget
from orchestrator.errors import InvalidInput
from orchestrator_stores.enums import Phase, Status


def dumps(purpose: str, value: Any) -> str:
    return str(signing.dumps(value, salt=f"orchestrator {purpose}", compress=True))


def loads(purpose: str, text: str) -> Any:
    """What `dumps` was given for the same purpose."""
    try:
        return signing.loads(text, salt=f"orchestrator {purpose}")
    except signing.BadSignature:
        raise InvalidInput("The form does not say how the run stood when you saw it. Load the page again.") from None


def from_target(target: RunTarget) -> list[Any]:
    return [target.run_id, target.visit, target.phase, target.fence, target.status, target.last_entry]


def to_target(values: list[Any]) -> RunTarget:
    run_id, visit, phase, fence, status, last_entry = values
    return RunTarget(run_id, visit, phase and Phase(phase), fence, status and Status(status), last_entry)
