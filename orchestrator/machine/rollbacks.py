"""What follows when the database undoes a step's transaction, while the worker that ran the step is alive."""

from __future__ import annotations

from orchestrator.authoring.definition import StepSpec
from orchestrator.authoring.options import Retry
from orchestrator.machine.builder import TransitionBuilder
from orchestrator.machine.inputs import RolledBack
from orchestrator_stores.enums import Status
from orchestrator_stores.records import RunRow

CONFLICT = "TransactionConflict"
_AFTER_CONFLICT = Retry(delay=0.02, backoff=2, max_delay=60, jitter=True)
_HAVE_EFFECTS = (None, "on_enter", "after")


def is_rerunning(run: RunRow) -> bool:
    """Whether an attempt is running after a conflict. What can wait must not write the run's row, and cause another."""
    return run.status is Status.RUNNING and run.error_type == CONFLICT


def rerun_or_pause(draft: TransitionBuilder, spec: StepSpec, happened: RolledBack) -> None:
    """A conflict or a full disk spends no budget. A lost transaction spends that of crashes, and no retry."""
    run, fault = draft.run, happened.fault
    cause = fault.message.removesuffix(".")
    if happened.hook is None:
        draft.enter()
    if happened.hook in _HAVE_EFFECTS:
        run.lost = "resumed"  # its calls to others may have happened, so `on_resume` is due
    run.error_type = None
    if not (happened.conflict or happened.disk_full):
        run.crashes += 1

    if spec.at_most_once and happened.hook in _HAVE_EFFECTS:
        run.error_type = fault.type
        draft.pause(
            f"{run.step}'s transaction was rolled back ({cause}), and it runs at most once. Check whether its effect "
            "happened, then resume the run to run it again, or skip or cancel.",
            after_attempt=True,
        )
    elif happened.conflict:
        run.error_type = CONFLICT
        wait = 0.0 if run.attempt == 1 else _AFTER_CONFLICT.wait(run.attempt - 1, f"{run.id}/{run.visit}")
        draft.again(wait, f"{run.step} runs again, because its transaction conflicted with another: {cause}.")
    elif happened.disk_full:
        reason = f"The database is full, so {run.step} will run again: {cause}. Free some space."
        draft.again(draft.rules.settings.lease, reason)
    elif run.crashes > draft.rules.settings.max_recoveries:
        run.error_type = fault.type
        draft.pause(
            f"{run.step} lost its transaction, and has now been interrupted {run.crashes} times in a row: {cause}. "
            "If it waits for something slow with its transaction open, do that first, or raise the database's "
            "idle_in_transaction_session_timeout or wait_timeout. Then resume, skip or cancel the run.",
            after_attempt=True,
        )
    else:
        draft.again(0, f"{run.step} runs again, because it lost its transaction: {cause}.")
