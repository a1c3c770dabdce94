"""An embedded Orchestrator that stands in for an application's own while `run` tries one of its flows."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from orchestrator.cli.failures import Exit, Failure
from orchestrator.facade import Orchestrator
from orchestrator.runtime import stalls
from orchestrator.runtime.observers import Listening


@contextmanager
def sandbox(originals: Sequence[Orchestrator], database: str | None) -> Iterator[Orchestrator]:
    """It has their flows, handlers, tasks, listeners and settings, but no schedule and no retention.

    `database` is a URL or a SQLite file; without one, a temporary file is used.
    """
    with ExitStack() as stack:
        location = database or f"{stack.enter_context(tempfile.TemporaryDirectory(prefix='orchestrator-'))}/run.db"
        url = location if "://" in location else f"sqlite:///{Path(location).resolve()}"
        settings = dict(originals[0].engine.settings) if originals else {}
        flows = Orchestrator(database=url, **{**settings, "retention": None})
        stack.callback(flows.engine.database.close)
        flows.engine.schedule_sources.clear()
        for original in originals:
            _adopt(flows, original)
            # A step that calls its application's `flows.start` must not reach the real database.
            stack.callback(setattr, original, "__dict__", original.__dict__)
            original.__dict__ = flows.__dict__
        flows.migrate()
        if any(worker.report.queues is not None for worker in stalls.live_workers(flows.engine)):
            raise Failure(
                f"Celery workers use {flows.engine.database}, and `run` would take over their runs. Use `start`.",
                Exit.REFUSED,
            )
        yield flows


def _adopt(flows: Orchestrator, original: Orchestrator) -> None:
    engine = flows.engine
    for definition in original.engine.registry.flows.values():
        # Such a step commits in Django's database, where this run's checkpoint is not.
        if not any(spec.atomic for spec in definition.steps.values()):
            engine.registry.add(definition)
    engine.observers += [observer for observer in original.engine.observers if isinstance(observer, Listening)]
    for name, task in original.app.tasks.items():
        flows.app.tasks.setdefault(name, task)
    for limit in ("task_time_limit", "task_soft_time_limit"):
        flows.app.conf[limit] = original.app.conf[limit]
    if "pipelines" in vars(original):
        flows.pipelines.handlers = original.handlers
