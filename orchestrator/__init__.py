"""Durable multi-step business flows on Celery workers.

Names are imported on first use, because every `celery` command and every pytest run imports this package.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.authoring.flow import Flow as Flow
    from orchestrator.authoring.options import Event as Event
    from orchestrator.authoring.options import Limit as Limit
    from orchestrator.authoring.options import Retry as Retry
    from orchestrator.authoring.options import Signal as Signal
    from orchestrator.authoring.results import ChildResult as ChildResult
    from orchestrator.authoring.results import StepResult as StepResult
    from orchestrator.authoring.steps import on as on
    from orchestrator.authoring.steps import step as step
    from orchestrator.errors import *  # noqa: F403
    from orchestrator.facade import Orchestrator as Orchestrator
    from orchestrator.redaction import Redacted as Redacted
    from orchestrator.runtime.observers import RunEvent as RunEvent
    from orchestrator.snapshots import HistoryEntry as HistoryEntry
    from orchestrator.snapshots import Run as Run
    from orchestrator.snapshots import RunUpdate as RunUpdate
    from orchestrator.worker.context import StepContext as StepContext
    from orchestrator_stores.enums import Status as Status

_EXPORTS = {
    "worker.context": "StepContext",
    "errors": (
        "ConfigurationError DatabaseUnavailable DefinitionError DuplicateRun InvalidInput InvalidTransition "
        "NonRetryable OrchestratorError Rejected RunCancelled RunFailed RunNotFound RunPaused SchemaError "
        "StaleSignal StateError StepMisuse StepTimeout UnknownFlow UnknownSignal"
    ),
    "facade": "Orchestrator",
    "authoring.flow": "Flow",
    "runtime.observers": "RunEvent",
    "authoring.options": "Event Limit Retry Signal",
    "redaction": "Redacted",
    "authoring.results": "ChildResult StepResult",
    "snapshots": "HistoryEntry Run RunUpdate Status",
    "authoring.steps": "on step",
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"orchestrator.{_MODULES[name]}"), name)
        return value
