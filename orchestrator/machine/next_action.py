"""`next_action(run, step, now)`: the only place that says what a worker does with a claimed run."""

from __future__ import annotations

from datetime import datetime
from enum import Enum, auto

from orchestrator.authoring.definition import StepSpec
from orchestrator.machine import position
from orchestrator_stores.enums import HookName, LossKind, Phase
from orchestrator_stores.records import RunRow


class Bookkeeping(Enum):
    """An action that loads no state and calls none of the flow's code."""

    ACQUIRE_KEY = auto()
    PLAN_COMPENSATION = auto()
    CONTINUE = auto()
    REPORT_TIMEOUT = auto()
    PAUSE_AFTER_CRASH = auto()
    UNDO_CHILDREN = auto()
    FIND_MESSAGE = auto()  # the oldest for a handler
    YIELD_TO_HANDLER = auto()


class Code(Enum):
    """An action that loads the state and may call the flow's code."""

    PREPARE = auto()
    RUN_HANDLER = auto()
    RESPAWN = auto()
    COMPUTE_DELAY = auto()
    RUN_HOOK = auto()  # that of the run's phase
    ENTER_STEP = auto()
    RESUBSCRIBE = auto()
    EXPIRE_DEADLINE = auto()
    RUN_REMINDER = auto()
    KEEP_WAITING = auto()
    RUN_BODY = auto()


NextAction = Bookkeeping | Code


def next_action(run: RunRow, step: StepSpec | None, now: datetime) -> NextAction:
    """The first rule that matches. `step` is the run's handler or step. Without it, only the row is asked.

    `now` is the claim's time, so that whoever finds an attempt lost can tell what it was running.
    """
    return (
        _without_code(run)
        or _after_loss_or_skip(run, step)
        or _for_handler(run)
        or _around_visit(run, step)
        or _in_visit(run, step, now)
    )


def may_be_reminding(run: RunRow, now: datetime) -> bool:
    """From the row alone. A handler's message does not count, since it may have come after the attempt began."""
    if run.phase is Phase.HANDLE:
        return False
    before_visit = _without_code(run) or _after_loss_or_skip(run, None) or _around_visit(run, None)
    return before_visit is None and _in_visit(run, None, now) is Code.RUN_REMINDER


def step_is_not_due(run: RunRow, now: datetime) -> bool:
    """True if the row alone shows that an attempt claimed at `now` is for neither the step's code nor a handler."""
    if _without_code(run) or run.wait.reminder_skipped or _for_handler(run) is Bookkeeping.FIND_MESSAGE:
        return True
    if run.phase is Phase.HANDLE or _around_visit(run, None):
        return False
    return _in_visit(run, None, now) in (Code.EXPIRE_DEADLINE, Code.KEEP_WAITING)


def calls_handler(run: RunRow) -> bool:
    """True if its attempt is that of a handler, with a message."""
    return _for_handler(run) is Code.RUN_HANDLER


def pending_hook(run: RunRow) -> HookName | None:
    """What the history calls the code of the run's phase: None for the step's body."""
    if run.phase is not Phase.TICK:
        return position.PHASE_HOOKS.get(run.phase) or HookName(run.phase.value)
    if run.wait.listening and not position.has_unread(run):
        return HookName.WAIT
    return None


def _without_code(run: RunRow) -> Bookkeeping | None:
    if run.phase is Phase.ACQUIRE_KEY:
        return Bookkeeping.ACQUIRE_KEY
    if run.phase is Phase.PLAN_COMPENSATION:
        return Bookkeeping.PLAN_COMPENSATION
    if run.phase in (Phase.LEAVE, Phase.JOIN_REST) or (run.phase is Phase.COMPENSATE and not run.cleanup.compensations):
        return Bookkeeping.CONTINUE
    if run.phase is Phase.COMPENSATE and run.cleanup.compensations[0].children_before is not None:
        return Bookkeeping.UNDO_CHILDREN
    return None


def _after_loss_or_skip(run: RunRow, step: StepSpec | None) -> Bookkeeping | None:
    if run.wait.reminder_skipped:
        return Bookkeeping.CONTINUE
    if run.attempts.lost is LossKind.TIMEOUT:
        return Bookkeeping.REPORT_TIMEOUT
    crashed = run.attempts.lost is LossKind.CRASHED
    if crashed and step is not None and step.at_most_once and pending_hook(run) in position.HAVE_EFFECTS:
        return Bookkeeping.PAUSE_AFTER_CRASH
    return None


def _for_handler(run: RunRow) -> NextAction | None:
    interrupted = run.control.interrupted
    if interrupted is None:
        return (
            Bookkeeping.YIELD_TO_HANDLER if position.for_handlers(run) and position.handler_is_due(run, None) else None
        )
    if not position.for_handlers(run):
        return Code.PREPARE
    if interrupted.name is None or run.control.skips_message:
        return Bookkeeping.FIND_MESSAGE
    return Code.RUN_HANDLER


def _around_visit(run: RunRow, step: StepSpec | None) -> Code | None:
    if run.phase is Phase.PREPARE:
        return Code.PREPARE
    if respawns(run):
        return Code.RESPAWN
    if run.phase is Phase.COMPUTE_DELAY:
        return Code.COMPUTE_DELAY
    if run.phase in (Phase.EXIT, Phase.RESET, Phase.COMPENSATE):
        return Code.RUN_HOOK
    # A deploy may give a step something to wait for after the run has entered it.
    gained_wait = step is not None and bool(step.waits) and not run.wait.awaits and run.phase is Phase.TICK
    if run.entered_at is None or gained_wait:
        return Code.ENTER_STEP
    return None


def _in_visit(run: RunRow, step: StepSpec | None, now: datetime) -> Code:
    if position.events_changed(run, step):
        return Code.RESUBSCRIBE
    if position.expired(run, now):
        return Code.EXPIRE_DEADLINE
    if run.phase is Phase.ENTER:
        return Code.RUN_HOOK
    if run.phase is Phase.REMIND:
        return Code.RUN_REMINDER
    if position.signalled(run):
        return Code.RUN_BODY
    wait = run.wait
    body_not_due = wait.listening or run.phase is Phase.JOIN or (wait.tick_at is not None and wait.tick_at > now)
    # A reminder never comes between the attempts of a tick.
    if wait.remind_at is not None and wait.remind_at <= now and (body_not_due or run.attempt == 1):
        return Code.RUN_REMINDER
    lost_its_wait = wait.listening and step is not None and not step.waits  # in a deploy
    if body_not_due and not lost_its_wait:
        return Code.KEEP_WAITING
    return Code.RUN_BODY


def respawns(run: RunRow) -> bool:
    """True if the run was restarted at a spawn, and has not made that spawn's children again yet."""
    carried = run.restart.carried
    if carried is None or carried.anew or run.phase not in (Phase.COMPUTE_DELAY, Phase.OPEN_WAIT, Phase.TICK):
        return False
    return carried.group.visit == run.visit and not position.spawned_here(run)
