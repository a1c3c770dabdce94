"""Runs a step's message, and then each attempt that it hands off, as Celery tasks one after another.

Celery's tracer is what makes a call a task: it sets `request`, sends the task signals and logs the outcome. The pool
calls it once for a message. The loop here calls it again for each attempt that follows.
"""

from __future__ import annotations

import contextvars
import os
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import Celery
from celery.app.trace import build_tracer
from celery.utils.time import utcoffset

from orchestrator_tasks import carriers, headers
from orchestrator_tasks.messages import STEP_TASK, StepMessage
from orchestrator_tasks.step_task import Delivery, HandedOff, Outcome, delivery, printable_error

Tracer = Callable[..., Any]
Event = dict[str, Any]
# What the worker's main process tells the pool about a step's request.
_SENDS_EVENTS, _ONE_TASK = "orchestrator_sends_events", "orchestrator_one_task"


def describe_worker(sender: Any, request: Any, **_: Any) -> None:
    """A `task_received` handler. Flower can turn a worker's task events on at any time."""
    if request.type == STEP_TASK:
        events = sender.event_dispatcher
        sending = events and events.enabled and (not events.groups or "task" in events.groups)
        request.request_dict[_SENDS_EVENTS] = bool(sending and request.task.send_events)
        request.request_dict[_ONE_TASK] = sender.controller.max_tasks_per_child == 1


def tracer_attribute(send_events: Callable[[list[Event]], None]) -> property:
    """An attribute that takes Celery's tracer, and gives one that also runs the attempts which are handed off."""

    def keep(task: Any, plain: Tracer | None) -> None:
        def trace(task_id: str, args: Any, kwargs: Any, request: dict[str, Any] | None = None) -> Any:
            assert plain is not None
            request = request or {}
            events = _Events(request, send_events) if request.pop(_SENDS_EVENTS, False) else None
            current = Delivery(takes_more=not request.pop(_ONE_TASK, False))
            revocations = request.pop(carriers.REVOKED, carriers.Revocations())
            token = carriers.surroundings.set(carriers.Surroundings(revocations, events.carried if events else None))
            try:
                first, *_ = _run_all(plain, current, task_id, kwargs, request, events)
            finally:
                carriers.surroundings.reset(token)
            return first

        vars(task)["orchestrator_tracer"] = plain and trace

    return property(lambda task: vars(task).get("orchestrator_tracer"), keep)


def _run_all(
    trace: Tracer, current: Delivery, task_id: str, kwargs: Any, request: dict[str, Any], events: _Events | None = None
) -> Iterator[Any]:
    """Yields what the tracer returns for each task."""
    token = delivery.set(current)
    try:
        # Each in a copy of the context, or what a `task_prerun` handler sets for one run would reach the next.
        yield contextvars.copy_context().run(trace, task_id, (), kwargs, request)
        while current.outcome and (task := current.outcome.following):
            current.handed_off, current.outcome = task, None
            own = _request(task.task_id, task.message, request["hostname"], current.following_headers or {})
            own["is_eager"] = request.get("is_eager", False)
            shown = None if task.message.label == carriers.LABEL else events
            if shown:
                shown.started(task, own)
            traced = contextvars.copy_context().run(trace, task.task_id, (), own["kwargs"], own)
            if shown:
                shown.ended(task, current.outcome, traced)
            yield traced
    finally:
        delivery.reset(token)
    if events:
        events.flush()


def _request(task_id: str, message: StepMessage, worker: str, custom: dict[str, Any]) -> dict[str, Any]:
    """The request that a worker would make of this message."""
    options = message.task_options(task_id)
    return {
        **custom,
        "headers": custom,
        "id": task_id,
        "correlation_id": task_id,
        "task": STEP_TASK,
        "hostname": worker,
        "timelimit": [options["time_limit"], options["soft_time_limit"]],
        "delivery_info": {"exchange": "", "routing_key": message.queue, "priority": message.priority},
        **{name: options[name] for name in ("shadow", "root_id", "kwargs", "kwargsrepr", "argsrepr", "ignore_result")},
    }


class _Events:
    """The events that a worker's main process would send about a task, for those that it never sees."""

    def __init__(self, request: dict[str, Any], send: Callable[[list[Event]], None]) -> None:
        self._worker, self._send = request["hostname"], send
        self._unsent: list[Event] = []

    def started(self, task: HandedOff, request: dict[str, Any]) -> None:
        arguments = {"args": request["argsrepr"], "kwargs": request["kwargsrepr"], "retries": 0, "eta": None}
        self._add("received", task.task_id, name=task.message.label, root_id=request["root_id"], **arguments)
        self._add("started", task.task_id)
        self.flush()

    def ended(self, task: HandedOff, outcome: Outcome | None, traced: Any) -> None:
        if traced.info is None:
            self._add("succeeded", task.task_id, result=traced.retstr, runtime=traced.runtime)
            return
        error = (outcome and outcome.error) or traced.info.retval
        kind = "retried" if outcome and outcome.retry_in is not None else "failed"
        shown = printable_error(error, outcome.summary if outcome else "")
        self._add(kind, task.task_id, exception=repr(shown), traceback="".join(traceback.format_exception(shown)))

    def carried(self, kind: str, task_id: str, **fields: Any) -> None:
        """An event of a canvas's task."""
        self._add(kind, task_id, **fields)
        if kind == "started":
            self.flush()

    def _add(self, kind: str, task_id: str, **fields: Any) -> None:
        source = {"hostname": self._worker, "pid": os.getpid(), "timestamp": time.time(), "utcoffset": utcoffset()}
        self._unsent.append({"type": f"task-{kind}", "uuid": task_id, **source, **fields})

    def flush(self) -> None:
        events, self._unsent = self._unsent, []
        if events:
            self._send(events)


def run_here(app: Celery, message: StepMessage, worker: str) -> list[Outcome]:
    """Run a message in this thread as a worker would: with its headers, Celery's signals, and a new context."""
    task_id, current = message.task_options()["task_id"], Delivery(takes_more=True)
    request = _request(task_id, message, worker, headers.decode(message.headers)) | {"is_eager": True}
    trace = build_tracer(STEP_TASK, app.tasks[STEP_TASK], eager=True, propagate=False, app=app, hostname=worker)

    def run() -> list[Outcome]:
        outcomes = []
        for traced in _run_all(trace, current, task_id, request["kwargs"], request):
            if current.outcome:
                outcomes.append(current.outcome)
            elif isinstance(traced.retval, ExceptionInfo):  # from the engine, or from the application's base task
                raise traced.info.retval
        return outcomes

    return contextvars.Context().run(run)
