"""Calls errbacks as Celery does: in the failing worker if they take the error, else as tasks that take its id."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from celery import Celery
from celery.app.task import Context

from orchestrator_tasks import celery_internals
from orchestrator_tasks.canvas import nodes
from orchestrator_tasks.canvas.nodes import Chain, Node
from orchestrator_tasks.step_task import ends_task

log = logging.getLogger("orchestrator.canvas")


def call(app: Celery, failed: Node, request: Mapping[str, Any], error: BaseException, trace: str | None) -> list[Chain]:
    """Call those of the task's errbacks that take the error. Returns the others."""
    others = []
    for errback in failed.get("link_error", ()):
        node = errback[0]
        task = app.tasks.get(node["task"]) if len(errback) == 1 and "task" in node else None
        args, kwargs = nodes.arguments_of(node)
        stored = ([], {}) if node.get("immutable") else (args, kwargs)
        if task is None or not celery_internals.takes_several(task, *stored):
            others.append(errback)
            continue
        given = () if node.get("immutable") else (Context(request), error, trace)
        try:
            task(*given, *args, **kwargs)
        except Exception as own:
            if ends_task(own):
                raise
            log.exception("Errback %r raised an exception", task.name)
    return others
