"""The run that an action is meant for, as its caller saw it, and the one check that it is still so."""

from __future__ import annotations

from dataclasses import dataclass, replace

import sqlalchemy as sa

from orchestrator.errors import InvalidTransition
from orchestrator.machine.refusals import fence_to_skip, phase_to_skip
from orchestrator_stores.enums import Phase, Status
from orchestrator_stores.records import RunRow
from orchestrator_stores.runs import interventions, queries

_OUTCOME_WORDS = {"forced": "cancelled", "continues": "started"}


@dataclass(frozen=True, slots=True)
class RunTarget:
    """A run, and what must still be true of it. A field that is None is not checked.

    `last_entry` is the id of the newest history entry that the caller could know of: no operator may have acted since.
    """

    run_id: str
    visit: int | None = None
    phase: Phase | None = None
    fence: int | None = None
    status: Status | None = None
    last_entry: int | None = None
    filter: queries.RunFilter | None = None

    def check(self, connection: sa.Connection, run: RunRow) -> None:
        """Raise `InvalidTransition` if the run is no longer as it was seen. Call it while the run is locked."""
        if change := self._change(connection, run):
            raise InvalidTransition(f"Run {run.id} {change}. Look at it again.")

    def _change(self, connection: sa.Connection, run: RunRow) -> str | None:
        if self.visit not in (None, run.visit):
            return f"has moved on to {run.step}"
        if self.filter and not _matches(run, self.filter):
            return f"no longer matches the filter: it is {run.status} at {run.step}"
        done = self.last_entry is not None and interventions.latest_since(connection, run.id, self.last_entry)
        if done:
            word = _OUTCOME_WORDS.get(done.outcome, done.outcome)
            return f"has been {word} by {done.actor or 'someone'} in the meantime"
        if self.status not in (None, run.status):
            return f"is no longer {self.status}: it is {run.status}"
        if self.phase not in (None, phase_to_skip(run)):
            return f"has moved on within {run.step}"
        if self.fence not in (None, run.fence):
            return "has run again since it was chosen"
        return None


def _matches(run: RunRow, which: queries.RunFilter) -> bool:
    """Whether the run matches those parts of the filter that can change."""
    if which.statuses and run.status not in which.statuses:
        return False
    return which.step in (None, run.step) and which.error_type in (None, run.error_type)


def target_for(action: str, run: RunRow, last_entry: int, which: queries.RunFilter | None = None) -> RunTarget:
    """The target of an action on a run as it is now. `which` is the filter that chose the run, if one did."""
    target = RunTarget(run.id, last_entry=last_entry, filter=which)
    # A pause has to catch a run that is moving. So does the cancel of whatever matches a filter.
    if action in ("pause", "restart") or (action == "cancel" and which):
        return target
    # Not a later pause, which may be at a step that must never run twice.
    if action == "resume" or run.status is Status.PAUSED:
        return replace(target, visit=run.visit, fence=run.fence)
    # What a waiting run waits for may have come since.
    if run.status is Status.WAITING:
        target = replace(target, visit=run.visit, status=run.status)
    # Not the fence, which a polling step changes at each tick.
    if action == "wake":
        target = replace(target, visit=run.visit)
    if action == "skip":
        target = replace(target, visit=run.visit, phase=phase_to_skip(run), fence=fence_to_skip(run))
    return target
