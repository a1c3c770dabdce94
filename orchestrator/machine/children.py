"""Counts, releases and describes the children of a spawn. Each function takes a group and changes nothing."""

from __future__ import annotations

from collections.abc import Sequence

from orchestrator.authoring.results import StepResult
from orchestrator.machine import position
from orchestrator.machine.payloads import ChildUpdate
from orchestrator_stores.engine_state import ChildGroup
from orchestrator_stores.enums import Status
from orchestrator_stores.records import NO_VISIT, RunRow

_NAMED_CHILDREN = 5


def new_group(parent: RunRow, children: Sequence[RunRow], spawn: StepResult) -> ChildGroup:
    """After a restart, some of the children have finished already."""
    finished = [number for number, child in enumerate(children) if child.status.ended]
    released = next((number for number, child in enumerate(children) if child.control.held), len(children))
    old, carried = parent.related.child_group, parent.restart.carried
    earlier_winners = set(carried.group.winners or ()) if carried else set()
    winners = sorted(finished, key=lambda number: number not in earlier_winners)[: spawn.until]
    return ChildGroup(
        parent=parent.id,
        visit=parent.visit,
        total=len(children),
        on_error=spawn.on_error,
        limit=spawn.limit or len(children),
        released=released,
        ahead=tuple(number for number in finished if number >= released),
        ended=len(finished),
        before=as_ended(old) if old else None,
        named=spawn.names is not None or None,
        undo=spawn.undo or None,
        until=spawn.until,
        winners=tuple(winners) if spawn.until else None,
    )


def as_ended(group: ChildGroup) -> ChildGroup:
    """Just enough of a group to read its results again."""
    return ChildGroup(
        parent=group.parent,
        visit=group.visit,
        total=group.total,
        on_error=group.on_error,
        limit=group.limit,
        ended=group.total,
        named=group.named,
        undo=group.undo,
        until=group.until,
        winners=group.winners,
    )


def update_for_parent(before: RunRow, child: RunRow) -> ChildUpdate | None:
    """What a child's parent must be told of this change, if anything."""
    stuck = 0
    if position.is_blocked_by_pause(child) != position.is_blocked_by_pause(before):
        stuck = 1 if position.is_blocked_by_pause(child) else -1
    if child.status.ended and not before.status.ended:
        failure = None
        if child.status is not Status.FINISHED:
            failure = (
                f"Child {child.child_no} ({child.label or child.flow}, run {child.id}) {child.status}: {child.reason}"
            )
        undoable = position.can_be_undone(child)
        return ChildUpdate(
            id=child.id,
            no=child.child_no,
            stuck=stuck,
            ended=1,
            failure=failure,
            visit=child.parent_visit,
            undoable=undoable,
        )
    if stuck:
        return ChildUpdate(id=child.id, stuck=stuck, ended=0, failure=None, visit=child.parent_visit)
    return None


def counted(group: ChildGroup, update: ChildUpdate, *, releasing: bool) -> ChildGroup:
    """The group after one child's update. `releasing` is false once the parent lets no more of them begin."""
    changes: dict[str, object] = {"ended": group.ended + update.ended}
    if update.ended and releasing and update.no is not None and update.no >= group.released:
        changes["ahead"] = (*group.ahead, update.no)
    if update.failure:
        changes |= {"failed": group.failed + 1, "failure": group.failure or update.failure[:4000]}
    if update.stuck:
        named = [child for child in group.stuck_ids if child != update.id]
        if update.stuck > 0:
            named.append(update.id)
        changes |= {"stuck": group.stuck + update.stuck, "stuck_ids": tuple(named[:_NAMED_CHILDREN])}
    return group.model_copy(update=changes)


def released(group: ChildGroup) -> ChildGroup:
    """The group with as many children released as its limit allows. Those in `ahead` neither free nor take a slot."""
    count, ahead = group.released, set(group.ahead)
    going = count - (group.ended - len(ahead))
    while count < group.total and going < group.limit:
        if count in ahead:
            ahead.remove(count)
        else:
            going += 1
        count += 1
    return group.model_copy(update={"released": count, "ahead": tuple(sorted(ahead))})


def failure_of(group: ChildGroup) -> str | None:
    """Why the parent must fail, if it must."""
    if group.until is None:
        return group.failure if group.on_error == "fail" else None
    if position.is_won(group) or group.total - group.failed >= group.until:
        return None
    return f"{group.until} of {group.total} children had to finish, and {group.failed} cannot. {group.failure}"


def waiting_reason(group: ChildGroup, *, leaving: bool = False) -> str:
    """A run that is `leaving` its step waits for all of its children to end, even in a race."""
    live = group.total - group.ended
    reason = f"Waiting for {live} of {group.total} children."
    if group.visit == NO_VISIT:
        reason = f"Waiting for children that have lost a race or are being undone ({live} left)."
    elif group.until is not None and not leaving:
        reason = f"Waiting for the first {group.until - len(group.winners or ())} of {live} children."
    if not group.stuck:
        return reason
    named = f"Child {group.stuck_ids[0]}" if group.stuck_ids else "A child"
    return (
        f"{reason} {named} is paused, or waits for a paused child ({group.stuck} in all): resume, skip or "
        f"cancel it. `orchestrator list --parent {group.parent}` shows them."
    )
