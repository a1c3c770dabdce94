"""Works out where a run goes on from an ended one."""

from __future__ import annotations

from typing import Any

from orchestrator.authoring.definition import Definition, NewRun
from orchestrator.machine import children
from orchestrator_stores.engine_state import (
    CarriedSpawn,
    ControlState,
    EarlierRuns,
    KeyOrigin,
    RelatedRuns,
    RestartState,
)
from orchestrator_stores.enums import Outcome, Phase, Status
from orchestrator_stores.records import INHERITED, Entry, RunRow

_KEPT = (*INHERITED, "hero_type", "hero_id", "run_key", "schedule", "scheduled_for")


def like(old: RunRow, definition: Definition, state: str) -> NewRun:
    """A run with this state, and the options that `old` was started with."""
    given = old.options.overrides
    kept: dict[str, Any] = {"redacted": given.redacted, "reports_end": old.options.reports_end}
    return NewRun(definition, state, given.queue, old.priority, given.timeout, given.label, **kept)


def fields_after(old: RunRow, definition: Definition, step: str | None, attempted: bool) -> dict[str, Any]:
    """The arguments of `new_run` for a run that goes on from `old`: at `step`, or else in the visit that it ended at.

    `attempted` is whether that visit's body or `on_enter` was attempted, so that it has served its delay.
    """
    fields: dict[str, Any] = {name: getattr(old, name) for name in _KEPT}
    fields |= {"step": step or old.step, "hero_model": old.options.hero_model}
    earlier = old.restart.earlier or EarlierRuns(ids=(), since=old.created_at)
    restart = RestartState(EarlierRuns(ids=(*earlier.ids, old.id), since=earlier.since))
    control, carried, completed = ControlState(), old.restart.carried, old.restart.completed_step
    status, group = old.status, old.related.child_group
    if before := old.restart.before_finalizer:
        status, group = before.status, before.child_group

    if step is None and completed:  # only a cancel kept the run from going on
        control.next_move = completed.move
        fields |= {"phase": Phase.LEAVE, "result": completed.result}
    elif group and (group.parent, group.visit) == (old.id, old.visit):
        carried, group = CarriedSpawn(step=old.step, group=children.as_ended(group)), group.before

    if step is None:
        origin = old.options.origin
        if origin is None or origin.visit != old.visit:
            origin = KeyOrigin(old.id, old.visit)
        restart.carried = carried
        if old.restart.lost_visit == old.visit:
            restart.lost_visit = old.visit
        fields |= {"origin": origin, "visit": old.visit, "tick": old.tick, "step_no": old.step_no}
        if attempted:
            fields.setdefault("phase", Phase.TICK)
    elif carried:
        # Naming a step asks for new children where the spawn had ended well, or has been undone.
        undone = old.cleanup.compensated and carried.step in definition.compensable
        if status is not Status.FINISHED and not undone:
            restart.carried = carried.model_copy(update={"anew": True})
    related = RelatedRuns(children.as_ended(group) if group else None)
    return {**fields, "control": control, "related": related, "restart": restart}


def notes(old: RunRow, new: RunRow, by: str | None) -> list[Entry]:
    """The history entries that link the two."""

    def note(run: RunRow, outcome: Outcome, other: RunRow) -> Entry:
        return Entry(run.id, "operator", run.step, run.visit, outcome, new.created_at, detail=other.id, actor=by)

    if new.status.ended:  # the copy of a finished child
        return [note(new, Outcome.CONTINUES, old)]
    return [note(new, Outcome.CONTINUES, old), note(old, Outcome.RESTARTED, new)]
