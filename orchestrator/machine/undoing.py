"""Compensates a finished child. Its own status is final, so a run of the same flow does that in its place."""

from __future__ import annotations

from orchestrator import validation
from orchestrator.machine import children, position, routing
from orchestrator.machine.builder import TransitionBuilder
from orchestrator.machine.payloads import ChildUpdate, UndoRequest
from orchestrator_stores.engine_state import CleanupState, PlannedEnd, Position, RestartState, StartOptions
from orchestrator_stores.enums import InboxKind, Outcome, Phase, Status
from orchestrator_stores.records import INHERITED, NO_VISIT, InboxMessage, RunRow

_KEPT = (*INHERITED, "state", "label", "visit", "hero_type", "hero_id", "run_key", "child_no", "priority", "turn_key")


def nothing_to_undo(child_id: str, request: UndoRequest) -> InboxMessage:
    update = ChildUpdate(id=child_id, stuck=0, ended=1, failure=None, visit=NO_VISIT)
    return InboxMessage(request.parent, InboxKind.CHILD, payload=update.text())


def undo(builder: TransitionBuilder, request: UndoRequest) -> None:
    """The child's row must have been read with its state."""
    child = builder.run
    if not position.can_be_undone(child):
        builder.out.messages.append(nothing_to_undo(child.id, request))
        return
    run = _run_in_place_of(builder, request.parent)
    child.cleanup.compensated = True
    builder.record("link", Outcome.UNDONE, detail=run.id)
    builder.out.children.append(run)


def _run_in_place_of(builder: TransitionBuilder, parent_id: str) -> RunRow:
    child, now, group = builder.run, builder.now, builder.run.related.child_group
    run = RunRow(
        validation.new_run_id(),
        child.flow,
        child.version,
        child.step,
        child.queue,
        child.root_id,
        created_at=now,
        updated_at=now,
        due_at=now,
        phase=Phase.PLAN_COMPENSATION,
        fence=1,
        parent_id=parent_id,
        parent_visit=NO_VISIT,
        options=StartOptions(child.options.overrides, hero_model=child.options.hero_model, trace=child.options.trace),
        restart=RestartState(undoes=True, effects_in=child.restart.effects_in or child.id),
        **{name: getattr(child, name) for name in _KEPT},
    )
    place = Position(child.step, child.visit, child.tick, child.step_no)
    run.cleanup = CleanupState(
        ending=PlannedEnd(status=Status.CANCELLED, reason=f"It has undone run {child.id}.", place=place),
        compensable=child.cleanup.compensable,
        undoes_children=child.cleanup.undoes_children,
        needs_code=True,
    )
    run.related.child_group = children.as_ended(group) if group else None
    routing.schedule_message(run, now, builder.rules)
    return run
