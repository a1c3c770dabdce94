"""Every private name of Celery that the library uses. Each has no public equivalent."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import celery
from celery import Celery, Task
from celery.app.amqp import Queues
from celery.utils.functional import arity_greater
from celery.worker.request import Request

from orchestrator_tasks.messages import STEP_TASK


def missing(app: Celery) -> list[str]:
    """The names used here that the installed Celery does not have."""
    used = [
        ("celery._state", getattr(celery, "_state", None), "_get_active_apps"),
        ("celery.Task", Task, "__trace__"),  # `tracing.py` wraps it
        ("celery.Task", Task, "_get_exec_options"),
        ("celery.Task", app.tasks[STEP_TASK], "__header__"),
        ("celery.app.amqp.Queues", Queues, "_consume_from"),
        ("celery.worker.request.Request", Request, "_apply_result"),
    ]
    return [f"{path}.{name}" for path, owner, name in used if not hasattr(owner, name)]


def active_apps() -> set[Celery]:
    """Every application that this process has made."""
    return set(celery._state._get_active_apps())


def execution_options(task: Task) -> dict[str, Any]:
    """The options that `apply_async` takes from the task itself, such as its queue and time limits."""
    return dict(task._get_exec_options())


def check_arguments(task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise TypeError if `apply_async` would refuse these arguments."""
    if task.typing and hasattr(task, "__header__"):
        task.__header__(*args, **kwargs)


def dump_models(task: Task | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    """The arguments as `apply_async` sends them: newer Celery dumps the models of a task with `pydantic=True`."""
    dump = getattr(task, "_dump_pydantic_arguments", None)
    return dump(args, kwargs) if dump else (args, kwargs)


def takes_several(task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the task is unbound, and takes more than one positional argument besides these."""
    header = getattr(task, "__header__", None)
    if header is None or isinstance(header, partial):
        return False
    try:
        return bool(arity_greater(partial(header, *args, **kwargs), 1))
    except (TypeError, ValueError):
        return bool(arity_greater(header, 1))


def pool_job(request: Request) -> Any:
    """What the pool returned when it was given this request. None before that, and once the job is gone."""
    reference = request._apply_result
    return reference() if reference else None


@contextmanager
def keeping_queue_selection(app: Celery) -> Iterator[None]:
    """Undo, when the block ends, a worker's choice of the queues to consume."""
    selected = app.amqp.queues._consume_from
    try:
        yield
    finally:
        app.amqp.queues._consume_from = selected
