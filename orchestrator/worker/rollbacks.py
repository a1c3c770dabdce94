"""Turns the error that ended a step's transaction into a report for the state machine."""

from __future__ import annotations

from orchestrator import validation
from orchestrator.machine.inputs import ErrorInfo, RolledBack
from orchestrator.machine.position import CONFLICT
from orchestrator_stores.application.isolation import find_conflict
from orchestrator_stores.db.outages import cause_of, is_disk_full
from orchestrator_stores.enums import HookName


def rolled_back(error: BaseException, hook: HookName | None) -> RolledBack:
    """Its message is the database's own, without the statement or its values."""
    conflict = find_conflict(error)
    kind = CONFLICT if conflict else "TransactionLost"
    message = validation.storable(cause_of(conflict or error) or type(error).__name__, 500)
    return RolledBack(ErrorInfo(kind, message), hook, conflict is not None, is_disk_full(error))
