"""The names that 0.1.0 documented."""

import subprocess
import sys
from importlib import import_module
from importlib.metadata import distribution

import pytest

NAMES = {
    "orchestrator": """
        ChildResult ConfigurationError DatabaseUnavailable DefinitionError DuplicateRun Event Flow HistoryEntry
        InvalidInput InvalidTransition Limit NonRetryable Orchestrator OrchestratorError Redacted Retry Run RunCancelled
        RunEvent RunFailed RunNotFound RunPaused SchemaError Signal StaleSignal StateError Status StepContext StepMisuse
        StepResult StepTimeout UnknownFlow UnknownSignal step
    """,
    "orchestrator.testing": "Harness",
    "orchestrator.web": "Loopback create_app",
    "orchestrator.check": "",
    "orchestrator.pipelines": """
        Attempt Evaluation ExpressionError Fault Handlers InvalidPipeline Limits Pipeline Scope TaskFailed TaskRefused
        UnknownHandler json_schema parse_pipeline
    """,
    "orchestrator.contrib.django": "",
    "orchestrator.contrib.prometheus": "exposition instrument",
    "orchestrator.contrib.tracing": "instrument",
}


@pytest.mark.parametrize("module", NAMES)
def test_a_documented_import_works(module):
    imported = import_module(module)
    assert [name for name in NAMES[module].split() if not hasattr(imported, name)] == []


def test_the_ready_made_application_imports(tmp_path):
    # In a process of its own, since it becomes Celery's current application.
    code = "from orchestrator.app import app, flows; assert 'orchestrator.step' in app.tasks and flows.register"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_the_entry_points_load():
    points = {(point.group, point.name): point for point in distribution("celery-orchestrator").entry_points}
    for name in (("console_scripts", "orchestrator"), ("celery.commands", "flows"), ("pytest11", "orchestrator")):
        assert points[name].load()
