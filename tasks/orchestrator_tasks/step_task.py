"""The one Celery task that runs every transition of every flow."""

from __future__ import annotations

import contextvars
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import Celery
from celery.app.trace import build_tracer
from celery.exceptions import Ignore, Retry, SoftTimeLimitExceeded, TaskPredicate, WorkerShutdown, WorkerTerminate
from celery.utils.imports import symbol_by_name

from orchestrator_tasks import billiard_internals, headers
from orchestrator_tasks.messages import STEP_TASK, StepMessage

__all__ = ["Outcome", "ReceivedStep", "SoftTimeLimitExceeded", "ends_task", "register_step_task", "run_here"]

# Recovery never relies on the broker, so none of the application's redelivery or retry settings apply.
_OPTIONS = {
    "ignore_result": True,
    "store_errors_even_if_ignored": False,
    "acks_late": False,
    "retry_on_worker_lost": False,
    "autoretry_for": (),
    "trail": False,
    "rate_limit": 0,  # every flow shares this task, and a step has `limit`
}


@dataclass(frozen=True, slots=True)
class ReceivedStep:
    """A message that has reached a worker. `timeout` is the time limit that the worker has put on its task."""

    run_id: str
    fence: int
    task_id: str
    worker: str
    stopping: Callable[[], bool] = lambda: False
    timeout: float | None = None


@dataclass(frozen=True, slots=True)
class Outcome:
    """What Flower and the log should show, now that the checkpoint is committed."""

    summary: str
    error: BaseException | None = None
    retry_in: float | None = None


_report_outcome: contextvars.ContextVar[Callable[[Outcome], None]] = contextvars.ContextVar("report_outcome")


class StepAborted(Exception):
    """Stands in for an exception that Celery would take as an order, such as `SystemExit` or `Reject`."""


class ReportedFailure(Ignore):  # type: ignore[misc]
    """The failure of a spawned task, which has sent `task_failure` itself. Holds the error's repr and traceback."""


def _reporting_request(base: Any) -> Any:
    """A request class that shows a `ReportedFailure` in Flower as the failure that it is."""
    if hasattr(base, "reports_failures"):  # Celery may bind a task more than once
        return base

    class Request(base):  # type: ignore[misc]
        reports_failures = True

        def on_failure(self, exc_info: Any, *args: Any, **options: Any) -> Any:
            error = getattr(exc_info.exception, "exc", exc_info.exception)  # billiard wraps it
            if isinstance(error, ReportedFailure):
                self.send_event("task-failed", exception=error.args[0], traceback=error.args[1])
            return super().on_failure(exc_info, *args, **options)

    return Request


def ends_task(error: BaseException) -> bool:
    """Whether the worker, not the step, raised this. It must pass: that attempt is lost, and spends no retry.

    A prefork child turns SIGTERM into SystemExit, which the step's own cleanup may turn into anything.
    """
    return (
        billiard_internals.is_terminating()
        or isinstance(error, WorkerShutdown | WorkerTerminate)
        or type(error).__module__.startswith(("gevent", "greenlet"))
    )


def register_step_task(app: Celery, execute: Callable[[ReceivedStep], Outcome], stopping: Callable[[], bool]) -> None:
    def step(task: Any, run_id: str, fence: int) -> str:
        request = task.request
        _, timeout = request.timelimit or (None, None)
        delivery = ReceivedStep(run_id, fence, request.id, request.hostname or "unknown", stopping, timeout)
        # In a copy of the context, so that the next task sees no context variable that a step has set.
        outcome = contextvars.copy_context().run(execute, delivery)
        if report := _report_outcome.get(None):
            report(outcome)
        error = outcome.error
        if error is None:
            return outcome.summary
        if isinstance(error, TaskPredicate | MemoryError) or not isinstance(error, Exception) or not _printable(error):
            error = StepAborted(outcome.summary).with_traceback(error.__traceback__)
        if outcome.retry_in is not None:
            raise Retry(exc=error, when=round(outcome.retry_in, 3)) from error
        if request.get("failure_reported"):
            raise ReportedFailure(repr(error), "".join(traceback.format_exception(error))) from None
        raise error

    def on_bound(task_class: Any, app: Celery) -> None:
        # Celery has just applied `task_annotations` over the options.
        super(task_class, task_class).on_bound(app)
        for name, value in _OPTIONS.items():
            setattr(task_class, name, value)
        task_class.Request = _reporting_request(symbol_by_name(task_class.Request))

    app.task(name=STEP_TASK, bind=True, shared=False, on_bound=classmethod(on_bound), **_OPTIONS)(step)


def run_here(app: Celery, message: StepMessage, worker: str) -> Outcome:
    """Run a message in this thread as a worker would: with its headers, Celery's signals, and a new context."""
    task, options = app.tasks[STEP_TASK], message.task_options()
    request = headers.request_fields(message.headers) | {
        "id": options["task_id"],
        "task": STEP_TASK,
        "shadow": message.label,
        "root_id": message.run_id,
        "hostname": worker,
        "timelimit": [options["time_limit"], options["soft_time_limit"]],
        "is_eager": True,
        "ignore_result": True,
        "delivery_info": {"exchange": "", "routing_key": message.queue, "priority": message.priority},
    }
    outcomes: list[Outcome] = []
    context = contextvars.Context()
    context.run(_report_outcome.set, outcomes.append)
    trace = build_tracer(STEP_TASK, task, eager=True, propagate=False, app=app, hostname=worker)
    traced = context.run(trace, request["id"], (), options["kwargs"], request)
    if outcomes:
        return outcomes[0]
    if isinstance(traced.retval, ExceptionInfo):  # from the engine, or from the application's base task
        raise traced.info.retval
    return Outcome("not run")


def _printable(error: BaseException) -> bool:
    try:
        return len(f"{error}{error!r}".encode()) < 100_000
    except Exception:
        return False
