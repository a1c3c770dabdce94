"""Questions about where a run stands, answered from its row alone."""

from __future__ import annotations

import hashlib
from datetime import datetime
from uuid import UUID

from orchestrator.authoring.definition import Definition, StepSpec
from orchestrator_stores.engine_state import ChildGroup, End, Goto
from orchestrator_stores.enums import HookName, Phase, Status
from orchestrator_stores.records import NO_VISIT, RunRow

UNKNOWN_CODE = "UnknownCode"
CONFLICT = "TransactionConflict"
IN_VISIT = (Phase.COMPUTE_DELAY, Phase.OPEN_WAIT, Phase.ENTER, Phase.TICK, Phase.REMIND, Phase.JOIN)
# The phases that a handler may come before. In the others the run has not begun, or is cleaning up.
INTERRUPTIBLE = (*IN_VISIT, Phase.LEAVE, Phase.EXIT, Phase.RESET)
OUTDATED = "-"  # a `handler_digest` that no code has
# The code that `recovery="pause"` runs at most once. None is the body.
HAVE_EFFECTS = (None, HookName.ON_ENTER, HookName.AFTER)
PHASE_HOOKS = {
    Phase.ENTER: HookName.ON_ENTER,
    Phase.REMIND: HookName.AFTER,
    Phase.EXIT: HookName.ON_EXIT,
    Phase.RESET: HookName.ON_RESET,
    Phase.COMPENSATE: HookName.COMPENSATE,
}


def has_unread(run: RunRow) -> bool:
    """True if a signal or an event that the visit waits for has been delivered and not yet used."""
    return not run.wait.unread.keys().isdisjoint(run.wait.awaits)


def wait_satisfied(run: RunRow) -> bool:
    """True if what the visit waits for has come. Its deadline then no longer counts."""
    return run.wait.listening and has_unread(run)


def signalled(run: RunRow) -> bool:
    """True if the body should run now for a delivered signal or event. This comes before reminders."""
    return run.phase is Phase.TICK and wait_satisfied(run)


def expired(run: RunRow, now: datetime) -> bool:
    return run.deadline_at is not None and run.deadline_at <= now and not wait_satisfied(run)


def events_changed(run: RunRow, spec: StepSpec | None) -> bool:
    """True if the step's events, or their keys, are not those that the run subscribed to."""
    if spec is None or spec.wait_digest is None or run.phase is not Phase.TICK or run.entered_at is None:
        return False
    return run.wait_digest != spec.wait_digest


def spawned_here(run: RunRow) -> bool:
    """True if the run's latest children are those of its present visit."""
    group = run.related.child_group
    return group is not None and (group.parent, group.visit) == (run.id, run.visit)


def owes_exit(run: RunRow) -> bool:
    """True if the visit's body has begun, or may have."""
    return run.entered_at is not None or run.attempts.maybe_entered


def is_won(group: ChildGroup) -> bool:
    """True for a race that has all of its winners."""
    return group.until is not None and len(group.winners or ()) >= group.until


def live_children(run: RunRow) -> int:
    """How many children the run's step waits for. A race's losers are not among them."""
    group = run.related.child_group
    return group.total - group.ended if group and not is_won(group) else 0


def can_be_undone(run: RunRow) -> bool:
    """True for a finished run that may have something to compensate, and has not been compensated."""
    cleanup = run.cleanup
    has_effects = bool(cleanup.compensable) or cleanup.undoes_children
    return run.status is Status.FINISHED and has_effects and not cleanup.compensated


def has_subscriptions(run: RunRow) -> bool:
    """True if its step or one of its handlers listens for an event."""
    return bool(run.wait.subscribed or run.wait.handler_topics)


def handlers_listen(run: RunRow) -> bool:
    return not (run.wait.handlers_closed or run.cleanup.ending or run.status.ended)


def for_handlers(run: RunRow) -> list[str]:
    """The names of the delivered messages that wait for a handler."""
    return [name for name in run.wait.handled if name in run.wait.unread]


def handlers_outdated(run: RunRow, definition: Definition | None) -> bool:
    """True if the handlers' events, or their keys, may not be those that the run subscribed to."""
    if definition is None:
        return run.handler_digest == OUTDATED
    return definition.handler_digest not in (None, run.handler_digest)


def handler_is_due(run: RunRow, definition: Definition | None) -> bool:
    """True if the run must be interrupted: for a handler's message, or to subscribe its handlers anew."""
    if not (for_handlers(run) or handlers_outdated(run, definition)):
        return False
    return may_be_interrupted(run)


def may_be_interrupted(run: RunRow) -> bool:
    if run.phase is Phase.LEAVE and isinstance(run.control.next_move, Goto):
        return False  # that calls no code, and a handler could not run at a step that a deploy has removed
    return handlers_listen(run) and run.phase in INTERRUPTIBLE and not run.control.held


def is_ending(run: RunRow) -> bool:
    """True if the run is on its way to an ending that a cancel can no longer change."""
    move = run.control.next_move
    return run.cleanup.ending is not None or (isinstance(move, End) and move.status is not Status.FINISHED)


def is_blocked_by_pause(run: RunRow) -> bool:
    """True if the run is paused, or waits for a child that is blocked by a pause."""
    group = run.related.background if run.phase is Phase.JOIN_REST else run.related.child_group
    return run.status is Status.PAUSED or (not run.status.ended and group is not None and group.stuck > 0)


def is_paused_for_code(run: RunRow) -> bool:
    """True if the run is paused until a worker has its code."""
    return run.status is Status.PAUSED and run.error_type == UNKNOWN_CODE


def is_rerunning(run: RunRow) -> bool:
    """True if an attempt is running after a conflict. A write to the run's row would now cause another."""
    return run.status is Status.RUNNING and run.error_type == CONFLICT


def takes(run: RunRow, name: str, visit: int | None) -> bool:
    """True if a signal or event, sent for this visit or for none, may still be used."""
    if run.status.ended or is_ending(run):
        return False
    if visit == NO_VISIT:
        return not run.wait.handlers_closed
    if visit not in (None, run.visit):
        return False
    return name not in run.wait.closed_signals or (visit is not None and bool(run.wait.awaits))


def idempotency_key(run: RunRow, visit: int, tick: int, hook: str | None) -> str:
    """The key of a body or a hook. It leaves out the step's name, so that a rename does not change it."""
    origin = run.options.origin
    owner = origin.run_id if origin and origin.visit == visit else run.id
    if hook is None:
        part = str(tick)
    elif hook in (HookName.GUARD, HookName.ON_RESUME, HookName.AFTER):
        part = f"{hook}/{tick}"
    else:
        part = f"{hook}/0"
    return _uuid_of(f"{owner}/{visit}/{part}")


def handler_key(run: RunRow, message_id: int | None) -> str:
    """The idempotency key of a handler. It belongs to the message, wherever the run is."""
    return _uuid_of(f"{run.id}/handler/{message_id}")


def state_digest(run: RunRow) -> str:
    return _uuid_of(run.state or "")


def _uuid_of(text: str) -> str:
    return str(UUID(bytes=hashlib.sha256(text.encode()).digest()[:16], version=4))
