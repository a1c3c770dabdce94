"""When an operator's action makes no sense for a run, and the words that say why."""

from __future__ import annotations

from orchestrator.authoring.definition import StepSpec
from orchestrator.machine import interruptions, position
from orchestrator.machine.inputs import Action, Cancel, Patch, Pause, Resume, Skip, Wake
from orchestrator_stores.engine_state import End, PauseRequest
from orchestrator_stores.enums import PausedFrom, Phase, Status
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
        case Resume() if run.status is not Status.PAUSED and not withdraws_pause(run, action):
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
        case Patch() if run.options.debounce:
            return f"Run {run.id} has not begun, so its latest start gives its state. Start it again with new values."
        case Patch() if action.based_on != position.state_digest(run):
            return f"The state of run {run.id} has changed since this patch was made. Look at it again."
    return None


def is_at_failed_handler(run: RunRow) -> bool:
    """True if it is a handler that holds the run up. Otherwise a skip or a wake is meant for its step."""
    interrupted = run.control.interrupted
    if interrupted is None or not position.for_handlers(run):
        return False
    failed = run.attempts.failures or run.control.paused_from is PausedFrom.ATTEMPT
    return bool(failed and interrupted.name) or position.is_paused_for_code(run)


def phase_to_skip(run: RunRow) -> Phase:
    """The work that a skip would give up. Handlers that come and go meanwhile do not change it."""
    interrupted = run.control.interrupted
    return interrupted.phase if interrupted and not is_at_failed_handler(run) else run.phase


def fence_to_skip(run: RunRow) -> int | None:
    """The fence that a skip must still find. A visit's messages share one phase, and so do its reminders."""
    return run.fence if phase_to_skip(run) in (Phase.HANDLE, Phase.REMIND) else None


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


def withdraws_pause(run: RunRow, action: Resume) -> bool:
    return isinstance(run.control.request, PauseRequest) and action.step is None


def _is_between_steps(run: RunRow) -> bool:
    if run.phase is Phase.PLAN_COMPENSATION:
        return not position.is_paused_for_code(run)  # then a skip gives up the compensations that no worker has
    leaving = run.phase is Phase.JOIN and run.control.next_move is not None
    return leaving or run.control.held or run.phase in (Phase.ACQUIRE_KEY, Phase.PREPARE, Phase.LEAVE, Phase.JOIN_REST)
