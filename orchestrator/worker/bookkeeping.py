"""The actions that a worker takes for a run without loading its state."""

from __future__ import annotations

from typing import assert_never

from orchestrator.authoring.definition import Definition
from orchestrator.errors import StepTimeout
from orchestrator.machine import inputs, position
from orchestrator.machine.next_action import Bookkeeping, pending_hook
from orchestrator.machine.results import COMPLETED
from orchestrator.runtime.faults import error_info
from orchestrator_stores.application import schema_maps
from orchestrator_stores.db.database import Database
from orchestrator_stores.engine_state import Compensation
from orchestrator_stores.enums import HookName
from orchestrator_stores.records import RunRow
from orchestrator_stores.runs import checkpoints, queries


def timeout_of(run: RunRow) -> StepTimeout:
    return StepTimeout(f"it ran past its timeout of {run.timeout or 0:g} s")


def perform(action: Bookkeeping, database: Database, run: RunRow, definition: Definition) -> inputs.AttemptReport:
    match action:
        case Bookkeeping.ACQUIRE_KEY:
            return _acquire_key(database, run)
        case Bookkeeping.PLAN_COMPENSATION:
            return _plan_compensation(database, run, definition)
        case Bookkeeping.CONTINUE:
            return inputs.NoCodeDue()
        case Bookkeeping.REPORT_TIMEOUT:
            error, spec = timeout_of(run), definition.find(run.step)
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
    while True:
        with database.connect() as connection:
            others = [other.id for other in schema_maps.runs_with_key_of(connection, run) if other.id != run.id]
        if others:
            return inputs.KeyChecked(others)
        if checkpoints.take_key(database, run):
            run.unique_key = run.wanted_key
            return inputs.KeyChecked([])


def _plan_compensation(database: Database, run: RunRow, definition: Definition) -> inputs.CompensationPlanned:
    with database.connect() as connection:
        effects = queries.latest_effects(connection, run.id, definition.compensable)
    planned: dict[str, Compensation] = {}
    for entry in effects:
        spec = definition.find(entry.step)
        if spec and spec.name not in planned:
            key = position.idempotency_key(run, entry.visit, entry.tick or 0, entry.hook)
            completed = entry.hook is None and entry.outcome in COMPLETED
            planned[spec.name] = Compensation(step=spec.name, completed=completed, key=key)
    return inputs.CompensationPlanned(list(planned.values()))
