"""Turns the time limits that Celery would put on the step task into the timeout of a step that has none."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from celery import Celery, Task

from orchestrator_tasks.messages import KILL_GRACE, STEP_TASK, StepMessage


def default_timeout(task: Task, controller: Any = None) -> float | None:
    """The shorter of the two limits. Each comes from an annotation, else the worker's options, else the settings."""
    limits = []
    for name in ("soft_time_limit", "time_limit"):
        configured = task.app.conf[f"task_{name}"]
        limit = getattr(task, name)
        if not limit or limit == configured:  # newer Celery copies the setting onto each task
            limit = getattr(controller, name, None) or configured
        if limit:
            limits.append(float(limit))
    return min(limits, default=None)


def with_default_timeout(app: Celery, message: StepMessage) -> StepMessage:
    """The message as a worker that was started with no options would take it."""
    return replace(message, timeout=message.timeout or default_timeout(app.tasks[STEP_TASK]))


def apply_default_timeout(sender: Any, request: Any, **_: Any) -> None:
    """A `task_received` handler: gives a step's request the limits that its message would have had."""
    if request.type != STEP_TASK or any(request.time_limits):
        return
    if timeout := default_timeout(request.task, sender.controller):
        request.time_limits = request.request_dict["timelimit"] = [timeout + KILL_GRACE, timeout]
