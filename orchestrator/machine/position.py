"""Questions about where a run stands, answered from its row alone."""

from __future__ import annotations

import hashlib
from datetime import UTC, datetime
from uuid import UUID

from orchestrator.authoring.definition import StepSpec
from orchestrator_stores.enums import Phase, Status
from orchestrator_stores.records import RunRow

UNKNOWN_CODE = "UnknownCode"
IN_VISIT = (Phase.COMPUTE_DELAY, Phase.OPEN_WAIT, Phase.ENTER, Phase.TICK, Phase.REMIND, Phase.JOIN)
PHASE_HOOKS = {
    Phase.ENTER: "on_enter",
    Phase.REMIND: "after",
    Phase.EXIT: "on_exit",
    Phase.RESET: "on_reset",
    Phase.COMPENSATE: "compensate",
}


def at(timestamp: float | None) -> datetime | None:
    return None if timestamp is None else datetime.fromtimestamp(timestamp, UTC)


def has_mail(run: RunRow) -> bool:
    return bool(run.mail and run.awaits and not run.mail.keys().isdisjoint(run.awaits))


def wait_satisfied(run: RunRow) -> bool:
    """What the visit waits for has come, so its deadline no longer counts, though a hook may have to end first."""
    return run.listening and has_mail(run)


def signalled(run: RunRow) -> bool:
    """The body is owed a message now. That outranks the reminders too."""
    return run.phase is Phase.TICK and wait_satisfied(run)


def expired(run: RunRow, now: datetime) -> bool:
    return run.deadline_at is not None and run.deadline_at <= now and not wait_satisfied(run)


def body_not_due(run: RunRow, now: datetime) -> bool:
    """Time alone does not make the body due."""
    return run.listening or run.phase is Phase.JOIN or (at(run.tick_at) or now) > now


def reminds(run: RunRow, now: datetime) -> bool:
    """Whether an attempt made at this time runs a reminder. One never comes between the attempts of a tick."""
    if run.phase not in (Phase.TICK, Phase.JOIN):
        return run.phase is Phase.REMIND
    due = run.remind_at is not None and (at(run.remind_at) or now) <= now
    return due and not signalled(run) and (body_not_due(run, now) or run.attempt == 1)


def events_changed(run: RunRow, spec: StepSpec | None) -> bool:
    """True if the step's events, or their keys, are not those that the run subscribed to."""
    if spec is None or spec.wait_digest is None or run.phase is not Phase.TICK or run.entered_at is None:
        return False
    return run.wait_digest != spec.wait_digest


def spawned_here(run: RunRow) -> bool:
    return run.brood is not None and run.brood["visit"] == run.visit and run.brood["parent"] == run.id


def respawns(run: RunRow) -> bool:
    """True if the run was restarted at a spawn, and has not made that spawn's children again yet."""
    carried = run.carried
    if carried is None or carried.get("anew") or run.phase not in (Phase.COMPUTE_DELAY, Phase.OPEN_WAIT, Phase.TICK):
        return False
    return bool(carried["visit"] == run.visit and not spawned_here(run))


def owes_exit(run: RunRow) -> bool:
    """True if the visit's body has begun, or may have."""
    return run.entered_at is not None or run.maybe_entered


def live_children(run: RunRow) -> int:
    return int(run.brood["total"] - run.brood["ended"]) if run.brood else 0


def is_ending(run: RunRow) -> bool:
    """The run is on its way to an ending that a cancel can no longer change."""
    return run.ending is not None or (run.then or {}).get("status") in (Status.FAILED, Status.CANCELLED)


def is_blocked_by_pause(run: RunRow) -> bool:
    return run.status is Status.PAUSED or (not run.status.ended and bool(run.brood and run.brood.get("stuck")))


def is_paused_for_code(run: RunRow) -> bool:
    """Paused for want of code, to be resumed by a worker that has it."""
    return run.status is Status.PAUSED and run.error_type == UNKNOWN_CODE


def pending_hook(run: RunRow) -> str | None:
    """What the run's next attempt does, as the history calls it: None for the step's body."""
    if run.phase is Phase.TICK:
        return "wait" if run.listening and not has_mail(run) else None
    return PHASE_HOOKS.get(run.phase, run.phase.value)


def takes(run: RunRow, name: str, visit: int | None) -> bool:
    """Whether a signal or event, sent for this visit or for none, may still be used."""
    if run.status.ended or is_ending(run) or visit not in (None, run.visit):
        return False
    return name not in (run.spent or ()) or (visit is not None and bool(run.awaits))


def idempotency_key(run: RunRow, visit: int, tick: int, hook: str | None) -> str:
    """It leaves out the step's name, so that a rename does not change it."""
    seed = run.origin[0] if run.origin and run.origin[1] == visit else run.id
    part = tick if hook is None else f"{hook}/{tick if hook in ('guard', 'on_resume', 'after') else 0}"
    return str(UUID(bytes=hashlib.sha256(f"{seed}/{visit}/{part}".encode()).digest()[:16], version=4))
