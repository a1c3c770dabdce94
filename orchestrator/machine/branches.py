"""What a parent does with news of its children: it counts them, settles a race, and has finished ones undone."""

from __future__ import annotations

from collections.abc import Sequence

from orchestrator.machine import children, position
from orchestrator.machine.builder import TransitionBuilder
from orchestrator.machine.inputs import ChildrenToUndo
from orchestrator.machine.payloads import CancelRequest, ChildUpdate, UndoRequest
from orchestrator_stores.engine_state import ChildGroup
from orchestrator_stores.enums import HookName, InboxKind, Outcome
from orchestrator_stores.records import NO_VISIT, RunRow


def count(builder: TransitionBuilder, update: ChildUpdate) -> None:
    run, related, group = builder.run, builder.run.related, builder.run.related.child_group
    if group is None or update.visit not in (None, group.visit):
        _count_in_background(builder, update)
        return
    if position.is_won(group):
        related.child_group = children.counted(group, update.model_copy(update={"stuck": 0}), releasing=False)
        _count_in_background(builder, update)
        return
    waits = run.control.next_move is None
    group = related.child_group = children.counted(group, update, releasing=waits)
    if group.until is None or not update.ended or update.failure:
        return
    if waits:
        related.child_group = group.model_copy(update={"winners": (*(group.winners or ()), update.no)})
        end_race_if_won(builder)
    elif update.undoable:
        _undo(builder, [update.id])


def _count_in_background(builder: TransitionBuilder, update: ChildUpdate) -> None:
    related = builder.run.related
    if update.undoable:  # it finished before the cancel reached it
        _undo(builder, [update.id])
    if related.background:
        rest = children.counted(related.background, update.model_copy(update={"failure": None}), releasing=False)
        related.background = rest if rest.ended < rest.total else None


def end_race_if_won(builder: TransitionBuilder) -> None:
    """Cancel the losers. From now on only the run's ending waits for them."""
    run, group = builder.run, builder.run.related.child_group
    if group is None or not position.is_won(group) or group.ended == group.total:
        return
    _add_to_background(run, group.total - group.ended, group.stuck, group.stuck_ids)
    run.related.child_group = group.model_copy(update={"stuck": 0, "stuck_ids": ()})
    builder.out.cancel_children = CancelRequest(reason=f"It lost the race of its parent {run.id}.").text()


def undo_finished_losers(builder: TransitionBuilder, spawned: Sequence[RunRow]) -> None:
    """After a restart, more children may have finished already than the race has winners."""
    group = builder.run.related.child_group
    if group is None or group.winners is None:
        return
    winners = set(group.winners)
    if ids := [child.id for child in spawned if child.child_no not in winners and position.can_be_undone(child)]:
        _undo(builder, ids)


def _add_to_background(run: RunRow, number: int, stuck: int = 0, stuck_ids: Sequence[str] = ()) -> None:
    rest = run.related.background or ChildGroup(parent=run.id, visit=NO_VISIT, total=0, on_error="collect")
    run.related.background = rest.model_copy(
        update={"total": rest.total + number, "stuck": rest.stuck + stuck, "stuck_ids": (*rest.stuck_ids, *stuck_ids)}
    )


def _undo(builder: TransitionBuilder, ids: Sequence[str]) -> None:
    _add_to_background(builder.run, len(ids))
    for child_id in ids:
        builder.post(child_id, InboxKind.UNDO, UndoRequest(parent=builder.run.id))


def undo_children(builder: TransitionBuilder, report: ChildrenToUndo) -> None:
    """One batch of the compensation that stands for a spawn's children. The next follows once these are undone."""
    cleanup = builder.run.cleanup
    if report.ids:
        builder.record_attempt(Outcome.SPAWNED, HookName.COMPENSATE, detail=f"Children to undo: {len(report.ids)}.")
        _undo(builder, report.ids)
    this, *later = cleanup.compensations
    if report.before is not None:
        later.insert(0, this.model_copy(update={"children_before": report.before}))
    cleanup.compensations = tuple(later)
    builder.compensate_next()
