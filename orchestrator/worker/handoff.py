"""Says when a worker may go on to a run's next step itself, without a message."""

from __future__ import annotations

from orchestrator.authoring.definition import Definition
from orchestrator_stores.enums import Status
from orchestrator_stores.records import Transition

_LONGEST = 1.0


def may_go_on(transition: Transition, definition: Definition, elapsed: float) -> bool:
    """True if the next step of an express flow is due now and fits in a task that has run for `elapsed` seconds."""
    before, run = transition.before, transition.run
    if not definition.express or (run.status, run.due_at, run.queue) != (Status.READY, run.updated_at, before.queue):
        return False
    for spec in (definition.find(before.step), definition.find(run.step)):
        if spec is None or spec.timeout is not None or spec.limit is not None:
            return False
    # The task's default time limit is counted from its start, and must not cut a later step much shorter.
    return elapsed < min(_LONGEST, (before.timeout or 100) / 100)
