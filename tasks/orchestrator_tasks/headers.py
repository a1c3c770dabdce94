"""The application's own Celery headers, such as a tenant. A run keeps those of its start, as JSON text."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from celery import Celery, signals
from celery.app.amqp import AMQP
from celery.app.routes import Router
from celery.exceptions import AlwaysEagerIgnored
from kombu.connection import Connection
from kombu.entity import Queue
from kombu.utils import json

from orchestrator_tasks.messages import STEP_TASK, StepMessage

_BROKER_HEADERS = ("x-death", "x-first-death-", "x-last-death-", "x-delivery-count", "x-acquired-count", "redelivered")


def decode(text: str | None) -> dict[str, Any]:
    return dict(json.loads(text)) if text else {}


def merged(text: str | None, extra: Mapping[str, Any]) -> str | None:
    """The headers in `text`, overridden by `extra`. Raises TypeError for a value that JSON cannot hold."""
    if not extra:
        return text
    return str(json.dumps({**decode(text), **extra}))


def request_fields(text: str | None) -> dict[str, Any]:
    """The headers as a worker's request has them: each as an attribute, and all of them in `headers`."""
    return {"headers": decode(text) or None, **decode(text)}


def capture(app: Celery, message: StepMessage) -> str | None:
    """The headers that the application would give this message if it were sent now, from this thread.

    The message goes through `send_task` and the publish signals, and never reaches the broker.
    """
    if not signals.before_task_publish.receivers and getattr(app.send_task, "__func__", None) is Celery.send_task:
        return None
    recorder = _Recorder()
    with contextlib.ExitStack() as stack:
        if app.conf.task_always_eager:
            stack.enter_context(warnings.catch_warnings(action="ignore", category=AlwaysEagerIgnored))
        app.send_task(
            producer=recorder,
            router=Router(app=app),
            queue=Queue(message.queue, routing_key=message.queue),
            add_to_parent=False,
            event_dispatcher=SimpleNamespace(publish=lambda *_, **__: None),
            result_cls=lambda _: SimpleNamespace(),  # Celery's own would set up the result backend
            **message.task_options(),
        )
    return merged(None, _custom(app, recorder.headers))


def for_message(app: Celery, message: StepMessage) -> dict[str, Any]:
    """The headers to send. A run that was stored without any passes on those that its own task received."""
    if message.headers is None:
        task = app.current_worker_task
        if task and task.name == STEP_TASK and (task.request.kwargs or {}).get("run_id") == message.run_id:
            # The broker adds headers of its own, which describe one delivery.
            received = _custom(app, task.request.headers or {})
            return {name: value for name, value in received.items() if not name.startswith(_BROKER_HEADERS)}
    return decode(message.headers)


class ReplacingProducer:
    """Publishes with the given headers in place of those that the application's handlers set for the sender."""

    def __init__(self, app: Celery, producer: Any, headers: Mapping[str, Any]) -> None:
        self._app, self._producer, self._headers = app, producer, headers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: Any, *, headers: dict[str, Any], **options: Any) -> Any:
        # In place, so that `after_task_publish` sees what was sent.
        for name in _custom(self._app, headers):
            del headers[name]
        headers.update(self._headers)
        return self._producer.publish(body, headers=headers, **options)


class _Recorder:
    """A producer that keeps a message's headers and sends nothing."""

    def __init__(self) -> None:
        self.connection = Connection(transport="memory")
        self.headers: dict[str, Any] = {}

    def publish(self, body: Any, *, headers: dict[str, Any], **_: Any) -> None:
        self.headers = headers


def _custom(app: Celery, headers: Mapping[str, Any]) -> dict[str, Any]:
    """The headers that are not part of Celery's protocol."""
    protocol = _protocol_headers(app.amqp)
    return {name: value for name, value in headers.items() if name not in protocol}


@functools.lru_cache(maxsize=16)
def _protocol_headers(amqp: Any) -> frozenset[str]:
    # Not `amqp.as_task_v2`, to which an application's subclass may add headers of its own.
    return frozenset(AMQP.as_task_v2(amqp, "id", STEP_TASK).headers)
