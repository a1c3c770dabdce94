"""What each of an operator's actions does to a run. None of it needs the flow's code."""

from __future__ import annotations

import json
from typing import assert_never

from orchestrator.authoring.definition import StepSpec
from orchestrator.errors import InvalidTransition
from orchestrator.machine import handlers, interruptions, position
from orchestrator.machine.builder import HELD_REASON, TransitionBuilder
from orchestrator.machine.inputs import Action, Cancel, Patch, Pause, Resume, Skip, Wake
from orchestrator.machine.next_action import pending_hook
from orchestrator.machine.payloads import CancelRequest
from orchestrator_stores.engine_state import NEXT, End, Goto, PauseRequest
from orchestrator_stores.enums import HookName, LossKind, Outcome, PausedFrom, Phase, Status
from orchestrator_stores.records import RunRow

_ENDED = {Status.FINISHED: "finished", Status.FAILED: "failed", Status.CANCELLED: "been cancelled"}


def refusal(run: RunRow, action: Action, spec: StepSpec | None) -> str | None:
    """Why the action makes no sense for the run, if it makes none. `spec` is its step, where this process has it."""
    # A failed or cancelled run may be patched for its restart.
    if run.status.ended and (run.status is Status.FINISHED or not isinstance(action, Patch)):
        name = type(action).__name__.lower()
        return f"Cannot {name} run {run.id}: it has {_ENDED[run.status]}. Use restart for a new run."
    if run.control.interrupted and isinstance(action, Skip | Wake) and not is_at_failed_handler(run):
        run = _uninterrupted(run, isinstance(action, Wake))
    match action:
        case Pause() if run.status is Status.PAUSED:
            return f"Run {run.id} is already paused."
        case Pause() if isinstance(run.control.request, End):
            return f"Cannot pause run {run.id}: it is being cancelled."
        case Resume() if run.status is not Status.PAUSED and not _withdraws_pause(run, action):
            return f"Cannot resume run {run.id}: it is {run.status}, not paused."
        case Resume() if action.step and (position.is_ending(run) or run.phase is Phase.ACQUIRE_KEY):
            return f"Run {run.id} is ending or has not begun, so it cannot go to a step. Resume it as it is."
        case Skip() if run.status is Status.RUNNING:
            return f"Cannot skip {run.step} of run {run.id} while it is running. Pause the run first."
        case Skip() if is_at_failed_handler(run):
            return None
        case Skip() if _is_between_steps(run):
            return f"Run {run.id} is between steps, so there is nothing to skip."
        case Skip() if position.is_paused_for_code(run) and spec is None and run.cleanup.ending is None:
            return f"No worker knows what follows {run.step} in run {run.id}. Resume it at a step."
        case Cancel() if position.is_ending(run) and not action.force:
            return (
                f"Run {run.id} is already ending. Let it clean up, resume or skip it if it is paused, or cancel "
                "it with force."
            )
        case Wake() if run.status is Status.PAUSED:
            return f"Run {run.id} is paused. Resume it first."
        case Wake() if not _is_held_back(run):
            return (
                f"Run {run.id} is {run.status}, and no delay, retry or stay holds it back. {run.reason or ''}".strip()
            )
        case Patch() if run.status is Status.RUNNING:
            return f"Cannot patch run {run.id} while {run.step} is running. Pause the run first."
        case Patch() if run.options.debounce and not run.status.ended:
            return f"Run {run.id} will begin with the state of its latest start. Start it again with the new values."
        case Patch() if action.based_on != position.state_digest(run):
            return f"The state of run {run.id} has changed since this patch was made. Look at it again."
    return None


def is_at_failed_handler(run: RunRow) -> bool:
    """True if it is a handler that holds the run up. Otherwise a skip or a wake is meant for its step."""
    stopped = run.attempts.failures or run.control.paused_from is PausedFrom.ATTEMPT or position.is_paused_for_code(run)
    return bool(run.control.interrupted and position.for_handlers(run) and stopped)


def phase_to_skip(run: RunRow) -> Phase:
    """The work that a skip would give up. Handlers that come and go meanwhile do not change it."""
    interrupted = run.control.interrupted
    return interrupted.phase if interrupted and not is_at_failed_handler(run) else run.phase


def _uninterrupted(run: RunRow, even_running: bool) -> RunRow:
    """A copy of the run as it will be after its handlers."""
    copy = run.copy()
    saved = interruptions.restore(copy)
    if saved and (run.status is Status.READY or (even_running and run.status is Status.RUNNING)):
        copy.status, copy.due_at, copy.reason = saved.status, saved.due_at, saved.reason
    return copy


def _is_held_back(run: RunRow) -> bool:
    """True if only time keeps the run from its next attempt. A limit's rate and a debounce are not for a wake."""
    if run.status is not Status.READY or run.phase in (Phase.ACQUIRE_KEY, Phase.PREPARE):
        return False
    if run.ticket and run.phase is not Phase.HANDLE:
        return False
    if run.phase is Phase.COMPUTE_DELAY:  # a worker has yet to work out for how long
        return True
    return any(time is not None and time > run.updated_at for time in (run.due_at, run.wait.tick_at))


def _withdraws_pause(run: RunRow, action: Resume) -> bool:
    return isinstance(run.control.request, PauseRequest) and action.step is None


def _is_between_steps(run: RunRow) -> bool:
    if run.phase is Phase.PLAN_COMPENSATION:
        return not position.is_paused_for_code(run)  # then a skip gives up the compensations that no worker has
    leaving = run.phase is Phase.JOIN and run.control.next_move is not None
    return leaving or run.control.held or run.phase in (Phase.ACQUIRE_KEY, Phase.PREPARE, Phase.LEAVE, Phase.JOIN_REST)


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
    if _withdraws_pause(run, action):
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
