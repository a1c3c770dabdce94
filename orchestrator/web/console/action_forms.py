"""Carries a run's target through a form, so that an action applies to the run as it was on screen."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from orchestrator.client import reading
from orchestrator.client.targets import RunTarget
from orchestrator.errors import InvalidInput
from orchestrator_stores.enums import Phase, Status

_NUMBER = "([0-9]{0,18})"
_TARGET = re.compile(f"([0-9a-f-]{{36}}):{_NUMBER}:({'|'.join(Phase)}|):{_NUMBER}:({'|'.join(Status)}|):{_NUMBER}")


def encoded(target: RunTarget) -> str:
    """The target without its filter, as text without spaces."""
    parts = (target.run_id, target.visit, target.phase, target.fence, target.status, target.last_entry)
    return ":".join("" if part is None else str(part) for part in parts)


def position_of(target: RunTarget) -> str:
    """Text that changes when a run leaves the place that the target is for, and not with each entry of its history."""
    return encoded(replace(target, last_entry=None)).partition(":")[2].replace(":", "-")


def decoded(text: str) -> RunTarget:
    found = _TARGET.fullmatch(text)
    if found is None:
        raise InvalidInput("The form does not say how the run stood when you saw it. Load the page again.")
    run_id, visit, phase, fence, status, last_entry = found.groups()
    return RunTarget(
        reading.run_id_of(run_id),
        visit=int(visit) if visit else None,
        phase=Phase(phase) if phase else None,
        fence=int(fence) if fence else None,
        status=Status(status) if status else None,
        last_entry=int(last_entry) if last_entry else None,
    )


def sent_for(run_id: str, form: Mapping[str, str]) -> RunTarget:
    """The target of a form that was posted to this run's address."""
    target = decoded(form.get("target", ""))
    if target.run_id != run_id:
        raise InvalidInput("The form is for another run. Load the page again.")
    return target
