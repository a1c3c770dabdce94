"""What each of an operator's actions does to a run. None of it needs the flow's code."""

from __future__ import annotations

import json
from typing import assert_never

from orchestrator.errors import InvalidTransition
from orchestrator.machine import handlers, interruptions, position
from orchestrator.machine.builder import HELD_REASON, TransitionBuilder
from orchestrator.machine.inputs import Action, Cancel, Patch, Pause, Resume, Skip, Wake
from orchestrator.machine.next_action import pending_hook
from orchestrator.machine.payloads import CancelRequest
from orchestrator.machine.refusals import is_at_failed_handler, refusal, withdraws_pause
from orchestrator_stores.engine_state import NEXT, End, Goto, PauseRequest
from orchestrator_stores.enums import HookName, LossKind, Outcome, PausedFrom, Phase, Status


def apply(builder: TransitionBuilder, action: Action) -> None:
    """Raises `InvalidTransition` with the action's `refusal`, if it has one."""
    if reason := refusal(builder.run, action, builder.spec):
        raise InvalidTransition(reason)
    match action:
        case Pause():
            _pause(builder, action)
        case Resume():
            _resume(builder, action)
        case Skip():
            _skip(builder, action)
        case Cancel():
            _cancel(builder, action)
        case Wake():
            _wake(builder, action)
        case Patch():
            _patch(builder, action)
        case _:
            assert_never(action)


def _pause(builder: TransitionBuilder, action: Pause) -> None:
    run = builder.run
    builder.record("operator", Outcome.PAUSED, actor=action.by, detail=action.reason)
    reason = action.reason or f"Paused by {action.by or 'an operator'}. Resume it to go on."
    if run.status is Status.RUNNING:
        run.control.request, run.reason = PauseRequest(reason=reason), "It will pause when this attempt ends."
    else:
        builder.pause(reason)


def _resume(builder: TransitionBuilder, action: Resume) -> None:
    run, source = builder.run, builder.run.control.paused_from
    builder.record("operator", Outcome.RESUMED, actor=action.by, detail=action.step)
    if withdraws_pause(run, action):
        run.control.request = run.reason = None
        return
    if action.step:
        _forget_missing_step(builder)
        run.result = None  # of a finish whose on_exit had not run yet
        handlers.listen_again(builder)
        builder.leave(Goto(step=action.step))
        return
    run.attempts.failures, run.attempts.crashes, run.error_type = 0, 0, None
    if source is PausedFrom.ATTEMPT:
        run.attempt += 1
    if source is not PausedFrom.WAITING:
        builder.ready(run.due_at)
    elif run.control.held:
        builder.wait(None, HELD_REASON)
    elif run.phase is Phase.ACQUIRE_KEY:
        builder.ready()
    else:
        builder.schedule_next()


def _forget_missing_step(builder: TransitionBuilder) -> None:
    """A step that no worker has cannot run its on_exit, and must not keep the run from leaving it."""
    if position.is_paused_for_code(builder.run) and builder.run.phase is not Phase.HANDLE:
        builder.stop_waiting()  # first, or its signals would count as early ones for a later step
        builder.forget_entry()


def _skip(builder: TransitionBuilder, action: Skip) -> None:
    run = builder.run
    if is_at_failed_handler(run):
        builder.record("operator", Outcome.SKIPPED, actor=action.by, hook=HookName.HANDLER)
        handlers.skip(builder)
        return
    interruptions.restore(run)
    hook = position.PHASE_HOOKS.get(run.phase)
    builder.record("operator", Outcome.SKIPPED, actor=action.by, hook=hook)
    if run.phase is Phase.PLAN_COMPENSATION:
        run.cleanup.compensable = ()
        builder.begin_now(Phase.PLAN_COMPENSATION)
    elif run.phase is Phase.COMPENSATE:
        builder.after_hook(position.PHASE_HOOKS[run.phase])
    elif run.phase is Phase.REMIND and not position.is_paused_for_code(run):
        # Only the reminder: the wait goes on. A worker with the code knows when the next one is due.
        builder.begin_now(Phase.REMIND)
        run.wait.reminder_skipped = True
    elif run.phase in (Phase.EXIT, Phase.RESET):
        builder.notify("step_left")
        builder.forget_entry()
        builder.leave(run.control.next_move or NEXT)
    else:
        builder.leave(NEXT)


def _cancel(builder: TransitionBuilder, action: Cancel) -> None:
    run = builder.run
    outcome = Outcome.FORCED if action.force else Outcome.CANCELLED
    builder.record("operator", outcome, actor=action.by, detail=action.reason)
    how = End(status=Status.CANCELLED, reason=action.reason or f"Cancelled by {action.by or 'an operator'}.")
    if action.force:
        if position.live_children(run) or run.related.background:
            request = CancelRequest(reason=f"Its parent {run.id} was cancelled by force.", force=True)
            builder.out.cancel_children, builder.out.cancels_all = request.text(), True
        if run.status is Status.RUNNING and pending_hook(run) in (None, HookName.ON_ENTER):
            run.attempts.lost = LossKind.CRASHED  # its attempt will never report
        run.task_id = None
        interruptions.restore(run)
        builder.set_aside(exited=False)
        builder.plan_end(how)
        builder.end()
    elif run.status is Status.RUNNING:
        run.control.request, run.reason = how, "It will be cancelled when this attempt ends."
    else:
        _forget_missing_step(builder)
        builder.close_handlers()
        builder.leave(how)


def _wake(builder: TransitionBuilder, action: Wake) -> None:
    run = builder.run
    builder.record("operator", Outcome.WOKEN, actor=action.by)
    if is_at_failed_handler(run):
        builder.ready(None, run.reason)
        return
    run.wait.tick_at = None
    if saved := run.control.interrupted:  # the handler goes on, and the step is due after it
        phase = Phase.OPEN_WAIT if saved.phase is Phase.COMPUTE_DELAY else saved.phase
        interruptions.update(run, phase=phase, due_at=builder.now, reason=None)
        builder.keeps_ticket = True
    elif run.phase is Phase.COMPUTE_DELAY:
        builder.arrived(builder.now)
    else:
        builder.ready()


def _patch(builder: TransitionBuilder, action: Patch) -> None:
    run, fields = builder.run, ", ".join(action.changes)
    builder.record("operator", Outcome.PATCHED, actor=action.by, detail=fields, output=json.dumps(action.changes))
    run.state, run.version, run.hidden = action.state, action.version, action.hidden
    builder.keeps_ticket = True
    # The keys of its events may have changed, and only a worker reads those.
    if run.handler_digest and not run.status.ended:
        run.handler_digest = position.OUTDATED
    if run.wait.subscribed:
        run.wait_digest = None
        if run.phase is Phase.TICK and not run.ticket:
            builder.wake()
