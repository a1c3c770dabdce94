"""What keeps a worker from a run's next action, because it has other code than the run needs."""

from __future__ import annotations

from collections.abc import Sequence

from orchestrator.authoring.definition import Definition
from orchestrator.machine import position
from orchestrator.machine.inputs import CodeMissing
from orchestrator.machine.next_action import Bookkeeping, Code, next_action
from orchestrator_stores.engine_state import Goto, Next, Repeat
from orchestrator_stores.enums import Phase
from orchestrator_stores.records import RunRow


def missing_code(definition: Definition | None, run: RunRow) -> CodeMissing | None:
    """None if a worker with this definition can take the run's next action."""
    if definition is None:
        return CodeMissing(f"A worker does not have the flow {run.flow!r}.")
    if definition.version < run.version:
        return CodeMissing(
            f"A worker has version {definition.version} of {run.flow}, and this run needs {run.version}."
        )
    action = next_action(run, None, run.claimed_at or run.updated_at)
    if action is Bookkeeping.PLAN_COMPENSATION:
        needed: Sequence[str] = run.cleanup.compensable
    elif action is Bookkeeping.CONTINUE and not run.wait.reminder_skipped:
        needed = _steps_of_move(run)
    elif definition.version > run.version and not definition.upgrades:
        what = f"Version {definition.version} of {run.flow} has no `upgrade` for this run of version {run.version}."
        return CodeMissing(what, hopeless=True)
    else:
        needed = [run.step]
    for step in needed:
        if definition.find(step) is None:
            return CodeMissing(f"A worker's {run.flow} has no step {step!r}; if it was renamed, say so with `was`.")
    handled = run.control.interrupted.name if run.control.interrupted else None
    if handled and action is Code.RUN_HANDLER and handled not in definition.handlers:
        what = f"A worker's {run.flow} has no handler for {handled!r}, which this run has received."
        return CodeMissing(what, of_handler=True)
    if name := _unexpected_signal(definition, run):
        return CodeMissing(f"A worker's {run.flow}.{run.step} does not wait for {name!r}, which this run has received.")
    if definition.missing and (what_else := definition.missing(run)):
        return CodeMissing(what_else)
    return None


def _steps_of_move(run: RunRow) -> list[str]:
    """A step that is only being left matters if it may have an on_exit, or must say what follows it."""
    move, steps = run.control.next_move, []
    if move is not None and (position.owes_exit(run) or isinstance(move, Next | Repeat)):
        steps.append(run.step)
    if isinstance(move, Goto):
        steps.append(move.step)
    return steps


def _unexpected_signal(definition: Definition, run: RunRow) -> str | None:
    """A body that was written for "approved" alone must not be run for "rejected"."""
    spec = definition.find(run.step)
    if run.phase is not Phase.TICK or spec is None or not spec.awaits:
        return None
    return next((name for name in run.wait.unread if name in run.wait.awaits and name not in spec.awaits), None)
