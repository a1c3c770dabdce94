"""Has a task's `retry`, `replace` and `add_to_chord` report to the engine in place of sending messages.

When the task runs as a plain task, they do what they always did.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from celery import Task
from celery.exceptions import Ignore, ImproperlyConfigured, Retry

FIELD = "orchestrator_calls"


@dataclass(slots=True)
class Calls:
    """What a running task has asked of Celery.

    `canvas` holds the fields of its request, such as `chain`, on which Celery's tracer would act. The request has
    them only while the task's body runs.
    """

    canvas: dict[str, Any] = field(default_factory=dict)
    running: bool = False
    retry: Retry | None = None
    retry_options: dict[str, Any] = field(default_factory=dict)
    replacement: Any = None
    added: list[Any] = field(default_factory=list)
    sent: list[Any] = field(default_factory=list)  # the results of what it sent by itself


class _Intercepting(Task):  # type: ignore[misc]
    """Comes last among a task's bases, so that the application's own overrides are called first."""

    def retry(self, *args: Any, **options: Any) -> Any:
        request = self.request
        calls = request.get(FIELD)
        if calls is None:
            return super().retry(*args, **options)
        # An eager request makes `retry` raise without publishing.
        was_eager, request.is_eager, calls.retry_options = request.is_eager, True, options
        try:
            calls.retry = super().retry(*args, **options)
        except Retry as raised:
            calls.retry = raised
            raise
        finally:
            request.is_eager = was_eager
        return calls.retry

    def replace(self, sig: Any) -> Any:
        if self.request.get(FIELD) is None:
            return super().replace(sig)
        if sig.subtask_type == "chain" and not sig.tasks:
            raise ImproperlyConfigured("Cannot replace with an empty chain")
        return self.on_replace(sig)

    def on_replace(self, sig: Any) -> Any:
        calls = self.request.get(FIELD)
        if calls is None:
            return super().on_replace(sig)
        calls.replacement = sig
        raise Ignore("Replaced by new task")  # as on a worker; `autoretry_for` lets it through

    def add_to_chord(self, sig: Any, lazy: bool = False) -> Any:
        calls = self.request.get(FIELD)
        if calls is None or not self.request.chord:
            return super().add_to_chord(sig, lazy)
        result = sig.freeze()

        def add(args: Any = None, kwargs: Any = None, **options: Any) -> Any:
            calls.added.append(sig.clone(args, kwargs, **options))
            return result

        if not lazy:
            return add()
        sig.apply_async = add
        return sig


def watch(task: Any) -> None:
    if not isinstance(task, _Intercepting):
        own = type(task)
        task.__class__ = type(
            own.__name__, (own, _Intercepting), {"__module__": own.__module__, "__doc__": own.__doc__}
        )
    if getattr(task.run, "orchestrator_watched", None) is not True:  # a test may have put a mock there since
        task.run = _lending_canvas(task, task.run)


def _lending_canvas(task: Any, plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def run(*args: Any, **kwargs: Any) -> Any:
        request = task.request
        calls = request.get(FIELD)
        if calls is None or calls.running:
            return plain(*args, **kwargs)
        calls.running = True
        vars(request).update(calls.canvas)
        try:
            return plain(*args, **kwargs)
        finally:
            calls.canvas = {name: vars(request).pop(name, None) for name in calls.canvas}
            calls.running, calls.sent = False, request.children

    run.orchestrator_watched = True  # type: ignore[attr-defined]
    return run
