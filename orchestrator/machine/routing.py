"""Where a run's next message goes, and when it is sent."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta

from orchestrator.authoring.definition import Definition, StepSpec
from orchestrator.machine import position
from orchestrator.settings import Settings
from orchestrator_stores.enums import HookName, Status
from orchestrator_stores.records import RunRow


@dataclass(frozen=True, slots=True)
class Rules:
    """What a decision depends on besides the run. `horizon` is None where no message can reach a worker."""

    settings: Settings
    queue_for: Callable[[str], str]  # the application's route for a step's label
    horizon: float | None


def route(run: RunRow, definition: Definition, spec: StepSpec, rules: Rules) -> None:
    """Store what a process without the code needs to send the next message, or to cancel."""
    overrides, cleanup = run.options.overrides, run.cleanup
    hook = spec.hooks.get(position.PHASE_HOOKS.get(run.phase, ""))
    run.step = spec.name
    work = definition.handler_of(run) or spec
    run.timeout = work.timeout or overrides.timeout  # else the worker's own, which its claim sets
    run.label = overrides.label or work.label or f"{definition.name}.{hook.name if hook else work.name}"
    run.queue = work.queue or overrides.queue or definition.queue or rules.queue_for(run.label)
    compensable = definition.compensable or cleanup.compensable or cleanup.undoes_children
    has_hooks = definition.finalizer or compensable or HookName.ON_EXIT in spec.hooks
    cleanup.needs_code = bool(has_hooks or definition.described)
    if HookName.COMPENSATE in spec.hooks and spec.name not in cleanup.compensable:
        cleanup.compensable += (spec.name,)


def schedule_message(run: RunRow, now: datetime, rules: Rules) -> None:
    """Set `resend_at` if a message follows the commit. Beyond the horizon, set `send_at` for a sweeper instead."""
    run.send_at = run.resend_at = run.backlog = None
    run.sends = 0
    if run.due_at is None or run.status not in (Status.READY, Status.WAITING):
        return
    if rules.horizon is not None and (run.due_at - now).total_seconds() <= rules.horizon:
        run.resend_at, run.sends = resend_time(run, now, rules.settings), 1
    else:
        run.send_at = run.due_at


def resend_time(run: RunRow, now: datetime, settings: Settings) -> datetime:
    """When a message sent now may be taken for lost. The first few are each given twice as long."""
    patience = settings.resend_after * 2 ** min(run.sends, 2)
    return max(run.due_at or now, now) + timedelta(seconds=patience)
