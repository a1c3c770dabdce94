"""The one Celery task that runs every transition of every flow."""

from __future__ import annotations

import contextvars
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from celery import Celery
from celery.exceptions import Ignore, Retry, SoftTimeLimitExceeded, TaskPredicate, WorkerShutdown, WorkerTerminate
from celery.utils.imports import symbol_by_name

from orchestrator_tasks import billiard_internals, carriers, headers
from orchestrator_tasks.messages import STEP_TASK, StepMessage

__all__ = ["HandedOff", "Outcome", "ReceivedStep", "SoftTimeLimitExceeded", "ends_task", "register_step_task"]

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
    takes_more: bool = True  # whether its worker can run further attempts after this one

    def may_hand_off(self) -> bool:
        return self.takes_more and not self.stopping()


@dataclass(frozen=True, slots=True)
class Outcome:
    """What Flower and the log should show, now that the checkpoint is committed."""

    summary: str
    error: BaseException | None = None
    retry_in: float | None = None
    following: HandedOff | None = None


@dataclass(frozen=True, slots=True)
class HandedOff:
    """An attempt that is already claimed, and runs next in this process as a Celery task of its own."""

    task_id: str
    message: StepMessage
    perform: Callable[[], Outcome]


@dataclass(slots=True)
class Delivery:
    """What passes between the tasks of one message and the loop in `tracing.py` that runs them."""

    takes_more: bool
    handed_off: HandedOff | None = None  # the task that is running, unless it is the message's own
    outcome: Outcome | None = None  # of that task
    following_headers: dict[str, Any] | None = None


delivery: contextvars.ContextVar[Delivery | None] = contextvars.ContextVar("orchestrator_delivery", default=None)


class StepAborted(Exception):
    """Stands in for an exception that Celery would take as an order, such as `SystemExit` or `Reject`."""


class ReportedFailure(Ignore):  # type: ignore[misc]
    """The failure of a spawned task, which has sent `task_failure` itself. Holds the error's repr and traceback."""


def _reporting_request(base: Any) -> Any:
    """A request class that shows a `ReportedFailure` in Flower as the failure that it is."""
    if hasattr(base, "reports_failures"):  # Celery may bind a task more than once
        return base

    class Request(carriers.carrying_request(base)):  # type: ignore[misc]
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


def register_step_task(
    app: Celery, execute: Callable[[ReceivedStep], Outcome], stopping: Callable[[], bool], tracer: property
) -> None:
    """`tracer` stands in for the attribute in which Celery keeps the function that runs the task."""

    def step(task: Any, run_id: str, fence: int) -> str:
        request, current = task.request, delivery.get() or Delivery(takes_more=False)
        # In a copy of the context, so that the next task sees no context variable that a step has set.
        context = contextvars.copy_context()
        context.run(delivery.set, None)
        if current.handed_off:
            outcome = context.run(current.handed_off.perform)
        else:
            _, timeout = request.timelimit or (None, None)
            worker = request.hostname or "unknown"
            received = ReceivedStep(run_id, fence, request.id, worker, stopping, timeout, current.takes_more)
            outcome = context.run(execute, received)
        current.outcome = outcome
        if outcome.following:
            current.following_headers = headers.for_message(app, outcome.following.message)
        if outcome.error is None:
            return outcome.summary
        error = printable_error(outcome.error, outcome.summary)
        if outcome.retry_in is not None:
            raise Retry(exc=error, when=round(outcome.retry_in, 1)) from error
        if request.get("failure_reported"):
            raise ReportedFailure(repr(error), "".join(traceback.format_exception(error))) from None
        raise error

    def on_bound(task_class: Any, app: Celery) -> None:
        # Celery has just applied `task_annotations` over the options.
        super(task_class, task_class).on_bound(app)
        for name, value in _OPTIONS.items():
            setattr(task_class, name, value)
        task_class.Strategy = staticmethod(carriers.strategy)
        task_class.Request = _reporting_request(symbol_by_name(task_class.Request))

    app.task(name=STEP_TASK, bind=True, shared=False, on_bound=classmethod(on_bound), __trace__=tracer, **_OPTIONS)(
        step
    )


def printable_error(error: BaseException, summary: str) -> BaseException:
    """The error, or a stand-in if Celery would take it as an order or could not show it."""
    if isinstance(error, TaskPredicate | MemoryError) or not isinstance(error, Exception) or not _printable(error):
        return StepAborted(summary).with_traceback(error.__traceback__)
    return error


def _printable(error: BaseException) -> bool:
    try:
        return len(f"{error}{error!r}".encode()) < 100_000
    except Exception:
        return False
