"""Runs an application's own Celery task in this process, as the body of a step."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

from celery import Celery, current_task, signals, states
from celery.app import trace
from celery.app.routes import MapRoute
from celery.canvas import Signature
from celery.exceptions import Reject, Retry
from celery.utils.time import maybe_iso8601, maybe_make_aware, rate

from orchestrator_tasks import celery_internals, headers, interception
from orchestrator_tasks.routing import queue_of
from orchestrator_tasks.serializing import encode_arguments

__all__ = ["Again", "Call", "Invocation", "Placement", "Signature", "Unsupported", "describe", "invoke", "place"]

_PLACING = ("queue", "exchange", "routing_key", "priority", "soft_time_limit", "time_limit", "route_name")


class Placement(NamedTuple):
    """Where a task runs, and under which limits."""

    queue: str
    priority: int | None
    timeout: float | None
    hard_limit: float | None
    rate: str | None


@dataclass(frozen=True, slots=True)
class Call:
    """A signature as it is stored. `arguments` is Kombu's JSON, so the task gets what a broker would give it."""

    task: str
    arguments: str
    placement: Placement
    delay: float | datetime | None
    headers: str | None


@dataclass(frozen=True, slots=True)
class Again:
    """The task called `retry`. `arguments` is None if they stay as they were."""

    after: float
    arguments: str | None
    retry: Retry


@dataclass(slots=True)
class Invocation:
    """What came of one call of a task. Unless it was retried or replaced, `state` says whether it has a `value`."""

    state: str
    value: Any  # or its error
    traceback: str | None
    calls: interception.Calls
    again: Again | None

    @property
    def requeued(self) -> bool:
        return isinstance(self.value, Reject) and self.state == states.REJECTED and bool(self.value.requeue)


class Unsupported(Exception):
    """The task did what cannot be done durably."""


def describe(app: Celery, signature: Signature) -> Call:
    """Raises ValueError or TypeError for what cannot be one child."""
    task, options = app.tasks.get(signature.task), signature.options
    for name in ("chord", "chain"):
        if options.get(name):
            raise ValueError(f"`{name}` is not supported on a child; spawn the whole {name}")
    if task:
        celery_internals.check_arguments(task, signature.args, signature.kwargs)
    serializer = options.get("serializer") or (task and task.serializer) or app.conf.task_serializer
    return Call(
        task=signature.task,
        arguments=encode_arguments(serializer, signature.args, signature.kwargs),
        placement=place(app, signature.task, options, lambda: (signature.args, signature.kwargs)),
        delay=delay_of(options),
        headers=headers.merged(None, options.get("headers") or {}),
    )


def delay_of(options: Mapping[str, Any]) -> float | datetime | None:
    return max(options.get("countdown") or 0, 0) or time_of(options.get("eta"))


def time_of(option: datetime | str | None) -> datetime | None:
    return maybe_make_aware(maybe_iso8601(option)) if option else None


def routes_by_name(app: Celery) -> bool:
    """False if a function in `task_routes` may look at a task's arguments."""
    return all(type(route) is MapRoute for route in app.amqp.router.routes)


def place(app: Celery, name: str, options: Mapping[str, Any], arguments: Callable[[], tuple[Any, Any]]) -> Placement:
    """Raises ValueError for a route that leads to no one queue. `arguments` is called only if a route may need them."""
    task = app.tasks.get(name)
    if not routes_by_name(app):
        return _place(app, name, task, options, *arguments())
    chosen = tuple((option, options[option]) for option in _PLACING if option in options) if options else ()
    return _place_by_name(app.amqp.router, name, task, chosen)


@functools.lru_cache(maxsize=4096)
def _place_by_name(router: Any, name: str, task: Any, options: tuple[tuple[str, Any], ...]) -> Placement:
    """Celery makes a new router when the routes change."""
    return _place(router.app, name, task, dict(options), (), {})


def _place(app: Celery, name: str, task: Any, given: Mapping[str, Any], args: Any, kwargs: Any) -> Placement:
    defaults = celery_internals.execution_options(task) if task else {}
    options = {name: value for name, value in defaults.items() if value is not None} | dict(given)
    soft, hard = (options.get(name) or app.conf[f"task_{name}"] for name in ("soft_time_limit", "time_limit"))
    try:
        route = app.amqp.router.route(options, options.get("route_name") or name, args, kwargs, task)
    except KeyError as error:
        raise ValueError(error.args[0]) from None
    # The router adds the default queue to a route that has none, but the exchange and the key decide.
    if route.get("routing_key") and getattr(route.get("queue"), "name", None) == app.conf.task_default_queue:
        del route["queue"]
    paced = _whole_rate(task.rate_limit) if task and not app.conf.worker_disable_rate_limits else None
    timeout = min(filter(None, (soft, hard)), default=None)
    return Placement(queue_of(app, route), route.get("priority"), timeout, hard, paced)


def _whole_rate(rate_limit: str | float | None) -> str | None:
    """Celery spreads a rate evenly. This is the shortest window of whole seconds that is at most 5% slower."""
    per_second = rate(rate_limit)
    if per_second <= 0:
        return None
    period = math.ceil(round(1 / per_second, 6)) or 1
    while True:
        starts = math.floor(round(period * per_second, 6))
        if starts >= 0.95 * period * per_second:
            return f"{starts}/{period}s"
        period += 1


def invoke(
    app: Celery,
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    request: dict[str, Any],
    canvas: dict[str, Any] | None = None,
) -> Invocation:
    """Call a task with its signals and handlers, but send and store nothing. Raises `Unsupported`.

    `request` and `canvas` hold what the task reads from `self.request`, such as `id` and `chain`.
    """
    task, calls = app.tasks[name], interception.Calls(canvas or {})
    interception.watch(task)
    heard = (signals.task_prerun.receivers, signals.task_postrun.receivers, signals.task_success.receivers)
    code = (task.run, task.before_start, task.on_success, task.after_return)
    tracer = _tracer(task, code, tuple(map(bool, heard)), trace.logger.isEnabledFor(logging.INFO))
    # The tracer stores nothing for a request that ignores its result, even under `task_store_eager_result`.
    traced = tracer(
        request["id"], args, kwargs, {**request, "task": name, "ignore_result": True, interception.FIELD: calls}
    )
    if traced.info is None:
        state, value, traceback = states.SUCCESS, traced.retval, None
    else:
        state, value, traceback = traced.info.state, traced.info.retval, traced.retval.traceback
    # Celery sends the retry inside `retry`, so it happens whatever the task does afterwards.
    retry = value if isinstance(value, Retry) else calls.retry
    if state == states.FAILURE and current_task:
        current_task.request.failure_reported = True  # the step's task must not send `task_failure` again
    return Invocation(state, value, traceback, calls, None if retry is None else _again(task, retry))


@functools.lru_cache(maxsize=1024)
def _tracer(task: Any, *built_in: Any) -> Any:
    """`built_in` is what a tracer looks at only once, and a test may change."""
    return trace.build_tracer(task.name, task, eager=True, propagate=False, app=task.app)


def _again(task: Any, retry: Retry) -> Again:
    after, arguments = retry.when, None
    if isinstance(after, datetime):
        after = (maybe_make_aware(after) - datetime.now(UTC)).total_seconds()
    if retry.sig is not None:
        try:
            arguments = encode_arguments(task.serializer, retry.sig.args, retry.sig.kwargs)
        except (TypeError, ValueError) as error:
            raise Unsupported(f"{task.name} cannot be retried: {error}.") from None
    return Again(max(after or 0, 0), arguments, retry)
