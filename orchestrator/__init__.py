"""Durable multi-step business flows on Celery workers.

Names are imported on first use, because every `celery` command and every pytest run imports this package.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.context import StepContext as StepContext
    from orchestrator.errors import *  # noqa: F403
    from orchestrator.facade import Orchestrator as Orchestrator
    from orchestrator.flow import Flow as Flow
    from orchestrator.observers import RunEvent as RunEvent
    from orchestrator.options import Event as Event
    from orchestrator.options import Limit as Limit
    from orchestrator.options import Retry as Retry
    from orchestrator.options import Signal as Signal
    from orchestrator.redaction import Redacted as Redacted
    from orchestrator.results import ChildResult as ChildResult
    from orchestrator.results import StepResult as StepResult
    from orchestrator.snapshots import HistoryEntry as HistoryEntry
    from orchestrator.snapshots import Run as Run
    from orchestrator.steps import step as step
    from orchestrator_stores.enums import Status as Status

_EXPORTS = {
    "context": "StepContext",
    "errors": (
        "ConfigurationError DatabaseUnavailable DefinitionError DuplicateRun InvalidInput InvalidTransition "
        "NonRetryable OrchestratorError RunCancelled RunFailed RunNotFound RunPaused SchemaError StaleSignal "
        "StateError StepMisuse StepTimeout UnknownFlow UnknownSignal"
    ),
    "facade": "Orchestrator",
    "flow": "Flow",
    "observers": "RunEvent",
    "options": "Event Limit Retry Signal",
    "redaction": "Redacted",
    "results": "ChildResult StepResult",
    "snapshots": "HistoryEntry Run Status",
    "steps": "step",
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"orchestrator.{_MODULES[name]}"), name)
        return value
