"""What an operator's pause, resume, skip or cancel does to a run. None of it needs the flow's code or its state."""

from __future__ import annotations

from typing import assert_never

from orchestrator.authoring.definition import StepSpec
from orchestrator.errors import InvalidTransition
from orchestrator.machine import position
from orchestrator.machine.builder import HELD_REASON, TransitionBuilder
from orchestrator.machine.inputs import Action, Cancel, Pause, Resume, Skip
from orchestrator.machine.next_action import pending_hook
from orchestrator.machine.payloads import CancelRequest
from orchestrator_stores.engine_state import NEXT, End, Goto, PauseRequest
from orchestrator_stores.enums import HookName, LossKind, Outcome, PausedFrom, Phase, Status
from orchestrator_stores.records import RunRow

_ENDED = {Status.FINISHED: "finished", Status.FAILED: "failed", Status.CANCELLED: "been cancelled"}


def refusal(run: RunRow, action: Action, spec: StepSpec | None) -> str | None:
    """Why the action makes no sense for the run, if it makes none. `spec` is its step, where this process has it."""
    if run.status.ended:
        name = type(action).__name__.lower()
        return f"Cannot {name} run {run.id}: it has {_ENDED[run.status]}. Use restart for a new run."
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
        case Skip() if _is_between_steps(run):
            return f"Run {run.id} is between steps, so there is nothing to skip."
        case Skip() if position.is_paused_for_code(run) and spec is None and run.cleanup.ending is None:
            return f"No worker knows what follows {run.step} in run {run.id}. Resume it at a step."
        case Cancel() if position.is_ending(run) and not action.force:
            return (
                f"Run {run.id} is already ending. Let it clean up, resume or skip it if it is paused, or cancel "
                "it with force."
            )
    return None


def _withdraws_pause(run: RunRow, action: Resume) -> bool:
    return isinstance(run.control.request, PauseRequest) and action.step is None


def _is_between_steps(run: RunRow) -> bool:
    if run.phase is Phase.PLAN_COMPENSATION:
        return not position.is_paused_for_code(run)  # then a skip gives up the compensations that no worker has
    leaving = run.phase is Phase.JOIN and run.control.next_move is not None
    return leaving or run.control.held or run.phase in (Phase.ACQUIRE_KEY, Phase.LEAVE)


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
    if position.is_paused_for_code(builder.run):
        builder.stop_waiting()  # first, or its signals would count as early ones for a later step
        builder.forget_entry()


def _skip(builder: TransitionBuilder, action: Skip) -> None:
    run, hook = builder.run, position.PHASE_HOOKS.get(builder.run.phase)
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
        if position.live_children(run):
            request = CancelRequest(reason=f"Its parent {run.id} was cancelled by force.", force=True)
            builder.out.cancel_children = request.text()
        if run.status is Status.RUNNING and pending_hook(run) in (None, HookName.ON_ENTER):
            run.attempts.lost = LossKind.CRASHED  # its attempt will never report
        run.task_id = None
        builder.set_aside(exited=False)
        builder.plan_end(how)
        builder.end()
    elif run.status is Status.RUNNING:
        run.control.request, run.reason = how, "It will be cancelled when this attempt ends."
    else:
        _forget_missing_step(builder)
        builder.leave(how)
