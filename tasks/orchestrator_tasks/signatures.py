"""Runs an application's own Celery task in this process, as the body of a step."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from celery import Celery, current_task, states
from celery.app.trace import build_tracer
from celery.canvas import Signature
from celery.exceptions import Ignore, Retry
from celery.utils.time import maybe_iso8601, maybe_make_aware, rate
from kombu.utils import json

from orchestrator_tasks import celery_internals, headers
from orchestrator_tasks.routing import queue_of
from orchestrator_tasks.serializing import encode_arguments, refuse_changed_result

__all__ = ["Again", "Call", "Signature", "Unsupported", "describe", "invoke"]

_UNSUPPORTED = ("link", "link_error", "chord", "chain", "expires")


@dataclass(frozen=True, slots=True)
class Call:
    """A signature as it is stored. `arguments` is Kombu's JSON, so the task gets what a broker would give it."""

    task: str
    arguments: str
    queue: str
    priority: int | None
    timeout: float | None
    hard_limit: float | None
    delay: float | datetime | None
    rate: str | None
    headers: str | None


@dataclass(frozen=True, slots=True)
class Again:
    """The task called `retry`."""

    after: float
    arguments: str
    cause: str


class Unsupported(Exception):
    """The task did what a child cannot do."""


@dataclass(slots=True)
class _Calls:
    """What a running task has asked of Celery."""

    retry: Retry | None = None
    replaced: bool = False


def describe(app: Celery, signature: Signature) -> Call:
    """Raises ValueError or TypeError for what cannot be one child."""
    if signature.subtask_type:
        raise ValueError(f"a {signature.subtask_type} is not one task; spawn its tasks, or write it as a flow")
    task = app.tasks.get(signature.task)
    defaults = celery_internals.execution_options(task) if task else {}
    options = {name: value for name, value in defaults.items() if value is not None} | signature.options
    for name in _UNSUPPORTED:
        if signature.options.get(name):
            raise ValueError(f"`{name}` is not supported on a child; use a later step or a deadline")
    if task:
        celery_internals.check_arguments(task, signature.args, signature.kwargs)
    soft, hard = (options.get(name) or app.conf[f"task_{name}"] for name in ("soft_time_limit", "time_limit"))
    eta = maybe_iso8601(options.get("eta"))
    route = app.amqp.router.route(dict(options), signature.task, signature.args, signature.kwargs, task)
    # The router adds the default queue to a route that has none, but the exchange and the key decide.
    if route.get("routing_key") and getattr(route.get("queue"), "name", None) == app.conf.task_default_queue:
        del route["queue"]
    return Call(
        task=signature.task,
        arguments=encode_arguments(options.get("serializer") or app.conf.task_serializer, signature),
        queue=queue_of(app, route),
        priority=route.get("priority"),
        timeout=min(filter(None, (soft, hard)), default=None),
        hard_limit=hard,
        delay=max(options.get("countdown") or 0, 0) or (eta and maybe_make_aware(eta)),
        rate=_whole_rate(task.rate_limit) if task and not app.conf.worker_disable_rate_limits else None,
        headers=headers.merged(None, options.get("headers") or {}),
    )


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


def invoke(app: Celery, name: str, arguments: str, queue: str, request: dict[str, Any]) -> Any:
    """Return the task's value or `Again`, or raise its error or `Unsupported`. Its signals and handlers run as usual.

    `request` holds what the task reads from `self.request`, such as `id` and `retries`.
    """
    task = app.tasks[name]
    args, kwargs = json.loads(arguments)
    calls = _Calls()
    _watch(task)
    # An eager request makes `retry` raise without publishing, so that the engine can schedule it durably.
    request = request | {
        "task": name,
        "is_eager": True,
        "ignore_result": True,
        "delivery_info": {"is_eager": True, "exchange": "", "routing_key": queue},
        "orchestrator_calls": calls,
    }
    traced = build_tracer(name, task, eager=True, propagate=False, app=app)(request["id"], args, kwargs, request)
    outcome = traced.retval if traced.info is None else traced.info.retval
    if calls.replaced:
        raise Unsupported(
            f"{name} calls self.replace, which a spawned task cannot do. The replacement was not run. Return its "
            "arguments instead, and spawn it from the next step."
        )
    # Celery sends the retry inside `retry`, so it happens whatever the task does afterwards.
    retry = outcome if isinstance(outcome, Retry) else calls.retry
    if retry is not None:
        return _again(task, retry, arguments)
    if traced.info is None:
        try:
            refuse_changed_result({task.serializer, app.conf.result_serializer}, outcome)
        except ValueError as error:
            raise Unsupported(f"{name} has run, but {error}. Resuming runs it again.") from None
        return outcome
    if traced.info.state == states.IGNORED:
        return None
    if traced.info.state == states.FAILURE and current_task:
        current_task.request.failure_reported = True  # the step's task must not send `task_failure` again
    raise outcome


def _watch(task: Any) -> None:
    """Have the task's `retry` and `replace` report to `invoke`. When it runs as a plain task, they are unchanged."""
    if "orchestrator_watched" in vars(task):
        return
    plain_retry, plain_replace = task.retry, task.replace

    @functools.wraps(plain_retry)
    def retry(*args: Any, **options: Any) -> Any:
        calls = task.request.get("orchestrator_calls") or _Calls()
        try:
            calls.retry = plain_retry(*args, **options)
        except Retry as raised:
            calls.retry = raised
            raise
        return calls.retry

    @functools.wraps(plain_replace)
    def replace(*args: Any, **options: Any) -> Any:
        calls = task.request.get("orchestrator_calls")
        if calls is None:
            return plain_replace(*args, **options)
        calls.replaced = True
        raise Ignore  # as `replace` does on a worker; `autoretry_for` lets it through

    vars(task).update(retry=retry, replace=replace, orchestrator_watched=True)


def _again(task: Any, retry: Retry, arguments: str) -> Again:
    after = retry.when
    if isinstance(after, datetime):
        after = (maybe_make_aware(after) - datetime.now(UTC)).total_seconds()
    if retry.sig is not None:
        try:
            arguments = encode_arguments(task.serializer, retry.sig)
        except (TypeError, ValueError) as error:
            raise Unsupported(f"{task.name} cannot be retried: {error}.") from None
    return Again(max(after or 0, 0), arguments, str(retry))
