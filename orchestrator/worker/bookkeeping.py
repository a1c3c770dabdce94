"""The actions that a worker takes for a run without loading its state."""

from __future__ import annotations

from datetime import timedelta
from typing import assert_never

from orchestrator.authoring.definition import Definition
from orchestrator.errors import StepTimeout
from orchestrator.machine import inputs, position
from orchestrator.machine.next_action import Bookkeeping, pending_hook
from orchestrator.runtime import delivery
from orchestrator.runtime.faults import error_info
from orchestrator.worker import compensation
from orchestrator_stores.application import schema_maps
from orchestrator_stores.db.database import Database
from orchestrator_stores.enums import HookName
from orchestrator_stores.messages import inbox
from orchestrator_stores.records import RunRow
from orchestrator_stores.runs import checkpoints, debounces

MISSING_MESSAGE = "A signal that was delivered is missing from orchestrator_inbox."


def timeout_of(run: RunRow) -> StepTimeout:
    return StepTimeout(f"it ran past its timeout of {run.timeout or 0:g} s")


def perform(action: Bookkeeping, database: Database, run: RunRow, definition: Definition) -> inputs.AttemptReport:
    match action:
        case Bookkeeping.ACQUIRE_KEY:
            return _end_debounce(database, run) if run.options.debounce else _acquire_key(database, run)
        case Bookkeeping.PLAN_COMPENSATION:
            return compensation.plan(database, run, definition)
        case Bookkeeping.UNDO_CHILDREN:
            return compensation.next_children(database, run)
        case Bookkeeping.FIND_MESSAGE:
            return _find_message(database, run)
        case Bookkeeping.YIELD_TO_HANDLER:
            return inputs.Yielded()
        case Bookkeeping.CONTINUE:
            return inputs.NoCodeDue()
        case Bookkeeping.REPORT_TIMEOUT:
            error, spec = timeout_of(run), definition.work_of(run)
            retryable = spec is not None and spec.retry.covers(error)
            return inputs.Raised(error_info(error), pending_hook(run), retryable, recorded=True)
        case Bookkeeping.PAUSE_AFTER_CRASH:
            reason = (
                f"{run.step} was interrupted, and runs at most once. Check whether its effect happened, then resume "
                "the run to run it again, or skip or cancel."
            )
            lost = inputs.ErrorInfo("WorkerLost", "its attempt never reported")
            return inputs.NeedsOperator(reason, lost, HookName.RECOVERY)
        case _:
            assert_never(action)


def _acquire_key(database: Database, run: RunRow) -> inputs.KeyChecked:
    while run.wanted_key:
        with database.connect() as connection:
            others = [other.id for other in schema_maps.runs_with_key_of(connection, run) if _is_rival(other, run)]
        if others:
            return inputs.KeyChecked(others)
        if checkpoints.take_key(database, run):
            run.unique_key = run.wanted_key
            break
    return inputs.KeyChecked([])


def _is_rival(other: RunRow, run: RunRow) -> bool:
    """A later start that is still debounced has replaced nobody yet. It deals with this run once it is due."""
    return other.id != run.id and not (other.id > run.id and other.options.debounce and other.unique_key is None)


def _end_debounce(database: Database, run: RunRow) -> inputs.AttemptReport:
    """The run goes on taking starts until it holds its hero or key, so that at most one waits behind a live run."""
    now = database.estimate()
    with database.connect() as connection:
        latest = debounces.of_run(connection, run.id)
        if delivery.cancel_is_on_its_way(connection, run.id):
            # A later start may have made the next run already, and this one must not follow it with older values.
            return inputs.StartsGoOn(now + timedelta(seconds=1))
    if latest is None:  # an attempt that was lost has taken it
        return inputs.KeyChecked([]) if run.unique_key else _acquire_key(database, run)
    if latest.due_at > now:
        return inputs.StartsGoOn(latest.due_at)
    checked = _acquire_key(database, run)
    if checked.others:
        return checked
    later = debounces.take(database, run, latest.token, now)
    return inputs.StartsGoOn(later) if later else checked


def _find_message(database: Database, run: RunRow) -> inputs.AttemptReport:
    message = inbox.next_held(database, run.id, position.for_handlers(run))
    if message is None:
        error = inputs.ErrorInfo("StateError", MISSING_MESSAGE)
        return inputs.NeedsOperator(f"{MISSING_MESSAGE} Cancel the run.", error, HookName.SIGNAL)
    return inputs.MessageFound(message)
