"""Sends messages on connections of the library's own. A failure is reported and dropped: SQL has the truth."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from uuid import uuid4

from celery import Celery
from celery.app.routes import Router
from kombu.common import Broadcast

from orchestrator_tasks import carriers, headers, liveness
from orchestrator_tasks.messages import PROBE_TASK, STEP_TASK, Probe, StepMessage

log = logging.getLogger("orchestrator.publisher")

CALLER_PATIENCE = 1.0
_SOCKET_TIMEOUT = 4.0
_REST_AFTER_FAILURE = 1.0
_PING_AFTER = 2.0
_SOCKET_OPTIONS = {
    "redis": ("socket_timeout", "socket_connect_timeout"),
    "amqp": ("read_timeout", "write_timeout"),
}


def _connect(app: Celery, url: str | None) -> Any:
    """An open connection to the application's broker, or to `url`, which is one of its alternatives."""
    connection = app.connection_for_write(connect_timeout=_SOCKET_TIMEOUT)
    if url:
        connection.switch(url)
    timeouts = dict.fromkeys(_SOCKET_OPTIONS.get(connection.transport.driver_type, ()), _SOCKET_TIMEOUT)
    connection.transport_options = {**connection.transport_options, **timeouts, "max_retries": 0}
    try:
        connection.ensure_connection(max_retries=0)
        liveness.set_amqp_timeout(connection, _SOCKET_TIMEOUT)
    except Exception:
        _discard(connection)
        raise
    return connection


def _discard(connection: Any) -> None:
    with contextlib.suppress(Exception):
        connection.collect(socket_timeout=0.1)


def _alternatives(app: Celery) -> list[str]:
    """The URLs in a broker setting such as "a;b". Kombu asks all the hosts of a Sentinel URL by itself."""
    urls = list(dict.fromkeys(app.connection_for_write().alt))
    return [] if any(url.startswith("sentinel") for url in urls) else urls


class _Line:
    """One connection to the broker, and the queues that it has declared."""

    def __init__(self, app: Celery, connection: Any) -> None:
        self.connection = connection
        self.is_amqp = connection.transport.driver_type == "amqp"
        self.events = app.events.Dispatcher(enabled=False)  # it publishes with our producer all the same
        self._answered_at = time.monotonic()
        self.producer = app.amqp.Producer(self.connection, auto_declare=False)
        # By queue alone: the exchange and key of an application's catch-all route would outrank the step's queue.
        self.router = Router((), app.amqp.queues, app.conf.task_create_missing_queues, app=app)
        self._queues: dict[str, Any] = {}

    def declarations(self, name: str) -> list[Any]:
        """Kombu copies a queue for each message, unless it is already bound to the channel."""
        if name not in self._queues:
            wanted = self.router.queues[name]
            self._queues[name] = [] if isinstance(wanted, Broadcast) else [wanted.bind(self.producer.channel)]
        return list(self._queues[name])

    def check(self) -> None:
        """Raise if RabbitMQ has stopped answering. It does not answer a publish, so that alone would never show it."""
        if self.is_amqp and time.monotonic() - self._answered_at > _PING_AFTER:
            liveness.ping_amqp(self.producer.channel)
            self._answered_at = time.monotonic()

    def discard(self) -> None:
        _discard(self.connection)


class _PerProcess:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.lines: list[_Line] = []
        self.jobs: queue.Queue[Callable[[], None]] = queue.Queue(maxsize=1000)
        self.sender: threading.Thread | None = None
        self.lock = threading.Lock()
        self.busy_since: float | None = None
        self.resting_until = 0.0


class Publisher:
    """`on_failure` is told how many messages were dropped. With `only_queue`, all go to that one queue."""

    def __init__(self, app: Celery, on_failure: Callable[[int], None], only_queue: str | None = None) -> None:
        self._app = app
        self._on_failure = on_failure
        self._only_queue = only_queue
        self._working_url: str | None = None
        self._processes = [_PerProcess()]  # a parent's stay referenced: closing them would end its connections

    @property
    def _own(self) -> _PerProcess:
        if self._processes[-1].pid != os.getpid():
            self._processes.append(_PerProcess())
        return self._processes[-1]

    def send(self, messages: Sequence[StepMessage | Probe], progress: Callable[[], None] = lambda: None) -> int:
        """Publish from this thread, blocking for a few seconds at worst. Returns how many went before a failure."""
        own, before_failure = self._own, len(messages)
        for sent, message in enumerate(messages):
            if time.monotonic() < own.resting_until:
                self._on_failure(len(messages) - sent)
                return min(before_failure, sent)
            try:
                if isinstance(message, Probe):
                    self._send_probe(message)
                else:
                    self._on_a_line(own, partial(self._send_step, message))
            except Exception as error:
                # A queue that the application does not define says nothing about the broker.
                if not isinstance(error, LookupError):
                    own.resting_until = time.monotonic() + _REST_AFTER_FAILURE
                log.warning("A message was not sent, so a worker will find its run in the database: %r", error)
                self._on_failure(1)
                before_failure = min(before_failure, sent)
            progress()
        return before_failure

    def send_promptly(self, messages: Sequence[StepMessage]) -> None:
        """Publish for an application's request. Returns once all are sent, or the broker has stalled for a second.

        Socket timeouts cannot promise that: a name lookup has none, and a handshake has several.
        """
        own, done = self._own, threading.Event()
        context = contextvars.copy_context()
        moved = time.monotonic()

        def progress() -> None:
            nonlocal moved
            moved = own.busy_since = time.monotonic()

        def job() -> None:
            progress()
            context.run(self.send, messages, progress)
            own.busy_since = None
            done.set()

        with own.lock:
            if own.sender is None:
                own.sender = threading.Thread(
                    target=_work, args=(own.jobs,), name="orchestrator-publisher", daemon=True
                )
                own.sender.start()
        try:
            own.jobs.put_nowait(job)
        except queue.Full:
            self._on_failure(len(messages))
            return
        # Another caller's batch is no progress for this one, and a stalled broker is not waited for twice.
        while (left := CALLER_PATIENCE - (time.monotonic() - min(own.busy_since or moved, moved))) > 0:
            if done.wait(left):
                return

    def send_events(self, events: list[dict[str, Any]]) -> None:
        """Send task events as one message, in the form that Celery's own batches have."""

        def publish(line: _Line) -> None:
            exchange = line.events.exchange
            options = {"serializer": line.events.serializer, "delivery_mode": line.events.delivery_mode}
            line.producer.publish(events, "task.multi", exchange=exchange.name, declare=[exchange], **options)

        own = self._own
        if time.monotonic() >= own.resting_until:
            try:
                self._on_a_line(own, publish)
            except Exception as error:
                own.resting_until = time.monotonic() + _REST_AFTER_FAILURE
                log.warning("Task events were not sent: %r", error)

    def close(self) -> None:
        while self._own.lines:
            self._own.lines.pop().discard()

    def _open(self) -> _Line:
        """Connect to the first alternative that answers. Kombu moves to the next only when it retries."""
        urls = sorted(_alternatives(self._app), key=lambda url: url != self._working_url)
        for url in urls:
            try:
                connection = _connect(self._app, url)
            except Exception:
                if url == urls[-1]:
                    raise
            else:
                self._working_url = url
                return _Line(self._app, connection)
        return _Line(self._app, _connect(self._app, None))

    def _on_a_line(self, own: _PerProcess, publish: Callable[[_Line], None]) -> None:
        while True:
            try:
                line, kept = own.lines.pop(), True
            except IndexError:
                line, kept = self._open(), False
            try:
                line.check()
                publish(line)
            except Exception:
                line.discard()
                # A kept connection may merely have outlived a restart of the broker.
                if not kept:
                    raise
                self.close()
            else:
                own.lines.append(line)
                return

    def _routing(self, message: StepMessage | Probe) -> dict[str, Any]:
        options: dict[str, Any] = {"queue": self._only_queue or message.queue, "retry": False}
        if message.priority is not None:
            options["priority"] = message.priority
        return options

    def _send_step(self, message: StepMessage, line: _Line) -> None:
        countdown, routing = message.countdown or None, self._routing(message)
        # Native delayed delivery counts whole seconds, and raises for less than one.
        if countdown and countdown < 1 and line.is_amqp and _has_quorum_queue(self._app):
            countdown = 1
        self._app.send_task(
            producer=headers.ReplacingProducer(self._app, line.producer, headers.for_message(self._app, message)),
            countdown=countdown,
            expires=None,
            add_to_parent=False,
            router=line.router,
            declare=line.declarations(routing["queue"]),
            event_dispatcher=_SentEvents(line, message.label),
            result_cls=lambda _: SimpleNamespace(),  # Celery's own would set up the result backend
            **message.task_options(),
            **routing,
        )

    def _send_probe(self, probe: Probe) -> None:
        amqp = self._app.amqp
        message = amqp.create_task_message(str(uuid4()), PROBE_TASK, create_sent_event=False)
        defaults = {"priority": self._app.conf.task_default_priority, "headers": {"probe": asdict(probe)}}
        # A flushed Redis has also lost its bindings, and would drop all that goes through an exchange.
        # Only a new connection makes them again.
        line = self._open()
        try:
            options = line.router.route({**defaults, **self._routing(probe)}, STEP_TASK, (), {})
            amqp.send_task_message(line.producer, PROBE_TASK, message, **options)
        except Exception:
            line.discard()
            raise
        line.connection.release()


def _has_quorum_queue(app: Celery) -> bool:
    return any((queue.queue_arguments or {}).get("x-queue-type") == "quorum" for queue in app.amqp.queues.values())


class _SentEvents(NamedTuple):
    """Celery leaves the shadow name out of `task-sent`, which in Flower would replace the step's name."""

    line: _Line
    label: str

    def publish(self, kind: str, fields: dict[str, Any], producer: Any, **options: Any) -> None:
        if self.label != carriers.LABEL:
            self.line.events.publish(kind, {**fields, "name": self.label}, self.line.producer, **options)


def _work(jobs: queue.Queue[Callable[[], None]]) -> None:
    while True:
        jobs.get()()
