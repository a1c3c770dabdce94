"""Sets a run's position aside for a handler, and puts it back."""

from __future__ import annotations

from orchestrator_stores.engine_state import Interrupted
from orchestrator_stores.records import RunRow


def position_of(run: RunRow) -> Interrupted:
    return Interrupted(
        status=run.status,
        phase=run.phase,
        due_at=run.due_at,
        reason=run.reason,
        attempt=run.attempt,
        failures=run.attempts.failures,
        crashes=run.attempts.crashes,
        lost=run.attempts.lost,
        error_type=run.error_type,
        reminder_skipped=run.wait.reminder_skipped,
    )


def update(run: RunRow, **changes: object) -> None:
    assert run.control.interrupted is not None
    run.control.interrupted = run.control.interrupted.model_copy(update=changes)


def restore(run: RunRow) -> Interrupted | None:
    """Put back the phase and the budgets of an interrupted run. Its status and due time are left to the caller."""
    saved, attempts = run.control.interrupted, run.attempts
    if saved is not None:
        run.phase, run.attempt, run.error_type, run.control.interrupted = (
            saved.phase,
            saved.attempt,
            saved.error_type,
            None,
        )
        attempts.failures, attempts.crashes, attempts.lost = saved.failures, saved.crashes, saved.lost
        run.wait.reminder_skipped = saved.reminder_skipped
    return saved
